"""env.vector=true: every way to reset gives only real transitions, and a restart is exact or says why not."""

import csv
import re

import gymnasium
import numpy as np
import pytest

from harness.config.compose import compose
from harness.envs.vector.host import VectorHost
from harness.errors import HarnessError
from tests.inprocess import Start, Trainer
from tests.support import ENVS, QUICK

MODES = ["NextStep", "SameStep", "Disabled"]
SCRIPT = ["agent=script", "agent.path=mine.py"]
PPO = ["agent=ppo", "agent.rollout_steps=96", "agent.epochs=1", "agent.hidden=[16]"]
NORMALIZED = (
    "env.wrappers=[gymnasium.wrappers.vector.NormalizeObservation,gymnasium.wrappers.vector.NormalizeReward]"
)


def own(name, mode="NextStep"):
    return ["env=gym", "env.vector=true", f"env.id=vectors:{name}", f"+env.kwargs.mode={mode}"]


def rows(path):
    return list(csv.DictReader(path.open()))


@pytest.mark.parametrize("mode", MODES)
def test_only_real_transitions_are_stored_and_counted(tmp_path, mode):
    settings = [
        "train.envs=2",
        "train.runners=2",
        "env.frame_stack=2",
        "env.info_keys=[age]",
        "train.steps=240",
    ]
    recorded = ["record.every_episodes=5", "record.disk=10MiB"]
    trainer = Trainer(tmp_path, *QUICK, *own("Counting", mode), *settings, *recorded).train()
    numbers = np.arange(240)
    batch = trainer.parts.replay.read(numbers, 3, 1.0)
    earlier, now = batch.observations["observation"].swapaxes(0, 1)
    later = batch.next_observations["observation"]
    age, length = now.T
    np.testing.assert_equal(earlier, np.maximum(now - [1, 0], 0))
    np.testing.assert_equal(later[:, 1], np.stack([age + batch.n_steps, length], 1))
    np.testing.assert_equal(batch.terminated, (age + batch.n_steps == length) & (length <= 5))
    np.testing.assert_equal(batch.begins_episode, age == 0)
    assert (batch.rewards >= batch.n_steps).all()
    assert (batch.rewards <= 2 * batch.n_steps).all()

    is_real = batch.numbers == numbers
    ends = is_real & (age + 1 == length)
    np.testing.assert_equal(~is_real[4:], ends[:-4] & (mode == "NextStep"))
    episodes = rows(trainer.folder.episodes)
    assert [int(row["length"]) for row in episodes] == length[ends].tolist()
    assert all(1 <= float(row["return"]) / int(row["length"]) <= 2 for row in episodes)
    assert float(rows(trainer.folder.metrics)[0]["info/age"]) == pytest.approx(age[is_real].mean() + 1, 1e-5)
    recordings = [np.load(path) for path in trainer.folder.recordings.glob("*.npz")]
    assert len(recordings) > 3
    for recording in recordings:
        assert recording["observation"][:, 0].tolist() == list(range(int(recording["observation"][0, 1]) + 1))


CASES = {
    "cartpole": [*PPO, "env=cartpole", "env.vector=true"],
    "normalizers": [*PPO, "env=cartpole", "env.vector=true", NORMALIZED],
    "from its first reset": [*QUICK, *own("Counting")],
    **{mode: [*PPO, *own("Saved", mode), "env.max_rebuild_steps=7"] for mode in MODES},
}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_exactly(tmp_path, case):
    common = [*CASES[case], "train.envs=3", "eval.every_steps=150", "eval.episodes=1", "eval.max_steps=20"]
    unbroken = Trainer(tmp_path / "unbroken", *common, "train.steps=330").train()
    for steps in (64 * 3, 330):
        broken = Trainer(tmp_path / "broken", *common, f"train.steps={steps}").train()
    assert broken.result == unbroken.result
    assert broken.sent("inexact") == []
    assert len(unbroken.sent("evaluation")) == 2


@pytest.mark.parametrize(
    ("name", "why"), [("Counting", "gives no state by get_state"), ("HalfSaved", "did not give the same")]
)
def test_one_that_cannot_come_back_is_cut_and_the_run_says_why(tmp_path, name, why):
    for steps in (90, 150):
        trainer = Trainer(
            tmp_path, *QUICK, *own(name), "train.envs=3", "env.max_rebuild_steps=20", f"train.steps={steps}"
        )
        trainer.train()
    assert why in trainer.run.inexact_reasons[0]
    batch = trainer.parts.replay.read(np.arange(150))
    assert (batch.next_observations["observation"] - batch.observations["observation"] == [1, 0]).all()


def test_a_script_gets_cartpoles_that_spend_no_step_on_a_reset(tmp_path):
    run = Start(tmp_path, *SCRIPT, "env=cartpole", "env.vector=true", "train.envs=4", "train.steps=400").run
    envs = run.envs()
    theirs = gymnasium.make("CartPole-v1").unwrapped
    ends = 0
    seen, _ = envs.reset()
    for _ in run.steps():
        before = seen
        actions = envs.action_space.sample()
        seen, rewards, terminated, _, info = envs.step(actions)
        for env in range(4):
            theirs.state = before[env].astype(float)
            theirs.steps_beyond_terminated = None
            expected, reward, is_over, *_ = theirs.step(actions[env])
            assert rewards[env] == reward
            assert terminated[env] == is_over
            assert (info["final_obs"] if is_over else seen)[env] == pytest.approx(expected, abs=1e-5)
        assert (np.abs(seen[terminated]) <= 0.05).all()
        ends += terminated.sum()
    assert ends > 8


def test_an_evaluation_can_film_the_envs_own_drawing():
    host = VectorHost(compose(["env=cartpole", "env.vector=true", "train.envs=4"]))
    assert host.open_camera(4) == 50
    host.reset(4, 0, None)
    assert host.render(4).shape == (400, 600, 3)


def test_atari_has_the_spaces_of_its_preset_and_resumes_exactly(tmp_path):
    game = ["env=atari", "env.id=ale_py:ALE/Breakout-v5"]

    def play(folder, steps):
        start = Start(folder, *SCRIPT, *game, "env.vector=true", "train.envs=2", f"train.steps={steps}")
        envs = start.run.envs()
        seen, _ = envs.reset()
        for _ in start.run.steps():
            seen, *_ = envs.step(envs.action_space.sample())
        return seen, start.run.collector().pool.save(), start.sent("inexact")

    play(tmp_path / "broken", 700)
    broken = play(tmp_path / "broken", 720)
    np.testing.assert_equal(broken, play(tmp_path / "unbroken", 720))
    seen, pool, inexact = broken
    assert seen.shape == (2, 4, 84, 84)
    assert pool["begun"] > 2
    assert inexact == []
    assert len({episode["length"] for episode in pool["episodes"]}) == 2


def test_a_lost_sidecar_comes_back_from_its_state(new_run, tmp_path):
    overrides = [*PPO, *own("Saved"), "train.envs=3", "train.steps=6000", "eval.episodes=1"]
    placed = [f"env.code={ENVS}", "runtime=local", "env.sidecar=true", "checkpoint.every_steps=300"]
    run = new_run(*overrides, *placed, "budget.memory=1500MiB").start()
    assert run.until(lambda: run.events("checkpoint")), run.output
    run.keepers("sim")[0].kill()
    assert run.wait() == 0, run.output
    assert run.record["restarts"] == 0
    assert run.record["sim_restarts"] == 1
    assert run.record["exact"]
    assert run.result == Trainer(tmp_path / "alone", *overrides).train().result


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*own("Counting"), "+env.kwargs.flaw=no_mode"], "must say how it resets"),
        ([*own("Counting", "SameStep"), "+env.kwargs.flaw=no_final"], 'in info["final_obs"]'),
        ([*own("Counting", "Disabled"), "+env.kwargs.flaw=no_mask"], "must reset only the envs in"),
        ([*own("Counting", "SameStep"), "+env.kwargs.flaw=wrong_mode"], "names AutoresetMode.NEXT_STEP"),
        ([*own("Counting"), "+env.kwargs.flaw=no_number"], "the reward is nan"),
        ([*own("Counting"), "+env.kwargs.num_envs=2"], "from train.envs"),
        ([*own("Counting"), "env.wrappers=[gymnasium.wrappers.NormalizeReward]"], "are vector wrappers"),
        ([*own("Counting"), "env.isolate=true"], "takes neither env.isolate"),
        ([*own("Counting"), "env.skip_failing_episodes=true"], "nor env.skip_failing_episodes"),
        (["env=pendulum", "env.vector=true"], "registered with a vector_entry_point"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_what_cannot_work_is_refused_with_the_remedy(overrides, message):
    with pytest.raises(HarnessError, match=re.escape(message)):
        host = VectorHost(compose([*overrides, "train.envs=4"]))
        host.describe(0)
        host.reset_all(0, None)
        for _ in range(20):
            host.step_all(np.zeros(4, int), False)


def test_an_env_that_spends_a_step_on_each_reset_is_refused_where_that_would_show(tmp_path):
    with pytest.raises(HarnessError, match="Give it AutoresetMode"):
        Start(tmp_path / "script", *SCRIPT, *own("Counting")).run.envs()
    with pytest.raises(HarnessError, match="must hold 192 steps"):
        Trainer(tmp_path / "short", *PPO, *own("Counting"), "train.envs=96").train()


def test_idle_steps_do_not_crowd_out_the_others_in_a_prioritized_sample(tmp_path):
    run = Start(tmp_path, *QUICK, *own("Counting"), "train.envs=4", "train.steps=200").run
    collector = run.collector()
    replay = run.replay(priorities=(1, 0))
    for _ in run.steps():
        collector.pool.prepare()
        collector.step(np.zeros(4, int), {})
    for _ in range(20):
        batch = replay.sample(100)
        replay.prioritize(batch, np.where(batch.numbers == 0, 1, 1e-4))
    assert (replay.sample(100).numbers == 0).mean() > 0.9
