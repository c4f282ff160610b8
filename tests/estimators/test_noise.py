"""The noise model recovers known standard deviations from residuals."""

import numpy as np
import pytest

from bayesopt_optax._sklearn.noise import Residuals, fit_noise_model

INPUTS = np.random.default_rng(0).uniform(-1, 1, (1500, 4))


def fit_to_noise(std, gross_error_count=0):
    errors = std * np.random.default_rng(1).normal(size=1500)
    errors[:gross_error_count] += 40
    residuals = Residuals(INPUTS, errors**2, np.zeros(1500), np.ones(1500), np.arange(1500) % 5)
    return np.sqrt(fit_noise_model(residuals, is_robust=True).predict_variance(INPUTS))


@pytest.mark.parametrize("gross_error_count", [0, 1, 100])
def test_constant_noise_stays_constant(gross_error_count):
    std = fit_to_noise(0.5, gross_error_count)
    assert np.ptp(std) == 0
    assert std[0] == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(
    "std",
    [np.exp(INPUTS[:, 0]), 0.1 + INPUTS[:, 2] ** 2, 1.2 + np.sin(5 * INPUTS[:, 3])],
    ids=["of the mean", "quadratic", "periodic"],
)
def test_input_dependent_noise_is_recovered_despite_gross_errors(std):
    assert np.sqrt(np.mean(np.log(fit_to_noise(std, 15) / std) ** 2)) < 0.2
