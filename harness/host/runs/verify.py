"""Reads every stored byte of a run against its checksum. It changes nothing, unless it is asked to repair."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from harness.errors import Corrupt, HarnessError
from harness.host.runs import code_updates
from harness.replay import format1, opening
from harness.replay.store import Store
from harness.storage import inputs, policies, record, tables
from harness.storage.checkpoints import Checkpoints, Stored, summarize
from harness.storage.folder import RunFolder
from harness.storage.record import Record
from harness.storage.tables import Table
from harness.util.trees import State

MAX_REPLAY_PROBLEMS = 20
OUT_OF_REACH = "replay/ is empty or missing. Bring it back, or give it up with `verify --repair`."
GIVEN_UP = (
    "replay/ is given up, so `resume` goes on without it. Until then, you can still put its files back."
)


@dataclass
class Verdict:
    """What `verify` found."""

    problems: list[str] = field(default_factory=list)
    good_checkpoints: list[int] = field(default_factory=list)  # that a run can go on from, losing nothing
    bad_checkpoints: list[int] = field(default_factory=list)
    repairable: list[str] = field(default_factory=list)  # those of the problems that can be repaired
    repaired: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def spoil(self, step: int) -> None:
        """Moves a checkpoint from the good ones to the bad ones."""
        self.good_checkpoints = [each for each in self.good_checkpoints if each != step]
        self.bad_checkpoints = sorted({*self.bad_checkpoints, step})

    def check(self, action: Callable[[], object]) -> None:
        """Calls the action, and takes its failure for a problem."""
        try:
            action()
        except HarnessError as error:
            self.problems.append(str(error))

    def note(self, problem: str, *, is_repaired: bool) -> None:
        """Adds a problem that can be repaired, or that has been."""
        lists = [self.repaired] if is_repaired else [self.problems, self.repairable]
        for listed in lists:
            if problem not in listed:
                listed.append(problem)


def verify(folder: RunFolder, *, repair: bool = False, may_give_up: bool = True) -> Verdict:
    """Checks all of a run's files, and with `repair` rewrites those that it can.

    A repair that `may_give_up` lets the run go on without a replay of which no file is left.
    """
    run = record.read(folder)
    verdict = Verdict()
    _check_record(folder, run, verdict, repair)
    stored = Checkpoints(folder).all()
    good = _check_checkpoints(folder, run, stored, verdict, repair)

    replays = {step: replay for step, replay in good.items() if replay}
    if replays and repair and may_give_up and opening.is_out_of_reach(folder.replay):
        opening.give_up(folder.replay)
    if replays and (opening.is_out_of_reach(folder.replay) or opening.is_given_up(folder.replay)):
        spoiled = set(replays)
        verdict.problems.append(GIVEN_UP if opening.is_given_up(folder.replay) else OUT_OF_REACH)
    else:
        spoiled = _check_replay(folder, replays, verdict, repair)

    verdict.good_checkpoints = sorted(good)
    damaged = {checkpoint.step for checkpoint in stored if not checkpoint.is_spare} - good.keys()
    for step in spoiled | damaged:
        verdict.spoil(step)
    verdict.problems = list(dict.fromkeys(verdict.problems))
    return verdict


def _check_checkpoints(
    folder: RunFolder, run: Record, stored: Sequence[Stored], verdict: Verdict, repair: bool
) -> dict[int, State | None]:
    """Returns the replay's state in each checkpoint that is whole and has its tables, by step."""
    if run.checkpoint_step > max((checkpoint.step for checkpoint in stored), default=0):
        verdict.problems.append(f"The checkpoint at step {run.checkpoint_step:,} is missing.")
    good: dict[int, State | None] = {}
    for checkpoint in stored:
        step = checkpoint.step
        if step in good or (checkpoint.is_spare and good):
            continue
        try:
            state = checkpoint.read()
        except Corrupt as error:
            if not checkpoint.is_spare:
                verdict.problems.append(f"ckpt/{step}: {error}.")
            continue
        if checkpoint.is_spare and tables.lost(folder, state["tables"]):
            continue  # The run has since gone another way.
        if _check_tables(folder, state["tables"], verdict, repair):
            good[step] = state.get("replay")
        if step == run.checkpoint_step and summarize(state)["weights_sha256"] != run.weights_sha256:
            verdict.problems.append(f"run.json's weights_sha256 is not that of ckpt/{step}.")
    return good


def _check_record(folder: RunFolder, run: Record, verdict: Verdict, repair: bool) -> None:
    try:
        record.parse(folder.record)
    except Corrupt as error:
        if repair:
            run.write(folder)
        verdict.note(str(error), is_repaired=repair)
    verdict.check(lambda: record.read_config(folder, run))
    verdict.check(lambda: inputs.read(folder, run.provenance.inputs_sha256))
    verdict.check(lambda: policies.best(folder))
    for path in policies.snapshot_paths(folder).values():
        verdict.check(partial(policies.read, path))
    for update in run.mended:
        verdict.check(partial(code_updates.version, folder, update.before))
    for parent in run.provenance.parents:
        for sha256 in parent.code_checksums:
            verdict.check(partial(code_updates.version, folder, sha256))


def _check_tables(folder: RunFolder, states: State, verdict: Verdict, repair: bool) -> bool:
    """Says whether each table has a good copy."""
    are_good = True
    for name, state in states.items():
        table = Table(folder, folder.path / name)
        damaged = table.damaged_copies(state)
        texts = [f"{path.relative_to(folder.path)} fails its checksum." for path in damaged]
        if len(damaged) > 1:
            verdict.problems += texts
            are_good = False
        elif damaged:
            if repair:
                table.repair_copy(state)
            verdict.note(texts[0], is_repaired=repair)
    return are_good


def _check_replay(folder: RunFolder, replays: dict[int, State], verdict: Verdict, repair: bool) -> set[int]:
    """Returns the steps of the checkpoints that have lost transitions. `replays` has the newest first."""
    spoiled: set[int] = set()
    whole: set[object] = set()  # What has lost nothing is not read again for an older checkpoint.
    most_problems = len(verdict.problems) + MAX_REPLAY_PROBLEMS

    def those_that_fit(texts: list[str]) -> list[str]:
        return texts[: max(0, most_problems - len(verdict.problems))]

    for step, state in replays.items():
        if format1.is_old(state):
            texts = list(dict.fromkeys(format1.OldStore(folder.replay, state).problems()))
            if texts:
                spoiled.add(step)
            verdict.problems += [f"{text}." for text in those_that_fit(texts)]
            continue
        store = Store.load(folder.replay, state)
        for log, segment in store.segments():
            key = (log.files.log, segment)
            if key in whole:
                continue
            found = store.check([(log, segment)], repair=repair)
            for text in those_that_fit(found.texts):
                if found.lost:
                    verdict.problems.append(f"{text}, and parity cannot repair all of it.")
                else:
                    verdict.note(f"{text}.", is_repaired=repair)
            if found.lost:
                spoiled.add(step)
            else:
                whole.add(key)
        if repair:
            store.sync()
        store.close()
    return spoiled
