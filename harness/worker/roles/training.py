"""The trainer, for an agent in the harness's own loop. A first start, a restart and a resume are all this."""

from pathlib import Path

from harness.envs import code
from harness.job import Job
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link, run_worker
from harness.worker.roles import ahead


def main(link: Link) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    with locks.write(RunFolder(Path(link.task.folder))):
        (run := Job(link)).collector()
        from harness.rl.loop import Loop  # With a GPU only now, while a sidecar starts.

        ahead.draw_as_import_would(run.config)
        Loop(run).train()
    link.send(messages.Finished())
    run.close_envs()


if __name__ == "__main__":
    run_worker(main, ahead.import_agent)
