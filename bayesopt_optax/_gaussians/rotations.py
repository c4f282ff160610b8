"""Products of one array with a square matrix for each of some of its axes."""

import functools
import string
from collections import defaultdict
from collections.abc import Callable

import jax
import jax.numpy as jnp

from bayesopt_optax._compiler import decompositions
from bayesopt_optax._util import devices
from bayesopt_optax._util.trees import Tree

# For each axis, a matrix or None. Both the array and the matrices may have a scan's leading axis.
Matrices = tuple[jax.Array | None, ...]


def _make_subscripts(rank: int, axis: int) -> tuple[str, str]:
    """Returns `einsum` subscripts for an array, once with `y` and once with `z` at `axis`."""
    letters = string.ascii_uppercase[:rank]
    return "..." + letters.replace(letters[axis], "y"), "..." + letters.replace(letters[axis], "z")


@functools.partial(jax.jit, static_argnames="transpose")
def rotate_axes(matrices: Matrices, x: jax.Array, transpose: bool) -> jax.Array:
    """Returns `x` with each axis multiplied by its matrix, or by that matrix's transpose."""
    for axis, matrix in enumerate(matrices):
        if matrix is not None:
            operand, result = _make_subscripts(len(matrices), axis)
            subscripts = f"...{'yz' if transpose else 'zy'},{operand}->{result}"
            x = devices.einsum(subscripts, matrix, x, template=x)
    return x


@jax.jit
def compute_grams(templates: Matrices, x: jax.Array, y: jax.Array) -> Matrices:
    """Returns X Yᵀ, with `x` and `y` unfolded along each axis that has a matrix in `templates`."""

    def compute_gram(axis: int, template: jax.Array) -> jax.Array:
        subscripts = "{},{}->...yz".format(*_make_subscripts(len(templates), axis))
        return devices.einsum(subscripts, x, y, template=template)

    return tuple(None if q is None else compute_gram(axis, q) for axis, q in enumerate(templates))


@jax.jit
def compute_expected_grams(templates: Matrices, variances: jax.Array) -> Matrices:
    """Returns the mean of `compute_grams` for independent entries with these `variances`."""

    def compute_gram(axis: int, template: jax.Array) -> jax.Array:
        other_axes = tuple(i - len(templates) for i in range(len(templates)) if i != axis)
        diagonal = devices.replicate(variances.sum(other_axes))
        return jnp.vectorize(jnp.diag, signature="(n)->(n,n)")(diagonal).astype(template.dtype)

    return tuple(None if q is None else compute_gram(axis, q) for axis, q in enumerate(templates))


def compute_trace(matrix: jax.Array) -> jax.Array:
    """Returns the trace, in a shape that broadcasts against `matrix`."""
    return jnp.linalg.trace(matrix)[..., None, None]


@jax.jit
def normalize_trace(matrix: jax.Array) -> jax.Array:
    """Returns `matrix` over its trace, or zeros if the trace is zero or not finite."""
    trace = compute_trace(matrix)
    is_valid = jnp.isfinite(trace) & (trace > 0)
    return jnp.where(is_valid, matrix / jnp.where(is_valid, trace, 1), 0)


@jax.jit
def _compute_stacked_eigenvectors(matrix: jax.Array) -> jax.Array:
    vectors = decompositions.decompose(lambda x: jnp.linalg.eigh(x)[1][:, ::-1], matrix)
    is_valid = jnp.isfinite(vectors).all((-2, -1), keepdims=True) & (compute_trace(matrix) > 0)
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return jnp.where(is_valid, vectors, jnp.broadcast_to(identity, matrix.shape))


def compute_eigenvectors(matrices: Tree) -> Tree:
    """Returns each matrix's eigenvectors by descending eigenvalue, or I for an invalid matrix."""
    return map_by_size(_compute_stacked_eigenvectors, matrices)


def map_by_size(fn: Callable[..., jax.Array], *trees: Tree) -> Tree:
    """Returns `jax.tree.map(fn, *trees)` of square matrices, with one call for each size.

    `fn` gets a stack of matrices. An accelerator decomposes them at once, and it compiles once.
    """
    leaves, structure = jax.tree.flatten(trees[0])
    indices_by_type, results = defaultdict(list), {}
    for index, leaf in enumerate(leaves):
        indices_by_type[leaf.shape[-2:], leaf.dtype].append(index)
    for (shape, _), indices in indices_by_type.items():
        parts = [
            [tree[i].reshape(-1, *shape) for i in indices] for tree in map(jax.tree.leaves, trees)
        ]
        stacked = fn(*map(jnp.concatenate, parts))
        for index, part in zip(
            indices, jax.lax.split(stacked, list(map(len, parts[0]))), strict=True
        ):
            results[index] = part.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, [results[index] for index in range(len(leaves))])
