"""The pool for vector envs whose episodes cannot be seeded one by one, so that a host comes back as a whole.

It is played again from the newest state that it gave, or, if it gives none, from its seeded reset.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from harness.config.schema import Config
from harness.envs.calls import Kind
from harness.envs.episodes import EndedEpisode
from harness.envs.lasting import carry
from harness.envs.outcomes import VectorStep
from harness.envs.pool import KEPT_DYING, NOT_THE_SAME, EnvPool, Step
from harness.envs.transport.clients import HostClient
from harness.errors import Refused
from harness.replay.observations import Observation
from harness.util import seeds
from harness.util.trees import State
from harness.util.units import MIB, show_bytes
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import PoolTask

STATE_EVERY_STEPS = 64
MAX_TAPE_BYTES = 16 * MIB  # of all hosts together
TOO_LONG = f"its actions pass env.max_rebuild_steps or {show_bytes(MAX_TAPE_BYTES)}"
NO_STATE = (
    "The vector env gives no state by get_state() and set_state(), so a restart plays it again from its "
    f"first reset. Once {TOO_LONG}, a restart cuts its episodes short."
)

Reply = tuple[VectorStep, State | None, State | None]  # as `VectorHost.step_all` gives it


@dataclass
class Tape:
    """What brings one host back: a place to start from, and the actions since then."""

    seed: int | None = None  # of its reset, and None until that has been done
    carry: Any = None  # the env's own state, as it was before that reset
    state: State | None = None  # a later place to start from
    actions: bytearray | None = field(default_factory=bytearray)  # since then, or None if they are too many
    steps: int = 0
    first_digest: int = 0  # of all that the host had given before that start
    digest: int = 0  # of all that the host has given


class VectorPool(EnvPool):
    """Steps vector envs, and brings each host's back as a whole from its tape."""

    def __init__(self, config: Config, clients: Sequence[HostClient], link: Link[PoolTask]) -> None:
        super().__init__(config, clients, link)
        self._tapes = [Tape() for _ in clients]
        self._returns = np.zeros(config.train.total_envs)
        self._lengths = np.zeros(config.train.total_envs, int)
        self._begun = 0
        self._moments = State()
        self._reached = State()  # how far the first host has come in any curriculum

    def truncate(self) -> None:
        for host, rows in enumerate(self._rows):
            if self._lengths[rows].any():
                self._cut(host, None)

    def call_envs(self, envs: Sequence[int], kind: Kind, name: str, *_: Any, **__: Any) -> list[Any]:
        raise Refused(f"The envs' {name} is out of reach inside a vector env. Set env.vector=false.")

    def fingerprint(self) -> int:
        return hash(tuple(tape.digest for tape in self._tapes))

    def statistics(self) -> State:
        return self._moments

    def lasting_state(self) -> Any:
        return {carry.LAYERS: [], carry.STATISTICS: self._moments} | self._reached

    def save(self) -> State:
        return {
            "begun": self._begun,
            "tapes": [vars(tape) | {"actions": _as(bytes, tape.actions)} for tape in self._tapes],
            "moments": self._moments,
            "reached": self._reached,
            "returns": self._returns,
            "lengths": self._lengths,
            "stacks": self._stacks.observations,
        }

    def load(self, state: State) -> None:
        self._tapes = [Tape(**each | {"actions": _as(bytearray, each["actions"])}) for each in state["tapes"]]
        self._begun = state["begun"]
        self._moments = state["moments"]
        self._stacks.observations = state["stacks"]
        self._reached = state["reached"]
        self._returns[:] = state["returns"]
        self._lengths[:] = state["lengths"]

    def _request_step(self, host: int, actions: np.ndarray) -> None:
        tape = self._tapes[host]
        is_full = tape.steps >= STATE_EVERY_STEPS or not self._has_room(tape, actions.size)
        wants_state = is_full or tape.state is None
        wants_reached = host == 0 and self._may_have_curriculum and tape.steps % STATE_EVERY_STEPS == 0
        self._clients[host].request("step_all", actions, wants_state, wants_reached)

    @cached_property
    def _may_have_curriculum(self) -> bool:
        return not self._config.env.is_preset

    def _receive_step(self, host: int, all_actions: np.ndarray) -> Reply:
        step, state, reached = self._clients[host].result()
        return VectorStep.of(step), state, reached

    def _advance(self, actions: np.ndarray, replies: list[Reply]) -> Step:
        for tape, rows, (step, state, reached) in zip(self._tapes, self._rows, replies, strict=True):
            self._record(tape, actions[rows], step, state)
            if reached is not None:
                self._reached = reached
        outcomes, idle, firsts, self._moments = VectorStep.joined([step for step, _, _ in replies])
        before = self._stacks.push_all(outcomes.observations)
        after = self._stacks.observations
        self._returns += outcomes.scores
        self._lengths += 1 if idle is None else ~idle
        done = (outcomes.terminated | outcomes.truncated).nonzero()[0]
        ended = self._end(done) if len(done) else []
        begun = None
        if firsts:
            self._stacks.detach()
            beginning = done if idle is None else idle.nonzero()[0]
            begun = self._begin(beginning, firsts)
        return Step(before, after, outcomes, ended, idle, begun)

    def _record(self, tape: Tape, actions: np.ndarray, step: VectorStep, state: State | None) -> None:
        if state:
            tape.state = state
            tape.actions = bytearray()
            tape.steps = 0
            tape.first_digest = tape.digest
        if tape.actions is not None:
            if state or self._has_room(tape, actions.size):
                tape.actions += actions.astype(self._tape_dtype).tobytes()
            else:
                tape.actions = None
                self.listener.inexact(NO_STATE)
        tape.steps += 1
        tape.digest = _step_digest(step, tape.digest)

    def _has_room(self, tape: Tape, numbers: int) -> bool:
        """Says whether a tape can take one more step, whose actions have so many numbers."""
        size = (tape.steps + 1) * numbers * self._tape_dtype.itemsize * len(self._tapes)
        return tape.steps < self._config.env.max_rebuild_steps and size <= MAX_TAPE_BYTES

    @cached_property
    def _tape_dtype(self) -> np.dtype:
        spec = self.spec.actions
        return np.min_scalar_type(max(spec.choices)) if spec.choices else np.dtype(spec.dtype)

    def _bring_up(self, host: int) -> None:
        self._make(host, 0)
        is_told_to_cut = self._is_told_to_cut()
        tape = self._tapes[host]
        if tape.seed is None:
            return
        problem = KEPT_DYING if is_told_to_cut and tape.steps else self._rebuild(host)
        if problem:
            self._cut(host, problem)
            known = tape.state["carry"] if tape.state else tape.carry
            self._tapes[host].carry = carry.with_statistics(known, self._moments)

    def _rebuild(self, host: int) -> str | None:
        """Plays a host's tape again. Returns why the host did not come back, if it did not."""
        tape = self._tapes[host]
        spec = self.spec.actions
        if tape.actions is None or tape.steps > self._config.env.max_rebuild_steps:
            return TOO_LONG
        self._link.heartbeat.set_rebuilt(tape.steps * self._per_host, under_way=tape.steps > 0)
        digest = tape.first_digest
        if tape.state:
            self._call(host, "restore", tape.state)
        else:
            seen, _ = self._call(host, "reset_all", tape.seed, tape.carry)
            digest = _digest(seen, digest)
        log = np.frombuffer(bytes(tape.actions), self._tape_dtype).reshape(-1, self._per_host, *spec.shape)
        for actions in log:
            self._link.check_stop()
            step, _, _ = self._call(host, "step_all", actions.astype(spec.dtype), False)
            digest = _step_digest(VectorStep.of(step), digest)
        self._link.heartbeat.set_rebuilt(0)
        return None if digest == tape.digest else NOT_THE_SAME

    def _begin_episodes(self, host: int) -> None:
        old = self._tapes[host]
        if old.seed is not None:
            return
        seed = seeds.derive(self._config.seed, seeds.Stream.EPISODES, self._begun)
        seen, lasting = self._call(host, "reset_all", seed, old.carry)
        self._tapes[host] = Tape(seed, lasting, first_digest=old.digest, digest=_digest(seen, old.digest))
        envs, numbers, seen = self._begin(self._slots + host * self._per_host, seen)
        self.listener.began(envs, numbers, seen, again=False)

    def _begin(self, envs: np.ndarray, seen: Observation) -> tuple[np.ndarray, range, Observation]:
        """Begins an episode in each of these envs. Returns the arguments of `Listener.began`."""
        self._stacks.begin(envs, seen)
        first_number = self._begun + 1
        self._begun += len(envs)
        return envs, range(first_number, self._begun + 1), seen

    def _end(self, envs: np.ndarray) -> list[EndedEpisode]:
        returns = self._returns[envs].tolist()
        lengths = self._lengths[envs].tolist()
        ended = list(map(EndedEpisode, envs.tolist(), returns, lengths))
        self._returns[envs] = 0.0
        self._lengths[envs] = 0
        return ended

    def _cut(self, host: int, problem: str | None) -> None:
        self._tapes[host] = Tape(digest=self._tapes[host].digest)
        self.is_ready = False
        for episode in self._end(self._slots + host * self._per_host):
            self.listener.cut(episode, problem)


def _step_digest(step: VectorStep, before: int) -> int:
    seen, *columns = step.outcomes[:4]
    digest = _digest(dict(enumerate(columns)), before)
    digest = _digest(seen, digest)
    return _digest(step.firsts, digest)


def _digest(arrays: dict[Any, Any], digest: int) -> int:
    for array in arrays.values():
        digest = xxh3_64_intdigest(array, digest)
    return digest


def _as(kind: type, actions: Any) -> Any:
    return None if actions is None else kind(actions)
