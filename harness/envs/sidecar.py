"""A sidecar's work: serve a host of envs to the one trainer that asked for it."""

import socket

from harness.config import schema
from harness.envs import code
from harness.envs.apart import make_host
from harness.envs.wire import Channel
from harness.worker.link import Link, run_worker


def serve(link: Link) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    host = make_host(schema.validate(link.task.config))
    channel = Channel(socket.create_connection(("127.0.0.1", link.task.port)))
    channel.connection.sendall(link.task.token.encode())
    while True:
        try:
            call = channel.receive()
        except ConnectionError:
            host.close()
            return
        channel.send(host.answer(*call))


if __name__ == "__main__":
    run_worker(serve)
