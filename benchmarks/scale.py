"""Trains a GPT-2-sized transformer and a ResNet-18 in bfloat16, on synthetic data, on one GPU."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import bayesopt_optax as bo
from benchmarks import report, training
from benchmarks.data import Split

DTYPE, HEAD_WIDTH, CLASS_COUNT, SUCCESSOR_COUNT = jnp.bfloat16, 64, 100, 4
OPTIMIZER_NAMES = "AdamW", "VSGD", "IVON, diagonal", "IVON, Kronecker"
# Every batch is new, so the data set is as large as the run.
VALIDATION_INDEX = 2**30


class TransformerBlock(nn.Module):
    """Causal attention, which is cuDNN's flash attention on a GPU, and an MLP."""

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        width, dense = x.shape[-1], functools.partial(nn.Dense, dtype=DTYPE)
        inputs = nn.LayerNorm(dtype=DTYPE)(x)
        q, k, v = (dense(width)(inputs).reshape(*x.shape[:2], -1, HEAD_WIDTH) for _ in range(3))
        implementation: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
        x += dense(width)(heads.reshape(x.shape))
        hidden = nn.gelu(dense(4 * width)(nn.LayerNorm(dtype=DTYPE)(x)))
        return x + dense(width)(hidden), None


class GPT(nn.Module):
    """GPT-2's architecture, with tied embeddings and scanned layers."""

    width: int
    layer_count: int
    vocabulary_size: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed, length = nn.Embed(self.vocabulary_size, self.width, dtype=DTYPE), tokens.shape[1]
        x = embed(tokens) + nn.Embed(length, self.width, dtype=DTYPE)(jnp.arange(length)[None])
        blocks = nn.scan(
            TransformerBlock,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.layer_count,
        )
        x, _ = blocks(name="blocks")(x, None)
        return embed.attend(nn.LayerNorm(dtype=DTYPE)(x)).astype(jnp.float32)


class ResNet(nn.Module):
    """ResNet-18 for small images, with group normalization, so that it has only parameters."""

    block_widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def convolve(x: jax.Array, width: int, size: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(width, (size, size), stride, use_bias=False, dtype=DTYPE)(x)
            return nn.GroupNorm(8, dtype=DTYPE)(x)

        x = nn.relu(convolve(x, self.block_widths[0], 3))
        for width in self.block_widths:
            stride = width // x.shape[-1]
            residual = convolve(nn.relu(convolve(x, width, 3, stride)), width, 3)
            x = nn.relu(residual + (x if stride == 1 else convolve(x, width, 1, stride)))
        return nn.Dense(CLASS_COUNT)(x.mean((1, 2), jnp.float32))


def generate_text(shape: tuple[int, int], vocabulary_size: int, index: jax.Array) -> Split:
    """Returns batch `index` of a Markov chain in which each token has a few successors."""
    levels = jax.random.uniform(jax.random.key(0), (vocabulary_size, SUCCESSOR_COUNT))
    successors = (vocabulary_size**levels).astype(int) - 1  # Their frequencies follow Zipf's law.
    key = jax.random.fold_in(jax.random.key(1), index)
    choices = jax.random.randint(key, (shape[1] + 1, shape[0]), 0, SUCCESSOR_COUNT)
    _, tokens = jax.lax.scan(lambda x, choice: (successors[x, choice], x), choices[0], choices)
    return Split(tokens[:-1].T, tokens[1:].T)


def generate_images(batch_size: int, image_size: int, index: jax.Array) -> Split:
    """Returns batch `index` of noisy images, each tiled with the texture of its class."""
    textures = jax.random.normal(jax.random.key(0), (CLASS_COUNT, 4, 4, 3))
    label_key, noise_key = jax.random.split(jax.random.fold_in(jax.random.key(1), index))
    labels = jax.random.randint(label_key, (batch_size,), 0, CLASS_COUNT)
    images = jnp.tile(textures[labels], (1, image_size // 4, image_size // 4, 1))
    return Split(0.15 * images + jax.random.normal(noise_key, images.shape), labels)


class Workload(NamedTuple):
    """A model, the function from an index to a batch, and the number of training steps."""

    model: nn.Module
    generate_batch: Callable[[Any], Split]
    step_count: int


def make_workloads(is_tiny: bool) -> dict[str, Workload]:
    """Returns the workloads by name. With `is_tiny`, they are small enough for a CPU."""
    if is_tiny:
        return {
            "GPT": Workload(GPT(64, 2, 64), functools.partial(generate_text, (4, 16), 64), 20),
            "ResNet": Workload(ResNet((8,)), functools.partial(generate_images, 8, 4), 20),
        }
    gpt, resnet = GPT(768, 12, 50_304), ResNet((64, 64, 128, 128, 256, 256, 512, 512))
    return {
        "GPT-2": Workload(gpt, functools.partial(generate_text, (8, 1024), 50_304), 200),
        "ResNet-18": Workload(resnet, functools.partial(generate_images, 256, 32), 400),
    }


def make_optimizer(
    name: str, loss_fn: training.LossFn, target_count: int, step_count: int
) -> tuple[optax.GradientTransformation, training.GradFn]:
    """Returns the untuned optimizer `name` and its gradient, for `target_count` targets a batch."""
    if name.startswith("IVON"):
        covariance: Any = name.removeprefix("IVON, ").lower()
        sizes = {"dataset_size": target_count * step_count, "batch_size": target_count}
        tx = bo.auto_ivon(0.1, **sizes, num_steps=step_count, covariance=covariance)
        return tx, bo.sampled_value_and_grad(loss_fn)
    schedule = training.make_warmup_cosine_schedule(6e-4, step_count)
    tx = {"AdamW": optax.adamw, "VSGD": bo.vsgd}[name](schedule, weight_decay=0.1)
    return tx, training.make_deterministic_grad_fn(loss_fn)


def measure_workload(workload: Workload) -> list[list[str]]:
    """Returns each optimizer's name, step time, peak memory, compile time and validation loss."""
    generate_batch, key = jax.jit(workload.generate_batch), jax.random.key(0)
    validation_batch = generate_batch(VALIDATION_INDEX)
    initial_params = jax.jit(workload.model.init)(key, validation_batch.x)
    loss_fn, rows = training.make_cross_entropy_loss(workload.model), []

    def measure_optimizer(name: str) -> list[str]:
        tx, grad_fn = make_optimizer(name, loss_fn, validation_batch.y.size, workload.step_count)

        def train_step(params: Any, state: Any, batch: Split) -> Any:
            _, grads, state = grad_fn(key, state, params, batch)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        carry = jax.jit(lambda x: (jax.tree.map(jnp.copy, x), tx.init(x)))(initial_params)
        batches = jax.block_until_ready(list(map(generate_batch, range(workload.step_count))))
        start_time = time.perf_counter()
        step = jax.jit(train_step, donate_argnums=(0, 1)).lower(*carry, batches[0]).compile()
        compiled_time = time.perf_counter()
        for batch in batches:
            carry = step(*carry, batch)
        jax.block_until_ready(carry)
        milliseconds = 1e3 * (time.perf_counter() - compiled_time) / workload.step_count
        memory = step.memory_analysis()
        gigabytes = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9
        loss = np.float64(jax.jit(loss_fn)(carry[0], validation_batch))
        values = milliseconds, gigabytes, compiled_time - start_time, loss
        return [name, *(f"{value:.3g}" for value in values)]

    for name in OPTIMIZER_NAMES:
        rows.append(measure_optimizer(name))
        print(*rows[-1], sep=", ", flush=True)
    return rows


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("--tiny", action="store_true", help="use models that a CPU trains quickly")
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    rows = [
        [name, *row]
        for name, workload in make_workloads(args.tiny).items()
        for row in measure_workload(workload)
    ]
    header = ["Model", "Optimizer", "Step, ms", "Peak memory, GB", "Compile, s", "Validation loss"]
    report.publish_table("scale", report.format_table(header, rows), args.write)


if __name__ == "__main__":
    main()
