"""A new run that begins with a copy of another's checkpoint, replay and tables. The parent is only read."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.config import frozen, keys, schema
from harness.config.agents import BuiltInConfig, RllibConfig
from harness.config.facts import Fact
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.plan import env_files, gathering, location, planner
from harness.host.plan.footprint import Footprint
from harness.host.plan.planner import Planned
from harness.host.runs import code_updates, rebasing
from harness.host.runtimes import choose
from harness.host.supervise import one_off
from harness.replay import format1, opening
from harness.replay.layout import Layout
from harness.storage import inputs, policies, record, tables
from harness.storage.checkpoints import Checkpoints, summarize
from harness.storage.folder import RunFolder
from harness.storage.record import Parent, Record
from harness.util import durable
from harness.util.trees import State
from harness.worker.protocol.tasks import TrainerTask

WITHOUT_STATE = "train.init_from=RUN starts a new run from its weights alone."

Say = Callable[[str], None]


@dataclass(frozen=True)
class Fork:
    planned: Planned
    parent: RunFolder
    parents: list[Parent]
    state: State

    def fill(self, run: Record) -> None:
        """Puts all but run.json into the new folder, which is removed if that fails."""
        folder = self.planned.location.folder
        try:
            self._copy(folder)
            self._check(folder)
        except BaseException:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        saved = summarize(self.state)
        run.steps = saved["step"]
        run.checkpoint_step = saved["step"]
        run.weights_sha256 = saved["weights_sha256"]
        run.recent_return = saved["recent_return"]
        run.provenance.parents = self.parents
        if self.parents[-1].config["env"]["data"] == self.planned.config.env.data:
            run.provenance.data = self.parents[-1].data  # Its first start then notices a change.
        run.inexact_reasons = list(dict.fromkeys(run.inexact_reasons + self.state["inexact_reasons"]))

    def _copy(self, folder: RunFolder) -> None:
        Checkpoints(folder).write(self.state["step"], self.state)
        own_code = self.planned.inputs.get(folder.code.name)
        for each in self.parents:
            for sha256 in each.code_checksums:
                inputs.write_code(folder.code_version(sha256), code_updates.version(self.parent, sha256))
        shown = [self.parent.episodes, self.parent.metrics]
        sources = [*self.parent.replay.glob("*"), *shown, *map(self.parent.spare_of, shown)]
        copies = []
        for source in sources:
            copy = folder.path / source.relative_to(self.parent.path)
            with durable.writing(copy), suppress(FileNotFoundError):  # A live parent deletes old files.
                copies.append(Path(shutil.copyfile(source, copy)))
        if self.parent.work.is_dir() and self.parent.code.read_bytes() == own_code:
            with durable.writing(folder.work):
                shutil.copytree(self.parent.work, folder.work, symlinks=True)
        durable.sync_files(copies)
        durable.sync_folder(folder.replay)

    def _check(self, folder: RunFolder) -> None:
        lost = tables.lost(folder, self.state["tables"])
        replay = self.state.get("replay")
        if replay and opening.is_out_of_reach(folder.replay):
            lost.append("its replay")
        elif replay and not format1.is_old(replay):
            store, found = opening.reopen(folder.replay, replay, lambda: None, thorough=True)
            store.sync()
            store.close()
            if found.lost:
                lost.append(f"{found.lost:,} transitions")
        if lost:
            raise Refused(
                f"The checkpoint at step {self.state['step']:,} lacks {' and '.join(lost)}. If "
                f"{self.parent.name} is training, stop it and fork again. Or else, {WITHOUT_STATE}"
            )


def plan(parent: RunFolder, config: Config, step: int | None, code: bytes | None, say: Say) -> Fork:
    """Plans a fork from the checkpoint at `step`, or the newest. `code` takes the place of the parent's."""
    run = record.read(parent)
    old = schema.validate(run.config)
    _require_fit(run, old, config)
    if step is not None:
        kept = [each.step for each in Checkpoints(parent).all()]
        step = policies.nearest(parent, step, kept, run.total_envs, "checkpoint, with optimizers and replay,")
    state: State = policies.checkpoint_state(parent, step) | {"end_reason": None}
    del state["files"]
    begins = state["step"]
    if config.train.steps <= begins:
        raise Refused(
            f"The fork begins at step {begins:,}, so train.steps={config.train.steps} must be raised."
        )
    stretch = run.stretch(begins, summarize(state)["weights_sha256"])
    own = Parent(path=str(parent.path), **dict(stretch))

    parents_inputs = inputs.read(parent, run.provenance.inputs_sha256)
    given = dict(parents_inputs)
    if code:
        given[parent.code.name] = code
    if own.code_checksums:
        parents_inputs[parent.code.name] = code_updates.version(parent, own.code_checksums[-1])
    config = config.but(env={"data": [str(folder) for folder in gathering.data_folders(config)]})
    config = env_files.located(config, given)
    parents_footprint = Footprint.model_validate(run.plan["footprint"])
    loaded = parents_footprint.data
    where = location.choose(config)
    planned = planner.plan_with(config, where, choose.choose(config, say), given, say, loaded=loaded)
    _require_same_replay(state, planned)

    if given != parents_inputs or _may_move_state(old, parents_footprint, planned):
        state = _rebased(state, old, parents_inputs, planned, say)
    if config.seed != old.seed:
        state = rebasing.reseeded(state, config.seed)
    state["inexact_reasons"] = list(dict.fromkeys(state["inexact_reasons"] + run.inexact_reasons))
    earlier = [each for each in run.provenance.parents if each.step <= begins]
    return Fork(planned, parent, [*earlier, own], state)


def _require_fit(run: Record, old: Config, config: Config) -> None:
    if isinstance(old.agent, RllibConfig):
        raise Refused(
            f"RLlib's own checkpoint has no replay, and would put its old settings back. {WITHOUT_STATE}"
        )
    if not run.counts_steps:
        raise Refused("The script does not use harness.job, so it has no checkpoint to fork from.")
    changed = [key for key in frozen.differences(old, config) if not keys.fork_may_change(key)]
    resizes_vector = old.env.vector and old.train.envs != config.train.envs
    if resizes_vector or old.train.total_envs != config.train.total_envs:
        changed.append("the number of envs")
    if changed:
        raise Refused(
            f"A fork keeps its parent's replay and episodes, so it cannot change {', '.join(changed)}. "
            f"{WITHOUT_STATE}"
        )


def _require_same_replay(state: State, planned: Planned) -> None:
    if "replay" not in state:
        return
    now = planned.plan.footprint.layout(planned.config, planned.config.capacity)
    if not now:
        return
    stored = {key: value for key, value in state["replay"]["layout"].items() if key in Layout.model_fields}
    before = Layout.model_validate(stored)
    for name in ("observation", "action", "columns", "capacity"):
        if getattr(before, name) != getattr(now, name):
            raise Refused(
                f"A fork keeps its parent's replay or rollout, whose {name} would change from "
                f"{getattr(before, name)!s:.200} to {getattr(now, name)!s:.200}. {WITHOUT_STATE}"
            )


def _may_move_state(old: Config, parents_footprint: Footprint, planned: Planned) -> bool:
    """Says whether the new settings may give another untrained state than the old ones."""
    new = planned.config
    changed = [key for key in frozen.differences(old, new) if not keys.resume_may_change(key)]
    changed = [key for key in changed if not key.startswith(("seed", "run."))]
    is_built_in = isinstance(new.agent, BuiltInConfig) and new.agent.is_all_ours
    tracks_only_agent = not (new.callbacks or new.train.demonstrator)
    if is_built_in and tracks_only_agent and parents_footprint.spec == planned.plan.footprint.spec:
        changed = [key for key in changed if not keys.has(key, Fact.NOT_IN_STATE)]
    return bool(changed)


def _rebased(state: State, old: Config, old_inputs: inputs.Inputs, planned: Planned, say: Say) -> State:
    """Returns the checkpoint, changed as the new settings and code change an untrained state."""
    say("Finding what the new settings change in the checkpoint.")
    new = planned.config.but(budget={"gpus": 0}).model_copy(update={"seed": old.seed})
    old = old.but(
        train={"steps": new.train.steps, "envs": new.train.envs, "runners": new.train.runners},
        env={"sidecar": new.env.sidecar, "isolate": new.env.isolate},
    )
    old = old.model_copy(update={"budget": new.budget, "runtime": new.runtime})
    before, after = _untrained(planned, (old, old_inputs), (new, planned.inputs))
    change = rebasing.Rebasing(before, after)
    for place, callback in enumerate(old.callbacks):
        is_kept = place < len(new.callbacks) and new.callbacks[place]["_target_"] == callback["_target_"]
        if not is_kept:
            state["tracked"].pop(f"callbacks.{place}", None)
            before["tracked"].pop(f"callbacks.{place}", None)
    state = change.apply(state)
    if change.begun_anew:
        say(f"These begin again, from what the new settings give: {', '.join(change.begun_anew):.600}.")
    return state


def _untrained(planned: Planned, *starts: tuple[Config, inputs.Inputs]) -> list[State]:
    """Returns the state that a trainer has before its first step, under each config with its inputs."""
    states = []
    gpus = max(config.gpus for config, _ in starts)
    with (
        one_off.scratch_folder("fork", {}) as scratch,
        one_off.series(planned.runtime, scratch, planned.plan.caps, gpus) as ask,
    ):
        for config, given in starts:
            one_off.refill(scratch, given)
            ask(config, TrainerTask(only_begins=True))
            states.append(Checkpoints(scratch).read(0))
    return states
