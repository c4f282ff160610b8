"""Two Bayesian optimizers for Optax: VSGD and IVON.

The modules `estimators`, `nnx` and `plots` need extras, and load on first use.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType

from bayesopt_optax import _upgrade_pickles, likelihoods, metrics
from bayesopt_optax._gaussians.prior import Prior
from bayesopt_optax._laplace.laplace import Laplace, laplace
from bayesopt_optax._optimizers.auto import auto_ivon
from bayesopt_optax._optimizers.evon import ScaleByEVONState, evon, scale_by_evon
from bayesopt_optax._optimizers.ivon import ivon, scale_by_ivon
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._optimizers.vsgd import ScaleByVSGDState, scale_by_vsgd, vsgd
from bayesopt_optax._posterior.diagnostics import IVONLeafSummary
from bayesopt_optax._posterior.mixture import Mixture
from bayesopt_optax._posterior.posterior import Posterior
from bayesopt_optax._posterior.samples import Samples, draw_samples
from bayesopt_optax._posterior.summary import Summary, VSGDLeafSummary, summary
from bayesopt_optax._prediction.calibration import calibrate
from bayesopt_optax._prediction.classes import Classification, predict_classes
from bayesopt_optax._prediction.densities import predict_log_density
from bayesopt_optax._prediction.loops import Moments
from bayesopt_optax._prediction.moments import predict, predict_covariance, sample_outputs
from bayesopt_optax._prediction.predictors import Calibration
from bayesopt_optax._prediction.regression import Regression, predict_regression
from bayesopt_optax._training.gradients import sampled_value_and_grad
from bayesopt_optax._training.hessian import update_hessian
from bayesopt_optax._training.linearized import linearized_value_and_grad
from bayesopt_optax._training.perturbations import posterior_std, sample_params
from bayesopt_optax._upgrade import upgrade_checkpoint

__all__ = [
    "Calibration",
    "Classification",
    "IVONLeafSummary",
    "Laplace",
    "Mixture",
    "Moments",
    "Posterior",
    "Prior",
    "Regression",
    "Samples",
    "ScaleByEVONState",
    "ScaleByIVONState",
    "ScaleByVSGDState",
    "Summary",
    "VSGDLeafSummary",
    "auto_ivon",
    "calibrate",
    "draw_samples",
    "evon",
    "ivon",
    "laplace",
    "likelihoods",
    "linearized_value_and_grad",
    "metrics",
    "posterior_std",
    "predict",
    "predict_classes",
    "predict_covariance",
    "predict_log_density",
    "predict_regression",
    "sample_outputs",
    "sample_params",
    "sampled_value_and_grad",
    "scale_by_evon",
    "scale_by_ivon",
    "scale_by_vsgd",
    "summary",
    "update_hessian",
    "upgrade_checkpoint",
    "vsgd",
]

_upgrade_pickles.register_released_classes()


def __getattr__(name: str) -> _ModuleType:
    if name in ("estimators", "nnx", "plots"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
