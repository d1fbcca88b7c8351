"""A sidecar, which serves envs to the one worker that asked for it."""

from harness.config import schema
from harness.envs import code
from harness.envs.transport import serving
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import SidecarTask


def main(link: Link[SidecarTask]) -> None:
    task = link.task
    code.enter(task.code, link.scratch, task.config["env"])
    serving.serve(schema.validate(task.config), task.port, task.token, reports_errors=False)
