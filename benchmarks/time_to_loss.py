"""Measures the time for Kronecker IVON to reach tuned AdamW's validation loss on a transformer."""

import time
from pathlib import Path
from typing import Any

import jax
import optax

import bayesopt_optax as bo
from benchmarks import data, models, report, training

MODEL, WINDOW_LENGTH, BATCH_SIZE = models.Transformer(64, 2), 16, 128
ADAMW_STEP_COUNT, ADAMW_LEARNING_RATES = 600, (0.003, 0.01, 0.03)
# Each length is a separate run with its own decay. They are tried in order.
IVON_STEP_COUNTS = 200, 300, 400, 500, 600


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    args = parser.parse_args()
    train, validation, _ = data.load_character_windows(args.text, WINDOW_LENGTH)
    loss_fn, key = training.make_cross_entropy_loss(MODEL), jax.random.key(0)
    initial_params = jax.jit(MODEL.init)(key, train.x[:1])

    def train_with(tx: Any, grad_fn: training.GradFn, step_count: Any) -> jax.Array:
        params, _ = training.train_model(
            key, tx, grad_fn, initial_params, train, BATCH_SIZE, step_count
        )
        return loss_fn(params, validation.take(slice(1000)))

    @jax.jit
    def run_adamw(learning_rate: float, step_count: int) -> jax.Array:
        schedule = training.make_warmup_cosine_schedule(learning_rate, step_count)
        tx = optax.adamw(schedule, weight_decay=0.1)
        return train_with(tx, training.make_deterministic_grad_fn(loss_fn), step_count)

    @jax.jit
    def run_ivon(learning_rate: float, step_count: int) -> jax.Array:
        sizes = {"dataset_size": train.y.size, "batch_size": BATCH_SIZE * WINDOW_LENGTH}
        tx = bo.auto_ivon(learning_rate, **sizes, num_steps=step_count, covariance="kronecker")
        return train_with(tx, bo.sampled_value_and_grad(loss_fn), step_count)

    def measure_run(run: Any, *arguments: Any) -> tuple[float, float]:
        """Returns the validation loss and the processor seconds, without compilation."""
        compiled = run.lower(*arguments).compile()
        start_time = time.process_time()
        return float(compiled(*arguments)), time.process_time() - start_time

    results = [measure_run(run_adamw, rate, ADAMW_STEP_COUNT) for rate in ADAMW_LEARNING_RATES]
    adamw_loss, adamw_seconds = min(results)
    rows = [["AdamW, tuned", ADAMW_STEP_COUNT, f"{adamw_loss:.3f}", "1.00"]]
    for step_count in IVON_STEP_COUNTS:
        loss, seconds = measure_run(run_ivon, 0.1, step_count)
        rows.append(["Kronecker", step_count, f"{loss:.3f}", f"{seconds / adamw_seconds:.2f}"])
        if loss <= adamw_loss:
            break
    header = ["Optimizer", "Steps", "Validation loss", "Time over AdamW's"]
    report.publish_table("time-to-loss", report.format_table(header, rows), args.write)


if __name__ == "__main__":
    main()
