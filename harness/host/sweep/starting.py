"""What a new multirun and a new search both need: a place, Ray, checks of their plans, and a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.config import effects
from harness.config.compose import Sources
from harness.config.schema import Config
from harness.config.sweeps import MAX_JOBS, SweepSettings
from harness.errors import Refused
from harness.host.claims import claims
from harness.host.plan import location
from harness.host.plan.footprint import EnvFailed
from harness.host.plan.planner import Planned, auto_bytes, check_cpus
from harness.host.runs import lifecycle
from harness.host.runtimes.local import LocalRuntime
from harness.host.supervise.deadline import Deadline
from harness.host.supervise.progress import SweepWatcher
from harness.host.sweep import resources, shared_servers
from harness.host.sweep.launcher import Launcher
from harness.host.sweep.planning import Planner, SweepJob
from harness.host.sweep.resources import Need
from harness.storage import locks, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Resources, SweepRecord
from harness.util import durable


@dataclass(frozen=True)
class Request:
    """How a new sweep was asked for, apart from its overrides."""

    sources: Sources
    command: list[str]
    watcher: SweepWatcher
    detach: bool
    deadline: Deadline = field(default_factory=Deadline)


@dataclass(frozen=True)
class Site:
    """A sweep that has its place and, unless it goes to Slurm, its Ray. It has no folder yet."""

    folder: SweepFolder
    record: SweepRecord
    launcher: Launcher
    planner: Planner
    auto_job_bytes: int | None  # what a job gets with budget.memory=auto; None where Slurm is asked
    is_repeatable: bool

    def plan_all(self, jobs: list[SweepJob]) -> list[Planned | EnvFailed]:
        sized = [SweepJob(job.overrides, with_memory(job.config, self.auto_job_bytes)) for job in jobs]
        return self.planner.plan_all(sized)

    def warn(self, plans: list[Planned]) -> None:
        for planned in plans:
            for warning in planned.warnings:
                self.launcher.say_once(f"Warning: {warning}")

    @contextmanager
    def new_folder(self) -> Iterator[None]:
        """Makes the sweep's folder, and holds its owner's lock."""
        with durable.writing(self.folder.path):
            self.folder.path.mkdir(parents=True)
            self.folder.spare.mkdir()
        with locks.own(self.folder):
            yield


@contextmanager
def new_site(
    kind: str, settings: SweepSettings, first: Config, configs: list[Config], request: Request
) -> Iterator[Site]:
    """Finds a place for the sweep, and keeps its Ray running until the end. `first` has the sweep's name."""
    where = location.choose(first, job=str(MAX_JOBS - 1))
    folder = SweepFolder(where.folder.path.parent)
    launcher = Launcher(folder, request.watcher, request.deadline)
    launcher.deadline.limit_s = first.train.time_limit

    def site(shares: Resources, probe_bytes: int, auto_job_bytes: int | None) -> Site:
        turn = claims.Turn(probe_bytes, launcher.wait)
        return Site(
            folder=folder,
            record=_new_record(kind, settings, request.command, shares),
            launcher=launcher,
            planner=Planner(folder, where, turn, launcher.say_once),
            auto_job_bytes=auto_job_bytes,
            is_repeatable=first.run.if_exists == "resume",
        )

    if first.launcher.is_slurm:
        shared_servers.require_turns(configs, first.launcher.at_once)
        unknown = Resources(memory_bytes=None, cpus=None, reserve_bytes=0, worker_bytes=0, slots=0)
        probe_bytes = auto_bytes(claims.room(LocalRuntime()).unheld_bytes)
        yield site(unknown, probe_bytes, None)
        return
    if not settings.sweep.address:
        cpus = LocalRuntime().cpus()
        for config in configs:
            check_cpus(config, cpus)
    needs = [Need.of(config) for config in configs]
    with launcher.started(kind, settings.sweep, needs) as pool:
        shares = launcher.share_out(pool, needs)
        shared_servers.require_turns(configs, shares.slots)
        probe_bytes = min(resources.room_bytes(pool, shares), launcher.machine_bytes - shares.reserve_bytes)
        yield site(shares, probe_bytes, resources.auto_job_bytes(pool, shares))


def with_memory(config: Config, auto_job_bytes: int | None) -> Config:
    """Returns the config with this size in place of budget.memory=auto."""
    return config.but(budget={"memory": config.budget.memory or auto_job_bytes})


def require_effect(plans: list[Planned]) -> None:
    """Refuses to vary a setting that changes none of the jobs, which would all train the same weights."""
    agents = [planned.config.agent for planned in plans]
    idle_in_each = [_idle_keys(planned) for planned in plans]
    for key, reason in idle_in_each[0].items():
        if not all(key in idle for idle in idle_in_each):
            continue
        values = {(agent.name, repr(getattr(agent, key))) for agent in agents}
        if len(values) > len({agent.name for agent in agents}):
            raise Refused(f"agent.{key} does nothing, since {reason}, so its values cannot be compared.")


def _idle_keys(planned: Planned) -> dict[str, str]:
    """Returns the agent's keys that do nothing with this env, each with the reason."""
    agent = planned.config.agent
    spec = planned.plan.footprint.spec
    if not spec:  # The env may have inputs of either kind.
        return effects.idle_keys(agent, has_images=True, has_vectors=True)
    are_images = [bool(part.image) for part in spec.inputs.values()]
    return effects.idle_keys(agent, has_images=any(are_images), has_vectors=not all(are_images))


def _new_record(kind: str, settings: SweepSettings, command: list[str], shares: Resources) -> SweepRecord:
    return SweepRecord.model_validate(
        {
            "kind": kind,
            "state": "stopped",
            "command": command,
            "created": lifecycle.now(),
            "settings": settings.model_dump(mode="json"),
            "allotment": shares,
            "rules": sweeps.RULES,
        }
    )
