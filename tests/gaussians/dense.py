"""Posteriors of each covariance type with random correlations, and their dense covariance."""

import jax
import numpy as np

import bayesopt_optax as bo
from bayesopt_optax._gaussians.blocks import CovarianceBlock
from bayesopt_optax._gaussians.registry import TRAINABLE_TYPES
from bayesopt_optax._util import trees


def flatten_tree(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]).astype(float)


def make_random_posterior(covariance_type, params, seed=0, temperature=1.0):
    """Returns a posterior with mean `params`, and its covariance in flattened leaf order."""
    rng, paths = np.random.default_rng(seed), list(trees.get_leaves_by_path(params))
    leaves = jax.tree.leaves(params)

    def sample_basis(template):
        matrix = np.linalg.qr(rng.normal(size=template.shape))[0]
        matrix = (
            matrix + 0.1 * rng.normal(size=template.shape) if covariance_type == "full" else matrix
        )
        return np.float32(matrix / np.linalg.norm(matrix, axis=-2, keepdims=True))

    def init_covariance(values):
        return TRAINABLE_TYPES[covariance_type].init(dict(zip(paths, values, strict=True)))

    def split_into_leaves(vector):
        chunks = np.split(np.float32(vector), np.cumsum([x.size for x in leaves])[:-1], -1)
        return [x.reshape(x.shape[:-1] + y.shape) for x, y in zip(chunks, leaves, strict=True)]

    basis_std = np.exp(rng.uniform(-2.5, 0, len(flatten_tree(params))))
    factors = jax.tree.map(
        sample_basis,
        jax.eval_shape(lambda x: init_covariance(x).get_inference_factors(), leaves),
    )
    apply_basis = jax.jit(
        jax.vmap(lambda x: init_covariance(x).replace(factors=factors).apply_basis(x))
    )
    covariance_sqrt = np.hstack(
        [np.reshape(x, (len(x), -1)) for x in apply_basis(split_into_leaves(np.diag(basis_std)))]
    )
    covariance = np.float64(covariance_sqrt).T @ covariance_sqrt
    std = trees.unflatten_like(params, split_into_leaves(np.diag(covariance) ** 0.5))
    blocks = (
        (CovarianceBlock(trees.unflatten_like(params, split_into_leaves(basis_std)), factors),)
        if factors
        else ()
    )
    return bo.Posterior(params, std, temperature, blocks), covariance
