"""A probe that needs a GPU, as a Slurm job, since a login node has none. As a program, it is that job."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.config import frozen
from harness.config.schema import Config
from harness.errors import HarnessError, Refused
from harness.host.claims import claims
from harness.host.plan import footprint, slurm_jobs
from harness.host.plan.footprint import EnvFailed, Footprint
from harness.host.runtimes import choose
from harness.host.slurm import commands
from harness.storage import configs, inputs
from harness.storage.folder import RunFolder
from harness.storage.inputs import Inputs
from harness.util import durable
from harness.util.units import GIB

TIME_S = 20 * 60
MEMORY_BYTES = 4 * GIB
POLL_S = 0.5
ASK_SLURM_S = 10.0
ANSWER = "answer.json"


def measure(config: Config, given: Inputs, shared: Path, say: Callable[[str], None]) -> Footprint:
    """Sends the probe to Slurm, and waits for its answer. `shared` is a folder that the nodes see."""
    with ExitStack() as ending:
        folder = RunFolder(Path(tempfile.mkdtemp(dir=shared, prefix=".probe-")))
        ending.callback(shutil.rmtree, folder.path, ignore_errors=True)
        inputs.write(folder, given)
        durable.write(folder.config, frozen.dump(config))
        memory_bytes = config.budget.memory or MEMORY_BYTES
        request = slurm_jobs.request(config, memory_bytes, folder)
        request = replace(request, time_s=min(request.time_s or TIME_S, TIME_S))
        commands.check(request)
        job = commands.submit(
            request, slurm_jobs.command("harness.host.plan.probe_job", folder.path, memory_bytes)
        )
        ending.callback(commands.cancel, [job])
        say(f"The probe needs a GPU, so it runs as Slurm job {job}. Waiting for it.")
        found = _wait_for_answer(folder, job)
    if found.get("error") == EnvFailed.__name__:
        raise EnvFailed(found["message"])
    if "error" in found:
        raise Refused(found["message"])
    return Footprint.model_validate(found)


def _wait_for_answer(folder: RunFolder, slurm_job: str) -> dict[str, Any]:
    answer = folder.path / ANSWER
    ask_at = time.monotonic() + ASK_SLURM_S
    # Listing the folder gets past what NFS remembers of a missing file.
    while answer not in folder.path.iterdir():
        time.sleep(POLL_S)
        if time.monotonic() >= ask_at:
            ask_at += ASK_SLURM_S
            if slurm_job not in commands.queue() and answer not in folder.path.iterdir():
                raise Refused(f"The probe's job ended with no answer. {_last_words(folder)}")
    return json.loads(answer.read_bytes())


def _last_words(folder: RunFolder) -> str:
    with suppress(OSError):
        return f"It said: {folder.slurm_log.read_text(errors='replace')[-1000:]}"
    return f"It wrote no log, so its node may not see {folder.path.parent}."


def main(folder: RunFolder, memory_bytes: int) -> None:
    config = configs.parse(folder.config.read_bytes()).here()
    given = {path.name: path.read_bytes() for path in (folder.code, folder.start_weights) if path.exists()}
    try:
        turn = claims.Turn(memory_bytes, lambda _: None)
        runtime = choose.choose(config, print)
        answer = footprint.measure(config, runtime, given, print, turn).model_dump_json()
    except HarnessError as error:
        answer = json.dumps({"error": type(error).__name__, "message": str(error)})
    durable.replace(folder.path / ANSWER, answer.encode())


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
