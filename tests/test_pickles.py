"""Estimators and optimizer states that were pickled with a release still load and work."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.checkpoints import pickles


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("version", ["0.3.0", "0.4.0"])
def test_released_pickle_gives_the_same_predictions_and_state_types(version):
    path = Path(pickles.__file__).with_name(f"{version}.pickle")
    estimators, expected_predictions, states = pickle.loads(path.read_bytes())
    for actual, expected in zip(
        pickles.predict_all(*estimators), expected_predictions, strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    expected_states = [jax.eval_shape(tx.init, pickles.PARAMS) for tx in pickles.make_optimizers()]
    assert jax.tree.structure(states) == jax.tree.structure(expected_states)
