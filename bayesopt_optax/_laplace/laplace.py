"""The linearized Laplace posterior of a trained model."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._gaussians import registry
from bayesopt_optax._gaussians.prior import Prior
from bayesopt_optax._laplace import arguments, selection
from bayesopt_optax._laplace.solution import check_solution, solve_problem
from bayesopt_optax._optimizers import states
from bayesopt_optax._posterior.posterior import Posterior
from bayesopt_optax._training import perturbations
from bayesopt_optax._util.trees import Tree
from bayesopt_optax.likelihoods import Gaussian, Likelihood


class Laplace(NamedTuple):
    """The result of `laplace`.

    Attributes:
        posterior: A linearized `Posterior` whose mean is `params`.
        likelihood: The one that was given, with any noise that was estimated.
        prior_precision: The one that was given or estimated. With a `prior`, it is 1.
        log_evidence: log p(targets | inputs), in nats. The better model has the larger one.
    """

    posterior: Posterior
    likelihood: Likelihood
    prior_precision: jax.Array
    log_evidence: jax.Array

    @property
    def _factors(self) -> Any:
        blocks = self.posterior.covariance_factors
        return blocks[0].factors if blocks else ()

    @property
    def covariance(self) -> str:
        """The name of the covariance structure that was used."""
        return registry.get_covariance_name(self._factors)

    @property
    def rank(self) -> int | None:
        """The number of eigenpairs that "low_rank" kept, and otherwise None."""
        return self._factors.core.shape[-1] if self.covariance == "low_rank" else None

    @property
    def is_truncated(self) -> ArrayLike:
        """Whether the limit on `rank` omitted directions that matter, so that σ is too large."""
        return self._factors.is_truncated if self.covariance == "low_rank" else False


def laplace(
    key: jax.Array,
    model_fn: Callable[[Tree, Any], Tree],
    params: Tree,
    data: Any,
    likelihood: Likelihood,
    *,
    covariance: Literal["diagonal", "kronecker", "low_rank", "full"] | None = None,
    prior_precision: ArrayLike | None = None,
    prior: Prior | None = None,
) -> Laplace:
    """Returns the Gaussian posterior whose precision is the curvature at `params`.

    That is the Gauss–Newton matrix of all of `data`, plus the prior's precision. Any optimizer may
    have trained the model. With arrays as `data`, this also works under `jit` and `vmap`, where bad
    data gives NaN in place of an error.

    Args:
        key: A PRNG key. `covariance="full"` and "low_rank" do not use it.
        model_fn: `model_fn(params, x)` returns what the likelihood takes, for a batch. An
            example's outputs must depend on it alone, so turn dropout off and fix BatchNorm.
        params: The uncertain weights. Let `model_fn` close over all else, such as a frozen body.
        data: The training data: `(x, y)`, or a collection of such batches that can be iterated
            several times. `x` may be a dict of arrays, and `y` a pair `(targets, mask)`.
        likelihood: One of `likelihoods`. `Gaussian()` has its noise chosen by the evidence, unless
            the model predicts it.
        covariance: "full" is exact, for up to 8,192 weights. "low_rank" keeps the eigenpairs that
            exceed the prior, which is nearly exact. "kronecker" and "diagonal" cost a few epochs
            at any size. None takes the most exact one that the problem's size allows, except
            that `Categorical` takes "kronecker" above 2,048 weights.
        prior_precision: That of a prior with mean 0. None has it chosen by the evidence.
        prior: In its place, a `Prior` or an earlier `posterior.as_prior()`.

    Examples:
        >>> x = jnp.linspace(-1, 1, 50)
        >>> y = 2 * x + 0.1 * jax.random.normal(jax.random.key(1), x.shape)
        >>> slope, likelihood = x @ y / (x @ x), bo.likelihoods.Gaussian()
        >>> result = bo.laplace(jax.random.key(0), jnp.multiply, slope, (x, y), likelihood)
        >>> print(f"{result.likelihood.noise_std:.1f} {result.posterior.std:.2f}")
        0.1 0.03
    """
    problem = arguments.make_problem(model_fn, params, data, likelihood, prior_precision, prior)
    estimate_curvature = selection.choose_estimator(problem, covariance)
    template = arguments.mask_static_leaves(params)
    # Products of reduced precision would lose the small eigenvalues, which set σ far from the data.
    with jax.default_matmul_precision("highest"):
        validity = arguments.check_examples_independent(problem)
        estimate = estimate_curvature(key, problem)
        solution = jaxpr_cache.trace_and_run(
            lambda: solve_problem(problem, estimate, template, validity)
        )
    solution = check_solution(problem, solution)
    posterior = Posterior(
        mean=params,
        std=perturbations.make_std_tree(
            params, dict(zip(problem.weights, solution.marginal_std, strict=True))
        ),
        covariance_factors=(solution.block,) if solution.block.factors else (),
        model=states.make_model_marker(linearized=True),
    )
    if problem.should_estimate_noise:
        likelihood = Gaussian(solution.noise_std)
    return Laplace(posterior, likelihood, solution.prior_precision, solution.log_evidence)
