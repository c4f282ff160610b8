"""A covariance that is diagonal in a Kronecker-factored eigenbasis for each layer."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from bayesopt_optax._compiler import control_flow
from bayesopt_optax._gaussians import diagonal, layers, rotations
from bayesopt_optax._gaussians.base import (
    GradientMoments,
    OrthogonalCovariance,
    PriorCurvature,
    ProbeSchedule,
    WhitenedProbes,
)
from bayesopt_optax._gaussians.layers import MAX_AXIS_SIZE, Layer
from bayesopt_optax._gaussians.rotations import Matrices
from bayesopt_optax._util import linalg
from bayesopt_optax._util.trees import Leaves, Path

# The factors hold at most this many entries for each weight, or the minimum budget if that is more.
_FACTOR_BUDGET_PER_WEIGHT, _MIN_FACTOR_BUDGET = 8, 2 * MAX_AXIS_SIZE**2
# A longer vector in a large model would cost as much to decompose as a whole matrix.
_MAX_ROTATED_VECTOR_SIZE = 64


class LayerFactors(NamedTuple):
    """The stored factors of `auto_ivon` and `laplace`.

    Attributes:
        layer_bases: For each layer and axis, an orthogonal matrix or None.
        layer_moments: The running Gram matrices in those bases, or `()` outside training.
    """

    layer_bases: tuple[Matrices, ...]
    layer_moments: tuple[Matrices, ...]


class LeafFactors(NamedTuple):
    """The fields of `LayerFactors` with each leaf as a layer, as EVON has them."""

    kronecker_bases: tuple[Matrices, ...]
    kronecker_moments: tuple[Matrices, ...]


def init_factors(
    model_layers: Sequence[Layer], templates: Leaves, is_rotated: Callable[[Layer, int], bool]
) -> tuple[Any, Any]:
    """Returns identity bases and zero moments for the axes where `is_rotated(layer, axis)`."""
    if not templates:  # `optax.tree.map_params` needs a leaf here to stand for the factors.
        return jnp.zeros(()), jnp.zeros(())

    def init_basis(layer: Layer, axis: int) -> jax.Array | None:
        if not is_rotated(layer, axis):
            return None
        identity = jnp.eye(layer.shape[axis], dtype=templates[layer.leaf_indices[0]].dtype)
        return jnp.tile(identity, (*layer.scan_shape, 1, 1))

    bases = tuple(
        tuple(init_basis(layer, axis) for axis in range(len(layer.shape))) for layer in model_layers
    )
    return bases, optax.tree.zeros_like(bases)


def _select_rotated_axes(model_layers: Sequence[Layer]) -> set[tuple[Layer, int]]:
    """Returns the (layer, axis) pairs within the memory budget, cheapest per weight first."""
    weight_count = sum(math.prod(layer.scan_shape + layer.shape) for layer in model_layers)
    candidates = sorted(
        (size * size / math.prod(layer.shape), layer, axis)
        for layer in model_layers
        for axis, size in enumerate(layer.shape)
        if 1 < size <= MAX_AXIS_SIZE and 0 not in layer.shape
        if math.prod(layer.shape) > size
        or size <= _MAX_ROTATED_VECTOR_SIZE
        or 20 * size >= weight_count
    )
    budget, selected = max(_FACTOR_BUDGET_PER_WEIGHT * weight_count, _MIN_FACTOR_BUDGET), set()
    for _, layer, axis in candidates:
        cost = 2 * layer.shape[axis] ** 2 * math.prod(layer.scan_shape)
        if cost <= budget:
            budget -= cost
            selected.add((layer, axis))
    return selected


@jax.jit
def _compute_probe_grams(
    bases: Matrices, response: jax.Array, noise: jax.Array, precision: jax.Array
) -> Matrices:
    """Returns Y Yᵀ over its trace along each axis, for the gradient's change Y = √c y.

    The part b ε of the response that only repeats the noise is replaced by its known mean. Its
    variance would rotate a correct basis, and large curvatures would then leak into small ones.
    """
    axes = tuple(range(-len(bases), 0))
    y, e = jnp.sqrt(precision) * response, jnp.sqrt(precision) * noise
    inner_product, noise_sq_norm = (jnp.sum(x * e, axes, keepdims=True) for x in (y, e))
    b = jnp.clip(inner_product / jnp.where(noise_sq_norm > 0, noise_sq_norm, 1), 0, 1)
    residual_grams = rotations.compute_grams(bases, y - b * e, y + b * e)
    noise_grams = rotations.compute_expected_grams(bases, b * b * precision)
    return jax.tree.map(rotations.normalize_trace, optax.tree.add(residual_grams, noise_grams))


class KroneckerCovariance(OrthogonalCovariance):
    """For each layer, T is the Kronecker product of one orthogonal matrix for each axis."""

    @classmethod
    def init(cls, precision: dict[Path, jax.Array]) -> Self:
        paths, leaves = tuple(precision), list(precision.values())
        model_layers = layers.find_layers(paths, tuple(x.shape for x in leaves))
        rotated = _select_rotated_axes(model_layers)
        factors = init_factors(model_layers, leaves, lambda layer, axis: (layer, axis) in rotated)
        return cls(paths, leaves, LayerFactors(*factors))

    @property
    def layers(self) -> list[Layer]:
        """The layers, which are independent of each other."""
        shapes = tuple(x.shape for x in self.precision)
        if isinstance(self.factors, LeafFactors):
            return layers.make_leaf_layers(shapes)
        return layers.find_layers(self.paths, shapes)

    @property
    def bases(self) -> tuple[Matrices, ...]:
        """The orthogonal matrices of each layer."""
        return self.factors[0] if self.precision else ()

    def join_leaves(self, leaves: Leaves) -> Leaves:
        """Returns one array for each layer."""
        return [layer.join_leaves(leaves) for layer in self.layers]

    def _split_arrays(self, arrays: Iterable[jax.Array]) -> Leaves:
        """Returns the leaves, given one array for each layer."""
        leaves: dict[int, jax.Array] = {}
        for layer, array in zip(self.layers, arrays, strict=True):
            leaves.update(layer.split_array(array, self.precision))
        return [leaves[i] for i in range(len(leaves))]

    def _rotate(self, leaves: Leaves, transpose: bool, squared: bool) -> Leaves:
        bases = jax.tree.map(jnp.square, self.bases) if squared else self.bases
        pairs = zip(bases, self.join_leaves(leaves), strict=True)
        return self._split_arrays(rotations.rotate_axes(q, x, transpose) for q, x in pairs)

    def replace_factors(self, bases: Any, moments: Any = ()) -> Self:
        """Returns a copy with other `bases` and `moments` for the same layers."""
        return self.replace(factors=type(self.factors)(bases, moments))

    def compute_grams(self, leaves: Leaves) -> tuple[Matrices, ...]:
        """Returns X Xᵀ along each rotated axis of each layer's array X."""
        arrays = self.join_leaves(leaves)
        return tuple(map(rotations.compute_grams, self.bases, arrays, arrays))

    def apply_basis(self, coordinates: Leaves, squared: bool = False) -> Leaves:
        return self._rotate(coordinates, transpose=False, squared=squared)

    def apply_basis_transpose(self, gradients: Leaves, squared: bool = False) -> Leaves:
        return self._rotate(gradients, transpose=True, squared=squared)

    def compute_rms(self, values: Leaves) -> Leaves:
        rms_by_leaf = {}
        for layer in self.layers:
            leaves = [values[i] for i in layer.leaf_indices]
            sums = (
                jnp.sum(x * x, tuple(range(len(layer.scan_shape), x.ndim)), float) for x in leaves
            )
            rms = jnp.sqrt(sum(sums) / max(math.prod(layer.shape), 1))
            for i, leaf in zip(layer.leaf_indices, leaves, strict=True):
                rms_by_leaf[i] = jnp.expand_dims(rms, range(rms.ndim, leaf.ndim)).astype(leaf.dtype)
        return [rms_by_leaf[i] for i in range(len(values))]

    def get_layer_shapes(self) -> list[tuple[int, ...]]:
        shapes = {i: layer.shape for layer in self.layers for i in layer.leaf_indices}
        return [shapes[i] for i in range(len(shapes))]

    def get_inference_factors(self) -> Any:
        return self.replace_factors(self.factors[0]).factors

    def marginalize(self, is_kept: Sequence[bool]) -> tuple[Self, list[bool]]:
        kept_layers = [x for x in self.layers if all(is_kept[i] for i in x.leaf_indices)]
        covered = {i for layer in kept_layers for i in layer.leaf_indices}
        return self, [i in covered for i in range(len(is_kept))]

    def _get_layer_signatures(self) -> list[Any]:
        """Returns a value for each layer that is equal for the same layer of another model."""
        return [
            (
                tuple(self.paths[i] for i in layer.leaf_indices),
                layer[1:],
                *(q is None for q in basis),
            )
            for layer, basis in zip(self.layers, self.bases, strict=True)
        ]

    def add_prior_precision(self, prior: PriorCurvature) -> Self:
        """Each layer that `prior` has too starts in the prior's basis."""
        prior_layers = {
            signature: (basis, root**2)
            for block, roots in prior.get_blocks()
            if isinstance(block, KroneckerCovariance)
            for signature, basis, root in zip(
                block._get_layer_signatures(), block.bases, block.join_leaves(roots), strict=True
            )
        }
        added, bases = self.join_leaves(prior.compute_diagonal(self.precision)), list(self.bases)
        for i, signature in enumerate(self._get_layer_signatures()):
            bases[i], added[i] = prior_layers.get(signature, (bases[i], added[i]))
        arrays = self.join_leaves(self.precision)
        precision = self._split_arrays(optax.tree.add(arrays, optax.tree.cast_like(added, arrays)))
        copies = jax.tree.map(lambda q, old: jnp.array(q, old.dtype), tuple(bases), self.bases)
        return self.replace_factors(copies, self.factors[1]).replace(precision=precision)

    def compute_basis_statistics(self, probes: WhitenedProbes) -> tuple[Matrices, ...]:
        def compute_grams(probe: WhitenedProbes) -> tuple[Matrices, ...]:
            precision = jax.tree.map(lambda c, k: c * k * k, self.precision, probe.scales)
            arrays = map(self.join_leaves, (probe.responses, probe.noise, precision))
            return tuple(map(_compute_probe_grams, self.bases, *arrays))

        return jax.tree.map(lambda x: x.mean(0), jax.vmap(compute_grams)(probes))

    def update_from_probes(
        self,
        relative_errors: Leaves,
        basis_statistics: Any,
        rate: jax.Array,
        moments: GradientMoments,
        schedule: ProbeSchedule,
    ) -> tuple[Self, GradientMoments, jax.Array]:
        updated = self.replace(
            precision=diagonal.update_precision(self.precision, relative_errors, rate)
        )
        return *updated._update_basis(basis_statistics, moments, schedule), rate

    @property
    def learns_basis_from_gradients(self) -> bool:
        return True

    def update_basis_from_gradients(
        self, gradients: Leaves, moments: GradientMoments, schedule: ProbeSchedule
    ) -> tuple[Self, GradientMoments]:
        grams = jax.tree.map(rotations.normalize_trace, self.compute_grams(gradients))
        return self._update_basis(grams, moments, schedule)

    def _update_basis(
        self, grams: Any, moments: GradientMoments, schedule: ProbeSchedule
    ) -> tuple[Self, GradientMoments]:
        """Adds `grams` to their running mean, and when due rotates to its eigenvectors."""
        mean_grams = jax.tree.map(
            lambda old, new: old + schedule.compute_averaging_rate(old.dtype) * (new - old),
            self.factors[1],
            grams,
        )
        fields = self.precision, self.replace_factors(self.bases, mean_grams).factors, moments
        precision, factors, moments = control_flow.apply_if(
            schedule.is_basis_refresh_due(), self._rotate_to_eigenbasis, fields
        )
        return self.replace(precision=precision, factors=factors), moments

    def _rotate_to_eigenbasis(
        self, fields: tuple[Leaves, Any, GradientMoments]
    ) -> tuple[Leaves, Any, GradientMoments]:
        """Returns the precision, the factors and the moments in the Gram matrices' eigenbasis."""
        precision, (bases, grams), moments = fields
        # The Gram matrices are held in the current basis, so their eigenvectors are the rotation.
        eigenvectors = rotations.compute_eigenvectors(grams)
        rotate = self.replace_factors(eigenvectors).apply_basis_transpose
        # A mean of logarithms keeps large curvatures from leaking into small ones.
        log_precision = rotate(jax.tree.map(jnp.log, precision), squared=True)
        new_precision = jax.tree.map(jnp.exp, log_precision)
        relative_second_moment = rotate(optax.tree.div(moments.second_moment, precision), True)
        factors = type(self.factors)(
            jax.tree.map(linalg.matmul, bases, eigenvectors),
            jax.tree.map(
                lambda w, x: linalg.matmul(w.mT, linalg.matmul(x, w)), eigenvectors, grams
            ),
        )
        second_moment = optax.tree.mul(relative_second_moment, new_precision)
        return new_precision, factors, GradientMoments(rotate(moments.first_moment), second_moment)
