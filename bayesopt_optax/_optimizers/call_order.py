"""Counts `update_hessian` and `update` calls, and detects updates that must be skipped.

An `update` that needs an `update_hessian` call and had none raises an error outside `jit`. A
compiled step cannot raise one without a host callback, so it leaves the weights unchanged and sets
`hess_skipped`. Reading σ or a sample from that state then raises the error, or under `jit` gives
NaN. The next complete step clears the flag.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesopt_optax._compiler import fusion
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._util import checks, devices
from bayesopt_optax._util.trees import Leaves

# The number of recent updates over which the fraction of finite gradients is averaged.
_FINITE_FRACTION_WINDOW = 500
_MISSING_CALL_MESSAGE = (
    "IVON's `update` was called with no `update_hessian` before it, so the posterior would never "
    "be learned. Such an update changes no weight. Get `loss, grads, opt_state` from "
    "`sampled_value_and_grad(loss_fn)`, or call "
    "`opt_state = update_hessian(grads, opt_state, params, sample=sample)`, and pass the returned "
    "state to `update`. A loop with neither call works with `auto_ivon`'s diagonal and Kronecker "
    'covariances, unless `linearized=True`, and with `ivon(hess_approx="gradsq")`.'
)


def record_hessian_update(state: ScaleByIVONState) -> ScaleByIVONState:
    """Returns `state` with one more `update_hessian` call counted."""
    call_count = jnp.asarray(optax.safe_increment(state.hess_calls))
    return state._replace(hess_calls=call_count, hess_fresh=jnp.ones_like(state.hess_fresh))


def needs_squared_gradients(state: ScaleByIVONState, check_order: bool) -> jax.Array:
    """Returns whether `update` must estimate h itself, because no `update_hessian` preceded it.

    With `check_order=False`, a run that calls `update_hessian` in some steps keeps h in the others.
    """
    is_missing = jnp.logical_not(state.hess_fresh)
    return is_missing if check_order else is_missing & (state.hess_calls == 0)


def record_gradient(state: ScaleByIVONState, grads: Leaves) -> tuple[ScaleByIVONState, jax.Array]:
    """Returns `state` with its fraction of finite gradients updated, and whether `grads` is."""
    sq_norm = devices.sum_over_shards((jnp.sum(g * g) for g in grads), state.sample_size)
    is_finite = jnp.isfinite(fusion.materialize_scalars(sq_norm))
    (fraction,) = state.model
    window = jnp.minimum(state.count, _FINITE_FRACTION_WINDOW - 1).astype(fraction.dtype) + 1
    fraction += (is_finite.astype(fraction.dtype) - fraction) / window
    return state._replace(model=type(state.model)(fraction)), is_finite


def record_update(state: ScaleByIVONState, check_order: bool) -> tuple[ScaleByIVONState, Any]:
    """Returns `state` with one more update counted, and whether the call order permits it."""
    is_fresh, count = state.hess_fresh, jnp.asarray(optax.safe_increment(state.count))
    updated = state._replace(count=count, hess_fresh=jnp.zeros_like(is_fresh))
    if not check_order:
        return updated._replace(hess_skipped=jnp.zeros_like(is_fresh)), True
    if not checks.is_traced(is_fresh) and not is_fresh:
        raise ValueError(_MISSING_CALL_MESSAGE)
    # After a skipped update, `sample_params` gives NaN, so the next gradient is invalid too.
    return updated._replace(hess_skipped=jnp.logical_not(is_fresh)), is_fresh & ~state.hess_skipped


def check_hessian_updated(state: ScaleByIVONState) -> ScaleByIVONState:
    """Returns `state` for reading. If `hess_skipped` is set, raises, or if traced makes σ NaN."""
    if not checks.is_traced(state.hess_skipped) and np.asarray(state.hess_skipped).any():
        raise ValueError(_MISSING_CALL_MESSAGE)
    return state._replace(sample_size=jnp.where(state.hess_skipped, jnp.nan, state.sample_size))
