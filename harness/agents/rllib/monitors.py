"""What the harness knows of each env that RLlib steps: its own rewards, and its lasting state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.config.schema import EnvConfig
from harness.envs.checks.checked import checked_reward
from harness.envs.lasting.carrier import KEPT, KEPT_OF_VECTORS, Carrier
from harness.envs.wrapping.scoring import WholeGames
from harness.errors import EnvFault

BYPASSED = (
    "A wrapper in env.wrappers steps the env in a way that hides its own rewards. If the wrapped rewards are "
    "the task, set env.score=wrapped."
)


class Monitor:
    """Watches one env. The meter gives its own rewards, and is None where no wrapper can change them."""

    def __init__(self, env: Any, config: EnvConfig, meter: Any) -> None:
        self._env = env
        self._config = config
        self._meter = meter
        kept = KEPT_OF_VECTORS if config.vector else KEPT
        self._carrier = Carrier(env, kept) if config.carry_state else None
        self._whole_games: WholeGames | None = None
        self._evaluates = False
        self._max_steps: int | None = None
        self._first_state: Any = None
        self._total = 0.0
        self._rewards: list[float] = []
        self._has_ended = False

    def before_reset(self) -> None:
        if self._evaluates:
            self.set_lasting_state(self._first_state)
        if self._whole_games:
            self._whole_games.before_reset()

    def after_reset(self) -> None:
        if self._meter:  # No policy chose the steps that a wrapper takes in its reset.
            self._meter.take()
        self._total = 0.0
        self._rewards = []

    def is_terminated(self, terminated: bool) -> bool:
        """Says whether the episode is over. An evaluation plays on after a lost life."""
        return terminated and (self._whole_games is None or self._whole_games.is_over())

    def after_step(self, reward: float, clipped_reward: float, has_ended: bool) -> bool:
        """Counts a step, and says whether an evaluation cuts the episode here."""
        own_reward = checked_reward(np.sum(self._meter.take())) if self._meter else reward
        if self._config.has_own_score(in_evaluation=self._evaluates):
            score = own_reward
        elif self._config.score is None:  # A stored table goes on as it was begun.
            score = clipped_reward
        else:
            score = reward
        self._total += score
        self._has_ended = has_ended
        if not self._evaluates:
            return False
        self._rewards.append(score)
        return not has_ended and len(self._rewards) == self._max_steps

    def score(self) -> float:
        return self._total

    def played(self) -> tuple[list[float], bool]:
        """Returns an evaluation's rewards, and whether the env itself ended the episode."""
        return self._rewards, self._has_ended

    def evaluate(self, state: Any, max_steps: int | None = None) -> None:
        """Makes each later episode an evaluation, which starts from this lasting state."""
        self._evaluates = True
        self._first_state = state
        self._max_steps = max_steps
        if self._config.has_own_score(in_evaluation=True):
            self._whole_games = WholeGames(self._env)

    def lasting_state(self) -> Any:
        return self._carrier.get() if self._carrier else None

    def set_lasting_state(self, state: Any) -> None:
        if self._carrier and state is not None:
            self._carrier.set(state)


class MeterOfAgents:
    """Stands in for the `step` of a multi-agent env, and adds up all agents' rewards."""

    def __init__(self, env: Any) -> None:
        # PettingZoo's conversions take a turn-based env out of its parallel form, and step it directly.
        self._env = vars(env).get("aec_env", env)
        self._step: Callable[..., Any] = self._env.step
        self._total = 0.0
        self.was_called = False
        self._env.step = self

    def __call__(self, actions: Any) -> Any:
        result = self._step(actions)
        rewards = self._env.rewards if hasattr(self._env, "agent_iter") else result[1]
        self._total += sum(map(checked_reward, rewards.values()))
        self.was_called = True
        return result

    def take(self) -> float:
        """Returns the sum since the last call."""
        total = self._total
        self._total = 0.0
        return total

    def require_called(self) -> None:
        if not self.was_called:
            raise EnvFault(BYPASSED)


def ask(vector: Any, method: str, *arguments: Any) -> list[Any]:
    """Calls a method of each monitor in one of RLlib's vector envs."""
    vector = vector.unwrapped
    if hasattr(vector, "envs"):
        return [env.get_wrapper_attr("ask_monitor")(method, *arguments) for env in vector.envs]
    return list(vector.call("ask_monitor", method, *arguments))


def lasting_states(runners: Any) -> list[Any]:
    """Returns the lasting state of each env of a group of RLlib's runners."""

    def of_runner(runner: Any) -> list[Any]:
        return ask(runner.env, "lasting_state") if runner.env else []

    return [state for states in runners.foreach_env_runner(of_runner) for state in states]


def set_lasting_states(runners: Any, states: list[Any]) -> None:
    """Gives each env its own of the states that `lasting_states` returned."""

    def in_runner(runner: Any) -> None:
        if runner.env:
            first = max(0, runner.worker_index - 1) * runner.num_envs
            vector = runner.env.unwrapped
            if hasattr(vector, "envs"):
                for env, state in zip(vector.envs, states[first:], strict=False):
                    env.get_wrapper_attr("ask_monitor")("set_lasting_state", state)
            else:  # Envs in processes of their own can only all be told the same.
                ask(vector, "set_lasting_state", states[first])

    runners.foreach_env_runner(in_runner)
