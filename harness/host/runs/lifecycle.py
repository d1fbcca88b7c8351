"""Making, opening, detaching and stopping a run. Single runs and a sweep's jobs both go through here."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from harness.config.schema import Config
from harness.errors import HarnessError, Refused, WriteFailed
from harness.host.claims import claims, registry
from harness.host.plan import planner
from harness.host.plan.planner import Planned
from harness.host.runs import code_updates, false_starts, putting_aside, reopening
from harness.host.slurm import commands
from harness.host.supervise.deadline import Deadline
from harness.host.supervise.progress import Watcher
from harness.host.supervise.supervisor import Ending, Supervisor
from harness.host.trackers import following
from harness.storage import inputs, locks, record
from harness.storage.folder import Folder, RunFolder
from harness.storage.journal import Journal
from harness.storage.record import Provenance, Record
from harness.util import durable
from harness.util.assets import PACKAGE_DIR

Fill = Callable[[Record], None]  # gives a fork's new folder and record what it has of its parent


@dataclass(frozen=True)
class Run:
    """A planned run, whose owner's lock is held. So is its share of the machine, unless it goes to Slurm."""

    folder: RunFolder
    record: Record
    planned: Planned
    claim: claims.Claim | None

    def train(
        self,
        watcher: Watcher,
        stop_if: Callable[[], bool] = lambda: False,
        stop_at: int = 0,
        deadline: Deadline | None = None,
    ) -> Ending:
        """Supervises the run until its end, or until `stop_if`, `stop_at` or the deadline stops it."""
        assert self.claim
        config = self.planned.config
        if deadline:
            deadline.limit_s = config.train.time_limit
        with following.followed(self.folder, config.track, watcher.say):
            supervisor = Supervisor(
                self.folder,
                self.record,
                self.planned,
                self.claim,
                watcher,
                stop_if=stop_if,
                stop_at=stop_at,
                deadline=deadline,
            )
            ending = supervisor.run()
        if ending.state == "done":
            registry.release_image(self.folder)
        return ending


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def create(planned: Planned, command: Sequence[str], fill: Fill | None = None) -> Iterator[Run]:
    """Claims room for a new run, makes its folder, and holds its owner's lock."""
    folder = planned.location.folder
    with claims.hold(_demand(planned), planned.runtime) as claim:
        lay_out(planned, command, fill)
        with locks.own(folder):
            yield Run(folder, record.read(folder), planned, claim)


def lay_out(planned: Planned, command: Sequence[str], fill: Fill | None = None) -> None:
    """Makes the folder of a run that has not started, which `reopen` can take up."""
    folder = planned.location.folder
    try:
        with durable.writing(folder.path):
            folder.path.mkdir(parents=True)
            folder.make_subfolders()
    except WriteFailed as error:
        raise Refused(str(error)) from error
    with false_starts.marked(folder, command):
        _fill_folder(planned, command, fill)
    durable.sync_folder(folder.path.parent)
    registry.remember(folder, planned.runtime.image_id)


def _fill_folder(planned: Planned, command: Sequence[str], fill: Fill | None) -> None:
    folder = planned.location.folder
    provenance = Provenance(
        command=list(command),
        created=now(),
        inputs_sha256=inputs.checksums(planned.inputs),
        asked=planned.asked.plain() if planned.asked else None,
    )
    run = Record(
        state="stopped",
        message="It has not started.",
        plan=planned.summary(),
        provenance=provenance,
        config={},
    )
    run.inexact_reasons = planned.inexact_reasons
    inputs.write(folder, planned.inputs)
    if fill:
        fill(run)
    record.write_config(folder, run, planned.config)


@contextmanager
def reopen(
    folder: RunFolder,
    overrides: Sequence[str],
    watcher: Watcher,
    *,
    from_start: bool = False,
    turn: claims.Turn | None = None,
    is_here: bool = False,
    asked: Config | None = None,
) -> Iterator[Run | None]:
    """Takes up a stored run, and holds its owner's lock. Gives None for a run that is done and intact.

    With `is_here`, it trains on this machine whatever its launcher. `asked` is a command that is run again.
    """
    with locks.own(folder):
        folder.stop_request.unlink(missing_ok=True)
        run = record.read(folder)
        false_starts.unmark(folder)
        change = reopening.read_change(folder, run, overrides, asked, watcher.say)
        step = 0 if from_start else reopening.trained_steps(folder, run)
        reopening.require_not_behind(run, change.config, step)
        is_done = not from_start and reopening.is_done(run, change.config, step)
        if is_done and change.new_code:
            raise Refused(
                f"{folder.name} is done, so other code has nothing to train. Raise train.steps too."
            )
        reopening.wait_for_last_trainer(folder, watcher.say)
        if is_done and reopening.repair(folder, watcher.say):
            yield None
            return
        if run.state == "failed" and not (change.code_path or asked):
            reopening.mention_other_code(folder, run, change.config, watcher.say)

        planned = _plan_again(folder, run, change, watcher, turn, is_here=is_here, from_start=from_start)
        is_sent = planned.config.launcher.is_slurm
        summary = planned.summary()
        # A run that trains inside its Slurm job keeps launcher=slurm in its stored config.
        config = planned.config.model_copy(update={"launcher": change.config.launcher})
        planned = replace(planned, config=config)
        with _place(planned, turn, is_sent=is_sent) as claim:
            with durable.writing(folder.path):
                folder.make_subfolders(is_new=step == 0)
            run.state = "stopped" if is_sent else "running"
            run.plan = summary
            if from_start:
                _begin_anew(folder, run, planned, watcher)
            if change.new_code:
                _update_code(folder, run, planned, change.new_code, step)
                watcher.say(f"From step {step:,} on, the run has the code that is now in {change.code_path}.")
            record.write_config(folder, run, planned.config)
            registry.remember(folder, planned.runtime.image_id)
            yield Run(folder, run, planned, claim)


def _plan_again(
    folder: RunFolder,
    run: Record,
    change: reopening.Change,
    watcher: Watcher,
    turn: claims.Turn | None,
    *,
    is_here: bool,
    from_start: bool,
) -> Planned:
    """Plans the next start, and removes the containers that the last one has left."""
    config = change.config
    if change.code_path:
        config = config.but(env={"code": str(change.code_path)})
    if is_here:
        config = config.here()
    planned = planner.plan_again(
        config,
        folder,
        run,
        watcher.say,
        in_place=True,
        turn=turn,
        code=change.new_code,
        from_start=from_start,
    )
    planned.runtime.remove_leftovers(folder)
    return planned


@contextmanager
def _place(planned: Planned, turn: claims.Turn | None, *, is_sent: bool) -> Iterator[claims.Claim | None]:
    """Holds the run's share of this machine. For a run that is sent, it only checks that Slurm takes it."""
    if is_sent:
        commands.check(planned.request())
        yield None
        return
    wait = turn.wait if turn else None
    with claims.hold(_demand(planned), planned.runtime, wait) as claim:
        yield claim


def _begin_anew(folder: RunFolder, run: Record, planned: Planned, watcher: Watcher) -> None:
    """Puts the results aside, and sets the record back to that of a run that has not trained."""
    old = putting_aside.put_aside(folder)
    if old:
        watcher.say(f"Its weights, tables and results are kept in {old}. Only its replay is deleted.")
    run.steps = 0
    run.checkpoint_step = 0
    run.weights_sha256 = None
    run.recent_return = None
    run.end_reason = None
    run.skipped = []
    run.mended = []
    run.errors = 0
    run.last_error = None
    run.inexact_reasons = planned.inexact_reasons
    run.provenance.parents = []
    run.provenance.rewinds = 0
    run.provenance.begun_anew = now()


def _update_code(folder: RunFolder, run: Record, planned: Planned, archive: bytes, step: int) -> None:
    run.inexact_reasons = list(dict.fromkeys(run.inexact_reasons + planned.inexact_reasons))
    code_updates.adopt(folder, run, archive, step)
    with closing(Journal(folder, run)) as journal:
        journal.event("mended", step, sha256=run.mended[-1].after)


def detach(folder: Folder, count_starts: Callable[[], int]) -> int:
    """Hands a run or sweep that nobody owns to a supervisor with no terminal. Returns its process id."""
    starts = count_starts()
    output = folder.spare / "detached.log"
    with durable.writing(output), output.open("wb") as file:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "harness", "resume", str(folder.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=file,
            cwd=PACKAGE_DIR.parent,
            start_new_session=True,
            # With DETACHED_PROCESS, its children would open a console, and closing that would kill them.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    while count_starts() == starts:
        if supervisor.poll() is not None and count_starts() == starts:
            raise HarnessError(f"The detached supervisor ended at once: {output.read_text(errors='replace')}")
        time.sleep(0.05)
    return supervisor.pid


def in_background(folder: Folder, pid: int) -> str:
    return with_commands(f"Training in the background, as process {pid}.", folder)


def with_commands(words: str, folder: Folder) -> str:
    """Returns the words, followed by the commands that show and stop this run or sweep."""
    lines = [f"  python -m harness {name} {shlex.quote(str(folder.path))}" for name in ("status", "stop")]
    return "\n".join([words, *lines])


def stop(folder: Folder) -> bool:
    """Asks a run's or sweep's owner to checkpoint and end, and waits. Says whether there was one."""
    if not locks.is_owned(folder):
        return False
    while locks.is_owned(folder):
        with durable.writing(folder.stop_request):
            folder.stop_request.touch()
        time.sleep(0.1)
    folder.stop_request.unlink(missing_ok=True)
    return True


def _demand(planned: Planned) -> claims.Demand:
    return claims.Demand(str(planned.location.folder.path), planned.plan.memory_bytes, planned.config.gpus)
