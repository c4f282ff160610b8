"""Argument checks, with messages that give the value, the rule and the remedy."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Constraint(NamedTuple):
    """The values that a scalar argument may take, as text and as a predicate."""

    description: str
    is_satisfied: Callable[[float], bool]


FINITE = Constraint("finite", math.isfinite)
POSITIVE = Constraint("positive and finite", lambda x: 0 < x < math.inf)
POSITIVE_OR_INF = Constraint("positive (inf disables it)", lambda x: x > 0)
NON_NEGATIVE = Constraint("zero or positive, and finite", lambda x: 0 <= x < math.inf)
HALF_OPEN_UNIT_INTERVAL = Constraint("in [0, 1)", lambda x: 0 <= x < 1)
CLOSED_UNIT_INTERVAL = Constraint("in [0, 1]", lambda x: 0 <= x <= 1)
OPEN_UNIT_INTERVAL = Constraint("in (0, 1)", lambda x: 0 < x < 1)
ABOVE_HALF = Constraint("in (0.5, 1]", lambda x: 0.5 < x <= 1)
AT_LEAST_ONE = Constraint("at least 1, and finite", lambda x: 1 <= x < math.inf)


def is_traced(value: Any) -> bool:
    """Returns whether `value` is unknown until the compiled program runs."""
    return isinstance(value, jax.core.Tracer)


def check_scalars(constraint: Constraint, /, **values: Any) -> None:
    """Raises unless `values` are full-precision scalars. Concrete ones must meet `constraint`."""
    for name, value in values.items():
        if not isinstance(value, (numbers.Real, np.ndarray, np.generic, jax.Array)):
            raise TypeError(
                f"`{name}` is {value!r}. Pass a number that is {constraint.description}."
            )
        shape = getattr(value, "shape", ())
        if shape:
            raise ValueError(
                f"`{name}` has shape {shape}, but must be a scalar. "
                "To try several values, call this under `jax.vmap`."
            )
        dtype = getattr(value, "dtype", np.dtype(float))
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
            raise ValueError(
                f"`{name}` has dtype {dtype}, which is too coarse for a hyperparameter (0.999 "
                "rounds to 1 in bfloat16). Pass it as float32; with `optax.inject_hyperparams`, "
                "set `hyperparam_dtype=jnp.float32`."
            )
        if not is_traced(value) and not constraint.is_satisfied(float(np.asarray(value))):
            raise ValueError(f"`{name}` is {value}. Pass a value that is {constraint.description}.")


def check_optional_scalars(constraint: Constraint, /, **values: Any) -> None:
    """Applies `check_scalars` to the `values` that are not None."""
    check_scalars(constraint, **{name: x for name, x in values.items() if x is not None})


def check_scalars_or_schedules(constraint: Constraint, /, **values: Any) -> None:
    """Applies `check_scalars` to the `values` that are not schedules."""
    check_scalars(constraint, **{name: x for name, x in values.items() if not callable(x)})


def check_counts(**values: Any) -> None:
    """Raises unless `values` are static, positive integers."""
    for name, value in values.items():
        if not isinstance(value, numbers.Integral) or int(value) < 1:
            raise ValueError(
                f"`{name}` is {value!r}. Pass a Python integer of at least 1 (under `jax.jit`, "
                "as a static argument)."
            )


def check_key(key: Any) -> jax.Array:
    """Returns `key` if it is one typed or legacy PRNG key, and raises otherwise."""
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (is_typed or dtype == jnp.uint32) or key.ndim != (0 if is_typed else 1):
        actual = type(key).__name__ if dtype is None else f"{dtype} array of shape {key.shape}"
        raise TypeError(
            f"`key` is a {actual}, but must be one PRNG key, such as `jax.random.key(0)`. It is "
            "the first argument. For several keys, use `jax.vmap`."
        )
    return key


def check_logits(logits: Any) -> None:
    """Raises unless a model's outputs have the shape of logits."""
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) < 2 or shape[-1] < 2:
        actual = f"a {type(logits).__name__}" if shape is None else f"shape {shape}"
        raise ValueError(
            f"The model returned {actual}, but must return logits of shape (..., examples, "
            "classes) with two classes or more. For one binary logit z, use "
            "`likelihoods.Bernoulli`, or return `jnp.stack([jnp.zeros_like(z), z], axis=-1)`."
        )


def check_values(array: Any, is_valid: Any, format_message: Callable[[], str]) -> Any:
    """Returns `array` if all of `is_valid` is True. Otherwise raises, or if traced returns NaN."""
    all_valid = jnp.all(is_valid)
    if is_traced(all_valid):
        return jnp.where(all_valid, array, jnp.nan)
    if not all_valid:
        raise ValueError(format_message())
    return array


def check_state_type(state: Any, state_type: type) -> None:
    """Raises unless the `state` that `update` received is a `state_type`."""
    if not isinstance(state, state_type):
        raise TypeError(
            f"`update` found a {type(state).__name__} where it needs a {state_type.__name__}. Call "
            "`tx.update(grads, opt_state, params)` with the state from this optimizer's `init`."
        )
