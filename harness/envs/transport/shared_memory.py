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
        self._file, self._size = -1, 0

    def put(self, pieces: list[Any], size: int) -> int | None:
        """Returns the file's descriptor, if it is a new one that the reader must be sent."""
        if is_new := size > self._size:
            self.close()
            # With room to spare, which takes no pages until it is written.
            self._file, self._size = (
                os.memfd_create("harness", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING),
                2 * size,
            )
            os.ftruncate(self._file, self._size)
            fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        offset = 0
        for piece in filter(lambda piece: memoryview(piece).nbytes, pieces):
            rest = memoryview(piece).cast("B")
            while rest:
                written = os.pwrite(self._file, rest, offset)
                rest, offset = rest[written:], offset + written
        return self._file if is_new else None

    def close(self) -> None:
        if self._size:
            os.close(self._file)
        self._size = 0


class Inbox:
    def __init__(self) -> None:
        self._content: mmap.mmap | bytes = b""

    def receive(self, connection: socket.socket, buffer: memoryview) -> int:
        """As `recv_into`. It takes up a file that comes with the bytes."""
        room = socket.CMSG_LEN(_DESCRIPTOR.size)
        received, extras, _, _ = connection.recvmsg_into([buffer], room, socket.MSG_CMSG_CLOEXEC)
        for _, kind, content in extras:
            if kind == socket.SCM_RIGHTS and len(content) == _DESCRIPTOR.size:
                self._map(*_DESCRIPTOR.unpack(content))
        return received

    def take(self, size: int) -> np.ndarray:
        """A copy, which the host can no longer change."""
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
