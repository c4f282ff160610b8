"""The noise that `sample_params` adds is standard normal and independent."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesopt_optax as bo
from bayesopt_optax._compiler import noise as _noise

# Each large leaf is sampled separately, and the small leaves are sampled together. The names' sort
# order sets the leaf order.
SHAPES = {
    "large": (1024, 2048),
    "trailing_large": (1024, 2048),
    "small": (200, 300),
    "other_small": (200, 300),
}


@functools.cache
def sample_noise(seed):
    params = {name: jnp.zeros(shape) for name, shape in SHAPES.items()}
    state = bo.ivon(0.1, 1.0, weight_decay=0).init(params)
    sample = bo.sample_params(jax.random.key(seed), state, params)
    return {name: np.asarray(x, np.float64) for name, x in sample.items()}


def test_each_counter_bit_flips_each_output_bit_half_the_time():
    low, high = np.arange(2**15, dtype=np.uint32)[None], np.zeros((1, 1), np.uint32)
    bit_masks = (np.uint32(1) << np.arange(32, dtype=np.uint32))[:, None]
    compute_bits = functools.partial(jax.jit(_noise.generate_bits), np.uint32([1, 2]))
    flipped_bits = np.concatenate(
        [compute_bits(high ^ bit_masks, low), compute_bits(high, low ^ bit_masks)]
    ) ^ compute_bits(high, low)
    flip_rates = np.array([(np.asarray(flipped_bits) >> bit & 1).mean(1) for bit in range(32)])
    assert np.abs(flip_rates - 0.5).max() < 5 * 0.5 / 2**7


def test_adjacent_keys_and_streams_are_uncorrelated():
    # Steps and samples differ in a few bits of the key, and leaves in a few of the high word.
    words = np.uint32(np.indices((8, 8, 4)).reshape(3, -1).T)
    sample_bits = jax.vmap(
        lambda w: _noise.generate_bits(w[:2], w[2], jnp.arange(2**14, dtype=jnp.uint32))
    )
    values = _noise.convert_bits_to_normal(sample_bits(words))
    for streams in (values, values**2):
        z_scores = np.corrcoef(streams)[np.triu_indices(len(streams), 1)] * 2**7
        assert abs(z_scores.std() - 1) < 0.02 and np.abs(z_scores).max() < 5


def test_transform_matches_the_normal_quantile_over_the_full_range():
    odd_integers = np.unique(
        np.concatenate([np.geomspace(1, 2**31, 5000), np.linspace(1, 2**31, 5000)])
    )
    odd_integers = np.minimum(odd_integers, 2**31 - 1).astype(np.int32) | 1
    transform = jax.jit(_noise.convert_bits_to_normal)
    values = transform(odd_integers.view(np.uint32))
    # `rtol` is the error bound of the low-order rational approximation, which avoids a logarithm
    # for speed. It changes a sample's std by at most 0.02%, far less than the estimation error of
    # any posterior std.
    np.testing.assert_allclose(values, -special.ndtri(odd_integers / 2.0**32), rtol=2e-4, atol=1e-7)
    np.testing.assert_array_equal(transform((-odd_integers).view(np.uint32)), -values)
    assert values.max() > 6.2


@pytest.mark.parametrize("name", ["large", "small"])
def test_noise_is_standard_normal(name):
    x = sample_noise(0)[name].ravel()
    assert stats.kstest(x, "norm").pvalue > 1e-3
    assert stats.normaltest(x).pvalue > 1e-3
    assert abs(x.var() - 1) < 4 * np.sqrt(2 / x.size)


@pytest.mark.parametrize("threshold", [-4.5, -4, -3, 3, 4, 4.5])
def test_tail_frequencies_match_the_normal_distribution(threshold):
    leaves = [x for seed in (0, 1) for x in sample_noise(seed).values()]
    tail_count = sum(int((x / threshold > 1).sum()) for x in leaves)
    sample_count = sum(x.size for x in leaves)
    assert stats.binomtest(tail_count, sample_count, stats.norm.sf(abs(threshold))).pvalue > 1e-3


SLICE_PAIRS = {
    "large leaves": lambda leaves: (leaves["large"], leaves["trailing_large"]),
    "small leaves": lambda leaves: (leaves["small"], leaves["other_small"]),
    "large and small": lambda leaves: (leaves["large"].ravel()[:60_000], leaves["other_small"]),
    "last large and small": lambda leaves: (
        leaves["trailing_large"].ravel()[:60_000],
        leaves["other_small"],
    ),
    "halves": lambda leaves: np.split(leaves["large"], 2),
    "halves of rows": lambda leaves: np.split(leaves["large"], 2, axis=1),
    "halves of a small leaf": lambda leaves: np.split(leaves["small"], 2),
    "neighbors in a row": lambda leaves: (leaves["large"][:, 1:], leaves["large"][:, :-1]),
    "neighbors in a column": lambda leaves: (leaves["large"][1:], leaves["large"][:-1]),
    "neighbors on a diagonal": lambda leaves: (leaves["large"][1:, :-1], leaves["large"][:-1, 1:]),
    "neighbors in a small leaf": lambda leaves: (leaves["small"][:, 1:], leaves["small"][:, :-1]),
    "keys": lambda leaves: (leaves["large"], sample_noise(1)["large"]),
}


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("pair_name", SLICE_PAIRS)
def test_noise_slices_are_uncorrelated(pair_name, power):
    x, y = (np.ravel(values) ** power for values in SLICE_PAIRS[pair_name](sample_noise(0)))
    assert abs(np.corrcoef(x, y)[0, 1]) < 4 / np.sqrt(x.size)


def test_leaf_larger_than_the_counter_does_not_repeat(monkeypatch):
    monkeypatch.setattr(_noise, "_COUNTER_RANGE", 2**16)
    monkeypatch.setattr(
        _noise, "generate_bits", lambda _, high, *low: high * 2**16 + sum(low) % 2**16
    )
    monkeypatch.setattr(_noise, "convert_bits_to_normal", lambda bits: bits)
    monkeypatch.setattr(_noise.fusion, "force_fusion", lambda x: x)
    leaves = [jnp.zeros((3, 5, 20_001)), jnp.zeros((3, 5, 20_001)), jnp.zeros(11)]
    with jax.disable_jit():
        counters = np.concatenate(
            [x.ravel() for x in _noise.generate_normal_like(jax.random.key(0), leaves)]
        )
    assert len(np.unique(counters)) == len(counters)
