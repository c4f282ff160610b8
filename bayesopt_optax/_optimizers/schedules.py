"""The schedules of the scalar coefficients in `auto_ivon`'s step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._util import dtypes

# The learning rate and the run's length that the step is designed for.
_REFERENCE_LEARNING_RATE, _REFERENCE_STEP_COUNT = 0.1, 3000
# The decays of the gradient's first and second moments.
_B1, _B2 = 0.9, 0.99
_WARM_UP_FRACTION = 0.05
# After this fraction of the run, γ falls as 5 / t, which averages out the minibatch noise.
_AVERAGING_START, _AVERAGING_RATE = 0.3, 5
# The same in steps, for a run of unknown length. It averages less, so that it tracks new data.
_ONLINE_AVERAGING_START, _ONLINE_AVERAGING_RATE = 120, 15
_ONLINE_WARM_UP_STEPS, _ONLINE_DECAY_STEPS = 20, 1000


class StepCoefficients(NamedTuple):
    """The scalars of one step.

    Attributes:
        step_scale: e, the factor for warm-up and decay, at most 1.
        peak_learning_rate: The learning rate, or the reference if that is more. A lower learning
            rate lowers `step_scale` and `newton_step_size`.
        adam_learning_rate: ρ, which is `peak_learning_rate` adjusted for the run's length.
        newton_step_size: γ, the fraction of a Newton step that the new gradient takes directly.
        newton_gain: κ, the factor by which c is taken to overstate the curvature.
        first_moment_rate: The new gradient's weight in f̄.
        second_moment_rate: Its square's weight in v.
        inverse_batch_size: 1 / B.
    """

    step_scale: jax.Array
    peak_learning_rate: jax.Array
    adam_learning_rate: jax.Array
    newton_step_size: jax.Array
    newton_gain: jax.Array
    first_moment_rate: jax.Array
    second_moment_rate: jax.Array
    inverse_batch_size: jax.Array


class _Phase(NamedTuple):
    """The factor for warm-up and decay, the steps of averaging so far, and f̄'s largest rate."""

    schedule_factor: jax.Array
    averaging_steps: jax.Array
    max_momentum_rate: jax.Array


def _compute_phase(t: jax.Array, step_count: jax.Array) -> _Phase:
    """Returns the phase of a warm-up and a cosine decay to 0, which later recovers to a fifth."""
    progress = t / step_count
    cosine = jnp.cos((progress - _WARM_UP_FRACTION) / (1 - _WARM_UP_FRACTION) * jnp.pi / 2) ** 2
    recovery = 0.2 * jnp.minimum((progress - 1) ** 2, jnp.maximum(progress, 1) ** -0.5)
    conditions = [progress < _WARM_UP_FRACTION, progress < 1]
    factor = jnp.select(conditions, [progress / _WARM_UP_FRACTION, cosine], recovery)
    averaging_steps = jnp.maximum(t - _AVERAGING_START * step_count, 0) / _AVERAGING_RATE
    return _Phase(factor, averaging_steps, jnp.where(t < step_count / 2, 1, factor))


def _compute_online_phase(t: jax.Array) -> _Phase:
    """Returns the phase of a warm-up and a decay as 1 / √t."""
    decay = jax.lax.rsqrt(1 + t / _ONLINE_DECAY_STEPS)
    factor = jnp.minimum((t + 1) / _ONLINE_WARM_UP_STEPS, decay)
    return _Phase(
        factor, jnp.maximum(t - _ONLINE_AVERAGING_START, 0) / _ONLINE_AVERAGING_RATE, factor
    )


def compute_step_coefficients(
    learning_rate: optax.ScalarOrSchedule,
    num_steps: Any,
    batch_size: Any,
    count: jax.Array,
    stable_fraction: jax.Array,
    damping: jax.Array,
) -> StepCoefficients:
    """Returns the step coefficients after `count` updates.

    Args:
        learning_rate: As for `auto_ivon`.
        num_steps: As for `auto_ivon`.
        batch_size: As for `auto_ivon`.
        count: The number of updates so far.
        stable_fraction: The fraction of a Newton step that is stable, 1 / F.
        damping: A factor on the step while h is too small for Newton's step to bound it.
    """
    dtype = stable_fraction.dtype
    t = count.astype(dtype)
    step_count = dtypes.make_scalar(
        _REFERENCE_STEP_COUNT if num_steps is None else num_steps, dtype
    )
    phase = _compute_online_phase(t) if num_steps is None else _compute_phase(t, step_count)
    if callable(learning_rate):
        rate, factor = jnp.asarray(learning_rate(count), dtype), jnp.ones_like(t)
    else:
        rate, factor = jnp.asarray(learning_rate, dtype), phase.schedule_factor
    rate_ratio = jnp.minimum(rate / _REFERENCE_LEARNING_RATE, 1)
    peak_rate = jnp.maximum(rate, _REFERENCE_LEARNING_RATE)
    fraction = jnp.minimum(stable_fraction, 0.5)
    # As the steps shrink, f̄ averages over more of them, so that it shows `summary` the distance.
    momentum_rate = jnp.clip(
        jnp.maximum(phase.max_momentum_rate, rate_ratio * factor), 1e-3, 1 - _B1
    )
    return StepCoefficients(
        step_scale=rate_ratio * factor * damping,
        peak_learning_rate=peak_rate,
        # Long runs accumulate more noise.
        adam_learning_rate=peak_rate * jnp.minimum(jnp.sqrt(_REFERENCE_STEP_COUNT / step_count), 2),
        newton_step_size=rate_ratio
        * jnp.sqrt(factor)
        * fraction
        / (1 + fraction * phase.averaging_steps),
        newton_gain=jnp.ones((), dtype),
        first_moment_rate=momentum_rate / (1 - _B1 ** (t + 1)),
        second_moment_rate=(1 - _B2) / (1 - _B2 ** (t + 1)),
        inverse_batch_size=1 / dtypes.make_scalar(batch_size, dtype),
    )
