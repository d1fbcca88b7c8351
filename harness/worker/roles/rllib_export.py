"""The worker behind `export RUN` for `agent=rllib`. It finds what lies between the env and the module.

RLlib's module is exported as it is, so it plays the raw env only where nothing does.
"""

from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from harness.config import schema
from harness.config.agents import RllibConfig
from harness.config.schema import Config
from harness.envs import code
from harness.envs.making import make
from harness.envs.vector.making import make_vector
from harness.envs.wrapping import wrappers
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import ExportTask

CONNECTORS = ("env_to_module_connector", "module_to_env_connector", "observation_filter")


def main(link: Link[ExportTask]) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    link.heartbeat.beat(Phase.ENV_START)
    between = what_lies_between(schema.validate(link.task.config))
    link.send(messages.Finished(answer={"between": between}))


def what_lies_between(config: Config) -> list[str]:
    """Names all that changes an observation on its way to the module, or an action on its way back."""
    assert isinstance(config.agent, RllibConfig)
    settings = config.agent.config
    found = [f"agent.config.{key}" for key in CONNECTORS if settings.get(key) not in (None, "NoFilter")]
    if config.env.frame_stack > 1:
        found.append("env.frame_stack")
    found += [f"env.{key}" for key in ("leave_out", "clip_observations") if getattr(config.env, key)]
    env: Any = make_vector(config.env, 1) if config.env.vector else make(config.env)
    with closing(env):
        if hasattr(env, "possible_agents"):
            found += [str(each["_target_"]) for each in config.env.wrappers]
        else:
            found += _wrappers_that_may_matter(env)
        for observations, actions in _spaces_of_each_agent(env):
            if not _is_float_vector(observations):
                found.append(f"the conversion of {observations!r:.60} to floats")
            if not _are_taken_as_they_are(actions, settings.get("normalize_actions", True)):
                found.append(f"the conversion of its actions to {actions!r:.60}")
    return list(dict.fromkeys(found))


def _wrappers_that_may_matter(env: Any) -> list[str]:
    described = wrappers.describe(env, {})
    if described.obstacle:
        return [described.obstacle.partition(" ")[0]]
    return [*described.carried, *described.unknown]


def _spaces_of_each_agent(env: Any) -> list[tuple[Any, Any]]:
    if not hasattr(env, "possible_agents"):
        return [wrappers.spaces_of(env)]
    if isinstance(env, gymnasium.Env):  # RLlib's MultiAgentEnv
        several: Any = env
        agents = several.possible_agents or several.agents
        return [(several.get_observation_space(each), several.get_action_space(each)) for each in agents]
    return [(env.observation_space(each), env.action_space(each)) for each in env.possible_agents]


def _is_float_vector(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and np.dtype(space.dtype).kind == "f"


def _are_taken_as_they_are(space: spaces.Space[Any], normalizes: object) -> bool:
    """Says whether a module's actions fit this space unchanged.

    RLlib's modules count choices from 0, and by default give bounded numbers from -1 to 1.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return all(_are_taken_as_they_are(part, normalizes) for part in parts)
    if isinstance(space, spaces.Box) and normalizes and space.is_bounded():
        return bool(np.all(space.low == -1) and np.all(space.high == 1))
    return not np.any(getattr(space, "start", 0))
