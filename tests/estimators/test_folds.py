"""Copies of a row share a fold, and draws from a discrete cell do not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesopt_optax._sklearn.folds import FOLD_COUNT, make_observations


def observe(x, y, weights=None, previous_folds=None):
    weights = np.ones(len(x)) if weights is None else weights
    return make_observations(np.float32(x), y, weights, 0, previous_folds or {})


@pytest.mark.parametrize("is_classification", [False, True])
def test_copies_count_as_one_observation(is_classification):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 3)), rng.normal(size=(50, 1))
    y = np.int32(y[:, 0] > 0) if is_classification else y
    copied, original = observe(x.repeat(6, 0), y.repeat(6, 0)), observe(x, y)
    for actual, expected in zip(copied, original, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("label_noise", [0, 0.3])
@pytest.mark.parametrize("level_count", [2, 6])
def test_every_network_sees_each_discrete_cell(level_count, label_noise):
    rng = np.random.default_rng(1)
    x = rng.integers(0, level_count, (900, 2))
    data = observe(x, np.int32((x.sum(1) % 2) ^ (rng.random(900) < label_noise)))
    assert data.weights.sum() == pytest.approx(900)
    for fold in range(FOLD_COUNT):
        assert len(np.unique(data.x[data.folds != fold], axis=0)) == level_count**2


@given(st.integers(0, 2**31), st.integers(2, 50))
def test_integer_weights_equal_shuffled_repetitions(seed, level_count):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, level_count, (30, 2)), rng.integers(0, 3, 30)
    weights = rng.integers(1, 5, 30)
    rows = rng.permutation(np.arange(30).repeat(weights))
    for actual, expected in zip(observe(x, y, weights), observe(x[rows], y[rows]), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_rows_keep_their_folds_when_data_is_added():
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(200, 2)), rng.normal(size=(200, 1))
    first = observe(x[:100], y[:100])
    folds = dict(zip(first.digests, first.folds, strict=True))
    second = observe(x, y, previous_folds=folds)
    np.testing.assert_array_equal(second.folds[np.isin(second.y[:, 0], first.y)], first.folds)
