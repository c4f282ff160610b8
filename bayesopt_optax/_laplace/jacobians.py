"""Rows of R J for each example, whose outer products sum to the Gauss–Newton matrix."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from bayesopt_optax._gaussians import sampling
from bayesopt_optax._gaussians.full import flatten_leaves
from bayesopt_optax._laplace.batches import Batch
from bayesopt_optax._laplace.problem import LaplaceProblem
from bayesopt_optax._util import devices
from bayesopt_optax.likelihoods import Likelihood


def compute_example_rows(
    problem: LaplaceProblem, likelihood: Likelihood, example: Batch, directions: jax.Array
) -> jax.Array:
    """Returns `directions` × R J for one `example`, given rows over its flattened outputs."""
    batch = jax.tree.map(lambda x: jnp.stack([x] * problem.min_batch_size), example)
    outputs, multiply = problem.make_ggn_sqrt_product(likelihood, batch)
    _, unflatten = ravel_pytree(jax.tree.map(lambda x: x[0], outputs))
    padding = problem.min_batch_size - 1

    def compute_row(direction: jax.Array) -> jax.Array:
        cotangents = jax.tree.map(
            lambda x: jnp.pad(x[None], [(0, padding)] + [(0, 0)] * x.ndim), unflatten(direction)
        )
        return flatten_leaves(multiply(cotangents), problem.dtype)

    return jax.vmap(compute_row)(directions)


def draw_directions(
    key: jax.Array, problem: LaplaceProblem, batch: Batch, draw_count: int, index: jax.Array | int
) -> jax.Array:
    """Returns `draw_count` rows of scaled signs for each example, with a mean Gram matrix of I."""
    shape = batch.row_count, draw_count, problem.count_outputs(batch)
    ((noise,),) = sampling.draw_noise(key, [[jnp.zeros(shape, problem.dtype)]], index)
    return jnp.copysign(draw_count**-0.5, noise)


def compute_rows(
    problem: LaplaceProblem,
    likelihood: Likelihood,
    batch: Batch,
    directions: jax.Array | None = None,
) -> jax.Array:
    """Returns the rows of all examples in `batch`: one for each output, or for its `directions`."""
    is_exact = directions is None
    if directions is None:
        directions = jnp.eye(problem.count_outputs(batch), dtype=problem.dtype)
    rows = jax.vmap(
        lambda example, x: compute_example_rows(problem, likelihood, example, x),
        (0, None if is_exact else 0),
    )(jax.tree.map(devices.replicate, batch), directions)
    return rows.reshape(-1, problem.weight_count)
