"""The predictive density of targets."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._prediction import loops, output_gaussian, regression
from bayesopt_optax._prediction.loops import OutputSamples
from bayesopt_optax._prediction.predictors import (
    Calibration,
    ExactPredictor,
    PosteriorLike,
    Predictor,
    make_predictor,
)
from bayesopt_optax._util import checks, dtypes
from bayesopt_optax._util.targets import Targets, format_target_error
from bayesopt_optax.likelihoods import Gaussian, Likelihood


def check_targets(argument: Any, likelihood: Likelihood, outputs: Any) -> tuple[Targets, jax.Array]:
    """Returns the targets, and whether they are valid. Invalid concrete ones raise."""
    targets = Targets.from_argument(argument, likelihood, outputs)
    are_valid, values = targets.are_valid(likelihood, outputs), targets.values
    checks.check_values(
        0.0, are_valid, lambda: format_target_error(likelihood, values.min(), values.max())
    )
    return targets, are_valid


def _compute_log_mean(
    samples: OutputSamples, log_prob_fn: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Returns the log of the mean of exp(`log_prob_fn(index)`) over `samples`."""
    initial = jnp.full_like(log_prob_fn(jnp.int32(0)), -jnp.inf)
    total = loops.reduce_samples(
        samples, log_prob_fn, lambda total, x, _: jnp.logaddexp(total, x), initial
    )
    return total - math.log(samples.sample_count)


def _compute_exact_gaussian_density(
    predictor: ExactPredictor, likelihood: Gaussian, values: jax.Array, noise_scale: jax.Array
) -> jax.Array:
    means, noise_stds = jax.vmap(likelihood.mean_and_noise)(predictor.model.evaluate_at_means())
    variances = predictor.compute_variances(lambda outputs: likelihood.mean_and_noise(outputs)[0])
    stds = jnp.sqrt(variances + (noise_stds * noise_scale.astype(means.dtype)) ** 2)
    return jax.nn.logmeanexp(norm.logpdf(values[None].astype(means.dtype), means, stds), 0)


def _compute_log_density(
    predictor: Predictor, likelihood: Likelihood, values: jax.Array
) -> jax.Array:
    field = likelihood.calibrates
    factor = dtypes.upcast(getattr(predictor.calibration, field) if field else 1.0)

    def compute_log_prob(outputs: Any) -> jax.Array:
        return likelihood.scaled_log_prob(outputs, values, factor)

    if isinstance(predictor, ExactPredictor):
        if isinstance(likelihood, Gaussian):
            return _compute_exact_gaussian_density(predictor, likelihood, values, factor)
        if not likelihood.per_row:
            moments = predictor.model.evaluate_at_means(), predictor.compute_variances()
            return output_gaussian.integrate_log_density(compute_log_prob, *moments)
    elif isinstance(likelihood, Gaussian) and likelihood.noise_std is None:
        return _compute_log_mean(
            predictor, lambda i: compute_log_prob(predictor.evaluate_mean_and_noise(i))
        )
    samples = predictor.get_output_samples()
    return _compute_log_mean(samples, lambda i: compute_log_prob(samples.evaluate_sample(i)))


def predict_log_density(
    key: jax.Array | None,
    posterior: PosteriorLike,
    fn: Callable[..., Any],
    *args: Any,
    targets: Any,
    likelihood: Likelihood | None = None,
    noise_std: ArrayLike | None = None,
    num_samples: int | None = 32,
    chunk_size: int = 1,
    linearized: bool | None = None,
    calibration: Calibration | None = None,
) -> jax.Array:
    """Returns the log density of each of `targets`, averaging the likelihood over the posterior.

    `likelihood` defaults to `likelihoods.Gaussian(noise_std)`, and a masked target gets 0. The
    other arguments are those of `predict`. Where the epistemic σ is many times the noise, few
    samples come near a target, and the estimate is too low unless there are hundreds, or it is
    exact.

    Examples:
        >>> posterior, key = bo.Posterior(jnp.array(0.0), jnp.array(0.6)), jax.random.key(0)
        >>> log_density = bo.predict_log_density(
        ...     key, posterior, jnp.positive, targets=0.0, noise_std=0.8, num_samples=10_000
        ... )
        >>> print(f"{log_density:.1f}")
        -0.9
    """
    predictor = make_predictor(
        key, posterior, fn, args, num_samples, chunk_size, linearized, calibration
    )
    likelihood = regression.resolve_likelihood(likelihood, noise_std)
    targets, are_valid = check_targets(targets, likelihood, predictor.model.output_shapes)

    def compute_densities() -> tuple[jax.Array, jax.Array]:
        densities = targets.apply_weights(
            _compute_log_density(predictor, likelihood, targets.values)
        )
        min_noise = jnp.zeros(())
        if isinstance(likelihood, Gaussian):
            min_noise = regression.compute_min_noise(predictor, likelihood)
        return jnp.where(are_valid, densities, jnp.nan), min_noise

    densities, min_noise = jaxpr_cache.trace_and_run(compute_densities)
    regression.check_noise_nonnegative(min_noise)
    return densities
