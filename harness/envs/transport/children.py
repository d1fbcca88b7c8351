"""A host of envs in a child process, which shares its parent's memory cap and its fate."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

from harness import errors
from harness.config.schema import Config
from harness.envs.transport.wire import Channel
from harness.worker.keeper.process_tree import describe_exit
from harness.worker.protocol.rendezvous import Listener

CLOSE_S = 5.0
# The errors that are told apart by their class, a subclass after its base. Any other keeps only its name.
KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (errors.EnvFault, errors.CannotMakeEnv, errors.Refused, errors.WriteFailed, MemoryError)
}


class ChildEnded(RuntimeError):
    def __init__(self, code: int) -> None:
        self.how = describe_exit(code)
        super().__init__(f"the env's process ended ({self.how})")


class Child:
    """A process that serves a host. It starts at once, and is first waited for when it is called."""

    def __init__(self, config: Config, variables: dict[str, str] | None = None) -> None:
        self._listener = Listener()
        self._channel: Channel | None = None
        start = {
            "port": self._listener.port,
            "token": self._listener.new_token(),
            "path": sys.path,
            "config": config.plain(),
        }
        command = [sys.executable, "-P", "-m", "harness.envs.transport.serving"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | (variables or {}))
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(start).encode())

    def request(self, method: str, *arguments: Any) -> None:
        with suppress(ChildEnded, ConnectionError):  # `result` finds that out again.
            if not self._channel:
                self._channel = Channel(self._listener.accept(self._require_life))
                self._listener.close()
            self._channel.send([method, *arguments])

    def result(self) -> Any:
        try:
            reply = self._channel.receive() if self._channel else None
        except ConnectionError:
            reply = None
        if reply is None:
            raise ChildEnded(self._process.wait())
        return unwrap(reply)

    def close(self, patience_s: float | None = CLOSE_S) -> None:
        self._listener.close()
        if self._channel:
            self._channel.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience_s)
        self._process.kill()
        self._process.wait()

    def _require_life(self) -> None:
        code = self._process.poll()
        if code is not None:
            raise ChildEnded(code)


def unwrap(reply: dict[str, Any]) -> Any:
    """Returns a call's result, or raises its error."""
    name = reply.get("error")
    if name:
        kind = KINDS.get(name) or type(name, (RuntimeError,), {})
        raise kind(reply["message"])
    return reply["result"]
