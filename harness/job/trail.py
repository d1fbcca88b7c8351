"""Fingerprints that a run leaves as it goes, and holds itself against wherever it comes a second time.

They come quickly after a checkpoint, since every restart passes there, and then further and further apart.
"""

import json
import math
import time
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import xxhash

from harness.util import durable, trees
from harness.util.trees import State

TIMES_ITS_COST = 200  # is the least wait for the next mark
MAX_WAIT_S = 2.0
MAX_VARIABLES, MAX_NAMED = 50, 5
LARGEST_COUNT = 1e8  # Above it, a clock's jitter is lost in rounding.

OWN_STATE = (
    "Some state of the training code is in no checkpoint, or differs from one process to the next. "
    "Give it to "
    "run.track(), or keep it in an attribute of your agent, module or callback."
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
    """A mark has a step, a digest for each of the `parts`, and the numbers among a script's variables."""

    def __init__(self, path: Path, start_step: int, parts: Callable[[], dict[str, int]]) -> None:
        self._frame: FrameType | None = None  # of a script's loop
        self._set_before_loop: set[str] = set()
        self.is_dense = False
        self._path, self._parts = path, parts
        self._expected = deque(mark for mark in self._read() if mark["step"] > start_step)
        # For each variable that differed at a mark: its value there, and its value the first time.
        self._differences: dict[str, list[tuple[float, float]]] = {}
        self._saved_at, self._due = time.monotonic(), 0.0
        self._marked_step, self._is_from_nothing = start_step, not start_step

    @property
    def is_behind(self) -> bool:
        """Whether an earlier process got further."""
        return bool(self._expected)

    @property
    def restarted_counters(self) -> list[str]:
        """The variables that move as they did the first time, and from another value."""
        differences = self._differences.items()
        return [name for name, pairs in differences if name in self._set_before_loop and _moves_alike(pairs)]

    def watch_variables(self, frame: FrameType) -> None:
        """Is given the frame of a script's loop, before its first turn."""
        self._frame = frame
        self._set_before_loop = set(self._variables())

    def after_turn(self, step: int, now: float) -> str | None:
        """Returns what differs from the first time that the run came here."""
        if self._expected:
            return self._compare(step) if step >= self._expected[0]["step"] else None
        if now >= self._due:
            began = time.thread_time()
            self.mark(step)
            cost_s = time.thread_time() - began
            wait_s = max(TIMES_ITS_COST * cost_s, min(MAX_WAIT_S, (now - self._saved_at) / 4))
            self._due = now + (2 * cost_s if self.is_dense else wait_s)
        return None

    def mark(self, step: int) -> None:
        if step != self._marked_step:
            line = json.dumps({"step": step, "parts": self._parts(), "variables": self._variables()}).encode()
            durable.append(self._path, b"\n" + _sealed(line))  # The line before may be cut short.
            self._marked_step = step

    def saved(self, oldest_step: int) -> None:
        """No restart will begin before `oldest_step`."""
        self._saved_at, self._due = time.monotonic(), 0.0
        if (marks := self._read()) and marks[0]["step"] <= oldest_step:
            kept = (_sealed(json.dumps(mark).encode()) for mark in marks if mark["step"] > oldest_step)
            with durable.writing(self._path):
                self._path.write_bytes(b"".join(kept))

    def erase(self) -> None:
        self._expected.clear()
        self._path.unlink(missing_ok=True)

    def _compare(self, step: int) -> str | None:
        mark, parts, variables = self._expected.popleft(), self._parts(), self._variables()
        changed = [name for name, value in variables.items() if mark["variables"].get(name, value) != value]
        changed.sort(key=lambda name: type(variables[name]) is float)
        for name in changed:
            self._differences.setdefault(name, []).append((variables[name], mark["variables"][name]))
        differing = [name for name in REMEDIES if parts.get(name) != mark["parts"].get(name)]
        if self._is_from_nothing and "weights" in parts and differing == ["tracked"]:
            differing = []  # No checkpoint has filled its empty arrays.
        if step == mark["step"] and not differing:
            return None
        self.erase()
        text = REMEDIES[differing[0]] if step == mark["step"] else f"a turn took other steps. {OWN_STATE}"
        if parts.get("train.steps") != mark["parts"].get("train.steps"):
            text += " Or else it goes by train.steps, which has changed."
        return text + f" These variables differed too: {', '.join(changed[:MAX_NAMED])}." * bool(changed)

    def _variables(self) -> State:
        found: State = {}
        for name, value in (self._frame.f_globals | self._frame.f_locals).items() if self._frame else ():
            is_small = type(value) in (dict, list) and len(value) <= MAX_NAMED and not name.startswith("__")
            items = (value.items() if type(value) is dict else enumerate(value)) if is_small else ()
            for shown, each in [(name, value), *((f"{name}[{key!r}]", item) for key, item in items)]:
                if type(each) in (int, float) and abs(each) < 2**63 and len(found) < MAX_VARIABLES:
                    found[shown] = each
        return found

    def _read(self) -> list[State]:
        """A line that is damaged or cut short proves nothing."""
        marks = []
        with suppress(OSError):
            for line in self._path.read_bytes().split(b"\n"):
                if line + b"\n" == _sealed(content := line.partition(b" ")[2]) and content:
                    marks.append(json.loads(content))
        return marks


def digest(tree: Any) -> int:
    skeleton, arrays = trees.split(tree)
    running = xxhash.xxh3_64(json.dumps(skeleton).encode())
    for array in arrays:
        running.update(array.reshape(-1).data)
    return running.intdigest()


def _moves_alike(pairs: list[tuple[float, float]]) -> bool:
    """A count differs by a fixed amount, and a decay by a fixed factor. A clock's readings do neither."""
    if len(set(pairs)) < 2 or any(abs(value) > LARGEST_COUNT for value, _ in pairs):
        return False
    offsets = [value - first for value, first in pairs]
    factors = [value / first if first else math.nan for value, first in pairs]
    return any(all(math.isclose(each, series[0]) for each in series) for series in (offsets, factors))


def _sealed(line: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(line), line)
