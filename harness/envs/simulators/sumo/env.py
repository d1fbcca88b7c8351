"""The Gymnasium env of one traffic light. All other lights of the net keep their own programs."""

from typing import Any

import gymnasium

from harness.envs.simulators.sumo import settings
from harness.envs.simulators.sumo.episode import Episode, Task
from harness.envs.simulators.sumo.program import SumoEnded
from harness.errors import CannotMakeEnv

SEEDS = 2**31  # SUMO's seed is a C int.


class TrafficLight(gymnasium.Env[Any, Any]):
    """An action is the green phase to show next. The keyword arguments are those of conf/env/sumo.yaml.

    Each episode has a new process of SUMO, so that nothing of one can reach the next.
    """

    def __init__(self, **kwargs: Any) -> None:
        given = settings.checked(kwargs)
        self._task = Task(given, given.sumo_options(), given.reward_function(), given.observer())
        self.episode: Episode | None = None
        signal = self._signal_for_spaces()
        if signal.num_green_phases < 2:
            raise CannotMakeEnv(f"The light {signal.id} has only one green phase, so there is no choice.")
        self._phases = signal.num_green_phases
        self.observation_space = signal.observation_space
        self.action_space = signal.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise CannotMakeEnv("env=sumo takes no env.reset_options.")
        super().reset(seed=seed)
        self.close()
        if seed is None:
            seed = int(self.np_random.integers(SEEDS))
        episode = Episode(self._task, seed % SEEDS)
        episode.signal.num_green_phases = self._phases  # For a light's own program, sumo-rl only guesses.
        self.episode = episode
        with episode.program.watched():
            return episode.signal.compute_observation(), episode.info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode = self.episode
        if episode is None or episode.is_over:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        with episode.program.watched():
            episode.advance(int(action))
            observation = episode.signal.compute_observation()
            reward = episode.signal.compute_reward()
            info = episode.info()
        if episode.is_over:
            episode.program.finish()
        return observation, reward, False, episode.is_over, info

    def close(self) -> None:
        if self.episode:
            self.episode.program.kill()
        self.episode = None

    def _signal_for_spaces(self) -> Any:
        """Loads the files once, and returns the light as an agent would control it."""
        given = self._task.settings
        controlled = given.model_copy(update={"own_program": False})
        try:
            episode = Episode(self._task._replace(settings=controlled), seed=0)
        except SumoEnded as error:
            if error.exit_code <= 0:  # A kill says nothing about the files.
                raise
            message = f"Cannot load the net {given.net} with the routes {given.routes}. {error}"
            raise CannotMakeEnv(message) from error
        episode.program.kill()
        return episode.signal
