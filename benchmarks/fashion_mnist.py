"""Compares tuned optimizers on a Fashion-MNIST MLP and CNN, at equal steps and at equal time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import classifiers, data, models, report
from benchmarks.classifiers import TrainingConfig, TuningResult
from benchmarks.data import Split

CONFIGS = {
    "MLP": TrainingConfig(models.MLP((96, 96)), 128, 6000),
    "CNN": TrainingConfig(models.SmallCNN(), 128, 3000),
}
# None selects the default of `auto_ivon`. The first setting of a grid is reported as untuned.
UNTUNED_SETTING = (0.1, None, None)
# Each setting has the fields of `classifiers.IVONSetting` or `classifiers.BaselineSetting`.
GRIDS = {
    "Kronecker": [UNTUNED_SETTING, (0.1, 10, 0.3), (0.1, 20, 0.2), (0.2, 15, 0.15)],
    "Diagonal": [UNTUNED_SETTING, (0.1, 2, 0.1), (0.1, 5, 0.1), (0.2, 10, 0.05)],
    "AdamW": [(0.003, 0.1), (0.003, 0.3), (0.01, 0.1), (0.01, 0.03)],
    "Muon": [(0.003, 0.1), (0.003, 0.3), (0.01, 0.3), (0.01, 0.1)],
    "VSGD": [(0.003, 0.1), (0.003, 0.3), (0.01, 0.1), (0.01, 0.03)],
}
MLP_ONLY_OPTIMIZERS, EQUAL_TIME_OPTIMIZERS = ("VSGD", "Muon"), ("AdamW",)


def _format_rows(
    name: str, config: TrainingConfig, result: TuningResult, splits: Sequence[Split]
) -> Iterator[list[str]]:
    """Yields the table row for the best setting in `result`, and for IVON also an untuned row.

    If the optimizer `name` has no posterior, its predictions are temperature-scaled.
    """
    _, validation, test = splits
    has_posterior = name in classifiers.IVON_COVARIANCES
    metrics = []
    for predictions in result.best_predictions:
        log_probs = predictions.test
        if not has_posterior:
            log_probs = classifiers.apply_temperature_scaling(
                predictions.validation, validation.y, log_probs
            )
        metrics.append(classifiers.compute_metrics(log_probs, test.y))
    accuracies, nlls, _ = np.transpose(metrics)
    yield [
        name,
        f"{config.step_count:,}",
        report.format_numbers(result.best_setting),
        report.format_mean_std(accuracies, 2),
        report.format_mean_std(nlls, 3),
    ]
    if has_posterior:
        accuracy, nll, _ = classifiers.compute_metrics(result.untuned_predictions.test, test.y)
        yield [
            f"{name}, untuned",
            f"{config.step_count:,}",
            report.format_numbers(UNTUNED_SETTING),
            f"{accuracy:.2f}",
            f"{nll:.3f}",
        ]


def compare_optimizers(model_name: str, splits: Sequence[Split]) -> list[list[str]]:
    """Returns the table rows for `CONFIGS[model_name]` on `splits`.

    The last rows are for `EQUAL_TIME_OPTIMIZERS`, with the training time of "Kronecker".
    """
    config, results, rows = CONFIGS[model_name], {}, []
    for name, grid in GRIDS.items():
        if model_name == "MLP" or name not in MLP_ONLY_OPTIMIZERS:
            results[name] = classifiers.tune_optimizer(name, config, grid, splits)
            rows += _format_rows(name, config, results[name], splits)
    for name in EQUAL_TIME_OPTIMIZERS:
        time_ratio = results["Kronecker"].median_seconds / results[name].median_seconds
        step_count = int(round(config.step_count * time_ratio, -2))
        equal_time_config = config._replace(step_count=step_count)
        result = classifiers.tune_optimizer(name, equal_time_config, GRIDS[name], splits)
        rows += _format_rows(name, equal_time_config, result, splits)
    return rows


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("directory", type=Path, help="the directory of Fashion-MNIST's IDX files")
    parser.add_argument(
        "--models", nargs="+", choices=CONFIGS, default=list(CONFIGS), help="the models to train"
    )
    args = parser.parse_args()
    flat_splits = data.load_fashion_mnist(args.directory)
    for model_name in args.models:
        input_shape = (-1, 196) if model_name == "MLP" else (-1, 14, 14, 1)
        splits = [Split(x.reshape(input_shape), y) for x, y in flat_splits]
        header = [model_name, "Steps", "Setting", "Accuracy, %", "NLL"]
        table = report.format_table(header, compare_optimizers(model_name, splits))
        report.publish_table(f"fashion-{model_name.lower()}", table, args.write)


if __name__ == "__main__":
    main()
