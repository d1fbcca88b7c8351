"""A stored config of any version opens under the strict schema, and goes on as it began."""

import json

import pytest
import yaml

import archives
from bootstrap import ROOT
from harness.config import defaults, frozen, keys, schema
from harness.config.agents import KINDS
from harness.config.compose import Sources, compose
from harness.errors import Refused
from harness.storage import configs, record, sweeps
from harness.storage.folder import RunFolder, SweepFolder

NEEDS = {"custom": ["agent.target=mine:Mine"], "script": ["agent.path=train.py"]}
# The keys that a run from before them does not have at today's default.
AS_IT_BEGAN = {
    "agent.compiled": None,
    "env.action_mask": False,
    "env.channels": None,
    "env.picture_scale": None,
    "env.requirements": [],
    "env.score": None,
    "runtime.torch": None,
    "train.mix_seeds": False,
    "train.portable": False,
}


def of_version_1(config):
    values = config.plain()
    older = {"seed": values["seed"]}
    for section, names in configs.ORIGINAL_KEYS.items():
        if names:
            older[section] = {name: value for name, value in values[section].items() if name in names}
    older["runtime"]["cpu_torch"] = False
    return older


@pytest.fixture
def runs(tmp_path, request):
    archives.unpack(ROOT / f"tests/data/release-{request.param}.tar.xz", tmp_path)
    return tmp_path / "runs"


@pytest.mark.parametrize("agent", KINDS)
def test_the_oldest_config_gets_todays_defaults_except_where_they_would_change_its_run(agent):
    today = compose([f"agent={agent}", *NEEDS.get(agent, [])])
    stored = schema.validate(configs.migrated(of_version_1(today)))
    changed = {key: older for key, (older, _) in frozen.differences(stored, today).items()}
    assert changed == {
        key: value for key, value in AS_IT_BEGAN.items() if key in frozen.flatten(today.plain())
    }


def test_todays_config_is_left_as_it_is():
    values = compose(["agent=sac", "env=pendulum"]).plain()
    assert configs.migrated(values) == values


def test_the_given_values_are_not_changed():
    older = of_version_1(compose([]))
    before = json.dumps(older)
    configs.migrated(older)
    assert json.dumps(older) == before


def test_a_key_that_no_step_lists_gets_its_default(monkeypatch):
    monkeypatch.setitem(configs.ADDED_IN_3, "train", {})
    stored = configs.migrated(of_version_1(compose([])))
    assert stored["train"]["mix_seeds"] is defaults.of_section("train")["mix_seeds"]


def test_every_key_of_a_step_exists():
    for added in (configs.ADDED_IN_2, configs.ADDED_IN_3, configs.ORIGINAL_KEYS):
        listed = {f"{section}.{name}" for section, names in added.items() for name in names}
        assert listed <= set(keys.known())


def test_a_key_that_every_version_had_is_not_made_up():
    values = compose([]).plain()
    del values["train"]["steps"]
    with pytest.raises(Refused, match=r"train\.steps needs a value"):
        schema.validate(configs.migrated(values))


@pytest.mark.parametrize("garbage", [None, [], {}, {"agent": 3}, {"agent": {"name": ["x"]}, "track": "x"}])
def test_garbage_is_left_for_the_schema_to_refuse(garbage):
    with pytest.raises(Refused):
        schema.validate(configs.migrated(garbage))


@pytest.mark.parametrize(
    ("kind", "cpu_torch", "torch"),
    [
        ("docker", True, "cpu"),
        ("docker", "https://mirror/whl", "cpu"),
        ("docker", False, None),
        ("local", True, None),
    ],
)
def test_cpu_torch_becomes_the_build_of_torch_in_an_image(kind, cpu_torch, torch):
    older = of_version_1(compose([f"runtime={kind}"]))
    older["runtime"]["cpu_torch"] = cpu_torch
    assert schema.validate(configs.migrated(older)).runtime.torch == torch


def test_a_token_in_the_command_stays_hidden_once_its_key_is_gone():
    url = "https://me:hunter2hunter2@mirror/whl"
    older = of_version_1(compose([]))
    older["runtime"]["cpu_torch"] = url
    provenance = record.Provenance(command=[f"runtime.cpu_torch={url}"], created="", inputs_sha256={})
    run = record.Record(plan={}, provenance=provenance, config=older)
    assert b"hunter2" not in run.without_secrets().dump()


def test_an_older_file_with_keys_that_are_now_refused_starts_a_new_run(tmp_path):
    older = of_version_1(compose(["agent=sac", "env=pendulum"]))
    older["agent"]["priority_beta"] = 1.0
    (tmp_path / "best.yaml").write_text(yaml.safe_dump(older))
    config = compose([], Sources(whole=configs.read_whole(tmp_path / "best.yaml")))
    assert config.agent.priority_beta == defaults.of_agent("sac")["priority_beta"]


@pytest.mark.parametrize("runs", [1, 2], indirect=True)
def test_every_config_in_a_releases_runs_opens(runs):
    folders = [RunFolder(path.parent) for path in runs.rglob("run.json")]
    assert folders
    for folder in folders:
        run = record.read(folder)
        assert record.read_config(folder, run) == schema.validate(run.config)
        for values in [run.provenance.asked, *(parent.config for parent in run.provenance.parents)]:
            if values:
                schema.validate(values)


@pytest.mark.parametrize("runs", [2], indirect=True)
def test_a_releases_search_opens(runs):
    folder = SweepFolder(runs / "search")
    search = sweeps.read(folder)
    assert search.checked_settings.search.episodes == 20
    assert schema.validate(search.base_config).env.score is None
    assert compose([], Sources(whole=configs.read_whole(folder.best))).train.steps == 130
