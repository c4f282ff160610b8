"""Matrix decompositions that are batched on accelerators and sequential on a CPU.

On a CPU, a batch of decompositions waits for other threads of XLA's pool, and two batches at once
can deadlock.
"""

from collections.abc import Callable
from typing import Any

import jax


def decompose(decompose_matrix: Callable[[jax.Array], Any], matrices: jax.Array) -> Any:
    """Returns `decompose_matrix` of each matrix in `matrices`, as a constant under `grad`.

    The derivatives of a decomposition are infinite at repeated eigenvalues.
    """
    batched = decompose_matrix
    sequential = jax.custom_batching.sequential_vmap(lambda matrix: decompose_matrix(matrix))
    for _ in matrices.shape[:-2]:
        batched, sequential = jax.vmap(batched), jax.vmap(sequential)
    matrices = jax.lax.stop_gradient(matrices)
    return jax.lax.platform_dependent(matrices, cpu=sequential, default=batched)
