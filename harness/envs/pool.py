"""A batch of envs that step together as arrays, wherever they live. It brings their episodes back after a
restart or a lost simulator, by playing them again from their seeds.

Its state changes only once a whole step has arrived, so it can be saved after any exception.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from harness import seeds, streams
from harness.config.schema import Config
from harness.envs import carry
from harness.envs.clients import HostClient, Lost, call
from harness.envs.episodes import Episode, Outcome, Stacks
from harness.envs.spec import Spec
from harness.errors import EnvFault
from harness.replay.observations import Observation
from harness.trees import State
from harness.worker import messages
from harness.worker.link import Link

MOST_SKIPS_IN_A_ROW = 20  # besides one for each env
NOT_THE_SAME = "the same seed and actions did not give the same episode"
_CUT_EPISODES = messages.CutEpisodes()


class Step(NamedTuple):
    """Observations have the shape (envs, frame stack, ...), and are never written to again."""

    observations: Observation
    next_observations: Observation  # before any reset
    outcomes: list[Outcome]
    ended: list[tuple[int, Episode]]  # with their envs


class Listener(Protocol):
    """Hears what happens to an episode outside `step`."""

    def began(self, env: int, episode: Episode, observation: Observation, *, again: bool) -> None: ...

    def played_again(self, env: int, action: np.ndarray, outcome: Outcome) -> None: ...

    def cut(self, env: int, episode: Episode, problem: str | None) -> None: ...

    def skipped(self, seed: int, failure: str) -> None: ...


class EnvPool:
    listener: Listener

    def __init__(self, config: Config, clients: Sequence[HostClient], link: Link) -> None:
        self._config, self._clients, self._link = config, clients, link
        self._per_host = config.train.envs
        self._episodes = [Episode() for _ in range(config.train.total_envs)]
        self._begun = self._past = self._skips_in_a_row = 0
        self._up = [False] * len(clients)
        self._rebuilt: dict[int, int] = {}
        self._told_to_cut = link.task.cut_episodes
        self.is_ready = False

    @cached_property
    def spec(self) -> Spec:
        """The plan's, if there is one, so that an agent can be made while the envs start."""
        return Spec.model_validate(self._link.task.spec or self.description["spec"])

    @cached_property
    def description(self) -> State:
        while True:
            try:
                return self._call(0, "describe", 0)
            except Lost as loss:
                self.recover(0, loss)

    @property
    def observations(self) -> Observation:
        """Where each episode stands, once the pool is prepared."""
        return self._stacks.observations

    def prepare(self) -> None:
        """Leaves every env in an episode, ready for its next action."""
        try:
            if not self.is_ready:
                self._stacks.detach()
                for host in range(len(self._clients)):
                    self._prepare(host)
                self._told_to_cut, self.is_ready = False, True
        finally:
            streams.OWN.enter()

    def step(self, actions: np.ndarray) -> Step:
        """One step in every env. An episode that ends is followed by a new one at the next `prepare`."""
        by_host = [actions[at : at + self._per_host] for at in range(0, len(actions), self._per_host)]
        outcomes: list[Outcome] = []
        for client, own in zip(self._clients, by_host, strict=True):
            client.request("step", 0, own)
        try:
            for host, own in enumerate(by_host):
                outcomes += self._outcomes(host, own)
        finally:
            streams.OWN.enter()
        before, ended = self._stacks.push_all([outcome.observation for outcome in outcomes]), []
        content, size, limit = (
            actions.tobytes(),
            actions.nbytes // len(actions),
            self._config.env.max_rebuild_steps,
        )
        for env, outcome in enumerate(outcomes):
            self._episodes[env].advance(content[env * size : (env + 1) * size], outcome, limit)
            if outcome.terminated or outcome.truncated:
                ended.append((env, self._episodes[env]))
                self._count_end(self._episodes[env].seed, outcome.failure)
                self._end(env, outcome.carry)
        return Step(before, self._stacks.observations, outcomes, ended)

    def truncate(self) -> None:
        """Ends each episode that has taken a step."""
        for env, episode in enumerate(self._episodes):
            if episode.length:
                self._cut(env, None)

    def call_first(self, method: str, *arguments: Any) -> Any:
        """On the first env, before the first `prepare` or without touching its episode."""
        return self._call(0, method, 0, *arguments)

    def call_spare(self, method: str, *arguments: Any) -> Any:
        """On one more env, which is not stepped with the others. After Lost, call `recover(0, loss)`."""
        return self._call(0, method, self._per_host, *arguments)

    def recover(self, host: int, loss: Lost) -> None:
        """Replaces a host. The next `prepare` rebuilds its episodes."""
        self._clients[host].replace(loss)
        self._up[host] = self.is_ready = False
        self._link.heartbeat.set_rebuilt(0)

    def fingerprint(self) -> int:
        """Of all that the envs have given so far. An episode counts from its first step."""
        return hash((self._past, *(episode.digest for episode in self._episodes if episode.length)))

    def statistics(self) -> State:
        return carry.statistics(self._episodes[0].carry)

    def save(self) -> State:
        episodes = [episode.save() for episode in self._episodes]
        return {"begun": self._begun, "past": self._past, "episodes": episodes}

    def load(self, state: State) -> None:
        self._begun, self._episodes = state["begun"], list(map(Episode.load, state["episodes"]))
        self._past = state.get("past", 0)

    def close(self) -> None:
        """The work is already safe, so an env that fails to close fails nothing."""
        for client in self._clients:
            with suppress(Exception):
                client.close()

    @cached_property
    def _stacks(self) -> Stacks:
        return Stacks(self.spec, len(self._episodes), self._config.env.frame_stack)

    def _call(self, host: int, method: str, *arguments: Any) -> Any:
        try:
            return call(self._clients[host], method, *arguments)
        finally:
            streams.OWN.enter()

    def _outcomes(self, host: int, actions: np.ndarray) -> list[Outcome]:
        while True:
            try:
                found = self._clients[host].result()  # Over a wire, they are plain tuples.
                found = found if type(found[0]) is Outcome else [Outcome(*each) for each in found]
                for slot, outcome in enumerate(found) if self._config.env.skip_failing_episodes else ():
                    if outcome.failure:
                        found[slot] = self._try_again(host, slot, actions[slot, None], outcome.failure)
                return found
            except Lost as loss:
                self.recover(host, loss)
            self._stacks.detach()
            self._prepare(host)
            self._clients[host].request("step", 0, actions)

    def _try_again(self, host: int, slot: int, action: np.ndarray, failure: str) -> Outcome:
        """In a new env, so that only what always fails is skipped. That step is a truncation."""
        self._stacks.detach()
        env, before = host * self._per_host + slot, self._stacks.observations
        self._stacks.detach()
        is_back = not self._rebuild(host, slot, env)
        if is_back and not (outcome := Outcome(*self._call(host, "step", slot, action)[0])).failure:
            return outcome
        self._require_few_skips(failure)
        self._stacks.observations = before
        last = {name: stacks[env, -1].copy() for name, stacks in before.items()}
        return Outcome(last, 0.0, False, True, self._episodes[env].carry, {}, failure)

    def _require_few_skips(self, failure: str) -> None:
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW + len(self._episodes):
            raise EnvFault(
                f"The env failed in {self._skips_in_a_row} episodes in a row, so no more "
                f"are skipped: {failure}"
            )

    def _count_end(self, seed: int | None, failure: str | None) -> None:
        self._skips_in_a_row = self._skips_in_a_row + 1 if failure else 0
        if failure:
            self.listener.skipped(seed or 0, failure)

    def _prepare(self, host: int) -> None:
        envs = range(host * self._per_host, (host + 1) * self._per_host)
        while True:
            try:
                if not self._up[host]:
                    self._bring_up(host, envs)
                    self._up[host] = True
                for slot, env in enumerate(envs):
                    while self._episodes[env].seed is None:
                        self._begin(host, slot, env)
                return
            except Lost as loss:
                self.recover(host, loss)

    def _bring_up(self, host: int, envs: range) -> None:
        for slot, env in enumerate(envs):
            description = self._call(host, "describe", slot)
            if Spec.model_validate(description["spec"]) != self.spec:
                raise EnvFault("The env's spaces are not those that the run was planned with.")
            if self._episodes[env].carry is None:
                self._episodes[env].carry = description["carry"]
        told_to_cut = self._link.take(_CUT_EPISODES) or self._told_to_cut
        for slot, env in enumerate(envs):
            if self._episodes[env].seed is None:
                continue
            if told_to_cut and self._episodes[env].length:
                self._cut(env, "the env kept dying while it was played again")
            elif problem := self._rebuild(host, slot, env):
                self._cut(env, problem)

    def _begin(self, host: int, slot: int, env: int) -> None:
        seed, episode = (
            seeds.derive(self._config.seed, seeds.Stream.EPISODES, self._begun),
            self._episodes[env],
        )
        observation = self._call(host, "reset", slot, seed, episode.carry)
        if isinstance(observation, str):
            observation = self._call(host, "reset", slot, seed, episode.carry)
        if isinstance(observation, str):
            self._require_few_skips(observation)
            self._count_end(seed, observation)
            self._begun += 1
            return
        self._begun += 1
        episode.begin(self._begun, seed, observation)
        self._stacks.begin(env, observation)
        self.listener.began(env, episode, observation, again=False)

    def _rebuild(self, host: int, slot: int, env: int) -> str | None:
        """Plays an episode again from its seed. Returns why that did not bring it back, if it did not."""
        episode, limit = self._episodes[env], self._config.env.max_rebuild_steps
        if episode.actions is None or episode.length > limit:
            return f"its {episode.length:,} steps are more than env.max_rebuild_steps"
        self._rebuilt[env] = episode.length
        self._link.heartbeat.set_rebuilt(sum(self._rebuilt.values()), under_way=episode.length > 0)
        outcome = Outcome(self._call(host, "reset", slot, episode.seed, episode.carry))
        if isinstance(outcome.observation, str):
            self._link.heartbeat.set_rebuilt(sum(self._rebuilt.values()))
            return f"its reset failed with {outcome.observation}"
        self._stacks.begin(env, outcome.observation)
        self.listener.began(env, episode, outcome.observation, again=True)
        digest, spec = outcome.digest(), self.spec.actions
        for action in np.frombuffer(bytes(episode.actions), spec.dtype).reshape(-1, 1, *spec.shape):
            self._link.check_stop()
            outcome = Outcome(*self._call(host, "step", slot, action)[0])
            if outcome.failure:
                break
            self._stacks.push(env, outcome.observation)
            self.listener.played_again(env, action[0], outcome)
            digest = outcome.digest(digest)
            if outcome.done:
                break
        self._link.heartbeat.set_rebuilt(sum(self._rebuilt.values()))
        return None if digest == episode.digest else NOT_THE_SAME

    def _cut(self, env: int, problem: str | None) -> None:
        self.listener.cut(env, self._episodes[env], problem)
        self._end(env, self._episodes[env].carry)

    def _end(self, env: int, lasting: object) -> None:
        self._past = hash((self._past, self._episodes[env].digest))
        self._episodes[env], self.is_ready = Episode(lasting), False
        if self._rebuilt.pop(env, None):
            self._link.heartbeat.set_rebuilt(sum(self._rebuilt.values()))
