"""Steps the envs into the store, and brings their episodes back after a restart or a lost simulator.

The collector's state changes only once a whole step has arrived, so it can be saved after any exception.
"""

from collections.abc import Callable, Sequence

import numpy as np

from harness import seeds
from harness.config.schema import Config
from harness.envs.banks import Bank, Lost, call
from harness.envs.outcome import Outcome
from harness.envs.spec import Spec
from harness.errors import EnvFault
from harness.replay.lane import Observation
from harness.replay.store import Store
from harness.train.episodes import Episode, Stacks
from harness.train.recorder import Recorder
from harness.train.results import Results
from harness.trees import State
from harness.worker.link import Link

Policy = Callable[[Observation, int], np.ndarray]


class Collector:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        banks: Sequence[Bank],
        store: Store,
        link: Link,
        results: Results,
        recorder: Recorder | None,
    ) -> None:
        self.step = 0
        self.inexact_reasons: list[str] = []
        self.cut_an_episode = False
        self._config, self._spec, self._banks, self._store, self._link = config, spec, banks, store, link
        self._results, self._recorder = results, recorder
        self._per_bank = config.train.envs
        self._episodes = [Episode() for _ in range(config.train.total_envs)]
        self._stacks = Stacks(spec, len(self._episodes), config.env.frame_stack)
        self._begun = 0
        self._chosen: np.ndarray | None = None  # actions that were drawn and are not yet taken
        self._up = [False] * len(banks)
        self._rebuilt: dict[int, int] = {}
        self._told_to_cut = bool(link.job.get("cut_episodes"))

    def prepare(self) -> None:
        """Leaves every env in an episode, ready for its next action."""
        for index in range(len(self._banks)):
            self._prepare(index)
        self._told_to_cut = False

    def advance(self, policy: Policy) -> range:
        """Takes one step in every env, and returns those steps' numbers."""
        if self._chosen is None:
            self._chosen = policy(self._stacks.observations, self.step).astype(self._spec.actions.dtype)
        by_bank = self._chosen.reshape(len(self._banks), self._per_bank, *self._spec.actions.shape)
        for bank, actions in zip(self._banks, by_bank, strict=True):
            bank.request("step", 0, actions)
        outcomes = [each for index, actions in enumerate(by_bank) for each in self._outcomes(index, actions)]
        first, ended = self.step + 1, []
        self.step += len(outcomes)
        for env, (action, outcome) in enumerate(zip(self._chosen, outcomes, strict=True)):
            reward = min(max(outcome.reward, -1), 1) if self._config.env.clip_reward else outcome.reward
            self._store.add(action, reward, outcome.terminated, outcome.observation)
            if outcome.info:
                self._results.add_metrics({f"info/{key}": value for key, value in outcome.info.items()})
            self._stacks.push(env, outcome.observation)
            self._episodes[env].advance(action, outcome, self._config.env.max_rebuild_steps)
            if self._recorder:
                self._recorder.add(env, action, outcome)
            if outcome.done:
                ended.append((env, self._episodes[env]))
                self._end(env, outcome.carry)
        self._chosen = None
        if self._recorder:
            for env, episode in ended:
                self._recorder.end(env, self.step, episode)
        self._link.pulse.set_step(self.step)
        return range(first, self.step + 1)

    def recover(self, index: int, loss: Lost) -> None:
        """Replaces a bank. The next `prepare` rebuilds its episodes."""
        self._banks[index].replace(loss)
        self._up[index] = False
        self._link.pulse.set_rebuilt(0)

    def save(self) -> State:
        return {
            "step": self.step,
            "begun": self._begun,
            "episodes": [episode.save() for episode in self._episodes],
            "chosen": self._chosen,
            "inexact_reasons": self.inexact_reasons,
        }

    def load(self, state: State) -> None:
        self.step, self._begun, self._chosen = state["step"], state["begun"], state["chosen"]
        self._episodes = [Episode.load(episode) for episode in state["episodes"]]
        self.inexact_reasons = state["inexact_reasons"]
        self._link.pulse.set_step(self.step)

    def _outcomes(self, index: int, actions: np.ndarray) -> list[Outcome]:
        while True:
            try:
                return [Outcome(*outcome) for outcome in self._banks[index].result()]
            except Lost as loss:
                self.recover(index, loss)
            self._prepare(index)
            self._banks[index].request("step", 0, actions)

    def _prepare(self, index: int) -> None:
        bank, first = self._banks[index], index * self._per_bank
        while True:
            try:
                if not self._up[index]:
                    self._bring_up(bank, first)
                    self._up[index] = True
                for slot in range(self._per_bank):
                    if self._episodes[first + slot].seed is None:
                        self._begin(bank, slot, first + slot)
                return
            except Lost as loss:
                self.recover(index, loss)

    def _bring_up(self, bank: Bank, first: int) -> None:
        for slot, episode in enumerate(self._episodes[first : first + self._per_bank]):
            description = call(bank, "describe", slot)
            if Spec.model_validate(description["spec"]) != self._spec:
                raise EnvFault("The env's spaces are not those that the run was planned with.")
            if episode.carry is None:
                episode.carry = description["carry"]
        told_to_cut = self._link.take("cut_episodes") or self._told_to_cut
        for slot, episode in enumerate(self._episodes[first : first + self._per_bank]):
            if episode.seed is None:
                continue
            if told_to_cut and episode.length:
                self._cut(first + slot, "the env kept dying while it was played again")
            elif problem := self._rebuild(bank, slot, first + slot):
                self._cut(first + slot, problem)

    def _begin(self, bank: Bank, slot: int, env: int) -> None:
        seed = seeds.derive(self._config.seed, seeds.Stream.EPISODES, self._begun)
        observation = call(bank, "reset", slot, seed, self._episodes[env].carry)
        self._begun += 1
        self._episodes[env].begin(self._begun, seed, observation)
        if self._recorder:
            self._recorder.begin(env, self._episodes[env], observation)
        self._stacks.begin(env, observation)
        self._store.begin(env, observation)

    def _rebuild(self, bank: Bank, slot: int, env: int) -> str | None:
        """Plays an episode again from its seed. Returns why that did not bring it back, if it did not."""
        episode, limit = self._episodes[env], self._config.env.max_rebuild_steps
        if episode.actions is None or episode.length > limit:
            return f"its {episode.length:,} steps are more than env.max_rebuild_steps"
        self._rebuilt[env] = episode.length
        self._link.pulse.set_rebuilt(sum(self._rebuilt.values()), under_way=episode.length > 0)
        outcome = Outcome(call(bank, "reset", slot, episode.seed, episode.carry))
        self._stacks.begin(env, outcome.observation)
        if self._recorder:
            self._recorder.begin(env, episode, outcome.observation)
        digest, spec = outcome.digest(), self._spec.actions
        for action in np.frombuffer(bytes(episode.actions), spec.dtype).reshape(-1, 1, *spec.shape):
            self._link.check_stop()
            outcome = Outcome(*call(bank, "step", slot, action)[0])
            self._stacks.push(env, outcome.observation)
            if self._recorder:
                self._recorder.add(env, action[0], outcome)
            digest = outcome.digest(digest)
            if outcome.done:
                break
        self._link.pulse.set_rebuilt(sum(self._rebuilt.values()))
        return None if digest == episode.digest else "the same seed and actions did not give the same episode"

    def _cut(self, env: int, why: str) -> None:
        reason = f"At step {self.step:,} an episode could not be rebuilt and was cut short: {why}."
        self.inexact_reasons = self.inexact_reasons or [reason]
        self.cut_an_episode = True
        self._link.send("inexact", step=self.step, reason=reason)
        if self._recorder:
            self._recorder.abandon(env)
        self._end(env, self._episodes[env].carry)

    def _end(self, env: int, carry: object) -> None:
        if self._episodes[env].length:
            self._results.add_episode(self.step, self._episodes[env])
        self._episodes[env] = Episode(carry)
        if self._rebuilt.pop(env, None):
            self._link.pulse.set_rebuilt(sum(self._rebuilt.values()))
