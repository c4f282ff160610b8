"""Times `laplace` by data format, by row count and beside laplax, and the estimators."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits, make_friedman1

import bayesopt_optax as bo
from benchmarks import data, evidence, models, report, training
from benchmarks.data import Split
from benchmarks.speed import optimizers, steps, timing
from benchmarks.speed.steps import KEY, Workload
from benchmarks.speed.timing import Benchmark, time_benchmarks

EXAMPLE_COUNT, LOADER_BATCH_SIZE = 32_768, 256
WORKLOADS = {
    "MLP of 700 weights": Workload(models.MLP((16,)), (64, 30)),
    "MLP of 5,000 weights": steps.SMALL_WORKLOAD,
    "Medium MLP": steps.WORKLOADS["Medium MLP"],
    "CNN": steps.WORKLOADS["CNN"],
}
SCALING_WORKLOAD, SCALING_REPEAT_COUNT = WORKLOADS["MLP of 700 weights"], 3
TRAIN_STEP_COUNT = 2000


class ScalingCost(NamedTuple):
    """The cost of `laplace` in a new process.

    Attributes:
        first_seconds: The time of the first call, which includes compilation.
        seconds: The median time of the later calls.
        peak_mebibytes: The process's peak resident memory up to the end of the first call.
        added_mebibytes: That peak less the resident memory before the call, which holds the data.
    """

    first_seconds: float
    seconds: float
    peak_mebibytes: float
    added_mebibytes: float


class TrainedModel(NamedTuple):
    """A `model` with `params` that were trained on `train`. Integer targets are class labels."""

    model: nn.Module
    params: Any
    train: Split

    @property
    def is_classifier(self) -> bool:
        """Whether the targets are class labels."""
        return np.issubdtype(self.train.y.dtype, np.integer)


def _measure_seconds(fn: Callable[..., Any], *args: Any) -> float:
    """Returns the wall-clock time of `fn(*args)`."""
    start_time = time.perf_counter()
    jax.block_until_ready(fn(*args))
    return time.perf_counter() - start_time


def _time_laplace(workload: Workload, params: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the seconds of the first and of the second `laplace` call for `workload` at `params`.

    Each has three entries: with arrays, with a data loader, and with arrays under `jit`.
    """
    dataset_shape = (EXAMPLE_COUNT, *workload.batch_shape[1:])
    _, (x, y) = workload._replace(batch_shape=dataset_shape).make_params_and_batch()
    batch_count = EXAMPLE_COUNT // LOADER_BATCH_SIZE
    x_batches, y_batches = (np.split(np.asarray(array), batch_count) for array in (x, y))
    loader = list(zip(x_batches, y_batches, strict=True))

    def compute_log_evidence(params: Any, dataset: Any) -> jax.Array:
        likelihood = bo.likelihoods.Categorical()
        return bo.laplace(KEY, workload.model.apply, params, dataset, likelihood).log_evidence

    first_seconds, second_seconds = [], []
    for fn, dataset in [
        (compute_log_evidence, (x, y)),
        (compute_log_evidence, loader),
        (jax.jit(compute_log_evidence), (x, y)),
    ]:
        first_seconds.append(_measure_seconds(fn, params, dataset))
        second_seconds.append(_measure_seconds(fn, params, dataset))
    return np.array(first_seconds), np.array(second_seconds)


def _measure_epoch_seconds(workload: Workload) -> float:
    """Returns the time of AdamW's steps on `workload` for `EXAMPLE_COUNT` examples."""
    params, batch = workload.make_params_and_batch()
    loss_fn = training.make_cross_entropy_loss(workload.model)
    tx, grad_fn = optimizers.make_optimizer("AdamW", loss_fn)
    adamw_step = optimizers.compile_optax_step(tx, grad_fn, params, batch)
    step_seconds = time_benchmarks({"AdamW": adamw_step})["AdamW"].median_milliseconds / 1e3
    return step_seconds * EXAMPLE_COUNT / len(batch.y)


def _measure_laplace_cost(workload: Workload) -> list[str]:
    """Returns an AdamW epoch's seconds, `laplace`'s times in epochs, and its first call's time."""
    epoch_seconds = _measure_epoch_seconds(workload)
    first_seconds, second_seconds = _time_laplace(workload, workload.make_params_and_batch()[0])
    epoch_counts = [f"{seconds / epoch_seconds:.1f}" for seconds in second_seconds]
    return [f"{epoch_seconds:.2g}", *epoch_counts, f"{first_seconds[0]:.1f}"]


def make_laplace_table() -> str:
    """Returns the table of the time of `laplace` with default arguments, in epochs of AdamW."""
    rows = [[name, *_measure_laplace_cost(workload)] for name, workload in WORKLOADS.items()]
    header = ["`laplace`", "Epoch, s", "Arrays", "Data loader", "Under `jit`", "First call, s"]
    return report.format_table(header, rows)


def _measure_scaling_cost(row_count: int) -> ScalingCost:
    """Returns the cost of default `laplace` for `SCALING_WORKLOAD` on `row_count` random rows."""
    params, batch = SCALING_WORKLOAD.make_params_and_batch()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, *batch.x.shape[1:]), np.float32)
    y = rng.integers(10, size=row_count, dtype=np.int32)
    arguments = KEY, SCALING_WORKLOAD.model.apply, params, (x, y), bo.likelihoods.Categorical()
    initial_mebibytes = timing.read_memory_mebibytes("VmRSS")
    first_seconds = _measure_seconds(bo.laplace, *arguments)
    peak_mebibytes = timing.read_memory_mebibytes("VmHWM")
    seconds = [_measure_seconds(bo.laplace, *arguments) for _ in range(SCALING_REPEAT_COUNT)]
    return ScalingCost(
        first_seconds, float(np.median(seconds)), peak_mebibytes, peak_mebibytes - initial_mebibytes
    )


def make_scaling_table() -> str:
    """Returns the table of default `laplace`'s time and memory, at one and ten times the rows."""
    epoch_seconds = _measure_epoch_seconds(SCALING_WORKLOAD)
    costs = {
        factor: timing.run_in_new_process(_measure_scaling_cost, factor * EXAMPLE_COUNT)
        for factor in (1, 10)
    }
    rows = [
        [
            f"{factor * EXAMPLE_COUNT:,}",
            f"{factor * epoch_seconds:.2g}",
            f"{cost.seconds:.2f}",
            f"{cost.seconds / (factor * epoch_seconds):.1f}",
            f"{cost.seconds / costs[1].seconds:.1f}",
            f"{cost.first_seconds:.1f}",
            f"{cost.peak_mebibytes:.0f}",
            f"{cost.added_mebibytes:.0f}",
        ]
        for factor, cost in costs.items()
    ]
    header = ["Rows", "Epoch, s", "`laplace`, s", "Epochs", "Time ratio", "First call, s"]
    return report.format_table([*header, "Peak memory, MiB", "Added by `laplace`, MiB"], rows)


def _train_regressor() -> TrainedModel:
    """Returns an MLP that is trained on 2,000 rows of Friedman's first regression problem."""
    model, arrays = models.MLP((100, 100), 1), make_friedman1(2000, noise=1.0, random_state=0)
    train = Split(*(jnp.asarray(data.standardize_columns(values), "f4") for values in arrays))
    params = evidence.train_network(model, 0, train, TRAIN_STEP_COUNT)
    return TrainedModel(model, *jax.device_get((params, Split(train.x, train.y[:, None]))))


def _train_classifier() -> TrainedModel:
    """Returns an MLP that is trained on 500 of scikit-learn's digits."""
    model, (images, labels) = models.MLP((64,)), load_digits(return_X_y=True)
    train = Split(jnp.asarray(images[:500] / 16), jnp.asarray(labels[:500]))
    schedule = training.make_warmup_cosine_schedule(0.01, TRAIN_STEP_COUNT)
    tx = optax.adamw(schedule, weight_decay=0.1)
    grad_fn = training.make_deterministic_grad_fn(training.make_cross_entropy_loss(model))
    params, _ = training.train_model(
        KEY, tx, grad_fn, model.init(KEY, train.x), train, 64, TRAIN_STEP_COUNT
    )
    return TrainedModel(model, *jax.device_get((params, train)))


def _time_low_rank(trained: TrainedModel) -> tuple[float, int]:
    """Returns the seconds of `laplace` with "low_rank" on `trained`, and the rank it selects."""
    model, params, train = trained
    likelihood = (
        bo.likelihoods.Categorical() if trained.is_classifier else bo.likelihoods.Gaussian()
    )
    start_time = time.perf_counter()
    result = bo.laplace(KEY, model.apply, params, tuple(train), likelihood, covariance="low_rank")
    jax.block_until_ready(result)
    return time.perf_counter() - start_time, result.rank


def _time_laplax(trained: TrainedModel, rank: int) -> float:
    """Returns the seconds of laplax's Lanczos for `rank` eigenpairs of the Gauss–Newton matrix.

    It runs under `jit` and in float32, although its default is float64. The time excludes the
    evidence and the marginal σ, which `laplace` also computes.
    """
    from laplax.curv import create_ggn_mv
    from laplax.curv.lanczos import lanczos_lowrank

    @jax.jit
    def compute_eigenpairs(params: Any, train: Split) -> tuple[jax.Array, jax.Array]:
        ggn_product = create_ggn_mv(
            lambda input, params: trained.model.apply(params, input),
            params,
            {"input": train.x, "target": train.y},
            "cross_entropy" if trained.is_classifier else "mse",
        )
        terms = lanczos_lowrank(
            ggn_product, key=KEY, layout=params, rank=rank, calc_dtype=jnp.float32
        )
        return terms.U, terms.S

    return _measure_seconds(compute_eigenpairs, trained.params, trained.train)


def make_laplax_table() -> str:
    """Returns the table of "low_rank" beside laplax at equal rank, with compilation counted."""
    rows = []
    for name, train_fn in {"Regression": _train_regressor, "Digits": _train_classifier}.items():
        trained = train_fn()
        seconds, rank = timing.run_in_new_process(_time_low_rank, trained)
        sizes = optax.tree.size(trained.params), len(trained.train.y), rank
        laplax_seconds = timing.run_in_new_process(_time_laplax, trained, rank)
        times = f"{seconds:.1f}", f"{laplax_seconds:.1f}", f"{laplax_seconds / seconds:.2f}"
        rows.append([name, *(f"{size:,}" for size in sizes), *times])
    header = ["First call", "Weights", "Rows", "Rank", '"low_rank", s', "laplax, s", "Speedup"]
    return report.format_table(header, rows)


def make_estimator_table() -> str:
    """Returns the table of the estimators' prediction times, which `num_steps` does not affect."""
    x, y = make_friedman1(10_000, random_state=0)
    options = {"num_steps": 10, "random_state": 0}
    regressor = bo.estimators.IVONRegressor(**options).fit(x[:300], y[:300])
    classifier = bo.estimators.IVONClassifier(**options).fit(x[:300], y[:300] > y.mean())
    predict_fns = {
        "`predict(return_std=True)`": functools.partial(regressor.predict, return_std=True),
        "`predict_proba`": classifier.predict_proba,
    }
    rows = []
    for label, predict_fn in predict_fns.items():
        benchmarks = {
            str(row_count): Benchmark(functools.partial(predict_fn, x[:row_count]))
            for row_count in (1, len(x))
        }
        timings = time_benchmarks(benchmarks, round_count=3, cycle_length=1)
        rows.append([label, *(f"{x.median_milliseconds:.0f}" for x in timings.values())])
    return report.format_table(["Estimators, ms", "One row", "10,000 rows"], rows)
