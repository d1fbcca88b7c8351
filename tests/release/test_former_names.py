"""With run.if_exists=resume, a command finds what it started under commit 3166009, which gave these names."""

import pytest

from harness.config import compose
from harness.config.folders import Folders
from harness.errors import Refused
from harness.host.runs import rerunning
from harness.host.sweep import naming, new_search, search_space
from harness.storage import format2
from harness.storage.folder import RunFolder
from harness.storage.record import Provenance, Record

COMMAND = ["agent=ppo", "env=cartpole", "seed=3"]


def for_sweep(*overrides):
    return compose.compose_for_sweep(["env=cartpole", *overrides], compose.Sources(Folders.find()))


def test_a_run_is_found_under_its_former_name_only_if_that_exists():
    config = compose.compose(COMMAND)
    assert rerunning.named(config, lambda _: True).run.name == "ppo-cartpole-6daeb45e"
    assert rerunning.named(config, lambda _: False).run.name != "ppo-cartpole-6daeb45e"


def test_new_defaults_change_nothing_in_it_and_other_values_are_refused(tmp_path):
    stored = format2.with_former_defaults(compose.compose(COMMAND))
    provenance = Provenance(command=[], created="", inputs_sha256={}, asked=stored.plain())
    record = Record(state="stopped", plan={}, provenance=provenance, config=stored.plain())
    assert rerunning.with_changes(stored, record, compose.compose(COMMAND), RunFolder(tmp_path)) == stored
    with pytest.raises(Refused, match=r"env\.action_mask from False to True"):
        asked = compose.compose([*COMMAND, "env.action_mask=true"])
        rerunning.with_changes(stored, record, asked, RunFolder(tmp_path))


def test_a_sweep_is_found():
    first, settings = for_sweep("seed=1")
    second, _ = for_sweep("seed=2")
    assert naming.former_digest(settings, [first, second]).startswith("55948734")


def test_a_search_is_found():
    base, typed = for_sweep()
    resolved = new_search.resolved(typed, base, search_space.read_space(None), print)
    assert naming.former_search_digest(typed, resolved, base).startswith("8db8760a")


def test_a_key_that_is_added_later_changes_no_name_while_it_has_its_default():
    config, settings = for_sweep()
    assert rerunning.named(config, lambda _: False).run.name == "dqn-cartpole-f1877563"
    assert naming.digest(settings, [config]).startswith("b61eb830")
