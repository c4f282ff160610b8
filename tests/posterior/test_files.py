"""Saved files: arbitrary trees, mixtures, the file system, and damage."""

import collections
import io
import json
import stat
import tracemalloc
import zipfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import bayesopt_optax as bo
from bayesopt_optax._optimizers.states import make_model_marker
from tests.gaussians.dense import make_random_posterior

Pair = collections.namedtuple("Pair", ["second", "first"])
PARAMS = {"bias": np.float32([1, -1]), "kernel": np.arange(6, dtype=np.float32).reshape(3, 2)}
POSTERIOR = bo.Posterior(PARAMS, jax.tree.map(lambda x: np.abs(x) + 1, PARAMS))


@st.composite
def draw_leaf(draw):
    """Returns an array of arbitrary bits, which include NaN and infinity."""
    dtype = np.dtype(draw(st.sampled_from([np.float32, np.float16, jnp.bfloat16, np.int32])))
    shape = draw(numpy_strategies.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    return draw(numpy_strategies.arrays(f"u{dtype.itemsize}", shape)).view(dtype)


def make_containers(children):
    return st.one_of(
        st.dictionaries(st.text("a0/'. é", max_size=3), children, min_size=1, max_size=3),
        st.lists(children | st.none(), min_size=1, max_size=3),
        st.tuples(children),
        st.builds(Pair, children, children),
    )


def describe_bits(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, leaves)]


def write_entries(path, entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def read_entries(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.npz"


@settings(max_examples=40)
@given(mean=st.recursive(draw_leaf(), make_containers, max_leaves=6), linearized=st.booleans())
def test_load_inverts_save_for_any_tree(tmp_path_factory, mean, linearized):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("trees") / "posterior.npz"
    std = jax.tree.map(lambda x: np.array(rng.random(x.shape), np.float32), mean)
    temperature = jax.tree.map(lambda _: np.array(rng.random(), np.float32), mean)
    saved = bo.Posterior(mean, std, temperature, model=make_model_marker(linearized))
    saved.save(path)
    loaded = bo.Posterior.load(path, jax.tree.map(np.zeros_like, mean))
    assert describe_bits(loaded) == describe_bits(saved)


def test_leaves_whose_names_collide_stay_distinct(path):
    mean = {"a": [np.float32([1, 2])], "a/0": np.float32([3, 4]), "a/0'": np.float32([5, 6])}
    bo.Posterior(mean, mean).save(path)
    loaded = bo.Posterior.load(path, jax.tree.map(np.zeros_like, mean))
    chex.assert_trees_all_equal(loaded.mean, loaded.std, mean)


def test_another_leaf_order_is_accepted_only_without_correlations(path):
    params = Pair(second=np.float32([1, 2]), first=np.float32([3, 4]))
    bo.Posterior(params, params).save(path)
    chex.assert_trees_all_equal(bo.Posterior.load(path, params._asdict()).std, params._asdict())
    make_random_posterior("full", params)[0].save(path)
    with pytest.raises(ValueError, match=r"order \['second', 'first'\].*\['first', 'second'\]"):
        bo.Posterior.load(path, params._asdict())


def test_float64_mean_loads_only_if_rounding_is_small_relative_to_the_std(path):
    mean = np.array([2.0**24 + 1])
    bo.Posterior(mean, np.array([1000.0])).save(path)
    assert bo.Posterior.load(path, mean).mean.tolist() == [2**24]
    bo.Posterior(mean, np.array([10.0])).save(path)
    with pytest.raises(ValueError, match=r"16777217.*jax_enable_x64"):
        bo.Posterior.load(path, mean)
    with jax.enable_x64():
        assert bo.Posterior.load(path, mean).mean.tolist() == [2**24 + 1]


def test_save_follows_a_symlink_and_keeps_the_permissions(path):
    path.write_bytes(b"previous content")
    path.chmod(0o640)
    link = path.with_name("current")
    link.symlink_to(path.name)
    POSTERIOR.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    chex.assert_trees_all_equal(bo.Posterior.load(path, PARAMS), POSTERIOR)


@pytest.mark.parametrize("damage", ["declared_size", "compressed"])
def test_oversized_entry_raises_without_an_allocation(damage, path):
    POSTERIOR.save(path)
    byte_count, buffer = 2**25, io.BytesIO()
    description = {"descr": "|u1", "fortran_order": False, "shape": (byte_count,)}
    np.lib.format.write_array_header_1_0(buffer, description)
    is_compressed = damage == "compressed"
    entries = read_entries(path) | {"0.npy": buffer.getvalue() + bytes(is_compressed * byte_count)}
    write_entries(path, entries, zipfile.ZIP_DEFLATED if is_compressed else zipfile.ZIP_STORED)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated or damaged"):
            bo.Posterior.load(path, PARAMS)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < byte_count / 8


def test_like_is_checked_before_any_array_is_read(path):
    POSTERIOR.save(path)
    write_entries(path, {"header.npy": read_entries(path)["header.npy"]})
    with pytest.raises(ValueError, match="another model: at 'bias'"):
        bo.Posterior.load(path, PARAMS | {"bias": np.ones(3)})
    with pytest.raises(ValueError, match="truncated or damaged"):
        bo.Posterior.load(path, PARAMS)


def test_std_with_another_shape_raises(path):
    POSTERIOR.save(path)
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").tobytes())
    header["std"]["kernel"]["shape"] = [2, 3]
    np.savez(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    with pytest.raises(ValueError, match="truncated or damaged"):
        bo.Posterior.load(path, PARAMS)


def test_any_corrupted_byte_raises_or_has_no_effect(path):
    POSTERIOR.save(path)
    content, expected, error_count = path.read_bytes(), describe_bits(POSTERIOR), 0
    indices = range(0, len(content), 5)
    for index in indices:
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x81]) + content[index + 1 :])
        try:
            assert describe_bits(bo.Posterior.load(path, PARAMS)) == expected
        except ValueError as error:
            assert "truncated or damaged" in str(error)
            error_count += 1
    assert error_count > len(indices) / 2


@pytest.mark.parametrize("covariance", ["diagonal", "kronecker", "full"])
def test_mixture_loads_like_one_member_or_like_all(covariance, path):
    members = [make_random_posterior(covariance, PARAMS, seed)[0] for seed in range(3)]
    saved = bo.Mixture(jax.tree.map(lambda *leaves: np.stack(leaves), *members))
    saved.save(path)
    for like in (PARAMS, saved.members.mean):
        assert describe_bits(bo.Mixture.load(path, like)) == describe_bits(saved)
    with pytest.raises(ValueError, match=r"holds a Mixture.*`Mixture.load`"):
        bo.Posterior.load(path, PARAMS)


def test_posterior_is_neither_saved_nor_loaded_as_a_mixture(path):
    with pytest.raises(ValueError, match="must share a leading axis"):
        bo.Mixture(POSTERIOR).save(path)
    assert not path.exists()
    POSTERIOR.save(path)
    with pytest.raises(ValueError, match=r"holds a Posterior.*`Posterior.load`"):
        bo.Mixture.load(path, PARAMS)
