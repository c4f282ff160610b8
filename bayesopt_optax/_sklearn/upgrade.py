"""Converts the state of an estimator that was pickled with 0.3.0."""

from typing import Any

import jax
import numpy as np

import bayesopt_optax as bo
from bayesopt_optax._sklearn.encoding import TableEncoder
from bayesopt_optax._sklearn.model import Model, ModuleReference
from bayesopt_optax._sklearn.noise import NoiseModel

_RELEASED_CLASS_SAMPLE_COUNT = 64


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the current state with the same predictions. It cannot warm-start."""
    reference = ModuleReference(state["module"])
    upgraded = state | {"module": reference, "warm_start": False}
    if "posterior_" not in state:
        return upgraded
    model, scaler = state["model_"], state["x_scaler_"]
    encoder = TableEncoder().fit(scaler.mean_ + np.outer([-1, 1], scaler.scale_), np.ones(2))
    encoder.mean_, encoder.inverse_scale_ = scaler.mean_, 1 / scaler.scale_
    upgraded |= {"model_": Model(reference, model.outputs, model.classifies), "x_scaler_": encoder}
    if model.classifies:
        key, posterior = jax.random.key(0), state["posterior_"]
        return upgraded | {
            "_samples": bo.draw_samples(key, posterior, _RELEASED_CLASS_SAMPLE_COUNT)
        }
    variances = (np.ravel(state["noise_std_"]) / state["y_scaler_"].scale_) ** 2
    return upgraded | {"_noise_models": [NoiseModel(None, np.empty(0), v, 1) for v in variances]}
