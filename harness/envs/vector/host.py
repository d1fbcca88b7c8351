"""An `EnvHost` whose training envs are one vector env, in slot 0. Any other slot is for evaluation."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from harness.config.schema import EnvConfig
from harness.envs.host import EnvHost, Resets
from harness.envs.outcomes import Outcomes, VectorStep
from harness.envs.vector.checked import CheckedVector
from harness.replay.observations import Observation
from harness.util.trees import State


class VectorHost(EnvHost):
    CALLS = (*EnvHost.CALLS, "reset_all", "step_all", "restore")

    def describe(self, slot: int, host: int = 0) -> State:
        slot = self._holder_of(slot)
        description = super().describe(slot, host)
        if self._config.env.seeds_each_episode:
            return description
        env = self._enter(slot)
        return description | {"idles": env.idles, "has_state": env.has_state}

    def find_mask(self, slot: int, host: int = 0) -> None:
        super().find_mask(self._holder_of(slot), host)

    def reset_all(self, seed: int, carry: Any) -> tuple[Observation, Any]:
        """Returns the first observations, and the state that the reset began from."""
        if carry is None:
            carry = self._enter().carry()
        self._streams[0].seed(seed)
        return self._enter().reset_all(seed, carry), carry

    def step_all(
        self, actions: np.ndarray, wants_state: bool, wants_reached: bool = False
    ) -> tuple[VectorStep, State | None, State | None]:
        """Returns the step, the env's state from before it, and what the env has reached after it."""
        env = self._enter()
        state = env.save() if wants_state and env.has_state else None
        step = env.step_all(actions)
        reached = env.reached() if wants_reached else None
        return step, state, reached

    def restore(self, state: State) -> None:
        self._enter().load(state)

    def reset_many(self, slots: np.ndarray, episode_seeds: np.ndarray, carries: list[Any]) -> Resets:
        return self._enter().reset_some(slots, episode_seeds), None

    def step_many(self, slots: np.ndarray, actions: np.ndarray) -> Outcomes:
        """Steps these envs. Those that are left out take a step too, and are yet to be reset."""
        every = np.zeros((self._config.train.envs, *actions.shape[1:]), actions.dtype)
        every[slots] = actions
        outcomes = self._enter().step_all(every).outcomes
        seen, rewards, terminated, truncated, numbers, *_ = outcomes
        own_rewards = None if outcomes.own_rewards is None else outcomes.own_rewards[slots]
        seen = {name: part[slots] for name, part in seen.items()}
        numbers = {key: (values[slots], given[slots]) for key, (values, given) in numbers.items()}
        return Outcomes(
            seen, rewards[slots], terminated[slots], truncated[slots], numbers, {}, {}, own_rewards
        )

    def _holder_of(self, slot: int) -> int:
        """Returns the slot that holds this env: 0 for every training env."""
        return slot if slot >= self._config.train.envs else 0

    def _enter(self, slot: int = 0) -> CheckedVector:
        """Switches to a slot's random streams, and returns its env."""
        if not self._shared_streams:
            self._streams[slot].enter()
        env = self._envs[slot]
        assert isinstance(env, CheckedVector)
        return env

    def _new_env(self, slot: int, config: EnvConfig, *, scale_actions: bool) -> CheckedVector:
        if slot and config.kwargs.get("episodic_life") and config.has_own_score(in_evaluation=True):
            config = config.model_copy(update={"kwargs": config.kwargs | {"episodic_life": False}})
        make = partial(
            CheckedVector, config, place=self._place(slot), scale_actions=scale_actions, evaluates=bool(slot)
        )
        if slot and self._config.train.envs > 1:
            with suppress(Exception):  # Some cannot be that small. Evaluation then watches the first of many.
                return make(1)
        return make(self._config.train.envs)
