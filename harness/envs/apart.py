"""A host that gives each env a process of its own, for envs that would share one simulator in one process.

The processes are the host's children, so they share its memory cap and its fate.
"""

import json
import secrets
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any

import numpy as np

from harness.config import schema
from harness.config.schema import Config
from harness.envs.clients import unwrap
from harness.envs.episodes import Outcome
from harness.envs.host import EnvHost
from harness.envs.wire import TOKEN_CHARACTERS, Channel
from harness.worker.link import leave
from harness.worker.process_tree import describe_exit

POLL_S, CLOSE_S = 0.1, 5.0


class Child:
    def __init__(self, config: Config) -> None:
        token, command = secrets.token_hex(TOKEN_CHARACTERS // 2), [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            start = {
                "port": listener.getsockname()[1],
                "token": token,
                "path": sys.path,
                "config": config.plain(),
            }
            assert self._process.stdin
            with self._process.stdin as pipe:
                pipe.write(json.dumps(start).encode())
            self.channel = Channel(self._accept(listener, token.encode()))

    def result(self) -> Any:
        try:
            reply = self.channel.receive()
        except ConnectionError:
            raise RuntimeError(f"the env's process ended ({describe_exit(self._process.wait())})") from None
        if "raised" in reply:
            raise RuntimeError(reply["raised"])
        return unwrap(reply)

    def close(self) -> None:
        self.channel.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSE_S)
        self._process.kill()
        self._process.wait()

    def _accept(self, listener: socket.socket, token: bytes) -> socket.socket:
        listener.settimeout(POLL_S)
        while self._process.poll() is None:
            with suppress(OSError):
                connection, _ = listener.accept()
                connection.settimeout(CLOSE_S)
                if secrets.compare_digest(connection.recv(len(token)), token):
                    connection.settimeout(None)
                    return connection
                connection.close()
        raise RuntimeError(f"the env's process did not start ({describe_exit(self._process.returncode)})")


class ApartHost(EnvHost):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._children: dict[int, Child] = {}

    def describe(self, slot: int) -> Any:
        return self._call("describe", slot)

    def open_camera(self, slot: int) -> Any:
        return self._call("open_camera", slot)

    def render(self, slot: int) -> Any:
        return self._call("render", slot)

    def reset(self, slot: int, seed: int, carry: Any) -> Any:
        return self._call("reset", slot, seed, carry)

    def step(self, first_slot: int, actions: np.ndarray) -> list[Outcome]:
        slots = range(first_slot, first_slot + len(actions))
        for slot, action in zip(slots, actions[:, None], strict=True):
            self._children[slot].channel.send(["step", slot, action])
        return [Outcome(*self._children[slot].result()[0]) for slot in slots]

    def drop(self, slot: int) -> None:
        if child := self._children.pop(slot, None):
            child.close()

    def close(self) -> None:
        for slot in list(self._children):
            self.drop(slot)

    def _call(self, method: str, slot: int, *arguments: Any) -> Any:
        if slot not in self._children:
            self._children[slot] = Child(self._config)
        self._children[slot].channel.send([method, slot, *arguments])
        return self._children[slot].result()


def make_host(config: Config) -> EnvHost:
    return ApartHost(config) if config.env.isolate else EnvHost(config)


def _serve() -> None:
    start = json.load(sys.stdin)
    sys.path[:] = start["path"]
    host = EnvHost(schema.validate(start["config"]))
    channel = Channel(socket.create_connection(("127.0.0.1", start["port"])))
    channel.connection.sendall(start["token"].encode())
    with suppress(ConnectionError):
        while True:
            call = channel.receive()
            try:
                reply = host.answer(*call)
            except Exception as error:
                traceback.print_exc()
                reply = {"raised": f"{type(error).__name__}: {error!s:.600}"}
            channel.send(reply)
    host.close()
    leave(0)


if __name__ == "__main__":
    _serve()
