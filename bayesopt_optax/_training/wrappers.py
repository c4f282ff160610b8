"""Inspects the Optax wrappers and Equinox filters around an IVON state."""

from typing import Any

import jax
import optax

from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._util import trees
from bayesopt_optax._util.trees import Path, Tree


def _get_children(node: Any) -> list[Any]:
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    return [child for child in children if child is not node]


def _rejects_nonfinite_steps(node: Any) -> bool:
    if isinstance(node, optax.MultiStepsState):
        return bool(jax.tree.leaves(node.skip_state))
    return isinstance(node, optax.ApplyIfFiniteState)


def find_guarded_paths(
    node: Any, paths: frozenset[Path], guarded: frozenset[Path] = frozenset()
) -> list[frozenset[Path]]:
    """Returns, for each IVON state in `node`, the leaves that can make a wrapper drop its step.

    Args:
        node: An optimizer state, or a part of one.
        paths: The leaves whose gradients `node` is known to receive.
        guarded: The leaves that an enclosing wrapper, such as `apply_if_finite`, tests.
    """
    if isinstance(node, ScaleByIVONState):
        return [guarded]
    ivon_states = trees.find_nodes(node, ScaleByIVONState)
    if not ivon_states:
        return []
    if isinstance(node, optax.MaskedState):
        paths = frozenset(
            p for state in ivon_states for p in trees.get_float_leaves_by_path(state.hess)
        )
    if _rejects_nonfinite_steps(node):
        guarded |= paths
    return [x for child in _get_children(node) for x in find_guarded_paths(child, paths, guarded)]


def reset_accumulators(state: optax.OptState) -> optax.OptState:
    """Returns `state` with each `optax.MultiSteps` accumulator at 0 if a new update begins.

    Optax resets it by multiplying with 0, so one overflowing sample would leave it NaN permanently.
    """

    def reset(node: optax.MultiStepsState) -> optax.MultiStepsState:
        zeros = optax.tree.zeros_like(node.acc_grads)
        return node._replace(acc_grads=optax.tree.where(node.mini_step == 0, zeros, node.acc_grads))

    accumulators = trees.find_nodes(state, optax.MultiStepsState)
    return trees.replace_nodes(state, optax.MultiStepsState, map(reset, accumulators))


def _is_equinox_module(node: Any) -> bool:
    return any(cls.__module__.startswith("equinox.") for cls in type(node).__mro__)


def find_equinox_static_paths(params: Tree) -> set[Path]:
    """Returns the leaves of Equinox modules that are not inexact arrays, such as a dropout rate."""
    return {
        outer + inner
        for outer, module in jax.tree.leaves_with_path(params, is_leaf=_is_equinox_module)
        if _is_equinox_module(module)
        for inner, leaf in jax.tree.leaves_with_path(module)
        if trees.is_python_number(leaf) or not trees.is_floating(leaf)
    }


def find_filtered_paths(state: optax.OptState, params: Tree) -> set[Path]:
    """Returns the paths where `init` was given None, as by `equinox.filter`."""
    nodes = [
        item
        for ivon in trees.find_nodes(state, ScaleByIVONState)
        for item in trees.get_masked_nodes(ivon.hess).items()
    ]
    masked_paths = {path for path, node in nodes if node is not None}
    # A mask over a whole module hides which of its leaves were filtered.
    hidden_paths = {
        p for p in find_equinox_static_paths(params) if trees.has_prefix(p, masked_paths)
    }
    return hidden_paths | {path for path, node in nodes if node is None}


def _may_freeze(transform_state: Any) -> bool:
    """Returns whether a state looks like that of `optax.freeze`, or of a partition with it."""
    if isinstance(transform_state, optax.PartitionState):
        branches = transform_state.inner_states.values()
        return not trees.find_nodes(transform_state, ScaleByIVONState) and any(
            map(_may_freeze, branches)
        )
    return isinstance(transform_state, optax.MaskedState) and isinstance(
        transform_state.inner_state, optax.EmptyState
    )


def check_no_chained_freeze(node: Any) -> None:
    """Raises if a chain may freeze leaves that an IVON in it samples. Its state has no mask."""
    ivon_states = trees.find_nodes(node, ScaleByIVONState)
    if not ivon_states or isinstance(node, ScaleByIVONState):
        return
    if isinstance(node, optax.PartitionState):
        children = [branch.inner_state for branch in node.inner_states.values()]
    else:
        children = _get_children(node)
        if any(map(_may_freeze, children)) and not trees.find_nodes(ivon_states, optax.MaskedNode):
            raise ValueError(
                "IVON is chained with `optax.freeze`, or with a masked or partitioned "
                "transformation whose state looks the same, but it would still sample the frozen "
                "leaves. Put IVON inside `optax.selective_transform` or `optax.partition`. If that "
                "transformation freezes nothing, wrap it as `optax.chain(transformation)`."
            )
    for child in children:
        check_no_chained_freeze(child)
