"""The default temperature and prior precision, and the learning rate of wide layers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st

import bayesopt_optax as bo
from tests.helpers import KEY, mark_slow

PARAMS = jnp.ones(10_000)


def make_optimizer(dataset_size=400, factory=bo.auto_ivon, **options):
    return factory(0.1, dataset_size=dataset_size, batch_size=20, num_steps=100, **options)


def run_updates(tx, state, step_count=3, params=PARAMS):
    return jax.lax.fori_loop(0, step_count, lambda _, x: tx.update(params, x, params)[1], state)


def get_settings(state, params=PARAMS, name="<root>"):
    row = bo.summary(state, params).ivon[name]
    return np.array([row.temperature, row.prior_precision])


@pytest.mark.parametrize(
    ("weight_count", "dataset_size", "options", "expected"),
    [
        (100, 1, {}, (1, 1)),
        (400, 1, {}, (0.25, 2)),
        (10_000, 400, {}, (0.06, 3)),
        (10_000, 10**6, {}, (1, 1)),
        (10_000, 400, {"linearized": True}, (1, 1)),
        (400, 10, {"covariance": "full"}, (1, 1)),
        (10_000, 400, {"temperature": 1.0}, (1, 1)),
        (10_000, 400, {"prior_precision": 7.0}, (0.06, 7)),
        (10_000, 400, {"prior": bo.Prior(0.0, 5.0)}, (0.06, 0)),
    ],
)
def test_defaults_depend_on_weight_count_and_dataset_size(
    weight_count, dataset_size, options, expected
):
    params = jnp.ones(weight_count)
    state = make_optimizer(dataset_size, **options).init(params)
    np.testing.assert_allclose(get_settings(state, params), expected, rtol=1e-5)
    actual = state[0].posterior_temperature, state[0].prior_precision
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@given(st.integers(1, 10**9), st.integers(1, 10**9))
def test_default_temperature_is_nondecreasing_in_dataset_size(first_size, second_size):
    compute_temperatures = jax.vmap(
        lambda size: make_optimizer(size).init(PARAMS)[0].posterior_temperature
    )
    first_temperature, second_temperature = compute_temperatures(
        jnp.float32(sorted([first_size, second_size]))
    )
    assert 0 < first_temperature <= second_temperature <= 1


def test_defaults_track_a_growing_dataset():
    tx = make_optimizer(lambda count: 400 + 13_200 * count)
    expected = get_settings(make_optimizer(40_000).init(PARAMS))
    np.testing.assert_allclose(get_settings(run_updates(tx, tx.init(PARAMS))), expected, rtol=1e-5)
    injected = make_optimizer(factory=optax.inject_hyperparams(bo.auto_ivon))
    state = optax.tree.set(injected.init(PARAMS), dataset_size=jnp.int32(40_000))
    np.testing.assert_allclose(get_settings(run_updates(injected, state)), expected, rtol=1e-5)


@pytest.mark.parametrize("temperature", [mark_slow(1.0), 0.07])
def test_resumed_run_keeps_its_temperature_and_prior(temperature):
    saved = make_optimizer(333, temperature=temperature, prior_precision=1.0).init(PARAMS)
    tx = make_optimizer(333)
    state = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(saved))
    actual = get_settings(run_updates(tx, state, 2000))
    np.testing.assert_allclose(actual, (temperature, 1), rtol=1e-6)


def test_each_partition_uses_its_own_weight_count():
    params = {"body": PARAMS, "head": jnp.ones(10)}
    tx = optax.partition({name: make_optimizer() for name in params}, {x: x for x in params})
    state = run_updates(tx, tx.init(params), params=params)
    np.testing.assert_allclose(get_settings(state, params, "body"), (0.06, 3), rtol=1e-5)
    np.testing.assert_allclose(get_settings(state, params, "head"), (1, 1), rtol=1e-5)


def test_kl_to_prior_uses_the_default_prior():
    posterior = bo.Posterior.from_state(make_optimizer().init(PARAMS), PARAMS)
    variance_ratio = np.float64(posterior.std) ** 2 * 3 / 0.06
    expected = np.sum(variance_ratio + 3 / 0.06 - 1 - np.log(variance_ratio)) / 2
    np.testing.assert_allclose(posterior.kl_to_prior(), expected, rtol=1e-4)


def test_traced_prior_precision_with_a_prior_raises():
    with pytest.raises(ValueError, match="Both `prior` and `prior_precision`"):
        jax.jit(lambda x: make_optimizer(prior=bo.Prior(0.0, 1.0), prior_precision=x))(1.0)


def measure_adam_step(shape):
    """Returns the absolute update for a small random gradient, which Adam's rate bounds."""
    params = jnp.zeros(shape)
    tx = bo.auto_ivon(optax.constant_schedule(0.1), dataset_size=10**9, batch_size=1000)
    state = optax.tree.set(tx.init(params), hess=jnp.full(shape, 1e-6))
    return jnp.abs(tx.update(1e-3 * jax.random.rademacher(KEY, shape, float), state, params)[0])


def test_step_size_is_inverse_in_layer_width_and_independent_of_vocabulary_size():
    step_sizes = {
        shape: measure_adam_step(shape).mean() for shape in [(128, 128), (512, 512), (512, 8, 64)]
    }
    chex.assert_trees_all_close(
        step_sizes[128, 128] / 4, step_sizes[512, 512], step_sizes[512, 8, 64], rtol=0.03
    )
    small_vocabulary_step, large_vocabulary_step = (
        measure_adam_step((vocabulary_size, 8)).mean() for vocabulary_size in (1000, 50_000)
    )
    np.testing.assert_allclose(large_vocabulary_step, small_vocabulary_step, rtol=0.03)
