"""Hints for XLA's CPU fusion. They change no value, and do nothing on another backend.

A fused CPU kernel has one output. XLA duplicates cheap operations into every kernel that needs
them, and stores the result of a costly one, such as a division, if two operations read it.
"""

from typing import Any

import jax
import jax.numpy as jnp

from bayesopt_optax._util.trees import Tree


def is_cpu_backend() -> bool:
    """Returns whether computations run on a CPU by default."""
    return jax.default_backend() == "cpu"


def force_fusion(x: jax.Array) -> jax.Array:
    """Returns `x`, which XLA then recomputes in each consumer and does not store.

    Without it, VSGD's step takes a quarter longer.
    """
    return x + jnp.finfo(x.dtype).tiny if is_cpu_backend() else x


def materialize_scalars(scalars: Tree) -> Tree:
    """Returns `scalars`, which XLA then computes once and not in each leaf's kernel.

    Without it, a step on a deep MLP takes a tenth longer to run and to compile.
    """
    if not is_cpu_backend():
        return scalars
    one = jax.lax.optimization_barrier(jnp.ones((), jnp.int32))
    return jax.tree.map(lambda x: jax.lax.div(x, one.astype(x.dtype)), scalars)


def add_data_dependency(value: Any, nonnegative_scalar: jax.Array) -> Any:
    """Returns `value`, scheduled after `nonnegative_scalar`.

    Consumers of `value` can then overwrite that scalar's inputs. Without it, XLA copies the
    gradient in every IVON step, which on a wide MLP takes a quarter longer, and the momentum in a
    plain loop, which on a deep MLP takes a tenth longer.
    """
    return jnp.where(nonnegative_scalar < 0, 0, value) if is_cpu_backend() else value
