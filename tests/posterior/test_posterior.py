"""Sampling, densities, KL divergence and checkpointing of `Posterior`."""

import contextlib
import itertools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, stats

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import (
    CURVATURE,
    KEY,
    make_initial_params,
    mark_slow,
    round_trip_flax,
    round_trip_orbax,
)
from tests.quadratics import fit_params, make_auto_ivon

POSTERIOR = bo.Posterior(
    mean={"w": np.float32([1, -2]), "frozen": np.float32([3]), "count": np.int32([4])},
    std={"w": np.float32([0.5, 2]), "frozen": np.float32([0]), "count": np.float32([0])},
)


def test_sample_equals_sample_params():
    params = make_initial_params()
    state = optax.tree.set(helpers.make_ivon().init(params), hess=CURVATURE)
    sample = bo.Posterior.from_state(state, params).sample(KEY, scale=0.5)
    chex.assert_trees_all_close(sample, bo.sample_params(KEY, state, params, scale=0.5), rtol=5e-7)


def test_log_prob_and_kl_exclude_zero_std_weights():
    sample = POSTERIOR.sample(KEY)
    assert (sample["frozen"], sample["count"]) == (3, 4)
    expected = stats.norm.logpdf(sample["w"], [1, -2], [0.5, 2]).sum()
    np.testing.assert_allclose(jax.jit(bo.Posterior.log_prob)(POSTERIOR, sample), expected, 1e-6)
    grid, prior = np.linspace(-20, 20, 4001), stats.norm(0, 3**-0.5)
    expected_kl = sum(
        integrate.trapezoid(marginal.pdf(grid) * (marginal.logpdf(grid) - prior.logpdf(grid)), grid)
        for marginal in (stats.norm(1, 0.5), stats.norm(-2, 2))
    )
    np.testing.assert_allclose(POSTERIOR.kl_to_prior(3.0), expected_kl, 1e-5)
    with pytest.raises(ValueError, match=r"'w'.*shape \(2,\).*shape \(2, 1\)"):
        POSTERIOR.log_prob(sample | {"w": jnp.ones((2, 1))})


@pytest.mark.parametrize("round_trip", [round_trip_flax, round_trip_orbax])
def test_restored_posterior_samples_without_the_optimizer(round_trip, tmp_path):
    restored = round_trip(POSTERIOR, optax.tree.zeros_like(POSTERIOR), tmp_path)
    chex.assert_trees_all_equal(restored.sample(KEY), POSTERIOR.sample(KEY))


@pytest.mark.parametrize("temperature", [mark_slow(1.0), 0.2])
def test_kl_to_prior_uses_the_training_temperature(temperature):
    tx = make_auto_ivon(num_steps=600, prior_precision=3.0, temperature=temperature)
    params, state = fit_params(tx, bo.sampled_value_and_grad(lambda w, key: 0 * w.sum()), 600)
    posterior = pickle.loads(pickle.dumps(bo.Posterior.from_state(state, params)))
    assert abs(jax.jit(bo.Posterior.kl_to_prior)(posterior, 3.0)) < 0.2
    assert abs(bo.Posterior(*posterior[:2]).kl_to_prior(3.0, temperature=temperature)) < 0.2
    assert posterior.kl_to_prior(30.0) > 100


PARAMS = {"a": np.float32([[1, -1], [0.5, 2]]), "b": np.float32([3, 0, -2])}
parametrize_round_trips = pytest.mark.parametrize("round_trip", [round_trip_flax, round_trip_orbax])


def make_initial_posterior(**options):
    return bo.Posterior.from_state(make_auto_ivon(50, **options).init(PARAMS), PARAMS)


def compute_expected_kl(posterior, temperatures):
    """Returns the KL divergence of a diagonal `posterior` from N(0, temperature / 2)."""
    terms = (
        (
            posterior.mean[name] ** 2 * 2 / temperature,
            np.float64(posterior.std[name]) ** 2 * 2 / temperature,
        )
        for name, temperature in zip("ab", temperatures, strict=True)
    )
    return sum(
        np.sum(mean_term + variance_ratio - 1 - np.log(variance_ratio)) / 2
        for mean_term, variance_ratio in terms
    )


@parametrize_round_trips
@pytest.mark.parametrize("covariance", [mark_slow("diagonal"), "kronecker"])
def test_restored_posterior_has_the_saved_temperature(covariance, round_trip, tmp_path):
    saved = make_initial_posterior(temperature=0.3, covariance=covariance)
    is_diagonal = covariance == "diagonal"
    target = (
        bo.Posterior(PARAMS, PARAMS)
        if is_diagonal
        else make_initial_posterior(covariance=covariance)
    )
    actual = round_trip(saved, target, tmp_path).kl_to_prior(2.0)
    np.testing.assert_allclose(actual, compute_expected_kl(saved, (0.3, 0.3)), rtol=1e-5)


@parametrize_round_trips
def test_restored_state_has_the_saved_temperature(round_trip, tmp_path):
    state = round_trip(
        make_auto_ivon(50, temperature=0.3).init(PARAMS), make_auto_ivon(50).init(PARAMS), tmp_path
    )
    chex.assert_trees_all_equal(
        bo.Posterior.from_state(state, PARAMS), make_initial_posterior(temperature=0.3)
    )


def test_injected_temperature_propagates_to_the_posterior():
    tx = optax.inject_hyperparams(bo.auto_ivon)(
        0.1, dataset_size=50, batch_size=5, temperature=optax.linear_schedule(1, 0.2, 3)
    )
    params, state = fit_params(
        tx, bo.sampled_value_and_grad(lambda p, _: p["b"] @ p["b"]), 6, PARAMS
    )
    posterior = bo.Posterior.from_state(state, params)
    np.testing.assert_allclose(
        posterior.kl_to_prior(2.0), compute_expected_kl(posterior, (0.2, 0.2)), 1e-5
    )


def test_stacked_and_traced_temperatures_are_per_member():
    temperatures = np.float32([0.05, 1, 4])
    members = [
        make_initial_posterior(temperature=float(temperature)) for temperature in temperatures
    ]
    expected = [
        compute_expected_kl(x, (temperature, temperature))
        for x, temperature in zip(members, temperatures, strict=True)
    ]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *members)
    np.testing.assert_allclose(jax.vmap(lambda x: x.kl_to_prior(2.0))(stacked), expected, 1e-5)
    np.testing.assert_allclose(bo.Mixture(stacked).member(2).kl_to_prior(2.0), expected[2], 1e-5)
    traced = jax.jit(
        jax.vmap(
            lambda temperature: make_initial_posterior(temperature=temperature).kl_to_prior(2.0)
        )
    )(temperatures)
    np.testing.assert_allclose(traced, expected, 1e-5)


@parametrize_round_trips
def test_two_groups_have_independent_temperatures(round_trip, tmp_path):
    groups = {
        "a": make_auto_ivon(50, temperature=0.1, prior_precision=1.0),
        "b": make_auto_ivon(50, temperature=2.0),
    }
    saved = bo.Posterior.from_state(
        optax.partition(groups, {x: x for x in "ab"}).init(PARAMS), PARAMS
    )
    posterior = round_trip(saved, bo.Posterior(PARAMS, PARAMS), tmp_path)
    np.testing.assert_allclose(
        posterior.kl_to_prior(2.0), compute_expected_kl(saved, (0.1, 2)), 1e-5
    )
    for precision in posterior.as_prior().precision.values():
        np.testing.assert_allclose(precision, 50 * 0.1 + 1, rtol=1e-5)


POSTERIOR_OPTIONS = {
    "diagonal": {},
    "kronecker": {"covariance": "kronecker"},
    "full": {"covariance": "full"},
    "linearized": {"linearized": True},
}


@parametrize_round_trips
@pytest.mark.parametrize("object_type", ["state", "posterior"])
def test_target_with_a_different_covariance_or_linearization_raises(
    object_type, round_trip, tmp_path
):
    checkpoints = {
        name: make_auto_ivon(**options).init(PARAMS)
        if object_type == "state"
        else make_initial_posterior(**options)
        for name, options in POSTERIOR_OPTIONS.items()
    }
    if object_type == "posterior":
        checkpoints["diagonal"] = bo.Posterior(PARAMS, PARAMS)
    accepted = []
    for saved_name, target_name in itertools.permutations(checkpoints, 2):
        with contextlib.suppress(ValueError):
            round_trip(
                checkpoints[saved_name],
                checkpoints[target_name],
                tmp_path / f"{saved_name} into {target_name}",
            )
            accepted.append((saved_name, target_name))
    assert not accepted
    chex.assert_trees_all_equal(
        round_trip(checkpoints["full"], checkpoints["full"], tmp_path / "matching"),
        checkpoints["full"],
    )
