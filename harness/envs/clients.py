"""A host of envs as the pool reaches it: in its own process, or in a sidecar.

A call is made in two halves, so that several hosts can work at once.
"""

import secrets
import socket
from contextlib import suppress
from typing import Any, Protocol

from harness.config.schema import Config
from harness.envs.wire import TOKEN_CHARACTERS, Channel
from harness.errors import CannotMakeEnv, Corrupt, EnvFault
from harness.worker.heartbeat import Phase
from harness.worker.link import Link, Stopped
from harness.worker.messages import SimGone, SimWanted

# Waits are counted in these, not read off a clock, so that time spent asleep is no hang.
TICK_S = 0.1
TOKEN_WAIT_S = 2.0


class Lost(Exception):
    """A host's process is gone, with every episode in it."""

    def __init__(self, hung_s: float | None = None) -> None:
        super().__init__("the simulator hung" if hung_s else "the simulator was lost")
        self.hung_s = hung_s


class HostClient(Protocol):
    def request(self, method: str, *arguments: Any) -> None:
        """Begins a call of one of the host's methods."""

    def result(self) -> Any:
        """Waits for that call. Raises Lost, or EnvFault."""

    def replace(self, loss: Lost) -> None:
        """Asks for a new process, whose slots are all empty."""

    def close(self) -> None: ...


def call(client: HostClient, method: str, *arguments: Any) -> Any:
    client.request(method, *arguments)
    return client.result()


def unwrap(reply: dict[str, Any]) -> Any:
    if "fault" in reply:
        raise (CannotMakeEnv if reply["in_making"] else EnvFault)(reply["fault"])
    return reply["result"]


class Patience:
    """Making an env and its first reset get the time for a start. All else gets the time for a step."""

    def __init__(self) -> None:
        self._starting = True

    def is_start(self, method: str) -> bool:
        is_start = method in ("describe", "open_camera") or (self._starting and method == "reset")
        self._starting = is_start
        return is_start


class LocalClient:
    """A failure here is the trainer's own, so the supervisor sees it."""

    def __init__(self, config: Config, link: Link) -> None:
        from harness.envs.apart import make_host  # A trainer with a sidecar never needs the env's imports.

        self._host, self._heartbeat, self._patience = make_host(config), link.heartbeat, Patience()

    def request(self, method: str, *arguments: Any) -> None:
        self._call = method, arguments

    def result(self) -> Any:
        method, arguments = self._call
        self._heartbeat.beat(Phase.ENV_START if self._patience.is_start(method) else Phase.ENV)
        result = getattr(self._host, method)(*arguments)
        self._heartbeat.beat(Phase.WORKING)
        return result

    def replace(self, loss: Lost) -> None:
        raise loss

    def close(self) -> None:
        self._heartbeat.beat(Phase.ENV)
        self._host.close()


class SidecarClient:
    """Listens on loopback, and asks the supervisor for a sidecar that will call with a secret token."""

    def __init__(self, config: Config, link: Link, index: int) -> None:
        self._env, self._link, self._index = config.env, link, index
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(TICK_S)
        self._channel: Channel | None = None
        self._ask_for_sidecar(None)

    def request(self, method: str, *arguments: Any) -> None:
        starting = self._patience.is_start(method)
        envs = len(arguments[1]) if method == "step" else 1
        self._limit_s = self._env.start_timeout_s if starting else self._env.timeout_s * envs
        self._waited_s = 0.0
        self._loss: Lost | None = None
        try:
            self._channel = self._channel or self._accept()
            self._channel.send([method, *arguments])
        except (Lost, OSError) as error:
            self._loss = error if isinstance(error, Lost) else Lost()

    def result(self) -> Any:
        if self._loss or not self._channel:
            raise self._loss or Lost()
        try:
            reply = self._channel.receive()
        except (Corrupt, OSError) as error:
            print(f"The sidecar's connection failed: {error}")
            raise Lost from error
        self._link.heartbeat.beat(Phase.WORKING)
        return unwrap(reply)

    def replace(self, loss: Lost) -> None:
        if self._link.stop_asked:  # No other would be started.
            raise Stopped
        if self._channel:
            self._channel.connection.close()
        self._channel = None
        self._ask_for_sidecar(loss.hung_s)

    def close(self) -> None:
        if self._channel:
            self._channel.connection.close()
        self._listener.close()

    def _ask_for_sidecar(self, hung_s: float | None) -> None:
        self._token, self._patience = secrets.token_hex(TOKEN_CHARACTERS // 2), Patience()
        port, where = self._listener.getsockname()[1], self._link.heartbeat.read()
        self._link.send(SimWanted(index=self._index, port=port, token=self._token, hung_s=hung_s, **where))

    def _accept(self) -> Channel:
        while True:
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                self._waiting()
                continue
            connection.settimeout(TOKEN_WAIT_S)
            with suppress(OSError):
                if secrets.compare_digest(connection.recv(TOKEN_CHARACTERS), self._token.encode()):
                    connection.settimeout(TICK_S)
                    return Channel(connection, self._waiting)
            connection.close()
            self._waiting()

    def _waiting(self) -> None:
        self._link.heartbeat.beat(Phase.WORKING)
        self._link.check_stop()
        if self._link.take(SimGone(subject=self._token)):
            raise Lost
        self._waited_s += TICK_S
        if self._waited_s >= self._limit_s:
            raise Lost(self._limit_s)
