"""Half and mixed precision, non-float, scalar and empty leaves, and extreme gradients."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import bayesopt_optax as bo
from tests import helpers, quadratics
from tests.helpers import KEY, make_initial_params, mark_slow, quadratic_loss


@pytest.mark.parametrize(
    "dtypes", [("float64", "float64"), ("bfloat16", "float16"), mark_slow(("float32", "float64"))]
)
def test_curvature_in_each_precision(dtypes):
    with jax.enable_x64("float64" in dtypes):
        params = {
            name: make_initial_params(dtype)[name] for name, dtype in zip("ab", dtypes, strict=True)
        }
        trained_params, state = helpers.run_training(helpers.make_ivon(), params=params)
        helpers.assert_recovers_curvature(state, trained_params)
        chex.assert_trees_all_equal_dtypes(bo.sample_params(KEY, state, trained_params), params)


def test_bfloat16_weights_learn_a_std_below_their_rounding_step():
    optimum = jnp.linspace(1.1, 1.9, 500).astype(jnp.bfloat16)
    curvature, ess, rounding_step = 4.0, 1e5, 2**-7
    assert (ess * curvature) ** -0.5 < rounding_step / 4

    def loss_fn(w):
        return curvature * jnp.sum((w.astype(jnp.float32) - optimum.astype(jnp.float32)) ** 2) / 2

    tx = helpers.make_ivon(0.01, ess, b2=0.999)
    _, state = helpers.run_training(
        tx, bo.sampled_value_and_grad(loss_fn), optimum, step_count=10_000
    )
    ratio = helpers.get_hessian(state) / curvature
    assert np.mean(ratio > 0.8) >= 0.9
    assert abs(ratio.mean() - 1) < 0.05


def test_loss_scaling_is_undone_for_the_hessian():
    grad_fn = bo.sampled_value_and_grad(
        lambda p: 1024 * quadratic_loss(optax.tree.cast(p, jnp.float16)),
        grad_transform=lambda grads: optax.tree.scale(1 / 1024, grads),
    )
    helpers.assert_recovers_curvature(*helpers.run_training(helpers.make_ivon(), grad_fn)[::-1])


@pytest.mark.parametrize("tx", [helpers.make_vsgd(), helpers.make_ivon(check_order=False)])
def test_float32_gradients_for_half_weights_pass_apply_if_finite(tx):
    tx, params = optax.apply_if_finite(tx, 1), jnp.ones(2, jnp.float16)
    updates, _ = tx.update(jnp.ones(2), tx.init(params), params)
    assert (optax.apply_updates(params, updates) < 1).all()


@pytest.mark.parametrize("tx", [helpers.make_vsgd(), helpers.make_ivon(check_order=False)])
def test_integer_gradients_equal_float_gradients(tx):
    params = jnp.ones(2)
    actual, expected = (
        tx.update(jnp.ones(2, dtype), tx.init(params), params) for dtype in (int, float)
    )
    chex.assert_trees_all_equal(actual, expected)


def test_float16_update_is_rounded_only_after_the_learning_rate():
    tx = bo.ivon(1e-5, 1.0, hess_init=1e-3, weight_decay=0, rescale_lr=False, check_order=False)
    params = jnp.zeros(1, jnp.float16)
    updates, _ = tx.update(params + 1000, tx.init(params), params)
    np.testing.assert_allclose(updates, -10, rtol=1e-3)


@pytest.mark.parametrize("optimizer", ["ivon", "vsgd"])
@pytest.mark.parametrize("wrap_fn", [jax.jit, mark_slow(lambda f: f)], ids=["jit", "eager"])
def test_nonfloat_scalar_and_empty_leaves_are_supported(optimizer, wrap_fn):
    nonfloat_leaves = {"int": jnp.array([2**30 + 1]), "bool": jnp.array(True), "none": None}
    params = nonfloat_leaves | {"python": 1.0, "scalar": jnp.ones(()), "empty": jnp.ones((0, 3))}
    params["numpy"] = np.ones(())

    def loss_fn(p):
        return (p["python"] + p["scalar"] + p["numpy"] + p["empty"].sum()) ** 2 * p["bool"]

    def plain_grad_fn(key, state, params):
        return None, jax.grad(loss_fn, allow_int=True)(params), state

    tx = helpers.make_ivon(0.01) if optimizer == "ivon" else bo.vsgd(0.1, weight_decay=0.1)
    grad_fn = bo.sampled_value_and_grad(loss_fn) if optimizer == "ivon" else plain_grad_fn
    new_params, state = wrap_fn(helpers.make_train_step(tx, grad_fn))(
        (params, tx.init(params)), KEY
    )
    assert all(0 < new_params[name] < 1 for name in ("python", "scalar", "numpy"))
    assert len(getattr(bo.summary(state, new_params), optimizer)) == 3
    for tree in (
        [new_params, bo.sample_params(KEY, state, new_params)]
        if optimizer == "ivon"
        else [new_params]
    ):
        chex.assert_trees_all_equal(
            {name: tree[name] for name in nonfloat_leaves}, nonfloat_leaves, strict=True
        )


LEAVES = st.builds(
    np.ones,
    array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
    st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
)
TREES = st.recursive(
    LEAVES,
    lambda tree: st.tuples(tree, tree) | st.dictionaries(st.sampled_from("xy"), tree, min_size=1),
    max_leaves=3,
)


def run_with_extreme_gradients(tx, params, exponents, with_hessian):
    """Returns the states for gradients of scale `10 ** exponent`, after asserting finiteness."""

    def train_step(state, inputs):
        key, exponent = inputs

        def sample_gradient(leaf):
            dtype_max = float(jnp.finfo(leaf.dtype).max)
            values = 10.0**exponent * jax.random.uniform(key, leaf.shape, minval=-1)
            return jnp.clip(values, -dtype_max, dtype_max).astype(leaf.dtype)

        grads, sample = jax.tree.map(sample_gradient, params), None
        if with_hessian:
            sample = bo.sample_params(key, state, params)
            state = bo.update_hessian(grads, state, params, sample=sample)
        updates, state = tx.update(grads, state, params)
        return state, (state, updates, sample)

    # `scan` also raises if the state's structure or dtypes change.
    inputs = jax.random.split(KEY, len(exponents)), exponents
    history = jax.device_get(jax.lax.scan(train_step, tx.init(params), inputs)[1])
    assert all(np.isfinite(x.astype(float)).all() for x in jax.tree.leaves(history))
    return history[0][0]


EXPONENTS = st.lists(st.sampled_from([-20.0, -8.0, 0.0, 8.0, 15.0]), min_size=5, max_size=5).map(
    lambda values: np.repeat(values, 40)
)


@given(
    TREES,
    EXPONENTS,
    st.fixed_dictionaries(
        {
            "ess": st.sampled_from([1.0, 1e9]),
            "b2": st.sampled_from([None, 0.0, 0.9, 0.99999]),
            "weight_decay": st.sampled_from([0.0, 1e-4, 1.0]),
            "hess_approx": st.sampled_from(["price", "gradsq"]),
        }
    ),
)
def test_ivon_stays_finite_and_positive(params, exponents, options):
    state = run_with_extreme_gradients(
        bo.ivon(0.1, **options), params, exponents, with_hessian=True
    )
    delta = np.float32(options["weight_decay"])
    assert all((h + delta > 0).all() for h in jax.tree.leaves(state.hess))


@pytest.mark.slow
@given(TREES, EXPONENTS, st.sampled_from([None, 1e-4]))
def test_vsgd_stays_finite_and_positive(params, exponents, init_variance):
    state = run_with_extreme_gradients(
        bo.vsgd(0.1, init_variance=init_variance), params, exponents, False
    )
    assert all((x > 0).all() for x in jax.tree.leaves((state.drift_rate, state.noise_rate)))


@pytest.mark.parametrize("x64", [mark_slow(False), True])
@pytest.mark.parametrize("name", ["vsgd", "ivon", "evon", "diagonal", "kronecker", "full"])
def test_public_api_traces_under_strict_promotion(name, x64):
    def call_public_api(params):
        linearized = name == "kronecker"
        prior = bo.Prior(params, 2.0) if name == "full" else None
        tx = {
            "vsgd": helpers.make_vsgd(),
            "ivon": helpers.make_ivon(),
            "evon": bo.evon(0.1, 10, whiten=True),
        }.get(name)
        tx = tx or bo.auto_ivon(
            0.1, dataset_size=9, batch_size=3, covariance=name, linearized=linearized, prior=prior
        )
        make_grad_fn = helpers.make_linearized_grad_fn if linearized else bo.sampled_value_and_grad
        grad_fns = [
            make_grad_fn(quadratic_loss),
            make_grad_fn(quadratic_loss, mc_samples=4, antithetic=True),
        ]
        grad_fns += [] if linearized else [quadratics.make_manual_grad_fn(quadratic_loss)]
        for grad_fn in (
            [helpers.plain_value_and_grad(quadratic_loss)] if name == "vsgd" else grad_fns
        ):
            params, state = helpers.run_training(
                optax.apply_if_finite(tx, 1), grad_fn, params, step_count=2
            )
        if name == "vsgd":
            return bo.summary(state, params).vsgd["a"].gain
        posterior, labels = bo.Posterior.from_state(state, params), jnp.zeros(8, int)
        calibration = bo.calibrate(KEY, posterior, lambda p: p["a"], targets=labels)
        probs = bo.predict_classes(KEY, posterior, lambda p: p["a"], calibration=calibration).probs
        regression = bo.predict_regression(
            KEY, posterior, lambda p: (p["b"], jnp.exp(p["b"])), chunk_size=3
        )
        options = {"targets": regression.mean, "noise_std": 1}
        for metric in (bo.metrics.nll, bo.metrics.brier, bo.metrics.ece):
            metric(probs, labels)
        for metric in (bo.metrics.crps, bo.metrics.gaussian_nll):
            metric(regression.mean, regression.std, regression.mean)
        coverage = bo.metrics.coverage(*regression.interval(), regression.mean)
        _ = coverage + bo.metrics.auroc(regression.mean, regression.std)
        for function in (bo.calibrate, bo.predict_log_density):
            function(KEY, posterior, lambda p: p["b"], **options)
        posterior.log_prob(params)
        posterior.kl_to_prior(2)
        posterior.as_prior()
        return bo.summary(state, params).trusted

    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        params = {"a": make_initial_params(jnp.bfloat16)["a"], "b": make_initial_params(float)["b"]}
        assert jax.eval_shape(call_public_api, params).shape == ()


def test_orbax_restores_the_std_of_half_precision_weights_in_float32(tmp_path):
    params = make_initial_params(jnp.bfloat16)
    posterior = bo.Posterior.from_state(helpers.make_ivon().init(params), params)
    restored = helpers.round_trip_orbax(posterior, bo.Posterior(params, params), tmp_path)
    chex.assert_trees_all_equal(restored, posterior, strict=True)


@pytest.mark.parametrize("tx", [helpers.make_ivon(), helpers.make_auto_ivon(covariance="full")])
def test_integer_and_empty_leaves_under_strict_promotion(tx):
    params = make_initial_params() | {"count": jnp.int32(3), "empty": jnp.zeros((0, 2))}
    with jax.numpy_dtype_promotion("strict"):
        new_params, _ = jax.eval_shape(helpers.make_train_step(tx), (params, tx.init(params)), KEY)
    chex.assert_trees_all_equal_shapes_and_dtypes(new_params, params)
