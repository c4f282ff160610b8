"""`laplace` against closed-form solutions and float64 computations."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import optimize, special, stats

import bayesopt_optax as bo
from bayesopt_optax.likelihoods import Bernoulli, Categorical, Gaussian, Poisson
from benchmarks import evidence
from tests.helpers import KEY, mark_slow

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(203, 4)) @ RNG.normal(size=(4, 4)) + 1)
Y = np.float32(X @ RNG.normal(size=4) + 0.4 * RNG.normal(size=203))
W = np.float32(np.linalg.solve(X.T @ X / 0.16 + 2 * np.eye(4), X.T @ Y / 0.16))
EXACT_COVARIANCE = np.linalg.inv(np.float64(X).T @ X / 0.16 + 2 * np.eye(4))


def apply_linear(w, x):
    return x @ w


def compute_covariance(result, output_fn=jnp.ravel):
    return bo.predict_covariance(result.posterior, output_fn)


def split_into_batches(batch_size, x=X, y=Y):
    return [(x[i : i + batch_size], y[i : i + batch_size]) for i in range(0, len(y), batch_size)]


def test_linear_regression_matches_the_closed_form():
    result = bo.laplace(KEY, apply_linear, W, (X, Y), Gaussian(0.4), prior_precision=2.0)
    np.testing.assert_allclose(compute_covariance(result), EXACT_COVARIANCE, rtol=1e-4)
    expected = stats.multivariate_normal(cov=np.float64(X) @ X.T / 2 + 0.16 * np.eye(203)).logpdf(Y)
    np.testing.assert_allclose(result.log_evidence, expected, rtol=1e-5)


@pytest.mark.parametrize(("noise_std", "prior_precision"), [(None, None), (0.4, None), (None, 2.0)])
def test_estimated_hyperparameters_maximize_the_evidence(noise_std, prior_precision):
    def compute_negative_log_evidence(log_hyperparameters):
        variance = noise_std**2 if noise_std else np.exp(log_hyperparameters[0])
        delta = prior_precision or np.exp(log_hyperparameters[1])
        log_det = np.linalg.slogdet(np.float64(X).T @ X / variance / delta + np.eye(4))[1]
        log_likelihood = stats.norm.logpdf(Y, np.float64(X) @ W, variance**0.5).sum()
        return (delta * W @ np.float64(W) + log_det) / 2 - log_likelihood

    optimum = optimize.minimize(
        compute_negative_log_evidence, [0, 0], method="Nelder-Mead", tol=1e-9
    )
    result = bo.laplace(
        KEY, apply_linear, W, (X, Y), Gaussian(noise_std), prior_precision=prior_precision
    )
    expected = (
        noise_std or np.exp(optimum.x[0] / 2),
        prior_precision or np.exp(optimum.x[1]),
        -optimum.fun,
    )
    np.testing.assert_allclose([result.likelihood.noise_std, *result[2:]], expected, rtol=1e-3)


def test_network_matches_float64_out_of_distribution():
    assert evidence.measure_predictive_std_error(width=20, seed=0) < 0.02


def test_evidence_selects_the_polynomial_degree():
    assert evidence.select_polynomial_degree(3, seed=0, degrees=(1, 3, 5)) == 3


@pytest.mark.parametrize("covariance_type", ["kronecker", mark_slow("diagonal")])
def test_dense_layer_with_a_noise_std_per_output(covariance_type):
    model, noise_std = nn.Dense(2), np.array([0.1, 3.0])
    params, inputs = model.init(KEY, X), np.c_[np.float64(X), np.ones(203)]
    y = model.apply(params, X) + noise_std * np.random.default_rng(1).normal(size=(203, 2))
    result = bo.laplace(KEY, model.apply, params, (X, y), Gaussian(), covariance=covariance_type)
    np.testing.assert_allclose(result.likelihood.noise_std, noise_std, rtol=0.15)
    for std, output_index in zip(result.likelihood.noise_std, range(2), strict=True):
        precision = inputs.T @ inputs / float(std) ** 2 + float(result.prior_precision) * np.eye(5)
        variance = (
            1 / np.diag(precision)
            if covariance_type == "diagonal"
            else np.diag(np.linalg.inv(precision))
        )
        layer_std = result.posterior.std["params"]
        np.testing.assert_allclose(
            [*layer_std["kernel"][:, output_index], layer_std["bias"][output_index]],
            variance**0.5,
            0.1,
        )


class Exponential(bo.likelihoods.Likelihood):
    def log_prob(self, log_rate, y):
        return log_rate - jnp.exp(log_rate) * y


@pytest.mark.parametrize(
    ("likelihood", "curvature_fn"),
    [
        (Bernoulli(), lambda f: special.expit(f) * special.expit(-f)),
        mark_slow(Poisson(), np.exp),
        (Exponential(), lambda f: np.exp(f) * (Y > 0)),
    ],
)
def test_non_gaussian_likelihoods_match_the_exact_covariance(likelihood, curvature_fn):
    result = bo.laplace(KEY, apply_linear, W / 9, (X, Y > 0), likelihood, prior_precision=1.0)
    expected = np.linalg.inv(X.T * curvature_fn(np.float64(X) @ W / 9) @ X + np.eye(4))
    np.testing.assert_allclose(compute_covariance(result), expected, rtol=1e-3)


def test_masked_tokens_are_ignored():
    w, tokens = np.float32(RNG.normal(size=(4, 3))) / 3, X[:200].reshape(20, 10, 4)
    labels = RNG.integers(3, size=(20, 10))
    mask = RNG.random((20, 10)) < 0.7
    data = tokens, (np.where(mask, labels, -100), mask)
    result = bo.laplace(KEY, apply_linear, w, data, Categorical(), prior_precision=1.0)
    probs = special.softmax(np.float64(tokens[mask]) @ w, 1)
    pairs = zip(tokens[mask], probs, strict=True)
    precision = sum(np.kron(np.outer(x, x), np.diag(p) - np.outer(p, p)) for x, p in pairs)
    np.testing.assert_allclose(
        compute_covariance(result), np.linalg.inv(precision + np.eye(12)), atol=1e-5
    )


def test_noise_parameter_has_the_exact_posterior_std():
    def apply_fn(params, x):
        return x @ params["w"], jnp.exp(params["log_noise"])

    params = {"w": W, "log_noise": np.float32(np.log(0.4))}
    result = bo.laplace(KEY, apply_fn, params, (X, Y), Gaussian(), prior_precision=2.0)
    np.testing.assert_allclose(result.posterior.std["log_noise"], (2 * 203 + 2) ** -0.5, rtol=1e-4)
    np.testing.assert_allclose(
        result.posterior.std["w"], np.diag(EXACT_COVARIANCE) ** 0.5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("covariance_type", "tolerance"), [("full", 1e-4), mark_slow("kronecker", 0.08)]
)
def test_posterior_as_prior_matches_the_full_data_posterior(covariance_type, tolerance):
    options = {"likelihood": Gaussian(0.4), "covariance": covariance_type}
    first_result = bo.laplace(
        KEY, apply_linear, W, (X[:180], Y[:180]), prior_precision=2.0, **options
    )
    second_result = bo.laplace(
        KEY, apply_linear, W, (X[180:], Y[180:]), prior=first_result.posterior.as_prior(), **options
    )
    np.testing.assert_allclose(
        second_result.posterior.std, np.diag(EXACT_COVARIANCE) ** 0.5, rtol=tolerance
    )


class Loader:
    """An iterable without `__len__`, whose last batch is smaller than the others."""

    def __iter__(self):
        return iter(split_into_batches(32))


@pytest.mark.parametrize(
    ("covariance_type", "tolerance", "trace_count"),
    [("full", 1e-4, 5), mark_slow("kronecker", 0.1, 4)],
)
def test_any_batching_gives_the_same_posterior_and_trace_count(
    covariance_type, tolerance, trace_count
):
    """Two traces check the outputs' shapes and the examples' independence.

    "kronecker" adds one for each pass. "full" adds the shapes for a single example, the Jacobian
    and the residuals.
    """
    traces = []

    def apply_fn(w, x):
        traces.append(1)
        return x @ w

    for data in (
        Loader(),
        split_into_batches(50),
        split_into_batches(150),
        (X.tolist(), Y.tolist()),
    ):
        traces.clear()
        result = bo.laplace(
            KEY, apply_fn, W, data, Gaussian(0.4), covariance=covariance_type, prior_precision=2.0
        )
        np.testing.assert_allclose(
            result.posterior.std, np.diag(EXACT_COVARIANCE) ** 0.5, rtol=tolerance
        )
        assert len(traces) == trace_count


def test_vmapped_results_form_a_mixture():
    def fit_member(w):
        return bo.laplace(KEY, apply_linear, w, (X, Y), Gaussian(), prior_precision=2.0)

    result = jax.jit(jax.vmap(fit_member))(np.stack([W, 1.1 * W]))
    np.testing.assert_allclose(result.log_evidence[1], fit_member(1.1 * W).log_evidence, rtol=1e-5)
    prediction = bo.predict(
        None, bo.Mixture(result.posterior), apply_linear, X[:3], num_samples=None
    )
    np.testing.assert_allclose(prediction.mean, 1.05 * X[:3] @ W, rtol=1e-5)


def test_equinox_model_and_nnx_parameter_subset():
    options = {"data": (X, Y), "likelihood": Gaussian(0.4), "prior_precision": 2.0}
    layers = eqx.nn.Sequential(
        [eqx.nn.Linear(4, 1, False, key=KEY), eqx.nn.Dropout(inference=True)]
    )
    posterior = bo.laplace(KEY, lambda m, x: jax.vmap(m)(x)[:, 0], layers, **options).posterior
    np.testing.assert_allclose(
        posterior.std.layers[0].weight[0], np.diag(EXACT_COVARIANCE) ** 0.5, 1e-4
    )
    assert posterior.sample(KEY).layers[1].p == 0.5

    model = nnx.Sequential(nnx.Linear(4, 1, rngs=nnx.Rngs(0)))
    head = nnx.state(model, nnx.PathContains("kernel"))
    result = bo.laplace(KEY, lambda p, x: bo.nnx.with_params(model, p)(x)[:, 0], head, **options)
    (std,) = jax.tree.leaves(result.posterior.std)
    np.testing.assert_allclose(std[:, 0], np.diag(EXACT_COVARIANCE) ** 0.5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("covariance_type", ["full", "low_rank", "kronecker", "diagonal"])
def test_sharded_data_and_weights(covariance_type, axis_type):
    params, y = {"kernel": np.outer(W, [1, 2]).astype("f4"), "bias": np.zeros(2, "f4")}, X[:, :2]

    def fit_laplace(params, data):
        apply_fn = nn.Dense(2).apply
        return bo.laplace(
            KEY, apply_fn, {"params": params}, data, Gaussian(), covariance=covariance_type
        )

    data = split_into_batches(60, X[:200], y[:200])
    expected = fit_laplace(params, data)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        specs = {"kernel": jax.P(None, "model"), "bias": jax.P("model")}
        actual = fit_laplace(jax.device_put(params, specs), jax.device_put(data, jax.P("data")))
    np.testing.assert_allclose(actual.log_evidence, expected.log_evidence, rtol=1e-4)
    np.testing.assert_allclose(
        *(x.posterior.std["params"]["kernel"] for x in (actual, expected)), 1e-2
    )


@pytest.mark.parametrize("covariance_type", ["full", mark_slow("kronecker")])
@pytest.mark.parametrize("scale", [1, 0])
def test_zero_residuals_give_finite_results(covariance_type, scale):
    """Six rows determine three weights, which leaves three degrees of freedom."""
    x, w = np.float32(np.eye(4)[[0, 1, 2] * 2]), np.float32([1, 2, 3, 0]) * scale
    result = bo.laplace(KEY, apply_linear, w, (x, x @ w), Gaussian(), covariance=covariance_type)
    assert result.likelihood.noise_std > 0
    assert np.isfinite([*result.posterior.std, *result[2:]]).all()
    with pytest.raises(ValueError, match="interpolates `data`"):
        bo.laplace(KEY, apply_linear, w, (x[:4], x[:4] @ w), Gaussian(), covariance=covariance_type)


class SingleUseLoader:
    def __init__(self):
        self.batches = iter(split_into_batches(50))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": iter([])}, "empty, or an iterator that is used up"),
        ({"data": (X[:0], Y[:0])}, "`data` is empty"),
        (
            {"data": iter(split_into_batches(50)), "covariance": "kronecker"},
            "used up after the first",
        ),
        (
            {"data": SingleUseLoader(), "covariance": "kronecker"},
            "203 examples in one pass and 0 in the next",
        ),
        ({"data": (X, np.where(Y > 0, Y, np.nan))}, "from nan to nan.*must be finite"),
        ({"data": (np.where(X > 0, X, np.nan), Y)}, "not finite. Check the inputs"),
        ({"data": (X, Y[:, None])}, r"`targets` has shape \(203, 1\).*need \(203,\)"),
        ({"data": (X, Y[1:])}, "first axes of"),
        ({"data": (X, (Y, Y > 99))}, "mask leaves no target"),
        ({"data": X}, "where a batch belongs"),
        ({"data": (X, Y.astype(str))}, "text or objects"),
        (
            {"params": np.ones((4, 2)), "data": (X, 2 * (Y > 0)), "likelihood": Categorical()},
            "0 to 2",
        ),
        (
            {"params": np.ones(9000), "data": (np.ones((1, 9000)), [1.0]), "covariance": "full"},
            "at most 8,192 weights.*kronecker",
        ),
        ({"likelihood": Gaussian}, "Pass an instance"),
        ({"prior": bo.Prior(0.0, 0.0)}, "positive precision for every weight"),
    ],
)
def test_invalid_input_raises(overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bo.laplace(
            KEY, apply_linear, **{"params": W, "data": (X, Y), "likelihood": Gaussian()} | overrides
        )
