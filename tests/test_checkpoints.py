"""`upgrade_checkpoint` restores checkpoints of every released state format."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import bayesopt_optax as bo
from bayesopt_optax._gaussians.kronecker import LayerFactors, LeafFactors
from tests.checkpoints import runs
from tests.quadratics import fit_params, make_auto_ivon, make_quadratic_loss

CHECKPOINT_DIRECTORY = Path(__file__).parent / "checkpoints"
VERSIONS = ["0.1.0", "0.2.0"]
PARAMS = {"w": jnp.array([1.0, -2.0])}
MATRIX_PARAMS = {"w": jnp.array([[1.0, -2.0, 0.5], [0.0, 0.3, 1.0]])}
OPTIMIZERS = {
    "vsgd": bo.vsgd(0.1, weight_decay=0.1),
    "ivon": bo.ivon(0.1, 100.0, b2=0.9),
    "auto_ivon": bo.auto_ivon(0.1, dataset_size=100, batch_size=10, num_steps=10),
}


@functools.cache
def make_targets(version):
    """Returns freshly initialized restore targets for `<version>.msgpack`."""
    if version == "0.1.0":
        states = {name: tx.init(PARAMS) for name, tx in OPTIMIZERS.items()}
        return states | {"posterior": bo.Posterior(PARAMS, PARAMS)}
    full_tx = make_auto_ivon(covariance="full", linearized=True)
    prior = bo.Posterior.from_state(full_tx.init(MATRIX_PARAMS), MATRIX_PARAMS).as_prior()
    optimizers = {
        "evon": bo.evon(0.1, 100.0),
        "full": full_tx,
        "kronecker": make_auto_ivon(covariance="kronecker", prior=prior),
        "diagonal": make_auto_ivon(prior=bo.Prior(MATRIX_PARAMS, 3.0)),
    }
    states = {name: tx.init(MATRIX_PARAMS) for name, tx in optimizers.items()}
    posteriors = {
        f"{k} posterior": bo.Posterior.from_state(v, MATRIX_PARAMS) for k, v in states.items()
    }
    return states | posteriors | {"calibration": bo.Calibration(*jnp.ones(3))}


def load_state_dict(name):
    return serialization.msgpack_restore((CHECKPOINT_DIRECTORY / f"{name}.msgpack").read_bytes())


def make_state_dict(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


@functools.cache
def make_runs_target(version):
    """Returns a restore target whose injected hyperparameters differ from the saved ones."""
    return jax.jit(lambda: runs.build_checkpoint(version, b1=0.9, temperature=1.0))()


@functools.cache
def load_upgraded_runs(version):
    return bo.upgrade_checkpoint(
        load_state_dict(f"runs-{version}")["tree"], make_runs_target(version)
    )


@pytest.fixture(scope="module")
def orbax_checkpoint():
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(CHECKPOINT_DIRECTORY / "runs-0.2.0.orbax")


@pytest.mark.parametrize("version", VERSIONS)
def test_released_checkpoint_restores_every_entry(version):
    tree = bo.upgrade_checkpoint(load_state_dict(version), make_targets(version))
    chex.assert_trees_all_equal_shapes_and_dtypes(tree, make_targets(version))
    for name in (name for name in tree if name.endswith("posterior")):
        state = tree[name.removesuffix("posterior").strip() or "ivon"]
        recomputed = jax.jit(bo.Posterior.from_state)(state, tree[name].mean)
        chex.assert_trees_all_close(recomputed, tree[name], rtol=1e-5)


@pytest.mark.parametrize("name", ["vsgd", "ivon"])
def test_published_update_rule_reproduces_the_saved_state(name):
    tx, state = OPTIMIZERS[name], make_targets("0.1.0")[name]
    restored = bo.upgrade_checkpoint(load_state_dict("0.1.0")[name], state)

    @jax.jit
    def update_state(state):
        if name != "vsgd":
            state = bo.update_hessian(PARAMS, state, PARAMS, sample={"w": PARAMS["w"] * 1.1})
        return tx.update(PARAMS, state, PARAMS)[1]

    chex.assert_trees_all_close(
        update_state(update_state(update_state(state))), restored, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "tx", "precision"),
    [
        ("ivon", bo.ivon(0.05, 100.0, weight_decay=0.01), 301),
        ("auto_ivon", make_auto_ivon(100, 10, 1000, temperature=0.25), 1204),
    ],
)
def test_run_resumes_from_a_released_checkpoint(name, tx, precision):
    state = bo.upgrade_checkpoint(load_state_dict("0.1.0")[name], tx.init(PARAMS))
    grad_fn = bo.sampled_value_and_grad(lambda p, key: make_quadratic_loss(3.0, 2.0)(p["w"], key))
    params, state = fit_params(tx, grad_fn, 997, PARAMS, state)
    assert state[0].count == 1000
    np.testing.assert_allclose(bo.posterior_std(state, params)["w"], precision**-0.5, rtol=0.02)
    np.testing.assert_allclose(params["w"], 600 / 301, atol=precision**-0.5)


@pytest.mark.parametrize("version", VERSIONS)
def test_wrapped_stacked_and_correlated_states_keep_their_densities(version):
    tree, expected = load_upgraded_runs(version), load_state_dict(f"runs-{version}")["expected"]

    def compute_all_statistics(tree):
        statistics = {
            name: runs.compute_statistics(tree[name]) for name in expected if name != "stacked"
        }
        return statistics | {"stacked": jax.vmap(runs.compute_statistics)(tree["stacked"])}

    chex.assert_trees_all_close(jax.jit(compute_all_statistics)(tree), expected, rtol=1e-4)
    np.testing.assert_array_equal(tree["integer"]["params"]["seen"], [7, 8])


def test_posteriors_keep_their_densities():
    tree, expected = load_upgraded_runs("0.2.0"), load_state_dict("runs-0.2.0")["expected"]
    log_prob = jax.jit(lambda posterior: posterior.log_prob(posterior.mean | runs.EVALUATION_POINT))
    actual = {name: log_prob(tree[f"{name} posterior"]) for name in ("kronecker", "full", "evon")}
    actual["stacked"] = jax.vmap(log_prob)(tree["mixture"].members)
    chex.assert_trees_all_close(actual, {k: expected[k]["log_prob"] for k in actual}, rtol=1e-4)


def test_mixture_restores_into_a_target_built_from_params():
    target = bo.Mixture(bo.Posterior(runs.STACKED_PARAMS, runs.STACKED_PARAMS))
    mixture = load_upgraded_runs("0.1.0")["mixture"]
    for source in (load_state_dict("runs-0.1.0")["tree"]["mixture"], make_state_dict(mixture)):
        chex.assert_trees_all_equal(
            bo.upgrade_checkpoint(source, target).members.std, mixture.members.std
        )


@pytest.mark.parametrize("version", VERSIONS)
def test_upgrade_is_idempotent(version):
    tree = load_upgraded_runs(version)
    chex.assert_trees_all_equal(
        bo.upgrade_checkpoint(make_state_dict(tree), make_runs_target(version)), tree
    )


def test_per_leaf_factors_are_kept_only_for_multi_leaf_layers():
    matrix_state = bo.upgrade_checkpoint(
        load_state_dict("0.2.0")["kronecker"], make_targets("0.2.0")["kronecker"]
    )
    assert type(matrix_state[0].covariance_factors) is LayerFactors
    assert (
        type(load_upgraded_runs("0.2.0")["kronecker"]["state"][0].covariance_factors) is LeafFactors
    )


@pytest.mark.slow
def test_restored_correlated_prior_is_applied_once():
    """As the prior of a second run on the same data, a posterior doubles the data's precision."""
    tree = load_upgraded_runs("0.2.0")
    tx, _ = runs.make_correlated_optimizers(tree["prior"])["informed"]
    restored_prior_terms = tree["informed"]["state"][0].prior_terms
    chex.assert_trees_all_equal(
        tx.init(runs.PARAMS_WITH_INTEGER_LEAF)[0].prior_terms, restored_prior_terms
    )
    params, state = runs.run_training(tx, *tree["informed"].values(), 800)
    precision = 2 * runs.DATASET_SIZE * runs.HESSIAN + np.eye(4)
    np.testing.assert_allclose(runs.concatenate_kernel_and_bias(params), 1, atol=0.03)
    # `LeafFactors` treats the kernel and the bias as independent.
    expected_std = np.sqrt([*np.diag(np.linalg.inv(precision[:3, :3])), 1 / precision[3, 3]])
    std = runs.compute_statistics({"params": params, "state": state})["std"]
    np.testing.assert_allclose(std, np.stack([expected_std, expected_std], 1), rtol=0.1)


def test_evon_resumes_in_its_saved_basis():
    saved = load_state_dict("runs-0.2.0")["tree"]["evon"]["state"]["0"]
    run = load_upgraded_runs("0.2.0")["evon"]
    state = run["state"][0]
    assert state.has_bases
    np.testing.assert_allclose(state.ivon.hess_rule, [0.01, 1 / 50], rtol=1e-5)
    moment = saved["covariance_factors"]["kronecker_moments"]["1"]["0"]
    np.testing.assert_array_equal(state.grad_moments[1][0], moment)
    tx = bo.evon(0.05, runs.DATASET_SIZE, b2=0.99, max_axis=2, whiten=False)
    restored_state = bo.upgrade_checkpoint(
        make_state_dict(run["state"]), tx.init(runs.DENSE_PARAMS)
    )
    chex.assert_trees_all_equal(restored_state, run["state"])
    params, (state, _) = runs.run_training(tx, run["params"], restored_state, 300)
    np.testing.assert_allclose(runs.concatenate_kernel_and_bias(params), 1, atol=0.1)
    curvature = np.sort(state.ivon.hess["dense"]["kernel"].mean(1))
    np.testing.assert_allclose(curvature, np.linalg.eigvalsh(runs.HESSIAN[:3, :3]), rtol=0.3)


@pytest.mark.parametrize("version", VERSIONS)
def test_injected_hyperparameters_are_restored_from_the_checkpoint(version):
    tree = load_upgraded_runs(version)
    assert tree["cold"]["state"].inner_state[0].posterior_temperature == 0.25
    assert tree["b1"]["state"].inner_state[0].mean_rule.momentum_weight == 1 - 0.5**8


def test_target_determines_which_hyperparameters_are_injected():
    saved = load_state_dict("runs-0.2.0")["tree"]["b1"]["state"]
    del saved["hyperparams"]["hess_init"]
    tx = runs.make_ivon(optax.inject_hyperparams(bo.ivon), b2=None, hess_init=3.0)
    hyperparams = bo.upgrade_checkpoint(saved, tx.init(runs.DENSE_PARAMS)).hyperparams
    assert ("b2" in hyperparams, hyperparams["hess_init"], hyperparams["b1"]) == (False, 3, 0.5)


def test_gradient_accumulation_counters_are_restored():
    state = load_upgraded_runs("0.2.0")["accumulated"]["state"].inner_opt_state[0]
    assert (state.count, state.hess_calls, state.hess_fresh) == (2, 8, True)


def test_momentum_of_auto_ivon_is_debiased():
    saved = load_state_dict("0.1.0")["auto_ivon"]
    mean_rule = bo.upgrade_checkpoint(saved, make_targets("0.1.0")["auto_ivon"])[0].mean_rule
    # Each of its three gradients was PARAMS.
    chex.assert_trees_all_close(mean_rule.mean_force, PARAMS, rtol=1e-5)
    assert mean_rule.travel == 3


def test_current_format_is_restored_unchanged():
    def make_shifted_tree(shift):
        state = make_auto_ivon(covariance="kronecker").init(runs.PARAMS_WITH_INTEGER_LEAF)
        state_and_posterior = state, bo.Posterior.from_state(state, runs.PARAMS_WITH_INTEGER_LEAF)
        return jax.tree.map(lambda x: (x + shift).astype(x.dtype), state_and_posterior)

    expected, target = (jax.jit(make_shifted_tree)(shift) for shift in (1, 0))
    actual = bo.upgrade_checkpoint(make_state_dict((expected, np.int64(2**40))), (target, 0))
    chex.assert_trees_all_equal(actual, (expected, 2**40))


def test_missing_update_hessian_call_is_reported_after_the_upgrade():
    saved = load_state_dict("0.1.0")["ivon"]
    saved["0"]["sample_size"] = np.float32("nan")
    state = bo.upgrade_checkpoint(saved, make_targets("0.1.0")["ivon"])
    assert state[0].sample_size == 100
    with pytest.raises(ValueError, match="no `update_hessian` before it"):
        bo.posterior_std(state, PARAMS)


def test_orbax_and_flax_checkpoints_upgrade_identically(orbax_checkpoint):
    target = {name: make_runs_target("0.2.0")[name] for name in orbax_checkpoint["tree"]}
    tree = bo.upgrade_checkpoint(orbax_checkpoint["tree"], target)
    chex.assert_trees_all_equal(tree, {name: load_upgraded_runs("0.2.0")[name] for name in target})


def test_arrays_take_the_sharding_of_the_target():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    params = jax.device_put(PARAMS, jax.NamedSharding(mesh, jax.P("x")))
    posterior = bo.upgrade_checkpoint(
        load_state_dict("0.1.0")["posterior"], bo.Posterior(params, params)
    )
    assert posterior.std["w"].sharding == params["w"].sharding


def test_nnx_optimizer_restores_and_resumes_training(orbax_checkpoint):
    saved = orbax_checkpoint["diagonal"]
    for get_state in (nnx.state, lambda x: nnx.to_pure_dict(nnx.state(x))):
        model, optimizer = runs.make_nnx_model_and_optimizer()
        nnx.update(optimizer, bo.upgrade_checkpoint(saved["optimizer"], get_state(optimizer)))
        np.testing.assert_allclose(runs.compute_nnx_std(model, optimizer), saved["std"], rtol=1e-5)
    saved = orbax_checkpoint["kronecker"]
    model, optimizer = runs.make_nnx_model_and_optimizer(covariance="kronecker")
    with pytest.raises(ValueError, match=r"Pass the `nnx\.Optimizer`"):
        bo.upgrade_checkpoint(saved["optimizer"], nnx.state(optimizer))
    optimizer = bo.upgrade_checkpoint(saved["optimizer"], optimizer)
    np.testing.assert_allclose(runs.compute_nnx_std(model, optimizer), saved["std"], rtol=1e-5)
    nnx.jit(runs.run_nnx_step)(model, optimizer)
    assert optimizer.step[...] == optimizer.opt_state[0].count[...] == 41


@pytest.mark.parametrize(
    ("name", "make_target", "message"),
    [
        (
            "full",
            lambda: make_auto_ivon(covariance="full").init(MATRIX_PARAMS),
            "linearized=True`, and.*=False",
        ),
        (
            "kronecker",
            lambda: make_auto_ivon().init(MATRIX_PARAMS),
            '"kronecker".*target `covariance="diagonal"',
        ),
        (
            "full posterior",
            lambda: bo.Posterior(MATRIX_PARAMS, MATRIX_PARAMS),
            'covariance="full".*from_state',
        ),
        (
            "evon",
            lambda: make_auto_ivon().init(MATRIX_PARAMS),
            "'0' only the checkpoint has the state of EVON",
        ),
        (
            "diagonal",
            lambda: make_auto_ivon().init(MATRIX_PARAMS),
            "'0/prior_terms/.*no leaf for it",
        ),
        (
            "auto_ivon",
            lambda: make_auto_ivon().init(MATRIX_PARAMS),
            r"'0/hess/w'.*\(2,\), and the target \(2, 3\)",
        ),
        (
            "auto_ivon",
            lambda: make_auto_ivon().init(PARAMS | {"v": PARAMS["w"]}),
            "'0/hess/v'.*has none",
        ),
        ("auto_ivon", lambda: jax.vmap(make_auto_ivon().init)(MATRIX_PARAMS), "same `jax.vmap`"),
        ("auto_ivon", lambda: jax.eval_shape(make_auto_ivon().init, PARAMS), "target is abstract"),
    ],
)
def test_mismatched_target_raises(name, make_target, message):
    with pytest.raises(ValueError, match=message):
        bo.upgrade_checkpoint(
            (load_state_dict("0.1.0") | load_state_dict("0.2.0"))[name], make_target()
        )
