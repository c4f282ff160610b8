"""A trained model with its data, likelihood and prior, and sums over that data."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from bayesopt_optax._gaussians.prior import NegativeLogPrior
from bayesopt_optax._laplace.batches import Batch, DataSource
from bayesopt_optax._util import checks, dtypes, trees
from bayesopt_optax._util.targets import Targets, format_target_error
from bayesopt_optax._util.trees import Leaves, Path, Tree
from bayesopt_optax.likelihoods import Gaussian, Likelihood

# Residuals below this many spacings of the targets' dtype, or this small, do not measure the noise.
_ROUNDING_STEPS, _MIN_NOISE_STD = 4, 1e-12
# The number of examples in a batch that is cut from arrays.
BATCH_SIZE = 512


class DataStatistics(NamedTuple):
    """Sums over the data. The last three have one entry for each noise that is estimated.

    Attributes:
        log_likelihood: The log-likelihood.
        are_targets_valid: Whether all targets are in the likelihood's support.
        target_bounds: The negated minimum and the maximum of the targets.
        target_count: The sum of the targets' weights.
        residual_sum_squares: The sum of the squared residuals.
        target_sum_squares: The sum of the squared targets.
    """

    log_likelihood: jax.Array
    are_targets_valid: jax.Array
    target_bounds: jax.Array
    target_count: jax.Array
    residual_sum_squares: jax.Array
    target_sum_squares: jax.Array

    def check(self, likelihood: Likelihood) -> Self:
        """Returns these statistics. For invalid data, raises, or if traced gives a NaN count."""
        bounds = self.target_bounds
        count = checks.check_values(
            self.target_count,
            self.are_targets_valid,
            lambda: format_target_error(likelihood, f"{-bounds[0]:g}", f"{bounds[1]:g}"),
        )
        count = checks.check_values(
            count,
            self.target_count > 0,
            lambda: (
                "The mask leaves no target, for all outputs or for one. Pass data that has some."
            ),
        )
        count = checks.check_values(
            count,
            jnp.isfinite(self.log_likelihood),
            lambda: (
                "The log-likelihood of `data` is not finite. Check the inputs, the parameters and "
                "the model's outputs for NaN and infinity, and that any noise is positive."
            ),
        )
        return self._replace(target_count=count)

    def extrapolate(self, factor: float) -> Self:
        """Returns the statistics of `factor` times as much similar data."""
        names = "target_count", "residual_sum_squares", "target_sum_squares"
        return self._replace(**{name: factor * getattr(self, name) for name in names})

    def compute_mean_squared_error(self) -> jax.Array:
        """Returns each output's mean squared residual, which is above 0 even for an exact fit."""
        eps = float(jnp.finfo(self.target_sum_squares.dtype).eps)
        sum_squares = jnp.maximum(
            self.residual_sum_squares, (_ROUNDING_STEPS * eps) ** 2 * self.target_sum_squares
        )
        count = jnp.where(self.target_count == 0, 1, self.target_count)
        return jnp.maximum(sum_squares / count, _MIN_NOISE_STD**2)


class Spectrum(NamedTuple):
    """The data's and the prior's curvature, in a basis in which both are taken to be diagonal.

    Attributes:
        prior_precision: The prior's precision along each basis vector, for δ = 1.
        factors: The basis.
        eigenvalues: λ, the Gauss–Newton matrix of all the data over `prior_precision`.
        omitted_eigenvalues: Further eigenvalues, which count only in the evidence.
        noise_eigenvalues: Better ones to estimate the noise with, if the basis is approximate.
    """

    prior_precision: Leaves
    factors: Any
    eigenvalues: Leaves
    omitted_eigenvalues: tuple[jax.Array, ...] = ()
    noise_eigenvalues: tuple[jax.Array, ...] = ()


class CurvatureEstimate(NamedTuple):
    """The result of the passes over the data.

    Attributes:
        compute_spectrum: Returns the `Spectrum`. It is compiled together with the evidence.
        statistics: The sums of the last pass.
        likelihood: The likelihood that the curvature and those sums were computed with.
    """

    compute_spectrum: Callable[[], Spectrum]
    statistics: DataStatistics
    likelihood: Likelihood


def resolve_targets(
    likelihood: Likelihood, batch: Batch, outputs: Tree
) -> tuple[Likelihood, Targets]:
    """Returns the likelihood and the targets of `batch`, after checking them against `outputs`."""
    likelihood = likelihood if batch.noise_std is None else Gaussian(batch.noise_std)
    return likelihood, Targets.from_argument((batch.y, batch.mask), likelihood, outputs)


@dataclasses.dataclass(frozen=True)
class LaplaceProblem:
    """The arguments of `laplace`.

    Attributes:
        model_fn: The user's function.
        params: Its parameters.
        weights: Their uncertain leaves.
        data: The training data.
        likelihood: The user's likelihood.
        prior: The prior, for δ = 1.
        prior_precision: δ, or None to estimate it.
    """

    model_fn: Callable[..., Tree]
    params: Tree
    weights: dict[Path, jax.Array]
    data: DataSource
    likelihood: Likelihood
    prior: NegativeLogPrior
    prior_precision: jax.Array | None

    def _get_output_shapes(self, x: Tree) -> Tree:
        return jax.eval_shape(self.compute_outputs, list(self.weights.values()), x)

    @functools.cached_property
    def output_shapes(self) -> Tree:
        """The shapes of the model's outputs for the data's `example_batch`."""
        return self._get_output_shapes(self.data.example_batch.x)

    @functools.cached_property
    def min_batch_size(self) -> int:
        """1, or 2 for a model that drops the axis of a single example, as `squeeze` does."""
        inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), self.data.example_batch.x
        )
        try:
            actual = [x.shape for x in jax.tree.leaves(self._get_output_shapes(inputs))]
        except (IndexError, TypeError, ValueError):  # It may fail on the dropped axis.
            return 2
        return (
            1 if actual == [(1, *x.shape[1:]) for x in jax.tree.leaves(self.output_shapes)] else 2
        )

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of sums over the data."""
        return self.prior.delta.dtype

    @property
    def weight_count(self) -> int:
        """The number of uncertain weights."""
        return sum(x.size for x in self.weights.values())

    def count_outputs(self, batch: Batch) -> int:
        """Returns the number of outputs for one example of `batch`."""
        is_usual = batch.y.shape[1:] == self.data.example_batch.y.shape[1:]
        shapes = self.output_shapes if is_usual else self._get_output_shapes(batch.x)
        return max(sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(shapes)), 1)

    @property
    def outputs_per_example(self) -> int:
        """The number of outputs for one example of the data's `example_batch`."""
        return self.count_outputs(self.data.example_batch)

    @property
    def row_count(self) -> int:
        """The number of rows in the Jacobian of all the data, or 0 for an iterator."""
        return self.data.example_count * self.outputs_per_example

    @property
    def should_estimate_noise(self) -> bool:
        """Whether the likelihood is Gaussian, and its noise is neither given nor predicted."""
        is_unset = isinstance(self.likelihood, Gaussian) and self.likelihood.noise_std is None
        return is_unset and hasattr(self.output_shapes, "shape")

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of the noise to estimate: that of the targets' last axis, or `()`.

        An axis whose length varies between batches is a time axis, and has one noise.
        """
        last_axes = {shape[-1:] for shape in self.data.target_shapes}
        has_several = self.should_estimate_noise and self.outputs_per_example > 1
        return last_axes.pop() if has_several and len(last_axes) == 1 else ()

    def get_noise_unit(self, likelihood: Any) -> jax.Array:
        """Returns the noise of a Gaussian from `resolve_likelihood`, up to a common factor."""
        return jnp.asarray(likelihood.noise_std, self.dtype)

    def compute_weight_sq_norm(self) -> jax.Array:
        """Returns the weights' squared distance from the prior's mean, in its metric at δ = 1."""
        offsets = self.prior.subtract_mean(dtypes.upcast_tree(list(self.weights.values())))
        products = jax.tree.map(
            lambda a, b: jnp.sum(a * b), offsets, self.prior.compute_hvp(offsets)
        )
        return jnp.stack([x.astype(self.dtype) for x in products]).sum()

    def make_unit_precision(self) -> dict[Path, jax.Array]:
        """Returns ones like the weights, in their compute dtypes."""
        return {
            path: jnp.ones_like(x, dtypes.get_compute_dtype(x)) for path, x in self.weights.items()
        }

    def resolve_likelihood(self, statistics: DataStatistics | None = None) -> Likelihood:
        """Returns the likelihood for a pass. An unknown noise is 1, up to a common factor.

        With the `statistics` of an earlier pass, each of several outputs gets its residuals' scale.
        """
        if not self.should_estimate_noise:
            return self.likelihood
        if statistics is None or not self.noise_shape:
            return Gaussian(1.0)
        return Gaussian(jnp.sqrt(statistics.compute_mean_squared_error()))

    def estimate_relative_noise(self) -> Likelihood:
        """Returns `resolve_likelihood`, after a pass of its own if there are several noises."""
        self.data.check_pass_count(1 + bool(self.noise_shape))
        if not self.noise_shape:
            return self.resolve_likelihood()

        def accumulate(statistics: DataStatistics, batch: Batch, index: Any, weight: Any) -> Any:
            return self.accumulate_batch(self.resolve_likelihood(), statistics, batch, weight)

        statistics = self.data.reduce(
            accumulate, self.init_statistics(), self.data.choose_batch_size(BATCH_SIZE)
        )
        return self.resolve_likelihood(statistics.check(self.likelihood))

    def compute_outputs(self, weights: Leaves, x: Tree) -> Tree:
        """Returns the outputs in float32 or wider. A predicted noise gets the mean's shape."""
        params = trees.replace_leaves(self.params, dict(zip(self.weights, weights, strict=True)))
        outputs = jax.tree.map(dtypes.upcast, self.model_fn(params, x))
        if isinstance(self.likelihood, Gaussian) and isinstance(outputs, (tuple, list)):
            self.likelihood.target_shape(outputs)
            return self.likelihood.mean_and_noise(outputs)
        return outputs

    def make_ggn_sqrt_product(
        self, likelihood: Likelihood, batch: Batch
    ) -> tuple[Tree, Callable[[Tree], Leaves]]:
        """Returns the outputs, and ε ↦ Jᵀ R ε, whose covariance is the Gauss–Newton matrix."""
        outputs, vjp_fn = jax.vjp(
            lambda weights: self.compute_outputs(weights, batch.x), list(self.weights.values())
        )
        likelihood, targets = resolve_targets(likelihood, batch, outputs)

        def multiply(noise: Tree) -> Leaves:
            score = likelihood.score(outputs, targets.values, noise)
            return dtypes.upcast_tree(
                vjp_fn(jax.tree.map(lambda x: targets.apply_weights(x, 0.5), score))[0]
            )

        return outputs, multiply

    def init_statistics(self) -> DataStatistics:
        """Returns the sums before any batch."""
        dtype = self.dtype
        sums = jnp.zeros((3, *self.noise_shape), dtype)
        return DataStatistics(
            jnp.zeros((), dtype), jnp.array(True), jnp.full(2, -jnp.inf, dtype), *sums
        )

    def accumulate_batch(
        self,
        likelihood: Likelihood,
        statistics: DataStatistics,
        batch: Batch,
        weight: jax.Array,
        outputs: Tree = None,
    ) -> DataStatistics:
        """Returns `statistics` plus `weight` times those of `batch`, given any `outputs`."""
        if outputs is None:
            outputs = self.compute_outputs(list(self.weights.values()), batch.x)
        likelihood, targets = resolve_targets(likelihood, batch, outputs)
        dtype = statistics.target_count.dtype
        y = targets.values.astype(dtype)

        def sum_terms(terms: jax.Array, kept_rank: int = len(self.noise_shape)) -> jax.Array:
            total = targets.apply_weights(terms.astype(dtype)).sum(
                tuple(range(terms.ndim - kept_rank))
            )
            return weight.astype(dtype) * total

        residuals = outputs.astype(dtype) - y if self.should_estimate_noise else 0 * y
        return DataStatistics(
            statistics.log_likelihood + sum_terms(likelihood.log_prob(outputs, targets.values), 0),
            statistics.are_targets_valid & targets.are_valid(likelihood, outputs),
            jnp.maximum(statistics.target_bounds, jnp.stack([-y.min(), y.max()])),
            statistics.target_count + sum_terms(jnp.ones_like(y)),
            statistics.residual_sum_squares + sum_terms(residuals**2),
            statistics.target_sum_squares + sum_terms(y * y),
        )
