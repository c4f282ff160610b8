"""Hessian estimation inside `auto_ivon`'s `update`, for loops that do not call `update_hessian`.

`update` does not see the sampling noise, so it uses the variance of the gradient f. For a
likelihood that fits the data, minibatches add h (1 / B − 1 / N) to it, and sampling adds h / ess.
"""

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._compiler import control_flow, fusion
from bayesopt_optax._gaussians import sampling
from bayesopt_optax._gaussians.base import ProbeSchedule
from bayesopt_optax._optimizers import states
from bayesopt_optax._optimizers.adam_newton import AdamNewtonState
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._util import devices, trees
from bayesopt_optax._util.trees import Leaves

# h is averaged over the last 1 / 8 of the updates so far.
_AVERAGING_RATE = 8
# The number of updates for each one that contributes to the covariance's basis.
_BASIS_INTERVAL = 4
# κ grows while Σ f f̄ / c is above this threshold, and otherwise decays.
_AGREEMENT_THRESHOLD, _MAX_NEWTON_GAIN = 0.25, 1e8


def compute_averaging_rate(count: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Returns the weight of a new estimate of h after `count` updates."""
    return jnp.minimum(_AVERAGING_RATE / (count.astype(dtype) + 1), 0.5)


def compute_fisher_samples(
    state: ScaleByIVONState, gradients: Leaves, inverse_batch_size: jax.Array
) -> list[Leaves]:
    """Returns independent random vectors in the basis whose covariances sum to the curvature."""
    assert isinstance(state.mean_rule, AdamNewtonState)
    minibatch_variance = jnp.maximum(inverse_batch_size - 1 / state.example_count, 0)
    variance = (minibatch_variance + 1 / state.sample_size) * (1 + state.mean_rule.noise_share)
    scale = fusion.materialize_scalars(jax.lax.rsqrt(variance))
    residuals = optax.tree.sub(gradients, state.mean_rule.get_moments().first_moment)
    samples = [[scale.astype(residual.dtype) * residual for residual in residuals]]
    prior = states.get_prior(state)
    if prior.get_blocks():  # `update` has no key. Any fixed one serves to estimate a known matrix.
        (noise,) = sampling.draw_noise(jax.random.key(0), [gradients], state.count)
        prior_sample = prior.apply_block_root(noise)
        samples.append(states.get_covariance(state).apply_basis_transpose(prior_sample))
    return samples


def update_hessian(
    state: ScaleByIVONState, samples: list[Leaves], is_enabled: jax.Array
) -> ScaleByIVONState:
    """Returns `state` with h moved toward the squares of `samples`, if `is_enabled`."""
    rate = fusion.materialize_scalars(compute_averaging_rate(state.count, state.sample_size.dtype))
    hess = trees.get_float_leaves(state.hess)
    estimates = jax.tree.map(lambda *values: sum(x * x for x in values), *samples)
    if state.prior_terms:  # h includes the curvature of a `Prior`.
        curvature = states.get_prior(state).get_uncorrelated_curvature(hess)
        curvature = states.get_covariance(state).apply_basis_transpose(curvature, squared=True)
        estimates = optax.tree.add(estimates, curvature)

    def update_leaf(old: jax.Array, estimate: jax.Array) -> jax.Array:
        new = old + rate.astype(old.dtype) * (estimate - old)
        return jnp.where(is_enabled & jnp.isfinite(new), new, old)

    return state._replace(
        hess=trees.replace_float_leaves(state.hess, jax.tree.map(update_leaf, hess, estimates)),
        hess_residue=jnp.where(is_enabled, (1 - rate) * state.hess_residue, state.hess_residue),
    )


def update_newton_gain(
    state: ScaleByIVONState, gradients: Leaves, gain: jax.Array, is_enabled: jax.Array
) -> jax.Array:
    """Returns the next value of `gain`, the factor κ ≥ 1 by which c overstates the curvature.

    Far from the optimum, squared gradients overstate it by the squared standardized residuals, so
    Newton's step would stall. There Σ f f̄ / c is about 1, whereas near the optimum it is about 0,
    and negative if steps overshoot. The sum is 0 unless `is_enabled`.
    """
    # With the `where` inside the sum, XLA does not store f and c, which saves a sixth of a step.
    products = jax.tree.map(
        lambda f, mean, c: jnp.sum(jnp.where(is_enabled, f * mean / c, 0)),
        gradients,
        state.mean_rule.get_moments().first_moment,
        states.get_covariance(state).precision,
    )
    agreement = jnp.clip(devices.sum_over_shards(products, state.sample_size), -1, 1)
    gain = jnp.fmax(gain, 1) * jnp.exp((agreement - _AGREEMENT_THRESHOLD) / 2)
    return jnp.minimum(jnp.fmax(gain, 1), _MAX_NEWTON_GAIN)


def update_basis(
    state: ScaleByIVONState, samples: list[Leaves], count: jax.Array, is_enabled: jax.Array
) -> ScaleByIVONState:
    """Returns `state` with its basis moved toward the eigenvectors of the `samples`' covariance."""
    if not states.get_covariance(state).learns_basis_from_gradients:
        return state

    def update(state: ScaleByIVONState) -> ScaleByIVONState:
        covariance, moments = states.get_covariance(state).update_basis_from_gradients(
            jax.tree.map(lambda *values: sum(values), *samples),
            state.mean_rule.get_moments(),
            ProbeSchedule(count, _BASIS_INTERVAL),
        )
        mean_update = state.mean_rule.replace_moments(moments)
        return states.replace_covariance(state, covariance)._replace(mean_rule=mean_update)

    return control_flow.apply_if(is_enabled & (count % _BASIS_INTERVAL == 0), update, state)
