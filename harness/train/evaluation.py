"""Plays the greedy policy on seeds of its own, in an env of its own. An episode that fails is left out."""

import traceback
from collections.abc import Callable
from typing import Any

from harness import seeds
from harness.agents.base import Agent
from harness.config.schema import Config
from harness.envs.banks import Bank, Lost, call
from harness.envs.outcome import Outcome
from harness.envs.spec import Spec
from harness.errors import Refused, WriteFailed
from harness.replay.lane import Observation
from harness.train.episodes import Stacks
from harness.worker.link import Link, Stopped
from harness.worker.pulse import Phase

MAX_FAILURES_IN_A_ROW = 3

Played = tuple[float, int]  # return and length


class Evaluator:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        agent: Agent,
        bank: Bank,
        link: Link,
        recover: Callable[[Lost], None],
    ) -> None:
        self._config, self._agent, self._bank, self._link, self._recover = config, agent, bank, link, recover
        self._slot = config.train.envs
        self._stacks = Stacks(spec, 1, config.env.frame_stack)
        self._first: dict[str, Any] | None = None  # the env as it was made, which every episode starts from
        self._is_made = False

    def run(self, step: int) -> list[Played]:
        """Episodes that an earlier process played, or died in twice, are not played again."""
        notes, results = self._link.job.get("evaluated", {}), list[Played | None]()
        self._is_made = False  # Its process may have been replaced since the last time.
        for episode in range(self._config.eval.episodes):
            self._link.pulse.set_evaluating(episode + 1)
            key = f"{step}:{episode}"
            results.append(notes[key] if key in notes else self._attempt(step, episode))
            self._link.send("evaluated", step=step, episode=episode, played=results[-1])
            if results[-MAX_FAILURES_IN_A_ROW:] == [None] * MAX_FAILURES_IN_A_ROW:
                break
        self._link.pulse.set_evaluating(0)
        self._link.pulse.beat(Phase.WORKING)
        return [played for played in results if played]

    def play(
        self, seed: int, max_steps: int, watch: Callable[[Observation], None] = lambda _: None
    ) -> Played:
        self.make_env()
        assert self._first
        observation = call(self._bank, "reset", self._slot, seed, self._first["carry"])
        self._stacks.begin(0, observation)
        watch(observation)
        total_reward, length = 0.0, 0
        while length < max_steps:
            self._link.check_stop()
            action = self._agent.exploit(self._stacks.observations).astype(self._agent.actions.dtype)
            outcome = Outcome(*call(self._bank, "step", self._slot, action)[0])
            self._stacks.push(0, outcome.observation)
            watch(outcome.observation)
            total_reward, length = total_reward + outcome.reward, length + 1
            if outcome.done:
                break
        return total_reward, length

    def make_env(self) -> None:
        if not self._is_made:
            description = call(self._bank, "describe", self._slot)
            self._first, self._is_made = self._first or description, True

    def play_episode(self, episode: int, seed: int) -> Played:
        return self.play(seed, self._config.eval.max_steps)

    def _attempt(self, step: int, episode: int) -> Played | None:
        seed = seeds.derive(self._config.seed, seeds.Stream.EVALUATION, episode)
        problem = ""
        for _ in range(2):
            try:
                try:
                    return self.play_episode(episode, seed)
                except (Lost, Stopped, Refused, WriteFailed):
                    raise
                except Exception as error:
                    traceback.print_exc()
                    problem, self._is_made = f"{error!s:.300}", False
                    call(self._bank, "drop", self._slot)
            except Lost as loss:
                problem, self._is_made = str(loss), False
                self._recover(loss)
        self._link.send("eval_failed", step=step, episode=episode, reason=problem)
        return None
