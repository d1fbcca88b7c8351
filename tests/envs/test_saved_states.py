"""A long episode comes back from a saved state, and the run is exact whenever it says so."""

import csv
import signal
from pathlib import Path

import numpy as np
import pytest

from harness.envs.simulators.fmu import Fmu
from tests.fmus import build
from tests.inprocess import Start, Trainer
from tests.restarts import restarted, unbroken
from tests.support import ENVS

TD3 = [
    "agent=td3",
    "agent.hidden=[8]",
    "agent.batch_size=8",
    "agent.learning_starts=50",
    "eval.every_steps=0",
]
SHORT_REBUILDS = ["env.max_rebuild_steps=40", "checkpoint.every_steps=45"]
WRAPPERS = (
    "env.wrappers=[gymnasium.wrappers.NormalizeObservation,gymnasium.wrappers.NormalizeReward,"
    "noisy_wrappers.Drifting,{_target_:gymnasium.wrappers.StickyAction,repeat_action_probability:0.3},"
    "{_target_:gymnasium.wrappers.DelayObservation,delay:3},gymnasium.wrappers.RecordEpisodeStatistics]"
)


def plant(folder, flaw=build.COMPLETE, version=2, **built):
    path = build.plant(folder / "plant.fmu", version, **built)
    kwargs = {
        "fmu": path,
        "inputs": "[u]",
        "outputs": "[x]",
        "reward": "cost",
        "episode_seconds": "inf",
        "parameters.flaw": flaw,
        "random_parameters": "{x:[0,1]}",
    }
    return [*TD3, "env=fmu", *(f"env.kwargs.{key}={value}" for key, value in kwargs.items())]


@pytest.mark.parametrize(
    ("version", "more", "step", "how"),
    [
        (2, [], 200, "kill"),
        (2, [], 40, "stop"),  # Both a check and a save are due.
        (3, ["train.envs=2", "env.frame_stack=24"], 172, "stop"),
        (3, [WRAPPERS, "env.kwargs.max_episode_steps=130"], 250, "kill"),
    ],
)
def test_a_restart_and_an_unbroken_run_end_as_one_that_saves_no_state(tmp_path, version, more, step, how):
    overrides = [*plant(tmp_path, version=version), *SHORT_REBUILDS, *more]
    never = unbroken(tmp_path / "never", [*overrides, "env.save_state_every_steps=0"])
    whole = unbroken(tmp_path / "whole", overrides)
    broken = restarted(tmp_path / "broken", overrides, step, how)
    assert whole.result == never.result
    assert broken.result == never.result
    assert broken.sent("inexact") == []
    assert broken.pool.save()["saving"]["problem"] is None


def test_a_restart_plays_only_the_steps_since_the_saved_state(tmp_path, monkeypatch):
    overrides = [*plant(tmp_path), "env.save_state_every_steps=50", "env.max_rebuild_steps=200"]
    Trainer(tmp_path / "run", *overrides, "train.steps=280").train()
    steps = []
    step = Fmu.step
    monkeypatch.setattr(Fmu, "step", lambda env, action: steps.append(action) or step(env, action))
    Trainer(tmp_path / "run", *overrides, "train.steps=281").train()
    assert len(steps) == 30 + 1


@pytest.mark.parametrize(
    ("built", "more", "why"),
    [
        ({"flaw": build.LACKS_LAG}, [], "that state is incomplete"),
        ({"flaw": build.LOAD_FAILS}, [], "loading its saved state failed with FmuFailed"),
        ({"can_save": False}, [], "this Fmu cannot save its state"),
        ({}, ["env.wrappers=[noisy_wrappers.Locked]"], "Locked.held is too large to save, or holds more"),
    ],
)
def test_a_state_that_does_not_serve_leaves_the_episode_as_it_is_and_rebuilt_from_its_seed(
    tmp_path, built, more, why
):
    overrides = [*plant(tmp_path, **built), *more, "env.save_state_every_steps=20"]
    never = unbroken(tmp_path / "never", [*overrides, "env.save_state_every_steps=0"])
    broken = restarted(tmp_path / "broken", overrides, 200)
    assert broken.result == never.result
    assert broken.sent("inexact") == []
    too_long = restarted(tmp_path / "too_long", [*overrides, "env.max_rebuild_steps=100"], 200)
    assert why in too_long.sent("inexact")[0]["reason"]


@pytest.mark.parametrize("end", ["env.max_rebuild_steps=110", "env.kwargs.episode_seconds=45"])
def test_a_timer_of_several_intervals_that_a_state_lacks_is_found_before_any_is_used(tmp_path, end):
    overrides = [*plant(tmp_path, build.LACKS_COUNT), end]
    never = unbroken(tmp_path / "never", [*overrides, "env.save_state_every_steps=0"])
    whole = unbroken(tmp_path / "whole", [*overrides, "env.save_state_every_steps=10"])
    assert whole.result == never.result
    assert "that state is incomplete" in whole.pool.save()["saving"]["problem"]


def test_what_a_state_lacks_and_no_check_shows_is_lost_alike_with_and_without_a_restart(tmp_path):
    overrides = [*plant(tmp_path, build.LACKS_COUNT), *SHORT_REBUILDS]
    whole = unbroken(tmp_path / "whole", overrides)
    broken = restarted(tmp_path / "broken", overrides, 135)
    assert broken.pool.save()["episodes"][0]["base"] is not None
    assert broken.result == whole.result


def test_a_scripts_calls_before_and_after_the_saved_state_are_repeated(tmp_path):
    overrides = [*plant(tmp_path), *SHORT_REBUILDS]

    def play(pool, steps):
        for step in steps:
            pool.prepare()
            if step in (5, 60, 85):
                pool.call_envs([0], "set", "_max_episode_steps", [step])
            pool.step(np.float32([[np.sin(step)]]))

    first = Start(tmp_path / "first", *overrides)
    pool = first.run.collector().pool
    play(pool, range(90))
    saved = pool.save()
    second = Start(tmp_path / "second", *overrides)
    again = second.run.collector().pool
    again.load(saved)
    assert again.call_envs([0], "get", "_max_episode_steps") == [85]
    play(pool, range(90, 130))
    play(again, range(90, 130))
    assert again.call_envs([0], "get", "_max_episode_steps") == [85]
    assert again.fingerprint() == pool.fingerprint()


def test_a_checked_episode_is_recorded_with_each_step_once(tmp_path):
    overrides = [*plant(tmp_path), *SHORT_REBUILDS, "env.kwargs.episode_seconds=50", "train.steps=100"]
    trainer = Trainer(tmp_path / "run", *overrides, "record.every_episodes=1", "record.disk=1MiB").train()
    with np.load(trainer.folder.recordings / "100-0.npz") as recording:
        rewards = recording["reward"]
    (episode,) = csv.DictReader(trainer.folder.episodes.open())
    assert len(rewards) == 100
    assert rewards.sum() == pytest.approx(float(episode["return"]), rel=1e-4)


def supervised(folder, *more, **built):
    overrides = [*plant(folder, **built), "budget=small", "runtime=local", "env.max_rebuild_steps=200"]
    return [*overrides, "train.steps=3500", "checkpoint.every_steps=500", *more]


def kill(run, role, after_step):
    assert run.until(
        lambda: [each for each in run.events("checkpoint") if each["step"] >= after_step], every_s=0.01
    )
    job = run.until(lambda: run.job(role))
    scratch = Path(job.cmdline()[-1])
    job.send_signal(signal.SIGKILL)
    return scratch


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_real_kills_in_an_episode_that_is_too_long_to_play_again_change_nothing(tmp_path, new_run):
    once = 'canBeInstantiatedOnlyOncePerProcess="true"'
    overrides = supervised(tmp_path, "env.frame_stack=2", f"env.code={ENVS}", WRAPPERS, abilities=once)
    whole = new_run(*overrides, "train.envs=2").start()
    assert whole.wait() == 0, whole.output
    assert whole.record["config"]["env"]["isolate"] is True

    broken = new_run(*overrides, "train.envs=2", "env.sidecar=true").start()
    scratches = [kill(broken, "sim", 500), kill(broken, "trainer", 1500)]
    assert broken.wait() == 0, broken.output
    assert broken.record["restarts"] >= 1
    assert broken.record["exact"]
    assert broken.result == whole.result
    assert [each for each in scratches if each.exists()] == []


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_an_fmu_that_crashes_at_its_saved_state_is_played_on_without_it(tmp_path, new_run):
    overrides = supervised(tmp_path, "train.steps=600", "env.sidecar=true", flaw=build.LOAD_CRASHES)
    run = new_run(*overrides).start()
    assert run.wait() == 0, run.output
    assert "kept dying when it was given its saved state" in (run.path / "run.log").read_text()
    assert run.record["exact"]
