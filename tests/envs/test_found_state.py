"""State that an env keeps between episodes without get_state is carried, or its loss is named."""

import json
import os
import random

import hidden
import numpy as np
import pytest

from harness import api
from harness.config.compose import compose
from harness.envs.checks import trials
from harness.envs.host import EnvHost
from tests.inprocess import Start, Trainer
from tests.restarts import WAYS, restarted, unbroken
from tests.support import ENVS, QUICK

COMMON = [*QUICK, "env=gym", "checkpoint.every_steps=35", "eval.every_steps=0"]


@pytest.mark.parametrize("case", range(40))
def test_state_in_a_random_place_is_carried_or_named(tmp_path, case):
    rng = random.Random(case)
    counter = list(hidden.COUNTERS)[case % len(hidden.COUNTERS)]
    holders = rng.sample(sorted(hidden.HOLDERS), rng.randrange(4))
    place = f"counter: '{counter}', holders: {json.dumps(holders)}"
    if rng.random() < 0.3:
        env = ["env.id=score_envs:Sign", f"env.wrappers=[{{_target_: 'hidden:HiddenInWrapper', {place}}}]"]
    else:
        env = ["env.id=hidden:Hidden", f"env.kwargs={{{place}, counts_in_reset: {rng.random() < 0.5}}}"]
    overrides = [*COMMON, *env]
    how = WAYS[case % 3]
    broken = restarted(tmp_path / "broken", overrides, rng.randrange(40, 200), how)
    if hidden.COUNTERS[counter].is_carried and all(hidden.HOLDERS[each].is_carried for each in holders):
        assert broken.run.inexact_reasons == []
        assert broken.result == unbroken(tmp_path / "unbroken", overrides).result
    else:
        assert ".secret " in broken.run.inexact_reasons[0]


CARRIED = {
    "a count": ["env.id=score_envs:Counting", "train.envs=1"],
    "a flag that reset reads": ["env.id=hidden:Promoted", "train.envs=3"],
    "beside a simulator": ["env.id=hidden:Connected"],
    "two names for one object": ["env.id=hidden:Aliased"],
    "a process for each env": ["env.id=hidden:Promoted", "env.isolate=true"],
    "a vector wrapper": [
        "env.id=CartPole-v1",
        "env.vector=true",
        "env.wrappers=[hidden:CountingVectorWrapper]",
    ],
}


@pytest.mark.parametrize("step", [6, 120, 153])
@pytest.mark.parametrize("case", CARRIED)
def test_it_resumes_exactly_and_evaluation_changes_nothing(tmp_path, case, step):
    overrides = [*COMMON, *CARRIED[case]]
    broken = restarted(tmp_path / "broken", [*overrides, "eval.every_steps=100", "eval.episodes=1"], step)
    assert broken.run.inexact_reasons == []
    assert broken.result[:2] == unbroken(tmp_path / "unbroken", overrides).result[:2]


def test_a_count_that_first_matters_long_after_a_restart_is_kept(tmp_path):
    overrides = [*COMMON, "env.id=score_envs:Counting", "checkpoint.every_steps=5000"]
    whole = Trainer(tmp_path / "unbroken", *overrides, "train.steps=1600").train()
    Trainer(tmp_path / "broken", *overrides, "train.steps=505").train()
    broken = Trainer(tmp_path / "broken", *overrides, "train.steps=1600").train()
    assert broken.result == whole.result
    assert broken.run.inexact_reasons == []


def test_found_state_that_names_a_class_by_its_former_module_is_restored():
    wrapper = "env.wrappers=[rewards:Bonus]"  # With it, the stub is no preset, and is searched.
    config = compose(["env=carla_stub", wrapper])
    old = EnvHost(config)
    old.describe(0)
    old.reset(0, 1, None)
    old.reset(0, 2, None)
    found = old.end_episode(0)["$found"]
    assert b"harness.envs.simulators.driving.road:Road" in found

    new = EnvHost(config)
    new.describe(0)
    assert new.restore_found(0, found.replace(b"envs.simulators.driving", b"envs.driving")) == []
    assert new._envs[0].env.unwrapped._car == old._envs[0].env.unwrapped._car


@pytest.mark.parametrize(
    ("env", "name"),
    [("OnClass", "hidden.OnClass.episodes"), ("InGlobal", "hidden.counts"), ("LateNoise", "LateNoise.noise")],
)
def test_state_that_no_restart_can_keep_is_named_unless_the_user_vouches_for_it(tmp_path, env, name):
    overrides = [*COMMON, f"env.id=hidden:{env}"]
    assert name in restarted(tmp_path / "named", overrides, 100).run.inexact_reasons[0]
    ignored = f"env.ignore_state=[{name.rpartition('.')[2]}]"
    assert restarted(tmp_path / "ignored", [*overrides, ignored], 100).run.inexact_reasons == []


def test_a_run_that_is_never_restarted_loses_nothing(tmp_path):
    assert unbroken(tmp_path, [*COMMON, "env.id=hidden:OnClass"]).run.inexact_reasons == []


def test_shared_counters_that_change_no_episode_are_no_loss(tmp_path):
    overrides = [*COMMON, "env.id=troubled:Troubled-v0"]
    broken = restarted(tmp_path, overrides, 100)
    assert broken.run.inexact_reasons == []
    assert broken.pool.save()["harmless"] == ["troubled:held", "troubled:steps_taken"]


@pytest.mark.parametrize(("env", "repeats"), [("hidden:Promoted", True), ("awkward:OwnNoise", False)])
def test_the_probe_tells_state_that_is_carried_from_randomness_with_no_seed(tmp_path, env, repeats):
    pool = Trainer(tmp_path, *COMMON, f"env.id={env}").pool
    assert (trials.repeats_itself(pool) is not None) == repeats


def test_evaluation_has_the_level_that_training_has_reached(tmp_path):
    trainer = Trainer(tmp_path, *COMMON, "env.id=hidden:Promoted", "train.steps=100").train()
    for _ in range(2):
        trainer.pool.call_evaluation_env("describe")
        trainer.pool.call_evaluation_env("reset", 1, trainer.pool.lasting_state())
        assert int(trainer.pool.call_evaluation_env("step", np.array(0)).score) in (10, 11)


def test_evaluation_has_the_level_that_a_vector_env_has_reached(tmp_path):
    overrides = ["env.id=hidden:LevelsInVector", "env.vector=true", "train.envs=3", "train.steps=300"]
    trainer = Trainer(tmp_path, *COMMON, *overrides).train()
    assert trainer.parts.evaluator.play(1, 100)[0] == -10


def test_a_vector_env_that_cannot_be_one_env_is_evaluated(tmp_path):
    overrides = ["env.id=hidden:at_least_two", "env.vector=true", "train.envs=3", "train.steps=30"]
    trainer = Trainer(tmp_path, *COMMON, *overrides).train()
    assert trainer.parts.evaluator.play(1, 100)[1] == 10


@pytest.mark.parametrize("env", ["score_envs:Masked", "Taxi-v3"])
def test_an_env_with_a_mask_gets_no_forbidden_action_by_default(tmp_path, env):
    task = [*COMMON, f"env.id={env}", f"env.code={ENVS}", "env.wrappers=[hidden:Policed]", "train.steps=300"]
    result = api.train([*task, "runtime=local", "budget=small", f"run.root={tmp_path}"])
    assert result.state == "done", result.message
    assert result.record.config["env"]["action_mask"] is True


def test_an_env_that_exists_only_once_trains_without_evaluation_and_is_evaluated_afterwards(tmp_path):
    task = [*QUICK, "env=gym", "env.id=hidden:FixedPort", f"env.kwargs.name={tmp_path.name}{os.getpid()}"]
    task += [f"env.code={ENVS}", "eval.every_steps=50", "train.steps=100", "runtime=local", "budget=small"]
    result = api.train([*task, f"run.root={tmp_path}"])
    assert result.state == "done", result.message
    assert "eval" not in (result.path / "events.jsonl").read_text()
    assert not result.record.config["env"]["isolate"]
    assert api.evaluate(result.path, episodes=2).lengths == [10, 10]


def test_a_call_that_changed_a_simulator_holds_after_each_restart(tmp_path):
    def script(steps):
        run = Start(tmp_path, "agent=script", "agent.path=x.py", *tunable, f"train.steps={steps}").run
        envs = run.envs()
        envs.call("set_gain", 2)
        rewards = []
        for step in run.steps():
            if step == 14:
                envs.call("set_gain", 5)
            rewards.append(envs.step(np.zeros(1, int))[1].item())
        return rewards, envs.call("gain")

    tunable = ["env=gym", "env.id=hidden:Tunable"]
    assert script(12) == ([2] * 12, (2,))
    assert script(17) == ([2, 2, 5, 5, 5], (5,))
    assert script(25) == ([5] * 8, (5,))
    assert script(27) == ([5] * 2, (5,))
