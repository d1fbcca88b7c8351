"""Making, opening, detaching and stopping a run. Single runs and a sweep's jobs both go through here."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from harness.config import compose
from harness.config.schema import Config
from harness.errors import HarnessError, Refused, WriteFailed
from harness.host.claims import claims, registry
from harness.host.plan import planner
from harness.host.plan.planner import Planned
from harness.host.runs import false_starts, mending, putting_aside, rerunning
from harness.host.runs.verify import verify
from harness.host.slurm import commands
from harness.host.supervise.deadline import Deadline
from harness.host.supervise.progress import Watcher
from harness.host.supervise.supervisor import Assignment, Ending, Supervisor
from harness.host.trackers import following
from harness.storage import inputs, locks, record
from harness.storage.checkpoints import Checkpoints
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
        assert self.claim
        planned, plan = self.planned, self.planned.plan
        if deadline:
            deadline.limit_s = planned.config.train.time_limit
        assignment = Assignment(
            folder=self.folder,
            config=planned.config,
            record=self.record,
            runtime=planned.runtime,
            caps=plan.caps,
            claim=self.claim,
            trainer_floor_bytes=plan.trainer_floor_bytes,
            spec=plan.footprint.model_dump()["spec"],
            stop_at=stop_at,
        )
        with following.followed(self.folder, planned.config.track, watcher.say):
            ending = Supervisor(assignment, watcher, stop_if, deadline).run()
        if ending.state == "done":
            registry.release_image(self.folder)
        return ending


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def create(planned: Planned, command: Sequence[str], fill: Fill | None = None) -> Iterator[Run]:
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
    """Gives None for a run that is done and intact.

    With `is_here`, it trains on this machine whatever its launcher. `asked` is a command that is run again.
    """
    with locks.own(folder):
        folder.stop_request.unlink(missing_ok=True)
        run = record.read(folder)
        false_starts.unmark(folder)
        config = record.read_config(folder, run)
        mending.settle(folder, run)
        others, code = compose.without_code(overrides)
        if asked:
            config = rerunning.with_changes(config, run, asked, folder)
            run.provenance.asked = asked.plain()
            _mention_other_code(folder, run, config, watcher, is_a_command=True)
        if others:
            config = compose.amend(config, others)
        mending.require_code_for_include(run, config, code)
        new_code = mending.other_code(folder, run, config, code, watcher.say) if code is not None else None
        if code and new_code:
            mending.require_related(folder, new_code, code)
        trained = 0 if from_start else max([run.checkpoint_step, *Checkpoints(folder).steps()])
        if config.train.steps < min(trained, run.config["train"]["steps"]):
            raise Refused(
                f"train.steps={config.train.steps} is behind the run, which is at step {trained:,}."
            )
        is_done = run.state == "done" and not from_start and (run.end_reason or config.train.steps <= trained)
        if is_done and new_code:
            raise Refused(
                f"{folder.name} is done, so other code has nothing to train. Raise train.steps too."
            )
        _wait_for_last_trainer(folder, watcher)
        if is_done and _is_intact(folder, watcher):
            yield None
            return
        if run.state == "failed" and not (code or asked):
            _mention_other_code(folder, run, config, watcher)
        if code:
            config = config.but(env={"code": str(Path(code).expanduser().resolve())})
        planned = planner.plan_again(
            config.here() if is_here else config,
            folder,
            run,
            watcher.say,
            in_place=True,
            turn=turn,
            code=new_code,
        )
        planned.runtime.remove_leftovers(folder)
        is_sent, summary = planned.config.launcher.is_slurm, planned.summary()
        planned = replace(planned, config=planned.config.model_copy(update={"launcher": config.launcher}))
        if is_sent:
            commands.check(planned.request())
        holding = claims.hold(_demand(planned), planned.runtime, turn.wait if turn else None)
        with nullcontext() if is_sent else holding as claim:
            with durable.writing(folder.path):
                folder.make_subfolders(is_new=not trained)
            run.state, run.plan = "stopped" if is_sent else "running", summary
            if from_start:
                _begin_anew(folder, run, planned, watcher)
            if new_code:
                run.inexact_reasons = list(dict.fromkeys(run.inexact_reasons + planned.inexact_reasons))
                mending.adopt(folder, run, new_code, trained)
                with closing(Journal(folder, run)) as journal:
                    journal.event("mended", trained, sha256=run.mended[-1].after)
                watcher.say(
                    f"From step {trained:,} on, the run has the code that is now in {config.env.code}."
                )
            record.write_config(folder, run, planned.config)
            registry.remember(folder, planned.runtime.image_id)
            yield Run(folder, run, planned, claim)


def detach(folder: Folder, count_starts: Callable[[], int]) -> int:
    """Hands a run or sweep that nobody owns to a supervisor with no terminal. Returns its process id."""
    starts, output = count_starts(), folder.spare / "detached.log"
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
    lines = [f"  python -m harness {name} {shlex.quote(str(folder.path))}" for name in ("status", "stop")]
    return "\n".join([words, *lines])


def stop(folder: Folder) -> bool:
    """Asks a run's or sweep's owner to checkpoint and end, and waits for that. False if there is none."""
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


def _wait_for_last_trainer(folder: RunFolder, watcher: Watcher) -> None:
    try:
        with locks.write(folder):
            pass
    except Refused as busy:
        watcher.say(str(busy))


def _is_intact(folder: RunFolder, watcher: Watcher) -> bool:
    verdict = verify(folder, repair=True, may_give_up=False)
    for problem in verdict.repaired:
        watcher.say(f"Repaired: {problem}")
    return verdict.ok


def _mention_other_code(
    folder: RunFolder, run: Record, config: Config, watcher: Watcher, *, is_a_command: bool = False
) -> None:
    remedy = f"use: python -m harness resume {shlex.quote(str(folder.path))}" if is_a_command else "add"
    with suppress(Refused):
        if config.env.code and mending.other_code(folder, run, config, config.env.code):
            watcher.say(
                f"The code in {config.env.code} has changed, and the run goes on with its own, "
                f"older copy. To take the new code, {remedy} {shlex.quote(f'env.code={config.env.code}')}."
            )


def _begin_anew(folder: RunFolder, run: Record, planned: Planned, watcher: Watcher) -> None:
    old = putting_aside.put_aside(folder)
    if old:
        watcher.say(f"Its weights, tables and results are kept in {old}. Only its replay is deleted.")
    run.skipped, run.mended, run.errors, run.last_error = [], [], 0, None
    run.steps = run.checkpoint_step = 0
    run.provenance.parents, run.provenance.begun_anew = [], now()
    run.weights_sha256 = run.recent_return = run.end_reason = None
    run.inexact_reasons = planned.inexact_reasons
