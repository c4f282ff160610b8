"""Diagnostics of an IVON run, computed from its state, and the messages that give the remedies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesopt_optax._optimizers import states
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._training.groups import ParameterGroup
from bayesopt_optax._util import dtypes, trees

# The mean has converged within this many σ at temperature 1, and a distance is significant at this
# many times its noise.
_MAX_Z_SCORE = 3
# The largest fraction of h that may be its initial value. In a large model, half of the sum of h
# may be: weights that the data hardly constrain take far longer, and matter little.
_MAX_INIT_SHARE, _LARGE_MODEL_WEIGHT_COUNT = 0.1, 1000
# In a large model, rarely active units get rare, huge gradients, which look like a distance. So a
# leaf's distance counts only if this fraction of its weights is far, as it is for normal errors.
_MIN_FAR_FRACTION = 0.3
# The largest relative noise in the mean of all σ, and the fewest calls that show h has converged.
_MAX_STD_NOISE, _MIN_CALL_COUNT = 0.02, 500
# Weights have diverged at this many prior σ, if the Newton step back is this fraction of them.
_MAX_PRIOR_Z_SCORE, _MIN_RESTORING_STEP_RATIO = 5, 0.1
# At this many prior σ, any unconverged weights have diverged, even if a huge h has frozen them.
_DIVERGED_Z_SCORE = 1000
# A flatter prior than this says nothing of how large weights should be.
_MIN_PRIOR_PRECISION = 1e-4
# Beyond this ratio of σ to the weights, a layer passes on mostly sampling noise.
_MAX_STD_TO_WEIGHT = 2
_MIN_FINITE_FRACTION = 0.99
_CORRELATION_REMEDY = 'Center the inputs, or pass `covariance="kronecker"` or "full".'
DIVERGENCE_MESSAGE = (
    "The run has diverged: weights are not finite, or are far past their optimum.\nCheck the data "
    "for NaN, standardize it, make the loss a mean, and restart at a lower learning rate."
)
_NONFINITE_MESSAGE = (
    "Over 1% of recent gradients were not finite, and their updates were skipped.\nCheck the data "
    "for NaN. If samples overflow the loss, lower `temperature`. In a plain loop, give "
    "`optax.MultiSteps` `should_skip_update_fn=optax.skip_not_finite`."
)
_COLLAPSE_MESSAGE = (
    "The posterior has collapsed to the prior, which sets σ in most layers.\nLeave `temperature` "
    "at None or lower it, and standardize the inputs. In a plain loop, take the gradient at "
    "`sample_params`."
)


class IVONLeafSummary(NamedTuple):
    """One leaf of `Summary.ivon`.

    Attributes:
        weight: The root mean square of the weights.
        std: The mean of σ.
        std_to_weight: `std / weight`. Near 0, the posterior is a point estimate.
        init_share: The mean fraction of h + δ that is still `hess_init`. Near 1, σ is not learned.
        prior_share: The mean fraction of h + δ that is δ. Near 1, the data do not constrain it.
        std_noise: The relative noise in each σ, or NaN if the optimizer was given a `b2`.
        distance: The root mean square of the remaining Newton step, in σ. It understates a
            distance along directions whose correlations the covariance omits.
        distance_noise: The part of that which is minibatch noise. Only `auto_ivon` measures it.
        temperature: The temperature in use, whether it was passed or is the default.
        prior_precision: The same for the prior's precision. It is 0 with a `Prior`.
    """

    weight: jax.Array
    std: jax.Array
    std_to_weight: jax.Array
    init_share: jax.Array
    prior_share: jax.Array
    std_noise: jax.Array
    distance: jax.Array
    distance_noise: jax.Array
    temperature: jax.Array
    prior_precision: jax.Array


class Findings(NamedTuple):
    """For each check, whether a run has failed it. `docs/diagnostics.md` defines them."""

    diverged: jax.Array
    held: jax.Array
    far: jax.Array
    unplaced: jax.Array
    unlearned: jax.Array
    noisy: jax.Array
    correlated: jax.Array
    collapsed: jax.Array
    nonfinite_gradients: jax.Array


class _LeafInputs(NamedTuple):
    """One leaf's arrays. `gradient`, its variance and `basis_std` are in the covariance's basis."""

    mean: jax.Array
    std: jax.Array
    basis_std: jax.Array
    gradient: jax.Array
    gradient_variance: jax.Array
    newton_step: jax.Array
    prior_offset: jax.Array
    prior_curvature: jax.Array


class _LeafResult(NamedTuple):
    """One leaf's `row` of the summary, and what the findings need beside it."""

    row: IVONLeafSummary
    shape: tuple[int, ...]
    far_fraction: jax.Array
    has_diverged: jax.Array


def compute_rms(x: jax.Array) -> jax.Array:
    """Returns the root mean square of `x`."""
    return jnp.sqrt(jnp.mean(dtypes.upcast(x) ** 2))


def _get_max_distance(state: ScaleByIVONState) -> jax.Array:
    return _MAX_Z_SCORE * jax.lax.rsqrt(state.posterior_temperature.astype(float))


def _collect_leaf_inputs(group: ParameterGroup) -> list[_LeafInputs]:
    state, means = group.state, dtypes.upcast_tree(group.means)
    covariance, prior = states.get_covariance(state), states.get_prior(state)
    gradients = state.mean_rule.compute_mean_gradient(state, means)
    return jax.tree.map(
        _LeafInputs,
        group.means,
        states.compute_marginal_std(state),
        states.compute_basis_std(state),
        gradients,
        state.mean_rule.compute_mean_gradient_variance(),
        covariance.apply_basis(optax.tree.div(gradients, covariance.precision)),
        prior.subtract_mean(means),
        prior.compute_diagonal(covariance.precision),
    )


def _has_diverged(leaf: _LeafInputs, row: IVONLeafSummary, prior_precision: jax.Array) -> jax.Array:
    """Returns whether `leaf` is not finite, or far outside the prior with no data to hold it."""
    offset, step = leaf.prior_offset, leaf.newton_step
    z_score = compute_rms(offset * jnp.sqrt(jnp.maximum(prior_precision, _MIN_PRIOR_PRECISION)))
    is_large_step = compute_rms(step) > _MIN_RESTORING_STEP_RATIO * compute_rms(offset)
    is_returning = (jnp.sum(offset * step) > 0) & is_large_step
    is_unconstrained = (row.prior_share > _MIN_RESTORING_STEP_RATIO) | (z_score > _DIVERGED_Z_SCORE)
    is_unconverged = is_unconstrained & (row.distance > _MAX_Z_SCORE**2)
    is_finite = jnp.isfinite(compute_rms(offset) + compute_rms(step))
    return ~is_finite | ((z_score > _MAX_PRIOR_Z_SCORE) & (is_returning | is_unconverged))


def _summarize_leaf(
    state: ScaleByIVONState, leaf: _LeafInputs, std_noise: jax.Array
) -> _LeafResult:
    scalars = (
        state.sample_size,
        state.hess_residue,
        state.posterior_temperature,
        _get_max_distance(state),
    )
    ess, residue, temperature, max_distance = dtypes.cast_like(scalars, leaf.std)
    mean, std = dtypes.upcast(leaf.mean), leaf.std
    z_scores = jnp.abs(leaf.gradient * leaf.basis_std * ess)
    # A step of less than half a weight's spacing is lost, so the mean can stay that far away.
    rounding_distance = float(jnp.finfo(leaf.mean.dtype).eps) / 2 * compute_rms(mean / std)
    row = IVONLeafSummary(
        weight=compute_rms(mean),
        std=std.mean(),
        std_to_weight=std.mean() / compute_rms(mean),
        init_share=jnp.minimum(residue * ess * std**2, 1).mean(),
        prior_share=jnp.minimum(leaf.prior_curvature * ess * std**2, 1).mean(),
        std_noise=std_noise,
        distance=jnp.maximum(compute_rms(z_scores), rounding_distance),
        distance_noise=compute_rms(jnp.sqrt(leaf.gradient_variance) * leaf.basis_std * ess),
        temperature=temperature,
        prior_precision=state.prior_precision,
    )
    has_diverged = _has_diverged(leaf, row, leaf.prior_curvature * ess * temperature)
    return _LeafResult(row, mean.shape, jnp.mean(z_scores > max_distance), has_diverged)


def _stack_field(leaves: list[_LeafResult], field: str) -> jax.Array:
    return jnp.array([jnp.asarray(getattr(leaf.row, field), float) for leaf in leaves], float)


def _has_collapsed(state: ScaleByIVONState, leaves: list[_LeafResult]) -> jax.Array:
    """Returns whether σ is near the prior's and exceeds the weights, in most layers."""
    # Biases are few, and can stay determined in a model that ignores its inputs.
    layers = [leaf for leaf in leaves if len(leaf.shape) > 1] or leaves
    if not layers or isinstance(state.model, states.Linearized):
        return jnp.array(False)
    is_noise = _stack_field(layers, "std_to_weight") > _MAX_STD_TO_WEIGHT
    prior_shares = _stack_field(layers, "prior_share")
    is_mostly_noise = (2 * is_noise.sum() > len(layers)) & (is_noise & (prior_shares > 0.5)).any()
    return is_mostly_noise | (prior_shares.min() > 0.99)


def _compute_findings(
    state: ScaleByIVONState, leaves: list[_LeafResult], hessian: states.HessianDiagnostics
) -> Findings:
    sizes = np.array([np.prod(leaf.shape) for leaf in leaves], float)
    weight_count, max_distance = float(max(sizes.sum(), 1)), _get_max_distance(state)
    distance, noise = _stack_field(leaves, "distance"), _stack_field(leaves, "distance_noise")
    is_model_far, is_model_noisy = (
        jnp.sum(x**2 * sizes / weight_count) > max_distance**2 for x in (distance, noise)
    )
    is_far = (distance > max_distance) & (distance > _MAX_Z_SCORE * noise)
    is_learned = jnp.all(_stack_field(leaves, "init_share") <= _MAX_INIT_SHARE)
    if weight_count > _LARGE_MODEL_WEIGHT_COUNT:
        total_curvature = sum(c.sum().astype(float) for c in states.get_covariance(state).precision)
        is_learned = state.hess_residue.astype(float) <= total_curvature / weight_count / 2
        is_far &= jnp.array([x.far_fraction > _MIN_FAR_FRACTION for x in leaves]) | is_model_far
    has_few_calls = jnp.maximum(state.hess_calls, state.count) < _MIN_CALL_COUNT
    return Findings(
        diverged=jnp.array([leaf.has_diverged for leaf in leaves], bool).any(),
        held=~state.mean_rule.has_moved() & jnp.any(distance > max_distance),
        far=is_far.any(),
        unplaced=is_model_far | is_model_noisy,
        unlearned=~is_learned,
        noisy=(hessian.std_noise / weight_count**0.5 > _MAX_STD_NOISE) | has_few_calls,
        correlated=hessian.misses_correlations,
        collapsed=_has_collapsed(state, leaves),
        nonfinite_gradients=state.model[0] < _MIN_FINITE_FRACTION,
    )


def compute_diagnostics(group: ParameterGroup) -> tuple[dict[str, IVONLeafSummary], Findings]:
    """Returns a row for each non-empty leaf of `group`, by its name, and the findings."""
    hessian = group.state.hess_rule.compute_diagnostics(group.state)
    results = {
        trees.format_path(path): _summarize_leaf(group.state, leaf, hessian.std_noise)
        for path, leaf in zip(group.paths, _collect_leaf_inputs(group), strict=True)
        if leaf.mean.size
    }
    rows = {name: result.row for name, result in results.items()}
    return rows, _compute_findings(group.state, list(results.values()), hessian)


def _get_maximum(rows: list[IVONLeafSummary], field: str) -> float:
    return float(np.max([np.max(getattr(row, field)) for row in rows]))


def _format_mean_message(rows: list[IVONLeafSummary], failed: Findings) -> str:
    distance = f"The mean is about {_get_maximum(rows, 'distance'):.2g}σ from the optimum"
    if failed.held:
        return f"{distance}, since the learning rate of 0 holds it constant."
    if failed.far:
        return f"{distance}. Train for longer, or at a higher learning rate."
    if failed.unplaced:
        return f"{distance}, within the minibatch noise. Larger batches would locate it better."
    return "The mean has no gradient that is both large and distinct from the minibatch noise."


def _format_std_message(rows: list[IVONLeafSummary], failed: Findings) -> str:
    init_share, noise = _get_maximum(rows, "init_share"), _get_maximum(rows, "std_noise")
    if failed.unlearned:
        return f"h is still {init_share:.0%} its initial value. It needs more steps."
    if failed.correlated and failed.noisy:
        return (
            "h is noisy, from single samples or from strongly correlated weights, whose σ would be "
            f"too small. {_CORRELATION_REMEDY} In place of `update_hessian`, use "
            "`sampled_value_and_grad`."
        )
    if failed.correlated:
        return (
            "The weights are strongly correlated, so σ is too small and the mean may be far from "
            f"the optimum. {_CORRELATION_REMEDY}"
        )
    if failed.noisy:
        return "h is noisy, or has had few probes. Take more steps, or pass `antithetic=True`."
    message = "h is learned" + (f"; a single σ may be off by {noise:.0%}." if noise > 0 else ".")
    if init_share > _MAX_INIT_SHARE:
        message += " σ is still too small for weights that the data hardly constrain."
    return message


def format_diagnostics(
    rows: list[IVONLeafSummary], findings: Findings, uses_squared_gradients: bool
) -> str:
    """Returns a line on the mean, one on σ and one on both, for the worst run of a sweep."""
    failed = jax.tree.map(np.any, findings)
    if failed.diverged:
        return DIVERGENCE_MESSAGE
    if failed.nonfinite_gradients:
        return _NONFINITE_MESSAGE
    if failed.collapsed:
        return _COLLAPSE_MESSAGE
    std_message = _format_std_message(rows, failed)
    if uses_squared_gradients:
        std_message += " h comes from squared gradients, which assume that the likelihood fits."
    return (
        f"{_format_mean_message(rows, failed)}\n{std_message}\n"
        f"{'A check has' if any(failed) else 'No check has'} failed. None detects a wrong loss, "
        "another mode, or all correlations that the covariance omits: test on held-out data."
    )
