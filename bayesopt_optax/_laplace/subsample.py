"""Eigenvalues across all layers from a subsample, to estimate the noise with.

A diagonal or Kronecker curvature ignores the correlations between layers. It overstates the
effective number of parameters several times, and with it the noise.
"""

import jax
import jax.numpy as jnp

from bayesopt_optax._compiler import decompositions
from bayesopt_optax._gaussians import sampling
from bayesopt_optax._gaussians.full import flatten_leaves
from bayesopt_optax._laplace import jacobians
from bayesopt_optax._laplace.batches import Batch
from bayesopt_optax._laplace.problem import LaplaceProblem
from bayesopt_optax._util import linalg
from bayesopt_optax.likelihoods import Likelihood

# The subsample's Jacobian has at most this many rows, and is projected to this many columns.
_MAX_ROW_COUNT, _MAX_COLUMN_COUNT = 2048, 8192
# With this many targets for each weight, no error in the parameter count moves the noise by 1%.
_SUFFICIENT_ROWS_PER_WEIGHT = 50
# The largest number of entries of the Jacobian that are computed at once.
_MAX_CHUNK_SIZE = 2**23


def is_needed(problem: LaplaceProblem) -> bool:
    """Returns whether the noise is unknown, and depends on the effective number of parameters."""
    has_few_rows = problem.row_count < _SUFFICIENT_ROWS_PER_WEIGHT * problem.weight_count
    return problem.should_estimate_noise and has_few_rows


def estimate_eigenvalues(
    key: jax.Array, problem: LaplaceProblem, likelihood: Likelihood, examples: Batch
) -> jax.Array:
    """Returns the Gauss–Newton eigenvalues over the prior, if all the data were like `examples`."""
    output_count = problem.outputs_per_example
    draw_count = min(output_count, _MAX_ROW_COUNT // examples.row_count)
    directions = jacobians.draw_directions(key, problem, examples, draw_count, 0)
    if draw_count == output_count:
        directions = jnp.broadcast_to(jnp.eye(output_count, dtype=problem.dtype), directions.shape)
    templates = list(problem.make_unit_precision().values())
    prior_diagonal = flatten_leaves(problem.prior.compute_diagonal(templates), problem.dtype)
    ((noise,),) = sampling.draw_noise(key, [[prior_diagonal]], 0, 2)
    signed_scale = jnp.copysign(jax.lax.rsqrt(prior_diagonal), noise)
    column_count = min(problem.weight_count, _MAX_COLUMN_COUNT)

    def compute_projected_rows(inputs: tuple[Batch, jax.Array]) -> jax.Array:
        rows = jacobians.compute_example_rows(problem, likelihood, *inputs) * signed_scale[None]
        padded = jnp.pad(rows, [(0, 0), (0, -problem.weight_count % column_count)])
        return padded.reshape(draw_count, -1, column_count).sum(1)

    chunk_size = max(_MAX_CHUNK_SIZE // (draw_count * problem.weight_count), 1)
    rows = jax.lax.map(compute_projected_rows, (examples, directions), batch_size=chunk_size)
    rows = rows.reshape(-1, column_count)
    gram = linalg.matmul(rows, rows.T) if len(rows) < column_count else linalg.matmul(rows.T, rows)
    eigenvalues = decompositions.decompose(jnp.linalg.eigvalsh, gram)
    is_resolved = eigenvalues > jnp.finfo(problem.dtype).eps * eigenvalues[-1]
    return jnp.where(is_resolved, eigenvalues, 0) * problem.data.example_count / examples.row_count


def select_examples(problem: LaplaceProblem) -> Batch:
    """Returns the subsample, from one pass without the model."""
    return problem.data.take_subsample(_MAX_ROW_COUNT)
