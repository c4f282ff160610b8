"""Training and prediction with Linen, NNX and Equinox."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY

X, Y = load_digits(return_X_y=True)
X, X_TEST, Y, Y_TEST = X[::2] / 16, X[1::2] / 16, Y[::2], Y[1::2]
STEP_COUNT = 400


def make_optimizer(optimizer_name):
    if optimizer_name == "vsgd":
        return bo.vsgd(0.02)
    options = {"num_steps": STEP_COUNT, "temperature": 0.1, "covariance": optimizer_name}
    return bo.auto_ivon(1.0, dataset_size=len(Y), batch_size=64, **options)


def sample_batch(key):
    indices = jax.random.randint(jax.random.fold_in(key, 1), (64,), 0, len(Y))
    return jnp.asarray(X)[indices], jnp.asarray(Y)[indices]


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def train_with_linen(optimizer_name):
    model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
    make_grad_fn = (
        helpers.plain_value_and_grad if optimizer_name == "vsgd" else bo.sampled_value_and_grad
    )
    grad_fn = make_grad_fn(lambda params, x, y: cross_entropy(model.apply(params, x), y))
    params, state = helpers.run_training(
        make_optimizer(optimizer_name),
        lambda key, *args: grad_fn(key, *args, *sample_batch(key)),
        model.init(KEY, X),
        STEP_COUNT,
    )
    return state, params, model.apply


def train_with_nnx(optimizer_name):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs))
    optimizer = nnx.Optimizer(model, make_optimizer(optimizer_name), wrt=nnx.Param)
    chex.clear_trace_counter()

    def loss_fn(model, x, y):
        return cross_entropy(model(x), y)

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def train_step(key, optimizer, model):
        if optimizer_name == "vsgd":
            grads = nnx.grad(loss_fn)(model, *sample_batch(key))
        else:
            _, grads = bo.nnx.sampled_value_and_grad(loss_fn)(
                key, optimizer, model, *sample_batch(key)
            )
        optimizer.update(model, grads)

    for key in jax.random.split(KEY, STEP_COUNT):
        train_step(key, optimizer, model)
    return *bo.nnx.unpack(optimizer, model), lambda p, x: bo.nnx.with_params(model, p)(x)


def train_with_equinox(optimizer_name):
    # The model itself is the parameter pytree, including its function and Python scalar leaves.
    layers = eqx.nn.MLP(64, 10, 32, 1, key=KEY), eqx.nn.Dropout(0.0), eqx.nn.Lambda(jnp.positive)
    model, tx = eqx.nn.Sequential(layers), make_optimizer(optimizer_name)
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    def loss_fn(model, x, y):
        return cross_entropy(jax.vmap(model)(x), y)

    @eqx.filter_jit
    def train_step(key, state, model):
        if optimizer_name == "vsgd":
            grads = eqx.filter_grad(loss_fn)(model, *sample_batch(key))
        else:
            _, grads, state = bo.sampled_value_and_grad(loss_fn)(
                key, state, model, *sample_batch(key)
            )
        updates, state = tx.update(grads, state, model)
        return state, eqx.apply_updates(model, updates)

    for key in jax.random.split(KEY, STEP_COUNT):
        state, model = train_step(key, state, model)
    return state, model, lambda model, x: jax.vmap(model)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train_fn", "optimizer_name"),
    [
        *[
            (train_fn, "vsgd")
            for train_fn in (train_with_linen, train_with_nnx, train_with_equinox)
        ],
        (train_with_linen, "diagonal"),
        (train_with_nnx, "diagonal"),
        (train_with_equinox, "kronecker"),
    ],
)
def test_same_network_trains_and_predicts(train_fn, optimizer_name):
    state, params, apply_fn = train_fn(optimizer_name)
    assert np.mean(apply_fn(params, X_TEST).argmax(-1) == Y_TEST) > 0.93
    assert (
        len(getattr(bo.summary(state, params), "vsgd" if optimizer_name == "vsgd" else "ivon")) == 4
    )
    if optimizer_name == "vsgd":
        return
    posterior = bo.Posterior.from_state(state, params)
    for linearized in (False, True):
        result = bo.predict_classes(KEY, posterior, apply_fn, X_TEST, linearized=linearized)
        is_misclassified = result.probs.argmax(-1) != Y_TEST
        assert is_misclassified.mean() < 0.07
        scores = result.epistemic
        assert bo.metrics.auroc(scores[~is_misclassified], scores[is_misclassified]) > 0.85


class BatchNormNetwork(nn.Module):
    momentum: float = 0.9

    @nn.compact
    def __call__(self, x, *, fit_statistics, dropout=False):
        for _ in range(2):
            x = nn.BatchNorm(not fit_statistics, momentum=self.momentum)(nn.Dense(32)(x))
            x = nn.Dropout(0.1, deterministic=not dropout)(nn.relu(x))
        return nn.Dense(10)(x)


@pytest.mark.slow
def test_linen_batch_norm_statistics_are_recomputed_for_each_sample():
    model = BatchNormNetwork()
    tx = bo.auto_ivon(1.0, dataset_size=len(Y), batch_size=64, num_steps=1000)
    variables = model.init(KEY, X, fit_statistics=False)

    def loss_fn(params, stats, key, x, y):
        options = {"fit_statistics": True, "dropout": True, "mutable": "batch_stats"}
        logits, stats = model.apply({"params": params, **stats}, x, rngs=key, **options)
        return cross_entropy(logits, y), stats

    def train_step(carry, key):
        params, stats, state = carry
        grad_fn = bo.sampled_value_and_grad(loss_fn, has_aux=True, mc_samples=2, antithetic=True)
        dropout_key = jax.random.fold_in(key, 2)
        (_, stats), grads, state = grad_fn(
            key, state, params, stats, dropout_key, *sample_batch(key)
        )
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), stats, state

    params = variables.pop("params")
    params, stats, state = helpers.scan_steps(
        train_step, (params, variables, tx.init(params)), 1000
    )

    def apply_with_stale_stats(params, x):
        return model.apply({"params": params, **stats}, x, fit_statistics=False)

    def apply_with_recomputed_stats(params, x):
        _, sample_stats = BatchNormNetwork(momentum=0.0).apply(
            {"params": params, **stats}, X[:256], fit_statistics=True, mutable="batch_stats"
        )
        return model.apply({"params": params, **sample_stats}, x, fit_statistics=False)

    posterior = bo.Posterior.from_state(state, params)
    stale_nll, recomputed_nll = (
        bo.metrics.nll(bo.predict_classes(KEY, posterior, apply_fn, X_TEST).probs, Y_TEST)
        for apply_fn in (apply_with_stale_stats, apply_with_recomputed_stats)
    )
    assert recomputed_nll < 0.7 * stale_nll
