"""rejax: its whole loop is one compiled program, so its env is gymnax's copy of the config's, in JAX."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import jax
import rejax

from harness.config.schema import Config

OFF_POLICY_ITERATIONS = 200  # in one call


def train(config: Config) -> Iterator[int]:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # On one core, a second thread only costs.
    agent = config.plain()["agent"]
    envs = config.train.total_envs
    settings = {"env": config.env.id, "num_envs": envs}
    settings |= {"learning_rate": agent["lr"], "gamma": agent["gamma"]}
    if agent["name"] == "ppo":
        algorithm = rejax.PPO.create(**settings, **_ppo_settings(agent, envs))
        iterations = 1
        each = agent["rollout_steps"]
    else:
        algorithm = rejax.SAC.create(**settings, **_sac_settings(agent, envs), buffer_size=config.capacity)
        iterations = OFF_POLICY_ITERATIONS
        each = iterations * envs

    def iterate(state: Any) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, now: algorithm.train_iteration(now), state)

    advance = jax.jit(iterate)
    # The second call compiles again, since the first has changed the types of the state's counters.
    state = advance(advance(algorithm.init_state(jax.random.PRNGKey(0))))
    for steps in count(3 * each, each):
        state = jax.block_until_ready(advance(state))
        yield steps


def _ppo_settings(agent: dict[str, Any], envs: int) -> dict[str, Any]:
    return {
        "agent_kwargs": {"hidden_layer_sizes": agent["hidden"], "activation": agent["activation"]},
        "num_steps": agent["rollout_steps"] // envs,
        "num_minibatches": agent["rollout_steps"] // agent["batch_size"],
        "num_epochs": agent["epochs"],
        "ent_coef": agent["entropy_coeff"],
    }


def _sac_settings(agent: dict[str, Any], envs: int) -> dict[str, Any]:
    if agent["name"] != "sac" or agent["update_every_steps"] != envs:
        raise ValueError("rejax is timed on PPO, and on SAC with one update for each step of all envs.")
    return {
        "hidden_layer_sizes": agent["hidden"],
        "agent_kwargs": {"activation": agent["activation"]},
        "batch_size": agent["batch_size"],
        "fill_buffer": agent["learning_starts"],
        "polyak": 1 - agent["tau"],
        "num_epochs": 1,
    }
