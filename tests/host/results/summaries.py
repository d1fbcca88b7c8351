"""Finished runs that were never trained."""

from harness.config.compose import compose
from harness.host.results.run_summary import RunSummary
from harness.storage.folder import RunFolder
from harness.storage.record import Provenance, Record


def made_up(path, *overrides, state="done", swept=None):
    provenance = Provenance(command=[], created="", inputs_sha256={})
    known = {"steps": 100, "checkpoint_step": 100, "recent_return": 7.0}
    record = Record(plan={}, provenance=provenance, config=compose(list(overrides)).plain(), **known)
    return RunSummary(path.name, RunFolder(path), record, state, [], [], swept or {})
