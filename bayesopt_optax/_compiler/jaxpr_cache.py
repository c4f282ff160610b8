"""A user's function as a value that `jit` can cache on, whatever the function closes over.

Caching on the function's identity would miss a new lambda at each call, and would return stale
results once something that it closes over changes. So it is traced again, which takes
milliseconds where compiling takes seconds, and equal jaxprs share a compiled program.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np

from bayesopt_optax._util import checks, trees
from bayesopt_optax._util.trees import Tree

# The parameter that holds the function itself. The others hold its rules for transformations, which
# are new objects in each trace, and do not affect its value.
_CUSTOM_RULE_PRIMITIVES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def iter_equations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations of `jaxpr`, and those of the jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from iter_equations(inner)


class _KeyBuilder:
    """Builds hashable values that are equal only for jaxprs that compute the same function.

    A jaxpr's text would not do, since it omits arrays, callbacks and exported modules. An object
    that cannot be compared stands for itself by its `id`, so its jaxpr must outlive the key.
    """

    def __init__(self) -> None:
        self._keys_by_jaxpr: dict[Any, Hashable] = {}

    def build_key(self, value: Any) -> Hashable:
        """Returns the key of a jaxpr, or of a parameter of one of its equations."""
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if value not in self._keys_by_jaxpr:
                self._keys_by_jaxpr[value] = self._build_jaxpr_key(value)
            return self._keys_by_jaxpr[value]
        if isinstance(value, tuple):
            return tuple(map(self.build_key, value))
        if isinstance(value, int | float | complex | np.generic):
            return repr(value)  # 0.0 equals -0.0, and NaN equals nothing.
        return (type(value), value) if isinstance(value, Hashable) else id(value)

    def _build_jaxpr_key(self, value: Any) -> Hashable:
        jaxpr, constants = getattr(value, "jaxpr", value), getattr(value, "consts", ())
        indices: dict[Any, int] = {}

        def build_atom_key(atom: Any) -> Hashable:
            if not isinstance(atom, core.Literal):
                return atom.aval, indices.setdefault(atom, len(indices))
            return atom.aval, id(atom.val) if np.ndim(atom.val) else np.asarray(atom.val).tobytes()

        inputs = tuple(map(build_atom_key, [*jaxpr.constvars, *jaxpr.invars]))
        equations = tuple(
            (x.primitive, self._build_params_key(x), *map(build_atom_key, [*x.invars, *x.outvars]))
            for x in jaxpr.eqns
        )
        outputs = tuple(map(build_atom_key, jaxpr.outvars))
        return len(jaxpr.constvars), tuple(map(id, constants)), inputs, equations, outputs

    def _build_params_key(self, equation: Any) -> Hashable:
        if equation.primitive.name in _CUSTOM_RULE_PRIMITIVES:
            return self.build_key(equation.params[_CUSTOM_RULE_PRIMITIVES[equation.primitive.name]])
        return tuple((name, self.build_key(x)) for name, x in equation.params.items())


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class HashableJaxpr:
    """A traced function, without the arrays that it closed over.

    Attributes:
        jaxpr: The computation.
        output_structure: The tree structure of its result.
        static_outputs: The result's non-numeric leaves, such as strings, and None for the others.
    """

    jaxpr: Any
    output_structure: Any
    static_outputs: tuple[Any, ...]

    @functools.cached_property
    def _cache_key(self) -> Any:
        return _KeyBuilder().build_key(self.jaxpr), self.output_structure, self.static_outputs

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._cache_key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashableJaxpr) and self._cache_key == other._cache_key

    def __call__(self, constants: Sequence[Any], *inputs: Tree) -> Tree:
        evaluate = core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, list(constants)))
        return self._unflatten_outputs(evaluate(*jax.tree.leaves(inputs)))

    def _unflatten_outputs(self, arrays: Sequence[Any]) -> Tree:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.static_outputs]
        return self.output_structure.unflatten(leaves)

    @property
    def output_shapes(self) -> Tree:
        """The shapes and dtypes of the result."""
        return self._unflatten_outputs([x.aval for x in self.jaxpr.outvars])

    def uses_primitive(self, name: str) -> bool:
        """Returns whether a primitive of that `name` occurs at any depth."""
        return any(equation.primitive.name == name for equation in iter_equations(self.jaxpr))


def trace_function(fn: Callable[..., Tree], *inputs: Tree) -> tuple[HashableJaxpr, list[Any]]:
    """Returns the jaxpr of `fn(*inputs)`, and the arrays that `fn` closed over."""
    output_metadata: list[Any] = []

    def compute_numeric_outputs(*values: Tree) -> list[Any]:
        leaves, structure = jax.tree.flatten(fn(*values))
        output_metadata[:] = structure, tuple(None if trees.is_numeric(x) else x for x in leaves)
        return list(filter(trees.is_numeric, leaves))

    closed = jax.make_jaxpr(compute_numeric_outputs)(*inputs)
    return HashableJaxpr(closed.jaxpr, *output_metadata), list(closed.consts)


def jit_unless_traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `jax.jit(fn)`, except for traced arguments, whose trace a cache would keep alive."""
    jitted = jax.jit(fn)

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        if any(map(checks.is_traced, jax.tree.leaves(args))):
            return fn(*jax.tree.map(jnp.asarray, args))
        return jitted(*args)

    return call


@jit_unless_traced
def _evaluate_jaxpr(program: HashableJaxpr, constants: list[Any], *inputs: Tree) -> Tree:
    return program(constants, *inputs)


def trace_and_compile(fn: Callable[..., Tree], *example_inputs: Tree) -> Callable[..., Tree]:
    """Returns `fn` as it is now, for inputs like `example_inputs`. Only a new jaxpr compiles."""
    return functools.partial(_evaluate_jaxpr, *trace_function(fn, *example_inputs))


def trace_and_run(fn: Callable[[], Tree]) -> Tree:
    """Returns `fn()`, computed by one compiled program."""
    return trace_and_compile(fn)()
