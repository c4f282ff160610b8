"""The network that the estimators train."""

import dataclasses
import math
from typing import Any

import cloudpickle
import flax.linen as nn
import jax
import jax.numpy as jnp

_HIDDEN_WIDTH = 50


class _DefaultNetwork(nn.Module):
    output_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = jnp.tanh(nn.Dense(_HIDDEN_WIDTH)(x))
        return nn.Dense(self.output_count)(hidden)


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleReference:
    """A Linen module that is compared by identity, and pickled with `cloudpickle`.

    A module may hold arrays and lists, which cannot be hashed, and its initializers are closures,
    which `pickle` refuses.
    """

    module: Any

    def __hash__(self) -> int:
        return id(self.module)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleReference) and other.module is self.module

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_module_reference, (cloudpickle.dumps(self.module),)


def _load_module_reference(data: bytes) -> ModuleReference:
    return ModuleReference(cloudpickle.loads(data))


@dataclasses.dataclass(frozen=True)
class Model:
    """A function `model(params, x)` that `jit` can cache on.

    Attributes:
        reference: The user's module, or None for the default network.
        output_count: The number of targets or classes.
        is_classifier: Whether the outputs are logits.
    """

    reference: ModuleReference
    output_count: int
    is_classifier: bool

    def _get_module(self) -> nn.Module:
        module = self.reference.module
        if not isinstance(module, nn.Module | None):
            raise TypeError(f"`module` is a {type(module).__name__}. Pass a Flax Linen module.")
        return _DefaultNetwork(self.output_count) if module is None else module

    def init(self, key: jax.Array, x: jax.Array) -> Any:
        """Returns initial parameters for inputs like `x`."""
        variables = self._get_module().init(key, x)
        if collections := set(variables) - {"params"}:
            raise ValueError(
                f"`module` has the collections {sorted(collections)}. It must have only `params`."
            )
        return variables

    def __call__(self, params: Any, x: Any) -> jax.Array:
        outputs: Any = self._get_module().apply(params, x)
        if math.prod(outputs.shape[1:]) != self.output_count:
            raise ValueError(
                f"`module` returns shape {outputs.shape[1:]} for a row, but {self.output_count} "
                "outputs are needed: one for each target or class."
            )
        return outputs.reshape(len(x), self.output_count)
