"""What the index says of each trial of a search, and keeping that in step with the trial's own files."""

from collections.abc import Callable
from contextlib import suppress

from harness.errors import HarnessError
from harness.host.sweep import trial_scores
from harness.host.sweep.trial_scores import Mark, Scorer
from harness.storage import record, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.storage.sweeps import RULES, Entry, SweepRecord

OLD_EVALUATIONS = "An earlier release evaluated it in another way, so it has no score."


def failure_of(state: str | None, cause: str | None) -> str | None:
    """Returns why a trial that ended in this state has failed, or None if it has not."""
    if state != "failed":
        return None
    return cause or "It failed."


def of_trial(
    folder: SweepFolder, entry: Entry, scorer: Scorer, failure: str | None, pruned_at: Mark | None
) -> Entry | None:
    """Returns the trial's next line, or None while it has further to go.

    One that reached its end before it could be stopped is done, and not pruned.
    """
    job = folder.job(entry.number)
    if failure:
        return entry.judged("failed", failure)
    if not _is_done(job):
        return _scored(entry, "pruned", pruned_at) if pruned_at else None
    mark = scorer.at_end(job)
    if mark:
        return _scored(entry, None, mark)
    if scorer.is_evaluated:
        return entry.judged("failed", "Its last evaluation gave no score. Its log says why.")
    return entry.judged("failed", f"Its metrics.csv has no finite value of {scorer.search.metric}.")


def marks_at(folder: SweepFolder, entries: list[Entry], scorer: Scorer, rung: int) -> list[Mark]:
    """Returns the scores that these trials had at a rung."""
    jobs = [folder.job(entry.number) for entry in entries if entry.cause != OLD_EVALUATIONS]
    marks = [scorer.at_rung(job, rung) for job in jobs]
    return [mark for mark in marks if mark]


def settle(folder: SweepFolder, sweep: SweepRecord, *, scores_again: bool = False) -> None:
    """Enters each trial that has reached its end, and takes old scores again once there are new ones.

    With `scores_again`, it takes every score again.
    """
    entries = sweeps.entries(folder)
    if not (scores_again or sweep.rules == RULES or any(entry.rules == RULES for entry in entries)):
        return
    scorer = Scorer.of(sweep)
    changed = []
    for entry in entries:
        latest = _settled(folder, entry, scorer, scores_again=scores_again)
        if latest and latest != entry:
            changed.append(latest)
    sweeps.enter(folder, changed)


def renew(folder: SweepFolder, sweep: SweepRecord, say: Callable[[str], None]) -> None:
    """Brings a search of an earlier release to today's scores, before it gets more trials.

    Tables can be read again, and evaluations cannot. So if it goes by those, each trial that was not pruned
    is trained again under a new number.
    """
    scorer = Scorer.of(sweep)
    entries = sweeps.entries(folder)
    sweep.rules = RULES
    if scorer.is_evaluated:
        begun = [entry for entry in entries if folder.job(entry.number).exists()]
        again = [entry for entry in begun if entry.verdict != "pruned" or _is_done(folder.job(entry.number))]
        first_number = scorer.search.trials
        sweep.set_trials(first_number + len(again))
        sweep.base_config = trial_scores.reporting_enough(scorer.base, scorer.search).plain()
        repeats = [
            Entry(number=first_number + place, overrides=entry.overrides, point=entry.point)
            for place, entry in enumerate(again)
        ]
        unscored = [entry.judged("pruned", OLD_EVALUATIONS) for entry in begun]
        sweep.write(folder)
        sweeps.enter(folder, repeats + unscored)
        say(f"An earlier release evaluated these trials in another way. Trials to train again: {len(again)}.")
    else:
        settle(folder, sweep)
        sweep.write(folder)
        say("The scores of the earlier trials were taken again from their tables, as those of new ones are.")


def _settled(folder: SweepFolder, entry: Entry, scorer: Scorer, *, scores_again: bool) -> Entry | None:
    """Returns the line that a trial's files call for, or None if its present line stands."""
    job = folder.job(entry.number)
    has_score = entry.score is not None
    is_old = has_score and entry.rules != RULES
    is_due = is_old or (scores_again and has_score)
    if is_old and scorer.is_evaluated:
        return entry.judged("pruned", OLD_EVALUATIONS)
    if entry.cause == OLD_EVALUATIONS or (entry.is_finalist and not is_due):
        return None
    if _is_done(job):
        return of_trial(folder, entry, scorer, failure=None, pruned_at=None)
    if is_due:
        return _scored(entry, "pruned", _last_mark(job, entry, scorer))
    return None


def _scored(entry: Entry, verdict: str | None, mark: Mark | None) -> Entry:
    if not mark:
        return entry.judged(verdict)
    return entry.judged(verdict).model_copy(update=mark._asdict())


def _last_mark(job: RunFolder, entry: Entry, scorer: Scorer) -> Mark | None:
    """Returns a pruned trial's score where it was stopped. An old line does not say where that was."""
    reached = [rung for rung in scorer.rungs if scorer.has_reached(job, rung)]
    if not reached:
        return None
    return scorer.at_rung(job, entry.step or reached[-1])


def _is_done(job: RunFolder) -> bool:
    with suppress(HarnessError):
        return job.exists() and record.read(job).state == "done"
    return False
