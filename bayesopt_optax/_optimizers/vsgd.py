"""VSGD: variational stochastic gradient descent."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import fusion
from bayesopt_optax._optimizers import state_trees
from bayesopt_optax._util import checks, devices, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Tree

# The authors' v0 at their default γ.
_REFERENCE_V0 = 1e-8 / (1e-8 + 5e-5)
# Below this σ², γ and eps shrink in proportion, so that they do not dominate small gradients.
_SMALL_VARIANCE = 1e-6
_MIN_SHRINK_FACTOR = 1e-26


class ScaleByVSGDState(NamedTuple):
    """State of `scale_by_vsgd`.

    Attributes:
        count: Number of updates so far, t.
        mean: Posterior mean of the true gradient, μ.
        drift_rate: Gamma rate for how fast the true gradient drifts, b_s.
        noise_rate: Gamma rate for the noise of the minibatch gradient, b_o.
        gamma_shape: Shape of both Gamma distributions, a. A rate over it is a variance.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name for it hides `tuple.count`.
    mean: Tree
    drift_rate: Tree
    noise_rate: Tree
    gamma_shape: jax.Array


def scale_by_vsgd(
    *,
    prior_strength: ArrayLike = 1e-8,
    variance_ratio: ArrayLike = 30.0,
    kappa1: ArrayLike = 0.81,
    kappa2: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    init_variance: ArrayLike | None = None,
) -> optax.GradientTransformation:
    """Turns gradients into VSGD's direction, μ' / (√(μ'² + σ²) + eps).

    This is `vsgd` without weight decay and the learning rate; see there for the arguments.

    Examples:
        >>> tx = optax.chain(bo.scale_by_vsgd(), optax.scale_by_learning_rate(0.01))
    """
    checks.check_scalars(
        checks.POSITIVE, prior_strength=prior_strength, variance_ratio=variance_ratio
    )
    checks.check_scalars(checks.ABOVE_HALF, kappa1=kappa1, kappa2=kappa2)
    checks.check_scalars(checks.NON_NEGATIVE, eps=eps)
    checks.check_optional_scalars(checks.POSITIVE, init_variance=init_variance)
    gamma_shape = prior_strength + 0.5

    def init(params: Tree) -> ScaleByVSGDState:
        v0 = _REFERENCE_V0 if init_variance is None else init_variance
        mean = state_trees.make_state_tree(params, 0)
        return ScaleByVSGDState(
            count=jnp.zeros([], jnp.int32),
            mean=mean,
            drift_rate=state_trees.make_state_tree(params, gamma_shape * v0),
            noise_rate=state_trees.make_state_tree(params, variance_ratio * gamma_shape * v0),
            gamma_shape=jnp.array(
                gamma_shape, dtypes.get_compute_dtype(*trees.get_float_leaves(mean))
            ),
        )

    def update(
        updates: optax.Updates, state: ScaleByVSGDState, params: Tree = None
    ) -> tuple[optax.Updates, ScaleByVSGDState]:
        checks.check_state_type(state, ScaleByVSGDState)
        grads = state_trees.select_trained_leaves(state.mean, updates, "grads")
        count = jnp.asarray(optax.safe_increment(state.count))
        t = count.astype(state.gamma_shape.dtype)
        rates = fusion.materialize_scalars((1 / t**kappa1, 1 / t**kappa2))
        coefficients = _Coefficients(gamma_shape, prior_strength, variance_ratio, eps, *rates)
        v0_factors = (
            _compute_v0_factors(state, grads) if init_variance is None else [None] * len(grads)
        )
        beliefs = map(
            _GradientBelief,
            *map(trees.get_float_leaves, (state.mean, state.drift_rate, state.noise_rate)),
        )
        results = list(
            map(functools.partial(_update_leaf, coefficients), grads, beliefs, v0_factors)
        )
        steps = [step for step, _ in results]
        fields = {
            name: trees.replace_float_leaves(
                getattr(state, name), (getattr(belief, name) for _, belief in results)
            )
            for name in _GradientBelief._fields
        }
        state = ScaleByVSGDState(count=count, gamma_shape=jnp.array(gamma_shape, t.dtype), **fields)
        return state_trees.make_updates(state.mean, steps, updates, params), state

    return optax.GradientTransformation(init, update)


class _Coefficients(NamedTuple):
    """The scalars of one step: a, γ, K, eps, t^−κ1 and t^−κ2."""

    gamma_shape: ArrayLike
    prior_strength: ArrayLike
    variance_ratio: ArrayLike
    eps: ArrayLike
    drift_step_size: ArrayLike
    noise_step_size: ArrayLike


class _GradientBelief(NamedTuple):
    """One leaf's μ, b_s and b_o."""

    mean: jax.Array
    drift_rate: jax.Array
    noise_rate: jax.Array


@jax.jit
def _update_leaf(
    coefficients: _Coefficients,
    grad: jax.Array,
    belief: _GradientBelief,
    v0_factor: jax.Array | None,
) -> tuple[jax.Array, _GradientBelief]:
    """Returns one leaf's direction and new belief. `v0_factor` is None if v0 was given."""
    mean, drift, noise = belief
    a, gamma, ratio, eps, rho1, rho2 = dtypes.cast_like(coefficients, mean)
    # b_s b_o / (b_s + b_o), so the gain k is this over b_o, and 1 − k is this over b_s. Only this
    # array reads both rates, so XLA stores it and then updates the three state arrays in place.
    joint_rate = fusion.force_fusion(drift / (1 + drift / noise))
    if v0_factor is None:
        variance, shrink = 1 / a * joint_rate, jnp.ones_like(a)
    else:
        # v0 cancels in the gain, and the first step replaces both rates. So the first gradient's
        # scale enters only through that step's σ² and lower bounds.
        variance = v0_factor.astype(mean.dtype) / a * joint_rate
        shrink = jnp.clip(variance / _SMALL_VARIANCE, _MIN_SHRINK_FACTOR, 1)
    prior_rate, mean_change = gamma * shrink, (grad - mean) * (1 - joint_rate / drift)
    drift = (1 - rho1) * drift + rho1 * (prior_rate + (variance + mean_change**2) / 2)
    # The condition always holds. It makes XLA compute b_s' before it overwrites μ.
    mean = jnp.where(drift >= 0, mean + (grad - mean) * (joint_rate / noise), drift)
    noise = (1 - rho2) * noise + rho2 * (ratio * prior_rate + (variance + (mean - grad) ** 2) / 2)
    direction = mean / (jnp.sqrt(mean**2 + variance) + eps * shrink)
    return direction, _GradientBelief(mean, drift, noise)


def _compute_v0_factors(state: ScaleByVSGDState, grads: Leaves) -> Leaves:
    """Returns, for each leaf, its first mean squared gradient over v0, and 1 after that step.

    The squares are summed in every step, because a conditional would make a GPU's host wait.
    """
    replicated = state.gamma_shape
    sq_norms = [devices.sum_over_shards([jnp.sum(g * g)], replicated) for g in grads]
    sizes = [devices.get_global_size([g], replicated) for g in grads]
    mean_square = devices.sum_over_shards(sq_norms, replicated) / sum(sizes)
    min_factor = jnp.clip(10 * mean_square / _REFERENCE_V0, _MIN_SHRINK_FACTOR, 1)
    min_factor = fusion.materialize_scalars(jnp.where(mean_square > 0, min_factor, 1))
    is_first_step = state.count == 0

    def compute_factor(sq_norm: jax.Array, size: float) -> jax.Array:
        return jnp.where(is_first_step, jnp.fmax(sq_norm / (size * _REFERENCE_V0), min_factor), 1)

    return fusion.materialize_scalars(list(map(compute_factor, sq_norms, sizes)))


def vsgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    prior_strength: ArrayLike = 1e-8,
    variance_ratio: ArrayLike = 30.0,
    kappa1: ArrayLike = 0.81,
    kappa2: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    init_variance: ArrayLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Tree | Callable[[Tree], Tree] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """VSGD, which infers the true gradient from noisy ones. A drop-in for `optax.adamw`.

    For each weight, with gradient g, a = γ + ½ and t = 1, 2, …:

        k    = b_s / (b_s + b_o)
        μ'   = (1 − k) μ + k g
        σ²   = 1 / (a/b_s + a/b_o)
        b_s' = (1 − t^−κ1) b_s + t^−κ1 (γ  + ½ (σ² + (μ' − μ)²))
        b_o' = (1 − t^−κ2) b_o + t^−κ2 (Kγ + ½ (σ² + (μ' − g)²))
        θ'   = θ − lr (μ' / (√(μ'² + σ²) + eps) + weight_decay θ)

    starting from μ = 0, b_s = a v0 and b_o = K a v0. It differs from the authors' code in the
    default v0, and in not adding 5e-5 to a.

    Args:
        learning_rate: lr, a number or a schedule.
        prior_strength: γ, which also bounds the inferred noise from below.
        variance_ratio: K, the prior ratio of gradient noise to gradient drift.
        kappa1: κ1 in (0.5, 1]. Larger values average the drift over more steps.
        kappa2: κ2 in (0.5, 1]. Larger values average the noise over more steps.
        eps: Added to the denominator.
        init_variance: v0. None suits a loss of any scale: v0 follows the first squared gradient,
            and γ and eps shrink in proportion where σ² is below 1e-6. A number fixes all three.
        weight_decay: Decoupled weight decay, a number or a schedule.
        mask: A tree of booleans, or a function of the parameters that returns one, which is True
            for the leaves to decay.

    Returns:
        An Optax transformation whose `update` needs `params`.

    Examples:
        >>> tx = bo.vsgd(0.1)
        >>> params = jnp.array([1.0, -2.0])
        >>> state = tx.init(params)
        >>> for _ in range(5):
        ...     grads = jax.grad(lambda w: jnp.sum(w**2))(params)
        ...     updates, state = tx.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(jnp.sum(params**2) < 5)
        True

    References:
        Chen, Kuzina, Esmaeili and Tomczak, "Variational Stochastic Gradient Descent for Deep Neural
        Networks", TMLR 2025, arXiv:2404.06549.
    """
    checks.check_scalars_or_schedules(
        checks.NON_NEGATIVE, learning_rate=learning_rate, weight_decay=weight_decay
    )
    chain = optax.chain(
        scale_by_vsgd(
            prior_strength=prior_strength,
            variance_ratio=variance_ratio,
            kappa1=kappa1,
            kappa2=kappa2,
            eps=eps,
            init_variance=init_variance,
        ),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
    return state_trees.with_full_precision(chain, "VSGD")
