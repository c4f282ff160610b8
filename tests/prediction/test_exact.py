"""Predictions with `num_samples=None`, against dense computations in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import integrate, special, stats

import bayesopt_optax as bo
from bayesopt_optax import likelihoods
from tests.gaussians.dense import make_random_posterior
from tests.helpers import KEY, mark_slow

RNG = np.random.default_rng(7)
PARAMS = {"bias": np.float32([0.2, -0.1, 0.4]), "kernel": np.float32(RNG.normal(size=(2, 3)))}
# `X_SMALL` gives fewer outputs than the nine weights, and `X_LARGE` gives more.
X_SMALL, X_LARGE = (np.float32(RNG.normal(size=(n, 2))) for n in (2, 13))
EXACT_OPTIONS = {"num_samples": None, "linearized": True}


def apply_model(params, x):
    return 2 * jnp.tanh(x @ params["kernel"] + params["bias"][None])


@functools.cache
def make_member(covariance_type, seed=0):
    return make_random_posterior(
        covariance_type, jax.tree.map(lambda x: x + np.float32(seed / 3), PARAMS), seed
    )


def compute_dense_moments(covariance_type, x, seed=0):
    """Returns the outputs at the posterior mean and their covariance, by the analytic Jacobian."""
    posterior, covariance = make_member(covariance_type, seed)
    x, (bias, kernel) = np.float64(x), map(np.float64, jax.tree.leaves(posterior.mean))
    hidden = np.tanh(x @ kernel + bias)
    preactivation_jacobian = np.kron(np.c_[np.ones(len(x)), x], np.eye(3))
    jacobian = 2 * (1 - hidden.reshape(-1, 1) ** 2) * preactivation_jacobian
    return 2 * hidden, jacobian @ covariance @ jacobian.T


def compute_marginals(covariance_type, x, seed=0):
    mean, covariance = compute_dense_moments(covariance_type, x, seed)
    return mean, np.diag(covariance).reshape(mean.shape)


def make_mixture(covariance_type):
    return bo.Mixture(
        jax.tree.map(lambda *x: np.stack(x), *(make_member(covariance_type, i)[0] for i in (0, 1)))
    )


def make_diagonal_posterior(mean, std):
    return bo.Posterior(*np.broadcast_arrays(np.float32(mean), np.float32(std)))


def compute_expectation(fn, mean, std):
    z = np.linspace(-12, 12, 24_001)[:, None]
    return integrate.trapezoid(fn(mean + z * std) * stats.norm.pdf(z), z, axis=0)


@pytest.mark.parametrize(
    ("covariance_type", "x"),
    [
        *[mark_slow("diagonal", X_SMALL), ("kronecker", X_LARGE), ("full", X_SMALL)],
        *[
            mark_slow("diagonal", X_LARGE),
            mark_slow("kronecker", X_SMALL),
            mark_slow("full", X_LARGE),
        ],
    ],
)
def test_moments_and_covariance(covariance_type, x):
    posterior = make_member(covariance_type)[0]
    mean, covariance = compute_dense_moments(covariance_type, x)
    actual = bo.predict(None, posterior, apply_model, x, **EXACT_OPTIONS)
    np.testing.assert_allclose(actual, compute_marginals(covariance_type, x), rtol=1e-4, atol=1e-6)
    joint_covariance = bo.predict_covariance(
        posterior, apply_model, x, calibration=bo.Calibration(3.0)
    )
    np.testing.assert_allclose(
        joint_covariance, 9 * covariance.reshape(2 * mean.shape), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("covariance_type", ["kronecker", mark_slow("diagonal"), mark_slow("full")])
def test_mixture_adds_the_between_member_covariance(covariance_type):
    first_mean, first_covariance = compute_dense_moments(covariance_type, X_SMALL)
    second_mean, second_covariance = compute_dense_moments(covariance_type, X_SMALL, 1)
    half_difference = (first_mean - second_mean).ravel() / 2
    expected = (first_covariance + second_covariance) / 2 + np.outer(
        half_difference, half_difference
    )
    joint_covariance = bo.predict_covariance(make_mixture(covariance_type), apply_model, X_SMALL)
    np.testing.assert_allclose(joint_covariance.reshape(6, 6), expected, rtol=1e-4, atol=1e-6)
    actual = bo.predict_regression(
        None, make_mixture(covariance_type), apply_model, X_SMALL, noise_std=0.3, **EXACT_OPTIONS
    )
    np.testing.assert_allclose(actual.mean, (first_mean + second_mean) / 2, atol=1e-6)
    np.testing.assert_allclose(actual.std.ravel() ** 2, np.diag(expected) + 0.09, rtol=1e-4)
    y, noise_std = RNG.normal(size=(2, 3)), np.float32([0.1, 0.3, 1])
    components = [
        stats.norm(mean, (variance + noise_std**2) ** 0.5)
        for mean, variance in (compute_marginals(covariance_type, X_SMALL, i) for i in (0, 1))
    ]
    actual = bo.predict_log_density(
        None,
        make_mixture(covariance_type),
        apply_model,
        X_SMALL,
        targets=y,
        noise_std=noise_std,
        **EXACT_OPTIONS,
    )
    np.testing.assert_allclose(
        actual, np.log((components[0].pdf(y) + components[1].pdf(y)) / 2), rtol=1e-4
    )


def test_exact_prediction_works_under_jit_vmap_and_grad():
    def predict_variance(posterior, x):
        return bo.predict(None, posterior, apply_model, x[None], **EXACT_OPTIONS).variance[0]

    members = make_mixture("full").members
    actual = jax.jit(jax.vmap(jax.vmap(predict_variance, (None, 0)), (0, None)))(members, X_LARGE)
    np.testing.assert_allclose(
        actual, [compute_marginals("full", X_LARGE, i)[1] for i in (0, 1)], rtol=1e-4
    )
    gradient = jax.jit(jax.grad(lambda x: predict_variance(make_member("full")[0], x).sum()))(
        X_SMALL[0]
    )
    perturbed_variances = [
        compute_marginals("full", X_SMALL[:1] + np.array([offset, 0]))[1].sum()
        for offset in (1e-5, -1e-5)
    ]
    np.testing.assert_allclose(
        gradient[0], (perturbed_variances[0] - perturbed_variances[1]) / 2e-5, rtol=1e-3
    )


def test_tree_of_outputs_with_fixed_and_half_precision_leaves():
    mean = {"w": jnp.array([1, -2], jnp.bfloat16), "fixed": jnp.ones(2), "count": jnp.int32(3)}
    posterior = bo.Posterior(mean, {"w": jnp.array([0.5, 2]), "fixed": jnp.zeros(2), "count": 0})

    def compute_outputs(p):
        return {"square": p["w"] ** 2 * p["fixed"], "sign": p["w"] > 0, "count": p["count"]}

    actual = bo.predict(None, posterior, compute_outputs, **EXACT_OPTIONS)
    np.testing.assert_allclose(ravel_pytree(actual.mean)[0], [3, 1, 0, 1, 4])
    np.testing.assert_allclose(ravel_pytree(actual.variance)[0], [0, 0, 0, 1, 64])


def test_zero_std_and_empty_outputs():
    actual = bo.predict(None, make_diagonal_posterior([1, 2], 0), jnp.square, **EXACT_OPTIONS)
    np.testing.assert_array_equal(actual, [[1, 4], [0, 0]])
    actual = bo.predict(None, make_member("diagonal")[0], apply_model, X_SMALL[:0], **EXACT_OPTIONS)
    assert actual.mean.shape == actual.variance.shape == (0, 3)


def test_predicted_noise_is_evaluated_at_the_posterior_mean():
    def apply_fn(w):
        return w[0] * jnp.arange(3.0), jnp.exp(w[1])

    posterior = make_diagonal_posterior([2, -1], [0.5, 3])
    calibration = bo.Calibration(2.0, 1.0, 3.0)
    actual = bo.predict_regression(
        None, posterior, apply_fn, calibration=calibration, **EXACT_OPTIONS
    )
    np.testing.assert_allclose(actual, [[0, 2, 4], [0, 1, 4], [9 / np.e**2] * 3], rtol=1e-5)
    actual = bo.predict_log_density(
        None, posterior, apply_fn, targets=np.ones(3), calibration=calibration, **EXACT_OPTIONS
    )
    expected = stats.norm.logpdf(1, [0, 2, 4], np.hypot([0, 1, 2], 3 / np.e))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_mean_of_a_sampled_linearized_prediction_is_exact():
    options = {"num_samples": 2, "linearized": True}
    expected = (
        compute_dense_moments("diagonal", X_SMALL)[0]
        + compute_dense_moments("diagonal", X_SMALL, 1)[0]
    ) / 2
    for predict_fn in (bo.predict, functools.partial(bo.predict_regression, noise_std=1.0)):
        actual = predict_fn(KEY, make_mixture("diagonal"), apply_model, X_SMALL, **options).mean
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("covariance_type", "x"), [("kronecker", X_SMALL), mark_slow("full", X_LARGE)]
)
def test_class_probabilities_and_log_densities_match_monte_carlo(covariance_type, x):
    means, covariance = compute_dense_moments(covariance_type, x)
    rng, labels = np.random.default_rng(0), np.arange(len(x)) % 3
    logits = rng.multivariate_normal(means.ravel(), covariance, 200_000).reshape(-1, *means.shape)
    probs = special.softmax(logits / 0.7, -1)
    options = EXACT_OPTIONS | {"calibration": bo.Calibration(temperature=0.7)}
    actual = bo.predict_classes(None, make_member(covariance_type)[0], apply_model, x, **options)
    np.testing.assert_allclose(actual.probs, probs.mean(0), atol=0.004)
    np.testing.assert_allclose(actual.aleatoric, stats.entropy(probs, axis=-1).mean(0), atol=0.004)
    options |= {"targets": labels, "likelihood": likelihoods.Categorical()}
    log_density = bo.predict_log_density(
        None, make_member(covariance_type)[0], apply_model, x, **options
    )
    np.testing.assert_allclose(log_density, actual.log_probs[np.arange(len(x)), labels], atol=1e-4)


def test_mixture_of_classifiers_with_a_masked_class():
    members = make_diagonal_posterior([[1.0], [-3.0]], [[2.0], [0.5]])
    actual = bo.predict_classes(
        None, bo.Mixture(members), lambda w: jnp.array([[w[0], 0, w[0] - jnp.inf]]), **EXACT_OPTIONS
    )
    first_class_prob = compute_expectation(
        special.expit, np.array([1, -3]), np.array([2, 0.5])
    ).mean()
    np.testing.assert_allclose(
        actual.probs, [[first_class_prob, 1 - first_class_prob, 0]], atol=1e-3
    )


MEANS, STDS = np.array([-3, 0.5, 2, 1]), np.array([0.01, 1, 2.5, 0])


@pytest.mark.parametrize(
    ("link", "numpy_link"), [(jax.nn.sigmoid, special.expit), (jnp.exp, np.exp)]
)
def test_link_is_integrated_exactly(link, numpy_link):
    actual = bo.predict(
        None, make_diagonal_posterior(MEANS, STDS), jnp.positive, link=link, **EXACT_OPTIONS
    )
    mean = compute_expectation(numpy_link, MEANS, STDS)
    variance = compute_expectation(lambda f: (numpy_link(f) - mean) ** 2, MEANS, STDS)
    np.testing.assert_allclose(actual, [mean, variance], rtol=1e-3, atol=1e-11)


def test_link_is_applied_after_linearization():
    posterior = make_diagonal_posterior([1, 2], [2, 0.1])
    options = {"linearized": True, "num_samples": 4000}
    outputs = bo.sample_outputs(KEY, posterior, jnp.square, link=jax.nn.sigmoid, **options)
    assert 0 < outputs.min() < outputs.max() <= 1
    actual = bo.predict(KEY, posterior, jnp.square, link=jax.nn.sigmoid, **options)
    np.testing.assert_allclose(actual, [outputs.mean(0), outputs.var(0, ddof=1)], rtol=1e-3)
    expected = compute_expectation(special.expit, np.array([1, 4]), np.array([4, 0.4]))
    np.testing.assert_allclose(actual.mean, expected, atol=0.02)


def test_link_over_a_mixture():
    members = make_diagonal_posterior([[0.0], [1.0]], [[0.5], [0.2]])
    actual = bo.predict(None, bo.Mixture(members), jnp.sum, link=jnp.exp, **EXACT_OPTIONS)
    first_moments, second_moments = (
        np.exp(k * np.array([0, 1]) + (k * np.array([0.5, 0.2])) ** 2 / 2) for k in (1, 2)
    )
    np.testing.assert_allclose(
        actual, [first_moments.mean(), second_moments.mean() - first_moments.mean() ** 2], rtol=1e-4
    )


def test_bernoulli_log_density_matches_quadrature():
    y, options = np.array([1, 0, 0, 1]), EXACT_OPTIONS | {"likelihood": likelihoods.Bernoulli()}
    stds = np.array([0.01, 1, 40, 0])
    actual = bo.predict_log_density(
        None, make_diagonal_posterior(MEANS, stds), jnp.positive, targets=y, **options
    )
    expected = compute_expectation(lambda f: special.expit((2 * y - 1) * f), MEANS, stds)
    np.testing.assert_allclose(actual, np.log(expected), atol=1e-3)


def test_poisson_log_density_of_large_and_outlying_counts_matches_quadrature():
    y = np.array([0, 3, 20_000, 900, 0])
    options = EXACT_OPTIONS | {"likelihood": likelihoods.Poisson()}
    means, stds = np.array([1, 1, 8, 0, 9]), np.array([0.5, 2, 3, 0.3, 0.2])
    actual = bo.predict_log_density(
        None, make_diagonal_posterior(means, stds), jnp.positive, targets=y, **options
    )
    log_rates = np.linspace(-30, 30, 120_001)[:, None]
    log_integrand = (
        y * log_rates
        - np.exp(log_rates)
        - special.gammaln(y + 1)
        + stats.norm.logpdf(log_rates, means, stds)
    )
    np.testing.assert_allclose(
        actual, special.logsumexp(log_integrand, 0) + np.log(5e-4), atol=0.03
    )


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda p: bo.predict(None, p, jnp.sin, num_samples=None), "Only a linearized model"),
        (lambda p: bo.predict(None, p, jnp.sin, linearized=True), "`key` is a NoneType"),
        (lambda p: bo.sample_outputs(KEY, p, jnp.sin, **EXACT_OPTIONS), "`num_samples` is None"),
        (
            lambda p: bo.predict(None, p, jnp.sin, link=jax.nn.softmax, **EXACT_OPTIONS),
            "entry by entry",
        ),
        (lambda p: bo.predict(None, p, jnp.sin, link=jnp.sum, **EXACT_OPTIONS), "entry by entry"),
        (lambda p: bo.predict_covariance(p, lambda w: (w, w)), "tuple.*needs one array"),
    ],
)
def test_invalid_input_raises(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call(make_diagonal_posterior([1, 2], 0.5))
