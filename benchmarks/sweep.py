"""Compares `auto_ivon` with default arguments to optimal Gaussians, over a grid of regressions."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import bayesopt_optax as bo
from benchmarks import report, training
from benchmarks.data import Split
from benchmarks.regressions import Problem, ReferencePosterior

WEIGHT_COUNT, SEED = 10, 1


class Grid(NamedTuple):
    """The values to sweep. Each combination is one `Cell`.

    Attributes:
        regression_types: "linear", "logistic" or both.
        dataset_sizes: The data set sizes.
        batch_sizes: The batch sizes.
        steps: The numbers of updates.
        curvatures: The magnitudes of the Hessian of the loss.
        distances: The largest absolute values of the true weights. Training starts at 0.
    """

    regression_types: Sequence[str] = ("linear", "logistic")
    dataset_sizes: Sequence[int] = (100, 10_000, 1_000_000)
    batch_sizes: Sequence[int] = (16, 128)
    step_counts: Sequence[int] = (300, 3000)
    curvatures: Sequence[float] = (1e-6, 1e-3, 1.0, 1e3, 1e6)
    distances: Sequence[float] = (1.0, 100.0)


class Cell(NamedTuple):
    """The configuration and the result of one training run.

    Attributes:
        regression_type: "linear" or "logistic".
        dataset_size: The number of examples.
        batch_size: The number of examples in a batch.
        step_count: The number of updates.
        curvature: The magnitude of the Hessian of the loss.
        distance: The largest absolute value of the true weights.
        std_ratio: The median over weights of σ divided by the reference σ.
        normalized_error: The median over weights of the mean's error divided by its tolerance.
        is_trusted: The `trusted` field of `summary`.
    """

    regression_type: str
    dataset_size: int
    batch_size: int
    step_count: int
    curvature: float
    distance: float
    std_ratio: float
    normalized_error: float
    is_trusted: bool

    def is_within_tolerance(self, multiplier: float = 1) -> bool:
        """Returns whether σ and the mean are within `multiplier` times their tolerances."""
        return abs(self.std_ratio - 1) <= 0.1 * multiplier and self.normalized_error <= multiplier


def _get_noise_variance(regression_type: str) -> float | None:
    """Returns `Problem.noise_variance` for `regression_type`."""
    return 1.0 if regression_type == "linear" else None


def _generate_problems(
    regression_type: str, dataset_size: int, grid: Grid
) -> tuple[np.ndarray, np.ndarray, list[Problem]]:
    """Returns the unscaled inputs, each problem's input scale, and the problems.

    There is one problem for each curvature and distance in `grid`. The inputs have `dataset_size`
    rows, and adjacent columns have a correlation of 0.3.
    """
    rng = np.random.default_rng([SEED, dataset_size])
    column_indices = np.arange(WEIGHT_COUNT)
    cholesky_factor = np.linalg.cholesky(0.3 ** np.abs(column_indices[:, None] - column_indices))
    inputs = np.float32(rng.normal(size=(dataset_size, WEIGHT_COUNT)) @ cholesky_factor.T)
    input_scales, problems = [], []
    for curvature, distance in itertools.product(grid.curvatures, grid.distances):
        direction = rng.uniform(-1, 1, WEIGHT_COUNT)
        direction = direction / np.abs(direction).max()
        input_scale = np.float32(np.sqrt(curvature) * (1 if regression_type == "linear" else 2))
        x = inputs * input_scale
        if regression_type == "linear":
            y = np.float32(x @ (distance * direction) + rng.normal(size=dataset_size))
        else:
            # Larger weights would make the classes separable, and the Hessian would vanish.
            true_weights = min(distance, 2 / input_scale) * direction
            y = np.float32(x @ true_weights > rng.logistic(size=dataset_size))
        input_scales.append(input_scale)
        problems.append(Problem(x, y, _get_noise_variance(regression_type)))
    return inputs, np.array(input_scales), problems


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _fit_problems(
    option_items: tuple,
    regression_type: str,
    batch_size: int,
    step_count: int,
    inputs: Any,
    input_scales: Any,
    targets: Any,
) -> tuple[jax.Array, ...]:
    """Returns the mean, σ and `trusted` flag for each row of `input_scales` and `targets`.

    All problems share the unscaled `inputs`. `option_items` are the (name, value) pairs of
    additional arguments of `auto_ivon`.
    """
    problem = Problem(inputs, targets, _get_noise_variance(regression_type))
    sizes = {"dataset_size": len(inputs), "batch_size": batch_size, "num_steps": step_count}
    tx = bo.auto_ivon(0.1, **sizes, **dict(option_items))

    def fit_problem(key: jax.Array, input_scale: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
        def compute_loss(weights: jax.Array, batch: Split) -> jax.Array:
            return problem.compute_loss(weights, Split(batch.x * input_scale, batch.y))

        grad_fn = bo.sampled_value_and_grad(compute_loss)
        mean, state = training.train_model(
            key, tx, grad_fn, jnp.zeros(WEIGHT_COUNT), Split(inputs, y), batch_size, step_count
        )
        return mean, bo.posterior_std(state, mean), bo.summary(state, mean).trusted

    keys = jax.random.split(jax.random.key(step_count), len(input_scales))
    return jax.vmap(fit_problem)(keys, input_scales, targets)


def _compute_normalized_error(
    mean: np.ndarray, reference: ReferencePosterior, epoch_count: float
) -> float:
    """Returns the median over weights of the error of `mean` divided by its tolerance.

    The tolerance is 3σ of `reference`, or twice the standard error of an efficient estimator that
    samples `epoch_count` times the number of examples, whichever is larger.
    """
    covariance = np.linalg.inv(reference.precision)
    standard_error = np.sqrt(np.diag(covariance - covariance @ covariance) / epoch_count)
    tolerance = np.maximum(3 * reference.std, 2 * standard_error)
    return float(np.median(np.abs(mean - reference.mean) / tolerance))


def run_grid(grid: Grid, **options: Any) -> Iterator[Cell]:
    """Yields a `Cell` for each combination in `grid`. `options` are passed to `auto_ivon`."""
    is_diagonal = options.get("covariance", "diagonal") == "diagonal"
    option_items = tuple(options.items())
    problem_settings = list(itertools.product(grid.curvatures, grid.distances))
    for regression_type, dataset_size in itertools.product(
        grid.regression_types, grid.dataset_sizes
    ):
        inputs, input_scales, problems = _generate_problems(regression_type, dataset_size, grid)
        references = [problem.compute_reference_posterior(is_diagonal) for problem in problems]
        targets = np.array([problem.y for problem in problems])
        for batch_size, step_count in itertools.product(grid.batch_sizes, grid.step_counts):
            results = _fit_problems(
                option_items, regression_type, batch_size, step_count, inputs, input_scales, targets
            )
            means, stds, trusted_flags = jax.device_get(results)
            epoch_count = step_count * batch_size / dataset_size
            for index, reference in enumerate(references):
                yield Cell(
                    regression_type,
                    dataset_size,
                    batch_size,
                    step_count,
                    *problem_settings[index],
                    std_ratio=float(np.median(stds[index] / reference.std)),
                    normalized_error=_compute_normalized_error(
                        means[index], reference, epoch_count
                    ),
                    is_trusted=bool(trusted_flags[index]),
                )


def summarize_cells(results: Sequence[Cell]) -> list[object]:
    """Returns the counts and the percentages of one table row for `results`."""

    def format_percentage(flags: list[bool]) -> str:
        return f"{np.mean(flags):.1%}"

    def format_flagged_count(multiplier: float) -> str:
        failures = [cell for cell in results if not cell.is_within_tolerance(multiplier)]
        return f"{sum(not cell.is_trusted for cell in failures)} of {len(failures)}"

    return [
        len(results),
        format_percentage([cell.is_within_tolerance() for cell in results]),
        format_percentage([cell.is_within_tolerance(2) for cell in results]),
        format_flagged_count(1),
        format_flagged_count(2),
        format_percentage([cell.is_trusted for cell in results if cell.is_within_tolerance()]),
    ]


def main() -> None:
    args = report.make_parser(__doc__).parse_args()
    rows = []
    for covariance in ("diagonal", "kronecker", "full"):
        results = list(run_grid(Grid(), covariance=covariance))
        print(*(cell for cell in results if not cell.is_within_tolerance()), sep="\n")
        rows.append([covariance, *summarize_cells(results)])
        print(rows[-1], flush=True)
    header = [
        "Covariance",
        "Runs",
        "Within tolerance",
        "Within 2 × tolerance",
        "Flagged, of those outside tolerance",
        "Flagged, of those outside 2 × tolerance",
        "Trusted, of those within tolerance",
    ]
    report.publish_table("sweep", report.format_table(header, rows), args.write)


if __name__ == "__main__":
    main()
