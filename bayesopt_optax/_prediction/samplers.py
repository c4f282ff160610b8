"""Sources of weight samples for a prediction: a key, or the result of `draw_samples`."""

import dataclasses

import jax
import optax
from jax.typing import ArrayLike

from bayesopt_optax._gaussians import sampling
from bayesopt_optax._posterior import blocks
from bayesopt_optax._posterior.blocks import PosteriorBlock
from bayesopt_optax._posterior.mixture import select_member
from bayesopt_optax._prediction.traced_model import STATIC, TracedModel
from bayesopt_optax._util import dtypes
from bayesopt_optax._util.trees import Leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomSampler:
    """Draws each sample from `key` and the posterior's `blocks` when it is needed."""

    key: jax.Array
    blocks: list[PosteriorBlock]

    def get_deltas(self, model: TracedModel, member: jax.Array, index: jax.Array) -> Leaves:
        """Returns θ − m for sample `index`, which belongs to `member`."""
        return blocks.draw_deltas(self.key, model.select_member(self.blocks, member), index)

    def get_leaves(
        self, model: TracedModel, member: jax.Array, index: jax.Array, scale: ArrayLike
    ) -> Leaves:
        """Returns m + `scale` (θ − m) for sample `index`, which belongs to `member`."""
        deltas = self.get_deltas(model, member, index)
        return sampling.apply_perturbation(model.get_means(member), deltas, scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredSampler:
    """Reads samples from stacked `leaves`. Unless `is_calibrated`, the scale of σ must be 1."""

    leaves: Leaves
    is_calibrated: bool = dataclasses.field(metadata=STATIC)

    def get_deltas(self, model: TracedModel, member: jax.Array, index: jax.Array) -> Leaves:
        """Returns θ − m for sample `index`, which belongs to `member`."""
        operands = select_member(self.leaves, index), model.get_means(member)
        return optax.tree.sub(*dtypes.upcast_tree(operands))

    def get_leaves(
        self, model: TracedModel, member: jax.Array, index: jax.Array, scale: ArrayLike
    ) -> Leaves:
        """Returns m + `scale` (θ − m) for sample `index`, which belongs to `member`."""
        if not self.is_calibrated:
            return select_member(self.leaves, index)
        deltas = self.get_deltas(model, member, index)
        return sampling.apply_perturbation(model.get_means(member), deltas, scale)
