"""A covariance that differs from a diagonal one only within a subspace across all layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayesopt_optax._compiler import decompositions
from bayesopt_optax._gaussians.base import Covariance, LowRankUpdate
from bayesopt_optax._gaussians.full import flatten_leaves, unflatten_vector
from bayesopt_optax._util import linalg
from bayesopt_optax._util.trees import Leaves

# The number of weights whose variance outside the subspace is computed without cancellation.
_MAX_DETERMINED_WEIGHT_COUNT = 64


class LowRankFactors(NamedTuple):
    """The stored basis T = diag(`scale`) (I − Z Zᵀ) blockdiag(`core`, I), for rank r.

    Attributes:
        scale: A factor for each weight, which whitens the prior's diagonal.
        reflector: Zᵀ, of shape (r, weights). I − Z Zᵀ is a product of r Householder reflections,
            and its first r columns span the subspace.
        core: The first r basis vectors, in the coordinates of those columns.
        is_truncated: Whether the rank's limit excluded directions that the data constrain.
    """

    scale: jax.Array
    reflector: jax.Array
    core: jax.Array
    is_truncated: jax.Array


class LowRankCovariance(Covariance):
    """The precision is the same along all but the first r basis vectors."""

    def _flatten(self, leaves: Leaves) -> jax.Array:
        return flatten_leaves(leaves, self.factors.core.dtype)

    def _reflect(self, x: jax.Array) -> jax.Array:
        """Returns (I − Z Zᵀ) applied along the last axis of `x`."""
        reflector = self.factors.reflector
        return x - linalg.matmul(linalg.matmul(x, reflector.T), reflector)

    def _reflect_padded(self, rows: jax.Array) -> jax.Array:
        """Returns `_reflect` of `rows` of length r, padded with zeros."""
        reflector, rank = self.factors.reflector, self.rank
        projection = linalg.matmul(linalg.matmul(rows, reflector[:, :rank].T), reflector)
        return (-projection).at[:, :rank].add(rows)

    @property
    def rank(self) -> int:
        """r."""
        return len(self.factors.core)

    def _apply_core(self, core: jax.Array, x: jax.Array) -> jax.Array:
        return x.at[: self.rank].set(linalg.matmul(core, x[: self.rank]))

    def apply_basis(self, coordinates: Leaves) -> Leaves:
        vector = self._apply_core(self.factors.core, self._flatten(coordinates))
        return unflatten_vector(self.factors.scale * self._reflect(vector), self.precision)

    def apply_basis_transpose(self, gradients: Leaves) -> Leaves:
        vector = self._reflect(self.factors.scale * self._flatten(gradients))
        return unflatten_vector(self._apply_core(self.factors.core.T, vector), self.precision)

    def solve_basis(self, deltas: Leaves) -> Leaves:
        vector = self._reflect(self._flatten(deltas) / self.factors.scale)
        inverse_core = jnp.linalg.inv(self.factors.core)
        return unflatten_vector(self._apply_core(inverse_core, vector), self.precision)

    def compute_log_det(self) -> jax.Array:
        return jnp.log(self.factors.scale).sum() + jnp.linalg.slogdet(self.factors.core)[1]

    def _compute_complement_fractions(self, subspace: jax.Array) -> jax.Array:
        """Returns each weight's squared length outside the orthonormal rows of `subspace`."""
        fractions = 1 - jnp.sum(subspace**2, 0)
        # That difference cancels for a weight that the data determine, such as a physical constant.
        count = min(_MAX_DETERMINED_WEIGHT_COUNT, len(fractions))
        _, indices = jax.lax.top_k(-fractions, count)
        rows = self._reflect(jax.nn.one_hot(indices, len(fractions), dtype=fractions.dtype))
        return jnp.maximum(fractions, 0).at[indices].set(jnp.sum(rows[:, self.rank :] ** 2, 1))

    def compute_diagonal(self, variances: Leaves) -> Leaves:
        vector, core = self._flatten(variances), self.factors.core
        root = self._reflect_padded(jnp.sqrt(vector[: self.rank, None]) * core.T)
        diagonal = jnp.sum(root**2, 0)
        if self.rank < len(vector):
            subspace = self._reflect_padded(jnp.eye(self.rank, dtype=core.dtype))
            diagonal += vector[-1] * self._compute_complement_fractions(subspace)
        return unflatten_vector(self.factors.scale**2 * diagonal, self.precision)

    def invert(self) -> Self:
        inverse_core = jnp.linalg.inv(self.factors.core).T
        factors = self.factors._replace(scale=1 / self.factors.scale, core=inverse_core)
        return self.replace(precision=[1 / x for x in self.precision], factors=factors)

    def marginalize(self, is_kept: Sequence[bool]) -> tuple[Self, list[bool]]:
        if all(is_kept) or not any(is_kept):
            return self, list(is_kept)
        (kept,) = np.repeat(is_kept, [x.size for x in self.precision]).nonzero()
        std, core = jax.lax.rsqrt(self._flatten(self.precision)), self.factors.core
        subspace = self._reflect_padded(jnp.eye(self.rank, dtype=core.dtype))
        directions = decompositions.decompose(jnp.linalg.qr, subspace[:, kept].T)[0].T
        rank = len(directions)
        # The marginal's root within those directions, relative to the standard deviation outside.
        root = self._reflect(jnp.zeros((rank, len(std)), std.dtype).at[:, kept].set(directions))
        root = root.at[:, : self.rank].set(linalg.matmul(root[:, : self.rank], core))
        triangle = decompositions.decompose(
            lambda x: jnp.linalg.qr(x, mode="r"), (root * std[None] / std[-1]).T
        )
        reflector, rotation = _make_reflector(directions)
        factors = self.factors._replace(
            scale=self.factors.scale[kept],
            reflector=reflector,
            core=linalg.matmul(rotation, triangle.T),
        )
        indices = np.flatnonzero(is_kept)
        precision = [jnp.full_like(self.precision[i], std[-1] ** -2) for i in indices]
        return type(self)(tuple(self.paths[i] for i in indices), precision, factors), [True] * len(
            indices
        )

    def get_low_rank_update(self, roots: Leaves) -> LowRankUpdate:
        vector, core = self._flatten(roots), self.factors.core
        return LowRankUpdate(
            scale=vector[-1] * self.factors.scale,
            directions=self._reflect_padded(jnp.eye(self.rank, dtype=core.dtype)),
            core=core * vector[None, : self.rank] / vector[-1],
        )


def compute_reflector_coefficients(leading: Any, sq_norms: Any, xp: Any) -> tuple[Any, Any]:
    """Returns M and K, for which Z = (U + [M; 0]) K reflects the columns of [−M; 0] onto U.

    This is the block reflector of Schreiber and Parlett (1988). It needs no pivoting.

    Args:
        leading: The first r rows of U, whose r columns are orthogonal.
        sq_norms: The squared lengths of those columns, each 1 or 0.
        xp: The array library.
    """
    u, s, vt = xp.linalg.svd(leading)
    gram = xp.diag(sq_norms + 1) + 2 * (vt.T * s[None]) @ vt
    return u @ vt, 2**0.5 * xp.linalg.inv(xp.linalg.cholesky(gram)).T


@jax.default_matmul_precision("highest")
def _make_reflector(directions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns Zᵀ for orthonormal rows `directions`, and the core that makes them basis vectors."""
    rank, ones = len(directions), jnp.ones(len(directions), directions.dtype)
    rotation, normalizer = compute_reflector_coefficients(directions[:, :rank].T, ones, jnp)
    return normalizer.T @ directions.at[:, :rank].add(rotation.T), -rotation
