"""Sharding and data parallelism, on four simulated devices."""

import contextlib
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bayesopt_optax as bo
from tests import helpers
from tests.helpers import KEY, make_initial_params, mark_slow, quadratic_loss

# Each device scales the loss differently. The scales average to 1, which gives `CURVATURE`.
LOSS_SCALES = np.float32([0.25, 0.5, 1.25, 2.0])


def make_data_mesh():
    return jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))


@pytest.mark.parametrize("axis_type", [mark_slow(AxisType.Auto), AxisType.Explicit])
@pytest.mark.parametrize("optimizer", ["ivon", mark_slow("antithetic"), mark_slow("vsgd")])
def test_sharded_parameters_stay_sharded_and_equal_one_device(optimizer, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    layout = {
        "large": ((256, 512), P("x", "y")),
        "columns": ((256, 256), P(None, ("x", "y"))),
        "small": ((64, 32), P("y", "x")),
        "vector": ((1024,), P("x")),
        "unsharded": ((512,), P()),
    }
    params = {name: jnp.full(shape, 0.3) for name, (shape, _) in layout.items()}
    shardings = {name: NamedSharding(mesh, spec) for name, (_, spec) in layout.items()}

    def loss_fn(p):
        return sum(jnp.sum(jnp.cosh(x)) for x in p.values())

    tx = helpers.make_vsgd() if optimizer == "vsgd" else helpers.make_ivon(b2=None)
    grad_fn = {
        "ivon": bo.sampled_value_and_grad(loss_fn),
        "antithetic": bo.sampled_value_and_grad(loss_fn, mc_samples=4, antithetic=True),
        "vsgd": helpers.plain_value_and_grad(loss_fn),
    }[optimizer]

    @jax.jit
    def train_step(carry, key):
        params, state = helpers.make_train_step(tx, grad_fn)(carry, key)
        return params, state, None if optimizer == "vsgd" else bo.sample_params(key, state, params)

    expected = train_step((params, tx.init(params)), KEY)
    with jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext():
        sharded = jax.device_put(params, shardings)
        carry = sharded, tx.init(sharded)
        compiled = train_step.lower(carry, jax.random.key(0)).compile()
        actual = compiled(carry, jax.random.key(0))
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-6)
    for path, leaf in jax.tree.leaves_with_path((carry, actual)):
        assert not leaf.ndim or leaf.sharding.is_equivalent_to(shardings[path[-1].key], leaf.ndim)
    collectives = re.findall(r"= (.*?) (?:all-|collective-)[\w-]+\(", compiled.as_text())
    assert not [shapes for shapes in collectives if re.search(r"\[\d", shapes)]


@pytest.mark.slow
def test_leaves_of_equal_shape_keep_their_shardings():
    tx, specs = helpers.make_auto_ivon(), [P("data"), P(None, "data"), P()] * 2
    params = [jax.device_put(jnp.ones((8, 8)), NamedSharding(make_data_mesh(), x)) for x in specs]
    grad_fn = bo.sampled_value_and_grad(lambda p: optax.tree.norm(p, squared=True))
    new_params, (state, _) = jax.jit(helpers.make_train_step(tx, grad_fn))(
        (params, tx.init(params)), KEY
    )
    for tree in (
        new_params,
        state.hess,
        state.mean_rule.mean_force,
        state.mean_rule.mean_square_force,
    ):
        for x, old_leaf in zip(tree, params, strict=True):
            assert x.sharding.is_equivalent_to(old_leaf.sharding, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("covariance", "axis_type"),
    [("kronecker", AxisType.Auto), ("kronecker", AxisType.Explicit), ("full", AxisType.Explicit)],
)
def test_correlations_are_learned_for_sharded_parameters(covariance, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    shardings = {"a": NamedSharding(mesh, P("x", "y")), "b": NamedSharding(mesh, P("y"))}

    @jax.jit
    def train_and_sample(params):
        params, state = helpers.run_training(
            helpers.make_auto_ivon(covariance=covariance), params=params, step_count=500
        )
        posterior = bo.Posterior.from_state(state, params)
        return params, state, posterior.sample(jax.random.key(0))

    with jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext():
        params, state, sample = train_and_sample(jax.device_put(make_initial_params(), shardings))
    if axis_type == AxisType.Explicit:
        assert sample["a"].sharding.is_equivalent_to(shardings["a"], 2)
    ratios = helpers.compute_curvature_ratios(*jax.device_get((state, params)))
    assert abs(np.median(ratios["a"]) - 1) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(("covariance", "linearized"), [("kronecker", True), ("full", False)])
def test_correlations_are_learned_data_parallel(covariance, linearized):
    make_grad_fn = helpers.make_linearized_grad_fn if linearized else bo.sampled_value_and_grad
    tx = helpers.make_auto_ivon(covariance=covariance, linearized=linearized)

    def train_on_device(loss_scale):
        grad_fn = make_grad_fn(
            lambda params, loss_scale: loss_scale * quadratic_loss(params), axis_name="data"
        )
        key = jax.random.fold_in(KEY, jax.lax.axis_index("data"))
        return helpers.run_training(
            tx, lambda *args: grad_fn(*args, loss_scale), key=key, step_count=500
        )

    stacked = jax.device_get(map_over_devices("shard_map", train_on_device))
    assert all((x == x[:1]).all() for x in jax.tree.leaves(stacked))
    params, state = jax.tree.map(lambda x: x[0], stacked)
    assert abs(np.median(helpers.compute_curvature_ratios(state, params)["a"]) - 1) < 0.15


def local_loss(params, loss_scale):
    return loss_scale * quadratic_loss(params)


def estimate_with_sampled_value_and_grad(key, state, params, loss_scale):
    grad_fn = bo.sampled_value_and_grad(local_loss, axis_name="data")
    return grad_fn(key, state, params, loss_scale)


def estimate_with_antithetic_pair(key, state, params, loss_scale):
    grad_fn = bo.sampled_value_and_grad(local_loss, axis_name="data", mc_samples=2, antithetic=True)
    return grad_fn(key, state, params, loss_scale)


def estimate_manually(key, state, params, loss_scale):
    sample = bo.sample_params(key, state, params)
    if jax.typeof(loss_scale).manual_axis_type != jax.typeof(sample["a"]).manual_axis_type:
        sample = jax.lax.pcast(sample, "data", to="varying")
    value, grads = jax.value_and_grad(local_loss)(sample, loss_scale)
    state = bo.update_hessian(grads, state, params, sample=sample, axis_name="data")
    return *jax.lax.pmean((value, grads), "data"), state


def map_over_devices(mapper, fn):
    """Runs `fn(loss_scale)` on every device with `mapper`, and stacks the results."""
    if mapper == "shard_map":
        return jax.jit(
            jax.shard_map(
                lambda w: jax.tree.map(lambda x: jnp.asarray(x)[None], fn(w[0])),
                mesh=make_data_mesh(),
                in_specs=P("data"),
                out_specs=P("data"),
            )
        )(LOSS_SCALES)
    options = {"devices": jax.devices("cpu")} if mapper == "pmap" else {}
    return getattr(jax, mapper)(fn, axis_name="data", **options)(LOSS_SCALES)


@pytest.mark.parametrize(
    "has_per_device_key", [mark_slow(False), True], ids=["shared key", "key per device"]
)
@pytest.mark.parametrize(
    ("mapper", "estimator_fn"),
    [
        *[
            ("shard_map", fn)
            for fn in (
                estimate_with_sampled_value_and_grad,
                estimate_manually,
                estimate_with_antithetic_pair,
            )
        ],
        mark_slow("pmap", estimate_with_sampled_value_and_grad),
        mark_slow("pmap", estimate_manually),
        mark_slow("vmap", estimate_with_sampled_value_and_grad),
    ],
)
def test_data_parallel_training_finds_the_true_curvature(mapper, estimator_fn, has_per_device_key):
    def train_on_device(loss_scale):
        key = jax.random.fold_in(KEY, jax.lax.axis_index("data")) if has_per_device_key else KEY
        return helpers.run_training(
            helpers.make_ivon(b2=None),
            lambda *args: estimator_fn(*args, loss_scale),
            key=key,
            step_count=700,
        )

    stacked = jax.device_get(map_over_devices(mapper, train_on_device))
    assert all((x == x[:1]).all() for x in jax.tree.leaves(stacked))
    params, state = jax.tree.map(lambda x: x[0], stacked)
    helpers.assert_recovers_curvature(state, params)


def test_shared_key_matches_the_single_device_result():
    params = make_initial_params()
    state = helpers.make_ivon().init(params)
    stacked = map_over_devices(
        "shard_map", lambda w: estimate_with_sampled_value_and_grad(KEY, state, params, w)
    )
    expected = bo.sampled_value_and_grad(quadratic_loss)(KEY, state, params)
    first_device_result = jax.tree.map(lambda x: x[0], jax.device_get(stacked))
    chex.assert_trees_all_close(first_device_result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("has_per_device_key", "axis_name"), [(True, None), (True, "data"), (False, "data")]
)
def test_already_reduced_gradient_raises(has_per_device_key, axis_name):
    def update_state(loss_scale):
        key = jax.random.fold_in(KEY, jax.lax.axis_index("data")) if has_per_device_key else KEY
        state = helpers.make_ivon().init(make_initial_params())
        sample = bo.sample_params(key, state, make_initial_params())
        grads = jax.lax.pmean(jax.grad(local_loss)(sample, loss_scale), "data")
        return bo.update_hessian(
            grads, state, make_initial_params(), sample=sample, axis_name=axis_name
        )

    with pytest.raises(ValueError, match="already summed or averaged"):
        map_over_devices("shard_map", update_state)


@pytest.mark.parametrize(
    ("reduce_fn", "axis_name", "message"),
    [
        (lambda loss: loss, None, "Pass these axes as `axis_name`"),
        (lambda loss: jax.lax.pmean(loss, "data"), "data", "with no `pmean`"),
    ],
)
def test_loss_that_is_not_averaged_exactly_once_raises(reduce_fn, axis_name, message):
    grad_fn = bo.sampled_value_and_grad(
        lambda *args: reduce_fn(local_loss(*args)), axis_name=axis_name
    )
    state = helpers.make_ivon().init(make_initial_params())
    with pytest.raises(ValueError, match=message):
        map_over_devices(
            "shard_map", lambda loss_scale: grad_fn(KEY, state, make_initial_params(), loss_scale)
        )


def test_manually_sharded_parameters_recover_the_curvature():
    tx, specs = helpers.make_ivon(b2=None), {"a": P(), "b": P("data")}
    state = tx.init(make_initial_params())
    state_specs = optax.tree.map_params(
        tx, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
    )

    def loss_fn(params):
        gathered_params = params | {"b": jax.lax.all_gather(params["b"], "data", tiled=True)}
        return jax.lax.pmean(quadratic_loss(gathered_params), "data")

    @jax.jit
    @jax.shard_map(
        mesh=make_data_mesh(), in_specs=(specs, state_specs), out_specs=(specs, state_specs)
    )
    def train_on_device(*carry):
        return helpers.scan_steps(
            helpers.make_train_step(tx, bo.sampled_value_and_grad(loss_fn)), carry, 700
        )

    helpers.assert_recovers_curvature(
        *jax.device_get(train_on_device(make_initial_params(), state))[::-1]
    )


@pytest.mark.parametrize(
    "estimator_fn", [estimate_with_sampled_value_and_grad, mark_slow(estimate_manually)]
)
def test_nonfinite_gradient_on_one_device_leaves_the_hessian_unchanged_on_all(estimator_fn):
    state = helpers.make_ivon().init(make_initial_params())

    def update_state(loss_scale):
        loss_scale = jnp.where(loss_scale > 1.5, jnp.inf, loss_scale)
        return estimator_fn(KEY, state, make_initial_params(), loss_scale)[2]

    assert (optax.tree.get(map_over_devices("shard_map", update_state), "hess")["a"] == 0.2).all()


def test_shards_get_independent_noise_and_replicas_get_identical_noise():
    params = {
        "large": jnp.zeros((4, 70_000)),
        "small": jnp.zeros((4, 500)),
        "unsharded": jnp.zeros(9),
    }
    specs = {"large": P("data"), "small": P("data"), "unsharded": P()}

    @jax.jit
    @jax.shard_map(mesh=make_data_mesh(), in_specs=(specs,), out_specs=specs)
    def sample_shards(params):
        return bo.sample_params(KEY, helpers.make_ivon().init(params), params)

    for name in ("large", "small"):
        assert np.abs(np.corrcoef(sample_shards(params)[name]) - np.eye(4)).max() < 0.2


@pytest.mark.parametrize("mapper", ["pmap", "unchecked shard_map"])
def test_untracked_axes_must_be_named(mapper):
    def compute_losses(**options):
        def compute_local_loss(loss_scale):
            grad_fn = bo.sampled_value_and_grad(local_loss, **options)
            params = make_initial_params()
            return grad_fn(KEY, helpers.make_ivon().init(params), params, loss_scale.sum())[0][None]

        if mapper == "pmap":
            return np.asarray(
                jax.pmap(compute_local_loss, devices=jax.devices("cpu"))(LOSS_SCALES)
            ).ravel()
        specs = {"in_specs": P("data"), "out_specs": P("data")}
        return jax.jit(
            jax.shard_map(compute_local_loss, mesh=make_data_mesh(), **specs, check_vma=False)
        )(LOSS_SCALES)

    with pytest.raises(ValueError, match=r"`axis_name`.*`axis_name=\(\)`.*check_vma=True"):
        compute_losses()
    losses = compute_losses(axis_name=())
    np.testing.assert_allclose(losses / losses[0], LOSS_SCALES / LOSS_SCALES[0], rtol=1e-5)


def test_partially_manual_mesh_with_separately_jitted_gradient_and_update():
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    tx = helpers.make_ivon(b2=None)
    grad_fn = bo.sampled_value_and_grad(local_loss, axis_name="data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), axis_names={"data"})
    def compute_updates(params, loss_scale):
        _, grads, state = jax.jit(grad_fn)(KEY, tx.init(params), params, loss_scale.mean())
        return jax.jit(tx.update)(grads, state, params)[0]

    expected = helpers.run_training(
        tx, lambda _, *args: bo.sampled_value_and_grad(quadratic_loss)(KEY, *args), step_count=1
    )
    chex.assert_trees_all_close(
        jax.device_get(compute_updates(make_initial_params(), LOSS_SCALES)),
        expected[0],
        rtol=1e-3,
        atol=1e-5,
    )


@pytest.mark.slow
def test_prediction_with_explicit_sharding():
    members = bo.Posterior(jax.random.normal(KEY, (2, 4, 6)), jnp.full((2, 4, 6), 0.3))

    def run_prediction(members, x, key):
        result = bo.predict_classes(key, bo.Mixture(members), lambda w: w, num_samples=3)
        return result, bo.metrics.auroc(result.epistemic, x), bo.Mixture(members).member(1)

    expected = run_prediction(members, LOSS_SCALES / 50, KEY)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))):
        for spec in (P("x", "y"), P(None, "x", "y")):
            inputs = (
                bo.Posterior(*jax.device_put(members[:2], spec)),
                jax.device_put(LOSS_SCALES / 50, P("x")),
            )
            for wrap_fn in (jax.jit, lambda f: f):
                actual = jax.device_get(wrap_fn(run_prediction)(*inputs, jax.random.key(0)))
                chex.assert_trees_all_close(actual, jax.device_get(expected), rtol=1e-4, atol=1e-6)
