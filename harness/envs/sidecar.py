"""The sidecar's job: serve a host of envs to the one trainer that asked for it."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.config import schema
from harness.envs.code import unpack_code
from harness.envs.host import Host
from harness.envs.wire import Channel
from harness.errors import EnvFault
from harness.worker.link import Link, run_job
from harness.worker.pulse import Phase


def serve(link: Link) -> None:
    config = schema.validate(link.job["config"])
    if link.job["code"]:
        unpack_code(Path(link.job["code"]), link.scratch)
    host = Host(config)
    methods: dict[str, Callable[..., Any]] = {
        "describe": host.describe,
        "reset": host.reset,
        "step": host.step,
    }
    channel = Channel(socket.create_connection(("127.0.0.1", link.job["port"])))
    channel.connection.sendall(link.job["token"].encode())
    link.pulse.beat(Phase.ENV)
    while True:
        try:
            method, *arguments = channel.receive()
        except ConnectionError:
            host.close()
            return
        try:
            channel.send({"result": methods[method](*arguments)})
        except EnvFault as fault:
            channel.send({"fault": str(fault)})


if __name__ == "__main__":
    run_job(serve)
