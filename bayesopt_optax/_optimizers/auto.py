"""IVON configured from the size of the data and the length of the run."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bayesopt_optax._compiler import fusion
from bayesopt_optax._gaussians import registry
from bayesopt_optax._gaussians.prior import Prior, check_prior, make_prior_terms
from bayesopt_optax._optimizers import call_order, schedules, squared_gradients, state_trees, states
from bayesopt_optax._optimizers.adam_newton import AdamNewtonState
from bayesopt_optax._optimizers.adaptive_hessian import AdaptiveHessianState
from bayesopt_optax._optimizers.states import ScaleByIVONState
from bayesopt_optax._optimizers.tempering import Tempering
from bayesopt_optax._util import checks, devices, dtypes, trees
from bayesopt_optax._util.trees import Tree

_HESS_INIT = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AutoIVON:
    """The arguments of `auto_ivon`, and the `init` and `update` that they define."""

    learning_rate: optax.ScalarOrSchedule
    dataset_size: optax.ScalarOrSchedule
    batch_size: ArrayLike
    num_steps: ArrayLike | None
    tempering: Tempering
    covariance: str
    linearized: bool
    prior: Prior | None
    check_order: bool
    supports_plain_loop: bool

    def _get_dataset_size(self, count: jax.Array, dtype: Any) -> jax.Array:
        size = self.dataset_size(count) if callable(self.dataset_size) else self.dataset_size
        return jnp.maximum(dtypes.make_scalar(size, dtype), 1)

    def init(self, params: Tree) -> ScaleByIVONState:
        """Returns the state before any update."""
        fields = states.init_common_fields(params, _HESS_INIT, self.linearized)
        dtype, hess = fields["hess_residue"].dtype, trees.get_float_leaves_by_path(fields["hess"])
        dataset_size = self._get_dataset_size(fields["count"], dtype)
        weight_count = max(devices.get_global_size(hess.values(), fields["count"]), 1)
        fields |= self.tempering.compute_state_fields(dataset_size, weight_count)
        fields["covariance_factors"] = registry.TRAINABLE_TYPES[self.covariance].init(hess).factors
        state = ScaleByIVONState(
            **fields,
            hess_rule=AdaptiveHessianState.init(dtype),
            mean_rule=AdamNewtonState.init(params, dtype),
        )
        if self.prior is None:
            return state
        state = state._replace(
            prior_terms=make_prior_terms(self.prior, state.hess, 1 / dataset_size)
        )
        if not hess:
            return state
        covariance = states.get_covariance(state).add_prior_precision(states.get_prior(state))
        return states.replace_covariance(state, covariance)

    def _check_state(self, state: ScaleByIVONState) -> None:
        checks.check_state_type(state, ScaleByIVONState)
        states.check_state_options(state, AdamNewtonState, self.covariance, self.linearized)
        if bool(state.prior_terms) != (self.prior is not None):
            raise ValueError(
                "Of this optimizer and its state, only one was made with a `prior`. Pass the "
                "arguments that made the state or its checkpoint, or reinitialize it with `init`."
            )

    def _update_tempering(self, state: ScaleByIVONState) -> ScaleByIVONState:
        """Returns `state` with the ess, the temperature and the prior for its `count`."""
        size = self._get_dataset_size(state.count, state.sample_size.dtype)
        fields = self.tempering.compute_state_fields(size, states.count_weights(state), state)
        fields, prior_weight = fusion.materialize_scalars((fields, 1 / size))
        terms = state.prior_terms._replace(prior_share=prior_weight) if state.prior_terms else ()
        return state._replace(**fields, prior_terms=terms)

    def update(
        self, updates: optax.Updates, state: ScaleByIVONState, params: Tree = None
    ) -> tuple[optax.Updates, ScaleByIVONState]:
        """Returns the step to subtract from `params`, and the new state."""
        self._check_state(state)
        means = state_trees.select_trained_leaves(state.hess, params, "params")
        grads = state_trees.select_trained_leaves(state.hess, updates, "grads")
        count, estimator, mean_update = state.count, state.hess_rule, state.mean_rule
        assert isinstance(estimator, AdaptiveHessianState) and isinstance(
            mean_update, AdamNewtonState
        )
        weight_count = states.count_weights(state)
        must_check_order = self.check_order and not self.supports_plain_loop
        is_plain = call_order.needs_squared_gradients(state, self.check_order) & (
            not must_check_order
        )
        coefficients = schedules.compute_step_coefficients(
            self.learning_rate,
            self.num_steps,
            self.batch_size,
            count,
            stable_fraction=jnp.where(is_plain, 1 / weight_count, estimator.safe_share),
            damping=jnp.where(is_plain, 1, estimator.compute_step_damping(state)),
        )
        state, is_finite = call_order.record_gradient(state, grads)
        state, is_in_order = call_order.record_update(state, must_check_order)
        state = self._update_tempering(state)
        gradients = optax.tree.add(grads, states.get_prior(state).compute_gradient(means))
        gradients = states.get_covariance(state).apply_basis_transpose(gradients)

        # After `update_hessian`, `is_plain` is the constant False, and XLA removes these lines.
        is_plain &= is_finite
        samples = squared_gradients.compute_fisher_samples(
            state, gradients, coefficients.inverse_batch_size
        )
        state = squared_gradients.update_hessian(state, samples, is_plain)
        gain = squared_gradients.update_newton_gain(
            state, gradients, estimator.safe_share * weight_count, is_plain
        )
        safe_share = jnp.where(is_plain, gain / weight_count, estimator.safe_share)
        gain = jnp.where(is_plain, gain, 1)
        coefficients = coefficients._replace(
            newton_gain=gain,
            first_moment_rate=fusion.add_data_dependency(coefficients.first_moment_rate, gain),
        )

        steps, mean_update = mean_update.compute_step(
            state,
            gradients,
            means,
            fusion.materialize_scalars(coefficients),
            is_in_order & is_finite,
        )
        state = state._replace(
            hess_rule=estimator._replace(safe_share=safe_share), mean_rule=mean_update
        )
        state = squared_gradients.update_basis(state, samples, count, is_plain)
        return state_trees.make_updates(state.hess, steps, updates, params), state


def auto_ivon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    dataset_size: optax.ScalarOrSchedule,
    batch_size: ArrayLike,
    num_steps: ArrayLike | None = None,
    prior_precision: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    covariance: Literal["diagonal", "kronecker", "full"] = "diagonal",
    linearized: bool = False,
    prior: Prior | None = None,
    check_order: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """IVON configured from the size of the data set and the length of the run.

    It targets (likelihood × N(0, 1 / `prior_precision`))^(1 / `temperature`), so in `ivon`'s terms

        ess = dataset_size / temperature        weight_decay = prior_precision / dataset_size

    With `sampled_value_and_grad` it learns h as `ivon` does without a `b2`. In a plain loop, where
    `update` gets the gradient at `sample_params` or at the mean, it learns h from squared
    gradients. The mean takes the smaller of Adam's step and Newton's, and does not move for a
    gradient that is not finite. The manual gives the equations.

    Args:
        learning_rate: The peak of a 5% warm-up and a cosine decay over `num_steps`; 0.1 is a good
            start. A schedule replaces both.
        dataset_size: The number of terms that the loss is the mean of, over all the training data:
            examples, or tokens for a language model. For data that keeps arriving, pass a function
            of the number of updates, or inject it.
        batch_size: The number of those terms behind one update, over all devices and microbatches.
        num_steps: The number of parameter updates in the run. Training can go on past it. With
            None the rate warms up in 20 steps and falls as 1 / √t, for a run with no known end.
        prior_precision: The inverse variance of the Gaussian prior on each weight. None is
            1 / √`temperature`, clipped to [1, 3].
        temperature: 1 gives the Bayesian posterior. None is min(1, max(0.3 √(N / P), 100 / P)) for
            N examples and P weights, and 1 for a "full" or linearized posterior. With None for
            either argument, a restored state keeps its value. `summary` shows both.
        covariance: "kronecker" learns correlations within each layer, for models of any size. Its
            factors hold at most 8 numbers for each weight, or 8.4 MB if that is more. "full"
            learns all correlations among up to 8,192 weights.
        linearized: Whether to train the model's linearization, with
            `linearized_value_and_grad`. The posterior then predicts through it too.
        prior: In place of `prior_precision`: a `Prior`, or an earlier `posterior.as_prior()`.
            `init` copies it into the state, as two more trees of the parameters' size.
        check_order: Whether a "full" or linearized posterior refuses an `update` that has no
            `update_hessian` before it. With False, a run that calls it in some steps keeps h in
            the others, and one that never does uses squared gradients.

    Returns:
        An Optax transformation whose `update` needs `params`.

    Examples:
        >>> tx = bo.auto_ivon(0.1, dataset_size=50_000, batch_size=128, num_steps=10_000)
        >>> params = jnp.zeros(2)
        >>> print(f"{bo.posterior_std(tx.init(params), params)[0]:.3f}")
        0.014
    """
    checks.check_scalars_or_schedules(checks.NON_NEGATIVE, learning_rate=learning_rate)
    checks.check_scalars_or_schedules(checks.AT_LEAST_ONE, dataset_size=dataset_size)
    checks.check_scalars(checks.AT_LEAST_ONE, batch_size=batch_size)
    checks.check_optional_scalars(checks.AT_LEAST_ONE, num_steps=num_steps)
    checks.check_optional_scalars(checks.NON_NEGATIVE, prior_precision=prior_precision)
    checks.check_optional_scalars(checks.POSITIVE, temperature=temperature)
    check_prior(prior, prior_precision)
    registry.check_covariance_name(covariance, registry.TRAINABLE_TYPES)
    is_mean_field = registry.TRAINABLE_TYPES[covariance].is_factorized and not linearized
    optimizer = _AutoIVON(
        learning_rate=learning_rate,
        dataset_size=dataset_size,
        batch_size=batch_size,
        num_steps=num_steps,
        tempering=Tempering(
            temperature=1.0 if temperature is None and not is_mean_field else temperature,
            prior_precision=prior_precision if prior is None else 0.0,
        ),
        covariance=covariance,
        linearized=bool(linearized),
        prior=prior,
        check_order=check_order,
        supports_plain_loop=is_mean_field,
    )
    scale_by = optax.GradientTransformation(optimizer.init, optimizer.update)
    return state_trees.with_full_precision(optax.chain(scale_by, optax.scale(-1.0)), "IVON")
