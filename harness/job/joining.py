"""How a script's process finds its job: through the worker that started it, or else by itself."""

import atexit
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import wrapt

from harness.envs import code
from harness.errors import Refused
from harness.job.core import Job
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import NOT_EXPECTED, SCRIPT_VARIABLE, TAKEN, Link, StreamLink, leave

IMPORTED_AGAIN = (
    "job.current() is for the script's own process, and this file was imported: for env.id, say, or by "
    'multiprocessing. Put the training under `if __name__ == "__main__":`.'
)
ONE_PROCESS = (
    "A job has one training process, and this command started {} of them, as torchrun does. Start the script "
    "with plain python. Without harness.job it can run as it is, capped and restarted, but not exact."
)
OTHER_RANKS_WAIT_S = 60

_job: Job | None = None


def current(**defaults: Any) -> Job:
    """This process's job. Keywords declare the script's settings, and any other setting is then refused."""
    if not _job:
        address, os.environ[SCRIPT_VARIABLE] = os.environ.get(SCRIPT_VARIABLE), TAKEN
        if address == NOT_EXPECTED:
            raise Refused(
                "The script's imports did not show that it uses harness.job. Set agent.uses_job=true."
            )
        if address == TAKEN:
            raise Refused(IMPORTED_AGAIN)
        processes = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1
        if processes > 1:
            _refuse_several(processes, address)
        if address:
            _join(address)
        else:
            from harness.api.unsupervised import start_script

            try:
                start_script()
            except Refused as refusal:  # Its command line is at fault, and no traceback would help.
                print(refusal, file=sys.stderr)
                sys.exit(refusal.exit_code)
    elif _job.link.heartbeat.read()["phase"] == Phase.ENV_START:
        raise Refused(IMPORTED_AGAIN)
    assert _job
    if defaults:
        for word in sys.argv[1:]:
            if "=" in word and word.partition("=")[0] in defaults:
                raise Refused(f"{word} is one of the script's settings. Write agent.settings.{word}.")
        _job.settings.declare(defaults)
    return _job


def joined() -> Job | None:
    return _job


def adopt(link: Link | None) -> Job | None:
    """Makes the job that `current` gives, or with None, forgets it."""
    global _job
    _job = Job(link) if link else None
    if link:
        link.stop_must_wait = True
        wrapt.register_post_import_hook(_watch_torch, "torch")
    return _job


def _watch_torch(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    if _job:
        torch.set_num_threads(_job.config.train.threads)
        register_optimizer_step_post_hook(lambda *_: _job.updated() if _job else None)


def at_the_end(succeeded: Callable[[], None], failed: Callable[[BaseException], None]) -> None:
    """Python shows an exit handler no exit code, so `succeeded` also follows `sys.exit(1)`."""
    show, pid = sys.excepthook, os.getpid()

    def on_error(kind: type[BaseException], error: BaseException, where: Any) -> None:
        atexit.unregister(on_exit)
        show(kind, error, where)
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


def _refuse_several(processes: int, address: str | None) -> NoReturn:
    """The first rank tells the supervisor. Were another to fail first, the launcher would end the first."""
    if address and os.environ["LOCAL_RANK"] == "0":
        _join(address)
    elif address:
        time.sleep(OTHER_RANKS_WAIT_S)
    raise Refused(ONE_PROCESS.format(processes))


def _join(address: str) -> None:
    port, token, scratch = address.split(":", 2)
    try:
        connection = socket.create_connection(("127.0.0.1", int(port)))
    except ConnectionError as error:
        raise Refused("A run has one job, and an earlier process of this command had it.") from error
    connection.sendall(f"{token}\n".encode())
    link = StreamLink(Path(scratch), connection.makefile("rb"), connection.makefile("wb"))
    sys.path.append(str(Path(link.task.folder, "work")))  # for env.id, wherever the script itself lies
    code.define(link.task.config["env"].get("definitions"), link.scratch)

    def succeeded() -> None:
        if _job:
            if _job.was_stopped:
                link.send(messages.Halted())
            else:
                _job.close(draft=True)
            _job.close_envs()

    def failed(error: BaseException) -> None:
        link.report(error)
        leave(1)  # An env's threads must not keep the process alive.

    at_the_end(succeeded, failed)
    adopt(link)
