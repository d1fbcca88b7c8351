"""The trainers that have other processes: runners, and Ray for RLlib's algorithms."""

import csv
import zipfile

import numpy as np
import pytest

from harness import api
from tests.inprocess import Trainer
from tests.support import ENVS, QUICK, harness

PPO = ["agent=ppo", "agent.rollout_steps=200", "agent.epochs=2", "env=cartpole", "train.steps=2400"]


def test_two_runners_open_no_port_and_resume_to_the_result_of_one_process(new_run, tmp_path):
    run = new_run(
        *PPO, "runtime=local", "train.runners=2", "train.envs=2", "checkpoint.every_steps=300"
    ).start()
    assert run.until(lambda: run.events("checkpoint")), run.output
    workers = run.workers()
    runners = [process for process in workers if "harness.envs.transport.serving" in process.cmdline()]
    reached = [each for process in workers for each in process.net_connections("inet")]
    runners[0].kill()
    assert len(runners) == 2
    assert reached == []
    assert run.wait() == 0, run.output
    assert run.record["restarts"] == 1
    assert run.record["exact"] is True
    assert run.result == Trainer(tmp_path / "alone", *PPO, "train.envs=4").train().result


@pytest.mark.slow
def test_each_runner_has_a_sidecar_within_the_budget_and_one_can_be_lost(new_run, tmp_path):
    overrides = [*QUICK, "env=cartpole", "train.steps=3000"]
    run = new_run(
        *overrides, "runtime=local", "train.runners=2", "env.sidecar=true", "checkpoint.every_steps=300"
    ).start()
    assert run.until(lambda: run.events("checkpoint")), run.output
    run.keepers("sim")[1].kill()
    assert run.wait() == 0, run.output
    plan = run.record["plan"]
    assert plan["sim_bytes"] == 2 * 2**28
    assert plan["trainer_bytes"] + plan["sim_bytes"] == 2**32
    assert run.record["restarts"] == 0
    assert run.record["sim_restarts"] == 1
    assert run.result == Trainer(tmp_path / "alone", *overrides, "train.envs=2").train().result


@pytest.mark.docker
@pytest.mark.slow
def test_an_rllib_multi_agent_algorithm_is_capped_restarted_and_says_what_that_loses(new_run):
    settings = "{policies: [left, right], policy_mapping_fn: {_object_: 'own_classes:own_policy'}, "
    # One episode an iteration, which RLlib reports in another shape than several.
    settings += "train_batch_size_per_learner: 7, minibatch_size: 7, min_time_s_per_iteration: 0}"
    rllib = ["agent=rllib", "agent.algorithm=PPO", f"agent.config={settings}", "runtime=docker"]
    run = new_run(
        *rllib, "env=gym", f"env.code={ENVS}", "env.id=own_classes:Pair", "checkpoint.every_steps=1"
    ).start()
    assert run.until(lambda: run.events("checkpoint")), run.output
    run.job("trainer").kill()
    resumed_at = run.until(lambda: run.events("resume"))[0]["step"]
    run.until(lambda: run.record["steps"] > resumed_at)
    assert harness("stop", run.path).returncode == 0
    assert run.wait() == 130
    assert run.record["exact"] is False
    assert run.record["steps"] > resumed_at > 0
    assert run.record["restarts"] == 1
    assert "begins new episodes" in run.output
    assert "pickles" in run.record["inexact_reasons"][0]
    with zipfile.ZipFile(run.path / "ckpt" / str(run.record["steps"]) / "rllib.zip") as archive:
        assert "learner_group/learner/rl_module/right/module_state.pkl" in archive.namelist()
    episodes = list(csv.DictReader((run.path / "episodes.csv").open()))
    assert {(row["return"], row["length"]) for row in episodes} == {("14.0", "7")}
    assert api.verify(run.path).ok
    assert api.evaluate(run.path, ["eval.max_steps=5"], episodes=2).returns == [10, 10]
    assert harness("export", run.path, "--format=rlmodule").returncode == 0
    assert (run.path / "export/latest-rllib/right/module_state.pkl").exists()


@pytest.mark.slow
def test_a_pettingzoo_env_trains_from_its_id_and_another_run_starts_from_it(tmp_path):
    common = [
        "agent=rllib",
        "agent.algorithm=PPO",
        "env=gym",
        "env.id=pettingzoo:classic/rps-v2",
        "runtime=local",
    ]
    common += ["agent.config.train_batch_size_per_learner=200", "train.steps=200", f"run.root={tmp_path}"]
    first = api.train([*common, "agent.lr=0.001"])
    second = api.train([*common, "agent.lr=1e-30", "seed=1", f"train.init_from={first.path}"])
    weights = [api.load_weights(run.path) for run in (first, second)]
    assert all(np.allclose(weights[0][name], array) for name, array in weights[1].items())
    assert api.evaluate(second.path, episodes=2).lengths == [15, 15]
