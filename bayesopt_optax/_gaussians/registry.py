"""The covariance structures, by name and by the type of their stored factors."""

from collections.abc import Collection
from typing import Any

from bayesopt_optax._gaussians.base import Covariance, TrainableCovariance
from bayesopt_optax._gaussians.diagonal import DiagonalCovariance
from bayesopt_optax._gaussians.full import FullCovariance, FullFactors
from bayesopt_optax._gaussians.kronecker import KroneckerCovariance, LayerFactors, LeafFactors
from bayesopt_optax._gaussians.low_rank import LowRankCovariance, LowRankFactors
from bayesopt_optax._util import trees
from bayesopt_optax._util.trees import Leaves, Tree

TRAINABLE_TYPES: dict[str, type[TrainableCovariance]] = {
    "diagonal": DiagonalCovariance,
    "kronecker": KroneckerCovariance,
    "full": FullCovariance,
}
COVARIANCE_TYPES: dict[str, type[Covariance]] = {**TRAINABLE_TYPES, "low_rank": LowRankCovariance}
COVARIANCE_NAMES: dict[type, str] = {
    tuple: "diagonal",
    LayerFactors: "kronecker",
    LeafFactors: "kronecker",
    FullFactors: "full",
    LowRankFactors: "low_rank",
}


def check_covariance_name(name: Any, supported: Collection[str]) -> None:
    """Raises unless a user's `covariance` argument is one of the `supported` names."""
    if not isinstance(name, str) or name not in supported:
        choices = ", ".join(f'"{x}"' for x in supported)
        raise ValueError(f"`covariance` is {name!r}. Pass one of {choices}.")


def get_covariance_name(factors: Any) -> str:
    """Returns the name of the structure that stores these `factors`."""
    return COVARIANCE_NAMES[type(factors)]


def make_covariance(template: Tree, precision: Leaves, factors: Any) -> Covariance:
    """Returns the covariance with stored `factors`, over the floating leaves of `template`."""
    paths = tuple(trees.get_float_leaves_by_path(template))
    return COVARIANCE_TYPES[get_covariance_name(factors)](paths, precision, factors)
