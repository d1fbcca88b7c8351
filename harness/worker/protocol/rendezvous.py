"""How a process finds the one that asked for it, and shows by a one-time token that it is the right one.

Sidecars, runners, isolated envs and scripts all call this way. On Linux the place is an abstract Unix socket,
which belongs to the network that the two share, and can carry shared memory. Elsewhere it is on loopback.
Either way it is known by a number, the port.
"""

import os
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

IS_UNIX = sys.platform == "linux"
TOKEN_CHARACTERS = 32
SOCKETS_VARIABLE = "HARNESS_SOCKETS"  # a folder for the sockets of processes that share no network
# Waits are counted in these, not read off a clock, so that time spent asleep is no hang.
TICK_S = 0.1
TOKEN_WAIT_S = 2.0


class Listener:
    def __init__(self) -> None:
        if IS_UNIX:
            self.port = secrets.randbits(48)
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(_unix_address(self.port))
            self._socket.listen()
        else:
            self._socket = socket.create_server(("127.0.0.1", 0))
            self.port = self._socket.getsockname()[1]
        self._socket.settimeout(TICK_S)

    def new_token(self) -> str:
        """Returns a new token, which is from now on the only one that is accepted."""
        self._token = secrets.token_hex(TOKEN_CHARACTERS // 2)
        return self._token

    def accept(self, waiting: Callable[[], None] = lambda: None) -> socket.socket:
        """Returns the connection of the first caller that has the token.

        `waiting` is called at each tick and after each stranger, and may raise to give up.
        """
        while True:
            with suppress(TimeoutError):
                connection, _ = self._socket.accept()
                if self._has_token(connection):
                    return connection
                connection.close()
            waiting()

    def close(self) -> None:
        self._socket.close()

    def _has_token(self, connection: socket.socket) -> bool:
        try:
            connection.settimeout(TOKEN_WAIT_S)
            shown = connection.recv(TOKEN_CHARACTERS)
            connection.settimeout(None)
        except OSError:
            return False
        return secrets.compare_digest(shown, self._token.encode())


def connect(port: int, token: str) -> socket.socket:
    """Calls a listener, and shows it the token."""
    address: str | tuple[str, int]
    if IS_UNIX:
        connection = socket.socket(socket.AF_UNIX)
        address = _unix_address(port)
    else:
        connection = socket.socket(socket.AF_INET)
        address = ("127.0.0.1", port)
    try:
        connection.connect(address)
        connection.sendall(token.encode())
    except OSError:
        connection.close()
        raise
    return connection


def _unix_address(port: int) -> str:
    folder = os.environ.get(SOCKETS_VARIABLE)
    if folder:
        return f"{folder}/{port}"
    return f"\0harness-{port}"
