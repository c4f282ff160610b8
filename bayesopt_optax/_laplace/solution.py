"""From the curvature's spectrum to the posterior, its hyperparameters and the evidence."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bayesopt_optax._gaussians import registry
from bayesopt_optax._gaussians.blocks import CovarianceBlock
from bayesopt_optax._laplace import evidence
from bayesopt_optax._laplace.problem import CurvatureEstimate, DataStatistics, LaplaceProblem
from bayesopt_optax._util import checks
from bayesopt_optax._util.trees import Leaves, Tree

# With fewer residual degrees of freedom, intervals from the estimated noise are too narrow.
_MIN_DEGREES_OF_FREEDOM = 2


class Solution(NamedTuple):
    """The posterior's arrays, and the hyperparameters and the evidence that belong to them.

    Attributes:
        marginal_std: The standard deviation of each weight.
        block: The covariance.
        noise_std: The estimated noise, or 1.
        prior_precision: δ.
        log_evidence: The log evidence.
        degrees_of_freedom: The number of targets less the effective number of parameters.
        curvature_trace: The sum of the Gauss–Newton eigenvalues.
    """

    marginal_std: Leaves
    block: CovarianceBlock
    noise_std: jax.Array
    prior_precision: jax.Array
    log_evidence: jax.Array
    degrees_of_freedom: jax.Array
    curvature_trace: jax.Array


def _compute_gaussian_log_likelihood(statistics: DataStatistics, noise_std: jax.Array) -> jax.Array:
    log_normalizer = jnp.log(math.tau * noise_std**2)
    mean_sq_z = statistics.compute_mean_squared_error() / noise_std**2
    return -jnp.sum(statistics.target_count * (log_normalizer + mean_sq_z)) / 2


def solve_problem(
    problem: LaplaceProblem, estimate: CurvatureEstimate, template: Tree, validity: jax.Array
) -> Solution:
    """Returns the posterior over the leaves of `template`, at the evidence's maximum.

    `validity` is 1, or NaN to make the posterior NaN.
    """
    spectrum = estimate.compute_spectrum()
    statistics, likelihood = estimate.statistics, estimate.likelihood
    eigenvalues = [*spectrum.eigenvalues, *spectrum.omitted_eigenvalues]
    target_count = validity * statistics.target_count.sum()
    noise_eigenvalues = list(spectrum.noise_eigenvalues) or eigenvalues
    precision, variance = evidence.fit_hyperparameters(
        problem, likelihood, statistics, noise_eigenvalues
    )
    parameter_count = evidence.count_effective_parameters(noise_eigenvalues, precision * variance)
    weight_sq_norm = problem.compute_weight_sq_norm()
    if spectrum.noise_eigenvalues:
        scaled = [x / variance.astype(x.dtype) for x in eigenvalues]
        precision, _ = evidence.maximize_evidence(
            scaled, weight_sq_norm, problem.prior_precision, None, target_count
        )
    precision += 0 * target_count  # A count that is NaN marks invalid data under a trace.
    noise_std, log_likelihood = jnp.ones_like(variance), statistics.log_likelihood
    if problem.should_estimate_noise:
        noise_std = problem.get_noise_unit(likelihood) * jnp.sqrt(variance)
        log_likelihood = _compute_gaussian_log_likelihood(statistics, noise_std)
    total_precision = jax.tree.map(
        lambda prior, x: prior * (x / variance.astype(x.dtype) + precision.astype(x.dtype)),
        spectrum.prior_precision,
        spectrum.eigenvalues,
    )
    covariance = registry.make_covariance(template, total_precision, spectrum.factors)
    log_occam_factor = evidence.compute_log_occam_factor(
        eigenvalues, weight_sq_norm, precision, variance
    )
    return Solution(
        marginal_std=covariance.compute_marginal_std(),
        block=CovarianceBlock.from_covariance(
            template, jax.tree.map(jax.lax.rsqrt, total_precision), covariance
        ),
        noise_std=noise_std,
        prior_precision=precision,
        log_evidence=log_likelihood + log_occam_factor,
        degrees_of_freedom=target_count - parameter_count,
        curvature_trace=jnp.stack([x.sum().astype(problem.dtype) for x in eigenvalues]).sum(),
    )


def check_solution(problem: LaplaceProblem, solution: Solution) -> Solution:
    """Returns `solution`. If it is invalid, raises, or if traced gives a NaN noise and evidence."""
    factor = checks.check_values(
        jnp.ones((), problem.dtype),
        jnp.isfinite(solution.log_evidence),
        lambda: (
            "The curvature is not finite. Check the model's gradients for NaN, and that a `prior` "
            "has a positive precision for every weight."
        ),
    )
    factor = checks.check_values(
        factor,
        solution.curvature_trace > 0,
        lambda: (
            "The curvature is 0 for every weight, so the posterior would be the prior. Check that "
            "the outputs depend on `params`. If `log_prob` is piecewise linear, as for an absolute "
            "error, define `score` from the likelihood's Fisher information."
        ),
    )
    if problem.should_estimate_noise:
        factor = checks.check_values(
            factor,
            solution.degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM,
            lambda: (
                f"The model interpolates `data`, with {solution.degrees_of_freedom:.2g} degrees of "
                "freedom left, so the residuals do not measure the noise. Pass "
                "`Gaussian(noise_std)`, for example with the error on held-out data, or more data."
            ),
        )
    return solution._replace(
        log_evidence=factor * solution.log_evidence, noise_std=factor * solution.noise_std
    )
