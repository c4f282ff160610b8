"""IVON and VSGD inside Optax's wrappers, checked by convergence and by IVON's curvature."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY, OPTIMUM, make_initial_params, mark_slow, quadratic_loss

LABELS = {"a": "tested", "b": "other"}


def is_even_step(step):
    return step % 2 == 0


def partition_with(other_tx):
    return lambda tx: optax.partition({"tested": tx, "other": other_tx}, LABELS)


def inject_gain(tx):
    return optax.inject_hyperparams(lambda gain: optax.chain(tx, optax.scale(gain)))(gain=1.0)


def accumulate_gradients(tx):
    return optax.MultiSteps(tx, 2).gradient_transformation()


ALL_LEAF_WRAPPERS = {
    "first in a chain": lambda tx: optax.chain(tx, optax.clip(1.0)),
    "in the middle of a chain": lambda tx: optax.chain(optax.clip(9.0), tx, optax.scale(0.9)),
    "last in a chain": lambda tx: optax.chain(optax.zero_nans(), optax.clip(9.0), tx),
    "named_chain": lambda tx: optax.named_chain(("clip", optax.clip(9.0)), ("tested", tx)),
    "MultiSteps": accumulate_gradients,
    "MultiSteps in a chain": lambda tx: optax.chain(optax.clip(9.0), accumulate_gradients(tx)),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, is_even_step),
    "inject_hyperparams": inject_gain,
    "ema": lambda tx: optax.chain(tx, optax.ema(0.5)),
    "MultiSteps of apply_if_finite": lambda tx: accumulate_gradients(
        optax.apply_if_finite(inject_gain(tx), 3)
    ),
    "apply_if_finite of MultiSteps": lambda tx: optax.apply_if_finite(accumulate_gradients(tx), 3),
}
LEAF_SUBSET_WRAPPERS = {
    "masked": lambda tx: optax.chain(
        optax.masked(tx, {"a": True, "b": False}),
        optax.masked(optax.sgd(0.1), {"a": False, "b": True}),
    ),
    "partition with Adam": partition_with(optax.adam(0.01)),
    "partition with frozen leaves": partition_with(optax.set_to_zero()),
    "partition in MultiSteps": lambda tx: accumulate_gradients(
        partition_with(optax.sgd(0.1))(inject_gain(tx))
    ),
}
WRAPPERS = ALL_LEAF_WRAPPERS | LEAF_SUBSET_WRAPPERS
# Each of these is part of another entry, or differs from one only in order, so it is marked slow.
REDUNDANT_WRAPPERS = {
    "first in a chain",
    "last in a chain",
    "MultiSteps",
    "MultiSteps in a chain",
    "apply_if_finite",
    "apply_if_finite of MultiSteps",
    "inject_hyperparams",
    "ema",
    "partition with Adam",
}
parametrize_wrappers = pytest.mark.parametrize(
    "name", [mark_slow(x) if x in REDUNDANT_WRAPPERS else x for x in WRAPPERS]
)


def assert_converged(params, names=("a", "b")):
    for name in names:
        assert np.abs(params[name] - OPTIMUM).mean() < 0.03


@parametrize_wrappers
def test_ivon_recovers_the_curvature(name):
    params, state = helpers.run_training(WRAPPERS[name](helpers.make_ivon()))
    ivon_leaf_names = ("a",) if name in LEAF_SUBSET_WRAPPERS else ("a", "b")
    helpers.assert_recovers_curvature(state, params, ivon_leaf_names)
    assert_converged(params, ivon_leaf_names)
    if name in LEAF_SUBSET_WRAPPERS:
        assert bo.sample_params(KEY, state, params)["b"] is params["b"]
        assert not bo.posterior_std(state, params)["b"].any()
        np.testing.assert_allclose(params["b"], 0 if "frozen" in name else OPTIMUM, atol=0.01)


@pytest.mark.parametrize(
    ("tx", "grad_fn"),
    [
        mark_slow(helpers.make_auto_ivon(), None),
        (
            helpers.make_auto_ivon(covariance="kronecker", linearized=True),
            helpers.make_linearized_grad_fn(),
        ),
        mark_slow(helpers.make_auto_ivon(covariance="full"), None),
        (bo.evon(0.04, 100.0, hess_init=0.2, b2=0.99, b1=0.5, whiten=False), None),
    ],
    ids=["diagonal", "kronecker", "full", "evon"],
)
def test_every_covariance_inside_nested_wrappers(tx, grad_fn):
    chained = optax.chain(optax.zero_nans(), optax.clip(9.0), inject_gain(tx), optax.ema(0.3))
    wrapped = optax.apply_if_finite(
        accumulate_gradients(partition_with(optax.sgd(0.1))(chained)), 3
    )
    params, state = helpers.run_training(wrapped, grad_fn, step_count=2400)
    ratio = helpers.compute_curvature_ratios(state, params)["a"]
    assert abs(np.median(ratio) - 1) < 0.12
    assert_converged(params)
    assert bo.Posterior.from_state(state, params).sample(KEY)["b"] is params["b"]


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_vsgd_converges(name):
    grad_fn = helpers.plain_value_and_grad(quadratic_loss)
    params, _ = helpers.run_training(WRAPPERS[name](helpers.make_vsgd()), grad_fn)
    assert_converged(params, ("a",) if name in LEAF_SUBSET_WRAPPERS else ("a", "b"))


@parametrize_wrappers
def test_step_keeps_its_types_and_exports_for_accelerators(name):
    tx = WRAPPERS[name](helpers.make_ivon(b2=None))
    carry = (make_initial_params(), tx.init(make_initial_params()))
    train_step = jax.jit(helpers.make_train_step(tx))
    # `export` rejects host callbacks. Equal weak types prevent a retrace on the next call.
    exported = jax.export.export(train_step, platforms=["cuda", "tpu"])(carry, KEY)
    assert exported.out_tree == jax.tree.structure(carry)
    actual = [(x.shape, x.dtype, x.weak_type) for x in exported.out_avals]
    assert actual == [(x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(carry)]


def test_two_groups_have_independent_hyperparameters():
    tx = partition_with(helpers.make_ivon(ess=1000.0, b2=0.993, hess_init=1.0))(helpers.make_ivon())
    params, state = helpers.run_training(tx)
    helpers.assert_recovers_curvature(state, params, ["a"])
    helpers.assert_recovers_curvature(state, params, ["b"], ess=1000.0)


def test_mask_may_be_a_prefix_tree():
    params = {"body": make_initial_params(), "head": {"w": jnp.zeros(3)}}
    state = optax.masked(helpers.make_ivon(), {"body": False, "head": True}).init(params)
    sample = bo.sample_params(KEY, state, params)
    assert sample["head"]["w"].all()
    chex.assert_trees_all_equal(sample["body"], params["body"])


def test_injected_hyperparameters_affect_sampling_after_the_next_update():
    tx = optax.inject_hyperparams(bo.ivon)(0.2, 100.0, hess_init=0.2, b1=0.5, b2=0.99)
    params, state = helpers.run_training(tx)
    helpers.assert_recovers_curvature(state, params)
    assert optax.tree.get(state, "weight_decay") == np.float32(1e-4)
    state = optax.tree.set(state, ess=jnp.float32(400))
    params, state = jax.jit(helpers.make_train_step(tx))((params, state), KEY)
    helpers.assert_recovers_curvature(state, params, ess=400.0)


def test_microbatches_give_the_curvature_of_their_union():
    loss_scales = jnp.array([0.25, 0.5, 1.25, 2.0])  # Each microbatch has a different curvature.

    def grad_fn(key, state, params):
        microbatch_grad_fn = bo.sampled_value_and_grad(
            lambda p: loss_scales[state.mini_step] * quadratic_loss(p)
        )
        return microbatch_grad_fn(key, state, params)

    params, state = helpers.run_training(
        optax.MultiSteps(helpers.make_ivon(), 4), grad_fn, step_count=2000
    )
    helpers.assert_recovers_curvature(state, params)
    assert state.gradient_step == 500


@pytest.mark.parametrize("optimizer", ["ivon", mark_slow("vsgd")])
@pytest.mark.parametrize("wrapper", ["lookahead", "reduce_on_plateau", "schedule_free"])
def test_wrappers_with_a_nonstandard_calling_convention(wrapper, optimizer):
    inner_tx = {"ivon": helpers.make_ivon, "vsgd": helpers.make_vsgd}[optimizer]()
    tx = {
        "lookahead": optax.lookahead(inner_tx, 5, 0.5),
        "reduce_on_plateau": optax.chain(inner_tx, optax.contrib.reduce_on_plateau(0.9, 100)),
        "schedule_free": optax.contrib.schedule_free(inner_tx, 0.1),
    }[wrapper]
    grad_fn_factories = {"ivon": bo.sampled_value_and_grad, "vsgd": helpers.plain_value_and_grad}

    def get_fast_params(params):
        return getattr(params, "fast", params)

    def train_step(carry, key):
        params, state = carry
        value, grads, state = grad_fn_factories[optimizer](quadratic_loss)(
            key, state, get_fast_params(params)
        )
        extra_args = {"value": value} if wrapper == "reduce_on_plateau" else {}
        updates, state = tx.update(grads, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    params = make_initial_params()
    if wrapper == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    params, state = helpers.scan_steps(train_step, (params, tx.init(params)), 1200)
    assert_converged(get_fast_params(params))
    if optimizer == "ivon":
        helpers.assert_recovers_curvature(state, get_fast_params(params))


def test_flatten_works_with_vsgd_and_raises_for_ivon():
    grad_fn = helpers.plain_value_and_grad(quadratic_loss)
    assert_converged(helpers.run_training(optax.flatten(helpers.make_vsgd()), grad_fn)[0])
    with pytest.raises(ValueError, match=r"shape \(160,\).*'a'.*shape \(8, 12\).*optax.flatten"):
        helpers.run_training(optax.flatten(helpers.make_ivon()))


@pytest.mark.parametrize("nonfinite_value", [mark_slow(np.inf), np.nan])
@pytest.mark.parametrize("leaf", [mark_slow("a"), "b"])
@pytest.mark.parametrize("is_manual", [False, True])
def test_rejected_step_leaves_the_posterior_unchanged(nonfinite_value, leaf, is_manual):
    tx = optax.apply_if_finite(partition_with(optax.adam(0.1))(helpers.make_ivon()), 3)

    def loss_fn(params):
        return 1e6 * quadratic_loss(params) + nonfinite_value * params[leaf].ravel()[0]

    def manual_grad_fn(key, state, params):
        sample = bo.sample_params(key, state, params)
        grads = jax.grad(loss_fn)(sample)
        return None, grads, bo.update_hessian(grads, state, params, sample=sample)

    train_step = helpers.make_train_step(
        tx, manual_grad_fn if is_manual else bo.sampled_value_and_grad(loss_fn)
    )
    initial_carry = make_initial_params(), tx.init(make_initial_params())
    params, state = jax.jit(train_step)(initial_carry, KEY)
    assert state.total_notfinite == 1
    chex.assert_trees_all_equal(
        (bo.Posterior.from_state(state, params), bo.summary(state, params)),
        (bo.Posterior.from_state(*initial_carry[::-1]), bo.summary(*initial_carry[::-1])),
    )
