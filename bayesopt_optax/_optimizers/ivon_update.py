"""IVON's update as published, in the basis of the state's covariance."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import control_flow
from bayesopt_optax._gaussians.base import GradientMoments, ProbeSchedule
from bayesopt_optax._optimizers import call_order, state_trees, states
from bayesopt_optax._optimizers.adaptive_hessian import AdaptiveHessianState
from bayesopt_optax._optimizers.fixed_rate_hessian import GradsqEstimatorState, PriceEstimatorState
from bayesopt_optax._optimizers.states import HessianEstimator, ScaleByIVONState
from bayesopt_optax._util import checks, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Tree

_PUBLISHED_B2 = 0.99999


class MomentumState(NamedTuple):
    """The momentum of the published update.

    Attributes:
        momentum: u, the running mean of the loss's gradient in the covariance's basis.
        momentum_weight: 1 − b1^t, the sum of the gradients' weights in it.
    """

    momentum: Tree
    momentum_weight: jax.Array

    def compute_mean_gradient(self, state: ScaleByIVONState, means: Leaves) -> Leaves:
        prior_gradient = states.get_prior(state).compute_gradient(dtypes.upcast_tree(means))
        correction = 1 / jnp.where(self.momentum_weight > 0, self.momentum_weight, 1)
        return jax.tree.map(
            lambda u, prior: correction.astype(u.dtype) * u + prior,
            trees.get_float_leaves(self.momentum),
            states.get_covariance(state).apply_basis_transpose(prior_gradient),
        )

    def compute_mean_gradient_variance(self) -> Leaves:
        return [jnp.full((), jnp.nan, u.dtype) for u in trees.get_float_leaves(self.momentum)]

    def has_moved(self) -> jax.Array:
        return jnp.array(True)

    def get_moments(self) -> GradientMoments:
        return GradientMoments(trees.get_float_leaves(self.momentum), [])

    def replace_moments(self, moments: GradientMoments) -> Self:
        return self._replace(
            momentum=trees.replace_float_leaves(self.momentum, moments.first_moment)
        )

    def add_gradient(self, gradients: Leaves, b1: ArrayLike, should_update: Any) -> "MomentumState":
        """Returns the state with u' = `b1` u + (1 − `b1`) `gradients`, if `should_update`."""

        def update_mean(mean: jax.Array, value: Any) -> jax.Array:
            decay, rate = dtypes.cast_like((b1, 1 - b1), mean)
            return jnp.where(should_update, decay * mean + rate * value, mean)

        momentum = jax.tree.map(update_mean, trees.get_float_leaves(self.momentum), gradients)
        weight = update_mean(self.momentum_weight, 1)
        return MomentumState(trees.replace_float_leaves(self.momentum, momentum), weight)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IVONConfig:
    """The arguments that `ivon` and `evon` share, and the update that they define."""

    ess: ArrayLike
    hess_init: ArrayLike
    b1: ArrayLike
    b2: optax.ScalarOrSchedule | None
    weight_decay: ArrayLike
    clip_radius: ArrayLike
    debias: bool
    rescale_lr: bool
    check_order: bool
    uses_gradsq: bool = False
    hess_clip: ArrayLike = math.inf

    def __post_init__(self) -> None:
        checks.check_scalars(checks.POSITIVE, ess=self.ess, hess_init=self.hess_init)
        checks.check_scalars(checks.HALF_OPEN_UNIT_INTERVAL, b1=self.b1)
        if self.b2 is not None:
            checks.check_scalars_or_schedules(checks.CLOSED_UNIT_INTERVAL, b2=self.b2)
        checks.check_scalars(checks.NON_NEGATIVE, weight_decay=self.weight_decay)
        checks.check_scalars(
            checks.POSITIVE_OR_INF, clip_radius=self.clip_radius, hess_clip=self.hess_clip
        )

    def _make_estimator(self, count: jax.Array, dtype: Any, adaptive: HessianEstimator) -> Any:
        """Returns the Hessian estimator after `count` updates, which by default is `adaptive`."""
        if self.b2 is None:  # Squared gradients are never negative, so a falling rate is enough.
            rate = ProbeSchedule(count, 1).compute_averaging_rate(dtype)
            return GradsqEstimatorState(rate) if self.uses_gradsq else adaptive
        rate = jnp.array(1 - (self.b2(count) if callable(self.b2) else self.b2), dtype)
        if self.uses_gradsq:
            return GradsqEstimatorState(rate)
        return PriceEstimatorState(rate, 1 / dtypes.make_scalar(self.hess_clip, dtype))

    def _make_state_fields(self, count: jax.Array, dtype: Any, adaptive: Any) -> dict[str, Any]:
        """Returns the state's fields that follow the arguments."""
        return {
            "sample_size": dtypes.make_scalar(self.ess, dtype),
            "prior_curvature": dtypes.make_scalar(self.weight_decay, dtype),
            "hess_rule": self._make_estimator(count, dtype, adaptive),
        }

    def init(self, params: Tree) -> ScaleByIVONState:
        """Returns a state with a diagonal covariance."""
        fields = states.init_common_fields(params, self.hess_init)
        dtype = fields["hess_residue"].dtype
        return ScaleByIVONState(
            **fields,
            **self._make_state_fields(fields["count"], dtype, AdaptiveHessianState.init(dtype)),
            posterior_temperature=jnp.ones((), dtype),
            mean_rule=MomentumState(state_trees.make_state_tree(params, 0), jnp.zeros((), dtype)),
        )

    def _compute_direction(
        self, state: ScaleByIVONState, means: Leaves, should_update: Any
    ) -> Leaves:
        """Returns c clip((u / (1 − b1^t) + δ m) / (h + δ)) for the weights, or zeros."""
        momentum, covariance = state.mean_rule, states.get_covariance(state)
        assert isinstance(momentum, MomentumState)
        if not self.debias:
            momentum = momentum._replace(momentum_weight=jnp.ones_like(momentum.momentum_weight))
        # A learned h can fall far below `hess_init`. Steps stay no longer than with the published
        # b2, so that the learning rates that suit the paper's defaults remain stable.
        hess_init = jnp.asarray(self.hess_init, state.sample_size.dtype)
        decayed_init = hess_init * _PUBLISHED_B2 ** state.count.astype(hess_init.dtype)
        scalars = (
            decayed_init if self.b2 is None else 0,
            self.clip_radius,
            hess_init + state.prior_curvature if self.rescale_lr else 1,
        )

        def compute_leaf_step(gradient: jax.Array, c: jax.Array) -> jax.Array:
            min_curvature, radius, scale = dtypes.cast_like(scalars, c)
            step = scale * jnp.clip(gradient / jnp.maximum(c, min_curvature), -radius, radius)
            return jnp.where(should_update, step, 0)

        gradients = momentum.compute_mean_gradient(state, means)
        return covariance.apply_basis(
            jax.tree.map(compute_leaf_step, gradients, covariance.precision)
        )

    def compute_step(
        self, state: ScaleByIVONState, grads: Leaves, means: Leaves, is_active: Any = True
    ) -> tuple[Leaves, ScaleByIVONState, Any]:
        """Returns the step, the new state, and whether the call order and `grads` were valid.

        Unless they were and `is_active`, the step is 0 and the momentum is unchanged.
        """
        state, is_finite = call_order.record_gradient(state, grads)
        if isinstance(state.hess_rule, GradsqEstimatorState):
            is_enabled = is_finite & call_order.needs_squared_gradients(state, self.check_order)
            updated = state.hess_rule.update_from_gradient(state, grads)
            state = control_flow.select(is_enabled, updated, state)
        state, is_in_order = call_order.record_update(
            state, self.check_order and not self.uses_gradsq
        )
        state = state._replace(
            **self._make_state_fields(state.count, state.sample_size.dtype, state.hess_rule)
        )
        is_valid = is_in_order & is_finite
        gradients = states.get_covariance(state).apply_basis_transpose(grads)
        assert isinstance(state.mean_rule, MomentumState)
        momentum = state.mean_rule.add_gradient(gradients, self.b1, is_valid & is_active)
        state = state._replace(mean_rule=momentum)
        return self._compute_direction(state, means, is_valid & is_active), state, is_valid
