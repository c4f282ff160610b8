"""The scaling of a table's columns and targets to the units of the networks."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from bayesopt_optax._sklearn import columns

# The rarest categories of a column with more than this many share one input.
_MAX_CATEGORY_COUNT = 512
# Targets beyond this many interdecile ranges from the median do not set the targets' scale.
_MAX_TARGET_DISTANCE = 3


def compute_quantile(values: np.ndarray, level: Any, weights: np.ndarray) -> np.ndarray:
    """Returns the weighted quantiles of each column of `values`."""
    return np.quantile(values, level, axis=0, weights=weights, method="inverted_cdf")


class TableEncoder(BaseEstimator):
    """Encodes a table as centered and scaled float32 columns.

    A category becomes one indicator column, and one that is new in `transform` sets none. A missing
    number becomes its column's median, and sets an indicator.

    A column's scale is its root mean square distance from its median, over the rows that differ
    from the median. That is about the standard deviation of a continuous column, and 1 for an
    indicator, so all indicators of one categorical column together weigh as much as one number.
    """

    def fit(self, X: Any, sample_weight: np.ndarray) -> Self:
        """Learns the categories, the imputed values and the scales from rows of positive weight."""
        frame = columns.convert_to_frame(X)
        self.column_names_ = list(frame.columns)
        self.is_category_ = np.array([columns.is_categorical(x) for _, x in frame.items()])
        numbers, categories = columns.split_columns(frame, self.is_category_)
        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        encoder = OneHotEncoder(
            sparse_output=False, handle_unknown="ignore", max_categories=_MAX_CATEGORY_COUNT
        )
        self.imputer_, self.one_hot_encoder_ = (
            transformer.set_output(transform="default").fit(part) if part.size else None
            for transformer, part in ((imputer, numbers), (encoder, categories))
        )
        values = self._encode(numbers, categories)
        median = compute_quantile(values, 0.5, sample_weight)
        deviations = values - median
        differing_weight = sample_weight @ (deviations != 0)
        self.mean_ = median + np.average(deviations, 0, sample_weight)
        self.inverse_scale_ = np.sqrt(
            differing_weight / np.where(differing_weight > 0, sample_weight @ deviations**2, 1)
        )
        # Constant columns are dropped. If all are constant, one remains as zeros.
        self.kept_indices_ = np.flatnonzero(differing_weight) if differing_weight.any() else [0]
        return self

    def _encode(self, numbers: np.ndarray, categories: np.ndarray) -> np.ndarray:
        parts = [numbers if self.imputer_ is None else self.imputer_.transform(numbers)]
        if self.one_hot_encoder_ is not None:
            parts.append(self.one_hot_encoder_.transform(categories))
        return np.hstack(parts)

    def transform(self, X: Any) -> np.ndarray:
        """Returns the networks' inputs for the table `X`."""
        values = self._encode(
            *columns.split_columns(columns.convert_to_frame(X), self.is_category_)
        )
        scaled = (values - self.mean_) * self.inverse_scale_
        return scaled.take(self.kept_indices_, 1).astype(np.float32)

    def describe_outputs(self) -> tuple[Any, ...]:
        """Returns a value that is equal for two encoders whose outputs have the same meaning."""
        imputer, encoder = self.imputer_, self.one_hot_encoder_
        return (
            self.column_names_,
            self.is_category_.tolist(),
            (self.inverse_scale_ > 0).tolist(),
            None if imputer is None else imputer.indicator_.features_.tolist(),
            None if encoder is None else encoder.get_feature_names_out().tolist(),
        )


def fit_target_scaler(targets: np.ndarray, weights: np.ndarray) -> StandardScaler:
    """Returns a scaler for the columns of `targets` that gross errors do not affect."""
    lower, median, upper = compute_quantile(targets, [0.1, 0.5, 0.9], weights)
    is_gross = (np.abs(targets - median) > _MAX_TARGET_DISTANCE * (upper - lower)) & (upper > lower)
    scaler = StandardScaler().set_output(transform="default")
    return scaler.fit(np.where(is_gross, np.nan, targets), sample_weight=weights)
