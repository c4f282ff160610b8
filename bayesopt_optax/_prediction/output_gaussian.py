"""The Gaussian over a linearized function's outputs, and quadrature rules for it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from bayesopt_optax._compiler import decompositions
from bayesopt_optax._util import linalg

# The number of Jacobian products that are computed at once.
_CHUNK_SIZE = 32
# The trapezoid rule on this grid, in σ, is exact to rounding for a function that is smooth on a
# tenth of σ and grows no faster than exp(5 z).
_GRID = np.linspace(-10, 10, 641)
_LOG_WEIGHTS = -(_GRID**2) / 2 - np.log(np.exp(-(_GRID**2) / 2).sum())


def compute_covariance_blocks(
    linear_fn: Callable[[jax.Array], jax.Array], zeros: jax.Array, block_size: int
) -> jax.Array:
    """Returns the diagonal blocks of the covariance of `linear_fn(ε)`, for white ε like `zeros`.

    The result has shape (outputs / `block_size`, `block_size`, `block_size`). It takes one product
    for each input or for each output, whichever are fewer.
    """
    outputs, vjp_fn = jax.vjp(linear_fn, zeros)
    shape = len(outputs) // block_size, block_size, block_size

    def add_columns(total: jax.Array, indices: jax.Array) -> tuple[jax.Array, None]:
        columns = jax.vmap(linear_fn)(jax.nn.one_hot(indices, len(zeros), dtype=zeros.dtype))
        columns = columns.reshape(_CHUNK_SIZE, *shape[:2])
        return total + jnp.einsum("kri,krj->rij", columns, columns, precision="highest"), None

    def compute_covariance_row(index: jax.Array) -> jax.Array:
        (jacobian_row,) = vjp_fn(jax.nn.one_hot(index, len(outputs), dtype=outputs.dtype))
        if block_size == 1:
            return jnp.sum(jacobian_row * jacobian_row).astype(outputs.dtype)
        return linear_fn(jacobian_row).reshape(shape[:2])[index // block_size]

    if len(zeros) > len(outputs) > 0:
        rows = jax.lax.map(compute_covariance_row, jnp.arange(len(outputs)), batch_size=_CHUNK_SIZE)
        return rows.reshape(shape)
    indices = jnp.arange(math.ceil(len(zeros) / _CHUNK_SIZE) * _CHUNK_SIZE).reshape(-1, _CHUNK_SIZE)
    return jax.lax.scan(add_columns, jnp.zeros(shape, outputs.dtype), indices)[0]


def integrate_moments(
    fn: Callable[[jax.Array], jax.Array], mean: jax.Array, variance: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and the variance of an element-wise `fn` under N(`mean`, `variance`)."""
    std = jnp.sqrt(variance + jnp.finfo(variance.dtype).tiny)
    values = jax.vmap(lambda z: fn(mean + z * std))(jnp.asarray(_GRID, mean.dtype))
    log_weights = jnp.asarray(_LOG_WEIGHTS, values.dtype).reshape(-1, *[1] * mean.ndim)
    fn_mean = jnp.sum(jnp.exp(log_weights) * values, 0)
    return fn_mean, jnp.sum((jnp.exp(log_weights / 2) * (values - fn_mean[None])) ** 2, 0)


def integrate_log_density(
    log_prob: Callable[[jax.Array], jax.Array], means: jax.Array, variances: jax.Array
) -> jax.Array:
    """Returns the log mean of an element-wise likelihood, over stacked members' Gaussians.

    The likelihood of a large count is far narrower than σ, and an outlier's is far from the mean.
    So the grid first spans ±100σ, and is twice refined around the integrand's mass.
    """

    def integrate_member(moments: tuple[jax.Array, jax.Array]) -> jax.Array:
        mean, variance = moments
        std, spacing = jnp.sqrt(variance + jnp.finfo(mean.dtype).tiny), float(_GRID[1] - _GRID[0])
        grid = jnp.asarray(_GRID, mean.dtype).reshape(-1, *[1] * mean.ndim)
        scale = jnp.full_like(mean[None], 10)
        z = scale * grid
        compute_log_integrand = jax.vmap(lambda z: log_prob(mean + z * std) + norm.logpdf(z))
        for _ in range(2):
            log_integrand = jax.lax.stop_gradient(compute_log_integrand(z))
            weights = jax.nn.softmax(jnp.nan_to_num(log_integrand, nan=-jnp.inf), 0)
            z_mean = jnp.sum(weights * z, 0, keepdims=True)
            z_std = jnp.sqrt(jnp.sum(weights * (z - z_mean) ** 2, 0, keepdims=True))
            scale = jnp.minimum(2 * z_std + scale * spacing, 1)
            z = z_mean + scale * grid
        return jax.nn.logsumexp(compute_log_integrand(z) + jnp.log(scale * spacing), 0)

    return jax.nn.logmeanexp(jax.lax.map(integrate_member, (means, variances)), 0)


class QuadraturePoints(NamedTuple):
    """Fixed Sobol' points for each row of outputs, since a softmax's mean has no closed form.

    Attributes:
        means: Each member's outputs.
        roots: A matrix square root of each row's covariance.
        points: Standard normal points, in antithetic pairs.
    """

    means: jax.Array
    roots: jax.Array
    points: jax.Array

    @property
    def sample_count(self) -> int:
        return len(self.means) * len(self.points)

    @property
    def chunk_size(self) -> int:
        return 1

    def evaluate_sample(self, index: jax.Array) -> jax.Array:
        member, point = jnp.divmod(index, len(self.points))
        return self.means[member] + linalg.matmul(self.roots[member], self.points[point])


def make_quadrature_points(
    means: jax.Array, covariances: jax.Array, point_count: int
) -> QuadraturePoints:
    """Returns `point_count` points for each member, given the moments of each row of outputs."""
    from scipy import stats  # It would take a third of the time that importing the package does.

    row_size = means.shape[-1]
    eigenvalues, eigenvectors = decompositions.decompose(jnp.linalg.eigh, covariances)
    # Sobol' points are most even in their first coordinates, so those get the largest variances.
    roots = (eigenvectors * jnp.sqrt(jnp.maximum(eigenvalues, 0))[..., None, :])[..., ::-1]
    half = stats.norm.ppf(stats.qmc.Sobol(row_size, seed=0).random(point_count // 2))
    points = np.concatenate([half, -half]) / np.sqrt(np.mean(half**2, 0))
    return QuadraturePoints(
        means, roots.reshape(*means.shape, row_size), jnp.asarray(points, means.dtype)
    )
