"""Asks the machine and the probe, cheapest question first, and resolves every `auto` in a config."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.schema import Config
from harness.errors import Refused
from harness.plan import arithmetic, footprint, location
from harness.plan.arithmetic import Plan
from harness.plan.footprint import Footprint
from harness.plan.location import Location
from harness.runs import snapshot
from harness.runs.folder import RunFolder
from harness.runs.record import Record
from harness.supervise.runtimes import choose
from harness.supervise.runtimes.base import Runtime
from harness.units import MIB, exact_bytes, show_bytes

AUTO_SHARE_OF_FREE, AUTO_UNIT_BYTES = 0.75, 256 * MIB
UNREPEATABLE = (
    "The env gave two different episodes for one seed and the same actions. It ignores its seed, or has "
    "state that outlives an episode and no get_state and set_state."
)

Say = Callable[[str], None]


@dataclass(frozen=True)
class Planned:
    config: Config  # with no `auto` left
    plan: Plan
    location: Location
    runtime: Runtime
    code: bytes | None
    free_memory_bytes: int
    free_disk_bytes: int

    @property
    def warnings(self) -> list[str]:
        found = list(self.location.warnings)
        if not self.plan.footprint.repeatable:
            found.append(f"The run will not be exact. {UNREPEATABLE}")
        if self.config.env.network:
            found.append("env.network=true opens the network to the trainer and the simulator.")
        if self.config.budget.cpus and self.runtime.kind == "local":
            found.append("budget.cpus is enforced only in Docker.")
        return found

    def summary(self) -> dict[str, Any]:
        return self.plan.model_dump(mode="json") | {
            "runtime": self.runtime.kind,
            "caps_enforced": self.runtime.kind == "docker",
            "free_memory_bytes": self.free_memory_bytes,
            "free_disk_bytes": self.free_disk_bytes,
            "run_folder": str(self.location.folder.path),
            "longest_path": self.location.longest_path,
            "path_limit": self.location.path_limit,
            "warnings": self.warnings,
        }


def plan_new(config: Config, say: Say) -> Planned:
    where, code = location.choose(config), None
    if config.env.code:
        source = Path(config.env.code).expanduser().resolve()
        code, config = snapshot.take(source, where.folder.path.parent), config.but(env={"code": str(source)})
    return _plan(config, where, choose.choose(config, say), code, say)


def plan_again(config: Config, folder: RunFolder, record: Record, say: Say, *, in_place: bool) -> Planned:
    """For a run that exists: in its own folder, to go on, or in a new one. Both use its code and image."""
    where = location.check(folder, config) if in_place else location.choose(config)
    code = snapshot.read(folder, record.provenance.code_sha256)
    same_base = config.runtime.base_image == record.config["runtime"]["base_image"]
    setting = record.provenance.latest if in_place else record.provenance.setting
    image = setting.get("image", "none") if same_base else "none"
    runtime = choose.choose(config, say, None if image == "none" else image)
    same_processes = config.env.sidecar == record.config["env"]["sidecar"]
    known = Footprint.model_validate(record.plan["footprint"]) if same_processes else None
    return _plan(config, where, runtime, code, say, known, folder.disk_bytes() if in_place else 0)


def _plan(
    config: Config,
    where: Location,
    runtime: Runtime,
    code: bytes | None,
    say: Say,
    known: Footprint | None = None,
    already_bytes: int = 0,
) -> Planned:
    free_memory = runtime.free_bytes()
    fits = int(free_memory * AUTO_SHARE_OF_FREE) // AUTO_UNIT_BYTES * AUTO_UNIT_BYTES
    memory = config.budget.memory or max(fits, AUTO_UNIT_BYTES)
    if memory > free_memory:
        lower = f", or set budget.memory={exact_bytes(fits)}" if fits else ""
        raise Refused(
            f"budget.memory={exact_bytes(memory)} is more than the {show_bytes(free_memory)} that is free "
            f"for {runtime.kind} runs now. Close other programs{lower}."
        )
    if (config.budget.cpus or 0) > runtime.cpus():
        raise Refused(f"budget.cpus={config.budget.cpus:g} is more than the {runtime.cpus()} that there are.")

    plan = arithmetic.compute(config, known or footprint.measure(config, runtime, code, say), memory)
    free_disk = where.free_bytes()
    arithmetic.check_disk(plan, config, free_disk, already_bytes, where.folder.path.parent)
    resolved = config.but(
        budget={"memory": memory, "sim_memory": plan.caps.sim_bytes or None},
        replay={"capacity": plan.replay_capacity},
        runtime={"kind": runtime.kind},
        run={
            "root": str(where.folder.path.parent),
            "name": where.folder.name,
            "path_limit": where.path_limit,
        },
    )
    return Planned(resolved, plan, where, runtime, code, free_memory, free_disk)
