"""The training runs that generate the pinned files in the current formats.

`python -m tests.checkpoints.current_formats` writes the files, which store the keys used here.
"""

from pathlib import Path

import jax
import orbax.checkpoint as ocp
from flax import serialization

import bayesopt_optax as bo
from tests.checkpoints import runs

PATH_PREFIX = Path(__file__).resolve().parent / "0.3.0"
COVARIANCES = ["diagonal", "kronecker", "full"]


def build_checkpoint(train_fn=lambda tx, params, state, step_count: (params, state)):
    """Returns each state and posterior type. The default `train_fn` gives an untrained target."""
    optimizers = {
        covariance: runs.make_auto_ivon(covariance=covariance, temperature=0.5)
        for covariance in COVARIANCES
    }
    initial_posterior = bo.Posterior.from_state(
        optimizers["kronecker"].init(runs.PARAMS_WITH_INTEGER_LEAF), runs.PARAMS_WITH_INTEGER_LEAF
    )
    optimizers |= {
        "informed": runs.make_auto_ivon(covariance="kronecker", prior=initial_posterior.as_prior()),
        "ivon": runs.make_ivon(),
        "evon": bo.evon(0.1, runs.DATASET_SIZE, b2=0.99),
        "vsgd": bo.vsgd(0.1),
    }
    tree = {}
    for name, tx in optimizers.items():
        params = runs.DENSE_PARAMS if name == "vsgd" else runs.PARAMS_WITH_INTEGER_LEAF
        params, state = train_fn(tx, params, tx.init(params), 100)
        tree[name] = {"params": params, "state": state}
    posteriors = {covariance: runs.get_posterior(tree[covariance]) for covariance in COVARIANCES}
    densities = {
        covariance: x.log_prob(runs.PARAMS_WITH_INTEGER_LEAF | runs.EVALUATION_POINT)
        for covariance, x in posteriors.items()
    }
    return {"runs": tree, "posteriors": posteriors, "densities": densities}


if __name__ == "__main__":
    checkpoint = jax.device_get(build_checkpoint(runs.run_training))
    Path(f"{PATH_PREFIX}.msgpack").write_bytes(serialization.to_bytes(checkpoint))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{PATH_PREFIX}.orbax", checkpoint, force=True)
    # Orbax writes an absolute path to this file.
    Path(f"{PATH_PREFIX}.orbax", "commit_success.txt").write_text("")
    for covariance, posterior in checkpoint["posteriors"].items():
        posterior.save(f"{PATH_PREFIX}-{covariance}.npz")
