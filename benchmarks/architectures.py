"""Networks trained by `auto_ivon` with default arguments, beside tuned AdamW."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import stats
from sklearn.datasets import load_breast_cancer, load_digits

import bayesopt_optax as bo
from benchmarks import data, models, report, training
from benchmarks.data import Split

SEEDS, ADAMW_LEARNING_RATES = range(3), (0.0003, 0.001, 0.003, 0.01, 0.03)
compute_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Task(NamedTuple):
    """A network and its training budget.

    Attributes:
        model: The network.
        compute_nll: `compute_nll(outputs, targets)` returns the NLL of each target.
        splits: The training, validation and test data.
        batch_size: The number of examples in a batch.
        step_count: The number of updates.
    """

    model: nn.Module
    compute_nll: Callable[[Any, jax.Array], jax.Array]
    splits: tuple[Split, ...]
    batch_size: int
    step_count: int


class LSTM(nn.Module):
    """A character-level language model."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        return nn.Dense(65)(nn.RNN(nn.OptimizedLSTMCell(48))(nn.Embed(65, 16)(tokens)))


def make_mlp(activation: Callable, *widths: int) -> nn.Module:
    layers = [layer for width in widths for layer in (nn.Dense(width), activation)]
    return nn.Sequential(layers[:-1])


def compute_heteroscedastic_nll(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return -stats.norm.logpdf(y, outputs[..., 0], jax.nn.softplus(outputs[..., 1]) + 1e-3)


def compute_poisson_nll(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return -bo.likelihoods.Poisson().log_prob(outputs[..., 0], y)


def split_rows(x: np.ndarray, y: np.ndarray, train_size: int | None = None) -> tuple[Split, ...]:
    """Returns `train_size` training rows, by default 70%, and halves of the remaining rows."""
    rows = np.random.default_rng(0).permutation(len(y))
    train_size = train_size or len(y) * 70 // 100
    examples = Split(jnp.asarray(x, "f4"), jnp.asarray(y))
    return tuple(map(examples.take, np.split(rows, [train_size, (train_size + len(y)) // 2])))


def make_tasks(fashion: Path, uci: Path, text: Path) -> dict[str, Callable[[], Task]]:
    """Returns a function that builds each task, by name."""

    def load_images(*shape: int, row_counts: Any = (None,) * 3) -> tuple[Split, ...]:
        image_size = shape[0] if shape[1:] else int(shape[0] ** 0.5)
        splits = data.load_fashion_mnist(fashion, image_size)
        pairs = zip(splits, row_counts, strict=True)
        return tuple(Split(x.reshape(-1, *shape), y).take(slice(n)) for (x, y), n in pairs)

    def load_table(name: str) -> tuple[Split, ...]:
        return split_rows(*map(data.standardize_columns, data.load_uci(uci, name)[:2]))

    def load_bundled(load: Callable, train_size: int) -> tuple[Split, ...]:
        x, y = load(return_X_y=True)
        return split_rows(data.standardize_columns(x), y, train_size)

    def generate_counts(train_size: int | None = None) -> tuple[Split, ...]:
        rng = np.random.default_rng(0)
        x = rng.normal(size=(4000, 5))
        rates = np.exp(1 + np.sin(2 * x[:, 0]) + 0.3 * x[:, 1] * x[:, 2])
        return split_rows(x, rng.poisson(rates), train_size)

    def load_text(window_count: int = 1000) -> tuple[Split, ...]:
        train, *held_out = data.load_character_windows(text, 16)
        return train, *(split.take(slice(window_count)) for split in held_out)

    def classify(model: nn.Module, *fields: Any) -> Task:
        return Task(model, compute_cross_entropy, *fields)

    deep_tanh, heteroscedastic = make_mlp(jnp.tanh, *[32] * 6, 2), compute_heteroscedastic_nll
    return {
        "MLP": lambda: classify(models.MLP((96, 160)), load_images(784), 128, 5000),
        "CNN": lambda: classify(models.SmallCNN(), load_images(14, 14, 1), 64, 1500),
        "LSTM": lambda: classify(LSTM(), load_text(), 32, 1000),
        "Transformer": lambda: classify(models.Transformer(64, 2), load_text(), 32, 1500),
        "Deep tanh": lambda: Task(deep_tanh, heteroscedastic, load_table("concrete"), 64, 3000),
        "Counts": lambda: Task(
            make_mlp(nn.silu, 24, 1), compute_poisson_nll, generate_counts(), 64, 3000
        ),
        "Long run": lambda: Task(
            make_mlp(nn.gelu, 16, 2), heteroscedastic, load_table("power"), 32, 50_000
        ),
        "300 digits": lambda: classify(
            models.MLP((64, 64)), load_bundled(load_digits, 300), 64, 2000
        ),
        "150 tumours": lambda: classify(
            models.MLP((128, 128), 2), load_bundled(load_breast_cancer, 150), 32, 1000
        ),
        "500 images": lambda: classify(
            models.SmallCNN(), load_images(14, 14, 1, row_counts=(500, 2000, 2000)), 32, 1000
        ),
        "300 counts": lambda: Task(
            make_mlp(nn.relu, 100, 100, 1), compute_poisson_nll, generate_counts(300), 32, 2000
        ),
        "Wide MLP": lambda: classify(
            models.MLP((2048,)), load_images(196, row_counts=(None, 2000, 2000)), 128, 800
        ),
        "Wide transformer": lambda: classify(models.Transformer(320, 1), load_text(300), 16, 500),
    }


def make_adamw_run(task: Task) -> Callable[..., jax.Array]:
    """Returns `run(seed, learning_rate)`, which returns the validation and the test NLL."""

    def compute_loss(params: Any, batch: Split) -> jax.Array:
        return task.compute_nll(task.model.apply(params, batch.x), batch.y).mean()

    @jax.jit
    def run(splits: tuple[Split, ...], seed: int, learning_rate: float) -> jax.Array:
        schedule = training.make_warmup_cosine_schedule(learning_rate, task.step_count)
        grad_fn = training.make_deterministic_grad_fn(compute_loss)
        params, _ = _train(task, splits[0], seed, optax.adamw(schedule, weight_decay=0.1), grad_fn)
        return jnp.stack([compute_loss(params, split) for split in splits[1:]])

    return functools.partial(run, task.splits)


def make_ivon_run(task: Task, is_plain: bool = False, **options: Any) -> Callable[..., jax.Array]:
    """Returns `run(seed, learning_rate)`, which returns the posterior predictive's test NLL."""

    def compute_loss(outputs: Any, batch: Split) -> jax.Array:
        return task.compute_nll(outputs, batch.y).mean()

    @jax.jit
    def run(splits: tuple[Split, ...], seed: int, learning_rate: float = 0.1) -> jax.Array:
        train, _, test = splits
        sizes = {"dataset_size": train.y.size, "batch_size": train.y[: task.batch_size].size}
        tx = bo.auto_ivon(learning_rate, **sizes, num_steps=task.step_count, **options)
        grad_fn = training.make_ivon_grad_fn(
            task.model.apply, compute_loss, options.get("linearized")
        )
        if is_plain:
            grad_fn = training.make_plain_grad_fn(
                lambda params, batch: compute_loss(task.model.apply(params, batch.x), batch)
            )
        params, state = _train(task, train, seed, tx, grad_fn)
        posterior = bo.Posterior.from_state(state, params)
        outputs = bo.sample_outputs(jax.random.key(seed), posterior, task.model.apply, test.x)
        log_probs = jax.lax.map(lambda sample: -task.compute_nll(sample, test.y), outputs)
        return -jax.nn.logmeanexp(log_probs, 0).mean()

    return functools.partial(run, task.splits)


def _train(task: Task, train: Split, seed: int, tx: Any, grad_fn: training.GradFn) -> Any:
    init_key, key = jax.random.split(jax.random.key(seed))
    params = task.model.init(init_key, train.x[:1])
    return training.train_model(key, tx, grad_fn, params, train, task.batch_size, task.step_count)


def measure_defaults(task: Task) -> list[str]:
    """Returns the test NLL of tuned AdamW, both covariances and the plain loop."""
    adamw = make_adamw_run(task)
    searched = np.array([adamw(0, learning_rate) for learning_rate in ADAMW_LEARNING_RATES])
    best = np.nanargmin(searched[:, 0])
    columns = [[searched[best, 1], *(adamw(s, ADAMW_LEARNING_RATES[best])[1] for s in SEEDS[1:])]]
    for options in ({}, {"covariance": "kronecker"}, {"is_plain": True}):
        columns.append(list(map(make_ivon_run(task, **options), SEEDS)))
    return [report.format_mean_std(values, 3) for values in columns]


def measure_variants(task: Task) -> list[str]:
    """Returns the test NLL of one seed, for other learning rates and for linearized training."""
    diagonal = make_ivon_run(task)
    values = [diagonal(0, learning_rate) for learning_rate in (0.03, 0.3)]
    values.append(make_ivon_run(task, covariance="kronecker", linearized=True)(0))
    return [f"{value:.3f}" for value in values]


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("fashion", type=Path, help="the directory of Fashion-MNIST's IDX files")
    parser.add_argument("uci", type=Path, help="the directory of UCI files")
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--only", nargs="+", help="the names of the networks to run")
    parser.add_argument(
        "--variants", action="store_true", help="run other learning rates and linearized training"
    )
    args, rows = parser.parse_args(), []
    tasks = make_tasks(args.fashion, args.uci, args.text)
    measure_task = measure_variants if args.variants else measure_defaults
    for name in args.only or tasks:
        rows.append([name, *measure_task(tasks[name]())])
        print(*rows[-1], sep=" | ", flush=True)
        jax.clear_caches()
    if args.variants:
        header = ["Network", "Learning rate 0.03", "Learning rate 0.3", "Linearized Kronecker"]
        print(report.format_table(header, rows))
    else:
        header = ["Network", "AdamW, tuned", "Diagonal", "Kronecker", "Diagonal, plain loop"]
        report.publish_table("architectures", report.format_table(header, rows), args.write)


if __name__ == "__main__":
    main()
