"""The leading right singular vectors of a matrix whose rows arrive in blocks.

Products over the weights run on the device. The small decompositions run in float64 on the host,
because the eigenvalues span more orders of magnitude than float32 resolves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesopt_optax._gaussians.base import LowRankUpdate
from bayesopt_optax._gaussians.low_rank import compute_reflector_coefficients
from bayesopt_optax._util import linalg

# New rows are nearly parallel to this many leading directions. Projecting those out first keeps the
# small eigenvalues in the Gram matrix.
_DEFLATED_RANK = 64
# Normalized rows whose Gram matrix has a smaller eigenvalue than this are linearly dependent.
_MIN_GRAM_EIGENVALUE = 1e-4


class Sketch(NamedTuple):
    """A lower bound on the Gram matrix of all rows so far.

    Attributes:
        rows: Orthogonal rows, by descending length.
        eigenvalues: Their squared lengths.
        omitted_trace: The sum of the eigenvalues that were discarded.
    """

    rows: jax.Array
    eigenvalues: jax.Array
    omitted_trace: jax.Array


class Eigendecomposition(NamedTuple):
    """The descending `eigenvalues` of a Gram matrix, and its `eigenvectors` as rows."""

    eigenvalues: jax.Array
    eigenvectors: jax.Array


def _call_on_host(fn: Callable[..., Any], shapes: list[tuple[int, ...]], *args: jax.Array) -> Any:
    """Returns the results of the NumPy function `fn`, in the dtype of `args`."""
    outputs = [jax.ShapeDtypeStruct(shape, args[0].dtype) for shape in shapes]

    def call(*arrays: jax.Array) -> list[np.ndarray]:
        inputs = [np.asarray(x, np.float64) for x in arrays]
        if not all(np.isfinite(x).all() for x in inputs):
            return [np.full(x.shape, np.nan, x.dtype) for x in outputs]
        return [x.astype(output.dtype) for x, output in zip(fn(*inputs), outputs, strict=True)]

    args = jax.lax.stop_gradient(args)
    results = jax.pure_callback(call, outputs, *args, vmap_method="sequential")
    mesh = jax.typeof(args[-1]).sharding.mesh
    if not (mesh.auto_axes or mesh.explicit_axes):
        return results
    # A callback's results are on one device, which no sharding over the mesh can express.
    replicate = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return replicate(results, jax.NamedSharding(mesh, jax.P()))


def init_sketch(weight_count: int, rank: int, dtype: Any) -> Sketch:
    """Returns the sketch of no rows."""
    return Sketch(
        jnp.zeros((rank, weight_count), dtype), jnp.zeros(rank, dtype), jnp.zeros((), dtype)
    )


def _decompose_deflated_gram(
    eigenvalues: np.ndarray, coefficients: np.ndarray, cross: np.ndarray, residual_gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenpairs for the rows [S; E + C S], given S Sᵀ, C, E Sᵀ and E Eᵀ."""
    deflated_rank = coefficients.shape[1]
    scaled = coefficients * eigenvalues[:deflated_rank]
    mixed = coefficients @ cross[:, :deflated_rank].T
    new_gram = residual_gram + mixed + mixed.T + scaled @ coefficients.T
    cross = cross + np.pad(scaled, [(0, 0), (0, len(eigenvalues) - deflated_rank)])
    values, vectors = np.linalg.eigh(np.block([[np.diag(eigenvalues), cross.T], [cross, new_gram]]))
    return np.maximum(values[::-1], 0), vectors[:, ::-1].T


@jax.jit
def decompose_stack(sketch: Sketch, rows: jax.Array) -> Eigendecomposition:
    """Returns the eigenpairs of the Gram matrix of the sketch's rows with `rows` below them."""
    leading, sq_norms = sketch.rows[:_DEFLATED_RANK], sketch.eigenvalues[:_DEFLATED_RANK]
    # Rows at the rounding level of the largest are not orthogonal, and must not be projected out.
    is_resolved = sq_norms > 1e-5 * sq_norms[:1].sum()
    coefficients = linalg.matmul(rows, leading.T) * jnp.where(is_resolved, 1 / sq_norms, 0)[None]
    residuals = rows - linalg.matmul(coefficients, leading)
    grams = linalg.matmul(residuals, sketch.rows.T), linalg.matmul(residuals, residuals.T)
    size = len(sketch.rows) + len(rows)
    shapes: list[tuple[int, ...]] = [(size,), (size, size)]
    return Eigendecomposition(
        *_call_on_host(_decompose_deflated_gram, shapes, sketch.eigenvalues, coefficients, *grams)
    )


@jax.jit(static_argnames="rank")
def merge_rows(
    sketch: Sketch, rows: jax.Array, decomposition: Eigendecomposition, rank: int
) -> Sketch:
    """Returns the sketch of `rank` that includes `rows`, given the result of `decompose_stack`."""
    old_weights, new_weights = jnp.split(decomposition.eigenvectors[:rank], [len(sketch.rows)], 1)
    return Sketch(
        rows=linalg.matmul(old_weights, sketch.rows) + linalg.matmul(new_weights, rows),
        eigenvalues=decomposition.eigenvalues[:rank],
        omitted_trace=sketch.omitted_trace + decomposition.eigenvalues[rank:].sum(),
    )


def _solve_subspace(
    gram: np.ndarray, leading_columns: np.ndarray, prior_core: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Returns the eigenvalues, the core, and the two terms of the reflector.

    Args:
        gram: The Gram matrix of the sketch's rows, followed by the prior's directions.
        leading_columns: The first r columns of those rows, for the result's rank r.
        prior_core: The root of the prior's precision along its directions.
    """
    rank, data_count = leading_columns.shape[1], len(gram) - len(prior_core)
    norms = np.sqrt(np.diag(gram))
    inverse_norms = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    values, vectors = np.linalg.eigh(inverse_norms[:, None] * gram * inverse_norms)
    values, vectors = values[-rank:], vectors[:, -rank:]
    is_independent = values > _MIN_GRAM_EIGENVALUE
    roots = np.sqrt(np.where(is_independent, values, 1))
    # The rows times `orthonormalizer` are an orthonormal basis U, in which they have `coordinates`.
    orthonormalizer = inverse_norms[:, None] * vectors / roots * is_independent
    coordinates = norms[:, None] * vectors * roots * is_independent
    data, directions = coordinates[:data_count], coordinates[data_count:]
    prior_root = np.eye(rank)
    if len(directions):
        projected = prior_core.T @ directions
        precision = np.eye(rank) - directions.T @ directions + projected.T @ projected
        values, vectors = np.linalg.eigh(precision)
        prior_root = vectors / np.sqrt(np.maximum(values, 1))
    whitened = data @ prior_root
    eigenvalues, eigenvectors = np.linalg.eigh(whitened.T @ whitened)
    leading = leading_columns.T @ orthonormalizer
    rotation, normalizer = compute_reflector_coefficients(leading, 1.0 * is_independent, np)
    core = -rotation @ prior_root @ eigenvectors[:, ::-1]
    return (
        np.maximum(eigenvalues[::-1], 0),
        core,
        (orthonormalizer @ normalizer).T,
        (rotation @ normalizer).T,
    )


@jax.jit
def compute_basis(rows: jax.Array, prior: LowRankUpdate) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the eigenvalues of a sketch's `rows` relative to `prior`, and the basis.

    The basis is the `reflector` and the `core` of `LowRankFactors`. It spans the rows and the
    prior's directions, and the prior's precision is 1 along each of its vectors.
    """
    stack = jnp.concatenate([rows, prior.directions])
    rank = min(stack.shape)
    shapes: list[tuple[int, ...]] = [(rank,), (rank, rank), (rank, len(stack)), (rank, rank)]
    eigenvalues, core, row_weights, leading = _call_on_host(
        _solve_subspace, shapes, linalg.matmul(stack, stack.T), stack[:, :rank], prior.core
    )
    return eigenvalues, linalg.matmul(row_weights, stack).at[:, :rank].add(leading), core
