"""Compares `IVONRegressor` to baselines on real tables with categories and missing values."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from plotnine import data as plotnine_data
from scipy import stats
from sklearn import compose, ensemble, impute, model_selection, preprocessing

from benchmarks import report, tabular
from benchmarks.tabular import MeanAndStd

TRAIN_ROW_COUNT, MAX_TEST_ROW_COUNT = 800, 4000
FitPredictFn = Callable[[pd.DataFrame, np.ndarray, pd.DataFrame], MeanAndStd]


def load_tables() -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    """Yields each table's name, inputs and targets, in a random order of rows."""
    tables = {
        "diamonds, price": (plotnine_data.diamonds, "price"),
        # The sales volume is the product of two other columns, one of them nearly the target.
        "txhousing, median price": (plotnine_data.txhousing.drop(columns="volume"), "median"),
        "penguins, body mass": (plotnine_data.penguins, "body_mass_g"),
    }
    for name, (table, target) in tables.items():
        table = table.dropna(subset=target).sample(frac=1, random_state=0)
        yield name, table.drop(columns=target), table[target].to_numpy(float)


def fit_predict_gaussian_process(
    x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame
) -> MeanAndStd:
    """Returns the mean and σ of the ARD Gaussian process, on encoded and imputed columns."""
    encoder = compose.make_column_transformer(
        (impute.SimpleImputer(add_indicator=True), x.select_dtypes("number").columns),
        remainder=preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
    )
    return tabular.fit_predict_gaussian_process(
        encoder.fit_transform(x), y, encoder.transform(x_test)
    )


def fit_predict_boosting(x: pd.DataFrame, y: np.ndarray, x_test: pd.DataFrame) -> MeanAndStd:
    """Returns the mean of histogram gradient boosting, and its cross-validated error as σ."""
    dtypes = dict.fromkeys(x.select_dtypes(exclude="number").columns, "category")
    x, x_test = x.astype(dtypes), x_test.astype(dtypes)
    regressor = ensemble.HistGradientBoostingRegressor(random_state=0)
    std = np.sqrt(np.mean((model_selection.cross_val_predict(regressor, x, y) - y) ** 2))
    return regressor.fit(x, y).predict(x_test), np.full(len(x_test), std)


def evaluate_method(fit_predict: FitPredictFn, x: pd.DataFrame, y: np.ndarray) -> str:
    """Returns the test NLL, and the 90% intervals' coverage overall and in its worst fifth."""
    rows = np.arange(len(y))
    splits = [(rows[:TRAIN_ROW_COUNT], rows[TRAIN_ROW_COUNT:][:MAX_TEST_ROW_COUNT])]
    if len(y) < TRAIN_ROW_COUNT:
        splits = list(model_selection.KFold(5).split(rows))
    results = [(*fit_predict(x.iloc[i], y[i], x.iloc[j]), y[j]) for i, j in splits]
    mean, std, targets = np.concatenate(results, 1)
    is_covered = np.abs(targets - mean) < stats.norm.ppf(0.95) * std
    worst_fifth = min(part.mean() for part in np.array_split(is_covered[mean.argsort()], 5))
    nll = -stats.norm.logpdf(targets, mean, std).mean()
    return f"{nll:.2f}, {is_covered.mean():.0%}, {worst_fifth:.0%}"


def main() -> None:
    args = report.make_parser(__doc__).parse_args()
    methods: dict[str, FitPredictFn] = {
        "`IVONRegressor`": tabular.fit_predict_ivon,
        "Gaussian process": fit_predict_gaussian_process,
        "Gradient boosting": fit_predict_boosting,
    }
    rows = []
    for name, x, y in load_tables():
        rows.append([name, *(evaluate_method(method, x, y) for method in methods.values())])
        print(rows[-1], flush=True)
    report.publish_table("mixed-tables", report.format_table(["Table", *methods], rows), args.write)


if __name__ == "__main__":
    main()
