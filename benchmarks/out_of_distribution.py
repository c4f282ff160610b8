"""Compares `laplace` with ensembles and laplax at out-of-distribution (OOD) detection."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_digits

import bayesopt_optax as bo
from benchmarks import classifiers, data, models, report, training
from benchmarks.data import Split

KEY, LIKELIHOOD = jax.random.key(0), bo.likelihoods.Categorical()
BATCH_SIZE, EPOCH_COUNT, ENSEMBLE_SIZE, SEED_COUNT = 128, 10, 5, 3
# Each model, and the shape of one input.
MODELS = {"MLP": (models.MLP((96, 96)), (196,)), "CNN": (models.SmallCNN(), (14, 14, 1))}

# `predict_fn(x)` returns the log-probabilities, and an uncertainty score for each input.
PredictFn = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def make_ood_inputs(images: jax.Array) -> list[jax.Array]:
    """Returns handwritten digits, `images` rotated by 90°, and uniform noise.

    All have the pixel range and the per-example shape of `images`.
    """
    min_value, value_range = images.min(), images.max() - images.min()
    digits = jax.image.resize(load_digits().images / 16, (1797, 14, 14), "bilinear")
    rotated = jnp.rot90(images[:2000].reshape(-1, 14, 14), axes=(1, 2))
    noise = jax.random.uniform(KEY, (2000, 14, 14))
    ood_inputs = min_value + value_range * digits, rotated, min_value + value_range * noise
    return [x.reshape(-1, *images.shape[1:]) for x in ood_inputs]


@functools.partial(jax.jit, static_argnums=0)
def train_with_adamw(model: nn.Module, seed: int, train: Split) -> Any:
    """Returns the parameters of `model` after `EPOCH_COUNT` epochs of AdamW on `train`."""
    key, step_count = jax.random.key(seed), EPOCH_COUNT * len(train.y) // BATCH_SIZE
    tx = optax.adamw(training.make_warmup_cosine_schedule(0.01, step_count), weight_decay=0.1)
    grad_fn = training.make_deterministic_grad_fn(training.make_cross_entropy_loss(model))
    params = model.init(key, train.x[:1])
    return training.train_model(key, tx, grad_fn, params, train, BATCH_SIZE, step_count)[0]


def fit_laplace(model: nn.Module, params: Any, train: Split) -> Any:
    """Returns the result of `laplace` with default arguments, for `model` at `params`."""
    return bo.laplace(KEY, model.apply, params, train, LIKELIHOOD)


def time_call(fn: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Returns `fn(*args)` and its wall-clock time in seconds."""
    start_time = time.perf_counter()
    return jax.block_until_ready(fn(*args)), time.perf_counter() - start_time


def time_warm_and_cold(fn: Callable[..., Any], *args: Any) -> tuple[Any, tuple[float, float]]:
    """Returns `fn(*args)`, and its times in seconds without and with compilation."""
    jax.clear_caches()
    _, cold_seconds = time_call(fn, *args)
    result, warm_seconds = time_call(fn, *args)
    return result, (warm_seconds, cold_seconds)


def compute_metrics(predict_fn: PredictFn, test: Split) -> list[float]:
    """Returns the NLL of `predict_fn` on `test`, its AUROC for each OOD set, and their mean."""
    log_probs, uncertainty = predict_fn(test.x)
    aurocs = [bo.metrics.auroc(uncertainty, predict_fn(x)[1]) for x in make_ood_inputs(test.x)]
    return [bo.metrics.nll(log_probs, test.y, log=True), *aurocs, np.mean(aurocs)]


def make_posterior_predict_fn(
    posterior: Any, model: nn.Module, uncertainty_field: str = "epistemic", **options: Any
) -> PredictFn:
    """Returns a `PredictFn` that calls `predict_classes` with `posterior`, `model` and `options`.

    The uncertainty score is the result's attribute `uncertainty_field`.
    """

    def predict_fn(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        prediction = bo.predict_classes(KEY, posterior, model.apply, x, **options)
        return prediction.log_probs, getattr(prediction, uncertainty_field)

    return predict_fn


def make_softmax_predict_fn(model: nn.Module, params: Any, validation: Split) -> PredictFn:
    """Returns a `PredictFn` that is temperature-scaled on `validation`, and scores by entropy."""
    validation_logits = model.apply(params, validation.x)

    def predict_fn(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_probs = classifiers.apply_temperature_scaling(
            validation_logits, validation.y, model.apply(params, x)
        )
        return log_probs, -jnp.sum(jnp.exp(log_probs) * log_probs, -1)

    return predict_fn


def make_ensemble(member_params: Sequence[Any]) -> bo.Mixture:
    """Returns a `Mixture` with a zero-variance posterior at each of `member_params`."""
    stacked_params = jax.tree.map(lambda *leaves: jnp.stack(leaves), *member_params)
    return bo.Mixture(bo.Posterior(stacked_params, optax.tree.zeros_like(stacked_params)))


def fit_methods(
    model: nn.Module, seed: int, train: Split, validation: Split
) -> tuple[dict[str, PredictFn], float]:
    """Returns each method's `PredictFn` by name, and the time of `laplace` in training epochs.

    Each `seed` has a separate ensemble of `model`. The other methods use its first member.
    """
    member_seeds = range(ENSEMBLE_SIZE * seed, ENSEMBLE_SIZE * (seed + 1))
    runs = [time_call(train_with_adamw, model, member_seed, train) for member_seed in member_seeds]
    member_params, member_seconds = zip(*runs, strict=True)
    params, ensemble = member_params[0], make_ensemble(member_params)
    result, laplace_seconds = time_call(fit_laplace, model, params, train)
    calibration = bo.calibrate(
        KEY, result.posterior, model.apply, validation.x, targets=validation.y
    )
    predict_fns = {
        "Softmax, temperature-scaled": make_softmax_predict_fn(model, params, validation),
        "Ensemble of five, total entropy": make_posterior_predict_fn(
            ensemble, model, "total", num_samples=1
        ),
        "Ensemble of five": make_posterior_predict_fn(ensemble, model, num_samples=1),
        "`laplace`": make_posterior_predict_fn(result.posterior, model),
        "`laplace`, calibrated": make_posterior_predict_fn(
            result.posterior, model, calibration=calibration
        ),
    }
    return predict_fns, laplace_seconds / member_seconds[-1] * EPOCH_COUNT


def _format_metrics(metrics_by_seed: Sequence[Sequence[float]]) -> list[str]:
    """Returns the mean and the standard deviation of each column of `metrics_by_seed`."""
    return [report.format_mean_std(values, 3) for values in np.transpose(metrics_by_seed)]


def compare_with_ensembles(model_name: str, flat_splits: Sequence[Split]) -> list[list[str]]:
    """Returns a table row for each method, for `MODELS[model_name]` on `flat_splits`."""
    model, input_shape = MODELS[model_name]
    train, validation, test = (Split(x.reshape(-1, *input_shape), y) for x, y in flat_splits)
    metrics_by_method, laplace_epoch_counts = {}, []
    for seed in range(SEED_COUNT):
        predict_fns, laplace_epoch_count = fit_methods(model, seed, train, validation)
        laplace_epoch_counts.append(laplace_epoch_count)
        for method, predict_fn in predict_fns.items():
            metrics_by_method.setdefault(method, []).append(compute_metrics(predict_fn, test))
    laplace_cost = f"{np.mean(laplace_epoch_counts[1:]):.1f}"  # Seed 0 includes compilation.
    ensemble_cost = str((ENSEMBLE_SIZE - 1) * EPOCH_COUNT)
    costs = ["0", ensemble_cost, ensemble_cost, laplace_cost, laplace_cost]
    return [
        [f"{model_name}: {method}", cost, *_format_metrics(metrics)]
        for (method, metrics), cost in zip(metrics_by_method.items(), costs, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 3))
def compute_laplax_eigenpairs(model: nn.Module, params: Any, train: Split, rank: int) -> Any:
    """Returns the top `rank` eigenvectors and eigenvalues of the GGN, from laplax's Lanczos."""
    from laplax.curv import create_ggn_mv
    from laplax.curv.lanczos import lanczos_lowrank

    batch = {"input": train.x, "target": train.y}
    ggn_product = create_ggn_mv(
        lambda input, params: model.apply(params, input), params, batch, "cross_entropy"
    )
    terms = lanczos_lowrank(ggn_product, key=KEY, layout=params, rank=rank, calc_dtype=jnp.float32)
    return terms.U, terms.S


def sample_low_rank_posterior(
    params: Any, eigenvectors: jax.Array, eigenvalues: jax.Array, prior_precision: jax.Array
) -> Any:
    """Returns 32 stacked samples from a Gaussian with the mean `params`.

    Its precision is `prior_precision` plus the low-rank matrix of `eigenvectors` and `eigenvalues`.
    """
    mean, unravel = ravel_pytree(params)
    noise = jax.random.normal(KEY, (32, len(mean)))
    std_ratios = jnp.sqrt(prior_precision / (prior_precision + jnp.maximum(eigenvalues, 0)))
    noise -= noise @ eigenvectors * (1 - std_ratios) @ eigenvectors.T
    return jax.vmap(unravel)(mean + noise / jnp.sqrt(prior_precision))


def compare_with_laplax(flat_splits: Sequence[Split]) -> list[list[str]]:
    """Returns the table rows for `laplace` and laplax, on 5,000 training images of `flat_splits`.

    Both use the same MLP, and the prior precision that `laplace` selects.
    """
    model, train, test = models.MLP((64,)), flat_splits[0].take(slice(5000)), flat_splits[2]
    metrics_by_method = {}
    for seed in range(SEED_COUNT):
        params = train_with_adamw(model, seed, train)
        result, durations = time_warm_and_cold(fit_laplace, model, params, train)
        runs = {"`laplace`": (result.posterior, durations)}
        for rank in (100, 400):
            eigenpairs, durations = time_warm_and_cold(
                compute_laplax_eigenpairs, model, params, train, rank
            )
            samples = sample_low_rank_posterior(params, *eigenpairs, result.prior_precision)
            posterior = bo.Samples(result.posterior, samples)
            runs[f"laplax, Lanczos of rank {rank}"] = posterior, durations
        for method, (posterior, durations) in runs.items():
            nll, *_, mean_auroc = compute_metrics(make_posterior_predict_fn(posterior, model), test)
            metrics_by_method.setdefault(method, []).append([nll, mean_auroc, *durations])
    return [[method, *_format_metrics(metrics)] for method, metrics in metrics_by_method.items()]


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("directory", type=Path, help="the directory of Fashion-MNIST's IDX files")
    parser.add_argument("--only", choices=("ensembles", "laplax"), help="the comparison to run")
    args = parser.parse_args()
    flat_splits = data.load_fashion_mnist(args.directory)
    if args.only != "laplax":
        rows = [row for name in MODELS for row in compare_with_ensembles(name, flat_splits)]
        header = ["Method", "Extra epochs", "NLL", "Digits", "Rotated", "Noise", "Mean AUROC"]
        report.publish_table("out-of-distribution", report.format_table(header, rows), args.write)
    if args.only != "ensembles":
        rows = compare_with_laplax(flat_splits)
        header = ["Method", "NLL", "Mean AUROC", "Time, s", "Time with compilation, s"]
        report.publish_table("laplax", report.format_table(header, rows), args.write)


if __name__ == "__main__":
    main()
