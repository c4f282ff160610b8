"""The training runs that generate the `runs-*` checkpoints.

To generate a release's files, put that release first on the import path:
`PYTHONPATH=<release> python runs.py 0.2.0`. The dictionary keys here are stored in those files.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization
from flax.training.train_state import TrainState

import bayesopt_optax as bo

DATASET_SIZE = 100
DENSE_PARAMS = {"dense": {"kernel": np.zeros((3, 2), np.float32), "bias": np.zeros(2, np.float32)}}
PARAMS_WITH_INTEGER_LEAF = DENSE_PARAMS | {"seen": np.array([7, 8], np.int32)}
STACKED_PARAMS = jax.tree.map(lambda x: np.stack([x, x + 1]), DENSE_PARAMS)
EVALUATION_POINT = jax.tree.map(lambda x: x + 0.5, DENSE_PARAMS)
# The loss's Hessian for each output, over the three inputs and the bias.
HESSIAN = np.array([[2, 1, 0, 0.5], [1, 2, 0.5, 0], [0, 0.5, 1, 0], [0.5, 0, 0, 3]], np.float32)


def concatenate_kernel_and_bias(params):
    return jnp.concatenate([params["dense"]["kernel"], params["dense"]["bias"][None]])


def loss_fn(params):
    error = concatenate_kernel_and_bias(params) - 1
    return jnp.sum(error * (HESSIAN @ error)) / 2


def make_auto_ivon(factory=bo.auto_ivon, **options):
    return factory(
        0.1, dataset_size=DATASET_SIZE, batch_size=DATASET_SIZE, num_steps=1000, **options
    )


def make_ivon(factory=bo.ivon, **options):
    return factory(0.1, DATASET_SIZE, **{"b2": 0.99} | options)


def make_wrapped_optimizers(b1=0.5, temperature=0.25):
    """Returns `(tx, params)` by name, for the optimizers that every release supports."""
    labels = {"dense": {"kernel": "ivon", "bias": "adam"}}
    partitioned = optax.partition({"ivon": make_ivon(), "adam": optax.adam(0.1)}, labels)
    return {
        "integer": (make_auto_ivon(), PARAMS_WITH_INTEGER_LEAF),
        "vsgd": (bo.vsgd(0.1), PARAMS_WITH_INTEGER_LEAF),
        "gradsq": (optax.apply_if_finite(make_ivon(hess_approx="gradsq"), 3), DENSE_PARAMS),
        "partition": (optax.chain(optax.clip(9.0), partitioned), DENSE_PARAMS),
        "accumulated": (optax.MultiSteps(make_auto_ivon(), 3), DENSE_PARAMS),
        "b1": (make_ivon(optax.inject_hyperparams(bo.ivon), b1=b1), DENSE_PARAMS),
        "cold": (
            make_auto_ivon(optax.inject_hyperparams(bo.auto_ivon), temperature=temperature),
            DENSE_PARAMS,
        ),
    }


def make_correlated_optimizers(prior):
    return {
        "kronecker": (make_auto_ivon(covariance="kronecker"), PARAMS_WITH_INTEGER_LEAF),
        "full": (make_auto_ivon(covariance="full"), DENSE_PARAMS),
        "evon": (bo.evon(0.1, DATASET_SIZE, b2=0.99, hess_clip=50.0), DENSE_PARAMS),
        "informed": (make_auto_ivon(covariance="kronecker", prior=prior), PARAMS_WITH_INTEGER_LEAF),
    }


def run_training(tx, params, state, step_count):
    def train_step(carry, key):
        params, state = carry
        if optax.tree.get(state, "gamma_shape") is None:
            _, grads, state = bo.sampled_value_and_grad(loss_fn)(key, state, params)
        else:
            grads = params
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(jax.random.key(0), step_count)
    return jax.lax.scan(train_step, (params, state), keys)[0]


def build_checkpoint(
    version, train_fn=lambda tx, params, state, step_count: (params, state), **options
):
    """Returns the checkpoint's pytree. The default `train_fn` gives an untrained restore target."""

    def make_run(tx, params, step_count):
        params, state = train_fn(tx, params, tx.init(params), step_count)
        return {"params": params, "state": state}

    tree = {
        name: make_run(*tx_and_params, 8)
        for name, tx_and_params in make_wrapped_optimizers(**options).items()
    }
    tree["train_state"] = TrainState.create(apply_fn=None, params=DENSE_PARAMS, tx=make_ivon())
    covariance_options = {} if version == "0.1.0" else {"covariance": "kronecker"}
    tree["stacked"] = jax.vmap(
        lambda params: make_run(make_auto_ivon(**covariance_options), params, 40)
    )(STACKED_PARAMS)
    tree["mixture"] = bo.Mixture(jax.vmap(get_posterior)(tree["stacked"]))
    if version != "0.1.0":
        tree["kronecker"] = make_run(*make_correlated_optimizers(None)["kronecker"], 200)
        tree["prior"] = get_posterior(tree["kronecker"]).as_prior()
        for name, tx_and_params in make_correlated_optimizers(tree["prior"]).items():
            tree[name] = make_run(*tx_and_params, 200)
            tree[f"{name} posterior"] = get_posterior(tree[name])
    return tree


def get_posterior(run):
    return bo.Posterior.from_state(run["state"], run["params"])


def compute_statistics(run):
    posterior = get_posterior(run)
    return {
        "std": concatenate_kernel_and_bias(posterior.std),
        "log_prob": posterior.log_prob(run["params"] | EVALUATION_POINT),
    }


def make_nnx_model_and_optimizer(**options):
    from flax import nnx

    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, make_auto_ivon(**options), wrt=nnx.Param)


def run_nnx_step(model, optimizer):
    grad_fn = bo.nnx.sampled_value_and_grad(
        lambda m: loss_fn({"dense": {"kernel": m.kernel[...], "bias": m.bias[...]}})
    )
    _, grads = grad_fn(jax.random.key(0), optimizer, model)
    optimizer.update(model, grads)


def compute_nnx_std(model, optimizer):
    return concatenate_kernel_and_bias(
        {"dense": bo.posterior_std(*bo.nnx.unpack(optimizer, model))}
    )


def save_checkpoints(version):
    from flax import nnx

    output_directory = Path(__file__).resolve().parent
    tree = build_checkpoint(version, run_training)
    names = [k for k, x in tree.items() if isinstance(x, dict) and k not in ("vsgd", "stacked")]
    expected = {name: compute_statistics(tree[name]) for name in names}
    expected["stacked"] = jax.vmap(compute_statistics)(tree["stacked"])
    serialized = serialization.to_bytes({"tree": tree, "expected": expected})
    (output_directory / f"runs-{version}.msgpack").write_bytes(serialized)
    if version == "0.1.0":
        return
    subtree = {k: tree[k] for k in ("integer", "partition", "kronecker", "kronecker posterior")}
    orbax_tree = {"tree": subtree}
    for covariance in ("diagonal", "kronecker"):
        model, optimizer = make_nnx_model_and_optimizer(covariance=covariance)
        train_step = nnx.jit(run_nnx_step)
        for _ in range(40):
            train_step(model, optimizer)
        orbax_tree[covariance] = {
            "optimizer": nnx.state(optimizer),
            "std": compute_nnx_std(model, optimizer),
        }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            output_directory / f"runs-{version}.orbax", jax.device_get(orbax_tree), force=True
        )
    # Orbax writes an absolute path to this file.
    (output_directory / f"runs-{version}.orbax" / "commit_success.txt").write_text("")


if __name__ == "__main__":
    save_checkpoints(sys.argv[1])
