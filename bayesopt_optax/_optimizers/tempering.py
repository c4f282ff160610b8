"""The default temperature and prior precision of `auto_ivon`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._util import dtypes

# Models with at most this many weights keep Bayes' rule for any number of examples.
_MAX_UNTEMPERED_WEIGHTS = 100
# The temperature of a large model with one example for each weight.
_REFERENCE_TEMPERATURE = 0.3
_MAX_PRIOR_PRECISION = 3.0


def compute_default_temperature(dataset_size: jax.Array, weight_count: float) -> jax.Array:
    """Returns T = min(1, max(0.3 √(N / P), 100 / P)), for N examples and P weights.

    A factorized posterior pays about T / 2N nats per example for each weight that it uses. With
    more weights than examples, T = 1 makes it cheaper to ignore the data and return the prior.
    """
    temperature = _REFERENCE_TEMPERATURE * jnp.sqrt(dataset_size / weight_count)
    return jnp.minimum(jnp.maximum(temperature, _MAX_UNTEMPERED_WEIGHTS / weight_count), 1)


def compute_default_prior_precision(temperature: jax.Array) -> jax.Array:
    """Returns T^−½, clipped to [1, 3]. Less sampling noise needs a stronger prior."""
    return jnp.clip(1 / jnp.sqrt(temperature), 1, _MAX_PRIOR_PRECISION)


def _is_close(stored: jax.Array, default: jax.Array) -> jax.Array:
    return jnp.isclose(stored, default, rtol=1e-4, atol=0)


class Tempering(NamedTuple):
    """The `temperature` and `prior_precision` arguments. None selects the default."""

    temperature: ArrayLike | None
    prior_precision: ArrayLike | None

    def compute_state_fields(
        self, dataset_size: jax.Array, weight_count: float, state: ScaleByIVONState | None = None
    ) -> dict[str, jax.Array]:
        """Returns the state's ess, temperature and δ for `dataset_size`.

        A default follows a changing `dataset_size`. If `state` holds a value that is not the
        default, as a restored checkpoint may, that value is kept.
        """
        temperature = self._resolve_temperature(dataset_size, weight_count, state)
        sample_size = dataset_size / temperature
        if self.prior_precision is not None:
            prior_curvature = (
                dtypes.make_scalar(self.prior_precision, dataset_size.dtype) / dataset_size
            )
        else:
            prior_curvature = compute_default_prior_precision(temperature) / dataset_size
            if state is not None:
                old_default = compute_default_prior_precision(state.posterior_temperature)
                # Recomputing an unchanged δ would accumulate rounding errors.
                kept = jnp.where(
                    sample_size == state.sample_size,
                    state.prior_curvature,
                    state.prior_precision / dataset_size,
                )
                is_default = _is_close(state.prior_precision, old_default)
                prior_curvature = jnp.where(is_default, prior_curvature, kept)
        return {
            "sample_size": sample_size,
            "posterior_temperature": temperature,
            "prior_curvature": prior_curvature,
        }

    def _resolve_temperature(
        self, dataset_size: jax.Array, weight_count: float, state: ScaleByIVONState | None
    ) -> jax.Array:
        if self.temperature is not None:
            return dtypes.make_scalar(self.temperature, dataset_size.dtype)
        default = compute_default_temperature(dataset_size, weight_count)
        if state is None:
            return default
        old_default = compute_default_temperature(state.example_count, weight_count)
        stored = state.posterior_temperature
        return jnp.where(_is_close(stored, old_default), default, stored)
