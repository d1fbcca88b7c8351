"""One Gymnasium env, made from the config and held to its contract."""

import math
from typing import Any

import numpy as np

from harness.config.schema import EnvConfig
from harness.envs import spaces
from harness.envs.actions import ActionWriter
from harness.envs.carry import Carrier
from harness.envs.episodes import Outcome
from harness.envs.infos import InfoReader
from harness.envs.making import make
from harness.envs.observations import ObservationReader
from harness.envs.spec import DEFAULT_FPS, Interface, Spec
from harness.errors import EnvFault
from harness.replay.observations import Observation

FLOAT32_MAX = float(np.finfo(np.float32).max)
STEP_REMEDY = (
    "The env's step() returns four values, as the old gym's did. Return five: observation, reward, "
    "terminated, truncated, info. `done` becomes terminated, or truncated when only time ran out."
)
RESET_REMEDY = (
    "The env's reset() follows the old gym. Declare `reset(self, *, seed=None, options=None)`, call "
    "`super().reset(seed=seed)` in it, and return the pair (observation, info)."
)


class CheckedEnv:
    def __init__(self, config: EnvConfig, *, scale_actions: bool = True) -> None:
        self._env = make(config)
        if hasattr(self._env, "possible_agents"):
            raise EnvFault(f"{config.id} has several agents, which only agent=rllib can train.")
        self._observations = ObservationReader(self._env.observation_space)
        self._actions = ActionWriter(self._env.action_space, scale=scale_actions)
        self.spec = Spec(observation=self._observations.parts, actions=self._actions.spec)
        self.infos = InfoReader(config.info_keys) if config.info_keys else None
        self._carrier = Carrier(self._env) if config.carry_state else None

    def interface(self) -> Interface:
        return Interface(**self._observations.interface(), **self._actions.interface())

    def spaces(self) -> list[Any]:
        return [spaces.describe(each) for each in (self._env.observation_space, self._env.action_space)]

    def carry(self) -> Any:
        """The state that outlives an episode, if the env offers it."""
        return self._carrier.get() if self._carrier else None

    def reset(self, seed: int, carry: Any) -> Observation:
        if self._carrier and carry is not None:
            self._carrier.set(carry)
        self._env.action_space.seed(seed)  # Envs draw on these for noise and sticky actions.
        self._env.observation_space.seed(seed)
        try:
            result: Any = self._env.reset(seed=seed)
        except TypeError as error:
            if "reset() got an unexpected keyword argument" in str(error):
                raise EnvFault(RESET_REMEDY) from error
            raise
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
            raise EnvFault(RESET_REMEDY)
        return self._read(result[0], "reset")

    def step(self, action: np.ndarray) -> Outcome:
        try:
            observation, reward, terminated, truncated, info = self._env.step(self._actions.write(action))
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):  # Raised here, or in whichever wrapper unpacks first.
                raise EnvFault(STEP_REMEDY) from error
            raise
        terminated, truncated = bool(terminated), bool(truncated)
        carry = self.carry() if terminated or truncated else None
        numbers = self.infos.read(info) if self.infos else {}
        return Outcome(
            self._read(observation, "step"), _reward(reward), terminated, truncated, carry, numbers
        )

    def frames_per_s(self) -> int | None:
        """None for an env that draws no pictures."""
        metadata = self._env.metadata
        draws = "rgb_array" in metadata.get("render_modes", ())
        return max(1, round(metadata.get("render_fps") or DEFAULT_FPS)) if draws else None

    def render(self) -> np.ndarray:
        frame = np.asarray(self._env.render())
        if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
            raise EnvFault(f"The env's render() must give (height, width, 3) bytes, and gave {frame!r:.80}.")
        return frame[:, :, :3]

    def close(self) -> None:
        self._env.close()

    def _read(self, observation: Any, method: str) -> Observation:
        try:
            return self._observations.read(observation)
        except EnvFault as fault:
            raise EnvFault(f"The env's {method}() returned a bad value: {fault}. Mend the env.") from fault


def _reward(reward: Any) -> float:
    try:
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        value = math.nan
    if not abs(value) <= FLOAT32_MAX:
        raise EnvFault(f"The env's step() returned a bad value: the reward is {reward!s:.80}. Mend the env.")
    return value
