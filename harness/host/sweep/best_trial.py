"""Chooses the best of the trials that ran to their end, and saves its config."""

import shlex
import statistics

from harness.config import frozen
from harness.errors import HarnessError
from harness.host.sweep.trial_scores import Scorer
from harness.storage import policies, record, scoring, sweeps
from harness.storage.folder import SweepFolder
from harness.storage.sweeps import Entry, SweepRecord
from harness.util import durable


class NoBest(HarnessError):
    """The trials' scores cannot tell which is the best."""


def write(folder: SweepFolder, sweep: SweepRecord) -> str | None:
    """Writes best.yaml, and returns words on it. Returns None if no trial has run to its end."""
    finalists = [entry for entry in sweeps.entries(folder) if entry.is_finalist]
    if not finalists:
        return None
    scorer = Scorer.of(sweep)
    try:
        _require_enough_episodes(folder, finalists, scorer)
        finalists = _on_equal_terms(folder, finalists, scorer)
    except NoBest:
        folder.best.unlink(missing_ok=True)
        raise
    pick = max if scorer.search.mode == "max" else min
    best = pick(finalists, key=lambda entry: entry.score or 0.0)
    job = folder.job(best.number)
    config = record.read_config(job, record.read(job)).here()
    config = config.but(run={"root": None, "name": None, "path_limit": None, "if_exists": "refuse"})
    durable.replace(folder.best, frozen.dump(config))
    again = f"python -m harness --config {shlex.quote(str(folder.best))}"
    if config.agent.uses_env_spaces:
        unbiased = f"{again} seed={config.seed + 1}"
    else:
        unbiased = f"python -m harness eval {shlex.quote(str(job.path))}"
    return (
        f"The best trial is {job.name}, with {_described(best, scorer)}. "
        f"That score chose it, so it tends to flatter it.\nFor a score that chose nothing: {unbiased}\n"
        f"To train it: {again}"
    )


def _require_enough_episodes(folder: SweepFolder, finalists: list[Entry], scorer: Scorer) -> None:
    counted = {entry.number: entry.episodes for entry in finalists if entry.episodes}
    if len(finalists) == 1 or not counted:
        return
    number = min(counted, key=lambda number: counted[number])
    if counted[number] < scorer.search.episodes:
        raise NoBest(
            f"No trial is named the best: the score of {folder.job(number).name} rests on {counted[number]} "
            f"of the {scorer.search.episodes} episodes that search.episodes asks for. Search again with more "
            f"train.steps, or accept fewer with: python -m harness resume {shlex.quote(str(folder.path))} "
            f"search.episodes={counted[number]}"
        )


def _on_equal_terms(folder: SweepFolder, finalists: list[Entry], scorer: Scorer) -> list[Entry]:
    """Returns the finalists with scores that can be compared.

    Where only some trials' episodes had no end, those are the best policies' scores, with all cut alike.
    """
    if all(scorer.are_alike(entry.cut_at, finalists[0].cut_at) for entry in finalists):
        return finalists
    scores = []
    for entry in finalists:
        policy = policies.best(folder.job(entry.number))
        if not (policy and policy.judgement):
            raise NoBest(
                "No trial is named the best: only some of their scores are cut. To play them all alike: "
                f"python -m harness eval {shlex.quote(str(folder.path))} "
                f"eval.max_steps={scoring.ENDLESS_STEPS}"
            )
        scores.append(policy.judgement.score)
    equal = []
    for entry, score in zip(finalists, scoring.on_equal_terms(scores), strict=True):
        found = {
            "score": statistics.fmean(score.returns),
            "episodes": len(score.returns),
            "cut_at": score.cut_at,
        }
        equal.append(entry.model_copy(update=found))
    return equal


def _described(best: Entry, scorer: Scorer) -> str:
    words = f"{scorer.search.metric} {best.score:g}"
    if best.rules != sweeps.RULES:
        return f"{words} in its last row of metrics.csv"
    if best.episodes:
        which = "an evaluation of" if scorer.is_evaluated else "its last"
        words += f" over {which} {best.episodes:,} episodes"
    if best.cut_at:
        words += f", each cut at {best.cut_at:,} steps"
    return words
