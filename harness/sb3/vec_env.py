"""The run's envs as a VecEnv of Stable-Baselines3."""

from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from harness import job
from harness.envs.calls import Kind
from harness.envs.spec import MASK
from harness.errors import Refused

OUTSIDE_TRAINING = (
    "sb3.envs() are the training envs, and take steps only inside sb3.learn(). To evaluate, make an env of "
    "your own, as with make_vec_env(run.config.env.id)."
)
NO_OPTIONS = "The run's config decides how its envs are reset. Give the options in env.reset_options."
# A goal env's methods, which compute from their arguments and change nothing.
PURE_METHODS = ("compute_reward", "compute_terminated", "compute_truncated")


class RunEnvs(VecEnv):
    def __init__(self, run: job.Job) -> None:
        self._envs = run.envs()
        self._pool = run.collector().pool
        self._pool.send_whole_infos()
        self._has_masks = MASK in self._pool.spec.observation
        self._is_vector = run.config.env.vector
        self._is_training = False
        super().__init__(
            self._envs.num_envs, self._envs.single_observation_space, self._envs.single_action_space
        )

    def enter_training(self) -> None:
        self._is_training = True

    def stop_keeping_answers(self) -> None:
        self._envs.answers.stop()

    def leave_training(self, calls: int) -> None:
        """Keeps the envs' answers to the code that follows so many `calls`, since a restart runs it again."""
        self._is_training = False
        self._envs.answers.begin(calls)

    def reset(self) -> Any:
        if self._is_training:
            return self._envs.reset()[0]
        return self._envs.observations()

    def step_async(self, actions: np.ndarray) -> None:
        if not self._is_training:
            raise Refused(OUTSIDE_TRAINING)
        self._actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, truncated, info = self._envs.step(self._actions)
        step = self._envs.last_step
        assert step
        infos: list[dict[str, Any]] = [dict(each) for each in step.infos]
        for each, is_cut in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            each["TimeLimit.truncated"] = is_cut
        for episode in step.ended:
            infos[episode.env]["terminal_observation"] = info["final_obs"][episode.env]
            infos[episode.env].setdefault("episode", {"r": episode.total_reward, "l": episode.length})
        return observations, rewards.astype(np.float32), terminated | truncated, infos

    def close(self) -> None:
        """Does nothing, since the job closes the envs."""

    def set_options(self, options: Any = None) -> None:
        if options:
            raise Refused(NO_OPTIONS)

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "action_masks" and self._has_masks:
            return True
        if self._is_vector:  # Its envs are out of reach.
            return False
        return all(self._pool.call_envs(self._indices(None), "has", attr_name, [], {}))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        envs = self._indices(indices)
        if attr_name == "render_mode":  # `record.*` makes the run's videos.
            return [None for _ in envs]
        if attr_name == "action_masks" and self._has_masks:  # as MaskablePPO asks
            return [row.copy for row in self._envs.action_masks()[envs]]
        return self._envs.reach(envs, "get", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._envs.reach(self._indices(indices), "set", attr_name, [value])

    def env_method(
        self, method_name: str, *arguments: Any, indices: Any = None, **keywords: Any
    ) -> list[Any]:
        envs = self._indices(indices)
        if method_name == "action_masks" and self._has_masks:
            return list(self._envs.action_masks()[envs])
        kind: Kind = "ask" if method_name in PURE_METHODS else "call"
        return self._envs.reach(envs, kind, method_name, list(map(_listed, arguments)), keywords)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        """Says whether each env has this wrapper. Each counts as having a Monitor, whose infos it gives."""
        name = f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        is_wrapped = wrapper_class is Monitor or name in self._pool.description["layers"]
        return [is_wrapped for _ in self._indices(indices)]

    def _indices(self, indices: Any) -> list[int]:
        given = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [range(self.num_envs)[index] for index in given]


def _listed(value: Any) -> Any:
    """Returns an array of objects, such as HerReplayBuffer's infos, as a list, which can be sent."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist()
    return value
