"""The thread that brings a script's TensorBoard scalars into the run's tables, and reports on them."""

import sys
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from harness.storage.folder import RunFolder
from harness.storage.script_logs import ScriptLogs
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link

if TYPE_CHECKING:
    from harness.storage.scalar_reader import ScalarReader

LOOK_EVERY_S = 0.5
REST_AFTER_LOOK = 9  # A long look is followed by a rest this many times as long, to leave the script its CPU.


class ScalarWatch:
    def __init__(self, link: Link, folder: RunFolder) -> None:
        """Prepares to follow a script that has not started yet."""
        self._link = link
        self._folder = folder
        self._logs = ScriptLogs(folder)
        self._reader: ScalarReader | None = None
        self._ended = threading.Event()
        # An error in this thread goes to the log, and does not end the script.
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Reads all that is left, once the script has ended."""
        self._ended.set()
        if not self._thread.ident:
            self.start()
        while self._thread.is_alive():
            self._link.heartbeat.beat(Phase.WORKING)
            self._thread.join(LOOK_EVERY_S)

    def _follow(self) -> None:
        while not self._ended.is_set():
            was_ready = bool(self._reader)  # The time of the imports calls for no rest.
            began = time.thread_time()
            self._look()
            taken_s = time.thread_time() - began if was_ready or not self._reader else 0
            self._ended.wait(max(LOOK_EVERY_S, REST_AFTER_LOOK * taken_s))
        while self._look():
            pass
        if self._reader:
            self._reader.close()

    def _look(self) -> bool:
        """Reads what is new, and says whether there is more."""
        files = self._logs.find()
        if not self._reader:
            if not (files or self._folder.scalars.exists()):
                return False
            # Only a script that logs pays for these imports, out of its memory cap.
            from harness.storage.scalar_reader import ScalarReader

            self._reader = ScalarReader(self._folder, partial(print, file=sys.stderr))
            return True
        before = self._reader.standing
        has_more = self._reader.look(files)
        now = self._reader.standing
        if now != before:
            self._link.heartbeat.set_step(now.step)
            self._link.send(messages.Progressed(recent_return=now.recent_return, rewinds=now.rewinds))
        return has_more
