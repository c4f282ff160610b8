"""`calibrate` recovers the scales that generated the data, over five orders of magnitude."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import bayesopt_optax as bo
from bayesopt_optax import likelihoods
from bayesopt_optax._optimizers.states import make_model_marker
from tests.helpers import KEY, mark_slow

RNG = np.random.default_rng(11)
# Half of the examples have almost no epistemic variance, which separates it from the noise.
OUTPUT_STD = np.float32(np.tile([0.05, 1], 2000) * RNG.uniform(0.5, 1.5, 4000))
OUTPUT_MEANS, TRUE_PERTURBATIONS = np.float32(RNG.normal(size=(2, 4000, 3)))
STD_SCALES = np.float32([0.01, 1, 1000])
PREDICTION_MODES = {"sampled": (False, 32), "linearized": (True, 32), "exact": (True, None)}


def compute_outputs(w):
    return 3 * OUTPUT_MEANS + OUTPUT_STD[:, None] * w[None]


def compute_calibrations(mode, apply_fn, std, **options):
    """Returns one calibration per entry of `STD_SCALES`, for a posterior std of `std / scale`."""
    linearized, num_samples = PREDICTION_MODES[mode]

    def calibrate_at_scale(scale):
        model, key = make_model_marker(linearized), KEY if num_samples else None
        posterior = bo.Posterior(jnp.zeros(3), jnp.full(3, std / scale), model=model)
        return bo.calibrate(key, posterior, apply_fn, num_samples=num_samples, **options)

    return jax.lax.map(calibrate_at_scale, STD_SCALES)


@pytest.mark.parametrize("mode", [mark_slow("sampled"), "exact", mark_slow("linearized")])
def test_regression_recovers_std_scale_and_noise_scale(mode):
    y = (
        3 * OUTPUT_MEANS
        + 2 * OUTPUT_STD[:, None] * TRUE_PERTURBATIONS
        + 0.4 * np.random.default_rng(0).normal(size=(4000, 3))
    )
    calibration = compute_calibrations(mode, compute_outputs, 2, targets=y, noise_std=0.1)
    np.testing.assert_allclose(
        calibration.std_scale, STD_SCALES, rtol=0.03 if mode == "exact" else 0.2
    )
    np.testing.assert_allclose(calibration.noise_scale, 4, rtol=0.05)
    np.testing.assert_array_equal(calibration.temperature, 1)
    assert mode != "exact" or calibration.std_scale[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", PREDICTION_MODES)
def test_classification_recovers_std_scale_and_temperature(mode):
    logits = (3 * OUTPUT_MEANS + 4 * OUTPUT_STD[:, None] * TRUE_PERTURBATIONS) / 2
    labels = (logits + np.random.default_rng(0).gumbel(size=(4000, 3))).argmax(1)
    labels, mask = np.where(np.arange(4000) < 2000, labels, -1), np.arange(4000) < 2000
    calibration = compute_calibrations(mode, compute_outputs, 4, targets=(labels, mask))
    np.testing.assert_allclose(calibration.std_scale, STD_SCALES, rtol=0.3)
    np.testing.assert_allclose(calibration.temperature, 2, rtol=0.15)
    np.testing.assert_array_equal(calibration.noise_scale, 1)
    assert mode != "exact" or calibration.std_scale[1] == 1


def test_exact_classification_calibration_is_independent_of_the_initial_std():
    logits = 3 * OUTPUT_MEANS[:200] + 20 * OUTPUT_STD[:200, None] * TRUE_PERTURBATIONS[:200]
    labels = (logits + np.random.default_rng(0).gumbel(size=(200, 3))).argmax(1)
    calibration = compute_calibrations(
        "exact", lambda w: compute_outputs(w)[:200], 20, targets=labels
    )
    np.testing.assert_allclose(calibration.std_scale, STD_SCALES, rtol=0.5)
    assert calibration.std_scale[2] / calibration.std_scale[0] == pytest.approx(1e5, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bernoulli", "Poisson"])
def test_bernoulli_and_poisson_recover_std_scale(name):
    rng, std = np.random.default_rng(0), 4 if name == "Bernoulli" else 0.5
    true_outputs = (3 * OUTPUT_MEANS + std * OUTPUT_STD[:, None] * TRUE_PERTURBATIONS)[:, 0]
    indices = (
        slice(None) if name == "Bernoulli" else np.flatnonzero(np.abs(OUTPUT_MEANS[:, 0]) < 0.5)
    )
    y = (
        rng.random(4000) < special.expit(true_outputs)
        if name == "Bernoulli"
        else rng.poisson(np.exp(true_outputs))
    )
    options = {"targets": y[indices], "likelihood": getattr(likelihoods, name)()}
    calibration = compute_calibrations(
        "exact", lambda w: compute_outputs(w)[indices, 0], std, **options
    )
    np.testing.assert_allclose(calibration.std_scale, STD_SCALES, rtol=0.2)
    np.testing.assert_allclose(calibration.temperature, 1, rtol=0.1)


def test_between_member_variance_is_not_scaled():
    x, (signs, slopes, noise) = OUTPUT_STD, np.random.default_rng(0).normal(size=(3, 4000))
    y = x * (np.sign(signs) + 2 * slopes) + 0.3 * noise
    members = bo.Posterior(jnp.array([-1.0, 1]), jnp.full(2, 0.1), model=make_model_marker(True))
    options = {"targets": y, "noise_std": 1.0, "num_samples": None}
    calibration = bo.calibrate(None, bo.Mixture(members), jnp.multiply, x, **options)
    np.testing.assert_allclose(calibration, [20, 1, 0.3], rtol=0.05)


def test_nonfinite_outputs_raise():
    posterior = bo.Posterior(jnp.full(3, jnp.nan), jnp.ones(3))
    with pytest.raises(ValueError, match="held-out NLL is not finite"):
        bo.calibrate(KEY, posterior, jnp.sin, targets=np.ones(3), noise_std=1.0, num_samples=2)
