"""Which jobs a sweep's overrides give."""

from datetime import datetime, timedelta

import pytest

from harness.config import compose
from harness.config.compose import Sources
from harness.config.folders import Folders
from harness.config.multirun import multirun
from harness.errors import Refused
from harness.host.sweep import composing


def jobs_of(overrides, folder=None, say=print):
    sources = Sources(Folders(folder))
    batch = []

    def launch(found):
        batch.extend(found)
        return found

    multirun(overrides.split(), sources, launch)
    return composing.compose_all(batch, sources, say)[0]


def test_jobs_with_the_same_config_are_one_job():
    said = []
    jobs = jobs_of("seed=1,1,2 agent.lr=1e-3,0.001", say=said.append)
    assert [job.config.seed for job in jobs] == [1, 2]
    assert said == ["The 6 combinations give 2 different jobs, and each is trained once."]


def test_all_jobs_have_the_same_time(monkeypatch):
    class Hasty(datetime):
        calls = 0

        @classmethod
        def now(cls):
            cls.calls += 1
            return datetime(2020, 1, 1) + timedelta(seconds=cls.calls)

    monkeypatch.setattr(compose, "datetime", Hasty)
    monkeypatch.setattr(composing, "datetime", Hasty)
    jobs = jobs_of("seed=1,2,3 run.name=t-${now:%H-%M-%S} env.kwargs.tag=${now:%Mm%Ss}")
    assert {job.config.run.name for job in jobs} == {"t-00-00-01"}
    assert {job.config.env.kwargs["tag"] for job in jobs} == {"00m01s"}


def test_what_defines_an_agent_goes_to_that_agent_alone():
    jobs = jobs_of("agent=SAC,custom agent.target=mine:A,mine:B agent.settings.lr=0.1")
    assert [job.overrides for job in jobs] == [
        ["agent=sac"],
        ["agent=custom", "agent.target=mine:A", "agent.settings.lr=0.1"],
        ["agent=custom", "agent.target=mine:B", "agent.settings.lr=0.1"],
    ]


def test_the_remedy_for_one_agents_setting_works(tmp_path):
    with pytest.raises(
        Refused, match=r"put it in conf/agent/NAME\.yaml under `defaults: \[THAT_AGENT, _self_\]`"
    ):
        jobs_of("agent=dqn,ppo agent.n_step=7")
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/far.yaml").write_text("defaults: [dqn, _self_]\nn_step: 7\nlabel: 7-step DQN\n")
    far, ppo = jobs_of("agent=far,ppo", tmp_path)
    assert far.config.agent.n_step == 7
    assert far.config.agent.label == "7-step DQN"
    assert ppo.config.agent.label is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent=dqn,ppo agent.target=mine:A", "No agent of this sweep takes agent.target=mine:A"),
        ("agent=dqn,ppo agent.label=Ours", "would name different agents alike"),
        ("seed=1,2 run.name=s${seed}", "run.name belongs to the whole sweep, and is s1 for one job and s2"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(overrides, message):
    with pytest.raises(Refused, match=message):
        jobs_of(overrides)
