"""Opens checkpoints of earlier releases."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesopt_optax._gaussians.kronecker import LayerFactors, LeafFactors
from bayesopt_optax._optimizers.evon import ScaleByEVONState
from bayesopt_optax._util import trees
from bayesopt_optax._util.trees import Path, Tree

Names = tuple[str, ...]
FlatTree = dict[Names, Any]

# The momentum's decay: always in `auto_ivon`, and by default in `ivon` and `evon`.
_B1 = 0.9
_MODEL_MARKERS = ("model", "sampled"), ("model", "linearized")
_COVARIANCE_NAMES = {
    "kronecker_bases": "kronecker",
    "layer_bases": "kronecker",
    "full_axes": "full",
    "reflector": "low_rank",
}
_REBUILD_REMEDY = (
    "Build the target with the model, optimizer and wrappers of the run that saved it."
)


def _get_names(path: Path) -> Names:
    """Returns a path as checkpoints spell it, without the `value` of a box such as NNX's."""
    names = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
    return _get_names(path[:-1]) if names[-1:] == ("value",) else names


def _flatten(tree: Tree) -> FlatTree:
    return {
        _get_names(p): x for p, x in jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None)
    }


def _get_subtree(flat: FlatTree, *root: str) -> FlatTree:
    return {k[len(root) :]: x for k, x in flat.items() if k[: len(root)] == root}


def _get_shapes(flat: FlatTree, *root: str) -> FlatTree:
    return {k: np.shape(x) for k, x in _get_subtree(flat, *root).items() if x is not None}


def _find_parents(flat: FlatTree, *fields: str) -> list[Names]:
    """Returns the nodes that have one of these fields."""
    return sorted({k[:i] for k in flat for i, name in enumerate(k) if name in fields})


def _move_subtree(flat: FlatTree, old: Names, new: Names) -> None:
    flat.update({new + k: flat.pop(old + k) for k in _get_subtree(flat, *old)})


def _make_error(prefix: Names, cause: str, remedy: str = _REBUILD_REMEDY) -> ValueError:
    return ValueError(f"At '{'/'.join(prefix) or '<root>'}' {cause}. {remedy}")


def _copy_from_target(saved: FlatTree, expected: FlatTree, *root: str) -> None:
    """Takes the target's own values, for what was not saved."""
    for key, x in _get_subtree(expected, *root).items():
        if isinstance(x, jax.ShapeDtypeStruct):
            raise _make_error(
                root, "nothing was saved, and the target is abstract", "Pass real arrays."
            )
        saved[root + key] = x


def _get_injected_value(saved: FlatTree, prefix: Names, name: str, default: Any) -> Any:
    """Returns the hyperparameter `name` of the innermost `inject_hyperparams` that has it."""
    keys = [(*prefix[:i], "hyperparams", name) for i, x in enumerate(prefix) if x == "inner_state"]
    return next((saved[k] for k in reversed(keys) if k in saved), default)


def _upgrade_state(saved: FlatTree, expected: FlatTree, old: Names) -> None:
    """Rewrites the IVON or EVON state at `old`."""
    is_evon = (*old, "hess_bound") in saved
    prefix = (*old, "ivon") if is_evon else old
    if (*prefix, "hess_calls") not in expected:
        raise _make_error(
            old, f"only the checkpoint has the state of {'EVON' if is_evon else 'IVON'}"
        )
    _move_subtree(saved, old, prefix)
    fields = "count", "hess_fresh", "hess_rate", "sample_size", "uses_gradsq"
    count, fresh, rate, size, _ = (np.asarray(saved.pop((*prefix, name))) for name in fields)
    if count.shape != (stack := np.shape(expected[*prefix, "count"])):
        cause = f"the checkpoint's states are stacked as {count.shape}, and the target's as {stack}"
        raise _make_error(old, cause, "Build the target under the same `jax.vmap`.")
    for name in ("hess_rule", "sample_size", "posterior_temperature"):
        _copy_from_target(saved, expected, *prefix, name)
    has_started, is_auto = count > 0, (*prefix, "mean_rule", "travel") in expected
    weight = (
        1
        - np.asarray(_B1 if is_auto else _get_injected_value(saved, old, "b1", _B1), float) ** count
    )
    saved[*prefix, "count"], saved[*prefix, "hess_calls"] = (
        count,
        (count + abs(fresh)).astype(count.dtype),
    )
    saved[*prefix, "hess_fresh"], saved[*prefix, "hess_skipped"] = fresh > 0, np.isnan(size)
    new = {"sample_size": np.where(np.isnan(size), saved[*prefix, "sample_size"], size)}
    if is_evon:  # Its first call leaves h alone.
        rate, saved[*old, "has_bases"] = rate * has_started, has_started
        new["hess_rule/inverse_bound"] = has_started / np.asarray(
            saved.pop((*prefix, "hess_bound"))
        )
        _move_subtree(
            saved, (*prefix, "covariance_factors", "kronecker_moments"), (*old, "grad_moments")
        )
    rates = "safe_share", "hess_rate", "gradsq_rate"
    new |= {f"hess_rule/{name}": rate for name in rates if (*prefix, "hess_rule", name) in expected}
    if is_auto:
        temperature = _get_injected_value(
            saved, old, "temperature", saved[*prefix, "posterior_temperature"]
        )
        new |= {"posterior_temperature": temperature, "mean_rule/travel": count}
        new["mean_rule/noise_share"] = has_started * (1 - _B1) / (1 + _B1)
        for key in _get_shapes(saved, *prefix, "momentum"):
            u = np.asarray(saved.pop((*prefix, "momentum", *key)))
            leaf_weight = weight.reshape(stack + (1,) * (u.ndim - count.ndim)).astype(u.dtype)
            saved[*prefix, "mean_rule", "mean_force", *key] = u / np.where(
                leaf_weight > 0, leaf_weight, 1
            )
            # The rule's cap lowers this at the first step.
            saved[*prefix, "mean_rule", "mean_square_force", *key] = np.full_like(u, 1e30) * (
                leaf_weight > 0
            )
        saved.pop((*old[:-1], "1", "count"), None)
    else:
        _move_subtree(saved, (*prefix, "momentum"), (*prefix, "mean_rule", "momentum"))
        new["mean_rule/momentum_weight"] = weight
    saved.update({(*prefix, *k.split("/")): np.array(x, size.dtype) for k, x in new.items()})
    _clear_diagonal(saved, expected, (*prefix, "prior_terms"), "prior_")


def _clear_diagonal(
    saved: FlatTree, expected: FlatTree, prefix: Names, field_prefix: str = ""
) -> None:
    """Zeroes a prior's diagonal under its blocks. They replaced it, and now add to it."""
    for key, widths in _get_subtree(saved, *prefix, f"{field_prefix}blocks").items():
        diagonal_key = (*prefix, f"{field_prefix}diagonal", *key[2:])
        if (
            key[1:2] == ("widths",)
            and diagonal_key in expected
            and diagonal_key in saved
            and np.any(widths)
        ):
            template = expected[diagonal_key]
            saved[diagonal_key] = (
                np.zeros(template.shape, template.dtype) if hasattr(template, "shape") else 0.0
            )


def _format_options(flat: FlatTree, prefix: Names) -> str:
    """Returns the arguments that the state or the posterior at `prefix` was made with."""
    names = {name for key in _get_subtree(flat, *prefix, "covariance_factors") for name in key[:3]}
    covariances = (
        " and ".join(sorted({_COVARIANCE_NAMES[name] for name in names & _COVARIANCE_NAMES.keys()}))
        or "diagonal"
    )
    linearized = flat.get((*prefix, "model", "linearized"), flat.get((*prefix, "is_linearized")))
    return f'`covariance="{covariances}", linearized={linearized is not None}`'


def _upgrade_state_or_posterior(saved: FlatTree, expected: FlatTree, prefix: Names) -> None:
    """Checks a state's or a posterior's options, and adds the fields that an old one lacks."""
    if (saved_value := _format_options(saved, prefix)) != (
        expected_value := _format_options(expected, prefix)
    ):
        remedy = "Build the optimizer with the saved options, and a posterior with `from_state`."
        raise _make_error(
            prefix, f"the checkpoint has {saved_value}, and the target {expected_value}", remedy
        )
    saved.pop((*prefix, "is_linearized"), None)
    for name in ("model", "temperature"):
        if not _get_subtree(saved, *prefix, name):
            _copy_from_target(saved, expected, *prefix, name)
        for key, x in _get_subtree(saved, *prefix, name).items():
            # `Posterior(mean, std)` has one number here, however its arrays are stacked.
            if isinstance(expected.get((*prefix, name, *key)), np.ndarray):
                expected[*prefix, name, *key] = x


def _match_saved_factor_layout(path: Path, node: Any, saved: FlatTree, expected: FlatTree) -> Any:
    """Returns a target's Kronecker factors, laid out leaf by leaf as the checkpoint's are."""
    prefix = _get_names(path)
    if isinstance(node, ScaleByEVONState):
        inner = (*path, *map(jax.tree_util.GetAttrKey, ("ivon", "covariance_factors")))
        factors = _match_saved_factor_layout(inner, node.ivon.covariance_factors, saved, expected)
        return node._replace(
            ivon=node.ivon._replace(covariance_factors=factors), grad_moments=factors[0]
        )
    if not isinstance(node, (LayerFactors, LeafFactors)):
        return node
    saved_shapes = _get_shapes(saved, *prefix, "kronecker_bases")
    is_same_layout = isinstance(node, LeafFactors) and saved_shapes == _get_shapes(
        expected, *prefix, "kronecker_bases"
    )
    if is_same_layout or not _get_subtree(saved, *prefix, "kronecker_bases"):
        return node
    stack = next(iter(saved_shapes.values()), ())[:-2]
    box = next((q for layer in node[0] for q in layer if q is not None), 0)

    def make_matrix(n: int) -> Any:
        return jax.tree.map(lambda _: jax.ShapeDtypeStruct((*stack, n, n), np.float32), box)

    std_leaves = _get_subtree(
        expected, *prefix[:-1], "widths" if prefix[-1] == "factors" else "hess"
    )
    shapes = [np.shape(x)[len(stack) :] for x in std_leaves.values() if trees.is_floating(x)]
    bases = tuple(
        tuple(
            make_matrix(n) if (str(i), str(axis)) in saved_shapes else None
            for axis, n in enumerate(shape)
        )
        for i, shape in enumerate(shapes)
    )
    return LeafFactors(bases, bases if node[1] else ())


def _restore_leaf(prefix: Names, value: Any, template: Any) -> Any:
    if value is None and trees.is_numeric(template):
        raise _make_error(prefix, "the target has an array, and the checkpoint has none")
    if (saved_value := np.shape(value)) != (expected_value := np.shape(template)):
        raise _make_error(
            prefix, f"the checkpoint has shape {saved_value}, and the target {expected_value}"
        )
    if not isinstance(template, (jax.Array, jax.ShapeDtypeStruct)):
        return template if value is None else value
    sharding = getattr(template, "committed", True) and template.sharding
    return jax.device_put(value, sharding) if sharding else jnp.asarray(value)


def _add_untrained_leaf_flags(saved: FlatTree, expected: FlatTree) -> None:
    """Adds the boolean arrays that a state now holds for integer parameters."""
    for prefix in _find_parents(expected, "hess_calls", "gamma_shape"):
        for key, leaf in _get_subtree(expected, *prefix).items():
            if getattr(leaf, "dtype", None) == "?" and saved.get(prefix + key) is None:
                saved[prefix + key] = np.zeros(leaf.shape, bool)


def _match_injected_hyperparams(saved: FlatTree, expected: FlatTree) -> None:
    """Drops the hyperparameters that the target does not inject, and adds those it alone does."""
    for prefix in set(_find_parents(expected, "hyperparams")) & set(
        _find_parents(saved, "inner_state")
    ):
        saved_keys, expected_keys = (
            _get_subtree(flat, *prefix, "hyperparams").keys() for flat in (saved, expected)
        )
        saved.update({(*prefix, "hyperparams", *key): None for key in saved_keys - expected_keys})
        for key in expected_keys - saved_keys:
            _copy_from_target(saved, expected, *prefix, "hyperparams", *key)


def _rename_matching_factors(saved: FlatTree, expected: FlatTree) -> None:
    """Turns saved `LeafFactors` into `LayerFactors` where both have the same layout."""
    for prefix in _find_parents(saved, "kronecker_bases"):
        layer_bases = _get_subtree(expected, *prefix, "layer_bases")
        if layer_bases and _get_shapes(saved, *prefix, "kronecker_bases") == _get_shapes(
            layer_bases
        ):
            for name in ("bases", "moments"):
                _move_subtree(saved, (*prefix, f"kronecker_{name}"), (*prefix, f"layer_{name}"))


def _check_nothing_lost(saved: FlatTree, target_leaves: FlatTree) -> None:
    """Raises if the target has no leaf for a saved array."""
    for key in (k for k, x in saved.items() if x is not None and target_leaves.get(k) is None):
        if "kronecker_bases" in key and _get_subtree(target_leaves, *key[:-3], "layer_bases"):
            cause = (
                "the saved factors are laid out leaf by leaf, which a dict of arrays cannot express"
            )
            raise _make_error(
                key[:-3], cause, "Pass the `nnx.Optimizer` or the Optax state itself."
            )
        raise _make_error(key, "the checkpoint has an array, and the target has no leaf for it")


def upgrade_checkpoint(saved: Tree, target: Tree) -> Tree:
    """Fills `target` from a checkpoint of this release or an earlier one.

    Versions 0.1 and 0.2 did not save the temperature, so build the target with it. A state under
    `optax.inject_hyperparams` takes the saved one, and only those hyperparameters that the target
    injects. Their Kronecker factors stay one set for each leaf, so open later checkpoints of such a
    run with this function too.

    Args:
        saved: What `flax.serialization.msgpack_restore` returns, or Orbax's
            `StandardCheckpointer().restore(path)` with no target.
        target: The saved tree as a new run builds it, with any states, posteriors and priors in it.

    Returns:
        A tree like `target`, with its shardings, and with the saved values in their own dtypes.

    Raises:
        ValueError: If the two differ in an array, a shape, `covariance` or `linearized`.

    Examples:
        >>> params = {"w": jnp.zeros(2)}
        >>> saved = {"mean": {"w": jnp.ones(2)}, "std": {"w": jnp.full(2, 0.5)}}
        >>> posterior = bo.upgrade_checkpoint(saved, bo.Posterior(params, params, temperature=0.25))
        >>> print(posterior.std["w"], posterior.temperature["w"])
        [0.5 0.5] 0.25
    """
    saved, expected = _flatten(saved), _flatten(target)
    for prefix in _find_parents(saved, "uses_gradsq"):
        _upgrade_state(saved, expected, prefix)
    for prefix in {key[:-2] for key in expected if key[-2:] in _MODEL_MARKERS}:
        if _get_subtree(saved, *prefix, "hess") or _get_subtree(saved, *prefix, "std"):
            _upgrade_state_or_posterior(saved, expected, prefix)
    for prefix in _find_parents(saved, "precision"):
        _clear_diagonal(saved, expected, (*prefix, "precision"))
    _add_untrained_leaf_flags(saved, expected)
    _match_injected_hyperparams(saved, expected)
    _rename_matching_factors(saved, expected)
    target = jax.tree.map_with_path(
        lambda path, node: _match_saved_factor_layout(path, node, saved, expected),
        target,
        is_leaf=lambda node: isinstance(node, (LayerFactors, LeafFactors, ScaleByEVONState)),
    )
    target_leaves = _flatten(target)
    _check_nothing_lost(saved, target_leaves)
    templates = target_leaves | {key: expected[key] for key in _get_shapes(expected)}
    keys = map(_get_names, trees.get_leaves_by_path(target))
    return trees.unflatten_like(
        target, [_restore_leaf(key, saved.get(key), templates[key]) for key in keys]
    )
