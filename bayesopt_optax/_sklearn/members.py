"""The training of one network for each fold, with the prior and the noise set by the evidence."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import bayesopt_optax as bo
from bayesopt_optax._sklearn import prediction
from bayesopt_optax._sklearn.folds import FOLD_COUNT, Observations
from bayesopt_optax._sklearn.model import Model
from bayesopt_optax.likelihoods import Categorical, Gaussian

_BATCH_SIZE = 64
# The number of steps that one compiled call takes at most.
_STEPS_PER_CALL = 200
# Up to this many weights, the exact evidence is cheap enough to compute after each round.
_MAX_EXACT_WEIGHT_COUNT = 800
# Above this many weights, the rotations of a Kronecker step would cost more than its gradient.
_MAX_KRONECKER_WEIGHT_COUNT = 4096
_ROUND_COUNT = 5
# The noise falls by at most this factor in a round, so that the fit can follow it.
_MIN_NOISE_RATIO = 0.7
# Beyond these, the prior of a standardized problem is flat or holds the weights at 0.
_PRECISION_BOUNDS = 1e-3, 1e4
# Beyond this many standard deviations, a residual is an outlier, which the evidence omits.
_OUTLIER_THRESHOLD, _NO_OUTLIER_THRESHOLD = 4.0, 1e10
# No target is weighted as if its noise were further than this factor from the typical one.
_MAX_RELATIVE_NOISE = 8.0
# Rows are padded to this number times a power of 2, so that few shapes are compiled.
_MIN_CAPACITY = 128


class Hyperparameters(NamedTuple):
    """What the networks of an ensemble share.

    Attributes:
        prior_precision: The precision of the prior on each weight.
        noise_std: The noise of each target, which `relative_noise` multiplies.
        precision_multiplier: A factor on the precision that maximizes the evidence.
    """

    prior_precision: Any
    noise_std: Any
    precision_multiplier: Any


class Ensemble(NamedTuple):
    """The `params` of the network that leaves out each fold, and their `hyperparameters`."""

    params: list[Any]
    hyperparameters: Hyperparameters


class _Rows(NamedTuple):
    """The padded data on the device.

    Attributes:
        x: The inputs.
        y: The targets.
        relative_noise: The factor on `noise_std` that each target is weighted with.
        outlier_threshold: The largest residual of each target's quadratic loss, in those units.
        rejects_outliers: As in `Trainer`.
    """

    x: Any
    y: Any
    relative_noise: Any
    outlier_threshold: Any
    rejects_outliers: Any


def is_exact(params: Any) -> bool:
    """Returns whether a network is small enough for the full covariance."""
    return optax.tree.size(params) <= _MAX_EXACT_WEIGHT_COUNT


def _make_optimizer(params: Any, **options: Any) -> optax.GradientTransformation:
    """Returns IVON for a plain loop at the mean, which finds the mode that `laplace` needs."""
    is_small = optax.tree.size(params) <= _MAX_KRONECKER_WEIGHT_COUNT
    covariance: Any = "kronecker" if is_small else "diagonal"
    return bo.auto_ivon(
        0.1, batch_size=_BATCH_SIZE, temperature=1.0, covariance=covariance, **options
    )


@functools.partial(jax.jit, static_argnums=0)
def _init_params(model: Model, seed: Any, x: jax.Array) -> Any:
    # The default generator takes seconds to compile for a CPU.
    return model.init(jax.random.key(seed, impl="rbg"), x)


@jax.jit
def _init_state(params: Any, dataset_size: Any, prior_precision: Any) -> Any:
    optimizer = _make_optimizer(params, dataset_size=dataset_size, prior_precision=prior_precision)
    return optimizer.init(params)


def _compute_robust_loss(
    scores: jax.Array, threshold: jax.Array, rejects_outliers: Any
) -> jax.Array:
    """Returns `scores`² / 2 up to `threshold`, and beyond it a logarithm or else Huber's line."""
    ratios = jnp.maximum(jnp.abs(scores) / threshold, 1)
    tail = threshold**2 * (0.5 + jnp.where(rejects_outliers, jnp.log(ratios), ratios - 1))
    return jnp.where(ratios > 1, tail, scores**2 / 2)


@functools.partial(jax.jit, static_argnums=0)
def _take_steps(
    model: Model,
    carry: tuple[Any, Any],
    rows: _Rows,
    hyperparameters: Hyperparameters,
    sizes: dict[str, Any],
    batches: jax.Array,
    step_count: Any,
) -> tuple[Any, Any]:
    """Returns the parameters and the optimizer's state after the first `step_count` `batches`."""
    optimizer = _make_optimizer(carry[0], prior_precision=hyperparameters.prior_precision, **sizes)

    def compute_loss(params: Any, batch: jax.Array) -> jax.Array:
        outputs = model(params, rows.x[batch])
        if model.is_classifier:
            return -Categorical().log_prob(outputs, rows.y[batch]).mean()
        noise_std = hyperparameters.noise_std[None] * rows.relative_noise[batch]
        scores = (outputs - rows.y[batch]) / noise_std
        losses = _compute_robust_loss(scores, rows.outlier_threshold[batch], rows.rejects_outliers)
        return losses.sum(1).mean()

    def take_step(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        grads = jax.grad(compute_loss)(params, batches[index])
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, step_count, take_step, carry)


@functools.partial(jax.jit, static_argnums=0)
def _compute_laplace(
    model: Model, params: Any, rows: _Rows, weights: jax.Array, noise_std: jax.Array
) -> tuple[bo.Posterior, jax.Array, Any]:
    """Returns the posterior, and the prior's precision and the noise that maximize the evidence."""
    covariance: Any = "full" if is_exact(params) else "kronecker"
    key = jax.random.key(0)
    if model.is_classifier:
        data = rows.x, (rows.y, weights)
        result = bo.laplace(key, model, params, data, Categorical(), covariance=covariance)
        return result.posterior, result.prior_precision, noise_std
    scores = (model(params, rows.x) - rows.y) / (noise_std[None] * rows.relative_noise)
    target_weights = weights[:, None] * (jnp.abs(scores) <= rows.outlier_threshold)
    result = bo.laplace(
        key,
        lambda params, inputs: model(params, inputs["x"]) / inputs["noise"],
        params,
        (
            {"x": rows.x, "noise": rows.relative_noise},
            (rows.y / rows.relative_noise, target_weights),
        ),
        Gaussian(None if is_exact(params) else noise_std),
        covariance=covariance,
    )
    return result.posterior, result.prior_precision, cast(Gaussian, result.likelihood).noise_std


def _map_in_threads(fn: Callable[..., Any], *iterables: Iterable[Any]) -> list[Any]:
    """Returns the results of `map`. A small network's step uses only one core."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        return list(executor.map(fn, *iterables))


@dataclasses.dataclass
class Trainer:
    """Trains ensembles on one data set.

    Attributes:
        model: The network.
        data: The observations.
        relative_noise: Each target's noise over its typical value, or 1 for a classifier.
        is_robust: For each target, whether large residuals are treated as gross errors.
        rng: The source of initial weights and batches.
        progress: Counts the steps of each network.
        rejects_outliers: Whether the gradient of a gross error falls to 0. Until the networks fit
            the data it must stay constant, or they would never learn a narrow peak.
    """

    model: Model
    data: Observations
    relative_noise: np.ndarray
    is_robust: np.ndarray
    rng: np.random.Generator
    progress: tqdm
    rejects_outliers: bool = False

    def _pad_rows(self, values: np.ndarray, fill_value: float = 0) -> np.ndarray:
        doubling_count = max(math.ceil(math.log2(len(values) / _MIN_CAPACITY)), 0)
        return prediction.pad_rows(values, _MIN_CAPACITY * 2**doubling_count, fill_value)

    @functools.cached_property
    def _rows(self) -> _Rows:
        clipped = np.clip(self.relative_noise, 1 / _MAX_RELATIVE_NOISE, _MAX_RELATIVE_NOISE)
        threshold = _OUTLIER_THRESHOLD * np.maximum(self.relative_noise / clipped, 1)
        threshold = np.where(self.is_robust, threshold, _NO_OUTLIER_THRESHOLD)
        x, y = self._pad_rows(self.data.x), self._pad_rows(self.data.y)
        clipped, threshold = (self._pad_rows(a.astype(np.float32), 1) for a in (clipped, threshold))
        return jax.device_put(_Rows(x, y, clipped, threshold, self.rejects_outliers))

    def _get_weights(self, fold: int) -> np.ndarray:
        return self.data.weights * (self.data.folds != fold)

    def init_ensemble(self, hyperparameters: Hyperparameters) -> Ensemble:
        """Returns networks with random weights."""
        seeds = self.rng.integers(2**31, size=FOLD_COUNT, dtype=np.int32)
        return Ensemble(
            [_init_params(self.model, s, self.data.x[:1]) for s in seeds], hyperparameters
        )

    def _train_member(
        self,
        hyperparameters: Hyperparameters,
        round_steps: int,
        total_steps: int,
        fold: int,
        carry: tuple[Any, Any],
        rng: np.random.Generator,
    ) -> tuple[Any, Any]:
        """Returns the parameters and the optimizer's state after one round."""
        weights = self._get_weights(fold)
        sizes = {"dataset_size": np.float32(weights.sum()), "num_steps": np.float32(total_steps)}
        for start in range(0, round_steps, _STEPS_PER_CALL):
            shape = _STEPS_PER_CALL, _BATCH_SIZE
            batches = rng.choice(len(weights), shape, p=weights / weights.sum()).astype(np.int32)
            step_count = min(_STEPS_PER_CALL, round_steps - start)
            carry = jax.block_until_ready(
                _take_steps(
                    self.model, carry, self._rows, hyperparameters, sizes, batches, step_count
                )
            )
            self.progress.update(step_count)
        return carry

    def _run_laplace(self, ensemble: Ensemble, fold: int) -> tuple[bo.Posterior, Any, Any]:
        weights = self._pad_rows(self._get_weights(fold).astype(np.float32))
        params, noise_std = ensemble.params[fold], ensemble.hyperparameters.noise_std
        return jax.device_get(_compute_laplace(self.model, params, self._rows, weights, noise_std))

    def predict_out_of_fold(self, ensemble: Ensemble) -> np.ndarray:
        """Returns each row's outputs from the network that did not train on it."""
        return prediction.map_out_of_fold(
            functools.partial(prediction.compute_outputs, self.model), ensemble.params, self.data
        )

    def _estimate_out_of_fold_noise(self, ensemble: Ensemble) -> np.ndarray:
        _, _, relative_noise, threshold = (
            np.asarray(x)[: len(self.data.x)] for x in self._rows[:4]
        )
        residuals = (self.predict_out_of_fold(ensemble) - self.data.y) / relative_noise
        limit = threshold * ensemble.hyperparameters.noise_std
        weights = self.data.weights[:, None] * np.where(np.abs(residuals) <= limit, 1, 1e-30)
        return np.sqrt(np.average(residuals**2, 0, weights))

    def _update_hyperparameters(self, ensemble: Ensemble, fold: int) -> Hyperparameters:
        """Returns those that maximize the evidence of one network, which all others adopt."""
        previous = ensemble.hyperparameters
        _, precision, noise_std = self._run_laplace(ensemble, fold)
        if not (is_exact(ensemble.params[0]) or self.model.is_classifier):
            noise_std = self._estimate_out_of_fold_noise(ensemble)
        precision = np.clip(previous.precision_multiplier * precision, *_PRECISION_BOUNDS)
        noise_std = np.clip(noise_std, _MIN_NOISE_RATIO * previous.noise_std, 1)
        # A network that interpolates its rows has no evidence for the noise, which is then NaN.
        noise_std = np.where(np.isnan(noise_std), previous.noise_std, noise_std)
        return previous._replace(
            prior_precision=np.float32(precision), noise_std=np.float32(noise_std)
        )

    def train_ensemble(self, ensemble: Ensemble, step_count: int) -> Ensemble:
        """Returns `ensemble` after `step_count` steps, with new hyperparameters every round."""
        size, precision = (
            np.float32(self.data.weights.sum()),
            ensemble.hyperparameters.prior_precision,
        )
        carries = [(params, _init_state(params, size, precision)) for params in ensemble.params]
        round_ends = np.linspace(0, step_count, _ROUND_COUNT + 1).astype(int)
        for index, round_steps in enumerate(np.diff(round_ends).tolist()):
            train_member = functools.partial(
                self._train_member, ensemble.hyperparameters, round_steps, step_count
            )
            carries = _map_in_threads(
                train_member, range(FOLD_COUNT), carries, self.rng.spawn(FOLD_COUNT)
            )
            ensemble = ensemble._replace(params=[params for params, _ in carries])
            hyperparameters = self._update_hyperparameters(ensemble, index % FOLD_COUNT)
            ensemble = ensemble._replace(hyperparameters=hyperparameters)
        return ensemble

    def compute_posteriors(self, ensemble: Ensemble) -> list[bo.Posterior]:
        """Returns the Laplace posterior of each network."""
        posteriors = [self._run_laplace(ensemble, fold)[0] for fold in range(FOLD_COUNT)]
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(posteriors)):
            raise ValueError(
                "Training gave values that are not finite. Check `module` for overflow."
            )
        return posteriors
