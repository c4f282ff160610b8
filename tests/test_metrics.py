"""Each metric against an independent implementation or its definition."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from sklearn import metrics as sk

from bayesopt_optax import metrics

SEEDS = st.integers(0, 2**16)


@given(SEEDS, st.sampled_from([3, 7]))
def test_classification_metrics_match_the_references(seed, class_count):
    rng = np.random.default_rng(seed)
    probs = special.softmax(2 * rng.normal(size=(200, class_count)), -1)
    labels = rng.integers(class_count, size=200)
    assert metrics.nll(probs, labels) == pytest.approx(sk.log_loss(labels, probs), 1e-5)
    assert metrics.brier(probs, labels) == pytest.approx(sk.brier_score_loss(labels, probs), 1e-5)

    confidence, is_correct = probs.max(-1), probs.argmax(-1) == labels
    accuracy, mean_confidence, bin_counts = (
        np.nan_to_num(stats.binned_statistic(confidence, values, statistic, 10, (0, 1)).statistic)
        for values, statistic in ((is_correct, "mean"), (confidence, "mean"), (is_correct, "count"))
    )
    bins = metrics.reliability_bins(probs, labels, num_bins=10)
    np.testing.assert_allclose(bins, (mean_confidence, accuracy, bin_counts / 200), rtol=1e-5)
    sequences = probs.reshape(4, 50, class_count), labels.reshape(4, 50)
    expected = np.average(np.abs(accuracy - mean_confidence), weights=bin_counts)
    assert metrics.ece(*sequences, num_bins=10) == pytest.approx(expected, 1e-4)


def test_extreme_probabilities():
    assert metrics.ece([[1.0, 0.0], [1.0, 0.0]], [0, 1]) == 0.5
    assert metrics.nll([[0.0, -500.0]], [1], log=True) == 500


@pytest.mark.parametrize("labels", [[1, 0], [True, False], [1.0, 0.0], np.uint8([1, 0])])
def test_labels_may_be_integer_boolean_or_float(labels):
    assert metrics.brier([[0.0, 1.0], [0.5, 0.5]], labels) == 0.25


@given(SEEDS)
def test_regression_metrics_match_the_references(seed):
    mean, log_std, targets = np.random.default_rng(seed).normal(size=(3, 5)) / 2
    normal = stats.norm(mean, np.exp(log_std))
    arguments = mean, normal.std(), targets
    assert metrics.gaussian_nll(*arguments) == pytest.approx(-normal.logpdf(targets).mean(), 1e-4)
    distance = np.linspace(0, 30, 6001)[:, None]
    integrand = normal.cdf(targets - distance) ** 2 + normal.sf(targets + distance) ** 2
    expected = integrate.simpson(integrand, x=distance[:, 0], axis=0).mean()
    assert metrics.crps(*arguments) == pytest.approx(expected, 1e-4)
    is_covered = np.abs(normal.cdf(targets) - 0.5) < 0.25
    assert metrics.coverage(*normal.interval(0.5), targets) == pytest.approx(is_covered.mean())


@given(SEEDS)
def test_auroc_with_ties(seed):
    rng = np.random.default_rng(seed)
    in_scores, out_scores = rng.integers(6, size=40), rng.integers(2, 9, size=25)
    expected = sk.roc_auc_score([0] * 40 + [1] * 25, [*in_scores, *out_scores])
    assert metrics.auroc(in_scores, out_scores) == pytest.approx(expected, 1e-6)


PROBS, ONES = np.full((3, 2), 0.5), np.ones(3)
CLASSIFICATION_METRICS = metrics.nll, metrics.brier, metrics.ece
INVALID_VALUES = [
    *[(metric, (3 * PROBS, ONES), "softmax") for metric in CLASSIFICATION_METRICS],
    *[(metric, (PROBS + np.array([1, -1]), ONES), "softmax") for metric in CLASSIFICATION_METRICS],
    *[
        (metric, (PROBS, label * ONES), "from 0 to 1")
        for metric in CLASSIFICATION_METRICS
        for label in (2, -1, 0.5)
    ],
    (metrics.gaussian_nll, (ONES, -ONES, ONES), "must be positive"),
    (metrics.crps, (ONES, 0.0, ONES), "must be positive"),
    (metrics.coverage, (ONES, -ONES, ONES), "`lower` exceeds `upper`"),
    (metrics.coverage, (ONES, ONES, np.nan * ONES), "`targets` holds NaN"),
    (metrics.auroc, (ONES, np.nan * ONES), "`out_scores` holds NaN"),
]
INVALID_SHAPES = [
    *[(metric, (PROBS, ONES[:, None]), r"\(3, 2\).*\(3, 1\)") for metric in CLASSIFICATION_METRICS],
    (metrics.nll, (ONES, ONES), "binary probability"),
    (metrics.nll, (PROBS[:0], ONES[:0]), "at least one example"),
    *[
        (metric, (ONES[:, None], ONES[:, None], ONES), r"\(3, 1\).*`targets` has shape \(3,\)")
        for metric in (metrics.gaussian_nll, metrics.crps, metrics.coverage)
    ],
    (metrics.auroc, (PROBS, PROBS), "one score for each example"),
]


@pytest.mark.parametrize(("metric_fn", "arguments", "message"), INVALID_VALUES + INVALID_SHAPES)
def test_invalid_input_raises(metric_fn, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric_fn(*arguments)


@pytest.mark.parametrize(("metric_fn", "arguments"), [case[:2] for case in INVALID_VALUES])
def test_invalid_values_give_nan_under_jit(metric_fn, arguments):
    assert np.isnan(jax.jit(metric_fn)(*arguments))


def test_float64_input_keeps_its_precision():
    offset, near_one = np.full(4, 1.7e9), 1 - np.linspace(2e-9, 1e-9, 100)
    targets = offset + np.array([0, 5, 15, -15])
    assert metrics.coverage(offset - 10, offset + 10, targets) == 0.5
    expected = -stats.norm.logpdf(targets, offset, 10).mean()
    assert metrics.gaussian_nll(list(offset), 10.0, targets) == pytest.approx(expected, 1e-6)
    assert metrics.auroc(near_one[:50], near_one[50:]) == 1
    assert metrics.nll(np.array([[1, 1e-60]]), [1]) == pytest.approx(60 * np.log(10), 1e-6)
    assert metrics.reliability_bins([[0.5 - 1e-10, 0.5 + 1e-10]], [1]).accuracy.sum() == 1


@pytest.mark.parametrize("dtype", [np.float64, np.float32, jax.numpy.bfloat16])
@pytest.mark.parametrize("bin_count", [10, 25, 100])
def test_confidence_on_a_bin_edge_is_assigned_to_the_lower_bin(dtype, bin_count):
    edges = np.arange(bin_count // 2 + 1, bin_count + 1) / bin_count
    probs = np.stack([edges, 1 - edges], 1).astype(dtype)
    bin_fractions = metrics.reliability_bins(
        probs, np.zeros(len(edges), int), num_bins=bin_count
    ).share
    assert np.flatnonzero(bin_fractions).tolist() == list(range(bin_count // 2, bin_count))


def test_memory_of_ece_does_not_grow_with_the_bins():
    def measure_temp_bytes(bin_count):
        metric_fn = jax.jit(lambda *args: metrics.ece(*args, num_bins=bin_count))
        inputs = np.full((100_000, 2), 0.5, np.float32), np.zeros(100_000, np.int32)
        return metric_fn.lower(*inputs).compile().memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(500) < 1.5 * measure_temp_bytes(10)


def test_brier_is_twice_scikit_learns_for_two_classes():
    probs, labels = np.array([[0.2, 0.8], [0.7, 0.3]]), [0, 1]
    assert metrics.brier(probs, labels) == pytest.approx(
        2 * sk.brier_score_loss(labels, probs[:, 1])
    )
