"""A new multirun or search: every check first, then its folder, then its jobs."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from harness import durable, lifecycle
from harness.config import compose
from harness.config.compose import Sources
from harness.config.schema import Config
from harness.config.sweeps import MAX_JOBS, Dimension, SearchConfig, SweepSettings
from harness.errors import Refused
from harness.plan import location
from harness.plan.planner import Planned, check_cpus
from harness.runs import inputs, locks, names, standings, sweeps
from harness.runs.folder import SweepFolder
from harness.runs.sweeps import Entry, SweepRecord
from harness.supervise import claims
from harness.supervise.progress import SweepWatcher
from harness.supervise.runtimes.local import LocalRuntime
from harness.sweep import allotment, trials
from harness.sweep.allotment import Need
from harness.sweep.closing import SweepResult
from harness.sweep.launcher import Launcher
from harness.sweep.planning import Job, Planner, refusal_of

WHOLE_SWEEPS = ("run.", "sweep.", "search.")


@dataclass(frozen=True)
class Request:
    sources: Sources
    command: list[str]
    watcher: SweepWatcher
    detach: bool


@dataclass(frozen=True)
class Site:
    """A sweep that has its Ray and its place, and no folder yet."""

    folder: SweepFolder
    record: SweepRecord
    launcher: Launcher
    planner: Planner
    with_memory: Callable[[Config], Config]


def multirun(each_jobs_overrides: Sequence[list[str]], request: Request) -> SweepResult:
    jobs, settings = _compose_all(each_jobs_overrides, request.sources)
    with _site("multirun", settings, [job.config for job in jobs], request) as site:
        plans = site.planner.plan_all([Job(job.overrides, site.with_memory(job.config)) for job in jobs])
        good = [plan for plan in plans if isinstance(plan, Planned)]
        site.planner.check_disk(sum(plan.plan.disk_bytes for plan in good), len(good))
        _warn(site, good)
        entries = [Entry(number=number, overrides=job.overrides) for number, job in enumerate(jobs)]
        with _new_folder(site):
            for entry, plan in zip(entries, plans, strict=True):
                if isinstance(plan, Planned):
                    lifecycle.lay_out(plan, request.command)
                else:
                    entry.verdict, entry.cause = "failed", str(plan)
                    request.watcher.say(f"Job {entry.number} fails at once, and the others go on: {plan}")
            del plans, good, jobs
            sweeps.enter(site.folder, entries)
            site.record.write(site.folder)
            if not request.detach:
                return site.launcher.run(site.record)
    return detached(site.folder)


def search(typed: Sequence[str], request: Request) -> SweepResult:
    base, settings = compose.compose_for_sweep(typed, request.sources)
    space = trials.read_space(settings.search.space)
    settings, base = _with_rungs(settings, base, space)
    corners = _corners(base, space)
    with _site("search", settings, [base] * settings.search.trials, request) as site:
        plans = site.planner.plan_all([Job(job.overrides, site.with_memory(job.config)) for job in corners])
        good = [plan for plan in plans if isinstance(plan, Planned)]
        _check_metric(settings.search, good[0])
        _warn(site, good)
        site.planner.check_disk(
            max(plan.plan.disk_bytes for plan in good) * settings.search.trials, settings.search.trials
        )
        site.record.base_config = _shared(site.with_memory(base), good, space).plain()
        site.record.inputs_sha256 = inputs.checksums(good[0].inputs)
        with _new_folder(site):
            inputs.write(site.folder, good[0].inputs)
            site.record.write(site.folder)
            if not request.detach:
                return site.launcher.run(site.record)
    return detached(site.folder)


def detached(folder: SweepFolder) -> SweepResult:
    pid = lifecycle.detach(folder, lambda: sweeps.read(folder).starts)
    return SweepResult(
        folder.path, "running", lifecycle.in_background(folder, pid), standings.of_sweep(folder)
    )


def _compose_all(
    each_jobs_overrides: Sequence[list[str]], sources: Sources
) -> tuple[list[Job], SweepSettings]:
    jobs, problems, shared = [], defaultdict(list), set()
    for number, typed in enumerate(each_jobs_overrides):
        try:
            config, settings = compose.compose_for_sweep(typed, sources)
        except Refused as refusal:
            problems[str(refusal)].append(number)
        else:
            jobs.append(Job([each for each in typed if not each.startswith(WHOLE_SWEEPS)], config))
            shared.add((settings.sweep, config.run))
    if problems:
        raise refusal_of(problems, each_jobs_overrides)
    if len(shared) > 1:
        raise Refused("The jobs' configs differ in sweep.* or run.*, which belong to the whole sweep.")
    return jobs, settings


@contextmanager
def _site(kind: str, settings: SweepSettings, configs: list[Config], request: Request) -> Iterator[Site]:
    name = configs[0].run.name or names.invent_for("sweep" if kind == "multirun" else kind)
    where = location.choose(configs[0].but(run={"name": name}), job=str(MAX_JOBS - 1))
    folder, needs = SweepFolder(where.folder.path.parent), list(map(Need.of, configs))
    for config in [] if settings.sweep.address else configs:
        check_cpus(config, LocalRuntime().cpus())
    launcher = Launcher(folder, request.watcher)
    with launcher.started(kind, settings.sweep, needs) as pool:
        shares = launcher.allot(pool, needs)
        auto_bytes = allotment.auto_job_bytes(pool, shares)
        record = SweepRecord.model_validate(
            {"kind": kind, "state": "stopped", "command": request.command, "created": lifecycle.now()}
            | {"settings": settings.model_dump(mode="json"), "allotment": shares}
        )
        most_bytes = min(allotment.room_bytes(pool, shares), launcher.machine_bytes - shares.reserve_bytes)
        planner = Planner(folder, where, claims.Turn(most_bytes, launcher.wait), launcher.say_once)
        yield Site(folder, record, launcher, planner, partial(_with_memory, auto_bytes))


def _with_memory(auto_bytes: int, config: Config) -> Config:
    return config.but(budget={"memory": config.budget.memory or auto_bytes})


@contextmanager
def _new_folder(site: Site) -> Iterator[None]:
    with durable.writing(site.folder.path):
        site.folder.path.mkdir(parents=True)
        site.folder.spare.mkdir()
    with locks.own(site.folder):
        yield


def _warn(site: Site, plans: list[Planned]) -> None:
    for warning in (warning for plan in plans for warning in plan.warnings):
        site.launcher.say_once(f"Warning: {warning}")


def _with_rungs(
    settings: SweepSettings, base: Config, space: dict[str, Dimension]
) -> tuple[SweepSettings, Config]:
    """A trial reports at least as often as it is compared. That leaves its weights as they are."""
    grace_steps = min(settings.search.grace_steps or max(1, base.train.steps // 4), base.train.steps)
    plain_space = {key: dimension.model_dump(exclude_defaults=True) for key, dimension in space.items()}
    resolved = settings.search.model_copy(update={"grace_steps": grace_steps, "space": plain_space})
    base = base.but(train={"log_every_steps": min(base.train.log_every_steps, grace_steps)})
    if resolved.metric == "eval_return":
        base = base.but(eval={"every_steps": min(base.eval.every_steps or grace_steps, grace_steps)})
    return settings.model_copy(update={"search": resolved}), base


def _corners(base: Config, space: dict[str, Dimension]) -> list[Job]:
    """Checks every extreme of the space. Returns the trials with all of the first and all of the last."""
    for key, dimension in space.items():
        for value in dimension.extremes:
            try:
                trials.config_with(base, {key: value})
            except Refused as refusal:
                raise Refused(
                    f"search.space reaches {shlex.join(trials.as_overrides({key: value}))}: {refusal}"
                ) from refusal
    ends = [{key: dimension.extremes[end] for key, dimension in space.items()} for end in (0, -1)]
    return [Job(trials.as_overrides(values), trials.config_with(base, values)) for values in ends]


def _shared(base: Config, plans: list[Planned], space: dict[str, Dimension]) -> Config:
    """The base with what planning has settled for all trials."""
    planned = plans[0].config
    is_settled = base.agent.name != "ppo" and "replay.capacity" not in space
    return base.but(
        env={"code": planned.env.code, "data": planned.env.data},
        train={"init_from": planned.train.init_from},
        runtime={"kind": planned.runtime.kind},
        replay={"capacity": min(plan.config.capacity for plan in plans) if is_settled else None},
    )


def _check_metric(search: SearchConfig, planned: Planned) -> None:
    if search.metric not in (metrics := planned.plan.footprint.metrics):
        raise Refused(
            f"search.metric={search.metric} is no column of metrics.csv. Choose from: {', '.join(metrics)}."
        )
