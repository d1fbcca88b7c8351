"""Messages between a trainer and its hosts: two lengths, a JSON header, then the arrays' bytes.

Sizes are checked before anything is allocated, and nothing that arrives is ever run. On Linux, a host puts
large arrays in shared memory in place of sending them.
"""

import io
import json
import math
import socket
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from harness.envs.transport.shared_memory import IS_OFFERED, Inbox, Outbox
from harness.errors import Corrupt, EnvFault
from harness.util import trees
from harness.util.units import KIB, MIB, round_up, show_bytes

MAX_HEADER_BYTES = 4 * MIB
MAX_BODY_BYTES = 512 * MIB
MIN_SHARED_BYTES = 4 * KIB
MAX_KEPT_HEADER_BYTES = 4 * KIB
_LENGTHS = struct.Struct("<II")
_IS_SHARED = 1 << 31  # in the body's length

Read = Callable[[int], np.ndarray]  # gives exactly as many bytes as it is asked for


def encode(tree: Any) -> bytes:
    header, body, body_bytes = _pieces(tree)
    return b"".join([_LENGTHS.pack(len(header), body_bytes), header, *body])


def decode(read: Read, read_shared: Read | None = None) -> Any:
    header_bytes, body_bytes = _LENGTHS.unpack(read(_LENGTHS.size).data)
    read_body = read
    if read_shared and body_bytes & _IS_SHARED:
        read_body = read_shared
        body_bytes -= _IS_SHARED
    problem = _too_large(header_bytes, body_bytes)
    if problem:
        raise Corrupt(f"The sidecar's wire carried {problem}.")
    header = read(header_bytes)
    body = read_body(body_bytes)
    try:
        parse = _parse if header_bytes > MAX_KEPT_HEADER_BYTES else _parse_again
        skeleton, places = parse(header.tobytes(), body_bytes)
        return trees.join(skeleton, [np.ndarray(shape, dtype, body, at) for shape, dtype, at in places])
    except (Corrupt, KeyError, RecursionError, TypeError, ValueError) as error:
        raise Corrupt(f"The sidecar's wire carried a malformed message ({error!r:.200}).") from error


def decode_bytes(message: bytes) -> Any:
    stream = io.BytesIO(message)

    def read(count: int) -> np.ndarray:
        content = stream.read(count)
        if len(content) < count:
            raise Corrupt("The sidecar's wire carried a message that is cut short.")
        return np.frombuffer(content, np.uint8)

    return decode(read)


class Channel:
    """Sends and receives messages over one socket.

    `waiting` is called each time the socket's timeout passes, and may raise to give up.
    """

    def __init__(
        self, connection: socket.socket, waiting: Callable[[], None] = lambda: None, *, is_host: bool = False
    ) -> None:
        is_tcp = connection.family == socket.AF_INET
        if is_tcp:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._waiting = waiting
        shares = IS_OFFERED and not is_tcp
        self._outbox = Outbox() if shares and is_host else None
        self._inbox = Inbox() if shares and not is_host else None

    def send(self, tree: Any) -> None:
        header, body, body_bytes = _pieces(tree)
        if self._outbox and body_bytes >= MIN_SHARED_BYTES:
            rest = memoryview(_LENGTHS.pack(len(header), body_bytes | _IS_SHARED) + header)
            # A host answers each call once, so its last answer has been read and may be written over.
            new_file = self._outbox.put(body, body_bytes)
            if new_file is not None:
                sent = socket.send_fds(self.connection, [rest], [new_file])
                rest = rest[sent:]
        else:
            rest = memoryview(b"".join([_LENGTHS.pack(len(header), body_bytes), header, *body]))
        while rest:
            try:
                sent = self.connection.send(rest)
                rest = rest[sent:]
            except TimeoutError:
                self._waiting()

    def receive(self) -> Any:
        return decode(self._read, self._inbox.take if self._inbox else None)

    def close(self) -> None:
        self.connection.close()
        if self._inbox:
            self._inbox.close()
        if self._outbox:
            self._outbox.close()

    def _read(self, count: int) -> np.ndarray:
        content = np.empty(count, np.uint8)  # Pages are only taken as bytes arrive.
        rest = content.data
        while rest:
            try:
                if self._inbox:
                    received = self._inbox.receive(self.connection, rest)
                else:
                    received = self.connection.recv_into(rest)
            except TimeoutError:
                self._waiting()
                continue
            if not received:
                raise ConnectionResetError("the connection was closed")
            rest = rest[received:]
        return content


def _parse(header: bytes, body_bytes: int) -> tuple[Any, list[tuple[list[int], np.dtype, int]]]:
    """Returns the skeleton, and each array's shape, dtype and offset."""
    skeleton, descriptions = json.loads(header)
    places = []
    offset = 0
    for dtype, shape in descriptions:
        if len(shape) > 32 or not all(type(side) is int and 0 <= side < 2**32 for side in shape):
            raise ValueError("an impossible shape")
        places.append((shape, trees.DTYPES[dtype], offset))
        offset += round_up(math.prod(shape) * trees.DTYPES[dtype].itemsize, 8)
    if offset != body_bytes:
        raise ValueError("arrays that do not fill the body")
    return skeleton, places


_parse_again = lru_cache(8)(_parse)  # Nearly every step has the header of the one before.


def _pieces(tree: Any) -> tuple[bytes, list[Any], int]:
    """Returns the header, the body's pieces, and their size."""
    skeleton, arrays = trees.split(tree)
    header = json.dumps([skeleton, [(array.dtype.str, array.shape) for array in arrays]]).encode()
    body: list[Any] = []
    body_bytes = 0
    for array in arrays:
        body.append(array.data)
        padding = -array.nbytes % 8
        if padding:
            body.append(bytes(padding))
        body_bytes += array.nbytes + padding
    problem = _too_large(len(header), body_bytes)
    if problem:
        raise EnvFault(
            f"The env gives {problem}. Shrink it, spread the envs over more train.runners, or do without "
            "runners and env.sidecar."
        )
    return header, body, body_bytes


def _too_large(header_bytes: int, body_bytes: int) -> str | None:
    if header_bytes <= MAX_HEADER_BYTES and body_bytes <= MAX_BODY_BYTES:
        return None
    return (
        f"a message of {show_bytes(header_bytes)} of JSON and {show_bytes(body_bytes)} of arrays, "
        f"past the limits of {show_bytes(MAX_HEADER_BYTES)} and {show_bytes(MAX_BODY_BYTES)}"
    )
