"""An env's side of env.server: its server's address, and the wait until that server is up."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from harness.config import servers
from harness.config.schema import EnvConfig
from harness.envs.code import find
from harness.errors import CannotMakeEnv
from harness.util import ports

CHECK_EVERY_S = 0.1
NO_SERVER = (
    "env.kwargs asks for the server's address, and only a supervised run starts env.server.command. Start "
    "it yourself, and set env.server.address."
)


def kwargs_of(config: EnvConfig) -> dict[str, Any]:
    """Returns env.kwargs with the address of this process's server, which it also leaves in the variable."""
    if not config.server:
        return config.kwargs
    addresses = config.server.addresses
    if addresses and os.environ.get(servers.VARIABLE) not in addresses:  # Nobody has chosen among them.
        os.environ[servers.VARIABLE] = addresses[0]
    address = os.environ.get(servers.VARIABLE)
    if address:
        return servers.filled_arguments(config.kwargs, address)
    if servers.filled_arguments(config.kwargs, "host:0") != config.kwargs:
        raise CannotMakeEnv(NO_SERVER)
    return config.kwargs


def wait_until_up(ready: str) -> None:
    """Returns once this process's server passes the check `ready`. The supervisor limits the wait."""
    if ready == "none":
        return
    checks: dict[str, Callable[[str, int], object]] = {"connect": ports.accepts, "listen": _listens}
    check = checks.get(ready) or find("env.server.ready", ready)
    host, _, port = os.environ[servers.VARIABLE].rpartition(":")
    while True:
        with suppress(OSError):
            if check(host, int(port)):
                return
        time.sleep(CHECK_EVERY_S)


def _listens(_host: str, port: int) -> bool:
    """Says whether the system's table has a socket that waits at this port. No connection is made."""
    for each in psutil.net_connections("inet"):
        is_waiting = each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)  # The second is UDP's.
        if is_waiting and each.laddr and each.laddr.port == port:
            return True
    return False
