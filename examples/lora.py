"""Fine-tunes a pretrained MiniLM in Flax NNX with LoRA, to tell the speaker of a passage.

The weights are `sentence-transformers/all-MiniLM-L6-v2`, from the Hugging Face hub or a directory.
The text is `tinyshakespeare.txt` from github.com/karpathy/char-rnn, and 400 passages are used for
training. AdamW and the manual's recipe each get the better of two settings on validation passages.
Only AdamW is calibrated, by temperature scaling.
"""

import argparse
import collections
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import bayesopt_optax as bo

SPEAKER_COUNT, TOKEN_COUNT = 4, 24
TRAIN_SIZE, VALIDATION_SIZE, TEST_SIZE = 400, 200, 500
WIDTH, HEAD_COUNT, LAYER_COUNT, RANK = 384, 12, 6, 8
BATCH_SIZE, STEP_COUNT, SAMPLE_COUNT = 16, 150, 8
ADAMW_LEARNING_RATES = 0.002, 0.006
# The temperature and the prior's precision, for noisy labels and for nearly separable classes.
RECIPE_SETTINGS = (0.1, 10.0), (0.01, 0.3)
Weights = dict[str, np.ndarray]


class Split(NamedTuple):
    """The frozen layers' outputs for each passage, and its speaker."""

    hidden: jax.Array
    speakers: jax.Array


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split


def load_linear(weights: Weights, name: str) -> nnx.Linear:
    kernel = weights[f"{name}.weight"].T
    layer = nnx.Linear(*kernel.shape, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    layer.kernel[...], layer.bias[...] = kernel, weights[f"{name}.bias"]
    return layer


def load_layer_norm(weights: Weights, name: str) -> nnx.LayerNorm:
    layer = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = weights[f"{name}.weight"], weights[f"{name}.bias"]
    return layer


class EncoderLayer(nnx.Module):
    """One pretrained BERT layer. With `rngs`, its query and value projections get adapters."""

    def __init__(self, weights: Weights, index: int, rngs: nnx.Rngs | None = None) -> None:
        name = f"encoder.layer.{index}"

        def load_projection(kind: str) -> nnx.Module:
            base = load_linear(weights, f"{name}.attention.self.{kind}")
            if rngs is None or kind == "key":
                return base
            return nnx.LoRA(WIDTH, RANK, WIDTH, base_module=base, rngs=rngs)

        self.query, self.key, self.value = map(load_projection, ("query", "key", "value"))
        self.attention_output = load_linear(weights, f"{name}.attention.output.dense")
        self.attention_norm = load_layer_norm(weights, f"{name}.attention.output.LayerNorm")
        self.intermediate = load_linear(weights, f"{name}.intermediate.dense")
        self.output = load_linear(weights, f"{name}.output.dense")
        self.output_norm = load_layer_norm(weights, f"{name}.output.LayerNorm")

    def __call__(self, x: jax.Array) -> jax.Array:
        projections = self.query, self.key, self.value
        heads = (project(x).reshape(*x.shape[:2], HEAD_COUNT, -1) for project in projections)
        attended = nnx.dot_product_attention(*heads).reshape(x.shape)
        x = self.attention_norm(x + self.attention_output(attended))
        return self.output_norm(x + self.output(nnx.gelu(self.intermediate(x))))


class Classifier(nnx.Module):
    """The adapted layers and a new head. Only `nnx.LoRAParam` variables are trained."""

    def __init__(self, weights: Weights, layer_indices: range, rngs: nnx.Rngs) -> None:
        self.layers = nnx.Sequential(*(EncoderLayer(weights, i, rngs) for i in layer_indices))
        self.kernel = nnx.LoRAParam(jnp.zeros((WIDTH, SPEAKER_COUNT)))
        self.bias = nnx.LoRAParam(jnp.zeros(SPEAKER_COUNT))

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.layers(hidden).mean(1) @ self.kernel + self.bias


def read_passages(text: str, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Returns shuffled passages of `TOKEN_COUNT` tokens by the main speakers, and their labels."""
    speeches = collections.defaultdict(str)
    for paragraph in text.split("\n\n"):
        speaker, _, speech = paragraph.partition(":\n")
        speeches[speaker] += f"{speech}\n"
    longest = sorted(speeches.values(), key=len, reverse=True)[:SPEAKER_COUNT]
    encode = functools.partial(tokenizer.compile().encode, padding=None, truncation=None)
    passages, speakers, length = [], [], TOKEN_COUNT - 2
    for speaker, speech in enumerate(longest):
        first, *tokens, last = encode(speech).ids
        for start in range(0, len(tokens) - length, length):
            passages.append([first, *tokens[start : start + length], last])
            speakers.append(speaker)
    order = np.random.default_rng(0).permutation(len(speakers))
    order = order[: TRAIN_SIZE + VALIDATION_SIZE + TEST_SIZE]
    return np.array(passages)[order], np.array(speakers)[order]


def apply_frozen_layers(weights: Weights, passages: np.ndarray, layer_count: int) -> jax.Array:
    """Returns the outputs of the layers that have no adapters, which need to run only once."""
    embeddings = (
        weights["embeddings.word_embeddings.weight"][passages]
        + weights["embeddings.position_embeddings.weight"][:TOKEN_COUNT]
        + weights["embeddings.token_type_embeddings.weight"][0]
    )
    hidden = load_layer_norm(weights, "embeddings.LayerNorm")(embeddings)
    apply_layer = nnx.jit(lambda layer, x: layer(x))
    for index in tqdm(range(layer_count), "Frozen layers"):
        hidden = jax.block_until_ready(apply_layer(EncoderLayer(weights, index), hidden))
    return hidden


def compute_loss(model: Classifier, hidden: jax.Array, speakers: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(hidden), speakers).mean()


def train(seed: Any, tx: Any, grad_fn: Callable, model: Classifier, data: Split) -> Any:
    """Returns the optimizer state and the parameters after training a copy of `model`."""
    key, model = jax.random.key(seed), nnx.clone(model)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def take_step(carry: Any, rows: jax.Array) -> Any:
        optimizer, model = carry
        _, grads = grad_fn(key, optimizer, model, data.hidden[rows], data.speakers[rows])
        optimizer.update(model, grads)
        return optimizer, model

    batches = jax.random.randint(key, (STEP_COUNT, BATCH_SIZE), 0, TRAIN_SIZE)
    return bo.nnx.unpack(*take_step((optimizer, model), batches))


@jax.jit
def train_adamw(seed: int, model: Classifier, data: Split, learning_rate: float) -> Any:
    shape = optax.warmup_cosine_decay_schedule(0, 1, STEP_COUNT // 20, STEP_COUNT)
    tx = optax.adamw(lambda count: learning_rate * shape(count), weight_decay=0.1)
    grad_fn = nnx.value_and_grad(compute_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    return train(seed, tx, lambda key, optimizer, *args: grad_fn(*args), model, data)[1]


@jax.jit(static_argnames="covariance")
def train_ivon(seed: int, model: Classifier, data: Split, **options: Any) -> bo.Posterior:
    sizes = {"dataset_size": TRAIN_SIZE, "batch_size": BATCH_SIZE, "num_steps": STEP_COUNT}
    tx, grad_fn = bo.auto_ivon(0.1, **sizes, **options), bo.nnx.sampled_value_and_grad(compute_loss)
    return bo.Posterior.from_state(*train(seed, tx, grad_fn, model, data))


@jax.jit
def compute_logits(params: Any, model: Classifier, hidden: jax.Array) -> jax.Array:
    return bo.nnx.with_params(model, params)(hidden)


def predict_log_probs(posterior: bo.Posterior, model: Classifier, data: Split) -> jax.Array:
    inputs = jax.random.key(0), posterior, compute_logits, model, data.hidden
    return bo.predict_classes(*inputs, num_samples=SAMPLE_COUNT).log_probs


def compute_nll(log_probs: jax.Array, data: Split) -> float:
    return float(bo.metrics.nll(log_probs, data.speakers, log=True))


def run_adamw(seed: int, model: Classifier, data: Splits) -> jax.Array:
    """Returns the test log-probabilities for the best learning rate and logit temperature."""
    candidates = []
    for learning_rate in ADAMW_LEARNING_RATES:
        params = train_adamw(seed, model, data.train, learning_rate)
        logits = compute_logits(params, model, data.validation.hidden)
        for temperature in np.geomspace(0.5, 20, 100):
            nll = compute_nll(jax.nn.log_softmax(logits / temperature), data.validation)
            candidates.append((nll, temperature, params))
    _, temperature, params = min(candidates, key=lambda candidate: candidate[0])
    return jax.nn.log_softmax(compute_logits(params, model, data.test.hidden) / temperature)


def run_default_ivon(seed: int, model: Classifier, data: Splits) -> jax.Array:
    """Returns the test log-probabilities of IVON with default arguments."""
    return predict_log_probs(train_ivon(seed, model, data.train), model, data.test)


def run_recipe(seed: int, model: Classifier, data: Splits) -> jax.Array:
    """Returns the test log-probabilities of the manual's fine-tuning recipe."""
    initial_params = nnx.as_pure(nnx.state(model, nnx.LoRAParam))
    posteriors = [
        train_ivon(
            seed,
            model,
            data.train,
            covariance="kronecker",
            temperature=temperature,
            prior=bo.Prior(initial_params, precision),
        )
        for temperature, precision in RECIPE_SETTINGS
    ]
    nlls = [
        compute_nll(predict_log_probs(x, model, data.validation), data.validation)
        for x in posteriors
    ]
    return predict_log_probs(posteriors[np.argmin(nlls)], model, data.test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the path of tinyshakespeare.txt")
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a hub name or a directory",
    )
    parser.add_argument("--adapted-layers", type=int, default=2, help="counted from the last")
    parser.add_argument("--seeds", type=int, default=1, help="the number of runs to average")
    args = parser.parse_args()

    def locate_file(name: str) -> str:
        is_local = Path(args.model).is_dir()
        return str(Path(args.model, name)) if is_local else hf_hub_download(args.model, name)

    weights = load_file(locate_file("model.safetensors"))
    tokenizer = Tokenizer.from_file(locate_file("tokenizer.json"))
    passages, speakers = read_passages(args.text.read_text("utf-8"), tokenizer)
    adapted = range(LAYER_COUNT - args.adapted_layers, LAYER_COUNT)
    hidden = apply_frozen_layers(weights, passages, adapted.start)
    ends = [TRAIN_SIZE, TRAIN_SIZE + VALIDATION_SIZE]
    data = Splits(*map(Split, jnp.split(hidden, ends), jnp.split(speakers, ends)))
    methods = {
        "AdamW, tuned and temperature-scaled": run_adamw,
        "IVON, default arguments": run_default_ivon,
        "IVON, fine-tuning recipe": run_recipe,
    }
    scores = collections.defaultdict(list)
    for seed, name in tqdm(list(itertools.product(range(args.seeds), methods)), "Training"):
        log_probs = methods[name](seed, Classifier(weights, adapted, nnx.Rngs(seed)), data)
        accuracy = 100 * np.mean(log_probs.argmax(-1) == data.test.speakers)
        scores[name].append((accuracy, compute_nll(log_probs, data.test)))
    print("| Method | Accuracy, % | NLL |\n| --- | --- | --- |")
    for name, values in scores.items():
        print("| {} | {:.1f} | {:.3f} |".format(name, *np.mean(values, 0)))


if __name__ == "__main__":
    main()
