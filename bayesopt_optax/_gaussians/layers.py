"""Infers from the parameters' names and shapes which leaves make up a layer.

A wrong inference loses only accuracy. The layout of stored Kronecker factors follows these rules,
so a change to them needs a checkpoint migration.
"""

import difflib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bayesopt_optax._util import devices, trees
from bayesopt_optax._util.trees import Leaves, Path

Shape = tuple[int, ...]
Name = tuple[str, ...]
# 1,024 inputs and a bias. A longer axis costs too much to rotate and to decompose.
MAX_AXIS_SIZE = 1025
# A convolution's inputs become one axis up to this size, or four times its outputs.
_MAX_MERGED_INPUT_SIZE = 512
# Linen's name for a scanned module, and those that users give to one.
_SCAN_NAME = re.compile(r"Scan\w+|(\w+_)?(layers|blocks|stack)")
# An attention's projections have the shapes of a scan if it has as many heads as inputs.
_ATTENTION_PROJECTIONS = ("query", "key", "value")


class Layer(NamedTuple):
    """One leaf, or a kernel with its bias as one more row, viewed as one array.

    Attributes:
        leaf_indices: The indices of the kernel and of any bias.
        scan_shape: The size of a scan's leading axis as a shape, or `()`.
        shape: The array's shape after that axis.
        input_axis: The axis, counted from the end, that the bias extends.
    """

    leaf_indices: tuple[int, ...]
    scan_shape: Shape
    shape: Shape
    input_axis: int = 0

    def join_leaves(self, leaves: Leaves) -> jax.Array:
        """Returns the layer's array, given all `leaves` of the model."""
        if len(self.leaf_indices) == 1:
            return leaves[self.leaf_indices[0]]
        shape = list(self.scan_shape + self.shape)
        shape[self.input_axis] = -1
        parts = [devices.replicate(leaves[i]).reshape(shape) for i in self.leaf_indices]
        return jnp.concatenate(parts, self.input_axis, parts[0].dtype)

    def split_array(self, array: jax.Array, templates: Leaves) -> Iterator[tuple[int, jax.Array]]:
        """Yields the index and the value of each leaf in `array`. It inverts `join_leaves`."""
        if len(self.leaf_indices) == 1:
            yield self.leaf_indices[0], array
            return
        parts = jnp.split(array, [self.shape[self.input_axis] - 1], self.input_axis)
        for i, part in zip(self.leaf_indices, parts, strict=True):
            leaf = part.reshape(templates[i].shape).astype(templates[i].dtype)
            yield i, devices.reshard_like(leaf, templates[i])


def _get_name(path: Path) -> Name:
    """Returns `path` as strings, without the box that NNX or Linen puts around a leaf."""
    is_boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
    return tuple(trees.format_path((key,)) for key in (path[:-1] if is_boxed else path)) or ("",)


def _is_bias(name: Name) -> bool:
    return name[-1].lower().startswith("b")


def _squeeze_biases(names: list[Name], shapes: tuple[Shape, ...]) -> list[Shape]:
    """Returns `shapes` without a bias's axes of size 1: Equinox's trailing ones, or a row's."""
    parents_of_tensors = {n[:-1] for n, shape in zip(names, shapes, strict=True) if len(shape) > 2}

    def squeeze_shape(name: Name, shape: Shape) -> Shape:
        if name[-1] == "bias" and (*name[:-1], "weight") in names:
            while shape[1:] and shape[-1] == 1:
                shape = shape[:-1]
        is_row = _is_bias(name) and shape[:-1] == (1,) and name[:-1] not in parents_of_tensors
        return shape[1:] if is_row else shape

    return list(map(squeeze_shape, names, shapes))


def _find_scanned_subtrees(leaves: list[tuple[Name, Shape]]) -> set[Name]:
    """Returns the subtrees whose leaves have different ranks above 1 and one leading axis.

    That is a kernel (L, in, out) beside a bias or a scale (L, out). Kernels alone look like
    convolutions, and need a scan's name.
    """
    subtrees = defaultdict(list)
    for name, shape in leaves:
        for depth in range(len(name)):
            subtrees[name[:depth]].append((name[depth], shape))

    def is_scanned(root: Name) -> bool:
        children, shapes = zip(*subtrees[root], strict=True)
        if len({shape[:1] for shape in shapes}) > 1 or "".join(root[-1:]) in _ATTENTION_PROJECTIONS:
            return False
        min_rank, max_rank = min(map(len, shapes)), max(map(len, shapes))
        is_named = root and _SCAN_NAME.fullmatch(root[-1]) and not any(map(str.isdigit, children))
        return 1 < min_rank < max_rank or bool(is_named and min_rank == 3)

    return set(filter(is_scanned, subtrees))


def _find_scanned_siblings(leaves: list[tuple[Name, Shape]]) -> set[tuple[Name, Shape]]:
    """Returns the parent and the leading axis of stacked biases in a dict with other layers."""
    ranks = defaultdict(list)
    for name, shape in leaves:
        ranks[name[:-1], shape[:1]].append(len(shape))
    return {
        (name[:-1], shape[:1])
        for name, shape in leaves
        if _is_bias(name) and name[-1] != "bias"
        if 1 < len(shape) < max(ranks[name[:-1], shape[:1]])
    }


@functools.lru_cache(maxsize=256)
def find_scan_depths(paths: tuple[Path, ...], shapes: tuple[Shape, ...]) -> list[int]:
    """Returns, for each leaf, the number of layers that are stacked in it for a scan, or 0."""
    names = list(map(_get_name, paths))
    leaves = list(zip(names, _squeeze_biases(names, shapes), strict=True))
    subtrees, siblings = _find_scanned_subtrees(leaves), _find_scanned_siblings(leaves)

    def is_stacked(name: Name, shape: Shape) -> bool:
        has_stacked_sibling = len(shape) > 1 and (name[:-1], shape[:1]) in siblings
        return has_stacked_sibling or trees.has_prefix(name, subtrees)

    return [shape[0] if is_stacked(name, shape) else 0 for name, shape in leaves]


def _join_shapes(
    kernel: Shape, bias: Shape, prefer_outputs_first: bool
) -> tuple[Shape, int] | None:
    """Returns the shape of a kernel with its bias and its input axis, or None if they differ."""
    input_rank = len(kernel) - len(bias)
    if input_rank < 1 or 0 in kernel:
        return None
    has_outputs_last = kernel[input_rank:] == bias
    has_outputs_first = kernel[: len(bias)] == bias and (
        prefer_outputs_first or not has_outputs_last
    )
    input_shape = kernel[len(bias) :] if has_outputs_first else kernel[:input_rank]
    input_size = math.prod(input_shape)
    can_merge_inputs = input_size == max(input_shape) or (
        bool(bias) and input_size <= max(_MAX_MERGED_INPUT_SIZE, 4 * math.prod(bias))
    )
    if input_size >= MAX_AXIS_SIZE or not can_merge_inputs:
        return None
    if has_outputs_first:
        return (*bias, input_size + 1), -1
    return ((input_size + 1, *bias), -1 - len(bias)) if has_outputs_last else None


def get_width(shape: Shape, shard_count: int = 1) -> float:
    """Returns the shorter side of the most square matrix that an array of `shape` reshapes to.

    That is the model's width for a dense layer, an attention projection, a convolution and an
    embedding alike, whichever axis holds the outputs. It is 1 for a vector.
    """
    splits = ((math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape)))
    return max(map(min, splits), default=1) * (shard_count**0.5 if len(shape) > 1 else 1)


def make_leaf_layers(shapes: tuple[Shape, ...]) -> list[Layer]:
    """Returns one layer for each leaf."""
    return [Layer((i,), (), shape) for i, shape in enumerate(shapes)]


@functools.lru_cache(maxsize=256)
def find_layers(paths: tuple[Path, ...], shapes: tuple[Shape, ...]) -> list[Layer]:
    """Returns the layers of a model. A bias joins the matching sibling with the closest name."""
    names, siblings = list(map(_get_name, paths)), defaultdict(list)
    scan_shapes = [(depth,) if depth else () for depth in find_scan_depths(paths, shapes)]
    squeezed = _squeeze_biases(names, shapes)
    layer_shapes = [shape[len(scan_shapes[i]) :] for i, shape in enumerate(squeezed)]
    for i, name in enumerate(names):
        siblings[name[:-1]].append(i)
    unassigned, layers = set(range(len(paths))), []

    def iter_candidates(bias: int) -> Iterator[tuple[float, int, Layer]]:
        for kernel in siblings[names[bias][:-1]]:
            # Equinox's `weight` has its outputs first, which only the name tells of a square one.
            is_equinox = names[kernel][-1] == "weight"
            joined = _join_shapes(layer_shapes[kernel], layer_shapes[bias], is_equinox)
            has_same_depth = math.prod(scan_shapes[kernel]) == math.prod(scan_shapes[bias])
            if joined and has_same_depth and {kernel, bias} <= unassigned:
                matcher = difflib.SequenceMatcher(a=names[kernel][-1], b=names[bias][-1])
                similarity = 0 if names[bias][-1].isdigit() else matcher.ratio()
                layer = Layer((kernel, bias), scan_shapes[kernel], *joined)
                yield -similarity, abs(kernel - bias), layer

    for bias in sorted(unassigned, key=lambda i: (not _is_bias(names[i]), len(layer_shapes[i]), i)):
        if best := min(iter_candidates(bias), default=None):
            layers.append(best[-1])
            unassigned -= set(best[-1].leaf_indices)
    layers += [Layer((i,), scan_shapes[i], shapes[i][len(scan_shapes[i]) :]) for i in unassigned]
    return sorted(layers)
