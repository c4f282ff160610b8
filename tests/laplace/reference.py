"""A tanh network, and its Laplace posterior in float64 NumPy with an analytic Jacobian."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats


class Reference(NamedTuple):
    """The exact results. `covariance` is in the order of the flattened leaves."""

    covariance: np.ndarray
    noise_std: float
    prior_precision: float
    log_evidence: float


def apply_network(params, x):
    activations = jnp.tanh(jnp.matmul(x, params["hidden"], precision="highest"))
    return jnp.matmul(activations, params["output"], precision="highest")


def make_regression(input_count, width, row_count, seed=0, noise_std=0.3):
    """Returns random parameters, and `(x, y)` whose targets are their outputs plus noise."""
    rng = np.random.default_rng(seed)
    params = {
        "hidden": np.float32(rng.normal(size=(input_count, width)) / input_count**0.5),
        "output": np.float32(rng.normal(size=width) / width**0.5),
    }
    x = np.float32(rng.normal(size=(row_count, input_count)))
    y = compute_outputs(params, x) + noise_std * rng.normal(size=row_count)
    return params, (x, np.float32(y))


def compute_outputs(params, x):
    return np.tanh(np.float64(x) @ params["hidden"]) @ params["output"]


def compute_jacobian(params, x):
    activations = np.tanh(np.float64(x) @ params["hidden"])
    hidden = x[:, :, None] * ((1 - activations**2) * params["output"])[:, None, :]
    return np.c_[hidden.reshape(len(x), -1), activations]


def compute_reference(params, data, noise_std=None, prior_precision=None):
    """Returns the posterior. Hyperparameters that are None come from MacKay's fixed point."""
    x, y = data
    residuals = y - compute_outputs(params, x)
    _, singular_values, vt = np.linalg.svd(compute_jacobian(params, x), full_matrices=False)
    weight_sq_norm = sum(np.sum(np.float64(leaf) ** 2) for leaf in params.values())
    variance, delta = (noise_std or 1) ** 2, prior_precision or 1
    for _ in range(500):
        gamma = np.sum(singular_values**2 / (singular_values**2 + variance * delta))
        delta = prior_precision or gamma / weight_sq_norm
        variance = variance if noise_std else residuals @ residuals / (len(y) - gamma)
    eigenvalues = singular_values**2 / variance / delta
    covariance = (np.eye(vt.shape[1]) - vt.T * (eigenvalues / (1 + eigenvalues)) @ vt) / delta
    log_likelihood = stats.norm.logpdf(residuals, 0, variance**0.5).sum()
    log_evidence = log_likelihood - (delta * weight_sq_norm + np.log1p(eigenvalues).sum()) / 2
    return Reference(covariance, variance**0.5, delta, log_evidence)


def compute_output_variance(params, x, covariance):
    jacobian = compute_jacobian(params, x)
    return np.sum(jacobian @ covariance * jacobian, 1)
