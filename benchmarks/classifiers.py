"""Trains, tunes and evaluates a classifier with any of the optimizers."""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import bayesopt_optax as bo
from benchmarks import training
from benchmarks.data import Split

# The `covariance` argument of `auto_ivon`, by optimizer name.
IVON_COVARIANCES = {"Diagonal": "diagonal", "Kronecker": "kronecker"}


class TrainingConfig(NamedTuple):
    """The model, the batch size and the number of updates, which all optimizers share."""

    model: nn.Module
    batch_size: int
    step_count: int


class IVONSetting(NamedTuple):
    """The hyperparameters of `auto_ivon`. None selects an argument's default."""

    learning_rate: float
    prior_precision: float | None
    temperature: float | None


class BaselineSetting(NamedTuple):
    """The hyperparameters of an optimizer without a posterior over the weights."""

    learning_rate: float
    weight_decay: float


Setting = IVONSetting | BaselineSetting


class Predictions(NamedTuple):
    """The log-probabilities of one trained model for the validation and the test examples."""

    validation: jax.Array
    test: jax.Array


class TuningResult(NamedTuple):
    """The result of a grid search.

    Attributes:
        best_setting: The setting with the lowest validation NLL.
        validation_nlls: The validation NLL of each setting, with seed 0.
        best_predictions: The predictions of `best_setting`, for each seed.
        untuned_predictions: The predictions of the first setting in the grid, with seed 0.
        median_seconds: The median CPU time of a training run.
    """

    best_setting: Setting
    validation_nlls: list[float]
    best_predictions: list[Predictions]
    untuned_predictions: Predictions
    median_seconds: float


def _make_optimizer(
    name: str, setting: Setting, config: TrainingConfig, train: Split
) -> tuple[Any, training.GradFn]:
    """Returns the optimizer `name` with `setting`, and its `GradFn`, for `config` and `train`."""
    loss_fn = training.make_cross_entropy_loss(config.model)
    if name in IVON_COVARIANCES:
        tx = bo.auto_ivon(
            setting.learning_rate,
            dataset_size=train.y.size,
            batch_size=train.y[: config.batch_size].size,
            num_steps=config.step_count,
            prior_precision=setting.prior_precision,
            temperature=setting.temperature,
            covariance=IVON_COVARIANCES[name],
        )
        return tx, bo.sampled_value_and_grad(loss_fn)
    muon = functools.partial(optax.contrib.muon, consistent_rms=0.2)
    make_tx = {"AdamW": optax.adamw, "VSGD": bo.vsgd, "Muon": muon}[name]
    schedule = training.make_warmup_cosine_schedule(setting.learning_rate, config.step_count)
    tx = make_tx(schedule, weight_decay=setting.weight_decay)
    return tx, training.make_deterministic_grad_fn(loss_fn)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _train_classifier(
    name: str,
    model: nn.Module,
    batch_size: int,
    step_count: Any,
    setting: Setting,
    seed: int,
    train: Split,
) -> tuple[Any, optax.OptState]:
    """Returns the parameters and the state after the optimizer `name` trains `model` on `train`."""
    init_key, train_key = jax.random.split(jax.random.key(seed))
    config = TrainingConfig(model, batch_size, step_count)
    tx, grad_fn = _make_optimizer(name, setting, config, train)
    params = model.init(init_key, train.x[:1])
    return training.train_model(train_key, tx, grad_fn, params, train, batch_size, step_count)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict_log_probs(
    name: str, model: nn.Module, params: Any, state: Any, x: jax.Array
) -> jax.Array:
    """Returns the log-probabilities for `x`, averaged over the posterior if `name` has one."""
    if name not in IVON_COVARIANCES:
        return jax.nn.log_softmax(model.apply(params, x))
    posterior = bo.Posterior.from_state(state, params)
    return bo.predict_classes(jax.random.key(0), posterior, model.apply, x).log_probs


def tune_optimizer(
    name: str, config: TrainingConfig, grid: Sequence[tuple], splits: Sequence[Split]
) -> TuningResult:
    """Trains with each setting in `grid` and seed 0, and with the best one and seeds 1 and 2.

    Args:
        name: The name of the optimizer.
        config: The model, the batch size and the number of updates.
        grid: The field values of each `Setting` to compare by validation NLL.
        splits: The training, validation and test data.
    """
    train, validation, test = splits
    setting_type = IVONSetting if name in IVON_COVARIANCES else BaselineSetting
    # An integer in a setting would cause a recompilation.
    settings = [setting_type(*jax.tree.map(float, values)) for values in grid]
    durations = []

    def train_and_time(setting: Setting, seed: int) -> Any:
        start_time = time.process_time()
        run = jax.block_until_ready(_train_classifier(name, *config, setting, seed, train))
        durations.append(time.process_time() - start_time)
        return run

    def predict_split(run: Any, split: Split) -> jax.Array:
        return _predict_log_probs(name, config.model, *run, split.x)

    def predict_held_out(run: Any) -> Predictions:
        return Predictions(predict_split(run, validation), predict_split(run, test))

    grid_runs = [train_and_time(setting, 0) for setting in settings]
    validation_nlls = [
        float(compute_metrics(predict_split(run, validation), validation.y)[1]) for run in grid_runs
    ]
    for setting, nll in zip(settings, validation_nlls, strict=True):
        print(f"{name}, {config.step_count} steps, {setting}: validation NLL {nll:.3f}", flush=True)
    best_index = int(np.nanargmin(validation_nlls))
    best_setting = settings[best_index]
    best_runs = [grid_runs[best_index], *(train_and_time(best_setting, seed) for seed in (1, 2))]
    return TuningResult(
        best_setting=best_setting,
        validation_nlls=validation_nlls,
        best_predictions=[predict_held_out(run) for run in best_runs],
        untuned_predictions=predict_held_out(grid_runs[0]),
        median_seconds=float(np.median(durations)),
    )


def apply_temperature_scaling(
    validation_logits: jax.Array, validation_labels: jax.Array, logits: jax.Array
) -> jax.Array:
    """Returns the log-probabilities of `logits` after temperature scaling.

    The temperature minimizes the NLL of `validation_labels` under `validation_logits`.
    """

    def compute_validation_nll(temperature: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(validation_logits / temperature)
        return compute_metrics(log_probs, validation_labels)[1]

    temperatures = jnp.geomspace(0.1, 10, 300)
    nlls = jax.lax.map(compute_validation_nll, temperatures)
    return jax.nn.log_softmax(logits / temperatures[nlls.argmin()])


@jax.jit
def compute_metrics(log_probs: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the accuracy in percent, the NLL and the ECE of `log_probs` for `labels`.

    The NLL of a diverged run is NaN.
    """
    accuracy = 100 * jnp.mean(log_probs.argmax(-1) == labels)
    nll = bo.metrics.nll(log_probs, labels, log=True)
    return jnp.stack([accuracy, nll, bo.metrics.ece(jnp.exp(log_probs), labels)])
