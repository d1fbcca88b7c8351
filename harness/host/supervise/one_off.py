"""Work that gives an answer from a throwaway folder, as the probe and `eval` do."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.config.schema import Config
from harness.errors import HarnessError, Refused, WriteFailed
from harness.host.claims import claims
from harness.host.runtimes.base import Runtime
from harness.host.supervise.failure import Failure
from harness.host.supervise.policy import Caps, EvalRetries
from harness.host.supervise.worker import Standby
from harness.host.supervise.worker_group import WorkerGroup
from harness.storage import inputs, locks
from harness.storage.folder import RunFolder
from harness.storage.journal import Log
from harness.util import assets, durable, filesystems
from harness.worker.protocol import messages
from harness.worker.protocol.tasks import PoolTask, TrainerTask

KEPT_LOGS = 20


@dataclass(frozen=True)
class Answer:
    fields: dict[str, Any]
    peaks: dict[str, int]


Tick = Callable[[], None]  # It is called several times a second, and may raise to end the work.
Ask = Callable[[Config, PoolTask], Answer]


class OneOffFailed(HarnessError):
    def __init__(self, failure: Failure, log: Path, error: str | None = None) -> None:
        """`error` names the kind of error, if the worker put the failure into words itself."""
        self.failure = failure
        self.log = log
        self.error = error
        self.measured: Answer | None = None  # what a probe had found by then
        self.summary = failure.detail if error else str(failure)
        super().__init__(failure.with_evidence(self.summary, log))


def scratch_root() -> Path:
    """Returns the place for throwaway folders. On network storage, an engine's root user is often nobody."""
    if sys.platform != "linux" or not filesystems.is_network(assets.cache_dir().resolve()):
        return assets.cache_dir() / "scratch"
    local = Path(f"/var/tmp/harness-scratch-{os.getuid()}")
    with suppress(FileExistsError):
        local.mkdir(0o700)
    if local.lstat().st_uid != os.getuid():
        raise Refused(f"{local} is another user's. Set HARNESS_CACHE to a folder on a local disk.")
    return local


@contextmanager
def scratch_folder(kind: str, given: inputs.Inputs) -> Iterator[RunFolder]:
    """Gives a run folder that has these inputs, and removes it afterwards."""
    try:
        root = scratch_root()
        with durable.writing(root):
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


def refill(folder: RunFolder, given: inputs.Inputs) -> None:
    """Makes a scratch folder like a new one with these inputs. A container that has mounted it may stay."""
    with durable.writing(folder.path):
        for path in [*folder.path.iterdir(), *folder.spare.iterdir()]:
            if path in (folder.log, folder.spare) or path.stem == folder.owner_lock.stem:
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        folder.make_subfolders()
    inputs.write(folder, given)


def run(
    runtime: Runtime,
    config: Config,
    folder: RunFolder,
    task: PoolTask,
    caps: Caps,
    wait: claims.Wait | None = None,
    tick: Tick = lambda: None,
) -> Answer:
    """Has a worker do one task, and returns its answer. Raises OneOffFailed if there is none."""
    with series(runtime, folder, caps, config.gpus, wait, tick) as ask:
        return ask(config, task)


@contextmanager
def series(
    runtime: Runtime,
    folder: RunFolder,
    caps: Caps,
    gpus: int,
    wait: claims.Wait | None = None,
    tick: Tick = lambda: None,
) -> Iterator[Ask]:
    """Gives a function that does as `run` does, for several tasks of one role under one claim.

    A trainer's task leaves a spare, so that the next one imports nothing.
    """

    def ask(config: Config, task: PoolTask) -> Answer:
        retries = EvalRetries()  # Only a failure in an evaluation's episode is worth another try.
        while True:
            measured: list[Answer] = []
            group = WorkerGroup(
                runtime,
                config,
                folder,
                replace(task, evaluated=retries.notes),
                caps=caps,
                claim=claim,
                log=lambda _, text: log.write(text),
                standby=standby if isinstance(task, TrainerTask) else None,
                is_one_off=True,
            )
            with group:
                sim_failure = _follow(group, retries, measured, tick)
            last_word = group.trainer.last_word
            if isinstance(last_word, messages.Finished):
                return Answer(last_word.answer, _peaks(group, measured))

            failure = sim_failure or group.trainer_failure()
            error = None
            if isinstance(last_word, messages.Failed) and failure.cause == "crash" and not sim_failure:
                error = last_word.error
            if error or sim_failure or group.trainer.was_stopped or not retries.excuse(failure):
                failed = OneOffFailed(failure, _keep_log(folder), error)
                if measured:
                    failed.measured = measured[0]
                raise failed

    demand = claims.Demand(folder.name, caps.total_bytes, gpus)
    with claims.hold(demand, runtime, wait) as claim, closing(Log(folder.log)) as log, Standby() as standby:
        yield ask


def _follow(group: WorkerGroup, retries: EvalRetries, measured: list[Answer], tick: Tick) -> Failure | None:
    """Follows the group until the trainer is gone, or returns a sidecar's failure that has no excuse.

    Each answer that a probe gives on the way is added to `measured`.
    """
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


def _peaks(group: WorkerGroup, measured: list[Answer]) -> dict[str, int]:
    """Returns the peaks. A rehearsal's further steps must not make a leaking simulator look larger."""
    peaks = dict(group.peaks())
    for answer in measured:
        for name, peak in answer.peaks.items():
            if name != "trainer":
                peaks[name] = peak
    return peaks


def _keep_log(folder: RunFolder) -> Path:
    """Copies the log out of a folder that is about to go, and returns the copy's path."""
    kept = assets.cache_dir() / "logs" / f"{folder.name}.log"
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        parts = sorted(folder.path.glob("run.log*"), reverse=True)
        kept.write_bytes(b"".join(part.read_bytes() for part in parts))
        oldest_first = sorted(kept.parent.iterdir(), key=lambda path: path.stat().st_mtime)
        for old in oldest_first[:-KEPT_LOGS]:
            old.unlink()
    return kept
