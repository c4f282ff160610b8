"""Pinned Flax, Orbax and `save` files in the current formats load without an upgrade."""

from pathlib import Path

import chex
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization
from jax.flatten_util import ravel_pytree

import bayesopt_optax as bo
from tests.checkpoints import current_formats, laplace_formats, runs


def test_flax_orbax_and_npz_files_give_the_same_log_prob():
    target = current_formats.build_checkpoint()
    restored = serialization.from_bytes(
        target, Path(f"{current_formats.PATH_PREFIX}.msgpack").read_bytes()
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, target)
    with ocp.StandardCheckpointer() as checkpointer:
        chex.assert_trees_all_equal(
            checkpointer.restore(f"{current_formats.PATH_PREFIX}.orbax", target), restored
        )
    for covariance, expected_log_prob in restored["densities"].items():
        loaded = bo.Posterior.load(
            f"{current_formats.PATH_PREFIX}-{covariance}.npz", runs.PARAMS_WITH_INTEGER_LEAF
        )
        chex.assert_trees_all_equal(loaded, restored["posteriors"][covariance])
        for posterior in (loaded, runs.get_posterior(restored["runs"][covariance])):
            np.testing.assert_allclose(
                posterior.log_prob(runs.PARAMS_WITH_INTEGER_LEAF | runs.EVALUATION_POINT),
                expected_log_prob,
                1e-5,
            )


def test_low_rank_and_mixture_files_hold_the_exact_posteriors():
    prefix, params = laplace_formats.PATH_PREFIX, laplace_formats.PARAMS
    posterior = bo.Posterior.load(f"{prefix}-low_rank.npz", params)
    mixture = bo.Mixture.load(f"{prefix}-mixture.npz", params)
    assert mixture.size == 2
    noise_stds = laplace_formats.NOISE_STDS
    for loaded, noise_std in ((posterior, noise_stds[0]), (mixture.member(1), noise_stds[1])):
        assert loaded.linearized
        chex.assert_trees_all_equal(loaded.mean, params)
        expected = laplace_formats.compute_exact_covariance(noise_std)
        np.testing.assert_allclose(ravel_pytree(loaded.std)[0] ** 2, np.diag(expected), rtol=1e-4)
        actual = bo.predict_covariance(loaded, lambda x: ravel_pytree(x)[0])
        np.testing.assert_allclose(actual, expected, atol=1e-5)
