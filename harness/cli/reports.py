"""Plans, states and results, in words and tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from harness.units import show_bytes

if TYPE_CHECKING:
    from harness.api.reproduce import Reproduction
    from harness.api.training import Run
    from harness.plan.planner import Planned
    from harness.runs.verify import Verdict
    from harness.supervise.supervisor import Ending


def plan(planned: Planned) -> Group:
    from harness.plan.arithmetic import MARGIN, TRAINER_LIBRARY_BYTES

    plan, config, measured = planned.plan, planned.config, planned.plan.footprint
    table = _table("Plan", "", "")
    table.columns[1].justify = "right"

    def row(label: str, size_bytes: int, note: str = "") -> None:
        table.add_row(label, show_bytes(size_bytes), note)

    row("  memory budget", plan.memory_bytes, f"{show_bytes(planned.free_memory_bytes)} is free")
    if plan.sims:
        server = f", and {show_bytes(plan.server_bytes)} for the server" if plan.server_bytes else ""
        row(
            "- simulator cap",
            plan.sim_bytes,
            f"{plan.sims} x {show_bytes(measured.sim_bytes)} measured{server}",
        )
    row("= trainer cap", plan.trainer_bytes)
    working = plan.trainer_bytes - TRAINER_LIBRARY_BYTES - plan.replay_room_bytes
    row("- trainer at work", working, f"{show_bytes(measured.trainer_bytes)} measured, plus {MARGIN:.0%}")
    row("- mapped libraries", TRAINER_LIBRARY_BYTES)
    row("= room for replay", plan.replay_room_bytes)
    if plan.bytes_per_transition:  # A stock algorithm may keep none.
        row("/ one transition", plan.bytes_per_transition, "with no help from compression")
        table.add_row("= fit in RAM", f"{plan.capacity_in_ram:,}", "transitions")
        served = (
            "stays in RAM" if plan.transitions_held <= plan.capacity_in_ram else "the rest is read from disk"
        )
        table.add_row(
            "  rollout" if config.agent.name == "ppo" else "  replay capacity",
            f"{plan.replay_capacity:,}",
            served,
            style="bold",
        )
    row("  predicted peak", plan.predicted_peak_bytes, "without page cache or leaks")
    disk = f"budget.disk is {show_bytes(config.budget.disk)}" if config.budget.disk else ""
    row("  disk, worst case", plan.disk_bytes, disk or f"{show_bytes(planned.free_disk_bytes)} is free")
    table.add_row(
        "  longest path", str(planned.location.longest_path), f"the limit is {planned.location.path_limit}"
    )
    lines = [
        f"Run folder: {planned.location.folder.path}",
        *(f"Warning: {each}" for each in planned.warnings),
    ]
    return Group(table, *(Text(line, overflow="ignore", no_wrap=True) for line in lines))


def status(runs: list[dict[str, Any]]) -> Group:
    table = _table("run", "state", "steps", "return", "restarts", "peak", "exact")
    for run in runs:
        cells = []
        if "steps" in run:
            recent = "-" if run["recent_return"] is None else f"{run['recent_return']:,.1f}"
            cells = [f"{run['steps']:,} of {run['total_steps']:,}", recent, str(run["restarts"])]
            cells += [show_bytes(run["peak_bytes"]), "yes" if run["exact"] else "no"]
        table.add_row(run["name"], run["state"], *cells)
    notes = [
        (run["name"], note) for run in runs for note in (run["message"], *run.get("inexact_reasons", ()))
    ]
    return Group(
        table, *(Text(f"{name}: {note}", overflow="ignore", no_wrap=True) for name, note in notes if note)
    )


def ending(run: Run, ending: Ending) -> str:
    record = run.record
    if ending.state == "failed":
        return str(ending.message)
    if ending.state == "stopped":
        where = f", with a checkpoint at step {record.checkpoint_step:,}" if record.checkpoint_step else ""
        return f"Stopped{where}. {ending.message}"
    recent = "" if record.recent_return is None else f", return {record.recent_return:,.1f}"
    restarts = f"restarts {record.restarts}" + (
        f", of the simulator {record.sim_restarts}" if record.sim_restarts else ""
    )
    return (
        f"Done: {record.steps:,} steps{recent}, peak memory {show_bytes(record.peak_bytes)}, {restarts}, "
        f"{'exact' if record.exact else 'not exact'}.\nThe run is in {run.folder.path}"
    )


def evaluation(result: dict[str, Any]) -> str:
    text = "Mean return {mean_return:,.1f}, deviation {std_return:,.1f}, over {episodes} episodes".format(
        **result
    )
    failed = f" The env failed in {result['failed_episodes']} more." if result["failed_episodes"] else ""
    return f"{text}, with the policy of step {result['step']:,}.{failed}"


def verdict(verdict: Verdict) -> str:
    good = ", ".join(f"{step:,}" for step in verdict.good_checkpoints) or "none"
    if verdict.ok:
        return f"All is intact. Checkpoints: {good}."
    lines = [*verdict.problems, f"Good checkpoints: {good}."]
    if verdict.bad_checkpoints and not verdict.good_checkpoints:
        lines.append("`resume --from-start` trains the same run again.")
    return "\n".join(lines)


def reproduction(result: Reproduction) -> str:
    from harness.supervise.bookkeeping import name_changes

    if result.difference:
        lines = [f"The runs differ, first at step {result.difference[0]:,}, in {result.difference[1]}."]
        lines += [f"The first run was not exact. {reason}" for reason in result.original_inexact_reasons]
    elif result.ending.state == "done":
        lines = ["The runs match: the same weights and episodes."]
    else:
        lines = [f"The second run did not finish, and matches so far. {result.ending.message}"]
    changed = name_changes(result.changes) or "nothing in the software or hardware"
    return "\n".join([*lines, f"Changed: {changed}.", f"The second run is in {result.folder.path}"])


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)
