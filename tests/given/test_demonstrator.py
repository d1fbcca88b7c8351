"""train.demonstrator, in the test's own process."""

import csv
import sys

import numpy as np
import pytest

from harness.config.compose import compose
from harness.errors import Refused
from tests.given.runs import HEATER, OFFLINE, PANEL, everything, export
from tests.inprocess import Trainer
from tests.restarts import restarted, unbroken

RAMP = 10 + 2.5 * np.arange(7)
STOP_ON_TRAINING = "{_target_: harness.rl.StopAtReturn, target: 1, on: training}"


def playing(name, steps=70):
    return [f"train.demonstrator=controllers:{name}", f"train.demonstrator_steps={steps}"]


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("ramp", []),
        ("Integrator", ["train.envs=3", "env.frame_stack=2"]),
        ("Integrator", ["train.overlap=true", "agent=sac"]),
    ],
)
def test_it_plays_the_first_steps_in_the_envs_own_units(tmp_path, name, more):
    trainer = Trainer(tmp_path, *HEATER, *playing(name, 42), *more, "train.steps=60").train()
    batch = everything(trainer)
    times = batch.observations["observation"][:, -1, 0].astype(int)
    powers = batch.next_observations["observation"][:, -1, 1]
    assert powers[:42] == pytest.approx(RAMP[times[:42]])
    assert batch.actions[:42, 0] == pytest.approx((RAMP[times[:42]] - 20) / 10)
    assert powers[42] != pytest.approx(RAMP[times[42]])


def test_no_episode_in_which_it_played_counts_as_the_agents(tmp_path):
    stop = "callbacks=[{_target_: harness.rl.StopAtReturn, target: -135, on: training, episodes: 1}]"
    own = ["agent=custom", "agent.target=given_agents:Plain", "env.info_keys=[power]", stop]
    overrides = [*HEATER[:2], *own, *playing("ramp", 17), "train.steps=35", "train.log_every_steps=7"]
    trainer = Trainer(tmp_path, *overrides).train()
    episodes = rows(trainer.folder.episodes)
    assert [(row["step"], row["return"]) for row in episodes] == [("28", "-140.0"), ("35", "-140.0")]
    metrics = rows(trainer.folder.metrics)
    assert [row["return"] for row in metrics] == ["", "", "", "-140", "-140"]
    assert [row["demonstrator/return"] for row in metrics] == ["-122.5", "-122.5", "", "", ""]
    assert [row["info/power"] for row in metrics] == ["", "", "20", "20", "20"]
    assert trainer.run.end_reason is None


@pytest.mark.parametrize(
    ("name", "how"),
    [("Learner", "kill"), ("tuned", "stop"), ("Integrator", "more steps"), ("counting", "kill")],
)
def test_a_controller_with_state_resumes_exactly(tmp_path, monkeypatch, name, how):
    def forget_module(*_):
        monkeypatch.delitem(sys.modules, "controllers", raising=False)
        return make(*_)

    make = Trainer
    monkeypatch.setattr("tests.restarts.Trainer", forget_module)
    overrides = [*HEATER, *playing(name, 200), "train.envs=2", "checkpoint.every_steps=50"]
    overrides += ["agent.imitation=0.3", "agent.update_every_steps=10"]
    again = restarted(tmp_path / "again", overrides, 130, how)
    assert again.run.is_resumed
    assert again.run.inexact_reasons == []
    assert again.result == unbroken(tmp_path / "unbroken", overrides).result


def test_a_vector_envs_idle_steps_neither_blur_the_handover_nor_reach_a_dataset(tmp_path):
    overrides = ["env=cartpole", "env.vector=true", "agent.hidden=[4]", "train.envs=2", "train.runners=2"]
    trainer = Trainer(tmp_path / "run", *overrides, *playing("to_the_right", 100), "train.steps=400").train()
    ended = [each for each in export(trainer, tmp_path / "out") if each.terminations[-1]]
    own = [len(each) for each in ended if not each.actions.all()]
    reported = rows(trainer.folder.episodes)
    assert 0 < len(reported) <= len(own)
    assert len(ended) - len(reported) == 4 * 3  # Each env begins three episodes in its first 25 steps.
    assert all(abs(each.observations[0]).max() <= 0.05 for each in ended)


def test_it_sees_nested_observations_and_the_mask(tmp_path):
    trainer = Trainer(tmp_path, *PANEL, *playing("last_allowed"), "train.steps=7").train()
    assert everything(trainer).rewards.tolist() == [1, 1, 0, 1, 1, 0, 1]


def test_a_number_past_its_bounds_is_stored_as_the_env_got_it(tmp_path):
    trainer = Trainer(tmp_path, *HEATER, *playing("too_hot"), "train.steps=5").train()
    assert everything(trainer).actions.ravel().tolist() == [1] * 5
    assert rows(trainer.folder.metrics)[0]["demonstrator/clipped"] == "1"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([*HEATER, *playing("not_a_number")], r"returned nan: an action is \[nan\]"),
        ([*HEATER, *playing("two_numbers")], r"returned \[20, 20\]: the env takes Box\(10"),
        ([*HEATER, *playing("absent")], "cannot find controllers:absent"),
        ([*HEATER, *playing("LENGTH")], "cannot be called with one argument"),
        ([*PANEL, *playing("lowest")], "the mask forbids it"),
        (
            [*PANEL, *playing("ramp"), "env.wrappers=[gymnasium.wrappers.FlattenObservation]"],
            "env.units=wrapped",
        ),
        (
            [*HEATER, *playing("ramp"), "env.wrappers=[gymnasium.wrappers.NormalizeObservation]"],
            "agent.normalize_observations",
        ),
        ([*HEATER[:2], "agent=custom", "agent.target=given_agents:WithColumns", *playing("ramp")], "columns"),
    ],
)
def test_what_cannot_be_played_is_refused(tmp_path, overrides, words):
    with pytest.raises(Refused, match=words):
        Trainer(tmp_path, *overrides, "train.steps=5").train()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["agent=ppo", "train.demonstrator=a:b"], "only from its own actions"),
        (["agent=ppo", "replay.start_from=a"], "only from its own actions"),
        (["agent=script", "agent.path=a.py", "train.demonstrator=a:b"], "takes no train.demonstrator"),
        (["agent=rllib", "agent.algorithm=SAC", "train.demonstrator=a:b"], "takes no train.demonstrator"),
        (["agent=rllib", "agent.algorithm=SAC", "replay.start_from=a"], "takes no replay.start_from"),
        (["agent=td3", "train.demonstrator_steps=5"], "would do nothing"),
        (["agent=td3", "agent.imitation=1"], "would do nothing"),
        (
            [*OFFLINE, "replay.start_from=a", f"callbacks=[{STOP_ON_TRAINING}]"],
            "on=training would do nothing",
        ),
        (["agent=td3", "train.offline=true"], "needs replay.start_from"),
        (["agent=td3", "train.offline=true", "replay.start_from=a", "train.envs=2"], "plays no training"),
        (["agent=td3", "train.offline=true", "replay.start_from=a", "agent.learning_starts=5"], "do nothing"),
    ],
)
def test_a_setting_that_would_not_be_obeyed_is_refused(overrides, words):
    with pytest.raises(Refused, match=words):
        compose(["env=pendulum", *overrides])
