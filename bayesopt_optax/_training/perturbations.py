"""Samples and standard deviations, computed directly from an optimizer's state."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import control_flow
from bayesopt_optax._gaussians import sampling
from bayesopt_optax._optimizers import states
from bayesopt_optax._optimizers.states import Perturbation, Probe
from bayesopt_optax._training.groups import ParameterGroup, find_valid_groups, merge_by_path
from bayesopt_optax._util import checks, devices, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Path, Tree

# Noise below this fraction of a weight spans few bfloat16 values. Rounding would scale a step of
# one fixed length by the same factor every time, whereas it is linear on average for normal noise.
_MIN_RELATIVE_RADEMACHER_STD = 2.0**-4


def recover_perturbation(group: ParameterGroup, sample: Leaves) -> Perturbation:
    """Returns the perturbation that turned the group's means into `sample`."""
    deltas = optax.tree.sub(sample, dtypes.upcast_tree(group.means))
    basis_deltas = states.get_covariance(group.state).solve_basis(deltas)
    std = states.compute_basis_std(group.state)
    return Perturbation(deltas, basis_deltas, std, optax.tree.div(basis_deltas, std))


def make_probe(group: ParameterGroup, perturbation: Perturbation, *grads: Tree) -> Probe:
    """Returns the probe with the gradient at m + z, and if antithetic also that at m − z."""
    group_grads = tuple(group.select_leaves(trees.get_leaves_by_path(x)) for x in grads)
    if len(grads) == 1 and any(mean.dtype.itemsize < 4 for mean in group.means):
        # Only an antithetic probe is large enough for half precision to leave it nearly as drawn.
        sample = sampling.apply_perturbation(group.means, perturbation.parameter_deltas, 1)
        perturbation = recover_perturbation(
            group, dtypes.cast_leaves_like(sample, group.state.hess)
        )
    return Probe(perturbation, group_grads)


def perturb_means(
    groups: list[ParameterGroup], perturbations: list[Perturbation], scale: ArrayLike = 1
) -> dict[Path, jax.Array]:
    """Returns the leaves m + `scale` z of all `groups`, by path."""
    samples = (
        sampling.apply_perturbation(group.means, perturbation.parameter_deltas, scale)
        for group, perturbation in zip(groups, perturbations, strict=True)
    )
    return merge_by_path(groups, samples)


def _convert_to_rademacher(
    group: ParameterGroup, std: Leaves, noise: Leaves, is_enabled: Any
) -> Leaves:
    """Returns the signs of `noise` where `is_enabled` and `std` is large enough, else `noise`."""

    def convert_leaf(std: jax.Array, weight_rms: jax.Array, noise: jax.Array) -> jax.Array:
        noise = devices.reshard_like(noise, std)
        is_large = std >= _MIN_RELATIVE_RADEMACHER_STD * weight_rms
        return jnp.where(is_enabled & is_large, jnp.copysign(1.0, noise), noise)

    weight_rms = states.get_covariance(group.state).compute_rms(dtypes.upcast_tree(group.means))
    return jax.tree.map(convert_leaf, std, weight_rms, noise)


def draw_perturbations(
    key: jax.Array,
    groups: list[ParameterGroup],
    index: ArrayLike = 0,
    is_probe: Sequence[Any] | None = None,
    rademacher_probes: bool = False,
) -> list[Perturbation]:
    """Returns one perturbation for each group. The step count enters, so `key` may be reused.

    Args:
        key: The source of the noise.
        groups: The states to draw for.
        index: Selects one of this step's independent draws.
        is_probe: For each group, whether to use the standard deviations of an antithetic probe.
        rademacher_probes: Whether a probe's noise is ±1. It then measures every basis vector
            equally, which matters for a weight that few batches use.
    """
    checks.check_key(key)
    step = jnp.array([[group.state.hess_calls, group.state.count] for group in groups]).max()
    stds = [states.compute_basis_std(group.state) for group in groups]

    def make_perturbation(
        group: ParameterGroup, std: Leaves, noise: Leaves, is_probe: Any
    ) -> Perturbation:
        if is_probe is not False:
            std = control_flow.select(is_probe, group.state.hess_rule.get_probe_std(std), std)
            if rademacher_probes:
                noise = _convert_to_rademacher(group, std, noise, is_probe)
        basis_deltas = optax.tree.mul(std, noise)
        deltas = states.get_covariance(group.state).apply_basis(basis_deltas)
        return Perturbation(deltas, basis_deltas, std, noise)

    noises = sampling.draw_noise(key, stds, step, index)
    return list(map(make_perturbation, groups, stds, noises, is_probe or [False] * len(groups)))


def sample_params(
    key: jax.Array, state: optax.OptState, params: Tree, *, scale: ArrayLike = 1.0
) -> Tree:
    """Draws weights from IVON's posterior: m + `scale` σ ε, with standard normal ε.

    Args:
        key: A typed or legacy PRNG key. The same key gives other noise at each step.
        state: The whole optimizer state, however it is wrapped.
        params: The parameters, which are the posterior's mean m.
        scale: A factor on σ, for prediction. Samples for training need the default.

    Returns:
        A tree like `params`. Leaves that IVON does not train are returned as they are.

    Examples:
        >>> params = {"w": jnp.zeros(10_000), "step": 7}
        >>> state = bo.ivon(0.1, ess=100).init(params)
        >>> sample = bo.sample_params(jax.random.key(0), state, params)
        >>> print(f"{sample['w'].std():.2f}", sample["step"])
        0.10 7
    """
    checks.check_scalars(checks.FINITE, scale=scale)
    groups = find_valid_groups(state, params)
    return trees.replace_leaves(
        params, perturb_means(groups, draw_perturbations(key, groups), scale)
    )


def make_std_tree(params: Tree, stds: Mapping[Path, jax.Array]) -> Tree:
    """Returns a tree like `params` that holds `stds`, and 0 at the other leaves."""

    def make_leaf(path: Path, leaf: Any) -> Any:
        if path in stds:
            return stds[path]
        if trees.is_python_number(leaf):
            return 0.0  # Not an array, so that it stays static wherever the leaf does.
        if trees.is_numeric(leaf):
            return jnp.zeros_like(leaf, dtypes.get_compute_dtype(leaf))
        return leaf

    return jax.tree.map_with_path(make_leaf, params)


def posterior_std(state: optax.OptState, params: Tree) -> Tree:
    """Returns the standard deviation of each weight: σ = 1 / √(ess (h + δ)).

    Args:
        state: The whole optimizer state, however it is wrapped.
        params: The parameters.

    Returns:
        A tree like `params`, in float32 or wider, with 0 where IVON does not train the leaf.

    Examples:
        >>> params = jnp.zeros(2)
        >>> print(bo.posterior_std(bo.ivon(0.1, ess=4, weight_decay=0).init(params), params))
        [0.5 0.5]
    """
    groups = find_valid_groups(state, params)
    stds = (states.compute_marginal_std(group.state) for group in groups)
    return make_std_tree(params, merge_by_path(groups, stds))
