"""Measures an agent and an env in a capped, throwaway run, and remembers the answer."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from harness import assets, durable
from harness.config.schema import Config
from harness.envs.spec import Interface, Spec
from harness.errors import Refused
from harness.runs.folder import RunFolder
from harness.runs.inputs import Inputs
from harness.supervise import claims, errand
from harness.supervise.caps import Caps
from harness.supervise.crew import Task
from harness.supervise.runtimes.base import Runtime
from harness.units import GIB, MIB, show_bytes

SHARE_OF_FREE = 0.9
LEAST_CAPS_BYTES = 2 * GIB
CAPACITY = 1000
SAMPLE_S = 0.005
# Keys that cannot change a footprint, so that a sweep over them probes once.
IRRELEVANT = {"lr", "gamma", "learning_starts", "max_capacity", "timeout_s", "start_timeout_s", "code"}
IRRELEVANT |= {
    "grad_clip",
    "update_every_steps",
    "target_every_steps",
    "epsilon",
    "priority_alpha",
    "priority_beta",
}
IRRELEVANT |= {
    "tau",
    "initial_alpha",
    "target_entropy",
    "exploration_noise",
    "target_noise",
    "target_noise_clip",
}
IRRELEVANT |= {"epochs", "gae_lambda", "clip", "value_coeff", "entropy_coeff", "max_rebuild_steps"}


class EnvFailed(Refused):
    """The config is sound, and the env misbehaved in the probe."""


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
    interface: Interface | None = None
    heap_bytes_each_slot: int = 0  # of a stock buffer's capacity, rounded up to a power of two, full or not
    gpu_bytes: int = 0
    gpu_total_bytes: int = 0
    metrics: list[str] = []  # the columns of metrics.csv
    # For estimates only: a transition after compression, and the time for a step and for an update.
    stored_bytes_each: float = 0
    step_s: float = 0
    update_s: float = 0


def measure(
    config: Config,
    runtime: Runtime,
    inputs: Inputs,
    say: Callable[[str], None],
    turn: claims.Turn | None = None,
) -> Footprint:
    cached = assets.cache_dir() / "probes" / f"{_key(config, runtime, inputs)}.json"
    with suppress(OSError, ValueError):
        return Footprint.model_validate_json(cached.read_bytes())
    say("Measuring the env and one update in a short probe.")
    free_bytes = int(claims.room(runtime).free_bytes * SHARE_OF_FREE) // MIB * MIB
    most = turn.most_bytes if turn else max(free_bytes, config.budget.memory or 0)
    # More than the budget only if that fails, so that a refusal can name the budget that would work.
    for total_bytes in sorted({min(most, max(config.budget.memory or 0, LEAST_CAPS_BYTES)), most}):
        with errand.scratch_folder("probe", inputs) as folder:
            try:
                footprint = _probe(config, runtime, folder, _caps(config, total_bytes), turn)
            except errand.ErrandFailed as error:
                if error.failure.cause == "oom" and total_bytes < most:
                    continue
                raise _refusal(error, total_bytes) from error
            footprint.input_bytes = sum(map(len, inputs.values()))
            cached.parent.mkdir(exist_ok=True)
            durable.write(folder.path / "answer", footprint.model_dump_json().encode())
            durable.rename(folder.path / "answer", cached)
            break
    return footprint


def _probe(
    config: Config, runtime: Runtime, folder: RunFolder, caps: Caps, turn: claims.Turn | None
) -> Footprint:
    small = config.but(replay={"capacity": CAPACITY}, budget={"cpus": None}).model_copy(update={"seed": 0})
    if config.record.is_on:  # Every episode, so that the probe meets the video's encoder.
        small = small.but(record={"every_episodes": 1, "disk": GIB})
    module = "stock" if config.agent.name == "rllib" else "probe"
    task = Task(f"harness.train.{module}", small, folder, {"probe": True}, role="probe", sample_s=SAMPLE_S)
    answer = errand.run(runtime, task, caps, turn.wait if turn else None)
    found = {"input_bytes": 0, "metrics": folder.metrics.read_text("utf-8").splitlines()[0].split(",")[1:]}
    for role in ("trainer", "sim", "server"):
        found[f"{role}_bytes"] = max(
            (v for name, v in answer.peaks.items() if name.startswith(role)), default=0
        )
    return Footprint.model_validate(answer.message | found)


def _caps(config: Config, total: int) -> Caps:
    if not config.env.sidecar:
        return Caps(total, 0, 0)
    sims, server = config.train.banks, config.env.own_server.memory if config.env.own_server else 0
    total -= server
    each = total // 3 // sims // MIB * MIB
    if config.budget.sim_memory and each < config.budget.sim_memory < total // sims:
        each = config.budget.sim_memory
    return Caps(total - sims * each, each, sims, server)


def _refusal(error: errand.ErrandFailed, total_bytes: int) -> Refused:
    if error.error:
        return (Refused if error.error in ("Refused", "CannotMakeEnv") else EnvFailed)(str(error))
    remedies = {
        "oom": " Close other programs, or lower agent.batch_size, env.frame_stack or the observation's size.",
        "cuda_oom": " Free the GPU of other programs, or lower agent.batch_size or the network's size.",
        "hang": " If it is only slow, raise env.timeout_s or env.start_timeout_s.",
    }
    if error.failure.role == "sim":
        remedies["oom"] = " Close other programs, or give it more with budget.sim_memory and budget.memory."
    room = f", which had {show_bytes(total_bytes)} in all" if error.failure.cause == "oom" else ""
    return EnvFailed(f"In the probe{room}, {error}.{remedies.get(error.failure.cause, '')}")


def _key(config: Config, runtime: Runtime, inputs: Inputs) -> str:
    values = config.plain()
    settings = [
        {key: values[part][key] for key in values[part].keys() - IRRELEVANT} for part in ("agent", "env")
    ]
    sizes = [config.train.envs, config.train.runners, config.train.threads, bool(config.eval_every_steps)]
    sizes += [config.budget.gpus, config.record.is_on]
    software = runtime.image_id or [sys.executable, assets.source_digest(), _packages_changed_at()]
    described = json.dumps([settings, sizes, software], sort_keys=True).encode()
    return assets.digest({"config": described, **inputs})


def _packages_changed_at() -> list[int]:
    return [
        Path(path).stat().st_mtime_ns
        for path in sys.path
        if path.endswith("-packages") and Path(path).exists()
    ]
