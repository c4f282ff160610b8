"""A regression's noise as a function of the input, fitted to out-of-fold residuals.

The log variance is additive in smooth functions of the predicted mean and of each input, with a
ridge penalty. Cross-validation chooses among such models and a constant. Their shape is fitted with
Student's t distribution, which gross errors hardly affect, and their scale to the other rows.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

_DEGREES_OF_FREEDOM = 5
# A residual beyond this many standard deviations is a gross error, and is not counted as noise.
_GROSS_ERROR_THRESHOLD = 6
# Each column has up to this many cosines of its rank, and fewer if all would exceed the second.
_MAX_FREQUENCY, _MAX_FEATURE_COUNT = 6, 256
_PENALTIES = 100.0, 10.0, 1.0
# A more flexible model must improve the NLL of all rows by this many nats.
MIN_NLL_IMPROVEMENT = 2
# More rows than this would not improve the fit of so few coefficients.
_MAX_ROW_COUNT = 5000
# The smallest variance, relative to the targets'. Float32 outputs resolve little less.
_MIN_VARIANCE = 1e-10
_QUANTILE_COUNT = 32


class Residuals(NamedTuple):
    """One target's out-of-fold results, with one entry for each row.

    Attributes:
        inputs: The predicted mean in the first column, and the encoded inputs in the others.
        squared_errors: The squared residuals.
        epistemic_variances: The posterior's variance of the mean.
        weights: The observations' weights.
        folds: Their folds.
    """

    inputs: np.ndarray
    squared_errors: np.ndarray
    epistemic_variances: np.ndarray
    weights: np.ndarray
    folds: np.ndarray


class _Basis(NamedTuple):
    """Cosines of the ranks of the mean and of the inputs, scaled to favor smooth functions."""

    quantiles: np.ndarray
    input_frequency_count: int

    def transform(self, inputs: np.ndarray) -> np.ndarray:
        levels = np.linspace(0, np.pi, _QUANTILE_COUNT)
        pairs = zip(inputs.T, self.quantiles.T, strict=True)
        angles = np.stack([np.interp(column, quantiles, levels) for column, quantiles in pairs], 1)
        features = [np.cos(k * angles[:, :1]) / k for k in range(1, _MAX_FREQUENCY + 1)]
        features += [
            np.cos(k * angles[:, 1:]) / k for k in range(1, self.input_frequency_count + 1)
        ]
        return np.hstack(features)


class NoiseModel(NamedTuple):
    """The predictive variance of one target: `epistemic_factor` × the posterior's, plus the noise.

    Attributes:
        basis: The features of the log variance, or None for a constant noise.
        coefficients: Those of the leading features.
        base_variance: The noise's variance where those features are 0.
        epistemic_factor: The factor on the posterior's variance that fits the residuals.
    """

    basis: _Basis | None
    coefficients: np.ndarray
    base_variance: float
    epistemic_factor: float

    def predict_variance(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the noise's variance, for `inputs` as in `Residuals`."""
        if self.basis is None:
            return np.full(len(inputs), self.base_variance)
        features = self.basis.transform(inputs)[:, : len(self.coefficients)]
        return self.base_variance * np.exp((features * self.coefficients).sum(1))


def _compute_nll(squared_errors: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Returns the negative log density of Student's t distribution, up to a constant."""
    log_kernel = np.log1p(squared_errors / (_DEGREES_OF_FREEDOM * variances))
    return (np.log(variances) + (_DEGREES_OF_FREEDOM + 1) * log_kernel) / 2


def _compute_variances(
    theta: np.ndarray, features: np.ndarray, residuals: Residuals
) -> tuple[np.ndarray, np.ndarray]:
    """Returns both variances, for `theta` = (log epistemic factor, intercept, coefficients)."""
    noise = np.exp(np.minimum(theta[1] + features @ theta[2:], 50))
    return np.exp(theta[0]) * residuals.epistemic_variances, noise + _MIN_VARIANCE


def _fit_parameters(
    initial: np.ndarray, features: np.ndarray, residuals: Residuals, penalty: float
) -> np.ndarray:
    """Returns the `theta` of least penalized NLL. The epistemic factor has a weak prior at 1."""
    precisions = np.r_[0.25, 0, np.full(features.shape[1], penalty)]
    squares, weights = residuals.squared_errors, residuals.weights

    def compute_loss_and_gradient(theta: np.ndarray) -> tuple[float, np.ndarray]:
        epistemic, noise = _compute_variances(theta, features, residuals)
        total = epistemic + noise
        influence = (_DEGREES_OF_FREEDOM + 1) * squares / (_DEGREES_OF_FREEDOM * total + squares)
        slopes = weights * (1 - influence) / (2 * total)
        noise_slopes = slopes * (noise - _MIN_VARIANCE)
        gradient = np.r_[slopes @ epistemic, noise_slopes.sum(), noise_slopes @ features]
        loss = weights @ _compute_nll(squares, total) + precisions @ theta**2 / 2
        return loss, gradient + precisions * theta

    theta = np.pad(initial, (0, len(precisions) - len(initial)))
    # The posterior's variance follows the noise, and with a factor above 1 could replace it.
    bounds = [(-14, 0), *[(None, None)] * (len(theta) - 1)]
    options = {"ftol": 1e-6, "maxiter": 100}
    return optimize.minimize(
        compute_loss_and_gradient, theta, jac=True, bounds=bounds, options=options
    ).x


class _Candidate(NamedTuple):
    """A model's features and penalty, and its cross-validated variances and NLL."""

    features: np.ndarray
    penalty: float
    variances: np.ndarray
    nll: float


def _cross_validate(
    initial: np.ndarray, features: np.ndarray, residuals: Residuals, penalty: float
) -> _Candidate:
    variances = np.empty(len(features))
    for fold in np.unique(residuals.folds):
        is_held_out = residuals.folds == fold
        training = residuals._replace(weights=residuals.weights * ~is_held_out)
        theta = _fit_parameters(initial, features, training, penalty)
        variances[is_held_out] = np.add(*_compute_variances(theta, features, residuals))[
            is_held_out
        ]
    nll = residuals.weights @ _compute_nll(residuals.squared_errors, variances)
    return _Candidate(features, penalty, variances, nll)


def _select_candidate(
    initial: np.ndarray, features: np.ndarray, residuals: Residuals
) -> _Candidate:
    """Returns the best of a constant, a function of the mean, and one of the inputs too."""
    best = _cross_validate(initial, features[:, :0], residuals, 0)
    for subset in (features[:, :_MAX_FREQUENCY], features):
        candidate = _cross_validate(initial, subset, residuals, _PENALTIES[0])
        for penalty in _PENALTIES[1:]:
            weaker = _cross_validate(initial, subset, residuals, penalty)
            if weaker.nll > candidate.nll:
                break
            candidate = weaker
        best = candidate if candidate.nll < best.nll - MIN_NLL_IMPROVEMENT else best
    return best


def _compute_gaussian_scale(sq_scores: np.ndarray, weights: np.ndarray, is_robust: bool) -> float:
    """Returns the mean of `sq_scores`, less those that are gross errors relative to that mean."""
    scale, threshold = 1.0, _GROSS_ERROR_THRESHOLD**2 if is_robust else np.inf
    for _ in range(10):
        inlier_weights = weights * (sq_scores <= max(threshold * scale, sq_scores.min()))
        scale = max(np.average(sq_scores, weights=inlier_weights), _MIN_VARIANCE)
    return scale


def _init_parameters(residuals: Residuals) -> np.ndarray:
    return np.array([0, np.log(np.median(residuals.squared_errors) + _MIN_VARIANCE)])


def _fit_constant_variances(residuals: Residuals) -> np.ndarray:
    no_features = residuals.inputs[:, :0]
    theta = _fit_parameters(_init_parameters(residuals), no_features, residuals, 0)
    return np.add(*_compute_variances(theta, no_features, residuals))


def compute_robust_nll(residuals: Residuals) -> float:
    """Returns the NLL of all rows under a constant noise, to compare models by."""
    variances = _fit_constant_variances(residuals)
    return residuals.weights @ _compute_nll(residuals.squared_errors, variances)


def has_gross_errors(residuals: Residuals) -> bool:
    """Returns whether any residual is a gross error under a constant noise."""
    limits = _GROSS_ERROR_THRESHOLD**2 * _fit_constant_variances(residuals)
    return bool(np.any(residuals.squared_errors > limits))


def fit_noise_model(residuals: Residuals, is_robust: bool) -> NoiseModel:
    """Returns the model that cross-validation selects. With `is_robust` it ignores gross errors."""
    rows = np.random.default_rng(0).permutation(len(residuals.inputs))[:_MAX_ROW_COUNT]
    residuals = Residuals(*(values[rows] for values in residuals))
    quantiles = np.quantile(residuals.inputs, np.linspace(0, 1, _QUANTILE_COUNT), axis=0)
    frequency_count = np.clip(_MAX_FEATURE_COUNT // residuals.inputs.shape[1], 1, _MAX_FREQUENCY)
    basis, initial = _Basis(quantiles, int(frequency_count)), _init_parameters(residuals)
    best = _select_candidate(initial, basis.transform(residuals.inputs), residuals)
    theta = _fit_parameters(initial, best.features, residuals, best.penalty)
    scale = _compute_gaussian_scale(
        residuals.squared_errors / best.variances, residuals.weights, is_robust
    )
    base_variance = max(scale * np.exp(theta[1]), _MIN_VARIANCE)
    return NoiseModel(
        basis if best.features.size else None, theta[2:], base_variance, scale * np.exp(theta[0])
    )
