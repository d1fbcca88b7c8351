"""Holds the envs that live in one process, by slot. The same `EnvHost` serves a trainer and a sidecar."""

import traceback
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from harness.config.schema import Config, EnvConfig
from harness.envs import calls, stretches
from harness.envs.checks.checked import CheckedEnv
from harness.envs.goals import Judgement
from harness.envs.lasting import shared
from harness.envs.lasting.carry import found_in
from harness.envs.lasting.found import Process
from harness.envs.lasting.restoring import Restorer
from harness.envs.lasting.under_way import CannotSave, EpisodeUnderWay, can_save
from harness.envs.making import Place
from harness.envs.outcomes import Outcome, Outcomes, Stretch, stacked
from harness.envs.stepping import Stepping
from harness.envs.wrapping.watching import Watch
from harness.errors import EnvFault
from harness.replay.observations import Observation
from harness.util import seeds
from harness.util.streams import Streams
from harness.util.trees import State
from harness.util.units import show_bytes

# The observations of the resets that were done, and what the next one failed with, if one did.
Resets = tuple[Observation, str | None]

ONLY_ONE = "This was not the env's first copy. If only one may exist, set train.envs=1 train.runners=0."


class EnvHost:
    """Makes, resets and steps the envs of one process. The methods in `CALLS` can be called over a wire.

    Many envs draw on the global random streams, so each slot gets its own, seeded at every reset. Our presets
    draw on none, and share one set.
    """

    CALLS: tuple[str, ...] = (
        "describe",
        "open_camera",
        "render",
        "reset",
        "step",
        "drop",
        "reset_many",
        "step_many",
        "judge_goals",
        "watch_raw",
        "find_mask",
        "restore_found",
        "find_harmless",
        "end_episode",
        "save_episode",
        "load_episode",
        "call",
        "send_whole_info",
    )

    def __init__(self, config: Config) -> None:
        self._config = config
        self._index = 0
        self._envs: dict[int, CheckedEnv] = {}
        self._streams: dict[int, Streams] = {}
        self._shared_streams = Streams() if config.env.is_preset else None
        self._process = Process()
        self._sends_whole_info = False
        self._made_with: dict[int, EnvConfig] = {}
        self._watches: dict[int, Watch] = {}
        self._under_way: dict[int, EpisodeUnderWay] = {}  # for the envs that can save an episode

    def describe(self, slot: int, host: int = 0) -> State:
        """Describes the slot's env, and makes it if need be. `host` is this one's index among the run's."""
        self._index = host
        if slot not in self._envs:
            self._make(slot, self._config.env)
        env = self._envs[slot]
        return {
            "spec": env.spec.model_dump(),
            "interface": env.interface().model_dump(),
            "carry": env.carry(),
            "time_limit": env.time_limit,
            "saves_episodes": slot in self._under_way,
            "doubts": env.doubts(),
            "layers": env.class_names(),
            "spaces": env.spaces() if self._config.agent.uses_env_spaces else None,
        }

    def find_mask(self, slot: int, host: int = 0) -> None:
        """Looks for a mask in the `info` of a reset, for env.action_mask=auto.

        Only the probe can afford that reset.
        """
        self._index = host
        if slot not in self._envs:
            self._make(slot, self._config.env)
            self._seed_streams(slot, 0)
            if self._envs[slot].find_mask_in_info():
                self._config = self._config.but(env={"action_mask": True})
                self._made_with[slot] = self._config.env

    def restore_found(self, slot: int, found: bytes) -> list[str]:
        """Gives a new env the state that was found in the one before it. Returns what of that is lost."""
        return self._restorer(slot).restore_and_check(found)

    def find_harmless(self, names: list[str]) -> list[str]:
        """Returns those names of shared state that change no episode.

        Ask before any env is made, since the trial makes one of its own.
        """
        return shared.harmless(self._config, names)

    def end_episode(self, slot: int) -> Any:
        self._streams[slot].enter()
        return self._envs[slot].end_episode()

    def save_episode(self, slot: int, max_bytes: int) -> bytes | str:
        """Returns the state of the slot's episode, or as text why it cannot be saved."""
        self._streams[slot].enter()
        try:
            content = self._under_way[slot].save()
        except CannotSave as reason:
            return str(reason)
        except MemoryError:
            raise
        except Exception as error:
            return f"saving the env's state failed with {_reported(error)}"
        if len(content) > max_bytes:
            return f"the env's state has {show_bytes(len(content))}, and may have {show_bytes(max_bytes)}"
        return content

    def load_episode(self, slot: int, content: bytes) -> str | None:
        """Takes an env that has just been reset to a saved state. Returns the failure, if there is one."""
        self._streams[slot].enter()
        try:
            self._under_way[slot].load(content)
        except MemoryError:
            raise
        except Exception as error:
            self._make_anew(slot)
            return _reported(error)
        return None

    def call(self, slot: int, packed: bytes) -> calls.Answer:
        self._streams[slot].enter()
        return self._envs[slot].call(packed)

    def send_whole_info(self, slot: int) -> None:
        self._envs[slot].sends_whole_info = True
        self._sends_whole_info = True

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
        """Returns the first observation of an episode, or as text a failure that may be skipped."""
        try:
            found = found_in(carry)
            if found is not None and found != self._envs[slot].found.current:
                self._restorer(slot).restore(found)
            self._seed_streams(slot, seed)
            observation = self._envs[slot].reset(seed, carry)
            if slot in self._under_way:
                self._under_way[slot].note_reset()
            return observation
        except Exception as error:
            return self._skippable(slot, error)

    def step(self, slot: int, action: np.ndarray) -> Outcome:
        if not self._shared_streams:
            self._streams[slot].enter()
        try:
            return self._envs[slot].step(action)
        except Exception as error:
            return self._failed(slot, error)

    def holder_of_only_env(self) -> "EnvHost":
        """Returns the host whose `step_alone` and `play` reach the only env of our own loop."""
        return self

    def step_alone(self, action: np.ndarray) -> Outcome:
        """Takes a whole step of a host that trains in one env."""
        self._process.steps += 1
        return self.step(0, action)

    def can_play(self) -> bool:
        """Says whether the first env gives one array and a reward, and nothing else that is read."""
        env = self._envs[0]
        return len(env.spec.observation) == 1 and not (env.infos or env.meter or env.sends_whole_info)

    def play(self, stretch: Stretch) -> Outcome | None:
        """Fills a stretch of the first env. Returns the outcome of a further step that ends it, or fails."""
        own_streams = None if self._shared_streams else self._streams[0]
        try:
            return stretches.play(self._envs[0], own_streams, stretch)
        except Exception as error:
            if stretch.actions is None:  # The error is the agent's.
                raise
            return self._failed(0, error)

    def reset_many(self, slots: np.ndarray, episode_seeds: np.ndarray, carries: list[Any]) -> Resets:
        """Resets these slots in turn. It stops at a failure, since that moves the seeds of the rest."""
        done = []
        failure = None
        for slot, seed, carry in zip(slots.tolist(), episode_seeds.tolist(), carries, strict=True):
            observation = self.reset(slot, seed, carry)
            if isinstance(observation, str):
                failure = observation
                break
            done.append(observation)
        observations = stacked(done) if done else {}
        return observations, failure

    def step_many(self, slots: np.ndarray, actions: np.ndarray) -> Outcomes:
        self._process.steps += 1
        numbers = slots.tolist()
        if len(numbers) == 1:
            return Outcomes.of_one(self.step(numbers[0], actions[0]))
        if self._sends_whole_info:  # Each takes calls of its own.
            return Outcomes.of(list(map(self.step, numbers, actions)))
        envs = list(map(self._envs.__getitem__, numbers))
        env_streams = None if self._shared_streams else list(map(self._streams.__getitem__, numbers))
        return Stepping(envs, env_streams, lambda row, error: self._failed(numbers[row], error)).run(actions)

    def judge_goals(self, slot: int, achieved: np.ndarray, desired: np.ndarray) -> Judgement:
        self._streams[slot].enter()
        return self._envs[slot].judge_goals(achieved, desired)

    def watch_raw(self, slot: int, observation_paths: list[Any], action_paths: list[Any]) -> State:
        """Returns what has passed under the env's wrappers since the last call."""
        if slot not in self._watches:
            self._watches[slot] = Watch(self._envs[slot].env)
        return self._watches[slot].take(observation_paths, action_paths)

    def drop(self, slot: int) -> None:
        """Forgets an env that has failed, so that the next `describe` makes it anew."""
        self._under_way.pop(slot, None)
        with suppress(Exception):
            self._envs.pop(slot).close()

    def close(self) -> None:
        for env in self._envs.values():
            env.close()

    def _failed(self, slot: int, error: Exception) -> Outcome:
        failure = self._skippable(slot, error)
        return Outcome(self._envs[slot].blank(), truncated=True, failure=failure)

    def _skippable(self, slot: int, error: Exception) -> str:
        """Returns the text of an error that may be skipped, and raises any other.

        It replaces the env, which may be in any state. Evaluation has its own way with failures.
        """
        hint = self._envs[slot].unused_mask()
        if hint:
            error.add_note(hint)
        is_training = slot < self._config.train.envs
        may_skip = self._config.env.skip_failing_episodes and is_training
        if not may_skip or isinstance(error, MemoryError):
            raise error
        failure = _reported(error)
        self._make_anew(slot)
        return failure

    def _restorer(self, slot: int) -> Restorer:
        return Restorer(self._envs[slot], partial(self._make_anew, slot), partial(self._seed_streams, slot))

    def _seed_streams(self, slot: int, seed: int) -> None:
        if not self._shared_streams:
            self._streams[slot].seed(seed)

    def _make_anew(self, slot: int) -> CheckedEnv:
        self.drop(slot)
        self._make(slot, self._made_with[slot])
        return self._envs[slot]

    def _make(self, slot: int, config: EnvConfig) -> None:
        self._streams[slot] = self._shared_streams or Streams()
        self._streams[slot].seed(seeds.derive(self._config.seed, seeds.Stream.CONSTRUCTION))
        scale_actions = not self._config.agent.uses_env_spaces
        try:
            self._envs[slot] = self._new_env(slot, config, scale_actions=scale_actions)
        except Exception as error:
            if self._may_have_other_copy(slot) and self._config.train.total_envs > 1:
                error.add_note(ONLY_ONE)
            raise
        self._envs[slot].sends_whole_info = self._sends_whole_info
        self._made_with[slot] = config
        if can_save(self._envs[slot], config):
            self._under_way[slot] = EpisodeUnderWay(self._envs[slot], config)
        if slot in self._watches:
            self._watches[slot] = Watch(self._envs[slot].env)

    def _may_have_other_copy(self, slot: int) -> bool:
        """Says whether an env may have been made before this slot's. Under `eval`, none has."""
        follows_a_training_env = 0 < slot < self._config.train.envs
        return bool(self._envs or self._index or follows_a_training_env)

    def _new_env(self, slot: int, config: EnvConfig, *, scale_actions: bool) -> CheckedEnv:
        evaluates = slot >= self._config.train.envs
        return CheckedEnv(
            config, self._place(slot), self._process, scale_actions=scale_actions, evaluates=evaluates
        )

    def _place(self, slot: int) -> Place:
        runners = self._config.train.runners
        worker_index = self._index + 1 if runners else self._index  # RLlib's runners count from 1.
        return Place(worker_index=worker_index, vector_index=slot, num_workers=runners)


def _reported(error: Exception) -> str:
    """Prints an error's traceback for the log, and returns the error as a short text."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error!s:.300}"
