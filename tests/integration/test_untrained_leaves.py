"""Leaves that IVON does not optimize do not affect it, and it does not modify them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY, make_initial_params, mark_slow, quadratic_loss


@pytest.mark.parametrize("covariance", ["diagonal", mark_slow("kronecker"), mark_slow("full")])
def test_nan_gradient_in_other_weights_does_not_stop_hessian_estimation(covariance):
    labels = {"a": "ivon", "b": "ivon", "frozen": "frozen"}
    tx = optax.partition(
        {"ivon": helpers.make_auto_ivon(covariance=covariance), "frozen": optax.set_to_zero()},
        labels,
    )

    def loss_fn(p):
        # The gradient of sqrt at 0 gives NaN in the frozen leaf and in one IVON weight.
        return quadratic_loss(p) + 0 * jnp.sqrt(p["frozen"]) + 0 * jnp.sqrt(0 * p["b"][0])

    tx = optax.chain(optax.zero_nans(), tx)
    params = make_initial_params() | {"frozen": jnp.zeros(())}
    params, state = helpers.run_training(tx, bo.sampled_value_and_grad(loss_fn), params)
    ratios = helpers.compute_curvature_ratios(state, params)
    assert abs(np.median(ratios["a"]) - 1) < 0.1
    assert abs(np.median(ratios["b"]) - 1) < 0.1
    assert bo.sample_params(KEY, state, params)["frozen"] == 0


def test_freezing_in_a_chain_raises_and_the_suggested_alternatives_work():
    ivon, freeze_mask = helpers.make_auto_ivon(), {"a": False, "b": True}
    freeze, trainable_mask = optax.freeze(freeze_mask), {"a": True, "b": False}
    for tx in (
        optax.chain(ivon, freeze),
        optax.MultiSteps(optax.chain(freeze, ivon), 2),
        optax.chain(ivon, optax.selective_transform(optax.ema(0.5), freeze_mask=freeze_mask)),
        optax.chain(
            optax.partition({True: optax.set_to_zero(), False: optax.clip(1)}, freeze_mask), ivon
        ),
    ):
        with pytest.raises(ValueError, match=r"optax\.partition"):
            bo.sample_params(KEY, tx.init(make_initial_params()), make_initial_params())
    for tx, is_frozen in (
        (optax.selective_transform(ivon, freeze_mask=freeze_mask), True),
        (optax.chain(optax.masked(ivon, trainable_mask), freeze), True),
        (optax.selective_transform(ivon, freeze_mask={"a": False, "b": False}), False),
        (optax.chain(optax.chain(optax.masked(optax.clip(1.0), freeze_mask)), ivon), False),
    ):
        params = make_initial_params()
        assert bo.sample_params(KEY, tx.init(params), params)["b"].any() != is_frozen


def test_equinox_partition_label_covers_a_module_with_dropout():
    body = eqx.nn.Sequential([eqx.nn.Linear(3, 4, key=KEY), eqx.nn.Dropout(0.25)])
    model = {"body": body, "head": eqx.nn.Linear(4, 1, key=KEY)}
    labels = {"body": "adam", "head": "ivon"}
    tx = optax.partition({"adam": optax.adam(0.1), "ivon": helpers.make_ivon(b2=None)}, labels)
    grad_fn = bo.sampled_value_and_grad(lambda m: m["head"](m["body"](jnp.ones(3), key=KEY))[0])

    @eqx.filter_jit
    def train_step(model, state):
        _, grads, state = grad_fn(KEY, state, model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates)

    updated_model = train_step(model, tx.init(eqx.filter(model, eqx.is_inexact_array)))
    assert updated_model["body"].layers[1].p == 0.25
    assert (updated_model["body"].layers[0].bias != body.layers[0].bias).any()
    assert updated_model["head"].bias != model["head"].bias


@pytest.mark.parametrize(
    ("tx", "tree_count"),
    [
        (helpers.make_vsgd(), 3),
        (helpers.make_ivon(), 2),
        (helpers.make_auto_ivon(covariance="kronecker"), 3),
    ],
    ids=["vsgd", "ivon", "kronecker"],
)
def test_map_params_with_an_integer_leaf_and_a_second_tree(tx, tree_count):
    params, names = {"w": jnp.ones((2, 3)), "count": jnp.int32(1)}, {"w": "W", "count": "C"}
    actual = optax.tree_map_params(
        tx,
        lambda leaf, name: f"{name}{leaf.shape}",
        tx.init(params),
        names,
        transform_non_params=lambda _: None,
    )
    assert jax.tree.leaves(actual) == ["C()", "W(2, 3)"] * tree_count
