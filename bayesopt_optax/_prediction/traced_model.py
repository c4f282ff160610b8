"""A user's function of the parameters as a jaxpr, and its linearization."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._compiler.jaxpr_cache import HashableJaxpr
from bayesopt_optax._posterior.mixture import select_member
from bayesopt_optax._util import derivatives, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Path, Tree

STATIC = {"static": True}


def _substitute_leaves(leaves: Leaves, indices: tuple[int, ...], values: Any) -> Leaves:
    values_by_index = dict(zip(indices, values, strict=True))
    return [values_by_index.get(i, leaf) for i, leaf in enumerate(leaves)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedModel:
    """A function of the parameters, with the posterior's mean. `jit` can cache on it.

    Attributes:
        leaves: All arrays of the parameters. For a mixture, they have a leading axis.
        constants: The arrays that the function closed over.
        program: The function of `leaves`.
        uncertain_indices: The index of each uncertain leaf in `leaves`.
        mixture_size: The number of members, or None for a single posterior.
    """

    leaves: Leaves
    constants: list[Any]
    program: HashableJaxpr = dataclasses.field(metadata=STATIC)
    uncertain_indices: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    mixture_size: int | None = dataclasses.field(metadata=STATIC)

    @classmethod
    def trace(
        cls,
        fn: Callable[[Tree], Tree],
        params: Tree,
        uncertain_paths: list[Path],
        mixture_size: int | None,
    ) -> Self:
        """Returns `fn` traced at `params`, whose other leaves, such as strings, stay static."""
        uncertain = set(uncertain_paths)
        arrays = {
            path: leaf
            for path, leaf in trees.get_leaves_by_path(params).items()
            if isinstance(leaf, (jax.Array, np.ndarray)) or path in uncertain
        }
        leaves, leaf_indices = list(arrays.values()), {path: i for i, path in enumerate(arrays)}
        program, constants = jaxpr_cache.trace_function(
            lambda values: fn(trees.replace_leaves(params, dict(zip(arrays, values, strict=True)))),
            select_member(leaves, 0) if mixture_size else leaves,
        )
        indices = tuple(leaf_indices[path] for path in uncertain_paths)
        return cls(leaves, constants, program, indices, mixture_size)

    @property
    def member_count(self) -> int:
        """The number of members, which is 1 for a single posterior."""
        return self.mixture_size or 1

    @property
    def output_shapes(self) -> Tree:
        """The shapes and dtypes of the function's outputs."""
        return self.program.output_shapes

    def select_member(self, tree: Tree, member: jax.Array | int) -> Tree:
        """Returns the part of `tree` that belongs to `member`."""
        return select_member(tree, member) if self.mixture_size else tree

    def get_means(self, member: jax.Array | int) -> Leaves:
        """Returns the uncertain leaves of the mean of `member`."""
        return self.select_member([self.leaves[i] for i in self.uncertain_indices], member)

    def evaluate(self, member: jax.Array | int, uncertain_leaves: Leaves) -> Tree:
        """Returns the outputs, in float32 or wider, for other `uncertain_leaves` in `member`."""
        leaves = self.select_member(self.leaves, member)
        leaves = _substitute_leaves(leaves, self.uncertain_indices, uncertain_leaves)
        return jax.tree.map(dtypes.upcast, self.program(self.constants, leaves))

    def evaluate_at_mean(self, member: jax.Array | int = 0) -> Tree:
        """Returns the outputs at the mean of `member`, in float32 or wider."""
        return self.evaluate(member, self.get_means(member))

    def evaluate_at_means(self) -> Tree:
        """Returns each member's outputs at its mean, stacked."""
        return jax.lax.map(self.evaluate_at_mean, jnp.arange(self.member_count))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Jacobian:
    """The Jacobian J of a `TracedModel` with respect to its uncertain leaves.

    It is a jaxpr of its own, so that the cache also compares the model's derivative rules.

    Attributes:
        constants: The arrays that the model and those rules closed over.
        program: The function from the model's leaves and tangents v to J v.
    """

    constants: list[Any]
    program: HashableJaxpr = dataclasses.field(metadata=STATIC)

    @classmethod
    def trace(cls, model: TracedModel) -> Self:
        """Returns the Jacobian of `model`. Raises if JAX cannot differentiate it."""

        def compute_jvp(leaves: Leaves, tangents: Leaves) -> Tree:
            member = dataclasses.replace(model, leaves=leaves, mixture_size=None)
            means = member.get_means(0)
            with derivatives.translate_autodiff_errors():
                if not model.program.uses_primitive("custom_vjp_call"):
                    return jax.jvp(lambda x: member.evaluate(0, x), (means,), (tangents,))[1]
                outputs, vjp_fn = jax.vjp(lambda x: member.evaluate(0, x), means)
            try:
                return derivatives.compute_jvp_from_vjp(vjp_fn, outputs, (tangents,))
            except (AssertionError, ValueError):
                # The backward pass is an opaque kernel, as in flash attention. Differentiating a
                # Pallas kernel that calls `program_id` fails an assertion in JAX.
                return derivatives.compute_jvp_by_rows(vjp_fn, outputs, (tangents,))

        example = model.select_member(model.leaves, 0), model.get_means(0)
        program, constants = jaxpr_cache.trace_function(compute_jvp, *example)
        return cls(constants, program)

    def multiply(self, model: TracedModel, member: jax.Array | int, deltas: Leaves) -> Tree:
        """Returns J × `deltas`, at the mean of `member`."""
        tangents = optax.tree.cast_like(deltas, model.get_means(member))
        return self.program(self.constants, model.select_member(model.leaves, member), tangents)
