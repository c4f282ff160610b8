"""Infers the constants of a damped oscillator with a physics-informed network, and their σ.

The equation is x'' + damping x' + stiffness x = 0. The network maps the time to the position x, and
never uses the closed-form solution. Least squares on that solution is the reference.
"""

import argparse
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import bayesopt_optax as bo

TRUE_CONSTANTS = {"damping": 0.4, "stiffness": 4.0}
DURATION, MEASUREMENT_COUNT, COLLOCATION_COUNT = 10.0, 60, 200
# The equation enters the likelihood as observations of a zero residual at the collocation points.
# A larger `RESIDUAL_NOISE_STD` permits an unknown external force, which widens the constants' σ.
MEASUREMENT_NOISE_STD, RESIDUAL_NOISE_STD = 0.05, 0.01
STEP_COUNT = 15_000
NETWORK = nn.Sequential(
    [
        nn.Dense(48, bias_init=nn.initializers.normal(2.0)),
        nn.tanh,
        nn.Dense(48),
        nn.tanh,
        nn.Dense(1),
    ]
)


class Estimate(NamedTuple):
    """The estimate of a constant, and its standard deviation."""

    mean: float
    std: float


def solve_oscillator(
    times: np.ndarray, damping: float, stiffness: float, position: float, velocity: float
) -> np.ndarray:
    """Returns the underdamped solution at `times`, from the initial `position` and `velocity`."""
    decay_rate = damping / 2
    frequency = np.sqrt(stiffness - decay_rate**2)
    sine_amplitude = (velocity + decay_rate * position) / frequency
    oscillation = position * np.cos(frequency * times) + sine_amplitude * np.sin(frequency * times)
    return np.exp(-decay_rate * times) * oscillation


def fit_closed_form(times: np.ndarray, positions: np.ndarray) -> dict[str, Estimate]:
    """Returns the constants from least squares on `solve_oscillator`, with a free initial state."""
    means, covariance = optimize.curve_fit(
        solve_oscillator,
        times,
        positions,
        p0=[*TRUE_CONSTANTS.values(), 1.0, 0.0],
        sigma=np.full(len(times), MEASUREMENT_NOISE_STD),
        absolute_sigma=True,
    )
    return {
        name: Estimate(means[i], covariance[i, i] ** 0.5) for i, name in enumerate(TRUE_CONSTANTS)
    }


def predict_observations(params: Any, inputs: dict[str, jax.Array]) -> jax.Array:
    """Returns the equation's residual where `is_collocation`, and otherwise the position."""

    def compute_position(times: jax.Array) -> jax.Array:
        return NETWORK.apply(params["network"], times[:, None] - DURATION / 2)[:, 0]

    def compute_state(times: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(compute_position, (times,), (jnp.ones_like(times),))

    times = inputs["time"]
    (position, velocity), (_, acceleration) = jax.jvp(
        compute_state, (times,), (jnp.ones_like(times),)
    )
    residual = acceleration + params["damping"] * velocity + params["stiffness"] * position
    return jnp.where(inputs["is_collocation"], residual, position)


@jax.jit
def train_network(key: jax.Array, inputs: Any, targets: jax.Array, noise_std: jax.Array) -> Any:
    """Returns the network's weights and the constants that maximize the likelihood of `targets`."""
    tx = optax.adam(optax.cosine_decay_schedule(0.01, STEP_COUNT))

    def compute_loss(params: Any, residual_weight: jax.Array) -> jax.Array:
        losses = optax.l2_loss(predict_observations(params, inputs), targets) / noise_std**2
        return jnp.mean(jnp.where(inputs["is_collocation"], residual_weight, 1) * losses)

    def train_step(step: jax.Array, carry: Any) -> Any:
        params, state = carry
        # x = 0 solves the equation for all constants. To avoid that local minimum, the weight of
        # the residuals grows from 1e-4 to 1 over the first half of the steps.
        residual_weight = 1e-4 ** jnp.maximum(1 - 2 * step / STEP_COUNT, 0)
        updates, state = tx.update(jax.grad(compute_loss)(params, residual_weight), state)
        return optax.apply_updates(params, updates), state

    params = {name: jnp.ones(()) for name in TRUE_CONSTANTS}
    params["network"] = NETWORK.init(key, jnp.zeros((1, 1)))
    return jax.lax.fori_loop(0, STEP_COUNT, train_step, (params, tx.init(params)))[0]


def fit_network(key: jax.Array, times: np.ndarray, positions: np.ndarray) -> bo.Laplace:
    """Returns the posterior of the weights and the constants, given `positions` at `times`."""
    all_times = np.concatenate([times, np.linspace(0, DURATION, COLLOCATION_COUNT)])
    is_collocation = np.arange(len(all_times)) >= len(times)
    inputs = {"time": jnp.asarray(all_times), "is_collocation": jnp.asarray(is_collocation)}
    targets = jnp.pad(positions, (0, COLLOCATION_COUNT))
    noise_std = jnp.where(is_collocation, RESIDUAL_NOISE_STD, MEASUREMENT_NOISE_STD)
    params = train_network(key, inputs, targets, noise_std)
    likelihood = bo.likelihoods.Gaussian(noise_std)
    return bo.laplace(key, predict_observations, params, (inputs, targets), likelihood)


def print_estimates(posterior: bo.Posterior, references: dict[str, Estimate]) -> None:
    """Prints a Markdown table of the constants in `posterior` beside those in `references`."""
    print("| Constant | True value | Network and `laplace` | Least squares | Ratio of σ |")
    print("| --- " * 5 + "|")
    for name, reference in references.items():
        estimate = Estimate(float(posterior.mean[name]), float(posterior.std[name]))
        cells = [name, f"{TRUE_CONSTANTS[name]:g}"]
        cells += [f"{mean:.4f} ± {std:.4f}" for mean, std in (estimate, reference)]
        print(f"| {' | '.join(cells)} | {estimate.std / reference.std:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the noise and the weights")
    seed = parser.parse_args().seed
    times = np.linspace(0, DURATION, MEASUREMENT_COUNT)
    noise = MEASUREMENT_NOISE_STD * np.random.default_rng(seed).normal(size=MEASUREMENT_COUNT)
    positions = solve_oscillator(times, **TRUE_CONSTANTS, position=1.0, velocity=0.0) + noise
    print(
        f"Training on {MEASUREMENT_COUNT} measurements and {COLLOCATION_COUNT} collocation points"
    )
    result = fit_network(jax.random.key(seed), times, positions)
    weight_count = optax.tree.size(result.posterior.mean)
    print(f'{weight_count:,} weights, covariance "{result.covariance}", rank {result.rank}\n')
    print_estimates(result.posterior, fit_closed_form(times, positions))


if __name__ == "__main__":
    main()
