"""Standard normal noise for many arrays at once, as one element-wise expression.

The bits are a keyed hash of each value's index, under a key drawn from the caller's. On a CPU,
`jax.random` runs its cipher as a loop over whole arrays, whereas these few operations fuse with
their consumer into one pass with no temporaries. A value depends only on the key and its index,
so the backend, `jit`, sharding and `vmap` do not change it. With `jax.random.normal`, an IVON step
on an MLP takes 1.8 to 2.4 times as long.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import fusion
from bayesopt_optax._util import devices

# Smaller arrays share one draw, which saves a third of a deep MLP's compile time.
_MIN_UNPOOLED_SIZE = 2**16
_COUNTER_RANGE = 2**32
# The shifts and multipliers of Wellons's `triple32`, in which each bit flips every other evenly.
_SHIFTS = (17, 11, 15, 14)
_MULTIPLIERS = np.array([0xED5AD4BB, 0xAC4C1B51, 0x31848BAB], np.uint32)

# A minimax fit of √2 erfinv(x) / x in (1 − x²)^¼, lowest order first, within 2e-4 relative.
_NUMERATOR = (7.31555129, 1077.77372, 9486.36324, -6327.50356, 1576.52725)
_DENOMINATOR = (1.0, 197.537099, 2783.70899, 1662.5567)


def _hash_word(x: jax.Array, salt: ArrayLike = 0) -> jax.Array:
    x = (x ^ x >> _SHIFTS[0]) * _MULTIPLIERS[0] + salt
    x = (x ^ x >> _SHIFTS[1]) * _MULTIPLIERS[1]
    x = (x ^ x >> _SHIFTS[2]) * _MULTIPLIERS[2]
    return x ^ x >> _SHIFTS[3]


def generate_bits(key: jax.Array, high_word: jax.Array, *low_word_terms: jax.Array) -> jax.Array:
    """Returns 32 bits for the counter (`high_word`, sum of `low_word_terms`).

    The two words of `key` and `high_word` select a permutation of the low word.
    """
    offset = _hash_word(key[0], _hash_word(key[1], _hash_word(high_word)))
    # Summed in this order, no array of indices can be hoisted out of a loop and stored.
    return _hash_word(sum(low_word_terms, offset), _hash_word(key[1] + high_word, offset))


def _evaluate_polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    value = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        value = value * x + coefficient
    return value


def convert_bits_to_normal(bits: jax.Array) -> jax.Array:
    """Returns the normal quantile of 32 random `bits`, which is symmetric and reaches ±6.3."""
    signed = lax.bitcast_convert_type(bits | 1, jnp.int32).astype(jnp.float32)
    # The tail probability comes from the integer, so it keeps its resolution near 0.
    tail = jnp.abs(signed) * 2.0**-31
    root = fusion.force_fusion(jnp.sqrt(jnp.sqrt(tail * (2 - tail))))
    x = jnp.where(signed < 0, tail - 1, 1 - tail)
    # Ending in a division keeps XLA from duplicating the generator into each slice of a pool.
    return x * _evaluate_polynomial(_NUMERATOR, root) / _evaluate_polynomial(_DENOMINATOR, root)


def _count_high_word_axes(shape: tuple[int, ...]) -> int:
    """Returns how many leading axes count in the high word, so that the rest fit the low word."""
    return next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) < _COUNTER_RANGE)


@jax.jit
def _generate_array(key: jax.Array, stream: jax.Array, zeros: jax.Array) -> jax.Array:
    """Returns noise with the shape and sharding of `zeros`, from high words `stream` and up."""

    def compute_index_term(axis: int, end_axis: int) -> jax.Array:
        stride = np.uint32(math.prod(zeros.shape[axis + 1 : end_axis]))
        shape = [n if i == axis else 1 for i, n in enumerate(zeros.shape)]
        return stride * lax.broadcasted_iota(jnp.uint32, shape, axis)

    split = _count_high_word_axes(zeros.shape)
    high_word = sum((compute_index_term(axis, split) for axis in range(split)), stream)
    low_word_terms = (compute_index_term(axis, zeros.ndim) for axis in range(split, zeros.ndim))
    return convert_bits_to_normal(generate_bits(key, high_word, zeros, *low_word_terms))


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _slice_pool(
    pool: jax.Array, start: jax.Array, one: jax.Array, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Returns the array of `shape` at `start` in `pool`, and the start of the next one."""
    values = lax.dynamic_slice_in_dim(pool, start, math.prod(shape), allow_negative_indices=False)
    return values.reshape(shape), lax.div(start + math.prod(shape), one)


def _split_pool(pool: jax.Array, shapes: Sequence[tuple[int, ...]]) -> Iterator[jax.Array]:
    """Yields consecutive arrays of `shapes` from `pool`."""
    start, one = jnp.int32(0), jnp.int32(1)
    if fusion.is_cpu_backend():
        # Constant offsets make each kernel unique, and compilation a third slower.
        start, one = lax.optimization_barrier((start, one))
    for shape in shapes:
        values, start = _slice_pool(pool, start, one, shape)
        yield values


def generate_normal_like(
    key: jax.Array, leaves: Sequence[jax.Array], step: ArrayLike = 0, index: ArrayLike = 0
) -> list[jax.Array]:
    """Returns independent float32 standard normal arrays with the shapes of `leaves`.

    Each pair of integers `step` and `index` gives other noise for the same `key`.
    """
    salt = jnp.stack([jnp.asarray(x).astype(jnp.uint32) for x in (step, index)])

    @functools.cache
    def derive_hash_key(sharded_axes: frozenset[Hashable]) -> jax.Array:
        # Under `shard_map`, the shards of one array must not repeat each other's noise.
        shard_indices = [lax.axis_index(axis) for axis in sorted(sharded_axes, key=str)]
        shard_key = functools.reduce(jax.random.fold_in, shard_indices, key)
        return jax.random.bits(shard_key, (2,), jnp.uint32) ^ salt

    noise, pooled_indices, stream = {}, defaultdict(list), 0
    for i, leaf in enumerate(leaves):
        axes = devices.get_varying_axes(leaf) - devices.get_varying_axes(key)
        if leaf.size < _MIN_UNPOOLED_SIZE:
            pooled_indices[axes].append(i)
        else:
            zeros = jnp.zeros_like(leaf, jnp.uint32)
            values = _generate_array(derive_hash_key(axes), np.uint32(stream), zeros)
            noise[i] = fusion.force_fusion(values)
            stream += math.prod(leaf.shape[: _count_high_word_axes(leaf.shape)])
    for offset, (axes, indices) in enumerate(pooled_indices.items()):
        shapes = [leaves[i].shape for i in indices]
        zeros = jnp.zeros(sum(map(math.prod, shapes)), jnp.uint32)
        pool = _generate_array(derive_hash_key(axes), np.uint32(stream + offset), zeros)
        noise.update(zip(indices, _split_pool(pool, shapes), strict=True))
    return [noise[i] for i in range(len(leaves))]
