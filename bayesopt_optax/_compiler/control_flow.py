"""A conditional that stays a conditional under `vmap`.

A batched `lax.cond` runs both branches in every call. For a sweep over seeds, that would take the
second gradient and the eigendecompositions in every step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._util import checks
from bayesopt_optax._util.trees import Tree


@jax.custom_batching.custom_vmap
def _reduce_any_over_vmap(predicate: jax.Array) -> jax.Array:
    """Returns whether `predicate` holds for any element of the enclosing `vmap` calls."""
    return predicate


@_reduce_any_over_vmap.def_vmap
def _reduce_batch(axis_size: int, is_batched: list[bool], predicates: jax.Array) -> Any:
    del axis_size, is_batched
    return _reduce_any_over_vmap(predicates.any()), False


@jax.custom_batching.custom_vmap
def _get_predicate_in_branch(predicate: jax.Array) -> jax.Array:
    """Returns `predicate` inside a taken branch. Without `vmap`, that is the constant True."""
    return jnp.ones_like(predicate)


@_get_predicate_in_branch.def_vmap
def _keep_batch(axis_size: int, is_batched: list[bool], predicates: jax.Array) -> Any:
    del axis_size
    return predicates, is_batched[0]


def select(predicate: jax.Array | bool, on_true: Tree, on_false: Tree) -> Tree:
    """Returns `optax.tree.where`, without tracing a Python `predicate` or an unchanged leaf."""
    if isinstance(predicate, bool):
        return on_true if predicate else on_false
    return jax.tree.map(
        lambda a, b: a if a is b else optax.tree.where(predicate, a, b), on_true, on_false
    )


def apply_if(predicate: jax.Array, fn: Callable[[Tree], Tree], operand: Tree) -> Tree:
    """Returns `fn(operand)` if `predicate`, and otherwise `operand`.

    Under `vmap`, `fn` runs only if `predicate` holds for some batch element.
    """
    if not checks.is_traced(predicate):
        return fn(operand) if predicate else operand
    return jax.lax.cond(
        _reduce_any_over_vmap(predicate),
        lambda x: select(_get_predicate_in_branch(predicate), fn(x), x),
        lambda x: x,
        operand,
    )
