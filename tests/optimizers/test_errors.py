"""Invalid input to the optimizers raises an error that gives the cause and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY, make_initial_params, mark_slow, quadratic_loss

REQUIRED_ARGUMENTS = {
    bo.vsgd: {},
    bo.ivon: {"ess": 10},
    bo.auto_ivon: {"dataset_size": 10, "batch_size": 2, "num_steps": 10},
}
OUT_OF_RANGE = {
    bo.vsgd: {"prior_strength": 0, "variance_ratio": -1, "kappa1": 0.5, "kappa2": 1.1, "eps": -1}
    | {"init_variance": 0, "weight_decay": -1, "learning_rate": -0.1},
    bo.ivon: {"ess": 0, "hess_init": np.nan, "b1": 1, "b2": 1.5, "weight_decay": -1}
    | {"clip_radius": 0, "learning_rate": np.inf, "hess_approx": "exact"},
    bo.auto_ivon: {"dataset_size": 0, "batch_size": -2, "num_steps": 0, "prior_precision": -1}
    | {"temperature": 0, "learning_rate": -1},
}


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [(factory, *item) for factory, items in OUT_OF_RANGE.items() for item in items.items()],
)
def test_out_of_range_hyperparameter_is_named_in_the_error(factory, name, value):
    with pytest.raises(ValueError, match=f"`{name}` is '?{value}'?. Pass"):
        factory(**{"learning_rate": 0.1, **REQUIRED_ARGUMENTS[factory], name: value})


@pytest.mark.parametrize("factory", REQUIRED_ARGUMENTS)
def test_invalid_usage_raises_for_every_optimizer(factory):
    tx, params = factory(0.1, **REQUIRED_ARGUMENTS[factory]), make_initial_params()
    with pytest.raises(ValueError, match=r"`params` is None.*tx.update\(grads, opt_state, params"):
        tx.update(params, tx.init(params))
    with pytest.raises(TypeError, match="found a ScaleByAdamState"):
        other_tx = optax.adamw(0.1) if factory is bo.vsgd else optax.adam(0.1)
        tx.update(params, other_tx.init(params), params)
    with pytest.raises(TypeError, match=r"'z' has dtype complex64.*two leaves"):
        tx.init({"z": jnp.ones(2, complex)})
    with pytest.raises(ValueError, match=r"'b' the state has shape \(64,\).*has shape \(1,\)"):
        tx.update(params | {"b": jnp.ones(1)}, tx.init(params), params)
    with pytest.raises(ValueError, match=r"has dtype bfloat16.*hyperparam_dtype"):
        optax.inject_hyperparams(factory)(0.1, **REQUIRED_ARGUMENTS[factory]).init(
            make_initial_params(jnp.bfloat16)
        )
    with pytest.raises(ValueError, match=r"shape \(2,\).*vmap"):
        factory(jnp.ones(2), **REQUIRED_ARGUMENTS[factory])
    with pytest.raises(TypeError, match="`learning_rate` is '1e-3'"):
        factory("1e-3", **REQUIRED_ARGUMENTS[factory])


def test_float32_hyperparam_dtype_supports_half_precision_params():
    injected_factory = optax.inject_hyperparams(bo.ivon, hyperparam_dtype=jnp.float32)
    params, state = helpers.run_training(
        injected_factory(0.2, 100, b2=0.99), params=make_initial_params(jnp.bfloat16)
    )
    helpers.assert_recovers_curvature(state, params)


STATE_READERS = {
    "sample_params": lambda state, params: bo.sample_params(KEY, state, params),
    "posterior_std": bo.posterior_std,
    "summary": bo.summary,
    "update_hessian": lambda state, p: bo.update_hessian(p, state, p, sample=make_initial_params()),
    "sampled_value_and_grad": lambda state, params: bo.sampled_value_and_grad(quadratic_loss)(
        KEY, state, params
    ),
}


@pytest.mark.parametrize("reader_name", STATE_READERS)
def test_mismatched_state_raises(reader_name):
    read_state, tx, params = STATE_READERS[reader_name], helpers.make_ivon(), make_initial_params()
    with pytest.raises(ValueError, match="holds no IVON"):
        read_state(optax.adam(0.1).init(params), params)
    stacked = jax.vmap(lambda _: tx.init(params))(jnp.arange(3))
    with pytest.raises(ValueError, match=r"'a' the state has shape \(3, 8, 12\).*\(8, 12\).*vmap"):
        read_state(stacked, params)
    with pytest.raises(ValueError, match=r"'c' the state has shape \(2,\).*no such leaf"):
        read_state(tx.init(params | {"c": jnp.ones(2)}), params)
    with pytest.raises(ValueError, match=r"'b' the state has no such leaf.*shape \(64,\)"):
        read_state(tx.init({"a": params["a"]}), params)
    with pytest.raises(ValueError, match=r"'fast/a'.*params.fast"):
        read_state(tx.init(params), optax.LookaheadParams.init_synced(params))
    with pytest.raises(ValueError, match="Two IVON states train the parameter 'a'"):
        read_state(optax.chain(tx, tx).init(params), params)


def test_invalid_gradient_estimator_arguments_raise():
    params = make_initial_params()
    state = helpers.make_ivon().init(params)
    with pytest.raises(ValueError, match=r"`mc_samples` is 3.*even"):
        bo.sampled_value_and_grad(quadratic_loss, mc_samples=3, antithetic=True)
    with pytest.raises(ValueError, match="`mc_samples` is 0"):
        bo.sampled_value_and_grad(quadratic_loss, mc_samples=0)
    with pytest.raises(ValueError, match="`grad_transform` keeps a state"):
        bo.sampled_value_and_grad(quadratic_loss, grad_transform=optax.ema(0.9))(KEY, state, params)
    with pytest.raises(ValueError, match="`sample` is `params` itself"):
        bo.update_hessian(params, state, params, sample=params)
    with pytest.raises(ValueError, match=r"`sample` has shape \(1,\)"):
        bo.update_hessian(params, state, params, sample=params | {"b": jnp.ones(1)})
    for key in (0, jax.random.split(KEY), state):
        with pytest.raises(TypeError, match="must be one PRNG key"):
            bo.sample_params(key, state, params)


def make_step_without_update_hessian(tx):
    return helpers.make_train_step(tx, helpers.plain_value_and_grad(quadratic_loss))


@pytest.mark.parametrize(
    "wrap_fn",
    [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 2), lambda tx: optax.apply_if_finite(tx, 2)],
    ids=["unwrapped", "MultiSteps", "apply_if_finite"],
)
@pytest.mark.parametrize("mode", ["jit", mark_slow("vmap")])
def test_compiled_step_without_update_hessian_keeps_params_and_invalidates_the_posterior(
    wrap_fn, mode
):
    tx = wrap_fn(helpers.make_ivon())
    carry, transform = (make_initial_params(), tx.init(make_initial_params())), jax.jit
    if mode == "vmap":
        carry = jax.tree.map(lambda x: jnp.stack([x] * 3), carry)
        transform = lambda train_step: jax.jit(jax.vmap(train_step, (0, None)))  # noqa: E731
    params, state = carry = helpers.scan_steps(
        transform(make_step_without_update_hessian(tx)), carry, 4
    )
    if mode == "vmap":
        with pytest.raises(ValueError, match=r"stack of \(3,\) runs"):
            bo.posterior_std(state, params)
        params, state = jax.tree.map(lambda x: x[1], carry)
    assert not params["b"].any()
    for read_state in (bo.Posterior.from_state, bo.summary, STATE_READERS["sample_params"]):
        with pytest.raises(ValueError, match="no `update_hessian`"):
            read_state(state, params)
    assert jnp.isnan(jax.jit(bo.posterior_std)(state, params)["b"]).all()


def test_each_update_requires_a_new_update_hessian_call():
    tx = helpers.make_ivon()
    carry = jax.jit(helpers.make_train_step(tx))(
        (make_initial_params(), tx.init(make_initial_params())), KEY
    )
    with pytest.raises(ValueError, match="no `update_hessian`"):
        make_step_without_update_hessian(tx)(carry, KEY)


@pytest.mark.parametrize("b2", [None, 0.99])
def test_state_recovers_after_a_missing_update_hessian_call(b2):
    tx = helpers.make_ivon(b2=b2)
    carry = jax.jit(make_step_without_update_hessian(tx))(helpers.run_training(tx), KEY)
    params, state = helpers.scan_steps(helpers.make_train_step(tx), carry, 2)
    helpers.assert_recovers_curvature(state, params)
    assert abs(params["b"].mean() - helpers.OPTIMUM) < 0.02


def test_call_order_is_checked_per_vmap_element_across_separate_jits():
    tx = helpers.make_ivon()
    params = jax.tree.map(lambda x: jnp.stack([x] * 3), make_initial_params())
    grad_fn = jax.jit(jax.vmap(bo.sampled_value_and_grad(quadratic_loss), (None, 0, 0)))
    _, grads, state = grad_fn(KEY, jax.vmap(tx.init)(params), params)
    state = optax.tree.set(state, hess_fresh=jnp.array([True, False, True]))
    updates, state = jax.jit(jax.vmap(tx.update))(grads, state, params)
    assert updates["b"].all(1).tolist() == [True, False, True]
    std = jax.jit(jax.vmap(bo.posterior_std))(state, params)
    assert jnp.isnan(std["b"]).all(1).tolist() == [False, True, False]
    assert jnp.isfinite(std["b"][::2]).all()
