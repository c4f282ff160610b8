"""Conversions between parameter trees and the floating leaves that an optimizer trains."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from bayesopt_optax._util import checks, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Path, Tree


def make_state_tree(params: Tree, fill_value: ArrayLike) -> Tree:
    """Returns a tree like `params` with `fill_value` at floating leaves, and False at other arrays.

    The boolean arrays keep the structure of `params`, which `optax.tree.map_params` needs.
    """

    def make_leaf(path: Path, leaf: Any) -> Any:
        if trees.is_floating(leaf):
            return jnp.full_like(leaf, fill_value, dtypes.get_compute_dtype(leaf))
        if trees.is_numeric(leaf) and jnp.iscomplexobj(leaf):
            raise TypeError(
                f"The parameter '{trees.format_path(path)}' has dtype {jnp.result_type(leaf)}, but "
                "VSGD and IVON model real numbers. Store its real and imaginary parts as two "
                "leaves, or give it to another optimizer with `optax.partition`."
            )
        return jnp.zeros(np.shape(leaf), bool) if trees.is_numeric(leaf) else optax.MaskedNode()

    return jax.tree.map_with_path(make_leaf, params)


def select_trained_leaves(state_tree: Tree, tree: Tree, argument_name: str) -> Leaves:
    """Returns the leaves of `tree` that `state_tree` trains, in the dtypes of `state_tree`."""
    leaves = trees.match_leaves(state_tree, tree, argument_name)
    return dtypes.cast_leaves_like(leaves.values(), state_tree)


def make_zero_update(leaf: Any) -> jax.Array | None:
    """Returns the gradient or the update of a `leaf` that is not trained."""
    return jnp.zeros_like(leaf) if trees.is_numeric(leaf) else None


def _arrange_updates(steps: Mapping[Path, jax.Array], grads: Tree, params: Tree) -> Tree:
    """Returns a tree like `grads` that holds `steps`, and zeros at the other leaves.

    An update has its parameter's dtype unless the gradient's is wider, because
    `optax.apply_if_finite` needs updates of the gradients' dtype.
    """
    weights = trees.get_leaves_by_path(params)

    def make_update(path: Path, grad: Any) -> Any:
        weight = weights.get(path, grad)
        if path in steps:
            return dtypes.downcast_saturating(steps[path], jnp.result_type(weight, grad))
        return make_zero_update(weight)

    return jax.tree.map_with_path(make_update, grads)


def make_updates(state_tree: Tree, steps: Leaves, grads: Tree, params: Tree) -> Tree:
    """Returns updates like `grads`, given one step for each leaf that `state_tree` trains."""
    paths = trees.get_float_leaves_by_path(state_tree)
    return _arrange_updates(dict(zip(paths, steps, strict=True)), grads, params)


def check_params_given(params: Tree, optimizer_name: str) -> None:
    """Raises if `update` was called without the parameters."""
    if params is None:
        raise ValueError(
            f"`params` is None, but {optimizer_name} needs the current parameters. "
            "Call `tx.update(grads, opt_state, params)`."
        )


def with_full_precision(
    inner: optax.GradientTransformation, optimizer_name: str
) -> optax.GradientTransformationExtraArgs:
    """Returns `inner` running in float32 or wider, so that updates are rounded once, at the end."""

    def update(
        updates: optax.Updates, state: optax.OptState, params: Tree = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        del extra_args  # They are meant for other transformations in the user's chain.
        check_params_given(params, optimizer_name)
        trained_paths = trees.get_float_leaves_by_path(params)

        def upcast_leaf(path: Path, leaf: Any) -> Any:
            if trees.is_floating(leaf):
                return dtypes.upcast(leaf)
            # Under strict dtype promotion, Optax cannot scale the integers of untrained leaves.
            is_untrained = path not in trained_paths and trees.is_numeric(leaf)
            return jnp.zeros(jnp.shape(leaf), jnp.float32) if is_untrained else leaf

        grads, weights = (jax.tree.map_with_path(upcast_leaf, tree) for tree in (updates, params))
        inner_updates, state = inner.update(grads, state, weights)
        steps = {p: x for p, x in jax.tree.leaves_with_path(inner_updates) if p in trained_paths}
        return _arrange_updates(steps, updates, params), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def with_learning_rate(
    scale_by: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    optimizer_name: str,
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer that chains a `scale_by` transformation with `learning_rate`."""
    checks.check_scalars_or_schedules(checks.NON_NEGATIVE, learning_rate=learning_rate)
    chain = optax.chain(scale_by, optax.scale_by_learning_rate(learning_rate))
    return with_full_precision(chain, optimizer_name)
