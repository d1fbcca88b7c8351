"""The process that sends runs to one tracker. The first line of its input is an Order.

It follows a run until that input closes, then sends what is left. It prints a Report whenever that changes.
"""

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.config.schema import TrackConfig
from harness.errors import WriteFailed
from harness.host.trackers.source import Source
from harness.storage import locks
from harness.storage.folder import RunFolder

POLL_S = 2.0
RETRY_S = 10.0


class Order(BaseModel):
    kind: str
    settings: TrackConfig
    runs: list[Path]
    linger_s: float | None = None  # after which it gives up, once its input has closed


class Report(BaseModel):
    run: Path
    problem: str | None = None
    is_complete: bool = False


def main() -> None:
    order = Order.model_validate_json(sys.stdin.buffer.readline())
    ended = threading.Event()
    out = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # The trackers' libraries print too.
    # On Windows, NumPy's import hangs for as long as another thread waits on the input.
    library = importlib.import_module(f"harness.host.trackers.to_{order.kind}")
    threading.Thread(target=_await_end, args=(ended, order.linger_s), daemon=True).start()
    for path in order.runs:
        for report in _follow(RunFolder(path), library, order, ended):
            with suppress(OSError):
                print(report.model_dump_json(), file=out, flush=True)


def _follow(folder: RunFolder, library: Any, order: Order, ended: threading.Event) -> Iterator[Report]:
    while True:
        try:
            is_last = ended.is_set()
            with ExitStack() as held:
                with suppress(WriteFailed):  # An archived run may be read-only.
                    busy = "Another process is sending this run."
                    held.enter_context(locks.hold(folder.tracker_lock(order.kind), POLL_S, busy))
                source = Source(folder)
                tracker = library.Tracker(source, order.settings)
                yield Report(run=folder.path)
                while not (is_last or source.is_outdated):
                    tracker.send(source.new_rows())
                    is_last = ended.wait(POLL_S)
                tracker.send(source.new_rows())
                if source.is_outdated:
                    tracker.close("stopped")
                    continue
                tracker.close(_state(folder, source, is_live=order.linger_s is not None))
            yield Report(run=folder.path, is_complete=True)
            return
        except Exception as error:
            yield Report(run=folder.path, problem=_cause(error))
            if is_last:
                return
            ended.wait(RETRY_S)


def _state(folder: RunFolder, source: Source, *, is_live: bool) -> str:
    """Returns the state to close a run with."""
    state = source.record.state
    # A run that still says `running` when its supervisor has let go of us has lost that supervisor.
    if state == "running" and (is_live or not locks.is_owned(folder)):
        return "stopped"
    return state


def _cause(error: BaseException) -> str:
    """Returns an error as one short line. For a failed connection, it has the system's own words."""
    deepest = error
    while deeper := deepest.__cause__ or deepest.__context__:
        deepest = deeper
    shown = deepest if isinstance(deepest, OSError) else error
    return " ".join(str(shown).split())[:300].rstrip(".")


def _await_end(ended: threading.Event, linger_s: float | None) -> None:
    while os.read(0, 4096):
        pass
    ended.set()
    threading.Event().wait(linger_s)
    os._exit(1)


if __name__ == "__main__":
    main()
