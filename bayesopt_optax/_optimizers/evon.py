"""EVON: IVON in the eigenbasis of the gradients' moments."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import control_flow, decompositions
from bayesopt_optax._gaussians import kronecker, layers, rotations
from bayesopt_optax._gaussians.base import GradientMoments
from bayesopt_optax._gaussians.kronecker import LeafFactors
from bayesopt_optax._optimizers import state_trees, states
from bayesopt_optax._optimizers.ivon_update import IVONConfig
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._util import checks, dtypes, linalg, trees
from bayesopt_optax._util.trees import Leaves, Tree

_DEFAULT_MAX_AXIS = 10_000


class ScaleByEVONState(NamedTuple):
    """State of `scale_by_evon`.

    Attributes:
        ivon: IVON's state in the eigenbasis, with that basis.
        grad_moments: For each leaf and axis, the running mean of G Gᵀ.
        has_bases: Whether the first call, which only computes the eigenbasis, is over.
    """

    ivon: ScaleByIVONState
    grad_moments: Any
    has_bases: jax.Array


def _orthogonalize_newton_schulz(step: jax.Array) -> jax.Array:
    """Returns a vector `step` at length 1, and a matrix with singular values near 1."""
    normalized = step * jax.lax.rsqrt(jnp.sum(step * step) + jnp.finfo(step.dtype).tiny)
    if step.ndim < 2 or not step.size:
        return normalized
    x = normalized.reshape(-1, step.shape[-1])
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return (x.T if is_tall else x).reshape(step.shape)


def _take_qr_step(basis: jax.Array, gram: jax.Array) -> jax.Array:
    """Returns `basis` after one orthogonal iteration toward the eigenvectors of `gram`."""
    # The shift keeps the basis vectors in the null space of `gram` unchanged.
    shift = float(jnp.finfo(basis.dtype).eps) * 8 * basis
    product = linalg.matmul(rotations.normalize_trace(gram), basis) + shift
    return decompositions.decompose(lambda x: jnp.linalg.qr(x)[0], product)


def _update_eigenbasis(
    state: ScaleByEVONState, grads: Leaves, decay: jax.Array, should_refresh: jax.Array
) -> ScaleByEVONState:
    """Returns `state` with `grads` in its Gram matrices, and if `should_refresh` a new basis.

    The momentum is rotated into the new basis, and the entries of h are left as they are.
    """
    ivon = state.ivon

    def update_gram(old: jax.Array, gram: jax.Array) -> jax.Array:
        new = old + (1 - decay).astype(old.dtype) * (gram - old)
        return jnp.where(jnp.isfinite(rotations.compute_trace(new)), new, old)

    def refresh_basis(operands: tuple[Any, Leaves]) -> tuple[Any, Leaves]:
        bases, momentum = operands
        bases = jax.lax.cond(
            state.has_bases,
            lambda: rotations.map_by_size(_take_qr_step, bases, grams),
            lambda: rotations.compute_eigenvectors(grams),
        )
        old = states.get_covariance(ivon)
        new = old.replace(factors=LeafFactors(bases, ()))
        return bases, new.apply_basis_transpose(old.apply_basis(momentum))

    bases = ivon.covariance_factors.kronecker_bases if grads else ()
    new_grams = tuple(map(rotations.compute_grams, bases, grads, grads))
    grams = jax.tree.map(update_gram, state.grad_moments, new_grams)
    momentum = ivon.mean_rule.get_moments().first_moment
    bases, momentum = control_flow.apply_if(should_refresh, refresh_basis, (bases, momentum))
    ivon = ivon._replace(
        covariance_factors=LeafFactors(bases, ()),
        mean_rule=ivon.mean_rule.replace_moments(GradientMoments(momentum, [])),
    )
    return state._replace(ivon=ivon, grad_moments=grams)


def scale_by_evon(
    ess: ArrayLike,
    *,
    hess_init: ArrayLike = 1.0,
    b1: ArrayLike = 0.95,
    b2: optax.ScalarOrSchedule = 0.9999,
    b3: ArrayLike | None = None,
    weight_decay: ArrayLike = 1e-6,
    refresh_every: ArrayLike = 10,
    max_axis: int | None = None,
    hess_clip: ArrayLike = math.inf,
    clip_radius: ArrayLike = math.inf,
    whiten: bool = True,
    debias: bool = True,
    rescale_lr: bool = False,
    check_order: bool = True,
) -> optax.GradientTransformation:
    """Turns gradients into EVON's direction.

    This is `evon` without the learning rate; see there for the arguments.

    Examples:
        >>> tx = optax.chain(bo.scale_by_evon(1000), optax.scale_by_learning_rate(0.1))
    """
    checks.check_scalars_or_schedules(checks.CLOSED_UNIT_INTERVAL, b2=b2)
    checks.check_optional_scalars(checks.HALF_OPEN_UNIT_INTERVAL, b3=b3)
    checks.check_scalars(checks.AT_LEAST_ONE, refresh_every=refresh_every)
    checks.check_optional_scalars(checks.AT_LEAST_ONE, max_axis=max_axis)
    config = IVONConfig(
        ess=ess,
        hess_init=hess_init,
        b1=b1,
        b2=b2,
        weight_decay=weight_decay,
        clip_radius=clip_radius,
        debias=debias,
        rescale_lr=rescale_lr,
        check_order=check_order,
        hess_clip=hess_clip,
    )

    def init(params: Tree) -> ScaleByEVONState:
        if checks.is_traced(max_axis):
            raise ValueError(
                "`max_axis` is traced, but it sets the state's shapes. Pass a Python integer; with "
                '`optax.inject_hyperparams` under `jit`, pass `static_args="max_axis"`.'
            )
        state, max_size = config.init(params), int(max_axis or _DEFAULT_MAX_AXIS)
        hess = trees.get_float_leaves(state.hess)
        bases, grams = kronecker.init_factors(
            layers.make_leaf_layers(tuple(h.shape for h in hess)),
            hess,
            lambda leaf, axis: len(leaf.shape) > 1 and 1 < leaf.shape[axis] <= max_size,
        )
        # A rate of 0 leaves h unchanged in the first call, whose `update` then sets the rate.
        estimator = optax.tree.zeros_like(state.hess_rule)
        ivon = state._replace(covariance_factors=LeafFactors(bases, ()), hess_rule=estimator)
        return ScaleByEVONState(ivon, grams, jnp.array(False))

    def update(
        updates: optax.Updates, state: ScaleByEVONState, params: Tree = None
    ) -> tuple[optax.Updates, ScaleByEVONState]:
        state_trees.check_params_given(params, "EVON")
        checks.check_state_type(state, ScaleByEVONState)
        means = state_trees.select_trained_leaves(state.ivon.hess, params, "params")
        grads = state_trees.select_trained_leaves(state.ivon.hess, updates, "grads")
        steps, ivon, is_valid = config.compute_step(state.ivon, grads, means, state.has_bases)
        decay = b3 if b3 is not None else b2(ivon.count) if callable(b2) else b2
        decay = jnp.where(is_valid, dtypes.make_scalar(decay, ivon.sample_size.dtype), 1)
        is_due = (ivon.count - 1) % jnp.asarray(refresh_every).astype(jnp.int32) == 0
        state = _update_eigenbasis(
            state._replace(ivon=ivon), grads, decay, is_due | ~state.has_bases
        )
        state = state._replace(has_bases=state.has_bases | is_valid)
        if whiten:
            steps = jax.tree.map(_orthogonalize_newton_schulz, steps)
        return state_trees.make_updates(ivon.hess, steps, updates, params), state

    return optax.GradientTransformation(init, update)


def evon(
    learning_rate: optax.ScalarOrSchedule,
    ess: ArrayLike,
    *,
    hess_init: ArrayLike = 1.0,
    b1: ArrayLike = 0.95,
    b2: optax.ScalarOrSchedule = 0.9999,
    b3: ArrayLike | None = None,
    weight_decay: ArrayLike = 1e-6,
    refresh_every: ArrayLike = 10,
    max_axis: int | None = None,
    hess_clip: ArrayLike = math.inf,
    clip_radius: ArrayLike = math.inf,
    whiten: bool = True,
    debias: bool = True,
    rescale_lr: bool = False,
    check_order: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """EVON with its authors' defaults. Otherwise prefer `auto_ivon(covariance="kronecker")`.

    It is `ivon` in a rotated basis. For a matrix M with orthogonal A and B:

        V  = 1 / (ess (H + δ));   E ~ N(0, V);   G = ∇loss(M + A E Bᵀ)
        Ĥ  = (Aᵀ G B) ⊙ E / V;    H follows IVON's rule
        U' = b1 U + (1 − b1) Aᵀ G B
        M' = M − lr c A clip((U' / (1 − b1^t) + δ Aᵀ M B) / (H' + δ)) Bᵀ
        L' = b3 L + (1 − b3) G Gᵀ;   R' = b3 R + (1 − b3) Gᵀ G

    The first call changes no M, U or H, and takes A and B from the eigenvectors of G Gᵀ and Gᵀ G.
    Every `refresh_every` updates after it, A becomes the Q of the QR decomposition of L' A, and B
    that of R' B. U is rotated into the new basis, and H is not. A tensor has a rotation for
    each axis, and a vector has none.

    Args:
        learning_rate: lr, a number or a schedule.
        ess: As for `ivon`.
        hess_init: The initial value of H.
        b1: Decay of the momentum U.
        b2: Decay of H, a number or a schedule.
        b3: Decay of L and R. None means `b2`.
        weight_decay: δ.
        refresh_every: The number of updates between two QR steps.
        max_axis: Longer axes are not rotated. None means 10,000.
        hess_clip: Bounds |Ĥ| by this multiple of H, as the paper's experiments do. A tight
            bound stabilizes training, and biases σ.
        clip_radius: Bound on each entry of the step in the basis.
        whiten: Whether the step of each matrix is then whitened by Newton–Schulz, and that of
            each vector scaled to length 1. Its size then no longer falls near the optimum, so decay
            the learning rate to 0.
        debias: Whether to divide the momentum by 1 − b1^t.
        rescale_lr: Whether c is `hess_init` + δ, as opposed to 1.
        check_order: As for `ivon`.

    Returns:
        An Optax transformation whose `update` needs `params`.

    Examples:
        >>> tx, params = bo.evon(0.1, ess=1000), jnp.ones((3, 2))
        >>> state = tx.init(params)
        >>> grad_fn = bo.sampled_value_and_grad(lambda w: jnp.sum(w**2))
        >>> for _ in range(2):
        ...     loss, grads, state = grad_fn(jax.random.key(0), state, params)
        ...     updates, state = tx.update(grads, state, params)
        ...     print(bool(updates.any()))
        False
        True

    References:
        Minut, Daheim, Miani, Khan, Lin and Möllenhoff, "SOAP-Bubbles: Structured Weight Uncertainty
        for Neural Networks", 2026, arXiv:2606.23357.
    """
    scale_by = scale_by_evon(
        ess,
        hess_init=hess_init,
        b1=b1,
        b2=b2,
        b3=b3,
        weight_decay=weight_decay,
        refresh_every=refresh_every,
        max_axis=max_axis,
        hess_clip=hess_clip,
        clip_radius=clip_radius,
        whiten=whiten,
        debias=debias,
        rescale_lr=rescale_lr,
        check_order=check_order,
    )
    return state_trees.with_learning_rate(scale_by, learning_rate, "EVON")
