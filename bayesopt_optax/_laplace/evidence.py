"""The prior's precision δ and the noise's variance v that maximize the evidence.

With the Gauss–Newton eigenvalues λ at v = 1, the squared weights W and the squared residuals R of N
targets, the log evidence is, up to a constant,

    −½ (N log v + R / v + δ W + Σ log(1 + λ / (v δ)))

It is concave in log δ and log v. At its peak δ W = γ and R / v = N − γ, where γ = Σ λ / (λ + v δ)
is the effective number of parameters (MacKay, "Bayesian Interpolation", 1992).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bayesopt_optax._laplace.problem import DataStatistics, LaplaceProblem
from bayesopt_optax._util.trees import Leaves
from bayesopt_optax.likelihoods import Likelihood

# log(v δ) is searched by bisection within ± this radius, which float32 can exponentiate.
_SEARCH_RADIUS, _BISECTION_STEPS = 60.0, 26
# Weights that are all 0 would give an infinite δ.
_MIN_WEIGHT_SQ_NORM = 1e-12


def _sum_over_eigenvalues(
    fn: Callable[[jax.Array], jax.Array], eigenvalues: Leaves, dtype: Any
) -> jax.Array:
    return jnp.stack([fn(x.astype(dtype)).sum() for x in eigenvalues]).sum()


def count_effective_parameters(eigenvalues: Leaves, product: jax.Array) -> jax.Array:
    """Returns γ, given the `product` v δ."""
    return _sum_over_eigenvalues(lambda x: x / (x + product), eigenvalues, product.dtype)


def maximize_evidence(
    eigenvalues: Leaves,
    weight_sq_norm: jax.Array,
    precision: Any,
    residual_sum_squares: Any,
    target_count: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns δ and v. δ is `precision` unless that is None, and v is 1 without residuals."""
    weight_sq_norm = jnp.maximum(weight_sq_norm, _MIN_WEIGHT_SQ_NORM)

    def split_product(product: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the best δ and v for a given `product` v δ."""
        if residual_sum_squares is None:
            return product, jnp.ones_like(product)
        if precision is not None:
            return precision, product / precision
        variance = (residual_sum_squares + product * weight_sq_norm) / target_count
        return product / variance, variance

    def bisect(step: jax.Array, log_product: jax.Array) -> jax.Array:
        product = jnp.exp(log_product)
        gamma = count_effective_parameters(eigenvalues, product)
        delta, variance = split_product(product)
        if precision is None:
            excess = delta * weight_sq_norm - gamma
        else:
            excess = target_count - gamma - residual_sum_squares / variance
        return log_product - jnp.sign(excess) * _SEARCH_RADIUS * 0.5 ** (step + 1).astype(
            product.dtype
        )

    if precision is not None and residual_sum_squares is None:
        return precision, jnp.ones_like(precision)
    log_product = jax.lax.fori_loop(0, _BISECTION_STEPS, bisect, jnp.zeros_like(weight_sq_norm))
    return split_product(jnp.exp(log_product))


def fit_hyperparameters(
    problem: LaplaceProblem, likelihood: Likelihood, statistics: DataStatistics, eigenvalues: Leaves
) -> tuple[jax.Array, jax.Array]:
    """Returns δ, and the factor v on the noise variance of `likelihood`, where they are unknown."""
    residual_sum_squares = None
    if problem.should_estimate_noise:
        mean_squares = (
            statistics.compute_mean_squared_error() / problem.get_noise_unit(likelihood) ** 2
        )
        residual_sum_squares = jnp.sum(statistics.target_count * mean_squares)
    return maximize_evidence(
        eigenvalues,
        problem.compute_weight_sq_norm(),
        problem.prior_precision,
        residual_sum_squares,
        statistics.target_count.sum(),
    )


def compute_log_occam_factor(
    eigenvalues: Leaves, weight_sq_norm: jax.Array, precision: jax.Array, variance: jax.Array
) -> jax.Array:
    """Returns the log evidence less the log-likelihood."""
    log_det = _sum_over_eigenvalues(
        lambda x: jnp.log1p(x / variance / precision), eigenvalues, weight_sq_norm.dtype
    )
    return -(precision * weight_sq_norm + log_det) / 2
