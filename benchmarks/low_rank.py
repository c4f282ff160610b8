"""Compares default `laplace` with an exact float64 computation, on regression networks.

The reference uses only NumPy and SciPy, and works on the Gram matrix J Jᵀ of the Jacobian J. Each
ratio is `laplace`'s value over the exact one. σ is that of the network's output, without the noise.
"""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import bayesopt_optax as bo
from benchmarks import data, evidence, models, report
from benchmarks.data import Split

KEY, STEP_COUNT, MAX_ROW_COUNT = jax.random.key(0), 3000, 4000
# The inputs far from the data are Gaussian, with this multiple of the training inputs' scale.
FAR_INPUT_SCALE = 5.0
# The UCI data set and the hidden widths of each ReLU network.
CASES = (
    ("wine-red", (157,)),
    ("wine-red", (158,)),
    ("power", (42, 42)),
    ("energy", (96, 96, 96)),
    ("wine-red", (135, 135)),
    ("power", (224, 224, 224)),
)
HEADER = (
    "Data, hidden widths",
    "Weights",
    "Rows",
    "Covariance",
    "Rank",
    "Truncated",
    "Noise ratio",
    "σ ratio, test",
    "σ ratio, far",
    "Evidence difference, nats",
    "Seconds",
    "CPU seconds",
)


class LayerJacobian(NamedTuple):
    """A dense layer's columns of the Jacobian. Each row is the outer product of two factors' rows.

    Attributes:
        inputs: The layer's inputs, and a column of ones for the bias.
        cotangents: The gradient of the network's output with respect to the layer's outputs.
    """

    inputs: np.ndarray
    cotangents: np.ndarray


class Solution(NamedTuple):
    """The quantities to compare, at the prior precision and the noise that maximize the evidence.

    Attributes:
        noise_std: The standard deviation of the observation noise.
        log_evidence: The log evidence in nats.
        output_stds: For each set of test inputs, the posterior σ of the output in each row.
    """

    noise_std: float
    log_evidence: float
    output_stds: list[np.ndarray]


def extract_layer_weights(params: Any) -> list[np.ndarray]:
    """Returns each float64 kernel in the `params` of an `MLP`, with its bias as the last row."""
    layers = [params["params"][f"Dense_{index}"] for index in range(len(params["params"]))]
    return [np.vstack([layer["kernel"], layer["bias"]]).astype(np.float64) for layer in layers]


def backpropagate(
    layer_weights: Sequence[np.ndarray], x: jax.Array
) -> tuple[np.ndarray, list[LayerJacobian]]:
    """Returns the outputs for `x` of the ReLU network with `layer_weights`, and their Jacobian."""
    activations, layer_inputs = np.asarray(x, np.float64), []
    for weights in layer_weights:
        layer_inputs.append(np.column_stack([activations, np.ones(len(x))]))
        outputs = layer_inputs[-1] @ weights
        activations = np.maximum(outputs, 0)
    cotangents, jacobian = np.ones_like(outputs), []
    for weights, inputs in zip(layer_weights[::-1], layer_inputs[::-1], strict=True):
        jacobian.append(LayerJacobian(inputs, cotangents))
        cotangents = (cotangents @ weights[:-1].T) * (inputs[:, :-1] > 0)
    return outputs[:, 0], jacobian


def compute_gram_matrix(left: Sequence[LayerJacobian], right: Sequence[LayerJacobian]) -> Any:
    """Returns the Jacobian `left` times the transpose of `right`, summed one layer at a time."""
    return sum(
        (a.inputs @ b.inputs.T) * (a.cotangents @ b.cotangents.T)
        for a, b in zip(left, right, strict=True)
    )


def maximize_log_evidence(
    eigenvalues: np.ndarray, residuals: np.ndarray, weight_sq_norm: float
) -> tuple[float, float, float]:
    """Returns the prior precision and the noise variance at the maximum, and the log evidence.

    `eigenvalues` are those of J Jᵀ, and `residuals` are the errors on the training rows.
    """

    def compute_negative_log_evidence(log_hyperparameters: np.ndarray) -> float:
        precision, variance = np.exp(log_hyperparameters)
        misfit = len(residuals) * np.log(2 * np.pi * variance) + residuals @ residuals / variance
        log_determinant = np.log1p(eigenvalues / (precision * variance)).sum()
        return (misfit + precision * weight_sq_norm + log_determinant) / 2

    optimum = optimize.minimize(compute_negative_log_evidence, [0.1, -1.0], method="Nelder-Mead")
    if not optimum.success:
        raise RuntimeError(f"The reference's evidence maximization failed: {optimum.message}")
    return *np.exp(optimum.x), -optimum.fun


def solve_exactly(params: Any, train: Split, test_inputs: Sequence[jax.Array]) -> Solution:
    """Returns the float64 solution for the `MLP` with `params` on `train`, at `test_inputs`."""
    layer_weights = extract_layer_weights(params)
    outputs, train_jacobian = backpropagate(layer_weights, train.x)
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram_matrix(train_jacobian, train_jacobian))
    eigenvalues = np.maximum(eigenvalues, 0)
    weight_sq_norm = sum(np.sum(weights**2) for weights in layer_weights)
    precision, variance, log_evidence = maximize_log_evidence(
        eigenvalues, outputs - np.asarray(train.y), weight_sq_norm
    )

    def compute_output_std(x: jax.Array) -> np.ndarray:
        _, jacobian = backpropagate(layer_weights, x)
        projections = compute_gram_matrix(jacobian, train_jacobian) @ eigenvectors
        reduction = np.sum(projections**2 / (eigenvalues + precision * variance), 1)
        return np.sqrt((np.diag(compute_gram_matrix(jacobian, jacobian)) - reduction) / precision)

    return Solution(variance**0.5, log_evidence, [compute_output_std(x) for x in test_inputs])


def load_splits(directory: Path, name: str) -> tuple[Split, Split]:
    """Returns up to `MAX_ROW_COUNT` training rows and the test rows of `name`'s first split."""
    x, y, test_indices = data.load_uci(directory, name)
    examples = Split(*(jnp.asarray(data.standardize_columns(values), "f4") for values in (x, y)))
    train_indices = np.random.default_rng(0).permutation(np.delete(range(len(y)), test_indices[0]))
    return examples.take(train_indices[:MAX_ROW_COUNT]), examples.take(test_indices[0])


def measure_case(directory: Path, name: str, hidden_widths: Sequence[int]) -> list[object]:
    """Returns the table row of a network with `hidden_widths` on the data set `name`.

    The times are those of one `laplace` call, and include its compilation.
    """
    model, (train, test) = models.MLP(hidden_widths, 1), load_splits(directory, name)
    params = jax.block_until_ready(evidence.train_network(model, 0, train, STEP_COUNT))
    apply_fn = functools.partial(evidence.apply_network, model)
    test_inputs = test.x, FAR_INPUT_SCALE * jax.random.normal(KEY, test.x.shape)
    exact = solve_exactly(params, train, test_inputs)

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    result = bo.laplace(KEY, apply_fn, params, tuple(train), bo.likelihoods.Gaussian())
    jax.block_until_ready(result)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time

    std_ratios = [
        np.sqrt(bo.predict(None, result.posterior, apply_fn, x, num_samples=None).variance) / std
        for x, std in zip(test_inputs, exact.output_stds, strict=True)
    ]
    return [
        f"{name}, {'-'.join(map(str, hidden_widths))}",
        f"{optax.tree.size(params):,}",
        f"{len(train.y):,}",
        result.covariance,
        result.rank or "",
        "yes" if result.is_truncated else "no",
        f"{result.likelihood.noise_std / exact.noise_std:.3f}",
        *(f"{np.median(ratios):.3f}" for ratios in std_ratios),
        f"{result.log_evidence - exact.log_evidence:+.1f}",
        f"{seconds:.0f}",
        f"{cpu_seconds:.0f}",
    ]


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("uci_directory", type=Path, help="the directory of the UCI files")
    args = parser.parse_args()
    rows = []
    for name, hidden_widths in CASES:
        rows.append(measure_case(args.uci_directory, name, hidden_widths))
        print(*rows[-1], sep=" | ", flush=True)
    report.publish_table("low-rank", report.format_table(HEADER, rows), args.write)


if __name__ == "__main__":
    main()
