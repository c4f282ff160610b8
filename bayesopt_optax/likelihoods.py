"""How targets depend on a model's outputs, for `laplace`, `calibrate` and `predict_log_density`.

Targets may be a pair `(targets, mask)`. The mask weights each target's log density. Targets with
weight 0 are ignored, and may hold anything.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import stats
from jax.typing import ArrayLike

from bayesopt_optax._compiler import decompositions
from bayesopt_optax._util import checks, dtypes

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Likelihood", "Poisson"]

_MIN_STIRLING_COUNT = 100


class Likelihood(abc.ABC):
    """The base of all likelihoods. One of your own needs only `log_prob`.

    Attributes:
        per_row: Whether the outputs' last axis belongs to one target, as a row of logits does.
            Otherwise each output has a target.
        accepts: What a target must be, in words.
        calibrates: The field of `Calibration` that `scaled_log_prob` takes, if any.

    Examples:
        >>> class Exponential(bo.likelihoods.Likelihood):
        ...     def log_prob(self, log_rate, y):
        ...         return log_rate - jnp.exp(log_rate) * y
        >>> print(Exponential().log_prob(jnp.zeros(2), jnp.ones(2)))
        [-1. -1.]
    """

    per_row: ClassVar[bool] = False
    accepts: ClassVar[str] = "finite"
    calibrates: ClassVar[str | None] = None

    @abc.abstractmethod
    def log_prob(self, outputs: Any, targets: jax.Array) -> jax.Array:
        """Returns the log density of each target."""

    def scaled_log_prob(self, outputs: Any, targets: jax.Array, factor: jax.Array) -> jax.Array:
        """Returns `log_prob` after calibration by `factor`."""
        return self.log_prob(outputs, targets)

    def target_shape(self, outputs: Any) -> tuple[int, ...]:
        """Returns the shape of the targets. Raises if the outputs have the wrong form."""
        if not hasattr(outputs, "shape"):
            raise ValueError(
                f"The model returned a {type(outputs).__name__}, but {type(self).__name__} needs "
                "one array. Return only the outputs that the targets depend on."
            )
        return outputs.shape[:-1] if self.per_row else outputs.shape

    def valid(self, outputs: Any, targets: jax.Array) -> jax.Array:
        """Returns which targets are in the support."""
        return jnp.isfinite(targets)

    def score(self, outputs: Any, targets: jax.Array, noise: Any) -> Any:
        """Returns R ε, for `noise` ε like `outputs`, where R Rᵀ is the curvature of −`log_prob`.

        Here that is its Hessian in the outputs, less any negative part.
        """
        gradient_fn = jax.grad(lambda f: -self.log_prob(f, targets).sum())

        def compute_hvp(direction: jax.Array) -> jax.Array:
            return jax.jvp(gradient_fn, (outputs,), (jnp.broadcast_to(direction, outputs.shape),))[
                1
            ]

        if not self.per_row:
            return jnp.sqrt(jnp.maximum(compute_hvp(jnp.ones((), outputs.dtype)), 0)) * noise
        identity = jnp.eye(outputs.shape[-1], dtype=outputs.dtype)
        hessians = jax.vmap(compute_hvp, 0, -1)(identity)
        values, vectors = decompositions.decompose(jnp.linalg.eigh, hessians)
        return jnp.matvec(vectors, jnp.sqrt(jnp.maximum(values, 0)) * noise)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian(Likelihood):
    """Regression. The model returns the mean, or `(mean, noise_std)` if it predicts the noise.

    Attributes:
        noise_std: A number, or an array with one for each output or for each target. If the model
            does not predict it either, `laplace` estimates one for each output.

    Examples:
        >>> print(f"{bo.likelihoods.Gaussian(2.0).log_prob(jnp.zeros(()), jnp.ones(())):.2f}")
        -1.74
    """

    noise_std: ArrayLike | None = None
    calibrates = "noise_scale"

    def mean_and_noise(self, outputs: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the mean, and the noise's standard deviation in that shape, NaN if negative."""
        mean, std = outputs if self.noise_std is None else (outputs, self.noise_std)
        std = jnp.asarray(std).astype(mean.dtype)
        std = jnp.broadcast_to(jnp.where(std < 0, jnp.nan, std), mean.shape)
        return mean, jnp.zeros_like(mean) + std

    def log_prob(self, outputs: Any, targets: jax.Array) -> jax.Array:
        return self.scaled_log_prob(outputs, targets, jnp.ones(()))

    def scaled_log_prob(self, outputs: Any, targets: jax.Array, factor: jax.Array) -> jax.Array:
        mean, std = self.mean_and_noise(outputs)
        return stats.norm.logpdf(targets.astype(mean.dtype), mean, factor.astype(std.dtype) * std)

    def target_shape(self, outputs: Any) -> tuple[int, ...]:
        is_pair = isinstance(outputs, (tuple, list))
        if is_pair == (self.noise_std is not None) or (is_pair and len(outputs) != 2):
            raise ValueError(
                f"The model returned {'a pair' if is_pair else 'no pair'} and `noise_std` is "
                f"{self.noise_std}. Return the mean and pass `noise_std`, or return "
                "`(mean, noise_std)` and pass none."
            )
        mean = super().target_shape(outputs[0] if is_pair else outputs)
        std = outputs[1].shape if is_pair else np.shape(self.noise_std)  # type: ignore[arg-type]
        if std != mean[len(mean) - len(std) :] and (np.prod(std) > 1 or len(std) > len(mean)):
            raise ValueError(
                f"The mean has shape {mean} and the noise has shape {std}. Make the noise a "
                "scalar, or give it the mean's shape or its last axes."
            )
        return mean

    def score(self, outputs: Any, targets: jax.Array, noise: Any) -> Any:
        """A predicted noise must have the mean's shape. Its Fisher information is 2 / σ²."""
        std = self.mean_and_noise(outputs)[1]
        return (
            noise / std if self.noise_std is not None else (noise[0] / std, noise[1] * 2**0.5 / std)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Categorical(Likelihood):
    """Classification. The model returns logits of shape (..., classes), also for each token.

    Examples:
        >>> print(bo.likelihoods.Categorical().log_prob(jnp.zeros((1, 4)), jnp.array([2])).round(2))
        [-1.39]
    """

    per_row, calibrates = True, "temperature"
    accepts = "whole numbers from 0 to the number of classes less 1"

    def log_prob(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return self.scaled_log_prob(outputs, targets, jnp.ones(()))

    def scaled_log_prob(self, outputs: Any, targets: jax.Array, factor: jax.Array) -> jax.Array:
        is_target = jax.nn.one_hot(targets.astype(jnp.int32), outputs.shape[-1], dtype=bool)
        return jnp.where(is_target, dtypes.compute_log_softmax(outputs, factor), 0).sum(-1)

    def target_shape(self, outputs: Any) -> tuple[int, ...]:
        checks.check_logits(outputs)
        return outputs.shape[:-1]

    def valid(self, outputs: Any, targets: jax.Array) -> jax.Array:
        indices = jnp.clip(targets.astype(jnp.int32), 0, outputs.shape[-1] - 1)
        return indices.astype(targets.dtype) == targets

    def score(self, outputs: jax.Array, targets: jax.Array, noise: jax.Array) -> jax.Array:
        probs = jax.nn.softmax(outputs)
        weighted = jnp.sqrt(probs) * noise
        return weighted - probs * weighted.sum(-1, keepdims=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Binary targets. The model returns one logit for each target.

    Examples:
        >>> print(bo.likelihoods.Bernoulli().log_prob(jnp.zeros(1), jnp.ones(1)).round(2))
        [-0.69]
    """

    accepts, calibrates = "between 0 and 1", "temperature"

    def log_prob(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return -optax.sigmoid_binary_cross_entropy(outputs, targets.astype(outputs.dtype))

    def scaled_log_prob(self, outputs: Any, targets: jax.Array, factor: jax.Array) -> jax.Array:
        return self.log_prob(outputs / factor.astype(outputs.dtype), targets)

    def valid(self, outputs: Any, targets: jax.Array) -> jax.Array:
        return jnp.abs(dtypes.upcast(targets) - 0.5) <= 0.5

    def score(self, outputs: jax.Array, targets: jax.Array, noise: jax.Array) -> jax.Array:
        return noise / (2 * jnp.cosh(outputs / 2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Poisson(Likelihood):
    """Counts. The model returns the logarithm of each one's rate.

    Examples:
        >>> print(f"{bo.likelihoods.Poisson().log_prob(jnp.zeros(()), jnp.array(2)):.2f}")
        -1.69
    """

    accepts = "finite and not negative"

    def log_prob(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        counts = targets.astype(outputs.dtype)
        is_large = counts >= _MIN_STIRLING_COUNT
        direct = counts * outputs - jnp.exp(outputs) - jax.lax.lgamma(counts + 1)
        # For a large count those terms cancel, so log(count!) is expanded by Stirling's series.
        large = jnp.where(is_large, counts, 1)
        log_ratio = jnp.where(is_large, outputs, 0) - jnp.log(large)
        log_peak = -jnp.log(math.tau * large) / 2 - 1 / (12 * large)
        return jnp.where(is_large, log_peak + large * (log_ratio - jnp.expm1(log_ratio)), direct)

    def valid(self, outputs: Any, targets: jax.Array) -> jax.Array:
        return jnp.isfinite(targets) & (dtypes.upcast(targets) >= 0)
