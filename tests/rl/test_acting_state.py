"""A saved policy holds all plain state that acting depends on, and evaluation changes none."""

import shutil

import numpy as np
import pytest
import torch

from harness.errors import Refused
from harness.rl import agent as agents
from harness.storage import policies
from tests.inprocess import Trainer

SIGN = ["env=gym", "env.id=score_envs:Sign"]
SEEN = {"observation": np.random.default_rng(0).normal(size=(50, 1, 2)).astype(np.float32)}


def trainer(path, target, *overrides):
    return Trainer(path, "agent=custom", f"agent.target={target}", *SIGN, *overrides)


def loaded(trained, policy=None):
    fresh = agents.make(trained.config, trained.spec)
    fresh.start_from((policy or policies.latest(trained.folder)).weights)
    return fresh


@pytest.fixture(scope="module")
def tabular(tmp_path_factory):
    return trainer(tmp_path_factory.mktemp("tabular"), "plain_agents:Tabular", "train.steps=20").train()


def test_a_policy_acts_from_a_modules_number_and_a_helpers_large_table(tabular):
    assert set(loaded(tabular).exploit({"observation": SEEN["observation"][:5]})) == {1}


def test_a_policy_holds_no_optimizer_and_no_large_value_that_acting_does_not_read(tabular):
    size = sum(array.nbytes for array in policies.latest(tabular.folder).weights.values())
    assert 160_000 < size < 162_000


def test_a_large_value_that_only_some_inputs_read_is_refused_by_name_and_never_read_as_empty(tabular):
    with pytest.raises(Refused, match=r"agent\.buffer is large"):
        loaded(tabular).exploit({"observation": np.full((1, 1, 2), 1000, np.float32)})


def test_a_new_run_takes_what_acting_reads_and_no_counter_or_buffer(tabular):
    fresh = agents.make(tabular.config, tabular.spec)
    fresh.train_from(policies.latest(tabular.folder).weights)
    assert fresh.net.sign == -1
    assert fresh.table.values[0, 1] == -20
    assert fresh.updates == 0
    assert fresh.buffer == []


def test_an_agent_that_is_lent_to_an_earlier_policy_acts_as_that_and_comes_back_whole(tabular):
    agent = tabular.parts.agent
    untrained = policies.Policy(agents.make(tabular.config, tabular.spec).weights(), 0)
    buffer = agent.buffer
    with tabular.parts.contest._playing_as(untrained):
        assert agent.net.sign == 1
        assert agent.table.values[0, 1] == 0
    assert agent.net.sign == -1
    assert agent.table.values[0, 1] == -20
    assert agent.buffer is buffer
    assert len(buffer) == 20


def test_lazy_layers_and_a_late_buffer_resume_exactly_with_or_without_evaluation(tmp_path):
    common = ["plain_agents:Lazy", "train.steps=80", "checkpoint.every_steps=20", "checkpoint.keep=9"]
    unbroken = trainer(tmp_path / "a", *common, "eval.every_steps=0").train().result[0]
    evaluated = [*common, "eval.every_steps=10", "eval.episodes=1"]
    assert trainer(tmp_path / "b", *evaluated).train().result[0] == unbroken
    for kept in (60, 20):
        for step in range(kept + 20, 81, 20):
            shutil.rmtree(tmp_path / f"b/ckpt/{step}")
        again = trainer(tmp_path / "b", *evaluated).train()
        assert again.result[0] == unbroken
        assert again.sent("inexact") == []


def test_a_policy_with_lazy_layers_and_a_late_buffer_acts_as_the_agent(tmp_path):
    trained = trainer(tmp_path, "plain_agents:Lazy", "train.steps=40").train()
    outputs = []
    for agent in (trained.parts.agent, loaded(trained)):
        with agent.evaluating():
            outputs.append(agent.net(agent.features(SEEN)))
    assert torch.equal(*outputs)


def test_a_count_on_a_module_outlives_a_kill(tmp_path):
    common = [
        "score_agents:CountsInModule",
        "train.steps=4100",
        "checkpoint.every_steps=3900",
        "eval.every_steps=0",
    ]
    unbroken = trainer(tmp_path, *common).train().result
    shutil.rmtree(tmp_path / "ckpt/4100")
    assert trainer(tmp_path, *common).train().result == unbroken
