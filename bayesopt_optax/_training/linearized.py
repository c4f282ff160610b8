"""Training through the model's linearization about the posterior's mean."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._optimizers import states
from bayesopt_optax._training import batch_norm, gradients
from bayesopt_optax._training.gradient_estimator import Sample
from bayesopt_optax._training.gradients import GradientOptions, GradTransform, LossArguments
from bayesopt_optax._training.groups import ParameterGroup, merge_by_path
from bayesopt_optax._util import derivatives, devices, dtypes, trees
from bayesopt_optax._util.devices import AxisName
from bayesopt_optax._util.trees import Leaves, Tree

# The weight in h of a difference between BatchNorm's two modes, relative to an output's error.
_MODE_DIFFERENCE_WEIGHT = 4
# In networks that can fit their data exactly, a learned noise collapses at 1 and is too large at 2.
_VARIANCE_WEIGHT_EXPONENT = 1.5


def _compute_variance_weight(groups: list[ParameterGroup]) -> jax.Array:
    """Returns the weight of the loss's posterior expectation, beside the loss at the mean.

    The outputs' variance adds γ / (2 ess) to the loss, for γ effective parameters. A factorized
    covariance overstates γ, and beyond ess a learned noise would grow without bound to explain it.
    """
    parameters_per_example = jnp.zeros((), float)
    for state in (group.state for group in groups):
        covariance, prior = states.get_covariance(state), states.get_prior(state)
        curvature = covariance.precision
        prior_curvature = prior.get_uncorrelated_curvature(curvature)
        if prior.terms:
            prior_curvature = covariance.apply_basis_transpose(
                prior.compute_diagonal(curvature), True
            )
        counts = jax.tree.map(
            lambda p, c: jnp.maximum(1 - p / c, 0).sum(), prior_curvature, curvature
        )
        parameter_count = devices.sum_over_shards(counts, state.sample_size)
        parameters_per_example += (parameter_count / state.sample_size).astype(float)
    power = jax.lax.stop_gradient(parameters_per_example) ** _VARIANCE_WEIGHT_EXPONENT
    return (1 + power) ** (-1 / _VARIANCE_WEIGHT_EXPONENT)


class _Linearization:
    """A model's outputs at the mean, and products with their Jacobian J.

    Attributes:
        weights: The weights at which the model is linearized.
        outputs: The model's outputs there.
        float_outputs: Their floating leaves, in float32 or wider.
    """

    def __init__(self, apply_model: Callable[[Leaves], Tree], arguments: LossArguments) -> None:
        def compute_outputs(weights: Leaves) -> tuple[Leaves, Any]:
            outputs = apply_model(weights)
            return dtypes.upcast_tree(trees.get_float_leaves(outputs)), outputs

        self._arguments, self.weights = arguments, arguments.merge_sample({})
        with derivatives.translate_autodiff_errors():
            self.float_outputs, self._vjp_fn, self.outputs = jax.vjp(
                compute_outputs, self.weights, has_aux=True
            )

    def compute_jvp(self, sample: Sample) -> Leaves:
        """Returns J (`sample` − m). Leaves that are not sampled need a gradient, but no tangent."""
        arguments = self._arguments
        means = merge_by_path(arguments.groups, (group.means for group in arguments.groups))
        tangents = [leaf - means[path] for path, leaf in sample.items()]

        def compute_sampled_vjp(cotangents: Leaves) -> Leaves:
            grads = dict(zip(arguments.weights, self.compute_vjp(cotangents), strict=True))
            return [grads[path] for path in sample]

        tangents = devices.mark_as_varying(tangents, arguments.axis_name)
        return derivatives.compute_jvp_from_vjp(compute_sampled_vjp, self.float_outputs, tangents)

    def compute_vjp(self, cotangents: Leaves) -> Leaves:
        """Returns Jᵀ × `cotangents`."""
        return self._vjp_fn(cotangents)[0]

    def align_outputs(self, other: "_Linearization", values: Leaves) -> Leaves:
        """Returns `values` for the outputs of `other` in this model's order, padded with 0."""
        values_by_path = dict(
            zip(trees.get_float_leaves_by_path(other.outputs), values, strict=True)
        )
        outputs = zip(trees.get_float_leaves_by_path(self.outputs), self.float_outputs, strict=True)
        return [values_by_path.get(path, jnp.zeros_like(x)) for path, x in outputs]


def _make_differentiator(
    model_fn: Callable[..., Tree], loss_fn: Callable[..., Any], arguments: LossArguments
) -> Any:
    """Returns the loss and its gradients at f(m) ± J (θ − m), with one forward pass for all θ."""
    args, kwargs = arguments.args, arguments.kwargs
    modes = batch_norm.trace_both_modes(
        lambda weights: model_fn(arguments.make_params(weights), *args, **kwargs),
        arguments.merge_sample({}),
    )
    model, *inference_models = (_Linearization(apply_model, arguments) for apply_model in modes)
    variance_weight = _compute_variance_weight(arguments.groups)

    @functools.partial(jax.value_and_grad, has_aux=True)
    def differentiate_loss(float_outputs: Leaves) -> Any:
        return loss_fn(trees.replace_float_leaves(model.outputs, float_outputs), *args, **kwargs)

    def compute_mode_penalty_gradient(
        inference: _Linearization, sample: Sample, change: Leaves, mean_cotangents: Leaves
    ) -> Leaves:
        """Returns a gradient against perturbations that act differently in the `inference` mode."""
        inference_change = model.align_outputs(inference, inference.compute_jvp(sample))
        shifted = optax.tree.add(model.float_outputs, optax.tree.sub(inference_change, change))
        cotangents = optax.tree.sub(differentiate_loss(shifted)[1], mean_cotangents)
        inference_gradient = inference.compute_vjp(inference.align_outputs(model, cotangents))
        difference = optax.tree.sub(inference_gradient, model.compute_vjp(cotangents))
        return optax.tree.scale(_MODE_DIFFERENCE_WEIGHT, difference)

    def mix_cotangents(plus: jax.Array, minus: jax.Array, at_mean: jax.Array) -> jax.Array:
        return at_mean + variance_weight.astype(at_mean.dtype) * ((plus + minus) / 2 - at_mean)

    def differentiate(sample: Sample) -> Any:
        change = model.compute_jvp(sample)
        (plus_value, aux), plus = differentiate_loss(optax.tree.add(model.float_outputs, change))
        (minus_value, _), minus = differentiate_loss(optax.tree.sub(model.float_outputs, change))
        _, at_mean = differentiate_loss(model.float_outputs)
        devices.check_averaged_once(plus_value, model.weights, arguments.axis_name)
        hessian_grads = model.compute_vjp(plus)
        for inference in inference_models:
            penalty_gradient = compute_mode_penalty_gradient(inference, sample, change, at_mean)
            hessian_grads = optax.tree.add(hessian_grads, penalty_gradient)
        grads = model.compute_vjp(jax.tree.map(mix_cotangents, plus, minus, at_mean))
        return ((plus_value + minus_value) / 2, aux), grads, hessian_grads

    return differentiate


def linearized_value_and_grad(
    model_fn: Callable[..., Tree],
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    mc_samples: int | None = None,
    antithetic: bool = False,
    grad_transform: GradTransform = None,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Any, Tree, optax.OptState]]:
    """`sampled_value_and_grad` for `auto_ivon(linearized=True)`.

    The loss is taken at f(m) + J (θ − m) in place of f(θ). h then estimates the Gauss–Newton
    matrix, and the noise does not prune units. The result is the linearized Laplace
    posterior, learned during training.

    Args:
        model_fn: `model_fn(params, *args, **kwargs)` returns the outputs: an array, or a tree. Wrap
            any that should not be linearized, such as BatchNorm statistics, in `lax.stop_gradient`.
        loss_fn: `loss_fn(outputs, *args, **kwargs)` returns the **mean** negative log-likelihood.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        mc_samples: As for `sampled_value_and_grad`.
        antithetic: As for `sampled_value_and_grad`.
        grad_transform: As for `sampled_value_and_grad`.
        axis_name: As for `sampled_value_and_grad`.

    Returns:
        `fn(key, state, params, *args, **kwargs)`, which returns `(loss, grads, state)`, or
        `((loss, aux), grads, state)`.

    Examples:
        >>> tx = bo.auto_ivon(0.1, dataset_size=5, batch_size=5, num_steps=100, linearized=True)
        >>> grad_fn = bo.linearized_value_and_grad(
        ...     lambda w, x, y: jnp.tanh(x @ w), lambda out, x, y: jnp.mean((out - y) ** 2) / 2
        ... )
        >>> params, x, y = jnp.zeros(2), jnp.ones((5, 2)), jnp.ones(5)
        >>> loss, grads, state = grad_fn(jax.random.key(0), tx.init(params), params, x, y)
        >>> grads.shape
        (2,)
    """
    return gradients.make_value_and_grad(
        functools.partial(_make_differentiator, model_fn, gradients.with_aux(loss_fn, has_aux)),
        GradientOptions(True, has_aux, mc_samples, antithetic, grad_transform, axis_name),
    )
