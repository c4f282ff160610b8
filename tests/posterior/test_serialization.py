"""`Posterior.save` and `load`."""

import json

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesopt_optax as bo
from tests.helpers import KEY
from tests.quadratics import make_auto_ivon

PARAMS = {"kernel": jnp.ones((3, 2), jnp.bfloat16), "bias": jnp.ones(2), "steps": jnp.int32(4)}


def make_posterior(params=PARAMS, **options):
    posterior = bo.Posterior.from_state(
        make_auto_ivon(temperature=0.3, **options).init(params), params
    )
    return jax.tree.map(
        lambda x: x * (1 + np.arange(x.size).reshape(x.shape)).astype(x.dtype), posterior
    )


@pytest.mark.parametrize("covariance", ["diagonal", "kronecker", "full"])
def test_load_needs_only_the_parameter_shapes(covariance, tmp_path):
    saved = make_posterior(covariance=covariance, linearized=covariance == "full")
    saved.save(tmp_path / "file")
    loaded = bo.Posterior.load(tmp_path / "file", like=jax.eval_shape(lambda: PARAMS))
    chex.assert_trees_all_equal(loaded, saved, strict=True)


def test_equinox_model_keeps_its_functions(tmp_path):
    model, template = (eqx.nn.MLP(2, 1, 3, 1, key=key) for key in jax.random.split(KEY))
    state = make_auto_ivon(covariance="kronecker").init(eqx.filter(model, eqx.is_inexact_array))
    saved = bo.Posterior.from_state(state, model)
    saved.save(tmp_path / "file")
    loaded = bo.Posterior.load(tmp_path / "file", template)
    assert loaded.sample(KEY)(jnp.ones(2)) == saved.sample(KEY)(jnp.ones(2))


def test_failed_write_preserves_the_existing_file(tmp_path, monkeypatch):
    make_posterior().save(tmp_path / "file")

    def raise_disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        make_posterior(covariance="full").save(tmp_path / "file")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    chex.assert_trees_all_equal(bo.Posterior.load(tmp_path / "file", PARAMS), make_posterior())


def test_invalid_files_raise(tmp_path):
    path = tmp_path / "file.npz"
    make_posterior().save(path)
    with pytest.raises(ValueError, match=r"another model: at 'bias'.*\(2,\).*\(5,\)"):
        bo.Posterior.load(path, PARAMS | {"bias": jnp.ones(5)})
    with pytest.raises(ValueError, match="at 'head' it has no such leaf"):
        bo.Posterior.load(path, PARAMS | {"head": jnp.ones(5)})
    valid_content = path.read_bytes()
    for content in (
        b"",
        valid_content[: len(valid_content) // 2],
        valid_content[:-1],
        valid_content[:300] + b"?" + valid_content[301:],
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            bo.Posterior.load(path, PARAMS)
    header = json.dumps({"format": "bayesopt_optax.Posterior", "version": 2})
    np.savez(path, header=np.frombuffer(header.encode(), np.uint8))
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        bo.Posterior.load(path, PARAMS)
