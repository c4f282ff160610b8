"""Noise for several independent Gaussians from one key, and its addition to their means."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import noise
from bayesopt_optax._util import dtypes, trees
from bayesopt_optax._util.trees import Leaves


@jax.jit
def draw_noise(
    key: jax.Array, templates: Sequence[Leaves], step: ArrayLike = 0, index: ArrayLike = 0
) -> list[Leaves]:
    """Returns standard normal noise like `templates`. `step` and `index` select other noise."""
    arrays = noise.generate_normal_like(key, jax.tree.leaves(templates), step, index)
    return optax.tree.cast_like(trees.unflatten_like(templates, arrays), templates)


@jax.jit
def apply_perturbation(means: Leaves, deltas: Leaves, scale: ArrayLike) -> Leaves:
    """Returns `means` + `scale` × `deltas`, in the dtypes of `means`."""

    def perturb_leaf(mean: jax.Array, delta: jax.Array) -> jax.Array:
        dtype = dtypes.get_compute_dtype(mean)
        sample = mean.astype(dtype) + jnp.asarray(scale, dtype) * delta.astype(dtype)
        if mean.dtype != dtype:
            # XLA may skip a cast's rounding in one consumer and not in another. It keeps this one.
            sample = jax.lax.reduce_precision(sample, 8, jnp.finfo(mean.dtype).nmant)
        return dtypes.downcast_saturating(sample, mean.dtype)

    return jax.tree.map(perturb_leaf, means, deltas)
