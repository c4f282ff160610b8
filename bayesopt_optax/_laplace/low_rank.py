"""The leading eigenpairs of the Gauss–Newton matrix, with a rank that the spectrum sets."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesopt_optax._compiler import jaxpr_cache
from bayesopt_optax._gaussians.base import LowRankUpdate
from bayesopt_optax._gaussians.full import unflatten_vector
from bayesopt_optax._gaussians.low_rank import LowRankFactors
from bayesopt_optax._laplace import evidence, jacobians, streaming_svd
from bayesopt_optax._laplace.batches import Batch, compile_for_each_shape
from bayesopt_optax._laplace.problem import (
    CurvatureEstimate,
    DataStatistics,
    LaplaceProblem,
    Spectrum,
)
from bayesopt_optax._laplace.streaming_svd import Sketch
from bayesopt_optax._util import checks
from bayesopt_optax.likelihoods import Likelihood

# The rank is a multiple of this, so that few shapes are compiled.
_RANK_STEP = 128
# The rank is at most this, and its product with the number of weights at most the second.
_MAX_RANK, _MAX_BASIS_SIZE = 2048, 2**28
# Inside a trace the rank cannot depend on the spectrum.
_TRACED_RANK = 1024
# An eigenvalue below this fraction of the prior's precision is omitted. Using the prior along its
# direction adds at most 1/30 to the sum of the training examples' leverages.
_MIN_RELATIVE_EIGENVALUE = 0.2


def get_max_rank(problem: LaplaceProblem) -> int:
    """Returns the largest rank that the memory limit allows."""
    return max(min(_MAX_RANK, _MAX_BASIS_SIZE // problem.weight_count, problem.weight_count), 1)


def supports_prior(problem: LaplaceProblem) -> bool:
    """Returns whether the prior is diagonal, or low-rank over leaves that the model has."""
    templates = list(problem.make_unit_precision().values())
    return jax.eval_shape(lambda: problem.prior.get_low_rank_update(templates)) is not None


class _Stream:
    """One pass over the rows of the Jacobian, whitened by the prior's diagonal."""

    def __init__(self, problem: LaplaceProblem, likelihood: Likelihood, scale: jax.Array) -> None:
        self._problem, self._likelihood, self._scale = problem, likelihood, scale
        self._max_rank = get_max_rank(problem)
        self._compute_threshold: Any = None

    def _read_batch(
        self, statistics: DataStatistics, batch: Batch
    ) -> tuple[DataStatistics, jax.Array]:
        rows = jacobians.compute_rows(self._problem, self._likelihood, batch) * self._scale[None]
        return self._problem.accumulate_batch(
            self._likelihood, statistics, batch, jnp.ones(())
        ), rows

    def compute_threshold(self, eigenvalues: jax.Array, statistics: DataStatistics) -> jax.Array:
        """Returns the eigenvalue below which the prior dominates, at the evidence's maximum."""
        precision, variance = evidence.fit_hyperparameters(
            self._problem, self._likelihood, statistics, [eigenvalues]
        )
        return _MIN_RELATIVE_EIGENVALUE * precision * variance

    def _count_significant(
        self, eigenvalues: jax.Array, statistics: DataStatistics, fraction_read: float
    ) -> int:
        """Returns how many `eigenvalues` would matter if the remaining data were like these."""
        padded = np.zeros(4 * _MAX_RANK, eigenvalues.dtype)  # One shape is compiled only once.
        values = np.asarray(eigenvalues)[: len(padded)] / fraction_read
        padded[: len(values)] = values
        inputs = padded, jax.device_get(statistics).extrapolate(1 / fraction_read)
        if self._compute_threshold is None:
            self._compute_threshold = jaxpr_cache.trace_and_compile(self.compute_threshold, *inputs)
        return int(np.sum(values > float(self._compute_threshold(*inputs))))

    def _iter_row_blocks(self, batch_size: int) -> Iterator[tuple[DataStatistics, jax.Array, int]]:
        """Yields the statistics so far, a batch's rows, and the number of examples so far."""
        read_batch, statistics = (
            compile_for_each_shape(self._read_batch),
            self._problem.init_statistics(),
        )
        for count, batch in enumerate(self._problem.data.iter_batches(batch_size), 1):
            statistics, rows = read_batch(statistics, batch)
            yield statistics, rows, count * batch.row_count

    def sketch_adaptively(self) -> tuple[Sketch, DataStatistics]:
        """Returns the sketch of all rows. Its rank grows while discarded eigenvalues matter."""
        problem = self._problem
        pending: list[jax.Array] = []
        sketch = streaming_svd.init_sketch(problem.weight_count, 0, problem.dtype)

        def merge_pending(
            statistics: DataStatistics, fraction_read: float, is_last: bool
        ) -> Sketch:
            rows = _concatenate(pending)
            pending.clear()
            decomposition = streaming_svd.decompose_stack(sketch, rows)
            count = self._count_significant(decomposition.eigenvalues, statistics, fraction_read)
            rank = max((count // _RANK_STEP + 1) * _RANK_STEP, 0 if is_last else len(sketch.rows))
            rank = min(rank, len(decomposition.eigenvalues), self._max_rank)
            return streaming_svd.merge_rows(sketch, rows, decomposition, rank)

        blocks = self._iter_row_blocks(math.ceil(_RANK_STEP / problem.outputs_per_example))
        previous = None
        for statistics, rows, example_count in blocks:
            inputs = rows, statistics, problem.prior, problem.prior_precision
            if any(map(checks.is_traced, jax.tree.leaves(inputs))):  # `vmap` without `jit`.
                return self.sketch_in_trace()
            # A block is merged only once the next has arrived, so that the last one is known.
            if previous and sum(map(len, pending)) >= len(sketch.rows):
                sketch = merge_pending(*previous, is_last=False)
            pending.append(rows)
            previous = statistics, min(example_count / problem.data.example_count, 1)
        return merge_pending(statistics, 1, is_last=True), statistics

    def sketch_in_trace(self) -> tuple[Sketch, DataStatistics]:
        """Returns the sketch of all rows, with a rank that depends only on their number."""
        problem = self._problem
        rank = min(self._max_rank, _TRACED_RANK, problem.row_count)

        def accumulate(totals: tuple[Sketch, DataStatistics], batch: Batch, *_: Any) -> Any:
            sketch, (statistics, rows) = totals[0], self._read_batch(totals[1], batch)
            return streaming_svd.merge_rows(
                sketch, rows, streaming_svd.decompose_stack(sketch, rows), rank
            ), statistics

        initial = streaming_svd.init_sketch(problem.weight_count, rank, problem.dtype)
        batch_size = problem.data.split_evenly(math.ceil(rank / problem.outputs_per_example))
        return problem.data.reduce(accumulate, (initial, problem.init_statistics()), batch_size)


_concatenate = jax.jit(jnp.concatenate)


def _spread_omitted_trace(sketch: Sketch, dimension_count: int) -> jax.Array:
    """Returns eigenvalues that sum to the omitted trace, each a third of the smallest kept one."""
    count = jnp.clip(
        jnp.ceil(3 * sketch.omitted_trace / sketch.eigenvalues[-1]), 1, dimension_count
    )
    count = jnp.where(sketch.omitted_trace > 0, count, 1)
    is_used = jnp.arange(dimension_count, dtype=count.dtype) < count
    return jnp.where(is_used, sketch.omitted_trace / count, 0)


def estimate_low_rank(key: jax.Array, problem: LaplaceProblem) -> CurvatureEstimate:
    """Returns the leading eigenpairs, from one pass over each example's Jacobian, and no `key`."""
    templates = list(problem.make_unit_precision().values())
    prior: LowRankUpdate | None = problem.prior.get_low_rank_update(templates)
    if prior is None:
        raise ValueError(
            '`covariance="low_rank"` needs a `prior` that is diagonal, or low-rank over the same '
            'leaves. Pass `covariance="full"` or "kronecker", as that prior has.'
        )
    problem.data.check_pass_count(2)
    likelihood, scale = problem.estimate_relative_noise(), 1 / prior.scale
    stream = _Stream(problem, likelihood, scale)
    sketch, statistics = (
        stream.sketch_in_trace() if problem.data.is_traced else stream.sketch_adaptively()
    )
    statistics = statistics.check(problem.likelihood)
    eigenvalues, reflector, core = streaming_svd.compute_basis(sketch.rows, prior)
    omitted_count = problem.weight_count - len(eigenvalues)
    sketch = sketch._replace(rows=sketch.rows[:0])  # This frees them.

    def compute_spectrum() -> Spectrum:
        omitted = _spread_omitted_trace(sketch, omitted_count)
        threshold = stream.compute_threshold(jnp.concatenate([eigenvalues, omitted]), statistics)
        is_truncated = (sketch.eigenvalues[-1] > threshold) & (omitted.sum() > threshold)
        leaves = unflatten_vector(jnp.pad(eigenvalues, (0, omitted_count)), templates)
        return Spectrum(
            templates, LowRankFactors(scale, reflector, core, is_truncated), leaves, (omitted,)
        )

    return CurvatureEstimate(compute_spectrum, statistics, likelihood)
