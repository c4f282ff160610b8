"""Measures the regret of Thompson sampling without `num_steps`, on a linear and a neural bandit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import bayesopt_optax as bo
from benchmarks import models, report

ROUND_COUNT, UPDATES_PER_ROUND, BATCH_SIZE = 2000, 2, 64
ARM_COUNT, FEATURE_COUNT = 10, 10
NETWORK = models.MLP((32,), ARM_COUNT)

# Each is the reward noise's standard deviation, `prior_precision` and `temperature`. The untuned
# setting has the defaults of `auto_ivon`, and the standard deviation of a random arm's reward.
UNTUNED_THOMPSON_SETTING = (0.3, None, None)
THOMPSON_GRID = [UNTUNED_THOMPSON_SETTING, (0.15, 10, 0.1), (0.3, 10, 0.3), (0.3, 10, 0.03)]
# Each is ε and the learning rate.
EPSILON_GREEDY_GRID = [(0.03, 0.003), (0.1, 0.003), (0.03, 0.01), (0.1, 0.01)]


class Agent(NamedTuple):
    """A bandit policy.

    Attributes:
        initial_state: The agent's state before the first round.
        select_arm: `select_arm(key, agent_state, context)` returns the index of an arm.
        update_state: `update_state(key, agent_state, history, history_size)` returns the next
            state. `history` is the contexts, arms and rewards of all rounds, of which the first
            `history_size` are valid.
    """

    initial_state: Any
    select_arm: Callable[..., jax.Array]
    update_state: Callable[..., Any]


def compute_regret(
    key: jax.Array,
    agent: Agent,
    contexts: jax.Array,
    expected_rewards: jax.Array,
    reward_noise: jax.Array,
) -> jax.Array:
    """Returns the cumulative expected regret of `agent`.

    `contexts`, `expected_rewards` and `reward_noise` have one row for each round, and
    `expected_rewards` has one column for each arm.
    """

    def run_round(carry: Any, index: jax.Array) -> Any:
        agent_state, arms, rewards = carry
        select_key, update_key = jax.random.split(jax.random.fold_in(key, index))
        arm = agent.select_arm(select_key, agent_state, contexts[index])
        arms = arms.at[index].set(arm)
        rewards = rewards.at[index].set(expected_rewards[index, arm] + reward_noise[index])
        history = contexts, arms, rewards
        agent_state = agent.update_state(update_key, agent_state, history, index + 1)
        regret = expected_rewards[index].max() - expected_rewards[index, arm]
        return (agent_state, arms, rewards), regret

    initial_carry = agent.initial_state, jnp.zeros(ROUND_COUNT, int), jnp.zeros(ROUND_COUNT)
    _, regrets = jax.lax.scan(run_round, initial_carry, jnp.arange(ROUND_COUNT))
    return regrets.sum()


def _make_replay_update(tx: Any, grad_fn: Callable) -> Callable[..., Any]:
    """Returns an `Agent.update_state` that trains with `tx` and `grad_fn` on replayed batches."""

    def update_state(key: jax.Array, agent_state: Any, history: Any, history_size: Any) -> Any:
        def train_step(carry: Any, indices: jax.Array) -> Any:
            params, state = carry
            _, grads, state = grad_fn(key, state, params, *(array[indices] for array in history))
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        batch_indices = jax.random.randint(key, (UPDATES_PER_ROUND, BATCH_SIZE), 0, history_size)
        return jax.lax.scan(train_step, agent_state, batch_indices)[0]

    return update_state


def _compute_reward_loss(predictions: jax.Array, arms: jax.Array, rewards: jax.Array) -> jax.Array:
    """Returns the mean L2 loss between `rewards` and the `predictions` for the selected `arms`."""
    return optax.l2_loss(predictions[jnp.arange(len(arms)), arms], rewards).mean()


def make_thompson_agent(apply_fn: Callable, params: Any, noise_std: Any, **options: Any) -> Agent:
    """Returns a Thompson sampling agent with a linearized `auto_ivon` posterior.

    Args:
        apply_fn: `apply_fn(params, contexts)` returns the predicted reward of each arm.
        params: The initial parameters.
        noise_std: The standard deviation of the reward noise in the likelihood.
        **options: Additional arguments of `auto_ivon`.
    """
    tx = bo.auto_ivon(
        0.1,
        dataset_size=lambda step: step // UPDATES_PER_ROUND + 1,
        batch_size=BATCH_SIZE,
        linearized=True,
        **options,
    )

    def predict_rewards(params: Any, contexts: Any, arms: Any, rewards: Any) -> jax.Array:
        return apply_fn(params, contexts)

    def compute_nll(predictions: jax.Array, contexts: Any, arms: Any, rewards: Any) -> jax.Array:
        return _compute_reward_loss(predictions, arms, rewards) / noise_std**2

    def select_arm(key: jax.Array, agent_state: Any, context: jax.Array) -> jax.Array:
        params, state = agent_state
        posterior = bo.Posterior.from_state(state, params)
        return bo.sample_outputs(key, posterior, apply_fn, context, num_samples=1).argmax()

    grad_fn = bo.linearized_value_and_grad(predict_rewards, compute_nll)
    return Agent((params, tx.init(params)), select_arm, _make_replay_update(tx, grad_fn))


def make_exact_thompson_agent() -> Agent:
    """Returns a Thompson sampling agent with the exact posterior of the linear bandit.

    Its state is the posterior's precision matrix and information vector (precision × mean).
    """

    def select_arm(key: jax.Array, agent_state: Any, context: jax.Array) -> jax.Array:
        precision, information = agent_state
        covariance = jnp.linalg.inv(precision)
        weights = jax.random.multivariate_normal(key, covariance @ information, covariance)
        return (context @ weights).argmax()

    def update_state(key: jax.Array, agent_state: Any, history: Any, history_size: Any) -> Any:
        precision, information = agent_state
        context, arm, reward = (array[history_size - 1] for array in history)
        features = context[arm]
        return precision + jnp.outer(features, features), information + reward * features

    return Agent((jnp.eye(FEATURE_COUNT), jnp.zeros(FEATURE_COUNT)), select_arm, update_state)


def make_neural_thompson_agent(
    params: Any, noise_std: Any, prior_precision: Any, temperature: Any
) -> Agent:
    """Returns `make_thompson_agent` for `NETWORK`, with a Kronecker posterior.

    None for `prior_precision` or `temperature` selects the default of `auto_ivon`.
    """
    options = {"prior_precision": prior_precision, "temperature": temperature}
    return make_thompson_agent(NETWORK.apply, params, noise_std, covariance="kronecker", **options)


def make_epsilon_greedy_agent(params: Any, epsilon: Any, learning_rate: Any) -> Agent:
    """Returns an agent that selects a random arm with probability `epsilon`.

    It trains `NETWORK` from `params`, with AdamW at `learning_rate`.
    """
    tx = optax.adamw(learning_rate, weight_decay=0.01)

    def compute_loss(params: Any, contexts: Any, arms: Any, rewards: Any) -> jax.Array:
        return _compute_reward_loss(NETWORK.apply(params, contexts), arms, rewards)

    def grad_fn(key: jax.Array, state: Any, params: Any, *batch: jax.Array) -> Any:
        return None, jax.grad(compute_loss)(params, *batch), state

    def select_arm(key: jax.Array, agent_state: Any, context: jax.Array) -> jax.Array:
        params, _ = agent_state
        explore_key, arm_key = jax.random.split(key)
        greedy_arm = NETWORK.apply(params, context).argmax()
        should_explore = jax.random.bernoulli(explore_key, epsilon)
        return jnp.where(should_explore, jax.random.randint(arm_key, (), 0, ARM_COUNT), greedy_arm)

    return Agent((params, tx.init(params)), select_arm, _make_replay_update(tx, grad_fn))


def run_linear_bandit(covariance: str | None, key: jax.Array) -> jax.Array:
    """Returns the regret of Thompson sampling with `covariance`. None selects the exact posterior.

    Each round has new arms with correlated features. The true weights are sampled from the prior.
    """
    mixing_key, context_key, weight_key, agent_key, noise_key = jax.random.split(key, 5)
    perturbation = jax.random.normal(mixing_key, (FEATURE_COUNT, FEATURE_COUNT))
    mixing_matrix = jnp.eye(FEATURE_COUNT) + perturbation / 2
    features = jax.random.normal(context_key, (ROUND_COUNT, ARM_COUNT, FEATURE_COUNT))
    contexts = features @ mixing_matrix / FEATURE_COUNT**0.5
    expected_rewards = contexts @ jax.random.normal(weight_key, (FEATURE_COUNT,))
    if covariance is None:
        agent = make_exact_thompson_agent()
    else:
        agent = make_thompson_agent(
            lambda weights, x: x @ weights, jnp.zeros(FEATURE_COUNT), 1.0, covariance=covariance
        )
    reward_noise = jax.random.normal(noise_key, (ROUND_COUNT,))
    return compute_regret(agent_key, agent, contexts, expected_rewards, reward_noise)


@functools.partial(jax.jit, static_argnums=0)
def run_digits_bandit(make_agent: Callable[..., Agent], setting: Any, key: jax.Array) -> jax.Array:
    """Returns the regret of `make_agent(params, *setting)`.

    Each context is an image of a digit. The reward is 1 for the arm of its label, and otherwise 0.
    """
    images, labels = map(jnp.asarray, load_digits(return_X_y=True))
    index_key, init_key, agent_key = jax.random.split(key, 3)
    indices = jax.random.randint(index_key, (ROUND_COUNT,), 0, len(labels))
    agent = make_agent(NETWORK.init(init_key, images), *setting)
    contexts, expected_rewards = images[indices] / 16, jax.nn.one_hot(labels[indices], ARM_COUNT)
    return compute_regret(agent_key, agent, contexts, expected_rewards, jnp.zeros(ROUND_COUNT))


def measure_digits_regrets(
    make_agent: Callable[..., Agent], setting: tuple, keys: jax.Array
) -> list[jax.Array]:
    """Returns the regret of `run_digits_bandit` with `make_agent` and `setting` for all `keys`."""
    setting = jax.tree.map(jnp.float32, setting)
    return [run_digits_bandit(make_agent, setting, key) for key in keys]


def select_best_setting(
    name: str, make_agent: Callable[..., Agent], grid: Sequence[tuple], keys: jax.Array
) -> tuple:
    """Returns the setting in `grid` with the lowest mean regret over `keys`. Prints all means."""
    mean_regrets = [np.mean(measure_digits_regrets(make_agent, setting, keys)) for setting in grid]
    print(name, np.round(mean_regrets), flush=True)
    return grid[np.argmin(mean_regrets)]


def main() -> None:
    args = report.make_parser(__doc__).parse_args()
    keys, rows = jax.random.split(jax.random.key(0), 40), []
    for covariance in (None, "full", "kronecker", "diagonal"):
        regrets = jax.jit(jax.vmap(functools.partial(run_linear_bandit, covariance)))(keys)
        label = f"Thompson, {covariance or 'exact'}"
        rows.append(["Linear", label, report.format_mean_sem(regrets, 1)])
    tuning_keys, test_keys = keys[:2], keys[2:10]
    for name, make_agent, grid in [
        ("Thompson, Kronecker", make_neural_thompson_agent, THOMPSON_GRID),
        ("ε-greedy, AdamW", make_epsilon_greedy_agent, EPSILON_GREEDY_GRID),
    ]:
        settings = [select_best_setting(name, make_agent, grid, tuning_keys)]
        if UNTUNED_THOMPSON_SETTING in grid and UNTUNED_THOMPSON_SETTING not in settings:
            settings.append(UNTUNED_THOMPSON_SETTING)
        for setting in settings:
            regrets = measure_digits_regrets(make_agent, setting, test_keys)
            label = f"{name}: {report.format_numbers(setting)}"
            rows.append(["Digits", label, report.format_mean_sem(regrets, 1)])
    table = report.format_table(["Bandit", "Agent", "Regret"], rows)
    report.publish_table("bandits", table, args.write)


if __name__ == "__main__":
    main()
