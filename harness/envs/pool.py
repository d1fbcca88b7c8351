"""Steps a batch of envs together as arrays, wherever they live.

A pool brings its envs back after a restart or a lost simulator, in one of two ways: see `episode_pool.py` and
`vector/pool.py`.

Its state changes only once a whole step has arrived, so it can be saved after any exception.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from harness.config.schema import Config
from harness.envs.calls import Kind
from harness.envs.episodes import EndedEpisode, Stacks
from harness.envs.outcomes import Outcomes
from harness.envs.spec import Spec
from harness.envs.transport.clients import HostClient, Lost, call
from harness.errors import EnvFault
from harness.replay.observations import Observation
from harness.util import streams
from harness.util.trees import State
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import PoolTask

NOT_THE_SAME = "the same seed and actions did not give the same episode"
KEPT_DYING = "the env kept dying while it was played again"
_CUT_EPISODES = messages.CutEpisodes()


class Step(NamedTuple):
    """One step of every env.

    Observations have the shape (envs, frame stack, ...), and are never written to again.
    """

    observations: Observation
    next_observations: Observation  # before any reset
    outcomes: Outcomes
    ended: list[EndedEpisode]
    idle: np.ndarray | None = None  # if envs spend a step on each reset: which of them did
    begun: tuple[np.ndarray, Sequence[int], Observation] | None = None  # in the step: as `Listener.began`


class Listener(Protocol):
    """Hears what happens to episodes outside `step`. Each array has a row for each of `envs`."""

    def began(self, envs: np.ndarray, numbers: Sequence[int], seen: Observation, *, again: bool) -> None: ...

    def played_again(self, envs: np.ndarray, actions: np.ndarray, outcomes: Outcomes) -> None: ...

    def cut(self, episode: EndedEpisode, problem: str | None) -> None: ...

    def skipped(self, seed: int, failure: str) -> None: ...

    def inexact(self, reason: str) -> None: ...

    def lost_state(self, losses: list[str]) -> None: ...


class EnvPool(ABC):
    """What the two kinds of pool share. Each client reaches one `EnvHost`, which has `train.envs` envs."""

    listener: Listener
    evaluation_client: HostClient | None = None  # if the evaluation env has a host of its own, for its server

    def __init__(self, config: Config, clients: Sequence[HostClient], link: Link[PoolTask]) -> None:
        self._config = config
        self._clients = clients
        self._link = link
        self._per_host = config.train.envs
        self._slots = np.arange(config.train.envs)
        self._rows = [
            slice(host * self._per_host, (host + 1) * self._per_host) for host in range(len(clients))
        ]
        self._up = [False] * len(clients)  # whether each host's envs are made and stand where they should
        self._told_to_cut = link.task.cut_episodes
        self.is_ready = False  # whether every env is in an episode
        self._is_sent = False
        self._wants_whole_infos = False
        self._finds_masks = link.task.probe and config.env.action_mask is None

    @cached_property
    def spec(self) -> Spec:
        """Returns the plan's spec, if there is one, so that an agent can be made while the envs start."""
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
        """Returns each env's frame stack. The pool must be prepared."""
        return self._stacks.observations

    def prepare(self) -> None:
        """Leaves every env in an episode, ready for its next action."""
        try:
            if not self.is_ready:
                self._stacks.detach()
                for host in range(len(self._clients)):
                    self._prepare(host)
                self._save_long_episodes()
                self._told_to_cut = False
                self.is_ready = True
        finally:
            streams.OWN.enter()

    def send(self, actions: np.ndarray) -> None:
        """Hands the actions of the next `step` to the hosts, and returns at once.

        Until that step, leave the actions as they are and call no env. `save` gives the state from before.
        """
        for host, rows in enumerate(self._rows):
            self._request_step(host, actions[rows])
        self._is_sent = True

    def step(self, actions: np.ndarray) -> Step:
        """Takes one step in every env. After an episode ends, a new one begins here or in `prepare`."""
        if not self._is_sent:
            self.send(actions)
        self._is_sent = False
        replies: list[Any] = []
        host = 0
        try:
            while host < len(self._rows):
                try:
                    replies.append(self._receive_step(host, actions))
                    host += 1
                except Lost as loss:
                    self.recover(host, loss)
                    self._stacks.detach()
                    self._prepare(host)
                    self._request_step(host, actions[self._rows[host]])
        finally:
            streams.OWN.enter()
        return self._advance(actions, replies)

    def call_first(self, method: str, *arguments: Any) -> Any:
        """Calls a host's method for the first env.

        After the first `prepare`, the method must leave that env's episode alone.
        """
        return self._call(0, method, 0, *arguments)

    def call_evaluation_env(self, method: str, *arguments: Any) -> Any:
        """Calls a host's method for the evaluation env, which is not stepped with the others.

        After Lost, call `recover_evaluation`.
        """
        if not self.evaluation_client:
            return self._call(0, method, self._per_host, *arguments)
        try:
            return call(self.evaluation_client, method, self._per_host, *arguments)
        finally:
            streams.OWN.enter()

    def recover_evaluation(self, loss: Lost) -> None:
        """Replaces the host of the evaluation env."""
        if self.evaluation_client:
            self.evaluation_client.replace(loss)
        else:
            self.recover(0, loss)

    def renew_first(self) -> None:
        """Makes the first env anew. A server that the harness has started is replaced with it."""
        if self._config.env.own_server:
            self.recover(0, Lost(is_meant=True))
        else:
            self.call_first("drop")
        self.call_first("describe")

    def send_whole_infos(self) -> None:
        """Makes each later step's `infos` hold all plain values, and not only those of env.info_keys."""
        if self._wants_whole_infos or self._config.env.vector:
            return
        self._wants_whole_infos = True
        for host in range(len(self._clients)):
            if not self._up[host]:
                continue
            try:
                for slot in self._slots.tolist():
                    self._call(host, "send_whole_info", slot)
            except Lost as loss:
                self.recover(host, loss)

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the first env's rewards for these goals, and its terminations if it names them."""
        waited = self._link.stop_must_wait
        self._link.stop_must_wait = True
        try:
            while True:
                try:
                    if not self._up[0]:
                        self.call_first("describe")
                    return self.call_first("judge_goals", achieved, desired)
                except Lost as loss:
                    self.recover(0, loss)
        finally:
            self._link.stop_must_wait = waited

    def recover(self, host: int, loss: Lost) -> None:
        """Replaces a host. The next `prepare` rebuilds its episodes."""
        self._clients[host].replace(loss)
        self._up[host] = False
        self.is_ready = False
        self._link.heartbeat.set_rebuilt(0)

    def close(self) -> None:
        """Closes every host. The work is already safe, so an env that fails to close fails nothing."""
        for client in filter(None, [*self._clients, self.evaluation_client]):
            with suppress(Exception):
                client.close()

    @abstractmethod
    def truncate(self) -> None:
        """Ends each episode that has taken a step."""

    @abstractmethod
    def call_envs(
        self,
        envs: Sequence[int],
        kind: Kind,
        name: str,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Calls a method of each of these envs, or gets or sets an attribute. A restart repeats it.

        For "set", the one argument is the value. A name that an env lacks raises AttributeError.
        """

    @abstractmethod
    def fingerprint(self) -> int:
        """Returns a hash of all that the envs have given so far."""

    @abstractmethod
    def statistics(self) -> State:
        """Returns what the first env's normalizers have learned."""

    @abstractmethod
    def lasting_state(self) -> Any:
        """Returns the state that outlives an episode, as the first env had it before its latest reset."""

    @abstractmethod
    def save(self) -> State: ...

    @abstractmethod
    def load(self, state: State) -> None: ...

    @abstractmethod
    def _bring_up(self, host: int) -> None:
        """Makes a new host's envs, and takes them to where they stood."""

    @abstractmethod
    def _begin_episodes(self, host: int) -> None:
        """Resets each of a host's envs that is in no episode."""

    def _save_long_episodes(self) -> None:  # noqa: B027
        """Saves and checks the states that are due, in a pool that does so between steps."""

    @abstractmethod
    def _request_step(self, host: int, actions: np.ndarray) -> None: ...

    @abstractmethod
    def _receive_step(self, host: int, all_actions: np.ndarray) -> Any: ...

    @abstractmethod
    def _advance(self, actions: np.ndarray, replies: list[Any]) -> Step:
        """Takes the replies of all hosts into the pool's state."""

    @cached_property
    def _stacks(self) -> Stacks:
        return Stacks(self.spec, self._config.train.total_envs, self._config.env.frame_stack)

    def _prepare(self, host: int) -> None:
        while True:
            try:
                if not self._up[host]:
                    self._bring_up(host)
                    self._up[host] = True
                return self._begin_episodes(host)
            except Lost as loss:
                self.recover(host, loss)

    def _make(self, host: int, slot: int) -> State:
        description = self._call(host, "describe", slot, host)
        if Spec.model_validate(description["spec"]) != self.spec:
            raise EnvFault("The env's spaces are not those that the run was planned with.")
        if self._wants_whole_infos:
            self._call(host, "send_whole_info", slot)
        return description

    def _is_told_to_cut(self) -> bool:
        return self._link.take(_CUT_EPISODES) or self._told_to_cut

    def _call(self, host: int, method: str, *arguments: Any) -> Any:
        try:
            if self._finds_masks and method == "describe":
                call(self._clients[host], "find_mask", *arguments)
            return call(self._clients[host], method, *arguments)
        finally:
            streams.OWN.enter()
