"""Compares sequential posteriors with EWC and a warm start, on permuted Fashion-MNIST tasks."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bayesopt_optax as bo
from benchmarks import data, models, report, training
from benchmarks.data import Split

MODEL = models.MLP((96, 96))
TASK_COUNT, BATCH_SIZE, STEP_COUNT, FISHER_SAMPLE_COUNT = 5, 128, 1500, 2000
IVON_COVARIANCES = ("kronecker", "diagonal")
# Each setting is the learning rate, and then IVON's temperature or the EWC penalty's coefficient.
GRIDS = {
    "kronecker": [(0.1, 1.0), (0.1, 0.1), (0.3, 0.1), (0.3, 0.01)],
    "diagonal": [(0.1, 1.0), (0.1, 0.1), (0.3, 0.1), (0.3, 0.01)],
    "EWC": [(0.003, 1.0), (0.003, 10.0), (0.003, 30.0), (0.003, 100.0)],
    "warm start": [(1e-4, 0.0), (3e-4, 0.0), (1e-3, 0.0), (3e-3, 0.0)],
}
# None selects the default temperature of `auto_ivon`.
UNTUNED_IVON_SETTING = (0.1, None)
compute_loss = training.make_cross_entropy_loss(MODEL)


@functools.partial(jax.jit, static_argnums=0)
def _train_task_with_ivon(
    covariance: str, setting: Any, key: jax.Array, params: Any, prior: Any, task: Split
) -> Any:
    """Returns the parameters after training on `task`, and the posterior as the next `prior`."""
    learning_rate, temperature = setting
    sizes = {"dataset_size": len(task.y), "batch_size": BATCH_SIZE, "num_steps": STEP_COUNT}
    tx = bo.auto_ivon(
        learning_rate, **sizes, temperature=temperature, covariance=covariance, prior=prior
    )
    grad_fn = bo.sampled_value_and_grad(compute_loss)
    params, state = training.train_model(key, tx, grad_fn, params, task, BATCH_SIZE, STEP_COUNT)
    return params, bo.Posterior.from_state(state, params).as_prior()


def _estimate_diagonal_fisher(key: jax.Array, params: Any, x: jax.Array) -> Any:
    """Returns the diagonal Fisher information at `params`, from labels sampled for `x`."""
    examples = Split(x, jax.random.categorical(key, MODEL.apply(params, x)))
    per_example_grads = jax.vmap(jax.grad(compute_loss), (None, 0))(params, examples)
    return jax.tree.map(lambda grads: jnp.mean(grads * grads, 0), per_example_grads)


@jax.jit
def _train_task_with_ewc(
    setting: Any, key: jax.Array, initial_params: Any, fisher: Any, task: Split
) -> Any:
    """Returns the parameters after Adam trains on `task`, and the updated `fisher`.

    `fisher` is the sum of the earlier tasks' diagonal Fisher information, or None for the first
    task. It weights a quadratic penalty on the distance from `initial_params`.
    """
    learning_rate, penalty_coefficient = setting
    fisher = fisher or optax.tree.zeros_like(initial_params)

    def compute_penalized_loss(params: Any, batch: Split) -> jax.Array:
        squared_distances = jax.tree.map(jnp.square, optax.tree.sub(params, initial_params))
        loss = compute_loss(params, batch)
        return loss + penalty_coefficient / 2 * optax.tree.vdot(fisher, squared_distances)

    tx = optax.adam(training.make_warmup_cosine_schedule(learning_rate, STEP_COUNT))
    grad_fn = training.make_deterministic_grad_fn(compute_penalized_loss)
    params, _ = training.train_model(key, tx, grad_fn, initial_params, task, BATCH_SIZE, STEP_COUNT)
    task_fisher = _estimate_diagonal_fisher(key, params, task.x[:FISHER_SAMPLE_COUNT])
    return params, optax.tree.add(fisher, task_fisher)


def measure_accuracies(method: str, setting: Any, seed: int, splits: Sequence[Split]) -> np.ndarray:
    """Returns the validation and the test accuracy in percent, averaged over all tasks.

    `method` trains on each task in sequence, with `setting` and `seed`. Only the final parameters
    are evaluated, which for IVON are the posterior mean.
    """
    if method in IVON_COVARIANCES:
        train_task = functools.partial(_train_task_with_ivon, method)
    else:
        train_task = _train_task_with_ewc
    train, *held_out_splits = splits
    init_key, *task_keys = jax.random.split(jax.random.key(seed), TASK_COUNT + 1)
    permutations = [jax.random.permutation(key, train.x.shape[1]) for key in task_keys]
    # The regularizer is IVON's prior, or EWC's Fisher information.
    params, regularizer = MODEL.init(init_key, train.x[:1]), None
    for key, permutation in zip(task_keys, permutations, strict=True):
        task = Split(train.x[:, permutation], train.y)
        params, regularizer = train_task(setting, key, params, regularizer, task)
    is_correct = [
        [MODEL.apply(params, x[:, permutation]).argmax(-1) == y for permutation in permutations]
        for x, y in held_out_splits
    ]
    return 100 * np.mean(is_correct, (1, 2))


def measure_tuned(method: str, splits: Sequence[Split]) -> list[str]:
    """Returns the table row of `method`, for its setting with the best validation accuracy."""
    grid = GRIDS[method]
    grid_results = [measure_accuracies(method, setting, 0, splits) for setting in grid]
    validation_accuracies, test_accuracies = np.transpose(grid_results)
    print(method, validation_accuracies, flush=True)
    best_index = validation_accuracies.argmax()
    accuracies = [test_accuracies[best_index]]
    accuracies += [measure_accuracies(method, grid[best_index], seed, splits)[1] for seed in (1, 2)]
    return [method, report.format_numbers(grid[best_index]), report.format_mean_std(accuracies, 1)]


def measure_untuned(covariance: str, splits: Sequence[Split]) -> list[str]:
    """Returns the table row of `auto_ivon` with `covariance` and the default temperature."""
    accuracies = [
        measure_accuracies(covariance, UNTUNED_IVON_SETTING, seed, splits)[1] for seed in range(3)
    ]
    setting_label = report.format_numbers(UNTUNED_IVON_SETTING)
    return [f"{covariance}, untuned", setting_label, report.format_mean_std(accuracies, 1)]


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("directory", type=Path, help="the directory of Fashion-MNIST's IDX files")
    args = parser.parse_args()
    splits, rows = data.load_fashion_mnist(args.directory), []
    for method in GRIDS:
        rows.append(measure_tuned(method, splits))
        if method in IVON_COVARIANCES:
            rows.append(measure_untuned(method, splits))
    table = report.format_table(["Method", "Setting", "Accuracy, %"], rows)
    report.publish_table("continual", table, args.write)


if __name__ == "__main__":
    main()
