"""The commands of a sweep: a new multirun, a new search, and going on with either.

| step | module |
|---|---|
| a new sweep's name, place and Ray | `starting` |
| planning it, and making its folder | `new_multirun`, `new_search` |
| changing a stored sweep, and finding the jobs that are left | `resuming` |
| running the jobs here, in the background or on Slurm | `running` |
| its last state, its table and its best trial | `closing` |
"""

import shlex
from collections.abc import Callable, Sequence
from functools import partial

from harness.config import compose
from harness.config.schema import Config
from harness.config.sweeps import SweepSettings
from harness.errors import Refused
from harness.host.plan import location
from harness.host.runs import rerunning, submitting
from harness.host.supervise.deadline import Deadline, requeued_if_interrupted
from harness.host.supervise.progress import SweepWatcher
from harness.host.sweep import (
    closing,
    composing,
    naming,
    new_multirun,
    new_search,
    resuming,
    running,
    search_space,
    starting,
    trial_scores,
)
from harness.host.sweep.closing import SweepResult
from harness.host.sweep.launcher import Launcher
from harness.host.sweep.resources import Need
from harness.host.sweep.starting import Request, Site
from harness.storage import locks, sweeps
from harness.storage.folder import SweepFolder


def multirun(each_jobs_overrides: Sequence[list[str]], request: Request) -> SweepResult:
    """Trains one job for each list of overrides."""
    jobs, settings = composing.compose_all(each_jobs_overrides, request.sources, request.watcher.say)
    configs = [job.config for job in jobs]
    former_digest = partial(naming.former_digest, settings, configs)
    start = partial(new_multirun.start, jobs)
    return _new_or_again("multirun", settings, configs, request, start, former_digest)


def search(overrides: Sequence[str], request: Request) -> SweepResult:
    """Tries points of search.space, and saves the config of the best."""
    base, typed_settings = compose.compose_for_sweep(overrides, request.sources)
    space = search_space.read_space(typed_settings.search.space)
    settings = new_search.resolved(typed_settings, base, space, request.watcher.say)
    former_digest = partial(naming.former_search_digest, typed_settings, settings, base)
    base = trial_scores.reporting_enough(base, settings.search)
    start = partial(new_search.start, base, space, new_search.corners(base, space))
    configs = [base] * settings.search.trials
    return _new_or_again("search", settings, configs, request, start, former_digest)


def resume(
    folder: SweepFolder,
    overrides: Sequence[str],
    watcher: SweepWatcher,
    *,
    from_start: bool,
    detach: bool,
    requeue: bool = True,
) -> SweepResult:
    """Goes on with each unfinished job of a stored sweep, and gives the failed ones another try."""
    if from_start:
        raise Refused(f"--from-start is for one run. Name the job, as in {folder.job(0).path}.")
    launcher = Launcher(folder, watcher, Deadline())
    is_leaving = "launcher=here" in overrides
    already_sent = submitting.already_sent(folder, is_changed=bool(overrides), is_leaving=is_leaving)
    if already_sent:
        return running.under_way(folder, already_sent)

    with locks.own(folder):
        sweep = sweeps.read(folder)
        resuming.wait_for_last_dispatcher(folder, sweep, watcher.say)
        resuming.amend(folder, sweep, overrides, watcher.say)
        configs = resuming.reopen_jobs(folder, sweep)
        if not configs:
            return closing.close(folder, sweep)
        arrays = running.for_slurm(folder, sweep, configs)
        if not (detach or arrays):
            first = next(iter(configs.values()))
            launcher.deadline.limit_s = first.train.time_limit
            needs = [Need.of(config) for config in configs.values()]
            with launcher.started(sweep.kind, sweep.checked_settings.sweep, needs) as pool:
                sweep.allotment = launcher.share_out(pool, needs)
                return running.run_here(folder, sweep, launcher, is_repeatable=requeue)
        sweep.write(folder)
    return running.hand_over(folder, sweep, arrays)


def _new_or_again(
    kind: str,
    settings: SweepSettings,
    configs: list[Config],
    request: Request,
    start: Callable[[Site, Request], SweepResult],
    former_digest: Callable[[], str],
) -> SweepResult:
    """Starts a new sweep or, with run.if_exists=resume, goes on with the one that this command started."""
    is_repeatable = configs[0].run.if_exists == "resume"
    digest = naming.digest(settings, configs)
    former = former_digest() if is_repeatable else ""
    first = configs[0].but(run={"name": naming.name(kind, configs[0], digest, former)})
    with requeued_if_interrupted(request.watcher.say, is_repeatable=is_repeatable):
        earlier = _started_earlier(first, (digest, former)) if is_repeatable else None
        if earlier:
            return resume(earlier, [], request.watcher, from_start=False, detach=request.detach)
        with starting.new_site(kind, settings, first, configs, request) as site:
            site.record.asked_sha256 = digest
            return start(site, request)


def _started_earlier(config: Config, digests: Sequence[str]) -> SweepFolder | None:
    """Returns the sweep of this run.name, if there is one. Raises Refused if another command started it."""
    path = location.earlier(config)
    if not path:
        return None
    folder = SweepFolder(path)
    rerunning.clear_false_start(folder)
    if not folder.exists():
        return None
    if sweeps.read(folder).asked_sha256 not in digests:
        raise Refused(
            f"{path} was started with other settings. Pick another run.name, or change what a sweep "
            f"may with: python -m harness resume {shlex.quote(str(path))} key=value"
        )
    return folder
