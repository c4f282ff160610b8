"""Compiled predictions, in chunks of one size, so that they compile once for any number of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

import bayesopt_optax as bo
from bayesopt_optax._sklearn.folds import FOLD_COUNT, Observations
from bayesopt_optax._sklearn.model import Model

# A chunk has at most this many rows, and for a large network this many rows times weights.
_MAX_CHUNK_SIZE, _MAX_ROWS_TIMES_WEIGHTS = 256, 2**14
# The same weights are drawn for every row, so a row's prediction depends on no other row.
CLASS_SAMPLE_COUNT = 32


def pad_rows(values: np.ndarray, row_count: int, fill_value: float = 0) -> np.ndarray:
    """Returns `values` with rows of `fill_value` appended, up to `row_count`."""
    padding = [(0, row_count - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, padding, constant_values=fill_value)


def _map_chunks(fn: Callable[[np.ndarray], Any], x: np.ndarray, chunk_size: int) -> Any:
    """Returns the results of `fn` for all rows of `x`, in float64."""
    starts = range(0, len(x), chunk_size)
    results = [fn(pad_rows(x[start : start + chunk_size], chunk_size)) for start in starts]
    return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float)[: len(x)], *results)


def _choose_chunk_size(weight_count: int) -> int:
    return int(np.clip(_MAX_ROWS_TIMES_WEIGHTS // weight_count, 1, _MAX_CHUNK_SIZE))


def map_out_of_fold(fn: Callable[..., Any], members: Sequence[Any], data: Observations) -> Any:
    """Returns `fn(member, x)` for all rows, each from the member that did not train on it."""
    results = [fn(members[fold], data.x[data.folds == fold]) for fold in np.unique(data.folds)]
    positions = np.argsort(np.argsort(data.folds, stable=True))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[positions], *results)


@functools.partial(jax.jit, static_argnums=0)
def _apply_model(model: Model, params: Any, x: jax.Array) -> jax.Array:
    return model(params, x)


def compute_outputs(model: Model, params: Any, x: np.ndarray) -> np.ndarray:
    """Returns the network's outputs."""
    return _map_chunks(functools.partial(_apply_model, model, params), x, _MAX_CHUNK_SIZE)


@functools.partial(jax.jit, static_argnums=0)
def _predict_variance(model: Model, posterior: bo.Posterior, x: jax.Array) -> jax.Array:
    def predict_row(row: jax.Array) -> jax.Array:
        return bo.predict(None, posterior, model, row[None], num_samples=None).variance[0]

    return jax.vmap(predict_row)(x)  # This keeps the time linear in the number of rows.


def compute_variances(model: Model, posterior: bo.Posterior, x: np.ndarray) -> np.ndarray:
    """Returns the exact variance of the outputs under one `posterior`."""
    predict_chunk = functools.partial(_predict_variance, model, posterior)
    return _map_chunks(predict_chunk, x, _choose_chunk_size(optax.tree.size(posterior.mean)))


@jax.jit
def draw_class_samples(mixture: bo.Mixture) -> bo.Samples:
    """Returns the weights that all of a classifier's predictions use."""
    return bo.draw_samples(jax.random.key(0), mixture, CLASS_SAMPLE_COUNT)


@functools.partial(jax.jit, static_argnums=0)
def _sample_logits(model: Model, posterior: bo.Posterior, x: jax.Array) -> jax.Array:
    key = jax.random.key(0)
    return bo.sample_outputs(key, posterior, model, x, num_samples=CLASS_SAMPLE_COUNT).swapaxes(
        0, 1
    )


def sample_logits(model: Model, posterior: bo.Posterior, x: np.ndarray) -> np.ndarray:
    """Returns logits of shape (rows, samples, classes) under one `posterior`."""
    return _map_chunks(functools.partial(_sample_logits, model, posterior), x, _MAX_CHUNK_SIZE)


@functools.partial(jax.jit, static_argnums=0)
def _predict_classes(
    model: Model, samples: bo.Samples, calibration: bo.Calibration, x: jax.Array
) -> bo.Classification:
    return bo.predict_classes(None, samples, model, x, calibration=calibration)


def predict_classes(
    model: Model, samples: bo.Samples, calibration: bo.Calibration, x: np.ndarray
) -> bo.Classification:
    """Returns the class probabilities and their uncertainty."""
    predict_chunk = functools.partial(_predict_classes, model, samples, calibration)
    weight_count = optax.tree.size(samples.weights) // (FOLD_COUNT * CLASS_SAMPLE_COUNT)
    return _map_chunks(predict_chunk, x, _choose_chunk_size(weight_count))
