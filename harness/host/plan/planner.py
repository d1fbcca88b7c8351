"""Asks the machine and the probe, cheapest question first, and resolves every `auto` in a config."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from harness.config import requirements, schema, scripts
from harness.config.agents import CustomConfig, ScriptConfig
from harness.config.schema import Config
from harness.data.survey import Survey
from harness.envs.spec import MASK
from harness.errors import Refused
from harness.host.claims import claims
from harness.host.plan import (
    arithmetic,
    cautions,
    footprint,
    gathering,
    given_data,
    location,
    obedience,
    probe_job,
    server_room,
    slowdown,
    slurm_jobs,
)
from harness.host.plan.arithmetic import Plan
from harness.host.plan.footprint import Footprint
from harness.host.plan.location import Location
from harness.host.runtimes import choose, torch_choice
from harness.host.runtimes.base import Runtime
from harness.host.runtimes.local import LocalRuntime
from harness.host.slurm import allocation, commands
from harness.host.trackers import following
from harness.storage import inputs
from harness.storage.folder import RunFolder
from harness.storage.inputs import Inputs
from harness.storage.record import Record
from harness.util.units import MIB, exact_bytes, show_bytes
from harness.worker import portable

AUTO_SHARE_OF_FREE = 0.75
AUTO_UNIT_BYTES = 256 * MIB

Say = Callable[[str], None]


@dataclass(frozen=True)
class Planned:
    """A run that is known to fit, with all that its start needs."""

    config: Config  # with no `auto` left
    plan: Plan
    location: Location
    runtime: Runtime
    inputs: Inputs
    free_memory_bytes: int
    free_disk_bytes: int
    slowdown: float | None  # with a full buffer, from reading the disk
    asked: Config | None = None  # as it was before planning

    def request(self) -> commands.Request:
        """Returns what the run would ask of Slurm."""
        return slurm_jobs.request(self.config, self.plan.memory_bytes, self.location.folder)

    @property
    def enforcer(self) -> str | None:
        """Returns who has the kernel hold each worker to its cap, if anyone does."""
        if self.config.launcher.is_slurm and self.runtime.kind in ("local", "apptainer"):
            return "Slurm" if commands.enforces_memory() else None
        return self.runtime.enforcer

    @property
    def inexact_reasons(self) -> list[str]:
        return cautions.inexact_reasons(self.config, self.plan.footprint)

    @property
    def is_portable(self) -> bool:
        return bool(portable.variables(self.config.is_portable)) and not self.inexact_reasons

    @property
    def warnings(self) -> list[str]:
        return [
            *self.location.warnings,
            *cautions.warnings(self.config, self.plan.footprint, self.runtime.kind),
            *server_room.warnings(self.config, self.plan, self.runtime.kind),
        ]

    def summary(self) -> dict[str, Any]:
        """Returns the plan as run.json stores it."""
        return self.plan.model_dump(mode="json") | {
            "runtime": self.runtime.kind,
            "caps_enforced": bool(self.enforcer),
            "caps_enforced_by": self.enforcer,
            "free_memory_bytes": self.free_memory_bytes,
            "free_disk_bytes": self.free_disk_bytes,
            "predicted_slowdown": self.slowdown,
            "run_folder": str(self.location.folder.path),
            "longest_path": self.location.longest_path,
            "path_limit": self.location.path_limit,
            "portable": self.is_portable,
            "warnings": self.warnings,
        }


def plan_new(config: Config, say: Say) -> Planned:
    """Plans a new run. It creates nothing in the run's folder."""
    asked = config
    where = location.choose(config)
    config, given = gathering.gather(requirements.resolved(config, say), where.folder, say)
    planned = plan_with(config, where, choose.choose(config, say), given, say)
    kept = planned.config.capacity
    if config.replay.capacity not in (None, kept):
        say(f"The agent keeps {kept:,} steps, such as one rollout, whatever replay.capacity says.")
    return replace(planned, asked=asked)


def plan_unsupervised(config: Config, *, archives_code: bool) -> Planned:
    """Plans a run in the caller's own process. It has no cap, so nothing is probed.

    With `archives_code`, the run keeps an archive of env.code.
    """
    if config.launcher.is_slurm or config.train.time_limit:
        raise Refused("launcher=slurm and train.time_limit need a supervisor, which this run would not have.")
    if config.track.kinds:
        raise Refused(
            "track.* needs a supervisor. Afterwards, `python -m harness track RUN` can send this run."
        )
    torch_choice.require_here(config, lambda text: print(text, file=sys.stderr))
    asked = config
    where = location.choose(config)
    if archives_code:
        if isinstance(config.agent, ScriptConfig):
            config = requirements.resolved(config, lambda text: print(text, file=sys.stderr), runs_here=True)
        config, given = gathering.gather(config, where.folder)
        config = scripts.settle(config, given.get(where.folder.code.name))
    else:
        config, given = gathering.gather(config.but(env={"code": None}), where.folder)
    obedience.check(config, has_an_image=False)
    memory_bytes = config.budget.memory or psutil.virtual_memory().total
    plan = arithmetic.compute(config, footprint.unmeasured(given), memory_bytes)
    return Planned(
        config=_resolved(config, plan, where),
        plan=plan,
        location=where,
        runtime=LocalRuntime(),
        inputs=given,
        free_memory_bytes=0,
        free_disk_bytes=where.free_bytes(),
        slowdown=None,
        asked=asked,
    )


def plan_again(
    config: Config,
    folder: RunFolder,
    record: Record,
    say: Say,
    *,
    in_place: bool,
    turn: claims.Turn | None = None,
    code: bytes | None = None,
    from_start: bool = False,
) -> Planned:
    """Plans a stored run with its inputs and image: `in_place` to go on, or else in a new folder.

    Other `code` is probed as a new run's would be.
    """
    where = location.check(folder, config) if in_place else location.choose(config)
    given = inputs.read(folder, record.provenance.inputs_sha256)
    if code:
        given = given | {folder.code.name: code}
    gathering.data_folders(config)
    setting = record.provenance.latest if in_place else record.provenance.setting
    runtime = runtime_of(config, record, setting, say)
    stored = Footprint.model_validate(record.plan["footprint"])
    known = None
    if stored.measured and not code and _has_same_processes(config, schema.validate(record.config)):
        known = stored
    loaded = stored.data if in_place and record.checkpoint_step and not from_start else None
    planned = plan_with(config, where, runtime, given, say, turn=turn, known=known, loaded=loaded)
    if code and stored.measured:
        found = planned.plan.footprint
        if found.spec != stored.spec or found.columns != stored.columns:
            raise Refused(
                "The new code has other spaces or stored columns than the run. Start a new run with it."
            )
    return planned


def _has_same_processes(config: Config, before: Config) -> bool:
    """Says whether the footprint that was measured under `before` still holds."""
    gains_an_env = config.eval_every_steps and not (before.eval_every_steps or config.env.is_preset)
    return _processes(config) == _processes(before) and not gains_an_env


def _processes(config: Config) -> object:
    return config.env.sidecar, config.env.isolate, config.budget.gpus, config.record.is_on


def _image_settings(config: Config) -> object:
    runtime = config.runtime
    return (
        runtime.base_image,
        runtime.torch or "auto",
        bool(runtime.torch and config.budget.gpus),
    )


def runtime_of(config: Config, record: Record, setting: dict[str, str], say: Say) -> Runtime:
    """Returns a runtime with the image that `setting` records, unless the config now asks for another."""
    image = setting.get("image", "none")
    is_same = _image_settings(config) == _image_settings(schema.validate(record.config))
    if image == "none" or not is_same:
        return choose.choose(config, say, None)
    return choose.choose(config, say, image)


def plan_with(
    config: Config,
    where: Location,
    runtime: Runtime,
    given: Inputs,
    say: Say,
    *,
    turn: claims.Turn | None = None,
    known: Footprint | None = None,
    loaded: Survey | None = None,
) -> Planned:
    """Probes the run, unless its footprint is `known`, and works out its caps, capacity and disk.

    What is free on the machine now does not refuse a run that has a `turn`, or goes to Slurm. `loaded` is the
    data of replay.start_from, if a checkpoint already holds that.
    """
    following.require_installed(config.track)
    config = scripts.settle(config, given.get(where.folder.code.name))
    obedience.check(config, has_an_image=runtime.kind != "local")
    room = claims.room(runtime)
    is_sent = config.launcher.is_slurm
    memory_bytes = _budget_bytes(config, room)
    if not (turn or is_sent):
        _check_machine(config, memory_bytes, room, runtime)
    server_room.check(config, memory_bytes)

    found = known or _measure(config, where, runtime, given, say, turn)
    server_room.require_our_envs(config, found)
    settled = _with_findings(config, found, say)
    if not known and settled != config:
        footprint.remember(found, settled, runtime, given)
    config = settled
    if config.replay.start_from:
        data = loaded or given_data.survey(config, found, runtime, say, turn)
        found = found.model_copy(update={"data": data})
        config = config.but(replay={"checksum": data.checksum})
    config = server_room.settled(config, found, memory_bytes)
    if is_sent and not config.budget.memory:
        plan = arithmetic.for_a_job(config, found)
    else:
        plan = arithmetic.compute(config, found, memory_bytes)
    free_disk_bytes = where.free_bytes()
    arithmetic.check_disk(plan, config, free_disk_bytes, where.folder.disk_bytes(), where.folder.path.parent)

    image = config.runtime.image
    if image:
        image = str(Path(image).expanduser().resolve())
    resolved = _resolved(config, plan, where).but(
        budget={"memory": plan.memory_bytes, "sim_memory": plan.caps.sim_bytes or None},
        runtime={"kind": runtime.kind, "image": image},
    )
    slower = slowdown.predict(resolved, plan, where.nearest_existing)
    return Planned(resolved, plan, where, runtime, given, room.free_bytes, free_disk_bytes, slower)


def _budget_bytes(config: Config, room: claims.Room) -> int:
    """Returns budget.memory or, for `auto`, the most that the run may get."""
    if config.budget.memory:
        return config.budget.memory
    if config.launcher.is_slurm:
        return arithmetic.MOST_JOB_BYTES
    return max(auto_bytes(room.free_bytes), AUTO_UNIT_BYTES)


def _measure(
    config: Config, where: Location, runtime: Runtime, given: Inputs, say: Say, turn: claims.Turn | None
) -> Footprint:
    if not config.launcher.is_slurm:
        return footprint.measure(config, runtime, given, say, turn)
    # A login node need not have the memory that a job will get, and has no GPU.
    as_slurm_job = None
    if config.gpus:
        as_slurm_job = partial(probe_job.measure, config, given, where.nearest_existing, say)
    return footprint.measure(config.but(budget={"memory": None}), runtime, given, say, turn, as_slurm_job)


def _with_findings(config: Config, found: Footprint, say: Say) -> Config:
    """Returns the config with the settings that the probe's findings call for, and tells the user."""
    if config.env.sidecar and not found.spec:
        say("It makes its own envs, so they run in the trainer's container, with no sidecar.")
        config = config.but(env={"sidecar": False})
    if found.isolate and not config.env.isolate:
        say("Two copies of the env cannot share a process, so each gets a process of its own.")
        config = config.but(env={"isolate": True})
    if found.why_no_evaluation and config.eval.every_steps:
        say(
            f"There is no evaluation during training, since {found.why_no_evaluation}. Use `eval` afterwards."
        )
        config = config.but(eval={"every_steps": 0})
    if config.env.action_mask is None and found.spec:
        config = config.but(env={"action_mask": MASK in found.spec.observation})
        if config.env.action_mask:
            say("The env gives an action mask, so only the actions that it allows are played.")
    if found.settings and isinstance(config.agent, CustomConfig):
        config = config.but(agent={"settings": found.settings | config.agent.settings})
    return config


def _resolved(config: Config, plan: Plan, where: Location) -> Config:
    return config.but(
        replay={"capacity": plan.replay_capacity},
        record={"disk": plan.record_bytes or config.record.disk},
        run={
            "root": str(where.folder.path.parent),
            "name": where.folder.name,
            "path_limit": where.path_limit,
        },
    )


def auto_bytes(free_bytes: int) -> int:
    """Returns the share of this much free memory that an `auto` budget takes."""
    return int(free_bytes * AUTO_SHARE_OF_FREE) // AUTO_UNIT_BYTES * AUTO_UNIT_BYTES


def _check_machine(config: Config, memory_bytes: int, room: claims.Room, runtime: Runtime) -> None:
    if memory_bytes > room.free_bytes:
        if room.others:
            remedy = "Wait for those, add -m to wait in line"
        elif allocation.current():
            mebibytes = math.ceil((memory_bytes + allocation.SUPERVISOR_BYTES) / MIB)
            remedy = f"Ask Slurm for --mem={mebibytes}M"
        else:
            remedy = "Close other programs"
        fitting_bytes = auto_bytes(room.free_bytes)
        if fitting_bytes:
            remedy += f", or set budget.memory={exact_bytes(fitting_bytes)}"
        raise Refused(
            f"budget.memory={exact_bytes(memory_bytes)} is more than the {show_bytes(room.free_bytes)} "
            f"that is free for {runtime.kind} runs now.{room.others} {remedy}."
        )
    check_cpus(config, runtime.cpus())


def check_cpus(config: Config, cpus: int) -> None:
    if (config.budget.cpus or 0) > cpus:
        raise Refused(f"budget.cpus={config.budget.cpus:g} is more than the {cpus} that there are.")
