"""Posteriors for many weights, unstandardized inputs, low-precision matmuls and sparse updates."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bayesopt_optax as bo
from tests import quadratics
from tests.helpers import KEY, mark_slow


def fit_regression(
    apply_fn,
    initial_params,
    x,
    y,
    noise_std,
    step_count=3000,
    batch_size=64,
    antithetic=False,
    **options,
):
    x, y = jnp.asarray(x), jnp.asarray(y, jnp.float32)

    def sample_indices(key):
        return jax.random.randint(key, (batch_size,), 0, len(y))

    def compute_outputs(params, key):
        return apply_fn(params, x[sample_indices(key)])

    def loss_fn(outputs, key):
        return optax.l2_loss(outputs, y[sample_indices(key)]).sum() / batch_size / noise_std**2

    grad_fn = bo.sampled_value_and_grad(
        lambda params, key: loss_fn(compute_outputs(params, key), key), antithetic=antithetic
    )
    if options.get("linearized"):
        grad_fn = bo.linearized_value_and_grad(compute_outputs, loss_fn)
    tx = quadratics.make_auto_ivon(len(y), batch_size, step_count, **options)
    params, state = quadratics.fit_params(tx, grad_fn, step_count, initial_params)
    return bo.Posterior.from_state(state, params)


def compute_exact_posterior(x, y, noise_std):
    """Returns the posterior mean and covariance of a linear regression with a N(0, I) prior."""
    covariance = np.linalg.inv(x.T @ x / noise_std**2 + np.eye(x.shape[1]))
    return covariance @ x.T @ y / noise_std**2, covariance


def apply_linear(w, x):
    return x @ w


@pytest.mark.slow
def test_full_covariance_of_thousands_of_weights_has_low_variance_on_the_training_inputs():
    rng = np.random.default_rng(2)
    x = np.abs(rng.normal(size=(300, 3000)))
    posterior = fit_regression(
        apply_linear, jnp.zeros(3000), x, rng.normal(size=300), 0.5, 400, covariance="full"
    )
    variance = bo.predict(
        None, posterior, apply_linear, x[:40], linearized=True, num_samples=None
    ).variance
    # The std of these outputs is 55 under the prior, and 10 under the initial posterior.
    assert np.sqrt(variance).max() < 8
    assert 0.05 < posterior.std.min() <= posterior.std.max() < 1.2


@pytest.mark.slow
def test_full_covariance_on_unstandardized_inputs_is_exact():
    rng = np.random.default_rng(2)
    x = np.c_[rng.normal([2000, 170, 0.3, 40], [300, 10, 0.05, 12], (1000, 4)), np.ones(1000)]
    y = x @ [0.002, -0.03, 1, 0.05, 0.5] + 0.5 * rng.normal(size=1000)
    posterior = fit_regression(apply_linear, jnp.zeros(5), x, y, 0.5, covariance="full")
    mean, covariance = compute_exact_posterior(x, y, 0.5)
    np.testing.assert_allclose(posterior.std, np.diag(covariance) ** 0.5, rtol=0.1)
    assert (posterior.mean - mean) @ np.linalg.solve(covariance, posterior.mean - mean) < 1


@pytest.mark.slow
@pytest.mark.parametrize("linearized", [False, True])
def test_full_covariance_on_unstandardized_inputs_fits_a_network_for_every_seed(linearized):
    rng, network = np.random.default_rng(2), nn.Sequential([nn.Dense(20), nn.relu, nn.Dense(1)])
    standardized_x = rng.normal(size=(1000, 4))
    x = [50, 200, 10, 80] * standardized_x + [300, -900, 40, 100]
    y = standardized_x[:, :1] - standardized_x[:, 1:2] + 0.3 * rng.normal(size=(1000, 1))
    options = {"covariance": "full", "linearized": linearized}

    @jax.jit
    def compute_relative_rmse(key):
        posterior = fit_regression(network.apply, network.init(key, x), x, y, 0.3, 5000, **options)
        return jnp.sqrt(jnp.mean((network.apply(posterior.mean, x) - y) ** 2)) / y.std()

    errors = np.array([compute_relative_rmse(key) for key in jax.random.split(KEY, 5)])
    assert errors.max() < 0.25  # The observation noise alone gives 0.21.


@pytest.mark.parametrize(
    ("covariance", "mantissa_bits", "dataset_size", "noise_std"),
    [
        mark_slow("diagonal", 10, 200_000, 0.01),
        ("kronecker", 7, 100_000, 0.1),
        mark_slow("kronecker", 10, 200_000, 0.01),
        mark_slow("diagonal", 7, 5000, 0.1),
        mark_slow("full", 7, 100_000, 0.1),
        mark_slow("full", 10, 200_000, 0.01),
    ],
)
def test_low_precision_matmuls_give_the_exact_posterior(
    covariance, mantissa_bits, dataset_size, noise_std
):
    def round_mantissa(x):
        return x + jax.lax.stop_gradient(jax.lax.reduce_precision(x, 8, mantissa_bits) - x)

    rng = np.random.default_rng(2)
    x = rng.normal(size=(dataset_size, 6)) * np.geomspace(0.3, 2, 6)
    y = x @ rng.normal(size=(6, 3)) + noise_std * rng.normal(size=(dataset_size, 3))
    posterior = fit_regression(
        lambda w, x: round_mantissa(x) @ round_mantissa(w),
        jnp.zeros((6, 3)),
        x,
        y,
        noise_std,
        covariance=covariance,
    )
    mean, exact_covariance = compute_exact_posterior(x, y, noise_std)
    np.testing.assert_allclose(
        posterior.std / np.diag(exact_covariance)[:, None] ** 0.5, 1, atol=0.2
    )
    np.testing.assert_allclose(
        posterior.mean, mean, atol=2.0**-mantissa_bits * np.abs(mean).max() + noise_std / 20
    )


def test_training_does_not_depend_on_a_cast_that_the_loss_does_not_use():
    def fit_with_aux_dtype(aux_dtype):
        def loss_fn(w, key):
            return quadratics.make_quadratic_loss(1e4)(w, key), w.astype(aux_dtype)

        grad_fn = bo.sampled_value_and_grad(loss_fn, has_aux=True)
        return quadratics.fit_params(quadratics.make_auto_ivon(10**7, num_steps=100), grad_fn, 100)

    chex.assert_trees_all_equal(fit_with_aux_dtype(jnp.float16), fit_with_aux_dtype(jnp.float32))


@pytest.mark.parametrize(
    ("covariance", "bias_tolerance"), [("diagonal", 0.15), mark_slow("kronecker", 0.25)]
)
def test_rare_and_frequent_embedding_rows_match_the_exact_std(covariance, bias_tolerance):
    rng, counts = np.random.default_rng(2), np.repeat([0, 1, 3, 20, 500], [10, 30, 20, 10, 4])
    ids = np.repeat(np.arange(74), counts)
    y = rng.normal(size=(74, 3))[ids] + 0.5 * rng.normal(size=(len(ids), 3))
    posterior = fit_regression(
        lambda w, i: w[i], jnp.zeros((74, 3)), ids, y, 0.5, 4000, covariance=covariance
    )
    std_ratio = np.asarray(posterior.std) * np.sqrt(4 * counts + 1)[:, None]
    assert 0.67 < std_ratio[counts != 1].min() <= std_ratio.max() < 1.5
    # The Kronecker eigenbasis mixes rare rows with frequent ones, which lowers the std of the rows
    # with one example: their mean ratio is 0.87, against 1.0 for "diagonal". Their minimum ratio
    # is 0.65 to 0.67, depending on XLA's optimization level.
    assert std_ratio[counts == 1].min() > (0.67 if covariance == "diagonal" else 0.6)
    for count in np.unique(counts):
        assert std_ratio[counts == count].mean() == pytest.approx(1, abs=bias_tolerance)


@pytest.mark.slow
def test_linearized_network_has_high_epistemic_uncertainty_between_data_clusters():
    rng, model = np.random.default_rng(0), nn.Sequential([nn.Dense(50), nn.tanh, nn.Dense(1)])
    x, x_between = rng.uniform(1, 2, (100, 1)) * rng.choice([-1, 1], (100, 1)), np.c_[-0.9:0.9:50j]
    y, options = np.sin(2 * x) + 0.1 * rng.normal(size=x.shape), {"linearized": True}
    posterior = fit_regression(
        model.apply, model.init(KEY, x), x, y, 0.1, covariance="full", **options
    )
    in_distribution, out_of_distribution = (
        bo.predict(None, posterior, model.apply, inputs, num_samples=None)
        for inputs in (x, x_between)
    )
    errors = np.abs(out_of_distribution.mean - np.sin(2 * x_between))
    assert np.mean(errors < 1.96 * out_of_distribution.variance**0.5) >= 0.85
    assert out_of_distribution.variance.mean() > 25 * in_distribution.variance.mean()
    assert np.std(in_distribution.mean - np.sin(2 * x)) < 0.06


@pytest.mark.slow
def test_sampled_network_has_nominal_coverage_and_high_variance_out_of_distribution():
    rng, model = np.random.default_rng(0), nn.Sequential([nn.Dense(50), nn.relu, nn.Dense(1)])
    x = rng.uniform(-2, 2, (5500, 1))
    y = np.sin(2 * x) + 0.2 * rng.normal(size=x.shape)
    posterior = fit_regression(
        model.apply, model.init(KEY, x), x[:500], y[:500], 0.2, step_count=4000, antithetic=True
    )
    in_distribution, out_of_distribution = (
        bo.predict_regression(KEY, posterior, model.apply, inputs, noise_std=0.2, num_samples=100)
        for inputs in (x[500:], np.array([[-4.0], [4.0]]))
    )
    assert 0.87 <= bo.metrics.coverage(*in_distribution.interval(0.9), y[500:]) <= 0.93
    assert (
        out_of_distribution.epistemic_variance.mean()
        > 9 * in_distribution.epistemic_variance.mean()
    )
