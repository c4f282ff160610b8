"""Times prediction with a posterior, relative to a forward pass."""

from collections.abc import Callable
from typing import Any

import jax

import bayesopt_optax as bo
from benchmarks import report
from benchmarks.speed import optimizers, steps
from benchmarks.speed.steps import KEY
from benchmarks.speed.timing import Benchmark, time_benchmarks


def _make_initial_posterior(params: Any, covariance: str = "diagonal") -> bo.Posterior:
    """Returns the posterior of `auto_ivon` with `covariance` at `params`, before training."""
    state = optimizers.make_auto_ivon(covariance=covariance).init(params)
    return bo.Posterior.from_state(state, params)


def _make_benchmark(fn: Callable[..., Any], *args: Any) -> Benchmark:
    """Returns a `Benchmark` that calls `fn(*args)` and blocks on the result."""
    return Benchmark(lambda: jax.block_until_ready(fn(*args)))


def time_predictions(workload: steps.Workload) -> dict[str, float]:
    """Returns the time of each prediction mode on `workload` in forward passes, by label."""
    params, batch = workload.make_params_and_batch()
    diagonal = _make_initial_posterior(params)
    kronecker = _make_initial_posterior(params, "kronecker")

    def make_prediction_benchmark(posterior: Any, jit: bool = True, **options: Any) -> Benchmark:
        def predict_fn(key: jax.Array, posterior: Any, x: jax.Array) -> Any:
            return bo.predict_classes(key, posterior, workload.model.apply, x, **options)

        return _make_benchmark(jax.jit(predict_fn) if jit else predict_fn, KEY, posterior, batch.x)

    benchmarks = {
        "`predict_classes` under `jit`": make_prediction_benchmark(diagonal),
        "… outside `jit`": make_prediction_benchmark(diagonal, jit=False),
        "… from `draw_samples`": make_prediction_benchmark(bo.draw_samples(KEY, diagonal)),
        "… linearized": make_prediction_benchmark(diagonal, linearized=True),
        "… Kronecker": make_prediction_benchmark(kronecker),
        "… Kronecker, from `draw_samples`": make_prediction_benchmark(
            bo.draw_samples(KEY, kronecker)
        ),
    }
    forward_fn = jax.jit(lambda key, params, x: workload.model.apply(params, x))
    forward = _make_benchmark(forward_fn, KEY, params, batch.x)
    timings = time_benchmarks(benchmarks | {"forward": forward}, round_count=3, cycle_length=1)
    return {label: timings[label].compute_ratio(timings["forward"]) for label in benchmarks}


def make_serving_table() -> str:
    """Returns the table of latencies for one input to the small MLP, with 32 stored samples."""
    params, batch = steps.SMALL_WORKLOAD.make_params_and_batch()
    samples = bo.draw_samples(KEY, _make_initial_posterior(params))

    def predict_fn(samples: bo.Samples, x: jax.Array) -> Any:
        return bo.predict_classes(None, samples, steps.SMALL_WORKLOAD.model.apply, x)

    benchmarks = {
        "Under `jit`, as in the manual": _make_benchmark(jax.jit(predict_fn), samples, batch.x[:1]),
        "Outside `jit`": _make_benchmark(predict_fn, samples, batch.x[:1]),
    }
    rows = [
        [label, f"{1e3 * timing.median_milliseconds:,.0f}"]
        for label, timing in time_benchmarks(benchmarks).items()
    ]
    return report.format_table(["One input from `draw_samples`", "Latency, µs"], rows)


def make_prediction_table() -> str:
    """Returns the table of `time_predictions` with 32 samples, for a small and a wide MLP."""
    small_ratios = time_predictions(steps.SMALL_WORKLOAD)
    wide_ratios = time_predictions(steps.WORKLOADS["Wide MLP"])
    rows = [
        [label, f"{small_ratios[label]:.0f}", f"{wide_ratios[label]:.0f}"] for label in small_ratios
    ]
    return report.format_table(["Time in forward passes", "MLP of 5,000 weights", "Wide MLP"], rows)
