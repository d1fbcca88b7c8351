"""Turns what a trainer reports into the run's record, its events and words for the user."""

from harness.host.supervise.failure import Failure
from harness.host.supervise.progress import Watcher
from harness.storage.folder import FORMAT
from harness.storage.journal import Journal
from harness.storage.record import RunState, Skip
from harness.worker.protocol import messages
from harness.worker.protocol.messages import Report

# A change in one of these can change the arithmetic, so the run no longer has one result.
DECISIVE = (
    "system",
    "numerics",
    "cpu",
    "cpu_features",
    "gpu",
    "harness_arithmetic",
    "package torch",
    "package numpy",
    "package ray",
    "package gymnasium",
)
MAX_REASONS = 10
MAX_SKIPS = 1000  # in the record. The events have them all.
MOST_SKIPS_SAID = 3
MAX_NAMED_CHANGES = 12


class RecordUpdater:
    def __init__(self, journal: Journal, watcher: Watcher, image_id: str | None) -> None:
        self.start_step: int | None = None  # None until the present trainer has restored
        self._journal = journal
        self._record = journal.record
        self._say = watcher.say
        self._image = {"image": image_id or "none"}
        self._last_failure = ""

    def trainer_started(self) -> None:
        self.start_step = None
        self._record.starts += 1
        self._record.format = FORMAT  # which is what the trainer will write
        self._journal.save()

    def report(self, report: Report) -> None:
        event = self._journal.event
        match report:
            case messages.Progressed():
                self._record.recent_return = report.recent_return
                self._record.provenance.rewinds = report.rewinds
                return  # It comes often, and the next save takes it along.
            case messages.Setting():
                self._compare_setting(self._image | report.setting)
            case messages.Corrupted():
                event("corrupt", report.step, reason=report.reason)
                self._say(f"Passing over the checkpoint at step {report.step:,}: {report.reason}.")
            case messages.Evaluated():
                event(report.kind, **vars(report))
            case messages.EpisodeLeftOut():
                self._episode_left_out(report)
            case messages.Repaired():
                self._repaired(report)
            case messages.Skipped():
                self._skipped(report)
            case messages.Inexact():
                event("inexact", report.step, reason=report.reason)
                self._not_exact(report.reason)
            case messages.Checkpointed():
                self._at_checkpoint(report)
                event(
                    "checkpoint",
                    report.step,
                    reason=report.reason,
                    bytes=report.bytes,
                    weights_sha256=report.weights_sha256,
                )
            case messages.Restored():
                self._restored(report)
            case messages.Finished():
                self._record.end_reason = report.answer.get("end_reason", self._record.end_reason)
            case _:
                return
        self._journal.save()

    def failure(self, failure: Failure) -> None:
        """Notes a failure and tells the user, with its evidence unless it is the same as the last."""
        self._journal.event(
            failure.cause, failure.step, role=failure.role, cap_bytes=failure.cap_bytes, detail=failure.detail
        )
        words = str(failure)
        if self._record.counts_steps:
            text = f"At step {failure.step:,} {words}."
        else:
            text = f"{words[0].upper()}{words[1:]}."
        if failure.raised:
            self._record.errors += 1
            self._record.last_error = text
        if words != self._last_failure:
            text = failure.with_evidence(text, self._journal.log_path)
        self._last_failure = words
        self._say(text)

    def close(self, state: RunState, message: str | None) -> None:
        record = self._record
        record.state = state
        record.message = message
        if state == "stopped" and record.counts_steps:
            record.steps = record.checkpoint_step
        self._journal.event(state, record.steps, message=message)
        self._journal.close()

    def _restored(self, restored: messages.Restored) -> None:
        record = self._record
        step = restored.step
        if record.counts_steps:  # Any other run has what its script has logged, in all of its starts.
            self._at_checkpoint(restored)
        self.start_step = step
        record.skipped = [skip for skip in record.skipped if skip.step <= step]
        for code_update in record.mended:
            code_update.step = min(code_update.step, step)
        for reason in restored.inexact_reasons:
            self._not_exact(reason)
        self._journal.event("resume" if record.restarts else "start", step)
        if record.restarts and record.counts_steps:
            self._say(f"Going on from step {step:,}.")
        elif record.restarts:
            self._say("Starting the script again.")

    def _at_checkpoint(self, saved: messages.Saved) -> None:
        record = self._record
        record.steps = saved.step
        record.checkpoint_step = saved.step
        record.weights_sha256 = saved.weights_sha256
        record.recent_return = saved.recent_return
        record.end_reason = saved.end_reason

    def _episode_left_out(self, left_out: messages.EpisodeLeftOut) -> None:
        self._journal.event(left_out.kind, **vars(left_out))
        step = left_out.step
        self._say(f"A policy has no score at step {step:,}, since an episode failed: {left_out.reason}")
        self._say(f"The whole log is {self._journal.log_path}")

    def _repaired(self, repaired: messages.Repaired) -> None:
        self._journal.event(repaired.kind, **vars(repaired))
        files = ", and ".join(repaired.files)
        if repaired.lost:
            self._say(f"{files}. {repaired.lost:,} transitions are lost.")
        else:
            self._say(f"{files}. It is repaired from parity.")

    def _skipped(self, skip: messages.Skipped) -> None:
        skipped = self._record.skipped
        if any(each.seed == skip.seed for each in skipped):
            return
        self._journal.event(skip.kind, **vars(skip))
        if len(skipped) < MOST_SKIPS_SAID:
            self._say(f"At step {skip.step:,} an episode is skipped, in which the env raised {skip.reason}")
        if len(skipped) < MAX_SKIPS:
            skipped.append(Skip(**vars(skip)))

    def _not_exact(self, reason: str) -> None:
        reasons = self._record.inexact_reasons
        if reason not in reasons and len(reasons) < MAX_REASONS:
            reasons.append(reason)
            self._say(f"This run is not exact. {reason}")

    def _compare_setting(self, setting: dict[str, str]) -> None:
        """Notes what a trainer runs on, and ends the run's exactness if a change can move its weights."""
        provenance = self._record.provenance
        provenance.setting = provenance.setting or setting
        changes = differences(provenance.latest, setting)
        if changes:
            self._journal.event("changed", self._record.checkpoint_step, changes=changes)
            self._say(f"Changed since the last start: {name_changes(changes)}.")
            decisive = {key: change for key, change in changes.items() if key in DECISIVE}
            if "numerics" in provenance.latest and "numerics" in setting:
                decisive.pop("cpu", None)  # A name says less than the numbers do.
            if decisive and self._record.checkpoint_step:
                self._not_exact(f"It went on after a change of {name_changes(decisive)}.")
        since_first_start = differences(provenance.setting, setting)
        provenance.changed = {key: new for key, (_, new) in since_first_start.items()}
        if "numerics" in setting and "numerics" not in provenance.setting:
            provenance.changed["numerics"] = setting["numerics"]


def differences(before: dict[str, str], after: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Returns the old and the new value of each key in which two settings differ."""
    found = {}
    for key in before | after:
        old = before.get(key, "none")
        new = after.get(key, "none")
        if key == "numerics" and "none" in (old, new):  # Format 1 did not note it.
            continue
        if old != new:
            found[key] = (old, new)
    return found


def name_changes(changes: dict[str, tuple[str, str]]) -> str:
    """Returns the changes in words, with the packages that cannot move a weight last."""
    keys = sorted(changes, key=lambda key: key.startswith("package ") and key not in DECISIVE)
    named = []
    for key in keys[:MAX_NAMED_CHANGES]:
        old, new = changes[key]
        named.append(f"{key} from {old:.48} to {new:.48}")
    text = ", ".join(named)
    if len(keys) > len(named):
        text += f" and {len(keys) - len(named)} more packages"
    return text
