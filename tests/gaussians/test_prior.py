"""Priors, posteriors used as priors, and streaming data."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import bayesopt_optax as bo
from bayesopt_optax._optimizers import states
from benchmarks import training
from benchmarks.data import Split
from benchmarks.regressions import Problem
from tests import helpers, quadratics
from tests.gaussians.dense import flatten_tree, make_random_posterior
from tests.helpers import KEY, mark_slow, round_trip_flax

RNG = np.random.default_rng(3)
X = np.float32(RNG.normal(size=(400, 5)) @ (np.eye(5) + 0.5 * RNG.normal(size=(5, 5))))
WEIGHTS, NOISE = RNG.normal(size=5), RNG.normal(size=400)
Y = np.float32(X @ WEIGHTS + NOISE)
# With orthogonal columns in each half, the true posterior is diagonal.
ORTHOGONAL_X = np.concatenate([np.linalg.qr(x)[0] * [3, 9, 14, 20, 30] for x in np.split(X, 2)])


def fit_posterior(x, y, step_count=3000, **options):
    tx = bo.auto_ivon(0.1, dataset_size=len(y), batch_size=128, num_steps=step_count, **options)
    grad_fn = bo.sampled_value_and_grad(Problem(x, y, 1.0).compute_loss)
    examples = Split(jnp.asarray(x), jnp.asarray(y))
    mean, state = training.train_model(KEY, tx, grad_fn, jnp.zeros(5), examples, 128, step_count)
    return bo.Posterior.from_state(state, mean)


@pytest.mark.parametrize(
    ("first_covariance", "second_covariance"),
    [
        *[mark_slow("diagonal", "diagonal"), ("kronecker", "full"), mark_slow("full", "kronecker")],
        *[mark_slow("kronecker", "kronecker"), mark_slow("full", "full")],
        *[mark_slow("diagonal", "kronecker"), mark_slow("diagonal", "full")],
    ],
)
def test_sequential_training_on_two_halves_matches_the_full_data_posterior(
    first_covariance, second_covariance
):
    x = np.float32(ORTHOGONAL_X) if first_covariance == "diagonal" else X
    y = np.float32(x @ WEIGHTS + NOISE)
    expected = Problem(x, y, 1.0).compute_reference_posterior(is_diagonal=False)

    def fit_sequentially(temperature):
        first_posterior = fit_posterior(
            x[:200],
            y[:200],
            covariance=first_covariance,
            temperature=temperature,
            prior_precision=1.0,
        )
        options = {"covariance": second_covariance, "temperature": temperature}
        return fit_posterior(x[200:], y[200:], prior=first_posterior.as_prior(), **options)[:2]

    temperatures = np.float32([[1.0], [0.25]])
    mean, std = map(np.asarray, jax.jit(jax.vmap(fit_sequentially))(temperatures[:, 0]))
    np.testing.assert_allclose(std / expected.std / temperatures**0.5, 1, atol=0.1)
    assert np.abs((mean - expected.mean) / std).max() < 0.3


@pytest.mark.parametrize("prior_covariance", ["kronecker", mark_slow("full")])
def test_diagonal_run_with_a_correlated_prior_finds_the_mean_field_optimum(prior_covariance):
    posterior, covariance = make_random_posterior(prior_covariance, np.float32(WEIGHTS + 0.3))
    x, y, prior_precision = X[:10], Y[:10], np.linalg.inv(covariance)
    precision = x.T @ x + prior_precision
    mean = np.linalg.solve(precision, x.T @ y + prior_precision @ posterior.mean)
    actual = fit_posterior(x, y, prior=posterior.as_prior())
    np.testing.assert_allclose(actual.std, np.diag(precision) ** -0.5, rtol=0.1)
    assert np.abs((actual.mean - mean) / actual.std).max() < 0.3


def test_long_sequence_of_kronecker_priors_does_not_underestimate_the_std():
    rng = np.random.default_rng(8)
    x = np.float32(4 * rng.normal(size=(30, 40, 2)) @ rng.normal(size=(2, 5)))
    x += 0.2 * rng.normal(size=x.shape)
    y = np.float32(x @ WEIGHTS + rng.normal(size=(30, 40)))

    def update_prior(prior, chunk):
        posterior = fit_posterior(*chunk, 1000, covariance="kronecker", prior=prior)
        return posterior.as_prior(), posterior[:2]

    template = make_random_posterior("kronecker", np.zeros(5, np.float32))[0]
    unit_variance_block = template.covariance_factors[0]._replace(widths=np.ones(5, np.float32))
    initial_prior = template._replace(covariance_factors=(unit_variance_block,)).as_prior()
    means, stds = jax.lax.scan(update_prior, initial_prior, (x, y))[1]
    for chunk_count in (3, 30):
        expected = Problem(
            x[:chunk_count].reshape(-1, 5), y[:chunk_count].ravel(), 1.0
        ).compute_reference_posterior(is_diagonal=False)
        np.testing.assert_allclose(stds[chunk_count - 1], expected.std, rtol=0.15)
        assert np.abs((means[chunk_count - 1] - expected.mean) / expected.std).max() < 1


def make_layer_params(input_size, output_size):
    shapes = {"bias": output_size, "kernel": (input_size, output_size)}
    return {
        name: np.float32(np.random.default_rng(1).normal(size=shape))
        for name, shape in shapes.items()
    }


OLD_PARAMS = {"body": make_layer_params(2, 3), "head": make_layer_params(3, 2)}
# Each entry has the new parameters, the flat indices of the shared weights in them, and the indices
# of the same weights among the 17 in `OLD_PARAMS`.
MODEL_CHANGES = {
    "a new head": (OLD_PARAMS | {"head": make_layer_params(3, 4)}, range(9), range(9)),
    "new leaves": (OLD_PARAMS | {"adapter": make_layer_params(2, 1)}, range(3, 20), range(17)),
    "dropped leaves": ({"head": OLD_PARAMS["head"]}, range(8), range(9, 17)),
    "no shared leaves": ({"other": make_layer_params(2, 2)}, [], []),
    "a head with new inputs": (
        OLD_PARAMS | {"head": make_layer_params(4, 2)},
        range(11),
        range(11),
    ),
}


@pytest.mark.parametrize("covariance_type", [mark_slow("diagonal"), "kronecker", "full"])
@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_prior_for_a_changed_model_is_the_exact_marginal(covariance_type, change):
    posterior, covariance = make_random_posterior(covariance_type, OLD_PARAMS, 2, 0.5)
    new_params, new_indices, old_indices = MODEL_CHANGES[change]
    if (covariance_type, change) == ("kronecker", "a head with new inputs"):
        # If only part of a layer is shared, only its marginal variances are kept.
        covariance[9, 10] = covariance[10, 9] = 0
    weight_count = len(flatten_tree(new_params))
    new_indices = list(new_indices)
    old_indices = list(old_indices)
    mean, precision = np.zeros(weight_count), 3 * np.eye(weight_count)
    mean[new_indices] = flatten_tree(OLD_PARAMS)[old_indices]
    precision[np.ix_(new_indices, new_indices)] = 0.5 * np.linalg.inv(
        covariance[np.ix_(old_indices, old_indices)]
    )

    @jax.jit
    def compute_gradient_and_hessian(posterior):
        prior = posterior.as_prior(like=new_params, otherwise=3.0)
        tx = quadratics.make_auto_ivon(1, covariance=covariance_type, prior=prior)
        negative_log_prior = states.get_prior(tx.init(new_params)[0])
        flat_params, unravel = ravel_pytree(jax.tree.leaves(new_params))

        def compute_gradient(w):
            return ravel_pytree(negative_log_prior.compute_gradient(unravel(w)))[0]

        return compute_gradient(0 * flat_params), jax.jacfwd(compute_gradient)(flat_params)

    gradient, hessian = compute_gradient_and_hessian(posterior)
    np.testing.assert_allclose(hessian, precision, rtol=1e-3, atol=2e-3)
    np.testing.assert_allclose(gradient, -precision @ mean, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("covariance_type", [mark_slow("kronecker"), mark_slow("full")])
def test_training_with_a_new_head_preserves_the_posterior_of_the_body(covariance_type):
    posterior, covariance = make_random_posterior(covariance_type, OLD_PARAMS, 3)
    new_params = MODEL_CHANGES["a new head"][0]
    tx = quadratics.make_auto_ivon(
        100, 100, 1500, covariance=covariance_type, prior=posterior.as_prior(new_params, 4.0)
    )
    grad_fn = bo.sampled_value_and_grad(lambda p, _: 0.06 * jnp.sum((p["head"]["bias"] - 1) ** 2))
    params, state = quadratics.fit_params(
        tx, grad_fn, 1500, jax.tree.map(np.zeros_like, new_params)
    )
    std = np.r_[np.diag(covariance)[:9] ** 0.5, [0.25] * 4, [0.5] * 12]
    mean = np.r_[flatten_tree(OLD_PARAMS["body"]), [0.75] * 4, [0] * 12]
    np.testing.assert_allclose(flatten_tree(bo.posterior_std(state, params)), std, rtol=0.05)
    assert np.abs((flatten_tree(params) - mean) / std).max() < 0.3


def test_zero_std_weights_keep_their_mean_and_get_the_otherwise_precision():
    posterior = bo.Posterior(
        {"a": jnp.ones(2), "b": jnp.ones(1)}, {"a": jnp.array([0, 0.5]), "b": 0}
    )
    prior = posterior.as_prior(like=posterior.mean, otherwise=9.0)
    np.testing.assert_allclose(
        [flatten_tree(prior.mean), flatten_tree(prior.precision)], [[1, 1, 1], [9, 4, 9]]
    )


def test_as_prior_removes_the_temperature_also_after_a_restore():
    tx, params = quadratics.make_auto_ivon(100, temperature=0.25, prior_precision=1.0), jnp.ones(3)
    posterior = bo.Posterior.from_state(tx.init(params), params)
    np.testing.assert_allclose(posterior.as_prior().precision, 11, rtol=1e-5)
    for source in (posterior, round_trip_flax(posterior, bo.Posterior(params, params), None)):
        state = quadratics.make_auto_ivon(100, temperature=0.25, prior=source.as_prior()).init(
            params
        )
        np.testing.assert_allclose(bo.posterior_std(state, params), (21 / 0.25) ** -0.5, rtol=1e-5)


def test_prior_accepts_a_scalar_or_an_array_per_leaf_in_a_wrapped_optimizer():
    precision = {"a": np.linspace(0, 900, 96).reshape(8, 12), "b": 300, "frozen": np.inf}
    prior = bo.Prior({"a": -1.0, "b": jnp.full(64, 2.0), "frozen": 0}, precision)
    ivon = optax.inject_hyperparams(bo.auto_ivon)(
        0.1, dataset_size=100, batch_size=100, num_steps=1200, prior=prior, temperature=1.0
    )
    labels = {"a": "ivon", "b": "ivon", "frozen": "frozen"}
    tx = optax.partition({"ivon": ivon, "frozen": optax.set_to_zero()}, labels)
    params, state = helpers.run_training(
        tx, params=helpers.make_initial_params() | {"frozen": jnp.ones(2)}
    )
    for name, prior_mean in (("a", -1), ("b", 2)):
        data_precision = 100 * helpers.CURVATURE[name]
        std = (data_precision + precision[name]) ** -0.5
        np.testing.assert_allclose(bo.posterior_std(state, params)[name], std, rtol=0.02)
        mean = (data_precision * helpers.OPTIMUM + precision[name] * prior_mean) * std**2
        assert np.abs((params[name] - mean) / std).max() < 0.3


def test_prior_is_stored_in_the_state():
    params = jnp.ones((40, 30))
    posterior = bo.Posterior.from_state(
        quadratics.make_auto_ivon(covariance="kronecker").init(params), params
    )
    tx = quadratics.make_auto_ivon(covariance="kronecker", prior=posterior.as_prior())
    state = tx.init(params)
    assert not [x for x in jax.make_jaxpr(tx.update)(params, state, params).consts if x.ndim]
    target_tx = quadratics.make_auto_ivon(
        covariance="kronecker", prior=optax.tree.ones_like(posterior).as_prior()
    )
    chex.assert_trees_all_equal(round_trip_flax(state, target_tx.init(params), None), state)
    leaf_sizes = optax.tree.map_params(tx, np.size, state, transform_non_params=lambda _: None)
    assert jax.tree.leaves(leaf_sizes) == [1200] * 5  # h, f̄, v, and the prior's mean and diagonal.


def test_run_without_num_steps_tracks_a_growing_dataset():
    tx = bo.auto_ivon(0.1, dataset_size=lambda t: t // 4, batch_size=64, covariance="kronecker")
    grad_fn, x, y = (
        bo.sampled_value_and_grad(Problem(X, Y, 1.0).compute_loss),
        *map(jnp.asarray, (X, Y)),
    )

    def compute_trajectory(key):
        def train_step(carry, t):
            indices = jax.random.randint(
                jax.random.fold_in(key, t), (64,), 0, jnp.maximum(t // 4, 1)
            )
            batch = Split(x[indices], y[indices])
            carry = helpers.make_train_step(tx, lambda *args: grad_fn(*args, batch))(carry, key)
            return carry, (carry[0], bo.posterior_std(*carry[::-1]))

        return jax.lax.scan(train_step, (jnp.zeros(5), tx.init(jnp.zeros(5))), jnp.arange(1600))[1]

    means, stds = map(np.asarray, jax.lax.map(compute_trajectory, jax.random.split(KEY, 8)))
    for t in (399, 799, 1599):
        expected = Problem(X[: t // 4], Y[: t // 4], 1.0).compute_reference_posterior(
            is_diagonal=False
        )
        np.testing.assert_allclose(stds[:, t] / expected.std, 1, atol=0.25)
        # Without `num_steps` the step size does not decay to 0, so one mean can be 1 std off.
        assert np.sqrt(np.mean(((means[:, t] - expected.mean) / expected.std) ** 2)) < 0.5


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (bo.Prior({"a": 0.0}, 1.0), "At 'b' the prior's mean has no number"),
        (bo.Prior(0.0, {"a": 1, "b": 1, "c": 1}), "precision has a leaf 'c'"),
        (bo.Prior({"a": 0, "b": np.zeros(9)}, 1), r"At 'b'.*shape \(9,\).*shape \(64,\)"),
        (bo.Prior(0, {"a": 1, "b": 2 - np.arange(64)}), "At 'b' the prior's precision holds -1"),
        (bo.Prior(0, np.nan), "At 'a' the prior's precision holds nan"),
        (
            bo.Prior(0, {"a": {"x": 1}, "b": 1}),
            "At 'a' the prior's precision is a list or a subtree",
        ),
        (bo.Posterior(0.0, 1.0), r"`prior` is a Posterior.*as_prior"),
    ],
)
def test_invalid_prior_error_names_the_leaf(prior, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        quadratics.make_auto_ivon(prior=prior).init(helpers.make_initial_params())
    assert len(str(error.value)) < 160


def test_prior_and_prior_precision_are_mutually_exclusive():
    with pytest.raises(ValueError, match="Both `prior` and `prior_precision`"):
        quadratics.make_auto_ivon(prior=bo.Prior(0, 1), prior_precision=1.0)
    with pytest.raises(ValueError, match="only one was made with a `prior`"):
        quadratics.make_auto_ivon(prior=bo.Prior(0, 1)).update(
            1.0, quadratics.make_auto_ivon().init(1.0), 1.0
        )
