"""Checks what a run needs of this machine, and gives the remedy for what is missing. It uses no network."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from harness.config import requirements
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.claims import claims, gpus, shared_folder
from harness.host.plan import location, slurm_jobs
from harness.host.runtimes import (
    choose,
    containers,
    image,
    image_file,
    own_image,
    podman,
    stages,
    torch_builds,
    torch_choice,
    trial_runs,
)
from harness.host.runtimes.apptainer import ApptainerRuntime
from harness.host.runtimes.base import Kind, Runtime
from harness.host.runtimes.containers import DockerRuntime
from harness.host.runtimes.local import LocalRuntime
from harness.host.slurm import commands
from harness.host.supervise.progress import SILENT
from harness.storage.folder import RunFolder
from harness.util.units import GIB, show_bytes

LITTLE_DISK_BYTES = 10 * GIB
BUILD = "`python -m harness plan` builds it, which takes the network, some minutes and 2 to 7 GB."
CGROUP_REMEDY = (
    "Boot Linux with cgroup v2, or with cgroup_enable=memory swapaccount=1. For rootless Docker, "
    "delegate the memory controller to your user."
)

Verdict = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    finding: str
    remedy: str | None = None


NOT_BUILT = Check("image", "warning", "The image for this config is not built yet.", BUILD)


def check_all(config: Config) -> list[Check]:
    """Returns the checks for a run of this config."""
    kind = config.runtime.kind
    config = requirements.resolved(config, SILENT.say)
    runtime: DockerRuntime | ApptainerRuntime | None = None
    is_local = kind == "local" or (kind == "auto" and config.launcher.is_slurm and not config.runtime.image)
    if kind == "apptainer" or config.runtime.image:
        runtime, checks = _apptainer(config)
    elif config.launcher.is_slurm and is_local:
        checks = []
    else:
        runtime, checks = _engine(config)
    if is_local:
        try:
            own_image.refuse_in(config, "without a container")
        except Refused as reason:
            checks.append(Check("agent.image", "problem", "It cannot be used.", str(reason)))
    if is_local and torch_choice.installed():
        try:
            torch_choice.check_here(config)
        except Refused as reason:
            checks.append(Check("torch", "problem", "This Python has another build.", str(reason)))
    if config.launcher.is_slurm:  # This machine's memory and GPUs are not the Slurm job's.
        checks += _slurm(config)
    else:
        checks.append(_gpu(None if kind == "local" else runtime, config))
        checks.append(_memory(runtime, config))
    checks += _root(config)
    return checks


def _engine(config: Config) -> tuple[DockerRuntime | None, list[Check]]:
    kind: Kind = "podman" if config.runtime.kind == "podman" else "docker"
    try:
        engine = DockerRuntime(kind)
    except Refused as reason:
        if config.runtime.kind == "auto" and podman.is_installed():
            return _engine(config.but(runtime={"kind": "podman"}))
        remedy = f"Install and start {kind.title()}, and let your user reach it."
        remedy += " Until then caps are watched, not enforced."
        verdict: Verdict = "warning" if config.runtime.kind == "local" else "problem"
        return None, [Check(kind, verdict, str(reason), remedy)]
    return engine, list(_in_engine(engine, config))


def _built(engine: DockerRuntime, config: Config) -> tuple[str | None, list[str]]:
    """Returns the build of torch that there is an image with, and the tags of that image's stages."""
    with suppress(Refused):
        for build in torch_choice.candidates(config):
            tags = [stage.tag for stage in stages.stages(config, build)]
            if image.find(engine.client, tags[0]):
                return build, tags
    return None, []


def _tags(engine: DockerRuntime, config: Config) -> list[str]:
    """Returns the tags of the stages of the image that a run of this config would have."""
    users_image = own_image.image_of(config)
    if not users_image:
        return _built(engine, config)[1]
    image_id = image.find(engine.client, users_image)
    return [stage.tag for stage in own_image.wanted(config, image_id)] if image_id else []


def _users_images(engine: DockerRuntime, config: Config) -> Iterator[Check]:
    server = config.env.own_server
    names = {"agent.image": own_image.image_of(config), "env.server.image": server.image if server else None}
    for key, name in names.items():
        if not name:
            continue
        if image.find(engine.client, name):
            yield Check(key, "ok", f"{name} is here.")
        else:
            yield Check(
                key, "problem", f"{name} is not here.", f"Build it, or run: {engine.kind} pull {name}"
            )


def _in_engine(engine: DockerRuntime, config: Config) -> Iterator[Check]:
    version = engine.client.version()["Version"]
    yield Check(engine.kind, "ok", f"Engine {version} answers, with {engine.cpus()} CPUs.")
    yield from _users_images(engine, config)
    tags = _tags(engine, config)
    built = [tag for tag in tags if image.find(engine.client, tag)]
    if built and tags[-2] in built:  # The last stage is only the source, which takes seconds.
        yield Check("image", "ok", f"{built[-1]} is built.")
    else:
        yield NOT_BUILT
    usable = built
    if not usable and image.find(engine.client, config.runtime.base_image):
        usable = [config.runtime.base_image]
    if not usable:
        for name in ("memory limit", "swap limit"):
            yield Check(name, "warning", "Not tried, since there is no image to try it with.", BUILD)
        return
    try:
        yield from _limits(engine, usable[0])
    except containers.ENGINE_ERRORS as error:
        yield Check("memory limit", "problem", f"A capped container cannot run: {error}", CGROUP_REMEDY)
        return
    with suppress(Refused, OSError):  # The checks of the disk report those.
        root = location.choose(config).nearest_existing
        problem = trial_runs.mount_problem(engine, usable[0], root)
        if problem:
            remedy = (
                "Set run.root to a local disk. On NFS with root_squash, the engine cannot enter your folders."
            )
            yield Check("mount", "problem", f"A container cannot write in {root}: {problem}", remedy)
        else:
            yield Check("mount", "ok", f"A container can write in {root}.")


def _apptainer(config: Config) -> tuple[ApptainerRuntime | None, list[Check]]:
    try:
        checks = [Check("apptainer", "ok", f"It is {image_file.program()}.")]
    except Refused as reason:
        return None, [Check("apptainer", "problem", "It is not installed.", str(reason))]
    try:
        own_image.refuse_in(config, "in Apptainer")
        if not (config.runtime.image or image_file.is_built(config)):
            return None, [*checks, NOT_BUILT]
        runtime = choose.choose(config, SILENT.say)
    except Refused as reason:
        return None, [*checks, Check("image", "problem", "It cannot be used.", str(reason))]
    assert isinstance(runtime, ApptainerRuntime)
    checks.append(Check("image", "ok", f"{runtime.path} runs."))
    if runtime.enforcer:
        checks.append(Check("memory limit", "ok", f"{runtime.enforcer} enforces each cap."))
    elif not config.launcher.is_slurm:
        checks.append(Check("memory limit", "warning", "Caps are watched, not enforced.", CGROUP_REMEDY))
    return runtime, checks


def _slurm(config: Config) -> Iterator[Check]:
    try:
        request = slurm_jobs.request(config, config.budget.memory or GIB, RunFolder(Path("doctor").resolve()))
        commands.check(request)
    except Refused as reason:
        yield Check("slurm", "problem", "It would not take this job.", str(reason))
        return
    yield Check("slurm", "ok", "It would take this job.")
    if commands.enforces_memory():
        yield Check("memory limit", "ok", "Slurm enforces each cap.")
    else:
        remedy = "The harness watches them. An administrator can set ConstrainRAMSpace=yes."
        yield Check("memory limit", "warning", "This Slurm enforces no memory caps.", remedy)


def _limits(engine: DockerRuntime, tag: str) -> Iterator[Check]:
    taken = show_bytes(trial_runs.TAKEN_BYTES)
    cap = show_bytes(trial_runs.CAP_BYTES)
    trial = f"A container that took {taken} under a cap of {cap}"
    if trial_runs.kills_past_the_cap(engine, tag):
        yield Check("memory limit", "ok", f"{trial} was killed.")
    else:
        yield Check("memory limit", "problem", f"{trial} lived.", CGROUP_REMEDY)
    if trial_runs.limits_swap(engine, tag):
        yield Check("swap limit", "ok", "A container's cgroup allows it no swap.")
    elif psutil.swap_memory().total:
        yield Check("swap limit", "problem", "A container at its cap can go on into swap.", CGROUP_REMEDY)
    else:
        yield Check(
            "swap limit", "warning", "Swap cannot be limited, but this machine has none.", CGROUP_REMEDY
        )


def _gpu(runtime: DockerRuntime | ApptainerRuntime | None, config: Config) -> Check:
    bad: Verdict = "problem" if config.gpus else "warning"
    found = gpus.find()
    if not found:
        if not config.gpus:
            return Check("gpu", "ok", "nvidia-smi lists none, and this config needs none.")
        return Check("gpu", bad, "nvidia-smi lists none.", "Install NVIDIA's driver, or set budget.gpus=0.")
    names = ", ".join(f"{gpu.name} ({show_bytes(gpu.memory_bytes)})" for gpu in found)
    names += f", with driver {found[0].driver}"
    if own_image.image_of(config):
        return Check("gpu", "ok", f"{names}. No update was tried, since agent.image has its own packages.")
    suited = torch_builds.suited(found[0].driver, [gpu.capability for gpu in found])
    if not suited:
        oldest = [*torch_builds.CUDA][-1]
        problem = torch_choice.objection(oldest, found)
        remedy = "No build of torch suits it. Update the driver, or set budget.gpus=0."
        return Check("gpu", bad, f"{names}. {problem}", remedy)
    build = torch_choice.installed()
    tag = ""
    if isinstance(runtime, DockerRuntime):
        build, tags = _built(runtime, config.but(budget={"gpus": 1}))
        tag = tags[0] if tags else ""
    elif runtime:
        build = image_file.labels(runtime.path)["harness.torch"]
    asked = config.runtime.torch if config.runtime.torch in torch_builds.CUDA else None
    tried = build or asked
    problem = torch_choice.objection(tried, found) if tried else None
    if problem:
        if runtime:
            remedy = f"Set runtime.torch={suited}."
        else:
            remedy = f"Install torch's {suited} build: python3 scripts/bootstrap.py {suited}"
        return Check("gpu", bad, f"{names}. {problem}", remedy)
    if not build:
        finding = f"{names}. Torch's {asked or suited} build suits it, and is not here yet to try."
        return Check("gpu", "ok", finding)
    problem = trial_runs.update_problem(runtime, tag, found[0].uuid)
    if problem:
        if tag:
            remedy = "Install NVIDIA's container toolkit and restart the engine, or update the driver."
        else:
            remedy = "Update the driver."
        return Check("gpu", bad, f"{names}, but an update on it fails: {problem}", remedy)
    return Check("gpu", "ok", f"{names}. An update ran on it with torch's {build} build. Use budget.gpus=1.")


def _memory(engine: Runtime | None, config: Config) -> Check:
    try:
        room = claims.room(engine or LocalRuntime())
    except Refused as problem:
        return Check("memory", "problem", "Runs cannot see each other's caps.", str(problem))
    finding = f"{show_bytes(room.free_bytes)} is free.{room.others}"
    if (config.budget.memory or 0) > room.free_bytes:
        remedy = f"Close other programs, or lower budget.memory from {show_bytes(config.budget.memory or 0)}."
        return Check("memory", "problem", finding, remedy)
    folder = shared_folder.location()
    if shared_folder.is_unguarded(folder):
        finding += f" Users can remove each other's claims, since {folder} is not sticky."
        return Check("memory", "warning", finding, "Ask its owner or root to `chmod +t` it.")
    return Check("memory", "ok", finding)


def _root(config: Config) -> Iterator[Check]:
    try:
        where = location.choose(config)
    except location.TooLong as problem:
        yield Check("path limit", "problem", "A run's files would pass the path limit.", str(problem))
        unlimited = config.but(run={"path_limit": 2**20})
        yield from (check for check in _root(unlimited) if check.name == "disk")
        return
    except Refused as problem:
        yield Check("disk", "problem", "No run can be made in this root.", str(problem))
        return
    finding = f"{show_bytes(where.free_bytes())} is free at {where.folder.path.parent}."
    remedies = list(where.warnings)
    if where.free_bytes() < LITTLE_DISK_BYTES:
        remedies.append("Replay lives there. Free some, or set run.root to a larger disk.")
    if remedies:
        yield Check("disk", "warning", finding, " ".join(remedies))
    else:
        yield Check("disk", "ok", finding)
    finding = f"The longest path would have {where.longest_path} characters of {where.path_limit}."
    yield Check("path limit", "ok", finding)
