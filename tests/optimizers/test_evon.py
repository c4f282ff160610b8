"""EVON against a NumPy reference implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY, mark_slow

STEP_COUNT, SHAPE = 25, (3, 4)


def run_reference_evon(
    means, grads, samples, learning_rate, ess, b1, b2, b3, delta, refresh_every, hess_clip
):
    """Returns the update of each step, and the final marginal variances."""
    left_moment, right_moment = (1 - b3) * grads[0] @ grads[0].T, (1 - b3) * grads[0].T @ grads[0]
    left_basis, right_basis = (
        np.linalg.eigh(moment)[1][:, ::-1] for moment in (left_moment, right_moment)
    )
    hessian, basis_momentum, updates = np.ones(SHAPE), np.zeros(SHAPE), [np.zeros(SHAPE)]
    for t, (mean, grad, sample) in enumerate(
        zip(means[1:], grads[1:], samples[1:], strict=True), start=1
    ):
        hessian_estimate = (
            (left_basis.T @ grad @ right_basis)
            * (left_basis.T @ (sample - mean) @ right_basis)
            * ess
            * (hessian + delta)
        )
        hessian_estimate = np.clip(
            hessian_estimate, -hess_clip * np.abs(hessian), hess_clip * np.abs(hessian)
        )
        hessian = (
            b2 * hessian
            + (1 - b2) * hessian_estimate
            + (1 - b2) ** 2 * (hessian - hessian_estimate) ** 2 / (2 * (hessian + delta))
        )
        basis_momentum = b1 * basis_momentum + (1 - b1) * left_basis.T @ grad @ right_basis
        direction = (basis_momentum / (1 - b1**t) + delta * left_basis.T @ mean @ right_basis) / (
            hessian + delta
        )
        updates.append(-learning_rate * left_basis @ direction @ right_basis.T)
        left_moment = b3 * left_moment + (1 - b3) * grad @ grad.T
        right_moment = b3 * right_moment + (1 - b3) * grad.T @ grad
        if t % refresh_every == 0:
            momentum = left_basis @ basis_momentum @ right_basis.T
            left_basis = np.linalg.qr(left_moment @ left_basis)[0]
            right_basis = np.linalg.qr(right_moment @ right_basis)[0]
            basis_momentum = left_basis.T @ momentum @ right_basis
    return np.array(updates), left_basis**2 @ (1 / (ess * (hessian + delta))) @ (right_basis**2).T


@jax.jit
def replay_evon(
    means, grads, samples, learning_rate, ess, b1, b2, b3, delta, refresh_every, hess_clip
):
    options = {
        "weight_decay": delta,
        "refresh_every": refresh_every,
        "hess_clip": hess_clip,
        "whiten": False,
    }
    tx = bo.evon(learning_rate, ess, b1=b1, b2=b2, b3=b3, **options)

    def replay_step(state, inputs):
        mean, grad, sample = inputs
        return tx.update(grad, bo.update_hessian(grad, state, mean, sample=sample), mean)[::-1]

    state, updates = jax.lax.scan(replay_step, tx.init(means[0]), (means, grads, samples))
    return updates, bo.posterior_std(state, means[0]) ** 2


@settings(max_examples=30)
@given(
    st.integers(0, 999),
    st.tuples(
        st.floats(1e-3, 1),
        st.floats(1, 300),
        st.floats(0, 0.99),
        st.floats(0.9, 1),
        st.floats(0.5, 0.99),
        st.floats(0, 0.1),
        st.integers(1, 10),
        st.sampled_from([np.inf, 2.0]),
    ),
)
@jax.enable_x64(True)
def test_evon_matches_the_reference_implementation(seed, hyperparams):
    means, grads, noise = np.random.default_rng(seed).normal(size=(3, STEP_COUNT, *SHAPE))
    inputs = means, grads, means + 0.05 * noise
    for actual, expected in zip(
        replay_evon(*inputs, *hyperparams), run_reference_evon(*inputs, *hyperparams), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-10)


def compute_first_nonzero_update(grads):
    tx = bo.scale_by_evon(100, weight_decay=0, check_order=False)
    update = jax.jit(tx.update)
    return np.asarray(update(grads, update(grads, tx.init(grads), grads)[1], grads)[0])


@pytest.mark.parametrize("shape", [(6, 20), mark_slow((20, 6))])
def test_whitening_preserves_singular_vectors_and_equalizes_singular_values(shape):
    grads = np.asarray(jax.random.normal(KEY, shape))
    left_vectors, _, right_vectors = np.linalg.svd(grads, full_matrices=False)
    projected_update = left_vectors.T @ compute_first_nonzero_update(grads) @ right_vectors.T
    np.testing.assert_allclose(projected_update, np.diag(np.diag(projected_update)), atol=1e-4)
    np.testing.assert_allclose(np.diag(projected_update), 1, atol=0.35)


def test_whitening_scales_a_vector_to_unit_length():
    np.testing.assert_allclose(
        compute_first_nonzero_update(np.float32([30, -40])), [0.6, -0.8], rtol=1e-6
    )


def test_injected_max_axis_applies_under_a_jitted_update():
    params, loss_fn = jnp.ones((2, 3)), lambda w: jnp.sum(jnp.cosh(w.cumsum(0)))
    injected = optax.inject_hyperparams(bo.evon)(0.01, 100.0, max_axis=2)
    actual, expected = (
        helpers.run_training(tx, bo.sampled_value_and_grad(loss_fn), params, step_count=3)
        for tx in (injected, bo.evon(0.01, 100.0, max_axis=2))
    )
    assert [x.shape for x in jax.tree.leaves(actual[1].inner_state[0].grad_moments)] == [(2, 2)]
    assert loss_fn(actual[0]) < loss_fn(params)
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)
    with pytest.raises(ValueError, match=r"`max_axis` is traced.*static_args"):
        jax.eval_shape(injected.init, params)
