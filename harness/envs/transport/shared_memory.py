"""Memory that a host writes its answers into, and its trainer reads. Linux only.

It is a file with no name, whose descriptor goes over their socket, so it ends with the two processes. Its
pages count against the cap like any others. Its size is sealed, so that no host can make a read fault.
"""

import mmap
import os
import socket
import struct
import sys
from typing import Any

import numpy as np

from harness.errors import Corrupt

if sys.platform == "linux":
    import fcntl

# Some builds of Python lack these.
IS_OFFERED = sys.platform == "linux" and hasattr(os, "memfd_create") and hasattr(fcntl, "F_ADD_SEALS")
_DESCRIPTOR = struct.Struct("i")


class Outbox:
    def __init__(self) -> None:
        self._file = -1
        self._size = 0

    def put(self, pieces: list[Any], size: int) -> int | None:
        """Writes the pieces. Returns the file's descriptor, if it is new and must be sent to the reader."""
        is_new = size > self._size
        if is_new:
            self.close()
            self._file = os.memfd_create("harness", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            self._size = 2 * size  # The extra room takes no pages until it is written.
            os.ftruncate(self._file, self._size)
            fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        offset = 0
        for piece in pieces:
            view = memoryview(piece)
            if not view.nbytes:  # An empty array cannot be cast.
                continue
            rest = view.cast("B")
            while rest:
                written = os.pwrite(self._file, rest, offset)
                rest = rest[written:]
                offset += written
        return self._file if is_new else None

    def close(self) -> None:
        if self._size:
            os.close(self._file)
        self._size = 0


class Inbox:
    def __init__(self) -> None:
        self._content: mmap.mmap | bytes = b""

    def receive(self, connection: socket.socket, buffer: memoryview) -> int:
        """Receives as `recv_into` does, and maps a file that comes with the bytes."""
        room = socket.CMSG_LEN(_DESCRIPTOR.size)
        received, extras, _, _ = connection.recvmsg_into([buffer], room, socket.MSG_CMSG_CLOEXEC)
        for _, kind, content in extras:
            if kind == socket.SCM_RIGHTS and len(content) == _DESCRIPTOR.size:
                self._map(*_DESCRIPTOR.unpack(content))
        return received

    def take(self, size: int) -> np.ndarray:
        """Returns a copy of the first bytes, which the host can no longer change."""
        if size > len(self._content):
            raise Corrupt("The sidecar's wire carried a message that is larger than its shared memory.")
        return np.frombuffer(self._content, np.uint8, size).copy()

    def close(self) -> None:
        self._content = b""

    def _map(self, file: int) -> None:
        try:
            if not fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise ValueError("it is not sealed")
            self._content = mmap.mmap(file, 0, prot=mmap.PROT_READ)
        except (OSError, ValueError) as error:
            raise Corrupt(f"The sidecar's wire carried a file that is no shared memory ({error}).") from error
        finally:
            os.close(file)
