"""The Gaussian over the weights, in a form that needs no optimizer."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from bayesopt_optax._gaussians.blocks import CovarianceBlock
from bayesopt_optax._gaussians.prior import CorrelatedPrecision, Prior
from bayesopt_optax._optimizers import states, tempering
from bayesopt_optax._optimizers.states import Linearized, Sampled
from bayesopt_optax._posterior import blocks, serialization
from bayesopt_optax._posterior.blocks import PosteriorBlock
from bayesopt_optax._training import perturbations
from bayesopt_optax._training.groups import find_valid_groups
from bayesopt_optax._util import checks, dtypes, trees
from bayesopt_optax._util.trees import Path, Tree


class _PosteriorFields(NamedTuple):
    mean: Tree
    std: Tree
    temperature: Tree
    covariance_factors: tuple[CovarianceBlock, ...]
    model: Sampled | Linearized


class Posterior(_PosteriorFields):
    """A Gaussian over the weights, to save and serve without the optimizer.

    `Posterior(mean, std)` is diagonal. To restore one with correlations, or of a linearized model,
    take the target from `from_state`.

    Attributes:
        mean: The parameters.
        std: The marginal σ, a tree like `mean` in float32 or wider. Weights with 0 are
            fixed, and count in no density.
        temperature: The temperature of each leaf, in a tree like `mean`. One number
            stands for all leaves.
        covariance_factors: The correlated blocks, if any.
        model: Whether samples go into the model itself or into its linearization.

    Examples:
        >>> params = {"w": jnp.zeros(3)}
        >>> state = bo.ivon(0.1, ess=4, weight_decay=0).init(params)
        >>> posterior = bo.Posterior.from_state(state, params)
        >>> posterior.sample(jax.random.key(0))["w"].shape
        (3,)
        >>> print(f"{posterior.log_prob(params):.2f} {posterior.kl_to_prior(1.0):.2f}")
        -0.68 0.95
    """

    __slots__ = ()

    def __new__(
        cls,
        mean: Tree,
        std: Tree,
        temperature: Tree = 1.0,
        covariance_factors: tuple[CovarianceBlock, ...] = (),
        model: Any = Sampled(np.ones((), np.float32)),  # type: ignore[arg-type]  # noqa: B008
    ) -> Self:
        if type(temperature) is float:
            temperature = jax.tree.map(lambda _, x=temperature: np.array(x, np.float32), mean)
        # Orbax casts to its target's dtype, and half-precision parameters may serve as the target.
        std = jax.tree.map(_upcast_half_precision, std)
        return super().__new__(cls, mean, std, temperature, covariance_factors, model)

    @classmethod
    def from_state(cls, state: optax.OptState, params: Tree) -> Self:
        """Returns the posterior that IVON has learned. `mean` is `params` itself, not a copy."""
        groups = find_valid_groups(state, params)
        temperatures = {path: x.state.posterior_temperature for x in groups for path in x.paths}
        return cls(
            mean=params,
            std=perturbations.posterior_std(state, params),
            temperature=jax.tree.map_with_path(
                lambda path, _: jnp.array(temperatures.get(path, 1), jnp.float32), params
            ),
            covariance_factors=tuple(
                CovarianceBlock.from_covariance(
                    ivon.hess, states.compute_basis_std(ivon), states.get_covariance(ivon)
                )
                for ivon in (group.state for group in groups)
                if ivon.covariance_factors
            ),
            model=states.make_model_marker(
                any(isinstance(x.state.model, Linearized) for x in groups)
            ),
        )

    @property
    def linearized(self) -> bool:
        """Whether it belongs to the model's linearization about the mean."""
        return isinstance(self.model, Linearized)

    def sample(self, key: jax.Array, *, scale: ArrayLike = 1.0) -> Tree:
        """Draws weights, with `scale` as a factor on σ."""
        checks.check_key(key)
        checks.check_scalars(checks.FINITE, scale=scale)
        paths, posterior_blocks = blocks.split_into_blocks(blocks.mark_fixed_leaves(self))
        leaves = blocks.draw_leaves(key, posterior_blocks, 0, scale)
        return trees.replace_leaves(self.mean, dict(zip(paths, leaves, strict=True)))

    def as_prior(self, like: Tree = None, otherwise: ArrayLike = 1.0) -> Prior:
        """Returns this posterior as the prior of a later run, with its correlations.

        It undoes the temperature, so that learning from two sets of data in turn equals learning
        from both at once.

        Args:
            like: The later run's parameters, if they differ. Leaves that they lack are integrated
                out, and their new or reshaped leaves get N(0, 1 / `otherwise`).
            otherwise: That precision. With `like`, weights that were fixed get it too, around
                their values.
        """
        checks.check_scalars(checks.NON_NEGATIVE, otherwise=otherwise)
        target = self.mean if like is None else like
        target_leaves, stds = (
            trees.get_float_leaves_by_path(target),
            blocks.get_uncertain_leaves(self)[1],
        )
        temperatures = _get_temperatures(self, stds)
        kept_means = {
            path: mean
            for path, mean in trees.get_float_leaves_by_path(self.mean).items()
            if path in target_leaves and target_leaves[path].shape == mean.shape
        }
        precision: dict[Path, Any] = {
            path: jnp.asarray(otherwise, dtypes.get_compute_dtype(x))
            for path, x in target_leaves.items()
        }
        for path in stds.keys() & kept_means.keys():
            learned = temperatures[path] / dtypes.upcast(stds[path]) ** 2
            precision[path] = (
                learned if like is None else jnp.where(stds[path] > 0, learned, precision[path])
            )
        prior_blocks = []
        for block in self.covariance_factors:
            inverse, covered_paths = _invert_marginal(block, kept_means.keys(), temperatures)
            prior_blocks += [inverse] if covered_paths else []
            precision |= dict.fromkeys(covered_paths, 0.0)
        mean = trees.replace_leaves(
            target, {path: kept_means.get(path, 0.0) for path in target_leaves}
        )
        diagonal = trees.replace_leaves(target, precision)
        return Prior(
            mean, CorrelatedPrecision(diagonal, tuple(prior_blocks)) if prior_blocks else diagonal
        )

    def log_prob(self, params: Tree) -> jax.Array:
        """Returns the log density at `params`."""
        paths, posterior_blocks = blocks.split_into_blocks(self)
        leaves = blocks.match_shapes(blocks.get_uncertain_leaves(self)[0], params, "params")
        values = (dtypes.upcast(leaves[path]) for path in paths)

        def iter_terms(block: PosteriorBlock) -> Iterator[Any]:
            covariance = block.covariance.get_covariance()
            coordinates = covariance.solve_basis(
                [next(values) - dtypes.upcast(x) for x in block.means]
            )
            for z, std in zip(coordinates, block.covariance.get_basis_std(), strict=True):
                yield _sum_where_uncertain(functools.partial(norm.logpdf, z, 0.0), std)
            yield -covariance.compute_log_det()

        return _sum_terms(term for block in posterior_blocks for term in iter_terms(block))

    def kl_to_prior(
        self, prior_precision: ArrayLike | None = None, *, temperature: ArrayLike | None = None
    ) -> jax.Array:
        """Returns the KL divergence from this posterior to the prior that training used.

        That is N(0, `temperature` / `prior_precision`). For `ivon`, pass `ess * weight_decay`.

        Args:
            prior_precision: As given to `auto_ivon`. None is its default for the temperature.
            temperature: None takes the posterior's own.
        """
        checks.check_optional_scalars(
            checks.POSITIVE, prior_precision=prior_precision, temperature=temperature
        )
        means, stds = blocks.get_uncertain_leaves(self)
        temperatures = _get_temperatures(self, stds)
        if temperature is not None:
            temperatures = {
                p: dtypes.make_scalar(temperature, x.dtype) for p, x in temperatures.items()
            }

        def compute_prior_term(path: Path, std: jax.Array) -> jax.Array:
            untempered = prior_precision
            if untempered is None:
                untempered = tempering.compute_default_prior_precision(temperatures[path])
            precision = dtypes.make_scalar(untempered, std.dtype) / temperatures[path]
            second_moment = std**2 + dtypes.upcast(means[path]) ** 2
            return (precision * second_moment - 1 - jnp.log(precision)) / 2

        terms: list[Any] = [
            _sum_where_uncertain(functools.partial(compute_prior_term, path), std)
            for path, std in stds.items()
        ]
        for block in blocks.split_into_blocks(self)[1]:
            terms += [-_sum_where_uncertain(jnp.log, x) for x in block.covariance.get_basis_std()]
            terms.append(-block.covariance.get_covariance().compute_log_det())
        return _sum_terms(terms)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file atomically. It has a format version, and holds no pickle."""
        serialization.save_posterior(self, path, "Posterior")

    @classmethod
    def load(cls, path: str | os.PathLike[str], like: Tree) -> Self:
        """Reads what `save` wrote. `like` is the parameters, or their shapes from `eval_shape`."""
        return cls(*serialization.load_posterior_fields(path, like, "Posterior"))


def _get_temperatures(
    posterior: Posterior, stds: Mapping[Path, jax.Array]
) -> dict[Path, jax.Array]:
    """Returns the temperature at each path of `stds`. It may be set for a whole subtree."""
    temperatures = trees.get_leaves_by_path(posterior.temperature)
    return {
        path: jnp.asarray(temperatures[path[:depth]], dtypes.get_compute_dtype(std))
        for path, std in stds.items()
        for depth in range(len(path) + 1)
        if path[:depth] in temperatures
    }


def _invert_marginal(
    block: CovarianceBlock, kept_paths: Collection[Path], temperatures: Mapping[Path, jax.Array]
) -> tuple[CovarianceBlock, list[Path]]:
    """Returns the untempered precision of `block` over `kept_paths`, and the paths it covers."""
    covariance = block.get_covariance()
    marginal, is_covered = covariance.marginalize([path in kept_paths for path in covariance.paths])
    inverse = marginal.invert()
    roots = [
        float(is_covered[i]) * jnp.sqrt(temperatures[path] / inverse.precision[i])
        for i, path in enumerate(inverse.paths)
    ]
    covered_paths = list(itertools.compress(inverse.paths, is_covered))
    return CovarianceBlock.from_covariance(block.widths, roots, inverse), covered_paths


def _upcast_half_precision(leaf: Any) -> Any:
    is_half = isinstance(leaf, (jax.Array, np.ndarray)) and leaf.dtype in (
        jnp.bfloat16,
        jnp.float16,
    )
    return leaf.astype(jnp.float32) if is_half else leaf


def _sum_where_uncertain(fn: Callable[[jax.Array], jax.Array], std: jax.Array) -> jax.Array:
    """Returns the sum of `fn(std)` over the entries where `std` is not 0."""
    is_fixed = std == 0
    return jnp.where(is_fixed, 0, fn(dtypes.upcast(jnp.where(is_fixed, 1, std)))).sum()


def _sum_terms(terms: Iterable[Any]) -> jax.Array:
    values = list(terms)
    dtype = dtypes.get_compute_dtype(*(x for x in values if not trees.is_python_number(x)))
    return jnp.stack([jnp.asarray(x, dtype) for x in values]).sum()
