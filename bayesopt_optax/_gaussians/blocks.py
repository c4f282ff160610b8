"""A covariance as plain arrays, which posteriors and priors store."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._gaussians import registry
from bayesopt_optax._gaussians.base import Covariance
from bayesopt_optax._util import dtypes, trees
from bayesopt_optax._util.trees import Leaves, Tree


class CovarianceBlock(NamedTuple):
    """The covariance of some correlated leaves.

    Attributes:
        widths: The standard deviation along each basis vector, in a tree like the parameters that
            has `optax.MaskedNode` at all other leaves.
        factors: The arrays that define the basis.
    """

    widths: Tree
    factors: Any

    @classmethod
    def from_covariance(cls, template: Tree, basis_std: Leaves, covariance: Covariance) -> Self:
        """Returns the block with the basis of `covariance`, in a tree like `template`."""
        std_by_path = dict(zip(covariance.paths, basis_std, strict=True))
        std_tree = jax.tree.map_with_path(
            lambda path, _: std_by_path.get(path, optax.MaskedNode()), template
        )
        return cls(std_tree, jax.tree.map(jnp.array, covariance.get_inference_factors()))

    def get_basis_std(self) -> Leaves:
        """Returns the standard deviation along each basis vector, in float32 or wider."""
        return dtypes.upcast_tree(trees.get_float_leaves(self.widths))

    def get_covariance(self) -> Covariance:
        """Returns the covariance that this block stores."""
        precision = [std**-2 for std in self.get_basis_std()]
        return registry.make_covariance(self.widths, precision, self.factors)
