"""Predictive means, variances and intervals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._prediction.predictors import (
    Calibration,
    PosteriorLike,
    Predictor,
    make_predictor,
)
from bayesopt_optax._util import checks, dtypes
from bayesopt_optax.likelihoods import Gaussian, Likelihood


class Regression(NamedTuple):
    """The result of `predict_regression`. Every field has the shape of the model's output.

    Attributes:
        mean: The predicted mean, averaged over samples.
        epistemic_variance: Its variance over the posterior. One sample gives NaN.
        aleatoric_variance: The variance of the observation noise, averaged over samples.
    """

    mean: jax.Array
    epistemic_variance: jax.Array
    aleatoric_variance: jax.Array

    @property
    def std(self) -> jax.Array:
        """The standard deviation of a new observation."""
        return jnp.sqrt(self.epistemic_variance + self.aleatoric_variance)

    def interval(self, level: ArrayLike = 0.9) -> tuple[jax.Array, jax.Array]:
        """Returns the bounds of the central Gaussian interval for a new observation."""
        checks.check_scalars(checks.OPEN_UNIT_INTERVAL, level=level)
        std = self.std
        radius = ndtri((1 + jnp.asarray(level, std.dtype)) / 2) * std
        return self.mean - radius, self.mean + radius


def resolve_likelihood(likelihood: Likelihood | None, noise_std: ArrayLike | None) -> Likelihood:
    """Returns `likelihood`, or `Gaussian(noise_std)` if that is None."""
    if likelihood is None:
        return Gaussian(noise_std)
    if not isinstance(likelihood, Likelihood) or noise_std is not None:
        raise TypeError(
            f"`likelihood` is {likelihood!r} and `noise_std` is {noise_std}. Pass only one: an "
            "instance such as `likelihoods.Categorical()`, or the noise of a Gaussian."
        )
    return likelihood


def compute_regression(predictor: Predictor, likelihood: Gaussian) -> Regression:
    """Returns the predictive mean and variances."""

    def compute_noise_variance(outputs: Any) -> jax.Array:
        noise_std = likelihood.mean_and_noise(outputs)[1]
        return (noise_std * dtypes.cast_like(predictor.calibration.noise_scale, noise_std)) ** 2

    moments, noise_variance = predictor.compute_moments(
        lambda outputs: likelihood.mean_and_noise(outputs)[0], compute_noise_variance
    )
    return Regression(moments.mean, moments.variance, noise_variance)


def compute_min_noise(predictor: Predictor, likelihood: Gaussian) -> jax.Array:
    """Returns the smallest standard deviation of the noise if that is negative, and else 0."""
    noise_std = likelihood.noise_std
    if noise_std is None:
        noise_std = predictor.model.evaluate_at_mean()[1]
    return jnp.min(jnp.asarray(noise_std), initial=0)


def check_noise_nonnegative(min_noise: jax.Array) -> None:
    """Raises for a concrete, negative `min_noise`. Under a trace, predictions are NaN instead."""
    if not checks.is_traced(min_noise) and float(min_noise) < 0:
        raise ValueError(
            f"The noise's standard deviation is as low as {float(min_noise):.3g}, but cannot be "
            "negative. If the model predicts its logarithm, apply `jnp.exp`."
        )


@jaxpr_cache.jit_unless_traced
def _predict(predictor: Predictor, likelihood: Gaussian) -> tuple[Regression, jax.Array]:
    return compute_regression(predictor, likelihood), compute_min_noise(predictor, likelihood)


def predict_regression(
    key: jax.Array | None,
    posterior: PosteriorLike,
    fn: Callable[..., Any],
    *args: Any,
    likelihood: Likelihood | None = None,
    noise_std: ArrayLike | None = None,
    num_samples: int | None = 32,
    chunk_size: int = 1,
    linearized: bool | None = None,
    calibration: Calibration | None = None,
) -> Regression:
    """Returns the predictive mean, with its epistemic and aleatoric variance.

    `fn(params, *args)` returns the mean if `noise_std` gives the standard deviation of the
    observation noise, or in its place a Gaussian `likelihood`, such as that of `laplace`. Otherwise
    it returns `(mean, noise_std)`. The other arguments are those of `predict`; `linearized` applies
    to the mean, and takes the noise at the posterior's mean.

    Examples:
        >>> posterior = bo.Posterior(mean=jnp.array(2.0), std=jnp.array(0.1))
        >>> result = bo.predict_regression(
        ...     jax.random.key(0), posterior, jnp.multiply, 3.0, noise_std=0.4, num_samples=10_000
        ... )
        >>> print("{:.1f} to {:.1f}".format(*result.interval(0.9)))
        5.2 to 6.8
    """
    predictor = make_predictor(
        key, posterior, fn, args, num_samples, chunk_size, linearized, calibration
    )
    likelihood = resolve_likelihood(likelihood, noise_std)
    if not isinstance(likelihood, Gaussian):
        raise TypeError(
            f"`likelihood` is {likelihood!r}, but `predict_regression` needs a `Gaussian`. For "
            "the moments of another likelihood's mean, use `predict` with a `link`."
        )
    likelihood.target_shape(predictor.model.output_shapes)
    noise_std = likelihood.noise_std
    noise_std = None if noise_std is None else dtypes.upcast(jnp.asarray(noise_std))
    regression, min_noise = _predict(predictor, Gaussian(noise_std))
    check_noise_nonnegative(min_noise)
    return regression
