"""Estimators for tables, with scikit-learn's conventions. Needs the `estimators` extra.

Each trains five small networks, one for each fold, with the prior and the noise set by the
evidence. It calibrates their error bars on the rows that each left out, and averages them.
"""

from numbers import Integral, Real
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import (
    Tags,
    assert_all_finite,
    check_array,
    check_random_state,
    check_scalar,
    column_or_1d,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

import bayesopt_optax as bo
from bayesopt_optax._sklearn import columns, encoding, fitting, folds, prediction, upgrade
from bayesopt_optax._sklearn.members import Ensemble
from bayesopt_optax._sklearn.model import Model, ModuleReference

__all__ = ["IVONClassifier", "IVONRegressor"]


def _convert_weights(sample_weight: ArrayLike | None, row_count: int) -> np.ndarray:
    """Returns one weight for each row. Raises unless they describe at least two observations."""
    weights = np.asarray(1 if sample_weight is None else sample_weight, float)
    weights = weights if weights.ndim else np.full(row_count, weights)
    if weights.shape != (row_count,) or not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(
            f"`sample_weight` has shape {weights.shape} and the minimum {weights.min()}. Pass one "
            f"finite weight of at least zero for each of the {row_count} rows."
        )
    if (count := np.count_nonzero(weights)) < 2:
        raise ValueError(
            f"`X` has {count} sample(s) with a weight above zero, but a minimum of 2 is required."
        )
    return weights


class _Estimator(BaseEstimator):
    x_scaler_: encoding.TableEncoder
    # The trained ensemble, and the fold of each row's digest.
    _warm_state: tuple[Ensemble, dict[bytes, int]]

    def __init__(
        self,
        module: Any = None,
        *,
        num_steps: int = 4000,
        warm_start: bool = False,
        random_state: Any = None,
    ) -> None:
        self.module = module
        self.num_steps = num_steps
        self.warm_start = warm_start
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def __sklearn_clone__(self) -> Self:
        # A module is immutable, and a copy of it would compile again.
        return super().__sklearn_clone__().set_params(module=self.module)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "module": ModuleReference(self.module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "warm_start" in state else upgrade.upgrade_state(state)
        super().__setstate__({**state, "module": state["module"].module})

    def _select_rows(
        self, X: Any, y: np.ndarray, sample_weight: ArrayLike | None
    ) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """Returns the inputs, the targets and the weights of the rows of positive weight."""
        frame = columns.convert_to_frame(X)
        # This estimator records the column names only after a fit has succeeded.
        validate_data(BaseEstimator(), X, skip_check_array=True)
        check_consistent_length(frame, y)
        weights = _convert_weights(sample_weight, len(y))
        return frame[weights > 0], y[weights > 0], weights[weights > 0]

    def _make_model(self, output_count: int) -> Model:
        return Model(ModuleReference(self.module), output_count, isinstance(self, ClassifierMixin))

    def _can_continue(self, model: Model, encoder: encoding.TableEncoder) -> bool:
        """Returns whether `warm_start` is set, and the fitted networks suit the new data."""
        return (
            self.warm_start
            and hasattr(self, "_warm_state")
            and self.model_ == model
            and self.x_scaler_.describe_outputs() == encoder.describe_outputs()
        )

    def _fit_ensemble(
        self,
        model: Model,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        should_continue: bool,
    ) -> tuple[fitting.FitResult, folds.Observations]:
        check_scalar(self.num_steps, "num_steps", Integral, min_val=1)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        previous, previous_folds = self._warm_state if should_continue else (None, {})
        data = folds.make_observations(x, y, weights, seed, previous_folds)
        # On a busy machine, BLAS threads that wait for each other slow small decompositions.
        with threadpool_limits(1, "blas"):
            result = fitting.fit_ensemble(model, data, int(self.num_steps), seed, previous)
        self.model_, self.posterior_, self.calibration_ = (
            model,
            result.posterior,
            result.calibration,
        )
        self._warm_state = (
            result.ensemble,
            dict(zip(data.digests, data.folds.tolist(), strict=True)),
        )
        return result, data

    def _encode_inputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        frame = columns.convert_to_frame(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        return self.x_scaler_.transform(frame)


class IVONRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Regression with error bars, used like `GaussianProcessRegressor` with a noise kernel.

    Args:
        module: A Flax Linen module from encoded rows to one output for each target. None is a layer
            of 50 tanh units.
        num_steps: The training steps of each network, on batches of 64 rows.
        warm_start: Whether `fit` continues from the fitted networks, at a third of the steps. Pass
            it all rows so far. It starts again if the encoded columns have changed.
        random_state: As in scikit-learn.

    Attributes:
        noise_std_: The noise of each target, in its units. If the noise depends on the input, this
            is its root mean square over the training rows.
        posterior_: A `Mixture` over the weights of `model_`.
        model_: `model_(params, x)`, from `x_scaler_`'s units to `y_scaler_`'s.
        calibration_: The `Calibration` that predictions use.
    """

    y_scaler_: StandardScaler

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fits to the table `X` and targets `y`. An integer weight repeats its row."""
        if y is None:
            raise ValueError("`fit` requires y to be passed, but the target y is None.")
        targets = check_array(y, dtype=float, ensure_2d=False, input_name="y")
        frame, targets, weights = self._select_rows(
            X, targets.reshape(len(targets), -1), sample_weight
        )
        model, encoder = (
            self._make_model(targets.shape[1]),
            encoding.TableEncoder().fit(frame, weights),
        )
        scaler = encoding.fit_target_scaler(targets, weights)
        if should_continue := self._can_continue(model, encoder):
            encoder, scaler = self.x_scaler_, self.y_scaler_
        x, targets = encoder.transform(frame), scaler.transform(targets).astype(np.float32)
        result, data = self._fit_ensemble(model, x, targets, weights, should_continue)
        validate_data(self, X, skip_check_array=True)
        self.x_scaler_, self.y_scaler_, self._noise_models = encoder, scaler, result.noise_models
        noise_variances = self._predict_noise_variances(data.x, self._predict_means(data.x).mean(0))
        self.noise_std_ = self._unscale_std(np.average(noise_variances, 0, data.weights))
        return self

    def _squeeze_targets(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0][()] if self.model_.output_count == 1 else values

    def _unscale_std(self, variances: np.ndarray) -> np.ndarray:
        return self._squeeze_targets(self.y_scaler_.scale_ * np.sqrt(variances))

    def _unscale_mean(self, mean: np.ndarray) -> np.ndarray:
        return self._squeeze_targets(self.y_scaler_.inverse_transform(mean))

    def _get_members(self) -> list[bo.Posterior]:
        return [
            jax.tree.map(lambda leaf, index=index: leaf[index], self.posterior_.members)
            for index in range(folds.FOLD_COUNT)
        ]

    def _predict_means(self, x: np.ndarray) -> np.ndarray:
        """Returns each member's standardized outputs."""
        return np.stack(
            [prediction.compute_outputs(self.model_, p.mean, x) for p in self._get_members()]
        )

    def _predict_epistemic_variances(self, x: np.ndarray, member_means: np.ndarray) -> np.ndarray:
        variances = [prediction.compute_variances(self.model_, p, x) for p in self._get_members()]
        return self.calibration_.std_scale**2 * np.mean(variances, 0) + member_means.var(0)

    def _predict_noise_variances(self, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
        pairs = zip(self._noise_models, mean.T, strict=True)
        return np.stack([model.predict_variance(np.c_[column, x]) for model, column in pairs], 1)

    def _predict_covariances(self, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Returns the covariance of new observations, with the targets along the last axis."""
        noise_variances = self._predict_noise_variances(x, mean)

        def predict_target(index: int) -> np.ndarray:
            epistemic = bo.predict_covariance(
                self.posterior_,
                lambda params: self.model_(params, x)[:, index],
                calibration=self.calibration_,
            )
            return np.asarray(epistemic, float) + np.diag(noise_variances[:, index])

        covariances = np.stack(list(map(predict_target, range(self.model_.output_count))), -1)
        return self.y_scaler_.scale_**2 * covariances

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """Returns the mean, and optionally the standard deviation or covariance of observations."""
        if return_std and return_cov:
            raise RuntimeError("At most one of `return_std` and `return_cov` can be true.")
        x = self._encode_inputs(X)
        member_means = self._predict_means(x)
        mean = member_means.mean(0)
        if return_cov:
            return self._unscale_mean(mean), self._squeeze_targets(
                self._predict_covariances(x, mean)
            )
        if return_std:
            variances = self._predict_epistemic_variances(x, member_means)
            variances += self._predict_noise_variances(x, mean)
            return self._unscale_mean(mean), self._unscale_std(variances)
        return self._unscale_mean(mean)

    def predict_epistemic(self, X: Any) -> np.ndarray:
        """Returns the standard deviation of the true function, which excludes the noise."""
        x = self._encode_inputs(X)
        return self._unscale_std(self._predict_epistemic_variances(x, self._predict_means(x)))

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bounds of the central interval for a new observation."""
        check_scalar(level, "level", Real, min_val=0, max_val=1, include_boundaries="neither")
        return stats.norm.interval(level, *self.predict(X, return_std=True))

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Returns joint draws of new observations along the last axis. Targets are independent."""
        x, rng = self._encode_inputs(X), check_random_state(random_state)
        mean = self._predict_means(x).mean(0)
        values, vectors = np.linalg.eigh(np.moveaxis(self._predict_covariances(x, mean), -1, 0))
        noise = np.sqrt(np.maximum(values, 0))[..., None] * rng.normal(
            size=(*values.shape, n_samples)
        )
        mean = self._unscale_mean(mean)
        return mean[..., None] + (vectors @ noise).swapaxes(0, 1).reshape(*mean.shape, n_samples)


class IVONClassifier(ClassifierMixin, _Estimator):
    """Classification with calibrated probabilities and epistemic uncertainty.

    Args:
        module: A Flax Linen module from encoded rows to one logit for each class. None is a layer
            of 50 tanh units.
        num_steps: The training steps of each network, on batches of 64 rows.
        warm_start: Whether `fit` continues from the fitted networks, at a third of the steps. Pass
            it all rows so far. It starts again if the encoded columns or the classes have changed.
        random_state: As in scikit-learn.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        posterior_: A `Mixture` over the weights of `model_`.
        model_: `model_(params, x)`, from `x_scaler_`'s units to logits.
        calibration_: The `Calibration` that predictions use.
    """

    classes_: np.ndarray

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fits to the table `X` and labels `y` of any type. An integer weight repeats its row."""
        labels = column_or_1d(y, warn=True)
        if (is_missing := pd.isna(labels)).any():
            raise ValueError(f"`y` is NaN at row position {is_missing.argmax()}. Drop such rows.")
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        frame, labels, weights = self._select_rows(X, labels, sample_weight)
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"`y` has only one class, {classes[0]}. Pass rows of two or more.")
        model, encoder = self._make_model(len(classes)), encoding.TableEncoder().fit(frame, weights)
        should_continue = self._can_continue(model, encoder) and np.array_equal(
            classes, self.classes_
        )
        encoder = self.x_scaler_ if should_continue else encoder
        x = encoder.transform(frame)
        self._fit_ensemble(model, x, indices.astype(np.int32), weights, should_continue)
        validate_data(self, X, skip_check_array=True)
        self.x_scaler_, self.classes_ = encoder, classes
        self._samples = prediction.draw_class_samples(self.posterior_)
        return self

    def _predict_classes(self, X: Any) -> bo.Classification:
        x = self._encode_inputs(X)
        return prediction.predict_classes(self.model_, self._samples, self.calibration_, x)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the probability of each class."""
        probs = np.exp(self._predict_classes(X).log_probs)
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Returns the most probable label."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def predict_epistemic(self, X: Any) -> np.ndarray:
        """Returns the mutual information of the label and the weights, in nats."""
        return np.asarray(self._predict_classes(X).epistemic)
