"""Targets with an optional mask, checked against a likelihood and a model's outputs."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayesopt_optax._util import checks, devices


def split_mask(targets: Any) -> tuple[Any, Any]:
    """Returns `(values, mask)` for such a pair, and otherwise `(targets, None)`."""
    is_pair = isinstance(targets, (tuple, list)) and len(targets) == 2
    if is_pair and hasattr(targets[1], "shape") and np.ndim(targets[1]):
        return targets[0], targets[1]
    return targets, None


def convert_mask(mask: Any) -> Any:
    """Returns `mask` as float32 weights. A negative one raises, or if traced makes them NaN."""
    xp: Any = jnp if checks.is_traced(mask) else np
    weights = xp.asarray(mask).astype(np.float32)
    is_valid = xp.all((weights >= 0) & xp.isfinite(weights))
    if xp is np and not is_valid:
        raise ValueError(
            f"The mask ranges from {weights.min()} to {weights.max()}, but must hold weights that "
            "are finite and not negative. Use 0 for padding, and 1 for an ordinary target."
        )
    return xp.where(is_valid, weights, np.float32(np.nan))


def broadcast_mask(mask: jax.Array, template: jax.Array) -> jax.Array:
    """Returns `mask`, which covers the leading axes of `template`, in that array's shape."""
    expanded = jnp.expand_dims(mask, range(mask.ndim, template.ndim))
    return devices.reshard_like(jnp.broadcast_to(expanded, template.shape), template)


class Targets(NamedTuple):
    """Target `values`, and `weights` of the same shape. A value with weight 0 is stored as 0."""

    values: jax.Array
    weights: jax.Array

    @classmethod
    def from_argument(cls, targets: Any, likelihood: Any, outputs: Any) -> Self:
        """Returns `targets`, or a pair with a mask, after checking the shapes against `outputs`."""
        values, mask = split_mask(targets)
        values, mask = jnp.asarray(values), jnp.asarray(convert_mask(1 if mask is None else mask))
        if values.shape != (expected_shape := likelihood.target_shape(outputs)):
            raise ValueError(
                f"`targets` has shape {values.shape}, but the model's outputs need "
                f"{expected_shape}. `y[:, 0]` turns (n, 1) into (n,). Pass class indices, not "
                "one-hot rows."
            )
        if mask.shape != values.shape[: mask.ndim]:
            raise ValueError(
                f"The mask has shape {mask.shape}, and the targets {values.shape}. Give it their "
                "shape, or their leading axes."
            )
        mask = broadcast_mask(mask, values)
        return cls(jnp.where(mask != 0, values, jnp.zeros_like(values)), mask)

    def are_valid(self, likelihood: Any, outputs: Any) -> jax.Array:
        """Returns whether all unmasked values are in the support of `likelihood`."""
        return jnp.all(likelihood.valid(outputs, self.values) | (self.weights == 0))

    def apply_weights(self, terms: jax.Array, power: float = 1) -> jax.Array:
        """Returns `terms`, which may have further trailing axes, times the weights to `power`."""
        weights = broadcast_mask(self.weights**power, terms).astype(terms.dtype)
        return jnp.where(weights == 0, 0, weights * terms)


def format_target_error(likelihood: Any, minimum: Any, maximum: Any) -> str:
    """Returns the message for targets outside the support of `likelihood`."""
    return (
        f"`targets` ranges from {minimum} to {maximum}, but for {type(likelihood).__name__} they "
        f"must be {likelihood.accepts}. Correct them, or exclude some by passing `(targets, mask)`."
    )
