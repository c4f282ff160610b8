"""Loads the benchmark data sets. docs/benchmarks.md lists their sources."""

import gzip
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

UCI_DATASETS = ("concrete", "energy", "power", "wine-red", "yacht")


class Split(NamedTuple):
    """The inputs `x` and the targets `y`, with one row for each example."""

    x: jax.Array
    y: jax.Array

    def take(self, indices: object) -> "Split":
        """Returns the examples at `indices`, which is an index array or a slice."""
        return Split(self.x[indices], self.y[indices])


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Returns `values` with mean 0 and standard deviation 1 per column. Constant columns are 0."""
    std = values.std(0)
    return (values - values.mean(0)) / np.where(std > 0, std, 1)


def load_uci(directory: Path, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the inputs, targets and 20 standard test index sets in `directory`/`name`.npz."""
    with np.load(directory / f"{name}.npz") as archive:
        return archive["x"], archive["y"].ravel(), archive["test_index"]


def _read_idx_file(path: Path, header_size: int) -> np.ndarray:
    """Returns the bytes of the gzipped IDX file at `path`, after the first `header_size`."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size)


def _load_images(directory: Path, prefix: str, image_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the flat images, pooled to `image_size`, and labels of the files named `prefix`."""
    pixels = _read_idx_file(directory / f"{prefix}-images-idx3-ubyte.gz", header_size=16)
    labels = _read_idx_file(directory / f"{prefix}-labels-idx1-ubyte.gz", header_size=8)
    pool_size = 28 // image_size
    blocks = pixels.reshape(-1, image_size, pool_size, image_size, pool_size)
    images = blocks.mean((2, 4), np.float32)
    return images.reshape(len(images), -1), labels.astype(np.int32)


def load_fashion_mnist(directory: Path, image_size: int = 14) -> tuple[Split, Split, Split]:
    """Returns 50,000 training, 10,000 validation and 10,000 test images from `directory`.

    The images are average-pooled to `image_size` × `image_size` pixels, flattened, and
    standardized with the mean and the standard deviation of the training images.
    """
    images, labels = _load_images(directory, "train", image_size)
    test_images, test_labels = _load_images(directory, "t10k", image_size)
    mean, std = images[:50_000].mean(), images[:50_000].std()
    examples = Split(jnp.asarray((images - mean) / std), jnp.asarray(labels))
    test = Split(jnp.asarray((test_images - mean) / std), jnp.asarray(test_labels))
    return examples.take(slice(50_000)), examples.take(slice(50_000, None)), test


def load_character_windows(path: Path, context_length: int) -> tuple[Split, Split, Split]:
    """Returns the first 90%, the next 5% and the last 5% of the text at `path`, as token ids.

    Each input is a window of `context_length` characters, and its targets are the next characters.
    """
    _, tokens = np.unique(list(path.read_text(encoding="utf-8")), return_inverse=True)

    def make_windows(split_tokens: np.ndarray) -> Split:
        windows = np.lib.stride_tricks.sliding_window_view(split_tokens, context_length + 1)
        windows = windows[::context_length]
        return Split(jnp.asarray(windows[:, :-1]), jnp.asarray(windows[:, 1:]))

    train, validation, test = np.split(tokens, [int(0.9 * len(tokens)), int(0.95 * len(tokens))])
    return make_windows(train), make_windows(validation), make_windows(test)
