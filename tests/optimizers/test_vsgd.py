"""VSGD converges independently of the scale of the loss."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY, mark_slow


def compute_digits_test_losses(tx, loss_scales, last_layer_scale):
    x, y = map(jnp.asarray, load_digits(return_X_y=True))
    rng = np.random.default_rng(0)
    initial_params = [rng.normal(size=(64, 32)) / 8, last_layer_scale * rng.normal(size=(32, 10))]

    def loss_fn(params, indices):
        logits = jax.nn.relu(x[indices] / 16 @ params[0]) @ params[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[indices]).mean()

    def compute_test_loss(loss_scale):
        def grad_fn(key, state, params):
            indices = 2 * jax.random.randint(key, (64,), 0, len(y) // 2)
            return None, jax.grad(lambda p: loss_scale * loss_fn(p, indices))(params), state

        params, _ = helpers.run_training(
            tx, grad_fn, list(map(jnp.asarray, initial_params)), step_count=600
        )
        return loss_fn(params, jnp.arange(1, len(y), 2))

    return jax.jit(jax.vmap(compute_test_loss))(jnp.array(loss_scales))


@pytest.mark.parametrize("last_layer_scale", [0.2, mark_slow(0.0)])
def test_default_trains_equally_well_at_any_loss_scale(last_layer_scale):
    losses = compute_digits_test_losses(
        bo.vsgd(0.01), [1e-12, 1e-6, 1e-3, 1, 10, 1e3, 1e6], last_layer_scale
    )
    assert losses.max() < 0.25
    assert losses.max() < 1.25 * losses.min()


def test_fixed_init_variance_fails_at_a_large_loss_scale():
    unit_scale_loss, large_scale_loss = compute_digits_test_losses(
        bo.vsgd(0.01, init_variance=2e-4), [1, 1e6], 0.2
    )
    assert large_scale_loss > 2 * unit_scale_loss


@pytest.mark.parametrize(
    ("loss_fn", "initial_params", "optimum"),
    [
        (lambda p: jnp.sum((p - jnp.array([1, -1, 1])) ** 2), [-1.0, 10.0, 1.0], [1, -1, 1]),
        (lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2, [0.0, 0.0], [1, 1]),
        (lambda p: jnp.sum((p - 3) ** 2), np.zeros((2, 2)), np.full((2, 2), 3)),
    ],
)
def test_vsgd_converges_to_the_optimum(loss_fn, initial_params, optimum):
    grad_fn = helpers.plain_value_and_grad(loss_fn)
    params, _ = helpers.run_training(
        bo.vsgd(0.01), grad_fn, jnp.array(initial_params), step_count=30_000
    )
    np.testing.assert_allclose(params, optimum, atol=3e-2)


def test_mean_is_closer_to_the_true_gradient_than_the_noisy_gradients():
    tx, noisy_grads = bo.scale_by_vsgd(), 1 + jax.random.normal(KEY, (500, 1000))
    state, _ = jax.lax.scan(
        lambda s, g: tx.update(g, s)[::-1], tx.init(noisy_grads[0]), noisy_grads
    )
    assert jnp.mean((state.mean - 1) ** 2) < jnp.mean((noisy_grads - 1) ** 2) / 3


@pytest.mark.parametrize("mask", [{"a": True, "b": False}, lambda p: {"a": True, "b": False}])
@pytest.mark.parametrize("decay", [0.5, optax.constant_schedule(0.5)])
def test_weight_decay_is_decoupled_and_masked(mask, decay):
    tx, params = bo.vsgd(0.1, weight_decay=decay, mask=mask), {"a": jnp.ones(2), "b": jnp.ones(2)}
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    chex.assert_trees_all_close(updates, {"a": jnp.full(2, -0.05), "b": jnp.zeros(2)})
