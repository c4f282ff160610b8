"""Prediction with masks, infinite outputs, few samples and very small variances."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesopt_optax as bo
from tests.helpers import KEY

POSTERIOR = bo.Posterior(jnp.array([1.0, 0.5, -0.3]), jnp.full(3, 0.2))


@pytest.mark.slow
@pytest.mark.parametrize("linearized", [False, True])
def test_masked_class_changes_neither_values_nor_gradients(linearized):
    def compute_uncertainty(x, is_masked):
        def compute_logits(w):
            return (jnp.where(jnp.arange(3) < 2, w * x, -jnp.inf) if is_masked else w[:2] * x)[None]

        result = bo.predict_classes(KEY, POSTERIOR, compute_logits, linearized=linearized)
        return jnp.stack([result.log_probs[0, 1], *(value[0] for value in result[2:])])

    value_and_jacobian = jax.jit(
        lambda use_mask: (
            compute_uncertainty(1.5, use_mask),
            jax.jacrev(compute_uncertainty)(1.5, use_mask),
        ),
        static_argnums=0,
    )
    chex.assert_trees_all_close(value_and_jacobian(True), value_and_jacobian(False), rtol=1e-4)


def test_infinite_outputs_do_not_affect_the_other_outputs():
    def compute_outputs(w):
        return jnp.stack([w[0] - jnp.inf, jnp.where(w[1] > 0.5, jnp.inf, 0), jnp.nan * w[0], w[2]])

    mean, variance = bo.predict(KEY, POSTERIOR, compute_outputs)
    np.testing.assert_array_equal(
        [mean[:3], variance[:3]], [[-np.inf, np.inf, np.nan], [0, np.inf, np.nan]]
    )
    gradient = jax.grad(
        lambda x: bo.predict(KEY, POSTERIOR, lambda w: compute_outputs(w) + x).mean[3]
    )(0.0)
    assert gradient == pytest.approx(1)


def test_variances_are_unbiased_and_nan_for_one_sample():
    posterior = bo.Posterior(jnp.zeros(20_000), jnp.full(20_000, 2.0))
    mixture = bo.Mixture(
        bo.Posterior(jnp.array([[-1.0], [1.0]]).repeat(20_000, 1), jnp.full((2, 20_000), 2.0))
    )
    for source, expected in ((posterior, 4), (mixture, 5)):
        actual = bo.predict(KEY, source, jnp.positive, num_samples=2).variance.mean()
        assert actual == pytest.approx(expected, 0.03)
    assert np.isnan(bo.predict_regression(KEY, POSTERIOR, jnp.sum, noise_std=1, num_samples=1).std)
    result = bo.predict_classes(KEY, POSTERIOR, lambda w: w[None], num_samples=1)
    assert np.isnan(result.epistemic)
    assert result.probs.sum() == pytest.approx(1)


@pytest.mark.parametrize("std", [5e-5, 0.05, 5.0])
def test_epistemic_uncertainty_has_low_relative_error_at_any_std(std):
    posterior = bo.Posterior(jax.random.normal(KEY, (4, 300)), jnp.full((4, 300), std))
    probs = special.softmax(np.float64(bo.sample_outputs(KEY, posterior, jnp.positive)), -1)
    expected = stats.entropy(probs, probs.mean(0, keepdims=True), axis=-1).mean(0)
    actual = bo.predict_classes(KEY, posterior, jnp.positive).epistemic
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_output_checks_apply_under_jit_and_in_half_precision(dtype):
    def predict_from_probabilities():
        return bo.predict_classes(KEY, POSTERIOR, lambda w: jax.nn.softmax(w.astype(dtype))[None])

    with pytest.raises(ValueError, match="they are probabilities"):
        predict_from_probabilities()
    assert all(np.isnan(field).all() for field in jax.jit(predict_from_probabilities)())
    negative_noise_result = jax.jit(
        lambda: bo.predict_regression(KEY, POSTERIOR, lambda w: (w, -w.astype(dtype)))
    )()
    assert np.isnan(negative_noise_result.std[0])


def test_list_noise_std_and_rbg_key_work_at_any_chunk_size():
    key, noise_std = jax.random.key(0, impl="rbg"), [0.1, 0.2, 0.3]
    unchunked, chunked = (
        bo.predict_regression(key, POSTERIOR, jnp.sin, noise_std=noise_std, chunk_size=chunk_size)
        for chunk_size in (1, 5)
    )
    np.testing.assert_allclose(unchunked.aleatoric_variance, np.square(noise_std), rtol=1e-6)
    chex.assert_trees_all_close(unchunked, chunked, rtol=1e-5)
