"""Results in words."""

from __future__ import annotations

import shlex
from collections import Counter
from typing import TYPE_CHECKING

from harness.host.plan.first_update import too_short
from harness.storage import job_status, latest_return
from harness.storage.archive import project_files
from harness.storage.folder import RunFolder, SweepFolder
from harness.util.units import show_bytes

if TYPE_CHECKING:
    from harness.api.importing import Imported
    from harness.api.tracking import Sent
    from harness.api.training import Result
    from harness.host.results.evaluating import Evaluation
    from harness.host.results.packs import Pack
    from harness.host.results.reproducing import Reproduction
    from harness.host.runs.verify import Verdict
    from harness.host.sweep.closing import SweepResult
    from harness.storage.record import Record


def ending(result: Result) -> str:
    record = result.record
    if result.state == "stopped":
        where = f", with a checkpoint at step {record.checkpoint_step:,}" if record.checkpoint_step else ""
        return f"Stopped{where}. {result.message}"
    if result.message:
        return result.message
    lines = []
    if record.end_reason:
        if record.counts_steps:
            lines.append(record.end_reason)
    else:
        warning = too_short(record.config, record.plan["footprint"], record.steps)
        if warning:
            lines.append(warning)
    lines.append(f"Done: {', '.join(_facts(RunFolder(result.path), record))}.")
    lines += _troubles(record)
    lines.append(f"The run is in {result.path}")
    return "\n".join(lines)


def _facts(folder: RunFolder, record: Record) -> list[str]:
    facts = []
    if record.counts_steps or record.steps:
        facts.append(f"{record.steps:,} steps")
    shown = latest_return.shown(record.recent_return, latest_return.offline_score(folder, record))
    if shown:
        facts.append(f"return {shown}")
    if record.peak_bytes:
        facts.append(f"peak memory {show_bytes(record.peak_bytes)}")
    facts.append(f"restarts {record.restarts}")
    if record.sim_restarts:
        facts.append(f"of the simulator {record.sim_restarts}")
    facts.append("exact" if record.exact else "not exact")
    return facts


def _troubles(record: Record) -> list[str]:
    updated_at = sorted({update.step for update in record.mended})
    lines = [f"From step {step:,} on it had updated code." for step in updated_at]
    if record.skipped:
        last = record.skipped[-1]
        lines.append(
            f"Episodes skipped because the env raised: {len(record.skipped):,}. "
            f"The last was at step {last.step:,}, for {last.reason}"
        )
    if record.errors:
        lines.append(f"Errors that were raised on the way: {record.errors:,}. The last: {record.last_error}")
    return lines


def sweep_ending(result: SweepResult) -> str:
    lines = []
    if result.state != "running":
        tally = job_status.tally(result.jobs).capitalize()
        lines.append(f"{tally}. The table is in {SweepFolder(result.path).table}")
    if result.message:
        lines.append(result.message)
    return "\n".join(lines)


def evaluation(result: Evaluation) -> str:
    return "\n".join([result.describe(), *result.videos])


def verdict(verdict: Verdict) -> str:
    good = ", ".join(f"{step:,}" for step in verdict.good_checkpoints)
    lines = [f"Repaired: {each}" for each in verdict.repaired] + verdict.problems
    if verdict.ok:
        return "\n".join([*lines, f"All is intact. Checkpoints: {good}." if good else "All is intact."])
    if good or verdict.bad_checkpoints:
        lines.append(f"Good checkpoints: {good or 'none'}.")
    if verdict.repairable:
        lines.append(f"`verify --repair` repairs {len(verdict.repairable)} of these {len(verdict.problems)}.")
    if verdict.bad_checkpoints and not good:
        lines.append("`eval`, `export` and `train.init_from` need only a checkpoint's own files.")
    return "\n".join(lines)


def tracking(sent: list[Sent]) -> str:
    good = Counter(each.tracker for each in sent if not each.problem)
    lines = [f"{each.name} did not reach {each.tracker}: {each.problem}." for each in sent if each.problem]
    for name, count in good.items():
        runs = "runs" if count > 1 else "run"
        lines.append(f"{name} has all of {count:,} {runs}.")
    return "\n".join(lines)


def pack(made: Pack) -> str:
    lines = [f"Warning: {each}" for each in made.warnings]
    lines.append(f"The pack is {made.path}, of {show_bytes(made.bytes)}.")
    if made.files:
        lines.append("It holds these files of env.code. Look at them before you share it:")
        lines += [f"  {name}" for name in made.files]
    if made.left_out:
        lines.append("It leaves out the following. To pack a file all the same, add --include FILE.")
        lines += project_files.describe(made.left_out)
    if made.hidden_keys:
        lines.append(f"It hides what looks like a secret in: {', '.join(made.hidden_keys)}.")
    if made.needs:
        lines.append(f"Whoever reproduces it also needs: {', '.join(made.needs)}.")
    return "\n".join([*lines, f"To check it: python -m harness reproduce {shlex.quote(made.path.name)}"])


def reproduction(result: Reproduction) -> str:
    from harness.host.supervise.record_updater import name_changes

    if result.difference:
        step, where = result.difference
        soon_after = ""
        if result.span_steps > 1 and where.endswith(".csv"):
            soon_after = f" or in the {result.span_steps - 1:,} after it"
        lines = [f"The runs differ, first at step {step:,}{soon_after}, in {where}."]
        lines += [f"The first run was not exact. {reason}" for reason in result.original_inexact_reasons]
    elif result.ending.state == "done":
        lines = ["The runs match: the same weights and episodes."]
    else:
        lines = [f"The second run did not finish, and matches so far. {result.ending.message}"]
    changed = name_changes(result.changes) or "nothing in the software or hardware"
    return "\n".join([*lines, f"Changed: {changed}.", f"The second run is in {result.folder.path}"])


def imported(done: Imported) -> str:
    """Returns what became of each key, and how to train the file."""
    given_by_reason: dict[str, list[str]] = {}
    for finding in done.not_needed:
        given_by_reason.setdefault(finding.outcome, []).append(finding.given)
    sections = {
        "Translated": [f"{each.given} -> {each.outcome}" for each in done.translated],
        "Not needed here": [f"{', '.join(given)}: {why}" for why, given in given_by_reason.items()],
        "Without an equal": [f"{each.given}: {each.outcome}" for each in done.without_equal],
    }
    lines = [f"Read as {done.source}."]
    for title, findings in sections.items():
        lines += ["", f"{title}:", *(f"  {each}" for each in findings or ["nothing"])]
    lines += ["", f"The experiment is {done.path}."]
    if done.missing:
        lines.append(f"The file does not give {' or '.join(done.missing)}, so a command must.")
    if done.command:
        lines.append(f"Train it with: {done.command}")
    else:
        lines.append("To train it, put it in conf/experiment/ as NAME.yaml, and give +experiment=NAME.")
    return "\n".join(lines)
