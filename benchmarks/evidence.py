"""Compares `laplace` with closed forms and float64, and tests model selection by its evidence."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy import stats

import bayesopt_optax as bo
from bayesopt_optax.likelihoods import Gaussian
from benchmarks import data, report, training
from benchmarks.data import Split

KEY, SEEDS = jax.random.key(0), range(3)


def apply_linear_model(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Returns the outputs for `x` of the linear model with `weights`."""
    return x @ weights


def apply_network(model: nn.Module, params: Any, x: jax.Array) -> jax.Array:
    """Returns the scalar output of `model` with `params` for each row of `x`."""
    return model.apply(params, x)[:, 0]


def make_network(width: int) -> nn.Module:
    """Returns a network with `width` tanh units and one output."""
    return nn.Sequential([nn.Dense(width), nn.tanh, nn.Dense(1)])


def solve_ridge_regression(
    x: np.ndarray, y: np.ndarray, noise_std: float, prior_precision: float
) -> np.ndarray:
    """Returns the MAP weights of the regression of `y` on `x`, given the noise and the prior."""
    return np.linalg.solve(x.T @ x + prior_precision * noise_std**2 * np.eye(x.shape[1]), x.T @ y)


def measure_linear_errors(seed: int) -> tuple[float, float]:
    """Returns the maximum relative error of σ, and the error of the log evidence in nats.

    The problem is a linear regression that is generated from `seed`.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500, 30)) @ rng.normal(size=(30, 30))
    y = x @ rng.normal(size=30) + 0.3 * rng.normal(size=500)
    weights = solve_ridge_regression(x, y, noise_std=0.3, prior_precision=1)
    result = bo.laplace(KEY, apply_linear_model, weights, (x, y), Gaussian(0.3), prior_precision=1)
    expected_std = np.diag(np.linalg.inv(x.T @ x / 0.09 + np.eye(30))) ** 0.5
    expected_log_evidence = stats.multivariate_normal(cov=x @ x.T + 0.09 * np.eye(500)).logpdf(y)
    std_error = np.abs(result.posterior.std / expected_std - 1).max()
    return std_error, abs(result.log_evidence - expected_log_evidence)


def train_network(model: nn.Module, seed: int, train: Split, step_count: int) -> Any:
    """Returns the parameters of `model` after `step_count` AdamW steps on `train`'s L2 loss."""

    def compute_loss(params: Any, batch: Split) -> jax.Array:
        return optax.l2_loss(apply_network(model, params, batch.x), batch.y).mean()

    key = jax.random.key(seed)
    tx = optax.adamw(training.make_warmup_cosine_schedule(0.01, step_count), weight_decay=0.1)
    grad_fn = training.make_deterministic_grad_fn(compute_loss)
    params, _ = training.train_model(
        key, tx, grad_fn, model.init(key, train.x), train, 64, step_count
    )
    return params


def compute_float64_jacobians(model: nn.Module, params: Any, *inputs: np.ndarray) -> list[Any]:
    """Returns the float64 Jacobian of `model` with respect to `params`, for each of `inputs`."""
    with jax.enable_x64(True):
        flat_params, unravel = ravel_pytree(optax.tree.cast(params, jnp.float64))

        def compute_output(flat_params: jax.Array, example: jax.Array) -> jax.Array:
            return apply_network(model, unravel(flat_params), example[None])[0]

        compute_jacobian = jax.jit(jax.vmap(jax.grad(compute_output), (None, 0)))
        return [np.asarray(compute_jacobian(flat_params, np.float64(x))) for x in inputs]


def measure_predictive_std_error(width: int, seed: int) -> float:
    """Returns the maximum relative error of the predictive σ, against a float64 reference.

    The network has `width` hidden units, and `seed` generates the data. The scale of the test
    inputs is 0.3 to 30 times that of the training inputs.
    """
    rng, model = np.random.default_rng(seed), make_network(width)
    x = np.float32(rng.normal(size=(1000, 8)))
    y = np.sin(x[:, 0]) + 0.01 * rng.normal(size=1000)
    params = train_network(model, seed, Split(jnp.asarray(x), jnp.asarray(y)), 500)
    x_test = np.float32(rng.normal(size=(60, 8)) * np.geomspace(0.3, 30, 60)[:, None])

    apply_fn = functools.partial(apply_network, model)
    posterior = bo.laplace(
        KEY, apply_fn, params, (x, y), Gaussian(0.01), covariance="full", prior_precision=0.1
    ).posterior
    variance = np.asarray(bo.predict(None, posterior, apply_fn, x_test, num_samples=None).variance)

    train_jacobian, test_jacobian = compute_float64_jacobians(model, params, x, x_test)
    precision = train_jacobian.T @ train_jacobian / 1e-4 + 0.1 * np.eye(train_jacobian.shape[1])
    expected_variance = np.sum(test_jacobian.T * np.linalg.solve(precision, test_jacobian.T), 0)
    return np.abs(np.sqrt(variance / expected_variance) - 1).max()


def select_polynomial_degree(true_degree: int, seed: int, degrees: Sequence[int] = range(8)) -> int:
    """Returns the element of `degrees` that maximizes the evidence of a polynomial regression.

    The data are 100 noisy points of a polynomial of degree `true_degree`, generated from `seed`.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, 100)
    coefficients = rng.choice([-1, 1], true_degree + 1)
    y = np.polynomial.legendre.legval(x, coefficients) + 0.2 * rng.normal(size=100)

    def compute_log_evidence(degree: int) -> float:
        features = np.polynomial.legendre.legvander(x, degree)
        weights = np.linalg.lstsq(features, y)[0]
        result = bo.laplace(KEY, apply_linear_model, weights, (features, y), Gaussian())
        return float(result.log_evidence)

    return max(degrees, key=compute_log_evidence)


def measure_prior_selection(x: np.ndarray, y: np.ndarray, seed: int) -> tuple[float, float]:
    """Returns the test NLL with the evidence-maximizing prior, and the minimum over a prior grid.

    `seed` selects a quarter of `x` and `y` for testing, and initializes the network.
    """
    indices, model = np.random.default_rng(seed).permutation(len(y)), make_network(30)
    examples = Split(*(jnp.asarray(data.standardize_columns(values), "f4") for values in (x, y)))
    test, train = map(examples.take, np.split(indices, [len(y) // 4]))
    params = train_network(model, seed, train, 3000)
    apply_fn = functools.partial(apply_network, model)

    def compute_test_nll(prior_precision: float | None) -> float:
        result = bo.laplace(
            KEY, apply_fn, params, tuple(train), Gaussian(), prior_precision=prior_precision
        )
        options = {"targets": test.y, "likelihood": result.likelihood, "num_samples": None}
        log_densities = bo.predict_log_density(None, result.posterior, apply_fn, test.x, **options)
        return -float(log_densities.mean())

    return compute_test_nll(None), min(map(compute_test_nll, np.geomspace(1e-2, 1e4, 13)))


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("uci_directory", type=Path, help="the directory of the UCI files")
    args = parser.parse_args()
    std_error, evidence_error = np.max([measure_linear_errors(seed) for seed in SEEDS], 0)
    label = "Linear regression: maximum error of σ, and of the log evidence"
    rows = [[label, f"{std_error:.0e}, {evidence_error:.0e} nats"]]
    for width in (20, 100, 400):
        max_error = max(measure_predictive_std_error(width, seed) for seed in SEEDS)
        label = f"{10 * width + 1:,} weights: maximum error of the predictive σ"
        rows.append([label, f"{max_error:.3%}"])
    for true_degree in (1, 3, 5):
        selected_degrees = [select_polynomial_degree(true_degree, seed) for seed in SEEDS]
        label = f"Polynomial of degree {true_degree}: degrees selected from 0 to 7"
        rows.append([label, report.format_numbers(selected_degrees)])
    for name in ("concrete", "energy", "wine-red"):
        x, y, _ = data.load_uci(args.uci_directory, name)
        evidence_nll, grid_nll = np.mean([measure_prior_selection(x, y, seed) for seed in SEEDS], 0)
        label = f"{name}: test NLL with the evidence-maximizing prior, and the grid minimum"
        rows.append([label, f"{evidence_nll:.3f}, {grid_nll:.3f}"])
    report.publish_table("evidence", report.format_table(["Check", "Result"], rows), args.write)


if __name__ == "__main__":
    main()
