"""Linearized training gives the linearized Laplace posterior."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bayesopt_optax as bo
from tests import helpers, quadratics
from tests.helpers import KEY, mark_slow

X = np.linspace(-2, 2, 30, dtype=np.float32)
Y = 2 * np.tanh(0.7 * X + 0.3) + 0.3 * np.float32(np.random.default_rng(0).normal(size=30))


def apply_model(w, x):
    return w[0] * jnp.tanh(w[1] * x + w[2])


def loss_fn(outputs, key):
    return optax.l2_loss(outputs, Y).mean() / 0.3**2


@jax.custom_vjp
def apply_model_with_custom_vjp(w, x):
    """`apply_model` with a `custom_vjp` rule."""
    return apply_model(w, x)


apply_model_with_custom_vjp.defvjp(
    lambda w, x: (apply_model(w, x), (w, x)),
    lambda residuals, cotangent: jax.vjp(apply_model, *residuals)[1](cotangent),
)


@pytest.mark.parametrize(
    "apply_fn", [mark_slow(apply_model), apply_model_with_custom_vjp], ids=["plain", "custom_vjp"]
)
def test_mean_is_the_mode_and_the_precision_is_gauss_newton(apply_fn):
    tx = quadratics.make_auto_ivon(30, 30, covariance="full", linearized=True)
    grad_fn = bo.linearized_value_and_grad(lambda w, key: apply_fn(w, X), loss_fn)
    mean, state = quadratics.fit_params(tx, grad_fn, 2000, jnp.array([1.0, 1.0, 0.0]))
    jacobian = np.asarray(jax.jacfwd(apply_model)(mean, X))
    covariance = np.linalg.inv(jacobian.T @ jacobian / 0.3**2 + np.eye(3))
    gradient = jax.grad(lambda w: 30 * loss_fn(apply_model(w, X), None) + w @ w / 2)(mean)
    assert gradient @ covariance @ gradient < 0.01
    posterior = bo.Posterior.from_state(state, mean)
    np.testing.assert_allclose(posterior.std, np.diag(covariance) ** 0.5, rtol=0.02)
    result = bo.predict_regression(KEY, posterior, apply_fn, X, noise_std=0.3, num_samples=4000)
    expected = np.diag(jacobian @ covariance @ jacobian.T)
    np.testing.assert_allclose(result.epistemic_variance, expected, rtol=0.1)
    np.testing.assert_allclose(result.mean, apply_model(mean, X), atol=1e-6)
    for row_count in (2, 30):
        exact_prediction = bo.predict(None, posterior, apply_fn, X[:row_count], num_samples=None)
        np.testing.assert_allclose(exact_prediction.variance, expected[:row_count], rtol=0.05)


def test_outputs_may_be_a_tree_and_other_optimizers_get_their_gradient():
    def compute_outputs(params):
        return {"f": apply_model(params["w"], X) + params["b"], "count": jnp.int32(7), "none": None}

    labels, params = {"w": "ivon", "b": "sgd"}, {"w": jnp.ones(3), "b": jnp.ones(())}
    tx = optax.partition(
        {"ivon": quadratics.make_auto_ivon(linearized=True), "sgd": optax.sgd(0.1)}, labels
    )
    grad_fn = bo.linearized_value_and_grad(
        compute_outputs,
        lambda outputs: (loss_fn(outputs["f"], None), outputs["count"]),
        has_aux=True,
    )
    (_, count), grads, _ = jax.jit(grad_fn)(KEY, tx.init(params), params)
    expected = jax.grad(lambda p: loss_fn(compute_outputs(p)["f"], None))(params)
    assert count == 7
    np.testing.assert_allclose(
        [*grads["w"], grads["b"]], [*expected["w"], expected["b"]], rtol=1e-4
    )


def apply_host_callback(w):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(w.shape, w.dtype), w)


sin_with_callback_vjp = jax.custom_vjp(lambda w: jnp.sin(w))
sin_with_callback_vjp.defvjp(
    lambda w: (jnp.sin(w), None), lambda _, cotangent: (apply_host_callback(cotangent),)
)


CALLBACK_MESSAGE = r"cannot be linearized.*callback.*JAX's own operations"


@pytest.mark.parametrize(
    "layer", [sin_with_callback_vjp, apply_host_callback], ids=["backward", "forward"]
)
def test_training_through_a_callback_raises_an_error_with_the_fix(layer):
    w = jnp.ones(3)
    state = quadratics.make_auto_ivon(linearized=True).init(w)
    with pytest.raises(ValueError, match=CALLBACK_MESSAGE):
        jax.jit(bo.linearized_value_and_grad(layer, jnp.sum))(KEY, state, w)


def test_prediction_through_a_forward_callback_raises_an_error_with_the_fix():
    posterior = bo.Posterior(jnp.ones(3), jnp.ones(3))
    with pytest.raises(ValueError, match=CALLBACK_MESSAGE):
        bo.predict(KEY, posterior, apply_host_callback, linearized=True)


def test_callback_before_the_layers_with_nonzero_std_is_supported():
    posterior = bo.Posterior({"a": jnp.ones(2), "b": jnp.ones(2)}, {"a": 0, "b": jnp.full(2, 0.5)})
    for layer in (sin_with_callback_vjp, apply_host_callback):
        prediction = bo.predict(
            None,
            posterior,
            lambda p, f: f(p["a"]) * p["b"],
            layer,
            linearized=True,
            num_samples=None,
        )
        np.testing.assert_allclose(prediction.variance, (0.5 * np.sin(1)) ** 2, rtol=1e-5)


def test_model_error_propagates_unchanged():
    def raise_user_error(w):
        raise ValueError("user error")

    state = quadratics.make_auto_ivon(linearized=True).init(X)
    with pytest.raises(ValueError, match=r"^user error"):
        bo.linearized_value_and_grad(raise_user_error, jnp.sum)(KEY, state, X)


INPUTS = np.float32(np.random.default_rng(1).normal(size=(120, 3)) + np.array([1, 0, -2]))
TARGETS = np.tanh(INPUTS[:, :1] - 1) + 0.3 * INPUTS[:, 1:2]


def regression_loss(outputs):
    return optax.l2_loss(outputs, TARGETS).mean() / 0.2**2


def assert_variance_matches_in_both_modes(posterior, apply_fn):
    """With n weights and N examples, the mean variance on the data is at most noise² n / N."""
    train_prediction, eval_prediction = (
        bo.predict(None, posterior, apply_fn, is_training, num_samples=None)
        for is_training in (True, False)
    )
    stds = [np.mean(x.variance) ** 0.5 for x in (train_prediction, eval_prediction)]
    assert 0.02 < stds[0] < 0.2 * (36 / 120) ** 0.5
    assert stds[1] == pytest.approx(stds[0], rel=0.25)
    assert regression_loss(eval_prediction.mean) < 0.1


class BatchNormNetwork(nn.Module):
    mode_argument: str

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(5)(x)
        if self.mode_argument == "constructor":
            x = nn.BatchNorm(use_running_average=not train)(x)
        elif self.mode_argument == "positional":
            x = nn.BatchNorm()(x, not train)
        else:
            x = nn.BatchNorm()(x=x, use_running_average=not train)
        return nn.Dense(1)(nn.tanh(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode_argument", "covariance"),
    [("constructor", "full"), ("positional", "kronecker"), ("keyword", "full")],
)
def test_linen_batch_norm_variance_matches_in_training_and_inference(mode_argument, covariance):
    network = BatchNormNetwork(mode_argument)
    tx = quadratics.make_auto_ivon(120, 120, covariance=covariance, linearized=True)

    def apply_fn(params, stats, train=True):
        variables = {"params": params, "batch_stats": stats}
        outputs, mutated_variables = network.apply(variables, INPUTS, train, mutable="batch_stats")
        return outputs, jax.lax.stop_gradient(mutated_variables["batch_stats"])

    grad_fn = bo.linearized_value_and_grad(
        apply_fn, lambda f, _: (regression_loss(f[0]), f[1]), has_aux=True
    )

    def train_step(carry, key):
        params, stats, state = carry
        (_, stats), grads, state = grad_fn(key, state, params, stats)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), stats, state

    initial_variables = jax.jit(network.init, static_argnums=2)(KEY, INPUTS, True)
    carry = (
        initial_variables["params"],
        initial_variables["batch_stats"],
        tx.init(initial_variables["params"]),
    )
    params, stats, state = helpers.scan_steps(train_step, carry, 2000)
    posterior = bo.Posterior.from_state(state, params)
    assert_variance_matches_in_both_modes(posterior, lambda p, train: apply_fn(p, stats, train)[0])


@pytest.mark.parametrize("covariance", [mark_slow("full"), mark_slow("kronecker")])
def test_nnx_batch_norm_variance_matches_in_training_and_inference(covariance):
    rngs = nnx.Rngs(1)
    tx = quadratics.make_auto_ivon(120, 120, covariance=covariance, linearized=True)
    hidden_layers = nnx.Linear(3, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs), nnx.tanh
    network = nnx.Sequential(*hidden_layers, nnx.Linear(5, 1, rngs=rngs))
    grad_fn = bo.nnx.linearized_value_and_grad(lambda network: network(INPUTS), regression_loss)
    graphdef, initial_carry = nnx.split((nnx.Optimizer(network, tx, wrt=nnx.Param), network))

    def train_step(carry, key):
        optimizer, network = nnx.merge(graphdef, carry)
        optimizer.update(network, grad_fn(key, optimizer, network)[1])
        return nnx.state((optimizer, network))

    optimizer, network = nnx.merge(graphdef, helpers.scan_steps(train_step, initial_carry, 2000))

    def apply_fn(params, train):
        network_copy = bo.nnx.with_params(network, params)
        network_copy.train() if train else network_copy.eval()
        return network_copy(INPUTS)

    assert type(network.layers[1]) is nnx.BatchNorm
    assert_variance_matches_in_both_modes(
        bo.Posterior.from_state(*bo.nnx.unpack(optimizer, network)), apply_fn
    )


def assert_batch_norm_raises(apply_fn, params):
    state = quadratics.make_auto_ivon(linearized=True).init(params)
    with pytest.raises(ValueError, match="cannot be switched to its running statistics"):
        jax.eval_shape(bo.linearized_value_and_grad(apply_fn, regression_loss), KEY, state, params)


@pytest.mark.parametrize("is_cached", [False, True])
def test_batch_norm_inside_an_inner_jit_raises(is_cached):
    network = BatchNormNetwork("constructor")
    variables = jax.jit(network.init, static_argnums=2)(KEY, INPUTS, True)
    apply_fn = jax.jit(
        lambda p: network.apply(variables | {"params": p}, INPUTS, True, mutable=True)[0]
    )
    if is_cached:
        apply_fn(variables["params"])
    assert_batch_norm_raises(apply_fn, variables["params"])


def test_equinox_batch_norm_raises_only_in_training_mode():
    layer, initial_statistics = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")

    def apply_fn(weights, inference=False):
        statistics = jax.tree.map(jnp.array, initial_statistics)  # A `State` is single-use.
        normalize = jax.vmap(
            lambda x: layer(x, statistics, inference=inference)[0], axis_name="batch"
        )
        return normalize(INPUTS * weights[None]).sum(1, keepdims=True)

    assert_batch_norm_raises(apply_fn, jnp.ones(3))
    grad_fn = bo.linearized_value_and_grad(lambda weights: apply_fn(weights, True), regression_loss)
    state = quadratics.make_auto_ivon(linearized=True).init(jnp.ones(3))
    assert jax.eval_shape(grad_fn, KEY, state, jnp.ones(3))[1].shape == (3,)


def test_subclass_of_nnx_batch_norm_equals_the_base_class():
    class Subclass(nnx.BatchNorm):
        def __call__(self, x):
            return super().__call__(x)

    def compute_hessian(layer_type):
        rngs = nnx.Rngs(1)
        network = nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), layer_type(1, rngs=rngs))
        optimizer = nnx.Optimizer(
            network, quadratics.make_auto_ivon(linearized=True), wrt=nnx.Param
        )
        bo.nnx.linearized_value_and_grad(lambda network: network(INPUTS), regression_loss)(
            KEY, optimizer, network
        )
        return jax.tree.leaves(bo.nnx.unpack(optimizer, network)[0][0].hess)

    chex.assert_trees_all_close(compute_hessian(Subclass), compute_hessian(nnx.BatchNorm))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "covariance"),
    [(nn.tanh, "kronecker"), (nn.gelu, "kronecker"), (nn.relu, "diagonal")],
)
def test_learned_noise_in_a_wide_network_neither_diverges_nor_collapses(activation, covariance):
    rng, network = np.random.default_rng(3), nn.Sequential([nn.Dense(256), activation, nn.Dense(1)])
    x = jnp.asarray(rng.normal(size=(400, 5)), jnp.float32)
    y = jnp.cos(x[:, 0]) + 2 * x[:, 1] + 0.5 * np.float32(rng.normal(size=400))

    def sample_indices(key):
        return jax.random.randint(key, (64,), 0, 400)

    grad_fn = bo.linearized_value_and_grad(
        lambda p, key: (
            network.apply(p["net"], x[sample_indices(key)])[:, 0],
            jnp.exp(p["log_noise"]),
        ),
        lambda outputs, key: (
            -bo.likelihoods.Gaussian().log_prob(outputs, y[sample_indices(key)]).mean()
        ),
    )
    tx = quadratics.make_auto_ivon(400, 64, 12_000, covariance=covariance, linearized=True)
    params, _ = quadratics.fit_params(
        tx, grad_fn, 12_000, {"net": network.init(KEY, x), "log_noise": 0.0 * y[0]}
    )
    assert 0.33 < np.exp(params["log_noise"]) < 0.9
