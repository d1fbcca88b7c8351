"""Planning, starting and resuming a run."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from harness import durable
from harness.assets import PACKAGE_DIR
from harness.errors import HarnessError, Refused, WriteFailed
from harness.plan import planner
from harness.plan.planner import Planned
from harness.runs import inputs, locks, record, registry
from harness.runs.checkpoints import Checkpoints
from harness.runs.folder import RunFolder
from harness.runs.record import Provenance, Record
from harness.runs.verify import verify
from harness.supervise.progress import Watcher
from harness.supervise.supervisor import Assignment, Ending, Supervisor


@dataclass(frozen=True)
class Run:
    """A planned run, whose owner's lock is held."""

    folder: RunFolder
    record: Record
    planned: Planned

    def train(self, watcher: Watcher, stop_if: Callable[[], bool] = lambda: False) -> Ending:
        planned, plan = self.planned, self.planned.plan
        assignment = Assignment(
            folder=self.folder,
            config=planned.config,
            record=self.record,
            runtime=planned.runtime,
            caps=plan.caps,
            trainer_floor_bytes=plan.trainer_floor_bytes,
            spec=plan.footprint.model_dump()["spec"],
        )
        return Supervisor(assignment, watcher, stop_if).run()


@contextmanager
def create(planned: Planned, command: Sequence[str]) -> Iterator[Run]:
    folder = planned.location.folder
    try:
        with durable.writing(folder.path):
            folder.path.mkdir(parents=True)
            folder.make_subfolders()
    except WriteFailed as error:
        raise Refused(str(error)) from error
    created = datetime.now(UTC).isoformat(timespec="seconds")
    provenance = Provenance(
        command=list(command), created=created, inputs_sha256=inputs.checksums(planned.inputs)
    )
    run = Record(plan=planned.summary(), provenance=provenance, config={})
    run.inexact_reasons = planned.inexact_reasons
    with locks.own(folder):
        inputs.write(folder, planned.inputs)
        record.write_config(folder, run, planned.config)
        durable.sync_folder(folder.path.parent)
        registry.remember(folder)
        yield Run(folder, run, planned)


@contextmanager
def reopen(
    folder: RunFolder, overrides: Sequence[str], watcher: Watcher, *, from_start: bool = False
) -> Iterator[Run | None]:
    """Gives None for a run that is done and intact."""
    with locks.own(folder):
        folder.stop_request.unlink(missing_ok=True)
        run = record.read(folder)
        config = record.read_config(folder, run)
        if overrides:
            from harness.config import compose  # Hydra is slow to import.

            config = compose.amend(config, overrides)
        trained = 0 if from_start else max([run.checkpoint_step, *Checkpoints(folder).steps()])
        if config.train.steps < min(trained, run.config["train"]["steps"]):
            raise Refused(
                f"train.steps={config.train.steps} is behind the run, which is at step {trained:,}."
            )
        if run.state == "done" and config.train.steps <= trained and verify(folder).ok:
            yield None
            return
        _wait_for_last_trainer(folder, watcher)
        planned = planner.plan_again(config, folder, run, watcher.say, in_place=True)
        planned.runtime.remove_leftovers(folder)
        with durable.writing(folder.path):
            folder.make_subfolders()
        run.state, run.plan = "running", planned.summary()
        if from_start:
            _forget_training(folder, run, planned)
        record.write_config(folder, run, planned.config)
        registry.remember(folder)
        yield Run(folder, run, planned)


def detach(folder: RunFolder) -> int:
    """Hands a run that nobody owns to a supervisor with no terminal, and returns that one's process id."""
    starts, output = record.read(folder).starts, folder.spare / "detached.log"
    with durable.writing(output), output.open("wb") as file:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "harness", "resume", str(folder.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=file,
            cwd=PACKAGE_DIR.parent,
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
    while record.read(folder).starts == starts:
        if supervisor.poll() is not None and record.read(folder).starts == starts:
            raise HarnessError(f"The detached supervisor ended at once: {output.read_text(errors='replace')}")
        time.sleep(0.05)
    return supervisor.pid


def stop(folder: RunFolder) -> bool:
    """Asks a run's supervisor to checkpoint and end, and waits for that. False if there is none."""
    if not locks.is_owned(folder):
        return False
    while locks.is_owned(folder):
        with durable.writing(folder.stop_request):
            folder.stop_request.touch()
        time.sleep(0.1)
    folder.stop_request.unlink(missing_ok=True)
    return True


def _wait_for_last_trainer(folder: RunFolder, watcher: Watcher) -> None:
    try:
        with locks.write(folder):
            pass
    except Refused as busy:
        watcher.say(str(busy))


def _forget_training(folder: RunFolder, run: Record, planned: Planned) -> None:
    with locks.write(folder):
        Checkpoints(folder).keep_only(0)
        shutil.rmtree(folder.replay)
        folder.best.unlink(missing_ok=True)
        folder.make_subfolders()
    run.steps = run.checkpoint_step = 0
    run.weights_sha256 = run.recent_return = None
    run.inexact_reasons = planned.inexact_reasons
