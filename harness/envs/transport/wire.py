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
MIN_SHARED_BYTES = MAX_KEPT_HEADER_BYTES = 4 * KIB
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
        read_body, body_bytes = read_shared, body_bytes - _IS_SHARED
    if problem := _too_large(header_bytes, body_bytes):
        raise Corrupt(f"The sidecar's wire carried {problem}.")
    header, body = read(header_bytes), read_body(body_bytes)
    try:
        parse = _parse if header_bytes > MAX_KEPT_HEADER_BYTES else _parse_again
        skeleton, places = parse(header.tobytes(), body_bytes)
        return trees.join(skeleton, [np.ndarray(shape, dtype, body, at) for shape, dtype, at in places])
    except (Corrupt, KeyError, RecursionError, TypeError, ValueError) as error:
        raise Corrupt(f"The sidecar's wire carried a malformed message ({error!r:.200}).") from error


def decode_bytes(message: bytes) -> Any:
    stream = io.BytesIO(message)

    def read(count: int) -> np.ndarray:
        if len(content := stream.read(count)) < count:
            raise Corrupt("The sidecar's wire carried a message that is cut short.")
        return np.frombuffer(content, np.uint8)

    return decode(read)


class Channel:
    """`waiting` is called each time the socket's timeout passes, and may raise to give up."""

    def __init__(
        self, connection: socket.socket, waiting: Callable[[], None] = lambda: None, *, is_host: bool = False
    ) -> None:
        if is_tcp := connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self._waiting = connection, waiting
        shares = IS_OFFERED and not is_tcp
        self._outbox = Outbox() if shares and is_host else None
        self._inbox = Inbox() if shares and not is_host else None

    def send(self, tree: Any) -> None:
        """A host answers each call once, so its last answer has been read by now."""
        header, body, body_bytes = _pieces(tree)
        is_shared = self._outbox and body_bytes >= MIN_SHARED_BYTES
        lengths = _LENGTHS.pack(len(header), body_bytes | (_IS_SHARED if is_shared else 0))
        rest = memoryview(b"".join([lengths, header, *(() if is_shared else body)]))
        if self._outbox and is_shared and (file := self._outbox.put(body, body_bytes)) is not None:
            rest = rest[socket.send_fds(self.connection, [rest], [file]) :]
        while rest:
            try:
                rest = rest[self.connection.send(rest) :]
            except TimeoutError:
                self._waiting()

    def receive(self) -> Any:
        return decode(self._read, self._inbox.take if self._inbox else None)

    def close(self) -> None:
        self.connection.close()
        if box := self._inbox or self._outbox:
            box.close()

    def _read(self, count: int) -> np.ndarray:
        content = np.empty(count, np.uint8)  # Pages are only taken as bytes arrive.
        rest, inbox = content.data, self._inbox
        while rest:
            try:
                received = inbox.receive(self.connection, rest) if inbox else self.connection.recv_into(rest)
            except TimeoutError:
                self._waiting()
                continue
            if not received:
                raise ConnectionResetError("the connection was closed")
            rest = rest[received:]
        return content


def _parse(header: bytes, body_bytes: int) -> tuple[Any, list[tuple[list[int], np.dtype, int]]]:
    """The skeleton, and each array's shape, dtype and offset."""
    skeleton, descriptions = json.loads(header)
    places, offset = [], 0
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
    """The header, the body's pieces, and their size."""
    skeleton, arrays = trees.split(tree)
    header = json.dumps([skeleton, [(array.dtype.str, array.shape) for array in arrays]]).encode()
    body: list[Any] = []
    body_bytes = 0
    for array in arrays:
        body += [array.data, bytes(padding)] if (padding := -array.nbytes % 8) else [array.data]
        body_bytes += array.nbytes + padding
    if problem := _too_large(len(header), body_bytes):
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
