"""IVON's state, the interfaces of its parts, and the covariance and the prior that it stores."""

from typing import Any, NamedTuple, Protocol, Self, cast

import jax
import jax.numpy as jnp

from bayesopt_optax._gaussians import registry
from bayesopt_optax._gaussians.base import GradientMoments, ProbeSchedule, TrainableCovariance
from bayesopt_optax._gaussians.prior import NegativeLogPrior, PriorTerms
from bayesopt_optax._optimizers import state_trees
from bayesopt_optax._util import devices, dtypes, trees
from bayesopt_optax._util.trees import Leaves, Tree

# The lower bound on h + δ. It keeps σ finite for a weight with no prior and no gradient.
MIN_CURVATURE = 1e-20


class Perturbation(NamedTuple):
    """A random displacement of the weights from the mean.

    Attributes:
        parameter_deltas: θ − m, after any rounding.
        basis_deltas: The same in the covariance's basis.
        std: The standard deviations that `basis_deltas` were drawn with.
        noise: ε, which is `basis_deltas` over `std`.
    """

    parameter_deltas: Leaves
    basis_deltas: Leaves
    std: Leaves
    noise: Leaves


class Probe(NamedTuple):
    """A `perturbation` z, and the loss's `grads` at m + z and, if antithetic, also at m − z."""

    perturbation: Perturbation
    grads: tuple[Leaves, ...]

    def compute_gradient_difference(self) -> Leaves:
        """Returns half the difference of an antithetic pair's gradients, or the one gradient."""
        if len(self.grads) == 1:
            return self.grads[0]
        return jax.tree.map(lambda plus, minus: (plus - minus) / 2, *self.grads)


class ProbePlan(NamedTuple):
    """One call in `probe_interval` takes an antithetic probe, and any call with `must_probe`."""

    probe_interval: jax.Array
    must_probe: jax.Array


class HessianDiagnostics(NamedTuple):
    """What a Hessian estimator can tell of its own accuracy.

    Attributes:
        std_noise: The standard deviation of log σ that the estimate's noise causes, or NaN.
        misses_correlations: Whether much of the curvature lies outside the covariance's structure.
    """

    std_noise: jax.Array
    misses_correlations: jax.Array


class HessianEstimator(Protocol):
    """A way to estimate h: a NamedTuple of its own scalars, with these methods."""

    def plan_probes(self, state: "ScaleByIVONState") -> ProbePlan | None:
        """Returns when to take antithetic probes, or None to learn from every single sample."""

    def get_probe_std(self, posterior_std: Leaves) -> Leaves:
        """Returns the standard deviations to draw an antithetic probe with."""

    def compute_statistics(self, state: "ScaleByIVONState", means: Leaves, probe: Probe) -> Tree:
        """Returns what `probe` measured. It can be averaged over samples and devices."""

    def update(
        self,
        state: "ScaleByIVONState",
        means: Leaves,
        statistics: Tree,
        is_antithetic: bool,
        schedule: ProbeSchedule,
    ) -> "ScaleByIVONState":
        """Returns `state` with h updated from `statistics`."""

    def compute_diagnostics(self, state: "ScaleByIVONState") -> HessianDiagnostics:
        """Returns the estimate's accuracy."""


class MeanUpdate(Protocol):
    """The state of a rule that updates the mean: a NamedTuple of arrays, with these methods."""

    def compute_mean_gradient(self, state: "ScaleByIVONState", means: Leaves) -> Leaves:
        """Returns the running mean of the negative log joint's gradient, in the basis."""

    def compute_mean_gradient_variance(self) -> Leaves:
        """Returns that running mean's variance from minibatch noise, or NaN if it is unknown."""

    def has_moved(self) -> jax.Array:
        """Returns False if the learning rate is known to have been 0 in every update."""

    def get_moments(self) -> GradientMoments:
        """Returns the running means that it stores in the basis."""

    def replace_moments(self, moments: GradientMoments) -> Self:
        """Returns a copy that stores `moments`."""


class Sampled(NamedTuple):
    """Marks a posterior whose samples are evaluated in the model itself.

    Attributes:
        sampled: In an optimizer's state, the fraction of recent gradients that were finite.
            Elsewhere it is 1.
    """

    sampled: jax.Array


class Linearized(NamedTuple):
    """Marks a posterior whose samples are evaluated in the model's linearization.

    Attributes:
        linearized: As `Sampled.sampled`. A checkpoint tells the two types by this name.
    """

    linearized: jax.Array


def make_model_marker(linearized: bool) -> Sampled | Linearized:
    """Returns `linearized` in a form that is static while tracing and that checkpoints store."""
    return (Linearized if linearized else Sampled)(jnp.ones((), jnp.float32))


class ScaleByIVONState(NamedTuple):
    """State of `scale_by_ivon` and `auto_ivon`, and part of `scale_by_evon`'s.

    No field is named like an optimizer's argument, so `optax.tree.get` and `set` find an injected
    hyperparameter only once.

    Attributes:
        count: The number of updates so far, t.
        hess: h, the loss's curvature along each basis vector of the covariance.
        hess_calls: The number of `update_hessian` calls so far.
        hess_fresh: Whether there was one since the last update.
        hess_skipped: Whether the last update needed one and had none.
        hess_residue: The part of h that is still its initial value.
        sample_size: The effective sample size, `ess`.
        posterior_temperature: `temperature`.
        prior_curvature: δ, which is `weight_decay`.
        prior_terms: A `Prior`'s mean and precision, or `()`.
        covariance_factors: The covariance's basis, or `()` for a diagonal one.
        hess_rule: The state of the Hessian estimator.
        mean_rule: The state of the rule that updates the mean.
        model: Whether the model is sampled or linearized.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name for it hides `tuple.count`.
    hess: Tree
    hess_calls: jax.Array
    hess_fresh: jax.Array
    hess_skipped: jax.Array
    hess_residue: jax.Array
    sample_size: jax.Array
    posterior_temperature: jax.Array
    prior_curvature: jax.Array
    prior_terms: PriorTerms | tuple[()]
    covariance_factors: Any
    hess_rule: HessianEstimator
    mean_rule: MeanUpdate
    model: Sampled | Linearized

    @property
    def uses_squared_gradients(self) -> jax.Array:
        """Whether most updates had no `update_hessian` call before them."""
        return self.hess_calls < self.count - self.hess_calls

    @property
    def example_count(self) -> jax.Array:
        """`dataset_size`, which for `ivon` is `ess`."""
        return self.sample_size * self.posterior_temperature

    @property
    def prior_precision(self) -> jax.Array:
        """The precision of the zero-mean prior before tempering. It is 0 with a `Prior`."""
        return self.prior_curvature * self.example_count


def init_common_fields(params: Tree, hess_init: Any, linearized: bool = False) -> dict[str, Any]:
    """Returns the fields of a new state that are the same for every IVON optimizer."""
    hess = state_trees.make_state_tree(params, hess_init)
    return {
        "count": jnp.zeros([], jnp.int32),
        "hess": hess,
        "hess_calls": jnp.zeros([], jnp.int32),
        "hess_fresh": jnp.array(False),
        "hess_skipped": jnp.array(False),
        "hess_residue": jnp.array(
            hess_init, dtypes.get_compute_dtype(*trees.get_float_leaves(hess))
        ),
        "prior_terms": (),
        "covariance_factors": (),
        "model": make_model_marker(linearized),
    }


def check_state_options(
    state: ScaleByIVONState, mean_update_type: type, covariance: str, linearized: bool
) -> None:
    """Raises unless `state` comes from an optimizer with this mean update and these options."""
    state_covariance = registry.get_covariance_name(state.covariance_factors)
    state_linearized = isinstance(state.model, Linearized)
    if (state_covariance, state_linearized) != (covariance, linearized):
        raise ValueError(
            f'The state was made with `covariance="{state_covariance}", linearized='
            f'{state_linearized}`, but this optimizer has `covariance="{covariance}", linearized='
            f"{linearized}`. Pass the arguments that made the state or its checkpoint, or "
            "reinitialize it with `init`."
        )
    if not isinstance(state.mean_rule, mean_update_type):
        raise TypeError(
            "Of this optimizer and its state, only one comes from `auto_ivon`. Pass the state from "
            "this optimizer's `init`."
        )


def count_weights(state: ScaleByIVONState) -> float:
    """Returns the number of weights that `state` trains, over all shards, and at least 1."""
    return max(devices.get_global_size(trees.get_float_leaves(state.hess), state.count), 1)


def get_covariance(state: ScaleByIVONState) -> TrainableCovariance:
    """Returns ess times the posterior's covariance, whose precision is the curvature c = h + δ."""

    def compute_curvature(h: jax.Array) -> jax.Array:
        # h may be negative, so lowering δ during a run can take the sum below 0.
        return jnp.maximum(jnp.abs(h + state.prior_curvature.astype(h.dtype)), MIN_CURVATURE)

    curvature = jax.tree.map(compute_curvature, trees.get_float_leaves(state.hess))
    covariance = registry.make_covariance(state.hess, curvature, state.covariance_factors)
    return cast(TrainableCovariance, covariance)


def get_prior(state: ScaleByIVONState) -> NegativeLogPrior:
    """Returns the prior's term in the mean loss."""
    return NegativeLogPrior(state.prior_curvature, state.prior_terms)


def compute_basis_std(state: ScaleByIVONState) -> Leaves:
    """Returns σ = 1 / √(ess c), along each basis vector."""
    scale = jax.lax.rsqrt(state.sample_size)
    return [scale.astype(c.dtype) * jax.lax.rsqrt(c) for c in get_covariance(state).precision]


def compute_marginal_std(state: ScaleByIVONState) -> Leaves:
    """Returns the posterior's standard deviation of each weight."""
    scale = jax.lax.rsqrt(state.sample_size)
    return [scale.astype(x.dtype) * x for x in get_covariance(state).compute_marginal_std()]


def replace_hessian(state: ScaleByIVONState, hess: Leaves) -> ScaleByIVONState:
    """Returns `state` with h set to `hess`, except at entries that are not finite."""

    def select_entries(new: jax.Array, old: jax.Array) -> jax.Array:
        # h can round to −δ. An h below −δ is reflected, as in `get_covariance`.
        delta = state.prior_curvature.astype(old.dtype)
        lower_bound = jnp.maximum(-2 * delta - new, MIN_CURVATURE - delta * (1 - 2**-20))
        return jnp.where(jnp.isfinite(new), jnp.maximum(new, lower_bound), old)

    hess = jax.tree.map(select_entries, hess, trees.get_float_leaves(state.hess))
    return state._replace(hess=trees.replace_float_leaves(state.hess, hess))


def replace_covariance(
    state: ScaleByIVONState, covariance: TrainableCovariance
) -> ScaleByIVONState:
    """Returns `state` with `covariance` stored in it. It inverts `get_covariance`."""
    hess = [c - state.prior_curvature.astype(c.dtype) for c in covariance.precision]
    return replace_hessian(state, hess)._replace(covariance_factors=covariance.factors)
