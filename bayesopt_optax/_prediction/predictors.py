"""The three ways to push a posterior through a function, and the choice between them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from bayesopt_optax._posterior import blocks
from bayesopt_optax._posterior.blocks import PosteriorBlock
from bayesopt_optax._posterior.mixture import Mixture
from bayesopt_optax._posterior.posterior import Posterior
from bayesopt_optax._posterior.samples import Samples, get_members
from bayesopt_optax._prediction import loops, output_gaussian
from bayesopt_optax._prediction.loops import Moments, OutputSamples
from bayesopt_optax._prediction.samplers import RandomSampler, StoredSampler
from bayesopt_optax._prediction.traced_model import STATIC, Jacobian, TracedModel
from bayesopt_optax._util import checks, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Tree

PosteriorLike = Posterior | Mixture | Samples
# Selects or transforms a part of a function's outputs.
Selector = Callable[[Tree], Tree]
_QUADRATURE_POINT_COUNT = 1024


class Calibration(NamedTuple):
    """The result of `calibrate`, for the prediction functions' `calibration`.

    Attributes:
        std_scale: A factor on σ.
        temperature: The divisor of a classifier's logits.
        noise_scale: A factor on the standard deviation of a regression's noise.
    """

    std_scale: ArrayLike = 1.0
    temperature: ArrayLike = 1.0
    noise_scale: ArrayLike = 1.0


def _select_all(outputs: Tree) -> Tree:
    return outputs


def _select_nothing(outputs: Tree) -> Tree:
    return ()


def _scale_deltas(deltas: Leaves, calibration: Calibration) -> Leaves:
    return [dtypes.cast_like(calibration.std_scale, x) * x for x in deltas]


def _average_over_means(model: TracedModel, select: Selector) -> Tree:
    """Returns the mean over members of the selected outputs at each member's mean."""
    return jax.tree.map(lambda x: x.mean(0), jax.vmap(select)(model.evaluate_at_means()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SampledPredictor:
    """Evaluates `model` at weight samples, which for a mixture come member by member."""

    model: TracedModel
    calibration: Calibration
    sampler: RandomSampler | StoredSampler
    samples_per_member: int = dataclasses.field(metadata=STATIC)
    chunk_size: int = dataclasses.field(metadata=STATIC)

    @property
    def sample_count(self) -> int:
        """The number of samples, over all members."""
        return self.samples_per_member * self.model.member_count

    def evaluate_sample(self, index: jax.Array) -> Tree:
        """Returns the outputs of sample `index`, in float32 or wider."""
        member, scale = index // self.samples_per_member, self.calibration.std_scale
        return self.model.evaluate(
            member, self.sampler.get_leaves(self.model, member, index, scale)
        )

    def evaluate_mean_and_noise(self, index: jax.Array) -> Tree:
        """Returns sample `index` of a model whose outputs are `(mean, noise_std)`."""
        return self.evaluate_sample(index)

    def get_output_samples(self, point_count: int = _QUADRATURE_POINT_COUNT) -> OutputSamples:
        """Returns equally weighted outputs to average over. `point_count` does not apply here."""
        return self

    def compute_moments(
        self, select: Selector = _select_all, select_auxiliary: Selector = _select_nothing
    ) -> tuple[Moments, Tree]:
        """Returns the moments of `select(outputs)`, and the mean of `select_auxiliary(outputs)`."""

        def evaluate(index: jax.Array) -> Tree:
            outputs = self.evaluate_sample(index)
            return select(outputs), select_auxiliary(outputs)

        means, variances = loops.compute_sample_moments(self, self.model.member_count, evaluate)
        return Moments(means[0], variances[0]), means[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearizedPredictor(SampledPredictor):
    """Evaluates f(m) + J (θ − m) at weight samples θ. Its means are exact."""

    jacobian: Jacobian

    def evaluate_sample(self, index: jax.Array) -> Tree:
        member = index // self.samples_per_member
        deltas = _scale_deltas(self.sampler.get_deltas(self.model, member, index), self.calibration)
        change = self.jacobian.multiply(self.model, member, deltas)
        return optax.tree.add(self.model.evaluate_at_mean(member), change)

    def evaluate_mean_and_noise(self, index: jax.Array) -> Tree:
        """The noise is that at the mean, because its linearization could be negative."""
        at_mean = self.model.evaluate_at_mean(index // self.samples_per_member)
        return self.evaluate_sample(index)[0], at_mean[1]

    def compute_moments(
        self, select: Selector = _select_all, select_auxiliary: Selector = _select_nothing
    ) -> tuple[Moments, Tree]:
        moments, _ = SampledPredictor.compute_moments(self, select)
        mean, auxiliary = _average_over_means(
            self.model, lambda x: (select(x), select_auxiliary(x))
        )
        return moments._replace(mean=mean), auxiliary


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExactPredictor:
    """Computes the Gaussian over the linearized model's outputs, without samples."""

    model: TracedModel
    calibration: Calibration
    blocks: list[PosteriorBlock]
    jacobian: Jacobian

    def _compute_member_blocks(
        self, member: jax.Array, select: Selector, block_size: int
    ) -> jax.Array:
        member_blocks = self.model.select_member(self.blocks, member)
        stds, unflatten = ravel_pytree(blocks.get_basis_stds(member_blocks))

        def transform_noise(noise: jax.Array) -> jax.Array:
            deltas = blocks.transform_noise(member_blocks, unflatten(noise))
            change = self.jacobian.multiply(
                self.model, member, _scale_deltas(deltas, self.calibration)
            )
            return ravel_pytree(select(change))[0]

        return output_gaussian.compute_covariance_blocks(
            transform_noise, jnp.zeros_like(stds), block_size
        )

    def compute_variances(self, select: Selector = _select_all) -> Tree:
        """Returns each member's variance of `select(outputs)`, stacked."""
        unflatten = ravel_pytree(select(self.model.evaluate_at_mean()))[1]
        return jax.lax.map(
            lambda member: unflatten(self._compute_member_blocks(member, select, 1).ravel()),
            jnp.arange(self.model.member_count),
        )

    def compute_covariances(self, block_size: int) -> jax.Array:
        """Returns each member's covariance within each run of `block_size` outputs, stacked."""
        covariances = jax.lax.map(
            lambda member: self._compute_member_blocks(member, _select_all, block_size),
            jnp.arange(self.model.member_count),
        )
        return (covariances + covariances.mT) / 2

    def get_output_samples(self, point_count: int = _QUADRATURE_POINT_COUNT) -> OutputSamples:
        """Returns equally weighted outputs to average a nonlinear function of each row over."""
        means = self.model.evaluate_at_means()
        covariances = self.compute_covariances(means.shape[-1])
        return output_gaussian.make_quadrature_points(means, covariances, point_count)

    def compute_moments(
        self, select: Selector = _select_all, select_auxiliary: Selector = _select_nothing
    ) -> tuple[Moments, Tree]:
        """Returns the moments of `select(outputs)`, and the mean of `select_auxiliary(outputs)`."""
        means, auxiliary = jax.vmap(lambda x: (select(x), select_auxiliary(x)))(
            self.model.evaluate_at_means()
        )
        moments = loops.pool_members(means, self.compute_variances(select))
        return moments, jax.tree.map(lambda x: x.mean(0), auxiliary)


Predictor = SampledPredictor | ExactPredictor


def _resolve_calibration(calibration: Calibration | None) -> Calibration:
    if not isinstance(calibration, Calibration | None):
        raise TypeError(
            f"`calibration` is a {type(calibration).__name__}. Pass what `calibrate` returned."
        )
    calibration = calibration or Calibration()
    checks.check_scalars(checks.NON_NEGATIVE, std_scale=calibration.std_scale)
    checks.check_scalars(
        checks.POSITIVE, temperature=calibration.temperature, noise_scale=calibration.noise_scale
    )
    return calibration


def _resolve_linearized(
    posterior: Posterior, linearized: bool | None, num_samples: int | None
) -> bool:
    if posterior.linearized and linearized is False:
        raise ValueError(
            "`linearized=False` is invalid for a posterior with `linearized=True`, whose samples "
            "fit only the linearized model. Leave `linearized` out."
        )
    if num_samples is None and not (posterior.linearized or linearized):
        raise ValueError(
            "Only a linearized model has exact predictions, and this posterior was trained by "
            "sampling the model itself. Pass a `num_samples`, or `linearized=True`."
        )
    return posterior.linearized or bool(linearized)


def make_predictor(
    key: jax.Array | None,
    source: PosteriorLike,
    fn: Callable[..., Tree],
    args: tuple[Any, ...],
    num_samples: int | None,
    chunk_size: int = 1,
    linearized: bool | None = None,
    calibration: Calibration | None = None,
) -> Predictor:
    """Returns the predictor for the arguments of `predict`, after checking them."""
    checks.check_counts(
        num_samples=1 if num_samples is None else num_samples, chunk_size=chunk_size
    )
    posterior, mixture_size = get_members(source.source if isinstance(source, Samples) else source)
    linearized = _resolve_linearized(posterior, linearized, num_samples)
    is_calibrated, calibration = calibration is not None, _resolve_calibration(calibration)

    def trace_model(uncertain_paths: list[trees.Path]) -> TracedModel:
        return TracedModel.trace(
            lambda params: fn(params, *args), posterior.mean, uncertain_paths, mixture_size
        )

    sampler: RandomSampler | StoredSampler
    if isinstance(source, Samples) and num_samples is not None:
        weights = trees.get_leaves_by_path(source.weights)
        model, sampler = (
            trace_model(list(weights)),
            StoredSampler(list(weights.values()), is_calibrated),
        )
        num_samples = len(sampler.leaves[0]) // model.member_count if weights else num_samples
    else:
        paths, posterior_blocks = blocks.split_into_blocks(blocks.mark_fixed_leaves(posterior))
        if num_samples is None:
            model = trace_model(paths)
            return ExactPredictor(model, calibration, posterior_blocks, Jacobian.trace(model))
        sampler, model = RandomSampler(checks.check_key(key), posterior_blocks), trace_model(paths)
    fields = (
        model,
        calibration,
        sampler,
        num_samples,
        min(chunk_size, num_samples * model.member_count),
    )
    return (
        LinearizedPredictor(*fields, Jacobian.trace(model))
        if linearized
        else SampledPredictor(*fields)
    )
