"""Each key's facts stand on its field, and its default stands in conf/."""

import re

import pytest

from harness.config import facts, keys, schema, sweeps
from harness.config.compose import Sources, compose
from harness.config.facts import Fact
from harness.config.folders import Folders
from harness.config.mappings import typed
from harness.errors import Refused


def test_only_keys_that_conf_lacks_have_a_default_in_the_schema():
    fields = [*facts.fields(schema.Config), *facts.fields(sweeps.SweepSettings)]
    assert {key for key, field in fields if not field.is_required()} == {"agent.label", "env.definitions"}


@pytest.mark.parametrize("key", ["train.steps", "budget.gpus", "env.server.memory", "agent.label"])
def test_a_resume_may_change(key):
    assert keys.resume_may_change(key)


@pytest.mark.parametrize(
    "key", ["seed", "train.envs", "env.server.image", "env.kwargs.timeout_s", "run.name"]
)
def test_a_resume_may_not_change(key):
    assert not keys.resume_may_change(key)


def test_a_fork_keeps_what_lays_out_its_replay():
    assert not keys.fork_may_change("agent.name")
    assert not keys.fork_may_change("env.frame_stack")
    assert keys.fork_may_change("agent.lr")


@pytest.mark.parametrize("key", ["agent.lr", "agent.settings.a", "env.kwargs.size", "env.wrappers", "seed"])
def test_a_search_may_vary(key):
    assert keys.search_may_vary(key)


@pytest.mark.parametrize("key", ["agent", "agent.name", "env.kwargs", "env.id", "train.steps"])
def test_a_search_may_not_vary(key):
    assert not keys.search_may_vary(key)


def test_only_a_key_that_may_move_the_footprint_is_probed_again():
    usual = keys.probed_settings(compose([]))
    assert keys.probed_settings(compose(["agent.lr=0.1", "seed=2", "budget=small", "train.steps=9"])) == usual
    for override in ("agent.batch_size=7", "train.threads=2", "env.kwargs.lr=1", "budget.gpus=1"):
        assert keys.probed_settings(compose([override])) != usual


def test_a_worker_gets_the_whole_config_but_for_what_only_the_host_reads():
    config = compose(["agent=ppo", "seed=3"])
    with_host_keys = compose(["agent=ppo", "seed=3", "agent.label=a", "track.wandb=offline", "env.include=a"])
    assert with_host_keys.for_workers() == config.plain()
    assert schema.validate(config.for_workers()) == config


def test_a_pack_has_the_default_in_each_key_that_is_about_the_authors_machine():
    config = compose(["budget.disk=9GiB", "run.name=mine", "runtime=local", "train.time_limit=1h", "seed=3"])
    assert config.with_defaults(Fact.NOT_PACKED) == compose(["seed=3"])


@pytest.mark.parametrize("key", ["env.secrets", "env.include", "env.ignore_state", "env.not_secret"])
def test_a_key_that_takes_a_list_is_not_swept_over_it(key):
    assert typed({key: ["A", "B"]}, sweep=True) == [f"{key}=['A','B']"]


def test_a_users_file_in_a_group_gets_the_defaults_that_it_leaves_out(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/mine.yaml").write_text("id: CartPole-v1")
    assert compose(["env=mine"], Sources(Folders.find(tmp_path))) == compose(["env=cartpole"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("runtime.cpu_torch=true", "Use runtime.torch=cpu"),
        ("agent=sac agent.priority_beta=1", "would do nothing, since agent.prioritized is false"),
        ("~env.sidecar", "env.sidecar needs a value"),
    ],
)
def test_it_is_refused(overrides, message):
    with pytest.raises(Refused, match=re.escape(message)):
        compose(overrides.split())
