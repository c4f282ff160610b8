"""The loaders, masks, noises and model outputs that `laplace` accepts or rejects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tqdm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesopt_optax as bo
from bayesopt_optax._laplace import batches
from bayesopt_optax.likelihoods import Gaussian, Likelihood, Poisson
from tests.helpers import KEY, mark_slow

RNG = np.random.default_rng(5)
ROW_COUNT, NOISE_STD, PRIOR_PRECISION = 24, 0.5, 3.0
X = np.float32(RNG.normal(size=(ROW_COUNT, 2)) + np.linspace(0, 3, ROW_COUNT)[:, None])
W = np.float32([0.7, -1.2])
Y = np.float32(X @ W + NOISE_STD * RNG.normal(size=ROW_COUNT))


def apply_linear(w, x):
    return x @ w


def fit_laplace(data, model_fn=apply_linear, params=W, **options):
    options = {"likelihood": Gaussian(NOISE_STD), "prior_precision": PRIOR_PRECISION} | options
    return bo.laplace(KEY, model_fn, params, data, **options)


def assert_matches_closed_form(result, row_weights=1.0, noise_std=NOISE_STD):
    """Compares σ and the evidence to those of `X` and `Y`, with weighted log densities."""
    precision = np.float64(X).T * (row_weights / noise_std**2) @ X + PRIOR_PRECISION * np.eye(2)
    log_likelihood = np.sum(row_weights * stats.norm.logpdf(Y, np.float64(X) @ W, noise_std))
    log_det = np.linalg.slogdet(precision / PRIOR_PRECISION)[1]
    np.testing.assert_allclose(
        [*np.ravel(result.posterior.std), result.log_evidence],
        [
            *np.diag(np.linalg.inv(precision)) ** 0.5,
            log_likelihood - (PRIOR_PRECISION * W @ W + log_det) / 2,
        ],
        rtol=2e-4,
    )


@st.composite
def draw_padded_batches(draw):
    """Returns `X` and `Y` shuffled, cut into batches, and interleaved with masked rows."""
    rows = np.array(draw(st.permutations(range(ROW_COUNT + draw(st.integers(0, 12))))))
    boundaries = sorted(draw(st.sets(st.integers(1, len(rows) - 1), max_size=6)))
    fill_value = np.float32(draw(st.sampled_from([0, 1e30, np.nan, -np.inf])))
    mask = rows < ROW_COUNT
    x = np.where(mask[:, None], X[rows % ROW_COUNT], fill_value)
    y = np.where(mask, Y[rows % ROW_COUNT], fill_value)
    return [(x[i], (y[i], mask[i])) for i in np.split(np.arange(len(rows)), boundaries)]


@pytest.mark.parametrize("covariance", ["full", mark_slow("low_rank")])
@given(data=draw_padded_batches())
def test_batching_and_padding_do_not_change_the_result(covariance, data):
    assert_matches_closed_form(fit_laplace(data, covariance=covariance))


def test_masked_nan_rows_are_ignored_under_jit():
    mask = np.arange(ROW_COUNT) % 5 != 0
    data = np.where(mask[:, None], X, np.nan), (np.where(mask, Y, np.nan), mask)
    assert_matches_closed_form(jax.jit(fit_laplace)(data), row_weights=mask)


def test_fractional_mask_weights_each_row():
    row_weights = np.linspace(0.1, 2.5, ROW_COUNT)
    assert_matches_closed_form(fit_laplace((X, (Y, row_weights))), row_weights)


def test_loader_may_overwrite_its_buffer():
    class OverwritingLoader:
        def __iter__(self):
            buffer = np.empty((4, 3), np.float32)
            for rows in np.c_[X, Y].reshape(-1, 4, 3):
                np.copyto(buffer, rows)
                yield buffer[:, :2], buffer[:, 2]

    assert_matches_closed_form(fit_laplace(OverwritingLoader()))


def test_loader_length_is_not_needed():
    class UnsizedLoader:
        def __iter__(self):
            return zip(np.split(X, 3), np.split(Y, 3), strict=True)

        def __len__(self):
            raise NotImplementedError

    assert_matches_closed_form(fit_laplace(UnsizedLoader()))


def test_short_first_batch_does_not_set_the_batch_size():
    batch_sizes = set()

    def record_batch_size(w, x):
        jax.debug.callback(lambda: batch_sizes.add(len(x)))
        return x @ w

    data = list(zip(np.split(X, [2, 13]), np.split(Y, [2, 13]), strict=True))
    fit_laplace(data, record_batch_size, covariance="diagonal")
    jax.effects_barrier()
    # The check that the examples are independent evaluates 8 of them.
    assert batch_sizes == {8, 11}


def test_noise_for_each_row_follows_its_row_across_batches():
    noise_std = np.float32(RNG.uniform(0.05, 2, ROW_COUNT))
    data = list(zip(np.split(X, [5, 14]), np.split(Y, [5, 14]), strict=True))
    result = fit_laplace(data, likelihood=Gaussian(noise_std))
    assert_matches_closed_form(result, noise_std=noise_std)


def test_sequences_of_different_lengths_share_one_noise():
    data = [(X[:6].reshape(3, 2, 2), Y[:6].reshape(3, 2))]
    data.append((X[6:].reshape(3, 6, 2), Y[6:].reshape(3, 6)))
    result = fit_laplace(data, likelihood=Gaussian())
    assert result.likelihood.noise_std.shape == ()
    expected = fit_laplace((X, Y), likelihood=Gaussian()).likelihood.noise_std
    assert_matches_closed_form(result, noise_std=float(expected))


def test_model_may_squeeze_its_outputs():
    data = [(X[:-1], Y[:-1]), (X[-1:], Y[-1:])]
    assert_matches_closed_form(fit_laplace(data, lambda w, x: jnp.squeeze(x @ w[:, None])))


def test_poisson_evidence_is_accurate_for_large_counts():
    log_rate = np.float32(14.5)
    rate = np.exp(np.float64(log_rate))
    counts = np.random.default_rng(2).poisson(rate, 50)
    result = fit_laplace((np.ones(50), counts), jnp.multiply, log_rate, likelihood=Poisson())
    log_occam_factor = -(PRIOR_PRECISION * 14.5**2 + np.log1p(50 * rate / PRIOR_PRECISION)) / 2
    expected = stats.poisson.logpmf(counts, rate).sum() + log_occam_factor
    assert float(result.log_evidence) == pytest.approx(expected, abs=0.2)


def test_progress_bar_is_shown_only_on_a_terminal(monkeypatch, capsys):
    def make_undelayed_bar(*args, **options):
        return tqdm.tqdm(*args, **options | {"delay": 0})

    monkeypatch.setattr(batches, "tqdm", make_undelayed_bar)
    fit_laplace((X, Y))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fit_laplace((X, Y))
    assert "laplace" in capsys.readouterr().err


class PinballLoss(Likelihood):
    def log_prob(self, outputs, targets):
        return -jnp.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))


def apply_centered_linear(w, x):
    return (x - x.mean(0, keepdims=True)) @ w


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": (X, {"price": Y})}, r"targets are a dict with the keys \['price'\]"),
        ({"data": (X, (Y, -np.ones(ROW_COUNT)))}, "finite and not negative"),
        ({"likelihood": Gaussian(np.ones(ROW_COUNT + 1))}, r"`noise_std` has shape \(25,\)"),
        ({"likelihood": PinballLoss()}, "curvature is 0 for every weight.*Fisher information"),
        ({"model_fn": apply_centered_linear}, "depend on the other examples in its batch"),
        ({"data": (X[:2], X[:2] @ W), "likelihood": Gaussian()}, "interpolates `data`"),
    ],
)
def test_unsupported_problem_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        fit_laplace(**{"data": (X, Y)} | overrides)


@pytest.mark.slow
def test_dependent_examples_give_nan_under_jit():
    result = jax.jit(functools.partial(fit_laplace, model_fn=apply_centered_linear))((X, Y))
    assert np.isnan([*result.posterior.std, result.log_evidence]).all()
