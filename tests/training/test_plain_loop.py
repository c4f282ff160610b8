"""`sample_params`, `jax.grad` and `update` train, with no `update_hessian` call."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import bayesopt_optax as bo
from tests.helpers import KEY, mark_slow

ROW_COUNT, BATCH_SIZE, STEP_COUNT = 1500, 48, 2000
RNG = np.random.default_rng(3)
INDEPENDENT_X = RNG.normal(size=(ROW_COUNT, 5)) * [0.5, 1, 2, 1, 3]
CORRELATED_X = INDEPENDENT_X + 4 * INDEPENDENT_X[:, :1]
WEIGHTS, NOISE = RNG.normal(size=5), RNG.normal(size=ROW_COUNT)


def make_regression(x=INDEPENDENT_X, noise_std=0.5, scale=1.0, prior_precision=1.0):
    """Returns `loss_fn(weights, rows)`, and the exact posterior's mean and precision."""
    y = x @ (scale * WEIGHTS) + noise_std * NOISE
    precision = x.T @ x / noise_std**2 + np.dot(prior_precision, np.eye(5))
    inputs, targets = jnp.asarray(x), jnp.asarray(y)

    def loss_fn(weights, indices):
        return optax.l2_loss(inputs[indices] @ weights, targets[indices]).mean() / noise_std**2

    return loss_fn, np.linalg.solve(precision, x.T @ y / noise_std**2), precision


def make_optimizer(**options):
    sizes = {"dataset_size": ROW_COUNT, "batch_size": BATCH_SIZE, "num_steps": STEP_COUNT}
    return bo.auto_ivon(0.1, **sizes | options)


def sample_batches(step_count=STEP_COUNT, batch_size=BATCH_SIZE):
    return jax.random.randint(KEY, (step_count, batch_size), 0, ROW_COUNT)


def run_plain_loop(tx, loss_fn, batches=None, is_sampled=True):
    def train_step(state, indices):
        weights = bo.sample_params(KEY, state.opt_state, state.params)
        grads = jax.grad(loss_fn)(weights["w"] if is_sampled else state.params["w"], indices)
        return state.apply_gradients(grads={"w": grads}), None

    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(5)}, tx=tx)
    state, _ = jax.lax.scan(train_step, state, sample_batches() if batches is None else batches)
    return state.opt_state, state.params


def assert_matches_posterior(state, params, mean, std):
    np.testing.assert_allclose(bo.posterior_std(state, params)["w"], std, rtol=0.15)
    assert np.sqrt(np.mean(((params["w"] - mean) / std) ** 2)) < 1


@pytest.mark.parametrize(
    ("noise_std", "scale", "is_sampled"),
    [(0.5, 1, True), (0.5, 1, False), mark_slow(0.01, 1, True), mark_slow(1, 10, True)],
    ids=["sampled", "at the mean", "low noise", "distant optimum"],
)
def test_diagonal_posterior_matches_exact(noise_std, scale, is_sampled):
    loss_fn, mean, precision = make_regression(noise_std=noise_std, scale=scale)
    state, params = run_plain_loop(make_optimizer(), loss_fn, is_sampled=is_sampled)
    assert_matches_posterior(state, params, mean, np.diag(precision) ** -0.5)
    report = bo.summary(state, params)
    assert report.trusted
    assert report.uses_squared_gradients
    assert "squared gradients" in str(report)


def test_kronecker_posterior_has_the_correlations():
    loss_fn, mean, precision = make_regression(CORRELATED_X)
    std = np.diag(np.linalg.inv(precision)) ** 0.5
    assert (std * np.diag(precision) ** 0.5).max() > 2
    assert_matches_posterior(
        *run_plain_loop(make_optimizer(covariance="kronecker"), loss_fn), mean, std
    )


def test_full_batches_learn_from_the_sampling_noise():
    loss_fn, mean, precision = make_regression()
    tx = make_optimizer(batch_size=ROW_COUNT)
    state, params = run_plain_loop(tx, lambda weights, _: loss_fn(weights, slice(None)))
    assert_matches_posterior(state, params, mean, np.diag(precision) ** -0.5)
    at_mean = run_plain_loop(tx, lambda weights, _: loss_fn(weights, slice(None)), is_sampled=False)
    np.testing.assert_allclose(at_mean[1]["w"], mean, atol=1e-3)


def test_microbatches_in_a_chain_are_equivalent_to_one_batch():
    loss_fn, mean, precision = make_regression()
    tx = optax.MultiSteps(optax.chain(optax.zero_nans(), make_optimizer()), 3)
    state, params = run_plain_loop(tx, loss_fn, sample_batches(3 * STEP_COUNT, BATCH_SIZE // 3))
    assert_matches_posterior(state, params, mean, np.diag(precision) ** -0.5)


@pytest.mark.parametrize("covariance", [mark_slow("diagonal"), "kronecker"])
def test_previous_posterior_as_prior_adds_its_precision(covariance):
    first_loss_fn, _, first_precision = make_regression(CORRELATED_X)
    first_posterior = bo.Posterior.from_state(
        *run_plain_loop(make_optimizer(covariance=covariance), first_loss_fn)
    )
    loss_fn, _, precision = make_regression(prior_precision=first_precision)
    state, params = run_plain_loop(
        make_optimizer(covariance=covariance, prior=first_posterior.as_prior()), loss_fn
    )
    variance = 1 / precision if covariance == "diagonal" else np.linalg.inv(precision)
    np.testing.assert_allclose(bo.posterior_std(state, params)["w"], np.diag(variance) ** 0.5, 0.15)


def test_nnx_optimizer_trains():
    loss_fn, mean, precision = make_regression()
    model = nnx.Linear(5, 1, use_bias=False, rngs=nnx.Rngs(0))
    graphdef, initial_carry = nnx.split(
        (nnx.Optimizer(model, make_optimizer(), wrt=nnx.Param), model)
    )

    def train_step(carry, indices):
        optimizer, model = nnx.merge(graphdef, carry)
        sample = bo.nnx.sample_model(KEY, optimizer, model)
        optimizer.update(model, nnx.grad(lambda m: loss_fn(m.kernel[:, 0], indices))(sample))
        return nnx.state((optimizer, model)), None

    optimizer, model = nnx.merge(
        graphdef, jax.lax.scan(train_step, initial_carry, sample_batches())[0]
    )
    std = bo.posterior_std(*bo.nnx.unpack(optimizer, model))["kernel"][:, 0]
    np.testing.assert_allclose(std, np.diag(precision) ** -0.5, rtol=0.15)
    np.testing.assert_allclose(model.kernel[:, 0], mean, atol=2 * std.max())


@pytest.mark.parametrize("b2", [None, 0.9])
def test_ivon_with_gradsq_equals_the_loop_with_update_hessian(b2):
    tx, params = bo.ivon(0.1, 100, b2=b2, hess_approx="gradsq"), jnp.ones(3)
    plain_state = explicit_state = tx.init(params)
    for grads in jax.random.normal(KEY, (3, 3)):
        explicit_state = bo.update_hessian(grads, explicit_state, params, sample=2 * params)
        expected, explicit_state = tx.update(grads, explicit_state, params)
        actual, plain_state = tx.update(grads, plain_state, params)
        chex.assert_trees_all_close(
            (actual, plain_state[0].hess), (expected, explicit_state[0].hess)
        )


@pytest.mark.parametrize("options", [{"covariance": "full"}, {"linearized": True}], ids=str)
def test_unsupported_options_raise_unless_the_order_check_is_off(options):
    tx, params = make_optimizer(**options), jnp.zeros(5)
    with pytest.raises(ValueError, match=r"no `update_hessian`.*diagonal and Kronecker"):
        tx.update(params, tx.init(params), params)
    loss_fn, mean, _ = make_regression()
    _, params = run_plain_loop(make_optimizer(**options, check_order=False), loss_fn)
    np.testing.assert_allclose(params["w"], mean, atol=0.05)


def test_occasional_update_hessian_calls_keep_their_estimate():
    tx, params = make_optimizer(check_order=False), jnp.ones(5)
    _, grads, state = bo.sampled_value_and_grad(jnp.sum)(KEY, tx.init(params), params)
    expected = state[0].hess
    for _ in range(2):
        _, state = tx.update(grads, state, params)
    chex.assert_trees_all_equal(state[0].hess, expected)
