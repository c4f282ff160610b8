"""Predictions agree across calibrations, transformations, caches and derivative rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from scipy import special

import bayesopt_optax as bo
from bayesopt_optax._optimizers.states import make_model_marker
from bayesopt_optax.likelihoods import Gaussian, Poisson
from tests.helpers import KEY

POSTERIOR = bo.Posterior(np.float32([0.5, -2]), np.float32([0.2, 0.6]))
EXACT = {"num_samples": None, "linearized": True}


def test_calibration_does_not_shrink_a_std_that_the_data_do_not_reject():
    """The targets have no epistemic error, so the NLL is lowest at a scale of 0."""
    x = np.float32(np.linspace(0, 1, 40))
    y = 2 * x + 0.5 * np.resize([1, -1], 40)

    def calibrate_std(std):
        posterior = bo.Posterior(jnp.array(2.0), jnp.array(std), model=make_model_marker(True))
        options = {"targets": y, "noise_std": 0.5, "num_samples": None}
        return std * bo.calibrate(None, posterior, jnp.multiply, x, **options).std_scale

    def compute_min_nll(std):
        variance = np.linspace(0.01, 0.5, 2000)[:, None] ** 2 + (std * x) ** 2
        return np.min(np.sum(0.25 / variance + np.log(variance), 1)) / 2

    assert calibrate_std(0.25) == 0.25
    # A σ that the data reject shrinks only until its NLL is within 2 nats of the lowest.
    excess_nll = compute_min_nll(float(calibrate_std(50.0))) - compute_min_nll(0)
    assert excess_nll == pytest.approx(2, abs=0.5)


@pytest.mark.parametrize("num_samples", [None, 4000])
def test_link_receives_outputs_divided_by_the_temperature(num_samples):
    options = {"num_samples": num_samples, "linearized": True, "link": jnp.exp}
    calibration = bo.Calibration(temperature=2.5)
    prediction = bo.predict(KEY, POSTERIOR, jnp.negative, calibration=calibration, **options)
    expected = np.exp(-POSTERIOR.mean / 2.5 + (POSTERIOR.std / 2.5) ** 2 / 2)
    np.testing.assert_allclose(prediction.mean, expected, rtol=0.015 if num_samples else 1e-4)


@pytest.mark.parametrize("fixed_std", [0.0, np.zeros(5, np.float32)], ids=["number", "array"])
def test_fixed_leaf_gives_the_same_sample_with_and_without_jit(fixed_std):
    mean = [jnp.zeros(2), jnp.arange(5.0), jnp.zeros(4)]
    posterior = bo.Posterior(mean, [jnp.ones(2), fixed_std, jnp.full(4, 2.0)])

    def draw_outputs(posterior):
        prediction = bo.predict(KEY, posterior, jnp.concatenate, num_samples=3)
        return jnp.stack([prediction.mean, jnp.concatenate(posterior.sample(KEY))])

    np.testing.assert_allclose(
        jax.jit(draw_outputs)(posterior), draw_outputs(posterior), rtol=1e-5, atol=1e-6
    )


def make_exported_function(numpy_fn):
    offsets = numpy_fn(np.float32([1, 2]))
    return jax.export.export(jax.jit(lambda x: x + offsets))(jnp.zeros(2)).call


def make_callback_function(numpy_fn):
    return lambda x: jax.pure_callback(lambda _: numpy_fn(np.float32([1, 2])), x, x)


@pytest.mark.parametrize("make_function", [make_exported_function, make_callback_function])
def test_functions_with_equal_jaxpr_text_do_not_share_a_program(make_function):
    for numpy_fn in (np.exp, np.sqrt, special.expit):
        prediction = bo.predict(
            None, POSTERIOR, lambda w, fn: w * fn(jnp.zeros(2)), make_function(numpy_fn), **EXACT
        )
        np.testing.assert_allclose(prediction.mean, POSTERIOR.mean * numpy_fn([1, 2]), rtol=1e-5)


def multiply_on_host(a, b):
    return jax.pure_callback(np.multiply, a, a, b, vmap_method="sequential")


def multiply_in_kernel(a, b):
    def run_kernel(a_ref, b_ref, output_ref):
        output_ref[...] = a_ref[...] * b_ref[...] + 0 * pallas.program_id(0).astype(a.dtype)

    output_shape = jax.ShapeDtypeStruct(a.shape, a.dtype)
    return pallas.pallas_call(run_kernel, output_shape, grid=1, interpret=True)(a, b)


@pytest.mark.parametrize("multiply", [multiply_on_host, multiply_in_kernel])
def test_opaque_backward_pass_gives_the_exact_variance(multiply):
    sin = jax.custom_vjp(lambda w: jnp.sin(w))
    sin.defvjp(lambda w: (jnp.sin(w), jnp.cos(w)), lambda slope, g: (multiply(slope, g),))
    matrix = np.float32([[1, 2], [0, -3], [4, 1]])
    prediction = bo.predict(None, POSTERIOR, lambda w: (matrix * sin(w)[None]).sum(1), **EXACT)
    expected = matrix**2 @ (np.cos(POSTERIOR.mean) * POSTERIOR.std) ** 2
    np.testing.assert_allclose(prediction.variance, expected, rtol=1e-5)


def test_predict_regression_accepts_only_a_gaussian_likelihood():
    def predict_variance(**options):
        prediction = bo.predict_regression(None, POSTERIOR, jnp.negative, **EXACT, **options)
        return prediction.aleatoric_variance

    np.testing.assert_allclose(predict_variance(likelihood=Gaussian(np.float32([2, 3]))), [4, 9])
    with pytest.raises(TypeError, match="needs a `Gaussian`"):
        predict_variance(likelihood=Poisson())
    with pytest.raises(TypeError, match="Pass only one"):
        predict_variance(likelihood=Gaussian(1.0), noise_std=1.0)
