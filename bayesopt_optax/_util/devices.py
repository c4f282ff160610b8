"""Reductions and checks over the named axes of `shard_map`, `pmap` and `vmap`, and shardings.

Where a function takes `replicated`, that is a scalar of the optimizer's state. The axes along which
a value varies and `replicated` does not are those along which `shard_map` has split the weights.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from bayesopt_optax._util import dtypes, trees
from bayesopt_optax._util.trees import Tree

AxisName = Hashable | tuple[Hashable, ...] | None


def get_varying_axes(tree: Tree) -> frozenset[Hashable]:
    """Returns the `shard_map` axes along which a leaf may differ, if JAX tracks them."""
    axis_types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(axis_type.varying for axis_type in axis_types))


def mark_as_varying(tree: Tree, axis_name: AxisName) -> Tree:
    """Returns `tree` as each device's own, so that autodiff does not sum its gradients.

    Unlike `lax.pcast`, this accepts any kind of named axis, and leaves that vary already.
    """
    if axis_name is None:
        return tree
    varying_true = jax.lax.axis_index(axis_name) >= 0
    return jax.tree.map(lambda leaf: jnp.where(varying_true, leaf, leaf), tree)


def average_over_devices(tree: Tree, axis_name: AxisName) -> Tree:
    """Returns `tree` with each floating leaf averaged over `axis_name`, unless that is None."""
    if axis_name is None:
        return tree
    means = jax.lax.pmean(dtypes.upcast_tree(trees.get_float_leaves(tree)), axis_name)
    return trees.replace_float_leaves(tree, dtypes.cast_leaves_like(means, tree))


def all_over_devices(predicate: jax.Array, axis_name: AxisName) -> jax.Array:
    """Returns whether `predicate` is True on every device of `axis_name`."""
    if axis_name is None:
        return predicate
    return jax.lax.pmin(predicate.astype(jnp.int32), axis_name) == 1


def _get_sharded_axes(value: Tree, replicated: jax.Array) -> tuple[Hashable, ...]:
    return tuple(sorted(get_varying_axes(value) - get_varying_axes(replicated), key=str))


def all_over_shards(predicate: jax.Array, replicated: jax.Array) -> jax.Array:
    """Returns whether `predicate` is True on every shard."""
    return all_over_devices(predicate, _get_sharded_axes(predicate, replicated) or None)


def _reduce_each_over_shards(
    collective: Callable[..., Any], scalars: Iterable[jax.Array], replicated: jax.Array
) -> jax.Array:
    def reduce_scalar(scalar: jax.Array) -> jax.Array:
        axes = _get_sharded_axes(scalar, replicated)
        return (collective(scalar, axes) if axes else scalar).astype(replicated.dtype)

    return jnp.array(list(map(reduce_scalar, scalars)), replicated.dtype)


def sum_over_shards(scalars: Iterable[jax.Array], replicated: jax.Array) -> jax.Array:
    """Returns the sum of `scalars`, one for each leaf, over all leaves and shards."""
    return _reduce_each_over_shards(jax.lax.psum, scalars, replicated).sum()


def max_over_shards(leaves: Iterable[jax.Array], replicated: jax.Array) -> jax.Array:
    """Returns the largest entry of `leaves` over all shards, or 0. It has no gradient."""
    maxima = (jax.lax.stop_gradient(x).max(initial=0) for x in leaves)
    return _reduce_each_over_shards(jax.lax.pmax, maxima, replicated).max(initial=0)


def count_shards(leaf: jax.Array, replicated: jax.Array) -> int:
    """Returns the number of shards into which `shard_map` has split `leaf`."""
    return math.prod(map(jax.lax.axis_size, _get_sharded_axes(leaf, replicated)))


def get_global_size(leaves: Iterable[jax.Array], replicated: jax.Array) -> float:
    """Returns the number of entries in `leaves`, over all shards."""
    return float(sum(x.size * count_shards(x, replicated) for x in leaves))


def check_unsharded(leaves: list[jax.Array], replicated: jax.Array) -> None:
    """Raises if `shard_map` has split `leaves`, whose weights are to be correlated."""
    if axes := _get_sharded_axes(leaves, replicated):
        raise ValueError(
            f"`shard_map` splits the parameters along the axes {list(map(str, axes))}, but a "
            "correlated posterior needs whole leaves. Shard them under `jax.jit` in place of "
            '`shard_map`, or use `covariance="diagonal"`.'
        )


def _get_explicit_sharding(x: jax.Array) -> Any:
    """Returns the sharding in the type of `x` if its mesh has explicit axes, and else None."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def reshard_like(x: jax.Array, template: jax.Array) -> jax.Array:
    """Returns `x` with the explicit sharding of `template`, if that has one."""
    sharding = _get_explicit_sharding(template)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def replicate(x: jax.Array) -> jax.Array:
    """Returns `x` whole on every device, if it has an explicit sharding."""
    sharding = _get_explicit_sharding(x)
    return x if sharding is None else jax.sharding.reshard(x, sharding.update(spec=jax.P()))


def take_row(x: jax.Array, index: Any) -> jax.Array:
    """Returns `x[index]`, also if the leading axis has an explicit sharding."""
    sharding = _get_explicit_sharding(x)
    if sharding is not None:
        x = jax.sharding.reshard(x, sharding.update(spec=jax.P(None, *sharding.spec[1:])))
    return x[index]


def einsum(subscripts: str, *operands: jax.Array, template: jax.Array) -> jax.Array:
    """Returns `jnp.einsum` in full precision, with the explicit sharding of `template`."""
    sharding = _get_explicit_sharding(template)
    return jnp.einsum(subscripts, *operands, precision="highest", out_sharding=sharding)


def _get_tracked_axes(axis_name: AxisName) -> frozenset[Hashable]:
    """Returns the axes of `axis_name` along which JAX tracks which values vary."""
    return get_varying_axes(None if axis_name is None else jax.lax.axis_index(axis_name))


def resolve_axis_name(axis_name: AxisName) -> AxisName:
    """Returns `axis_name`, or None for `()`. Raises for other axes that JAX does not track."""
    if axis_name == ():
        return None
    mesh = jax.sharding.get_abstract_mesh()
    named = axis_name if isinstance(axis_name, (tuple, list)) else (axis_name,)
    unnamed = [axis for axis in mesh.manual_axes if axis not in named and mesh.shape[axis] > 1]
    if untracked := [str(axis) for axis in unnamed if not _get_tracked_axes(axis)]:
        raise ValueError(
            f"This runs on the axes {untracked} of `pmap`, or of `shard_map` with "
            "`check_vma=False`, where replicas of the weights would diverge and shards would "
            "share their noise. Pass data-parallel axes as `axis_name`, and `axis_name=()` if each "
            "device trains a model of its own. For sharded parameters, use `check_vma=True`."
        )
    return axis_name


def check_averaged_once(loss: jax.Array, weights: Tree, axis_name: AxisName) -> None:
    """Raises if the gradient of `loss` would be averaged over devices twice, or never."""
    if unaveraged := get_varying_axes(loss) - get_varying_axes(weights):
        raise ValueError(
            f"The loss differs along the axes {sorted(map(str, unaveraged))}, so its gradient "
            "would be summed over devices, and the Hessian too large by their number. Pass these "
            "axes as `axis_name`."
        )
    if averaged := _get_tracked_axes(axis_name) - get_varying_axes(loss):
        raise ValueError(
            f"The loss is already reduced over the axes {sorted(map(str, averaged))}, and "
            "`axis_name` would average its gradient again. Return each device's own mean, with no "
            "`pmean`."
        )


def check_unreduced(grads: Tree, sample: Tree, axis_name: AxisName) -> None:
    """Raises if `grads` were already reduced over devices."""
    reduced = (get_varying_axes(sample) | _get_tracked_axes(axis_name)) - get_varying_axes(grads)
    if reduced and jax.tree.leaves(grads):
        raise ValueError(
            f"`grads` is the same on every device of the axes {sorted(map(str, reduced))}, so it "
            "was already summed or averaged, and the Hessian would be off by the number of "
            "devices. Use `sampled_value_and_grad(..., axis_name=...)`. Otherwise differentiate at "
            "`jax.lax.pcast(sample, axis_name, to='varying')`, pass that local gradient with "
            "`axis_name`, and call `pmean` after `update_hessian`."
        )
