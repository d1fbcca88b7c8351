"""A sweep's life: every check, then its folder, then its jobs; going on with it; and its end."""

import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness.config import compose, effects, model_keys, schema, secret_settings
from harness.config.compose import Sources
from harness.config.schema import Config
from harness.config.sweeps import MAX_JOBS, Dimension, SearchConfig, SweepSettings
from harness.errors import HarnessError, Refused, WriteFailed
from harness.host.claims import claims
from harness.host.plan import location
from harness.host.plan.planner import Planned, auto_bytes, check_cpus
from harness.host.runs import job_status, lifecycle, mending, names, rerunning
from harness.host.runs.job_status import JobStatus
from harness.host.runtimes.local import LocalRuntime
from harness.host.slurm import submissions, submitting
from harness.host.supervise.deadline import Deadline, requeued_if_interrupted
from harness.host.supervise.progress import SweepWatcher
from harness.host.supervise.signals import on_stop_signals
from harness.host.sweep import (
    best_trial,
    composing,
    naming,
    resources,
    search_space,
    slurm_arrays,
    trial_scores,
    verdicts,
)
from harness.host.sweep.launcher import Launcher, end_leftovers
from harness.host.sweep.planning import Job, Planner
from harness.host.sweep.resources import Need
from harness.storage import inputs, locks, record, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.record import RunState
from harness.storage.sweeps import Entry, Resources, SweepRecord
from harness.util import durable


@dataclass(frozen=True)
class SweepResult:
    path: Path
    state: RunState
    message: str | None
    jobs: list[JobStatus]
    interrupted: bool = False

    @property
    def exit_code(self) -> int:
        return 130 if self.interrupted else int(self.state in ("failed", "stopped"))


@dataclass(frozen=True)
class Request:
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
    with_memory: Callable[[Config], Config]
    is_repeatable: bool


def multirun(each_jobs_overrides: Sequence[list[str]], request: Request) -> SweepResult:
    jobs, settings = composing.compose_all(each_jobs_overrides, request.sources, request.watcher.say)
    configs = [job.config for job in jobs]
    former_digest = partial(naming.former_digest, settings, configs)
    return _new_or_again(
        "multirun", settings, configs, request, partial(_start_multirun, jobs), former_digest
    )


def _start_multirun(jobs: list[Job], site: Site, request: Request) -> SweepResult:
    plans = site.planner.plan_all([Job(job.overrides, site.with_memory(job.config)) for job in jobs])
    good = {number: plan for number, plan in enumerate(plans) if isinstance(plan, Planned)}
    site.planner.check_disk(sum(plan.plan.disk_bytes for plan in good.values()), len(good))
    _require_effect(list(good.values()))
    _warn(site, list(good.values()))
    arrays = _for_slurm(site.folder, site.record, {number: plan.config for number, plan in good.items()})
    entries = [Entry(number=number, overrides=job.overrides) for number, job in enumerate(jobs)]
    with _new_folder(site):
        for entry, plan in zip(entries, plans, strict=True):
            if isinstance(plan, Planned):
                lifecycle.lay_out(plan, request.command)
            else:
                entry.verdict, entry.cause = "failed", str(plan)
                request.watcher.say(f"Job {entry.number} fails at once, and the others go on: {plan}")
        del plans, good
        sweeps.enter(site.folder, entries)
        site.record.write(site.folder)
        if not (request.detach or arrays):
            return _run(site.folder, site.record, site.launcher, is_repeatable=site.is_repeatable)
    return _submit(site.folder, site.record, arrays) if arrays else detached(site.folder)


def search(typed: Sequence[str], request: Request) -> SweepResult:
    base, settings = compose.compose_for_sweep(typed, request.sources)
    space = search_space.read_space(settings.search.space)
    as_typed = settings
    settings = _resolved(as_typed, base, space, request.watcher.say)
    former_digest = partial(naming.former_search_digest, as_typed, settings, base)
    base = trial_scores.reporting_enough(base, settings.search)
    start = partial(_start_search, base, space, _corners(base, space))
    return _new_or_again("search", settings, [base] * settings.search.trials, request, start, former_digest)


def _start_search(
    base: Config, space: dict[str, Dimension], corners: list[Job], site: Site, request: Request
) -> SweepResult:
    search = site.record.checked_settings.search
    plans = site.planner.plan_all([Job(job.overrides, site.with_memory(job.config)) for job in corners])
    good = [plan for plan in plans if isinstance(plan, Planned)]
    _check_metric(search, good[0], site.launcher.say_once)
    _require_effect(good)
    _warn(site, good)
    site.planner.check_disk(max(plan.plan.disk_bytes for plan in good) * search.trials, search.trials)
    shared = _shared(_with_memory(max(plan.plan.memory_bytes for plan in good), base), good, space)
    site.record.base_config = shared.plain()
    site.record.inputs_sha256 = inputs.checksums(good[0].inputs)
    arrays = _for_slurm(site.folder, site.record, dict.fromkeys(range(search.trials), shared))
    with _new_folder(site):
        inputs.write(site.folder, good[0].inputs)
        site.record.write(site.folder)
        if not (request.detach or arrays):
            return _run(site.folder, site.record, site.launcher, is_repeatable=site.is_repeatable)
    return _submit(site.folder, site.record, arrays) if arrays else detached(site.folder)


def _new_or_again(
    kind: str,
    settings: SweepSettings,
    configs: list[Config],
    request: Request,
    start: Callable[[Site, Request], SweepResult],
    former_digest: Callable[[], str],
) -> SweepResult:
    """With run.if_exists=resume, the sweep that the same command has started goes on."""
    first, is_repeatable = configs[0], configs[0].run.if_exists == "resume"
    digest = naming.digest(settings, configs)
    former = former_digest() if is_repeatable else ""
    stem = kind.replace("multirun", "sweep")
    if first.run.name:
        name = first.run.name
    elif not is_repeatable:
        name = names.invent_for(stem)
    elif former and location.earlier(first.but(run={"name": f"{stem}-{former[:8]}"})):
        name = f"{stem}-{former[:8]}"
    else:
        name = f"{stem}-{digest[:8]}"
    first = first.but(run={"name": name})
    with requeued_if_interrupted(request.watcher.say, is_repeatable=is_repeatable):
        if is_repeatable and (path := location.earlier(first)):
            rerunning.clear_false_start(folder := SweepFolder(path))
            if folder.exists() and sweeps.read(folder).asked_sha256 not in (digest, former):
                raise Refused(
                    f"{path} was started with other settings. Pick another run.name, or change what a sweep "
                    f"may with: python -m harness resume {shlex.quote(str(path))} key=value"
                )
            if folder.exists():
                return resume(folder, [], request.watcher, from_start=False, detach=request.detach)
        with _site(kind, settings, first, configs, request) as site:
            site.record.asked_sha256 = digest
            return start(site, request)


def _for_slurm(folder: SweepFolder, sweep: SweepRecord, configs: dict[int, Config]) -> slurm_arrays.Arrays:
    """Nothing, unless they go to Slurm. Then it also sets the sweep's allotment."""
    launcher, is_search = next(iter(configs.values())).launcher, sweep.kind == "search"
    if not launcher.is_slurm:
        return {}
    arrays = slurm_arrays.group(folder, configs, is_search=is_search)
    sweep.allotment = slurm_arrays.share_out(
        arrays, sweep.checked_settings, launcher.at_once, is_search=is_search
    )
    return arrays


def _submit(folder: SweepFolder, sweep: SweepRecord, arrays: slurm_arrays.Arrays) -> SweepResult:
    with submissions.held(folder):
        if not (words := submitting.already_sent(folder)):
            sweep.state, sweep.message, sweep.starts = "running", None, sweep.starts + 1
            sweep.write(folder)
            folder.stop_request.unlink(missing_ok=True)
            words = slurm_arrays.submit(folder, arrays, sweep.allotment.slots)
    return SweepResult(folder.path, "running", words, job_status.of_sweep(folder))


def detached(folder: SweepFolder) -> SweepResult:
    pid = lifecycle.detach(folder, lambda: sweeps.read(folder).starts)
    return SweepResult(
        folder.path, "running", lifecycle.in_background(folder, pid), job_status.of_sweep(folder)
    )


@contextmanager
def _site(
    kind: str, settings: SweepSettings, first: Config, configs: list[Config], request: Request
) -> Iterator[Site]:
    where = location.choose(first, job=str(MAX_JOBS - 1))
    folder, needs = SweepFolder(where.folder.path.parent), list(map(Need.of, configs))
    launcher = Launcher(folder, request.watcher, request.deadline)
    launcher.deadline.limit_s = first.train.time_limit

    def site(shares: Resources, probe_bytes: int, job_bytes: int | None) -> Site:
        record = SweepRecord.model_validate(
            {"kind": kind, "state": "stopped", "command": request.command, "created": lifecycle.now()}
            | {"settings": settings.model_dump(mode="json"), "allotment": shares, "rules": sweeps.RULES}
        )
        planner = Planner(folder, where, claims.Turn(probe_bytes, launcher.wait), launcher.say_once)
        return Site(
            folder,
            record,
            launcher,
            planner,
            partial(_with_memory, job_bytes),
            first.run.if_exists == "resume",
        )

    if first.launcher.is_slurm:
        unknown = Resources(memory_bytes=None, cpus=None, reserve_bytes=0, worker_bytes=0, slots=0)
        yield site(unknown, auto_bytes(claims.room(LocalRuntime()).unheld_bytes), None)
        return
    cpus = LocalRuntime().cpus()
    for config in [] if settings.sweep.address else configs:
        check_cpus(config, cpus)
    with launcher.started(kind, settings.sweep, needs) as pool:
        shares = launcher.share_out(pool, needs)
        most_bytes = min(resources.room_bytes(pool, shares), launcher.machine_bytes - shares.reserve_bytes)
        yield site(shares, most_bytes, resources.auto_job_bytes(pool, shares))


def _with_memory(job_bytes: int | None, config: Config) -> Config:
    return config.but(budget={"memory": config.budget.memory or job_bytes})


@contextmanager
def _new_folder(site: Site) -> Iterator[None]:
    with durable.writing(site.folder.path):
        site.folder.path.mkdir(parents=True)
        site.folder.spare.mkdir()
    with locks.own(site.folder):
        yield


def _require_effect(plans: list[Planned]) -> None:
    """Refuses to vary a setting that changes none of the jobs, which would all train the same weights."""
    agents, idle = [], []
    for planned in plans:
        spec = planned.plan.footprint.spec
        are_images = [bool(part.image) for part in spec.inputs.values()] if spec else [True, False]
        agents.append(planned.config.agent)
        idle.append(
            effects.idle_keys(agents[-1], has_images=any(are_images), has_vectors=not all(are_images))
        )
    for key, reason in idle[0].items():
        if not all(key in each for each in idle):
            continue
        values = {(agent.name, repr(getattr(agent, key))) for agent in agents}
        if len(values) > len({agent.name for agent in agents}):
            raise Refused(f"agent.{key} does nothing, since {reason}, so its values cannot be compared.")


def _warn(site: Site, plans: list[Planned]) -> None:
    for warning in (warning for plan in plans for warning in plan.warnings):
        site.launcher.say_once(f"Warning: {warning}")


def _resolved(
    settings: SweepSettings, base: Config, space: dict[str, Dimension], say: Callable[[str], None]
) -> SweepSettings:
    """Returns a search's settings with its space written out, and no `auto` left."""
    search = settings.search
    resolved = {
        "grace_steps": min(search.grace_steps or max(1, base.train.steps // 4), base.train.steps),
        "space": {key: dimension.model_dump(exclude_defaults=True) for key, dimension in space.items()},
        "metric": trial_scores.metric_for(search.metric, base),
        "trials": _distinct_trials(search.trials, space, say),
    }
    return settings.model_copy(update={"search": search.model_copy(update=resolved)})


def _distinct_trials(asked: int, space: dict[str, Dimension], say: Callable[[str], None]) -> int:
    points = search_space.count_points(space)
    if points < asked:
        say(f"search.space holds {points:,} different trials, and each is trained once.")
    return min(asked, points)


def _corners(base: Config, space: dict[str, Dimension]) -> list[Job]:
    """Checks every extreme of the space. Returns the trials with all of the first and all of the last."""
    for key, dimension in space.items():
        for value in dimension.extremes:
            secret_settings.refuse(search_space.plain_with(base, {key: value}))
            try:
                model_keys.check(search_space.config_with(base, {key: value}).agent)
            except Refused as refusal:
                raise Refused(
                    f"search.space reaches {shlex.join(search_space.as_overrides({key: value}))}: {refusal}"
                ) from refusal
    ends = [{key: dimension.extremes[end] for key, dimension in space.items()} for end in (0, -1)]
    return [Job(search_space.as_overrides(values), search_space.config_with(base, values)) for values in ends]


def _shared(base: Config, plans: list[Planned], space: dict[str, Dimension]) -> Config:
    """The base with what planning has settled for all trials."""
    planned = plans[0].config
    is_settled = not plans[0].plan.footprint.fixed_capacity and "replay.capacity" not in space
    return base.but(
        env={"code": planned.env.code, "data": planned.env.data},
        train={"init_from": planned.train.init_from},
        runtime={"kind": planned.runtime.kind, "image": planned.runtime.image},
        replay={"capacity": min(plan.config.capacity for plan in plans) if is_settled else None},
    )


def _check_metric(search: SearchConfig, planned: Planned, say: Callable[[str], None]) -> None:
    footprint = planned.plan.footprint
    if not footprint.measured:
        raise Refused(
            "A search compares trials by metrics.csv, and this script does not use harness.job, so it has "
            "none. Have it call run.log(), or try every value with -m."
        )
    if trial_scores.is_evaluated(search.metric, planned.config) and not planned.config.eval_every_steps:
        raise Refused("This env allows no evaluation during training. Set search.metric=return.")
    if search.metric not in footprint.metrics:
        problem, known = (
            f"search.metric={search.metric} is no column of metrics.csv",
            ", ".join(footprint.metrics),
        )
        if not planned.config.logs_own_names:
            raise Refused(f"{problem}. Choose from: {known}.")
        say(f"Warning: {problem} in the probe, which had {known}. A trial that never logs it fails.")


def resume(
    folder: SweepFolder,
    overrides: Sequence[str],
    watcher: SweepWatcher,
    *,
    from_start: bool,
    detach: bool,
    requeue: bool = True,
) -> SweepResult:
    if from_start:
        raise Refused(f"--from-start is for one run. Name the job, as in {folder.job(0).path}.")
    is_leaving, launcher = "launcher=here" in overrides, Launcher(folder, watcher, Deadline())
    if words := submitting.already_sent(folder, is_changed=bool(overrides), is_leaving=is_leaving):
        return SweepResult(folder.path, "running", words, job_status.of_sweep(folder))
    with locks.own(folder):
        sweep = sweeps.read(folder)
        _wait_for_last_dispatcher(folder, sweep, watcher)
        _amend(folder, sweep, overrides, watcher.say)
        if not (configs := _reopen_jobs(folder, sweep)):
            return close(folder, sweep)
        arrays, needs = _for_slurm(folder, sweep, configs), list(map(Need.of, configs.values()))
        if not (detach or arrays):
            launcher.deadline.limit_s = next(iter(configs.values())).train.time_limit
            with launcher.started(sweep.kind, sweep.checked_settings.sweep, needs) as pool:
                sweep.allotment = launcher.share_out(pool, needs)
                return _run(folder, sweep, launcher, is_repeatable=requeue)
        sweep.write(folder)
    return _submit(folder, sweep, arrays) if arrays else detached(folder)


def _wait_for_last_dispatcher(folder: SweepFolder, sweep: SweepRecord, watcher: SweepWatcher) -> None:
    """A killed launcher's jobs must be gone before new ones take their memory."""
    if locks.is_written(folder):
        watcher.say("Waiting for the last start's jobs to write their checkpoints.")
    with locks.write(folder):
        if sweep.state == "running":
            end_leftovers(folder, patient=True)
            remove_scratch(sweep)


def _amend(
    folder: SweepFolder, sweep: SweepRecord, overrides: Sequence[str], say: Callable[[str], None]
) -> None:
    """Every job's change is checked before any is written."""
    search_before = sweep.checked_settings.search
    own = [each for each in overrides if each.lstrip("+").startswith(("sweep.", "search."))]
    for_jobs = [each for each in overrides if each not in own]
    if sweep.kind == "search" and for_jobs:
        if unlike := [each for each in for_jobs if not each.startswith(("launcher", "train.time_limit"))]:
            raise Refused(
                f"{unlike[0]} would make trials unlike. A resumed search may change sweep.*, search.trials, "
                "launcher and train.time_limit."
            )
        sweep.base_config = compose.amend(schema.validate(sweep.base_config), for_jobs).plain()
        for_jobs = [each for each in for_jobs if not each.startswith("launcher")]  # That is the search's own.
    sweep.settings = compose.amend_sweep(sweep.checked_settings, own).model_dump(mode="json")
    jobs = [
        job for entry in sweeps.entries(folder) if for_jobs and (job := folder.job(entry.number)).exists()
    ]
    configs = [mending.amend_but_code(job, record.read(job), for_jobs) for job in jobs]
    for job, config in zip(jobs, configs, strict=True):
        if not config.budget.memory:
            raise Refused("A resumed sweep needs a size for budget.memory.")
        if config.train.steps < (run := record.read(job)).checkpoint_step <= run.config["train"]["steps"]:
            raise Refused(
                f"train.steps={config.train.steps} is behind job {job.name}, at step {run.checkpoint_step:,}."
            )
    if configs and configs[0].launcher.is_slurm:  # Slurm may refuse the change.
        slurm_arrays.group(folder, dict(enumerate(configs)), is_search=False)
    for job, config in zip(jobs, configs, strict=True):
        _rewrite(job, config)
    if sweep.kind == "search":
        _update_search(folder, sweep, search_before, say)


def _update_search(
    folder: SweepFolder, sweep: SweepRecord, before: SearchConfig, say: Callable[[str], None]
) -> None:
    """Brings a resumed search's index up to date, so that all of its scores are taken in one way."""
    search = sweep.checked_settings.search
    if search.trials > before.trials:
        distinct = _distinct_trials(search.trials, search_space.dimensions(search), say)
        sweep.set_trials(max(before.trials, distinct))
    if sweep.rules != sweeps.RULES and _trials_left(folder, sweep):
        verdicts.renew(folder, sweep, say)
    verdicts.settle(
        folder, sweep, scores_again=search.episodes != before.episodes and sweep.rules == sweeps.RULES
    )


def _trials_left(folder: SweepFolder, sweep: SweepRecord) -> list[int]:
    """Returns the numbers of those that have not begun, have further to go, or get another try."""
    over = {entry.number for entry in sweeps.entries(folder) if entry.is_over and entry.verdict != "failed"}
    return [number for number in range(sweep.checked_settings.search.trials) if number not in over]


def _rewrite(job: RunFolder, config: schema.Config) -> None:
    with locks.own(job):
        run = record.read(job)
        if run.state == "done" and config.train.steps > run.checkpoint_step and not run.end_reason:
            run.state = "stopped"
            run.write(job)
        record.edit_config(job, config)


def _reopen_jobs(folder: SweepFolder, sweep: SweepRecord) -> dict[int, Config]:
    """Gives failed jobs another try. Returns the config of each job that is left, by its number."""
    entries, changed, left = sweeps.entries(folder), [], {}
    for entry in entries:
        job = folder.job(entry.number)
        if sweep.kind == "search":
            changed += [entry.judged(None)] if entry.verdict == "failed" else []
        elif job.exists() and not job_status.of_job(folder, entry).is_finished:
            try:
                left[entry.number] = record.read_config(job, record.read(job))
                changed += [entry.judged(None)] if entry.verdict else []
            except HarnessError as error:
                changed.append(entry.judged("failed", str(error)))
    sweeps.enter(folder, changed)
    if sweep.kind == "search":
        return dict.fromkeys(_trials_left(folder, sweep), schema.validate(sweep.base_config))
    return left


def _run(folder: SweepFolder, sweep: SweepRecord, launcher: Launcher, *, is_repeatable: bool) -> SweepResult:
    steps_before = sum(job.steps for job in job_status.of_sweep(folder))
    if is_repeatable:
        launcher.deadline.note_job(folder)
    with on_stop_signals(launcher.stops.numbers.append):
        interrupted, trouble = launcher.run(sweep)
        result = close(
            folder, sweep, interrupted=interrupted, trouble=trouble, why=launcher.deadline.reason or ""
        )
    if result.interrupted and is_repeatable and not launcher.was_asked_to_stop:
        # A script without harness.job has no steps to show its progress by.
        has_progressed = sum(job.steps for job in result.jobs) > steps_before or any(
            job.state == "stopped" and not job.total_steps for job in result.jobs
        )
        if launcher.deadline.go_on(folder, has_progressed, launcher.say_once):
            return result
    submissions.forget(folder)
    return result


def close_unowned(folder: SweepFolder) -> None:
    """For a sweep whose Slurm jobs are over."""
    with suppress(Refused), locks.own(folder):
        close(folder, sweeps.read(folder))


def close(
    folder: SweepFolder, sweep: SweepRecord, *, interrupted: bool = False, trouble: str = "", why: str = ""
) -> SweepResult:
    if sweep.kind == "search":
        with suppress(WriteFailed):  # That is reported below, where the record cannot be written either.
            verdicts.settle(folder, sweep)
    jobs, resume = job_status.of_sweep(folder), f"python -m harness resume {shlex.quote(str(folder.path))}"
    planned = sweep.checked_settings.search.trials if sweep.kind == "search" else len(jobs)
    is_over = len(jobs) >= planned and all(job.is_finished or job.state == "failed" for job in jobs)
    sweep.state, sweep.message, sweep.scratch = "done", None, None
    if not is_over:
        sweep.state, sweep.message = (
            "failed" if trouble else "stopped",
            f"{trouble or why} Go on with: {resume}".strip(),
        )
    elif any(job.state == "failed" for job in jobs):
        sweep.state, sweep.message = "failed", f"To try the failed jobs again: {resume}"
    try:
        if sweep.kind == "search":
            _name_best(folder, sweep)
        sweep.write(folder)
        job_status.write_table(folder, jobs)
    except HarnessError as error:  # The table can still be shown.
        sweep.state, sweep.message = "failed", f"{error} Mend that, then go on with: {resume}"
    folder.stop_request.unlink(missing_ok=True)
    shutil.rmtree(folder.tune, ignore_errors=True)
    return SweepResult(folder.path, sweep.state, sweep.message, jobs, interrupted and not is_over)


def _name_best(folder: SweepFolder, sweep: SweepRecord) -> None:
    try:
        words = best_trial.write(folder, sweep)
    except best_trial.NoBest as refusal:
        words = str(refusal)
        if sweep.state == "done":
            sweep.state = "failed"
    sweep.message = "\n".join(filter(None, [words, sweep.message])) or None


def remove_scratch(sweep: SweepRecord) -> None:
    """What a keeper that was itself killed has left."""
    if (
        sweep.scratch
        and (path := Path(sweep.scratch)).name.startswith("harness-")
        and (path / "pulse").exists()
    ):
        shutil.rmtree(path, ignore_errors=True)
