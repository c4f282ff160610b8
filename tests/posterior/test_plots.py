"""The plotted coordinates and labels match the input data."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import bayesopt_optax as bo
from bayesopt_optax import plots
from tests.posterior.test_posterior import POSTERIOR


def test_reliability_diagram_draws_the_nonempty_bins():
    ax = plt.subplots()[1]
    probs, labels = [[0.9, 0.1], [0.9, 0.1], [0.4, 0.6]], [0, 1, 1]
    assert plots.reliability_diagram(probs, labels, label="model", ax=ax) is ax
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.6, 1], [0.9, 0.5]], rtol=1e-6)


def test_regression_band_sorts_its_input_and_spans_the_interval():
    x = jnp.array([[2.0], [0.0], [1.0]])
    prediction = bo.Regression(3 * x, jnp.full_like(x, 9), jnp.full_like(x, 16))
    ax = plots.regression_band(x, prediction, level=0.6827)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 0], [1, 3], [2, 6]])
    upper_bounds = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections]
    np.testing.assert_allclose(upper_bounds, [11, 9], rtol=1e-3)
    with pytest.raises(ValueError, match=r"`x` has shape \(3, 2\)"):
        plots.regression_band(jnp.ones((3, 2)), prediction)


def test_std_by_layer_shows_only_leaves_with_nonzero_std():
    ax = plots.std_by_layer(POSTERIOR)
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["w"]
    np.testing.assert_allclose(ax.lines[0].get_xdata().astype(float), [1.25])
