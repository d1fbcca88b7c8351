"""Holds what a step gives, for one env and for many as arrays, and hashes it.

All of this runs at every step, so a loop over the envs is a `map`, which runs in C.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from harness.replay.observations import Observation

_PACK = struct.Struct("<d??").pack
_NO_STEP = xxh3_64_intdigest(_PACK(0.0, False, False), 0)
MAX_COPIED_ROW_BYTES = 1024

Numbers = dict[str, tuple[np.ndarray, np.ndarray]]  # for each key of `info`: values, and which envs gave one


class Outcome(NamedTuple):
    """What one step of one env gives."""

    observation: Observation
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    carry: Any = None  # at an episode's end, the env's state that outlives it
    info: dict[str, float] | None = None  # the keys that the config asks for
    failure: str | None = None  # what the env raised, under env.skip_failing_episodes
    own_reward: float | None = None  # from under the wrappers, if they may have changed it
    whole_info: dict[str, Any] | None = None  # if the pool has asked for it

    @property
    def score(self) -> float:
        """Returns what this step adds to the episode's reported return."""
        return self.reward if self.own_reward is None else self.own_reward

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def digest(self, before: int = 0) -> int:
        return digest(self.observation, self.reward, self.terminated, self.truncated, before)


class Outcomes(NamedTuple):
    """What one step of many envs gives.

    Each array has a row for each env. `carries` and `failures` have only the rows that they concern.
    """

    observations: Observation
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    numbers: Numbers
    carries: dict[int, Any]
    failures: dict[int, str]
    own_rewards: np.ndarray | None = None
    whole_infos: list[dict[str, Any]] | None = None

    @property
    def scores(self) -> np.ndarray:
        return self.rewards if self.own_rewards is None else self.own_rewards

    @staticmethod
    def of(outcomes: Sequence[Outcome]) -> "Outcomes":
        observations, rewards, terminated, truncated, *_ = zip(*outcomes, strict=True)
        batch = Outcomes(
            stacked(observations), np.array(rewards), np.array(terminated), np.array(truncated), {}, {}, {}
        )
        if any(each.own_reward is not None for each in outcomes):
            batch = batch._replace(own_rewards=np.array([each.score for each in outcomes]))
        if any(each.whole_info is not None for each in outcomes):
            batch = batch._replace(whole_infos=[each.whole_info or {} for each in outcomes])
        for row, outcome in enumerate(outcomes):
            batch._note(row, outcome)
        return batch

    @staticmethod
    def of_one(outcome: Outcome) -> "Outcomes":
        """Returns what `of` would for one outcome, in half the time. It takes over the observation."""
        observation, reward, terminated, truncated, carry, info, failure, own_reward, whole_info = outcome
        for name, part in observation.items():
            observation[name] = part[None]
        rewards = np.array([reward])
        flags = np.array([terminated, truncated])
        own_rewards = None if own_reward is None else np.array([own_reward])
        whole_infos = None if whole_info is None else [whole_info]
        batch = Outcomes(observation, rewards, flags[:1], flags[1:], {}, {}, {}, own_rewards, whole_infos)
        if info or failure or carry is not None:
            batch._note(0, outcome)
        return batch

    @staticmethod
    def joined(batches: Sequence["Outcomes"]) -> "Outcomes":
        """Returns one batch with the rows of all these, which have the same size."""
        if len(batches) == 1:
            return batches[0]
        size = len(batches[0].rewards)
        observations, *columns = list(zip(*batches, strict=True))[:4]
        rewards, terminated, truncated = map(np.concatenate, columns)
        whole = Outcomes(concatenated(observations), rewards, terminated, truncated, {}, {}, {})
        if any(batch.own_rewards is not None for batch in batches):
            whole = whole._replace(own_rewards=np.concatenate([batch.scores for batch in batches]))
        if any(batch.whole_infos for batch in batches):
            infos = [info for batch in batches for info in batch.infos()]
            whole = whole._replace(whole_infos=infos)
        for place, batch in enumerate(batches):
            start = place * size
            for key, own in batch.numbers.items():
                for column, part in zip(whole._columns(key), own, strict=True):
                    column[start : start + size] = part
            whole.carries.update({start + row: each for row, each in batch.carries.items()})
            whole.failures.update({start + row: each for row, each in batch.failures.items()})
        return whole

    def row(self, row: int) -> Outcome:
        return Outcome(
            {name: part[row, ...] for name, part in self.observations.items()},
            float(self.rewards[row]),
            bool(self.terminated[row]),
            bool(self.truncated[row]),
            own_reward=float(self.scores[row]),
        )

    def put(self, row: int, outcome: Outcome) -> None:
        """Replaces a row that has failed."""
        for name, part in self.observations.items():
            part[row] = outcome.observation[name]
        self.rewards[row] = outcome.reward
        self.terminated[row] = outcome.terminated
        self.truncated[row] = outcome.truncated
        self.scores[row] = outcome.reward if self.own_rewards is None else outcome.score
        if self.whole_infos:
            self.whole_infos[row] = outcome.whole_info or {}
        del self.failures[row]
        self._note(row, outcome)

    def infos(self) -> list[dict[str, Any]]:
        """Returns an `info` dict for each env."""
        if self.whole_infos:
            return self.whole_infos
        if not self.numbers:
            count = len(self.rewards)
            return [{}] if count == 1 else list(map(dict.copy, repeat({}, count)))
        values, given = (np.array(each).T.tolist() for each in zip(*self.numbers.values(), strict=True))
        pairs = map(zip, repeat(self.numbers), values)  # for each env, every key with its value
        return list(map(dict, map(compress, pairs, given)))

    def digests(self, before: Iterable[int]) -> list[int]:
        """Returns the `digest` of each row."""
        heads = map(_PACK, self.rewards.tolist(), self.terminated.tolist(), self.truncated.tolist())
        return _digests(self.observations, map(xxh3_64_intdigest, heads, before))

    def _note(self, row: int, outcome: Outcome) -> None:
        for key, number in (outcome.info or {}).items():
            values, given = self._columns(key)
            values[row] = number
            given[row] = True
        if outcome.carry is not None:
            self.carries[row] = outcome.carry
        if outcome.failure:
            self.failures[row] = outcome.failure

    def _columns(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        if key not in self.numbers:
            self.numbers[key] = np.zeros(len(self.rewards)), np.zeros(len(self.rewards), bool)
        return self.numbers[key]


@dataclass(slots=True)
class Stretch:
    """Steps within one episode of an env whose observation is one array: what is asked for, and what came."""

    explore: Callable[[Observation, int], np.ndarray]  # It gives checked actions, and keeps no observation.
    beat: Callable[[int], None]  # It is told the run's step before each step of the env.
    steps: range  # of the run, at which an action may be taken
    until_s: float  # by the monotonic clock, after which no further action is chosen
    actions: np.ndarray | None  # chosen, and not yet among those `taken`

    taken: list[bytes] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    seen: list[bytes] = field(default_factory=list)


class VectorStep(NamedTuple):
    """One step of envs that reset themselves."""

    outcomes: Outcomes  # with an episode's last observation, where one has ended
    idle: np.ndarray | None  # if envs spend a step on each reset: which of them did
    firsts: Observation  # of new episodes, if any: for each idle env, or else for each whose episode ended
    moments: dict[str, np.ndarray]  # what its normalizers have learned

    @staticmethod
    def of(reply: Any) -> "VectorStep":
        """Returns a host's reply as a step. Over a wire, it comes as plain tuples."""
        if type(reply) is VectorStep:
            return reply
        return VectorStep(Outcomes(*reply[0]), *reply[1:])

    @staticmethod
    def joined(steps: Sequence["VectorStep"]) -> "VectorStep":
        if len(steps) == 1:
            return steps[0]
        outcomes, idle, firsts, moments = zip(*steps, strict=True)
        firsts_given = list(filter(None, firsts))
        return VectorStep(
            Outcomes.joined(outcomes),
            None if idle[0] is None else np.concatenate(idle),
            concatenated(firsts_given) if firsts_given else {},
            moments[0],
        )


def stacked(observations: Sequence[Observation]) -> Observation:
    return {name: np.array([each[name] for each in observations]) for name in observations[0]}


def concatenated(batches: Sequence[Observation]) -> Observation:
    return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}


def digest(observation: Observation, reward: float, terminated: bool, truncated: bool, before: int) -> int:
    """Adds a step to an episode's running hash, which tells whether playing it again gave the same."""
    running = xxh3_64_intdigest(_PACK(reward, terminated, truncated), before)
    for part in observation.values():
        if part.nbytes > MAX_COPIED_ROW_BYTES:  # A picture is hashed where it lies.
            running = xxh3_64_intdigest(np.ascontiguousarray(part).data, running)
        else:
            running = xxh3_64_intdigest(part.tobytes(), running)
    return running


def stretch_digest(stretch: Stretch, running: int) -> int:
    """Adds each step of a stretch to a running hash, as `digest` would."""
    for seen, reward in zip(stretch.seen, stretch.rewards, strict=True):
        running = xxh3_64_intdigest(seen, xxh3_64_intdigest(_PACK(reward, False, False), running))
    return running


def first_digests(observations: Observation) -> list[int]:
    """Returns the digests of episodes that have just begun with these observations."""
    return _digests(observations, repeat(_NO_STEP))


def rows_of(array: np.ndarray) -> Iterable[Any]:
    """Returns the bytes of each row. Small rows are copied, which is faster than making a view of each."""
    size = array.nbytes // len(array)
    if size > MAX_COPIED_ROW_BYTES:
        return array
    return _splitter(size, len(array))(array.tobytes())


def _digests(observations: Observation, digests: Iterable[int]) -> list[int]:
    for part in observations.values():
        digests = map(xxh3_64_intdigest, rows_of(part), digests)
    return list(digests)


@lru_cache(32)
def _splitter(size: int, count: int) -> Any:
    return struct.Struct(f"{size}s" * count).unpack
