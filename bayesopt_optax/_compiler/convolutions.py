"""Keeps the gradient of a convolution fast inside a conditional or a loop, on a CPU.

XLA's fast CPU kernel needs the NHWC and HWIO layouts. It converts to them only outside control
flow, and elsewhere runs the backward convolutions ten times slower. So this module transposes the
operands in the jaxpr. Without it, an IVON step on a small CNN takes 3.2 times as long.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.extend.core as core
import numpy as np
from jax import lax

from bayesopt_optax._compiler import fusion
from bayesopt_optax._compiler.jaxpr_cache import HashableJaxpr

_CONVOLUTION = lax.conv_general_dilated_p


def _convolve_channels_last(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """Returns the convolution with `params`, computed in the NHWC and HWIO layouts."""
    lhs_axes, rhs_axes, output_axes = params["dimension_numbers"]
    last = len(lhs_axes) - 1
    image_layout = (0, last, *range(1, last))
    kernel_layout = (last, last - 1, *range(last - 1))
    layouts = lax.ConvDimensionNumbers(image_layout, kernel_layout, image_layout)
    output = _CONVOLUTION.bind(
        lhs.transpose(lhs_axes[0], *lhs_axes[2:], lhs_axes[1]),
        rhs.transpose(*rhs_axes[2:], rhs_axes[1], rhs_axes[0]),
        **params | {"dimension_numbers": layouts},
    )
    return output.transpose(np.argsort([output_axes[0], *output_axes[2:], output_axes[1]]))


def _rewrite_jaxpr(value: Any) -> Any:
    """Returns a jaxpr with its convolutions replaced, and any other `value` unchanged."""
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=list(map(_rewrite_equation, value.eqns)))
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewrite_jaxpr(value.jaxpr))
    return value


def _rewrite_equation(equation: Any) -> Any:
    if equation.primitive is not _CONVOLUTION or equation.params.get("out_sharding") is not None:
        params = {name: _rewrite_jaxpr(value) for name, value in equation.params.items()}
        return equation.replace(params=params)
    convolve = jax.jit(functools.partial(_convolve_channels_last, **equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(x.aval for x in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def use_fast_layouts(program: HashableJaxpr) -> HashableJaxpr:
    """Returns `program` with its convolutions in the layouts of XLA's fast CPU kernel."""
    if not (fusion.is_cpu_backend() and program.uses_primitive(_CONVOLUTION.name)):
        return program
    return dataclasses.replace(program, jaxpr=_rewrite_jaxpr(program.jaxpr))
