"""An env for a simulator that owns the loop, and calls its controller."""

import copy
import shutil
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium

from harness.envs.handoff import Ended, EpisodeCutShort, Handoff
from harness.errors import EnvFault
from harness.util import streams, temporary

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
SEEDS = 2**31  # Many simulators take a seed as a C int.


class ExternalEnv(gymnasium.Env[Any, Any], ABC):
    """Turns a simulator's own loop into a Gymnasium env.

    A subclass has `observation_space`, `action_space` and `simulate`:

        def simulate(self, seed):
            tank = Tank(seed)
            while not tank.is_done:
                tank.advance(self.exchange(tank.level, tank.reward))
            return tank.level, tank.reward

    Each episode runs in a thread of its own, and only while `reset` or `step` waits for it.
    """

    # For how long the loop may go on calling `exchange` once its episode has been cut short.
    stop_timeout_s: float = 20.0
    reset_options: dict[str, Any]  # those of the running episode's reset
    __handoff: Handoff | None = None

    @abstractmethod
    def simulate(self, seed: int) -> tuple[Any, SupportsFloat] | Step:
        """Runs one episode, and calls `exchange` for each action.

        Returns:
            The last `(observation, reward)` of an episode that has terminated. If only its time has run out,
            or to give an info, return Gymnasium's `(observation, reward, terminated, truncated, info)`.
        """

    def exchange(self, observation: Any, reward: Any, info: dict[str, Any] | None = None) -> Any:
        """Gives the agent an observation and the reward for its last action, and returns its next action.

        An episode's first reward is dropped. If the episode is cut short here, this calls `stop_simulation`.
        From then on it returns the last action at once.
        """
        # A loop that is cut short may write to these again before they are read.
        step = (copy.deepcopy(observation), copy.copy(reward), False, False, dict(info or {}))
        return self.__running("exchange").exchange(step)

    def temporary_folder(self) -> Path:
        """Makes a folder that is removed when the episode ends, and in a run also after a crash or a kill."""
        cleanups = self.__running("temporary_folder").cleanups
        folder = temporary.folder("episode-")
        cleanups.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def stop_simulation(self) -> None:
        """Ends the loop of an episode that is cut short. It is called once, from within `exchange`.

        This one raises EpisodeCutShort. No exception gets through a callback from C, so for such a simulator
        override it, and ask the simulator to stop.
        """
        raise EpisodeCutShort

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.cut_short()
        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(SEEDS))
        self.reset_options = options or {}
        self.__handoff = Handoff(
            partial(self.simulate, seed), self.stop_simulation, self.action_space.sample, self.stop_timeout_s
        )
        reply = self.__handoff.start()
        if isinstance(reply, Ended):
            self.__handoff = None
            reply.result()
            raise EnvFault("simulate() returned before it called exchange(), so the episode has no step.")
        observation, _, _, _, info = reply
        return observation, info

    def step(self, action: Any) -> Step:
        if self.__handoff is None:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset() first.")
        reply = self.__handoff.resume(action)
        if isinstance(reply, Ended):
            self.__handoff = None
            return _last_step(reply.result())
        return reply

    def cut_short(self) -> None:
        """Ends the running episode, if there is one, and waits until `simulate` has returned."""
        if self.__handoff is None:
            return
        with streams.borrowed():  # The global streams may be seeded for the next episode already.
            ended = self.__handoff.cut_short()
        self.__handoff = None
        ended.result()

    def close(self) -> None:
        self.cut_short()

    def __running(self, method: str) -> Handoff:
        if self.__handoff is None:
            raise EnvFault(f"{method}() may only be called while simulate() runs.")
        return self.__handoff


def _last_step(returned: Any) -> Step:
    """Returns the step that ends an episode, from what `simulate` has returned."""
    if isinstance(returned, tuple) and len(returned) == 2:
        observation, reward = returned
        return observation, reward, True, False, {}
    if isinstance(returned, tuple) and len(returned) == 5 and (returned[2] or returned[3]):
        return returned
    raise EnvFault(
        f"simulate() returned {returned!r:.200}. Return the last (observation, reward), or (observation, "
        "reward, terminated, truncated, info) with one of the two flags true."
    )
