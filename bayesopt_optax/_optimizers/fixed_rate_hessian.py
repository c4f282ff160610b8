"""The paper's two Hessian estimators, each averaged at a rate that the user sets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bayesopt_optax._gaussians.base import ProbeSchedule
from bayesopt_optax._optimizers import states
from bayesopt_optax._optimizers.states import HessianDiagnostics, Probe, ScaleByIVONState
from bayesopt_optax._util import dtypes, trees
from bayesopt_optax._util.trees import Leaves


def _update_hessian_ema(
    state: ScaleByIVONState, errors: Leaves, rate: jax.Array
) -> ScaleByIVONState:
    """Returns `state` with h' = h + d + d² / (2 c), for d = `rate` × `errors` = (1 − b2)(ĥ − h).

    In float32, an increment keeps the digits that b2 h + (1 − b2) ĥ loses when b2 is near 1.
    """

    def update_leaf(h: jax.Array, c: jax.Array, error: jax.Array) -> jax.Array:
        d = rate.astype(error.dtype) * error
        return h + (d + d * (d / (2 * c)))

    hess, curvature = trees.get_float_leaves(state.hess), states.get_covariance(state).precision
    updated = states.replace_hessian(state, jax.tree.map(update_leaf, hess, curvature, errors))
    return updated._replace(hess_residue=state.hess_residue - rate * state.hess_residue)


def _make_unknown_diagnostics(state: ScaleByIVONState) -> HessianDiagnostics:
    return HessianDiagnostics(jnp.full_like(state.sample_size, jnp.nan), jnp.array(False))


class PriceEstimatorState(NamedTuple):
    """Price's estimator, ĥ = g (θ − m) / σ².

    Attributes:
        hess_rate: 1 − b2.
        inverse_bound: 1 / `hess_clip`, which keeps the state finite. |ĥ| is at most h over this.
    """

    hess_rate: jax.Array
    inverse_bound: jax.Array

    def plan_probes(self, state: ScaleByIVONState) -> None:
        return None

    def get_probe_std(self, posterior_std: Leaves) -> Leaves:
        return posterior_std

    def compute_statistics(self, state: ScaleByIVONState, means: Leaves, probe: Probe) -> Leaves:
        """Returns ĥ − h."""

        def compute_error(
            h: jax.Array, c: jax.Array, g: jax.Array, z: jax.Array, mean: jax.Array
        ) -> jax.Array:
            ess, inverse_bound = dtypes.cast_like((state.sample_size, self.inverse_bound), h)
            z_over_variance = z * c * ess
            # Rounding to half precision changes the noise's variance, or removes it. Weighting h by
            # the noise that remains keeps the true curvature as the fixed point.
            baseline = h * (z * z_over_variance) if mean.dtype.itemsize < 4 else h
            error = g * z_over_variance - baseline
            bound = jnp.abs(h) / jnp.where(inverse_bound > 0, inverse_bound, 1)
            clipped = jnp.clip(error, -bound - h, bound - h)
            return jnp.where(jnp.isfinite(error) & (inverse_bound > 0), clipped, error)

        covariance = states.get_covariance(state)
        return jax.tree.map(
            compute_error,
            trees.get_float_leaves(state.hess),
            covariance.precision,
            covariance.apply_basis_transpose(probe.compute_gradient_difference()),
            probe.perturbation.basis_deltas,
            means,
        )

    def update(
        self,
        state: ScaleByIVONState,
        means: Leaves,
        statistics: Leaves,
        is_antithetic: bool,
        schedule: ProbeSchedule,
    ) -> ScaleByIVONState:
        return _update_hessian_ema(state, statistics, self.hess_rate)

    def compute_diagnostics(self, state: ScaleByIVONState) -> HessianDiagnostics:
        return _make_unknown_diagnostics(state)


def _compute_gradsq_errors(state: ScaleByIVONState, *grads: Leaves) -> Leaves:
    """Returns ess g² − h, averaged over `grads`."""
    weight = state.sample_size / len(grads)
    return jax.tree.map(
        lambda h, *samples: sum(weight.astype(h.dtype) * g * g for g in samples) - h,
        trees.get_float_leaves(state.hess),
        *grads,
    )


class GradsqEstimatorState(NamedTuple):
    """The paper's squared-gradient estimator, ĥ = ess g².

    Attributes:
        gradsq_rate: 1 − b2.
    """

    gradsq_rate: jax.Array

    def plan_probes(self, state: ScaleByIVONState) -> None:
        return None

    def get_probe_std(self, posterior_std: Leaves) -> Leaves:
        return posterior_std

    def compute_statistics(self, state: ScaleByIVONState, means: Leaves, probe: Probe) -> Leaves:
        """Returns ĥ − h."""
        return _compute_gradsq_errors(state, *probe.grads)

    def update(
        self,
        state: ScaleByIVONState,
        means: Leaves,
        statistics: Leaves,
        is_antithetic: bool,
        schedule: ProbeSchedule,
    ) -> ScaleByIVONState:
        return _update_hessian_ema(state, statistics, self.gradsq_rate)

    def update_from_gradient(self, state: ScaleByIVONState, grads: Leaves) -> ScaleByIVONState:
        """Returns `state` with h updated from `grads` alone. This estimator needs no sample."""
        return _update_hessian_ema(state, _compute_gradsq_errors(state, grads), self.gradsq_rate)

    def compute_diagnostics(self, state: ScaleByIVONState) -> HessianDiagnostics:
        return _make_unknown_diagnostics(state)
