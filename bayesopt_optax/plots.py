"""Plots of uncertainty, each on `ax` or the current axes. Needs the `plots` extra."""

import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes

from bayesopt_optax import metrics
from bayesopt_optax._posterior.blocks import get_uncertain_leaves
from bayesopt_optax._posterior.posterior import Posterior
from bayesopt_optax._prediction.regression import Regression
from bayesopt_optax._util import trees

__all__ = ["regression_band", "reliability_diagram", "std_by_layer"]

_MARKERS = "os^Dv"


def reliability_diagram(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots accuracy against confidence. Call it again on the same axes to compare predictions.

    Examples:
        >>> bo.plots.reliability_diagram([[0.75, 0.25]] * 2, [0, 1]).get_xlabel()
        'Confidence'
    """
    bins = metrics.reliability_bins(probs, labels, num_bins=num_bins)
    ax = ax or plt.gca()
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color="0.5", linestyle=":", label="Calibrated")
    marker = _MARKERS[(len(ax.lines) - 1) % len(_MARKERS)]
    is_nonempty = bins.share > 0
    ax.plot(bins.confidence[is_nonempty], bins.accuracy[is_nonempty], marker=marker, label=label)
    ax.set(xlabel="Confidence", ylabel="Accuracy")
    ax.legend()
    return ax


def regression_band(
    x: ArrayLike, prediction: Regression, *, level: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Plots the predicted mean over one input, with intervals for it and for a new observation.

    Examples:
        >>> x = jnp.linspace(0, 1, 20)
        >>> bo.plots.regression_band(x, bo.Regression(x, x**2, x * 0 + 0.1)).get_ylabel()
        'y'
    """
    inputs = np.squeeze(np.asarray(x))
    if inputs.ndim != 1 or np.squeeze(prediction.mean).shape != inputs.shape:
        raise ValueError(
            f"`x` has shape {np.shape(x)} and the prediction has shape {prediction.mean.shape}, "
            "but a band needs one input and one output for each point. Select one column of each."
        )
    order = np.argsort(inputs)
    noiseless = prediction._replace(aleatoric_variance=0 * prediction.aleatoric_variance)
    ax = ax or plt.gca()
    for name, result, alpha in (("observation", prediction, 0.2), ("mean", noiseless, 0.45)):
        lower, upper = (np.ravel(end)[order] for end in result.interval(level))
        label = f"{level:.0%} for the {name}"
        ax.fill_between(inputs[order], lower, upper, color="C0", alpha=alpha, lw=0, label=label)
    ax.plot(inputs[order], np.ravel(prediction.mean)[order], color="black", label="Mean")
    ax.set(xlabel="x", ylabel="y")
    ax.legend()
    return ax


def std_by_layer(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Plots each leaf's median and 5–95% range of σ, beside the size of its weights.

    Examples:
        >>> posterior = bo.Posterior({"w": jnp.ones(4)}, {"w": jnp.full(4, 0.1)})
        >>> [tick.get_text() for tick in bo.plots.std_by_layer(posterior).get_yticklabels()]
        ['w']
    """
    means, stds = get_uncertain_leaves(posterior)
    paths = [path for path, std in stds.items() if std.any()]
    if not paths:
        raise ValueError("σ is 0 for every leaf. Pass `Posterior.from_state(opt_state, params)`.")
    low, median, high = np.array([np.percentile(stds[path], [5, 50, 95]) for path in paths]).T
    weight_rms = [np.sqrt(np.mean(np.asarray(means[path], float) ** 2)) for path in paths]
    rows = -np.arange(len(paths))
    ax = ax or plt.gca()
    ax.errorbar(
        median, rows, xerr=np.stack([median - low, high - median]), fmt="o", label="σ (5–95%)"
    )
    ax.plot(weight_rms, rows, "x", color="black", label="Weights (RMS)")
    ax.set_yticks(rows, [trees.format_path(path) for path in paths])
    ax.set(xscale="log", xlabel="Scale", ylabel="Leaf", ylim=(0.5 - len(paths), 0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax
