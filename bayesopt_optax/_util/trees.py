"""Pytree leaves addressed by path, and errors for trees that do not match."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

Tree = Any
Path = tuple[Any, ...]
# The floating leaves of a tree like the parameters, in flattening order. It is a pytree too.
Leaves = list[jax.Array]
T = TypeVar("T")

_MISMATCH_REMEDY = (
    "Pass the state that `init` made from these parameters. For a stacked sweep, call this under "
    "`jax.vmap`; with `optax.lookahead`, pass `params.fast`; IVON cannot be used inside "
    "`optax.flatten`, which hides the parameters' structure."
)


def is_python_number(leaf: Any) -> bool:
    """Returns whether `leaf` is a plain number, which Equinox and others treat as static."""
    return type(leaf) in (bool, int, float, complex)


def is_numeric(leaf: Any) -> bool:
    """Returns whether `leaf` is an array, an abstract array or a Python number."""
    return is_python_number(leaf) or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))


def is_floating(leaf: Any) -> bool:
    """Returns whether `leaf` is real and inexact, so that it can be trained and perturbed."""
    return is_numeric(leaf) and jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.floating)


def is_masked_node(node: Any) -> bool:
    """Returns whether a state's `node` stands for parameters that its optimizer does not train."""
    return node is None or isinstance(node, optax.MaskedNode)


def format_path(path: Path) -> str:
    """Returns `path` in the form `Dense_0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/") or "<root>"


def has_prefix(path: Path, prefixes: Collection[Path]) -> bool:
    """Returns whether `path` is one of `prefixes` or lies below one."""
    return any(path[:depth] in prefixes for depth in range(len(path) + 1))


def get_leaves_by_path(tree: Tree) -> dict[Path, Any]:
    """Returns the leaves of `tree` by path, in flattening order."""
    return dict(jax.tree.leaves_with_path(tree))


def get_float_leaves_by_path(tree: Tree) -> dict[Path, jax.Array]:
    """Returns the floating leaves of `tree` by path, as arrays."""
    return {path: jnp.asarray(x) for path, x in jax.tree.leaves_with_path(tree) if is_floating(x)}


def get_masked_nodes(tree: Tree) -> dict[Path, Any]:
    """Returns the None and `optax.MaskedNode` nodes of `tree` by path."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_masked_node)
    return {path: node for path, node in nodes if is_masked_node(node)}


def get_float_leaves(tree: Tree) -> Leaves:
    """Returns the floating leaves of `tree` as arrays, in flattening order."""
    return [jnp.asarray(x) for x in jax.tree.leaves(tree) if is_floating(x)]


def replace_float_leaves(tree: Tree, values: Iterable[Any]) -> Tree:
    """Returns `tree` with `values` in place of its floating leaves."""
    remaining = iter(values)
    return jax.tree.map(lambda x: next(remaining) if is_floating(x) else x, tree)


def replace_leaves(tree: Tree, leaves: Mapping[Path, Any]) -> Tree:
    """Returns `tree` with `leaves` substituted at their paths."""
    return jax.tree.map_with_path(lambda path, old: leaves.get(path, old), tree)


def unflatten_like(template: Tree, leaves: Iterable[Any]) -> Tree:
    """Returns a tree with the structure of `template` that holds `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def find_nodes(tree: Tree, node_type: type[T] | tuple[type[T], ...]) -> list[T]:
    """Returns the outermost nodes of `node_type`, wherever they are in `tree`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, node_type))
    return [node for node in nodes if isinstance(node, node_type)]


def replace_nodes(tree: Tree, node_type: type[T], replacements: Iterable[T]) -> Tree:
    """Returns `tree` with `replacements` in place of `find_nodes(tree, node_type)`."""
    remaining = iter(replacements)
    return jax.tree.map(
        lambda node: next(remaining) if isinstance(node, node_type) else node,
        tree,
        is_leaf=lambda node: isinstance(node, node_type),
    )


def describe_leaf(leaves: Mapping[Path, Any], path: Path) -> str:
    """Returns the shape of the leaf at `path` as text, or that `leaves` has none."""
    return f"shape {np.shape(leaves[path])}" if path in leaves else "no such leaf"


def match_leaves(template: Tree, tree: Tree, argument_name: str) -> dict[Path, jax.Array]:
    """Returns the leaves of `tree` at the paths where `template` has a floating array.

    Args:
        template: A parameter-shaped tree from an optimizer state.
        tree: Parameters, gradients or a sample.
        argument_name: The name of `tree` in the caller's signature.

    Raises:
        ValueError: If the trees differ outside the masked nodes of `template`.
    """
    expected, actual = get_float_leaves_by_path(template), get_leaves_by_path(tree)
    nodes = dict(jax.tree.leaves_with_path(template, is_leaf=is_masked_node))
    untrained = nodes.keys() - expected.keys()
    mismatched = [p for p in expected if describe_leaf(expected, p) != describe_leaf(actual, p)]
    unexpected = [
        path
        for path, leaf in actual.items()
        if path not in expected and not has_prefix(path, untrained) and is_floating(leaf)
    ]
    if mismatched or unexpected:
        details = "; ".join(
            f"at '{format_path(path)}' the state has {describe_leaf(expected, path)} and "
            f"`{argument_name}` has {describe_leaf(actual, path)}"
            for path in mismatched[:1] + unexpected[:1]
        )
        raise ValueError(
            f"The optimizer state does not match `{argument_name}`: {details}. {_MISMATCH_REMEDY}"
        )
    return {path: jnp.asarray(actual[path]) for path in expected}
