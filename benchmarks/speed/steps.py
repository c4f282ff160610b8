"""Times complete train steps, for each model and through each training interface."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import optax
from flax import nnx
from flax.training.train_state import TrainState

import bayesopt_optax as bo
from benchmarks import models, report, training
from benchmarks.data import Split
from benchmarks.speed import optimizers
from benchmarks.speed.optimizers import compile_optax_step, make_optimizer
from benchmarks.speed.timing import Benchmark, Timing, compile_step, time_benchmarks

KEY = jax.random.key(0)
# An optimizer whose name has this suffix is timed from its initial state, not in steady state.
INITIAL_SUFFIX = ", initial"
IVON_LOOPS = "IVON", "Plain loop"
BLRAX_HEADER = [f"blrax / {name}" for name in IVON_LOOPS]


class Workload(NamedTuple):
    """A model, and the shape of a batch of its inputs."""

    model: nn.Module
    batch_shape: tuple[int, ...]

    def make_params_and_batch(self) -> tuple[Any, Split]:
        """Returns the initial parameters and a random batch."""
        if isinstance(self.model, models.Transformer):
            tokens = jax.random.randint(KEY, (2, *self.batch_shape), 0, self.model.vocabulary_size)
            batch = Split(*tokens)
        else:
            labels = jax.random.randint(KEY, self.batch_shape[:1], 0, 10)
            batch = Split(jax.random.normal(KEY, self.batch_shape), labels)
        return self.model.init(KEY, batch.x), batch


WORKLOADS = {
    "Wide MLP": Workload(models.MLP((1024,) * 3), (64, 784)),
    "Deep MLP": Workload(models.MLP((128,) * 19, residual=True), (64, 64)),
    "Medium MLP": Workload(models.MLP((600, 400, 400)), (64, 300)),
    "Large MLP": Workload(models.MLP((1500,) * 4), (64, 500)),
    "CNN": Workload(models.CNN(), (64, 28, 28, 1)),
    "Transformer": Workload(models.Transformer(128, 2), (16, 64)),
}
SMALL_WORKLOAD = Workload(models.MLP((64,)), (64, 64))


def _compile_optimizers(
    workload: Workload, names: Sequence[str], scan_length: int = 0
) -> dict[str, Benchmark]:
    """Returns the train step on `workload` of each optimizer in `names`, with `scan_length`."""
    params, batch = workload.make_params_and_batch()
    loss_fn = training.make_cross_entropy_loss(workload.model)
    benchmarks = {}
    for name in names:
        tx, grad_fn = make_optimizer(name.removesuffix(INITIAL_SUFFIX), loss_fn)
        is_steady_state = not name.endswith(INITIAL_SUFFIX)
        benchmarks[name] = compile_optax_step(
            tx, grad_fn, params, batch, is_steady_state, scan_length
        )
    return benchmarks


def _format_ratios(timings: dict[str, Timing], names: Sequence[str]) -> list[str]:
    """Returns the ratio in `timings` of each of `names` to AdamW, and of blrax to both loops."""
    ratios = [timings[name].compute_ratio(timings["AdamW"]) for name in names]
    ratios += [timings["blrax IVON"].compute_ratio(timings[name]) for name in IVON_LOOPS]
    return [f"{ratio:.2f}" for ratio in ratios]


def make_model_table() -> str:
    """Returns the table of the diagonal optimizers' step times for each of `WORKLOADS`."""
    names, rows = ["VSGD", *IVON_LOOPS, f"IVON{INITIAL_SUFFIX}"], []
    for workload_name, workload in WORKLOADS.items():
        timings = time_benchmarks(
            _compile_optimizers(workload, ["AdamW", *names, "blrax IVON"]), round_count=5
        )
        adamw_time = f"{timings['AdamW'].median_milliseconds:.3g}"
        rows.append([workload_name, adamw_time, *_format_ratios(timings, names)])
        print(rows[-1], flush=True)
    header = ["Model", "AdamW, ms", *(f"{name} / AdamW" for name in names), *BLRAX_HEADER]
    return report.format_table(header, rows)


def make_scan_table() -> str:
    """Returns the table of step times with 16 steps in each call.

    It has the models whose temporary buffers cause page faults in every call.
    """
    names, rows = ["VSGD", *IVON_LOOPS], []
    for workload_name in ("Wide MLP", "Large MLP", "Transformer"):
        workload = WORKLOADS[workload_name]
        timings = time_benchmarks(
            _compile_optimizers(workload, ["AdamW", *names, "blrax IVON"], scan_length=16),
            round_count=5,
            cycle_length=1,
        )
        rows.append([workload_name, *_format_ratios(timings, names)])
    header = ["In `lax.scan`", *(f"{name} / AdamW" for name in names), *BLRAX_HEADER]
    return report.format_table(header, rows)


def make_kronecker_table() -> str:
    """Returns the table of step times for the Kronecker and the full covariance.

    Each time is the mean over at least 768 steps, which are whole cycles of eigenbasis updates.
    """
    names_by_widths = {
        (200, 256, 256): ["Kronecker", f"Kronecker{INITIAL_SUFFIX}"],
        (30, 16): ["Kronecker", "Full"],
    }
    rows = []
    for widths, names in names_by_widths.items():
        workload = Workload(models.MLP(widths[1:]), (128, widths[0]))
        benchmarks = _compile_optimizers(workload, ["AdamW", "blrax EVON", *names])
        timings = time_benchmarks(benchmarks, round_count=3, cycle_length=256)
        mean_times = {name: timing.round_milliseconds.mean() for name, timing in timings.items()}
        architecture = "-".join(map(str, (*widths, 10)))
        for name in names:
            adamw_ratio = mean_times[name] / mean_times["AdamW"]
            blrax_ratio = mean_times["blrax EVON"] / mean_times[name]
            rows.append([architecture, name, f"{adamw_ratio:.1f}", f"{blrax_ratio:.2f}"])
    return report.format_table(["MLP", "Covariance", "IVON / AdamW", "blrax EVON / IVON"], rows)


def make_compile_table() -> str:
    """Returns the table of the times to trace and compile a train step."""
    names, rows = ["VSGD", *IVON_LOOPS, "Kronecker"], []
    for workload_name in ("Medium MLP", "Deep MLP", "Transformer"):
        benchmarks = _compile_optimizers(WORKLOADS[workload_name], ["AdamW", *names])
        adamw_seconds = benchmarks["AdamW"].compile_seconds
        ratios = [f"{benchmarks[name].compile_seconds / adamw_seconds:.1f}" for name in names]
        rows.append([workload_name, f"{adamw_seconds:.1f}", *ratios])
    return report.format_table(["Model", "AdamW, s", *(f"{name} / AdamW" for name in names)], rows)


def _compute_cross_entropy(logits: jax.Array, batch: Split) -> jax.Array:
    """Returns the mean NLL of the labels of `batch` under `logits`."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y).mean()


def _compile_train_state_step(
    name: str, loss_fn: training.LossFn, params: Any, batch: Split
) -> Benchmark:
    """Returns the train step of the optimizer `name` through Flax's `TrainState`."""
    tx, grad_fn = make_optimizer(name, loss_fn)

    def train_step(state: TrainState, batch: Split, key: jax.Array) -> TrainState:
        _, grads, opt_state = grad_fn(key, state.opt_state, state.params, batch)
        return state.replace(opt_state=opt_state).apply_gradients(grads=grads)

    state = TrainState.create(apply_fn=None, params=params, tx=optimizers.start_in_steady_state(tx))
    return compile_step(train_step, state, batch, KEY)


def _make_nnx_mlp(workload: Workload) -> nnx.Module:
    """Returns an NNX model with the architecture of the MLP in `workload`."""
    rngs, widths = nnx.Rngs(0), (workload.batch_shape[1], *workload.model.hidden_widths, 10)
    layers = []
    for input_width, output_width in itertools.pairwise(widths):
        layers += [nnx.Linear(input_width, output_width, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers[:-1])


def _compile_nnx_step(name: str, workload: Workload, batch: Split) -> Benchmark:
    """Returns the train step of the optimizer `name` through `nnx.Optimizer`."""

    def compute_loss(model: nnx.Module, batch: Split) -> jax.Array:
        return _compute_cross_entropy(model(batch.x), batch)

    model = _make_nnx_mlp(workload)
    tx = optimizers.start_in_steady_state(make_optimizer(name, compute_loss)[0])
    graphdef, initial_state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def train_step(state: Any, batch: Split, key: jax.Array) -> Any:
        model, optimizer = nnx.merge(graphdef, state)
        if name == "IVON":
            _, grads = bo.nnx.sampled_value_and_grad(compute_loss)(key, optimizer, model, batch)
        else:
            grads = nnx.grad(compute_loss)(model, batch)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer))

    return compile_step(train_step, initial_state, batch, KEY)


def _compile_multi_steps(
    name: str, loss_fn: training.LossFn, params: Any, batch: Split
) -> Benchmark:
    """Returns the train step of the optimizer `name`, with accumulation over 4 microbatches."""
    tx, grad_fn = make_optimizer(name, loss_fn)
    return compile_optax_step(optax.MultiSteps(tx, 4), grad_fn, params, batch)


def _compile_last_layer_step(
    name: str, loss_fn: training.LossFn, params: Any, batch: Split
) -> Benchmark:
    """Returns the train step of the optimizer `name`, with all but the last layer frozen."""
    tx, grad_fn = make_optimizer(name, loss_fn)
    last_layer = max(params["params"])
    freeze_mask = {"params": {layer: layer != last_layer for layer in params["params"]}}
    tx = optax.selective_transform(tx, freeze_mask=freeze_mask)
    return compile_optax_step(tx, grad_fn, params, batch)


def time_interfaces(workload: Workload) -> dict[str, float]:
    """Returns IVON's time on `workload` divided by AdamW's through the same interface, by name."""
    params, batch = workload.make_params_and_batch()
    loss_fn = training.make_cross_entropy_loss(workload.model)
    arguments = {"loss_fn": loss_fn, "params": params, "batch": batch}
    compile_fns = {
        "`TrainState`": functools.partial(_compile_train_state_step, **arguments),
        "NNX": functools.partial(_compile_nnx_step, workload=workload, batch=batch),
        "`MultiSteps`": functools.partial(_compile_multi_steps, **arguments),
        "All but the last layer frozen": functools.partial(_compile_last_layer_step, **arguments),
    }
    ratios = {}
    for label, compile_fn in compile_fns.items():
        timings = time_benchmarks(
            {name: compile_fn(name) for name in ("AdamW", "IVON")}, round_count=5
        )
        ratios[label] = timings["IVON"].compute_ratio(timings["AdamW"])
    return ratios


def time_gradient_estimators(workload: Workload) -> dict[str, float]:
    """Returns IVON's time on `workload` with each gradient estimator, divided by AdamW's."""
    params, batch = workload.make_params_and_batch()
    loss_fn = training.make_cross_entropy_loss(workload.model)
    grad_fns = {
        "Manual `update_hessian`": optimizers.make_manual_grad_fn(loss_fn),
        "Antithetic pair": bo.sampled_value_and_grad(loss_fn, antithetic=True),
        "Four samples": bo.sampled_value_and_grad(loss_fn, mc_samples=4),
        "Linearized": training.make_ivon_grad_fn(
            workload.model.apply, _compute_cross_entropy, linearized=True
        ),
    }
    benchmarks = {}
    for label, grad_fn in grad_fns.items():
        tx = optimizers.make_auto_ivon(linearized=label == "Linearized")
        benchmarks[label] = compile_optax_step(tx, grad_fn, params, batch)
    benchmarks["AdamW"] = compile_optax_step(*make_optimizer("AdamW", loss_fn), params, batch)
    timings = time_benchmarks(benchmarks, round_count=3)
    return {label: timings[label].compute_ratio(timings["AdamW"]) for label in grad_fns}


def make_interface_table() -> str:
    """Returns the table of interfaces and gradient estimators, for a small and a wide MLP."""
    small_ratios, wide_ratios = (
        time_interfaces(workload) | time_gradient_estimators(workload)
        for workload in (SMALL_WORKLOAD, WORKLOADS["Wide MLP"])
    )
    rows = [
        [label, f"{small_ratios[label]:.1f}", f"{wide_ratios[label]:.1f}"] for label in small_ratios
    ]
    return report.format_table(["IVON / AdamW", "MLP of 5,000 weights", "Wide MLP"], rows)
