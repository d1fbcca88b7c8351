"""The trainer, for an agent in the harness's own loop. A first start, a restart and a resume are all this."""

from pathlib import Path

from harness.envs import code
from harness.job import Job
from harness.runs import locks
from harness.runs.folder import RunFolder
from harness.train import ahead
from harness.worker import messages
from harness.worker.link import Link, run_worker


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
