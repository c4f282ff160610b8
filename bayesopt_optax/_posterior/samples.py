"""Weights that are drawn once, and then serve many predictions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bayesopt_optax._posterior import blocks
from bayesopt_optax._posterior.mixture import Mixture, select_member
from bayesopt_optax._posterior.posterior import Posterior
from bayesopt_optax._util import checks
from bayesopt_optax._util.trees import Tree


class Samples(NamedTuple):
    """The result of `draw_samples`. The prediction functions take it in place of a `Posterior`.

    They then draw nothing, and ignore their `key` and `num_samples`.

    Attributes:
        source: The `Posterior` or `Mixture` that they came from.
        weights: A tree like the parameters, with a leading axis of samples, and None for leaves
            that are fixed.
    """

    source: Posterior | Mixture
    weights: Tree


def get_members(source: Any) -> tuple[Posterior, int | None]:
    """Returns a posterior and None, or a mixture's stacked members and their number."""
    if isinstance(source, Mixture):
        return source.members, source.size
    if not isinstance(source, Posterior):
        raise TypeError(
            f"`posterior` is a {type(source).__name__}, but must be a Posterior, a Mixture or "
            "Samples. Pass `Posterior.from_state(opt_state, params)`."
        )
    return source, None


def draw_samples(key: jax.Array, posterior: Posterior | Mixture, num_samples: int = 32) -> Samples:
    """Draws the weights that the prediction functions would draw with this key.

    A prediction then costs only its forward passes, for `num_samples` copies of the uncertain
    leaves in memory. For a mixture, `num_samples` counts for each member.

    Examples:
        >>> posterior = bo.Posterior(mean=jnp.array([1.0, 2.0]), std=jnp.array([0.3, 0.4]))
        >>> samples = bo.draw_samples(jax.random.key(0), posterior, 1000)
        >>> print(samples.weights.shape, f"{bo.predict(None, samples, jnp.sum).mean:.1f}")
        (1000, 2) 3.0
    """
    checks.check_key(key)
    checks.check_counts(num_samples=num_samples)
    members, member_count = get_members(posterior)
    paths, all_blocks = blocks.split_into_blocks(blocks.mark_fixed_leaves(members))

    def draw_sample(index: jax.Array) -> list[jax.Array]:
        member_blocks = (
            select_member(all_blocks, index // num_samples) if member_count else all_blocks
        )
        return blocks.draw_leaves(key, member_blocks, index, 1.0)

    leaves = jax.lax.map(draw_sample, jnp.arange(num_samples * (member_count or 1)))
    leaves_by_path = dict(zip(paths, leaves, strict=True))
    weights = jax.tree.map_with_path(lambda path, _: leaves_by_path.get(path), members.mean)
    return Samples(posterior, weights)
