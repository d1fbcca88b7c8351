"""Measures an agent and an env in a capped, throwaway run, and remembers the answer."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.config import keys
from harness.config.agents import CustomConfig, ScriptConfig
from harness.config.schema import Config
from harness.data.survey import Survey
from harness.envs.spec import Interface, Spec
from harness.errors import HarnessError, Refused
from harness.host.claims import claims
from harness.host.runtimes.base import Runtime
from harness.host.supervise import one_off
from harness.host.supervise.failure import Failure
from harness.host.supervise.policy import Caps
from harness.replay.layout import Field, Layout
from harness.storage import data_checksums
from harness.storage.archive import code_archive
from harness.storage.folder import RunFolder
from harness.storage.inputs import Inputs
from harness.util import assets, durable
from harness.util.units import GIB, MIB, show_bytes
from harness.worker.protocol.tasks import TrainerTask

SHARE_OF_FREE = 0.9
LEAST_CAPS_BYTES = 2 * GIB
CAPACITY = 1000
NOT_REHEARSED = "The probe could not rehearse a restart ({}). Its log is {}"


class EnvFailed(Refused):
    """The config is sound, and the env misbehaved in the probe."""


class Footprint(BaseModel):
    spec: Spec | None  # None if the envs are not ours to step: RLlib's, or a script's own
    trainer_bytes: int
    sim_bytes: int
    server_bytes: int
    heap_bytes_each: int  # for each transition in replay or in a rollout
    checkpoint_bytes: int
    input_bytes: int
    episode_steps: float
    repeatable: bool
    interface: Interface | None = None
    heap_bytes_each_slot: int = 0  # of an RLlib buffer's capacity, rounded up to a power of 2, full or not
    # What each transition and each slot of an RLlib buffer adds to a checkpoint.
    saved_bytes_each: int = 0
    saved_bytes_each_slot: int = 0
    policy_bytes: int = 0
    # The env's most steps in an episode: None if it has no limit, and 0 if that is unknown.
    time_limit: int | None = 0
    gpu_bytes: int = 0
    gpu_total_bytes: int = 0
    metrics: list[str] = []  # the columns of metrics.csv
    # For estimates only: a transition after compression, and the time for a step and for an update.
    stored_bytes_each: float = 0
    step_s: float = 0
    update_s: float = 0
    measured: bool = True  # False for a script without harness.job, and for a run with no supervisor
    stores_steps: bool = True  # in our replay, if there is a spec
    columns: dict[str, Field] = {}  # that are stored with each step
    fixed_capacity: int | None = None  # where the agent sets it, as for a rollout
    growth_bytes: int = 0  # of memory and of each checkpoint, which only comes after the probe
    settings: dict[str, Any] = {}  # our defaults, for a subclass of one of our agents
    isolate: bool = False  # two copies of the env in one process disturb each other
    why_no_evaluation: str | None = None  # where the env cannot have a second copy during training
    inexact_reasons: list[str] = []
    notes: list[str] = []
    updates: str | None = None  # how an agent in our loop learns, and why so
    has_own_rewards: bool | None = None  # of an agent in our loop: whether it stores others than the env's
    data: Survey | None = None  # of replay.start_from, which the planner adds

    def layout(self, config: Config, capacity: int) -> Layout | None:
        """Returns the layout of the run's replay, or None if it has none of ours."""
        if not (self.spec and self.stores_steps):
            return None
        return self.spec.layout(config, capacity, self.columns)


def unmeasured(inputs: Inputs) -> Footprint:
    """Returns the footprint of a run that cannot be probed."""
    return Footprint(
        spec=None,
        trainer_bytes=0,
        sim_bytes=0,
        server_bytes=0,
        heap_bytes_each=0,
        checkpoint_bytes=0,
        input_bytes=_input_bytes(inputs),
        episode_steps=1000,
        repeatable=True,
        measured=False,
    )


def measure(
    config: Config,
    runtime: Runtime,
    inputs: Inputs,
    say: Callable[[str], None],
    turn: claims.Turn | None = None,
    elsewhere: Callable[[], Footprint] | None = None,
) -> Footprint:
    """Returns the footprint from the cache, or from a probe. `elsewhere` probes in this machine's place."""
    if getattr(config.agent, "uses_job", None) is False:  # It has no place at which a probe could end it.
        return unmeasured(inputs)
    cached = _cache_file(config, runtime, inputs)
    with suppress(OSError, ValueError):
        return Footprint.model_validate_json(cached.read_bytes())

    if elsewhere:
        footprint = elsewhere()
    else:
        say("Measuring the env and one update in a short probe.")
        footprint = _measure_here(config, runtime, inputs, turn)
    _store(cached, footprint)
    return footprint


def remember(footprint: Footprint, settled: Config, runtime: Runtime, inputs: Inputs) -> None:
    """Caches a footprint for the config that has taken its findings over, as a stored run's has."""
    cached = _cache_file(settled, runtime, inputs)
    with suppress(OSError):
        if footprint.measured and not cached.exists():
            _store(cached, footprint)


def totals_to_try(config: Config, most_bytes: int) -> list[int]:
    """Returns the memory for each try: the budget, then the most, so a refusal can name one that works."""
    least_bytes = LEAST_CAPS_BYTES + config.servers_bytes
    first_bytes = min(most_bytes, max(config.budget.memory or 0, least_bytes))
    return sorted({first_bytes, most_bytes})


def for_probe(config: Config) -> Config:
    """Returns the config as the probe runs it."""
    if _is_users(config):  # The user's own code may wait for its replay to reach some size before it learns.
        capacity = config.replay.capacity or config.agent.max_capacity
    else:
        capacity = max(CAPACITY, 2 * config.train.total_envs)
    small = config.but(replay={"capacity": capacity}, budget={"cpus": None}).model_copy(update={"seed": 0})
    if config.record.is_on:  # Every episode, so that the probe meets the video's encoder.
        small = small.but(record={"every_episodes": 1, "disk": GIB})
    return small


def _measure_here(config: Config, runtime: Runtime, inputs: Inputs, turn: claims.Turn | None) -> Footprint:
    if turn:
        most_bytes = turn.most_bytes
    else:
        free_bytes = int(claims.room(runtime).free_bytes * SHARE_OF_FREE) // MIB * MIB
        most_bytes = max(free_bytes, config.budget.memory or 0)
    for total_bytes in totals_to_try(config, most_bytes):
        with one_off.scratch_folder("probe", inputs) as folder:
            try:
                footprint = _probe(config, runtime, folder, _caps(config, total_bytes), turn)
                break
            except one_off.OneOffFailed as error:
                if (
                    error.failure.cause == "oom"
                    and error.failure.role != "server"
                    and total_bytes < most_bytes
                ):
                    continue
                archive = inputs.get(folder.code.name)
                advice = (
                    code_archive.advice(Path(str(config.env.code)), archive, str(error)) if archive else ""
                )
                raise _refusal(error, total_bytes, advice) from error
    footprint.input_bytes = _input_bytes(inputs)
    return footprint


def _probe(
    config: Config, runtime: Runtime, folder: RunFolder, caps: Caps, turn: claims.Turn | None
) -> Footprint:
    """Probes, and probes again with isolated envs or with no evaluation if the env turns out to need that."""
    found = _probe_once(config, runtime, folder, caps, turn)
    if isinstance(found, Footprint):
        return found
    needs = found
    isolated = config.but(env={"isolate": True})
    if needs.get("isolate"):
        found = _probe_once(isolated, runtime, folder, caps, turn)
        if isinstance(found, Footprint):
            return found.model_copy(update=needs)
        # A process for each env did not make room for a second copy. A single env then needs none.
        if config.train.total_envs == 1:
            needs = found
        else:
            needs |= found
            config = isolated
    refuse_callbacks_on_evaluation(config, needs["why_no_evaluation"])
    return _probe(config.but(eval={"every_steps": 0}), runtime, folder, caps, turn).model_copy(update=needs)


def _probe_once(
    config: Config, runtime: Runtime, folder: RunFolder, caps: Caps, turn: claims.Turn | None
) -> Footprint | dict[str, Any]:
    """Returns the footprint, or else only what the env needs: `isolate` or `why_no_evaluation`."""
    with one_off.series(runtime, folder, caps, config.gpus, turn.wait if turn else None) as ask:
        answer = _first_answer(ask, config)
        if "isolate" in answer.fields or "why_no_evaluation" in answer.fields:
            return answer.fields
        footprint = _footprint_of(answer)
        if answer.fields.get("is_rehearsed"):
            _restart(footprint, ask, config)
        return footprint


def _first_answer(ask: one_off.Ask, config: Config) -> one_off.Answer:
    """Returns what the probe's first process measures, even if that then fails in its rehearsal."""
    rehearses = config.has_foreign_code and not config.agent.inexact_reason
    try:
        return ask(for_probe(config), TrainerTask(probe=True, rehearsal="before" if rehearses else ""))
    except one_off.OneOffFailed as error:
        is_trainers_oom = error.failure.cause == "oom" and error.failure.role == "trainer"
        if not error.measured or error.error == "Refused" or is_trainers_oom:
            raise
        fields = error.measured.fields
        fields["notes"] = [*fields.get("notes", ()), NOT_REHEARSED.format(error.summary, error.log)]
        return error.measured


def _footprint_of(answer: one_off.Answer) -> Footprint:
    sizes = {"input_bytes": 0}
    for role in ("trainer", "sim", "server"):
        peaks = [peak for name, peak in answer.peaks.items() if name.startswith(role)]
        sizes[f"{role}_bytes"] = max(peaks, default=0)
    return Footprint.model_validate(answer.fields | sizes)


def _restart(footprint: Footprint, ask: one_off.Ask, config: Config) -> None:
    """Adds to the footprint what a second process finds, which goes on from the probe's checkpoint."""
    try:
        found = ask(for_probe(config), TrainerTask(probe=True, rehearsal="after")).fields
    except one_off.OneOffFailed as error:
        if _is_users(config) and error.failure.raised and not error.failure.in_env:
            cause = error.summary.rstrip(".")
            summary = f"The run could not go on after a restart, which the probe tried: {cause}."
            raise Refused(error.failure.with_evidence(summary, error.log)) from error
        footprint.notes.append(NOT_REHEARSED.format(error.summary, error.log))
    else:
        footprint.inexact_reasons += found["inexact_reasons"]
        footprint.notes += found["notes"]


def refuse_callbacks_on_evaluation(config: Config, cause: str) -> None:
    for callback in config.callbacks:
        name = str(callback["_target_"])
        if name.startswith("harness.") and callback.get("on") != "training":
            raise Refused(f"{name} needs evaluations during training, and {cause}. Leave it out.")


def _is_users(config: Config) -> bool:
    return isinstance(config.agent, CustomConfig | ScriptConfig)


def _input_bytes(inputs: Inputs) -> int:
    return sum(len(content) for content in inputs.values())


def _caps(config: Config, total_bytes: int) -> Caps:
    """Shares the probe's memory out. The sidecars get a third of what the servers leave, or their budget."""
    if not config.env.sidecar:
        return Caps(total_bytes, 0, 0)
    sims = config.train.hosts
    server = config.env.own_server
    if config.evaluates_apart and not server:  # The probe starts no server for evaluation.
        sims += 1
    server_bytes = server.memory if server else 0
    rest_bytes = total_bytes - config.servers_bytes
    sim_bytes = rest_bytes // 3 // sims // MIB * MIB
    if config.budget.sim_memory and sim_bytes < config.budget.sim_memory < rest_bytes // sims:
        sim_bytes = config.budget.sim_memory
    return Caps(rest_bytes - sims * sim_bytes, sim_bytes, sims, server_bytes)


def _refusal(error: one_off.OneOffFailed, total_bytes: int, advice: str) -> Refused:
    """Returns the error for a probe that failed. `advice` is about a file that the archive leaves out."""
    failure = error.failure
    if error.error:
        summary = error.summary
        if advice:
            summary = summary.partition(" In Docker, list")[0] + advice
        kind = Refused if error.error in ("Refused", "CannotMakeEnv") else EnvFailed
        return kind(failure.with_evidence(summary, error.log))
    room = f", which had {show_bytes(total_bytes)} in all" if failure.cause == "oom" else ""
    summary = f"In the probe{room}, {error.summary}.{advice or _remedy(failure)}"
    return EnvFailed(failure.with_evidence(summary, error.log))


def _remedy(failure: Failure) -> str:
    """Returns a sentence to append, with its leading space, or nothing."""
    match failure.cause:
        case "oom" if failure.role == "server":
            return " Raise env.server.memory, and budget.memory with it."
        case "oom" if failure.role == "sim":
            return " Close other programs, or give it more with budget.sim_memory and budget.memory."
        case "oom":
            return (
                " Close other programs, or lower agent.batch_size, env.frame_stack or the observation's size."
            )
        case "cuda_oom":
            return " Free the GPU of other programs, or lower agent.batch_size or the network's size."
        case "hang":
            return " If it is only slow, raise env.timeout_s, env.start_timeout_s or train.timeout_s."
        case "crash":
            hint = re.search(r"The env gives an action mask.*|If reset\(\) needs options.*", failure.excerpt)
            if hint:
                return f" {hint[0]}"
            if failure.raised and failure.in_env:
                return " If only a few episodes fail, env.skip_failing_episodes=true gets past them."
    return ""


def _cache_file(config: Config, runtime: Runtime, inputs: Inputs) -> Path:
    return assets.cache_dir() / "probes" / f"{_key(config, runtime, inputs)}.json"


def _store(cached: Path, footprint: Footprint) -> None:
    with suppress(HarnessError, OSError):  # It is only measured again.
        cached.parent.mkdir(parents=True, exist_ok=True)
        durable.replace(cached, footprint.model_dump_json().encode())


def _key(config: Config, runtime: Runtime, inputs: Inputs) -> str:
    """Returns a digest of all that can change a footprint, so that a sweep over anything else probes once."""
    settings = keys.probed_settings(config)
    sizes: list[object] = [
        bool(config.eval_every_steps),
        config.record.is_on,
        bool(config.checkpoint.snapshot_every_steps),
    ]
    if _is_users(config):
        sizes += [config.train.steps, for_probe(config).capacity]
    sizes += [str(checksum) for checksum in data_checksums.of_folders(config.env.data)]  # An env may load it.
    software = runtime.image_id or [sys.executable, assets.source_digest(), _packages_changed_at()]
    described = json.dumps([settings, sizes, software], sort_keys=True).encode()
    return assets.digest({"config": described, **inputs})


def _packages_changed_at() -> list[int]:
    return [
        Path(path).stat().st_mtime_ns
        for path in sys.path
        if path.endswith("-packages") and Path(path).exists()
    ]
