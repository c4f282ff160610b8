"""Traces a model a second time with BatchNorm's running statistics, as in inference."""

import contextlib
import contextvars
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._util.trees import Tree

# The qualified names of the functions in which libraries and users compute batch statistics.
_BATCH_NORM_FUNCTION = re.compile(r"(.*\.)?(\w*BatchNorm\w*\.__call__|_?batch_?norm)")


@dataclasses.dataclass
class _ModeOverride:
    """The mode for layers that ask for training mode, and the number of such layers so far."""

    use_running_average: bool
    layer_count: int = 0


_MODE_OVERRIDE = contextvars.ContextVar[_ModeOverride | None]("batch_norm_mode", default=None)


def resolve_mode(use_running_average: bool) -> bool:
    """Returns the `use_running_average` that a layer must run with, given the requested one."""
    override = _MODE_OVERRIDE.get()
    if override is None or use_running_average:
        return use_running_average
    override.layer_count += 1
    return override.use_running_average


def _intercept_linen_call(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__" or not isinstance(
        layer, sys.modules["flax.linen"].BatchNorm
    ):
        return call(*args, **kwargs)
    named_args = dict(zip(("x", "use_running_average"), args, strict=False)) | kwargs
    argument = named_args.pop("use_running_average", None)
    requested_mode = layer.use_running_average if argument is None else argument
    if requested_mode is None or resolve_mode(requested_mode) == requested_mode:
        return call(*args, **kwargs)
    # Flax refuses a mode that is given twice, so an unbound copy takes the layer's variables.
    copy = layer.clone(parent=None, name=None, use_running_average=True)
    return copy.apply(layer.variables, **named_args)


@contextlib.contextmanager
def _override_mode(use_running_average: bool) -> Iterator[_ModeOverride]:
    linen, override = sys.modules.get("flax.linen"), _ModeOverride(use_running_average)
    token = _MODE_OVERRIDE.set(override)
    try:
        with linen.intercept_methods(_intercept_linen_call) if linen else contextlib.nullcontext():
            yield override
    finally:
        _MODE_OVERRIDE.reset(token)


def _uses_batch_statistics(program: jaxpr_cache.HashableJaxpr) -> bool:
    """Returns whether a BatchNorm layer of any library sums over the examples in `program`."""
    return any(
        _BATCH_NORM_FUNCTION.fullmatch(frame.function_name)
        for equation in jaxpr_cache.iter_equations(program.jaxpr)
        if equation.primitive.name in ("reduce_sum", "psum") and 0 in equation.params["axes"]
        for frame in getattr(equation.source_info.traceback, "frames", ())
    )


def trace_both_modes(fn: Callable[..., Tree], *inputs: Tree) -> list[Callable[..., Tree]]:
    """Returns `fn` as it is, and if it uses batch statistics, also with the running statistics."""
    with _override_mode(use_running_average=False) as override:
        traces = [jaxpr_cache.trace_function(fn, *inputs)]
    if override.layer_count:
        with _override_mode(use_running_average=True):
            traces.append(jaxpr_cache.trace_function(fn, *inputs))
    if _uses_batch_statistics(traces[-1][0]):
        raise ValueError(
            "The model has a BatchNorm layer that cannot be switched to its running statistics, "
            "but linearized training needs both modes. Use Linen's BatchNorm, or NNX's through "
            "`bayesopt_optax.nnx`, and remove any `jit` inside the model. For another layer, such "
            "as Equinox's, train with `sampled_value_and_grad`, or run `laplace` on the trained "
            "model in inference mode."
        )
    return [functools.partial(program, constants) for program, constants in traces]
