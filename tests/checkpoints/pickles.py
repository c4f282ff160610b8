"""The objects in the pinned pickles. `write_pickle` writes one with the installed release."""

import pickle
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import bayesopt_optax as bo

X = np.random.default_rng(0).normal(size=(30, 2)) * [1, 50]
PARAMS = {"kernel": np.ones((2, 2), np.float32)}


class Linear(nn.Module):
    output_count: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.output_count)(x)


def make_optimizers():
    sizes = {"dataset_size": 9, "batch_size": 3}
    return [
        bo.vsgd(0.1),
        bo.ivon(0.1, 10),
        bo.ivon(0.1, 10, b2=0.9),
        bo.ivon(0.1, 10, hess_approx="gradsq"),
        bo.evon(0.1, 10),
        bo.auto_ivon(0.1, **sizes, covariance="kronecker", prior=bo.Prior(0.0, 1.0)),
    ]


def predict_all(regressor, classifier):
    return [*regressor.predict(3 * X, return_std=True), classifier.predict_proba(3 * X)]


def write_pickle(version):
    y = X[:, 0] + np.sin(X[:, 1])
    estimators = (
        bo.estimators.IVONRegressor(Linear(1), num_steps=200, random_state=0).fit(X, y),
        bo.estimators.IVONClassifier(Linear(2), num_steps=200, random_state=0).fit(X, y > 0),
    )
    states = jax.device_get([tx.init(PARAMS) for tx in make_optimizers()])
    contents = estimators, predict_all(*estimators), states
    Path(__file__).with_name(f"{version}.pickle").write_bytes(pickle.dumps(contents))
