"""Builds each optimizer with its default arguments, and compiles its train step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import bayesopt_optax as bo
from benchmarks import baselines, training
from benchmarks.speed.timing import Benchmark, compile_step

DATASET_SIZE = 50_000
# The number of Hessian updates after which a step is measured as steady state.
STEADY_STATE_CALL_COUNT = 10_240
# The `covariance` argument of `auto_ivon`, by optimizer name.
IVON_COVARIANCES = {"IVON": "diagonal", "Kronecker": "kronecker", "Full": "full"}


def make_auto_ivon(**options: Any) -> Any:
    """Returns `auto_ivon` with this benchmark's sizes and the additional arguments `options`."""
    return bo.auto_ivon(0.1, dataset_size=DATASET_SIZE, batch_size=64, num_steps=100_000, **options)


def start_in_steady_state(tx: Any) -> Any:
    """Returns `tx` with an `init` that sets any `hess_calls` to `STEADY_STATE_CALL_COUNT`.

    IVON then probes the Hessian and updates its eigenbases at the intervals of a long run.
    """

    def init(params: Any) -> Any:
        state = tx.init(params)
        if not optax.tree.get_all_with_path(state, "hess_calls"):
            return state
        return optax.tree.set(state, hess_calls=jnp.int32(STEADY_STATE_CALL_COUNT))

    return optax.GradientTransformationExtraArgs(init, tx.update)


def make_optimizer(name: str, loss_fn: training.LossFn) -> tuple[Any, training.GradFn]:
    """Returns the optimizer `name`, and its gradient estimator for `loss_fn`."""
    if name.startswith("blrax"):
        make_tx = getattr(baselines.import_blrax(), name.removeprefix("blrax ").lower())
        return make_tx(1e-3, DATASET_SIZE), baselines.make_blrax_grad_fn(loss_fn)
    if name == "Plain loop":
        return make_auto_ivon(), training.make_plain_grad_fn(loss_fn)
    if name in IVON_COVARIANCES:
        return make_auto_ivon(covariance=IVON_COVARIANCES[name]), bo.sampled_value_and_grad(loss_fn)
    make_tx = {"AdamW": optax.adamw, "VSGD": bo.vsgd}[name]
    return make_tx(1e-3, weight_decay=1e-4), training.make_deterministic_grad_fn(loss_fn)


def compile_optax_step(
    tx: Any,
    grad_fn: training.GradFn,
    params: Any,
    batch: Any,
    is_steady_state: bool = True,
    scan_length: int = 0,
) -> Benchmark:
    """Returns a `Benchmark` of the standard Optax train step.

    Args:
        tx: The optimizer.
        grad_fn: The gradient estimator.
        params: The initial parameters.
        batch: The batch for every step.
        is_steady_state: Whether to apply `start_in_steady_state` to `tx`.
        scan_length: The number of steps in one `lax.scan`. With 0, a call is one step and no scan.
    """

    def train_step(carry: Any, batch: Any) -> Any:
        params, state, key = carry
        _, grads, state = grad_fn(key, state, params, batch)
        updates, state = tx.update(grads, state, params)
        # Incrementing the key excludes key derivation, which costs the same for every optimizer.
        return optax.apply_updates(params, updates), state, key + 1

    def scan_steps(carry: Any, batch: Any) -> Any:
        return jax.lax.scan(
            lambda carry, _: (train_step(carry, batch), None), carry, length=scan_length
        )[0]

    state = (start_in_steady_state(tx) if is_steady_state else tx).init(params)
    initial_carry = params, state, jax.random.PRNGKey(0)
    return compile_step(scan_steps if scan_length else train_step, initial_carry, batch)


def make_manual_grad_fn(loss_fn: training.LossFn) -> training.GradFn:
    """Returns a `GradFn` for `loss_fn` that calls `sample_params`, `grad` and `update_hessian`."""

    def grad_fn(key: jax.Array, state: Any, params: Any, batch: Any) -> Any:
        sample = bo.sample_params(key, state, params)
        grads = jax.grad(loss_fn)(sample, batch)
        return None, grads, bo.update_hessian(grads, state, params, sample=sample)

    return grad_fn
