"""What a train step lowers to for a GPU. No GPU is needed."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import bayesopt_optax as bo
from bayesopt_optax._compiler import fusion
from tests import helpers

PARAMS = {name: jnp.ones((6, 5)) for name in "abc"}


@pytest.fixture(autouse=True)
def _disable_cpu_workarounds(monkeypatch):
    monkeypatch.setattr(fusion, "is_cpu_backend", lambda: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


def lower_for_cuda(tx, grad_fn):
    step = jax.jit(helpers.make_train_step(tx, grad_fn))
    traced = step.trace((PARAMS, tx.init(PARAMS)), helpers.KEY)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def compute_plain_gradient(key, state, params):
    return None, jax.grad(optax.tree.norm)(bo.sample_params(key, state, params)), state


@pytest.mark.parametrize(
    ("tx", "grad_fn"),
    [
        (bo.vsgd(0.1), helpers.plain_value_and_grad(optax.tree.norm)),
        (helpers.make_auto_ivon(), compute_plain_gradient),
    ],
    ids=["vsgd", "plain loop"],
)
def test_step_has_no_control_flow_and_no_cpu_workaround(tx, grad_fn):
    operations = set(re.findall(r"stablehlo\.(\w+)", lower_for_cuda(tx, grad_fn)))
    assert "multiply" in operations
    assert not operations & {"case", "if", "while", "optimization_barrier"}


@pytest.mark.parametrize("tx", [helpers.make_auto_ivon(covariance="kronecker"), bo.evon(0.1, 100)])
def test_decompositions_of_equal_size_are_batched(tx):
    text = lower_for_cuda(tx, bo.sampled_value_and_grad(optax.tree.norm))
    shapes = re.findall(r"custom_call @cusolver_(?:syev|geqrf).*? : \(tensor<([\dx]*)x", text)
    assert set(shapes) == {"3x5x5", "3x6x6"}
