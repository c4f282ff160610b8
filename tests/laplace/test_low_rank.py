"""`laplace(covariance="low_rank")` against the exact Gauss–Newton matrix in float64."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesopt_optax as bo
from bayesopt_optax._laplace import low_rank
from bayesopt_optax.likelihoods import Gaussian
from tests.gaussians.dense import flatten_tree
from tests.helpers import KEY, mark_slow
from tests.laplace import reference
from tests.laplace.reference import apply_network

# With 20 rows and 160 weights, the subspace is exact and its complement is not empty.
PARAMS, DATA = reference.make_regression(input_count=3, width=40, row_count=20)
EXACT = reference.compute_reference(PARAMS, DATA)
EXACT_STD = np.diag(EXACT.covariance) ** 0.5
FIXED_HYPERPARAMETERS = {"likelihood": Gaussian(0.3), "prior_precision": 2.0}


def fit_low_rank(params=PARAMS, data=DATA, **options):
    options = {"likelihood": Gaussian(), "covariance": "low_rank"} | options
    return bo.laplace(KEY, apply_network, params, data, **options)


def assert_matches_exact(result):
    np.testing.assert_allclose(flatten_tree(result.posterior.std), EXACT_STD, rtol=1e-3)
    np.testing.assert_allclose([result.likelihood.noise_std, *result[2:]], EXACT[1:], rtol=1e-3)


@pytest.fixture(scope="module")
def result():
    return fit_low_rank()


def test_std_hyperparameters_and_evidence_are_exact(result):
    assert_matches_exact(result)
    # Outside a trace, the rank is rounded up to a multiple of 128.
    assert (result.covariance, result.rank, result.is_truncated) == ("low_rank", 128, False)


def test_prediction_is_exact_near_and_far_from_the_data(result):
    x = np.r_[DATA[0][:4], 10 * DATA[0][:4]]
    prediction = bo.predict_regression(
        None, result.posterior, apply_network, x, likelihood=result.likelihood, num_samples=None
    )
    expected = reference.compute_output_variance(PARAMS, x, EXACT.covariance)
    np.testing.assert_allclose(prediction.epistemic_variance, expected, rtol=2e-3)
    np.testing.assert_allclose(prediction.aleatoric_variance, EXACT.noise_std**2, rtol=2e-3)


def test_samples_have_the_exact_covariance(result):
    samples = jax.jit(jax.vmap(result.posterior.sample))(jax.random.split(KEY, 10_000))
    deltas = np.c_[samples["hidden"].reshape(10_000, -1), samples["output"]] - flatten_tree(PARAMS)
    whitened = np.linalg.solve(np.linalg.cholesky(EXACT.covariance), deltas.T)
    np.testing.assert_allclose(whitened @ whitened.T / 10_000, np.eye(160), atol=0.07)


def test_log_prob_is_exact(result):
    point = jax.tree.map(lambda x: 0.8 * x + 0.1, PARAMS)
    expected = stats.multivariate_normal(flatten_tree(PARAMS), EXACT.covariance)
    np.testing.assert_allclose(
        jax.jit(result.posterior.log_prob)(point), expected.logpdf(flatten_tree(point)), rtol=1e-3
    )


def test_calibration_recovers_the_std_scale_and_the_noise_scale(result):
    rng = np.random.default_rng(1)
    x = np.float32(rng.normal(size=(3000, 3)) * np.tile([0.01, 2], 1500)[:, None])
    variance = 9 * reference.compute_output_variance(PARAMS, x, EXACT.covariance) + 0.2**2
    y = rng.normal(reference.compute_outputs(PARAMS, x), variance**0.5)
    calibration = bo.calibrate(
        None, result.posterior, apply_network, x, targets=y, noise_std=0.1, num_samples=None
    )
    np.testing.assert_allclose(calibration, [3, 1, 2], rtol=0.06)


def test_load_inverts_save(result, tmp_path):
    result.posterior.save(tmp_path / "posterior.npz")
    loaded = bo.Posterior.load(tmp_path / "posterior.npz", PARAMS)
    chex.assert_trees_all_equal(loaded, result.posterior, strict=True)


@pytest.mark.parametrize(("covariance", "rtol"), [("low_rank", 0.02), mark_slow("full", 3e-3)])
def test_posterior_as_prior_matches_the_posterior_of_both_data_sets(result, covariance, rtol):
    """The low-rank basis drops a direction that is within 0.01 radians of the others' span."""
    x, y = 2 * DATA[0][:, ::-1], DATA[1]
    updated = fit_low_rank(
        data=(x, y),
        likelihood=Gaussian(0.5),
        prior=result.posterior.as_prior(),
        covariance=covariance,
    )
    jacobian = reference.compute_jacobian(PARAMS, x)
    expected = np.linalg.inv(np.linalg.inv(EXACT.covariance) + jacobian.T @ jacobian / 0.5**2)
    np.testing.assert_allclose(flatten_tree(updated.posterior.std) ** 2, np.diag(expected), rtol)


@pytest.mark.slow
def test_prior_for_a_subset_of_the_leaves_is_the_marginal(result):
    head, features = {"output": PARAMS["output"]}, np.tanh(DATA[0] @ PARAMS["hidden"])
    updated = bo.laplace(
        KEY,
        lambda params, x: x @ params["output"],
        head,
        (features, DATA[1]),
        Gaussian(2.0),
        prior=result.posterior.as_prior(head),
    )
    expected = np.linalg.inv(
        np.linalg.inv(EXACT.covariance[120:, 120:]) + features.T @ features / 4
    )
    np.testing.assert_allclose(updated.posterior.std["output"] ** 2, np.diag(expected), rtol=3e-3)


def test_loader_equals_arrays(result):
    class Loader:
        def __iter__(self):
            return ((DATA[0][i : i + 7], DATA[1][i : i + 7]) for i in range(0, 20, 7))

    chex.assert_trees_all_close(fit_low_rank(data=Loader()), result, rtol=1e-5)


def test_result_under_jit_is_exact():
    result = jax.jit(fit_low_rank)(PARAMS, DATA)
    assert_matches_exact(result)
    assert (result.covariance, result.rank, result.is_truncated) == ("low_rank", 20, False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["noise_std", "prior_precision"])
def test_result_under_vmap_without_jit_is_exact(name):
    defaults, values = {"noise_std": 0.3, "prior_precision": 2.0}, np.float32([0.5, 4])

    def compute_std(value):
        noise_std, prior_precision = (defaults | {name: value}).values()
        result = fit_low_rank(likelihood=Gaussian(noise_std), prior_precision=prior_precision)
        return result.posterior.std["output"]

    for actual, value in zip(jax.vmap(compute_std)(values), values, strict=True):
        exact = reference.compute_reference(PARAMS, DATA, **defaults | {name: value})
        np.testing.assert_allclose(actual**2, np.diag(exact.covariance)[120:], rtol=2e-3)


def test_rank_limit_is_reported_and_only_overstates_the_std(monkeypatch):
    monkeypatch.setattr(low_rank, "_MAX_RANK", 6)
    result = fit_low_rank(**FIXED_HYPERPARAMETERS)
    assert (result.rank, result.is_truncated) == (6, True)
    exact = reference.compute_reference(PARAMS, DATA, 0.3, 2.0)
    ratios = flatten_tree(result.posterior.std) / np.diag(exact.covariance) ** 0.5
    assert ratios.min() > 0.999
    assert ratios.max() > 1.1


@pytest.mark.slow
@pytest.mark.parametrize(("input_count", "expected_rank"), [(1, 128), (10, 256)])
def test_spectrum_sets_the_rank(input_count, expected_rank):
    """Both networks have 440 weights and 1,000 rows. Of their eigenvalues, 4 and 231 matter."""
    params, data = reference.make_regression(input_count, 440 // (input_count + 1), 1000)
    result = fit_low_rank(params, data, likelihood=Gaussian(0.3), prior_precision=20.0)
    exact = reference.compute_reference(params, data, 0.3, 20.0)
    assert (result.rank, result.is_truncated) == (expected_rank, False)
    np.testing.assert_allclose(
        flatten_tree(result.posterior.std), np.diag(exact.covariance) ** 0.5, rtol=0.05
    )
    assert result.log_evidence == pytest.approx(exact.log_evidence, abs=1)


def test_iterator_and_dense_prior_raise():
    with pytest.raises(ValueError, match="is an iterator"):
        fit_low_rank(data=iter([DATA]))
    params = jax.tree.map(jnp.asarray, PARAMS)
    tx = bo.auto_ivon(0.1, dataset_size=20, batch_size=20, covariance="kronecker")
    prior = jax.jit(lambda: bo.Posterior.from_state(tx.init(params), params).as_prior())()
    with pytest.raises(ValueError, match="needs a `prior` that is diagonal, or low-rank"):
        fit_low_rank(prior=prior)
