"""The envs that live in one process, by slot. The same host serves a trainer and a sidecar."""

import traceback
from contextlib import suppress
from typing import Any

import numpy as np

from harness import seeds
from harness.config.schema import Config, EnvConfig
from harness.envs.checked import CheckedEnv
from harness.envs.episodes import Outcome
from harness.errors import CannotMakeEnv, EnvFault
from harness.replay.observations import Observation
from harness.streams import Streams
from harness.trees import State

CALLS = ("describe", "open_camera", "render", "reset", "step", "drop")


class EnvHost:
    """Many envs draw on the global random streams. Each slot gets its own, seeded at every reset."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._envs: dict[int, CheckedEnv] = {}
        self._streams: dict[int, Streams] = {}

    def describe(self, slot: int) -> State:
        """Makes the slot's env, if need be."""
        if slot not in self._envs:
            self._make(slot, self._config.env)
        env = self._envs[slot]
        return {
            "spec": env.spec.model_dump(),
            "interface": env.interface().model_dump(),
            "carry": env.carry(),
            "doubts": env.infos.doubts() if env.infos else [],
            "spaces": env.spaces() if self._config.agent.uses_env_spaces else None,
        }

    def open_camera(self, slot: int) -> int | None:
        """Makes the slot's env so that it can draw itself. Returns its frame rate, or None if it cannot."""
        drawing = self._config.env.kwargs | {"render_mode": "rgb_array"}
        with suppress(EnvFault):
            self._make(slot, self._config.env.model_copy(update={"kwargs": drawing}))
            return self._envs[slot].frames_per_s()
        return None

    def render(self, slot: int) -> np.ndarray:
        self._streams[slot].enter()
        return self._envs[slot].render()

    def reset(self, slot: int, seed: int, carry: Any) -> Observation | str:
        """Text is a failure that may be skipped."""
        self._streams[slot].seed(seed)
        try:
            return self._envs[slot].reset(seed, carry)
        except Exception as error:
            return self._skippable(slot, error)

    def step(self, first_slot: int, actions: np.ndarray) -> list[Outcome]:
        """Steps one env for each action, from `first_slot` up."""
        outcomes = []
        for slot, action in enumerate(actions.tolist() if actions.ndim == 1 else actions, first_slot):
            self._streams[slot].enter()
            try:
                outcomes.append(self._envs[slot].step(action))
            except Exception as error:
                outcomes.append(Outcome({}, truncated=True, failure=self._skippable(slot, error)))
        return outcomes

    def drop(self, slot: int) -> None:
        """Forgets an env that has failed, so that the next `describe` makes it anew."""
        with suppress(Exception):
            self._envs.pop(slot).close()

    def answer(self, method: str, *arguments: Any) -> State:
        """A call as it goes over a wire. Other exceptions are left to end the process."""
        if method not in CALLS:
            raise KeyError(method)
        try:
            return {"result": getattr(self, method)(*arguments)}
        except EnvFault as fault:
            traceback.print_exc()
            return {"fault": str(fault), "in_making": isinstance(fault, CannotMakeEnv)}

    def close(self) -> None:
        for env in self._envs.values():
            env.close()

    def _skippable(self, slot: int, error: Exception) -> str:
        """Replaces the env, which may be in any state. Evaluation has its own way with failures."""
        is_training = slot < self._config.train.envs
        if not (self._config.env.skip_failing_episodes and is_training) or isinstance(error, MemoryError):
            raise error
        traceback.print_exception(error)
        self.drop(slot)
        self._make(slot, self._config.env)
        return f"{type(error).__name__}: {error!s:.300}"

    def _make(self, slot: int, config: EnvConfig) -> None:
        self._streams[slot] = Streams()
        self._streams[slot].seed(seeds.derive(self._config.seed, seeds.Stream.CONSTRUCTION))
        self._envs[slot] = CheckedEnv(config, scale_actions=not self._config.agent.uses_env_spaces)
