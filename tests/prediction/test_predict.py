"""Prediction against closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesopt_optax as bo
from tests.helpers import KEY

POSTERIOR = bo.Posterior(jnp.array([1.0, -0.5]), jnp.array([0.5, 1.0]))


def make_point_mass_mixture(values):
    values = jnp.array(values, float)
    return bo.Mixture(bo.Posterior(values, jnp.zeros_like(values)))


def test_moments_of_a_tree_of_outputs():
    result = bo.predict(
        KEY,
        POSTERIOR,
        lambda w, offset: {"square": w**2, "shifted": w + offset, "sign": w > 0},
        1e4,
        num_samples=9999,
    )
    np.testing.assert_allclose(result.mean["square"], [1.25, 1.25], rtol=0.05)
    np.testing.assert_allclose(result.variance["square"], [1.125, 3], rtol=0.1)
    np.testing.assert_allclose(result.variance["shifted"], [0.25, 1], rtol=0.05)
    np.testing.assert_allclose(result.mean["sign"], stats.norm.cdf([2, -0.5]), atol=0.02)


def test_linearized_prediction_is_the_delta_method():
    result = bo.predict(KEY, POSTERIOR, jnp.square, num_samples=9999, linearized=True)
    np.testing.assert_allclose(result.mean, [1, 0.25], atol=0.04)
    np.testing.assert_allclose(result.variance, [1, 1], rtol=0.05)


@pytest.mark.parametrize("chunk_size", [3, 7, 100])
def test_result_is_independent_of_chunk_size(chunk_size):
    expected = bo.predict(KEY, POSTERIOR, jnp.sin, num_samples=7)
    result = bo.predict(KEY, POSTERIOR, jnp.sin, num_samples=7, chunk_size=chunk_size)
    chex.assert_trees_all_close(result, expected, rtol=1e-5)


@pytest.mark.parametrize("linearized", [False, True])
def test_mixture_weights_its_members_equally(linearized):
    mixture = make_point_mass_mixture([1, 2, 6])
    result = bo.predict(
        KEY, mixture, jnp.square, num_samples=2, chunk_size=4, linearized=linearized
    )
    np.testing.assert_allclose(result, [np.mean([1, 4, 36]), np.var([1, 4, 36])], rtol=1e-5)


def test_classification_decomposes_entropy_into_aleatoric_and_epistemic():
    logits = np.array([[[2, 0, -np.inf], [0, -300, 5]], [[-1, 1, -np.inf], [1, -310, 5]]])
    result = bo.predict_classes(KEY, make_point_mass_mixture(logits), lambda w: w, num_samples=3)
    member_probs = special.softmax(logits, -1)
    total_entropy = stats.entropy(member_probs.mean(0), axis=-1)
    aleatoric = stats.entropy(member_probs, axis=-1).mean(0)
    with np.errstate(divide="ignore"):
        expected = (
            member_probs.mean(0),
            np.log(member_probs.mean(0)),
            total_entropy,
            aleatoric,
            total_entropy - aleatoric,
        )
    chex.assert_trees_all_close(tuple(result), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("linearized", "noise_variance"), [(False, np.exp(-1 + 2 * 0.04)), (True, np.exp(-1))]
)
def test_regression_with_predicted_noise(linearized, noise_variance):
    def apply_fn(w):
        return 3 * w[:1], jnp.exp(-0.4 + 0.2 * w[1:])

    result = bo.predict_regression(
        KEY, POSTERIOR, apply_fn, num_samples=9999, linearized=linearized
    )
    np.testing.assert_allclose(np.ravel(result), [3, 2.25, noise_variance], rtol=0.04)
    expected = stats.norm.interval(0.8, result.mean, result.std)
    np.testing.assert_allclose(result.interval(0.8), expected, rtol=1e-5)


def test_predictions_can_be_differentiated():
    def compute_total_variance(x):
        return bo.predict_regression(KEY, POSTERIOR, lambda w: (x * w[0], x)).std ** 2

    np.testing.assert_allclose(
        jax.grad(compute_total_variance)(2.0), compute_total_variance(2.0), rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [1, 8])
@pytest.mark.parametrize(
    ("predict_fn", "options"),
    [(bo.predict_classes, {}), (bo.predict_regression, {"noise_std": 1.0, "linearized": True})],
)
def test_memory_does_not_grow_with_the_samples(predict_fn, options, chunk_size):
    posterior, x = bo.Posterior(jnp.ones((100, 50)), jnp.ones((100, 50))), jnp.ones((200, 100))

    def measure_temp_bytes(sample_count):
        def run_prediction(key, posterior, x):
            size_options = {"num_samples": sample_count, "chunk_size": chunk_size}
            return predict_fn(key, posterior, lambda w: jnp.tanh(x @ w), **size_options, **options)

        compiled = jax.jit(run_prediction).lower(KEY, posterior, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(1000) <= 2 * measure_temp_bytes(32)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: bo.predict(KEY, POSTERIOR, jnp.sum, num_samples=0), "`num_samples` is 0"),
        (lambda: bo.predict(KEY, POSTERIOR, jnp.sum, chunk_size=0), "`chunk_size` is 0"),
        (lambda: bo.predict(KEY, POSTERIOR.mean, jnp.sum), "Posterior.from_state"),
        (lambda: bo.predict(KEY, make_point_mass_mixture(1), jnp.sum), "must share a leading axis"),
        (lambda: bo.predict_classes(KEY, POSTERIOR, lambda w: w), r"shape \(2,\).*binary logit"),
        (lambda: bo.predict_classes(KEY, POSTERIOR, lambda w: w[:, None]), "binary logit"),
        (lambda: bo.predict_classes(KEY, POSTERIOR, lambda w: (w, w)), "returned a tuple"),
        (lambda: bo.predict_classes(KEY, POSTERIOR, lambda w: jax.nn.softmax(w[None])), "sum to 1"),
        (lambda: bo.predict_regression(KEY, POSTERIOR, jnp.sin), "pass `noise_std`"),
        (lambda: bo.predict_regression(KEY, POSTERIOR, lambda w: (w, w), noise_std=1), "pass none"),
        (lambda: bo.predict_regression(KEY, POSTERIOR, lambda w: (w, w)), "cannot be negative"),
        (
            lambda: bo.predict_regression(KEY, POSTERIOR, lambda w: (w[:, None], w**2)),
            r"shape \(2, 1\) and the noise has shape \(2,\)",
        ),
        (lambda: bo.Regression(*jnp.ones(3)).interval(90), "`level` is 90"),
    ],
)
def test_invalid_input_raises(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()
