"""Transitions on disk, each observation once. Frame stacks and n-step returns are built when read.

Envs step together, so transition `t` belongs to env `t % envs`, and is record `t` of two logs: the steps, and
what was seen after them. A third has each episode's first observation. `save` names a range of the logs and
copies none of it. Files are only appended to, mended, cut back to a saved state, or released when too old.
"""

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
from harness.util import durable
from harness.util.trees import State

SCANNED_STEPS = 2**16
IDLE = -1  # in place of the episode, for a step that an env spent on its reset
MOST_PICKS = 200
NEXT_AGE = bytes([*range(1, 256), 255])
FAN_OUT = 8  # of the search for an episode's end

T = TypeVar("T")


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
    texts: list[str]  # one for each damaged file
    lost: int  # how many more transitions are gone for good


class Store:
    def __init__(self, folder: Path, layout: Layout, origin: int = 0) -> None:
        """`origin` is the number of the first transition that is added."""
        self.layout, self.lost, self._folder, self._origin = layout, Spans(), folder, origin
        self.on_mended: Callable[[Findings], None] = lambda _: None
        self.beat: Callable[[], None] = lambda: None
        # After a loss, what comes next must not lean on older observations.
        self.wants_beginnings = self.has_idle = False
        per_segment = layout.per_segment(row_bytes(layout.step_dtype))
        self._steps = Rows(folder, "steps", layout.step_dtype, per_segment, layout.envs)
        self._seen = ObservationLog(folder, "", layout, layout.sizes)
        self._firsts = ObservationLog(folder, "first-", layout, layout.first_sizes)
        self._logs = {log.files.log: log for log in (self._steps, *self._seen.logs, *self._firsts.logs)}
        self._gone = {name: Spans() for name in self._logs}  # the records behind `lost`
        self._begun, self._episodes = 0, np.zeros(layout.envs, np.int64)
        self._age_bytes = bytearray(layout.envs)
        self._ages = np.frombuffer(self._age_bytes, np.uint8)

    @property
    def window(self) -> Span:
        """The numbers of the transitions that can be read: the newest `capacity` of them."""
        end = self._origin + self._steps.count
        return max(0, end - self.layout.capacity), end

    def begin(self, env: int, observation: Observation) -> None:
        """Starts an episode. One that was still going in that env counts as truncated."""
        self.begin_many(np.array([env]), {name: np.asarray(part)[None] for name, part in observation.items()})

    def begin_many(self, envs: np.ndarray, observations: Observation) -> None:
        """As `begin`, with a row for each of these envs."""
        self._firsts.append(observations, len(envs))
        self._episodes[envs], self._ages[envs] = np.arange(self._begun, self._begun + len(envs)), 0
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
            episodes, self.has_idle = np.where(idle, IDLE, episodes), True
        self._steps.append(len(self._ages), (episodes, rewards, self._ages, terminated, actions, *columns))
        self._seen.append(observations, len(self._ages))
        self._age_bytes[:] = self._age_bytes.translate(NEXT_AGE)
        self.wants_beginnings = False

    def read(self, numbers: np.ndarray, n_step: int, gamma: float) -> Batch:
        """Mends whatever damage it meets."""
        return self._mending(
            self._read, numbers.astype(np.int64, casting="same_kind", copy=False), n_step, gamma
        )

    def steps_left(self, batch: Batch) -> np.ndarray:
        """How many later steps of each transition's episode are stored."""
        return self._mending(self._steps_left, batch.numbers, batch.episodes)

    def beginning(self) -> np.ndarray:
        """The envs whose next step is an episode's first."""
        return np.flatnonzero(self._ages == 0)

    def save(self) -> State:
        """Puts all data safely on disk. `spans` says which records of each log this state needs."""
        for log in self._logs.values():
            log.flush()
        self._mend([(log, segment) for log, segment in self.segments() if not log.files.is_whole(segment)])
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
        """Looks at no file."""
        store = Store(folder, Layout.model_validate(state["layout"]), state["origin"])
        for name, log in store._logs.items():
            log.load(state["logs"][name])
        store._begun, store._episodes[:], store._ages[:], store.wants_beginnings = state["episodes"]
        store.lost = Spans(state["lost"])
        store.has_idle = state.get("has_idle", False)
        store._gone = {name: Spans(spans) for name, spans in state["gone"].items()}
        return store

    def segments(self) -> list[tuple[Rows | Frames, int]]:
        """All that this state needs, with each index before its frames."""
        return [(log, segment) for log in self._logs.values() for segment in log.files.sizes]

    def check(
        self, segments: Iterable[tuple[Rows | Frames, int]], near: int | None = None, *, repair: bool
    ) -> Findings:
        """Reads every byte of these segments, and notes what parity cannot bring back."""
        texts: dict[str, None] = {}
        before = self.lost.count(self.window)
        for log, segment in segments:
            if not (damages := self._drain(log.check(segment, near, repair=repair))) or repair:
                damages += self._drain(log.files.check_parity(segment, repair=repair) if near is None else ())
            known = self.lost.count(self.window)
            for records in Spans([each.lost for each in damages if each.lost]).spans:
                if (gone := self._gone[log.files.log]).count(records) < records[1] - records[0]:
                    gone.add(records)
                    self.lose(self._transitions_in(log, records))
            is_news = self.lost.count(self.window) > known
            texts |= dict.fromkeys(each.text for each in damages if is_news or not each.lost)
        return Findings(list(texts), self.lost.count(self.window) - before)

    def lose(self, transitions: Span) -> None:
        self.lost.add((transitions[0], min(transitions[1], end := self.window[1])))
        self.wants_beginnings |= transitions[1] > end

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

    def _mending(self, read: Callable[..., T], *arguments: Any) -> T:
        met = None
        while True:
            try:
                return read(*arguments)
            except Unreadable as bad:
                if met == (met := (bad.log, bad.record)):
                    raise
                log = self._logs[bad.log]
                segment = bad.record // log.files.per_segment
                near = bad.record if log.files.is_whole(segment) else None
                self._mend([(log, segment)], near)

    def _steps_left(self, numbers: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Strides grow until every row has passed its episode's end, and then shrink onto it."""
        left, stride, is_growing = np.zeros_like(numbers), 1, True
        while stride:
            later = numbers[:, None] + (left[:, None] + stride * np.arange(1, FAN_OUT)) * len(self._ages)
            is_there = later < self.window[1]
            if self.lost.spans:
                is_there &= ~self.lost.has(later)
            is_there[is_there] = (
                self._steps.read(later[is_there] - self._origin)["episode"] == episodes[is_there.nonzero()[0]]
            )
            taken = np.logical_and.accumulate(is_there, axis=1).sum(axis=1)
            left, is_growing = left + stride * taken, is_growing and taken.max() == FAN_OUT - 1
            stride = stride * FAN_OUT if is_growing else stride // FAN_OUT
        return left

    def _read(self, numbers: np.ndarray, n_step: int, gamma: float) -> Batch:
        numbers = self._intact(numbers) if self.lost.spans else numbers
        numbers = self._active(numbers) if self.has_idle else numbers
        first, returns, n_steps, terminated = self._look_ahead(numbers, n_step, gamma)
        records, begins = numbers - self._origin if self._origin else numbers, first["age"] == 0
        if self.layout.frame_stack == 1 and not self.layout.frame_dtype.itemsize:
            observations, next_observations = self._pairs(records, first, begins, n_steps)
        else:
            observations, next_observations = self._stacks(records, first, n_steps if n_step > 1 else None)
        return Batch(
            observations=observations,
            actions=first["action"].copy(),
            rewards=returns,
            n_steps=n_steps,
            terminated=terminated,
            next_observations=next_observations,
            begins_episode=begins,
            episodes=first["episode"].copy(),
            columns={name: first[f"+{name}"].copy() for name in self.layout.columns},
            numbers=numbers,
        )

    def _pairs(
        self, records: np.ndarray, steps: np.ndarray, begins: np.ndarray, n_steps: np.ndarray
    ) -> tuple[Observation, Observation]:
        """What `_stacks` gives for vectors that are not stacked, with half as many calls to NumPy."""
        envs, size, (beginning,) = len(self._ages), len(records), begins.nonzero()
        before = records - envs
        wanted = np.concatenate([before, before + n_steps * envs])
        wanted[beginning] = records[beginning]
        both = self._seen.read(wanted[:, None])
        if len(beginning):
            for name, part in self._firsts.read(steps["episode"][beginning]).items():
                both[name][beginning, 0] = part
        return {name: both[name][:size] for name in both}, {name: both[name][size:] for name in both}

    def _stacks(
        self, records: np.ndarray, steps: np.ndarray, n_steps: np.ndarray | None
    ) -> tuple[Observation, Observation]:
        """Frames are counted from the one that was acted on. After one step, two stacks share all but one."""
        depth, ages = self.layout.frame_stack, steps["age"].astype(np.int64)[:, None]
        if n_steps is None:
            frames = np.arange(1 - depth, 2)
        else:
            stack = np.zeros_like(ages) + np.arange(1 - depth, 1)
            frames = np.concatenate([stack, stack + n_steps[:, None]], axis=1)
        is_first = frames <= -ages
        wanted = records[:, None] + (frames - 1) * len(self._ages)
        if len((places := is_first.nonzero())[0]):
            wanted[places] = records[places[0]]
        both = self._seen.read(wanted)
        if len(places[0]):
            for name, part in self._firsts.read(steps["episode"][places[0]]).items():
                both[name][places] = part
        return {name: both[name][:, :depth] for name in both}, {name: both[name][:, -depth:] for name in both}

    def _look_ahead(self, numbers: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, ...]:
        """Each transition's record, and the return, length and termination of the steps from it on."""
        if n_step == 1:
            first = self._steps.read(numbers - self._origin)
            return first, first["reward"].copy(), np.ones(len(numbers), np.int64), first["terminated"].copy()
        ahead = np.arange(n_step)
        later = numbers[:, None] + ahead * len(self._ages)
        is_there = later < self.window[1]
        if self.lost.spans:
            is_there &= ~self.lost.has(later)
        steps = self._steps.read(np.where(is_there, later, numbers[:, None]) - self._origin)
        unbroken = np.logical_and.accumulate(is_there & (steps["episode"] == steps["episode"][:, :1]), 1)
        returns = (steps["reward"] * unbroken * gamma**ahead).sum(axis=1).astype(np.float32)
        return steps[:, 0], returns, unbroken.sum(axis=1), (steps["terminated"] & unbroken).any(axis=1)

    def _intact(self, numbers: np.ndarray) -> np.ndarray:
        first, end = self.window
        if self.lost.count(self.window) == end - first:
            raise Unreadable("steps", first)
        return self.lost.avoid(numbers, self.window)

    def _active(self, numbers: np.ndarray) -> np.ndarray:
        """Replaces each idle step by one from the window, evenly, and always by the same until that moves."""
        (first, end), numbers, places = self.window, numbers.copy(), np.arange(len(numbers))
        picks = numbers.astype(np.uint64)
        for _ in range(MOST_PICKS):
            places = places[self._steps.read(numbers[places] - self._origin)["episode"] == IDLE]
            if not len(places):
                return numbers
            picks[places] = (picks[places] + np.uint64(1)) * ROW_SALT
            others = first + (picks[places] >> np.uint64(24)).astype(np.int64) % (end - first)
            numbers[places] = self._intact(others) if self.lost.spans else others
        raise Unreadable("steps", first)

    def _mend(self, segments: list[tuple[Rows | Frames, int]], near: int | None = None) -> None:
        if (found := self.check(segments, near, repair=True)).texts:
            self.on_mended(found)

    def _drain(self, checks: Iterable[Damage | None]) -> list[Damage]:
        found = []
        for damage in checks:
            self.beat()
            found += [damage] if damage else []
        return found

    def _transitions_in(self, log: Rows | Frames, records: Span) -> Span:
        """All that may need these records."""
        reach = self.layout.frame_stack * len(self._ages)
        if log in self._seen.logs:
            start, stop = self._seen.observations_in(log, records)
            records = start, stop + reach
        elif log in self._firsts.logs:
            records = self._early_steps(self._firsts.observations_in(log, records))
        return self._origin + records[0], self._origin + records[1]

    def _early_steps(self, episodes: Span) -> Span:
        """From the first to the last step that has the first frame of one of these episodes in its stack."""

        def are_early(numbers: np.ndarray, ages: np.ndarray) -> np.ndarray:
            return (episodes[0] <= numbers) & (numbers < episodes[1]) & (ages < self.layout.frame_stack)

        end = self._steps.count
        found = [end, end] if are_early(self._episodes, self._ages).any() else []
        for start in range(self._steps.files.first, end, SCANNED_STEPS):
            steps, bad = self._steps.peek(numbers := np.arange(start, min(end, start + SCANNED_STEPS)))
            early = numbers[are_early(steps["episode"], steps["age"]) & ~bad]
            found += [*early[:1].tolist(), *early[-1:].tolist()]
        return (min(found), max(found) + 1) if found else (0, 0)

    def _forget_old(self) -> None:
        self.lost = Spans(self.lost.within(self.window))
        envs = len(self._ages)
        if (first := ((self.window[0] - self._origin) // envs - self.layout.frame_stack) * envs) >= 0:
            # An episode that had begun by then has its first frame in no stack of the window.
            steps, bad = self._steps.peek(np.arange(first, first + envs))
            self._firsts.forget(int(steps["episode"][~bad].max(initial=-1)) + 1)
            self._seen.forget(first)
            self._steps.forget(first)
