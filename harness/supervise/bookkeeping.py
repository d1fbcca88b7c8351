"""Turns what a trainer reports into the run's record, its events and words for the user."""

from harness.runs.journal import Journal
from harness.supervise.failure import Failure
from harness.supervise.member import Message
from harness.supervise.progress import Watcher

# A change in one of these can change the arithmetic, so the run no longer has one result.
DECISIVE = (
    "system",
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
MAX_NAMED_CHANGES = 12


class Books:
    def __init__(self, journal: Journal, watcher: Watcher, image_id: str | None) -> None:
        self.start_step: int | None = None  # None until the present trainer has restored
        self._journal, self._record, self._watcher = journal, journal.record, watcher
        self._image = {"image": image_id or "none"}

    def trainer_started(self) -> None:
        self.start_step = None
        self._record.starts += 1
        self._journal.save()

    def report(self, message: Message) -> None:
        kind, record = message["kind"], self._record
        record.recent_return = message.get("recent_return", record.recent_return)
        if kind in ("progress", "evaluated"):
            return
        if kind == "setting":
            self._compare_setting(self._image | message["setting"])
        elif kind == "corrupt":
            self._journal.event("corrupt", message["step"], reason=message["reason"])
            self._watcher.say(
                f"Passing over the checkpoint at step {message['step']:,}: {message['reason']}."
            )
        elif kind == "evaluation":
            self._journal.event(**message)
        elif kind == "eval_failed":
            self._journal.event(**message)
            self._watcher.say(
                f"An evaluation episode at step {message['step']:,} is left out: {message['reason']}"
            )
        elif kind == "inexact":
            self._journal.event("inexact", message["step"], reason=message["reason"])
            self._not_exact(message["reason"])
        elif kind == "checkpoint":
            self._at_checkpoint(message)
            details = {key: message[key] for key in ("reason", "bytes", "weights_sha256")}
            self._journal.event("checkpoint", message["step"], **details)
        elif kind == "restored":
            self._at_checkpoint(message)
            self.start_step = message["step"]
            for reason in message["inexact_reasons"]:
                self._not_exact(reason)
            self._journal.event("resume" if record.restarts else "start", message["step"])
            if record.restarts:
                self._watcher.say(f"Going on from step {message['step']:,}.")
        self._journal.save()

    def failure(self, failure: Failure) -> None:
        fields = {"role": failure.role, "cap_bytes": failure.cap_bytes, "detail": failure.detail}
        self._journal.event(failure.cause, failure.step, **fields)
        self._watcher.say(f"At step {failure.step:,} {failure}.")

    def _at_checkpoint(self, message: Message) -> None:
        self._record.steps = self._record.checkpoint_step = message["step"]
        self._record.weights_sha256 = message["weights_sha256"]

    def _not_exact(self, reason: str) -> None:
        reasons = self._record.inexact_reasons
        if reason not in reasons and len(reasons) < MAX_REASONS:
            reasons.append(reason)
            self._watcher.say(f"This run is not exact. {reason}")

    def _compare_setting(self, setting: dict[str, str]) -> None:
        provenance = self._record.provenance
        provenance.setting = provenance.setting or setting
        if changes := differences(provenance.latest, setting):
            self._journal.event("changed", self._record.checkpoint_step, changes=changes)
            self._watcher.say(f"Changed since the last start: {name_changes(changes)}.")
            decisive = {key: change for key, change in changes.items() if key in DECISIVE}
            if decisive and self._record.checkpoint_step:
                self._not_exact(f"It went on after a change of {name_changes(decisive)}.")
        provenance.changed = {key: new for key, (_, new) in differences(provenance.setting, setting).items()}


def differences(before: dict[str, str], after: dict[str, str]) -> dict[str, tuple[str, str]]:
    pairs = {key: (before.get(key, "none"), after.get(key, "none")) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def name_changes(changes: dict[str, tuple[str, str]]) -> str:
    keys = sorted(changes, key=lambda key: key.startswith("package ") and key not in DECISIVE)
    named = [f"{key} from {changes[key][0]:.48} to {changes[key][1]:.48}" for key in keys[:MAX_NAMED_CHANGES]]
    return ", ".join(named) + (f" and {len(keys) - len(named)} more packages" if keys[len(named) :] else "")
