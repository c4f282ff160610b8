"""The scikit-learn estimators."""

import pickle

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from mapie.regression import SplitConformalRegressor
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import bayesopt_optax as bo
from bayesopt_optax.estimators import IVONClassifier, IVONRegressor

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (1080, 2)) * [1, 300] + [0, 5000]
NOISELESS_Y = 40 * np.sin(2 * X[:, 0]) + X[:, 1] / 10
Y = NOISELESS_Y + 5 * RNG.normal(size=1080)
TRAIN, TEST = slice(80), slice(80, None)


def make_regressor(**options):
    return IVONRegressor(num_steps=1500, random_state=0, **options)


@pytest.fixture(scope="module")
def fitted_regressor():
    return make_regressor().fit(X[TRAIN], Y[TRAIN])


def test_intervals_cover_on_unstandardized_features_and_uncertainty_grows_out_of_distribution(
    fitted_regressor,
):
    lower, upper = fitted_regressor.predict_interval(X[TEST])
    assert 0.84 < np.mean((lower < Y[TEST]) & (Y[TEST] < upper)) < 0.97
    assert 3.5 < fitted_regressor.noise_std_ < 6.5
    assert fitted_regressor.predict_epistemic([[6, 5000]]) > 5 * np.median(
        fitted_regressor.predict_epistemic(X[TEST])
    )
    assert isinstance(fitted_regressor.posterior_, bo.Mixture)


def test_std_covariance_and_samples_agree(fitted_regressor):
    x = np.array([[0, 5000], [4, 5000], [4.1, 5000]])
    mean, std = fitted_regressor.predict(x, return_std=True)
    covariance = fitted_regressor.predict(x, return_cov=True)[1]
    samples = fitted_regressor.sample_y(x, 20_000)
    np.testing.assert_allclose(np.diag(covariance), std**2, rtol=1e-3)
    assert covariance[1, 2] > 0.8 * std[1] * std[2]
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), samples - mean[:, None])
    np.testing.assert_allclose(whitened @ whitened.T / 20_000, np.eye(3), atol=0.04)


@pytest.mark.slow
def test_pickle_dataframe_and_pipeline_support(fitted_regressor):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted_regressor)).predict(X), fitted_regressor.predict(X)
    )
    dataframe = pd.DataFrame(X[TRAIN], columns=["a", "b"])
    pipeline = make_pipeline(FunctionTransformer(), make_regressor())
    assert cross_val_score(pipeline, dataframe, pd.Series(Y[TRAIN]), cv=2).min() > 0.9


@pytest.mark.slow
def test_similar_row_count_does_not_recompile(fitted_regressor, caplog):
    fitted_regressor.predict(X[:3], return_std=True)
    with jax.log_compiles():
        make_regressor().fit(X[:85], Y[:85]).predict(X[:7], return_std=True)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "width_bounds"),
    [
        (X[TRAIN] * [1, 0], 40 * np.sin(2 * X[TRAIN, 0]) + (Y - NOISELESS_Y)[TRAIN], (10, 30)),
        (X[:40].repeat(2, 0), Y[:40].repeat(2), (10, 45)),
        (X[TRAIN], NOISELESS_Y[TRAIN], (1e-3, 10)),
        (X[:10], Y[:10], (10, 300)),
        (X[TRAIN] / 1e3 + 1e9, Y[TRAIN] / 1e3 + 1e9, (0.01, 0.03)),
        (X[TRAIN], np.full(80, 7.0), (1e-6, 0.1)),
    ],
    ids=[
        "constant column",
        "repeated rows",
        "noiseless",
        "ten rows",
        "near 1e9",
        "constant target",
    ],
)
def test_degenerate_datasets_give_bounded_intervals_with_coverage(x, y, width_bounds):
    lower, upper = make_regressor().fit(x, y).predict_interval(x)
    assert width_bounds[0] < np.median(upper - lower) < width_bounds[1]
    assert np.mean((lower < y) & (y < upper)) >= 0.8


def test_invalid_input_raises(fitted_regressor):
    for x, message in [
        (X[TRAIN] * [1, np.inf], "Column 1 holds infinity"),
        (X[:1], "minimum of 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_regressor().fit(x, Y[: len(x)])
    with pytest.raises(ValueError, match="`sample_weight` has shape"):
        make_regressor().fit(X, Y, sample_weight=-np.ones(len(X)))
    with pytest.raises(ValueError, match="has 1 features"):
        fitted_regressor.predict(X[:, :1])
    with pytest.raises(ValueError, match="only one class"):
        IVONClassifier().fit(X, np.zeros(len(X)))
    with pytest.raises(ValueError, match=r"returns shape \(3,\) for a row, but 1"):
        make_regressor(module=nn.Dense(3)).fit(X[TRAIN], Y[TRAIN])


@pytest.mark.slow
def test_classifier_accepts_string_labels_and_has_high_epistemic_uncertainty_on_outliers():
    iris = load_iris()
    x, labels = iris.data, iris.target_names[iris.target]
    model = IVONClassifier(num_steps=500, random_state=0).fit(x[::2], labels[::2])
    assert model.score(x[1::2], labels[1::2]) > 0.92
    assert -np.log(model.predict_proba(x[1::2])[np.arange(75), iris.target[1::2]]).mean() < 0.2
    assert model.predict_epistemic([[12, 1, 1, 4]]) > 3 * np.median(model.predict_epistemic(x))


@pytest.mark.slow
def test_custom_module_with_multiple_targets():
    module, y = nn.Sequential([nn.Dense(20), nn.gelu, nn.Dense(2)]), np.c_[Y, NOISELESS_Y / 100]
    model = make_regressor(module=module).fit(X[TRAIN], y[TRAIN])
    assert model.score(X[TEST], y[TEST]) > 0.95
    assert model.noise_std_[0] > 200 * model.noise_std_[1]
    assert model.predict(X[:5], return_cov=True)[1].shape == (5, 5, 2)
    assert model.sample_y(X[:5], 3).shape == (5, 2, 3)


class ShiftedNetwork(nn.Module):
    shift: np.ndarray

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.relu(nn.Dense(8)(x + self.shift[None])))


@pytest.mark.slow
def test_custom_module_with_an_array_pickles_and_its_clone_does_not_recompile(caplog):
    module = nn.Sequential([ShiftedNetwork(np.ones(2, np.float32)), nn.Dense(1)])
    model = make_regressor(module=module).fit(X[TRAIN], Y[TRAIN])
    with jax.log_compiles():
        np.testing.assert_array_equal(
            clone(model).fit(X[TRAIN], Y[TRAIN]).predict(X), model.predict(X)
        )
    assert "Compiling" not in caplog.text
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def compute_rmse(model):
    return np.sqrt(np.mean((model.predict(X[TEST]) - NOISELESS_Y[TEST]) ** 2))


def test_gross_errors_change_neither_the_fit_nor_the_noise(fitted_regressor):
    model = make_regressor().fit(X[TRAIN], np.r_[10 * Y[0], -Y[1], 0, Y[3:80]])
    assert compute_rmse(model) < 1.5 * compute_rmse(fitted_regressor)
    assert 3.5 < model.noise_std_ < 7


def test_zero_weight_removes_a_row(fitted_regressor):
    model = make_regressor().fit(X[:90], np.r_[Y[TRAIN], np.zeros(10)], np.arange(90) < 80)
    np.testing.assert_array_equal(model.predict(X[TEST]), fitted_regressor.predict(X[TEST]))


def test_warm_start_continues_from_the_fitted_networks(fitted_regressor):
    model = pickle.loads(pickle.dumps(fitted_regressor)).set_params(num_steps=40, warm_start=True)
    cold_rmse = compute_rmse(clone(model).fit(X[:120], Y[:120]))
    assert compute_rmse(model.fit(X[:120], Y[:120])) < min(cold_rmse / 2, 6)


@pytest.mark.slow
def test_input_dependent_noise_is_covered_everywhere_and_by_every_method():
    noise_std = 1 + 5 * (X[:, 0] + 2)
    y = NOISELESS_Y + noise_std * np.random.default_rng(1).normal(size=1080)
    model = make_regressor().fit(X[:500], y[:500])
    lower, upper = model.predict_interval(X[500:])
    is_covered = ((lower < y[500:]) & (y[500:] < upper))[X[500:, 0].argsort()]
    assert all(0.82 < third.mean() < 0.98 for third in np.array_split(is_covered, 3))
    assert model.noise_std_ == pytest.approx(np.sqrt(np.mean(noise_std**2)), rel=0.15)
    x = [[-1.8, 5000], [1.8, 5000]]
    std = model.predict(x, return_std=True)[1]
    assert std[1] > 4 * std[0]
    np.testing.assert_allclose(np.diag(model.predict(x, return_cov=True)[1]), std**2, rtol=1e-3)
    np.testing.assert_allclose(model.sample_y(x, 10_000).std(1), std, rtol=0.03)


@pytest.mark.slow
def test_classifier_recovers_the_rate_of_each_category():
    rng, rates = np.random.default_rng(2), pd.Series({"a": 0.1, "b": 0.5, "c": 0.85})
    frame = pd.DataFrame({"group": rng.choice(rates.index, 1500)})
    model = IVONClassifier(num_steps=1000, random_state=0)
    model.fit(frame, rng.random(1500) < rates[frame.group].to_numpy())
    probs = model.predict_proba(pd.DataFrame({"group": [*rates.index, "unseen"]}))[:, 1]
    np.testing.assert_allclose(probs[:3], rates, atol=0.06)
    assert 0.3 < probs[3] < 0.7


@pytest.mark.slow
def test_high_dimensional_inputs_fall_back_to_kronecker():
    x = RNG.normal(size=(600, 60))
    y = x[:, 0] + 0.3 * RNG.normal(size=600)
    model = make_regressor().fit(x[:300], y[:300])
    lower, upper = model.predict_interval(x[300:])
    assert model.score(x[300:], y[300:]) > 0.8
    assert 0.8 < np.mean((lower < y[300:]) & (y[300:] < upper)) < 0.98


@pytest.mark.slow
def test_conformal_intervals_from_mapie(fitted_regressor):
    conformal = SplitConformalRegressor(fitted_regressor, confidence_level=0.9).conformalize(
        X[80:580], Y[80:580]
    )
    lower, upper = conformal.predict_interval(X[580:])[1][..., 0].T
    assert 0.85 < np.mean((lower < Y[580:]) & (Y[580:] < upper)) < 0.95


@pytest.mark.slow
@pytest.mark.parametrize("estimator_type", [IVONRegressor, IVONClassifier])
def test_scikit_learn_estimator_checks_pass(estimator_type):
    results = check_estimator(estimator_type(num_steps=200), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45
