"""Reads every stored byte of a run against its checksum. It changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field

from harness.errors import Corrupt, HarnessError
from harness.replay.layout import Layout
from harness.replay.store import Store
from harness.runs import inputs, policies, record
from harness.runs.checkpoints import Checkpoints, summarize
from harness.runs.folder import RunFolder
from harness.runs.tables import Table
from harness.trees import State

MAX_REPLAY_PROBLEMS = 20


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)
    good_checkpoints: list[int] = field(default_factory=list)
    bad_checkpoints: list[int] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def spoil(self, step: int) -> None:
        if step in self.good_checkpoints:
            self.good_checkpoints.remove(step)
            self.bad_checkpoints = sorted([*self.bad_checkpoints, step])

    def check(self, action: Callable[[], object]) -> None:
        try:
            action()
        except HarnessError as error:
            self.problems.append(str(error))


def verify(folder: RunFolder) -> Verdict:
    run, checkpoints = record.read(folder), Checkpoints(folder)
    verdict = Verdict(good_checkpoints=checkpoints.steps())
    verdict.check(lambda: record.parse(folder.record))
    verdict.check(lambda: record.read_config(folder, run))
    verdict.check(lambda: inputs.read(folder, run.provenance.inputs_sha256))
    verdict.check(lambda: policies.best(folder))
    if run.checkpoint_step > max(checkpoints.steps(), default=0):
        verdict.problems.append(f"The checkpoint at step {run.checkpoint_step:,} is missing.")
    replays: dict[int, State] = {}
    for step in checkpoints.steps():
        try:
            state = checkpoints.read(step)
        except Corrupt as error:
            verdict.problems.append(f"ckpt/{step}: {error}.")
            verdict.spoil(step)
            continue
        if "replay" in state:
            replays[step] = state["replay"]
        _check_tables(folder, step, state["tables"], verdict)
        if step == run.checkpoint_step and summarize(state)["weights_sha256"] != run.weights_sha256:
            verdict.problems.append(f"run.json's weights_sha256 is not that of ckpt/{step}.")
    if replays:
        _check_replay(folder, replays, verdict)
    verdict.problems = list(dict.fromkeys(verdict.problems))
    return verdict


def _check_tables(folder: RunFolder, step: int, states: State, verdict: Verdict) -> None:
    for name, state in states.items():
        damaged = Table(folder, folder.path / name).damaged_copies(state)
        verdict.problems += [f"{path.relative_to(folder.path)} fails its checksum." for path in damaged]
        if len(damaged) == 2:
            verdict.spoil(step)


def _check_replay(folder: RunFolder, replays: dict[int, State], verdict: Verdict) -> None:
    oldest, newest = replays[min(replays)], replays[max(replays)]
    spans = {log: (oldest["spans"][log][0], end) for log, (_, end) in newest["spans"].items()}
    store = Store(folder.replay, Layout.model_validate(newest["layout"]))

    listed = len(verdict.problems) + MAX_REPLAY_PROBLEMS
    for damage in store.verify(spans):
        if len(verdict.problems) < listed:
            verdict.problems.append(f"{damage}.")
        for step, replay in replays.items():
            if damage.touches(replay["spans"]):
                verdict.spoil(step)
    store.close()
