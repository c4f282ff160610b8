"""`auto_ivon`'s update of the mean: the smaller of Adam's step and Newton's.

Adam's step bounds how far a weight can move, whatever h is, and Newton's keeps it from overshooting
a precise optimum. `docs/equations.md` gives the equations, in the same symbols.
"""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from bayesopt_optax._compiler import fusion
from bayesopt_optax._gaussians import layers
from bayesopt_optax._gaussians.base import GradientMoments
from bayesopt_optax._optimizers import state_trees, states
from bayesopt_optax._optimizers.schedules import StepCoefficients
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._util import devices, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Tree

# The largest fraction of Newton's step that the momentum takes.
_MAX_NEWTON_FRACTION = 0.3
# Larger layers have smaller weights, so Adam's rate is ρ n^−¼ for n weights, up to this factor.
_MAX_SIZE_FACTOR = 0.15
# An axis that is this many times the model's width is a vocabulary, whose size affects no output.
_MAX_ASPECT_RATIO = 16
# At a `learning_rate` of 0.1, this gives a model of width 768 the usual 8e-4.
_STABLE_RATE_TIMES_WIDTH = 6
# v is at most this many times what minibatch noise and f̄ explain, so it forgets a distant start.
_MAX_SECOND_MOMENT_RATIO = 3
# The direct step may change a weight by this many times its size, to reach a distant optimum.
_MAX_RELATIVE_STEP = 3


def _compute_adam_rates(state: ScaleByIVONState, coefficients: StepCoefficients) -> Leaves:
    """Returns Adam's learning rate for each leaf.

    An Adam step moves a layer's weights coherently, so the change in its outputs grows with the
    width, and the largest stable rate falls as 1 / width (μP).
    """
    shapes = states.get_covariance(state).get_layer_shapes()
    shard_counts = [
        devices.count_shards(h, state.count) for h in trees.get_float_leaves(state.hess)
    ]
    sizes = [math.prod(shape) * count for shape, count in zip(shapes, shard_counts, strict=True)]
    widths = list(map(layers.get_width, shapes, shard_counts))
    max_size = _MAX_ASPECT_RATIO * max(widths, default=1) ** 2

    @functools.cache
    def compute_rate(size: int, width: float) -> jax.Array:
        size_factor = min(max(min(size, max_size), 1) ** -0.25, _MAX_SIZE_FACTOR)
        stable_rate = coefficients.peak_learning_rate * (_STABLE_RATE_TIMES_WIDTH / max(width, 1))
        rate = jnp.minimum(coefficients.adam_learning_rate * size_factor, stable_rate)
        return fusion.materialize_scalars(rate)

    return list(map(compute_rate, sizes, widths))


@jax.jit
def _update_moments(
    coefficients: StepCoefficients,
    should_update: Any,
    f: jax.Array,
    c: jax.Array,
    first_moment: jax.Array,
    second_moment: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns one leaf's f̄' and v', for the gradient `f` and the curvature `c`."""
    coefficients = dtypes.cast_like(coefficients, c)
    rate1, rate2 = coefficients.first_moment_rate, coefficients.second_moment_rate
    mean = jnp.where(should_update, (1 - rate1) * first_moment + rate1 * f, first_moment)
    max_v = _MAX_SECOND_MOMENT_RATIO * (c * coefficients.inverse_batch_size + mean * mean)
    v = jnp.minimum((1 - rate2) * second_moment + rate2 * f * f, max_v)
    return mean, jnp.where(should_update, v, second_moment)


@jax.jit
def _compute_step(
    coefficients: StepCoefficients,
    should_update: Any,
    f: jax.Array,
    c: jax.Array,
    moments: tuple[jax.Array, jax.Array],
    adam_rate: jax.Array,
    weight_rms: jax.Array,
) -> jax.Array:
    """Returns one leaf's step in the basis, for the gradient `f` and the curvature `c`."""
    coefficients, (mean, v) = dtypes.cast_like(coefficients, c), moments
    s = jnp.sqrt(jnp.maximum(jnp.maximum(v, mean * mean), jnp.finfo(c.dtype).tiny))
    newton_denominator = c / (coefficients.newton_gain * _MAX_NEWTON_FRACTION)
    # Adam's rate is relative for weights above 1, so that it can reach a distant optimum too.
    adam_denominator = s / (adam_rate.astype(c.dtype) * jnp.maximum(weight_rms, 1))
    momentum_step = coefficients.step_scale * mean / (newton_denominator + adam_denominator)
    # c^−½ is the step that changes an example's loss by about 1.
    radius = jnp.maximum(jax.lax.rsqrt(c), _MAX_RELATIVE_STEP * weight_rms)
    direct_step = coefficients.newton_step_size * jnp.clip(f / c, -radius, radius)
    return jnp.where(should_update, momentum_step + direct_step, 0)


class AdamNewtonState(NamedTuple):
    """The running moments of f, the gradient of the negative log joint in the covariance's basis.

    Attributes:
        mean_force: The first moment, f̄.
        mean_square_force: The second moment, v.
        noise_share: The variance of f̄ over that of one gradient.
        travel: The sum of the step scale e so far. It is 0 if the learning rate always was.
    """

    mean_force: Tree
    mean_square_force: Tree
    noise_share: jax.Array
    travel: jax.Array

    @classmethod
    def init(cls, params: Tree, dtype: Any) -> Self:
        """Returns the state before any step."""
        first_moment, second_moment = (state_trees.make_state_tree(params, 0) for _ in range(2))
        return cls(first_moment, second_moment, jnp.zeros((), dtype), jnp.zeros((), dtype))

    def compute_mean_gradient(self, state: ScaleByIVONState, means: Leaves) -> Leaves:
        return self.get_moments().first_moment

    def compute_mean_gradient_variance(self) -> Leaves:
        return [v * self.noise_share.astype(v.dtype) for v in self.get_moments().second_moment]

    def has_moved(self) -> jax.Array:
        return self.travel > 0

    def get_moments(self) -> GradientMoments:
        return GradientMoments(
            *map(trees.get_float_leaves, (self.mean_force, self.mean_square_force))
        )

    def replace_moments(self, moments: GradientMoments) -> Self:
        return self._replace(
            mean_force=trees.replace_float_leaves(self.mean_force, moments.first_moment),
            mean_square_force=trees.replace_float_leaves(
                self.mean_square_force, moments.second_moment
            ),
        )

    def compute_step(
        self,
        state: ScaleByIVONState,
        gradients: Leaves,
        means: Leaves,
        coefficients: StepCoefficients,
        should_update: Any,
    ) -> tuple[Leaves, Self]:
        """Returns what to subtract from `means` for `gradients` in the basis, and the new state."""
        covariance = states.get_covariance(state)
        update_moments = functools.partial(_update_moments, coefficients, should_update)
        moments = jax.tree.map(update_moments, gradients, covariance.precision, *self.get_moments())
        steps = jax.tree.map(
            functools.partial(_compute_step, coefficients, should_update),
            gradients,
            covariance.precision,
            moments,
            _compute_adam_rates(state, coefficients),
            covariance.compute_rms(jax.lax.stop_gradient(means)),
        )
        rate = coefficients.first_moment_rate
        updated = self.replace_moments(
            GradientMoments([m for m, _ in moments], [v for _, v in moments])
        )
        return covariance.apply_basis(steps), updated._replace(
            noise_share=(1 - rate) ** 2 * self.noise_share + rate**2,
            travel=self.travel + coefficients.step_scale,
        )
