"""A sidecar's work: serve a host of envs to the one trainer that asked for it."""

from harness.config import schema
from harness.envs import code
from harness.envs.transport import serving
from harness.worker.protocol.link import Link, run_worker


def serve(link: Link) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    serving.serve(schema.validate(link.task.config), link.task.port, link.task.token, reports_errors=False)


if __name__ == "__main__":
    run_worker(serve)
