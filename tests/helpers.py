"""A quadratic loss with a known Hessian, a training loop for it, and checkpoint round trips."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import bayesopt_optax as bo

KEY = jax.random.key(0)
CURVATURE = {
    "a": np.linspace(0.5, 4, 96, dtype=np.float32).reshape(8, 12),
    "b": np.linspace(2, 8, 64, dtype=np.float32),
}
OPTIMUM = 0.5


def mark_slow(*values):
    """Returns a parameter set that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def make_initial_params(dtype=jnp.float32):
    return jax.tree.map(lambda curvature: jnp.zeros(curvature.shape, dtype), CURVATURE)


def quadratic_loss(params, optimum=OPTIMUM):
    return sum(
        jnp.sum(curvature * (params[name].astype(jnp.float32) - optimum) ** 2) / 2
        for name, curvature in CURVATURE.items()
    )


def make_ivon(learning_rate=0.2, ess=100.0, **options):
    """Returns `ivon` with a `hess_init` far below `CURVATURE`, which decays in about 500 steps."""
    return bo.ivon(learning_rate, ess, **{"hess_init": 0.2, "b2": 0.99, "b1": 0.5, **options})


def make_auto_ivon(learning_rate=0.1, **options):
    defaults = {"dataset_size": 100, "batch_size": 100, "num_steps": 1200, "prior_precision": 0.01}
    return bo.auto_ivon(learning_rate, **defaults | {"temperature": 1.0} | options)


def make_linearized_grad_fn(loss_fn=quadratic_loss, **options):
    """Returns `linearized_value_and_grad` for a model whose outputs are its parameters."""
    return bo.linearized_value_and_grad(lambda params, *_: params, loss_fn, **options)


def make_vsgd():
    return bo.vsgd(0.01)


def plain_value_and_grad(loss_fn):
    """Returns `jax.value_and_grad(loss_fn)` with the signature of `sampled_value_and_grad`."""
    return lambda key, state, *args: (*jax.value_and_grad(loss_fn)(*args), state)


def make_train_step(tx, grad_fn=None):
    grad_fn = grad_fn or bo.sampled_value_and_grad(quadratic_loss)

    def train_step(carry, key):
        params, state = carry
        _, grads, state = grad_fn(key, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return train_step


def scan_steps(step_fn, carry, step_count, key=KEY):
    keys = jax.random.split(key, step_count)
    return jax.lax.scan(lambda carry, key: (step_fn(carry, key), None), carry, keys)[0]


def run_training(tx, grad_fn=None, params=None, step_count=1200, key=KEY):
    params = make_initial_params() if params is None else params
    return scan_steps(make_train_step(tx, grad_fn), (params, tx.init(params)), step_count, key)


def compute_curvature_ratios(state, params, ess=100.0):
    """Returns, for each leaf, the curvature implied by the posterior std divided by `CURVATURE`."""
    std = bo.posterior_std(state, params)
    with np.errstate(divide="ignore"):
        return {
            name: 1 / (ess * np.asarray(std[name]) ** 2) / curvature
            for name, curvature in CURVATURE.items()
        }


def assert_recovers_curvature(state, params, names=("a", "b"), ess=100.0):
    ratios = compute_curvature_ratios(state, params, ess)
    for name in names:
        assert abs(ratios[name].mean() - 1) < 0.05, (name, ratios[name].mean())
        assert ratios[name].std() < 0.25


def get_hessian(state):
    return optax.tree.get(state, "hess")


def round_trip_flax(state, target, directory):
    return serialization.from_bytes(target, serialization.to_bytes(state))


def round_trip_orbax(state, target, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "step", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "step", target)
