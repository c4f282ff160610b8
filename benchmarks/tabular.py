"""Compares the scikit-learn estimators, with default arguments, to baselines on tabular data."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats
from sklearn import calibration, datasets, ensemble, linear_model, model_selection
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayesopt_optax.estimators import IVONClassifier, IVONRegressor
from benchmarks import architectures, data, report, training
from benchmarks.data import Split
from benchmarks.speed import timing

# The Gaussian process (GP) is too slow for more splits or rows.
GP_MAX_SPLIT_COUNT, GP_MAX_ROW_COUNT = 3, 1000
ENSEMBLE_SIZE, ENSEMBLE_STEP_COUNT, ENSEMBLE_BATCH_SIZE = 5, 4000, 64
TARGET_FUNCTIONS = {
    "sin 2x": lambda x: np.sin(2 * x),
    "x² cos 2x / 2": lambda x: x**2 * np.cos(2 * x) / 2,
    "x³ / 3 − x": lambda x: x**3 / 3 - x,
    "exp(−x²)": lambda x: np.exp(-(x**2)),
    "tanh 3x": lambda x: np.tanh(3 * x),
}

MeanAndStd = tuple[np.ndarray, np.ndarray]
# `fit_predict(x, y, x_test)` fits to `x` and `y`, and returns the predictions for `x_test`.
FitPredictFn = Callable[[np.ndarray, np.ndarray, np.ndarray], MeanAndStd]


def fit_predict_ivon(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> MeanAndStd:
    """Fits `IVONRegressor` to `x` and `y`, and returns its mean and σ for `x_test`."""
    return IVONRegressor(random_state=0).fit(x, y).predict(x_test, return_std=True)


def fit_predict_gaussian_process(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> MeanAndStd:
    """Fits a GP to at most `GP_MAX_ROW_COUNT` rows, and returns its mean and σ for `x_test`.

    The kernel is ARD Matérn 5/2 plus white noise, with hyperparameters that maximize the evidence.
    """
    kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(x.shape[1]), nu=2.5)
    regressor = GaussianProcessRegressor(kernel + kernels.WhiteKernel(0.1), normalize_y=True)
    pipeline = make_pipeline(StandardScaler(), regressor)
    indices = np.random.default_rng(0).permutation(len(y))[:GP_MAX_ROW_COUNT]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return pipeline.fit(x[indices], y[indices]).predict(x_test, return_std=True)


@jax.jit
def _compute_ensemble_outputs(train: Split, x_test: jax.Array) -> jax.Array:
    """Trains each ensemble member on `train`, and returns their outputs for `x_test`."""
    model = architectures.make_mlp(nn.tanh, 50, 2)
    schedule = training.make_warmup_cosine_schedule(0.01, ENSEMBLE_STEP_COUNT)
    tx = optax.adamw(schedule, weight_decay=0.1)

    def compute_loss(params: Any, batch: Split) -> jax.Array:
        outputs = model.apply(params, batch.x)
        return architectures.compute_heteroscedastic_nll(outputs, batch.y).mean()

    def compute_member_outputs(key: jax.Array) -> jax.Array:
        grad_fn = training.make_deterministic_grad_fn(compute_loss)
        params = model.init(key, x_test)
        params, _ = training.train_model(
            key, tx, grad_fn, params, train, ENSEMBLE_BATCH_SIZE, ENSEMBLE_STEP_COUNT
        )
        return model.apply(params, x_test)

    return jax.vmap(compute_member_outputs)(jax.random.split(jax.random.key(0), ENSEMBLE_SIZE))


def fit_predict_ensemble(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> MeanAndStd:
    """Fits a deep ensemble to `x` and `y`, and returns its mean and σ for `x_test`.

    The members are untuned heteroscedastic networks with the size and steps of `IVONRegressor`.
    """
    scaler = StandardScaler().fit(x)
    train = Split(scaler.transform(x), data.standardize_columns(y))
    outputs = _compute_ensemble_outputs(train, scaler.transform(x_test))
    member_means, member_stds = outputs[..., 0], jax.nn.softplus(outputs[..., 1]) + 1e-3
    variance = member_means.var(0) + jnp.mean(member_stds**2, 0)
    return y.mean() + y.std() * np.asarray(member_means.mean(0)), y.std() * np.sqrt(variance)


def evaluate_splits(
    fit_predict: FitPredictFn, x: np.ndarray, y: np.ndarray, test_index_sets: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean test log-likelihoods, and the coverages of 90% intervals in percent.

    There is one of each for each of `test_index_sets`. `fit_predict` trains on the other rows of
    `x` and `y`.
    """
    log_likelihoods, coverages = [], []
    for test_indices in test_index_sets:
        x_train, y_train = np.delete(x, test_indices, 0), np.delete(y, test_indices)
        mean, std = fit_predict(x_train, y_train, x[test_indices])
        is_covered = np.abs(y[test_indices] - mean) < stats.norm.ppf(0.95) * std
        log_likelihoods.append(stats.norm.logpdf(y[test_indices], mean, std).mean())
        coverages.append(100 * is_covered.mean())
    return np.array(log_likelihoods), np.array(coverages)


def load_regression_datasets(
    uci_directory: Path,
) -> Iterator[tuple[str, np.ndarray, np.ndarray, Any]]:
    """Yields each data set's name, inputs, targets and test index sets.

    `uci_directory` contains the UCI files. A gap split tests on the middle third of one input.
    """
    for name in data.UCI_DATASETS:
        yield name, *data.load_uci(uci_directory, name)
    x, y, _ = data.load_uci(uci_directory, "energy")
    gap_index_sets = [np.array_split(column.argsort(stable=True), 3)[1] for column in x.T]
    yield "energy, gap splits", x, y, gap_index_sets
    wine_columns = datasets.load_wine().data
    sklearn_datasets = {
        "diabetes": datasets.load_diabetes(return_X_y=True, scaled=False),
        "wine, alcohol content": (wine_columns[:, 1:], wine_columns[:, 0]),
        "Friedman 1": datasets.make_friedman1(500, noise=1, random_state=0),
    }
    for name, (x, y) in sklearn_datasets.items():
        folds = model_selection.KFold(10, shuffle=True, random_state=0).split(x)
        yield name, x, y, [test_indices for _, test_indices in folds]


def make_regression_table(uci_directory: Path) -> str:
    """Returns the table of test log-likelihoods. `uci_directory` contains the UCI files."""
    rows = []
    for name, x, y, test_index_sets in load_regression_datasets(uci_directory):
        ivon_scores, coverages = evaluate_splits(fit_predict_ivon, x, y, test_index_sets)
        ensemble_scores, _ = evaluate_splits(fit_predict_ensemble, x, y, test_index_sets)
        use_all_splits = "gap splits" in name or len(y) < 450
        gp_split_count = len(test_index_sets) if use_all_splits else GP_MAX_SPLIT_COUNT
        gp_scores, _ = evaluate_splits(
            fit_predict_gaussian_process, x, y, test_index_sets[:gp_split_count]
        )
        paired_ivon_score = ivon_scores[:gp_split_count].mean()
        rows.append(
            [
                name,
                report.format_mean_sem(ivon_scores, 2),
                f"{coverages.mean():.1f}",
                report.format_mean_sem(ensemble_scores, 2),
                f"{gp_scores.mean():.2f} / {paired_ivon_score:.2f} ({gp_split_count})",
            ]
        )
        print(rows[-1], flush=True)
    header = ["Data set", "`IVONRegressor`", "Coverage, %", "AdamW ensemble"]
    return report.format_table([*header, "Gaussian process / `IVONRegressor` (splits)"], rows)


def measure_gap_coverage(target_fn: Callable[[np.ndarray], np.ndarray], seed: int) -> float:
    """Returns the coverage in percent of `target_fn` on |x| ≤ 0.9 by 95% epistemic intervals.

    The training inputs have 1 ≤ |x| ≤ 2, and are generated from `seed`.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 2, (100, 1)) * rng.choice([-1, 1], (100, 1))
    y = target_fn(x[:, 0]) + 0.1 * rng.normal(size=100)
    regressor = IVONRegressor(random_state=seed).fit(x, y)
    x_test = np.linspace(-0.9, 0.9, 100)[:, None]
    errors = np.abs(regressor.predict(x_test) - target_fn(x_test[:, 0]))
    return 100 * np.mean(errors < 1.96 * regressor.predict_epistemic(x_test))


def make_gap_table() -> str:
    """Returns the table of `measure_gap_coverage` for each of `TARGET_FUNCTIONS`."""
    rows = [
        [name, report.format_numbers(measure_gap_coverage(target_fn, seed) for seed in range(3))]
        for name, target_fn in TARGET_FUNCTIONS.items()
    ]
    return report.format_table(["Function", "Coverage for each seed, %"], rows)


def make_classifiers() -> dict[str, Any]:
    """Returns `IVONClassifier` and the baseline classifiers, by name."""
    logistic_regression = linear_model.LogisticRegressionCV(
        cv=3, scoring="neg_log_loss", max_iter=2000, l1_ratios=(0,), use_legacy_attributes=False
    )
    boosting = ensemble.HistGradientBoostingClassifier(random_state=0)
    return {
        "`IVONClassifier`": IVONClassifier(random_state=0),
        "Logistic regression": make_pipeline(StandardScaler(), logistic_regression),
        "Calibrated boosting": calibration.CalibratedClassifierCV(boosting, cv=3),
    }


def make_classification_table(uci_directory: Path) -> str:
    """Returns the table of cross-validated log losses. `uci_directory` contains the UCI files."""
    wine_inputs, wine_quality, _ = data.load_uci(uci_directory, "wine-red")
    classification_datasets = {
        "breast cancer": datasets.load_breast_cancer(return_X_y=True),
        "digits": datasets.load_digits(return_X_y=True),
        "wine-red, quality above 5": (wine_inputs, wine_quality > 5),
    }
    folds = model_selection.StratifiedKFold(3, shuffle=True, random_state=0)

    def measure_log_loss(classifier: Any, x: np.ndarray, y: np.ndarray) -> str:
        scores = model_selection.cross_val_score(classifier, x, y, cv=folds, scoring="neg_log_loss")
        return report.format_mean_std(-scores, 3)

    classifiers = make_classifiers()
    rows = [
        [name, *(measure_log_loss(classifier, x, y) for classifier in classifiers.values())]
        for name, (x, y) in classification_datasets.items()
    ]
    return report.format_table(["Log loss", *classifiers], rows)


def _measure_first_fit(row_count: int, column_count: int) -> list[str]:
    """Returns the seconds of a first fit, its peak memory, and one prediction's milliseconds."""
    x, y = datasets.make_friedman1(row_count, column_count, noise=1, random_state=0)
    start_time = time.perf_counter()
    regressor = IVONRegressor(random_state=0).fit(x, y)
    seconds, mebibytes = time.perf_counter() - start_time, timing.read_memory_mebibytes("VmHWM")
    benchmark = timing.Benchmark(functools.partial(regressor.predict, x[:1], return_std=True))
    milliseconds = timing.time_benchmarks({"": benchmark}, cycle_length=4)[""].median_milliseconds
    return [f"{value:,.0f}" for value in (seconds, mebibytes, milliseconds)]


def make_time_table() -> str:
    """Returns the table of the cost of a first fit in a new process, on the Friedman 1 problem."""
    rows = [
        [*(f"{size:,}" for size in shape), *timing.run_in_new_process(_measure_first_fit, *shape)]
        for shape in ((1000, 5), (10_000, 5), (1200, 300), (12_000, 300))
    ]
    header = ["Rows", "Columns", "First fit, s", "Peak memory, MiB", "One prediction, ms"]
    return report.format_table(header, rows)


# Each function takes the directory of the UCI files.
TABLE_FACTORIES = {
    "regression": make_regression_table,
    "gap": lambda uci_directory: make_gap_table(),
    "classification": make_classification_table,
    "time": lambda uci_directory: make_time_table(),
}


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("uci_directory", type=Path, help="the directory of the UCI files")
    parser.add_argument("--only", nargs="+", choices=TABLE_FACTORIES, help="the tables to compute")
    args = parser.parse_args()
    for name in args.only or TABLE_FACTORIES:
        table = TABLE_FACTORIES[name](args.uci_directory)
        report.publish_table(f"tabular-{name}", table, args.write)


if __name__ == "__main__":
    main()
