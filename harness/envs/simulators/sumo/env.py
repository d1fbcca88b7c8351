"""The Gymnasium env of one traffic light. All other lights of the net keep their own programs."""

import weakref
from typing import Any

import gymnasium

from harness.envs.simulators.sumo import settings
from harness.envs.simulators.sumo.episode import Episode, Task
from harness.envs.simulators.sumo.simulation import SumoFailed
from harness.errors import CannotMakeEnv

SEEDS = 2**31  # SUMO's seed is a C int.

_open_envs: "weakref.WeakSet[TrafficLight]" = weakref.WeakSet()


class TrafficLight(gymnasium.Env[Any, Any]):
    """An action is the green phase to show next. The keyword arguments are those of conf/env/sumo.yaml.

    A process can have one such env open at a time, since libsumo holds one simulation.
    """

    FUNCTION_ARGUMENTS = ("reward", "observation_class")

    def __init__(self, **kwargs: Any) -> None:
        given = settings.checked(kwargs)
        self._task = Task(given, given.sumo_options(), given.reward_function(), given.observer())
        self.episode: Episode | None = None
        _require_none_open()
        signal = self._signal_for_spaces()
        if signal.num_green_phases < 2:
            raise CannotMakeEnv(f"The light {signal.id} has only one green phase, so there is no choice.")
        self._phases = signal.num_green_phases
        self.observation_space = signal.observation_space
        self.action_space = signal.action_space
        _open_envs.add(self)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise CannotMakeEnv("env=sumo takes no env.reset_options.")
        super().reset(seed=seed)
        self.close()
        _require_none_open()
        _open_envs.add(self)
        if seed is None:
            seed = int(self.np_random.integers(SEEDS))
        episode = Episode(self._task, seed % SEEDS)
        episode.signal.num_green_phases = self._phases  # For a light's own program, sumo-rl only guesses.
        self.episode = episode
        with episode.simulation.watched():
            return episode.signal.compute_observation(), episode.info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode = self.episode
        if episode is None or episode.is_over:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        self.episode = None  # No episode goes on after an error.
        with episode.simulation.watched():
            episode.advance(int(action))
            observation = episode.signal.compute_observation()
            reward = episode.signal.compute_reward()
            info = episode.info()
        self.episode = episode
        if episode.is_over:
            episode.simulation.close()
        return observation, reward, False, episode.is_over, info

    def close(self) -> None:
        _open_envs.discard(self)
        episode = self.episode
        self.episode = None
        if episode:
            episode.simulation.close()

    def get_state(self) -> None:
        """Says that nothing outlives an episode."""

    def set_state(self, state: None) -> None:
        """Does nothing, as `get_state` gives nothing."""

    def _signal_for_spaces(self) -> Any:
        """Loads the files once, and returns the light as an agent would control it."""
        given = self._task.settings
        controlled = given.model_copy(update={"own_program": False})
        try:
            episode = Episode(self._task._replace(settings=controlled), seed=0)
        except SumoFailed as error:
            message = f"Cannot load the net {given.net} with the routes {given.routes}. {error}"
            raise CannotMakeEnv(message) from error
        episode.simulation.close()
        return episode.signal


def _require_none_open() -> None:
    if _open_envs:
        raise CannotMakeEnv(
            "SUMO runs one simulation in a process, and another env has it. Close that one. In a run, leave "
            "env.isolate at auto, or set it to true."
        )
