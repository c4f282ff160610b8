"""IVON recovers the exact posterior, in a manual loop and with `sampled_value_and_grad`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets

import bayesopt_optax as bo
from benchmarks import correlated, regressions
from tests import helpers
from tests.helpers import CURVATURE, KEY, OPTIMUM, make_initial_params, mark_slow, quadratic_loss


@pytest.mark.parametrize(
    "options", [{}, mark_slow({"mc_samples": 3}), {"mc_samples": 2, "antithetic": True}], ids=str
)
def test_ivon_recovers_a_gaussian_target(options):
    tx = helpers.make_ivon(optax.cosine_decay_schedule(0.1, 10_000), b2=0.999, weight_decay=0.5)
    grad_fn = bo.sampled_value_and_grad(quadratic_loss, **options)
    params, state = helpers.run_training(tx, grad_fn, step_count=10_000)
    for name, curvature in CURVATURE.items():
        std = (100 * (curvature + 0.5)) ** -0.5
        np.testing.assert_allclose(bo.posterior_std(state, params)[name], std, rtol=0.06)
        assert np.abs((params[name] - OPTIMUM * curvature / (curvature + 0.5)) / std).max() < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_problem",
    [
        lambda: regressions.make_linear_problem(*datasets.load_diabetes(return_X_y=True)),
        lambda: regressions.make_logistic_problem(*datasets.load_breast_cancer(return_X_y=True)),
    ],
    ids=["linear", "logistic"],
)
def test_auto_ivon_finds_the_mean_field_optimum(make_problem):
    members = correlated.fit_posteriors(make_problem(), "diagonal", 10_000).members
    expected = make_problem().compute_reference_posterior(True)
    assert np.abs(np.asarray(members.std) / expected.std - 1).mean() < 0.03
    assert np.abs((np.asarray(members.mean) - expected.mean) / expected.std).mean() < 0.5


def test_auto_ivon_tempers_likelihood_and_prior():
    tx = bo.auto_ivon(
        1.0, dataset_size=50, batch_size=50, num_steps=4000, prior_precision=20, temperature=0.25
    )
    params, state = helpers.run_training(tx, step_count=4000)
    precision = (50 * CURVATURE["b"] + 20) / 0.25
    assert abs(np.mean(bo.posterior_std(state, params)["b"] ** 2 * precision) - 1) < 0.03
    assert abs(np.mean(params["b"] - OPTIMUM * 50 * CURVATURE["b"] / 0.25 / precision)) < 0.003


def test_auto_ivon_accepts_sizes_beyond_int32():
    tx = bo.auto_ivon(0.1, dataset_size=10**12, batch_size=10**6, num_steps=10**6)
    assert optax.tree.get(helpers.run_training(tx, step_count=2)[1], "sample_size") == np.float32(
        1e12
    )


def test_sampled_value_and_grad_equals_the_manual_step():
    def manual_grad_fn(key, state, params):
        sample = bo.sample_params(key, state, params)
        value, grads = jax.value_and_grad(quadratic_loss)(sample)
        return value, grads, bo.update_hessian(grads, state, params, sample=sample)

    tx = helpers.make_ivon()
    expected = helpers.run_training(tx, step_count=10)
    # The manual step recovers the noise as `sample - params`, with rounding error. `atol` is needed
    # because the momentum can be near 0.
    actual = helpers.run_training(tx, manual_grad_fn, step_count=10)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_float32_hessian_average_is_accurate_at_the_published_b2():
    tx, mean, sample = bo.ivon(0.1, 1.0, b2=0.99999, weight_decay=0), jnp.zeros(()), jnp.ones(())

    def update_state(_, state):  # This gradient makes the Hessian estimate 1.05.
        return bo.update_hessian(1.05 / helpers.get_hessian(state), state, mean, sample=sample)

    state = jax.lax.fori_loop(0, 100_000, update_state, tx.init(mean))
    np.testing.assert_allclose(helpers.get_hessian(state), 1.05 - 0.05 / np.e, rtol=1e-3)


def test_typed_and_legacy_keys_agree_and_scale_multiplies_the_noise():
    params = make_initial_params()
    state = helpers.make_ivon().init(params)
    sample = bo.sample_params(jax.random.key(3), state, params)
    chex.assert_trees_all_equal(bo.sample_params(jax.random.PRNGKey(3), state, params), sample)
    doubled = bo.sample_params(jax.random.key(3), state, params, scale=2.0)
    chex.assert_trees_all_close(doubled, optax.tree.scale(2, sample))
    rbg_sample = bo.sample_params(jax.random.key(3, impl="rbg"), state, params)
    assert 0.15 < rbg_sample["a"].std() < 0.3


def test_antithetic_pairs_cancel_a_linear_term():
    params = make_initial_params()
    state = helpers.make_ivon().init(params)

    def compute_updated_hessian(optimum):
        grad_fn = bo.sampled_value_and_grad(quadratic_loss, mc_samples=4, antithetic=True)
        _, grads, new_state = jax.jit(grad_fn)(KEY, state, params, optimum=optimum)
        np.testing.assert_allclose(grads["b"], -optimum * CURVATURE["b"], atol=1e-4)
        return helpers.get_hessian(new_state)

    chex.assert_trees_all_close(
        compute_updated_hessian(0.0), compute_updated_hessian(5.0), rtol=1e-3
    )


def test_several_samples_average_value_and_floating_aux():
    def loss_fn(params, *, key):
        w = params["b"][0]
        aux = {"w": w, "half": w.astype(jnp.bfloat16), "id": (w * 1e6).astype(int), "none": None}
        return w**2, aux | {"mask": jnp.float32(-jnp.inf), "key": key}

    def evaluate_loss(sample_count):
        grad_fn = bo.sampled_value_and_grad(loss_fn, has_aux=True, mc_samples=sample_count)
        params = make_initial_params()
        return grad_fn(KEY, bo.ivon(0.1, 1.0).init(params), params, key=KEY)[0]

    _, one_sample_aux = evaluate_loss(1)
    _, two_sample_aux = evaluate_loss(2)
    value, many_sample_aux = evaluate_loss(2000)
    assert jax.tree.map(jax.typeof, many_sample_aux) == jax.tree.map(jax.typeof, one_sample_aux)
    assert abs(value - 1) < 0.1
    assert abs(many_sample_aux["w"]) < 0.07
    assert abs(many_sample_aux["half"] - many_sample_aux["w"]) < 1e-3
    assert many_sample_aux["id"] == two_sample_aux["id"] != 0
    assert many_sample_aux["mask"] == -jnp.inf


def test_memory_does_not_grow_with_the_samples():
    params = jnp.zeros(100_000)
    state = helpers.make_ivon().init(params)

    def measure_temp_bytes(sample_count):
        grad_fn = bo.sampled_value_and_grad(lambda w: jnp.sum(jnp.sin(w)), mc_samples=sample_count)
        compiled = jax.jit(grad_fn).lower(KEY, state, params).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(256) < 1.05 * measure_temp_bytes(4)


def test_zero_gradient_without_a_prior_stays_finite():
    grad_fn = bo.sampled_value_and_grad(lambda p: 0 * p["w"].sum())
    params = {"w": jnp.ones(8), "half": jnp.ones(8, jnp.float16)}
    params, state = helpers.run_training(helpers.make_ivon(weight_decay=0, b2=0.5), grad_fn, params)
    std = bo.posterior_std(state, params)
    chex.assert_tree_all_finite((params, std, bo.sample_params(KEY, state, params)))
    assert std["w"].min() > 1e6


def test_lowering_weight_decay_keeps_the_precision_positive_for_a_negative_hessian():
    params = jnp.ones(2)
    tx = optax.inject_hyperparams(bo.ivon)(
        0.1, 1.0, b2=0.99999, weight_decay=1.0, check_order=False
    )
    state = optax.tree.set(tx.init(params), hess=jnp.array([-0.26, 3.99]), weight_decay=0.01)
    _, state = tx.update(params, state, params)
    np.testing.assert_allclose(bo.posterior_std(state, params), [2, 0.5], rtol=1e-5)
    state = bo.update_hessian(params, state, params, sample=params + 1)
    np.testing.assert_allclose(helpers.get_hessian(state), [0.24, 3.99], rtol=1e-3)
