"""The outputs of any function over the posterior: each sample's, or their mean and variance."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._prediction import loops, output_gaussian
from bayesopt_optax._prediction.loops import Moments
from bayesopt_optax._prediction.predictors import (
    Calibration,
    ExactPredictor,
    PosteriorLike,
    Predictor,
    SampledPredictor,
    make_predictor,
)
from bayesopt_optax._util import checks, dtypes, linalg, trees
from bayesopt_optax._util.trees import Tree

Link = Callable[[Tree], Tree] | None
_LINK_MESSAGE = (
    "With `num_samples=None`, `link` must map one array entry by entry, as a sigmoid does. "
    "Pass a `num_samples`, or for a softmax use `predict_classes`."
)


def _is_elementwise(link: Callable[..., Any], x: jax.Array) -> jax.Array:
    """Returns whether `link(x)` equals `link` applied to each entry of `x` alone."""
    separate = jax.vmap(lambda entry: link(entry.reshape([1] * x.ndim)))(x.ravel())
    return jnp.allclose(separate.reshape(x.shape), link(x), 1e-3, 1e-6, equal_nan=True)


def _calibrate_link(predictor: Predictor, link: Callable[..., Any]) -> Callable[[Tree], Tree]:
    """Returns `link` of the outputs over the calibrated temperature, in float32 or wider."""

    def divide_leaf(x: Any) -> Any:
        temperature = predictor.calibration.temperature
        return x / dtypes.cast_like(temperature, x) if trees.is_floating(x) else x

    return lambda outputs: jax.tree.map(dtypes.upcast, link(jax.tree.map(divide_leaf, outputs)))


def _integrate_link(predictor: ExactPredictor, link: Callable[..., Any]) -> Moments:
    """Returns the exact moments of an element-wise `link` of the outputs."""
    outputs = predictor.model.output_shapes
    shape = getattr(outputs, "shape", None)
    if shape is None or getattr(jax.eval_shape(link, outputs), "shape", None) != shape:
        raise ValueError(_LINK_MESSAGE)

    def integrate_member(moments: tuple[jax.Array, jax.Array]) -> Any:
        mean, variance = moments
        linked = output_gaussian.integrate_moments(link, mean, variance)
        return linked, _is_elementwise(link, mean + jnp.sqrt(variance))

    def integrate_mixture() -> Any:
        moments = predictor.model.evaluate_at_means(), predictor.compute_variances()
        linked, is_elementwise = jax.lax.map(integrate_member, moments)
        return loops.pool_members(*linked), is_elementwise

    moments, is_elementwise = jaxpr_cache.trace_and_run(integrate_mixture)
    return Moments(
        *(checks.check_values(x, is_elementwise, lambda: _LINK_MESSAGE) for x in moments)
    )


@jaxpr_cache.jit_unless_traced
def _compute_moments(predictor: Predictor) -> Moments:
    return predictor.compute_moments()[0]


@jaxpr_cache.jit_unless_traced
def _stack_outputs(predictor: SampledPredictor) -> Tree:
    return loops.stack_samples(predictor, predictor.evaluate_sample)


@jaxpr_cache.jit_unless_traced
def _compute_covariance(predictor: ExactPredictor) -> jax.Array:
    model = predictor.model
    means = model.evaluate_at_means().reshape(model.member_count, -1)
    within_members = predictor.compute_covariances(means.shape[1]).mean((0, 1))
    centered = means - means.mean(0, keepdims=True)
    between_members = linalg.matmul(centered.T, centered) / model.member_count
    return (within_members + between_members).reshape(2 * model.output_shapes.shape)


def _compose_link(
    predictor: SampledPredictor, link: Callable[[Tree], Tree]
) -> Callable[[jax.Array], Tree]:
    """Returns the function from a sample's index to `link` of its outputs."""
    return lambda index: _calibrate_link(predictor, link)(predictor.evaluate_sample(index))


def predict(
    key: jax.Array | None,
    posterior: PosteriorLike,
    fn: Callable[..., Tree],
    *args: Any,
    num_samples: int | None = 32,
    chunk_size: int = 1,
    linearized: bool | None = None,
    calibration: Calibration | None = None,
    link: Link = None,
) -> Moments:
    """Returns the posterior mean and variance of any function of the parameters.

    `fn` is traced at each call, and compiled only if that trace is new. To serve, use `jax.jit`.

    Args:
        key: A PRNG key, or None if nothing is to be drawn.
        posterior: A `Posterior`, a `Mixture` of them, or `Samples` of either.
        fn: `fn(params, *args)` returns an array or a tree of arrays.
        *args: Passed to `fn`.
        num_samples: The number of weight samples, for each member of a mixture. None gives the
            exact result for a linearized model, in one pass over `args` for each output or for each
            weight, whichever are fewer.
        chunk_size: How many samples are evaluated at once under `vmap`. Memory grows with it, and
            the result does not depend on it.
        linearized: Whether to replace `fn` by its linearization about the posterior's mean.
            None does so for a posterior from `laplace` or from `linearized=True`. The mean is then
            exact.
        calibration: What `calibrate` returned. Its temperature divides the inputs of `link`, and
            has no effect without one.
        link: Applied to each sample's outputs after any linearization. Put a sigmoid or an
            exponential here: inside `fn` it would be linearized, and leave its range.

    Examples:
        >>> posterior = bo.Posterior(mean=jnp.array([1.0, 2.0]), std=jnp.array([0.3, 0.4]))
        >>> result = bo.predict(jax.random.key(0), posterior, jnp.sum, num_samples=10_000)
        >>> print(f"{result.mean:.1f} ± {jnp.sqrt(result.variance):.1f}")
        3.0 ± 0.5
    """
    predictor = make_predictor(
        key, posterior, fn, args, num_samples, chunk_size, linearized, calibration
    )
    if link is None:
        return _compute_moments(predictor)
    if isinstance(predictor, ExactPredictor):
        return _integrate_link(predictor, _calibrate_link(predictor, link))
    evaluate, member_count = _compose_link(predictor, link), predictor.model.member_count
    return jaxpr_cache.trace_and_run(
        lambda: loops.compute_sample_moments(predictor, member_count, evaluate)
    )


def predict_covariance(
    posterior: PosteriorLike,
    fn: Callable[..., jax.Array],
    *args: Any,
    calibration: Calibration | None = None,
) -> jax.Array:
    """Returns the exact covariance of all outputs of `fn`'s linearization about the mean.

    `fn(params, *args)` returns one array, and the result has that array's shape twice over.

    Examples:
        >>> posterior = bo.Posterior(mean=jnp.zeros(2), std=jnp.array([1.0, 2.0]))
        >>> print(bo.predict_covariance(posterior, jnp.cumsum))
        [[1. 1.]
         [1. 5.]]
    """
    predictor = make_predictor(
        None, posterior, fn, args, None, linearized=True, calibration=calibration
    )
    outputs = predictor.model.output_shapes
    if not hasattr(outputs, "shape"):
        raise ValueError(
            f"`fn` returned a {type(outputs).__name__}, but a covariance needs one array. "
            "Return one of its outputs, or concatenate them."
        )
    return _compute_covariance(predictor)


def sample_outputs(
    key: jax.Array | None,
    posterior: PosteriorLike,
    fn: Callable[..., Tree],
    *args: Any,
    num_samples: int = 32,
    chunk_size: int = 1,
    linearized: bool | None = None,
    calibration: Calibration | None = None,
    link: Link = None,
) -> Tree:
    """Returns each sample's outputs along a new first axis. The arguments are those of `predict`.

    With `num_samples=1` this is Thompson sampling, for a linearized posterior too.

    Examples:
        >>> posterior = bo.Posterior(mean=jnp.zeros(3), std=jnp.ones(3))
        >>> bo.sample_outputs(jax.random.key(0), posterior, jnp.dot, jnp.ones((3, 5))).shape
        (32, 5)
    """
    checks.check_counts(num_samples=num_samples)
    predictor = make_predictor(
        key, posterior, fn, args, num_samples, chunk_size, linearized, calibration
    )
    assert isinstance(predictor, SampledPredictor)
    if link is None:
        return _stack_outputs(predictor)
    return jaxpr_cache.trace_and_run(
        lambda: loops.stack_samples(predictor, _compose_link(predictor, link))
    )
