"""From the arguments of `laplace` to a checked `LaplaceProblem`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._gaussians.prior import NegativeLogPrior, Prior, check_prior, make_prior_terms
from bayesopt_optax._laplace.batches import DataSource
from bayesopt_optax._laplace.problem import LaplaceProblem, resolve_targets
from bayesopt_optax._optimizers import state_trees
from bayesopt_optax._training import wrappers
from bayesopt_optax._util import checks, dtypes, trees
from bayesopt_optax._util.trees import Tree
from bayesopt_optax.likelihoods import Gaussian, Likelihood

# This many examples show whether one's outputs depend on the others by more than the tolerance,
# which is relative to the largest output.
_PROBE_EXAMPLE_COUNT, _DEPENDENCE_TOLERANCE = 8, 1e-3


def mask_static_leaves(params: Tree) -> Tree:
    """Returns `params` with `optax.MaskedNode` at the leaves that are not weights."""
    static_paths = wrappers.find_equinox_static_paths(params)
    masked = jax.tree.map_with_path(
        lambda path, x: (
            x if trees.is_numeric(x) and path not in static_paths else optax.MaskedNode()
        ),
        params,
    )
    if not sum(x.size for x in trees.get_float_leaves(masked)):
        raise ValueError("`params` holds no floating array. Pass the weights that are uncertain.")
    return masked


def _are_examples_independent(problem: LaplaceProblem) -> jax.Array:
    """Returns whether an example's outputs stay the same among copies of that example."""
    count = min(_PROBE_EXAMPLE_COUNT, problem.data.example_batch.row_count)
    rows = np.stack([np.arange(count), np.zeros(count, int), np.full(count, count - 1)])
    inputs = problem.data.example_batch.take_rows(rows).x

    def is_unchanged(outputs: jax.Array) -> jax.Array:
        mixed, first, last = outputs
        change = jnp.stack([mixed[0] - first[0], mixed[-1] - last[-1]])
        scale = jnp.max(jnp.abs(mixed), where=jnp.isfinite(mixed), initial=0)
        return ~jnp.any(jnp.abs(change) > _DEPENDENCE_TOLERANCE * scale)

    def compare_outputs() -> jax.Array:
        weights = list(problem.weights.values())
        outputs = jax.lax.map(lambda x: problem.compute_outputs(weights, x), inputs)
        return jnp.stack(list(map(is_unchanged, jax.tree.leaves(outputs)))).all()

    return jaxpr_cache.trace_and_run(compare_outputs)


def check_examples_independent(problem: LaplaceProblem) -> jax.Array:
    """Returns 1. If the model couples a batch's examples, raises, or if traced returns NaN."""
    return checks.check_values(
        jnp.ones((), problem.dtype),
        _are_examples_independent(problem),
        lambda: (
            "The outputs of `model_fn` for one example depend on the other examples in its batch, "
            "so the curvature would depend on the batching. Call the model in evaluation mode, "
            "with BatchNorm's running statistics, and normalize the inputs beforehand."
        ),
    )


def make_problem(
    model_fn: Callable[..., Tree],
    params: Tree,
    data: Any,
    likelihood: Likelihood,
    prior_precision: ArrayLike | None,
    prior: Prior | None,
) -> LaplaceProblem:
    """Returns the problem, after checking the arguments' types and shapes."""
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"`likelihood` is {likelihood!r}. Pass an instance, such as `likelihoods.Gaussian()`."
        )
    checks.check_optional_scalars(checks.POSITIVE, prior_precision=prior_precision)
    check_prior(prior, prior_precision)
    source = DataSource(data, likelihood.noise_std if isinstance(likelihood, Gaussian) else None)
    template = mask_static_leaves(params)
    weights = trees.get_float_leaves_by_path(template)
    one = jnp.ones((), dtypes.get_compute_dtype(*weights.values()))
    terms = make_prior_terms(prior, state_trees.make_state_tree(template, 1), one) if prior else ()
    precision = 1 if prior else prior_precision
    problem = LaplaceProblem(
        model_fn=model_fn,
        params=params,
        weights=weights,
        data=source,
        likelihood=likelihood,
        prior=NegativeLogPrior(one, terms),
        prior_precision=None if precision is None else dtypes.make_scalar(precision, one.dtype),
    )
    jax.eval_shape(
        lambda batch, outputs: resolve_targets(problem.resolve_likelihood(), batch, outputs)[1],
        source.example_batch,
        problem.output_shapes,
    )
    return problem
