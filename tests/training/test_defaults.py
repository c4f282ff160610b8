"""With default arguments, the posterior std is accurate and the mean converges."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bayesopt_optax as bo
from benchmarks import sweep
from tests import helpers
from tests.helpers import KEY, mark_slow
from tests.quadratics import (
    INITIAL_PARAMS,
    compute_std_ratio,
    fit_params,
    make_auto_ivon,
    make_manual_grad_fn,
    make_quadratic_loss,
)


@pytest.mark.slow
def test_small_sweep_is_within_tolerance_or_untrusted():
    grid = sweep.Grid(
        dataset_sizes=[20_000], batch_sizes=[64], step_counts=[700], curvatures=[1e-6, 1, 1e5]
    )
    cells = list(sweep.run_grid(grid))
    assert sum(cell.is_within_tolerance() for cell in cells) >= 11
    assert all(cell.is_within_tolerance() or not cell.is_trusted for cell in cells)
    # A `summary` that trusts no run would also satisfy the previous assertion.
    assert sum(cell.is_within_tolerance() and cell.is_trusted for cell in cells) >= len(cells) / 2


def test_std_and_mean_are_accurate_at_any_dataset_size_curvature_and_distance():
    dataset_size, curvature, optimum = np.float32(
        [(3e7, 1, 1), (1e6, 3e-7, 0), (500, 1e5, -2), (2000, 1, 80), (40, 1e-3, 5)]
    ).T

    def fit_mean_and_std(dataset_size, curvature, optimum):
        params, state = fit_params(
            make_auto_ivon(dataset_size, num_steps=800),
            bo.sampled_value_and_grad(make_quadratic_loss(curvature, optimum, 32)),
            800,
        )
        return params, bo.posterior_std(state, params)

    mean, std = map(np.asarray, jax.vmap(fit_mean_and_std)(dataset_size, curvature, optimum))
    precision = (dataset_size * curvature + 1)[:, None]
    np.testing.assert_allclose(std * precision**0.5, 1, atol=0.05)
    z_scores = (mean - (dataset_size * curvature * optimum)[:, None] / precision) / std
    # `standard_error` is that of an average of all 800 batches, in posterior stds. The optimizer
    # averages only the last part of the run, so its expected RMS error is 2 standard errors. Over
    # 60 weights, the measured RMS varies between keys by about 0.13, so 2.5 is 4 deviations above.
    standard_error = (dataset_size / 800 / 32) ** 0.5
    assert (np.sqrt(np.mean(z_scores**2, 1)) < np.maximum(1, 2.5 * standard_error)).all()


@pytest.mark.slow
def test_run_may_be_shorter_or_longer_than_num_steps():
    tx = make_auto_ivon(num_steps=50_000)
    params, state = fit_params(tx, bo.sampled_value_and_grad(make_quadratic_loss(4.0)), 400)
    np.testing.assert_allclose(compute_std_ratio(params, state, 8001), 1, atol=0.02)
    tx = make_auto_ivon(num_steps=300)
    params, state = fit_params(tx, bo.sampled_value_and_grad(make_quadratic_loss()), 300)
    params, _ = fit_params(
        tx, bo.sampled_value_and_grad(make_quadratic_loss(optimum=-9.0)), 2000, params, state
    )
    np.testing.assert_allclose(params, -9, atol=0.05)


def test_microbatches_are_equivalent_to_batches():
    def loss_fn(w, key):
        # The curvature is random, so the spread of the std measures how many batches are averaged.
        return jnp.sum(jax.random.exponential(key, w.shape) * (w - 1) ** 2) / 2

    grad_fn = bo.sampled_value_and_grad(loss_fn)
    accumulating_tx = optax.MultiSteps(make_auto_ivon(num_steps=250), 8)
    accumulated_ratio = compute_std_ratio(*fit_params(accumulating_tx, grad_fn, 2000), 2001)
    unaccumulated_ratio = compute_std_ratio(*fit_params(make_auto_ivon(), grad_fn, 2000), 2001)
    assert abs(np.median(accumulated_ratio) - 1) < 0.03
    assert accumulated_ratio.std() < 1.3 * unaccumulated_ratio.std()


@pytest.mark.slow
def test_sparsely_updated_rows_match_the_exact_std():
    row_count = 3000

    def loss_fn(w, key):
        return jnp.mean((w[jax.random.randint(key, (32,), 0, row_count)] - 1) ** 2) / 2

    tx = make_auto_ivon(6 * row_count, num_steps=8000, temperature=1.0)
    params, state = fit_params(tx, bo.sampled_value_and_grad(loss_fn), 8000, jnp.zeros(row_count))
    assert abs(np.median(compute_std_ratio(params, state, 7)) - 1) < 0.1


@pytest.mark.parametrize(
    ("dtype", "dataset_size"),
    [(jnp.bfloat16, 1e9), mark_slow(jnp.bfloat16, 3e3), mark_slow(jnp.float16, 1e9)],
)
def test_half_precision_compute_with_a_std_below_or_near_its_rounding_step(dtype, dataset_size):
    optimum = jnp.linspace(-3, 3, len(INITIAL_PARAMS))

    def loss_fn(w, key):
        return jnp.sum((jax.jit(lambda w: w.astype(dtype))(w).astype(float) - optimum) ** 2) / 2

    grad_fn = bo.sampled_value_and_grad(loss_fn)
    params, state = fit_params(make_auto_ivon(dataset_size), grad_fn, 2000)
    np.testing.assert_allclose(compute_std_ratio(params, state, dataset_size), 1, atol=0.1)


def test_std_is_unbiased_with_a_reused_key_and_cyclic_batches():
    loss_scales = jnp.array([0.1, 0.4, 1.0, 2.5])

    def grad_fn(key, state, params, batch_key):
        def loss_fn(w):
            # Adjacent weights are coupled, so repeated sampling noise would bias the estimate.
            return loss_scales[state[0].count % 4] * jnp.sum((w + jnp.roll(w, 1)) ** 2) / 4

        return bo.sampled_value_and_grad(loss_fn)(KEY, state, params)

    std_ratio = compute_std_ratio(*fit_params(make_auto_ivon(), grad_fn, 2000), 2001)
    assert abs(np.median(std_ratio) - 1) < 0.05
    assert np.abs(std_ratio - 1).max() < 0.2


@pytest.mark.parametrize(
    "clip",
    [
        optax.clip_by_global_norm(0.5),
        mark_slow(lambda g: jnp.clip(g, -0.05, 0.05)),
        mark_slow(lambda g: g * jnp.minimum(1, 0.5 / jnp.linalg.norm(g))),
    ],
    ids=["norm", "value", "manual norm"],
)
def test_clipping_bounds_the_gradient_and_preserves_the_std(clip):
    grad_fn = bo.sampled_value_and_grad(make_quadratic_loss(batch_size=32), grad_transform=clip)
    params, state = fit_params(make_auto_ivon(), grad_fn, 2000)
    np.testing.assert_allclose(compute_std_ratio(params, state, 2001), 1, atol=0.02)
    assert jnp.linalg.norm(grad_fn(KEY, state, params + 9, KEY)[1]) <= 0.5001


def test_manual_step_is_unbiased_and_converges():
    dataset_size, curvature, optimum = np.float32([(2000, 1, 1), (2000, 1, 50), (200, 1e3, 1)]).T

    def fit_mean_and_std(dataset_size, curvature, optimum):
        loss_fn = make_quadratic_loss(curvature, optimum, 32)
        params, state = fit_params(
            make_auto_ivon(dataset_size, num_steps=4000, temperature=1.0),
            make_manual_grad_fn(loss_fn),
            4000,
            jnp.zeros(300),
        )
        return params, bo.posterior_std(state, params)

    mean, std = map(np.asarray, jax.vmap(fit_mean_and_std)(dataset_size, curvature, optimum))
    precision = (dataset_size * curvature + 1)[:, None]
    np.testing.assert_allclose(np.median(std * precision**0.5, 1), 1, atol=0.06)
    expected_mean = (dataset_size * curvature * optimum)[:, None] / precision
    assert np.abs((mean - expected_mean) / std).mean() < 1


@pytest.mark.parametrize("curvature", [0.02, mark_slow(30.0)])
def test_ivon_with_default_b2_is_independent_of_hess_init(curvature):
    grad_fn = bo.sampled_value_and_grad(make_quadratic_loss(curvature, batch_size=32))
    params, state = fit_params(bo.ivon(0.01, 500, weight_decay=0), grad_fn, 600)
    np.testing.assert_allclose(compute_std_ratio(params, state, 500 * curvature), 1, atol=0.03)


@pytest.mark.parametrize(
    ("tx", "options", "evaluations_per_step"),
    [
        (make_auto_ivon(), {}, 1.25),
        mark_slow(make_auto_ivon(), {"mc_samples": 1}, 1),
        (make_auto_ivon(), {"antithetic": True}, 2),
        mark_slow(make_auto_ivon(), {"mc_samples": 3}, 3),
        (helpers.make_ivon(), {}, 1),
    ],
)
def test_gradient_evaluations_per_step(tx, options, evaluations_per_step):
    calls = []

    def loss_fn(w, key):
        jax.debug.callback(lambda _: calls.append(1), w)
        return make_quadratic_loss()(w, key)

    jax.block_until_ready(fit_params(tx, bo.sampled_value_and_grad(loss_fn, **options), 40))
    jax.effects_barrier()
    assert len(calls) == 40 * evaluations_per_step


def test_vmapped_runs_evaluate_the_second_gradient_only_on_probe_steps():
    tx, calls = make_auto_ivon(), []

    def loss_fn(w):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.sum(w**2)

    train_step = jax.jit(
        jax.vmap(helpers.make_train_step(tx, bo.sampled_value_and_grad(loss_fn)), (0, None))
    )
    carry = jax.vmap(lambda w: (w, tx.init(w)))(jnp.ones((3, 2)))
    for _ in range(8):
        carry = jax.block_until_ready(train_step(carry, KEY))
    jax.effects_barrier()
    assert len(calls) == 10


def test_loss_that_branches_in_python_works_outside_jit():
    grad_fn = bo.sampled_value_and_grad(lambda w: w.sum() if w[0] > -9 else -w.sum())
    assert (grad_fn(KEY, make_auto_ivon().init(INITIAL_PARAMS), INITIAL_PARAMS)[1] == 1).all()


def test_convolution_step_is_equal_under_jit_and_compiles_to_the_nhwc_layout():
    images, kernel = jax.random.normal(KEY, (2, 3, 6, 6)), jax.random.normal(KEY, (4, 3, 2, 3))

    def loss_fn(kernel):
        return jnp.mean(jax.jit(lambda k: jax.lax.conv(images, k, (2, 1), "SAME"))(kernel) ** 4)

    inputs = KEY, make_auto_ivon().init(kernel), kernel
    compiled = jax.jit(bo.sampled_value_and_grad(loss_fn)).lower(*inputs).compile()
    chex.assert_trees_all_close(
        compiled(*inputs), bo.sampled_value_and_grad(loss_fn)(*inputs), rtol=1e-3, atol=1e-5
    )
    assert set(re.findall(r"dim_labels=([\w>-]+)", compiled.as_text())) == {"b01f_01io->b01f"}


@pytest.mark.parametrize("options", [mark_slow({}), {"mc_samples": 3}], ids=str)
def test_string_in_aux_is_preserved_with_a_compiled_convolution(options):
    images, kernel = jnp.ones((2, 3, 6, 6)), jnp.ones((4, 3, 2, 3))

    def loss_fn(kernel):
        value = jax.lax.conv(images, kernel, (1, 1), "SAME").mean()
        return value, {"mode": "train", "doubled": 2 * value}

    @jax.jit
    def compute_aux_ratio(state):
        grad_fn = bo.sampled_value_and_grad(loss_fn, has_aux=True, **options)
        (value, aux), _, _ = grad_fn(KEY, state, kernel)
        assert aux["mode"] == "train"
        return aux["doubled"] / value

    np.testing.assert_allclose(compute_aux_ratio(make_auto_ivon().init(kernel)), 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("weight_count", "probe_intervals"),
    [(2**14, {0: 4, 1984: 4, 2048: 8, 4096: 16, 10**6: 16}), (100, {4096: 4})],
)
def test_probe_interval_grows_with_the_call_count_for_large_models(weight_count, probe_intervals):
    tx, params, calls = make_auto_ivon(), jnp.zeros(weight_count), []

    def loss_fn(w, key):
        jax.debug.callback(lambda _: calls.append(1), w[0])
        return make_quadratic_loss()(w, key)

    run_64_steps = jax.jit(
        lambda state: fit_params(tx, bo.sampled_value_and_grad(loss_fn), 64, params, state)
    )
    for call_count, probe_interval in probe_intervals.items():
        calls.clear()
        jax.block_until_ready(
            run_64_steps(optax.tree.set(tx.init(params), hess_calls=jnp.int32(call_count)))
        )
        jax.effects_barrier()
        assert len(calls) == 64 + 64 // probe_interval, call_count


def test_grad_transform_receives_the_parameters():
    params, clip = jnp.array([3.0, 4.0]), optax.adaptive_grad_clip(0.1)
    grad_fn = bo.sampled_value_and_grad(lambda w: 10 * w[0], grad_transform=clip)
    _, grads, _ = grad_fn(KEY, make_auto_ivon().init(params), params)
    np.testing.assert_allclose(grads, [0.5, 0], rtol=1e-5)
