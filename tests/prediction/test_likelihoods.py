"""The likelihoods against SciPy, directly and through the prediction functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, special, stats

import bayesopt_optax as bo
from bayesopt_optax.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, Poisson
from tests.helpers import KEY

OUTPUTS = np.float32([[-2, 0.3, 1.5], [4, -0.7, 0]])
NOISE_STD, PROBS = np.float32([0.5, 1, 3]), special.softmax(OUTPUTS, -1)
REAL_TARGETS, COUNTS = np.float32([[0, 1, -4], [3, 2, 0.5]]), np.array([[0, 2, 7], [60, 0, 1]])
POINT_MASS = bo.Posterior(OUTPUTS, np.zeros_like(OUTPUTS))


class Cauchy(Likelihood):
    """A likelihood whose curvature is negative where `abs(targets - outputs) > 1`."""

    def log_prob(self, outputs, targets):
        return -jnp.log(jnp.pi * (1 + (targets - outputs) ** 2))


class CustomCategorical(Likelihood):
    """A user-defined equivalent of `Categorical`."""

    per_row = True

    def log_prob(self, outputs, targets):
        return jnp.sum(jax.nn.log_softmax(outputs) * jax.nn.one_hot(targets, 3), -1)


SOFTMAX_HESSIAN = linalg.block_diag(*(np.diag(p) - np.outer(p, p) for p in PROBS))
SQUARED_ERRORS = (REAL_TARGETS - OUTPUTS) ** 2
# Each entry has the likelihood, the targets, their log densities, and the curvature with respect to
# the outputs.
CASES = {
    "Gaussian": (
        Gaussian(NOISE_STD),
        REAL_TARGETS,
        stats.norm.logpdf(REAL_TARGETS, OUTPUTS, NOISE_STD),
        0 * OUTPUTS + NOISE_STD**-2,
    ),
    "Categorical": (
        Categorical(),
        np.array([2, 1]),
        np.log(PROBS[[0, 1], [2, 1]]),
        SOFTMAX_HESSIAN,
    ),
    "Bernoulli": (
        Bernoulli(),
        COUNTS > 1,
        stats.bernoulli.logpmf(COUNTS > 1, special.expit(OUTPUTS)),
        special.expit(OUTPUTS) * special.expit(-OUTPUTS),
    ),
    "Poisson": (Poisson(), COUNTS, stats.poisson.logpmf(COUNTS, np.exp(OUTPUTS)), np.exp(OUTPUTS)),
    "custom": (
        Cauchy(),
        REAL_TARGETS,
        stats.cauchy.logpdf(REAL_TARGETS, OUTPUTS),
        np.maximum(2 * (1 - SQUARED_ERRORS) / (1 + SQUARED_ERRORS) ** 2, 0),
    ),
    "custom per_row": (
        CustomCategorical(),
        np.array([0, 2]),
        np.log(PROBS[[0, 1], [0, 2]]),
        SOFTMAX_HESSIAN,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_log_prob_and_score_covariance_match_the_closed_form(name):
    likelihood, y, log_prob, curvature = CASES[name]

    @jax.jit
    def compute_log_prob_and_score_jacobian(outputs, y):
        score_jacobian = jax.jacfwd(likelihood.score, 2)(outputs, y, outputs)
        return likelihood.log_prob(outputs, y), score_jacobian.reshape(6, 6)

    actual, curvature_sqrt = compute_log_prob_and_score_jacobian(OUTPUTS, y)
    np.testing.assert_allclose(actual, log_prob, rtol=1e-4)
    expected = curvature if likelihood.per_row else np.diag(curvature.ravel())
    np.testing.assert_allclose(curvature_sqrt @ curvature_sqrt.T, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_zero_std_posterior_predicts_the_likelihood(name):
    likelihood, y, log_prob, _ = CASES[name]
    options = {"targets": y, "likelihood": likelihood, "num_samples": 2}
    actual = bo.predict_log_density(KEY, POINT_MASS, jnp.positive, **options)
    np.testing.assert_allclose(actual, log_prob, rtol=1e-4)


def test_score_of_a_predicted_noise_has_the_fisher_information():
    outputs = (jnp.zeros(3), jnp.asarray(NOISE_STD))
    quantiles = stats.norm.ppf(np.arange(0.5, 1e5) / 1e5)
    actual = Gaussian().score(outputs, jnp.zeros(3), (jnp.ones(3), jnp.ones(3)))
    expected = [np.mean(score**2) / NOISE_STD**2 for score in (quantiles, quantiles**2 - 1)]
    np.testing.assert_allclose(np.square(actual), expected, rtol=1e-3)


def test_extreme_logits_stay_finite():
    logits, ones = jnp.array([-1e4, 1e4]), jnp.ones(2)
    np.testing.assert_array_equal(Bernoulli().log_prob(logits, ones), [-1e4, 0])
    np.testing.assert_array_equal(Bernoulli().score(logits, ones, ones), 0)
    masked_logits, label = jnp.array([[0, -jnp.inf, 0]]), jnp.array([2])
    np.testing.assert_allclose(Categorical().log_prob(masked_logits, label), -np.log(2), rtol=1e-6)
    np.testing.assert_allclose(
        Categorical().score(masked_logits, label, jnp.array([[1.0, 5, -1]])),
        [[0.5**0.5, 0, -(0.5**0.5)]],
    )


def test_masked_tokens_are_ignored_and_may_have_invalid_labels():
    labels, mask = np.array([[2, -100], [0, 1]]), np.array([[1, 0], [1, 1]])
    options = {"targets": (labels, mask), "likelihood": Categorical()}
    actual = bo.predict_log_density(KEY, POINT_MASS, lambda w: jnp.stack([w, w]), **options)
    expected = np.log([[PROBS[0, 2], 1], [PROBS[0, 0], PROBS[1, 1]]])
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_row_mask_keeps_the_gradient_finite():
    y = np.float32([REAL_TARGETS[0], [np.nan] * 3])

    def sum_log_density(shift):
        options = {"targets": (y, np.array([True, False])), "noise_std": 1.0}
        return bo.predict_log_density(KEY, POINT_MASS, lambda w: w + shift, **options).sum()

    expected = (
        stats.norm.logpdf(REAL_TARGETS[0], OUTPUTS[0]).sum(),
        (REAL_TARGETS - OUTPUTS)[0].sum(),
    )
    np.testing.assert_allclose(
        jax.jit(jax.value_and_grad(sum_log_density))(0.0), expected, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("likelihood", "targets", "message"),
    [
        (Categorical(), [0, 3], "from 0 to 3.*Categorical.*whole numbers"),
        (Categorical(), [0, -1], "from -1 to 0"),
        (Categorical(), [0, 0.5], "whole numbers"),
        (Categorical(), PROBS, r"shape \(2, 3\).*need \(2,\).*one-hot"),
        (Bernoulli(), np.sign(OUTPUTS), "from -1.0 to 1.0.*between 0 and 1"),
        (Poisson(), -COUNTS, "not negative"),
        (Gaussian(1.0), REAL_TARGETS * np.nan, "nan.*finite"),
        (Gaussian(1.0), (REAL_TARGETS, np.ones(3)), r"mask has shape \(3,\)"),
        (Gaussian(-1.0), REAL_TARGETS, "cannot be negative"),
        (Gaussian(np.ones(2)), REAL_TARGETS, r"noise has shape \(2,\)"),
        (Gaussian(), REAL_TARGETS, "pass `noise_std`"),
        (Poisson, COUNTS, "an instance"),
    ],
)
def test_invalid_targets_and_likelihoods_raise(likelihood, targets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bo.predict_log_density(
            KEY, POINT_MASS, jnp.positive, targets=targets, likelihood=likelihood
        )


def test_invalid_target_gives_nan_under_jit():
    def compute_log_density(y):
        return bo.predict_log_density(
            KEY, POINT_MASS, jnp.positive, targets=y, likelihood=Categorical()
        )

    assert np.isnan(jax.jit(compute_log_density)(jnp.array([0, 3]))).all()
