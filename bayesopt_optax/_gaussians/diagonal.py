"""A diagonal covariance: independent weights."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._gaussians.base import (
    GradientMoments,
    OrthogonalCovariance,
    PriorCurvature,
    ProbeSchedule,
    WhitenedProbes,
)
from bayesopt_optax._util.trees import Leaves, Path


def update_precision(precision: Leaves, relative_errors: Leaves, rate: jax.Array) -> Leaves:
    """Returns c (1 + min(d + d² / 2, |d + 1| + 1)), for d = `rate` × `relative_errors`.

    IVON's d² / 2 keeps c positive. Beyond |d| = 2 it would overshoot, so the factor continues
    linearly, and one probe can correct a precision that is far too small.
    """

    def update_leaf(c: jax.Array, relative_error: jax.Array) -> jax.Array:
        d = rate.astype(relative_error.dtype) * relative_error
        return c + c * jnp.minimum(d + d * d / 2, jnp.abs(d + 1) + 1)

    return jax.tree.map(update_leaf, precision, relative_errors)


class DiagonalCovariance(OrthogonalCovariance):
    """T is the identity, and `factors` is `()`."""

    @classmethod
    def init(cls, precision: dict[Path, jax.Array]) -> Self:
        return cls(tuple(precision), list(precision.values()), ())

    def apply_basis(self, coordinates: Leaves, squared: bool = False) -> Leaves:
        return coordinates

    def apply_basis_transpose(self, gradients: Leaves, squared: bool = False) -> Leaves:
        return gradients

    def compute_rms(self, values: Leaves) -> Leaves:
        return jax.tree.map(jnp.abs, values)

    def marginalize(self, is_kept: Sequence[bool]) -> tuple[Self, list[bool]]:
        return self, list(is_kept)

    def add_prior_precision(self, prior: PriorCurvature) -> Self:
        prior_precision = prior.compute_diagonal(self.precision)
        return self.replace(precision=optax.tree.add(self.precision, prior_precision))

    def compute_basis_statistics(self, probes: WhitenedProbes) -> tuple[()]:
        return ()

    def update_from_probes(
        self,
        relative_errors: Leaves,
        basis_statistics: Any,
        rate: jax.Array,
        moments: GradientMoments,
        schedule: ProbeSchedule,
    ) -> tuple[Self, GradientMoments, jax.Array]:
        precision = update_precision(self.precision, relative_errors, rate)
        return self.replace(precision=precision), moments, rate
