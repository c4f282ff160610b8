"""Lets `pickle.load` find the classes of 0.3.0, which a pickle names by their private modules."""

import sys
import types

from bayesopt_optax._gaussians.blocks import CovarianceBlock
from bayesopt_optax._optimizers.adam_newton import AdamNewtonState
from bayesopt_optax._optimizers.adaptive_hessian import AdaptiveHessianState
from bayesopt_optax._optimizers.fixed_rate_hessian import GradsqEstimatorState, PriceEstimatorState
from bayesopt_optax._optimizers.ivon_update import MomentumState
from bayesopt_optax._prediction.predictors import Calibration

_CLASSES_BY_RELEASED_MODULE: dict[str, dict[str, type]] = {
    "_gaussians.blocks": {"Block": CovarianceBlock},
    "_optimizers.bounded_step": {"BoundedStep": AdamNewtonState},
    "_optimizers.fixed_rate": {
        "Price": PriceEstimatorState,
        "SquaredGradients": GradsqEstimatorState,
    },
    "_optimizers.published": {"NewtonStep": MomentumState},
    "_optimizers.self_tuned": {"SelfTuned": AdaptiveHessianState},
    "_prediction.sampler": {"Calibration": Calibration},
    "_tables": {},
    # `_sklearn/upgrade.py` converts this.
    "_tables.members": {"Model": types.SimpleNamespace},
}


def register_released_classes() -> None:
    """Adds each class to the module that had it, and creates that module if it is gone."""
    for suffix, classes in _CLASSES_BY_RELEASED_MODULE.items():
        name = f"bayesopt_optax.{suffix}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(classes)
