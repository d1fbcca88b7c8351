"""A simulator's server, in the run's own image or on this machine. It has no image of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

from harness.envs import code
from harness.errors import Refused
from harness.util import ports
from harness.worker.keeper.process_tree import describe_exit
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link, leave
from harness.worker.protocol.tasks import ServerTask

PORT_WAIT_S = 0.5
KILLED = 128  # and the signal's number, as in a shell


def main(link: Link[ServerTask]) -> None:
    task = link.task
    code.enter(task.code, link.scratch, task.config["env"])
    # So `python` is the run's, and so is a program that one of its packages has installed.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    _wait_for_port(task.port)
    try:
        server = subprocess.Popen(task.command, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise Refused(
            f"env.server.command cannot run {task.command[0]}: {error.strerror}. A program of yours comes "
            "from env.code, as ./NAME, or from env.data, env.pip or env.apt"
        ) from error
    exit_code = server.wait()
    link.send(messages.Crashed(message=describe_exit(exit_code)))
    leave(KILLED - exit_code if exit_code < 0 else exit_code)


def _wait_for_port(port: int) -> None:
    """Waits for the system to free a default port that the last server has left in use."""
    if not ports.can_listen(port):
        print(f"Waiting until port {port} is free again. With {{port}} in the command, there is no wait.")
    while not ports.can_listen(port):
        time.sleep(PORT_WAIT_S)
