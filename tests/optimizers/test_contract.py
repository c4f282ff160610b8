"""The contract that Optax and training loops require of every optimizer and its state."""

import inspect
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import (
    KEY,
    make_initial_params,
    mark_slow,
    quadratic_loss,
    round_trip_flax,
    round_trip_orbax,
)


def make_auto_ivon_factory(**options):
    """Returns an `auto_ivon` factory with the non-numeric `options` bound."""

    def factory(
        learning_rate, dataset_size, batch_size, num_steps, prior_precision=1.0, temperature=1.0
    ):
        return bo.auto_ivon(**{k: v for k, v in locals().items() if k != "options"}, **options)

    factory.__name__ = "-".join(map(str, options.values()))
    return factory


KRONECKER = make_auto_ivon_factory(covariance="kronecker")
FULL = make_auto_ivon_factory(covariance="full", linearized=True)
AUTO_IVON_SETTINGS = {"learning_rate": 0.5, "dataset_size": 100, "batch_size": 10, "num_steps": 20}
SETTINGS = {
    bo.vsgd: {"learning_rate": 0.01, "weight_decay": 1e-3},
    bo.ivon: {"learning_rate": 0.1, "ess": 100, "b2": 0.99},
    bo.evon: {"learning_rate": 0.1, "ess": 100, "b2": 0.99, "refresh_every": 30},
    bo.auto_ivon: AUTO_IVON_SETTINGS,
    KRONECKER: AUTO_IVON_SETTINGS,
    FULL: AUTO_IVON_SETTINGS,
}


@pytest.fixture(params=SETTINGS)
def factory(request):
    return request.param


parametrize_factories = pytest.mark.parametrize(
    "factory", [f if f in (bo.vsgd, bo.auto_ivon) else mark_slow(f) for f in SETTINGS]
)


def make_optimizer(factory, **overrides):
    return factory(**SETTINGS[factory] | overrides)


def make_grad_fn(factory, loss_fn=quadratic_loss):
    if factory is FULL:
        return helpers.make_linearized_grad_fn(loss_fn)
    return (helpers.plain_value_and_grad if factory is bo.vsgd else bo.sampled_value_and_grad)(
        loss_fn
    )


def run_optimizer(factory, tx, step_count=8, **options):
    return helpers.run_training(tx, make_grad_fn(factory), step_count=step_count, **options)


def count_parameter_trees(factory):
    """Returns the number of parameter-shaped pytrees in the optimizer state."""
    return 2 if factory in (bo.ivon, bo.evon) else 3


def get_types(tree):
    return jax.tree.structure(tree), [jax.typeof(x) for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize("dtype", ["bfloat16", mark_slow("float16"), "float32", "float64"])
def test_state_and_updates_keep_their_types(factory, dtype):
    with jax.enable_x64(dtype == "float64"):
        tx = make_optimizer(factory, learning_rate=jnp.array(0.1))
        params = make_initial_params(dtype)
        state = tx.init(params)

        def train_step(state):
            _, grads, state = make_grad_fn(factory)(KEY, state, params)
            return tx.update(grads, state, params, unexpected=1)

        updates, new_state = jax.eval_shape(train_step, state)
        assert get_types(new_state) == get_types(state)
        assert get_types(updates) == get_types(params)
        array_leaves = [x for x in jax.tree.leaves(state) if x.ndim]
        factor_count = {bo.evon: 4, KRONECKER: 6, FULL: 1}.get(factory, 0)
        assert len(array_leaves) == len(params) * count_parameter_trees(factory) + factor_count
        assert {x.dtype for x in array_leaves} == {jnp.promote_types(dtype, "float32")}
        assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(state))
        assert get_types(jax.eval_shape(tx.init, jax.eval_shape(lambda: params))) == get_types(
            state
        )


@parametrize_factories
@pytest.mark.parametrize("dtype", ["bfloat16", mark_slow("float32"), mark_slow("float64")])
def test_accumulation_updates_params_only_at_the_last_microbatch(factory, dtype):
    with jax.enable_x64(dtype == "float64"):
        tx = optax.MultiSteps(
            make_optimizer(factory, learning_rate=optax.constant_schedule(0.1)), 3
        )
        train_step = helpers.make_train_step(tx, make_grad_fn(factory))
        carry = (make_initial_params(dtype), tx.init(make_initial_params(dtype)))
        _, trajectory = jax.lax.scan(
            lambda c, _: (c := train_step(c, KEY), c[0]["b"]), carry, length=9
        )
        is_updated = np.diff(np.float32(trajectory), axis=0, prepend=0).any(1)
        # EVON's first update only initializes its bases.
        assert np.flatnonzero(is_updated).tolist() == ([5, 8] if factory is bo.evon else [2, 5, 8])


def test_map_params_finds_the_parameter_trees(factory):
    tx = make_optimizer(factory)
    state = tx.init(make_initial_params())
    shapes = optax.tree.map_params(tx, np.shape, state, transform_non_params=lambda _: None)
    assert jax.tree.leaves(shapes) == [8, 12, 64] * count_parameter_trees(factory)


@parametrize_factories
def test_inject_hyperparams_does_not_change_the_result(factory):
    injected = optax.inject_hyperparams(factory)(**SETTINGS[factory])
    params, state = run_optimizer(factory, injected)
    chex.assert_trees_all_close(
        (params, state.inner_state),
        run_optimizer(factory, make_optimizer(factory)),
        rtol=1e-4,
        atol=1e-5,
    )


@parametrize_factories
def test_learning_rate_schedule_is_applied(factory):
    tx = make_optimizer(factory, learning_rate=lambda count: jnp.where(count < 3, 0.01, 0))
    train_step = jax.jit(helpers.make_train_step(tx, make_grad_fn(factory)))
    carries = [(make_initial_params(), tx.init(make_initial_params()))]
    for _ in range(5):
        carries.append(train_step(carries[-1], KEY))
    deltas = np.diff([params["b"][0] for params, _ in carries])
    assert (deltas != 0).tolist() == [factory is not bo.evon, True, True, False, False]


@parametrize_factories
def test_every_numeric_hyperparameter_can_be_vmapped(factory):
    arguments = inspect.signature(factory).bind(**SETTINGS[factory])
    arguments.apply_defaults()
    numeric_arguments = {k: v for k, v in arguments.arguments.items() if type(v) in (int, float)}
    numeric_arguments |= {"init_variance": 0.1} if factory is bo.vsgd else {}
    batched_arguments = {
        name: jnp.array([value, 0.9 * value]) for name, value in numeric_arguments.items()
    }
    compute_params = jax.vmap(lambda arguments: run_optimizer(factory, factory(**arguments))[0])
    batched_params = jax.jit(compute_params)(batched_arguments)
    scaled_arguments = {name: 0.9 * value for name, value in numeric_arguments.items()}
    expected, _ = run_optimizer(factory, factory(**scaled_arguments))
    chex.assert_trees_all_close(
        jax.tree.map(lambda x: x[1], batched_params), expected, rtol=1e-4, atol=1e-6
    )


@parametrize_factories
def test_vmap_over_seeds_and_learning_rates_equals_single_runs(factory):
    # EVON's first gradient has rank 8, so rounding errors would determine the basis for the axis of
    # length 12.
    options = {"max_axis": 8} if factory is bo.evon else {}

    def run_single(seed, learning_rate):
        key = jax.random.key(seed)
        params = optax.tree.random_like(key, make_initial_params())
        tx = make_optimizer(factory, learning_rate=learning_rate, **options)
        return run_optimizer(factory, tx, 12, params=params, key=key)

    seeds, learning_rates = jnp.arange(2), jnp.array([0.01, 0.05])
    batched_runs = jax.jit(jax.vmap(jax.vmap(run_single, (None, 0)), (0, None)))(
        seeds, learning_rates
    )
    for i, j in np.ndindex(2, 2):
        actual = jax.tree.map(lambda x, i=i, j=j: x[i, j], batched_runs)
        chex.assert_trees_all_close(
            actual, jax.jit(run_single)(seeds[i], learning_rates[j]), rtol=2e-4, atol=1e-5
        )


@pytest.mark.parametrize("round_trip", [round_trip_flax, mark_slow(round_trip_orbax)])
@pytest.mark.parametrize("factory", [bo.vsgd, mark_slow(bo.auto_ivon), KRONECKER, mark_slow(FULL)])
def test_train_state_resumes_bit_for_bit(factory, round_trip, tmp_path):
    tx = make_optimizer(factory)
    chex.clear_trace_counter()

    @jax.jit(donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def train_step(state):
        key = jax.random.fold_in(KEY, state.step)
        _, grads, opt_state = make_grad_fn(factory)(key, state.opt_state, state.params)
        return state.replace(opt_state=opt_state).apply_gradients(grads=grads)

    def create_train_state():
        return jax.device_put(TrainState.create(apply_fn=None, params=make_initial_params(), tx=tx))

    def run_five_steps(state):
        for _ in range(5):
            state = train_step(state)
        return state

    midpoint_state = run_five_steps(create_train_state())
    restored = jax.tree.map(np.asarray, round_trip(midpoint_state, create_train_state(), tmp_path))
    restored = restored.replace(step=int(restored.step))
    chex.assert_trees_all_equal(run_five_steps(restored), run_five_steps(midpoint_state))


def test_injected_hyperparameters_do_not_change_the_state_structure(factory):
    injected = optax.inject_hyperparams(factory)(**SETTINGS[factory])
    state = injected.init(make_initial_params())
    assert get_types(jax.eval_shape(injected.init, make_initial_params())) == get_types(state)
    assert get_types(state.inner_state) == get_types(
        make_optimizer(factory).init(make_initial_params())
    )


@pytest.mark.parametrize("covariance", ["diagonal", mark_slow("kronecker"), mark_slow("full")])
def test_run_is_differentiable_in_the_learning_rate(covariance):
    def loss_fn(w):
        return jnp.sum((w.cumsum(0).cumsum(1) - 5) ** 2) / 2

    def compute_final_loss(learning_rate):
        tx = helpers.make_auto_ivon(learning_rate, num_steps=40, covariance=covariance)
        return loss_fn(
            helpers.run_training(tx, bo.sampled_value_and_grad(loss_fn), jnp.zeros((2, 3)), 40)[0]
        )

    # The run does not converge in 40 steps, so a higher learning rate lowers the final loss.
    assert -np.inf < jax.jit(jax.grad(compute_final_loss))(0.01) < 0


@pytest.mark.parametrize("factory", [mark_slow(bo.evon), KRONECKER])
def test_no_decomposition_is_batched(factory):
    """Two concurrent batched decompositions deadlock XLA's thread pool on two cores."""
    scanned = {"kernel": jnp.ones((2, 4, 3)), "bias": jnp.ones((2, 3))}
    tx, params = make_optimizer(factory), {"scanned": scanned, "same": [jnp.ones((4, 3))] * 4}
    train_step = helpers.make_train_step(tx, make_grad_fn(factory, optax.tree.norm))
    carries = jax.tree.map(lambda x: jnp.stack([x, x]), (params, tx.init(params)))
    traced = jax.jit(jax.vmap(train_step)).trace(carries, jax.random.split(KEY, 2))
    # Other platforms batch their decompositions, so only the CPU lowering is inspected.
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    operand_shapes = re.findall(r"custom_call @lapack_.*? : \(tensor<((?:\d+x)*)", text)
    assert {shape.count("x") for shape in operand_shapes} == {2}


def test_no_two_state_leaves_share_a_buffer(factory):
    leaves = jax.tree.leaves(
        optax.inject_hyperparams(factory)(**SETTINGS[factory]).init(make_initial_params())
    )
    assert len({x.unsafe_buffer_pointer() for x in leaves}) == len(leaves)


@parametrize_factories
def test_step_exports_for_accelerators_and_the_export_trains(factory):
    large_leaf = jnp.zeros((1, 8) if factory is FULL else (90, 100, 8), jnp.bfloat16)
    tx, params = make_optimizer(factory), make_initial_params() | {"large": large_leaf}
    train_step = jax.jit(helpers.make_train_step(tx, make_grad_fn(factory)))
    carry = (params, tx.init(params))
    # `export` rejects host callbacks, and custom calls without a compatibility guarantee.
    exported = jax.export.export(train_step, platforms=["cpu", "cuda", "tpu"])(carry, KEY)
    final_carry = helpers.scan_steps(exported.call, carry, 3)
    assert final_carry[0]["b"].all()
    chex.assert_trees_all_close(
        final_carry, helpers.scan_steps(train_step, carry, 3), rtol=1e-4, atol=1e-6
    )


def test_import_loads_no_optional_dependency():
    code = "import sys, bayesopt_optax; print({'flax', 'matplotlib', 'sklearn'} & set(sys.modules))"
    code += "; print(bayesopt_optax.plots.__name__)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["set()", "bayesopt_optax.plots"]
