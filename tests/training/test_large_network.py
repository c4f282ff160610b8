"""With default arguments, `auto_ivon` trains a network of 100,000 weights as well as AdamW."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from sklearn.datasets import load_digits

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY

DATASET_SIZE, BATCH_SIZE, STEP_COUNT = 50_000, 64, 500
MODEL = nn.Sequential([nn.Dense(320), nn.relu, nn.Dense(256), nn.relu, nn.Dense(10)])


def generate_noisy_digits():
    """Yields the training and held-out sets: noisy copies of the even and the odd images."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    for first_index, row_count in enumerate((DATASET_SIZE, 2000)):
        indices = rng.choice(np.arange(first_index, len(y), 2), row_count)
        yield np.float32(x[indices] / 16 + 0.3 * rng.normal(size=(row_count, 64))), y[indices]


def loss_fn(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(params, x), y).mean()


def compute_losses(tx, grad_fn, params, train_set, held_out_set):
    """Returns the training loss of each step, and the final held-out loss."""

    @jax.jit
    def train_and_evaluate(params, train_set, held_out_set):
        def train_step(carry, key):
            params, state = carry
            indices = jax.random.randint(key, (BATCH_SIZE,), 0, DATASET_SIZE)
            value, grads, state = grad_fn(key, state, params, *(x[indices] for x in train_set))
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), value

        keys = jax.random.split(KEY, STEP_COUNT)
        (params, _), train_losses = jax.lax.scan(train_step, (params, tx.init(params)), keys)
        return train_losses, loss_fn(params, *held_out_set)

    return jax.device_get(train_and_evaluate(params, train_set, held_out_set))


@pytest.mark.slow
def test_short_run_matches_adamw_and_never_diverges():
    params, datasets = jax.jit(MODEL.init)(KEY, jnp.zeros(64)), list(generate_noisy_digits())
    assert optax.tree.size(params) > 100_000
    adamw = optax.adamw(
        optax.warmup_cosine_decay_schedule(0, 3e-3, 25, STEP_COUNT), weight_decay=0.1
    )
    _, adamw_loss = compute_losses(adamw, helpers.plain_value_and_grad(loss_fn), params, *datasets)
    tx = bo.auto_ivon(0.1, dataset_size=DATASET_SIZE, batch_size=BATCH_SIZE, num_steps=STEP_COUNT)
    train_losses, held_out_loss = compute_losses(
        tx, bo.sampled_value_and_grad(loss_fn), params, *datasets
    )
    assert held_out_loss < adamw_loss + 0.04 < 0.4
    assert train_losses[STEP_COUNT // 5 :].max() < np.log(10) / 2
