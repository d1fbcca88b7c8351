"""From a worker's last lines to what its user needs: their own frames, and their own output. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from harness.util.assets import PACKAGE_DIR

OUTPUT_LINES, MESSAGE_LINES, MOST_FRAMES, LIBRARY_FRAMES, LINE_CHARACTERS = 10, 12, 12, 3, 300
# With more lines after it, a traceback is of some earlier error that the process survived.
STALE_LINES = 40
TRACEBACK, STACKS = "Traceback (most recent call last):", "Fatal Python error:"

_FRAME = re.compile(r'  File "(.*)", line \d+')
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3|[/\\]Lib[/\\]|^<frozen")
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_OURS = (f"{PACKAGE_DIR}", "/opt/app/harness/")

_NOISE = "DeprecationWarning: `RLModule(config="  # RLlib says this of its own modules, at every start.

Frame = list[str]


@dataclass(frozen=True)
class Excerpt:
    traceback: list[str]
    output: list[str]
    error: str | None = None  # the line that names the last exception

    def text(self, whose: str) -> str:
        parts = {f"Traceback of {whose}:": self.traceback, f"Last output of {whose}:": self.output}
        return "\n".join(
            line
            for title, lines in parts.items()
            if lines
            for line in (title, *(f"  {each:.{LINE_CHARACTERS}}" for each in lines))
        )


def of(tail: Sequence[str], *, ended_by_error: bool = True, only_own_frames: bool = False) -> Excerpt:
    """Where none of the frames is the user's, a library's last ones stand in, unless `only_own_frames`."""
    lines = [line.rpartition("\r")[2].expandtabs() for line in tail if _NOISE not in line]
    dumps = [at for at, line in enumerate(lines) if STACKS in line]
    starts = [at for at, line in enumerate(lines) if line.endswith(TRACEBACK)]
    if ended_by_error and dumps:
        frames = [frame for frame in _frames(lines[dumps[0] :]) if _is_own(frame)]
        return Excerpt(
            [line[2:] for frame in frames[MOST_FRAMES - 1 :: -1] for line in frame], _last(lines[: dumps[0]])
        )
    if not (ended_by_error and starts) or len(_after_frames(lines[starts[-1] + 1 :])) > STALE_LINES:
        return Excerpt([], _last(lines))
    first = len(starts) - 1
    while first and lines[starts[first] - 2].startswith(_CHAINED):
        first -= 1
    blocks = [
        lines[at + 1 : end] for at, end in zip(starts[first:], [*starts[first + 1 :], None], strict=True)
    ]
    has_own = any(_is_own(frame) for block in blocks for frame in _frames(block))
    shown = [line for block in blocks if has_own or not only_own_frames for line in _shorten(block, has_own)]
    return Excerpt(shown, _last(lines[: starts[first]]), next(iter(_after_frames(blocks[-1])), None))


def _shorten(block: list[str], has_own: bool) -> list[str]:
    """One exception: the user's frames, the library's frame that raised it, and its message."""
    frames = _frames(block)
    kept = [frame for frame in frames if _is_own(frame)][-MOST_FRAMES:]
    deepest = list(takewhile(lambda frame: not (_is_own(frame) or _is_ours(frame)), reversed(frames)))
    kept += deepest[: bool(kept) if has_own else LIBRARY_FRAMES][::-1]
    message = [line for line in _after_frames(block) if line and not line.startswith(_CHAINED)]
    return [*(line[2:] for frame in kept for line in frame), *message[:MESSAGE_LINES]] if kept else []


def _frames(lines: list[str]) -> list[Frame]:
    return [
        [line, *takewhile(lambda later: later.startswith("    "), lines[at + 1 : at + 9])]
        for at, line in enumerate(lines)
        if _FRAME.match(line)
    ]


def _after_frames(block: list[str]) -> list[str]:
    return block[len(list(takewhile(lambda line: line.startswith("  ") or not line, block))) :]


def _is_ours(frame: Frame) -> bool:
    return frame[0].removeprefix('  File "').startswith(_OURS)


def _is_own(frame: Frame) -> bool:
    return not (_is_ours(frame) or _LIBRARY.search(frame[0].removeprefix('  File "')))


def _last(lines: list[str]) -> list[str]:
    return [line for line in lines if line.strip()][-OUTPUT_LINES:]
