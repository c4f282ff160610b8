"""Arrays or a loader's batches, as batches of one size, so that a pass compiles once."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from bayesopt_optax._compiler import convolutions, jaxpr_cache
from bayesopt_optax._util import checks, devices, targets
from bayesopt_optax._util.trees import Tree

_MIN_BATCH_SIZE = 16
_DATA_REMEDY = (
    "Pass `(x, y)`, or a collection of such batches, with the examples along the first axis. Put "
    "several inputs into a dict."
)


class Batch(NamedTuple):
    """Inputs `x`, targets `y`, their weights `mask`, and any `noise_std` for each target."""

    x: Tree
    y: Any
    mask: Any
    noise_std: Any = None

    @property
    def row_count(self) -> int:
        """The number of examples."""
        return len(self.y)

    def take_rows(self, rows: Any) -> "Batch":
        """Returns the examples at the index `rows`."""
        return jax.tree.map(lambda leaf: devices.take_row(leaf, rows), self)


# `accumulate(total, batch, index, weight)`. A batch may be repeated, and its weights sum to 1.
Accumulator = Callable[[Tree, Batch, Any, Any], Tree]


def _is_pair(value: Any) -> bool:
    # A loader that derives from a list may have no length.
    return isinstance(value, (tuple, list)) and len(list(itertools.islice(value, 3))) == 2


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and not any(np.ndim(x) for x in jax.tree.leaves(value))


def _convert_array(value: Any) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype.kind in "OSU":
        raise ValueError(
            f"`data` holds text or objects, such as {array.ravel()[0]!r}. Pass numbers."
        )
    return array


def _convert_batch(data: Any) -> Batch:
    if not _is_pair(data):
        raise ValueError(
            f"`data` holds a {type(data).__name__} where a batch belongs. {_DATA_REMEDY}"
        )
    y, mask = targets.split_mask(data[1])
    if isinstance(y, Mapping):
        raise ValueError(
            f"The targets are a dict with the keys {list(y)}, but must be one array or a pair "
            "`(targets, mask)`. Stack several targets along a last axis, and the model's outputs "
            "likewise. For targets of different types, write a `Likelihood` with `per_row = True`."
        )
    x, y = jax.tree.map(_convert_array, data[0], is_leaf=_is_list_of_numbers), _convert_array(y)
    mask = (
        np.ones(y.shape[:1], np.float32)
        if mask is None
        else targets.convert_mask(_convert_array(mask))
    )
    batch = Batch(x, y, mask)
    if len(lengths := {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}) > 1 or not y.ndim:
        raise ValueError(
            f"The inputs and targets have first axes of {sorted(lengths)}. {_DATA_REMEDY}"
        )
    return batch


def _is_traced(tree: Tree) -> bool:
    return any(map(checks.is_traced, jax.tree.leaves(tree)))


def _remove_masked_inputs(batch: Batch) -> Batch:
    """Returns `batch` without masked inputs, whose NaN would reach the gradients.

    Wholly masked examples are dropped, or under a trace replaced by an unmasked one.
    """
    if not checks.is_traced(batch.mask) and np.asarray(batch.mask).all():
        return batch
    xp: Any = jnp if _is_traced(batch) else np
    batch = jax.tree.map(xp.asarray, batch)
    is_used = batch.mask.reshape(batch.row_count, -1).any(1)
    if xp is np:
        batch = batch.take_rows(is_used)
    else:
        rows = jnp.where(is_used, jnp.arange(batch.row_count), is_used.argmax())
        batch = batch.take_rows(rows)._replace(mask=batch.mask)
    mask = batch.mask

    def zero_masked_tokens(x: Any) -> Any:
        if not 1 < mask.ndim < x.ndim or x.shape[: mask.ndim] != mask.shape:
            return x
        is_masked = (mask == 0).reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return xp.where(is_masked & ~xp.isfinite(x), xp.zeros_like(x), x)

    return batch._replace(x=jax.tree.map(zero_masked_tokens, batch.x))


def _copy_array(x: Any) -> Any:
    return np.array(x) if isinstance(x, np.ndarray) else jax.block_until_ready(jnp.copy(x))


def _get_signature(batch: Batch) -> Any:
    return jax.tree.structure(batch), *((x.shape[1:], x.dtype) for x in jax.tree.leaves(batch))


def _pad_batch(batch: Batch, batch_size: int, xp: Any = np) -> Batch:
    """Returns `batch` padded with masked copies of its first row, which is a valid input."""
    padding = batch_size - batch.row_count
    padded = jax.tree.map(lambda x: xp.concatenate([x, xp.repeat(x[:1], padding, 0)]), batch)
    return padded._replace(
        mask=xp.pad(batch.mask, [(0, padding)] + [(0, 0)] * (batch.mask.ndim - 1))
    )


def _concatenate_batches(batches: list[Batch]) -> Batch:
    return jax.tree.map(lambda *x: np.concatenate(x), *batches) if batches[1:] else batches[0]


def _rebatch(batches: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
    """Yields `batches` cut and joined on the host. One of `batch_size` is passed on as it is."""
    for _, similar_batches in itertools.groupby(batches, _get_signature):
        pending: list[Batch] = []
        for batch in similar_batches:
            if not pending and batch.row_count == batch_size:
                yield batch
                continue
            pending.append(jax.tree.map(np.asarray, batch))
            if sum(x.row_count for x in pending) >= batch_size:
                combined = _concatenate_batches(pending)
                for start in range(0, combined.row_count, batch_size):
                    pending = [combined.take_rows(slice(start, start + batch_size))]
                    if pending[0].row_count == batch_size:
                        yield pending.pop()
        if pending:
            yield _pad_batch(_concatenate_batches(pending), batch_size)


def _get_named_sharding(leaf: Any) -> jax.NamedSharding | None:
    sharding = None if checks.is_traced(leaf) else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


class DataSource:
    """The user's data, for several passes. A loader is first read once, without the model.

    Attributes:
        example_batch: The largest batch, or an iterator's first. For arrays, it is all the data.
        example_count: The number of examples that are not wholly masked, or 0 for an iterator.
        target_shapes: The shapes of an example's targets that occur.
        is_traced: Whether a pass must be a loop inside a JAX trace.
    """

    def __init__(self, data: Any, noise_std: Any = None) -> None:
        """`noise_std` is split into batches if it has an axis for the examples."""
        self._is_arrays = _is_pair(data) and not all(map(_is_pair, data))
        self._source, self._noise_std = [data] if self._is_arrays else data, noise_std
        if not isinstance(self._source, Iterable) and not hasattr(self._source, "__getitem__"):
            raise ValueError(f"`data` is a {type(data).__name__}. {_DATA_REMEDY}")
        self._raw_count: int | None = None
        self._shardings: Any = None
        self._unread = self._read_batches()
        self._is_iterator = isinstance(self._source, Iterator)
        self.example_count, self.target_shapes, largest = 0, set(), None
        for batch in itertools.islice(self._unread, 1 if self._is_iterator else None):
            self.example_count += 0 if self._is_iterator else batch.row_count
            self.target_shapes.add(batch.y.shape[1:])
            largest = batch if largest is None or batch.row_count > largest.row_count else largest
        if largest is None:
            raise ValueError(
                "`data` is empty, or an iterator that is used up, or its mask leaves no target. "
                + _DATA_REMEDY
            )
        self.is_traced = self._is_arrays and _is_traced((largest, jnp.add(0, 0)))
        # A model may squeeze a batch of one example.
        xp = jnp if _is_traced(largest) else np
        self.example_batch: Batch = largest if largest.row_count > 1 else _pad_batch(largest, 2, xp)

    def _attach_noise(self, batch: Batch, start: int) -> Batch:
        """Returns `batch` with its rows of the noise, if that has an axis for the examples."""
        shape = np.shape(self._noise_std)
        if len(shape) != batch.y.ndim or shape[0] == 1:
            return batch
        noise_std = _convert_array(self._noise_std)[start : start + batch.row_count]
        is_aligned = all(n in (1, m) for n, m in zip(shape[1:], batch.y.shape[1:], strict=True))
        if not (
            isinstance(self._source, Sequence) and is_aligned and len(noise_std) == batch.row_count
        ):
            raise self._make_noise_error()
        return batch._replace(noise_std=noise_std + np.zeros(batch.y.shape, np.float32))

    def _make_noise_error(self) -> ValueError:
        return ValueError(
            f"`noise_std` has shape {np.shape(self._noise_std)}, which does not match the targets "
            "of `data`. A noise for each example needs arrays or a list of batches, with one row "
            "for each. With a loader, put the noise into `x` and return `(mean, noise_std)`."
        )

    def _read_batches(self) -> Iterator[Batch]:
        """Yields the source's batches, and raises if their total size has changed."""
        raw_count, has_row_noise = 0, False
        for batch in map(_convert_batch, self._source):
            batch = self._attach_noise(batch, raw_count)
            raw_count, has_row_noise = raw_count + batch.row_count, batch.noise_std is not None
            if self._shardings is None:
                self._shardings = jax.tree.map(_get_named_sharding, batch)
            if not isinstance(self._source, (list, tuple)):  # A loader may reuse its buffers.
                batch = jax.tree.map(_copy_array, batch)
            if (batch := _remove_masked_inputs(batch)).row_count:
                yield batch
        if has_row_noise and raw_count != len(self._noise_std):
            raise self._make_noise_error()
        if self._raw_count not in (None, raw_count):
            raise ValueError(
                f"`data` gave {self._raw_count:,} examples in one pass and {raw_count:,} in the "
                "next, as if it were used up. Pass a list, or a loader that restarts."
            )
        self._raw_count = raw_count

    def _iter_pass(self) -> Iterable[Batch]:
        if self._is_arrays or self._is_iterator:
            return itertools.chain([self.example_batch], self._unread)
        return self._read_batches()

    def check_pass_count(self, pass_count: int) -> None:
        """Raises if the data would be used up before the last of `pass_count` passes."""
        if pass_count > 1 and self._is_iterator:
            raise ValueError(
                "`data` is an iterator, which would be used up after the first of several passes. "
                "Pass a list, or a loader whose `__iter__` restarts."
            )

    def split_evenly(self, max_batch_size: int) -> int:
        """Returns the batch size up to `max_batch_size` that needs the least padding."""
        if not self.example_count:
            return max_batch_size
        return math.ceil(self.example_count / math.ceil(self.example_count / max_batch_size))

    def choose_batch_size(self, max_batch_size: int, min_batch_count: int = 1) -> int:
        """Returns a loader's own batch size, which is known to fit in memory, or one for arrays."""
        if not self._is_arrays:
            return self.example_batch.row_count
        # Smaller batches cost less than repeated ones.
        size = max(math.ceil(self.example_count / min_batch_count), _MIN_BATCH_SIZE)
        return self.split_evenly(min(size, max_batch_size))

    def round_batch_size(self, batch_size: int) -> int:
        """Returns the next batch size of at least 2 that the data's devices divide."""
        multiple = math.lcm(*(x.mesh.size for x in jax.tree.leaves(self._shardings)))
        return math.ceil(max(batch_size, 2) / multiple) * multiple

    def take_subsample(self, count: int) -> Batch:
        """Returns up to `count` evenly spaced examples that have the shapes of `example_batch`."""
        if self.is_traced:
            return self.example_batch.take_rows(
                slice(None, None, math.ceil(self.example_count / count))
            )
        stride, start, parts = max(self.example_count / count, 1), 0, []
        indices = (np.arange(min(count, self.example_count)) * stride).astype(int)
        for batch in self._iter_pass():
            rows = indices[(indices >= start) & (indices < start + batch.row_count)] - start
            start += batch.row_count
            if _get_signature(batch) == _get_signature(self.example_batch):
                parts.append(jax.tree.map(np.asarray, batch).take_rows(rows))
        return _concatenate_batches(parts)

    def iter_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yields one pass in batches of `round_batch_size(batch_size)`, on the data's devices."""
        batch_size = self.round_batch_size(batch_size)
        batches, total = (
            _rebatch(self._iter_pass(), batch_size),
            math.ceil(self.example_count / batch_size),
        )
        for batch in tqdm(batches, "laplace", total or None, leave=False, delay=3, disable=None):
            yield jax.tree.map(jax.device_put, batch, self._shardings)

    def reduce(
        self, accumulate: Accumulator, total: Tree, batch_size: int, min_step_count: int = 1
    ) -> Tree:
        """Returns `total` after `accumulate` has been applied to each batch of one pass.

        With far fewer batches than `min_step_count`, each is repeated.
        """
        batch_size = self.round_batch_size(batch_size)
        batch_count = math.ceil(self.example_count / batch_size)
        if self.is_traced:
            repeat_count = max(round(min_step_count / batch_count), 1)
            return self._reduce_in_trace(accumulate, total, batch_size, batch_count, repeat_count)
        accumulate, indices = compile_for_each_shape(accumulate), itertools.count()
        for batch_number, batch in enumerate(self.iter_batches(batch_size), 1):
            # While an iterator's length is unknown, its early batches make up for a short pass.
            repeat_count = max(round(min_step_count / (batch_count or 4 * batch_number)), 1)
            for _ in range(repeat_count):
                previous = total
                total = accumulate(
                    total, batch, np.int32(next(indices)), np.float32(1 / repeat_count)
                )
                jax.block_until_ready(previous)  # At most two batches are in flight.
        return total

    def _reduce_in_trace(
        self,
        accumulate: Accumulator,
        total: Tree,
        batch_size: int,
        batch_count: int,
        repeat_count: int,
    ) -> Tree:
        """Returns `reduce` inside a trace, where a Python loop would be unrolled."""
        padded = _pad_batch(self.example_batch, batch_size * batch_count, jnp)

        def take_step(index: jax.Array, total: Tree) -> Tree:
            start = index // repeat_count * batch_size
            batch = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start, batch_size), padded
            )
            return accumulate(total, batch, index, jnp.float32(1 / repeat_count))

        program, constants = jaxpr_cache.trace_function(
            lambda: jax.lax.fori_loop(0, batch_count * repeat_count, take_step, total)
        )
        return convolutions.use_fast_layouts(program)(constants)


def compile_for_each_shape(fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """Returns `fn(total, batch, ...)`, which is traced once for each shape of `batch`."""
    compiled: dict[Any, Callable[..., Tree]] = {}

    def call(total: Tree, batch: Batch, *args: Any) -> Tree:
        if (signature := _get_signature(batch)) not in compiled:
            compiled[signature] = jaxpr_cache.trace_and_compile(fn, total, batch, *args)
        return compiled[signature](total, batch, *args)

    return call
