"""From a worker's last lines to what its user needs: their own frames, and their own output. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from harness.util.assets import PACKAGE_DIR

OUTPUT_LINES = 10
MESSAGE_LINES = 12
MOST_FRAMES = 12
LIBRARY_FRAMES = 3
SOURCE_LINES = 8  # of one frame
LINE_CHARACTERS = 300
# With more lines after it, a traceback is of some earlier error that the process survived.
STALE_LINES = 40
TRACEBACK = "Traceback (most recent call last):"
STACKS = "Fatal Python error:"

_FRAME = re.compile(r'  File "(.*)", line \d+')
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3|[/\\]Lib[/\\]|^<frozen")
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_HARNESS_FOLDERS = (str(PACKAGE_DIR), "/opt/app/harness/")
_NOISE = "DeprecationWarning: `RLModule(config="  # RLlib says this of its own modules, at every start.

Frame = list[str]  # its "File" line, and its source
Block = list[str]  # one exception of a traceback, without the heading


@dataclass(frozen=True)
class Excerpt:
    traceback: list[str]
    output: list[str]
    error: str | None = None  # the line that names the last exception

    def text(self, whose: str) -> str:
        lines = []
        for title, part in (("Traceback", self.traceback), ("Last output", self.output)):
            if part:
                lines.append(f"{title} of {whose}:")
                lines += [f"  {line:.{LINE_CHARACTERS}}" for line in part]
        return "\n".join(lines)


def of(tail: Sequence[str], *, ended_by_error: bool = True, only_own_frames: bool = False) -> Excerpt:
    """Returns the user's part of a worker's last lines.

    Where none of the frames is the user's, a library's last ones stand in, unless `only_own_frames`.
    """
    lines = [line.rpartition("\r")[2].expandtabs() for line in tail if _NOISE not in line]
    if not ended_by_error:
        return Excerpt([], _last_output(lines))
    for at, line in enumerate(lines):
        if STACKS in line:
            return Excerpt(_own_stacks(lines[at:]), _last_output(lines[:at]))

    starts = _starts_of_last_chain(lines)
    if not starts:
        return Excerpt([], _last_output(lines))
    ends = [*starts[1:], len(lines)]
    blocks = [lines[start + 1 : end] for start, end in zip(starts, ends, strict=True)]
    last_message = _after_frames(blocks[-1])
    if len(last_message) > STALE_LINES:
        return Excerpt([], _last_output(lines))

    has_own = any(_is_own(frame) for block in blocks for frame in _frames(block))
    shown = []
    if has_own or not only_own_frames:
        for block in blocks:
            shown += _shorten(block, has_own)
    error = last_message[0] if last_message else None
    return Excerpt(shown, _last_output(lines[: starts[0]]), error)


def _own_stacks(dump: list[str]) -> list[str]:
    """Returns the user's frames in a fault handler's dump, turned into the order of a traceback."""
    frames = [frame for frame in _frames(dump) if _is_own(frame)]
    return _unindented(frames[:MOST_FRAMES][::-1])


def _starts_of_last_chain(lines: list[str]) -> list[int]:
    """Returns the line at which the last traceback begins, after those of the exceptions that led to it."""
    starts = [at for at, line in enumerate(lines) if line.endswith(TRACEBACK)]
    first = len(starts) - 1
    while first > 0 and lines[starts[first] - 2].startswith(_CHAINED):
        first -= 1
    return starts[first:]


def _shorten(block: Block, has_own: bool) -> list[str]:
    """Returns of one exception the user's frames, the library's frames that raised it, and its message."""
    frames = _frames(block)
    kept = [frame for frame in frames if _is_own(frame)][-MOST_FRAMES:]
    deepest_first = list(takewhile(_is_librarys, reversed(frames)))
    if not has_own:
        kept += reversed(deepest_first[:LIBRARY_FRAMES])
    elif kept:
        kept += deepest_first[:1]
    if not kept:
        return []
    message = [line for line in _after_frames(block) if line and not line.startswith(_CHAINED)]
    return _unindented(kept) + message[:MESSAGE_LINES]


def _frames(lines: list[str]) -> list[Frame]:
    frames = []
    for at, line in enumerate(lines):
        if _FRAME.match(line):
            following = lines[at + 1 : at + 1 + SOURCE_LINES]
            frames.append([line, *takewhile(lambda later: later.startswith("    "), following)])
    return frames


def _unindented(frames: list[Frame]) -> list[str]:
    return [line[2:] for frame in frames for line in frame]


def _after_frames(block: Block) -> list[str]:
    return list(dropwhile(lambda line: line.startswith("  ") or not line, block))


def _path(frame: Frame) -> str:
    """Returns the frame's first line from where its file's path begins."""
    return frame[0].removeprefix('  File "')


def _is_librarys(frame: Frame) -> bool:
    return not _path(frame).startswith(_HARNESS_FOLDERS) and bool(_LIBRARY.search(_path(frame)))


def _is_own(frame: Frame) -> bool:
    """Says whether a frame is the user's, and neither the harness's nor a library's."""
    return not _path(frame).startswith(_HARNESS_FOLDERS) and not _LIBRARY.search(_path(frame))


def _last_output(lines: list[str]) -> list[str]:
    return [line for line in lines if line.strip()][-OUTPUT_LINES:]
