"""The prior: as users pass it, as a state stores it, and as a term of the mean loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesopt_optax._gaussians.base import Covariance, LowRankUpdate
from bayesopt_optax._gaussians.blocks import CovarianceBlock
from bayesopt_optax._gaussians.full import flatten_leaves
from bayesopt_optax._util import checks, devices, trees
from bayesopt_optax._util.trees import Leaves, Path, Tree


class Prior(NamedTuple):
    """A Gaussian prior over the weights, for `auto_ivon(prior=...)`.

    `Posterior.as_prior` makes one that keeps a posterior's correlations.

    Attributes:
        mean: A number, or a tree like the parameters with a number or an array for each leaf.
        precision: The inverse variance, in the same forms.

    Examples:
        >>> pretrained = {"w": jnp.array([1.0, -2.0])}
        >>> prior = bo.Prior(mean=pretrained, precision=100.0)
        >>> tx = bo.auto_ivon(0.1, dataset_size=500, batch_size=32, prior=prior)
        >>> print(f"{bo.posterior_std(tx.init(pretrained), pretrained)['w'][0]:.2f}")
        0.08
    """

    mean: Tree
    precision: Tree


class CorrelatedPrecision(NamedTuple):
    """The precision matrix that is `diagonal` plus the matrix that each of `blocks` stores."""

    diagonal: Tree
    blocks: tuple[CovarianceBlock, ...]


class PriorTerms(NamedTuple):
    """A `Prior` in an optimizer's state.

    Attributes:
        prior_mean: The mean, in a tree like the parameters.
        prior_diagonal: The `diagonal` of its `CorrelatedPrecision`, in the same form.
        prior_blocks: Its `blocks`.
        prior_share: The prior's weight in the mean loss, which is 1 / `dataset_size`.
    """

    prior_mean: Tree
    prior_diagonal: Tree
    prior_blocks: Any
    prior_share: jax.Array


def check_prior(prior: Any, prior_precision: Any) -> None:
    """Raises unless `prior` is None, or a `Prior` with `prior_precision` None."""
    if not isinstance(prior, Prior | None):
        raise TypeError(
            f"`prior` is a {type(prior).__name__}. Pass `Prior(mean, precision)` or "
            "`posterior.as_prior()`."
        )
    if prior is not None and prior_precision is not None:
        raise ValueError(
            "Both `prior` and `prior_precision` were given. Leave `prior_precision` out, and put "
            "it into `Prior(mean, precision)`."
        )


def _broadcast_leaf(
    values: Mapping[Path, Any], path: Path, template: jax.Array, field: str
) -> jax.Array:
    """Returns the prior's `field` at `path` like `template`. It may be set for a whole subtree."""
    if not trees.is_floating(template):
        return jnp.zeros_like(template)
    subject = f"At '{trees.format_path(path)}' the prior's {field}"
    matches = [values[path[:depth]] for depth in range(len(path) + 1) if path[:depth] in values]
    if not matches and any(other[: len(path)] == path for other in values):
        raise ValueError(f"{subject} is a list or a subtree. Pass a number or an array.")
    if not matches or not trees.is_numeric(matches[0]):
        raise ValueError(f"{subject} has no number or array. Pass a tree like the parameters.")
    if np.shape(matches[0]) not in ((), template.shape):
        raise ValueError(
            f"{subject} has shape {np.shape(matches[0])}, but the parameter has shape "
            f"{template.shape}. Pass a number, or an array of that shape."
        )
    value = jnp.asarray(matches[0], template.dtype)
    is_valid, rule = jnp.isfinite(value), "finite"
    if field == "precision":
        is_valid, rule = is_valid & (value >= 0), "finite and not negative"
    value = checks.check_values(
        value,
        is_valid,
        lambda: f"{subject} holds {value.ravel()[is_valid.argmin()]:.3g}. Make it {rule}.",
    )
    value = devices.reshard_like(jnp.broadcast_to(value, template.shape), template)
    return jnp.zeros_like(template) + value


def _broadcast_field(tree: Tree, template: Tree, field: str) -> Tree:
    """Returns the prior's `field`, given as a prefix `tree`, as a whole tree like `template`."""
    values = trees.get_leaves_by_path(tree)
    result = jax.tree.map_with_path(lambda p, x: _broadcast_leaf(values, p, x, field), template)
    paths = dict(jax.tree.leaves_with_path(template, is_leaf=trees.is_masked_node)).keys()
    prefixes = {path[:depth] for path in paths for depth in range(len(path) + 1)}
    for path in values:
        if paths and path not in prefixes and not trees.has_prefix(path, paths):
            raise ValueError(
                f"The prior's {field} has a leaf '{trees.format_path(path)}', and the parameters "
                "have none. Pass a tree like the parameters."
            )
    return result


def _select_blocks(blocks: tuple[CovarianceBlock, ...], template: Tree) -> Any:
    """Returns copies of the `blocks` that overlap the floating leaves of `template`."""
    trained_paths = trees.get_float_leaves_by_path(template).keys()
    if not trained_paths:  # `optax.tree.map_params` needs a leaf to stand for the blocks.
        return jnp.zeros(())
    selected = [x for x in blocks if trained_paths & trees.get_leaves_by_path(x.widths).keys()]
    masked_paths = trees.get_masked_nodes(template)
    for path in (p for block in selected for p in trees.get_leaves_by_path(block.widths)):
        if trees.has_prefix(path, masked_paths):
            raise ValueError(
                f"The prior correlates '{trees.format_path(path)}' with leaves of this optimizer, "
                "which does not train it. Use the partition that the posterior was trained with, "
                "or pass only the trained leaves as the parameters and as `as_prior(like=...)`."
            )
    return jax.tree.map(jnp.array, tuple(selected))


def make_prior_terms(prior: Prior, template: Tree, weight: jax.Array) -> PriorTerms:
    """Returns `prior` copied into arrays like those of `template`, after checking it."""
    precision = prior.precision
    diagonal, blocks = precision if isinstance(precision, CorrelatedPrecision) else (precision, ())
    return PriorTerms(
        prior_mean=_broadcast_field(prior.mean, template, "mean"),
        prior_diagonal=_broadcast_field(diagonal, template, "precision"),
        prior_blocks=_select_blocks(blocks, template),
        prior_share=weight,
    )


class NegativeLogPrior(NamedTuple):
    """The prior's term in the mean loss: `delta` |θ|² / 2, or if there are `terms`, theirs."""

    delta: jax.Array
    terms: PriorTerms | tuple[()]

    def get_blocks(self) -> list[tuple[Covariance, Leaves]]:
        """Returns each correlated block's basis, and the roots of its curvatures in that basis."""
        if not self.terms:
            return []
        scale = jnp.sqrt(self.terms.prior_share)
        return [
            (block.get_covariance(), [scale.astype(x.dtype) * x for x in block.get_basis_std()])
            for block in self.terms.prior_blocks
        ]

    def _add_block_terms(
        self, initial: Leaves, values: Leaves, fn: Callable[[Covariance, Leaves, Leaves], Leaves]
    ) -> Leaves:
        """Returns `initial` plus `fn(basis, roots, values)` of each block.

        A block's leaves that the model lacks get zeros as their values.
        """
        if not self.terms:
            return initial
        paths = trees.get_float_leaves_by_path(self.terms.prior_mean)
        leaf_indices = {(path, values[i].shape): i for i, path in enumerate(paths)}
        result = list(initial)
        for basis, roots in self.get_blocks():
            indices = [leaf_indices.get((p, roots[j].shape)) for j, p in enumerate(basis.paths)]
            block_values = [
                jnp.zeros_like(root) if i is None else values[i].astype(root.dtype)
                for i, root in zip(indices, roots, strict=True)
            ]
            for i, term in zip(indices, fn(basis, roots, block_values), strict=True):
                if i is not None:
                    result[i] += term.astype(result[i].dtype)
        return result

    def apply_block_root(self, noise: Leaves) -> Leaves:
        """Returns a random vector whose covariance is the blocks' curvature, given normal noise."""

        def multiply(basis: Covariance, roots: Leaves, noise: Leaves) -> Leaves:
            return basis.apply_basis(jax.tree.map(lambda w, e: w * jnp.sign(e), roots, noise))

        return self._add_block_terms(optax.tree.zeros_like(noise), noise, multiply)

    def get_uncorrelated_curvature(self, template: Leaves) -> Leaves:
        """Returns the curvature that is in no block. It broadcasts to the shapes of `template`."""
        if not self.terms:
            return [self.delta.astype(x.dtype) for x in template]
        weight = self.terms.prior_share
        return [
            weight.astype(x.dtype) * x for x in trees.get_float_leaves(self.terms.prior_diagonal)
        ]

    def compute_hvp(self, vector: Leaves) -> Leaves:
        """Returns the Hessian times `vector`."""

        def multiply(basis: Covariance, roots: Leaves, values: Leaves) -> Leaves:
            coordinates = basis.apply_basis_transpose(values)
            return basis.apply_basis(jax.tree.map(lambda w, x: w * w * x, roots, coordinates))

        uncorrelated = optax.tree.mul(self.get_uncorrelated_curvature(vector), vector)
        return self._add_block_terms(uncorrelated, vector, multiply)

    def subtract_mean(self, weights: Leaves) -> Leaves:
        """Returns `weights` less the prior's mean."""
        if not self.terms:
            return weights
        return optax.tree.sub(weights, trees.get_float_leaves(self.terms.prior_mean))

    def compute_gradient(self, weights: Leaves) -> Leaves:
        """Returns the gradient at `weights`."""
        return self.compute_hvp(self.subtract_mean(weights))

    def compute_diagonal(self, template: Leaves) -> Leaves:
        """Returns the Hessian's diagonal, in the shapes of `template`."""

        def compute_block_diagonal(basis: Covariance, roots: Leaves, _: Leaves) -> Leaves:
            return basis.compute_diagonal([w * w for w in roots])

        zeros = optax.tree.zeros_like(template)
        uncorrelated = optax.tree.add(self.get_uncorrelated_curvature(template), zeros)
        return self._add_block_terms(uncorrelated, template, compute_block_diagonal)

    def get_low_rank_update(self, template: Leaves) -> LowRankUpdate | None:
        """Returns the Hessian as a low-rank update of a diagonal, or None if it is not one."""
        diagonal = optax.tree.add(
            self.get_uncorrelated_curvature(template), optax.tree.zeros_like(template)
        )
        scale = jnp.sqrt(flatten_leaves(diagonal, self.delta.dtype))
        directions, core = jnp.zeros((0, len(scale)), scale.dtype), jnp.zeros((0, 0), scale.dtype)
        for basis, roots in self.get_blocks():
            update, columns = basis.get_low_rank_update(roots), self._find_columns(basis, template)
            if update is None or columns is None:
                return None
            rows = jnp.zeros((len(update.core), len(scale)), scale.dtype)
            directions = jnp.concatenate([directions, rows.at[:, columns].set(update.directions)])
            scale, core = (
                scale.at[columns].set(update.scale),
                jax.scipy.linalg.block_diag(core, update.core),
            )
        return LowRankUpdate(scale, directions, core)

    def _find_columns(self, block: Covariance, template: Leaves) -> np.ndarray | None:
        """Returns the indices of a block's weights among all, or None if the model lacks some."""
        assert self.terms
        paths, ends = (
            trees.get_float_leaves_by_path(self.terms.prior_mean),
            np.cumsum([x.size for x in template]),
        )
        columns = {
            (path, x.shape): np.arange(end - x.size, end)
            for path, x, end in zip(paths, template, ends, strict=True)
        }
        keys = [(path, x.shape) for path, x in zip(block.paths, block.precision, strict=True)]
        return (
            np.concatenate([columns[key] for key in keys]) if columns.keys() >= set(keys) else None
        )
