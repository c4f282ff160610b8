"""The training loop that all optimizers share, so that they get the same batches and steps."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import optax

import bayesopt_optax as bo
from benchmarks.data import Split

# `loss_fn(params, batch)` returns a scalar.
LossFn = Callable[[Any, Split], jax.Array]
# `grad_fn(key, state, params, batch)` returns the loss, the gradients and the optimizer state.
GradFn = Callable[[jax.Array, optax.OptState, Any, Split], tuple[jax.Array, Any, optax.OptState]]


def make_cross_entropy_loss(model: nn.Module) -> LossFn:
    """Returns a loss function that computes the mean NLL of the classifier `model` on a batch."""

    def compute_loss(params: Any, batch: Split) -> jax.Array:
        logits = model.apply(params, batch.x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y).mean()

    return compute_loss


def make_deterministic_grad_fn(loss_fn: LossFn) -> GradFn:
    """Returns a `GradFn` that differentiates `loss_fn` at `params`, without sampling."""

    def grad_fn(key: jax.Array, state: optax.OptState, params: Any, batch: Split) -> Any:
        return *jax.value_and_grad(loss_fn)(params, batch), state

    return grad_fn


def make_plain_grad_fn(loss_fn: LossFn) -> GradFn:
    """Returns a `GradFn` that differentiates `loss_fn` at `sample_params`: no Hessian update."""

    def grad_fn(key: jax.Array, state: optax.OptState, params: Any, batch: Split) -> Any:
        return *jax.value_and_grad(loss_fn)(bo.sample_params(key, state, params), batch), state

    return grad_fn


def make_ivon_grad_fn(apply_fn: Callable, output_loss_fn: Callable, linearized: bool) -> GradFn:
    """Returns IVON's default gradient estimator.

    Args:
        apply_fn: `apply_fn(params, x)` returns the model's outputs.
        output_loss_fn: `output_loss_fn(outputs, batch)` returns the loss.
        linearized: Whether to use `linearized_value_and_grad` or `sampled_value_and_grad`.
    """

    def compute_outputs(params: Any, batch: Split) -> Any:
        return apply_fn(params, batch.x)

    def compute_loss(params: Any, batch: Split) -> jax.Array:
        return output_loss_fn(compute_outputs(params, batch), batch)

    if linearized:
        return bo.linearized_value_and_grad(compute_outputs, output_loss_fn)
    return bo.sampled_value_and_grad(compute_loss)


def make_warmup_cosine_schedule(peak_learning_rate: Any, step_count: int) -> optax.Schedule:
    """Returns the schedule of `auto_ivon`, for use with other optimizers.

    It warms up to `peak_learning_rate` over 5% of `step_count`, and then has a cosine decay.
    """
    unit_schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, 50, 1000)
    return lambda step: peak_learning_rate * unit_schedule(step * (1000 / step_count))


def train_model(
    key: jax.Array,
    tx: optax.GradientTransformation,
    grad_fn: GradFn,
    params: Any,
    examples: Split,
    batch_size: int,
    step_count: int,
    example_count: int | None = None,
) -> tuple[Any, optax.OptState]:
    """Returns the parameters and the optimizer state after `step_count` updates.

    Args:
        key: The PRNG key for the batches and for `grad_fn`.
        tx: The optimizer.
        grad_fn: The gradient estimator.
        params: The initial parameters.
        examples: The training data.
        batch_size: The number of examples in a batch, which are sampled with replacement.
        step_count: The number of updates.
        example_count: The number of leading rows of `examples` to sample from. None selects all.
    """
    example_count = len(examples.y) if example_count is None else example_count

    def train_step(step: jax.Array, carry: Any) -> Any:
        params, state = carry
        batch_key, noise_key = jax.random.split(jax.random.fold_in(key, step))
        batch = examples.take(jax.random.randint(batch_key, (batch_size,), 0, example_count))
        _, grads, state = grad_fn(noise_key, state, params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, step_count, train_step, (params, tx.init(params)))
