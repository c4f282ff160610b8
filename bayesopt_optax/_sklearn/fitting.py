"""The stages of a fit: the choice of a prior, the final training, and the calibration."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import optimize, special
from tqdm import tqdm

import bayesopt_optax as bo
from bayesopt_optax._sklearn import members, noise, prediction
from bayesopt_optax._sklearn.folds import Observations
from bayesopt_optax._sklearn.members import Ensemble, Hyperparameters, Trainer
from bayesopt_optax._sklearn.model import Model
from bayesopt_optax._sklearn.noise import NoiseModel

# The initial prior precision and noise, and a factor on the evidence's precision. The evidence
# alone overfits noisy data, which the narrow start is for.
_WIDE_START, _NARROW_START = (0.3, 0.17, 1.0), (10.0, 0.7, 3.0)
# Averaging removes part of one member's error, and the members' disagreement is counted on top.
# This fraction of a member's variance did best on validation rows of three data sets.
_SHARED_VARIANCE_FRACTION = 0.5


class FitResult(NamedTuple):
    """A trained and calibrated ensemble.

    Attributes:
        ensemble: The weights and hyperparameters, from which a later fit can continue.
        posterior: The members' posteriors.
        calibration: The scale of σ, and a classifier's temperature.
        noise_models: One for each target of a regression.
    """

    ensemble: Ensemble
    posterior: bo.Mixture
    calibration: bo.Calibration
    noise_models: list[NoiseModel]


def _make_residuals(data: Observations, means: np.ndarray, variances: Any) -> list[noise.Residuals]:
    """Returns each target's residuals, given the out-of-fold `means` and `variances`."""
    columns = zip(means.T, data.y.T, np.broadcast_to(variances, means.shape).T, strict=True)
    return [
        noise.Residuals(np.c_[mean, data.x], (mean - y) ** 2, variance, data.weights, data.folds)
        for mean, y, variance in columns
    ]


def _calibrate_logits(data: Observations, means: np.ndarray, samples: np.ndarray) -> Any:
    """Returns the least NLL and its calibration, whose factors a weak prior keeps near 1."""
    deltas = samples - means[:, None]

    def compute_loss(log_factors: np.ndarray) -> float:
        scale, temperature = np.exp(log_factors)
        log_probs = special.log_softmax((means[:, None] + scale * deltas) / temperature, -1)
        log_likelihoods = special.logsumexp(log_probs[np.arange(len(means)), :, data.y], 1)
        return log_factors @ log_factors / 2 - data.weights @ log_likelihoods

    result = optimize.minimize(compute_loss, np.zeros(2), bounds=[(-7, 7)] * 2)
    return result.fun, bo.Calibration(*map(float, np.exp(result.x)))


def _compute_out_of_fold_nll(trainer: Trainer, ensemble: Ensemble) -> float:
    outputs = trainer.predict_out_of_fold(ensemble)
    if trainer.model.is_classifier:
        return _calibrate_logits(trainer.data, outputs, outputs[:, None])[0]
    return sum(map(noise.compute_robust_nll, _make_residuals(trainer.data, outputs, 0)))


def _train_from_start(trainer: Trainer, start: tuple[float, ...], step_count: int) -> Ensemble:
    precision, noise_std, multiplier = np.array(start, np.float32)
    noise_stds = np.full(trainer.model.output_count, noise_std)
    initial = trainer.init_ensemble(Hyperparameters(precision, noise_stds, multiplier))
    return trainer.train_ensemble(initial, step_count)


def _has_gross_errors(trainer: Trainer, ensemble: Ensemble) -> bool:
    if trainer.model.is_classifier:
        return False
    all_residuals = _make_residuals(trainer.data, trainer.predict_out_of_fold(ensemble), 0)
    return bool(np.any(trainer.is_robust & list(map(noise.has_gross_errors, all_residuals))))


def _select_start(trainer: Trainer, step_count: int) -> Ensemble:
    """Returns the ensemble trained from the wide start, unless another clearly predicts better."""
    best = _train_from_start(trainer, _WIDE_START, step_count)
    alternatives = [(trainer, _NARROW_START)]
    if _has_gross_errors(trainer, best):  # On few rows, the networks bend toward them.
        alternatives.append((dataclasses.replace(trainer, rejects_outliers=True), _WIDE_START))
    nll_to_beat = _compute_out_of_fold_nll(trainer, best) - noise.MIN_NLL_IMPROVEMENT
    for other_trainer, start in alternatives:
        ensemble = _train_from_start(other_trainer, start, step_count)
        if (nll := _compute_out_of_fold_nll(trainer, ensemble)) < nll_to_beat:
            best, nll_to_beat = ensemble, nll
    return best


def _estimate_relative_noise(trainer: Trainer, ensemble: Ensemble) -> np.ndarray:
    """Returns each target's noise over its geometric mean."""
    all_residuals = _make_residuals(trainer.data, trainer.predict_out_of_fold(ensemble), 0)
    variances = [noise.fit_noise_model(x, True).predict_variance(x.inputs) for x in all_residuals]
    log_std = np.log(np.stack(variances, 1)) / 2
    return np.exp(log_std - np.average(log_std, 0, trainer.data.weights))


def _calibrate_ensemble(trainer: Trainer, ensemble: Ensemble) -> FitResult:
    model, data = trainer.model, trainer.data
    posteriors, means = trainer.compute_posteriors(ensemble), trainer.predict_out_of_fold(ensemble)
    mixture = bo.Mixture(jax.tree.map(lambda *leaves: np.stack(leaves), *posteriors))
    if model.is_classifier:
        sample_logits = functools.partial(prediction.sample_logits, model)
        samples = prediction.map_out_of_fold(sample_logits, posteriors, data)
        return FitResult(ensemble, mixture, _calibrate_logits(data, means, samples)[1], [])
    compute_variances = functools.partial(prediction.compute_variances, model)
    variances = prediction.map_out_of_fold(compute_variances, posteriors, data)
    noise_models = list(
        map(noise.fit_noise_model, _make_residuals(data, means, variances), trainer.is_robust)
    )
    factor = np.exp(np.mean([np.log(x.epistemic_factor) for x in noise_models]))
    # An exact posterior is never narrowed: rows among the data cannot show its error in a gap.
    min_factor = 1.0 if members.is_exact(ensemble.params[0]) else 0.0
    std_scale = float(max(factor * _SHARED_VARIANCE_FRACTION, min_factor) ** 0.5)
    return FitResult(ensemble, mixture, bo.Calibration(std_scale), noise_models)


def _find_robust_targets(data: Observations) -> np.ndarray:
    """Returns which targets can have gross errors. If most are equal, the others are the signal."""
    columns = data.y.reshape(len(data.y), -1).T
    mode_weights = [np.bincount(np.unique_inverse(y)[1], data.weights).max() for y in columns]
    return np.array(mode_weights) < data.weights.sum() / 2


def fit_ensemble(
    model: Model, data: Observations, step_count: int, seed: int, previous: Ensemble | None
) -> FitResult:
    """Trains for `step_count` steps. The weights of a `previous` fit replace the first half."""
    first_steps, second_steps = step_count // 2, step_count - step_count // 2
    with tqdm(desc="Training", unit="step", leave=False, delay=3, disable=None) as progress:
        rng, is_robust = np.random.default_rng(seed), _find_robust_targets(data)
        trainer = Trainer(model, data, np.ones(data.y.shape), is_robust, rng, progress)
        ensemble = previous or _select_start(trainer, first_steps)
        if not model.is_classifier:
            relative_noise = _estimate_relative_noise(trainer, ensemble)
            trainer = dataclasses.replace(
                trainer, relative_noise=relative_noise, rejects_outliers=True
            )
        return _calibrate_ensemble(trainer, trainer.train_ensemble(ensemble, second_steps))
