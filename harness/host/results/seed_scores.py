"""Gathers each seed's score from what `eval` has kept. Unlike results go to separate measures."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from harness.config import secret_settings
from harness.errors import Corrupt
from harness.host.results.groups import Group
from harness.host.results.run_summary import RunSummary
from harness.storage import evaluations, policies, scoring
from harness.storage.evaluations import Kept

FINAL = "final policy"
TRAINING = "end of training, not a score"
OFFLINE = "last evaluation in offline training"
OLD_WAY = "scored the old way"


@dataclass(frozen=True)
class Row:
    """One group under one measure."""

    group: Group
    returns: dict[int, float]  # by seed, of those that have a score
    episodes: int | None = None  # of each seed
    failed: int = 0  # seeds in whose evaluation the env failed
    cut_at: int | None = None
    episode_returns: list[float] = field(default_factory=list)  # of all its seeds


def by_measure(groups: list[Group]) -> dict[str, list[Row]]:
    """Returns the rows of each measure. If a run is done and not evaluated, the end of training is one."""
    results = [[(run, list(_evaluations(run))) for run in group.runs] for group in groups]
    # A limit that cut nothing leaves no mark on a score.
    cutting = set()
    for each in results:
        for _, own in each:
            cutting |= {(kind, kept.max_steps) for kind, kept in own if kept.cut_at}
    found: dict[str, list[tuple[Group, dict[int, Kept]]]] = defaultdict(list)
    lacks_evaluations = False
    for group, each in zip(groups, results, strict=True):
        by_kind: dict[str, dict[int, Kept]] = defaultdict(dict)
        for run, own in each:
            for kind, kept in own:
                has_own_limit = kept.max_steps and (kind, kept.max_steps) in cutting
                name = f"{kind}, eval.max_steps={kept.max_steps}" if has_own_limit else kind
                by_kind[name][run.record.config["seed"]] = kept
            if run.state == "done" and FINAL not in (kind for kind, _ in own):
                lacks_evaluations = True
        for kind, by_seed in by_kind.items():
            found[kind].append((group, by_seed))
    rows = {kind: _rows(each) for kind, each in found.items()}
    for kind, row_of in ((TRAINING, _end_of_training), (OFFLINE, _end_of_offline_training)):
        stand_ins = [row for row in map(row_of, groups) if row.returns]
        if lacks_evaluations and stand_ins:
            rows[kind] = stand_ins
    return rows


def _evaluations(run: RunSummary) -> Iterator[tuple[str, Kept]]:
    """Yields those that still hold, each with its measure's name. Of two alike, the longer comes last."""
    every = sorted(evaluations.read(run.folder), key=lambda each: each.episodes)
    # A snapshot answers to the step at which it was due, and to that at which it was taken.
    due = {
        each.step: int(each.policy) for each in every if each.policy not in ("latest", "best", str(each.step))
    }
    for kept in every:
        changes = "".join(f", {key}={value}" for key, value in secret_settings.hidden(kept.changes).items())
        if kept.rules != scoring.RULES:
            changes += f", {OLD_WAY}"
        if kept.policy.isdecimal():
            yield f"policy of step {due.get(kept.step, kept.step):,}{changes}", kept
        elif run.state == "done" and kept.policy == "latest" and kept.step == run.record.checkpoint_step:
            yield f"{FINAL}{changes}", kept
        elif run.state == "done" and kept.policy == "best":
            with suppress(Corrupt):
                best = policies.best(run.folder)
                if best and best.step == kept.step:
                    yield f"best policy{changes}", kept


def _rows(results: list[tuple[Group, dict[int, Kept]]]) -> list[Row]:
    """Returns each group's row. If any run of a task is cut, all are scored as cut, to be comparable."""
    cuts = {group.task: kept.cut_at for group, each in results for kept in each.values() if kept.cut_at}
    return [_row(group, by_seed, cuts.get(group.task)) for group, by_seed in results]


def _row(group: Group, by_seed: dict[int, Kept], cut_at: int | None) -> Row:
    played = {}
    for seed, kept in by_seed.items():
        if kept.failed_episodes:
            continue
        played[seed] = kept.returns
        if cut_at and kept.returns_if_cut:
            played[seed] = kept.returns_if_cut
    episodes = min(map(len, played.values()), default=None)
    return Row(
        group,
        returns={seed: statistics.fmean(returns[:episodes]) for seed, returns in played.items()},
        episodes=episodes,
        failed=len(by_seed) - len(played),
        cut_at=cut_at,
        episode_returns=[each for returns in played.values() for each in returns[:episodes]],
    )


def _end_of_training(group: Group) -> Row:
    done = [run.record for run in group.runs if run.state == "done"]
    return Row(
        group, {run.config["seed"]: run.recent_return for run in done if run.recent_return is not None}
    )


def _end_of_offline_training(group: Group) -> Row:
    returns = {}
    cut_at = None
    for run in group.runs:
        if run.state == "done" and run.offline_score:
            returns[run.record.config["seed"]] = run.offline_score["mean_return"]
            cut_at = cut_at or run.offline_score["cut_at"]
    return Row(group, returns, cut_at=cut_at)
