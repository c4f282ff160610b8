"""Separable quadratic losses with minibatch noise and a known posterior, and a training loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bayesopt_optax as bo
from tests import helpers

INITIAL_PARAMS = np.zeros(60, np.float32)


def make_quadratic_loss(curvature=1.0, optimum=1.0, batch_size=None):
    """Returns `loss_fn(w, key)`: the mean negative log-likelihood of a batch sampled with `key`."""

    def loss_fn(w, key):
        noise = (
            jax.random.normal(key, w.shape) / (batch_size * curvature) ** 0.5 if batch_size else 0
        )
        return jnp.sum(curvature * (w - optimum - noise) ** 2) / 2

    return loss_fn


def make_auto_ivon(dataset_size=2000, batch_size=32, num_steps=2000, **options):
    return bo.auto_ivon(
        0.1, dataset_size=dataset_size, batch_size=batch_size, num_steps=num_steps, **options
    )


def make_manual_grad_fn(loss_fn):
    """Returns a `grad_fn` that calls `sample_params` and `update_hessian` explicitly."""

    def grad_fn(key, state, params, *args):
        sample = bo.sample_params(key, state, params)
        value, grads = jax.value_and_grad(loss_fn, allow_int=True)(sample, *args)
        return value, grads, bo.update_hessian(grads, state, params, sample=sample)

    return grad_fn


def fit_params(tx, grad_fn, step_count, params=INITIAL_PARAMS, state=None):
    def train_step(carry, key):
        params, state = carry
        noise_key, batch_key = jax.random.split(key)
        _, grads, state = grad_fn(noise_key, state, params, batch_key)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return helpers.scan_steps(
        train_step, (params, tx.init(params) if state is None else state), step_count
    )


def compute_std_ratio(params, state, precision):
    """Returns the posterior std divided by the exact std, `precision ** -0.5`."""
    return np.asarray(bo.posterior_std(state, params)) * np.sqrt(precision)
