"""A posterior's uncertain leaves, split into independent blocks for sampling and densities."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from bayesopt_optax._gaussians import sampling
from bayesopt_optax._gaussians.blocks import CovarianceBlock
from bayesopt_optax._util import checks, trees
from bayesopt_optax._util.trees import Leaves, Path, Tree


class PosteriorBlock(NamedTuple):
    """Leaves that are independent of all others.

    Attributes:
        means: Their means.
        covariance: Their covariance.
        noise_layout: None for each of them, among the means of any fixed leaves. Under `jit` those
            cannot be told apart, so they take up noise here too, and a key gives the same sample.
    """

    means: Leaves
    covariance: CovarianceBlock
    noise_layout: list[jax.Array | None]


def match_shapes(means: Mapping[Path, jax.Array], tree: Tree, name: str) -> dict[Path, jax.Array]:
    """Returns the leaves of `tree` at the paths of `means`. Raises if shapes differ."""
    leaves = trees.get_leaves_by_path(tree)
    for path in means:
        expected, actual = trees.describe_leaf(means, path), trees.describe_leaf(leaves, path)
        if actual != expected:
            raise ValueError(
                f"At '{trees.format_path(path)}' the posterior's mean has {expected} and `{name}` "
                f"has {actual}. Pass a tree like the mean."
            )
    return {path: jnp.asarray(leaves[path]) for path in means}


def get_uncertain_leaves(posterior: Any) -> tuple[dict[Path, jax.Array], dict[Path, jax.Array]]:
    """Returns the mean and σ of the floating leaves, except where σ is the Python number 0."""
    stds = trees.get_leaves_by_path(posterior.std)
    fixed_paths = {path for path, std in stds.items() if trees.is_python_number(std) and std == 0}
    means = trees.get_float_leaves_by_path(posterior.mean)
    means = {path: mean for path, mean in means.items() if path not in fixed_paths}
    # `jit` turns that number into a scalar with a weak type.
    broadcast = {
        path: jnp.broadcast_to(std, means[path].shape)
        for path, std in stds.items()
        if path in means and checks.is_traced(std) and std.weak_type and not std.ndim
    }
    return means, match_shapes(means, trees.replace_leaves(posterior.std, broadcast), "std")


@jax.jit
def _has_nonzero_entry(stds: Leaves) -> jax.Array:
    return jnp.array([jnp.any(std != 0) for std in stds], bool)


def mark_fixed_leaves(posterior: Any) -> Any:
    """Returns `posterior` with the Python number 0 for each concrete σ that is all zeros."""
    stds = get_uncertain_leaves(posterior)[1]
    is_uncertain = _has_nonzero_entry(list(stds.values()))
    if checks.is_traced(is_uncertain):
        return posterior
    fixed = {
        path: 0.0 for path, flag in zip(stds, np.asarray(is_uncertain), strict=True) if not flag
    }
    return (
        posterior._replace(std=trees.replace_leaves(posterior.std, fixed)) if fixed else posterior
    )


def split_into_blocks(posterior: Any) -> tuple[list[Path], list[PosteriorBlock]]:
    """Returns the uncertain leaves' paths, and their blocks. The last has all uncorrelated ones."""
    means, stds = get_uncertain_leaves(posterior)
    paths, blocks = [], []
    for covariance in posterior.covariance_factors:
        block_paths = list(trees.get_leaves_by_path(covariance.widths))
        block_means = [means[path] for path in block_paths]
        blocks.append(PosteriorBlock(block_means, covariance, [None] * len(block_paths)))
        paths += block_paths
    correlated_paths = set(paths)
    remaining = [path for path in stds if path not in correlated_paths]
    noise_layout = [
        None if path in stds else mean
        for path, mean in trees.get_float_leaves_by_path(posterior.mean).items()
        if path not in correlated_paths
    ]
    diagonal = CovarianceBlock([stds[path] for path in remaining], ())
    blocks.append(PosteriorBlock([means[path] for path in remaining], diagonal, noise_layout))
    return paths + remaining, blocks


def get_basis_stds(blocks: list[PosteriorBlock]) -> list[Leaves]:
    """Returns each block's standard deviations along its basis vectors."""
    return [block.covariance.get_basis_std() for block in blocks]


def transform_noise(blocks: list[PosteriorBlock], noise: list[Leaves]) -> Leaves:
    """Returns θ − m for the leaves of all `blocks`, given white `noise` in their bases."""
    coordinates = optax.tree.mul(get_basis_stds(blocks), noise)
    pairs = zip(blocks, coordinates, strict=True)
    return jax.tree.leaves([block.covariance.get_covariance().apply_basis(x) for block, x in pairs])


@jax.jit
def _draw_block_noise(
    key: Any, stds: list[Leaves], layouts: list[list[jax.Array | None]], index: ArrayLike
) -> list[Leaves]:
    """Returns white noise like `stds`. That of the fixed leaves in `layouts` is never computed."""
    templates = [
        [next(remaining) if x is None else x for x in layout]
        for layout, remaining in zip(layouts, map(iter, stds), strict=True)
    ]
    return [
        [values for values, x in zip(noise, layout, strict=True) if x is None]
        for noise, layout in zip(
            sampling.draw_noise(key, templates, 0, index), layouts, strict=True
        )
    ]


def draw_deltas(key: Any, blocks: list[PosteriorBlock], index: ArrayLike) -> Leaves:
    """Returns θ − m for sample number `index` of `key`."""
    layouts = [block.noise_layout for block in blocks]
    return transform_noise(blocks, _draw_block_noise(key, get_basis_stds(blocks), layouts, index))


def draw_leaves(
    key: Any, blocks: list[PosteriorBlock], index: ArrayLike, scale: ArrayLike
) -> Leaves:
    """Returns the uncertain leaves of sample number `index` of `key`, with σ times `scale`."""
    means = [mean for block in blocks for mean in block.means]
    return sampling.apply_perturbation(means, draw_deltas(key, blocks, index), scale)
