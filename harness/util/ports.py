"""Asks this machine about its TCP and UDP ports, and keeps ranges of them for one process.

A range is kept by binding one more port, its guard. So the kernel settles every race, between all users, and
frees the range when its keeper dies.
"""

import itertools
import secrets
import socket

from harness.errors import Refused

LOOPBACK = "127.0.0.1"
# These blocks lie below the ports that any system gives to outgoing connections.
FIRST_PORT = 16384
BLOCKS = 512
BLOCK_PORTS = 32  # The last two are guards: of a fixed port that maps to the block, and of the block.
CONNECT_S = 1.0

# A process goes through the blocks in turn, so a server's successor never meets a port that it has left open.
_blocks = itertools.count(secrets.randbelow(BLOCKS))


class Reservation:
    """Consecutive ports, from `first` on, that no other reservation on this machine has."""

    def __init__(self, first: int, guard: socket.socket | None = None) -> None:
        self.first = first
        self._guard = guard

    def release(self) -> None:
        if self._guard:
            self._guard.close()


def reserve(count: int) -> Reservation:
    """Returns so many free ports, 30 at most."""
    for _ in range(BLOCKS):
        first = _first_of(next(_blocks))
        guard = _bound(first + BLOCK_PORTS - 1)
        if not guard:
            continue
        if all(map(_is_unused, range(first, first + count))):
            return Reservation(first, guard)
        guard.close()
    raise Refused(f"no {count} ports in a row are free between {FIRST_PORT} and {_first_of(BLOCKS - 1)}")


def reserve_fixed(port: int) -> Reservation | None:
    """Returns this very port, or None if it is reserved or a program listens there."""
    guard = _bound(_first_of(port) + BLOCK_PORTS - 2)
    if not guard:
        return None
    if not can_listen(port) and accepts(LOOPBACK, port):
        guard.close()
        return None
    return Reservation(port, guard)


def can_listen(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def accepts(host: str, port: int) -> bool:
    """Says whether a connection to this port can be made. It is closed at once."""
    try:
        socket.create_connection((host, port), CONNECT_S).close()
    except OSError:
        return False
    return True


def _first_of(block: int) -> int:
    return FIRST_PORT + block % BLOCKS * BLOCK_PORTS


def _is_unused(port: int) -> bool:
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        trial = _bound(port, kind, host="")  # A server may want the port on every interface.
        if not trial:
            return False
        trial.close()
    return True


def _bound(port: int, kind: int = socket.SOCK_STREAM, host: str = LOOPBACK) -> socket.socket | None:
    """Returns a socket that has the port and does not listen, or None if the port is taken."""
    holder = socket.socket(socket.AF_INET, kind)
    try:
        holder.bind((host, port))
    except OSError:
        holder.close()
        return None
    return holder
