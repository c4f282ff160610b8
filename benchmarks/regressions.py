"""Linear and logistic regression with the prior N(0, 1), and their optimal Gaussian posteriors."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from scipy import special

from benchmarks import data
from benchmarks.data import Split

_MAX_ITERATIONS, _CONVERGENCE_TOLERANCE = 1500, 1e-4


class ReferencePosterior(NamedTuple):
    """The Gaussian that maximizes the evidence lower bound.

    Attributes:
        mean: The mean, with one column for each output if there are several.
        precision: The expected Hessian of the negative log joint, which all outputs share.
        std: The marginal standard deviations.
    """

    mean: np.ndarray
    precision: np.ndarray
    std: np.ndarray


class Problem(NamedTuple):
    """A linear or logistic regression problem.

    Attributes:
        x: The design matrix.
        y: The targets.
        noise_variance: The variance of the observation noise, or None for logistic regression.
    """

    x: np.ndarray
    y: np.ndarray
    noise_variance: float | None

    def compute_loss(self, weights: jax.Array, batch: Split) -> jax.Array:
        """Returns the mean NLL of `batch` under `weights`, up to a constant."""
        if self.noise_variance is None:
            return optax.sigmoid_binary_cross_entropy(batch.x @ weights, batch.y).mean()
        return optax.l2_loss(batch.x @ weights, batch.y).sum() / len(batch.y) / self.noise_variance

    def compute_reference_posterior(self, is_diagonal: bool) -> ReferencePosterior:
        """Returns the optimal Gaussian posterior, which is mean-field if `is_diagonal` is true.

        For linear regression with `diagonal=False`, it is the exact posterior.
        """
        x, y = np.asarray(self.x, float), np.asarray(self.y, float)
        if self.noise_variance is None:
            mean, precision = _solve_logistic_posterior(x, y, is_diagonal)
        else:
            mean, precision = _solve_linear_posterior(x, y, self.noise_variance)
        std = np.diag(_compute_covariance(precision, is_diagonal)) ** 0.5
        return ReferencePosterior(mean, precision, std)


def _compute_covariance(precision: np.ndarray, is_diagonal: bool) -> np.ndarray:
    """Returns the inverse of `precision`, or of only its diagonal if `is_diagonal` is true."""
    return np.diag(1 / np.diag(precision)) if is_diagonal else np.linalg.inv(precision)


def _solve_linear_posterior(
    x: np.ndarray, y: np.ndarray, noise_variance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the posterior mean and precision of the linear regression of `y` on `x`."""
    precision = x.T @ x / noise_variance + np.eye(x.shape[1])
    return np.linalg.solve(precision, x.T @ y / noise_variance), precision


def _solve_logistic_posterior(
    x: np.ndarray, y: np.ndarray, is_diagonal: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the variational mean and precision of the logistic regression of `y` on `x`.

    It takes damped Newton steps, and computes expectations by Gauss-Hermite quadrature. If
    `is_diagonal` is true, the expectations are under the mean-field posterior.
    """
    is_large_dataset = len(x) >= 10_000
    # With many examples each logit has a small variance, so 3 quadrature nodes are sufficient.
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(3 if is_large_dataset else 60)
    node_weights = node_weights / node_weights.sum()
    prior_precision = np.eye(x.shape[1])
    mean, precision = np.zeros(x.shape[1]), x.T @ x + prior_precision
    for iteration in range(_MAX_ITERATIONS):
        logit_std = np.sqrt(((x @ _compute_covariance(precision, is_diagonal)) * x).sum(1))
        probs = special.expit((x @ mean)[:, None] + logit_std[:, None] * nodes)
        hessian = x.T * (probs * (1 - probs) @ node_weights) @ x + prior_precision
        newton_step = np.linalg.solve(hessian, (probs @ node_weights - y) @ x + mean)
        precision_change = np.abs(np.diag(hessian) / np.diag(precision) - 1).max()
        if max(precision_change, newton_step @ hessian @ newton_step) < _CONVERGENCE_TOLERANCE:
            return mean - newton_step, hessian
        step_size = 1 if is_large_dataset else 0.3 if iteration < 200 else 0.05
        mean = mean - step_size * newton_step
        precision = precision + step_size * (hessian - precision)
    raise RuntimeError(
        f"The reference posterior for x.shape={x.shape} and is_diagonal={is_diagonal} did not "
        f"converge to a tolerance of {_CONVERGENCE_TOLERANCE} in {_MAX_ITERATIONS} iterations."
    )


def _make_design_matrix(x: np.ndarray) -> np.ndarray:
    """Returns the standardized non-constant columns of `x`, and an intercept column."""
    return np.column_stack([data.standardize_columns(x)[:, x.std(0) > 0], np.ones(len(x))])


def make_linear_problem(x: np.ndarray, y: np.ndarray) -> Problem:
    """Returns the linear regression of `y` on `x`, with the residual variance as its noise."""
    x, y = _make_design_matrix(x), data.standardize_columns(y)
    residuals = y - x @ np.linalg.lstsq(x, y)[0]
    return Problem(x, y, float(np.var(residuals)))


def make_logistic_problem(x: np.ndarray, y: np.ndarray) -> Problem:
    """Returns the logistic regression on `x` of whether the integer label `y` is odd."""
    return Problem(_make_design_matrix(x), (y % 2).astype(float), None)
