"""Representative computations match exact solutions when compiled with XLA's default options.

`conftest.py` disables XLA's optimizations for the other tests, but users run with them enabled.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bayesopt_optax as bo
from tests.helpers import KEY

# These override the `XLA_FLAGS` that `conftest.py` sets.
DEFAULT_COMPILER_OPTIONS = {"xla_backend_optimization_level": 3}
if jax.__version_info__ < (0, 11):
    DEFAULT_COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = True

ROW_COUNT, FEATURE_COUNT, BATCH_SIZE, STEP_COUNT, NOISE_STD = 1000, 5, 64, 3000, 0.5
RNG = np.random.default_rng(0)
INDEPENDENT_X = RNG.normal(size=(ROW_COUNT, FEATURE_COUNT)) * [0.5, 1, 2, 1, 3]
CORRELATED_X = INDEPENDENT_X + 4 * INDEPENDENT_X[:, :1]
TRUE_WEIGHTS = RNG.normal(size=FEATURE_COUNT)
NOISE = NOISE_STD * RNG.normal(size=ROW_COUNT)


def run_optimized(fn, *args):
    """Returns `fn(*args)`, compiled with `DEFAULT_COMPILER_OPTIONS`."""
    return jax.device_get(jax.jit(fn, compiler_options=DEFAULT_COMPILER_OPTIONS)(*args))


def make_regression(x):
    """Returns the targets for `x`, and the exact posterior mean and precision (N(0, I) prior)."""
    y = x @ TRUE_WEIGHTS + NOISE
    precision = x.T @ x / NOISE_STD**2 + np.eye(FEATURE_COUNT)
    return y, np.linalg.solve(precision, x.T @ y / NOISE_STD**2), precision


def loss_fn(weights, x, y):
    return optax.l2_loss(x @ weights, y).mean() / NOISE_STD**2


def compute_sampled_grads(key, state, weights, x, y):
    _, grads, state = bo.sampled_value_and_grad(loss_fn)(key, state, weights, x, y)
    return grads, state


def compute_plain_loop_grads(key, state, weights, x, y):
    return jax.grad(loss_fn)(bo.sample_params(key, state, weights), x, y), state


def compute_unsampled_grads(key, state, weights, x, y):
    return jax.grad(loss_fn)(weights, x, y), state


def fit_weights(tx, grad_fn, x, y):
    """Returns the weights and the optimizer state after `STEP_COUNT` minibatch steps."""

    def train_step(carry, key):
        weights, state = carry
        noise_key, batch_key = jax.random.split(key)
        indices = jax.random.randint(batch_key, (BATCH_SIZE,), 0, ROW_COUNT)
        grads, state = grad_fn(noise_key, state, weights, x[indices], y[indices])
        updates, state = tx.update(grads, state, weights)
        return (optax.apply_updates(weights, updates), state), None

    weights, keys = jnp.zeros(FEATURE_COUNT), jax.random.split(KEY, STEP_COUNT)
    return jax.lax.scan(train_step, (weights, tx.init(weights)), keys)[0]


def fit_auto_ivon(covariance, grad_fn, x, y):
    """Returns the posterior mean and std of an `auto_ivon` run with default XLA options."""
    sizes = {"dataset_size": ROW_COUNT, "batch_size": BATCH_SIZE, "num_steps": STEP_COUNT}
    tx = bo.auto_ivon(0.1, covariance=covariance, **sizes)

    def fit_mean_and_std(x, y):
        weights, state = fit_weights(tx, grad_fn, x, y)
        return weights, bo.posterior_std(state, weights)

    return run_optimized(fit_mean_and_std, x, y)


def compute_mahalanobis_distance(error, precision):
    return np.sqrt(error @ precision @ error)


@pytest.mark.parametrize(
    ("grad_fn", "std_tolerance"),
    [(compute_sampled_grads, 0.05), (compute_plain_loop_grads, 0.1)],
    ids=["sampled_value_and_grad", "plain loop"],
)
def test_diagonal_auto_ivon_matches_the_mean_field_optimum(grad_fn, std_tolerance):
    y, expected_mean, precision = make_regression(INDEPENDENT_X)
    mean, std = fit_auto_ivon("diagonal", grad_fn, INDEPENDENT_X, y)
    np.testing.assert_allclose(std, np.diag(precision) ** -0.5, rtol=std_tolerance)
    assert compute_mahalanobis_distance(mean - expected_mean, precision) < 1


def test_kronecker_auto_ivon_matches_the_exact_posterior():
    y, expected_mean, precision = make_regression(CORRELATED_X)
    expected_std = np.diag(np.linalg.inv(precision)) ** 0.5
    # A diagonal covariance would underestimate some std by more than a factor of 2.
    assert (expected_std * np.diag(precision) ** 0.5).max() > 2
    mean, std = fit_auto_ivon("kronecker", compute_sampled_grads, CORRELATED_X, y)
    np.testing.assert_allclose(std, expected_std, rtol=0.05)
    assert compute_mahalanobis_distance(mean - expected_mean, precision) < 1


def test_vsgd_converges_to_the_least_squares_solution():
    y, _, precision = make_regression(INDEPENDENT_X)
    expected = np.linalg.lstsq(INDEPENDENT_X, y)[0]
    tx = bo.vsgd(optax.cosine_decay_schedule(0.02, STEP_COUNT))
    weights, _ = run_optimized(
        lambda x, y: fit_weights(tx, compute_unsampled_grads, x, y), INDEPENDENT_X, y
    )
    assert compute_mahalanobis_distance(weights - expected, precision) < 1


def test_laplace_and_its_prediction_match_the_closed_form():
    y, mean, precision = make_regression(CORRELATED_X)
    covariance, test_x = np.linalg.inv(precision), INDEPENDENT_X[:8]

    def apply_linear(weights, x):
        return x @ weights

    def fit_and_predict(weights, x, y, test_x):
        likelihood = bo.likelihoods.Gaussian(NOISE_STD)
        result = bo.laplace(KEY, apply_linear, weights, (x, y), likelihood, prior_precision=1.0)
        prediction = bo.predict(None, result.posterior, apply_linear, test_x, num_samples=None)
        return result.posterior.std, prediction

    std, prediction = run_optimized(fit_and_predict, mean, CORRELATED_X, y, test_x)
    np.testing.assert_allclose(std, np.diag(covariance) ** 0.5, rtol=1e-3)
    np.testing.assert_allclose(prediction.mean, test_x @ mean, atol=1e-5)
    expected_variance = np.diag(test_x @ covariance @ test_x.T)
    np.testing.assert_allclose(prediction.variance, expected_variance, rtol=1e-3)
