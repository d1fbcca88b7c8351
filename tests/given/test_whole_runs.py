"""Demonstrators and data through the planner and the supervisor, with real workers."""

import json
import shutil

import h5py
import minari
import numpy as np
import pytest
from controllers import Heater

from harness import api
from harness.errors import Refused
from harness.util.units import GIB
from tests.given.runs import HEATER, OFFLINE, heater_episodes, write_dataset
from tests.support import ENVS, harness

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

HERE = [f"env.code={ENVS}", "runtime=local", "budget=small", "eval.every_steps=0"]
SCRIPT = """
from harness import job

run = job.current()
envs = run.envs()
replay = run.replay()
envs.reset()
for _ in run.steps():
    envs.step(envs.action_space.sample())
    run.log(first=replay.read([0]).actions.item(), held=len(replay))
"""


def train(root, name, *overrides):
    result = api.train([*overrides, *HERE, f"run.root={root}", f"run.name={name}"])
    assert result.state == "done", result.message
    return result


def test_a_run_its_recordings_and_its_export_are_the_same_data(tmp_path, monkeypatch):
    playing = ["train.demonstrator=controllers:Integrator", "record.every_episodes=1", "env.sidecar=true"]
    first = train(tmp_path, "first", *HEATER, *playing, "train.steps=70")
    assert first.record.exact
    done = harness("export", first.path, "--format", "minari")
    assert "70 steps in 10 episodes" in done.stdout, done.stderr
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(first.path / "export"))
    dataset = minari.load_dataset("replay-v0")
    assert dataset.spec.total_steps == 70
    assert dataset[9].actions.ravel().tolist() == [10, 12.5, 15, 17.5, 20, 22.5, 25]

    assert api.export(first.path, format="minari").steps == 70  # It replaces the first export.

    monkeypatch.chdir(first.path)
    paths = (".", "recordings", "export/replay-v0")
    plans = [api.plan([*OFFLINE, *HERE, f"replay.start_from={path}"]) for path in paths]
    assert len({planned.config.replay.checksum for planned in plans}) == 1
    assert plans[0].plan.footprint.data.mean_return == -122.5
    assert plans[0].plan.transitions_held == 70


@pytest.mark.parametrize("steps", [101, 1000])
def test_in_the_probe_a_demonstrator_sees_each_step_of_its_episodes(steps):
    playing = ["train.demonstrator=controllers:Watchful", f"train.demonstrator_steps={steps}"]
    planned = api.plan([*HEATER, *HERE, *playing, "train.envs=2", "train.steps=2000"])
    assert planned.inexact_reasons == []


def test_the_probe_finds_a_demonstrator_that_a_restart_changes():
    planned = api.plan([*HEATER, *HERE, "train.demonstrator=controllers:unseeded", "train.steps=2000"])
    assert planned.inexact_reasons


def test_values_that_are_not_the_envs_own_leave_and_enter_only_as_such(tmp_path):
    run = train(tmp_path, "clipped", *HEATER, "env.clip_reward=true", "train.steps=10").path
    with pytest.raises(Refused, match=r"because of env\.clip_reward=true"):
        api.export(run, format="minari")
    path = api.export(run, format="minari", wrapped=True).path
    for source in (run, path):
        with pytest.raises(Refused, match=r"stored under env\.clip_reward=true"):
            api.plan([*OFFLINE, *HERE, f"replay.start_from={source}"])


def test_a_fork_needs_no_data_and_a_pack_needs_the_same(tmp_path):
    episodes = heater_episodes()
    data = write_dataset(tmp_path / "logs", episodes, Heater)
    first = train(tmp_path, "first", *OFFLINE, data, "train.steps=40", "checkpoint.every_steps=20")
    with pytest.raises(Refused, match=r"needs logs, which a pack does not hold"):
        api.reproduce(api.pack(first.path, output=tmp_path).path, data=tmp_path / "elsewhere", yes=True)
    (tmp_path / "theirs").mkdir()
    shutil.move(tmp_path / "logs", tmp_path / "theirs")

    online = ["train.offline=false", "agent.learning_starts=0", "train.steps=70"]
    fork = api.fork(first.path, online)
    assert fork.state == "done", fork.message
    assert api.export(fork.path, format="minari").steps == 38 + 30

    pack = api.pack(fork.path, output=tmp_path).path
    place = ["runtime=local", f"run.root={tmp_path}"]
    assert api.reproduce(pack, place, data=tmp_path / "theirs", yes=True).difference is None
    episodes[3]["rewards"][0] += 1
    write_dataset(tmp_path / "logs", episodes, Heater)
    with pytest.raises(Refused, match="has changed"):
        api.reproduce(pack, place, data=tmp_path, yes=True)
    with pytest.raises(Refused, match="has changed"):
        api.resume(first.path, from_start=True)


def test_a_sweeps_jobs_share_a_relative_path_and_its_checksum(tmp_path, monkeypatch):
    write_dataset(tmp_path / "logs", heater_episodes(), Heater)
    monkeypatch.chdir(tmp_path)
    overrides = [*OFFLINE, *HERE, "replay.start_from=logs", "train.steps=20", "seed=0,1", "run.name=sweep"]
    assert api.sweep(overrides).state == "done"
    records = [json.loads(path.read_bytes()) for path in tmp_path.glob("runs/sweep/*/run.json")]
    first, second = (record["config"]["replay"] for record in records)
    assert first == second
    assert first["start_from"] == str(tmp_path / "logs")
    assert first["checksum"].startswith("xxh3:")


def test_a_scripts_replay_starts_with_the_data_in_the_envs_units(tmp_path):
    data = write_dataset(tmp_path / "logs", heater_episodes(), Heater)
    code = tmp_path / "code"
    code.mkdir()
    shutil.copy(ENVS / "controllers.py", code)
    (code / "loop.py").write_text(SCRIPT)
    script = ["agent=script", f"agent.path={code}/loop.py", f"env.code={code}", "train.steps=1"]
    result = api.train([*HEATER[:2], *HERE[1:3], *script, data, f"run.root={tmp_path}"])
    assert (result.path / "metrics.csv").read_text().splitlines()[1].endswith(",10,39")


@pytest.mark.docker
def test_one_episode_that_is_larger_than_the_cap_goes_in_through_a_kill_and_out(tmp_path, new_run):
    steps = 6000
    folder = tmp_path / "logs/data"
    folder.mkdir(parents=True)
    (folder / "metadata.json").write_text('{"data_format": "hdf5", "total_episodes": 1}')
    with h5py.File(folder / "main_data.hdf5", "w") as file:
        episode = file.create_group("episode_0")
        shape = (steps + 1, 256, 256, 3)
        pictures = episode.create_dataset(
            "observations", shape, np.uint8, chunks=(1, *shape[1:]), fillvalue=7
        )
        pictures[steps] = 9
        assert pictures.nbytes > GIB
        episode["actions"] = np.linspace(-1, 1, steps)
        episode["rewards"] = np.arange(steps)
        episode["terminations"] = episode["truncations"] = np.zeros(steps, bool)

    overrides = ["env=gym", "env.id=controllers:Camera", f"env.code={ENVS}", "runtime=docker", *OFFLINE[2:]]
    overrides += ["agent.conv=[[2,16,16]]", "agent.conv_hidden=4", "budget.memory=1GiB", "train.steps=20"]
    overrides += [f"replay.start_from={folder.parent}", "replay.capacity=7000"]
    unbroken = new_run(*overrides).start()
    assert unbroken.wait() == 0, unbroken.output
    assert unbroken.record["plan"]["replay_capacity"] > unbroken.record["plan"]["capacity_in_ram"]

    killed = new_run(*overrides).start()
    assert killed.until(lambda: list(killed.path.glob("replay/frames-*")), every_s=0.02), killed.output
    killed.job("trainer").kill()
    assert killed.wait() == 0, killed.output
    assert killed.record["restarts"] == 1
    assert killed.record["exact"]
    assert killed.result == unbroken.result

    with h5py.File(api.export(killed.path, format="minari").path / "data/main_data.hdf5") as file:
        assert file["episode_0/rewards"][:].tolist() == list(range(steps))
        assert file["episode_0/observations"][-2:, 0, 0, 0].tolist() == [7, 9]
