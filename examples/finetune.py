"""Fine-tunes a pretrained ResNet-18 on 300 handwritten digits, with LoRA and a new head.

The weights are timm's `resnet18.a1_in1k`, from the Hugging Face hub or from a directory. Only the
adapters and the head are parameters, so frozen weights have no optimizer state, noise or gradient.
AdamW is tuned over four settings, and `laplace` then adds a posterior to its result. IVON is tuned
over the two settings of the manual's fine-tuning recipe, with a Kronecker covariance and a prior
centered on the initial parameters. Both select by validation NLL. The last row is `auto_ivon` with
default arguments: a diagonal covariance and no `prior`. Each row is tested with three seeds.
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from tqdm import tqdm

import bayesopt_optax as bo

TRAIN_SIZE, VALIDATION_SIZE, IMAGE_SIZE, RANK = 300, 500, 64, 4
BATCH_SIZE, STEP_COUNT, SAMPLE_COUNT = 16, 400, 16
ADAPTED_LAYERS = ("layer4.1.conv1", "layer4.1.conv2")
GRIDS = {
    # The learning rate and the weight decay.
    "AdamW": [(0.003, 0.01), (0.003, 1.0), (0.01, 0.01), (0.01, 0.3)],
    # The learning rate, the prior precision and the temperature.
    "IVON, recipe": [(0.1, 10.0, 0.1), (0.1, 0.3, 0.01)],
    # The learning rate.
    "IVON, defaults": [(0.1,)],
}
# The pretrained arrays, by their names in the checkpoint.
Weights = dict[str, jax.Array]


class Split(NamedTuple):
    """The frozen layers' outputs for each image, and its label."""

    features: jax.Array
    labels: jax.Array


def apply_convolution(frozen: Weights, name: str, x: jax.Array, stride: int = 1) -> jax.Array:
    """Returns the convolution `name` of `frozen` applied to `x`, with `stride`.

    It multiplies image patches (im2col), because XLA's CPU convolution is slow inside a loop.
    """
    kernel, image_size = frozen[f"{name}.weight"], x.shape[1]
    kernel_size = kernel.shape[-1]
    padding = (kernel_size // 2, kernel_size // 2)
    x = jnp.pad(x, [(0, 0), padding, padding, (0, 0)])
    patches = [
        x[:, row : row + image_size : stride, column : column + image_size : stride]
        for row, column in np.ndindex(kernel_size, kernel_size)
    ]
    return jnp.concatenate(patches, -1) @ kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))


def apply_batch_norm(frozen: Weights, name: str, x: jax.Array) -> jax.Array:
    """Returns the BatchNorm layer `name` of `frozen` applied to `x`, in inference mode."""
    mean, variance, scale, bias = (
        frozen[f"{name}.{field}"] for field in ("running_mean", "running_var", "weight", "bias")
    )
    return (x - mean) * scale * jax.lax.rsqrt(variance + 1e-5) + bias


def apply_residual_block(frozen: Weights, adapters: Any, name: str, x: jax.Array) -> jax.Array:
    """Returns the block `name` of `frozen` applied to `x`, with any LoRA `adapters` for it."""
    stride = 2 if f"{name}.downsample.0.weight" in frozen else 1

    def apply_layer(index: int, x: jax.Array, stride: int) -> jax.Array:
        outputs = apply_convolution(frozen, f"{name}.conv{index}", x, stride)
        if (adapter := adapters.get(f"{name}.conv{index}")) is not None:
            outputs += x @ adapter["down"] @ adapter["up"]
        return apply_batch_norm(frozen, f"{name}.bn{index}", outputs)

    residual = apply_layer(2, jax.nn.relu(apply_layer(1, x, stride)), 1)
    if stride == 2:
        x = apply_convolution(frozen, f"{name}.downsample.0", x, 2)
        x = apply_batch_norm(frozen, f"{name}.downsample.1", x)
    return jax.nn.relu(x + residual)


@jax.jit
def extract_features(frozen: Weights, images: jax.Array) -> jax.Array:
    """Returns the last block's inputs for `images`. No earlier layer of `frozen` has an adapter."""
    resized_shape = (len(images), IMAGE_SIZE, IMAGE_SIZE, 3)
    x = jax.image.resize(images.reshape(-1, 8, 8, 1) / 16, resized_shape, "bilinear")
    x = (x - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    x = jax.nn.relu(apply_batch_norm(frozen, "bn1", apply_convolution(frozen, "conv1", x, 2)))
    x = jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    block_names = [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]
    for name in block_names[:-1]:
        x = apply_residual_block(frozen, {}, name, x)
    return x


def compute_logits(params: Any, frozen: Weights, features: jax.Array) -> jax.Array:
    """Returns the logits for `features`, with the adapters and the head in `params`."""
    pooled = apply_residual_block(frozen, params, "layer4.1", features).mean((1, 2))
    return pooled @ params["head"] + params["bias"]


def compute_loss(params: Any, frozen: Weights, batch: Split) -> jax.Array:
    """Returns the mean NLL of `batch` under `params` and `frozen`."""
    logits = compute_logits(params, frozen, batch.features)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


def init_params(adapter_keys: Sequence[jax.Array]) -> Any:
    """Returns a zero head, and an adapter whose output is zero for each of `adapter_keys`."""
    params = {"head": jnp.zeros((512, 10)), "bias": jnp.zeros(10)}
    for layer, key in zip(ADAPTED_LAYERS, adapter_keys, strict=True):
        down = jax.random.normal(key, (512, RANK)) / 512**0.5
        params[layer] = {"down": down, "up": jnp.zeros((RANK, 512))}
    return params


def make_optimizer(method: str, setting: Any, initial_params: Any) -> optax.GradientTransformation:
    """Returns the optimizer of `method`, with a `setting` from `GRIDS[method]`.

    The recipe's prior is centered on `initial_params`, where the adapters have no effect.
    """
    sizes = {"dataset_size": TRAIN_SIZE, "batch_size": BATCH_SIZE, "num_steps": STEP_COUNT}
    if method == "IVON, defaults":
        (learning_rate,) = setting
        return bo.auto_ivon(learning_rate, **sizes)
    if method == "IVON, recipe":
        learning_rate, prior_precision, temperature = setting
        prior = bo.Prior(mean=initial_params, precision=prior_precision)
        return bo.auto_ivon(
            learning_rate, **sizes, temperature=temperature, covariance="kronecker", prior=prior
        )
    learning_rate, weight_decay = setting
    unit_schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, STEP_COUNT // 20, STEP_COUNT)
    return optax.adamw(lambda step: learning_rate * unit_schedule(step), weight_decay=weight_decay)


@functools.partial(jax.jit, static_argnums=0)
def train_model(method: str, setting: Any, seed: int, frozen: Weights, train: Split) -> Any:
    """Returns the parameters and the optimizer state after `method` trains with `setting`."""
    key, *adapter_keys = jax.random.split(jax.random.key(seed), 3)
    params = init_params(adapter_keys)
    tx = make_optimizer(method, setting, params)

    def train_step(carry: Any, indices: jax.Array) -> tuple[Any, None]:
        params, state = carry
        batch = Split(train.features[indices], train.labels[indices])
        if method == "AdamW":
            grads = jax.grad(compute_loss)(params, frozen, batch)
        else:
            grad_fn = bo.sampled_value_and_grad(compute_loss)
            _, grads, state = grad_fn(key, state, params, frozen, batch)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    batch_indices = jax.random.randint(key, (STEP_COUNT, BATCH_SIZE), 0, TRAIN_SIZE)
    return jax.lax.scan(train_step, (params, tx.init(params)), batch_indices)[0]


def predict_with_posterior(
    posterior: bo.Posterior, frozen: Weights, features: jax.Array, calibration: Any = None
) -> jax.Array:
    """Returns the log-probabilities for `features` under `posterior`, with any `calibration`."""
    key, options = jax.random.key(0), {"num_samples": SAMPLE_COUNT, "calibration": calibration}
    return bo.predict_classes(key, posterior, compute_logits, frozen, features, **options).log_probs


def predict_log_probs(method: str, run: Any, frozen: Weights, features: jax.Array) -> jax.Array:
    """Returns the log-probabilities for `features`, from the `train_model` result `run`."""
    params, state = run
    if method == "AdamW":
        return jax.nn.log_softmax(jax.jit(compute_logits)(params, frozen, features))
    return predict_with_posterior(bo.Posterior.from_state(state, params), frozen, features)


def fit_laplace(params: Any, frozen: Weights, train: Split, validation: Split) -> tuple[Any, Any]:
    """Returns the Laplace posterior at `params` on `train`, and its calibration on `validation`."""

    def apply_fn(params: Any, features: jax.Array) -> jax.Array:
        return compute_logits(params, frozen, features)

    key, (features, labels) = jax.random.key(0), validation
    posterior = bo.laplace(key, apply_fn, params, train, bo.likelihoods.Categorical()).posterior
    calibration = bo.calibrate(
        key, posterior, compute_logits, frozen, features, targets=labels, num_samples=SAMPLE_COUNT
    )
    return posterior, calibration


def tune_method(method: str, frozen: Weights, train: Split, validation: Split) -> tuple[Any, Any]:
    """Returns the setting of `method` with the lowest NLL on `validation`, and its three runs."""
    grid, grid_runs, nlls = GRIDS[method], [], []
    for setting in tqdm(grid, desc=method):
        grid_runs.append(train_model(method, setting, 0, frozen, train))
        log_probs = predict_log_probs(method, grid_runs[-1], frozen, validation.features)
        nlls.append(float(bo.metrics.nll(log_probs, validation.labels, log=True)))
    best_index = np.nanargmin(nlls)
    runs = [grid_runs[best_index]]
    for seed in tqdm((1, 2), desc="Additional seeds"):
        run = train_model(method, grid[best_index], seed, frozen, train)
        runs.append(jax.block_until_ready(run))
    return grid[best_index], runs


def compute_metrics(log_probs: jax.Array, labels: jax.Array) -> tuple[float, float, float]:
    """Returns the accuracy in percent, the NLL and the AUROC of `log_probs` for `labels`.

    The AUROC is that of the predictive entropy for detecting misclassified examples.
    """
    is_correct = np.asarray(log_probs.argmax(-1) == labels)
    entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
    auroc = bo.metrics.auroc(entropy[is_correct], entropy[~is_correct])
    return 100 * is_correct.mean(), float(bo.metrics.nll(log_probs, labels, log=True)), float(auroc)


def format_row(name: str, setting: Any, log_probs_by_seed: Sequence[jax.Array], labels: Any) -> str:
    """Returns a Markdown row with `name`, `setting` and the metrics of `log_probs_by_seed`."""
    metrics = np.array([compute_metrics(log_probs, labels) for log_probs in log_probs_by_seed])
    cells = [name, ", ".join(f"{value:g}" for value in setting)]
    for values, decimals in zip(metrics.T, (1, 3, 3), strict=True):
        cells.append(f"{values.mean():.{decimals}f} ± {values.std(ddof=1):.{decimals}f}")
    return f"| {' | '.join(cells)} |"


def load_weights(model: str) -> Weights:
    """Returns the pretrained weights of `model`, a directory or a Hugging Face repository id."""
    filename = "model.safetensors"
    path = Path(model, filename) if Path(model).is_dir() else hf_hub_download(model, filename)
    return jax.device_put(load_file(path))


def load_splits(frozen: Weights) -> list[Split]:
    """Returns the training, validation and test digits, with features extracted by `frozen`."""
    images, labels = load_digits(return_X_y=True)
    permutation = np.random.default_rng(0).permutation(len(labels))
    chunks = tqdm(np.split(np.float32(images[permutation]), 3), desc="Frozen layers")
    features = jnp.concatenate([extract_features(frozen, chunk) for chunk in chunks])
    boundaries = [TRAIN_SIZE, TRAIN_SIZE + VALIDATION_SIZE]
    feature_splits = jnp.split(features, boundaries)
    return list(map(Split, feature_splits, np.split(labels[permutation], boundaries)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="timm/resnet18.a1_in1k", help="a Hugging Face repository or a directory"
    )
    frozen = load_weights(parser.parse_args().model)
    train, validation, test = load_splits(frozen)
    lines = ["| Method | Setting | Accuracy, % | NLL | Misclassification AUROC |"]
    lines.append("| --- " * 5 + "|")
    for method in GRIDS:
        setting, runs = tune_method(method, frozen, train, validation)
        log_probs = [predict_log_probs(method, run, frozen, test.features) for run in runs]
        lines.append(format_row(method, setting, log_probs, test.labels))
        if method == "AdamW":
            fits = [fit_laplace(params, frozen, train, validation) for params, _ in runs]
            log_probs = [
                predict_with_posterior(posterior, frozen, test.features, calibration)
                for posterior, calibration in fits
            ]
            lines.append(format_row("AdamW and `laplace`", setting, log_probs, test.labels))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
