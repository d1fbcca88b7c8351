"""Plans, states, jobs and checks as tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from harness.host.slurm.allocation import SUPERVISOR_BYTES
from harness.storage import job_status, latest_return
from harness.storage.job_status import JobStatus
from harness.storage.scoring import cut_words
from harness.util.units import show_bytes, show_return

if TYPE_CHECKING:
    from harness.host.diagnosis import Check
    from harness.host.plan.planner import Planned
    from harness.host.results.evaluating_many import Evaluations

COLOURS = {
    "done": "green",
    "ok": "green",
    "failed": "red",
    "problem": "red",
    "warning": "yellow",
    "running": "cyan",
}


def plan(planned: Planned) -> Group:
    from harness.host.plan.arithmetic import MARGIN, TRAINER_LIBRARY_BYTES

    plan = planned.plan
    config = planned.config
    measured = planned.plan.footprint
    table = _table("Plan", "", "")
    table.columns[1].justify = "right"

    def row(label: str, size_bytes: int, note: str = "") -> None:
        table.add_row(label, show_bytes(size_bytes), note)

    free = f"{show_bytes(planned.free_memory_bytes)} is free"
    if config.launcher.is_slurm:
        free = f"Slurm is asked for {show_bytes(plan.memory_bytes + SUPERVISOR_BYTES)}, with the supervisor's"
    row("  memory budget", plan.memory_bytes, free)
    lines = _remarks(planned)
    if plan.tracker_bytes:
        row("- trackers", plan.tracker_bytes, "for their senders, on the host")
    if not measured.measured:
        row("= the script's cap", plan.trainer_bytes)
        return Group(table, *map(_line, lines))
    if plan.sims:
        hosts = config.train.hosts
        row(
            "- simulator cap",
            hosts * plan.caps.sim_bytes,
            f"{hosts} x {show_bytes(measured.sim_bytes)} measured",
        )
        if plan.server_bytes:
            each = f"{hosts} x env.server.memory; one took {show_bytes(measured.server_bytes)}"
            row("- server cap", hosts * plan.server_bytes, each)
        if plan.evaluation_bytes:
            own = "its own server and sidecar" if plan.server_bytes else "its own sidecar"
            row("- evaluation", plan.evaluation_bytes, own)
    row("= trainer cap", plan.trainer_bytes)
    working = plan.trainer_bytes - TRAINER_LIBRARY_BYTES - plan.replay_room_bytes
    growth = f", and {show_bytes(measured.growth_bytes)} still to fill" if measured.growth_bytes else ""
    if measured.data:
        growth += f", and {show_bytes(measured.data.reader_bytes)} to read the data"
    row(
        "- trainer at work",
        working,
        f"{show_bytes(measured.trainer_bytes)} measured, plus {MARGIN:.0%}{growth}",
    )
    row("- mapped libraries", TRAINER_LIBRARY_BYTES)
    row("= room for replay", plan.replay_room_bytes)
    if plan.bytes_per_transition:  # An RLlib algorithm may keep none.
        row("/ one transition", plan.bytes_per_transition, "with no help from compression")
        table.add_row("= fit in RAM", f"{plan.capacity_in_ram:,}", "transitions")
        table.add_row(
            "  rollout" if measured.fixed_capacity else "  replay capacity",
            f"{plan.replay_capacity:,}",
            _served(planned),
            style="bold",
        )
    row("  predicted peak", plan.predicted_peak_bytes, "without page cache or leaks")
    if plan.predicted_gpu_bytes:
        row("  GPU memory", plan.predicted_gpu_bytes, f"of {show_bytes(measured.gpu_total_bytes)}")
    if config.budget.disk:
        disk = f"budget.disk is {show_bytes(config.budget.disk)}"
    else:
        disk = f"{show_bytes(planned.free_disk_bytes)} is free"
    row("  disk, worst case", plan.disk_bytes, disk)
    table.add_row(
        "  longest path", str(planned.location.longest_path), f"the limit is {planned.location.path_limit}"
    )
    return Group(table, *map(_line, lines))


def _remarks(planned: Planned) -> list[str]:
    """Returns the lines under a plan's table."""
    lines = [f"Run folder: {planned.location.folder.path}"]
    if planned.enforcer:
        lines.append(f"Caps: {planned.enforcer} enforces each.")
    else:
        lines.append(
            "Caps: nobody enforces them. The harness watches each, and ends a process that passes its own."
        )
    if planned.plan.footprint.updates:
        lines.append(f"Updates: {planned.plan.footprint.updates}.")
    data = planned.plan.footprint.data
    if data:
        lines.append(f"Data: {data.describe()}. It takes {data.rows(planned.config):,} of the transitions.")
    if planned.config.train.offline:
        lines.append(
            f"Offline: each of the {planned.config.train.steps:,} steps is an update, with no env step."
        )
    if planned.is_portable:
        lines.append("Portable: it gives the same weights on any x86-64 CPU with AVX2.")
    lines += [f"Warning: {each}" for each in planned.warnings]
    return lines


def status(found: dict[str, Any] | list[dict[str, Any]]) -> Group:
    if isinstance(found, dict) and "jobs" in found:
        own = [JobStatus(**job) for job in found["jobs"]]
        summary = f"{found['name']} is {found['state']}: {job_status.tally(own)}. {found['message'] or ''}"
        return Group(jobs(own), _line(summary))
    table = _table("run", "state", "steps", "return", "restarts", "peak", "exact")
    notes = []
    runs = found if isinstance(found, list) else [found]
    for run in runs:
        table.add_row(run["name"], _coloured(run["state"]), *_status_cells(run))
        remarks = [run["message"], run.get("end_reason"), *run.get("inexact_reasons", ())]
        notes += [f"{run['name']}: {note}" for note in remarks if note]
    return Group(table, *map(_line, notes))


def _status_cells(run: dict[str, Any]) -> list[str]:
    if "jobs" in run:
        tally = job_status.tally(JobStatus(**job) for job in run["jobs"])
        return [f"{run['kind']}: {tally}"]
    if "steps" not in run:
        return []
    steps = f"{run['steps']:,}"
    if run["counts_steps"]:
        steps += f" of {run['total_steps']:,}"
    elif not run["steps"]:
        steps = "-"
    return [
        steps,
        latest_return.shown(run["recent_return"], run.get("evaluation")) or "-",
        str(run["restarts"]),
        _peak(run["peak_bytes"]),
        "yes" if run["exact"] else "no",
    ]


def jobs(all_jobs: list[JobStatus]) -> Group:
    shared = job_status.shared_overrides(all_jobs)
    notes = [f"All jobs: {' '.join(shared)}"] if shared else []
    notes += [f"Job {job.job} {job.state}: {job.cause}" for job in all_jobs if job.cause and _is_trouble(job)]
    return Group(job_rows(all_jobs, shared, fold=True), *map(_line, notes))


def job_rows(shown: list[JobStatus], shared: list[str], *, fold: bool) -> Table:
    has_scores = any(job.score is not None for job in shown)
    headers = ["job", "overrides", "state", "steps", "return"]
    if has_scores:
        headers.append("score")
    table = _table(*headers, "peak", "restarts")
    for column in table.columns[2:]:
        column.no_wrap = True
        column.justify = "right"
    table.columns[0].no_wrap = True
    table.columns[1].overflow = "fold"
    for job in shown:
        own = [each for each in job.overrides if each not in shared]
        overrides = Text(" ".join(own)) if fold else _OneLine(own)
        steps = f"{job.steps:,}"
        if job.steps < job.total_steps:
            steps += f" of {job.total_steps:,}"
        figures = [steps, latest_return.shown(job.recent_return, job.evaluation) or "-"]
        if has_scores:
            figures.append(_number(job.score))
        figures += [_peak(job.peak_bytes), str(job.restarts)]
        table.add_row(job.job, overrides, _coloured(job.state), *figures)
    return table


class _OneLine:
    """Overrides, as their values alone where the keys do not fit."""

    def __init__(self, overrides: list[str]) -> None:
        self._whole = Text(" ".join(overrides), no_wrap=True)
        self._values = Text(
            " ".join(each.split("=", 1)[-1] for each in overrides), no_wrap=True, overflow="ellipsis"
        )

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self._whole)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self._whole if self._whole.cell_len <= options.max_width else self._values


def evaluations(found: Evaluations) -> Group:
    table = _table("run", "step", "mean return", "deviation", "episodes")
    for column in table.columns[1:]:
        column.justify = "right"
    for run in found.runs:
        done = run.evaluation
        if not done:
            continue
        mean = "no score" if done.mean_return is None else _number(done.mean_return)
        if done.cut_at and done.mean_return is not None:
            mean += f" ({cut_words(done.cut_at)})"
        table.add_row(run.name, f"{done.step:,}", mean, _number(done.std_return), str(done.episodes))
    return Group(table, *(_line(f"{run.name}: {run.problem}") for run in found.runs if run.problem))


def checks(found: list[Check]) -> Table:
    table = _table("check", "", "")
    table.columns[2].overflow = "fold"
    for check in found:
        text = f"{check.finding}\n{check.remedy}" if check.remedy else check.finding
        table.add_row(check.name, _coloured(check.verdict), text)
    return table


def _is_trouble(job: JobStatus) -> bool:
    """Says whether a job's end needs words. A stop that was asked for does not."""
    return job.state == "failed" or (job.state == "stopped" and not str(job.cause).startswith("Go on with"))


def _served(planned: Planned) -> str:
    if planned.plan.transitions_held <= planned.plan.capacity_in_ram or not planned.plan.footprint.spec:
        return "stays in RAM"
    if planned.slowdown == 1:
        return "stays in RAM if it compresses as in the probe"
    slower = f": about {planned.slowdown:.1f}x the time a step, once full" if planned.slowdown else ""
    return f"the rest is read from disk{slower}"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return show_return(value)


def _peak(peak_bytes: int | None) -> str:
    return show_bytes(peak_bytes) if peak_bytes else "-"


def _coloured(state: str) -> Text:
    return Text(state, COLOURS.get(state, ""))


def _line(text: str) -> Text:
    return Text(text, overflow="ignore", no_wrap=True)


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)
