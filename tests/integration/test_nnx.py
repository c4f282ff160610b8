"""The NNX wrappers keep the model and the optimizer state consistent."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY, make_initial_params, mark_slow, quadratic_loss


class Quadratic(nnx.Module):
    def __init__(self):
        self.a = nnx.LoRAParam(make_initial_params()["a"])
        self.b = nnx.Param(make_initial_params()["b"])
        self.call_count = nnx.BatchStat(jnp.zeros(()))

    def __call__(self):
        self.call_count[...] += 1
        return quadratic_loss({"a": self.a[...], "b": self.b[...]})


@pytest.mark.parametrize(
    ("wrt", "wrap_fn"),
    [(nnx.Param, lambda tx: optax.MultiSteps(tx, 2)), mark_slow(nnx.LoRAParam, lambda tx: tx)],
)
def test_nnx_recovers_the_curvature_of_the_trainable_parameters(wrt, wrap_fn):
    model = Quadratic()
    graphdef, carry = nnx.split(
        (model, nnx.Optimizer(model, wrap_fn(helpers.make_ivon()), wrt=wrt))
    )
    grad_fn = bo.nnx.sampled_value_and_grad(lambda model: model(), mc_samples=2)

    def train_step(carry, key):
        model, optimizer = nnx.merge(graphdef, carry)
        optimizer.update(model, grad_fn(key, optimizer, model)[1])
        return nnx.state((model, optimizer))

    model, optimizer = nnx.merge(graphdef, helpers.scan_steps(train_step, carry, 1000))
    std = bo.posterior_std(*bo.nnx.unpack(optimizer, model))
    assert abs(np.mean(1 / (100 * std["a"] ** 2) / helpers.CURVATURE["a"]) - 1) < 0.05
    assert model.call_count[...] == 1000
    assert bo.nnx.sample_model(KEY, optimizer, model).b[...].any() == (wrt is nnx.Param)


def test_nnx_never_leaves_a_sample_in_the_model():
    model = Quadratic()
    optimizer = nnx.Optimizer(model, helpers.make_ivon(), wrt=nnx.Param)
    initial_state = jax.tree.map(np.array, nnx.state((model, optimizer)))

    def raise_interrupt(sampled_model):
        sampled_model()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bo.nnx.sampled_value_and_grad(raise_interrupt)(KEY, optimizer, model)
    assert bo.nnx.sample_model(KEY, optimizer, model).a[...].all()
    chex.assert_trees_all_equal(nnx.state((model, optimizer)), initial_state)
    _, grads = bo.nnx.sampled_value_and_grad(nnx.remat(lambda m: m()))(KEY, optimizer, model)
    assert not model.a[...].any()
    optimizer.update(model, grads)
    assert model.a[...].all()


def test_nnx_advances_random_streams_in_the_model_and_in_arguments():
    model = nnx.Sequential(nnx.Linear(4, 50, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    optimizer, rngs = nnx.Optimizer(model, helpers.make_ivon(), wrt=nnx.Param), nnx.Rngs(2)

    def loss_fn(model, *, rngs):
        outputs = model(jnp.ones(4))
        return outputs.sum(), (outputs == 0, rngs.randint((), 0, 10**6))

    grad_fn = bo.nnx.sampled_value_and_grad(loss_fn, has_aux=True, mc_samples=2)
    first_aux, second_aux = (grad_fn(KEY, optimizer, model, rngs=rngs)[0][1] for _ in range(2))
    assert (first_aux[0] != second_aux[0]).any()
    assert first_aux[1] != second_aux[1]


def test_misplaced_nnx_arguments_raise():
    model = Quadratic()
    optimizer = nnx.Optimizer(model, helpers.make_ivon(), wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"bayesopt_optax\.nnx"):
        bo.sample_params(KEY, optimizer.opt_state, nnx.state(model, nnx.Param))
    with pytest.raises(TypeError, match="optimizer comes before the model"):
        bo.nnx.sample_model(KEY, model, optimizer)


@pytest.mark.parametrize("linearized", [mark_slow(False), True])
def test_nnx_with_a_partition_and_correlations(linearized):
    def label_params(params):
        return jax.tree.map(lambda x: "ivon" if x.ndim == 2 else "sgd", params)

    model, ivon = Quadratic(), helpers.make_auto_ivon(covariance="kronecker", linearized=linearized)
    tx = optax.partition({"ivon": ivon, "sgd": optax.sgd(0.1)}, label_params)
    graphdef, carry = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def compute_outputs(model):
        model()
        return {"a": model.a[...], "b": model.b[...]}

    grad_fn = bo.nnx.sampled_value_and_grad(lambda model: model())
    grad_fn = (
        bo.nnx.linearized_value_and_grad(compute_outputs, quadratic_loss) if linearized else grad_fn
    )

    def train_step(carry, key):
        model, optimizer = nnx.merge(graphdef, carry)
        optimizer.update(model, grad_fn(key, optimizer, model)[1])
        return nnx.state((model, optimizer))

    model, optimizer = nnx.merge(graphdef, helpers.scan_steps(train_step, carry, 1200))
    std = bo.Posterior.from_state(*bo.nnx.unpack(optimizer, model)).std
    assert abs(np.median(1 / (100 * std["a"] ** 2) / helpers.CURVATURE["a"]) - 1) < 0.1
    np.testing.assert_allclose(model.b[...], helpers.OPTIMUM, atol=1e-3)
    assert model.call_count[...] == 1200


def test_nnx_keeps_variables_that_the_call_creates():
    model = nnx.Sequential(Quadratic())
    optimizer = nnx.Optimizer(model, helpers.make_auto_ivon(), wrt=nnx.Param)

    def loss_fn(model, x):
        model.layers[0].intermediate = nnx.Intermediate(2 * x)
        return model.layers[0]()

    nnx.jit(bo.nnx.sampled_value_and_grad(loss_fn))(KEY, optimizer, model, 3.0)
    assert isinstance(model.layers[0].intermediate, nnx.Intermediate)
    assert model.layers[0].intermediate[...] == 6
