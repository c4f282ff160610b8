"""The statistics and diagnostics that `summary` reports for a training run."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import CURVATURE, KEY, make_initial_params, mark_slow, quadratic_loss
from tests.quadratics import (
    compute_std_ratio,
    fit_params,
    make_auto_ivon,
    make_manual_grad_fn,
    make_quadratic_loss,
)


@pytest.mark.parametrize("b2", [0.99999, mark_slow(0.998), 0.99])
def test_init_share_matches_the_decay_of_hess_init(b2):
    params, state = helpers.run_training(
        helpers.make_ivon(b2=b2, hess_init=3.0, weight_decay=0.5), step_count=500
    )
    row = jax.jit(bo.summary)(state, params).ivon["b"]
    hess_init_residual = 3 * b2**500
    expected_curvature = hess_init_residual + (1 - b2**500) * CURVATURE["b"] + 0.5
    np.testing.assert_allclose(
        row.init_share, np.mean(hess_init_residual / expected_curvature), rtol=0.05
    )
    np.testing.assert_allclose(row.prior_share, np.mean(0.5 / expected_curvature), rtol=0.05)
    np.testing.assert_allclose(row.std, np.mean((100 * expected_curvature) ** -0.5), rtol=0.05)
    np.testing.assert_allclose(row.weight, np.sqrt(np.mean(params["b"] ** 2)), rtol=1e-5)
    mean = helpers.OPTIMUM * CURVATURE["b"] / (CURVATURE["b"] + 0.5)
    std_to_weight = np.mean((100 * expected_curvature) ** -0.5) / np.sqrt(np.mean(mean**2))
    np.testing.assert_allclose(row.std_to_weight, std_to_weight, rtol=0.07)


def test_signal_to_noise_separates_clean_from_noisy_gradients():
    params = {"clean": jnp.zeros(500), "noisy": jnp.zeros(500)}

    def grad_fn(key, state, params):
        noise = jax.random.normal(key, (500,))
        return None, {"clean": 1 + 0.05 * noise, "noisy": 0.05 + noise}, state

    initial_row = bo.summary(helpers.make_vsgd().init(params), params).vsgd["clean"]
    np.testing.assert_allclose(initial_row, [1 / 31, 0], rtol=1e-5)
    rows = bo.summary(*helpers.run_training(helpers.make_vsgd(), grad_fn, params)[::-1]).vsgd
    assert rows["noisy"].signal_to_noise < 1 < 3 < rows["clean"].signal_to_noise


IVON_COLUMNS = [
    "weight",
    "std",
    "std_to_weight",
    "init_share",
    "prior_share",
    "std_noise",
    "distance",
    "distance_noise",
    "temperature",
    "prior_precision",
]
VSGD_COLUMNS = ["gain", "signal_to_noise"]


def assert_table_matches(lines, expected_header, leaf_name, leaf_summary):
    """Asserts that a one-row table has the means of the fields of `leaf_summary`, to 3 digits."""
    header, row = (line.split() for line in lines)
    assert header == expected_header
    assert row[0] == leaf_name
    expected = [np.mean(getattr(leaf_summary, column)) for column in header[1:]]
    np.testing.assert_allclose([float(cell) for cell in row[1:]], expected, rtol=5e-3)


def test_printed_summary_has_both_tables_and_the_diagnostics_for_vmapped_runs():
    tx = optax.partition({"i": helpers.make_ivon(), "v": helpers.make_vsgd()}, {"a": "i", "b": "v"})
    grad_fn = bo.sampled_value_and_grad(quadratic_loss)

    def train_and_summarize(key):
        params, state = helpers.run_training(tx, grad_fn, make_initial_params(), 5, key)
        return bo.summary(state, params)

    report = jax.vmap(train_and_summarize)(jax.random.split(KEY))
    ivon_section, vsgd_section = (section.splitlines() for section in str(report).split("\n\n"))
    assert_table_matches(ivon_section[:2], ["IVON", *IVON_COLUMNS], "a", report.ivon["a"])
    assert_table_matches(vsgd_section, ["VSGD", *VSGD_COLUMNS], "b", report.vsgd["b"])

    # After 5 steps, the mean has not converged and `hess_init` dominates the Hessian estimate.
    assert report.findings.unplaced.all()
    assert report.findings.unlearned.all()
    mean_diagnostic, hessian_diagnostic, conclusion = ivon_section[2:]
    # The tables give the mean over the runs, and the diagnostics give the maximum.
    assert f"{report.ivon['a'].distance.max():.2g}" in mean_diagnostic
    assert "minibatch noise" in mean_diagnostic
    assert f"{report.ivon['a'].init_share.max():.0%}" in hessian_diagnostic
    assert "more steps" in hessian_diagnostic
    assert "failed" in conclusion
    assert "No check" not in conclusion


def test_converged_run_is_trusted():
    grad_fn = bo.sampled_value_and_grad(make_quadratic_loss(batch_size=32))
    params, state = fit_params(make_auto_ivon(), grad_fn, 2000)
    report = bo.summary(state, params)
    assert report.trusted
    assert "h is learned" in str(report)
    assert "No check has failed" in str(report)


def test_zero_learning_rate_reports_the_distance_to_the_optimum():
    tx = bo.auto_ivon(0.0, dataset_size=400, batch_size=32, num_steps=500)
    report = bo.summary(
        *fit_params(tx, bo.sampled_value_and_grad(make_quadratic_loss()), 500)[::-1]
    )
    np.testing.assert_allclose(report.ivon["<root>"].distance, 400 / 401**0.5, rtol=0.02)
    assert not report.trusted
    assert "about 20σ from the optimum, since the learning rate of 0 holds it" in str(report)
    assert "longer" not in str(report)


def test_noisy_hessian_is_reported():
    params, state = fit_params(
        make_auto_ivon(), make_manual_grad_fn(make_quadratic_loss(batch_size=32)), 2000
    )
    report = bo.summary(state, params)
    log_std_spread = np.log(compute_std_ratio(params, state, 2001)).std()
    assert log_std_spread < report.ivon["<root>"].std_noise < 3 * log_std_spread
    assert not report.trusted
    assert "h is noisy" in str(report)


RNG = np.random.default_rng(2)
X = np.float32(RNG.normal(size=(1000, 6)))
Y = np.float32(np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * RNG.normal(size=1000))
NETWORK = nn.Sequential([nn.Dense(48), nn.relu, nn.Dense(48), nn.relu, nn.Dense(1)])


@functools.cache
def make_summary_fn(model_fn, step_count, **options):
    """Returns a jitted function that maps `(learning_rate, x)` to the summary after training."""

    @jax.jit
    def train_and_summarize(learning_rate, x):
        def loss_fn(params, key):
            indices = jax.random.randint(key, (64,), 0, 1000)
            outputs = model_fn().apply(params, x[indices])[:, 0]
            return optax.l2_loss(outputs, jnp.asarray(Y)[indices]).mean() / 0.09

        tx = bo.auto_ivon(
            learning_rate, dataset_size=1000, batch_size=64, num_steps=step_count, **options
        )
        grad_fn = bo.sampled_value_and_grad(loss_fn)
        params, state = fit_params(tx, grad_fn, step_count, model_fn().init(KEY, x))
        return bo.summary(state, params)

    return train_and_summarize


def get_network():
    return NETWORK


def make_linear_model():
    return nn.Dense(1)


parametrize_covariances = pytest.mark.parametrize(
    "covariance", ["diagonal", mark_slow("kronecker")]
)


@parametrize_covariances
@pytest.mark.slow
def test_standard_network_is_trusted(covariance):
    temperature = 0.1 if covariance == "diagonal" else 1.0
    report = make_summary_fn(get_network, 3000, covariance=covariance, temperature=temperature)(
        0.1, X
    )
    assert report.trusted, str(report)


@parametrize_covariances
@pytest.mark.parametrize("cause", [mark_slow("NaN"), "learning rate"])
def test_failed_run_is_reported_without_recommending_more_training(cause, covariance):
    learning_rate, x = (0.1, np.where(X > 3, np.nan, X)) if cause == "NaN" else (1000.0, X)
    report = make_summary_fn(get_network, 3000, covariance=covariance)(learning_rate, x)
    # An update with a NaN gradient is skipped, so the weights stay finite.
    assert report.findings.nonfinite_gradients if cause == "NaN" else report.findings.diverged
    assert not report.trusted
    assert ("were not finite" if cause == "NaN" else "has diverged") in str(report)
    assert "longer" not in str(report)
    assert "more steps" not in str(report)


def test_zero_learning_rate_is_not_reported_as_divergence():
    report = make_summary_fn(get_network, 3000, covariance="diagonal")(0.0, X)
    assert not report.findings.diverged
    assert "learning rate of 0" in str(report)
    assert "longer" not in str(report)


@pytest.mark.parametrize("offset", [4.0, mark_slow(50.0)])
def test_diagonal_run_on_uncentered_inputs_is_not_trusted(offset):
    assert make_summary_fn(make_linear_model, 3000)(0.1, X).trusted
    report = make_summary_fn(make_linear_model, 3000)(0.1, X + offset)
    assert not report.trusted
    assert not report.findings.diverged
    assert "Center the inputs" in str(report)


@pytest.mark.slow
def test_unconverged_small_leaf_is_reported_in_a_large_model():
    def loss_fn(params, key):
        return (
            make_quadratic_loss(batch_size=32)(params["weights"], key)
            + jnp.sum((params["bias"] - 1) ** 2) / 2
        )

    def train_and_summarize(update_scale):
        scale_small_leaf = optax.stateless(
            lambda updates, _: updates | {"bias": update_scale * updates["bias"]}
        )
        tx = optax.chain(make_auto_ivon(num_steps=1000), scale_small_leaf)
        initial_params = {"weights": jnp.zeros(3000), "bias": jnp.zeros(3)}
        return bo.summary(
            *fit_params(tx, bo.sampled_value_and_grad(loss_fn), 1000, initial_params)[::-1]
        )

    converged, unconverged = map(jax.jit(train_and_summarize), (1.0, 1e-4))
    assert converged.trusted
    assert unconverged.findings.far
    assert "Train for longer" in str(unconverged)


@pytest.mark.parametrize("temperature", [None, mark_slow(1.0)])
def test_small_dataset_trains_with_defaults_and_collapse_is_reported(temperature):
    x, y = jax.device_put(load_digits(return_X_y=True))
    x, model = x[:400] / 16, nn.Sequential([*NETWORK.layers[:-1], nn.Dense(10)])

    def loss_fn(params, key):
        indices = jax.random.randint(key, (32,), 0, len(x) // 2) * 2
        logits = model.apply(params, x[indices])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[indices]).mean()

    tx = make_auto_ivon(len(x) // 2, num_steps=1500, temperature=temperature)
    params, state = fit_params(tx, bo.sampled_value_and_grad(loss_fn), 1500, model.init(KEY, x))
    report = bo.summary(state, params)
    if temperature is None:
        assert (model.apply(params, x[1::2]).argmax(1) == y[1:400:2]).mean() > 0.93
        assert report.trusted, str(report)
    else:
        assert report.findings.collapsed, str(report)
        assert "Leave `temperature` at None" in str(report)
