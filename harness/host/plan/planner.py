"""Asks the machine and the probe, cheapest question first, and resolves every `auto` in a config."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from harness.config import effects, requirements, schema, scripts
from harness.config.agents import CustomConfig, PpoConfig
from harness.config.schema import NO_ENV, Config
from harness.envs.spec import MASK
from harness.errors import Refused
from harness.host.claims import claims
from harness.host.plan import (
    arithmetic,
    first_update,
    footprint,
    gathering,
    jobs,
    location,
    obedience,
    probe_job,
    slowdown,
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
from harness.util.units import GIB, MIB, exact_bytes, show_bytes
from harness.worker import portable

AUTO_SHARE_OF_FREE, AUTO_UNIT_BYTES = 0.75, 256 * MIB
SERVER_COMPANY_BYTES = GIB  # the least that a trainer and a sidecar could do with
LEAST_STEPS_EACH, USUAL_STEPS_EACH = 4, 32  # of an env, in a rollout
UNREPEATABLE = (
    "The env gave two different episodes for one seed and the same actions. It ignores its seed, or has "
    "state that outlives an episode and no get_state and set_state."
)

PLAIN_SCRIPT = (
    "The script does not use harness.job, so a restart keeps only what the script saves and loads itself."
)
UNKNOWN = (
    "The plan cannot know the script's memory, its disk or the paths that it writes, since a script without "
    "harness.job is not probed. It gets the whole budget as its cap."
)

Say = Callable[[str], None]


@dataclass(frozen=True)
class Planned:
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
        return jobs.request(self.config, self.plan.memory_bytes, self.location.folder)

    @property
    def enforcer(self) -> str | None:
        """Who has the kernel hold each worker to its cap."""
        if self.config.launcher.is_slurm and self.runtime.kind in ("local", "apptainer"):
            return "Slurm" if commands.enforces_memory() else None
        return self.runtime.enforcer

    @property
    def inexact_reasons(self) -> list[str]:
        agent, found = self.config.agent, self.plan.footprint
        if known := agent.inexact_reason or (PLAIN_SCRIPT if self._is_plain_script else None):
            return [known]
        return found.inexact_reasons if found.repeatable else [UNREPEATABLE]

    @property
    def is_portable(self) -> bool:
        return bool(portable.variables(self.config.is_portable)) and not self.inexact_reasons

    @property
    def _is_plain_script(self) -> bool:
        return getattr(self.config.agent, "uses_job", None) is False

    @property
    def warnings(self) -> list[str]:
        env, is_local = self.config.env, self.runtime.kind == "local"
        notes: dict[str, object] = {
            "The network is open, for env.network or env.server.address.": env.opens_network,
            "budget.cpus is enforced only in Docker.": self.config.budget.cpus
            and self.runtime.kind in ("local", "apptainer")
            and not self.config.launcher.is_slurm,
            "env.apt is installed only in an image.": is_local and env.apt,
            "A server holds one world, so there is no evaluation during training.": env.server,
        }
        if is_local and (missing := requirements.unmet_here(env.requirements or [])):
            notes[f"The project requires {', '.join(missing)}, which only an image would install."] = True
        if spec := self.plan.footprint.spec:
            are_images = [bool(part.image) for part in spec.inputs.values()]
            notes |= dict.fromkeys(
                effects.warnings(
                    self.config.agent, has_images=any(are_images), has_vectors=not all(are_images)
                ),
                True,
            )
        if self._is_plain_script:
            notes[UNKNOWN] = True
        elif (
            self.plan.footprint.measured
            and self.config.agent.uses_env_spaces
            and not self.plan.footprint.spec
        ):
            notes[f"The script does not call run.envs(), so the harness makes no {env.id}."] = (
                env.id != NO_ENV
            )
        if short := first_update.too_short(
            self.config.plain(), vars(self.plan.footprint), self.config.train.steps
        ):
            notes[short] = True
        if isinstance(agent := self.config.agent, PpoConfig):
            each = -(-agent.rollout_steps // (envs := self.config.train.total_envs))
            notes[
                f"A rollout has only {each} of each env's steps, so PPO "
                f"looks no further ahead than that. Try agent.rollout_steps={USUAL_STEPS_EACH * envs}."
            ] = envs > 1 and each < LEAST_STEPS_EACH
        notes |= dict.fromkeys(self.plan.footprint.notes, True)
        inexact = [f"The run will not be exact. {reason}" for reason in self.inexact_reasons]
        return [*self.location.warnings, *inexact, *(note for note, holds in notes.items() if holds)]

    def summary(self) -> dict[str, Any]:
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
    where, asked = location.choose(config), config
    config, given = gathering.gather(requirements.resolved(config, say), where.folder, say)
    planned = plan_with(config, where, choose.choose(config, say), given, say)
    if config.replay.capacity not in (None, kept := planned.config.capacity):
        say(f"The agent keeps {kept:,} steps, such as one rollout, whatever replay.capacity says.")
    return replace(planned, asked=asked)


def plan_unsupervised(config: Config, *, snapshot: bool) -> Planned:
    """For a run in the caller's own process: it has no cap, so nothing is probed."""
    if config.launcher.is_slurm or config.train.time_limit:
        raise Refused("launcher=slurm and train.time_limit need a supervisor, which this run would not have.")
    if config.track.kinds:
        raise Refused(
            "track.* needs a supervisor. Afterwards, `python -m harness track RUN` can send this run."
        )
    torch_choice.require_here(config, lambda text: print(text, file=sys.stderr))
    where, asked = location.choose(config), config
    config, given = gathering.gather(config if snapshot else config.but(env={"code": None}), where.folder)
    config = scripts.settle(config, given.get(where.folder.code.name)) if snapshot else config
    obedience.check(config, has_an_image=False)
    plan = arithmetic.compute(
        config, footprint.unmeasured(given), config.budget.memory or psutil.virtual_memory().total
    )
    return Planned(
        _resolved(config, plan, where), plan, where, LocalRuntime(), given, 0, where.free_bytes(), None, asked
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
) -> Planned:
    """For a run that exists: in its own folder, to go on, or in a new one. Both use its inputs and image.

    Other `code` is probed as a new run's would be.
    """
    where = location.check(folder, config) if in_place else location.choose(config)
    given = inputs.read(folder, record.provenance.inputs_sha256) | ({folder.code.name: code} if code else {})
    gathering.data_folders(config)
    setting = record.provenance.latest if in_place else record.provenance.setting
    runtime, before = runtime_of(config, record, setting, say), schema.validate(record.config)
    gains_an_env = config.eval_every_steps and not (before.eval_every_steps or config.env.is_preset)
    same_processes = _processes(config) == _processes(before) and not gains_an_env
    stored = Footprint.model_validate(record.plan["footprint"])
    known = stored if same_processes and stored.measured and not code else None
    planned = plan_with(config, where, runtime, given, say, turn=turn, known=known)
    if (
        code
        and stored.measured
        and (planned.plan.footprint.spec, planned.plan.footprint.columns) != (stored.spec, stored.columns)
    ):
        raise Refused(
            "The new code has other spaces or stored columns than the run. Start a new run with it."
        )
    return planned


def _processes(config: Config) -> object:
    return config.env.sidecar, config.env.isolate, config.budget.gpus, config.record.is_on


def _image_settings(config: Config) -> object:
    runtime = config.runtime
    return (
        runtime.base_image,
        runtime.cpu_torch,
        runtime.torch or "auto",
        bool(runtime.torch and config.budget.gpus),
    )


def runtime_of(config: Config, record: Record, setting: dict[str, str], say: Say) -> Runtime:
    """With the image that `setting` records, unless the config has since asked for another."""
    is_same = _image_settings(config) == _image_settings(schema.validate(record.config))
    image = setting.get("image", "none") if is_same else "none"
    return choose.choose(config, say, None if image == "none" else image)


def plan_with(
    config: Config,
    where: Location,
    runtime: Runtime,
    given: Inputs,
    say: Say,
    *,
    turn: claims.Turn | None = None,
    known: Footprint | None = None,
) -> Planned:
    """What is free on the machine now does not refuse a run that has a `turn`, or goes to Slurm."""
    following.require_installed(config.track)
    config = scripts.settle(config, given.get(where.folder.code.name))
    obedience.check(config, has_an_image=runtime.kind != "local")
    room, is_sent = claims.room(runtime), config.launcher.is_slurm
    most = arithmetic.MOST_JOB_BYTES if is_sent else max(auto_bytes(room.free_bytes), AUTO_UNIT_BYTES)
    memory = config.budget.memory or most
    if not (turn or is_sent):
        _check_machine(config, memory, room, runtime)
    if (server := config.env.own_server) and memory < server.memory + SERVER_COMPANY_BYTES:
        raise Refused(
            f"budget.memory={exact_bytes(memory)} leaves too little beside env.server.memory="
            f"{exact_bytes(server.memory)}. Set budget.memory={exact_bytes(server.memory + 4 * GIB)}."
        )

    as_a_job = partial(probe_job.measure, config, given, where.nearest_existing, say)
    # A login node need not have the memory that a job will get.
    probed = config.but(budget={"memory": None}) if is_sent else config
    found = known or footprint.measure(
        probed, runtime, given, say, turn, as_a_job if is_sent and config.gpus else None
    )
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
    is_asked_for = is_sent and not config.budget.memory
    plan = arithmetic.for_a_job(config, found) if is_asked_for else arithmetic.compute(config, found, memory)
    free_disk = where.free_bytes()
    arithmetic.check_disk(plan, config, free_disk, where.folder.disk_bytes(), where.folder.path.parent)
    image = config.runtime.image
    resolved = _resolved(config, plan, where).but(
        budget={"memory": plan.memory_bytes, "sim_memory": plan.caps.sim_bytes or None},
        runtime={"kind": runtime.kind, "image": image and str(Path(image).expanduser().resolve())},
    )
    slower = slowdown.predict(resolved, plan, where.nearest_existing)
    return Planned(resolved, plan, where, runtime, given, room.free_bytes, free_disk, slower)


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
    return int(free_bytes * AUTO_SHARE_OF_FREE) // AUTO_UNIT_BYTES * AUTO_UNIT_BYTES


def _check_machine(config: Config, memory_bytes: int, room: claims.Room, runtime: Runtime) -> None:
    if memory_bytes > room.free_bytes:
        remedy = "Wait for those, add -m to wait in line" if room.others else "Close other programs"
        if not room.others and allocation.current():
            remedy = f"Ask Slurm for --mem={-(-(memory_bytes + allocation.SUPERVISOR_BYTES) // MIB)}M"
        lower = f", or set budget.memory={exact_bytes(fits)}" if (fits := auto_bytes(room.free_bytes)) else ""
        raise Refused(
            f"budget.memory={exact_bytes(memory_bytes)} is more than the {show_bytes(room.free_bytes)} "
            f"that is free for {runtime.kind} runs now.{room.others} {remedy}{lower}."
        )
    check_cpus(config, runtime.cpus())


def check_cpus(config: Config, cpus: int) -> None:
    if (config.budget.cpus or 0) > cpus:
        raise Refused(f"budget.cpus={config.budget.cpus:g} is more than the {cpus} that there are.")
