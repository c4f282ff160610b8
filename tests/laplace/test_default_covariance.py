"""A regression's results stay exact where the default covariance changes."""

import numpy as np
import pytest

import bayesopt_optax as bo
from bayesopt_optax.likelihoods import Categorical, Gaussian
from tests.helpers import KEY, mark_slow
from tests.laplace import reference
from tests.laplace.reference import apply_network


@pytest.mark.parametrize(
    ("input_count", "width", "expected_covariance"),
    [
        pytest.param(2, 683, "low_rank", id="2049_weights"),
        pytest.param(3, 512, "full", id="2048_weights", marks=pytest.mark.slow),
        pytest.param(3, 8, "full", id="32_weights"),
    ],
)
def test_default_is_exact_on_both_sides_of_2048_weights(input_count, width, expected_covariance):
    params, data = reference.make_regression(input_count, width, row_count=60)
    result = bo.laplace(KEY, apply_network, params, data, Gaussian())
    assert result.covariance == expected_covariance
    assert (result.rank is None) == (expected_covariance == "full")
    assert not result.is_truncated
    exact = reference.compute_reference(params, data)
    np.testing.assert_allclose([result.likelihood.noise_std, *result[2:]], exact[1:], rtol=2e-3)
    x = np.r_[data[0][:4], 10 * data[0][:4]]
    np.testing.assert_allclose(
        bo.predict(None, result.posterior, apply_network, x, num_samples=None).variance,
        reference.compute_output_variance(params, x, exact.covariance),
        rtol=0.01,
    )


@pytest.mark.slow
def test_default_for_a_softmax_classifier_above_2048_weights_is_kronecker():
    rng = np.random.default_rng(0)
    weights, x = np.float32(rng.normal(size=(50, 41))), np.float32(rng.normal(size=(4, 50)))
    result = bo.laplace(KEY, lambda w, x: x @ w, weights, (x, np.arange(4)), Categorical())
    assert result.covariance == "kronecker"


@pytest.mark.parametrize("covariance", ["diagonal", mark_slow("kronecker")])
def test_noise_estimate_accounts_for_correlations_between_layers(covariance):
    params, data = reference.make_regression(input_count=2, width=40, row_count=40)
    result = bo.laplace(
        KEY, apply_network, params, data, Gaussian(), covariance=covariance, prior_precision=1.0
    )
    assert (result.covariance, result.rank, result.is_truncated) == (covariance, None, False)
    expected = reference.compute_reference(params, data, prior_precision=1.0).noise_std
    np.testing.assert_allclose(result.likelihood.noise_std, expected, rtol=0.01)
