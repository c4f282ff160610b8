"""Plots `laplace` against a Gaussian process, and untuned IVON against tuned AdamW."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import bayesopt_optax as bo

KEY = jax.random.key(0)
STEP_COUNT, BATCH_SIZE, SEED_COUNT = 2000, 64, 3
TARGET_NOISE_STD, PIXEL_NOISE_STDS = 0.1, np.linspace(0, 0.4, 5)
REGRESSOR = nn.Sequential(
    [nn.Dense(50, bias_init=nn.initializers.normal(1.0)), nn.tanh, nn.Dense(1)]
)
CLASSIFIER = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
# IVON is not tuned. AdamW uses the weight decay with the lowest validation NLL.
IVON_OPTIONS = {"IVON, defaults": {}, "IVON, Kronecker": {"covariance": "kronecker"}}
WEIGHT_DECAYS = 0.01, 0.1, 0.5


def train_model(
    key: jax.Array, tx: Any, grad_fn: Callable, model: nn.Module, x: Any, y: Any
) -> tuple[Any, optax.OptState]:
    """Returns the parameters and the state after `tx` and `grad_fn` fit `model` to `x` and `y`."""

    def train_step(carry: Any, indices: jax.Array) -> tuple[Any, None]:
        params, state = carry
        _, grads, state = grad_fn(key, state, params, x[indices], y[indices])
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    params = model.init(key, x)
    batch_indices = jax.random.randint(key, (STEP_COUNT, BATCH_SIZE), 0, len(y))
    return jax.lax.scan(train_step, (params, tx.init(params)), batch_indices)[0]


def train_with_adamw(
    key: jax.Array, weight_decay: float, loss_fn: Callable, model: nn.Module, x: Any, y: Any
) -> Any:
    """Returns the parameters of `model` after AdamW with `weight_decay` minimizes `loss_fn`."""

    def grad_fn(key: jax.Array, state: Any, params: Any, *batch: jax.Array) -> Any:
        return None, jax.grad(loss_fn)(params, *batch), state

    tx = optax.adamw(optax.cosine_decay_schedule(0.01, STEP_COUNT), weight_decay=weight_decay)
    return train_model(key, tx, grad_fn, model, x, y)[0]


def compute_squared_error(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the mean L2 loss of `REGRESSOR` with `params` on `x` and `y`."""
    return optax.l2_loss(REGRESSOR.apply(params, x), y).mean()


def compute_cross_entropy(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the mean NLL of `CLASSIFIER` with `params` on `x` and `y`."""
    return optax.softmax_cross_entropy_with_integer_labels(CLASSIFIER.apply(params, x), y).mean()


@jax.jit
def fit_predict_regression(x: jax.Array, y: jax.Array, x_test: jax.Array) -> bo.Moments:
    """Trains with AdamW on `x` and `y`, and returns the predictive moments for `x_test`.

    `laplace` estimates the prior precision, the observation noise and the posterior covariance.
    """
    params = train_with_adamw(KEY, 0.01, compute_squared_error, REGRESSOR, x, y)
    result = bo.laplace(KEY, REGRESSOR.apply, params, (x, y), bo.likelihoods.Gaussian())
    return bo.predict(None, result.posterior, REGRESSOR.apply, x_test, num_samples=None)


def plot_regression(network_ax: Any, gp_ax: Any) -> None:
    """Plots the network's predictions on `network_ax`, and a Gaussian process's on `gp_ax`."""
    rng, x_test = np.random.default_rng(0), np.linspace(-2.6, 2.6, 200)[:, None]
    x = rng.uniform(1, 2, (100, 1)) * rng.choice([-1, 1], (100, 1))
    y = np.sin(2 * x) + TARGET_NOISE_STD * rng.normal(size=x.shape)
    moments = fit_predict_regression(x, y, x_test)
    gp = GaussianProcessRegressor(1.0 * kernels.RBF(), alpha=TARGET_NOISE_STD**2).fit(x, y)
    panels = {
        "Network, after laplace": (network_ax, moments.mean[:, 0], moments.variance[:, 0] ** 0.5),
        "Gaussian process": (gp_ax, *gp.predict(x_test, return_std=True)),
    }
    for title, (ax, mean, std) in panels.items():
        ax.fill_between(x_test[:, 0], mean - 1.96 * std, mean + 1.96 * std, alpha=0.3, label="95%")
        ax.plot(x_test, mean, label="Mean")
        ax.plot(x_test, np.sin(2 * x_test), "k:", label="Ground truth")
        ax.plot(x, y, "k.", markersize=3)
        ax.set(title=title, xlabel="x", ylim=(-2.2, 2.2))
    network_ax.legend(loc="lower left", fontsize=8)


def fit_posterior(key: jax.Array, name: str, weight_decay: float, x: Any, y: Any) -> bo.Posterior:
    """Returns the posterior of the optimizer `name`. Only AdamW uses `weight_decay`."""
    if name in IVON_OPTIONS:
        sizes = {"dataset_size": len(y), "batch_size": BATCH_SIZE, "num_steps": STEP_COUNT}
        tx = bo.auto_ivon(0.1, **sizes, **IVON_OPTIONS[name])
        grad_fn = bo.sampled_value_and_grad(compute_cross_entropy)
        params, state = train_model(key, tx, grad_fn, CLASSIFIER, x, y)
        return bo.Posterior.from_state(state, params)
    # The variance of this posterior is zero, so `calibrate` reduces to temperature scaling.
    params = train_with_adamw(key, weight_decay, compute_cross_entropy, CLASSIFIER, x, y)
    return bo.Posterior(params, jax.tree.map(lambda _: 0.0, params))


@functools.partial(jax.jit, static_argnums=0)
def fit_predict_classes(
    name: str, weight_decay: float, seed: int, train: Any, validation: Any, x_test: Any
) -> list[jax.Array]:
    """Returns the log-probabilities for the inputs of `validation` and for `x_test`.

    The optimizer `name` trains on `train`, and its posterior is calibrated on `validation`.
    """
    key, (x_validation, y_validation) = jax.random.key(seed), validation
    posterior = fit_posterior(key, name, weight_decay, *train)
    calibration = bo.calibrate(key, posterior, CLASSIFIER.apply, x_validation, targets=y_validation)
    return [
        bo.predict_classes(key, posterior, CLASSIFIER.apply, x, calibration=calibration).log_probs
        for x in (x_validation, x_test)
    ]


def load_digit_splits() -> tuple[Any, Any, Any]:
    """Returns the (images, labels) for training, validation and testing.

    The test images have a leading axis with one entry for each of `PIXEL_NOISE_STDS`.
    """
    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    split_indices = np.split(rng.permutation(len(labels)), [1100, 1400])
    train, validation, (x, y) = ((images[index] / 16, labels[index]) for index in split_indices)
    noisy_x = x + PIXEL_NOISE_STDS[:, None, None] * rng.normal(size=x.shape)
    return train, validation, (noisy_x, y)


def evaluate_optimizer(name: str, train: Any, validation: Any, test: Any) -> tuple[Any, Any]:
    """Returns the metrics on `test` of the optimizer `name`, with one row for each seed.

    They are the accuracy in percent without noise, and the NLL at each noise level.
    """
    (_, y_validation), (x_test, y_test) = validation, test

    def compute_validation_nll(weight_decay: float) -> jax.Array:
        log_probs, _ = fit_predict_classes(name, weight_decay, 0, train, validation, x_test)
        return bo.metrics.nll(log_probs, y_validation, log=True)

    weight_decay = 0.0 if name in IVON_OPTIONS else min(WEIGHT_DECAYS, key=compute_validation_nll)
    accuracies, nlls = [], []
    for seed in range(SEED_COUNT):
        _, log_probs = fit_predict_classes(name, weight_decay, seed, train, validation, x_test)
        log_probs_by_noise = np.asarray(log_probs)
        accuracies.append(100 * np.mean(log_probs_by_noise[0].argmax(-1) == y_test))
        nlls.append([bo.metrics.nll(values, y_test, log=True) for values in log_probs_by_noise])
    return np.array(accuracies), np.array(nlls)


def print_metrics(metrics: dict[str, Any]) -> None:
    """Prints a Markdown table of `metrics`, the results of `evaluate_optimizer` by name."""
    print(f"\nHeld-out digits, after calibration, over {SEED_COUNT} seeds")
    print("| Optimizer | Accuracy, % | NLL | NLL at noise 0.2 | NLL at noise 0.4 |")
    print("| --- " * 5 + "|")
    for name, (accuracies, nlls) in metrics.items():
        cells = [name, f"{accuracies.mean():.1f} ± {accuracies.std(ddof=1):.1f}"]
        cells += [f"{column.mean():.3f} ± {column.std(ddof=1):.3f}" for column in nlls.T[::2]]
        print(f"| {' | '.join(cells)} |")


def plot_metrics(ax: Any, metrics: dict[str, Any]) -> None:
    """Plots each optimizer's NLL in `metrics` against the pixel noise, on `ax`."""
    for (name, (_, nlls)), marker in zip(metrics.items(), "os^", strict=True):
        ax.errorbar(PIXEL_NOISE_STDS, nlls.mean(0), nlls.std(0, ddof=1), marker=marker, label=name)
    ax.set(title="Digits, all calibrated", xlabel="Noise added to test pixels", ylabel="NLL")
    ax.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="uncertainty.png", help="the output path of the figure")
    figure_path = parser.parse_args().figure
    figure, axes = plt.subplots(1, 3, figsize=(10.5, 3.3), layout="constrained")
    print("Fitting the regression")
    plot_regression(*axes[:2])
    splits, metrics = load_digit_splits(), {}
    for name in ["AdamW, tuned", *IVON_OPTIONS]:
        print(f"Training on digits: {name}")
        metrics[name] = evaluate_optimizer(name, *splits)
    print_metrics(metrics)
    plot_metrics(axes[2], metrics)
    figure.savefig(figure_path, dpi=100)
    print(f"\nSaved {figure_path}")


if __name__ == "__main__":
    main()
