"""Finds IVON's states in a wrapped optimizer state, and the parameters that each one trains."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._optimizers import call_order
from bayesopt_optax._optimizers.states import Linearized, ScaleByIVONState
from bayesopt_optax._training import wrappers
from bayesopt_optax._util import devices, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Path, Tree


class ParameterGroup(NamedTuple):
    """One IVON state and the parameter leaves that it trains.

    Attributes:
        state: The state.
        paths: The paths of those leaves.
        means: Their values, which are the posterior's mean.
        guarded_paths: The leaves whose non-finite gradient makes a wrapper drop this state's step.
    """

    state: ScaleByIVONState
    paths: list[Path]
    means: Leaves
    guarded_paths: frozenset[Path]

    def select_leaves(self, leaves: Mapping[Path, jax.Array]) -> Leaves:
        """Returns this group's entries of `leaves`, in the dtypes of its state."""
        return dtypes.cast_leaves_like((leaves[path] for path in self.paths), self.state.hess)


def _find_ivon_states(state: optax.OptState) -> list[ScaleByIVONState]:
    ivon_states = trees.find_nodes(state, ScaleByIVONState)
    if not ivon_states:
        raise ValueError(
            f"`state` is a {type(state).__name__} that holds no IVON state. Pass what `init` "
            "returned for an optimizer built with `auto_ivon`, `ivon` or `scale_by_ivon` (VSGD has "
            "no posterior over the weights). Restore a checkpoint into such a state, so that it "
            "keeps its types."
        )
    if not jax.tree_util.all_leaves([ivon.count for ivon in ivon_states]):
        raise TypeError(
            f"`state` holds {type(ivon_states[0].count).__name__} objects, not arrays. For an "
            "`nnx.Optimizer`, use `bayesopt_optax.nnx`."
        )
    return ivon_states


def find_groups(state: optax.OptState, params: Tree) -> list[ParameterGroup]:
    """Returns each IVON state in `state` with its leaves of `params`. Raises if there is none."""
    groups, trained_paths = [], set[Path]()
    wrappers.check_no_chained_freeze(state)
    guarded = wrappers.find_guarded_paths(state, frozenset(trees.get_float_leaves_by_path(params)))
    for ivon, guarded_paths in zip(_find_ivon_states(state), guarded, strict=True):
        means = trees.match_leaves(ivon.hess, params, "params")
        for path in (path for path in means if path in trained_paths):
            raise ValueError(
                f"Two IVON states train the parameter '{trees.format_path(path)}', which can have "
                "only one posterior. Give each leaf to one, with `optax.partition`."
            )
        if jnp.ndim(ivon.count):
            raise ValueError(
                f"The optimizer state holds a stack of {jnp.shape(ivon.count)} runs. Call this "
                "under `jax.vmap`, or index one run out of the state and the parameters."
            )
        if ivon.covariance_factors:
            devices.check_unsharded(list(means.values()), ivon.sample_size)
        trained_paths.update(means)
        ivon = jax.tree.map(jnp.asarray, ivon)
        groups.append(ParameterGroup(ivon, list(means), list(means.values()), guarded_paths))
    return groups


def find_valid_groups(state: optax.OptState, params: Tree) -> list[ParameterGroup]:
    """Returns `find_groups` for reading the posterior. Raises if `update_hessian` was missing."""
    groups = find_groups(state, params)
    return [x._replace(state=call_order.check_hessian_updated(x.state)) for x in groups]


def check_linearized(groups: list[ParameterGroup], linearized: bool) -> None:
    """Raises unless every group's state was made with this value of `linearized`."""
    if all(isinstance(group.state.model, Linearized) == linearized for group in groups):
        return
    raise ValueError(
        "`linearized_value_and_grad` got a state that was not made with `linearized=True`, whose "
        "posterior would predict through the wrong model. Pass `linearized=True` to every "
        "`auto_ivon`, or use `sampled_value_and_grad`."
        if linearized
        else "The state was made with `linearized=True`, but these are the model's ordinary "
        "gradients. Take them from `linearized_value_and_grad(model_fn, loss_fn)`, which also does "
        "the work of `update_hessian`."
    )


def merge_by_path(groups: Iterable[ParameterGroup], values: Iterable[Leaves]) -> dict[Path, Any]:
    """Returns a mapping from the leaves' paths, given one list of `values` for each group."""
    return {
        path: value
        for group, group_values in zip(groups, values, strict=True)
        for path, value in zip(group.paths, group_values, strict=True)
    }
