"""A dense covariance over all leaves, stored as a matrix square root.

The update is that of Lin et al., "Tractable structured natural-gradient descent using local
parameterizations", ICML 2021.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesopt_optax._compiler import control_flow, decompositions
from bayesopt_optax._gaussians.base import (
    GradientMoments,
    PriorCurvature,
    ProbeSchedule,
    TrainableCovariance,
    WhitenedProbes,
)
from bayesopt_optax._util import devices, dtypes, linalg
from bayesopt_optax._util.trees import Leaves, Path

MAX_WEIGHT_COUNT = 8192
# With a correct covariance, no response's norm is this many times the number of weights.
_MAX_RESPONSE_PER_WEIGHT = 10


class FullFactors(NamedTuple):
    """The stored basis. `full_axes` is T, whose columns have length 1 and may be oblique."""

    full_axes: jax.Array


class _BasisStatistics(NamedTuple):
    """The whitened Hessian less I, the covariance's root times that, and the steep probes."""

    error: jax.Array
    root_times_error: jax.Array
    steep_fraction: jax.Array


def flatten_leaves(leaves: Leaves, dtype: Any) -> jax.Array:
    """Returns all `leaves` as one replicated vector of `dtype`."""
    return jnp.concatenate([devices.replicate(x).astype(dtype).ravel() for x in leaves])


def unflatten_vector(vector: jax.Array, templates: Leaves) -> Leaves:
    """Returns `vector` as leaves with the shapes, dtypes and shardings of `templates`."""
    parts = jnp.split(vector, np.cumsum([x.size for x in templates])[:-1])
    return jax.tree.map(
        lambda part, x: devices.reshard_like(part.reshape(x.shape).astype(x.dtype), x),
        list(parts),
        templates,
    )


def _estimate_spectral_norm(symmetric: jax.Array) -> jax.Array:
    """Returns a lower bound from three power steps, starting at the row with the largest entry.

    `optax.power_iteration` would overflow on the first steps' errors, and needs a `while_loop`.
    """
    row_maxima = jnp.abs(symmetric).max(1)
    vector, norm = symmetric[row_maxima.argmax()], row_maxima.max()
    for _ in range(3):
        vector = vector / norm
        vector = linalg.matmul(symmetric / norm, vector / jnp.linalg.norm(vector))
        vector, norm = vector * norm, norm * jnp.linalg.norm(vector)
    return norm


class FullCovariance(TrainableCovariance):
    """T is any matrix with columns of length 1."""

    is_factorized = False

    @staticmethod
    def check_size(size: int, dtype: Any) -> None:
        """Raises if the covariance of `size` weights would be too large."""
        if size > MAX_WEIGHT_COUNT:
            raise ValueError(
                f'`covariance="full"` takes at most {MAX_WEIGHT_COUNT:,} weights, but was given '
                f"{size:,}. Their covariance would need {size**2 * dtype.itemsize / 1e9:,.2f} GB, "
                'and learning it several times that. Use `covariance="kronecker"`, or give it '
                "only the last layer or the adapters."
            )

    @classmethod
    def init(cls, precision: dict[Path, jax.Array]) -> Self:
        leaves = list(precision.values())
        size, dtype = optax.tree.size(leaves), dtypes.get_compute_dtype(*leaves)
        cls.check_size(size, dtype)
        return cls(tuple(precision), leaves, FullFactors(jnp.eye(size, dtype=dtype)))

    @property
    def basis(self) -> jax.Array:
        """T."""
        return self.factors.full_axes

    @property
    def probe_count(self) -> int:
        """A probe measures one direction only, so learning takes tens of them for each weight."""
        return 8 * min(max(len(self.basis) // 64, 1), 4)

    def flatten(self, leaves: Leaves) -> jax.Array:
        """Returns all `leaves` as one vector."""
        return flatten_leaves(leaves, self.basis.dtype)

    def unflatten(self, vector: jax.Array) -> Leaves:
        """Returns `vector` as leaves. It inverts `flatten`."""
        return unflatten_vector(vector, self.precision)

    def compute_root(self) -> jax.Array:
        """Returns the matrix A for which the covariance is A Aᵀ."""
        return self.basis * jax.lax.rsqrt(self.flatten(self.precision))[None]

    def replace_root(self, root: jax.Array) -> Self:
        """Returns the covariance `root` × `root`ᵀ over the same leaves."""
        inverse_norms = jax.lax.rsqrt(jnp.sum(root * root, 0))
        factors = FullFactors(root * inverse_norms[None])
        return self.replace(precision=self.unflatten(inverse_norms**2), factors=factors)

    def _replace_root_if_valid(self, root: jax.Array, fallback: Self) -> tuple[Self, jax.Array]:
        """Returns `replace_root`, or `fallback` if `root` is degenerate, and which it is."""
        sq_norms = jnp.sum(root * root, 0)
        is_valid = jnp.isfinite(sq_norms + 1 / sq_norms).all()
        return self.replace_root(jnp.where(is_valid, root, fallback.compute_root())), is_valid

    def compute_prior_matrix(self, prior: PriorCurvature) -> jax.Array:
        """Returns the curvature of `prior` as a dense matrix."""
        identity = jnp.eye(len(self.basis), dtype=self.basis.dtype)
        return jax.vmap(lambda x: self.flatten(prior.compute_hvp(self.unflatten(x))))(identity)

    def apply_basis(self, coordinates: Leaves, squared: bool = False) -> Leaves:
        matrix = self.basis**2 if squared else self.basis
        return self.unflatten(linalg.matmul(matrix, self.flatten(coordinates)))

    def apply_basis_transpose(self, gradients: Leaves, squared: bool = False) -> Leaves:
        matrix = self.basis**2 if squared else self.basis
        return self.unflatten(linalg.matmul(self.flatten(gradients), matrix))

    def solve_basis(self, deltas: Leaves) -> Leaves:
        return self.unflatten(jnp.linalg.solve(self.basis, self.flatten(deltas)))

    def compute_log_det(self) -> jax.Array:
        return jnp.linalg.slogdet(self.basis)[1]

    def compute_rms(self, values: Leaves) -> Leaves:
        rms = jnp.sqrt(jnp.mean(self.flatten(values) ** 2))
        return [rms.astype(x.dtype) for x in values]

    def invert(self) -> Self:
        factors = FullFactors(jnp.linalg.inv(self.basis).T)
        return self.replace(precision=[1 / x for x in self.precision], factors=factors)

    def marginalize(self, is_kept: Sequence[bool]) -> tuple[Self, list[bool]]:
        if all(is_kept) or not any(is_kept):
            return self, list(is_kept)
        (rows,) = np.repeat(is_kept, [x.size for x in self.precision]).nonzero()
        kept_root = self.compute_root()[rows]
        triangle = decompositions.decompose(lambda x: jnp.linalg.qr(x, mode="r"), kept_root.T)
        identity = jnp.eye(len(self.basis), dtype=triangle.dtype)
        return self.replace_root(identity.at[np.ix_(rows, rows)].set(triangle.T)), list(is_kept)

    def add_prior_precision(self, prior: PriorCurvature) -> Self:
        precision = self.compute_prior_matrix(prior) + jnp.diag(self.flatten(self.precision))
        cholesky = jnp.linalg.cholesky(precision)
        root = jax.scipy.linalg.solve_triangular(cholesky, self.basis, lower=True).T
        # The diagonal is the fallback if the precision is too ill-conditioned to factorize.
        fallback = self.replace(precision=self.unflatten(jnp.diag(precision)))
        return self._replace_root_if_valid(root, fallback)[0]

    def compute_basis_statistics(self, probes: WhitenedProbes) -> _BasisStatistics:
        """The error is the symmetric part of the mean of (y − ε) εᵀ.

        A steep probe has a response that no correct covariance gives. It adds y yᵀ |ε| / |y|, which
        narrows the direction that responded, whatever the sign of its curvature, and no other.
        Products of the probes' low-rank factors avoid a cubic cost.
        """
        y, e, scales = map(jax.vmap(self.flatten), probes)
        response_norm, noise_norm, scaled_response_norm = (
            jnp.linalg.norm(x, axis=1, keepdims=True) for x in (y, e, y * scales)
        )
        is_steep = response_norm > _MAX_RESPONSE_PER_WEIGHT * e.shape[1]
        direction = y * scales / jnp.where(is_steep, scaled_response_norm, 1)
        left = jnp.where(is_steep, y, y - e) * scales
        right = jnp.where(is_steep, noise_norm * direction, e / scales)
        columns = jnp.concatenate([left, right]).T / (2 * len(e))
        rows = jnp.concatenate([right, left])
        return _BasisStatistics(
            error=linalg.matmul(columns, rows),
            root_times_error=linalg.matmul(linalg.matmul(self.compute_root(), columns), rows),
            steep_fraction=is_steep.mean(dtype=e.dtype),
        )

    def update_from_probes(
        self,
        relative_errors: Leaves,
        basis_statistics: _BasisStatistics,
        rate: jax.Array,
        moments: GradientMoments,
        schedule: ProbeSchedule,
    ) -> tuple[Self, GradientMoments, jax.Array]:
        error, root_times_error, steep_fraction = basis_statistics
        # No standard deviation may change by much more than half. With few probes for each weight,
        # most of the error is their variance, which inflates the covariance unless steps are small.
        max_change = min(1, 4 * math.sqrt(self.probe_count / len(error)))
        max_rate = max_change / _estimate_spectral_norm(jax.lax.stop_gradient(error))
        rate = jnp.fmin(jnp.where(steep_fraction > 0, 0.5, rate), max_rate)
        root = self.compute_root() - rate / 2 * root_times_error
        updated, is_valid = self._replace_root_if_valid(root, self)

        whitened = self.flatten(moments.first_moment) * jax.lax.rsqrt(self.flatten(self.precision))
        whitened -= jnp.where(is_valid, rate / 2 * linalg.matmul(error, whitened), 0)
        precision_ratios = optax.tree.div(updated.precision, self.precision)
        moments = GradientMoments(
            self.unflatten(whitened * jnp.sqrt(self.flatten(updated.precision))),
            optax.tree.mul(moments.second_moment, precision_ratios),
        )
        # The period grows with the size, so that the cubic cost stays below that of the probes.
        is_due = schedule.is_basis_refresh_due(min_period=2 ** (len(error) // 16).bit_length())
        precision, factors, moments = control_flow.apply_if(
            is_due, self._rotate_to_eigenbasis, (updated.precision, updated.factors, moments)
        )
        return self.replace(precision=precision, factors=factors), moments, rate

    def _rotate_to_eigenbasis(
        self, fields: tuple[Leaves, FullFactors, GradientMoments]
    ) -> tuple[Leaves, FullFactors, GradientMoments]:
        """Returns the precision, factors and moments of the same covariance in its eigenbasis.

        Otherwise all columns of T lean toward the directions of largest variance, and a step that
        is bounded along each column hardly moves along the others.
        """
        precision, factors, moments = fields
        root = self.replace(precision=precision, factors=factors).compute_root()
        u, s, vt = decompositions.decompose(jnp.linalg.svd, root)
        c = self.flatten(precision)
        first_moment = linalg.matmul(vt, self.flatten(moments.first_moment) * jax.lax.rsqrt(c)) / s
        second_moment = linalg.matmul(vt**2, self.flatten(moments.second_moment) / c) / s**2
        moments = GradientMoments(self.unflatten(first_moment), self.unflatten(second_moment))
        rotated = self.unflatten(s**-2), FullFactors(u), moments
        return control_flow.select(jnp.isfinite(s**2 + s**-2).all(), rotated, fields)
