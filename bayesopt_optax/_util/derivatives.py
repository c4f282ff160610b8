"""Jacobian-vector products for functions that define only a backward pass."""

import contextlib
import re
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from bayesopt_optax._util.trees import Tree

# JAX's messages for an operation without a derivative. If they change, its error passes unchanged.
_MISSING_DERIVATIVE = re.compile(r"support JVP|cannot be differentiated|[Dd]ifferentiation rule")


def _make_linearization_error(pass_name: str, cause: Exception) -> ValueError:
    return ValueError(
        f"The model cannot be linearized, because JAX cannot differentiate its {pass_name} pass "
        f"({cause}). Write that layer, such as a fused kernel or a callback, with JAX's own "
        "operations, or make only the layers after it uncertain, or sample the model itself."
    )


@contextlib.contextmanager
def translate_autodiff_errors() -> Iterator[None]:
    """Raises an error with a remedy if a forward pass in this context has no derivative."""
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        if _MISSING_DERIVATIVE.search(str(error)):
            raise _make_linearization_error("forward", error) from error
        raise


def compute_jvp_from_vjp(vjp_fn: Callable[[Tree], Tree], outputs: Tree, tangents: Tree) -> Tree:
    """Returns J × `tangents` by transposing `vjp_fn`, since `jax.jvp` refuses a `custom_vjp`."""
    try:
        return jax.vjp(vjp_fn, optax.tree.zeros_like(outputs))[1](tangents)[0]
    except (NotImplementedError, ValueError) as error:
        raise _make_linearization_error("backward", error) from error


def compute_jvp_by_rows(vjp_fn: Callable[[Tree], Tree], outputs: Tree, tangents: Tree) -> Tree:
    """Returns J × `tangents` from one backward pass for each output, with no other derivative."""
    vector, unflatten = ravel_pytree(outputs)

    def multiply_row(index: jax.Array) -> jax.Array:
        row = vjp_fn(unflatten(jax.nn.one_hot(index, len(vector), dtype=vector.dtype)))
        products = jax.tree.map(lambda a, b: jnp.sum(a * b, dtype=vector.dtype), row, tangents)
        return optax.tree.sum(products)

    return unflatten(jax.lax.map(multiply_row, jnp.arange(len(vector))))
