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
    return IsolatedHost(config) if config.env.isolate else EnvHost(config)


def serve(config: Config, port: int, token: str, *, reports_errors: bool) -> None:
    """Until the caller goes. Without `reports_errors`, all but an EnvFault are left to end the process."""
    host, channel = make_host(config), Channel(rendezvous.connect(port, token), is_host=True)
    reported = Exception if reports_errors else EnvFault
    while True:
        try:
            method, *arguments = channel.receive()
        except ConnectionError:
            return host.close()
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
        del reply, arguments


def _describe(error: Exception) -> dict[str, str]:
    traceback.print_exception(error)
    message = str(error) if isinstance(error, HarnessError) else f"{error!s:.600}"
    known = (name for name, kind in reversed(KINDS.items()) if isinstance(error, kind))
    return {"error": next(known, type(error).__name__), "message": message}


if __name__ == "__main__":
    faulthandler.enable()
    start = json.load(sys.stdin)
    sys.path[:] = start["path"]
    serve(schema.validate(start["config"]), start["port"], start["token"], reports_errors=True)
    leave(0)
