"""The grouping of leaves into layers, for the pytrees of Linen, NNX and Equinox."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bayesopt_optax as bo
from bayesopt_optax._gaussians import layers
from bayesopt_optax._gaussians.kronecker import KroneckerCovariance
from bayesopt_optax._util import trees
from tests import quadratics
from tests.helpers import KEY, mark_slow


def describe_layers(tree):
    """Returns each layer's `(stack, shape)`, keyed by the names of its leaves."""
    leaves = {path: x for path, x in trees.get_leaves_by_path(tree).items() if hasattr(x, "shape")}
    names = [trees.format_path(path).removesuffix("/value") for path in leaves]
    return {
        " ".join(names[i] for i in layer.leaf_indices): (layer.scan_shape, layer.shape)
        for layer in layers.find_layers(tuple(leaves), tuple(x.shape for x in leaves.values()))
    }


def trace_linen_params(module, *shape):
    return jax.eval_shape(module.init, KEY, jnp.zeros(shape))["params"]


def trace_nnx_params(build_fn):
    return jax.eval_shape(lambda: nnx.state(build_fn(nnx.Rngs(0)), nnx.Param))


def trace_equinox_params(module_type, *sizes, stack=None, **options):
    def build_fn(key):
        return module_type(*sizes, key=key, **options)

    if stack:
        return eqx.filter_eval_shape(eqx.filter_vmap(build_fn), jax.random.split(KEY, stack))
    return eqx.filter_eval_shape(build_fn, KEY)


def make_zero_params(**shapes):
    return {name: np.zeros(shape) for name, shape in shapes.items()}


class Step(nn.Module):
    use_bias: bool
    use_norm: bool

    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(6, use_bias=self.use_bias)(nn.RMSNorm()(x) if self.use_norm else x), None


class ScannedNetwork(nn.Module):
    use_bias: bool
    use_norm: bool = False

    @nn.compact
    def __call__(self, x):
        stack = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
        return nn.Dense(2)(stack(self.use_bias, self.use_norm)(x, None)[0])


def make_nnx_stack(rngs, depth=4, sizes=(6, 6)):
    return nnx.vmap(lambda key: nnx.Linear(*sizes, rngs=nnx.Rngs(key)))(
        jax.random.split(rngs(), depth)
    )


HEAD_LAYER = {"Dense_0/kernel Dense_0/bias": ((), (7, 2))}
SCANNED_KERNEL_PATH = "ScanStep_0/Dense_0/kernel"
CASES = {
    "Linen Dense": (lambda: trace_linen_params(nn.Dense(3), 5), {"kernel bias": ((), (6, 3))}),
    "Linen square": (lambda: trace_linen_params(nn.Dense(5), 5), {"kernel bias": ((), (6, 5))}),
    "Linen Conv": (
        lambda: trace_linen_params(nn.Conv(3, (3, 3)), 8, 8, 2),
        {"kernel bias": ((), (19, 3))},
    ),
    "Linen LayerNorm": (
        lambda: trace_linen_params(nn.LayerNorm(), 5),
        {"bias": ((), (5,)), "scale": ((), (5,))},
    ),
    "Linen attention": (
        lambda: trace_linen_params(nn.MultiHeadAttention(2), 3, 8),
        {f"{x}/kernel {x}/bias": ((), (9, 2, 4)) for x in ("query", "key", "value")}
        | {"out/kernel out/bias": ((), (9, 8))},
    ),
    "Linen attention with as many features as heads": (
        lambda: trace_linen_params(nn.MultiHeadAttention(4, qkv_features=8), 3, 4),
        {f"{x}/kernel {x}/bias": ((), (5, 4, 2)) for x in ("query", "key", "value")}
        | {"out/kernel out/bias": ((), (9, 4))},
    ),
    "Linen scan": (
        lambda: trace_linen_params(ScannedNetwork(True), 6),
        HEAD_LAYER | {f"{SCANNED_KERNEL_PATH} ScanStep_0/Dense_0/bias": ((4,), (7, 6))},
    ),
    "Linen scan with a norm and no bias": (
        lambda: trace_linen_params(ScannedNetwork(False, True), 6),
        HEAD_LAYER
        | {SCANNED_KERNEL_PATH: ((4,), (6, 6)), "ScanStep_0/RMSNorm_0/scale": ((4,), (6,))},
    ),
    "Linen scan of kernels only": (
        lambda: trace_linen_params(ScannedNetwork(False), 6),
        HEAD_LAYER | {SCANNED_KERNEL_PATH: ((4,), (6, 6))},
    ),
    "NNX square": (
        lambda: trace_nnx_params(lambda rngs: nnx.Linear(5, 5, rngs=rngs)),
        {"kernel bias": ((), (6, 5))},
    ),
    "NNX Conv": (
        lambda: trace_nnx_params(lambda rngs: nnx.Conv(2, 4, (3,), rngs=rngs)),
        {"kernel bias": ((), (7, 4))},
    ),
    "NNX attention": (
        lambda: trace_nnx_params(lambda rngs: nnx.MultiHeadAttention(2, 8, rngs=rngs)),
        {f"{x}/kernel {x}/bias": ((), (9, 2, 4)) for x in ("query", "key", "value")}
        | {"out/kernel out/bias": ((), (9, 8))},
    ),
    "NNX sequential convolutions are not stacked": (
        lambda: trace_nnx_params(
            lambda rngs: nnx.Sequential(
                *(nnx.Conv(4, 4, (3,), use_bias=False, rngs=rngs) for _ in "ab")
            )
        ),
        {f"layers/{i}/kernel": ((), (3, 4, 4)) for i in range(2)},
    ),
    "NNX scan": (lambda: trace_nnx_params(make_nnx_stack), {"kernel bias": ((4,), (7, 6))}),
    "Equinox Linear": (
        lambda: trace_equinox_params(eqx.nn.Linear, 5, 3),
        {"weight bias": ((), (3, 6))},
    ),
    "Equinox square": (
        lambda: trace_equinox_params(eqx.nn.Linear, 5, 5),
        {"weight bias": ((), (5, 6))},
    ),
    "Equinox scalar output": (
        lambda: trace_equinox_params(eqx.nn.Linear, 5, "scalar"),
        {"weight bias": ((), (1, 6))},
    ),
    "Equinox Conv": (
        lambda: trace_equinox_params(eqx.nn.Conv2d, 2, 3, 3),
        {"weight bias": ((), (3, 19))},
    ),
    "Equinox attention": (
        lambda: trace_equinox_params(eqx.nn.MultiheadAttention, 2, 8, use_output_bias=True),
        {f"{x}_proj/weight": ((), (8, 8)) for x in ("query", "key", "value")}
        | {"output_proj/weight output_proj/bias": ((), (8, 9))},
    ),
    "Equinox scan": (
        lambda: trace_equinox_params(eqx.nn.Linear, 6, 6, stack=4),
        {"weight bias": ((4,), (6, 7))},
    ),
    "Equinox scan of convolutions": (
        lambda: trace_equinox_params(eqx.nn.Conv1d, 2, 2, 3, stack=4),
        {"weight bias": ((4,), (2, 7))},
    ),
    "Equinox scan of kernels only": (
        lambda: {"layers": trace_equinox_params(eqx.nn.Linear, 6, 6, use_bias=False, stack=4)},
        {"layers/weight": ((4,), (6, 6))},
    ),
    "a flat dict": (
        lambda: make_zero_params(w1=(3, 8), b1=8, w2=(8, 8), b2=8, w3=(8, 1), b3=1, log_noise=()),
        {"w1 b1": ((), (4, 8)), "w2 b2": ((), (9, 8)), "w3 b3": ((), (9, 1))}
        | {"log_noise": ((), ())},
    ),
    "a flat dict with a scan": (
        lambda: make_zero_params(w_in=(3, 8), b_in=8, w=(4, 8, 8), b=(4, 8)),
        {"w_in b_in": ((), (4, 8)), "w b": ((4,), (9, 8))},
    ),
    "a vector and an intercept": (lambda: make_zero_params(w=5, b=()), {"w b": ((), (6,))}),
    "a vector, an intercept and a noise parameter": (
        lambda: make_zero_params(coef=5, intercept=(), log_noise=()),
        {"coef intercept": ((), (6,)), "log_noise": ((), ())},
    ),
    "a list of pairs": (
        lambda: [(np.zeros((3, 8)), np.zeros(8)), (np.zeros((8, 8)), np.zeros(8))],
        {"0/0 0/1": ((), (4, 8)), "1/0 1/1": ((), (9, 8))},
    ),
    "a flat list": (
        lambda: [np.zeros(shape) for shape in ((3, 8), 8, (8, 8), 8, (8, 2), 2)],
        {"0 1": ((), (4, 8)), "2 3": ((), (9, 8)), "4 5": ((), (9, 2))},
    ),
    "a bias as a row": (lambda: make_zero_params(w=(5, 3), b=(1, 3)), {"w b": ((), (6, 3))}),
    "input axis too long for a basis": (
        lambda: make_zero_params(w=(2000, 3), b=3),
        {"b": ((), (3,)), "w": ((), (2000, 3))},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_leaves_are_grouped_into_layers(name):
    build_fn, expected = CASES[name]
    assert describe_layers(build_fn()) == expected


def make_random_tree(rng):
    """Returns layers in each convention, with stacked axes, empty axes and unpaired leaves."""
    tree = {}
    for i in range(3):
        stack_shape = tuple(rng.integers(2, 4, rng.integers(2)))
        input_shape, output_shape = (
            tuple(rng.integers(1, 4, rng.integers(min_rank, 3))) for min_rank in (1, 0)
        )
        names, kernel_shape, bias_shape = [
            (("kernel", "bias"), input_shape + output_shape, output_shape),
            (
                ("weight", "bias"),
                output_shape + input_shape,
                output_shape + (1,) * (len(input_shape) - 1),
            ),
            (("x", "y"), input_shape, tuple(rng.integers(0, 4, rng.integers(3)))),
        ][rng.integers(3)]
        tree[f"part{i}"] = dict(
            zip(names, (stack_shape + kernel_shape, stack_shape + bias_shape), strict=True)
        )
    return jax.tree.map(
        lambda shape: np.float32(rng.normal(size=shape)), tree, is_leaf=lambda x: type(x) is tuple
    )


@pytest.mark.parametrize("seed", [0, *map(mark_slow, range(1, 40))])
def test_split_inverts_join_and_the_basis_is_orthogonal(seed):
    rng = np.random.default_rng(seed)
    leaves = trees.get_leaves_by_path(make_random_tree(rng))
    values = list(leaves.values())
    factor_template = jax.eval_shape(
        lambda x: KroneckerCovariance.init(dict(zip(leaves, x, strict=True))).factors, values
    )
    bases = jax.tree.map(
        lambda q: np.float32(np.linalg.qr(rng.normal(size=q.shape))[0]), factor_template[0]
    )

    @jax.jit
    def compute_round_trips(values):
        covariance = KroneckerCovariance(tuple(leaves), values, factor_template).replace_factors(
            bases, ()
        )
        joined, rotated = covariance.join_leaves(values), covariance.apply_basis(values)
        assert [x.shape for x in joined] == [x.scan_shape + x.shape for x in covariance.layers]
        pairs = zip(covariance.layers, joined, strict=True)
        indexed_leaves = [item for layer, x in pairs for item in layer.split_array(x, values)]
        assert sorted(i for i, _ in indexed_leaves) == list(range(len(values)))
        return (
            [dict(indexed_leaves)[i] for i in range(len(values))],
            rotated,
            covariance.apply_basis_transpose(rotated),
        )

    original, split_leaves, rotated, unrotated = (
        np.concatenate([np.ravel(x) for x in tree])
        for tree in (values, *compute_round_trips(values))
    )
    np.testing.assert_array_equal(split_leaves, original)
    np.testing.assert_allclose(unrotated, original, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(rotated), np.linalg.norm(original), rtol=1e-5)
    assert np.abs(rotated - original).max() > 0.1


def fit_regression(apply_fn, params, x, y):
    """Returns the Kronecker posterior for a Gaussian likelihood with a noise std of 0.5."""

    def loss_fn(params, key):
        indices = jax.random.randint(key, (64,), 0, len(x))
        residuals = apply_fn(params, jnp.asarray(x)[indices]) - jnp.asarray(y)[indices]
        return jnp.sum(residuals**2) * 2 / 64

    tx = quadratics.make_auto_ivon(len(x), 64, 3000, covariance="kronecker")
    params, state = quadratics.fit_params(tx, bo.sampled_value_and_grad(loss_fn), 3000, params)
    return bo.Posterior.from_state(state, params)


def compute_exact_posterior(x, y):
    """Returns the exact mean and std for `fit_regression`, with the bias as the last row."""
    x = np.c_[x, np.ones(len(x))]
    covariance = np.linalg.inv(4 * x.T @ x + np.eye(x.shape[1]))
    return 4 * covariance @ x.T @ y, np.diag(covariance)[:, None] ** 0.5


@pytest.mark.parametrize("library", ["Equinox", mark_slow("NNX")])
def test_square_layer_on_uncentered_inputs_matches_the_exact_posterior(library):
    rng = np.random.default_rng(4)
    x = np.float32(rng.normal(size=(1500, 3)) * [1, 2, 0.5] + [20, -8, 5])
    y = np.float32(x @ rng.normal(size=(3, 3)) - 1 + 0.5 * rng.normal(size=(1500, 3)))
    if library == "NNX":
        graphdef, params = nnx.split(nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
        posterior = fit_regression(lambda p, x: nnx.merge(graphdef, p)(x), params, x, y)
        mean, std = (np.vstack(jax.tree.leaves(tree)[::-1]) for tree in posterior[:2])
    else:
        posterior = fit_regression(lambda p, x: jax.vmap(p)(x), eqx.nn.Linear(3, 3, key=KEY), x, y)
        mean, std = (np.vstack([tree.weight.T, tree.bias]) for tree in posterior[:2])
    expected_mean, expected_std = compute_exact_posterior(x, y)
    np.testing.assert_allclose(std / expected_std, 1, atol=0.15)
    assert np.abs((mean - expected_mean) / expected_std).max() < 1


@pytest.mark.slow
def test_each_scanned_layer_matches_its_exact_posterior():
    rng = np.random.default_rng(5)
    x = np.einsum("nli,lij->nlj", rng.normal(size=(500, 4, 3)), rng.normal(size=(4, 3, 3)))
    x = np.float32(x + 3 * rng.normal(size=(4, 3)))
    y = np.float32(0.5 * rng.normal(size=(500, 4, 2)))
    graphdef, params = nnx.split(make_nnx_stack(nnx.Rngs(0), sizes=(3, 2)))
    apply_fn = jax.vmap(lambda p, x: nnx.merge(graphdef, p)(x), (0, 1), 1)
    bias_std, kernel_std = jax.tree.leaves(fit_regression(apply_fn, params, x, y).std)
    for i in range(4):
        std_ratio = (
            np.vstack([kernel_std[i], bias_std[i]]) / compute_exact_posterior(x[:, i], y[:, i])[1]
        )
        np.testing.assert_allclose(std_ratio, 1, atol=0.15)


def test_stacked_kernel_is_not_joined_with_an_unstacked_vector():
    params = {
        "w": jnp.ones((2, 6, 4)),
        "v": jnp.ones((2, 3, 4)),
        "b": jnp.ones((2, 4)),
        "gain": jnp.ones(4),
    }
    state = bo.auto_ivon(0.1, dataset_size=50, batch_size=5, covariance="kronecker").init(params)
    chex.assert_trees_all_equal_shapes(bo.sample_params(jax.random.key(0), state, params), params)
