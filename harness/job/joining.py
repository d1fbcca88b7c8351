"""How a script's process finds its job: through the worker that started it, or else by itself."""

import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from harness.envs import code
from harness.errors import Refused
from harness.job.core import Job
from harness.job.script_job import adopt, at_the_end, joined
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import NOT_EXPECTED, SCRIPT_VARIABLE, TAKEN, call_back, leave

IMPORTED_AGAIN = (
    "job.current() is for the script's own process, and this file was imported: for env.id, say, or by "
    'multiprocessing. Put the training under `if __name__ == "__main__":`.'
)
ONE_PROCESS = (
    "A job has one training process, and this command started {} of them, as torchrun does. Start the script "
    "with plain python. Without harness.job it can run as it is, capped and restarted, but not exact."
)
OTHER_RANKS_WAIT_S = 60


def current(**defaults: Any) -> Job:
    """Returns this process's job.

    `defaults` declare the script's settings, with their default values. Any other setting is then refused.
    """
    run = joined()
    if not run:
        _start()
        run = joined()
        assert run
    elif run.link.heartbeat.read()["phase"] == Phase.ENV_START:
        raise Refused(IMPORTED_AGAIN)
    if defaults:
        for word in sys.argv[1:]:
            if "=" in word and word.partition("=")[0] in defaults:
                raise Refused(f"{word} is one of the script's settings. Write agent.settings.{word}.")
        run.settings.declare(defaults)
    return run


def _start() -> None:
    address = os.environ.get(SCRIPT_VARIABLE)
    os.environ[SCRIPT_VARIABLE] = TAKEN
    if address == NOT_EXPECTED:
        raise Refused("The script's imports did not show that it uses harness.job. Set agent.uses_job=true.")
    if address == TAKEN:
        raise Refused(IMPORTED_AGAIN)
    if "LOCAL_RANK" in os.environ:
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        if processes > 1:
            _refuse_several(processes, address)
    if address:
        _join(address)
    else:
        _start_unsupervised()


def _start_unsupervised() -> None:
    from harness.api.unsupervised import start_script  # Only such a script needs the host's code.

    try:
        start_script()
    except Refused as refusal:  # Its command line is at fault, and no traceback would help.
        print(refusal, file=sys.stderr)
        sys.exit(refusal.exit_code)


def _refuse_several(processes: int, address: str | None) -> NoReturn:
    """Refuses a launcher's several processes.

    The first rank tells the supervisor. The others wait, or else the launcher would end the first too soon.
    """
    if address and os.environ["LOCAL_RANK"] == "0":
        _join(address)
    elif address:
        time.sleep(OTHER_RANKS_WAIT_S)
    raise Refused(ONE_PROCESS.format(processes))


def _join(address: str) -> None:
    """Calls back the worker that started this script, and makes the job on that link."""
    try:
        link = call_back(address)
    except ConnectionError as error:
        raise Refused("A run has one job, and an earlier process of this command had it.") from error
    sys.path.append(str(Path(link.task.folder, "work")))  # for env.id, wherever the script itself lies
    code.define(link.task.config["env"].get("definitions"), link.scratch)

    def succeeded() -> None:
        run = joined()
        if not run:
            return
        if run.was_stopped:
            link.send(messages.Halted())
        else:
            run.close(draft=True)
        run.close_envs()

    def failed(error: BaseException) -> None:
        link.report(error)
        leave(1)  # An env's threads must not keep the process alive.

    at_the_end(succeeded, failed)
    adopt(link)
