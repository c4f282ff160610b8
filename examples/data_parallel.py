"""Trains with data-parallel IVON in several processes, using `jax.distributed`.

Run it without arguments for a single process, or once for each process:

    python examples/data_parallel.py --coordinator HOST:PORT --processes 2 --process-id 0

Each process loads only its shard of every batch. The result does not depend on the process count.
"""

import argparse
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import bayesopt_optax as bo

DATASET_SIZE, BATCH_SIZE, STEP_COUNT, NOISE_STD = 1024, 64, 1000, 0.5


def compute_loss(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the mean NLL under `weights`, up to a constant, of this device's `x` and `y`."""
    return optax.l2_loss(x @ weights, y).mean() / NOISE_STD**2


def generate_data(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs and the targets of a linear regression, sampled with `rng`."""
    x = rng.normal(size=(DATASET_SIZE, 4)) * [0.5, 1, 2, 4]
    return x, x @ [1, -1, 0.5, 0] + NOISE_STD * rng.normal(size=DATASET_SIZE)


def train_model(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    """Returns the weights and the optimizer state after training on `x` and `y`.

    `rng` samples the batches, and must have the same state in every process.
    """
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    tx = bo.auto_ivon(0.5, dataset_size=DATASET_SIZE, batch_size=BATCH_SIZE, num_steps=STEP_COUNT)
    grad_fn = bo.sampled_value_and_grad(
        compute_loss, mc_samples=2, antithetic=True, axis_name="data"
    )

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    def train_step(carry: Any, step: jax.Array, batch: Any) -> Any:
        weights, state = carry
        key = jax.random.fold_in(jax.random.key(0), step)
        _, grads, state = grad_fn(key, state, weights, *batch)
        updates, state = tx.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    sharding, weights = NamedSharding(mesh, P("data")), jnp.zeros(4)
    carry = jax.device_get((weights, tx.init(weights)))
    for step in range(STEP_COUNT):
        global_indices = rng.integers(DATASET_SIZE, size=BATCH_SIZE)
        local_indices = np.split(global_indices, jax.process_count())[jax.process_index()]
        local_batch = x[local_indices], y[local_indices]
        batch = jax.make_array_from_process_local_data(sharding, local_batch)
        carry = jax.block_until_ready(train_step(carry, step, batch))
    return jax.device_get(carry)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int, help="the number of processes")
    parser.add_argument("--process-id", type=int, help="the index of this process")
    args = parser.parse_args()
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
        )
    rng = np.random.default_rng(0)
    x, y = generate_data(rng)
    weights, state = train_model(rng, x, y)
    exact_std = (1 + (x**2).sum(0) / NOISE_STD**2) ** -0.5
    result = {"mean": weights, "std": bo.posterior_std(state, weights), "exact std": exact_std}
    print(json.dumps({name: values.tolist() for name, values in result.items()}))


if __name__ == "__main__":
    main()
