"""Class probabilities and their uncertainty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._prediction import loops
from bayesopt_optax._prediction.predictors import (
    Calibration,
    PosteriorLike,
    Predictor,
    make_predictor,
)
from bayesopt_optax._util import checks, dtypes


class Classification(NamedTuple):
    """The result of `predict_classes`. Uncertainties are in nats, one for each example.

    Attributes:
        probs: Class probabilities, averaged over samples.
        log_probs: Their logarithms, which stay finite where `probs` underflows.
        total: The entropy of `probs`.
        aleatoric: The mean entropy of one sample's prediction: ambiguity in the data.
        epistemic: `total - aleatoric`: the mutual information. One sample gives NaN.
    """

    probs: jax.Array
    log_probs: jax.Array
    total: jax.Array
    aleatoric: jax.Array
    epistemic: jax.Array


class _RunningTotals(NamedTuple):
    """The log mean probabilities, and sums over the samples so far."""

    log_mean: jax.Array
    entropy_sum: jax.Array
    divergence_sum: jax.Array
    are_probabilities: jax.Array


def _compute_entropy(log_probs: jax.Array) -> jax.Array:
    return -jnp.sum(jnp.exp(log_probs) * log_probs, -1)


def _compute_divergence_term(log_ratio: jax.Array) -> jax.Array:
    """Returns r log r − r + 1 without cancellation near r = 1. Weighted by q, it sums to KL."""
    is_small = jnp.abs(log_ratio) < 0.1
    d = jnp.where(is_small, log_ratio, 0)
    series = d * d * (1 / 2 + d * (1 / 3 + d * (1 / 8 + d / 30)))
    return jnp.where(is_small, series, jnp.exp(log_ratio) * (log_ratio - 1) + 1)


def _update_log_mean(
    log_mean: jax.Array, log_probs: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the log mean with sample number `count`, and the increase in the sum of KLs to it."""
    log_mean = jnp.where(count == 1, log_probs, log_mean)
    is_close = jnp.abs(log_probs - log_mean) < 1
    difference = jnp.where(is_close, log_probs - log_mean, 0)
    shift = jnp.log1p(jnp.expm1(difference) / count)
    log_previous_sum = log_mean + jnp.log(jnp.maximum(count - 1, 1))
    direct = jnp.logaddexp(log_previous_sum, log_probs) - jnp.log(count)
    updated = jnp.where(is_close, log_mean + shift, direct)
    new_term = _compute_divergence_term(jnp.where(is_close, difference - shift, log_probs - direct))
    previous_term = _compute_divergence_term(jnp.where(is_close, -shift, log_mean - direct))
    return updated, jnp.sum(jnp.exp(updated) * (new_term + (count - 1) * previous_term), -1)


@jaxpr_cache.jit_unless_traced
def _classify(predictor: Predictor) -> tuple[Classification, jax.Array]:
    """Returns the prediction, and whether the function returned probabilities and not logits."""
    shapes = predictor.model.output_shapes
    checks.check_logits(shapes)
    samples, at_mean = predictor.get_output_samples(), predictor.model.evaluate_at_mean()

    def sums_to_one(rows: jax.Array) -> jax.Array:
        # Probabilities may have been rounded to half precision inside the function.
        error, is_half = jnp.abs(rows.sum(-1) - 1), shapes.dtype in (jnp.bfloat16, jnp.float16)
        return jnp.all(error < (0.02 if is_half or error.size >= 8 else 1e-5))

    def accumulate(totals: _RunningTotals, logits: jax.Array, index: jax.Array) -> _RunningTotals:
        log_probs = dtypes.compute_log_softmax(logits, predictor.calibration.temperature)
        count = (index + 1).astype(logits.dtype)
        log_mean, divergence = _update_log_mean(totals.log_mean, log_probs, count)
        return _RunningTotals(
            log_mean,
            totals.entropy_sum + _compute_entropy(log_probs),
            totals.divergence_sum + divergence,
            totals.are_probabilities & sums_to_one(logits),
        )

    zeros = jnp.zeros_like(at_mean.sum(-1))
    are_probabilities = jnp.all(at_mean >= 0) & sums_to_one(at_mean) & (at_mean.size > 0)
    initial = _RunningTotals(jnp.zeros_like(at_mean), zeros, zeros, are_probabilities)
    totals = loops.reduce_samples(samples, samples.evaluate_sample, accumulate, initial)
    log_mean = jax.nn.log_softmax(jnp.where(totals.are_probabilities, jnp.nan, totals.log_mean))
    nan_mask, count = jnp.where(totals.are_probabilities, jnp.nan, zeros), samples.sample_count
    result = Classification(
        # XLA's exp on CPU can turn NaN into a number.
        probs=jnp.where(jnp.isnan(log_mean), jnp.nan, jnp.exp(log_mean)),
        log_probs=jnp.where(log_mean < -dtypes.MAX_LOGIT / 2, -jnp.inf, log_mean),
        total=_compute_entropy(log_mean),
        aleatoric=totals.entropy_sum / count + nan_mask,
        epistemic=totals.divergence_sum / count + (nan_mask if count > 1 else jnp.nan),
    )
    return result, totals.are_probabilities


def compute_classification(predictor: Predictor) -> Classification:
    """Returns the prediction. If the outputs are probabilities, raises, or if traced gives NaN."""
    result, are_probabilities = _classify(predictor)
    if not checks.is_traced(are_probabilities) and are_probabilities:
        raise ValueError(
            "`fn` returned rows that are non-negative and sum to 1, so they are probabilities. "
            "Return the logits, before the softmax."
        )
    return result


def predict_classes(
    key: jax.Array | None,
    posterior: PosteriorLike,
    fn: Callable[..., jax.Array],
    *args: Any,
    num_samples: int | None = 32,
    chunk_size: int = 1,
    linearized: bool | None = None,
    calibration: Calibration | None = None,
) -> Classification:
    """Returns class probabilities averaged over the posterior, with their uncertainty.

    `fn(params, *args)` returns logits, with the classes on the last axis and −∞ for a masked one.
    The other arguments are those of `predict`; `linearized` applies to the logits. With
    `num_samples=None` their Gaussian is exact, and the softmax is averaged over 1,024 fixed points.

    Examples:
        >>> posterior = bo.Posterior(mean=jnp.eye(2), std=jnp.full((2, 2), 0.5))
        >>> x = jnp.array([[0.1, 0.0], [5.0, 5.0]])
        >>> result = bo.predict_classes(jax.random.key(0), posterior, lambda w, x: x @ w, x)
        >>> result.probs.shape, bool(result.epistemic[1] > 10 * result.epistemic[0])
        ((2, 2), True)
    """
    predictor = make_predictor(
        key, posterior, fn, args, num_samples, chunk_size, linearized, calibration
    )
    return compute_classification(predictor)
