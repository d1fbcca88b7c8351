"""Keeps transitions on disk, each observation once. Frame stacks and n-step returns are built when read.

Envs step together, so transition `t` belongs to env `t % envs`, and is record `t` of two logs: the steps, and
what was seen after them. A third has each episode's first observation. `save` names a range of the logs and
copies none of it. Files are only appended to, repaired, cut back to a saved state, or released when too old.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from harness.replay.damage import Damage, Span, Spans, Unreadable
from harness.replay.frames import Frames
from harness.replay.layout import Layout, row_bytes
from harness.replay.observations import Observation, ObservationLog
from harness.replay.rows import ROW_SALT, Rows
from harness.replay.transitions import Kept, Reader
from harness.util import durable
from harness.util.trees import State

SCANNED_STEPS = 2**16
IDLE = -1  # in place of the episode, for a step that an env spent on its reset
MOST_PICKS = 200
NEXT_AGE = bytes([*range(1, 256), 255])  # a table for bytes.translate, which adds 1 up to 255
FAN_OUT = 8  # of the search for an episode's end
_PACK_STEP = struct.Struct("<qfB?").pack  # the fields of `Layout.step_dtype` before the action

T = TypeVar("T")
Segment = tuple[Rows | Frames, int]  # a log, and the number of one of its segments


@dataclass(frozen=True)
class Batch:
    """Transitions as arrays. In a store, each part of an observation is (batch, frame stack, ...)."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray  # the discounted sum of `n_steps` of them
    n_steps: np.ndarray  # fewer than asked for where the episode or the data ends
    terminated: np.ndarray  # false after a truncation, where the future still has a value
    next_observations: Any
    begins_episode: np.ndarray
    episodes: np.ndarray  # a number that the steps of one episode share
    columns: dict[str, np.ndarray]
    numbers: np.ndarray  # which transitions these are: others stand in for any that are lost or idle
    weights: np.ndarray | None = None  # of a sample: they undo the bias of its draw


@dataclass(frozen=True)
class Findings:
    """What a check of the store has found."""

    texts: list[str]  # one for each damaged file
    lost: int  # how many more transitions are gone for good


class Store:
    def __init__(self, folder: Path, layout: Layout, origin: int = 0) -> None:
        """Makes an empty store. `origin` is the number of the first transition that is added."""
        self.layout = layout
        self.lost = Spans()
        self._folder = folder
        self._origin = origin
        self.on_repaired: Callable[[Findings], None] = lambda _: None
        self.beat: Callable[[], None] = lambda: None
        # After a loss, what comes next must not lean on older observations.
        self.wants_beginnings = False
        self.has_idle = False
        per_segment = layout.per_segment(row_bytes(layout.step_dtype))
        self._steps = Rows(folder, "steps", layout.step_dtype, per_segment, layout.envs)
        self._seen = ObservationLog(folder, "", layout, layout.sizes)
        self._firsts = ObservationLog(folder, "first-", layout, layout.first_sizes)
        self._logs = {log.files.log: log for log in (self._steps, *self._seen.logs, *self._firsts.logs)}
        self._gone = {name: Spans() for name in self._logs}  # the records behind `lost`
        self._readers: dict[int, Reader] = {}  # by their n_step
        self._begun = 0  # how many episodes have begun
        self._episodes = np.zeros(layout.envs, np.int64)  # the number of each env's episode
        # The steps that each episode has taken, as two views of one buffer. Bytes count up faster than NumPy.
        self._age_bytes = bytearray(layout.envs)
        self._ages = np.frombuffer(self._age_bytes, np.uint8)

    @property
    def window(self) -> Span:
        """Returns the numbers of the transitions that can be read: the newest `capacity` of them."""
        end = self._origin + self._steps.count
        return max(0, end - self.layout.capacity), end

    def begin(self, env: int, observation: Observation) -> None:
        """Starts an episode. One that was still going in that env counts as truncated."""
        self.begin_many(np.array([env]), {name: np.asarray(part)[None] for name, part in observation.items()})

    def begin_many(self, envs: np.ndarray, observations: Observation) -> None:
        """Starts an episode in each of these envs. Each array has a row for each of them."""
        self._firsts.append(observations, len(envs))
        self._episodes[envs] = np.arange(self._begun, self._begun + len(envs))
        self._ages[envs] = 0
        self._begun += len(envs)

    def add(
        self,
        actions: Any,
        rewards: Any,
        terminated: Any,
        observations: Observation,
        columns: Sequence[Any] = (),
        idle: np.ndarray | None = None,
    ) -> None:
        """Adds one step of every env. Each array has a row for each env. `idle` rows are never read."""
        episodes = self._episodes
        if idle is not None:
            episodes = np.where(idle, IDLE, episodes)
            self.has_idle = True
        self._steps.append(len(self._ages), (episodes, rewards, self._ages, terminated, actions, *columns))
        self._seen.append(observations, len(self._ages))
        self._age_bytes[:] = self._age_bytes.translate(NEXT_AGE)
        self.wants_beginnings = False

    def add_alone(self, actions: list[bytes], rewards: list[float], seen: list[bytes]) -> None:
        """Does what `add` does for steps that end no episode, with one env and no frames or columns.

        Each action and each observation is given as the bytes of its record.
        """
        assert self._seen.vectors
        episode = self._episodes.item()
        age = self._age_bytes[0]
        steps = []
        for action, reward in zip(actions, rewards, strict=True):
            steps.append(_PACK_STEP(episode, reward, age, False) + action)
            age = NEXT_AGE[age]
        self._steps.append_packed(steps)
        self._seen.vectors.append_packed(seen)
        self._age_bytes[0] = age

    def read(self, numbers: np.ndarray, n_step: int, gamma: float) -> Batch:
        """Returns these transitions, with returns over `n_step` steps. It repairs any damage it meets."""
        numbers = numbers.astype(np.int64, casting="same_kind", copy=False)
        return self._repairing(self._read, numbers, n_step, gamma)

    def keep(self, count: int) -> Kept:
        """Returns room for so many single steps, which `fill` reads, in a store that has no frames."""
        return self._reader(1).keep(count)

    def fill(self, kept: Kept) -> bool:
        """Reads `kept.records`, which lie in the window. Returns False where only `read` can."""
        return not (self.lost.spans or self.has_idle or self._origin or kept.read())

    def steps_left(self, batch: Batch) -> np.ndarray:
        """Returns how many later steps of each transition's episode are stored."""
        return self._repairing(self._steps_left, batch.numbers, batch.episodes)

    def beginning(self) -> np.ndarray:
        """Returns the envs whose next step is an episode's first."""
        return np.flatnonzero(self._ages == 0)

    # The next three read what is stored as it is. They repair nothing, and raise Unreadable at any damage.

    def records(self, numbers: np.ndarray) -> np.ndarray:
        """Returns these transitions' records, of `Layout.step_dtype`."""
        return self._steps.read(numbers - self._origin)

    def seen_after(self, numbers: np.ndarray) -> Observation:
        """Returns the frame that each of these transitions led to."""
        return self._seen.read(numbers - self._origin)

    def seen_before(self, number: int) -> Observation:
        """Returns the frame on which one transition was taken, as a batch of one."""
        numbers = np.array([number])
        record = self.records(numbers)
        if record["age"][0] == 0:
            return self._firsts.read(record["episode"])
        return self.seen_after(numbers - len(self._ages))

    def save(self) -> State:
        """Puts all data safely on disk. `spans` says which records of each log this state needs."""
        for log in self._logs.values():
            log.flush()
        self._repair([(log, segment) for log, segment in self.segments() if not log.files.is_whole(segment)])
        self._forget_old()
        self.sync()
        logs = self._logs.items()
        return {
            "layout": self.layout.model_dump(),
            "spans": {name: (log.files.first, log.count) for name, log in logs},
            "logs": {name: log.save() for name, log in logs},
            "episodes": (self._begun, self._episodes, self._ages, self.wants_beginnings),
            "origin": self._origin,
            "lost": self.lost.spans,
            "gone": {name: each.spans for name, each in self._gone.items()},
            "has_idle": self.has_idle,
        }

    @staticmethod
    def load(folder: Path, state: State) -> "Store":
        """Returns the store of a saved state. It looks at no file."""
        store = Store(folder, Layout.model_validate(state["layout"]), state["origin"])
        for name, log in store._logs.items():
            log.load(state["logs"][name])
        store._begun, store._episodes[:], store._ages[:], store.wants_beginnings = state["episodes"]
        store.lost = Spans(state["lost"])
        store.has_idle = state["has_idle"]
        store._gone = {name: Spans(spans) for name, spans in state["gone"].items()}
        return store

    def segments(self) -> list[Segment]:
        """Returns all segments that this state needs, with each index before its frames."""
        return [(log, segment) for log in self._logs.values() for segment in log.files.sizes]

    def check(self, segments: Iterable[Segment], near: int | None = None, *, repair: bool) -> Findings:
        """Reads these segments, or the part `near` one record, and notes what parity cannot restore."""
        texts = []
        lost_at_start = self.lost.count(self.window)
        for log, segment in segments:
            damages = self._drain(log.check(segment, near, repair=repair))
            if near is None and (repair or not damages):  # Parity can be held only against good lanes.
                damages += self._drain(log.files.check_parity(segment, repair=repair))
            lost_before = self.lost.count(self.window)
            self._note_losses(log, damages)
            has_lost_more = self.lost.count(self.window) > lost_before
            texts += [each.text for each in damages if has_lost_more or not each.lost]
        return Findings(list(dict.fromkeys(texts)), self.lost.count(self.window) - lost_at_start)

    def lose(self, transitions: Span) -> None:
        """Notes that these transitions are gone for good."""
        start, stop = transitions
        _, end = self.window
        self.lost.add((start, min(stop, end)))
        if stop > end:
            self.wants_beginnings = True

    def sync(self) -> None:
        durable.sync_files({path for log in self._logs.values() for path in log.files.take_unsynced()})
        durable.sync_folder(self._folder)

    def cut(self) -> None:
        """Deletes all that is newer than the loaded state. Call it before adding."""
        with durable.writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        self.close()
        for log in self._logs.values():
            log.files.cut()

    def release(self, spans: dict[str, Span]) -> None:
        """Deletes the files that are wholly older than a saved state's spans."""
        for name, log in self._logs.items():
            log.files.release(*spans[name])

    def close(self) -> None:
        for log in self._logs.values():
            log.close()

    def _note_losses(self, log: Rows | Frames, damages: list[Damage]) -> None:
        gone = self._gone[log.files.log]
        for records in Spans([each.lost for each in damages if each.lost]).spans:
            if gone.count(records) < records[1] - records[0]:
                gone.add(records)
                self.lose(self._transitions_in(log, records))

    def _repairing(self, read: Callable[..., T], *arguments: Any) -> T:
        """Calls `read` until it meets no damage, or meets the same bad record twice in a row."""
        last_met = None
        while True:
            try:
                return read(*arguments)
            except Unreadable as bad:
                if last_met == (bad.log, bad.record):
                    raise
                last_met = (bad.log, bad.record)
                log = self._logs[bad.log]
                segment = bad.record // log.files.per_segment
                near = bad.record if log.files.is_whole(segment) else None
                self._repair([(log, segment)], near)

    def _steps_left(self, numbers: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Searches for each episode's end.

        Strides grow until every row has passed it, and then shrink onto it.
        """
        left = np.zeros_like(numbers)
        stride = 1
        is_growing = True
        while stride:
            later = numbers[:, None] + (left[:, None] + stride * np.arange(1, FAN_OUT)) * len(self._ages)
            is_there = later < self.window[1]
            if self.lost.spans:
                is_there &= ~self.lost.has(later)
            steps = self._steps.read(later[is_there] - self._origin)
            is_there[is_there] = steps["episode"] == episodes[is_there.nonzero()[0]]
            taken = np.logical_and.accumulate(is_there, axis=1).sum(axis=1)
            left = left + stride * taken
            is_growing = is_growing and taken.max() == FAN_OUT - 1
            stride = stride * FAN_OUT if is_growing else stride // FAN_OUT
        return left

    def _read(self, numbers: np.ndarray, n_step: int, gamma: float) -> Batch:
        if self.lost.spans:
            numbers = self._intact(numbers)
        if self.has_idle:
            numbers = self._active(numbers)
        records = numbers
        lost = self.lost.spans
        if self._origin:
            records = numbers - self._origin
            lost = [(start - self._origin, stop - self._origin) for start, stop in lost]
        found = self._reader(n_step).read(records, lost)
        returns = found.rewards
        if n_step > 1:
            returns = (returns * gamma ** np.arange(n_step)).sum(axis=1).astype(np.float32)
        return Batch(
            found.observations,
            found.actions,
            returns,
            found.n_steps,
            found.terminated,
            found.next_observations,
            found.begins_episode,
            found.episodes,
            found.columns,
            numbers,
        )

    def _reader(self, n_step: int) -> Reader:
        if n_step not in self._readers:
            self._readers[n_step] = Reader(self.layout, self._steps, self._seen, self._firsts, n_step)
        return self._readers[n_step]

    def _intact(self, numbers: np.ndarray) -> np.ndarray:
        """Replaces each lost transition by one from the rest of the window."""
        first, end = self.window
        if self.lost.count(self.window) == end - first:
            raise Unreadable("steps", first)
        return self.lost.avoid(numbers, self.window)

    def _active(self, numbers: np.ndarray) -> np.ndarray:
        """Replaces each idle step by one from the window, evenly, and always by the same until that moves."""
        first, end = self.window
        numbers = numbers.copy()
        places = np.arange(len(numbers))
        picks = numbers.astype(np.uint64)
        for _ in range(MOST_PICKS):
            places = places[self._steps.read(numbers[places] - self._origin)["episode"] == IDLE]
            if not len(places):
                return numbers
            picks[places] = (picks[places] + np.uint64(1)) * ROW_SALT
            others = first + (picks[places] >> np.uint64(24)).astype(np.int64) % (end - first)
            numbers[places] = self._intact(others) if self.lost.spans else others
        raise Unreadable("steps", first)

    def _repair(self, segments: list[Segment], near: int | None = None) -> None:
        found = self.check(segments, near, repair=True)
        if found.texts:
            self.on_repaired(found)

    def _drain(self, checks: Iterable[Damage | None]) -> list[Damage]:
        """Runs a check to its end, with a sign of life for each piece, and returns the damage."""
        found = []
        for damage in checks:
            self.beat()
            if damage:
                found.append(damage)
        return found

    def _transitions_in(self, log: Rows | Frames, records: Span) -> Span:
        """Returns all transitions that may need these records."""
        reach = self.layout.frame_stack * len(self._ages)
        if log in self._seen.logs:
            start, stop = self._seen.observations_in(log, records)
            records = start, stop + reach
        elif log in self._firsts.logs:
            records = self._early_steps(self._firsts.observations_in(log, records))
        return self._origin + records[0], self._origin + records[1]

    def _early_steps(self, episodes: Span) -> Span:
        """Returns the span of the steps whose stacks have the first frame of one of these episodes."""

        def are_early(numbers: np.ndarray, ages: np.ndarray) -> np.ndarray:
            return (episodes[0] <= numbers) & (numbers < episodes[1]) & (ages < self.layout.frame_stack)

        end = self._steps.count
        found = [end, end] if are_early(self._episodes, self._ages).any() else []
        for start in range(self._steps.files.first, end, SCANNED_STEPS):
            numbers = np.arange(start, min(end, start + SCANNED_STEPS))
            steps, bad = self._steps.peek(numbers)
            early = numbers[are_early(steps["episode"], steps["age"]) & ~bad]
            found += [*early[:1].tolist(), *early[-1:].tolist()]
        return (min(found), max(found) + 1) if found else (0, 0)

    def _forget_old(self) -> None:
        self.lost = Spans(self.lost.within(self.window))
        envs = len(self._ages)
        first_row = (self.window[0] - self._origin) // envs - self.layout.frame_stack
        first = first_row * envs
        if first >= 0:
            # An episode that had begun by then has its first frame in no stack of the window.
            steps, bad = self._steps.peek(np.arange(first, first + envs))
            self._firsts.forget(int(steps["episode"][~bad].max(initial=-1)) + 1)
            self._seen.forget(first)
            self._steps.forget(first)
