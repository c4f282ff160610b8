"""From a loss function to gradients at sampled weights, and a new state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import optax

from bayesopt_optax._compiler import convolutions, jaxpr_cache
from bayesopt_optax._optimizers import state_trees
from bayesopt_optax._training import hessian, perturbations, wrappers
from bayesopt_optax._training.gradient_estimator import GradientEstimator, LossEvaluation, Sample
from bayesopt_optax._training.groups import ParameterGroup, check_linearized, find_groups
from bayesopt_optax._util import checks, devices, dtypes, trees
from bayesopt_optax._util.devices import AxisName
from bayesopt_optax._util.trees import Leaves, Path, Tree

GradTransform: TypeAlias = Callable[[Tree], Tree] | optax.GradientTransformation | None


class GradientOptions(NamedTuple):
    """Whether the model is linearized, and the options of `sampled_value_and_grad`."""

    linearized: bool
    has_aux: bool
    mc_samples: int | None
    antithetic: bool
    grad_transform: GradTransform
    axis_name: AxisName


class LossArguments(NamedTuple):
    """The arguments of one call of `value_and_grad`.

    Attributes:
        params: The parameters as given.
        weights: Their leaves that get a gradient.
        filtered_paths: The paths that the optimizer was initialized without.
        groups: The IVON states, and those of the weights that they sample.
        args: Further arguments of the user's functions.
        kwargs: Their keyword arguments.
        axis_name: The data-parallel axis.
    """

    params: Tree
    weights: dict[Path, jax.Array]
    filtered_paths: set[Path]
    groups: list[ParameterGroup]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    axis_name: AxisName

    def merge_sample(self, sample: Sample) -> Leaves:
        """Returns `weights` with the leaves in `sample` substituted, ready to be differentiated."""
        return devices.mark_as_varying(list({**self.weights, **sample}.values()), self.axis_name)

    def make_params(self, weights: Leaves) -> Tree:
        """Returns `params` with other `weights`."""
        return trees.replace_leaves(self.params, dict(zip(self.weights, weights, strict=True)))

    def make_gradient_tree(self, values: Leaves) -> Tree:
        """Returns a tree like the optimizer's gradients, given `values` for the weights."""
        values_by_path = dict(zip(self.weights, values, strict=True))

        def make_leaf(path: Path, leaf: Any) -> Any:
            if trees.has_prefix(path, self.filtered_paths):
                return None
            return (
                values_by_path[path]
                if path in values_by_path
                else state_trees.make_zero_update(leaf)
            )

        return jax.tree.map_with_path(make_leaf, self.params)


# Returns a function of the sampled leaves. That returns `(loss, aux)`, the gradient for the
# optimizer and the gradient for the Hessian estimator, both as lists like the arguments' `weights`.
MakeDifferentiator = Callable[[LossArguments], Callable[[Sample], tuple[Any, Leaves, Leaves]]]


def with_aux(loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    """Returns `loss_fn` as a function that returns `(loss, aux)`."""
    return loss_fn if has_aux else lambda *args, **kwargs: (loss_fn(*args, **kwargs), None)


def _apply_grad_transform(transform: Any, arguments: LossArguments, grads: Tree) -> Tree:
    """Returns `grads` after `transform`, a function or a stateless Optax transformation."""
    if not isinstance(transform, optax.GradientTransformation):
        return transform(grads)
    state = transform.init(grads)
    if jax.tree.leaves(state):
        raise ValueError(
            f"`grad_transform` keeps a state ({type(state).__name__}), which cannot be passed "
            "from step to step. Pass a stateless one, or chain it with the optimizer."
        )
    params = arguments.make_gradient_tree(list(arguments.weights.values()))
    return transform.update(grads, state, params)[0]


def _apply_linearization(transform: Callable[[Tree], Tree], grads: Tree) -> Tree:
    """Returns `grads` times the Jacobian of `transform` near 0, where nothing is clipped."""
    paths = trees.get_float_leaves_by_path(grads)

    def transform_leaves(leaves: Leaves) -> Leaves:
        result = trees.get_leaves_by_path(transform(trees.replace_float_leaves(grads, leaves)))
        return [result[path] for path in paths]

    tangents = dtypes.upcast_tree(list(paths.values()))
    primals = optax.tree.full_like(tangents, 1e-12)  # At 0 itself, a norm has no derivative.
    return trees.replace_float_leaves(grads, jax.jvp(transform_leaves, (primals,), (tangents,))[1])


def _trace_once(
    evaluate_loss: Callable[[Sample], LossEvaluation], example: Sample
) -> Callable[[Sample], LossEvaluation]:
    """Returns `evaluate_loss` as one jaxpr, which all samples of a step share."""
    program, constants = jaxpr_cache.trace_function(
        lambda leaves: evaluate_loss(dict(zip(example, leaves, strict=True))),
        list(example.values()),
    )
    program = convolutions.use_fast_layouts(program)
    return lambda sample: program(constants, [sample[path] for path in example])


def _resolve_mc_samples(options: GradientOptions) -> int | None:
    if options.mc_samples is None:
        return 2 if options.antithetic else None
    checks.check_counts(mc_samples=options.mc_samples)
    if options.antithetic and options.mc_samples % 2:
        raise ValueError(
            f"`mc_samples` is {options.mc_samples}, but `antithetic=True` takes gradients in "
            f"pairs. Pass an even number, such as {options.mc_samples + 1}."
        )
    return options.mc_samples


def make_value_and_grad(
    make_differentiator: MakeDifferentiator, options: GradientOptions
) -> Callable[..., Any]:
    """Returns the function that users call in each step."""
    mc_samples = _resolve_mc_samples(options)

    def value_and_grad(
        key: jax.Array, state: optax.OptState, params: Tree, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tree, optax.OptState]:
        checks.check_key(key)
        groups, filtered_paths = (
            find_groups(state, params),
            wrappers.find_filtered_paths(state, params),
        )
        check_linearized(groups, options.linearized)
        axis_name = devices.resolve_axis_name(options.axis_name)
        weights = trees.get_float_leaves_by_path(params)
        weights = {p: x for p, x in weights.items() if not trees.has_prefix(p, filtered_paths)}
        arguments = LossArguments(params, weights, filtered_paths, groups, args, kwargs, axis_name)
        differentiate = make_differentiator(arguments)

        def evaluate_loss(sample: Sample) -> LossEvaluation:
            (value, aux), *gradients = differentiate(sample)
            grads, hessian_grads = map(arguments.make_gradient_tree, gradients)
            if options.grad_transform is not None:
                transform = functools.partial(
                    _apply_grad_transform, options.grad_transform, arguments
                )
                grads, hessian_grads = (
                    transform(grads),
                    _apply_linearization(transform, hessian_grads),
                )
            return LossEvaluation(value, aux, grads, hessian_grads)

        evaluate: Callable[[Sample], LossEvaluation] = evaluate_loss
        if checks.is_traced(groups[0].state.hess_calls + 1):  # Else the loss may branch in Python.
            example = perturbations.perturb_means(
                groups, perturbations.draw_perturbations(key, groups)
            )
            evaluate = _trace_once(evaluate_loss, example)
        estimator = GradientEstimator(key, groups, evaluate, axis_name, options.linearized)
        if mc_samples is None:
            estimate = estimator.estimate_with_periodic_probe()
        else:
            estimate = estimator.estimate_with_mc_samples(mc_samples, options.antithetic)
        value = (estimate.value, estimate.aux) if options.has_aux else estimate.value
        return value, estimate.grads, hessian.replace_ivon_states(state, estimate.states)

    return value_and_grad


def sampled_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    mc_samples: int | None = None,
    antithetic: bool = False,
    grad_transform: GradTransform = None,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Any, Tree, optax.OptState]]:
    """IVON's `jax.value_and_grad`: samples weights, differentiates there and updates h.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)` returns the **mean** negative log-likelihood per
            example, with no penalty term.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. Over several samples, floating leaves of
            `aux` are averaged and the others come from the first. It is not averaged over devices.
        mc_samples: The number of gradients to average. Memory does not grow with it. None takes
            one, and learns h from a second, antithetic one in every 4th to 16th call. An optimizer
            that was given a `b2` learns from each single sample, as in the paper.
        antithetic: Whether samples come in pairs m ± σε, which cancels the minibatch noise in the
            estimate of h. `mc_samples` must then be even, and is 2 by default.
        grad_transform: A function of the gradients, or a stateless Optax transformation, applied to
            each sample's gradient. h sees only what it does to small gradients: loss unscaling
            belongs here, and clipping does not change σ.
        axis_name: The data-parallel axis of `shard_map`, `pmap` or `vmap`. The loss, the gradient
            and the estimate of h are averaged over it, so `loss_fn` returns this device's own mean.
            Devices may share a key or have one each. `()` says that they train separate models.

    Returns:
        `fn(key, state, params, *args, **kwargs)`, which returns `(loss, grads, state)`, or
        `((loss, aux), grads, state)`. Pass `grads` and `state` to `update`.

    Examples:
        >>> tx, params = bo.ivon(0.1, ess=100), jnp.ones(3)
        >>> state = tx.init(params)
        >>> grad_fn = bo.sampled_value_and_grad(
        ...     lambda w, y: jnp.sum((w - y) ** 2) / 2, mc_samples=2, antithetic=True
        ... )
        >>> loss, grads, state = grad_fn(jax.random.key(0), state, params, 3.0)
        >>> print(grads.round(3))
        [-2. -2. -2.]
    """
    compute_loss_and_aux = with_aux(loss_fn, has_aux)

    def make_differentiator(arguments: LossArguments) -> Any:
        def compute_loss(weights: Leaves) -> Any:
            return compute_loss_and_aux(
                arguments.make_params(weights), *arguments.args, **arguments.kwargs
            )

        def differentiate(sample: Sample) -> Any:
            weights = arguments.merge_sample(sample)
            (value, aux), grads = jax.value_and_grad(compute_loss, has_aux=True)(weights)
            devices.check_averaged_once(value, weights, arguments.axis_name)
            return (value, aux), grads, grads

        return differentiate

    options = GradientOptions(False, has_aux, mc_samples, antithetic, grad_transform, axis_name)
    return make_value_and_grad(make_differentiator, options)
