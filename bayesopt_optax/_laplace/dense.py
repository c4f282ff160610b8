"""The Gauss–Newton matrix over all pairs of weights, as a triangular root.

In float32, the matrix itself would lose all eigenvalues below 10⁻⁷ of the largest, which set the
uncertainty far from the data.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from bayesopt_optax._compiler import decompositions
from bayesopt_optax._gaussians.full import FullCovariance
from bayesopt_optax._laplace import jacobians
from bayesopt_optax._laplace.batches import Batch
from bayesopt_optax._laplace.problem import (
    BATCH_SIZE,
    CurvatureEstimate,
    DataStatistics,
    LaplaceProblem,
    Spectrum,
)
from bayesopt_optax._util import checks, linalg

# The largest number of entries in one batch's Jacobian.
_MAX_JACOBIAN_SIZE = 2**25
# A sketch with this many rows for each weight overstates σ by about 3% at most.
SKETCH_ROWS_PER_WEIGHT = 16
# The number of random directions among an example's outputs that enter a sketch.
_SKETCH_DRAW_COUNT = 2


def _triangularize(rows: jax.Array) -> jax.Array:
    return decompositions.decompose(lambda x: jnp.linalg.qr(x, mode="r"), rows)


def _compute_spectrum(problem: LaplaceProblem, rows: jax.Array) -> Spectrum:
    """Returns the eigenpairs of `rows`ᵀ `rows`, relative to the prior."""
    identity, prior_root = FullCovariance.init(problem.make_unit_precision()), None
    root = rows if len(rows) == problem.weight_count else _triangularize(rows)
    if problem.prior.terms:
        cholesky = decompositions.decompose(
            jnp.linalg.cholesky, identity.compute_prior_matrix(problem.prior)
        )
        prior_root = jax.scipy.linalg.solve_triangular(cholesky, identity.basis, lower=True).T
    whitened = root if prior_root is None else linalg.matmul(root, prior_root)
    singular_values, vt = decompositions.decompose(lambda x: jnp.linalg.svd(x)[1:], whitened)
    basis = identity.replace_root(vt.T if prior_root is None else linalg.matmul(prior_root, vt.T))
    return Spectrum(basis.precision, basis.factors, identity.unflatten(singular_values**2))


def compute_full_ggn(key: jax.Array, problem: LaplaceProblem) -> CurvatureEstimate:
    """Returns the exact matrix. It uses no `key`."""
    size = problem.weight_count
    FullCovariance.check_size(size, problem.dtype)
    likelihood = problem.estimate_relative_noise()

    def accumulate(
        totals: tuple[jax.Array, DataStatistics], batch: Batch, _: Any, weight: Any
    ) -> Any:
        root = _triangularize(
            jnp.concatenate([totals[0], jacobians.compute_rows(problem, likelihood, batch)])
        )
        return root, problem.accumulate_batch(likelihood, totals[1], batch, weight)

    # Each decomposition also pays for the root so far, so a batch has more rows than that.
    row_count = min(max(4 * size, BATCH_SIZE), _MAX_JACOBIAN_SIZE // size)
    batch_size = problem.data.split_evenly(math.ceil(row_count / problem.outputs_per_example))
    initial = jnp.zeros((size, size), problem.dtype), problem.init_statistics()
    root, statistics = problem.data.reduce(accumulate, initial, batch_size)
    compute_spectrum = functools.partial(_compute_spectrum, problem, root)
    return CurvatureEstimate(compute_spectrum, statistics.check(problem.likelihood), likelihood)


def sketch_full_ggn(key: jax.Array, problem: LaplaceProblem) -> CurvatureEstimate:
    """Returns the matrix of a random sketch of the rows, whose cost is linear in the weights.

    The rows of successive batches are added with random signs. That is unbiased, and its relative
    error is the same in every direction. Neighboring examples, which may be alike, are never added.
    """
    checks.check_key(key)
    likelihood, row_count = (
        problem.estimate_relative_noise(),
        SKETCH_ROWS_PER_WEIGHT * problem.weight_count,
    )
    draw_count = max(
        min(_SKETCH_DRAW_COUNT, problem.outputs_per_example),
        math.ceil(row_count / problem.data.example_count),
    )
    batch_size = problem.data.round_batch_size(math.ceil(row_count / draw_count))

    def accumulate(
        totals: tuple[jax.Array, DataStatistics], batch: Batch, index: Any, weight: Any
    ) -> Any:
        directions = jacobians.draw_directions(key, problem, batch, draw_count, index)
        sketch = totals[0] + jacobians.compute_rows(problem, likelihood, batch, directions)
        return sketch, problem.accumulate_batch(likelihood, totals[1], batch, weight)

    initial = jnp.zeros((batch_size * draw_count, problem.weight_count), problem.dtype)
    sketch, statistics = problem.data.reduce(
        accumulate, (initial, problem.init_statistics()), batch_size
    )
    compute_spectrum = functools.partial(_compute_spectrum, problem, sketch)
    return CurvatureEstimate(compute_spectrum, statistics.check(problem.likelihood), likelihood)
