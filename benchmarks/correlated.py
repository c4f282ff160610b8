"""Compares each covariance structure with exact linear regression posteriors and with NUTS."""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets

import bayesopt_optax as bo
from benchmarks import data, regressions, report, training
from benchmarks.data import Split
from benchmarks.regressions import Problem

BATCH_SIZE, STEP_COUNT, SEED_COUNT = 64, 10_000, 5
COVARIANCES = ("diagonal", "kronecker", "full")
PLAIN_LOOP_COVARIANCES = ("diagonal", "kronecker")

# `reference_fn(problem)` returns the mean and the precision of the reference posterior.
ReferenceFn = Callable[[Problem], tuple[np.ndarray, np.ndarray]]


def fit_posteriors(
    problem: Problem,
    covariance: str,
    step_count: int,
    seed_count: int = SEED_COUNT,
    is_plain: bool = False,
) -> bo.Mixture:
    """Returns one posterior for each seed, trained by `auto_ivon` with default arguments.

    Args:
        problem: The regression problem.
        covariance: The covariance structure.
        step_count: The number of updates.
        seed_count: The number of seeds.
        is_plain: Whether to use the plain loop's gradient instead of `sampled_value_and_grad`.
    """
    examples = Split(jnp.asarray(problem.x), jnp.asarray(problem.y))
    tx = bo.auto_ivon(
        0.1,
        dataset_size=len(problem.y),
        batch_size=BATCH_SIZE,
        num_steps=step_count,
        covariance=covariance,
    )
    make_grad_fn = training.make_plain_grad_fn if is_plain else bo.sampled_value_and_grad
    grad_fn = make_grad_fn(problem.compute_loss)
    initial_weights = jnp.zeros(problem.x.shape[1:] + problem.y.shape[1:])

    def fit_posterior(key: jax.Array) -> bo.Posterior:
        mean, state = training.train_model(
            key, tx, grad_fn, initial_weights, examples, BATCH_SIZE, step_count
        )
        return bo.Posterior.from_state(state, mean)

    return bo.Mixture(
        jax.jit(jax.vmap(fit_posterior))(jax.random.split(jax.random.key(0), seed_count))
    )


def compute_posterior_errors(
    posteriors: bo.Mixture, reference_mean: np.ndarray, reference_precision: np.ndarray
) -> np.ndarray:
    """Returns two errors for each member of `posteriors`, with shape (member count, 2).

    They are the mean relative error of σ in percent, and the KL divergence in nats to the Gaussian
    with `reference_mean` and `reference_precision`.
    """
    reference_std = np.sqrt(np.diag(np.linalg.inv(reference_precision)))

    def compute_precision(posterior: bo.Posterior) -> jax.Array:
        return -jax.hessian(posterior.log_prob)(posterior.mean).reshape(reference_precision.shape)

    def compute_errors(posterior: bo.Posterior, precision: np.ndarray) -> tuple[float, float]:
        std_error = 100 * np.abs(np.ravel(posterior.std) / reference_std - 1).mean()
        mean_error = np.ravel(posterior.mean - reference_mean)
        ratio = np.linalg.solve(np.float64(precision), reference_precision)
        covariance_term = np.trace(ratio) - len(reference_std) - np.linalg.slogdet(ratio)[1]
        return std_error, (covariance_term + mean_error @ reference_precision @ mean_error) / 2

    precisions = np.asarray(jax.jit(jax.vmap(compute_precision))(posteriors.members))
    return np.array(
        [
            compute_errors(posteriors.member(index), precision)
            for index, precision in enumerate(precisions)
        ]
    )


def measure_errors(
    problem: Problem, covariance: str, reference: tuple[np.ndarray, np.ndarray]
) -> str:
    """Returns "σ error / KL divergence" of `covariance` on `problem`, relative to `reference`."""
    std_errors, divergences = compute_posterior_errors(
        fit_posteriors(problem, covariance, STEP_COUNT), *reference
    ).T
    return f"{report.format_mean_std(std_errors, 1)} / {report.format_mean_std(divergences, 2)}"


def measure_plain_loop(problem: Problem, covariance: str) -> str:
    """Returns the range and the median, over weights and seeds, of the plain loop's σ ratio.

    The denominator is the σ of the optimal Gaussian for `problem` with the structure `covariance`.
    """
    expected_std = problem.compute_reference_posterior(is_diagonal=covariance == "diagonal").std
    actual_std = fit_posteriors(problem, covariance, STEP_COUNT, is_plain=True).members.std
    ratios = np.moveaxis(actual_std, 1, -1) / expected_std
    return f"{ratios.min():.2f} to {ratios.max():.2f}, median {np.median(ratios):.2f}"


def compute_exact_posterior(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Returns the exact posterior mean and precision of the linear regression `problem`."""
    posterior = problem.compute_reference_posterior(is_diagonal=False)
    output_count = problem.y[0].size
    return posterior.mean, np.kron(posterior.precision, np.eye(output_count))


def estimate_nuts_posterior(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the precision of 20,000 samples for `problem` from NumPyro's NUTS."""
    from numpyro.infer import MCMC, NUTS

    examples = Split(jnp.asarray(problem.x), jnp.asarray(problem.y))

    def compute_negative_log_joint(weights: jax.Array) -> jax.Array:
        return len(problem.y) * problem.compute_loss(weights, examples) + weights @ weights / 2

    kernel = NUTS(potential_fn=compute_negative_log_joint, dense_mass=True)
    sampler = MCMC(kernel, num_warmup=2000, num_samples=20_000, progress_bar=False)
    sampler.run(jax.random.key(0), init_params=jnp.zeros(problem.x.shape[1]))
    samples = np.float64(sampler.get_samples())
    return samples.mean(0), np.linalg.inv(np.cov(samples.T))


def load_problems(uci_directory: Path) -> dict[str, tuple[Problem, ReferenceFn]]:
    """Returns each problem and its `ReferenceFn` by name. `uci_directory` has the UCI files."""
    linear_datasets = {
        "diabetes": datasets.load_diabetes(return_X_y=True),
        "linnerud, 3 outputs": datasets.load_linnerud(return_X_y=True),
        "wine, 4 outputs": np.split(datasets.load_wine().data, [9], axis=1),
    }
    for name in ("concrete", "energy", "wine-red"):
        linear_datasets[name] = data.load_uci(uci_directory, name)[:2]
    logistic_datasets = {
        "breast cancer, logistic": datasets.load_breast_cancer(return_X_y=True),
        "wine, logistic": datasets.load_wine(return_X_y=True),
    }
    problems = {
        name: (regressions.make_linear_problem(x, y), compute_exact_posterior)
        for name, (x, y) in linear_datasets.items()
    }
    for name, (x, y) in logistic_datasets.items():
        problems[name] = regressions.make_logistic_problem(x, y), estimate_nuts_posterior
    return problems


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("uci_directory", type=Path, help="the directory of the UCI files")
    args = parser.parse_args()
    error_rows, plain_loop_rows = [], []
    for name, (problem, reference_fn) in load_problems(args.uci_directory).items():
        reference = reference_fn(problem)
        errors = [measure_errors(problem, covariance, reference) for covariance in COVARIANCES]
        error_rows.append([name, *errors])
        ratios = [measure_plain_loop(problem, covariance) for covariance in PLAIN_LOOP_COVARIANCES]
        plain_loop_rows.append([name, *ratios])
    table = report.format_table(["Data set", *COVARIANCES], error_rows)
    report.publish_table("correlated", table, args.write)
    table = report.format_table(["Data set", *PLAIN_LOOP_COVARIANCES], plain_loop_rows)
    report.publish_table("correlated-plain", table, args.write)


if __name__ == "__main__":
    main()
