"""Work that gives an answer from a throwaway folder, as the probe and `eval` do."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, Refused, WriteFailed
from harness.host.claims import claims
from harness.host.runtimes.base import Runtime
from harness.host.supervise.failure import Failure
from harness.host.supervise.policy import Caps, EvalRetries
from harness.host.supervise.standby import Standby
from harness.host.supervise.worker_group import WorkerGroup, Workload
from harness.storage import inputs, locks
from harness.storage.folder import RunFolder
from harness.storage.journal import Log
from harness.util import assets, durable, filesystems
from harness.worker.protocol import messages

KEPT_LOGS = 20

Tick = Callable[[], None]  # It is called several times a second, and may raise to end the work.


class OneOffFailed(HarnessError):
    def __init__(self, failure: Failure, log: Path, error: str | None = None) -> None:
        """`error` names the kind of error, if the worker put the failure into words itself."""
        self.failure, self.log, self.error = failure, log, error
        self.measured: Answer | None = None  # what a probe had found by then
        self.summary = failure.detail if error else str(failure)
        super().__init__(failure.with_evidence(self.summary, log))


@dataclass(frozen=True)
class Answer:
    fields: dict[str, Any]
    peaks: dict[str, int]


def scratch_root() -> Path:
    """Not on network storage, where an engine's root user is often nobody."""
    if sys.platform != "linux" or not filesystems.is_network(assets.cache_dir().resolve()):
        return assets.cache_dir() / "scratch"
    with suppress(FileExistsError):
        (own := Path(f"/var/tmp/harness-scratch-{os.getuid()}")).mkdir(0o700)
    if own.lstat().st_uid != os.getuid():
        raise Refused(f"{own} is another user's. Set HARNESS_CACHE to a folder on a local disk.")
    return own


@contextmanager
def scratch_folder(kind: str, given: inputs.Inputs) -> Iterator[RunFolder]:
    try:
        with durable.writing(root := scratch_root()):
            root.mkdir(parents=True, exist_ok=True)
            # Resolved, since Python from the Microsoft Store sees its own folder where Docker sees none.
            folder = RunFolder(Path(tempfile.mkdtemp(dir=root, prefix=f"{kind}-")).resolve())
        try:
            with locks.own(folder):
                folder.make_subfolders()
                inputs.write(folder, given)
                yield folder
        finally:
            shutil.rmtree(folder.path, ignore_errors=True)
    except WriteFailed as error:
        raise Refused(f"{error} Set HARNESS_CACHE to a folder that can be written.") from error


def run(
    runtime: Runtime, load: Workload, caps: Caps, wait: claims.Wait | None = None, tick: Tick = lambda: None
) -> Answer:
    with series(runtime, load, caps, wait, tick) as ask:
        return ask(load)


@contextmanager
def series(
    runtime: Runtime, like: Workload, caps: Caps, wait: claims.Wait | None = None, tick: Tick = lambda: None
) -> Iterator[Callable[[Workload], Answer]]:
    """For one module and folder, asked more than once under one claim."""

    def ask(load: Workload) -> Answer:
        """Only a failure in an evaluation's episode is worth another try."""
        retries = EvalRetries()
        while True:
            attempt = replace(load, task=replace(load.task, evaluated=retries.notes))
            with WorkerGroup(
                runtime, attempt, caps, claim, lambda _, text: log.write(text), standby
            ) as group:
                sim_failure = _follow(group, retries, measured := list[Answer](), tick)
            word, failure = group.trainer.last_word, sim_failure or group.trainer_failure()
            if isinstance(word, messages.Finished):
                # The further steps of a rehearsal must not make a leaking simulator look larger.
                earlier = {
                    name: peak for each in measured for name, peak in each.peaks.items() if name != "trainer"
                }
                return Answer(word.answer, group.peaks() | earlier)
            error = word.error if isinstance(word, messages.Failed) and failure.cause == "crash" else None
            if error or sim_failure or group.trainer.was_stopped or not retries.excuse(failure):
                failed = OneOffFailed(failure, _keep_log(load.folder), None if sim_failure else error)
                failed.measured = measured[0] if measured else None
                raise failed

    demand = claims.Demand(like.folder.name, caps.total_bytes, like.config.gpus)
    with (
        claims.hold(demand, runtime, wait) as claim,
        closing(Log(like.folder.log)) as log,
        Standby() if like.task.probe else nullcontext() as standby,
    ):
        yield ask


def _follow(group: WorkerGroup, retries: EvalRetries, measured: list[Answer], tick: Tick) -> Failure | None:
    """Until the trainer is gone, or a sidecar fails with no excuse."""
    for event in group.events():
        if isinstance(event, Failure):
            if not retries.excuse(event):
                return event
        elif isinstance(event, messages.Measured):
            measured.append(Answer(event.answer, dict(group.peaks())))
        elif event:
            retries.report(event)
        else:
            tick()
    return None


def _keep_log(folder: RunFolder) -> Path:
    """The folder is about to go."""
    kept = assets.cache_dir() / "logs" / f"{folder.name}.log"
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(
            b"".join(path.read_bytes() for path in sorted(folder.path.glob("run.log*"), reverse=True))
        )
        for old in sorted(kept.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-KEPT_LOGS]:
            old.unlink()
    return kept
