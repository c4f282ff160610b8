"""The interface of a covariance structure."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from bayesopt_optax._gaussians import layers
from bayesopt_optax._util.trees import Leaves, Path


class ProbeSchedule(NamedTuple):
    """The time of a Hessian probe.

    Attributes:
        call_count: The number of gradient calls before this one.
        probe_interval: The number of calls that one probe stands for.
    """

    call_count: jax.Array
    probe_interval: jax.Array | int

    def compute_averaging_rate(self, dtype: Any) -> jax.Array:
        """Returns 4 / j for the j-th probe, at most ½. An initial value then decays as 1 / j⁴."""
        interval = jnp.asarray(self.probe_interval, dtype)
        return jnp.minimum(4 * interval / (self.call_count.astype(dtype) + 1), 0.5)

    def is_basis_refresh_due(self, min_period: int = 1) -> jax.Array:
        """Returns whether to recompute the eigenbasis in this call.

        The period is 16 calls at first, then an eighth to a quarter of the calls so far, up to 256.
        `min_period` must be a power of 2.
        """
        start = self.call_count // self.probe_interval * self.probe_interval
        period = jnp.clip(jnp.int32(2**29) >> jax.lax.clz(start), 16, 256)
        return (start > 0) & (start % jnp.maximum(period, min_period) == 0)


class GradientMoments(NamedTuple):
    """Running means of the gradient and its square in the basis, which must follow a new basis."""

    first_moment: Leaves
    second_moment: Leaves


class WhitenedProbes(NamedTuple):
    """Hessian probes in the basis, stacked along a first axis.

    Attributes:
        responses: y, the whitened Hessian-vector products. With a correct precision, y = ε.
        noise: ε, the standardized perturbations.
        scales: The standard deviations of the perturbations over those of the posterior.
    """

    responses: Leaves
    noise: Leaves
    scales: Leaves


class LowRankUpdate(NamedTuple):
    """The matrix D (I − Uᵀ U + Uᵀ C Cᵀ U) D over the flattened weights.

    Attributes:
        scale: The diagonal of D.
        directions: U, whose r rows are orthonormal.
        core: C, of shape (r, r).
    """

    scale: jax.Array
    directions: jax.Array
    core: jax.Array


class PriorCurvature(Protocol):
    """The Hessian of a negative log prior, as a covariance needs it."""

    def compute_hvp(self, vector: Leaves) -> Leaves:
        """Returns the Hessian times `vector`."""

    def compute_diagonal(self, template: Leaves) -> Leaves:
        """Returns the Hessian's diagonal, in the shapes of `template`."""

    def get_blocks(self) -> list[tuple["Covariance", Leaves]]:
        """Returns each correlated block's basis, and the roots of its curvatures in that basis."""


@dataclasses.dataclass(frozen=True)
class Covariance(abc.ABC):
    """The covariance T diag(1 / `precision`) Tᵀ, for a basis T.

    There is one basis vector for each weight, so coordinates in the basis have the leaves' shapes.

    Attributes:
        paths: The path of each leaf in the parameters.
        precision: The inverse variance along each basis vector.
        factors: The arrays that define T, as they are stored.
    """

    paths: tuple[Path, ...]
    precision: Leaves
    factors: Any

    @abc.abstractmethod
    def apply_basis(self, coordinates: Leaves) -> Leaves:
        """Returns T × `coordinates`."""

    @abc.abstractmethod
    def apply_basis_transpose(self, gradients: Leaves) -> Leaves:
        """Returns Tᵀ × `gradients`."""

    @abc.abstractmethod
    def compute_diagonal(self, variances: Leaves) -> Leaves:
        """Returns the diagonal of T diag(`variances`) Tᵀ."""

    @abc.abstractmethod
    def solve_basis(self, deltas: Leaves) -> Leaves:
        """Returns T⁻¹ × `deltas`."""

    @abc.abstractmethod
    def compute_log_det(self) -> jax.Array | float:
        """Returns log |det T|."""

    @abc.abstractmethod
    def invert(self) -> Self:
        """Returns the inverse of this covariance."""

    @abc.abstractmethod
    def marginalize(self, is_kept: Sequence[bool]) -> tuple[Self, list[bool]]:
        """Returns the marginal of the kept leaves, and for each leaf whether that covers it."""

    def get_low_rank_update(self, roots: Leaves) -> LowRankUpdate | None:
        """Returns T diag(`roots`²) Tᵀ as an update of a diagonal, or None if it is not one."""
        return None

    def get_inference_factors(self) -> Any:
        """Returns `factors` without the statistics that only training needs."""
        return self.factors

    def compute_marginal_std(self) -> Leaves:
        """Returns the standard deviation of each weight."""
        return jax.tree.map(jnp.sqrt, self.compute_diagonal([1 / x for x in self.precision]))

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)


class TrainableCovariance(Covariance):
    """A covariance that an optimizer can learn. The columns of its basis have length 1."""

    # Whether weights in different layers are independent.
    is_factorized: ClassVar[bool] = True

    @classmethod
    @abc.abstractmethod
    def init(cls, precision: dict[Path, jax.Array]) -> Self:
        """Returns the covariance with this `precision` for each weight, and T = I."""

    @abc.abstractmethod
    def apply_basis(self, coordinates: Leaves, squared: bool = False) -> Leaves:
        """Returns T × `coordinates`. With `squared`, the entries of T are squared first."""

    @abc.abstractmethod
    def apply_basis_transpose(self, gradients: Leaves, squared: bool = False) -> Leaves:
        """Returns Tᵀ × `gradients`. With `squared`, the entries of T are squared first."""

    def compute_diagonal(self, variances: Leaves) -> Leaves:
        return self.apply_basis(variances, squared=True)

    @abc.abstractmethod
    def compute_rms(self, values: Leaves) -> Leaves:
        """Returns the root mean square of the `values` that each basis vector mixes.

        The result may only broadcast to the leaves' shapes.
        """

    @abc.abstractmethod
    def add_prior_precision(self, prior: PriorCurvature) -> Self:
        """Returns a covariance from `init` with the curvature of `prior` added to its precision."""

    @abc.abstractmethod
    def compute_basis_statistics(self, probes: WhitenedProbes) -> Any:
        """Returns what `update_from_probes` needs to learn T. It can be averaged over devices."""

    @abc.abstractmethod
    def update_from_probes(
        self,
        relative_errors: Leaves,
        basis_statistics: Any,
        rate: jax.Array,
        moments: GradientMoments,
        schedule: ProbeSchedule,
    ) -> tuple[Self, GradientMoments, jax.Array]:
        """Moves the precision and T toward those that the probes measured.

        Args:
            relative_errors: For each basis vector, the measured precision over its own, less 1.
            basis_statistics: The result of `compute_basis_statistics`.
            rate: The fraction of the way to move.
            moments: The gradient's moments in the current basis.
            schedule: The time of the probes.

        Returns:
            The new covariance, `moments` in its basis, and the rate that was applied.
        """

    @property
    def probe_count(self) -> int:
        """The number of probes that one call of `update_from_probes` needs."""
        return 1

    @property
    def learns_basis_from_gradients(self) -> bool:
        """Whether `update_basis_from_gradients` changes T."""
        return False

    def update_basis_from_gradients(
        self, gradients: Leaves, moments: GradientMoments, schedule: ProbeSchedule
    ) -> tuple[Self, GradientMoments]:
        """Moves T toward the eigenvectors of the covariance of `gradients`, given in the basis."""
        return self, moments

    def get_layer_shapes(self) -> list[layers.Shape]:
        """Returns, for each leaf, the shape of its layer, without a scan axis."""
        shapes = tuple(x.shape for x in self.precision)
        depths = layers.find_scan_depths(self.paths, shapes)
        return [shape[1:] if depth else shape for shape, depth in zip(shapes, depths, strict=True)]


class OrthogonalCovariance(TrainableCovariance):
    """A covariance whose basis is orthogonal, so that T⁻¹ = Tᵀ."""

    def solve_basis(self, deltas: Leaves) -> Leaves:
        return self.apply_basis_transpose(deltas)

    def compute_log_det(self) -> float:
        return 0.0

    def invert(self) -> Self:
        return self.replace(precision=[1 / x for x in self.precision])
