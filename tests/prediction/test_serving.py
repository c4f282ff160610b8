"""Per-sample outputs, log densities, precomputed samples, calibration, and compilation caching."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesopt_optax as bo
from bayesopt_optax._prediction import loops
from tests.helpers import KEY, mark_slow, round_trip_flax
from tests.prediction.test_predict import POSTERIOR

MIXTURE = bo.Mixture(bo.Posterior(jnp.array([[-2.0], [3.0]]), jnp.array([[0.3], [0.4]])))


@pytest.mark.parametrize("posterior", [mark_slow(POSTERIOR), MIXTURE])
@pytest.mark.parametrize("options", [{}, {"linearized": True, "calibration": bo.Calibration(0.5)}])
def test_sample_outputs_predict_and_precomputed_samples_agree(posterior, options):
    outputs = bo.sample_outputs(KEY, posterior, jnp.sin, num_samples=5, chunk_size=2, **options)
    prediction = bo.predict(KEY, posterior, jnp.sin, num_samples=5, **options)
    if not options:  # A linearized prediction returns the exact mean, not the sample mean.
        np.testing.assert_allclose(outputs.mean(0), prediction.mean, atol=1e-6)
    member_outputs = np.reshape(outputs, (-1, 5, *outputs.shape[1:]))
    variance = outputs.var(0) + member_outputs.var(1, ddof=1).mean(0) / len(outputs)
    np.testing.assert_allclose(prediction.variance, variance, rtol=1e-4)
    precomputed_prediction = bo.predict(
        None, bo.draw_samples(KEY, posterior, 5), jnp.sin, **options
    )
    chex.assert_trees_all_close(precomputed_prediction, prediction, atol=1e-6)


def test_zero_std_leaves_are_not_sampled():
    posterior = bo.Posterior(
        {"w": jnp.ones(2), "fixed": jnp.ones(9)}, {"w": jnp.ones(2), "fixed": jnp.zeros(9)}
    )
    samples = bo.draw_samples(KEY, posterior, 4)
    assert jax.tree.map(jnp.shape, samples.weights) == {"w": (4, 2), "fixed": None}
    assert jax.jit(lambda s: bo.predict(None, s, lambda p: p["fixed"].sum()).mean)(samples) == 9


def test_log_density_of_a_mixture():
    targets = [-2.0, 0.5, 3.3]
    actual = bo.predict_log_density(
        KEY, MIXTURE, lambda w: w.repeat(3), targets=targets, noise_std=1.2, num_samples=3000
    )
    member_log_densities = [
        stats.norm.logpdf(targets, mean, np.hypot(std, 1.2)) for mean, std in ((-2, 0.3), (3, 0.4))
    ]
    np.testing.assert_allclose(
        actual, special.logsumexp(member_log_densities, 0) - np.log(2), atol=0.03
    )
    with pytest.raises(ValueError, match=r"`targets` has shape \(3,\)"):
        bo.predict_log_density(KEY, MIXTURE, jnp.sin, targets=targets, noise_std=1)


def test_calibration_recovers_a_temperature():
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.normal(size=(4000, 4))), np.float32(rng.normal(size=(4, 3)))
    labels = (x @ w + rng.gumbel(size=(4000, 3))).argmax(1)
    posterior, compute_logits = bo.Posterior(0.4 * w, np.full_like(w, 1e-3)), lambda w, x: x @ w
    calibration = bo.calibrate(KEY, posterior, compute_logits, x, targets=labels, num_samples=4)
    restored = round_trip_flax(calibration, bo.Calibration(), None)
    probs = bo.predict_classes(KEY, posterior, compute_logits, x, calibration=restored).probs
    assert abs(calibration.temperature - 0.4) < 0.03
    assert np.abs(probs - special.softmax(x @ w, 1)).max() < 0.04
    with pytest.raises(ValueError, match="`targets` ranges from 1 to 3"):
        bo.calibrate(KEY, posterior, compute_logits, x, targets=labels + 1, num_samples=4)


def test_calibration_separates_epistemic_variance_from_noise():
    x, (slopes, noise) = np.linspace(0, 4, 2000), np.random.default_rng(0).normal(size=(2, 2000))
    y, posterior = x * (1 + 0.2 * slopes) + 0.3 * noise, bo.Posterior(jnp.ones(()), jnp.array(0.1))
    options = {"noise_std": 1.0, "num_samples": 100}
    calibration = bo.calibrate(KEY, posterior, jnp.multiply, x, targets=y, **options)
    assert abs(calibration.std_scale - 2) < 0.25
    assert abs(calibration.noise_scale - 0.3) < 0.04
    result = bo.predict_regression(
        KEY, posterior, jnp.multiply, x, calibration=calibration, **options
    )
    np.testing.assert_allclose(result.std, np.hypot(0.2 * x, 0.3), rtol=0.15)


def test_repeated_call_is_not_retraced_and_uses_the_current_closure_values(monkeypatch):
    traces, original_fold, closure_values = (
        [],
        loops.reduce_samples,
        {"x": jnp.ones(2), "gain": 1.0},
    )
    monkeypatch.setattr(
        loops, "reduce_samples", lambda *args: traces.append(1) or original_fold(*args)
    )

    def predict_mean():
        return bo.predict(
            KEY, POSTERIOR, lambda w: closure_values["gain"] * jax.nn.relu(w @ closure_values["x"])
        ).mean

    initial_mean = predict_mean()
    closure_values["x"] = 2 * closure_values["x"]
    np.testing.assert_allclose(predict_mean(), 2 * initial_mean, rtol=1e-6)
    assert len(traces) == 1
    closure_values["gain"] = 1.00001
    assert predict_mean() > 2 * initial_mean

    for scale in (jnp.ones(2), jnp.zeros(2)):  # `scale` is captured only by an inner `jit`.
        actual = bo.predict(KEY, POSTERIOR, jax.jit(lambda w, scale=scale: scale + 0 * w)).mean
        np.testing.assert_array_equal(actual, scale)

    model, x = nn.Dense(3), np.float32([[1, 2], [3, 4]])
    params = model.init(KEY, x)
    posterior, traces[:] = bo.Posterior(params, jax.tree.map(jnp.zeros_like, params)), []
    for inputs in (x, -x):
        actual = bo.predict_classes(KEY, posterior, model.apply, inputs).probs
        np.testing.assert_allclose(actual, jax.nn.softmax(model.apply(params, inputs)), rtol=1e-5)
    assert len(traces) == 1


EXACT_OPTIONS = {"linearized": True, "num_samples": None}
PREDICTION_MODES = [{}, {"linearized": True}, EXACT_OPTIONS]


@pytest.mark.parametrize("options", PREDICTION_MODES)
def test_module_is_retraced_after_its_closure_or_an_interceptor_changes(options):
    gain, x = {"value": 1.0}, jnp.ones((2, 3))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return gain["value"] * nn.Dense(2)(x)

    def triple_dense_outputs(method, args, kwargs, context):
        return method(*args, **kwargs) * (3 if isinstance(context.module, nn.Dense) else 1)

    model = Model()
    params = model.init(KEY, x)
    posterior = bo.Posterior(params, jax.tree.map(jnp.ones_like, params))

    def predict_variance():
        return bo.predict(KEY, posterior, model.apply, x, **options).variance

    initial_variance = predict_variance()
    with nn.intercept_methods(triple_dense_outputs):
        np.testing.assert_allclose(predict_variance(), 9 * initial_variance, rtol=1e-5)
    np.testing.assert_array_equal(predict_variance(), initial_variance)
    gain["value"] = 2.0
    np.testing.assert_allclose(predict_variance(), 4 * initial_variance, rtol=1e-5)


@pytest.mark.parametrize("rule_type", ["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("wrap_fn", [lambda fn: fn, jax.jit], ids=["plain", "inside jit"])
def test_prediction_uses_a_custom_derivative_and_its_closure(rule_type, wrap_fn):
    def make_straight_through(derivative):
        sign_fn = getattr(jax, rule_type)(lambda w: jnp.sign(w))
        if rule_type == "custom_jvp":
            sign_fn.defjvp(lambda w, tangents: (jnp.sign(w[0]), derivative * tangents[0]))
        else:
            sign_fn.defvjp(
                lambda w: (jnp.sign(w), None), lambda _, cotangent: (derivative * cotangent,)
            )
        return wrap_fn(sign_fn)

    for derivative in (1.0, 3.0, jnp.array([1.0, 2.0]), jnp.array([5.0, 7.0]), np.float32([2, 9])):
        actual = bo.predict(None, POSTERIOR, make_straight_through(derivative), **EXACT_OPTIONS)
        np.testing.assert_allclose(actual.variance, (derivative * POSTERIOR.std) ** 2, rtol=1e-6)


def test_in_place_mutation_is_detected_in_the_model_link_and_likelihood():
    captured_array = np.float32([1, 2])

    class ConstantLikelihood(bo.likelihoods.Likelihood):
        def log_prob(self, outputs, targets):
            return captured_array + 0 * outputs

    def scale_weights(w):
        return captured_array * w

    options = {"targets": np.zeros(2), "likelihood": ConstantLikelihood()}
    for _ in range(2):
        for apply_fn in (scale_weights, lambda w: jax.checkpoint(lambda w: scale_weights(w))(w)):
            actual = bo.predict(None, POSTERIOR, apply_fn, **EXACT_OPTIONS)
            np.testing.assert_allclose(actual.mean, captured_array * POSTERIOR.mean)
        linked_prediction = bo.predict(KEY, POSTERIOR, jnp.ones_like, link=scale_weights)
        np.testing.assert_allclose(linked_prediction.mean, captured_array)
        np.testing.assert_allclose(
            bo.predict_log_density(KEY, POSTERIOR, jnp.sin, **options), captured_array, 1e-5
        )
        captured_array *= 3
