"""The dtype of arithmetic, and casts to and from it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from bayesopt_optax._util import trees
from bayesopt_optax._util.trees import Tree

# Replaces an infinite logit, so that values and gradients stay finite.
MAX_LOGIT = 1e30


def get_compute_dtype(*leaves: Any) -> jnp.dtype:
    """Returns the dtype of state and arithmetic: float64 if a leaf has it, and else float32."""
    has_float64 = any(jnp.result_type(leaf) == jnp.float64 for leaf in leaves)
    return jnp.dtype(jnp.float64 if has_float64 else jnp.float32)


def upcast(leaf: ArrayLike) -> jax.Array:
    """Returns `leaf` in its compute dtype."""
    return jnp.asarray(leaf, get_compute_dtype(leaf))


def upcast_tree(tree: Tree) -> Tree:
    """Returns `tree` with its floating leaves in their compute dtype."""
    return jax.tree.map(lambda x: upcast(x) if trees.is_floating(x) else x, tree)


def downcast_saturating(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `x` in `dtype`. A finite value saturates where it would overflow."""
    if x.dtype == dtype:
        return x
    info = jnp.finfo(dtype)
    if info.max < jnp.finfo(x.dtype).max:
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, float(info.min), float(info.max)), x)
    return x.astype(dtype)


def make_scalar(value: Any, dtype: DTypeLike) -> jax.Array:
    """Returns `value` in a new array of `dtype`. A Python integer may exceed int32."""
    return jnp.array(float(value) if isinstance(value, int) else value, dtype)


def cast_like(scalars: Tree, template: jax.Array) -> Tree:
    """Returns `scalars`, which may be Python numbers, as arrays with the dtype of `template`."""
    return jax.tree.map(lambda x: jnp.asarray(x, template.dtype), scalars)


def cast_leaves_like(values: Any, template: Tree) -> list[jax.Array]:
    """Returns `values` in the dtypes of the floating leaves of `template`."""
    return optax.tree.cast_like(list(values), trees.get_float_leaves(template))


def compute_log_softmax(logits: jax.Array, temperature: ArrayLike) -> jax.Array:
    """Returns `log_softmax(logits / temperature)`, with −`MAX_LOGIT` in place of −∞."""
    is_finite = jnp.abs(logits) < MAX_LOGIT
    scaled = jnp.where(is_finite, logits, 0) / jnp.asarray(temperature, logits.dtype)
    return jax.nn.log_softmax(jnp.where(is_finite, scaled, jnp.sign(logits) * MAX_LOGIT))
