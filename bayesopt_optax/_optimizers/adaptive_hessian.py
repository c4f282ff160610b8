"""The Hessian estimator that adapts its averaging rate. `docs/equations.md` gives its equations."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._compiler import control_flow, fusion
from bayesopt_optax._gaussians.base import ProbeSchedule, WhitenedProbes
from bayesopt_optax._optimizers import squared_gradients, states
from bayesopt_optax._optimizers.states import (
    HessianDiagnostics,
    Probe,
    ProbePlan,
    ScaleByIVONState,
)
from bayesopt_optax._util import devices, dtypes
from bayesopt_optax._util.trees import Leaves

# The upper bound on h's averaging rate times the relative variance of its estimate.
_NOISE_BUDGET = 0.5
# A whitened Hessian whose norm is this many times its size shows that h is still far too small.
_MAX_NORM_PER_WEIGHT = 10
# The largest response whose squares float32 can still sum.
_MAX_RESPONSE = 1e15
# Half of bfloat16's relative spacing, to which accelerators round the inputs of a matrix product.
_BFLOAT16_HALF_SPACING = 2.0**-8
# A large model averages out the noise of its single σ, so there the probe interval grows with the
# calls, while each doubling of them still holds some hundred probes.
_MIN_PROBE_INTERVAL, _MAX_PROBE_INTERVAL = 4, 16
_PROBES_PER_DOUBLING, _LARGE_MODEL_WEIGHT_COUNT = 256, 2**14


class CurvatureStatistics(NamedTuple):
    """The mean measurements of whitened probes, with responses y and noise ε.

    Attributes:
        relative_errors: (y − ε) ε, an estimate of the true curvature over c, less 1.
        response_sq_norms: |y|², for each leaf.
        noise_sq_norms: |ε|², for each leaf.
        basis_statistics: What the covariance needs to learn its basis.
    """

    relative_errors: Leaves
    response_sq_norms: Leaves
    noise_sq_norms: Leaves
    basis_statistics: Any


def _compute_gradient_change(
    state: ScaleByIVONState, means: Leaves, probe: Probe, difference: Leaves
) -> Leaves:
    """Returns the change that `probe` caused in the negative log joint's gradient, in the basis."""
    covariance, prior = states.get_covariance(state), states.get_prior(state)
    deltas = probe.perturbation.parameter_deltas
    # An entry that is not finite must not spread to others through the basis.
    grads = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), difference)
    if len(probe.grads) == 2:
        return covariance.apply_basis_transpose(optax.tree.add(grads, prior.compute_hvp(deltas)))
    # The momentum predicts the part of a single gradient that the perturbation did not cause.
    sample = optax.tree.add(dtypes.upcast_tree(means), deltas)
    gradient = covariance.apply_basis_transpose(
        optax.tree.add(grads, prior.compute_gradient(sample))
    )
    return optax.tree.sub(gradient, state.mean_rule.compute_mean_gradient(state, means))


def whiten_probe(state: ScaleByIVONState, means: Leaves, probe: Probe) -> WhitenedProbes:
    """Returns `probe` in units in which a correct c gives y = ε, without a stacking axis."""
    covariance, perturbation = states.get_covariance(state), probe.perturbation
    difference = probe.compute_gradient_difference()
    change = _compute_gradient_change(state, means, probe, difference)
    # A basis vector was not probed if many of the gradient entries that it mixes are not finite.
    finite_rms = covariance.compute_rms([jnp.isfinite(g).astype(g.dtype) for g in difference])
    is_probed = [rms > 0.95 for rms in finite_rms]

    def compute_response(change: jax.Array, unit: jax.Array, is_probed: jax.Array) -> jax.Array:
        change = jnp.where(is_probed & ~jnp.isnan(change), change, 0)
        return jnp.clip(change, -_MAX_RESPONSE * unit, _MAX_RESPONSE * unit) / unit

    units = optax.tree.mul(perturbation.std, covariance.precision)
    return WhitenedProbes(
        responses=jax.tree.map(compute_response, change, units, is_probed),
        noise=jax.tree.map(lambda flag, e: jnp.where(flag, e, 0), is_probed, perturbation.noise),
        scales=optax.tree.div(perturbation.std, states.compute_basis_std(state)),
    )


def average_probes(state: ScaleByIVONState, probes: WhitenedProbes) -> CurvatureStatistics:
    """Returns the mean statistics of stacked `probes`."""
    responses, noise, _ = probes
    return CurvatureStatistics(
        relative_errors=jax.tree.map(lambda y, e: jnp.mean((y - e) * e, 0), responses, noise),
        response_sq_norms=[jnp.sum(y * y) / len(y) for y in responses],
        noise_sq_norms=[jnp.sum(e * e) / len(e) for e in noise],
        basis_statistics=states.get_covariance(state).compute_basis_statistics(probes),
    )


def _limit_rate(
    nominal_rate: Any,
    mean_error: Any,
    error_variance: Any,
    weight_count: float,
    is_antithetic: bool,
) -> jax.Array:
    """Returns `nominal_rate`, lowered for noisy errors. A large `mean_error` is not noise."""
    variance = jnp.maximum(error_variance, 1)
    if is_antithetic:
        limit = jnp.where(mean_error > 1, mean_error**2, _NOISE_BUDGET) / variance
    else:
        signal = jnp.maximum(mean_error**2 - 10 * error_variance / weight_count, _NOISE_BUDGET)
        # One sample cannot always separate signal from noise, so it may change h by 3% in any case.
        min_limit = jnp.maximum(0.03, 3 * nominal_rate) / jnp.sqrt(variance)
        limit = jnp.maximum(signal / variance, min_limit)
    return jnp.fmin(nominal_rate, jnp.where(error_variance > 1, limit, 1))


def _compute_shrink_factor(response_ratio: jax.Array, schedule: ProbeSchedule) -> jax.Array:
    """Returns a factor on all of c, which is far too large if `response_ratio` is near 0.

    Averaging alone would take hundreds of calls to correct that, so each of the first few probes
    may lower c by up to a factor of ten.
    """
    call_count, probe_interval = dtypes.cast_like(tuple(schedule), response_ratio)
    exponent = probe_interval / _MIN_PROBE_INTERVAL * (45 / (call_count + 40)) ** 3
    return jnp.clip(16 * response_ratio, 0.01, 1) ** (exponent / 2)


class AdaptiveHessianState(NamedTuple):
    """The state of the adaptive Hessian estimator.

    Attributes:
        safe_share: The fraction of a Newton step that is stable, or 0 before any probe. It is 1 / F
            for the Frobenius norm F of a batch's whitened Hessian, which bounds every eigenvalue.
            In a plain loop it is κ over the number of weights.
        probe_factor: The factor on σ that lifts an antithetic probe above rounding errors.
        probe_limit: The standard deviation beyond which that factor is not needed.
    """

    safe_share: jax.Array
    probe_factor: jax.Array
    probe_limit: jax.Array

    @classmethod
    def init(cls, dtype: Any) -> Self:
        """Returns the state before any probe."""
        return cls(jnp.zeros((), dtype), jnp.ones((), dtype), jnp.zeros((), dtype))

    def compute_step_damping(self, state: ScaleByIVONState) -> jax.Array:
        """Returns 1, or less while h is far too small, as it is at first for unscaled inputs."""
        return jnp.minimum(_MAX_NORM_PER_WEIGHT * states.count_weights(state) * self.safe_share, 1)

    def plan_probes(self, state: ScaleByIVONState) -> ProbePlan:
        is_large = states.count_weights(state) >= _LARGE_MODEL_WEIGHT_COUNT
        max_interval = _MAX_PROBE_INTERVAL if is_large else _MIN_PROBE_INTERVAL
        interval = jnp.int32(2**31 // _PROBES_PER_DOUBLING) >> jax.lax.clz(state.hess_calls)
        # A covariance that learns a few directions at a time needs every call while h is too small.
        is_slow = states.get_covariance(state).probe_count > 1
        must_probe = (self.compute_step_damping(state) < 1) & is_slow
        return ProbePlan(jnp.clip(interval, _MIN_PROBE_INTERVAL, max_interval), must_probe)

    def get_probe_std(self, posterior_std: Leaves) -> Leaves:
        def scale_std(std: jax.Array) -> jax.Array:
            factor, limit = dtypes.cast_like((self.probe_factor, self.probe_limit), std)
            return jnp.maximum(std, jnp.minimum(factor * std, limit))

        return jax.tree.map(scale_std, posterior_std)

    def _update_probe_scale(self, state: ScaleByIVONState, means: Leaves) -> Self:
        """Returns the state whose probes span half a bfloat16 spacing of every weight.

        Rounding is then linear on average. All basis vectors share one factor, or the response to
        the largest perturbation would dominate the others. The factor stops where a probe would
        change an example's loss by 1/8, beyond which the loss is not quadratic.
        """
        squares = [dtypes.upcast(mean) ** 2 for mean in means]
        unit_std = states.get_covariance(state).compute_marginal_std()
        ratios = jax.tree.map(lambda square, std: square / std**2, squares, unit_std)
        max_ratio, max_square = (
            devices.max_over_shards(x, self.safe_share) for x in (ratios, squares)
        )
        variance = jnp.fmin(
            _BFLOAT16_HALF_SPACING**2 * max_ratio, 1 / (4 * states.count_weights(state))
        )
        return self._replace(
            probe_factor=jnp.sqrt(jax.lax.stop_gradient(state.sample_size) * variance),
            probe_limit=_BFLOAT16_HALF_SPACING * jnp.sqrt(max_square),
        )

    def _compute_safe_share(
        self, weight_count: float, response_ratio: jax.Array, is_antithetic: bool
    ) -> jax.Array:
        """Returns 1 / F, for a running mean of F² that includes `response_ratio`."""
        # One sample's response also holds the gradient's noise, which must not stop the mean.
        max_sq_norm = 1e30 if is_antithetic else (_MAX_NORM_PER_WEIGHT * weight_count) ** 2
        sq_norm = jnp.minimum(weight_count * response_ratio + 1, max_sq_norm)
        has_estimate = self.safe_share > 0
        previous = jnp.where(has_estimate, self.safe_share, 1) ** -2
        # With a correct h no eigenvalue exceeds the size, so a larger norm is discarded at once.
        previous = jnp.minimum(previous, jnp.maximum(4 * weight_count**2, 10 * sq_norm))
        return jax.lax.rsqrt(jnp.where(has_estimate, 0.7 * previous + 0.3 * sq_norm, sq_norm))

    def compute_statistics(
        self, state: ScaleByIVONState, means: Leaves, probe: Probe
    ) -> CurvatureStatistics:
        stacked = jax.tree.map(lambda x: x[None], whiten_probe(state, means, probe))
        return average_probes(state, stacked)

    def update(
        self,
        state: ScaleByIVONState,
        means: Leaves,
        statistics: CurvatureStatistics,
        is_antithetic: bool,
        schedule: ProbeSchedule,
    ) -> ScaleByIVONState:
        errors, weight_count = statistics.relative_errors, states.count_weights(state)
        noise_sq_norm = devices.sum_over_shards(statistics.noise_sq_norms, self.safe_share)
        is_probed = noise_sq_norm > 0

        def average_over_weights(sums: Any) -> jax.Array:
            total = devices.sum_over_shards(sums, self.safe_share)
            return total / jnp.where(is_probed, noise_sq_norm, 1)

        response_ratio = average_over_weights(statistics.response_sq_norms)
        rate = _limit_rate(
            nominal_rate=schedule.compute_averaging_rate(response_ratio.dtype),
            mean_error=average_over_weights(map(jnp.sum, errors)),
            error_variance=average_over_weights(jnp.sum(error * error) for error in errors),
            weight_count=weight_count,
            is_antithetic=is_antithetic,
        )
        shrink = jnp.where(is_probed, _compute_shrink_factor(response_ratio, schedule), 1)
        rate, shrink = fusion.materialize_scalars((jnp.where(is_probed, rate, 0), shrink))
        covariance, moments, rate = states.get_covariance(state).update_from_probes(
            errors, statistics.basis_statistics, rate, state.mean_rule.get_moments(), schedule
        )
        curvature = [shrink.astype(c.dtype) * c for c in covariance.precision]
        updated = states.replace_covariance(state, covariance.replace(precision=curvature))

        safe_share = self._compute_safe_share(weight_count, response_ratio, is_antithetic)
        estimator = self._replace(safe_share=jnp.where(is_probed, safe_share, self.safe_share))
        if is_antithetic:
            estimator = control_flow.apply_if(
                state.sample_size > 4 * weight_count,  # With less data, the factor cannot exceed 1.
                lambda estimator: estimator._update_probe_scale(updated, means),
                estimator._replace(probe_factor=jnp.ones_like(self.probe_factor)),
            )
        return updated._replace(
            hess_residue=state.hess_residue * shrink * (1 - rate),
            hess_rule=estimator,
            mean_rule=state.mean_rule.replace_moments(moments),
        )

    def compute_diagnostics(self, state: ScaleByIVONState) -> HessianDiagnostics:
        weight_count, dtype = states.count_weights(state), self.safe_share.dtype
        has_estimate, sq_norm = self.safe_share > 0, self.safe_share**-2
        # Even noiseless probes leave an error in h while they are few, since the mean was moving.
        error_variance = jnp.maximum(sq_norm / weight_count - 1, 0) + 0.6
        schedule = ProbeSchedule(state.hess_calls, self.plan_probes(state).probe_interval)
        variance = jnp.minimum(schedule.compute_averaging_rate(dtype) * error_variance, 1)
        # The square of a normal variable has a relative variance of 2.
        plain_variance = 2 * squared_gradients.compute_averaging_rate(state.count, dtype)
        is_plain = state.uses_squared_gradients
        variance = jnp.where(is_plain, plain_variance, jnp.where(has_estimate, variance, 0))
        # F² is the size for independent weights, and its square if they have one direction only.
        is_low_rank = sq_norm - 1 > max(1.5 * weight_count, weight_count**2 / 2)
        return HessianDiagnostics(jnp.sqrt(variance / 8), is_low_rank & has_estimate & ~is_plain)
