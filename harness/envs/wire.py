"""Messages between trainer and sidecar: two lengths, a JSON header, then the arrays' bytes.

Sizes are checked before anything is allocated, and nothing that arrives is ever run.
"""

import io
import json
import math
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from harness import trees
from harness.errors import Corrupt, EnvFault
from harness.units import MIB, round_up, show_bytes

MAX_HEADER_BYTES = 4 * MIB
MAX_BODY_BYTES = 512 * MIB
TOKEN_CHARACTERS = 32
_LENGTHS = struct.Struct("<II")


def encode(tree: Any) -> bytes:
    skeleton, arrays = trees.split(tree)
    header = json.dumps([skeleton, [(array.dtype.str, array.shape) for array in arrays]]).encode()
    parts: list[Any] = []
    for array in arrays:
        parts += [array.data, bytes(-array.nbytes % 8)]
    body_bytes = sum(round_up(array.nbytes, 8) for array in arrays)
    if problem := _too_large(len(header), body_bytes):
        raise EnvFault(f"The env gives {problem}. Shrink it, or set env.sidecar=false.")
    return b"".join([_LENGTHS.pack(len(header), body_bytes), header, *parts])


def decode(read: Callable[[int], np.ndarray]) -> Any:
    """`read` gives exactly as many bytes as it is asked for."""
    header_bytes, body_bytes = _LENGTHS.unpack(read(_LENGTHS.size).data)
    if problem := _too_large(header_bytes, body_bytes):
        raise Corrupt(f"The sidecar's wire carried {problem}.")
    header, body = read(header_bytes), read(body_bytes)
    try:
        skeleton, descriptions = json.loads(header.tobytes())
        arrays, offset = [], 0
        for dtype, shape in descriptions:
            if len(shape) > 32 or not all(type(side) is int and 0 <= side < 2**32 for side in shape):
                raise ValueError("an impossible shape")
            size = math.prod(shape) * trees.DTYPES[dtype].itemsize
            arrays.append(body[offset : offset + size].view(trees.DTYPES[dtype]).reshape(shape))
            offset += round_up(size, 8)
        if offset != body_bytes:
            raise ValueError("arrays that do not fill the body")
        return trees.join(skeleton, arrays)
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

    def __init__(self, connection: socket.socket, waiting: Callable[[], None] = lambda: None) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self._waiting = connection, waiting

    def send(self, tree: Any) -> None:
        rest = memoryview(encode(tree))
        while rest:
            try:
                rest = rest[self.connection.send(rest) :]
            except TimeoutError:
                self._waiting()

    def receive(self) -> Any:
        return decode(self.read)

    def read(self, count: int) -> np.ndarray:
        content = np.empty(count, np.uint8)  # Pages are only taken as bytes arrive.
        rest = content.data
        while rest:
            try:
                received = self.connection.recv_into(rest)
            except TimeoutError:
                self._waiting()
                continue
            if not received:
                raise ConnectionResetError("the connection was closed")
            rest = rest[received:]
        return content


def _too_large(header_bytes: int, body_bytes: int) -> str | None:
    if header_bytes <= MAX_HEADER_BYTES and body_bytes <= MAX_BODY_BYTES:
        return None
    return (
        f"a message of {show_bytes(header_bytes)} of JSON and {show_bytes(body_bytes)} of arrays, "
        f"past the limits of {show_bytes(MAX_HEADER_BYTES)} and {show_bytes(MAX_BODY_BYTES)}"
    )
