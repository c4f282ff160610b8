"""IVON: the improved variational online Newton method."""

import math
from typing import Literal

import optax
from jax.typing import ArrayLike

from bayesopt_optax._optimizers import state_trees, states
from bayesopt_optax._optimizers.ivon_update import IVONConfig, MomentumState
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._util import checks
from bayesopt_optax._util.trees import Tree


def scale_by_ivon(
    ess: ArrayLike,
    *,
    hess_init: ArrayLike = 1.0,
    b1: ArrayLike = 0.9,
    b2: optax.ScalarOrSchedule | None = None,
    weight_decay: ArrayLike = 1e-4,
    hess_approx: Literal["price", "gradsq"] = "price",
    clip_radius: ArrayLike = math.inf,
    debias: bool = True,
    rescale_lr: bool = True,
    check_order: bool = True,
) -> optax.GradientTransformation:
    """Turns gradients into IVON's direction, c clip((u' / (1 − b1^t) + δ m) / (h' + δ)).

    This is `ivon` without the learning rate; see there for the arguments.

    Examples:
        >>> tx = optax.chain(bo.scale_by_ivon(1000), optax.scale_by_learning_rate(0.1))
    """
    if hess_approx not in ("price", "gradsq"):
        raise ValueError(f'`hess_approx` is {hess_approx!r}. Pass "price" or "gradsq".')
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
        uses_gradsq=hess_approx == "gradsq",
    )

    def update(
        updates: optax.Updates, state: ScaleByIVONState, params: Tree = None
    ) -> tuple[optax.Updates, ScaleByIVONState]:
        state_trees.check_params_given(params, "IVON")
        checks.check_state_type(state, ScaleByIVONState)
        states.check_state_options(state, MomentumState, "diagonal", linearized=False)
        means = state_trees.select_trained_leaves(state.hess, params, "params")
        grads = state_trees.select_trained_leaves(state.hess, updates, "grads")
        steps, state, _ = config.compute_step(state, grads, means)
        return state_trees.make_updates(state.hess, steps, updates, params), state

    return optax.GradientTransformation(config.init, update)


def ivon(
    learning_rate: optax.ScalarOrSchedule,
    ess: ArrayLike,
    *,
    hess_init: ArrayLike = 1.0,
    b1: ArrayLike = 0.9,
    b2: optax.ScalarOrSchedule | None = None,
    weight_decay: ArrayLike = 1e-4,
    hess_approx: Literal["price", "gradsq"] = "price",
    clip_radius: ArrayLike = math.inf,
    debias: bool = True,
    rescale_lr: bool = True,
    check_order: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """IVON in the paper's terms, which `b2=0.99999` reproduces. Otherwise prefer `auto_ivon`.

    The parameters m are the mean of a diagonal Gaussian. The loss must be the **mean** negative
    log-likelihood per example, with no penalty term. For each weight:

        σ² = 1 / (ess (h + δ));   θ = m + σ ε;   g = ∇loss(θ)        sample_params
        ĥ  = g (θ − m) / σ²   ("price")   or   ess g²   ("gradsq")    update_hessian
        d  = (1 − b2)(ĥ − h);   h' = h + d + d² / (2 (h + δ))         update_hessian
        u' = b1 u + (1 − b1) g                                        update
        m' = m − lr c clip((u' / (1 − b1^t) + δ m) / (h' + δ))        update

    `sampled_value_and_grad` does the first three lines in one call.

    Args:
        learning_rate: lr, a number or a schedule.
        ess: Effective sample size. The number of training examples gives the Bayesian posterior;
            more gives a narrower one.
        hess_init: The initial value of h.
        b1: Decay of the momentum u.
        b2: Decay of h at each `update_hessian` call, a number or a schedule. `hess_init`
            decays only over several times 1 / (1 − b2) calls. None selects the adaptive
            estimator, which converges within any run, and takes no longer steps than 0.99999 would.
        weight_decay: δ. The prior is a Gaussian with mean 0 and precision ess δ.
        hess_approx: "price" is unbiased. "gradsq" keeps the authors' factor ess, which overstates
            the Fisher information by about ess / batch size, so its σ is too narrow. It needs no
            `update_hessian` call.
        clip_radius: Bound on each entry of the preconditioned step.
        debias: Whether to divide the momentum by 1 − b1^t.
        rescale_lr: Whether c is `hess_init` + δ, as opposed to 1.
        check_order: Whether `update` raises if no `update_hessian` came before it.

    Returns:
        An Optax transformation whose `update` needs `params`.

    Examples:
        >>> tx = bo.ivon(0.1, ess=1000, b2=0.99999)
        >>> params = jnp.array([1.0, -2.0])
        >>> state = tx.init(params)
        >>> grad_fn = bo.sampled_value_and_grad(lambda w: jnp.sum(w**2))
        >>> loss, grads, state = grad_fn(jax.random.key(0), state, params)
        >>> updates, state = tx.update(grads, state, params)
        >>> print(optax.apply_updates(params, updates).round(1))
        [ 0.8 -1.6]

    References:
        Shen et al., "Variational Learning is Effective for Large Deep Networks", ICML 2024,
        arXiv:2402.17641.
    """
    scale_by = scale_by_ivon(
        ess,
        hess_init=hess_init,
        b1=b1,
        b2=b2,
        weight_decay=weight_decay,
        hess_approx=hess_approx,
        clip_radius=clip_radius,
        debias=debias,
        rescale_lr=rescale_lr,
        check_order=check_order,
    )
    return state_trees.with_learning_rate(scale_by, learning_rate, "IVON")
