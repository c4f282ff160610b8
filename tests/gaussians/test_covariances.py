"""Correlated posteriors against exact solutions, and against the covariance of their `log_prob`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from scipy import stats
from sklearn import datasets

import bayesopt_optax as bo
from bayesopt_optax import plots
from benchmarks import correlated, regressions, sweep
from tests import helpers, quadratics
from tests.helpers import KEY, mark_slow, round_trip_flax, round_trip_orbax

COVARIANCES = ["kronecker", "full"]
parametrize_covariances = pytest.mark.parametrize("covariance", COVARIANCES)
# A precision that is a Kronecker product over the three axes of one leaf.
PRECISION_SQRT_FACTORS = [
    np.eye(n) + 0.6 * np.random.default_rng(n).normal(size=(n, n)) for n in (2, 3, 4)
]
PRECISION_SQRT = np.float32(functools.reduce(np.kron, PRECISION_SQRT_FACTORS))
EXACT_COVARIANCE = np.linalg.inv(100 * np.float64(PRECISION_SQRT.T @ PRECISION_SQRT) + np.eye(24))
INITIAL_PARAMS = {"w": np.zeros((2, 3, 4), np.float32), "steps": np.int32(3)}


def loss_fn(params, key):
    return jnp.sum((PRECISION_SQRT @ (params["w"].astype(jnp.float32).ravel() - 1)) ** 2) / 2


def make_optimizer(covariance, **options):
    return quadratics.make_auto_ivon(100, 100, 4000, covariance=covariance, **options)


@functools.cache
def get_trained_run(covariance):
    return quadratics.fit_params(
        make_optimizer(covariance), bo.sampled_value_and_grad(loss_fn), 4000, INITIAL_PARAMS
    )


@parametrize_covariances
def test_multi_output_regression_matches_the_exact_posterior(covariance):
    problem = regressions.make_linear_problem(*np.split(datasets.load_wine().data, [9], axis=1))
    runs = correlated.fit_posteriors(problem, covariance, 4000, seed_count=1)
    ((std_error, kl_divergence),) = correlated.compute_posterior_errors(
        runs, *correlated.compute_exact_posterior(problem)
    )
    assert std_error < 3
    assert kl_divergence < 0.4


@pytest.mark.parametrize("covariance", ["kronecker", mark_slow("full")])
def test_small_sweep_is_within_tolerance(covariance):
    grid = sweep.Grid(["linear"], [20_000], [64], [1000], curvatures=[1e-6, 1, 1e4])
    assert (
        sum(cell.is_within_tolerance() for cell in sweep.run_grid(grid, covariance=covariance)) >= 5
    )


@parametrize_covariances
def test_samples_marginals_and_densities_describe_one_gaussian(covariance):
    params, state = get_trained_run(covariance)
    posterior = bo.Posterior.from_state(state, params)
    np.testing.assert_allclose(
        posterior.std["w"].ravel(), np.diag(EXACT_COVARIANCE) ** 0.5, rtol=0.05
    )

    def log_prob(w):
        return posterior.log_prob(params | {"w": w.reshape(2, 3, 4)})

    implied_covariance = np.linalg.inv(-np.float64(jax.jit(jax.hessian(log_prob))(jnp.zeros(24))))
    np.testing.assert_allclose(
        posterior.std["w"].ravel(), np.diag(implied_covariance) ** 0.5, rtol=2e-3
    )
    mean = np.ravel(params["w"])
    for sample_fn in (posterior.sample, lambda key: bo.sample_params(key, state, params)):
        samples = jax.jit(jax.vmap(sample_fn))(jax.random.split(KEY, 20_000))["w"].reshape(-1, 24)
        whitened = np.linalg.solve(
            np.linalg.cholesky(implied_covariance), (np.asarray(samples) - mean).T
        )
        np.testing.assert_allclose(np.cov(whitened), np.eye(24), atol=0.04)
    dense_gaussian = stats.multivariate_normal(
        mean, (implied_covariance + implied_covariance.T) / 2
    )
    np.testing.assert_allclose(log_prob(samples[0]), dense_gaussian.logpdf(samples[0]), atol=0.02)
    cross_entropy = np.trace(implied_covariance) + mean @ mean + 12 * np.log(np.pi)
    np.testing.assert_allclose(
        posterior.kl_to_prior(2.0), cross_entropy - dense_gaussian.entropy(), 1e-3
    )
    assert bo.summary(state, params).ivon["w"].distance < 0.3
    assert len(plots.std_by_layer(posterior).get_yticklabels()) == 1


@parametrize_covariances
@pytest.mark.parametrize("mode", ["manual", mark_slow("bfloat16 antithetic")])
def test_manual_and_antithetic_bfloat16_training_match_the_exact_std(covariance, mode):
    initial_params, grad_fn = INITIAL_PARAMS, quadratics.make_manual_grad_fn(loss_fn)
    if mode != "manual":
        initial_params = INITIAL_PARAMS | {"w": INITIAL_PARAMS["w"].astype(jnp.bfloat16)}
        grad_fn = bo.sampled_value_and_grad(loss_fn, antithetic=True)
    params, state = quadratics.fit_params(make_optimizer(covariance), grad_fn, 4000, initial_params)
    std_ratio = bo.posterior_std(state, params)["w"].ravel() / np.diag(EXACT_COVARIANCE) ** 0.5
    np.testing.assert_allclose(std_ratio, 1, atol=0.1)


@pytest.mark.parametrize("covariance", ["full", mark_slow("kronecker")])
def test_mixture_predicts_with_the_correlations(covariance):
    params, state = get_trained_run(covariance)
    members = jax.tree.map(lambda x: jnp.stack([x, x]), bo.Posterior.from_state(state, params))
    prediction = bo.predict(
        KEY, bo.Mixture(members), lambda p: PRECISION_SQRT @ p["w"].ravel(), num_samples=3000
    )
    np.testing.assert_allclose(
        prediction.variance,
        np.diag(PRECISION_SQRT @ EXACT_COVARIANCE @ PRECISION_SQRT.T),
        rtol=0.15,
    )


@parametrize_covariances
@pytest.mark.parametrize("round_trip", [round_trip_flax, mark_slow(round_trip_orbax)])
def test_posterior_is_saved_with_its_correlations(covariance, round_trip, tmp_path):
    params, state = get_trained_run(covariance)
    posterior = bo.Posterior.from_state(state, params)
    target = bo.Posterior.from_state(make_optimizer(covariance).init(params), params)
    chex.assert_trees_all_equal(
        round_trip(posterior, target, tmp_path).sample(KEY), posterior.sample(KEY)
    )


@pytest.mark.parametrize(
    "tx",
    [*map(make_optimizer, COVARIANCES), mark_slow(bo.evon(0.01, 100))],
    ids=[*COVARIANCES, "evon"],
)
def test_zero_or_nonfinite_gradient_keeps_the_bases_valid(tx):
    @jax.jit
    def fit_posterior(scale):
        grad_fn = bo.sampled_value_and_grad(lambda *args: scale * loss_fn(*args))
        params, state = quadratics.fit_params(
            optax.chain(tx, optax.set_to_zero()), grad_fn, 70, INITIAL_PARAMS
        )
        return bo.Posterior.from_state(state, params)

    for scale in (0.0, np.nan, np.inf, 1e30):
        posterior = fit_posterior(scale)
        chex.assert_tree_all_finite(posterior)
        for basis in jax.tree.leaves(posterior.covariance_factors[0].factors):
            np.testing.assert_allclose(np.linalg.norm(basis, axis=0), 1, rtol=1e-4)
            assert np.linalg.matrix_rank(basis) == len(basis)


@settings(max_examples=40)
@given(st.lists(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3000), max_size=40))
def test_kronecker_memory_is_a_fixed_multiple_of_the_weights(shapes):
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(2, 2), *shapes]]
    factors = jax.eval_shape(make_optimizer("kronecker").init, params)[0].covariance_factors
    factor_size, weight_count = (
        sum(x.size for x in jax.tree.leaves(tree)) for tree in (factors, params)
    )
    assert 0 < factor_size <= max(8 * weight_count, 2 * 1025**2)


def test_only_short_axes_of_convolutions_attention_and_embeddings_have_a_basis():
    shapes = [(3, 3, 16, 32), (64, 4, 16), (50_000, 64), (500,)]
    state = jax.eval_shape(make_optimizer("kronecker").init, [jnp.zeros(shape) for shape in shapes])
    basis_sizes = [
        [basis and len(basis) for basis in leaf] for leaf in state[0].covariance_factors.layer_bases
    ]
    assert basis_sizes == [[3, 3, 16, 32], [64, 4, 16], [None, 64], [None]]


def test_invalid_input_raises():
    with pytest.raises(ValueError, match=r"`covariance` is 'kfac'.*\"kronecker\""):
        make_optimizer("kfac")
    with pytest.raises(ValueError, match=r"at most 8,192.*50,000.*10.00 GB.*kronecker"):
        make_optimizer("full").init(jnp.zeros(50_000))
    sampled_state, linearized_state = (
        make_optimizer("kronecker", linearized=linearized).init(INITIAL_PARAMS)
        for linearized in (False, True)
    )
    for grad_fn in (bo.sampled_value_and_grad(loss_fn), quadratics.make_manual_grad_fn(loss_fn)):
        with pytest.raises(ValueError, match=r"ordinary gradients.*linearized_value_and_grad"):
            grad_fn(KEY, linearized_state, INITIAL_PARAMS, KEY)
    with pytest.raises(ValueError, match="not made with `linearized=True`"):
        helpers.make_linearized_grad_fn(loss_fn)(KEY, sampled_state, INITIAL_PARAMS, KEY)
    with pytest.raises(ValueError, match="Leave `linearized` out"):
        bo.predict(
            KEY,
            bo.Posterior.from_state(linearized_state, INITIAL_PARAMS),
            lambda p: p["w"],
            linearized=False,
        )
    for mismatched_tx in (make_optimizer("full"), make_optimizer("diagonal"), bo.ivon(0.1, 100)):
        with pytest.raises(ValueError, match=r'made with `covariance="kronecker".*checkpoint'):
            mismatched_tx.update(INITIAL_PARAMS, sampled_state, INITIAL_PARAMS)
    with pytest.raises(ValueError, match=r"linearized=True`, but this optimizer has"):
        make_optimizer("kronecker").update(INITIAL_PARAMS, linearized_state, INITIAL_PARAMS)
