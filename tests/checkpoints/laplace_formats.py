"""The linear regression that generates the pinned low-rank and `Mixture` files.

`python -m tests.checkpoints.laplace_formats` writes the files.
"""

from pathlib import Path

import jax
import numpy as np

import bayesopt_optax as bo

PATH_PREFIX = Path(__file__).resolve().parent / "0.4.0"
PARAMS = {"bias": np.array(0.5, np.float32), "kernel": np.float32([1, -2, 0.25])}
X, Y = np.float32([[1, 2, 0], [-1, 0.5, 3]]), np.float32([-2, 0])
PRIOR_PRECISION = 2.0
# The noise of each member of the mixture. The single posterior has the first.
NOISE_STDS = np.float32([0.5, 2])


def fit_posterior(noise_std):
    return bo.laplace(
        jax.random.key(0),
        lambda params, x: x @ params["kernel"] + params["bias"],
        PARAMS,
        (X, Y),
        bo.likelihoods.Gaussian(noise_std),
        covariance="low_rank",
        prior_precision=PRIOR_PRECISION,
    ).posterior


def compute_exact_covariance(noise_std):
    jacobian = np.c_[np.ones(len(X)), X]
    return np.linalg.inv(jacobian.T @ jacobian / noise_std**2 + PRIOR_PRECISION * np.eye(4))


if __name__ == "__main__":
    fit_posterior(NOISE_STDS[0]).save(f"{PATH_PREFIX}-low_rank.npz")
    bo.Mixture(jax.vmap(fit_posterior)(NOISE_STDS)).save(f"{PATH_PREFIX}-mixture.npz")
