"""A sweep that cannot work is refused before any job starts, and leaves no folder."""

import pytest

from harness import api
from harness.config.compose import Sources
from harness.config.folders import Folders
from harness.config.multirun import multirun
from harness.host.sweep import search_space


def expand(*overrides, folder=None):
    jobs = []

    def launch(batch):
        jobs.extend(batch)
        return batch

    multirun(overrides, Sources(Folders(folder)), launch)
    return jobs


def test_hydras_grammar_expands_and_text_needs_no_quotes():
    jobs = expand("env.id=a:A-v0,b/B-v1", "budget.memory=2 GiB, 4g", "seed=range(1,3)", "run.root=x,y [z]")
    assert len(jobs) == 8
    assert jobs[-1] == ["env.id=b/B-v1", "budget.memory=4g", "seed=2", "run.root='x,y [z]'"]
    assert expand("agent=glob(*,exclude=[rllib,sac,td7])") == [["agent=dqn"], ["agent=ppo"], ["agent=td3"]]


def test_an_experiment_may_hold_its_own_sweep(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/grid.yaml").write_text(
        "hydra: {sweeper: {params: {seed: '1,2', agent.lr: '0.1,0.2'}}}"
    )
    assert expand("+experiment=grid", "seed=7", folder=tmp_path) == [
        ["seed=7", f"agent.lr={lr}", "experiment=grid"] for lr in (0.1, 0.2)
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=range(1000000000)", "from 1 to 10,000 jobs"),
        ("agent=dqn,ppx", "There is no agent=ppx"),
        ("agent.lr=interval(0,1)", "use `python -m harness search`"),
        ("sweep.memory=4g,8g", "belongs to the whole sweep"),
        (
            "agent=dqn,ppo agent.n_step=3 seed=1,2",
            r"2 of 4 jobs cannot run.*\nJob 2 \(agent=ppo seed=1\) and 1 more: ",
        ),
        ("seed=1,2 sweep.memory=9TiB", "more than the .* free"),
        ("seed=1,2 run.path_limit=70", "too long"),
        ("seed=1,2 sweep.address=127.0.0.1:1", "cannot be joined"),
    ],
)
def test_a_bad_sweep_is_refused(tmp_path, overrides, message):
    with pytest.raises(api.Refused, match=message):
        api.sweep([*overrides.split(), f"run.root={tmp_path}"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("agent.lrr: [1]", "Did you mean agent.lr"),
        ("agent.lr: {low: 1, high: 0.5}", "low must be below high"),
        ("agent.lr: {low: 0, high: 1, log: true}", "above 0 on a log scale"),
        ("agent.lr: 3", "agent.lr"),
        ("agent.gamma: {low: 0.9, high: 1.1}", "reaches agent.gamma=1.1"),
        ("budget.memory: [2g, 4g]", "the same for all trials"),
        ("agent.lr: [1]\n\tseed: [1]", "line 2, there is a tab"),
        ("", "space"),
    ],
)
def test_a_bad_search_space_is_refused(tmp_path, space, message):
    (tmp_path / "space.yaml").write_text(space)
    with pytest.raises(api.Refused, match=message):
        api.search([f"search.space={tmp_path / 'space.yaml'}", f"run.root={tmp_path}"])


def test_a_space_may_be_nested_and_saved_on_windows(tmp_path):
    text = "agent:\n  lr: {low: 1e-5, high: 1e-2, log: true} # größe\n"
    text += "  gamma: {low: 0.9999, high: 1.0}\nseed: [4, 5]\n"
    (tmp_path / "space.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    space = search_space.read_space(str(tmp_path / "space.yaml"))
    values = search_space.values_of(space, {"agent.lr": 0.00123456, "agent.gamma": 0.999912341, "seed": 1})
    assert search_space.as_overrides(values) == ["agent.lr=0.001235", "agent.gamma=0.99991234", "seed=5"]
