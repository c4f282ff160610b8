"""IVON for Flax NNX models and `nnx.Optimizer`. Needs the `flax` extra.

Sampled weights only ever go into a copy of the model, so the model itself always holds the mean.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax
from flax import nnx

from bayesopt_optax._training import batch_norm, gradients, linearized, perturbations
from bayesopt_optax._util import trees
from bayesopt_optax._util.devices import AxisName
from bayesopt_optax._util.trees import Tree

__all__ = [
    "linearized_value_and_grad",
    "sample_model",
    "sampled_value_and_grad",
    "unpack",
    "with_params",
]

Model = TypeVar("Model", bound=nnx.Module)


def unpack(optimizer: nnx.Optimizer, model: nnx.Module) -> tuple[optax.OptState, Tree]:
    """Returns the `(state, params)` that `summary`, `Posterior.from_state` and others take.

    Examples:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, bo.ivon(0.1, ess=100), wrt=nnx.Param)
        >>> sorted(bo.summary(*bo.nnx.unpack(optimizer, model)).ivon)
        ['bias', 'kernel']
    """
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"`optimizer` is a {type(optimizer).__name__}, but must be an `nnx.Optimizer`. The "
            "optimizer comes before the model."
        )
    return nnx.as_pure(optimizer.opt_state), nnx.as_pure(nnx.state(model, optimizer.wrt))


def with_params(model: Model, params: Tree) -> Model:
    """Returns a copy of `model` with other weights, which makes it a function of the parameters.

    Examples:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, bo.ivon(0.1, ess=100), wrt=nnx.Param)
        >>> posterior = bo.Posterior.from_state(*bo.nnx.unpack(optimizer, model))
        >>> forward = lambda params, x: bo.nnx.with_params(model, params)(x)
        >>> bo.predict(jax.random.key(0), posterior, forward, jnp.ones((5, 2))).variance.shape
        (5, 1)
    """
    copy = nnx.clone(model)
    nnx.update(copy, params)
    return copy


def sample_model(
    key: jax.Array, optimizer: nnx.Optimizer, model: Model, *, scale: jax.typing.ArrayLike = 1.0
) -> Model:
    """Returns a copy of `model` with weights from `sample_params`.

    Examples:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, bo.ivon(0.1, ess=100), wrt=nnx.Param)
        >>> sampled = bo.nnx.sample_model(jax.random.key(0), optimizer, model)
        >>> bool(sampled.bias[0] != 0), bool(model.bias[0] == 0)
        (True, True)
    """
    return with_params(
        model, perturbations.sample_params(key, *unpack(optimizer, model), scale=scale)
    )


def _get_variables(objects: Any) -> dict[tuple[Any, ...], nnx.Variable]:
    return dict(nnx.to_flat_state(nnx.state(objects, nnx.Variable)))


class _ModeOverrideBatchNorm(nnx.BatchNorm):
    """A BatchNorm whose mode linearized training can choose."""

    def __call__(self, x: Any, use_running_average: bool | None = None, **options: Any) -> Any:
        requested = self.use_running_average if use_running_average is None else use_running_average
        return super().__call__(x, batch_norm.resolve_mode(bool(requested)), **options)


@functools.cache
def _add_mode_override(layer_type: type[nnx.BatchNorm]) -> type[nnx.BatchNorm]:
    """Returns a subclass of `layer_type` whose call of `nnx.BatchNorm` has its mode overridden."""
    if layer_type is nnx.BatchNorm:
        return _ModeOverrideBatchNorm
    return type(layer_type.__name__, (layer_type, _ModeOverrideBatchNorm), {})


def _call_with_mode_override(
    model_fn: Callable[..., Tree], model: nnx.Module, *args: Any, **kwargs: Any
) -> Tree:
    """Returns `model_fn` of `model`, a copy whose BatchNorm layers get a mode override."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.BatchNorm):
            object.__setattr__(layer, "__class__", _add_mode_override(type(layer)))
    return model_fn(model, *args, **kwargs)


def _run_on_copies(fn: Callable[..., Any], params: Tree, objects: Any) -> tuple[Any, Tree]:
    """Returns `fn(model, *args, **kwargs)` at `params`, and the variables that it wrote."""
    model, args, kwargs = copies = nnx.clone(objects)
    nnx.update(model, params)
    trained = {(0, *path) for path, _ in nnx.to_flat_state(params)}
    before = {path: x.get_raw_value() for path, x in _get_variables(copies).items()}
    result = fn(model, *args, **kwargs)
    changed = {
        path: x
        for path, x in _get_variables(copies).items()
        if path not in trained and (path not in before or x.get_raw_value() is not before[path])
    }
    return result, jax.lax.stop_gradient(nnx.from_flat_state(changed))


def _wrap_for_objects(
    grad_fn: Callable[..., Any], has_aux: bool
) -> Callable[..., tuple[Any, Tree]]:
    """Turns a function of `(key, state, params, objects)` into one that updates NNX objects."""

    def value_and_grad(
        key: jax.Array, optimizer: nnx.Optimizer, model: nnx.Module, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tree]:
        objects = model, args, kwargs
        (loss, (aux, changed)), grads, state = grad_fn(key, *unpack(optimizer, model), objects)
        # Each Variable takes the subtree at its own path: a masked one holds no array at all.
        variables, structure = jax.tree.flatten(
            optimizer.opt_state, lambda x: isinstance(x, nnx.Variable)
        )
        values = structure.flatten_up_to(state)  # type: ignore[attr-defined]
        nnx.update(objects, changed)
        for variable, value in zip(variables, values, strict=True):
            variable.set_raw_value(value)
        # `optimizer.update` picks the gradients by their Variable types.
        grads = trees.unflatten_like(nnx.state(model, optimizer.wrt), jax.tree.leaves(grads))
        return ((loss, aux) if has_aux else loss), grads

    return value_and_grad


def sampled_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    mc_samples: int | None = None,
    antithetic: bool = False,
    grad_transform: gradients.GradTransform = None,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Any, Tree]]:
    """IVON's `nnx.value_and_grad`, with the options of `bayesopt_optax.sampled_value_and_grad`.

    Args:
        loss_fn: `loss_fn(model, *args, **kwargs)`, which is given a copy with sampled weights.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        mc_samples: The number of gradients to average.
        antithetic: Whether samples come in antithetic pairs.
        grad_transform: Applied to each sample's gradient.
        axis_name: The data-parallel axis.

    Returns:
        `fn(key, optimizer, model, *args, **kwargs)`, which returns `(loss, grads)` or
        `((loss, aux), grads)`. It updates h in `optimizer`, and writes back the variables other
        than trained weights that `loss_fn` changed or made, such as BatchNorm statistics, RNG
        counts and sown values. If `loss_fn` raises, nothing has changed.

    Examples:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, bo.ivon(0.1, ess=100), wrt=nnx.Param)
        >>> grad_fn = bo.nnx.sampled_value_and_grad(lambda model, x: jnp.mean(model(x) ** 2))
        >>> loss, grads = grad_fn(jax.random.key(0), optimizer, model, jnp.ones((5, 2)))
        >>> _ = optimizer.update(model, grads)
    """

    compute_loss_and_aux = gradients.with_aux(loss_fn, has_aux)

    def compute_loss(params: Tree, objects: Any) -> tuple[jax.Array, Any]:
        (loss, aux), changed = _run_on_copies(compute_loss_and_aux, params, objects)
        return loss, (aux, changed)

    grad_fn = gradients.sampled_value_and_grad(
        compute_loss,
        has_aux=True,
        mc_samples=mc_samples,
        antithetic=antithetic,
        grad_transform=grad_transform,
        axis_name=axis_name,
    )
    return _wrap_for_objects(grad_fn, has_aux)


def linearized_value_and_grad(
    model_fn: Callable[..., Tree],
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    mc_samples: int | None = None,
    antithetic: bool = False,
    grad_transform: gradients.GradTransform = None,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Any, Tree]]:
    """The NNX form of `bayesopt_optax.linearized_value_and_grad`.

    `model_fn(model, *args, **kwargs)` returns the outputs, and `loss_fn(outputs, *args, **kwargs)`
    the loss. The options and the result are those of `sampled_value_and_grad` here.

    Examples:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> tx = bo.auto_ivon(0.1, dataset_size=5, batch_size=5, num_steps=100, linearized=True)
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> grad_fn = bo.nnx.linearized_value_and_grad(
        ...     lambda model, x: model(x), lambda outputs, x: jnp.mean(outputs**2)
        ... )
        >>> loss, grads = grad_fn(jax.random.key(0), optimizer, model, jnp.ones((5, 2)))
        >>> _ = optimizer.update(model, grads)
    """
    compute_loss_and_aux = gradients.with_aux(loss_fn, has_aux)

    def compute_loss(result: tuple[Tree, Tree], objects: Any) -> tuple[jax.Array, Any]:
        (outputs, changed), (args, kwargs) = result, nnx.clone(objects[1:])
        loss, aux = compute_loss_and_aux(outputs, *args, **kwargs)
        return loss, (aux, changed)

    grad_fn = linearized.linearized_value_and_grad(
        functools.partial(_run_on_copies, functools.partial(_call_with_mode_override, model_fn)),
        compute_loss,
        has_aux=True,
        mc_samples=mc_samples,
        antithetic=antithetic,
        grad_transform=grad_transform,
        axis_name=axis_name,
    )
    return _wrap_for_objects(grad_fn, has_aux)
