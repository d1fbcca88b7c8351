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
from harness.envs.clients import HostClient, Lost, call
from harness.envs.episodes import Episode, Outcome, Stacks
from harness.envs.spec import Spec
from harness.errors import EnvFault
from harness.replay.observations import Observation
from harness.trees import State
from harness.worker import messages
from harness.worker.link import Link

# Three short episodes: one seed, another, and the first again. The one between moves any lasting state.
REPEAT_SEEDS, REPEAT_STEPS = (1, 2, 1), 40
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


class EnvPool:
    listener: Listener

    def __init__(self, config: Config, clients: Sequence[HostClient], link: Link) -> None:
        self._config, self._clients, self._link = config, clients, link
        self._per_host = config.train.envs
        self._episodes = [Episode() for _ in range(config.train.total_envs)]
        self._begun = 0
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
                self._end(env, outcome.carry)
        return Step(before, self._stacks.observations, outcomes, ended)

    def truncate(self) -> None:
        """Ends each episode that has taken a step."""
        for env, episode in enumerate(self._episodes):
            if episode.length:
                self._cut(env, None)

    def call_spare(self, method: str, *arguments: Any) -> Any:
        """On one more env, which is not stepped with the others. After Lost, call `recover(0, loss)`."""
        return self._call(0, method, self._per_host, *arguments)

    def recover(self, host: int, loss: Lost) -> None:
        """Replaces a host. The next `prepare` rebuilds its episodes."""
        self._clients[host].replace(loss)
        self._up[host] = self.is_ready = False
        self._link.heartbeat.set_rebuilt(0)

    def repeats_itself(self) -> bool:
        """Whether one seed gives one episode. Ask before the first `prepare`."""
        while True:
            try:
                first, _, again = (self._play_at_random(seed) for seed in REPEAT_SEEDS)
            except Lost as loss:
                self.recover(0, loss)
                self._call(0, "describe", 0)
            else:
                return first == again

    def save(self) -> State:
        return {"begun": self._begun, "episodes": [episode.save() for episode in self._episodes]}

    def load(self, state: State) -> None:
        self._begun, self._episodes = state["begun"], list(map(Episode.load, state["episodes"]))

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
                return found if type(found[0]) is Outcome else [Outcome(*each) for each in found]
            except Lost as loss:
                self.recover(host, loss)
            self._stacks.detach()
            self._prepare(host)
            self._clients[host].request("step", 0, actions)

    def _prepare(self, host: int) -> None:
        envs = range(host * self._per_host, (host + 1) * self._per_host)
        while True:
            try:
                if not self._up[host]:
                    self._bring_up(host, envs)
                    self._up[host] = True
                for slot, env in enumerate(envs):
                    if self._episodes[env].seed is None:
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
        self._stacks.begin(env, outcome.observation)
        self.listener.began(env, episode, outcome.observation, again=True)
        digest, spec = outcome.digest(), self.spec.actions
        for action in np.frombuffer(bytes(episode.actions), spec.dtype).reshape(-1, 1, *spec.shape):
            self._link.check_stop()
            outcome = Outcome(*self._call(host, "step", slot, action)[0])
            self._stacks.push(env, outcome.observation)
            self.listener.played_again(env, action[0], outcome)
            digest = outcome.digest(digest)
            if outcome.done:
                break
        self._link.heartbeat.set_rebuilt(sum(self._rebuilt.values()))
        return None if digest == episode.digest else "the same seed and actions did not give the same episode"

    def _cut(self, env: int, problem: str | None) -> None:
        self.listener.cut(env, self._episodes[env], problem)
        self._end(env, self._episodes[env].carry)

    def _end(self, env: int, carry: object) -> None:
        self._episodes[env], self.is_ready = Episode(carry), False
        if self._rebuilt.pop(env, None):
            self._link.heartbeat.set_rebuilt(sum(self._rebuilt.values()))

    def _play_at_random(self, seed: int) -> int:
        rng = np.random.default_rng(seed)
        digest = Outcome(self._call(0, "reset", 0, seed, self.description["carry"])).digest()
        for _ in range(REPEAT_STEPS):
            outcome = Outcome(*self._call(0, "step", 0, self.spec.actions.draw(1, rng))[0])
            digest = outcome.digest(digest)
            if outcome.done:
                break
        return digest
