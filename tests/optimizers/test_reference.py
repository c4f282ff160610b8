"""The update rules against the authors' recorded runs, and against the equations in NumPy."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import bayesopt_optax as bo
from tests import helpers

IVON_RUNS = ["clip", "defaults", "fast_hessian", "gradsq", "no_debias", "no_rescale"]


def load_arrays(name):
    with np.load(Path(__file__).parents[1] / "reference" / f"{name}.npz") as file:
        return dict(file)


def load_reference_run(name):
    reference = load_arrays(name)
    params_before = np.concatenate([reference["params0"][None], reference["params"][:-1]])
    return reference, params_before, json.loads(str(reference["hyper"]))


@jax.enable_x64(True)
def replay_ivon(hyperparams, params, grads, samples):
    tx = bo.ivon(**hyperparams)

    def replay_step(state, inputs):
        params, grads, sample = inputs
        state = bo.update_hessian(grads, state, params, sample=sample)
        updates, state = tx.update(grads, state, params)
        return state, (updates, helpers.get_hessian(state))

    return jax.device_get(
        jax.lax.scan(replay_step, tx.init(params[0]), (params, grads, samples))[1]
    )


@jax.enable_x64(True)
def replay_vsgd(hyperparams, params, grads):
    tx = bo.vsgd(**hyperparams)

    def replay_step(state, inputs):
        return tx.update(inputs[1], state, inputs[0])[::-1]

    return np.asarray(jax.lax.scan(replay_step, tx.init(params[0]), (params, grads))[1])


@pytest.mark.parametrize("name", IVON_RUNS)
def test_ivon_replays_the_authors_run(name):
    reference, params_before, hyperparams = load_reference_run(f"ivon_{name}")
    updates, hess = replay_ivon(
        hyperparams, params_before, reference["grads"], reference["samples"]
    )
    np.testing.assert_allclose(updates, reference["params"] - params_before, rtol=0, atol=1e-13)
    np.testing.assert_allclose(hess, reference["hess"], rtol=1e-12)


@pytest.mark.parametrize("name", ["plain", "clip", "whiten"])
def test_evon_replays_the_authors_run(name):
    reference = load_arrays(f"evon_{name}")
    tx = bo.evon(**json.loads(str(reference["hyper"])))
    params_after, grads, samples, hess = (
        {leaf: reference[f"{field}_{leaf}"] for leaf in "wb"}
        for field in ("params", "grads", "samples", "hess")
    )
    # The reference's first call does not update the parameters, so it also gives their initial
    # values.
    params_before = jax.tree.map(lambda x: np.concatenate([x[:1], x[:-1]]), params_after)

    def replay_step(state, inputs):
        params, grads, sample = inputs
        state = bo.update_hessian(grads, state, params, sample=sample)
        updates, state = tx.update(grads, state, params)
        return state, (optax.apply_updates(params, updates), helpers.get_hessian(state))

    state = tx.init(jax.tree.map(lambda x: x[0], params_before))
    actual_params, actual_hess = jax.device_get(
        jax.lax.scan(replay_step, state, (params_before, grads, samples))[1]
    )
    for leaf in "wb":
        np.testing.assert_allclose(actual_hess[leaf], hess[leaf], rtol=2e-5)
        error_norms, update_norms = (
            np.linalg.norm((x[leaf] - params_after[leaf]).reshape(41, -1), axis=1)
            for x in (actual_params, params_before)
        )
        # The reference whitens matrices in bfloat16.
        tolerance = 0.2 if (name, leaf) == ("whiten", "w") else 2e-5
        assert (error_norms <= tolerance * update_norms).all()


@pytest.mark.parametrize("name", ["defaults", "other", "weight_decay"])
def test_vsgd_replays_the_authors_run(name):
    reference, params_before, hyperparams = load_reference_run(f"vsgd_{name}")
    gamma, expected = hyperparams["prior_strength"], reference["params"] - params_before
    updates = replay_vsgd(
        {**hyperparams, "init_variance": gamma / (gamma + 5e-5)}, params_before, reference["grads"]
    )
    # The authors add 5e-5 to the Gamma shape.
    assert np.abs(updates - expected).max() < 8e-4 * np.abs(expected).max()


def make_ivon_strategy():
    return st.fixed_dictionaries(
        {
            "learning_rate": st.floats(1e-3, 1),
            "ess": st.floats(1, 1e4),
            "hess_init": st.floats(1e-2, 10),
            "b1": st.floats(0, 0.99),
            "b2": st.floats(0.9, 1),
            "weight_decay": st.floats(0, 0.1),
            "hess_approx": st.sampled_from(["price", "gradsq"]),
            "clip_radius": st.sampled_from([np.inf, 0.1]),
            "debias": st.booleans(),
            "rescale_lr": st.booleans(),
        }
    )


@given(make_ivon_strategy(), array_shapes(min_dims=0, max_dims=3), st.integers(0, 999))
def test_ivon_matches_the_equations(hyperparams, shape, seed):
    params, grads, noise = np.random.default_rng(seed).normal(size=(3, 8, *shape))
    samples = params + 0.05 * noise
    updates, hess = replay_ivon(hyperparams, params, grads, samples)

    ess, b1, b2, delta = (hyperparams[name] for name in ("ess", "b1", "b2", "weight_decay"))
    hessian, momentum = hyperparams["hess_init"], 0
    for t, (mean, grad, sample) in enumerate(zip(params, grads, samples, strict=True), start=1):
        variance = 1 / (ess * (hessian + delta))
        hessian_estimate = (
            grad * (sample - mean) / variance
            if hyperparams["hess_approx"] == "price"
            else ess * grad**2
        )
        hessian = (
            b2 * hessian
            + (1 - b2) * hessian_estimate
            + (1 - b2) ** 2 * (hessian - hessian_estimate) ** 2 / (2 * (hessian + delta))
        )
        momentum = b1 * momentum + (1 - b1) * grad
        direction = (momentum / (1 - b1**t if hyperparams["debias"] else 1) + delta * mean) / (
            hessian + delta
        )
        direction = np.clip(direction, -hyperparams["clip_radius"], hyperparams["clip_radius"])
        direction = direction * (
            hyperparams["hess_init"] + delta if hyperparams["rescale_lr"] else 1
        )
        np.testing.assert_allclose(hess[t - 1], hessian, rtol=1e-9)
        np.testing.assert_allclose(
            updates[t - 1], -hyperparams["learning_rate"] * direction, rtol=1e-9
        )


def make_vsgd_strategy():
    return st.fixed_dictionaries(
        {
            "learning_rate": st.floats(1e-3, 1),
            "prior_strength": st.floats(1e-10, 1e-2),
            "variance_ratio": st.floats(0.1, 100),
            "kappa1": st.floats(0.51, 1),
            "kappa2": st.floats(0.51, 1),
            "eps": st.floats(0, 1e-3),
            "init_variance": st.floats(1e-6, 10),
            "weight_decay": st.floats(0, 0.1),
        }
    )


@given(make_vsgd_strategy(), array_shapes(min_dims=0, max_dims=3), st.integers(-4, 4))
def test_vsgd_matches_the_equations(hyperparams, shape, exponent):
    params, grads = np.random.default_rng(exponent + 4).normal(size=(2, 8, *shape))
    grads = grads * 10.0**exponent
    updates = replay_vsgd(hyperparams, params, grads)

    gamma, variance_ratio = hyperparams["prior_strength"], hyperparams["variance_ratio"]
    gamma_shape = gamma + 0.5
    init_variance = hyperparams["init_variance"]
    mu, b_s, b_o = 0, gamma_shape * init_variance, variance_ratio * gamma_shape * init_variance
    for t, (theta, g) in enumerate(zip(params, grads, strict=True), start=1):
        gain = b_s / (b_s + b_o)
        new_mu, variance = (1 - gain) * mu + gain * g, 1 / (gamma_shape / b_s + gamma_shape / b_o)
        rho1, rho2 = t ** -hyperparams["kappa1"], t ** -hyperparams["kappa2"]
        b_s = (1 - rho1) * b_s + rho1 * (gamma + (variance + (new_mu - mu) ** 2) / 2)
        b_o = (1 - rho2) * b_o + rho2 * (
            variance_ratio * gamma + (variance + (new_mu - g) ** 2) / 2
        )
        mu = new_mu
        direction = (
            mu / (np.sqrt(mu**2 + variance) + hyperparams["eps"])
            + hyperparams["weight_decay"] * theta
        )
        np.testing.assert_allclose(
            updates[t - 1], -hyperparams["learning_rate"] * direction, rtol=1e-9
        )
