"""Loops over samples, in memory that does not grow with their number."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._util import trees
from bayesopt_optax._util.trees import Tree


class OutputSamples(Protocol):
    """Equally weighted outputs of a function, by their index."""

    @property
    def sample_count(self) -> int:
        """The number of samples."""

    @property
    def chunk_size(self) -> int:
        """The number of samples that are evaluated at once."""

    def evaluate_sample(self, index: jax.Array) -> Tree:
        """Returns the outputs of sample `index`, in float32 or wider."""


class Moments(NamedTuple):
    """The result of `predict`.

    Attributes:
        mean: The mean over the posterior, a tree like the function's output.
        variance: Its variance, or an unbiased estimate of it. One sample gives NaN.
    """

    mean: Tree
    variance: Tree


def stack_samples(samples: OutputSamples, fn: Callable[[jax.Array], Tree]) -> Tree:
    """Returns `fn(index)` for every index of `samples`, stacked."""
    # A batch of one would turn matrix products into slower batched ones.
    batch_size = samples.chunk_size if samples.chunk_size > 1 else None
    return jax.lax.map(fn, jnp.arange(samples.sample_count), batch_size=batch_size)


def reduce_samples(
    samples: OutputSamples,
    fn: Callable[[jax.Array], Tree],
    accumulate: Callable[..., Any],
    initial: Any,
) -> Any:
    """Returns the result of `total = accumulate(total, fn(index), index)` over all `samples`."""
    count, chunk_size = samples.sample_count, samples.chunk_size
    if chunk_size == 1:
        return jax.lax.fori_loop(0, count, lambda i, total: accumulate(total, fn(i), i), initial)

    def add_sample(total: Any, item: tuple[jax.Array, Tree]) -> tuple[Any, None]:
        index, outputs = item
        return optax.tree.where(index < count, accumulate(total, outputs, index), total), None

    def add_chunk(chunk_index: jax.Array, total: Any) -> Any:
        indices = chunk_index * chunk_size + jnp.arange(chunk_size)
        outputs = jax.vmap(fn)(jnp.minimum(indices, count - 1))
        return jax.lax.scan(add_sample, total, (indices, outputs))[0]

    return jax.lax.fori_loop(0, -(-count // chunk_size), add_chunk, initial)


class _RunningMoments(NamedTuple):
    """Welford's sums over all samples and within a mixture's members, and non-finite values."""

    mean: jax.Array
    sum_squares: jax.Array
    member_mean: jax.Array
    member_sum_squares: jax.Array
    nonfinite_sum: jax.Array
    nonfinite_count: jax.Array


def _update_welford(
    mean: jax.Array, sum_squares: jax.Array, x: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    new_mean = jnp.where(count == 1, x, mean + (x - mean) / count.astype(x.dtype))
    return new_mean, sum_squares + (x - mean) * (x - new_mean)


def _finalize_moments(total: _RunningMoments, count: int, member_count: int) -> Moments:
    if count > member_count:  # Estimating the mean loses only variance within members.
        variance = (total.sum_squares + total.member_sum_squares / (count - member_count)) / count
    else:
        variance = total.sum_squares / (count - 1) if count > 1 else jnp.nan + total.sum_squares
    is_finite = total.nonfinite_count == 0
    is_constant = (total.nonfinite_count == count) & ~jnp.isnan(total.nonfinite_sum)
    nonfinite_variance = jnp.where(is_constant, 0, jnp.abs(total.nonfinite_sum))
    return Moments(
        jnp.where(is_finite, total.mean, total.nonfinite_sum),
        jnp.where(is_finite, variance, nonfinite_variance),
    )


def compute_sample_moments(
    samples: OutputSamples, member_count: int, fn: Callable[[jax.Array], Tree]
) -> Moments:
    """Returns the moments of `fn(index)` over `samples`, which come member by member."""
    samples_per_member = samples.sample_count // member_count

    def accumulate(totals: list[_RunningMoments], outputs: Tree, index: jax.Array) -> Any:
        def add_value(total: _RunningMoments, x: jax.Array) -> _RunningMoments:
            is_finite = jnp.isfinite(x)
            finite, member_index = jnp.where(is_finite, x, 0), index % samples_per_member
            return _RunningMoments(
                *_update_welford(total.mean, total.sum_squares, finite, index + 1),
                *_update_welford(
                    total.member_mean, total.member_sum_squares, finite, member_index + 1
                ),
                total.nonfinite_sum + jax.lax.stop_gradient(jnp.where(is_finite, 0, x)),
                total.nonfinite_count + (~is_finite).astype(x.dtype),
            )

        return list(map(add_value, totals, jax.tree.leaves(outputs)))

    template = fn(jnp.int32(0))  # Only its types are used, so it is never computed.
    initial = [_RunningMoments(*[jnp.zeros_like(x)] * 6) for x in jax.tree.leaves(template)]
    totals = reduce_samples(samples, fn, accumulate, initial)
    results = [_finalize_moments(total, samples.sample_count, member_count) for total in totals]
    return Moments(
        mean=trees.unflatten_like(template, [result.mean for result in results]),
        variance=trees.unflatten_like(template, [result.variance for result in results]),
    )


def pool_members(means: Tree, variances: Tree) -> Moments:
    """Returns the moments of a mixture, given those of its stacked members."""
    variance = jax.tree.map(
        lambda m, v: v.mean(0) + (m.var(0) if len(m) > 1 else 0), means, variances
    )
    return Moments(jax.tree.map(lambda m: m.mean(0), means), variance)
