"""The sidecar's job: serve a host of envs to the one trainer that asked for it."""

import socket
from pathlib import Path

from harness.config import schema
from harness.envs.code import unpack_code
from harness.envs.host import Host
from harness.envs.wire import Channel
from harness.worker.link import Link, run_job


def serve(link: Link) -> None:
    config = schema.validate(link.job["config"])
    if link.job["code"]:
        unpack_code(Path(link.job["code"]), link.scratch, config.env)
    host = Host(config)
    channel = Channel(socket.create_connection(("127.0.0.1", link.job["port"])))
    channel.connection.sendall(link.job["token"].encode())
    while True:
        try:
            call = channel.receive()
        except ConnectionError:
            host.close()
            return
        channel.send(host.answer(*call))


if __name__ == "__main__":
    run_job(serve)
