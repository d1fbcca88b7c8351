"""The trainer, for an agent in the harness's own loop. A first start, a restart and a resume are all this."""

from pathlib import Path

from harness.envs import code
from harness.job import Job
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link


def main(link: Link) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    with locks.write(RunFolder(Path(link.task.folder))):
        run = Job(link)
        run.collector()
        # A trainer with a GPU has not imported torch yet, and does so now, while its sidecars start.
        from harness.rl.loop import Loop

        Loop(run).train()
    link.send(messages.Finished())
    run.close_envs()
