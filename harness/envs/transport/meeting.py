"""How a host's process finds the one that asked for it, and shows by a one-time token that it is the one.

On Linux they meet at an abstract Unix socket, which belongs to the network that they share, and can carry
shared memory. Elsewhere they meet on loopback. Either way the place is a number.
"""

import os
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

IS_UNIX = sys.platform == "linux"
TOKEN_CHARACTERS = 32
SOCKETS_VARIABLE = "HARNESS_SOCKETS"  # a folder to meet in, for those that share no network
# Waits are counted in these, not read off a clock, so that time spent asleep is no hang.
TICK_S = 0.1
TOKEN_WAIT_S = 2.0


class Listener:
    def __init__(self) -> None:
        if IS_UNIX:
            self.port, self._socket = secrets.randbits(48), socket.socket(socket.AF_UNIX)
            self._socket.bind(_name(self.port))
            self._socket.listen()
        else:
            self._socket = socket.create_server(("127.0.0.1", 0))
            self.port = self._socket.getsockname()[1]
        self._socket.settimeout(TICK_S)

    def new_token(self) -> str:
        """Only the newest is taken."""
        self._token = secrets.token_hex(TOKEN_CHARACTERS // 2)
        return self._token

    def accept(self, waiting: Callable[[], None]) -> socket.socket:
        """`waiting` is called at each tick and after each stranger, and may raise to give up."""
        while True:
            with suppress(TimeoutError):
                connection, _ = self._socket.accept()
                connection.settimeout(TOKEN_WAIT_S)
                with suppress(OSError):
                    if secrets.compare_digest(connection.recv(TOKEN_CHARACTERS), self._token.encode()):
                        connection.settimeout(None)
                        return connection
                connection.close()
            waiting()

    def close(self) -> None:
        self._socket.close()


def connect(port: int, token: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX if IS_UNIX else socket.AF_INET)
    connection.connect(_name(port) if IS_UNIX else ("127.0.0.1", port))
    connection.sendall(token.encode())
    return connection


def _name(port: int) -> str:
    return f"{folder}/{port}" if (folder := os.environ.get(SOCKETS_VARIABLE)) else f"\0harness-{port}"
