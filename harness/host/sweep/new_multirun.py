"""Starts a multirun: every job is planned and gets its folder before the first one trains."""

from harness.host.plan.planner import Planned
from harness.host.runs import lifecycle
from harness.host.sweep import running, starting
from harness.host.sweep.closing import SweepResult
from harness.host.sweep.planning import SweepJob
from harness.host.sweep.starting import Request, Site
from harness.storage import sweeps
from harness.storage.sweeps import Entry


def start(jobs: list[SweepJob], site: Site, request: Request) -> SweepResult:
    plans = site.plan_all(jobs)
    good = {number: planned for number, planned in enumerate(plans) if isinstance(planned, Planned)}
    site.planner.check_disk(sum(planned.plan.disk_bytes for planned in good.values()), len(good))
    starting.require_effect(list(good.values()))
    site.warn(list(good.values()))
    configs = {number: planned.config for number, planned in good.items()}
    arrays = running.for_slurm(site.folder, site.record, configs)

    entries = [Entry(number=number, overrides=job.overrides) for number, job in enumerate(jobs)]
    with site.new_folder():
        for entry, outcome in zip(entries, plans, strict=True):
            if isinstance(outcome, Planned):
                lifecycle.lay_out(outcome, request.command)
            else:
                entry.verdict = "failed"
                entry.cause = str(outcome)
                request.watcher.say(f"Job {entry.number} fails at once, and the others go on: {outcome}")
        del plans, good, configs  # This process's memory counts against the sweep's while the jobs run.
        sweeps.enter(site.folder, entries)
        site.record.write(site.folder)
        if not (request.detach or arrays):
            return running.run_here(site.folder, site.record, site.launcher, is_repeatable=site.is_repeatable)
    return running.hand_over(site.folder, site.record, arrays)
