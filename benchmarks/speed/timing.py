"""Times functions in interleaved rounds, so that changes in system load affect all equally."""

import multiprocessing
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MIN_MEASUREMENT_SECONDS = 0.04


class Benchmark(NamedTuple):
    """A function to time.

    Attributes:
        call: Runs the computation once, and blocks until its result is ready.
        compile_seconds: The time to trace and compile it, or NaN if that was not measured.
    """

    call: Callable[[], object]
    compile_seconds: float = np.nan


class Timing(NamedTuple):
    """The measurements of one `Benchmark`.

    Attributes:
        round_milliseconds: The mean time of a call in each round.
        compile_seconds: `Benchmark.compile_seconds`.
    """

    round_milliseconds: np.ndarray
    compile_seconds: float

    @property
    def median_milliseconds(self) -> float:
        """The median over rounds of the time of a call."""
        return float(np.median(self.round_milliseconds))

    def compute_ratio(self, baseline: "Timing") -> float:
        """Returns the median over rounds of this time divided by that of `baseline`."""
        return float(np.median(self.round_milliseconds / baseline.round_milliseconds))


def compile_step(step_fn: Callable[..., Any], carry: Any, *inputs: Any) -> Benchmark:
    """Returns a `Benchmark` of `carry = step_fn(carry, *inputs)`, with `carry` donated.

    JAX's caches are cleared first, so that the compile time includes all tracing.
    """
    carry = jax.tree.map(jnp.array, carry)
    jax.clear_caches()
    start_time = time.perf_counter()
    jitted_step = jax.jit(step_fn, donate_argnums=0, keep_unused=True)
    executable = jitted_step.lower(carry, *inputs).compile()
    compile_seconds = time.perf_counter() - start_time

    def run_step() -> None:
        nonlocal carry
        carry = jax.block_until_ready(executable(carry, *inputs))

    return Benchmark(run_step, compile_seconds)


def _measure_milliseconds(call: Callable[[], object], cycle_length: int) -> float:
    """Returns the mean time of `call`, over a multiple of `cycle_length` calls."""
    call()  # Warms up the CPU caches after the other benchmarks.
    start_time, call_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < MIN_MEASUREMENT_SECONDS:
        for _ in range(cycle_length):
            call()
        call_count += cycle_length
    return 1e3 * (time.perf_counter() - start_time) / call_count


def time_benchmarks(
    benchmarks: Mapping[str, Benchmark], round_count: int = 7, cycle_length: int = 16
) -> dict[str, Timing]:
    """Returns the `Timing` of each of `benchmarks` by name, over `round_count` interleaved rounds.

    Each measurement is a multiple of `cycle_length` calls, so that periodic work is amortized.
    """
    milliseconds: dict[str, list[float]] = {name: [] for name in benchmarks}
    for _ in range(round_count):
        for name, benchmark in benchmarks.items():
            milliseconds[name].append(_measure_milliseconds(benchmark.call, cycle_length))
    return {
        name: Timing(np.array(milliseconds[name]), benchmark.compile_seconds)
        for name, benchmark in benchmarks.items()
    }


def run_in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    """Returns `fn(*args)` from a process with empty compilation caches and its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(fn, *args).result()


def read_memory_mebibytes(field: str) -> float:
    """Returns `field` of this process's status on Linux, or NaN on other systems.

    `resource.getrusage` is unsuitable, because a child inherits its parent's `ru_maxrss`.
    """
    path = Path("/proc/self/status")
    match = re.search(rf"{field}:\s*(\d+) kB", path.read_text("utf-8") if path.exists() else "")
    return int(match[1]) / 1024 if match else np.nan
