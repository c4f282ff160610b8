"""Scores for probabilistic predictions: arrays in, numbers out.

Class probabilities have shape `(..., classes)` and integer labels have shape `(...)`. Regression
arguments all have one shape, except that `std` may be a scalar. Nothing is broadcast. Invalid
values raise an error; under `jit` or `vmap`, where they are not known in time, the score is NaN.
NumPy float64 arrays and lists are compared and subtracted in float64, whatever JAX's precision.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from bayesopt_optax._util import checks, devices, dtypes, trees

__all__ = [
    "ReliabilityBins",
    "auroc",
    "brier",
    "coverage",
    "crps",
    "ece",
    "gaussian_nll",
    "nll",
    "reliability_bins",
]


class ReliabilityBins(NamedTuple):
    """The result of `reliability_bins`. An empty bin has 0 in every field.

    Attributes:
        confidence: The mean probability of the predicted class in each bin.
        accuracy: The fraction of correct predictions in each bin.
        share: The fraction of all examples in each bin.
    """

    confidence: jax.Array
    accuracy: jax.Array
    share: jax.Array


def _get_array_library(*values: Any) -> Any:
    """Returns NumPy if that keeps digits which JAX would round away, else `jax.numpy`."""
    if any(map(checks.is_traced, jax.tree.leaves(values))):
        return jnp
    on_host = (np.asarray(x) for x in values if not isinstance(x, jax.Array))
    return np if any(x.ndim and x.dtype.itemsize == 8 for x in on_host) else jnp


def _convert_array(xp: Any, name: str, value: ArrayLike) -> Any:
    array = np.asarray(value, float) if xp is np else dtypes.upcast(jnp.asarray(value))
    if array.size == 0:
        raise ValueError(f"`{name}` has shape {array.shape}. Pass at least one example.")
    return checks.check_values(
        array, ~xp.isnan(array), lambda: f"`{name}` holds NaN. Drop those examples, or fix them."
    )


def _convert_same_shape(**values: ArrayLike) -> list[Any]:
    xp = _get_array_library(*values.values())
    arrays = {name: _convert_array(xp, name, value) for name, value in values.items()}
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"`{name}` has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(
            f"The shapes must be equal, but {shapes}. `x[:, 0]` turns (n, 1) into (n,)."
        )
    return list(arrays.values())


def _convert_labels(labels: Any, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns `labels` for scores of `shape` as indices, and whether they are valid, or raises."""
    values = jnp.asarray(labels)
    if not shape or shape[-1] < 2 or values.shape != shape[:-1]:
        raise ValueError(
            f"The predictions have shape {shape} and `labels` has shape {values.shape}, but they "
            "must be (..., classes) and (...), with two classes or more. Pass class indices, not "
            "one-hot rows or a column. For one binary probability p, pass "
            "`jnp.stack([1 - p, p], axis=-1)`."
        )
    indices = jnp.clip(values.astype(jnp.int32), 0, shape[-1] - 1)
    is_valid = jnp.all(indices.astype(values.dtype) == values)
    if not checks.is_traced(is_valid) and not is_valid:
        raise ValueError(
            f"`labels` ranges from {values.min()} to {values.max()}, but must hold whole numbers "
            f"from 0 to {shape[-1] - 1}. Renumber the classes, and drop any padding."
        )
    return indices, is_valid


def _convert_class_inputs(
    probs: ArrayLike, labels: ArrayLike, log: bool = False
) -> tuple[Any, Any, Any]:
    """Returns the array library, and checked probabilities and labels with one example a row."""
    xp = jnp if checks.is_traced(labels) else _get_array_library(probs)
    scores = _convert_array(xp, "probs", probs)
    indices, is_valid = _convert_labels(labels, scores.shape)
    probabilities = xp.exp(xp.minimum(scores, 80)) if log else scores
    sums = probabilities.sum(-1)
    scores = checks.check_values(
        scores,
        jnp.asarray((probabilities.min(-1) >= 0) & (xp.abs(sums - 1) < 0.02)) & is_valid,
        lambda: (
            f"`probs` must hold probabilities, but they range from {probabilities.min():.3g} to "
            f"{probabilities.max():.3g} and rows sum to between {sums.min():.3g} and "
            f"{sums.max():.3g}. If these are logits, apply `jax.nn.{'log_' * log}softmax`."
        ),
    )
    return xp, scores.reshape(-1, scores.shape[-1]), xp.asarray(indices.ravel())


def _propagate_nan(score: Any, *arrays: Any) -> jax.Array:
    """Returns `score`, or NaN if any of `arrays` has one, which a comparison would hide."""
    return jnp.where(jnp.array([jnp.isnan(x).any() for x in arrays]).any(), jnp.nan, score)


def nll(probs: ArrayLike, labels: ArrayLike, *, log: bool = False) -> jax.Array:
    """Returns the mean negative log-probability of the true class, in nats.

    With `log=True`, `probs` holds log-probabilities, which do not underflow.

    Examples:
        >>> print(f"{bo.metrics.nll([[0.5, 0.5], [0.0, 1.0]], [0, 1]):.3f}")
        0.347
    """
    xp, scores, indices = _convert_class_inputs(probs, labels, log)
    true_class_scores = xp.where(
        xp.arange(scores.shape[-1], dtype=xp.int32)[None] == indices[:, None], scores, 0
    ).sum(-1)
    with np.errstate(divide="ignore"):
        return -jnp.asarray(xp.mean(true_class_scores if log else xp.log(true_class_scores)))


def brier(probs: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Returns the mean squared distance to the one-hot label, summed over classes: from 0 to 2.

    scikit-learn's `brier_score_loss` is the same for three classes or more, and half of it for two.

    Examples:
        >>> print(bo.metrics.brier([[0.5, 0.5]], [0]))
        0.5
    """
    xp, scores, indices = _convert_class_inputs(probs, labels)
    errors = xp.where(
        xp.arange(scores.shape[-1], dtype=xp.int32)[None] == indices[:, None], scores - 1, scores
    )
    return jnp.asarray(xp.mean(xp.sum(errors**2, -1)))


def reliability_bins(probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15) -> ReliabilityBins:
    """Groups predictions by their top probability, into equal bins (i/n, (i + 1)/n].

    The edges are rounded as `probs` is, so 0.6 falls in (0.4, 0.6] in every dtype.

    Examples:
        >>> bins = bo.metrics.reliability_bins([[0.75, 0.25]] * 2, [0, 1], num_bins=2)
        >>> print(*bins)
        [0.   0.75] [0.  0.5] [0. 1.]
    """
    checks.check_counts(num_bins=num_bins)
    xp, scores, indices = _convert_class_inputs(probs, labels)
    confidence, correct = scores.max(-1), scores.argmax(-1).astype(xp.int32) == indices
    dtype = probs.dtype if trees.is_floating(probs) else scores.dtype  # type: ignore[union-attr]
    edges = (np.arange(1, num_bins) / num_bins).astype(dtype).astype(scores.dtype)
    index = jnp.asarray(xp.searchsorted(edges, confidence, side="left"), jnp.int32)
    values = dtypes.upcast(confidence)
    columns = values, jnp.asarray(correct, values.dtype), jnp.ones_like(values)
    # One reduction for each bin in turn: a scatter adds one by one, and drifts on large inputs.
    *sums, counts = jax.lax.map(
        lambda i: [jnp.where(index == i, x, 0).sum() for x in columns],
        jnp.arange(num_bins, dtype=jnp.int32),
    )
    fields = *(total / jnp.maximum(counts, 1) for total in sums), counts / len(scores)
    return ReliabilityBins(*(_propagate_nan(field, scores) for field in fields))


def ece(probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15) -> jax.Array:
    """Returns the expected calibration error: the mean of |confidence − accuracy| over bins.

    Examples:
        >>> print(bo.metrics.ece([[0.75, 0.25]] * 2, [0, 1]))
        0.25
    """
    bins = reliability_bins(probs, labels, num_bins=num_bins)
    return jnp.sum(bins.share * jnp.abs(bins.accuracy - bins.confidence))


def _standardize_residuals(
    mean: ArrayLike, std: ArrayLike, targets: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns the standardized residuals and σ."""
    if np.ndim(std) == 0:
        std = jnp.broadcast_to(std, np.shape(mean))
    center, scale, observed = _convert_same_shape(mean=mean, std=std, targets=targets)
    scale = checks.check_values(
        scale,
        scale > 0,
        lambda: (
            f"`std` is as low as {scale.min():.3g}, but must be positive. Pass the standard "
            "deviation itself, with the observation noise in it."
        ),
    )
    return jnp.asarray((observed - center) / scale), jnp.asarray(scale)


def gaussian_nll(mean: ArrayLike, std: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Returns the mean negative log density of `targets` under N(mean, std²), in nats.

    Examples:
        >>> print(f"{bo.metrics.gaussian_nll([0.0], 1.0, [0.0]):.3f}")
        0.919
    """
    z, scale = _standardize_residuals(mean, std, targets)
    return jnp.mean(jnp.log(scale) - norm.logpdf(z))


def crps(mean: ArrayLike, std: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Returns the mean continuous ranked probability score of N(mean, std²), in the targets' units.

    Examples:
        >>> print(f"{bo.metrics.crps([0.0], 1.0, [0.0]):.3f}")
        0.234
    """
    z, scale = _standardize_residuals(mean, std, targets)
    return jnp.mean(scale * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - jnp.pi**-0.5))


def coverage(lower: ArrayLike, upper: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Returns the fraction of `targets` inside their intervals, ends included.

    Examples:
        >>> print(bo.metrics.coverage([0, 0], [1, 1], [0.5, 2]))
        0.5
    """
    low, high, observed = _convert_same_shape(lower=lower, upper=upper, targets=targets)
    low = checks.check_values(
        low, low <= high, lambda: "`lower` exceeds `upper`. Pass (lower, upper, targets)."
    )
    inside = (low <= observed) & (observed <= high)
    return _propagate_nan(jnp.mean(inside, dtype=jnp.result_type(low)), low, observed)


def auroc(in_scores: ArrayLike, out_scores: ArrayLike) -> jax.Array:
    """Returns the probability that an out-of-distribution example has the higher score.

    Each argument holds one uncertainty score for each example. Ties count half.

    Examples:
        >>> print(bo.metrics.auroc([0.1, 0.4], [0.3, 0.9]))
        0.75
    """
    xp = _get_array_library(in_scores, out_scores)
    in_values, out_values = (
        _convert_array(xp, "in_scores", in_scores),
        _convert_array(xp, "out_scores", out_scores),
    )
    if in_values.ndim != 1 or out_values.ndim != 1:
        raise ValueError(
            f"`in_scores` has shape {in_values.shape} and `out_scores` has shape "
            f"{out_values.shape}, but each must be a vector with one score for each example, such "
            "as `result.epistemic`."
        )
    if xp is jnp:
        in_values, out_values = devices.replicate(in_values), devices.replicate(out_values)
    ranks = [
        xp.searchsorted(xp.sort(in_values), out_values, side=side) for side in ("left", "right")
    ]
    return _propagate_nan(
        xp.mean(xp.stack(ranks).astype(in_values.dtype) / in_values.size), in_values, out_values
    )
