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
MAX_SKIPS, MOST_SKIPS_SAID = 1000, 3  # The events have them all.
MAX_NAMED_CHANGES = 12


class RecordUpdater:
    def __init__(self, journal: Journal, watcher: Watcher, image_id: str | None) -> None:
        self.start_step: int | None = None  # None until the present trainer has restored
        self._journal, self._record, self._watcher = journal, journal.record, watcher
        self._image = {"image": image_id or "none"}
        self._last_failure = ""

    def trainer_started(self) -> None:
        self.start_step = None
        self._record.starts += 1
        self._record.format = FORMAT  # which is what the trainer will write
        self._journal.save()

    def report(self, report: Report) -> None:
        record, event, say = self._record, self._journal.event, self._watcher.say
        match report:
            case messages.Progressed():
                record.recent_return = report.recent_return
                return
            case messages.Setting():
                self._compare_setting(self._image | report.setting)
            case messages.Corrupted(step=step, reason=reason):
                event("corrupt", step, reason=reason)
                say(f"Passing over the checkpoint at step {step:,}: {reason}.")
            case messages.Evaluated():
                event(report.kind, **vars(report))
            case messages.EpisodeLeftOut():
                event(report.kind, **vars(report))
                say(
                    f"A policy has no score at step {report.step:,}, since an episode failed: {report.reason}"
                )
                say(f"The whole log is {self._journal.log_path}")
            case messages.Repaired():
                event(report.kind, **vars(report))
                outcome = (
                    f"{report.lost:,} transitions are lost" if report.lost else "It is mended from parity"
                )
                say(f"{', and '.join(report.files)}. {outcome}.")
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
                self._at_checkpoint(report)
                self.start_step = report.step
                record.skipped = [each for each in record.skipped if each.step <= report.step]
                for each in record.mended:
                    each.step = min(each.step, report.step)
                for reason in report.inexact_reasons:
                    self._not_exact(reason)
                event("resume" if record.restarts else "start", report.step)
                if record.restarts:
                    say(
                        f"Going on from step {report.step:,}."
                        if record.counts_steps
                        else "Starting the script again."
                    )
            case messages.Finished():
                record.end_reason = report.answer.get("end_reason", record.end_reason)
            case _:
                return
        self._journal.save()

    def failure(self, failure: Failure) -> None:
        fields = {"role": failure.role, "cap_bytes": failure.cap_bytes, "detail": failure.detail}
        self._journal.event(failure.cause, failure.step, **fields)
        text = (
            f"At step {failure.step:,} {failure}." if self._record.counts_steps else f"T{str(failure)[1:]}."
        )
        if failure.raised:
            self._record.errors, self._record.last_error = self._record.errors + 1, text
        is_news, self._last_failure = str(failure) != self._last_failure, str(failure)
        self._watcher.say(failure.with_evidence(text, self._journal.log_path) if is_news else text)

    def close(self, state: RunState, message: str | None) -> None:
        record = self._record
        record.state, record.message = state, message
        if state == "stopped":
            record.steps = record.checkpoint_step
        self._journal.event(state, record.steps, message=message)
        self._journal.close()

    def _at_checkpoint(self, saved: messages.Saved) -> None:
        record = self._record
        record.steps = record.checkpoint_step = saved.step
        record.weights_sha256, record.recent_return = saved.weights_sha256, saved.recent_return
        record.end_reason = saved.end_reason

    def _skipped(self, skip: messages.Skipped) -> None:
        skipped = self._record.skipped
        if any(each.seed == skip.seed for each in skipped):
            return
        self._journal.event(skip.kind, **vars(skip))
        if len(skipped) < MOST_SKIPS_SAID:
            self._watcher.say(
                f"At step {skip.step:,} an episode is skipped, in which the env raised {skip.reason}"
            )
        if len(skipped) < MAX_SKIPS:
            skipped.append(Skip(**vars(skip)))

    def _not_exact(self, reason: str) -> None:
        reasons = self._record.inexact_reasons
        if reason not in reasons and len(reasons) < MAX_REASONS:
            reasons.append(reason)
            self._watcher.say(f"This run is not exact. {reason}")

    def _compare_setting(self, setting: dict[str, str]) -> None:
        provenance = self._record.provenance
        provenance.setting = provenance.setting or setting
        is_measured = "numerics" in provenance.latest and "numerics" in setting
        if changes := differences(provenance.latest, setting):
            self._journal.event("changed", self._record.checkpoint_step, changes=changes)
            self._watcher.say(f"Changed since the last start: {name_changes(changes)}.")
            decisive = {key: change for key, change in changes.items() if key in DECISIVE}
            if is_measured:
                decisive.pop("cpu", None)  # A name says less than the numbers do.
            if decisive and self._record.checkpoint_step:
                self._not_exact(f"It went on after a change of {name_changes(decisive)}.")
        provenance.changed = {key: new for key, (_, new) in differences(provenance.setting, setting).items()}
        if "numerics" in setting and "numerics" not in provenance.setting:
            provenance.changed["numerics"] = setting["numerics"]


def differences(before: dict[str, str], after: dict[str, str]) -> dict[str, tuple[str, str]]:
    pairs = {key: (before.get(key, "none"), after.get(key, "none")) for key in before | after}
    if "none" in pairs.get("numerics", ()):  # Format 1 did not note it.
        del pairs["numerics"]
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def name_changes(changes: dict[str, tuple[str, str]]) -> str:
    keys = sorted(changes, key=lambda key: key.startswith("package ") and key not in DECISIVE)
    named = [f"{key} from {changes[key][0]:.48} to {changes[key][1]:.48}" for key in keys[:MAX_NAMED_CHANGES]]
    return ", ".join(named) + (f" and {len(keys) - len(named)} more packages" if keys[len(named) :] else "")
