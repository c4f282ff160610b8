"""Matrix products in full precision."""

import jax
import jax.numpy as jnp


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b`. An accelerator's default precision would swamp the small eigenvalues."""
    return jnp.matmul(a, b, precision="highest")
