"""A non-finite gradient skips the update, and `summary` reports it if it recurs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bayesopt_optax as bo
from tests import helpers, quadratics
from tests.helpers import KEY, mark_slow


@pytest.mark.parametrize("value", [np.nan, mark_slow(np.inf), 1e30])
@pytest.mark.parametrize(
    "tx",
    [
        quadratics.make_auto_ivon(),
        quadratics.make_auto_ivon(covariance="kronecker"),
        bo.ivon(0.1, 100, hess_approx="gradsq"),
    ],
    ids=["diagonal", "kronecker", "ivon"],
)
def test_update_is_skipped_and_the_next_one_is_finite(tx, value):
    params, update = jnp.ones((3, 2)), jax.jit(tx.update)
    _, previous_state = update(params, tx.init(params), params)
    updates, state = update(params.at[0, 0].set(value), previous_state, params)
    assert not updates.any()
    chex.assert_trees_all_equal(state[0].hess, previous_state[0].hess)
    updates, state = update(params, state, params)
    assert (updates < 0).all()
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("wrap_fn", [lambda tx: tx, mark_slow(lambda tx: optax.MultiSteps(tx, 2))])
def test_recurring_overflow_is_reported_and_the_run_converges(wrap_fn):
    def loss_fn(weights, key, probability):
        loss_scale = jnp.where(jax.random.bernoulli(key, probability), jnp.inf, 1)
        return loss_scale * quadratics.make_quadratic_loss()(weights, key)

    @jax.jit
    def fit_with_overflow_probability(probability):
        grad_fn = bo.sampled_value_and_grad(lambda *args: loss_fn(*args, probability))
        return quadratics.fit_params(
            wrap_fn(quadratics.make_auto_ivon(num_steps=1000)), grad_fn, 2000
        )

    for probability, is_reported in ((0.001, False), (0.1, True)):
        params, state = fit_with_overflow_probability(probability)
        np.testing.assert_allclose(params, 1, atol=0.02)
        report = bo.summary(state, params)
        assert report.findings.nonfinite_gradients == is_reported
        assert report.trusted != is_reported
        assert ("were not finite" in str(report)) == is_reported


@pytest.mark.parametrize("guarded", ["ivon", "other", "both"])
def test_apply_if_finite_guards_only_the_leaves_that_it_receives(guarded):
    def wrap_if_guarded(name, tx):
        return optax.apply_if_finite(tx, 5) if name == guarded else tx

    params = {"ivon": jnp.ones(2), "other": jnp.ones(2)}
    transforms = {
        "ivon": wrap_if_guarded("ivon", helpers.make_ivon()),
        "other": wrap_if_guarded("other", optax.sgd(0.1)),
    }
    state = wrap_if_guarded("both", optax.partition(transforms, {x: x for x in params})).init(
        params
    )
    grad_fn = bo.sampled_value_and_grad(lambda p: p["ivon"].sum() + jnp.nan * p["other"].sum())
    is_unchanged = (
        helpers.get_hessian(grad_fn(KEY, state, params)[2])["ivon"]
        == helpers.get_hessian(state)["ivon"]
    )
    assert is_unchanged.all() == (guarded == "both")


@pytest.mark.parametrize(
    "tx", [helpers.make_vsgd(), optax.masked(helpers.make_ivon(), [False, True])]
)
def test_nan_weights_are_never_trusted(tx):
    params = [jnp.array([1.0, jnp.nan]), jnp.ones(2)]
    report = bo.summary(tx.init(params), params)
    assert report.findings.diverged
    assert "has diverged" in str(report)
