import shutil
from contextlib import suppress

import numpy as np
import pytest

import archives
from bootstrap import ROOT
from driver import Run
from harness import api
from harness.config import frozen, keys
from harness.config.compose import compose
from harness.config.facts import Fact
from harness.host.runs import forking, rebasing
from harness.host.runtimes.containers import DockerRuntime
from harness.host.runtimes.local import LocalRuntime
from harness.storage import policies
from harness.storage.folder import RunFolder
from tests.api.test_stored_runs import ARCHIVES
from tests.inprocess import Trainer
from tests.support import CARTPOLE, ENVS, flip, harness

HINDSIGHT = ["env.id=puzzles:BitFlip", "agent.hindsight=future"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_fork_with_no_change_is_its_parent_trained_on_and_leaves_that_alone(trained, tmp_path):
    before = contents(trained)
    done = harness("fork", trained, "--step=400", "train.steps=800", f"run.root={tmp_path}", "run.name=fork")
    assert done.returncode == 0, done.stderr
    fork = Run(tmp_path / "fork")
    assert fork.result == Trainer(tmp_path / "whole", *CARTPOLE, "train.steps=800").train().result
    (parent,) = fork.record["provenance"]["parents"]
    assert parent["path"] == str(trained)
    assert parent["step"] == 400
    assert contents(trained) == before


@pytest.mark.slow
def test_a_new_rate_reaches_the_users_optimizer_and_the_fork_reproduces_from_its_pack(tmp_path, monkeypatch):
    own = [
        "agent=custom",
        "agent.target=own_agents:Reinforce",
        "env=cartpole",
        f"env.code={ENVS}",
        "runtime=local",
    ]
    parent = api.train([*own, "train.steps=80", f"run.root={tmp_path}"])
    fork = api.fork(parent.path, ["+agent.settings.lr=0.0", "train.steps=160"])
    assert fork.record.steps == 160
    assert fork.record.weights_sha256 == parent.record.weights_sha256
    assert "'updates': 4" in str(policies.checkpoint_state(RunFolder(fork.path))["tracked"])
    made = api.pack(fork.path, output=tmp_path)
    monkeypatch.chdir(tmp_path)
    again = api.reproduce(made.path, ["runtime=local"], yes=True)
    assert again.ending.state == "done"
    assert again.difference is None


@pytest.fixture
def starts(monkeypatch):
    """The role of each container or process group that is started."""
    roles = []

    def counting(start):
        def counted(runtime, spec):
            roles.append(spec.role)
            return start(runtime, spec)

        return counted

    for runtime in (LocalRuntime, DockerRuntime):
        monkeypatch.setattr(runtime, "start", counting(runtime.start))
    return roles


def test_a_fork_with_another_rate_starts_only_its_trainer(trained, tmp_path, starts, monkeypatch):
    changes = ["agent.lr=0.01", "train.steps=700", f"run.root={tmp_path}"]
    quick = api.fork(trained, changes)
    assert starts == ["trainer"]

    monkeypatch.setattr(forking, "_may_move_state", lambda *_: True)
    compared = api.fork(trained, changes)
    assert Run(quick.path).result == Run(compared.path).result


@pytest.mark.parametrize("runtime", ["local", pytest.param("docker", marks=pytest.mark.docker)])
def test_one_worker_makes_both_untrained_states(tmp_path, starts, runtime):
    sac = ["agent=sac", "env=pendulum", "agent.hidden=[8]", f"runtime={runtime}", f"run.root={tmp_path}"]
    parent = api.train([*sac, "train.steps=10"])
    starts.clear()
    fork = api.fork(parent.path, ["agent.initial_alpha=0.25", "train.steps=20"])
    assert starts == ["probe", "trainer"]
    begun_so = api.train([*sac, "agent.initial_alpha=0.25", "train.steps=20"])  # No run has had an update.
    ours, theirs = (policies.checkpoint_state(RunFolder(each.path))["tracked"] for each in (fork, begun_so))
    np.testing.assert_equal(ours, theirs)


def test_other_variables_get_another_worker(trained, tmp_path, starts):
    api.fork(trained, ["env.variables.LEVEL=2", "train.steps=700", f"run.root={tmp_path}"])
    assert starts == ["probe", "probe", "probe", "trainer"]


def untrained(path, *overrides):
    tracked = Trainer(path, *overrides).run.tracked
    return tracked.untrained_state(tracked.end_setup())


def another(value):
    if isinstance(value, int):
        return 2 * value or 1
    if isinstance(value, float):
        return value / 2 or 0.25
    return 0.25  # for a schedule, or for what is off


@pytest.mark.parametrize("way", ["train.overlap=false", "train.overlap=true", "agent.compiled=false"])
@pytest.mark.parametrize(
    "agent",
    [
        ["agent=dqn", "env=cartpole", "agent.prioritized=true"],
        ["agent=dqn", "env=gym", f"env.code={ROOT / 'examples'}", *HINDSIGHT],
        ["agent=ppo", "env=cartpole"],
        ["agent=sac", "env=pendulum"],
        ["agent=td3", "env=pendulum"],
    ],
    ids=["dqn", "hindsight", "ppo", "sac", "td3"],
)
def test_a_key_that_is_not_in_the_state_moves_no_untrained_state(tmp_path, monkeypatch, agent, way):
    monkeypatch.syspath_prepend(ROOT / "examples")
    if "agent.hindsight=future" in agent and way == "train.overlap=true":
        pytest.skip("Hindsight takes no overlap.")
    usual = [*agent, way, "agent.hidden=[8]"]
    changes = []
    for key, value in frozen.flatten(compose(usual).plain()).items():
        if key.startswith(("agent.", "train.")) and keys.has(key, Fact.NOT_IN_STATE):
            change = f"{key}={another(value)}"
            with suppress(api.Refused):  # It would do nothing beside these settings.
                compose([*usual, *changes, change])
                changes.append(change)
    assert len(changes) >= 10
    before = untrained(tmp_path / "before", *usual)
    after = untrained(tmp_path / "after", *usual, *changes)
    np.testing.assert_equal(after, before)


def test_forks_with_other_seeds_part_ways(trained, tmp_path):
    ends = [api.fork(trained, [f"seed={seed}", "train.steps=700", f"run.root={tmp_path}"]) for seed in (0, 1)]
    assert ends[0].record.weights_sha256 != ends[1].record.weights_sha256
    assert all(Run(each.path).result[1].startswith(Run(trained).result[1]) for each in ends)


@pytest.mark.slow
def test_a_released_run_forks_to_what_it_resumes_to(tmp_path):
    archives.unpack(ARCHIVES[0], tmp_path)
    fork = api.fork(tmp_path / "stored", ["train.steps=250", "runtime=local"])
    resumed = api.resume(tmp_path / "stored", ["train.steps=250", "runtime=local"])
    assert fork.record.steps == 250
    assert fork.record.weights_sha256 == resumed.record.weights_sha256


@pytest.mark.parametrize(
    ("override", "step", "message"),
    [
        ("train.steps=600", None, "must be raised"),
        (
            "agent.lr=0.1",
            250,
            "no checkpoint, with optimizers and replay, at step 250. It has: 200, 400, 600",
        ),
        ("replay.capacity=5000", None, "cannot change replay.capacity"),
        ("train.envs=2", None, "cannot change the number of envs"),
        ("agent.hidden=[32]", None, "keeps its networks"),
    ],
)
def test_a_fork_that_cannot_be_is_refused_and_leaves_no_folder(trained, tmp_path, override, step, message):
    with pytest.raises(api.Refused, match=message):
        api.fork(trained, ["train.steps=800", f"run.root={tmp_path}", override], step=step)
    assert list(tmp_path.iterdir()) == []


def test_a_fork_of_a_damaged_replay_is_refused(trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "copy")
    for path in (copy / "replay").glob("steps-*"):
        flip(path, 0)
    with pytest.raises(api.Refused, match=r"lacks .* transitions"):
        api.fork(copy, ["train.steps=800"])
    assert list(tmp_path.iterdir()) == [copy]


def test_a_setting_replaces_its_copy_in_the_state_and_what_was_learned_stays():
    def state(**tracked):
        return {"weights": {}, "tracked": tracked, "found": {"changed": {}}}

    change = rebasing.Rebasing(
        state(lr=1, decayed=1, count=0, gone=1), state(lr=2, decayed=3, count=0, new=5)
    )
    assert change.apply(state(lr=1, decayed=0.5, count=9, gone=2)) == state(lr=2, decayed=3, count=9, new=5)
    assert change.begun_anew == ["decayed"]
