"""Measures an agent and an env in a capped, throwaway run, and remembers the answer."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from harness import assets, durable
from harness.config.schema import Config
from harness.envs.spec import Spec
from harness.errors import Refused
from harness.runs.folder import RunFolder
from harness.runs.inputs import Inputs
from harness.supervise import errand
from harness.supervise.caps import Caps
from harness.supervise.crew import Task
from harness.supervise.runtimes.base import Runtime
from harness.units import MIB, show_bytes

SHARE_OF_FREE = 0.9
CAPACITY = 1000
SAMPLE_S = 0.002
# Keys that cannot change a footprint, so that a sweep over them probes once.
IRRELEVANT = {"lr", "gamma", "learning_starts", "max_capacity", "timeout_s", "start_timeout_s", "code"}


class Footprint(BaseModel):
    spec: Spec | None  # A stock algorithm has none, and keeps its replay on the heap.
    trainer_bytes: int
    sim_bytes: int
    server_bytes: int
    heap_bytes_each: int  # for each transition in replay or in a rollout
    checkpoint_bytes: int
    input_bytes: int
    episode_steps: float
    repeatable: bool


def measure(config: Config, runtime: Runtime, inputs: Inputs, say: Callable[[str], None]) -> Footprint:
    cached = assets.cache_dir() / "probes" / f"{_key(config, runtime, inputs)}.json"
    with suppress(OSError, ValueError):
        return Footprint.model_validate_json(cached.read_bytes())
    say("Measuring the env and one update in a short probe.")
    with errand.scratch_folder("probe", inputs) as folder:
        footprint = _probe(config, runtime, folder, sum(map(len, inputs.values())))
        cached.parent.mkdir(exist_ok=True)
        durable.write(folder.path / "answer", footprint.model_dump_json().encode())
        durable.rename(folder.path / "answer", cached)
    return footprint


def _probe(config: Config, runtime: Runtime, folder: RunFolder, input_bytes: int) -> Footprint:
    small = config.but(replay={"capacity": CAPACITY}, budget={"cpus": None}).model_copy(update={"seed": 0})
    module = "stock" if config.agent.name == "rllib" else "probe"
    task = Task(f"harness.train.{module}", small, folder, {"probe": True}, role="probe", sample_s=SAMPLE_S)
    caps = _generous_caps(config, runtime.free_bytes())
    try:
        answer = errand.run(runtime, task, caps)
    except errand.ErrandFailed as error:
        raise Refused(_explain(error, caps)) from error
    sizes = {"input_bytes": input_bytes}
    for role in ("trainer", "sim", "server"):
        sizes[f"{role}_bytes"] = max(
            (v for name, v in answer.peaks.items() if name.startswith(role)), default=0
        )
    return Footprint.model_validate(answer.message | sizes)


def _generous_caps(config: Config, free_bytes: int) -> Caps:
    """More than the budget, where that is free, so that a refusal can name the budget that would work."""
    total = max(int(free_bytes * SHARE_OF_FREE) // MIB * MIB, config.budget.memory or 0)
    if not config.env.sidecar:
        return Caps(total, 0, 0)
    sims, server = config.train.banks, config.env.own_server.memory if config.env.own_server else 0
    total -= server
    each = total // 3 // sims // MIB * MIB
    if config.budget.sim_memory and each < config.budget.sim_memory < total // sims:
        each = config.budget.sim_memory
    return Caps(total - sims * each, each, sims, server)


def _explain(error: errand.ErrandFailed, caps: Caps) -> str:
    if error.explained:
        return str(error)
    if error.failure.cause == "oom":
        remedy = "Close other programs, or lower agent.batch_size, env.frame_stack or the observation's size."
        if error.failure.role == "sim":
            remedy = "Close other programs, or give it more with budget.sim_memory and budget.memory."
        return f"In the probe, which had {show_bytes(caps.total_bytes)} of free memory, {error}. {remedy}"
    if error.failure.cause == "hang":
        return f"In the probe, {error}. If it is only slow, raise env.timeout_s or env.start_timeout_s."
    return f"In the probe, {error}."


def _key(config: Config, runtime: Runtime, inputs: Inputs) -> str:
    values = config.plain()
    settings = [
        {key: values[part][key] for key in values[part].keys() - IRRELEVANT} for part in ("agent", "env")
    ]
    sizes = [config.train.envs, config.train.runners, config.train.threads, bool(config.eval_every_steps)]
    software = runtime.image_id or [sys.executable, assets.source_digest(), _packages_changed_at()]
    described = json.dumps([settings, sizes, software], sort_keys=True).encode()
    return assets.digest({"config": described, **inputs})


def _packages_changed_at() -> list[int]:
    return [
        Path(path).stat().st_mtime_ns
        for path in sys.path
        if path.endswith("-packages") and Path(path).exists()
    ]
