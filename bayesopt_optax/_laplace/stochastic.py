"""The diagonal and Kronecker curvatures, estimated from random gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._gaussians import rotations, sampling
from bayesopt_optax._gaussians.base import TrainableCovariance
from bayesopt_optax._gaussians.diagonal import DiagonalCovariance
from bayesopt_optax._gaussians.kronecker import KroneckerCovariance
from bayesopt_optax._laplace import subsample
from bayesopt_optax._laplace.batches import Batch
from bayesopt_optax._laplace.problem import (
    BATCH_SIZE,
    CurvatureEstimate,
    DataStatistics,
    LaplaceProblem,
    Spectrum,
)
from bayesopt_optax._util import checks, devices, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Tree
from bayesopt_optax.likelihoods import Gaussian, Likelihood

# A pass takes about this many random gradients at least, which leave 6% to 2% of noise in each σ.
# A larger model averages that out, so between the two, draws times weights stay at the third.
_MIN_DRAW_COUNT, _MAX_DRAW_COUNT, _DRAWS_TIMES_WEIGHTS = 128, 1024, 2**21


def _count_draws(problem: LaplaceProblem) -> int:
    return min(max(_DRAWS_TIMES_WEIGHTS // problem.weight_count, _MIN_DRAW_COUNT), _MAX_DRAW_COUNT)


def _draw_signs(key: jax.Array, outputs: Tree, index: Any) -> Tree:
    """Returns Rademacher noise like `outputs`."""
    leaves = jax.tree.leaves(outputs)
    (noise,) = sampling.draw_noise(key, [leaves], index)
    signs = [jnp.copysign(1.0, x) for x in map(devices.reshard_like, noise, leaves)]
    return trees.unflatten_like(outputs, signs)


def _sum_over_data(
    key: jax.Array,
    problem: LaplaceProblem,
    likelihood: Likelihood,
    fn: Callable[[Leaves], Tree],
    uses_running_noise: bool = False,
) -> tuple[Tree, DataStatistics]:
    """Returns the sum of `fn(u)` over random gradients u whose u uᵀ sum to the curvature.

    With `uses_running_noise`, the residuals so far set the noise of each output.
    """

    def accumulate(
        totals: tuple[Tree, DataStatistics], batch: Batch, index: Any, weight: jax.Array
    ) -> Any:
        outputs, multiply = problem.make_ggn_sqrt_product(likelihood, batch)
        statistics = problem.accumulate_batch(likelihood, totals[1], batch, weight, outputs)
        signs = _draw_signs(key, outputs, index)
        if uses_running_noise:
            noise_std = jnp.sqrt(statistics.compute_mean_squared_error())
            signs /= Gaussian(noise_std).mean_and_noise(signs)[1]
        sums = jax.tree.map(
            lambda total, x: total + weight.astype(x.dtype) * x, totals[0], fn(multiply(signs))
        )
        return sums, statistics

    weights = list(problem.weights.values())
    zeros = jaxpr_cache.trace_and_run(
        lambda: optax.tree.zeros_like(fn(dtypes.upcast_tree(weights)))
    )
    initial = zeros, problem.init_statistics()
    batch_size = problem.data.choose_batch_size(BATCH_SIZE, _count_draws(problem))
    sums, statistics = problem.data.reduce(accumulate, initial, batch_size, _count_draws(problem))
    return sums, statistics.check(problem.likelihood)


def _add_prior_blocks(
    key: jax.Array, problem: LaplaceProblem, total: Tree, fn: Callable[[Leaves], Tree]
) -> Tree:
    """Returns `total` plus the mean of `fn(u)`, for u whose covariance is the prior's blocks."""
    if not problem.prior.get_blocks():
        return total
    draw_count, template = _count_draws(problem), list(problem.make_unit_precision().values())

    def add_draw(index: jax.Array, total: Tree) -> Tree:
        (noise,) = sampling.draw_noise(key, [template], index, 1)
        return jax.tree.map(
            lambda a, b: a + b / draw_count, total, fn(problem.prior.apply_block_root(noise))
        )

    return optax.tree.add(
        total, jax.lax.fori_loop(0, draw_count, add_draw, optax.tree.zeros_like(total))
    )


def _estimate_in_basis(
    key: jax.Array, problem: LaplaceProblem, likelihood: Likelihood, basis: TrainableCovariance
) -> CurvatureEstimate:
    """Returns the curvature's diagonal in `basis`, from one pass."""

    def compute_squares(gradient: Leaves) -> Leaves:
        return [x * x for x in basis.apply_basis_transpose(gradient)]

    needs_subsample = subsample.is_needed(problem)
    problem.data.check_pass_count(1 + needs_subsample)
    diagonal, statistics = _sum_over_data(key, problem, likelihood, compute_squares)
    examples = subsample.select_examples(problem) if needs_subsample else None

    def compute_spectrum() -> Spectrum:
        precision = basis.precision
        if problem.prior.terms:
            precision = basis.apply_basis_transpose(
                problem.prior.get_uncorrelated_curvature(precision), squared=True
            )
        precision = _add_prior_blocks(key, problem, precision, compute_squares)
        factors, eigenvalues = basis.get_inference_factors(), optax.tree.div(diagonal, precision)
        if examples is None:
            return Spectrum(precision, factors, eigenvalues)
        noise_eigenvalues = subsample.estimate_eigenvalues(key, problem, likelihood, examples)
        return Spectrum(precision, factors, eigenvalues, noise_eigenvalues=(noise_eigenvalues,))

    return CurvatureEstimate(compute_spectrum, statistics, likelihood)


def estimate_diagonal(key: jax.Array, problem: LaplaceProblem) -> CurvatureEstimate:
    """Returns the Gauss–Newton matrix's diagonal."""
    key, _ = jax.random.split(checks.check_key(key))
    basis = DiagonalCovariance.init(problem.make_unit_precision())
    return _estimate_in_basis(key, problem, problem.estimate_relative_noise(), basis)


def estimate_kronecker(key: jax.Array, problem: LaplaceProblem) -> CurvatureEstimate:
    """Returns each layer's eigenbasis from one pass, and the diagonal in it from a second."""
    problem.data.check_pass_count(2)
    key, basis_key = jax.random.split(checks.check_key(key))
    identity = KroneckerCovariance.init(problem.make_unit_precision())
    grams, statistics = _sum_over_data(
        basis_key,
        problem,
        problem.resolve_likelihood(),
        identity.compute_grams,
        problem.should_estimate_noise,
    )

    def compute_bases() -> Tree:
        total = _add_prior_blocks(basis_key, problem, grams, identity.compute_grams)
        return rotations.compute_eigenvectors(total)

    basis = identity.replace_factors(jaxpr_cache.trace_and_run(compute_bases))
    return _estimate_in_basis(key, problem, problem.resolve_likelihood(statistics), basis)
