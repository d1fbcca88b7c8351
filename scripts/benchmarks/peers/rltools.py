"""RLtools on the same Python env. It compiles each workload once, with g++ against OpenBLAS."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import gymnasium
import rltools
import xxhash

from harness.config.schema import Config
from harness.envs.making import make

STEP_LIMIT = 10**9
ACTIVATIONS = {"relu": "RELU", "tanh": "FAST_TANH"}


class UnitActions:
    """RLtools has only continuous actions from -1 to 1. The sign of one picks between two discrete ones."""

    def __init__(self, env: Any) -> None:
        self.observation_space = env.observation_space
        self.spec = env.spec
        self.reset = env.reset
        self.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape or (1,))
        self._step = env.step
        self._high = getattr(env.action_space, "high", None)

    def step(self, action: Any) -> Any:
        return self._step(int(action[0] > 0) if self._high is None else action * self._high)


def train(config: Config) -> Iterator[int]:
    agent = config.plain()["agent"]
    envs = config.train.total_envs
    settings = _settings(config)
    module = getattr(rltools, agent["name"].upper())(
        lambda: UnitActions(make(config.env)),
        interface_name=xxhash.xxh3_64_hexdigest(f"{config.env.id} {settings}".encode()),
        enable_evaluation=False,
        force_blas=True,
        **settings,
    )
    state = module.State(0)
    each = settings.get("ON_POLICY_RUNNER_STEPS_PER_ENV", 1) * envs
    for steps in count(each, each):
        state.step()
        yield steps


def _settings(config: Config) -> dict[str, Any]:
    agent = config.plain()["agent"]
    envs = config.train.total_envs
    (width,) = set(agent["hidden"])
    network = {
        "HIDDEN_DIM": width,
        "NUM_LAYERS": len(agent["hidden"]) + 1,
        "ACTIVATION_FUNCTION": ACTIVATIONS[agent["activation"]],
    }
    settings = {"N_ENVIRONMENTS": envs, "STEP_LIMIT": STEP_LIMIT}
    settings |= {"GAMMA": agent["gamma"], "OPTIMIZER_ALPHA": agent["lr"]}
    if agent["name"] == "ppo":
        settings |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": agent["rollout_steps"] // envs}
        settings |= {"BATCH_SIZE": agent["batch_size"], "N_EPOCHS": agent["epochs"]}
        settings |= {"ACTION_ENTROPY_COEFFICIENT": agent["entropy_coeff"]}
    else:
        if agent["update_every_steps"] != envs:
            raise ValueError("RLtools updates once for each step of all envs.")
        network |= {"BATCH_SIZE": agent["batch_size"], "POLYAK": 1 - agent["tau"]}
        settings |= {"REPLAY_BUFFER_CAP": config.capacity, "N_WARMUP_STEPS": agent["learning_starts"] // envs}
    return settings | {f"{part}_{name}": network[name] for part in ("ACTOR", "CRITIC") for name in network}
