"""Fingerprints that a run leaves as it goes, and compares wherever it comes a second time.

They come quickly after a checkpoint, since every restart passes there, and then further and further apart.
"""

import json
import math
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import xxhash

from harness.util import durable, trees
from harness.util.trees import State

TIMES_ITS_COST = 200  # The next mark waits at least so many times as long as the last one took.
MAX_WAIT_S = 2.0
MAX_VARIABLES = 50
MAX_NAMED = 5
LARGEST_COUNT = 1e8  # Above it, a clock's jitter is lost in rounding.

OWN_STATE = (
    "Some state of the training code is in no checkpoint, or differs from one process to the next. "
    "Give it to run.track(), or keep it in an attribute of your agent, module or callback."
)
REMEDIES = {
    "weights": f"the weights differed. {OWN_STATE}",
    "tracked": f"the tracked values differed. {OWN_STATE}",
    "envs": (
        "the envs gave other episodes. If the env or a wrapper has state that outlives an episode, give it "
        "get_state() and set_state(), and let those cover all of it. Otherwise the code that chooses actions "
        "has state that is in no checkpoint."
    ),
}


class Trail:
    """A file of marks. Each has a step, the digests that `fingerprints` gives, and a script's numbers."""

    def __init__(self, path: Path, start_step: int, fingerprints: Callable[[], dict[str, int]]) -> None:
        self.is_dense = False  # whether it marks as often as it can
        self._path = path
        self._fingerprints = fingerprints
        self._frame: FrameType | None = None  # of a script's loop
        self._set_before_loop: set[str] = set()
        self._expected = deque(mark for mark in self._read() if mark["step"] > start_step)
        # For each variable that differed at a mark: its value there, and its value the first time.
        self._differences: dict[str, list[tuple[float, float]]] = {}
        self._saved_at = time.monotonic()
        self._due = 0.0
        self._marked_step = start_step
        self._is_from_nothing = start_step == 0

    @property
    def is_behind(self) -> bool:
        """Whether an earlier process got further."""
        return bool(self._expected)

    @property
    def next_compared_step(self) -> int:
        """The step of the next mark that an earlier process has left, or 0."""
        return self._expected[0]["step"] if self._expected else 0

    @property
    def next_mark_s(self) -> float:
        """The time from which `after_turn` leaves a mark."""
        return math.inf if self._expected else self._due

    @property
    def restarted_counters(self) -> list[str]:
        """The variables that move as they did the first time, and from another value."""
        differences = self._differences.items()
        return [name for name, pairs in differences if name in self._set_before_loop and _moves_alike(pairs)]

    def watch_variables(self, frame: FrameType) -> None:
        """Adds the variables of a script's loop to the marks. Call it before the first turn."""
        self._frame = frame
        self._set_before_loop = set(self._variables())

    def after_turn(self, step: int, now: float) -> str | None:
        """Compares or marks, if either is due. Returns what differs from the first time at this step."""
        if self._expected:
            if step < self._expected[0]["step"]:
                return None
            return self._compare(step)
        if now >= self._due:
            began = time.thread_time()
            self.mark(step)
            cost_s = time.thread_time() - began
            self._due = now + self._wait_s(cost_s, now)
        return None

    def mark(self, step: int) -> None:
        if step == self._marked_step:
            return
        mark = {"step": step, "parts": self._fingerprints(), "variables": self._variables()}
        durable.append(self._path, b"\n" + _as_line(mark))  # The line before may be cut short.
        self._marked_step = step

    def saved(self, oldest_step: int) -> None:
        """Notes a new checkpoint, and drops the marks up to `oldest_step`, before which no restart begins."""
        self._saved_at = time.monotonic()
        self._due = 0.0
        marks = self._read()
        if marks and marks[0]["step"] <= oldest_step:
            kept = [_as_line(mark) for mark in marks if mark["step"] > oldest_step]
            with durable.writing(self._path):
                self._path.write_bytes(b"".join(kept))

    def erase(self) -> None:
        self._expected.clear()
        self._path.unlink(missing_ok=True)

    def _wait_s(self, cost_s: float, now: float) -> float:
        if self.is_dense:
            return 2 * cost_s
        since_checkpoint_s = now - self._saved_at
        return max(TIMES_ITS_COST * cost_s, min(MAX_WAIT_S, since_checkpoint_s / 4))

    def _compare(self, step: int) -> str | None:
        """Returns what differs from the next mark, if anything does that makes the run inexact."""
        mark = self._expected.popleft()
        fingerprints = self._fingerprints()
        changed_variables = self._compare_variables(mark["variables"])
        differing = [name for name in REMEDIES if fingerprints.get(name) != mark["parts"].get(name)]
        if self._is_from_nothing and "weights" in fingerprints and differing == ["tracked"]:
            differing = []  # No checkpoint has filled its empty arrays.
        if step != mark["step"]:
            text = f"a turn took other steps. {OWN_STATE}"
        elif differing:
            text = REMEDIES[differing[0]]
        else:
            return None
        self.erase()
        if fingerprints.get("train.steps") != mark["parts"].get("train.steps"):
            text += " Or else it goes by train.steps, which has changed."
        if changed_variables:
            text += f" These variables differed too: {', '.join(changed_variables[:MAX_NAMED])}."
        return text

    def _compare_variables(self, first_values: State) -> list[str]:
        """Notes and returns the variables that differ. Floats come last, since they may be a clock's."""
        variables = self._variables()
        changed = [name for name, value in variables.items() if first_values.get(name, value) != value]
        changed.sort(key=lambda name: type(variables[name]) is float)
        for name in changed:
            self._differences.setdefault(name, []).append((variables[name], first_values[name]))
        return changed

    def _variables(self) -> State:
        """Returns the numbers among the script's variables, and in its small dicts and lists."""
        if not self._frame:
            return {}
        numbers: State = {}
        for name, value in (self._frame.f_globals | self._frame.f_locals).items():
            for shown, each in _with_items(name, value):
                if type(each) in (int, float) and abs(each) < 2**63 and len(numbers) < MAX_VARIABLES:
                    numbers[shown] = each
        return numbers

    def _read(self) -> list[State]:
        """Returns the marks. It passes over a line that is damaged or cut short, which proves nothing."""
        marks = []
        with suppress(OSError):
            for line in self._path.read_bytes().split(b"\n"):
                _, _, content = line.partition(b" ")
                if content and line + b"\n" == _with_checksum(content):
                    marks.append(json.loads(content))
        return marks


def digest(tree: Any) -> int:
    """Returns a quick 64-bit hash of a tree of plain values and arrays."""
    skeleton, arrays = trees.split(tree)
    running = xxhash.xxh3_64(json.dumps(skeleton).encode())
    for array in arrays:
        running.update(array.reshape(-1).data)
    return running.intdigest()


def _with_items(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields a variable, and then each item if it is a small dict or list, under the name that is shown."""
    yield name, value
    if type(value) not in (dict, list) or len(value) > MAX_NAMED or name.startswith("__"):
        return
    items = value.items() if type(value) is dict else enumerate(value)
    for key, item in list(items):
        yield f"{name}[{key!r}]", item


def _moves_alike(pairs: list[tuple[float, float]]) -> bool:
    """Says whether the pairs differ by a fixed amount, as a count does, or a fixed factor, as a decay does.

    A clock's readings do neither.
    """
    if len(set(pairs)) < 2 or any(abs(value) > LARGEST_COUNT for value, _ in pairs):
        return False
    offsets = [value - first for value, first in pairs]
    factors = [value / first if first else math.nan for value, first in pairs]
    return _is_constant(offsets) or _is_constant(factors)


def _is_constant(series: list[float]) -> bool:
    return all(math.isclose(each, series[0]) for each in series)


def _as_line(mark: State) -> bytes:
    return _with_checksum(json.dumps(mark).encode())


def _with_checksum(content: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(content), content)
