"""From a table as users have it to a numeric column or a categorical one for each input."""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

# With this many distinct values, a text column's contents show what kind of column it is.
_MIN_DISTINCT_COUNT = 20
# A text column with more distinct values than this for each row has no categories to learn from.
_MAX_DISTINCT_FRACTION = 0.9
# A number with a unit's symbol, or with another locale's separators.
_FORMATTED_NUMBER = re.compile(r"[-+−($€£¥\s]*\d[\d.,'\s]*[%)$€£¥\s]*")
_BOOLEAN_TEXTS = {"false": "0", "true": "1"}
_NUMERIC_KINDS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}
_DATE_KINDS, _DURATION_KINDS = {"date", "datetime", "datetime64"}, {"timedelta", "timedelta64"}


def convert_to_frame(X: Any) -> pd.DataFrame:
    """Returns the two-dimensional, non-empty table `X` as a data frame."""
    if isinstance(X, pd.DataFrame) and X.size:
        return X
    if sparse.issparse(X):
        X = X.toarray()
    elif isinstance(X, list | tuple):  # NumPy would convert numbers beside text to text.
        X = np.array(X, object)
    return pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False, input_name="X"))


def _convert_to_text(column: pd.Series) -> pd.Series:
    """Returns the values as stripped strings, with 1 for 1.0 and for True. Blanks are missing."""

    def format_value(value: Any) -> str | None:
        if not pd.api.types.is_scalar(value):
            raise TypeError(
                f"Column {column.name!r} holds a {type(value).__name__}, but each argument must be "
                "a string, a number or a date. Convert the column, or drop it."
            )
        is_whole = isinstance(value, float | np.floating) and value.is_integer()
        text = str(int(value) if is_whole else value).strip()
        return _BOOLEAN_TEXTS.get(text.lower(), text) or None

    return column.astype(object).map(format_value, na_action="ignore").astype(object)


def _infer_kind(column: pd.Series) -> str:
    return pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column)


def is_categorical(column: pd.Series) -> bool:
    """Returns whether `column` holds categories. Raises for text that cannot be used."""
    kind = _infer_kind(column)
    if kind == "categorical":
        return True
    if kind in _NUMERIC_KINDS | _DATE_KINDS | _DURATION_KINDS | {"complex"}:
        return False
    text = _convert_to_text(column).dropna()
    distinct = text.drop_duplicates()
    non_numeric = distinct[pd.to_numeric(distinct, errors="coerce").isna()]
    if non_numeric.empty or len(distinct) < _MIN_DISTINCT_COUNT:
        return not non_numeric.empty
    remedy = "If these are categories, convert the column with `astype('category')`."
    if np.mean([bool(_FORMATTED_NUMBER.fullmatch(value)) for value in distinct]) > 0.5:
        raise ValueError(
            f"Column {column.name!r} holds mostly numbers, but {non_numeric.iloc[0]!r} is not one. "
            f"Correct it, or read the file with `na_values`, `decimal` or `thousands`. {remedy}"
        )
    if len(distinct) > _MAX_DISTINCT_FRACTION * len(text):
        raise ValueError(
            f"Column {column.name!r} holds another text in nearly every row, such as "
            f"{distinct.iloc[0]!r}. Drop an identifier, and parse dates with `pd.to_datetime`. "
            + remedy
        )
    return True


def _convert_to_numbers(column: pd.Series) -> np.ndarray:
    """Returns float64 values, with NaN for missing ones, and seconds for dates and durations."""
    kind = _infer_kind(column)
    if kind == "complex":
        raise ValueError(f"Column {column.name!r} is complex. Pass its two parts as columns.")
    if kind in _DATE_KINDS:
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    if kind in _DATE_KINDS | _DURATION_KINDS:
        column = pd.to_timedelta(column).dt.total_seconds()
    elif kind not in _NUMERIC_KINDS:
        column = _convert_to_text(column)
    try:
        values = column.to_numpy(float, na_value=np.nan)
    except ValueError as error:
        raise ValueError(f"Column {column.name!r} was numeric in `fit`, but now: {error}") from None
    _check_no_infinity(values[:, None], [column.name])
    return values


def _check_no_infinity(values: np.ndarray, names: Any) -> None:
    for row, index in np.argwhere(np.isinf(values))[:1]:
        raise ValueError(
            f"Column {names[index]!r} holds infinity at row position {row}. Replace it with a "
            "finite number, or with NaN if it is missing."
        )


def split_columns(frame: pd.DataFrame, is_category: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numeric columns as floats, and the categorical ones as strings, "" if missing."""
    numbers = np.empty(frame.shape)
    # Converting these together keeps a prediction from a wide table fast.
    is_native = ~is_category & [
        isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes
    ]
    numbers[:, is_native] = frame.iloc[:, is_native].to_numpy(float)
    _check_no_infinity(numbers[:, is_native], list(frame.columns[is_native]))
    for index in np.flatnonzero(~is_native & ~is_category):
        numbers[:, index] = _convert_to_numbers(frame.iloc[:, index])
    categories = np.empty((len(frame), is_category.sum()), object)
    for position, index in enumerate(np.flatnonzero(is_category)):
        categories[:, position] = _convert_to_text(frame.iloc[:, index]).fillna("")
    return numbers[:, ~is_category], categories
