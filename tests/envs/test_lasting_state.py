"""State outside an episode: in wrappers, in a constructor's chance, or in a simulator that copies share."""

import csv

import numpy as np
import pytest

from harness import api
from harness.config.compose import compose
from harness.envs.lasting.carrier import Carrier
from harness.envs.making import make
from harness.storage import policies
from tests.inprocess import Trainer
from tests.support import ENVS, QUICK

NORMALIZERS = "env.wrappers=[gymnasium.wrappers.NormalizeObservation,gymnasium.wrappers.NormalizeReward]"
EVALUATED = ["eval.every_steps=150", "eval.episodes=2", "eval.max_steps=30"]
CASES = {
    "an env's and its wrapper's": ["env.id=awkward:Growing", "env.wrappers=[awkward:Tally]"],
    "normalizers": ["env.id=CartPole-v1", NORMALIZERS, "train.envs=2"],
    "a random map": ["env.id=FrozenLake-v1", "+env.kwargs.map_name=null"],
}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_exactly(tmp_path, case):
    common = [*QUICK, "env=gym", *CASES[case], *EVALUATED]
    unbroken = Trainer(tmp_path / "unbroken", *common, "train.steps=500").train()
    for steps in (130, 332, 500):
        broken = Trainer(tmp_path / "broken", *common, f"train.steps={steps}").train()
    assert broken.result == unbroken.result
    assert broken.sent("inexact") == []


def test_a_random_map_follows_the_seed_and_a_generator_that_is_kept_stays_each_copys_own(tmp_path):
    maps = []
    for seed in (1, 2):
        pool = Trainer(tmp_path / str(seed), "env=gym", *CASES["a random map"], f"seed={seed}").pool
        pool.call_first("describe")
        maps.append(pool._clients[0].host._envs[0].env.unwrapped.desc.tobytes())
    config = compose(["env=gym", "env.id=awkward:OwnNoise"]).env
    assert maps[0] != maps[1]
    assert make(config).noise.random() != make(config).noise.random()


def test_the_state_that_format_1_kept_goes_to_the_outermost_layer():
    env = make(compose(["env=gym", *CASES["an env's and its wrapper's"]]).env)
    Carrier(env).set({"resets": 7})
    assert env.resets == 7
    assert env.unwrapped.episodes == 0


def test_evaluation_and_a_stored_policy_have_the_normalizers_of_training(tmp_path):
    trainer = Trainer(
        tmp_path, *QUICK, "env=gym", *CASES["normalizers"], *EVALUATED, "train.steps=300"
    ).train()
    learned = policies.latest(trainer.folder).statistics
    assert learned["1.obs_rms.count"] > 100
    assert policies.best(trainer.folder).statistics.keys() == learned.keys()
    trainer.parts.evaluator.play(1, 1)
    in_evaluation = trainer.pool.call_evaluation_env("describe")["carry"]["$statistics"]
    assert in_evaluation["1.obs_rms.count"] == pytest.approx(learned["1.obs_rms.count"])


@pytest.mark.slow
def test_envs_that_share_a_simulator_get_a_process_each(tmp_path):
    common = [*QUICK, "env=gym", "train.envs=2", "train.steps=400"]
    honest = Trainer(tmp_path / "honest", *common, "env.id=awkward:CartPoleEnv").train()
    overrides = [*common, *EVALUATED, "env.id=awkward:OneWorld", f"env.code={ENVS}", "runtime=local"]
    run = api.train([*overrides, f"run.root={tmp_path}", "budget.memory=1500MiB", "env.sidecar=true"])
    assert run.record.config["env"]["isolate"]
    assert run.record.exact
    assert run.record.weights_sha256 == honest.result[0]


def test_info_keys_take_arrays_and_tensors_and_a_key_without_a_number_is_pointed_out(tmp_path):
    overrides = ["env=gym", "env.id=awkward:Reporting", "env.info_keys=[array,tensor,won,pair,wonn]"]
    trainer = Trainer(tmp_path, *overrides, "train.steps=50").train()
    (row,) = csv.DictReader(trainer.folder.metrics.open())
    assert [row[f"info/{key}"] for key in ("array", "tensor", "won")] == ["2", "3", "1"]
    pair, mistyped = trainer.pool.call_first("describe")["doubts"]
    assert f"{np.zeros(2)!r} and not one number" in pair
    assert "Did you mean won?" in mistyped
