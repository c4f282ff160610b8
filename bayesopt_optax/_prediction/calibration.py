"""Calibration after training: the scale of σ, with the logits' temperature or the noise level."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._posterior.mixture import Mixture
from bayesopt_optax._posterior.posterior import Posterior
from bayesopt_optax._posterior.samples import get_members
from bayesopt_optax._prediction import classes, densities, loops, output_gaussian, regression
from bayesopt_optax._prediction.predictors import (
    Calibration,
    ExactPredictor,
    LinearizedPredictor,
    Predictor,
    SampledPredictor,
    make_predictor,
)
from bayesopt_optax._util import checks
from bayesopt_optax._util.targets import Targets
from bayesopt_optax.likelihoods import Categorical, Gaussian, Likelihood

# The search over log2 of the scale: every third value from −21 to 21, and then steps that halve.
_GRID_SPACING, _GRID_RADIUS, _REFINEMENT_STEPS = 3, 7, 6
# The search over the log of the likelihood's factor: bisection within ± this radius.
_FACTOR_RADIUS, _BISECTION_STEPS = 16, 13
# Held-out data cannot tell apart scales whose total NLL differs by fewer nats than this.
_NLL_TOLERANCE = 2
# Fewer quadrature points than a prediction's, since each is used some hundred times.
_QUADRATURE_POINT_COUNT = 64
# Given the scale of σ, returns the function from the likelihood's factor to each log density.
DensityFamily = Callable[[jax.Array], Callable[[jax.Array], jax.Array]]


class _Candidate(NamedTuple):
    """A scale of σ, the best factor for the likelihood at that scale, and their total NLL."""

    nll: jax.Array
    log2_scale: jax.Array
    log_factor: jax.Array


def _make_gaussian_density(
    values: jax.Array, prediction: regression.Regression
) -> Callable[[jax.Array], jax.Array]:
    """Returns the function from a factor on the noise to the log density of `prediction`.

    A mixture of few samples has gaps where the noise is small, and would overestimate the noise.
    """
    mean, epistemic, aleatoric = prediction
    return lambda factor: norm.logpdf(
        values.astype(mean.dtype),
        mean,
        jnp.sqrt(epistemic + factor.astype(mean.dtype) ** 2 * aleatoric),
    )


def _make_mixture_density(
    likelihood: Likelihood, values: jax.Array, outputs: Any
) -> Callable[[jax.Array], jax.Array]:
    """Returns the function from the likelihood's factor to its log sum over stacked `outputs`."""
    compute_log_probs = jax.vmap(likelihood.scaled_log_prob, (0, None, None))
    return lambda factor: jax.nn.logsumexp(compute_log_probs(outputs, values, factor), 0)


def _make_sampled_family(
    predictor: SampledPredictor, likelihood: Likelihood, values: jax.Array
) -> DensityFamily:
    """Returns the family of a sampled model, which needs a prediction for each scale."""

    def make_density(scale: jax.Array) -> Callable[[jax.Array], jax.Array]:
        scaled = dataclasses.replace(predictor, calibration=Calibration(scale))
        if isinstance(likelihood, Gaussian):
            return _make_gaussian_density(values, regression.compute_regression(scaled, likelihood))
        return _make_mixture_density(
            likelihood, values, loops.stack_samples(scaled, scaled.evaluate_sample)
        )

    return make_density


def _make_linear_gaussian_family(
    predictor: Predictor, likelihood: Gaussian, values: jax.Array
) -> DensityFamily:
    """Returns the family of a linearized regression. The variance between members is not scaled."""
    prediction = regression.compute_regression(predictor, likelihood)
    means, _ = jax.vmap(likelihood.mean_and_noise)(predictor.model.evaluate_at_means())
    between_members = means.var(0)
    within_members = jnp.maximum(prediction.epistemic_variance - between_members, 0)

    def make_density(scale: jax.Array) -> Callable[[jax.Array], jax.Array]:
        variance = between_members + scale.astype(within_members.dtype) ** 2 * within_members
        return _make_gaussian_density(values, prediction._replace(epistemic_variance=variance))

    return make_density


def _make_quadrature_family(
    predictor: ExactPredictor, likelihood: Likelihood, values: jax.Array
) -> DensityFamily:
    """Returns the family of an element-wise likelihood that has no factor to calibrate."""
    means, variances = predictor.model.evaluate_at_means(), predictor.compute_variances()

    def make_density(scale: jax.Array) -> Callable[[jax.Array], jax.Array]:
        log_density = output_gaussian.integrate_log_density(
            lambda outputs: likelihood.log_prob(outputs, values),
            means,
            scale.astype(means.dtype) ** 2 * variances,
        )
        return lambda factor: log_density

    return make_density


def _make_linear_mixture_family(
    predictor: Predictor, likelihood: Likelihood, values: jax.Array
) -> DensityFamily:
    """Returns the family of a linearized model, whose output samples are computed only once."""
    means = predictor.model.evaluate_at_means()[:, None]
    if isinstance(predictor, ExactPredictor) and not likelihood.per_row:
        levels = (
            jnp.arange(_QUADRATURE_POINT_COUNT, dtype=means.dtype) + 0.5
        ) / _QUADRATURE_POINT_COUNT
        deltas = jnp.einsum(
            "k,m...->mk...", norm.ppf(levels), jnp.sqrt(predictor.compute_variances())
        )
    else:
        samples = predictor.get_output_samples(_QUADRATURE_POINT_COUNT)
        outputs = loops.stack_samples(samples, samples.evaluate_sample)
        deltas = jnp.where(
            jnp.isfinite(means), outputs.reshape(len(means), -1, *means.shape[2:]) - means, 0
        )
    return lambda scale: _make_mixture_density(
        likelihood, values, jnp.concatenate(means + scale.astype(means.dtype) * deltas)
    )


def _make_family(predictor: Predictor, likelihood: Likelihood, values: jax.Array) -> DensityFamily:
    if not isinstance(predictor, (LinearizedPredictor, ExactPredictor)):
        return _make_sampled_family(predictor, likelihood, values)
    if isinstance(likelihood, Gaussian):
        return _make_linear_gaussian_family(predictor, likelihood, values)
    if isinstance(predictor, ExactPredictor) and not (likelihood.per_row or likelihood.calibrates):
        return _make_quadrature_family(predictor, likelihood, values)
    return _make_linear_mixture_family(predictor, likelihood, values)


def _fit_factor(family: DensityFamily, targets: Targets, log2_scale: jax.Array) -> _Candidate:
    """Returns the candidate with the likelihood's best factor at `log2_scale`."""
    compute_log_density = family(2**log2_scale)

    def compute_nll(log_factor: jax.Array) -> jax.Array:
        total = targets.apply_weights(compute_log_density(jnp.exp(log_factor))).sum()
        # A weak prior keeps the temperature above 0 when no held-out example is misclassified.
        return log_factor**2 / 2 - total.astype(log_factor.dtype)

    def bisect(step: jax.Array, midpoint: jax.Array) -> jax.Array:
        step_size = _FACTOR_RADIUS / 2 * 0.5 ** step.astype(midpoint.dtype)
        return midpoint - jnp.sign(jax.grad(compute_nll)(midpoint)) * step_size

    log_factor = jax.lax.fori_loop(0, _BISECTION_STEPS, bisect, jnp.zeros_like(log2_scale))
    nll = jnp.nan_to_num(compute_nll(log_factor), nan=jnp.inf, posinf=jnp.inf)
    return _Candidate(nll, log2_scale, log_factor)


def _select_candidate(candidates: _Candidate) -> _Candidate:
    """Returns the best of the stacked `candidates`, if the data reject both a scale of 0 and of 1.

    Otherwise it returns the one closest to 1 among those that fit as well. A temperature alone
    often fits as well, and the best scale would then erase the epistemic uncertainty.
    """
    is_acceptable = candidates.nll <= candidates.nll.min() + _NLL_TOLERANCE
    distance = jnp.where(is_acceptable, jnp.abs(candidates.log2_scale), jnp.inf)
    cost = jnp.where(is_acceptable[0] | is_acceptable[_GRID_RADIUS], distance, candidates.nll)
    return jax.tree.map(lambda x: x[cost.argmin()], candidates)


def _search(family: DensityFamily, targets: Targets) -> tuple[jax.Array, jax.Array]:
    """Returns the scale of σ and the likelihood's factor, which is NaN if no NLL is finite."""
    grid = [_GRID_SPACING * i for i in range(-_GRID_RADIUS, _GRID_RADIUS + 1)]
    offsets = [
        sign * _GRID_SPACING / 2**i for i in range(1, _REFINEMENT_STEPS + 1) for sign in (1, -1)
    ]
    steps = jnp.array(grid + offsets, jnp.float32)

    def try_scale(index: jax.Array, candidates: _Candidate) -> _Candidate:
        origin = jnp.where(index < len(grid), 0, _select_candidate(candidates).log2_scale)
        candidate = _fit_factor(family, targets, origin + steps[index])
        return jax.tree.map(lambda stack, x: stack.at[index].set(x), candidates, candidate)

    untried = _Candidate(*[jnp.full_like(steps, jnp.inf)] * 3)
    best = _select_candidate(jax.lax.fori_loop(0, len(steps), try_scale, untried))
    return 2**best.log2_scale, jnp.where(jnp.isfinite(best.nll), jnp.exp(best.log_factor), jnp.nan)


def calibrate(
    key: jax.Array | None,
    posterior: Posterior | Mixture,
    fn: Callable[..., Any],
    *args: Any,
    targets: Any,
    likelihood: Likelihood | None = None,
    noise_std: ArrayLike | None = None,
    num_samples: int | None = 32,
    chunk_size: int = 1,
) -> Calibration:
    """Finds the scale of σ, and the temperature or the noise level, that fit held-out data best.

    The scale may lie between 2⁻²⁴ and 2²⁴. If the data allow a scale of 0 or of 1, it is the one
    closest to 1 that fits within 2 nats of the best. It costs one prediction for a linearized
    posterior, and else 27. Except for a Gaussian likelihood, it holds the outputs of all samples in
    memory.

    Args:
        key: As for `predict`.
        posterior: A `Posterior` or a `Mixture`.
        fn: `fn(params, *args)` returns what the likelihood takes.
        *args: The held-out inputs, for `fn`.
        targets: Their labels or values, or a pair of those and a mask.
        likelihood: One of `likelihoods`. None means `Gaussian(noise_std)` if that is given or `fn`
            returns a pair, and else `Categorical()`.
        noise_std: As for `predict_regression`.
        num_samples: As for `predict`.
        chunk_size: As for `predict`.

    Returns:
        Three numbers, to save with the posterior and to pass as `calibration`.

    Examples:
        >>> key, x = jax.random.key(0), jnp.linspace(-1, 1, 1000)
        >>> y = 2 * x + 0.3 * jax.random.normal(key, x.shape)
        >>> posterior = bo.Posterior(mean=jnp.array(2.0), std=jnp.array(0.01))
        >>> calibration = bo.calibrate(key, posterior, jnp.multiply, x, targets=y, noise_std=1.0)
        >>> print(f"{calibration.noise_scale:.1f}")
        0.3
    """
    get_members(posterior)  # Stored samples are refused.
    predictor = make_predictor(key, posterior, fn, args, num_samples, chunk_size)
    outputs = predictor.model.output_shapes
    if likelihood is None and noise_std is None and hasattr(outputs, "shape"):
        likelihood = Categorical()
    likelihood = regression.resolve_likelihood(likelihood, noise_std)
    targets, are_valid = densities.check_targets(targets, likelihood, outputs)
    if isinstance(likelihood, Categorical) and isinstance(predictor, SampledPredictor):
        # This raises if the outputs are probabilities.
        classes.compute_classification(
            dataclasses.replace(predictor, samples_per_member=2, chunk_size=1)
        )
    scale, factor = jaxpr_cache.trace_and_run(
        lambda: _search(_make_family(predictor, likelihood, targets.values), targets)
    )
    message = "The held-out NLL is not finite. Check the model's outputs, and the noise, for NaN."
    scale = checks.check_values(scale, are_valid & jnp.isfinite(factor), lambda: message)
    result = Calibration(scale, *jnp.ones(2, jnp.float32))
    return result._replace(**{likelihood.calibrates: factor}) if likelihood.calibrates else result
