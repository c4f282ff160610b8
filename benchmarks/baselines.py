"""Imports blrax, another JAX implementation of IVON and EVON, from a local directory."""

import importlib
import sys
from pathlib import Path
from typing import Any

from benchmarks.training import GradFn, LossFn


def add_import_path(directory: Path) -> None:
    """Appends `directory`, which contains the `blrax` package, to `sys.path`."""
    sys.path.append(str(directory))


def import_blrax() -> Any:
    """Returns the `blrax` module. Call `add_import_path` first."""
    return importlib.import_module("blrax")


def make_blrax_grad_fn(loss_fn: LossFn) -> GradFn:
    """Returns blrax's default gradient estimator for `loss_fn`, as a `GradFn`."""

    def compute_loss(params: Any, batch: Any, key: Any) -> Any:
        return loss_fn(params, batch)

    def grad_fn(key: Any, state: Any, params: Any, batch: Any) -> Any:
        return import_blrax().noisy_value_and_grad(compute_loss, state, params, key, batch)

    return grad_fn
