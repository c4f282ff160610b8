"""A table's rows as independent observations, each with a weight and a fold.

Equal rows are either copies of one observation, or separate draws from a few discrete cells. Copies
must share a fold, or they would predict each other. Draws must not, or a network would never see
one of a cell's labels. Equal rows are merged first, so the result does not depend on the order of
the rows, and an integer weight is the same as that many repetitions.
"""

import hashlib
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

FOLD_COUNT = 5
# A row that has this count, and this fraction of the total, is too frequent to be a copy.
_FREQUENT_COUNT, _FREQUENT_FRACTION = 10, 0.05
# A labelled row is drawn if independent columns would give at least this fraction of its count.
_MIN_CHANCE_FRACTION = 0.1
# The draws of one row are divided into at most this many observations.
_MAX_PART_COUNT = 64


class Observations(NamedTuple):
    """The training data.

    Attributes:
        x: The encoded inputs.
        y: The standardized targets with one column each, or the class indices.
        weights: How many independent observations each row stands for.
        folds: The index of the network that does not train on each row.
        digests: A 64-bit hash of each row, by which a later fit keeps it in its fold.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    digests: list[bytes]


def _compute_frequencies(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns, for each of `values`, the fraction of the total count that has that value."""
    indices = np.unique(values, return_inverse=True)[1]
    return np.bincount(indices, counts)[indices] / counts.sum()


def _find_drawn_rows(x: np.ndarray, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns which of the distinct rows are separate draws, and not copies."""
    if len(x) == 1 or counts.max() <= 1:
        return counts > 1
    _, cell_indices, cell_sizes = np.unique(x, axis=0, return_inverse=True, return_counts=True)
    has_other_target = cell_sizes[cell_indices] > 1
    is_frequent = counts >= max(_FREQUENT_COUNT, _FREQUENT_FRACTION * counts.sum())
    if y.ndim > 1:  # Continuous targets do not repeat by chance.
        return has_other_target | is_frequent
    chance_count = counts.sum() * np.prod([_compute_frequencies(c, counts) for c in (*x.T, y)], 0)
    is_chance = (counts >= FOLD_COUNT) & (chance_count >= _MIN_CHANCE_FRACTION * counts)
    return has_other_target | is_frequent | is_chance


def _assign_folds(y: np.ndarray, seed: int) -> np.ndarray:
    """Returns a fold for each row, stratified if `y` holds class indices."""
    folds = np.zeros(len(y), int)
    is_stratified = y.ndim == 1 and np.bincount(y).max() >= FOLD_COUNT
    splitter_type = StratifiedKFold if is_stratified else KFold
    splitter = splitter_type(max(min(FOLD_COUNT, len(y)), 2), shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        for fold, (_, rows) in enumerate(splitter.split(y, y)):
            folds[rows] = fold
    return folds


def make_observations(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    seed: int,
    previous_folds: dict[bytes, int],
) -> Observations:
    """Returns the rows as observations. A digest in `previous_folds` keeps its fold."""
    table = np.column_stack([x, y.astype(x.dtype)])
    table, first_rows, indices = np.unique(table, True, True, axis=0)
    # Weights that sum to 1, say, only compare the rows, and do not count them.
    counts = np.bincount(indices, weights / min(weights.mean(), 1))
    is_drawn = _find_drawn_rows(x[first_rows], y[first_rows], counts)
    part_counts = np.where(is_drawn, np.minimum(np.ceil(counts), _MAX_PART_COUNT), 1).astype(int)
    independent_count = np.where(is_drawn, counts, 1).sum()
    part_weights = counts / part_counts * independent_count / counts.sum()
    digests = [
        hashlib.blake2b(row.tobytes(), digest_size=8, salt=bytes([part])).digest()
        for row, part_count in zip(table, part_counts, strict=True)
        for part in range(part_count)
    ]
    rows = first_rows.repeat(part_counts)
    folds = np.array(list(map(previous_folds.get, digests, _assign_folds(y[rows], seed))))
    return Observations(x[rows], y[rows], part_weights.repeat(part_counts), folds, digests)
