"""A copy of a trainer that is forked right after its imports, and waits to be the next trainer.

It has run none of the user's code and has read nothing of the run, so it starts as a new process would,
only seconds sooner. The two share their pages until the trainer writes to them. Linux only.
"""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

VARIABLE = "HARNESS_SPARE"  # the descriptor of the line between the keeper and each spare
STREAMS = 3


def take_line() -> socket.socket | None:
    """Returns the work's end of the line to the keeper, or None if the keeper wants no spare."""
    number = os.environ.pop(VARIABLE, None)
    return socket.socket(fileno=int(number)) if number else None


def fork(line: socket.socket, streams: Iterable[IO[bytes]]) -> bool:
    """Forks a spare. Returns False in the caller, and True in the spare once it is woken with new streams."""
    try:
        pid = os.fork()
    except OSError:
        return False
    if pid:
        with suppress(OSError):
            line.sendall(b"%d\n" % pid)
        return False
    try:
        for stream in streams:
            stream.close()
        for number in (1, 2):
            os.dup2(0, number)  # The null device. The trainer's pipes must end with the trainer.
        descriptors = socket.recv_fds(line, 1, STREAMS)[1]
        for number, descriptor in zip(range(STREAMS), descriptors, strict=True):
            os.dup2(descriptor, number)
            os.close(descriptor)
    except BaseException:  # Most often, the keeper has ended.
        os._exit(0)
    return True


class Woken:
    """A spare at work, with as much of `subprocess.Popen` as the keeper uses."""

    def __init__(self, pid: int, line: socket.socket) -> None:
        self.pid = pid
        self._code: int | None = None
        their_input, own_input = os.pipe()
        own_output, their_output = os.pipe()
        own_errors, their_errors = os.pipe()
        with suppress(OSError):  # It has just died, which `poll` will tell.
            socket.send_fds(line, [b"!"], [their_input, their_output, their_errors])
        for descriptor in (their_input, their_output, their_errors):
            os.close(descriptor)
        self.stdin = os.fdopen(own_input, "wb")
        self.stdout = os.fdopen(own_output, "rb")
        self.stderr = os.fdopen(own_errors, "rb")

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        return self._reap(0) or 0

    def _reap(self, options: int) -> int | None:
        if self._code is None:
            ended_pid, status = os.waitpid(self.pid, options)
            if ended_pid:
                self._code = os.waitstatus_to_exitcode(status)
        return self._code


class Spares:
    """The keeper's side. Each trainer in turn leaves one spare, which the keeper adopts when that ends."""

    def __init__(self, folders: Iterable[Path]) -> None:
        """`folders` are in memory, and a new container would have them as they are now."""
        self._line, self.far_end = socket.socketpair()
        self._line.setblocking(False)
        self._pid = 0
        self._before = {folder: set(folder.iterdir()) for folder in folders if folder.is_dir()}

    @property
    def pid(self) -> int:
        """Returns the spare's process id, or 0 until there is one."""
        if not self._pid:
            with suppress(OSError, ValueError):
                self._pid = int(self._line.recv(32))
        return self._pid

    def is_ready(self) -> bool:
        """Says whether the spare can take over from its trainer, which must have been reaped."""
        try:
            if not self.pid or self._are_files_left():  # Those call for a new container.
                return False
            spare = psutil.Process(self.pid)
            is_waiting = spare.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
            return is_waiting and spare.ppid() == os.getpid()
        except (psutil.Error, OSError):
            return False

    def wake(self) -> Woken:
        woken = Woken(self.pid, self._line)
        self._pid = 0
        return woken

    def _are_files_left(self) -> bool:
        for folder, before in self._before.items():
            for new in set(folder.iterdir()) - before:
                if not new.is_dir() or any(not path.is_dir() for path in new.rglob("*")):
                    return True
        return False
