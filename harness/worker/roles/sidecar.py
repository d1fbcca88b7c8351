"""A sidecar, which serves envs to the one worker that asked for it."""

from harness.config import schema
from harness.envs import code, served
from harness.envs.transport import serving
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import SidecarTask


def main(link: Link[SidecarTask]) -> None:
    task = link.task
    code.enter(task.code, link.scratch, task.config["env"])
    config = schema.validate(task.config)
    if config.env.own_server:
        served.wait_until_up(config.env.own_server.ready)
        link.send(messages.ServerUp())
    serving.serve(config, task.port, task.token, reports_errors=False)
