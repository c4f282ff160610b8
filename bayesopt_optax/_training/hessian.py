"""The update of h, from gradients that were taken at samples."""

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._compiler import control_flow
from bayesopt_optax._gaussians.base import ProbeSchedule
from bayesopt_optax._optimizers import call_order
from bayesopt_optax._optimizers.states import Probe, ScaleByIVONState
from bayesopt_optax._training import perturbations, wrappers
from bayesopt_optax._training.groups import ParameterGroup, check_linearized, find_groups
from bayesopt_optax._util import devices, dtypes, trees
from bayesopt_optax._util.devices import AxisName
from bayesopt_optax._util.trees import Tree


def is_step_accepted(
    group: ParameterGroup, *grads: Tree, axis_name: AxisName = None
) -> jax.Array | bool:
    """Returns False if a wrapper will drop the step of `group` because of any of `grads`."""
    if not group.guarded_paths:
        return True
    sums = [
        dtypes.upcast(leaf).sum().astype(float)
        for tree in grads
        for path, leaf in trees.get_float_leaves_by_path(tree).items()
        if path in group.guarded_paths
    ]
    # XLA would repeat the sum over leaves inside every leaf's kernel, but not a square root.
    is_finite = jnp.isfinite(jnp.sqrt(jnp.abs(jnp.array(sums).sum())))
    return devices.all_over_shards(
        devices.all_over_devices(is_finite, axis_name), group.state.sample_size
    )


def update_group(
    group: ParameterGroup,
    statistics: Tree,
    is_accepted: jax.Array | bool,
    is_antithetic: bool,
    schedule: ProbeSchedule | None = None,
) -> ScaleByIVONState:
    """Returns the state of `group` with h updated from `statistics`, if `is_accepted`.

    Without a `schedule`, the statistics stand for this call alone.
    """
    state, schedule = group.state, schedule or ProbeSchedule(group.state.hess_calls, 1)
    updated = state.hess_rule.update(state, group.means, statistics, is_antithetic, schedule)
    return control_flow.select(is_accepted, updated, state)


def replace_ivon_states(
    state: optax.OptState, ivon_states: list[ScaleByIVONState]
) -> optax.OptState:
    """Returns the whole optimizer `state` with `ivon_states` in it, ready for `update`."""
    recorded = map(call_order.record_hessian_update, ivon_states)
    return wrappers.reset_accumulators(trees.replace_nodes(state, ScaleByIVONState, recorded))


def update_hessian(
    grads: Tree, state: optax.OptState, params: Tree, *, sample: Tree, axis_name: AxisName = None
) -> optax.OptState:
    """Updates IVON's curvature h from the gradient at a sample. Call it before every `update`.

    h stays as it was for each weight whose gradient is not finite, and for all weights in a step
    that `optax.apply_if_finite` will drop.

    Args:
        grads: The gradient of the mean loss at `sample`, with any loss scaling undone. With
            `axis_name` it is **this device's own** gradient: average it only after this call.
        state: The whole optimizer state, however it is wrapped.
        params: The parameters, which are the posterior's mean.
        sample: What `sample_params` returned for this state and these parameters.
        axis_name: The data-parallel axis of `shard_map`, `pmap` or `vmap`, over which the
            estimate is averaged.

    Returns:
        The state to pass to `update`.

    Examples:
        >>> tx, params = bo.ivon(0.1, ess=100), jnp.ones(3)
        >>> state = tx.init(params)
        >>> sample = bo.sample_params(jax.random.key(0), state, params)
        >>> grads = jax.grad(lambda w: jnp.sum(w**2))(sample)
        >>> state = bo.update_hessian(grads, state, params, sample=sample)
        >>> updates, state = tx.update(grads, state, params)
    """
    groups = find_groups(state, params)
    check_linearized(groups, False)
    axis_name = devices.resolve_axis_name(axis_name)
    if sample is params:
        raise ValueError(
            "`sample` is `params` itself, which has no noise to learn the curvature from. Pass "
            "what `sample_params` returned, and take `grads` there."
        )

    def update_state(group: ParameterGroup) -> ScaleByIVONState:
        sample_leaves = trees.match_leaves(group.state.hess, sample, "sample")
        grad_leaves = trees.match_leaves(group.state.hess, grads, "grads")
        devices.check_unreduced(list(grad_leaves.values()), list(sample_leaves.values()), axis_name)
        perturbation = perturbations.recover_perturbation(group, group.select_leaves(sample_leaves))
        probe = Probe(perturbation, (group.select_leaves(grad_leaves),))
        statistics = group.state.hess_rule.compute_statistics(group.state, group.means, probe)
        statistics = devices.average_over_devices(statistics, axis_name)
        is_accepted = is_step_accepted(group, grads, axis_name=axis_name)
        return update_group(group, statistics, is_accepted, is_antithetic=False)

    return replace_ivon_states(state, list(map(update_state, groups)))
