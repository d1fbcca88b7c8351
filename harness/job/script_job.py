"""Holds the one job of a script's process, and sees to its end. Whoever starts that job puts it here."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import wrapt

from harness.job.core import Job
from harness.worker.protocol.link import Link, leave

_job: Job | None = None


def joined() -> Job | None:
    """Returns the script's job, or None if it has none yet."""
    return _job


def adopt(link: Link | None) -> Job | None:
    """Makes the job that `job.current()` gives, and returns it. With None, forgets it."""
    global _job
    if not link:
        _job = None
        return None
    _job = Job(link)
    link.stop_must_wait = True
    wrapt.register_post_import_hook(_watch_torch, "torch")
    return _job


def _watch_torch(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    if _job:
        torch.set_num_threads(_job.config.train.threads)
        register_optimizer_step_post_hook(_after_optimizer_step)


def _after_optimizer_step(*_: Any) -> None:
    if _job:
        _job.updated()


def at_the_end(succeeded: Callable[[], None], failed: Callable[[BaseException], None]) -> None:
    """Calls one of the two when this process ends, and neither in a process that it forks.

    Python shows an exit handler no exit code, so `succeeded` also follows `sys.exit(1)`.
    """
    show_error = sys.excepthook
    pid = os.getpid()

    def on_error(kind: type[BaseException], error: BaseException, where: Any) -> None:
        atexit.unregister(on_exit)
        show_error(kind, error, where)
        if os.getpid() == pid:
            failed(error)

    def on_exit() -> None:
        try:
            if os.getpid() == pid:
                succeeded()
        except Exception as error:
            traceback.print_exc()
            failed(error)
            leave(1)

    sys.excepthook = on_error
    atexit.register(on_exit)
