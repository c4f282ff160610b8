"""Monte Carlo estimates of the gradient and the Hessian, for one call of `value_and_grad`."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bayesopt_optax._compiler import control_flow, fusion
from bayesopt_optax._gaussians.base import ProbeSchedule, WhitenedProbes
from bayesopt_optax._optimizers import adaptive_hessian, states
from bayesopt_optax._optimizers.states import Perturbation, ProbePlan, ScaleByIVONState
from bayesopt_optax._training import hessian
from bayesopt_optax._training.groups import ParameterGroup
from bayesopt_optax._training.perturbations import draw_perturbations, make_probe, perturb_means
from bayesopt_optax._util import devices, dtypes, trees
from bayesopt_optax._util.devices import AxisName
from bayesopt_optax._util.trees import Leaves, Path, Tree

Sample = Mapping[Path, jax.Array]
# The number of antithetic pairs that are evaluated at once, where a covariance needs many.
_PROBE_CHUNK_SIZE = 8


class LossEvaluation(NamedTuple):
    """The loss at one sample.

    Attributes:
        value: The loss.
        aux: The loss function's auxiliary output.
        grads: The gradient for the optimizer, like the parameters.
        hessian_grads: The gradient for the Hessian estimator, like the parameters.
    """

    value: jax.Array
    aux: Any
    grads: Tree
    hessian_grads: Tree


class GradientEstimate(NamedTuple):
    """The loss, its auxiliary output and its gradient, and each group's updated state."""

    value: jax.Array
    aux: Any
    grads: Tree
    states: list[ScaleByIVONState]


def _interpolate(means: Leaves, tree: Tree, weight: ArrayLike) -> Leaves:
    """Returns `means` + `weight` (x − `means`), for the floating leaves x of `tree`."""

    def interpolate_leaf(mean: jax.Array, x: jax.Array) -> jax.Array:
        # Equal infinities, as in a mask, would subtract to NaN.
        return jnp.where(x == mean, mean, mean + (x - mean) * jnp.asarray(weight, mean.dtype))

    return jax.tree.map(interpolate_leaf, means, dtypes.upcast_tree(trees.get_float_leaves(tree)))


def _average_pair(first: Tree, second: Tree, half: ArrayLike = 0.5) -> Tree:
    """Returns the mean of two trees. Non-floating leaves come from `first`."""
    means = _interpolate(dtypes.upcast_tree(trees.get_float_leaves(first)), second, half)
    return trees.replace_float_leaves(first, dtypes.cast_leaves_like(means, first))


def _compute_running_mean(fn: Callable[[ArrayLike], Tree], count: int) -> Tree:
    """Returns the mean of `fn(index)` over `count` indices, in constant memory."""
    first = fn(0)
    if count == 1:
        return first

    def add_sample(means: Leaves, index: jax.Array) -> tuple[Leaves, None]:
        return _interpolate(means, fn(index), 1 / (index + 1).astype(float)), None

    initial = dtypes.upcast_tree(trees.get_float_leaves(first))
    means, _ = jax.lax.scan(add_sample, initial, jnp.arange(1, count))
    return trees.replace_float_leaves(first, dtypes.cast_leaves_like(means, first))


def _schedule_probe(
    call_count: jax.Array, plans: list[ProbePlan]
) -> tuple[ProbeSchedule, jax.Array]:
    """Returns the schedule that all `plans` share, and whether this call takes a probe.

    One call in each interval does, at a hashed offset, so that no cycle of batches aliases with it.
    """
    intervals, must_probe = map(jnp.stack, zip(*plans, strict=True))
    schedule = ProbeSchedule(call_count, intervals.min())
    calls, interval = (jnp.asarray(x).astype(jnp.uint32) for x in schedule)
    fibonacci_hash = (calls // interval * jnp.uint32(0x9E3779B9)) >> 16
    return schedule, ((fibonacci_hash * interval) >> 16 == calls % interval) | must_probe.any()


def _compute_statistics(group: ParameterGroup, perturbation: Perturbation, *grads: Tree) -> Tree:
    probe = make_probe(group, perturbation, *grads)
    return group.state.hess_rule.compute_statistics(group.state, group.means, probe)


def _needs_one_probe(group: ParameterGroup) -> bool:
    return states.get_covariance(group.state).probe_count == 1


@dataclasses.dataclass(frozen=True)
class GradientEstimator:
    """Evaluates a loss at samples of the posterior.

    Attributes:
        key: The source of the noise.
        groups: The IVON states and their leaves.
        evaluate_loss: Returns the loss and its gradients, given the sampled leaves.
        axis_name: The data-parallel axis.
        is_symmetrized: Whether `grads` of one evaluation is the mean over m ± z already.
    """

    key: jax.Array
    groups: list[ParameterGroup]
    evaluate_loss: Callable[[Sample], LossEvaluation]
    axis_name: AxisName
    is_symmetrized: bool

    def _evaluate_at(self, perturbations: list[Perturbation], sign: int) -> LossEvaluation:
        return self.evaluate_loss(perturb_means(self.groups, perturbations, sign))

    def estimate_with_mc_samples(self, mc_samples: int, antithetic: bool) -> GradientEstimate:
        """Returns the mean over `mc_samples` gradients, all of which update h."""

        def evaluate_draw(index: ArrayLike) -> tuple[Any, list[Tree]]:
            perturbations = draw_perturbations(
                self.key, self.groups, index, [antithetic] * len(self.groups)
            )
            evaluations = [self._evaluate_at(perturbations, s) for s in (1, -1)[: 1 + antithetic]]
            statistics = [
                _compute_statistics(group, perturbation, *(x.hessian_grads for x in evaluations))
                for group, perturbation in zip(self.groups, perturbations, strict=True)
            ]
            outputs = [(x.value, x.aux, x.grads) for x in evaluations]
            return _average_pair(outputs[0], outputs[1]) if antithetic else outputs[0], statistics

        draw_count = mc_samples // (1 + antithetic)
        (value, aux, grads), statistics = _compute_running_mean(evaluate_draw, draw_count)
        value, grads, statistics = devices.average_over_devices(
            (value, grads, statistics), self.axis_name
        )
        updated_states = [
            hessian.update_group(group, x, hessian.is_step_accepted(group, grads), antithetic)
            for group, x in zip(self.groups, statistics, strict=True)
        ]
        return GradientEstimate(value, aux, grads, updated_states)

    def estimate_with_periodic_probe(self) -> GradientEstimate:
        """Returns one gradient. An estimator with a `ProbePlan` updates h only in some calls."""
        plans = {
            i: plan
            for i, group in enumerate(self.groups)
            if (plan := group.state.hess_rule.plan_probes(group.state)) is not None
        }
        if not plans:
            return self.estimate_with_mc_samples(1, antithetic=False)
        periodic_states = {i: self.groups[i].state for i in plans}
        call_count = periodic_states[min(plans)].hess_calls
        schedule, should_probe = _schedule_probe(call_count, list(plans.values()))
        perturbations = self._draw_step_perturbations(plans, should_probe)
        evaluation = self._evaluate_at(perturbations, 1)
        value, grads = devices.average_over_devices(
            (evaluation.value, evaluation.grads), self.axis_name
        )
        is_same_gradient = all(
            map(operator.is_, *map(jax.tree.leaves, (grads, evaluation.hessian_grads)))
        )

        def probe(operands: tuple[Tree, dict[int, ScaleByIVONState]]) -> Any:
            # XLA copies whatever a branch both closes over and returns, so this reads `operands`.
            grads, probed_states = operands
            groups = [
                x._replace(state=probed_states.get(i, x.state)) for i, x in enumerate(self.groups)
            ]
            hessian_grads = grads if is_same_gradient else evaluation.hessian_grads
            estimator = dataclasses.replace(self, groups=groups)
            return estimator._probe_groups(list(plans), schedule, grads, hessian_grads)

        grads, updated = control_flow.apply_if(should_probe, probe, (grads, periodic_states))
        for i, group in enumerate(self.groups):
            if i not in plans:
                statistics = _compute_statistics(group, perturbations[i], evaluation.hessian_grads)
                statistics = devices.average_over_devices(statistics, self.axis_name)
                is_accepted = hessian.is_step_accepted(group, grads)
                updated[i] = hessian.update_group(
                    group, statistics, is_accepted, is_antithetic=False
                )
        return GradientEstimate(value, evaluation.aux, grads, [updated[i] for i in sorted(updated)])

    def _draw_step_perturbations(
        self, probed_indices: Any, should_probe: Any
    ) -> list[Perturbation]:
        """Returns the step's own perturbations, which with `should_probe` also serve as probes."""
        is_probe = [
            i in probed_indices and _needs_one_probe(group) and should_probe
            for i, group in enumerate(self.groups)
        ]
        return draw_perturbations(self.key, self.groups, 0, is_probe, rademacher_probes=True)

    def _probe_groups(
        self, indices: list[int], schedule: ProbeSchedule, grads: Tree, hessian_grads: Tree
    ) -> tuple[Tree, dict[int, ScaleByIVONState]]:
        """Returns the gradient, and the states at `indices` after their antithetic probes.

        `grads` and `hessian_grads` are those at the step's own sample.
        """
        # Drawing again is cheaper than storing the perturbations in every call.
        perturbations = self._draw_step_perturbations(indices, True)
        paired = [i for i in indices if _needs_one_probe(self.groups[i])]
        statistics, opposite_grads = {}, grads
        if paired:
            if self.is_symmetrized:  # Only this branch then computes the Hessian's gradient.
                hessian_grads = self._evaluate_at(perturbations, 1).hessian_grads
            opposite = self._evaluate_at(perturbations, -1)
            pair = hessian_grads, opposite.hessian_grads
            statistics = {
                i: _compute_statistics(self.groups[i], perturbations[i], *pair) for i in paired
            }
            if not self.is_symmetrized:
                opposite_grads = devices.average_over_devices(opposite.grads, self.axis_name)
        for i in set(indices) - set(paired):
            sample = perturb_means(self.groups, perturbations)
            statistics[i] = self._average_many_probes(self.groups[i], sample)
        statistics = devices.average_over_devices(statistics, self.axis_name)
        updated = {}
        for i in indices:
            is_accepted = hessian.is_step_accepted(self.groups[i], grads, opposite_grads)
            updated[i] = hessian.update_group(
                self.groups[i], statistics[i], is_accepted, True, schedule
            )
        if opposite_grads is grads:
            return grads, updated
        # The pair's mean cancels an enlarged perturbation's effect on the gradient.
        half = fusion.add_data_dependency(0.5, updated[paired[0]].hess_residue)
        return _average_pair(grads, opposite_grads, half), updated

    def _average_many_probes(self, group: ParameterGroup, sample: Sample) -> Tree:
        """Returns the statistics of the probes that `group` needs, with the others at `sample`."""

        def run_probe(index: jax.Array) -> WhitenedProbes:
            perturbations = draw_perturbations(self.key, [group], index, is_probe=[True])
            evaluations = (
                self.evaluate_loss({**sample, **perturb_means([group], perturbations, sign)})
                for sign in (1, -1)
            )
            probe = make_probe(group, perturbations[0], *(x.hessian_grads for x in evaluations))
            return adaptive_hessian.whiten_probe(group.state, group.means, probe)

        probe_count = states.get_covariance(group.state).probe_count
        # `lax.map(batch_size=)` fails on an empty leaf.
        indices = jnp.arange(1, probe_count + 1).reshape(-1, _PROBE_CHUNK_SIZE)
        chunks = jax.lax.map(jax.vmap(run_probe), indices)
        probes = jax.tree.map(lambda x: x.reshape(probe_count, *x.shape[2:]), chunks)
        return adaptive_hessian.average_probes(group.state, probes)
