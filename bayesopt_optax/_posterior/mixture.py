"""Several posteriors as one."""

import os
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bayesopt_optax._posterior import serialization
from bayesopt_optax._posterior.blocks import get_uncertain_leaves
from bayesopt_optax._posterior.posterior import Posterior
from bayesopt_optax._util import devices
from bayesopt_optax._util.trees import Tree


class Mixture(NamedTuple):
    """Equally weighted posteriors, such as those of a run vmapped over seeds.

    The prediction functions take it in place of a `Posterior`.

    Attributes:
        members: A `Posterior` whose arrays have a leading axis with one entry per member.

    Examples:
        >>> params = jnp.zeros((5, 3))  # Five runs of a model with three weights.
        >>> states = jax.vmap(bo.ivon(0.1, ess=100).init)(params)
        >>> mixture = bo.Mixture(jax.vmap(bo.Posterior.from_state)(states, params))
        >>> mixture.size, mixture.member(0).mean.shape
        (5, (3,))
    """

    members: Posterior

    @property
    def size(self) -> int:
        """The number of members."""
        means, _ = get_uncertain_leaves(self.members)
        leading_shapes = {mean.shape[:1] for mean in means.values()}
        if len(leading_shapes) != 1 or () in leading_shapes:
            raise ValueError(
                f"A Mixture's arrays must share a leading axis, but theirs are "
                f"{sorted(leading_shapes)}. Build them with `jax.vmap(Posterior.from_state)`."
            )
        return leading_shapes.pop()[0]

    def member(self, index: ArrayLike) -> Posterior:
        """Returns one member. `index` may be traced."""
        return select_member(self.members, index)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all members to one file, as `Posterior.save` does."""
        self.size  # noqa: B018  # This raises unless the members are stacked.
        serialization.save_posterior(self.members, path, "Mixture")

    @classmethod
    def load(cls, path: str | os.PathLike[str], like: Tree) -> Self:
        """Reads what `save` wrote. `like` is the parameters of one member, or of all, stacked."""
        members = Posterior(*serialization.load_posterior_fields(path, like, "Mixture"))
        size = cls(members).size
        markers = jax.tree.map(lambda x: jnp.broadcast_to(x, size), members.model)
        return cls(members._replace(model=markers))


def select_member(stacked: Tree, index: ArrayLike) -> Tree:
    """Returns entry `index` along the leading axis of every array in `stacked`."""
    return jax.tree.map(
        lambda x: devices.take_row(jnp.asarray(x), index) if np.ndim(x) else x, stacked
    )
