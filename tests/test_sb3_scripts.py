"""Scripts as Stable-Baselines3's users write them. Each is run whole, and then again from a checkpoint."""

import csv
import runpy
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from harness import job, sb3
from harness.errors import Refused
from harness.storage.checkpoints import Checkpoints, weights_sha256
from tests.inprocess import Start
from tests.support import ENVS


def small():
    """Returns a small model's options. They are new each time, since it writes into its policy_kwargs."""
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


REACH = ["env=gym", "env.id=score_envs:Reach"]
COMMON = ["agent=script", "agent.path=x.py", "train.envs=2", "train.log_every_steps=32", "train.steps=256"]
COMMON += ["checkpoint.every_steps=32", "checkpoint.keep=99"]


def ppo(envs=None, policy="MlpPolicy", **options):
    return PPO(policy, envs or sb3.envs(), n_steps=16, batch_size=32, n_epochs=1, **small(), **options)


def weights_in(path):
    policy = load_from_zip_file(path)[1]["policy"]
    return weights_sha256({name: tensor.numpy() for name, tensor in policy.items()})


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a script's function in the run's work folder, from the newest checkpoint up to `back_to`."""

    def run(script, *overrides, back_to=None):
        if back_to is not None:
            checkpoints = Checkpoints(run.last.folder)
            for step in checkpoints.steps():
                if step > back_to:
                    shutil.rmtree(checkpoints.path(step))
        started = Start(tmp_path, *COMMON, *(overrides or ["env=cartpole"]))
        run.last = started
        started.folder.work.mkdir(exist_ok=True)
        monkeypatch.chdir(started.folder.work)
        monkeypatch.setattr(job, "current", lambda: started.run)
        try:
            started.returned = script()
            started.run.close()
        finally:
            started.run.close_envs()
        started.seen = (started.run.step, started.returned, started.result)
        return started

    return run


def assert_exact(start, script, *overrides, steps=(160, 96)):
    """Runs the script whole, and again from each of `steps`. Returns the unbroken run."""
    whole = start(script, *overrides)
    assert whole.run.inexact_reasons == []
    for step in steps:
        again = start(script, *overrides, back_to=step)
        assert again.sent("restored")[0]["step"] == step
        assert again.run.inexact_reasons == []
        assert again.seen == whole.seen
    return whole


def column(started, name):
    with started.folder.metrics.open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


@pytest.mark.parametrize("copies_infos", [False, True])
def test_hindsight_resumes_exactly_and_logs_its_success_rate(start, copies_infos):
    def script():
        model = SAC(
            "MultiInputPolicy",
            sb3.envs(),
            replay_buffer_class=HerReplayBuffer,
            replay_buffer_kwargs={"copy_info_dict": copies_infos},
            buffer_size=120,
            learning_starts=64,
            batch_size=8,
            train_freq=4,
            **small(),
        )
        sb3.learn(model)
        return [info.get("is_success") for info in model.replay_buffer.infos.ravel()]

    whole = assert_exact(start, script, *REACH, steps=[224])
    assert column(whole, "rollout/success_rate")
    assert (None not in whole.returned) == copies_infos


class Widening(BaseCallback):
    """A curriculum, with state of its own."""

    def _on_training_start(self):
        self.generator = np.random.default_rng(0)
        self.radii = []

    def _on_step(self):
        if self.n_calls % 11 == 0:
            (radius,) = self.training_env.get_attr("radius", indices=1)
            self.radii.append(radius + self.generator.random() / 9)
            self.training_env.env_method("set_radius", radius=self.radii[-1])
            self.model.ent_coef += 0.01
            self.logger.record("curriculum/radius", self.radii[-1])
        return True


@pytest.mark.parametrize("place", ["train.runners=0", "train.runners=1"])
def test_calls_of_the_envs_outlive_a_restart(start, place):
    def script():
        envs = sb3.envs()
        envs.set_attr("radius", envs.get_attr("radius")[0] / 2)
        first = envs.get_attr("radius")
        callback = Widening()
        sb3.learn(ppo(envs, "MultiInputPolicy"), callback=callback)
        return first, callback.radii, envs.get_attr("radius")

    whole = assert_exact(start, script, *REACH, place, steps=[96])
    first, radii, last = whole.returned
    assert first == [0.15, 0.15]
    assert last == [radii[-1]] * 2
    assert column(whole, "curriculum/radius")[-1] == pytest.approx(radii[-1], abs=0.1)


def test_the_envs_say_what_they_have(start):
    def script():
        envs = sb3.envs()
        assert envs.has_attr("gravity")
        assert envs.has_attr("reset")
        assert not envs.has_attr("radius")
        assert envs.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [True, True]
        assert envs.env_is_wrapped(gymnasium.wrappers.ClipAction) == [False, False]
        with pytest.raises(AttributeError, match="radius"):
            envs.get_attr("radius")
        sb3.learn(ppo(envs), 32)

    start(script)


def test_gymnasiums_calls_reach_the_runs_envs(start):
    def script():
        run = job.current()
        envs = run.envs()
        first, second = envs.get_attr("radius")
        envs.set_attr("radius", [2 * first, 4 * second])
        envs.reset()
        for step in run.steps():
            envs.step(np.full((2, 2), 0.1))
            if step == 40:
                envs.call("set_radius", envs.get_attr("radius")[1] / 2)
        run.define_weights(dict)
        return envs.get_attr("radius")

    assert assert_exact(start, script, *REACH, steps=[96, 32]).returned == (0.6, 0.6)


@pytest.mark.parametrize("name", ["CartPole-v1", "ALE/Pong-v5"])
def test_an_evaluation_and_its_files_are_those_of_an_unbroken_run(start, name):
    """No seed is given to its env, which is in plain Python or a simulator."""
    is_atari = name.startswith("ALE")
    arguments = {"max_episode_steps": 70, "obs_type": "ram"} if is_atari else {}
    overrides = ["env=gym", f"env.id=ale_py:{name}", "env.kwargs.obs_type=ram"] if is_atari else []

    def script():
        own = make_vec_env(lambda: gymnasium.make(f"ale_py:{name}" if is_atari else name, **arguments))
        own._reset_seeds()
        own = VecNormalize(own, training=False, norm_reward=False)
        files = {"log_path": ".", "best_model_save_path": "."}
        evaluation = EvalCallback(own, eval_freq=24, n_eval_episodes=2, deterministic=False, **files)
        saving = CheckpointCallback(40, ".", save_vecnormalize=True)
        sb3.learn(ppo(VecNormalize(sb3.envs())), callback=[evaluation, saving])
        models = {path.name: weights_in(path) for path in Path().glob("*.zip")}
        return (
            models,
            {key: each.tolist() for key, each in np.load("evaluations.npz").items()},
            own.old_obs.tolist(),
        )

    whole = assert_exact(start, script, *overrides, steps=[96])
    models, evaluations, _ = whole.returned
    assert len(models) == 4
    assert evaluations["timesteps"] == [48, 96, 144, 192, 240]
    assert column(whole, "eval/mean_reward") == pytest.approx(np.mean(evaluations["results"], axis=1))


def test_a_reward_threshold_stops_where_an_unbroken_run_does(start):
    def script():
        source = (ENVS / "sb3_stop.py").read_text()
        Path("stop.py").write_text(source.replace('log_path="."', 'log_path=".", best_model_save_path="."'))
        runpy.run_path("stop.py")
        return np.load("evaluations.npz")["results"].tolist(), weights_in("best_model.zip")

    overrides = ["env=cartpole", "train.steps=1536", "checkpoint.every_steps=256"]
    whole = assert_exact(start, script, *overrides, steps=[512])
    assert 512 < whole.run.step < 1536
    assert whole.run.end_reason == "A callback ended it."


def test_a_number_of_steps_is_obeyed(start):
    whole = assert_exact(start, lambda: sb3.learn(ppo(), 128).num_timesteps, steps=[96])
    assert whole.returned == 128
    assert whole.run.step == 128


@pytest.mark.parametrize("resets", [False, True])
def test_the_code_between_calls_does_the_same_after_a_restart(start, resets):
    def script():
        envs = VecNormalize(sb3.envs())
        own = make_vec_env("CartPole-v1", seed=1)
        model = ppo(envs, learning_rate=lambda left: 0.01 * left)
        tracked = {"stages": []}
        scores = []
        job.current().track(tracked=tracked)
        while len(tracked["stages"]) < 3:
            sb3.learn(model, 64, reset_num_timesteps=resets, log_interval=2)
            scores.append(evaluate_policy(model, own, 2, deterministic=False))
            envs.set_attr("gravity", envs.get_attr("gravity")[0] + 1)
            tracked["stages"].append(model.num_timesteps)
            model.logger.record("stage", len(scores))
            model.save(f"stage-{len(scores)}")
        return (
            scores,
            tracked,
            [weights_in(f"stage-{stage}") for stage in (1, 2, 3)],
            envs.get_attr("gravity"),
        )

    whole = assert_exact(start, script, steps=[160, 128, 96, 64, 32])
    assert whole.returned[1]["stages"] == ([64, 64, 64] if resets else [64, 128, 192])
    assert whole.returned[3] == [12.8, 12.8]
    assert column(whole, "stage") == [1, 2, 3]


def test_a_saved_buffer_is_not_overwritten_and_a_loaded_model_goes_on(start):
    def script():
        envs = sb3.envs()
        model = DQN("MlpPolicy", envs, learning_starts=16, batch_size=8, buffer_size=300, **small())
        sb3.learn(model, 64)
        model.save("first")
        model.save_replay_buffer("buffer")
        model = DQN.load("first", envs)
        model.load_replay_buffer("buffer")
        sb3.learn(model, reset_num_timesteps=False)
        return load_from_pkl("buffer").pos, model.replay_buffer.pos

    assert assert_exact(start, script, steps=[160, 64]).returned == (32, 128)


def test_a_call_follows_one_that_a_callback_stopped(start):
    def script():
        model = sb3.learn(ppo(), callback=lambda variables, _: variables["self"].num_timesteps < 70)
        return sb3.learn(model, reset_num_timesteps=False).num_timesteps

    whole = assert_exact(start, script, steps=[70])
    assert whole.returned == 262
    assert whole.run.end_reason is None


@pytest.mark.parametrize("steps", [None, 64])
def test_a_done_run_that_gets_more_steps_ends_as_a_longer_one(start, steps):
    def script():
        model = ppo(use_sde=True)
        for _ in range(4):
            sb3.learn(model, steps, reset_num_timesteps=False)

    expected = start(script, "env=pendulum").result[0]
    assert start(script, "env=pendulum", "train.steps=96", back_to=32).run.step == 96
    assert start(script, "env=pendulum").result[0] == expected


def test_the_files_of_a_monitor_and_a_logger_keep_their_rows(start):
    def script():
        model = ppo(VecMonitor(sb3.envs(), "training"))
        model.set_logger(configure(".", ["csv"]))
        own = Monitor(gymnasium.make("CartPole-v1"), "evaluation")
        sb3.learn(model, callback=EvalCallback(own, eval_freq=24, n_eval_episodes=1))
        names = ["training.monitor.csv", "evaluation.monitor.csv", "progress.csv"]
        return [len(Path(name).read_text().splitlines()) for name in names]

    assert min(assert_exact(start, script, steps=[160]).returned) > 5


class Recording(BaseCallback):
    def _on_step(self):
        self.logger.record("own/tensor", torch.tensor(2.0))
        self.logger.record("own/text", "left")
        self.logger.record_mean("own/mean", self.n_calls % 2)
        self.logger.record("return", -1)
        return True


def test_every_number_that_is_logged_has_a_column(start):
    whole = start(lambda: sb3.learn(ppo(), 64, Recording()).num_timesteps)
    assert column(whole, "own/tensor") == [2, 2]
    assert column(whole, "own/mean") == [0.5, 0.5]
    assert column(whole, "sb3/return") == [-1, -1]
    assert column(whole, "rollout/ep_len_mean")
    assert "time/fps" not in whole.folder.metrics.read_text()


class Holding(BaseCallback):
    def _on_step(self):
        self.numbers = getattr(self, "numbers", (number for number in range(99)))
        self.model.lr_schedule = lambda _: 0.001
        return True


def test_what_a_restart_loses_is_named(start):
    reasons = " ".join(start(lambda: sb3.learn(ppo(), 64, Holding()).num_timesteps).run.inexact_reasons)
    assert "Holding.numbers" in reasons
    assert "PPO.lr_schedule" in reasons


def test_a_damaged_file_of_an_earlier_call_is_named(start):
    def script():
        sb3.learn(sb3.learn(ppo(), 32), 64)

    whole = start(script)
    (whole.folder.work / ".sb3" / "0.safetensors").write_bytes(b"damaged")
    again = start(script, back_to=64)
    assert ".sb3 is damaged" in again.run.inexact_reasons[0]
    assert again.result == whole.result


@pytest.mark.parametrize(
    ("script", "remedy"),
    [
        (lambda: sb3.learn(ppo(), callback=EvalCallback(sb3.envs())), "an env of its own"),
        (lambda: evaluate_policy(sb3.learn(ppo(), 32), sb3.envs()), "an env of your own"),
        (lambda: sb3.learn(ppo(), "many"), "a number of steps"),
        (lambda: sb3.envs().set_options({"low": 0}), "env.reset_options"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(start, script, remedy):
    with pytest.raises(Refused, match=remedy):
        start(script)
