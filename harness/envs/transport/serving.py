"""Makes the host that a config asks for, and answers calls to it. As a program, it is a `Child`."""

import faulthandler
import json
import sys
import traceback
from contextlib import suppress

from harness.config import schema
from harness.config.schema import Config
from harness.envs.host import EnvHost
from harness.envs.transport.children import KINDS
from harness.envs.transport.isolated import IsolatedHost
from harness.envs.transport.wire import Channel
from harness.envs.vector.host import VectorHost
from harness.errors import EnvFault, HarnessError
from harness.worker.protocol import rendezvous
from harness.worker.protocol.link import leave


def make_host(config: Config) -> EnvHost:
    if config.env.vector:
        return VectorHost(config)
    if config.env.isolate:
        return IsolatedHost(config)
    return EnvHost(config)


def serve(config: Config, port: int, token: str, *, reports_errors: bool) -> None:
    """Answers calls until the caller goes. Without `reports_errors`, all but an EnvFault end the process."""
    host = make_host(config)
    channel = Channel(rendezvous.connect(port, token), is_host=True)
    reported = Exception if reports_errors else EnvFault
    while True:
        try:
            method, *arguments = channel.receive()
        except ConnectionError:
            host.close()
            return
        if method not in host.CALLS:
            raise KeyError(method)
        try:
            reply = {"result": getattr(host, method)(*arguments)}
        except reported as error:
            reply = _describe(error)
        with suppress(ConnectionError):  # A caller that stops may leave an answer unread.
            try:
                channel.send(reply)
            except EnvFault as too_large:
                channel.send(_describe(too_large))
        del reply, arguments  # Their arrays need not last through the next call.


def _describe(error: Exception) -> dict[str, str]:
    """Prints an error, and returns the reply that carries it."""
    traceback.print_exception(error)
    message = str(error) if isinstance(error, HarnessError) else f"{error!s:.600}"
    for name, kind in reversed(KINDS.items()):
        if isinstance(error, kind):
            return {"error": name, "message": message}
    return {"error": type(error).__name__, "message": message}


if __name__ == "__main__":
    faulthandler.enable()
    start = json.load(sys.stdin)
    sys.path[:] = start["path"]
    serve(schema.validate(start["config"]), start["port"], start["token"], reports_errors=True)
    leave(0)
