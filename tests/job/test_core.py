"""A user's own loop on the job, in the test's own process."""

import csv
import random
import shutil

import gymnasium
import numpy as np
import pytest
import torch

from harness.errors import Diverged, Refused
from harness.job import Column
from harness.storage.checkpoints import Checkpoints
from harness.storage.tables import Table
from tests.inprocess import Start

SCRIPT = ["agent=script", "agent.path=x.py", "train.log_every_steps=20"]
OWN = [*SCRIPT, "env=gym"]


def rows(start):
    return list(csv.DictReader(start.folder.metrics.open()))


def draws_on_everything(start):
    run = start.run
    envs = run.envs()
    replay = run.replay({"draw": Column()}, priorities=(0.6, 0.4))
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(net.parameters())
    run.track(net=net, optimizer=optimizer)
    run.log(at_the_start=1)
    seen, _ = envs.reset(seed=run.seed)
    for step in run.steps():
        noise = random.gauss() + np.random.normal() + torch.randn(()).item()
        replay.attach(draw=np.full(envs.num_envs, noise))
        if step % 90 == 0:
            seen, _ = envs.reset()
        seen, *_ = envs.step(np.where(seen[:, 0] + noise > 0, 1, envs.action_space.sample()))
        batch = replay.sample(4, 2, 0.9)
        targets = torch.tensor(batch.rewards + batch.columns["draw"])
        errors = net(torch.tensor(batch.observations))[:, 0] - targets
        replay.prioritize(batch, errors)
        optimizer.zero_grad()
        errors.square().mean().backward()
        optimizer.step()
        run.log(noise=noise)
        if step > 150:
            run.log({"late, with a comma": step})
    run.log(at_the_end=1)
    run.close()
    return start


def test_a_loop_that_is_restarted_again_and_again_ends_as_an_unbroken_one(tmp_path):
    common = [*OWN, "env.id=shapes:GlobalRandom", "train.envs=3", "replay.capacity=100"]
    unbroken = draws_on_everything(Start(tmp_path / "a", *common, "train.steps=300"))
    for steps in (37, 170, 200, 300):
        broken = Start(tmp_path / "b", *common, f"train.steps={steps}", "checkpoint.every_steps=45")
        draws_on_everything(broken)
        if steps == 170:  # As if killed, back to before a column was added.
            shutil.rmtree(Checkpoints(broken.folder).path(broken.run.step))
    assert broken.result == unbroken.result
    assert broken.sent("inexact", "corrupt") == []
    table = rows(broken)
    assert list(table[0]) == ["step", "return", "at_the_start", "noise", "late, with a comma", "at_the_end"]
    for row in table[:-1]:
        assert bool(row["late, with a comma"]) == (int(row["step"]) > 153)
    for step in Checkpoints(broken.folder).steps():
        state = Checkpoints(broken.folder).read(step)["tables"]["metrics.csv"]
        assert Table(broken.folder, broken.folder.metrics).damaged_copies(state) == []


def test_an_env_that_draws_on_the_global_streams_leaves_the_scripts_own_alone(tmp_path):
    found = []
    for env in ("Sign", "GlobalRandom"):
        run = Start(tmp_path / env, *OWN, f"env.id=shapes:{env}", "train.steps=50").run
        envs = run.envs()
        envs.reset()
        drawn = []
        for _ in run.steps():
            envs.step([0])
            drawn.append((random.random(), np.random.random()))
        found.append(drawn)
    assert found[0] == found[1]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(
    ("sees", "does"),
    [
        ("nested", "discrete"),
        ("discrete", "matrix"),
        ("multi_discrete", "multi_discrete"),
        ("grey", "multi_binary"),
    ],
)
def test_the_envs_and_the_replay_use_the_envs_own_spaces(tmp_path, sees, does, depth):
    spaced = ["env.id=shapes:Spaced", f"env.kwargs={{sees: {sees}, does: {does}}}", "env.info_keys=[left]"]
    run = Start(tmp_path, *OWN, *spaced, "train.envs=2", f"env.frame_stack={depth}", "train.steps=40").run
    envs = run.envs()
    replay = run.replay()
    seen, _ = envs.reset()
    for _ in run.steps():
        before = seen
        actions = envs.action_space.sample()
        seen, rewards, terminated, _, info = envs.step(actions)
        assert seen in envs.observation_space
        batch = replay.latest(2)
        np.testing.assert_equal(batch.observations, before)
        np.testing.assert_equal(batch.actions, actions)
        assert batch.rewards == pytest.approx(rewards)
    assert terminated.all()
    assert info["left"].tolist() == [0, 0]
    assert info["final_info"]["episode"]["l"].tolist() == [20, 20]
    last = list(gymnasium.vector.utils.iterate(envs.observation_space, batch.next_observations))
    np.testing.assert_equal(list(info["final_obs"]), last)


def test_the_envs_play_as_gymnasiums_own_would(tmp_path):
    start = Start(tmp_path, *SCRIPT, "env=pendulum", "train.steps=200")
    envs = start.run.envs()
    theirs = gymnasium.make("Pendulum-v1")
    envs.reset()
    theirs.reset(seed=start.run.collector().pool.save()["episodes"][0]["seed"])
    for _ in start.run.steps():
        actions = envs.action_space.sample()
        seen, rewards, _, truncated, info = envs.step(actions)
        their_observation, their_reward, _, their_truncated, _ = theirs.step(actions[0])
        np.testing.assert_equal(info.get("final_obs", seen)[0], their_observation)
        assert rewards[0] == their_reward
        assert truncated[0] == their_truncated


def test_with_no_envs_a_step_is_a_turn_or_what_the_script_says(tmp_path):
    assert list(Start(tmp_path / "a", *SCRIPT, "train.steps=3").run.steps()) == [0, 1, 2]
    run = Start(tmp_path / "b", *SCRIPT, "train.steps=25").run
    steps = []
    for step in run.steps():
        steps.append(step)
        run.advance(10)
    assert steps == [0, 10, 20]


def test_a_finished_run_stays_finished_with_its_last_weights(tmp_path):
    def train(start):
        weight = torch.zeros(1, requires_grad=True)
        start.run.track(weight=weight)
        for step in start.run.steps():
            weight.data += 1
            start.run.advance(int(step < 5))
            if weight > 8:
                start.run.finish("Enough.")
        return weight.item()

    for _ in range(2):
        start = Start(tmp_path, *SCRIPT, "checkpoint.every_steps=5")
        assert train(start) == 9
        assert start.run.step == 5
        assert start.run.end_reason == "Enough."


def test_a_tracked_variable_that_is_given_a_new_object_is_refused(tmp_path):
    run = Start(tmp_path, *SCRIPT, "train.steps=2").run
    table = np.zeros(2)
    run.track(table=table)
    with pytest.raises(Refused, match="The variable table is no longer the object that was tracked"):
        for _ in run.steps():
            table = table + 1


def test_a_mask_of_infinities_is_saved_and_a_weight_that_diverges_is_not(tmp_path):
    run = Start(tmp_path, *SCRIPT, "checkpoint.every_steps=2").run
    net = torch.nn.Linear(1, 1)
    net.register_buffer("mask", torch.tensor([0, -np.inf]))
    run.track(net=net)
    with pytest.raises(Diverged, match=r"At step 4 the weight net\.bias is not finite"):
        for step in run.steps():
            if step == 3:
                net.bias.data += np.nan
    assert sorted(Checkpoints(run.folder).read(2)["weights"]) == ["net.bias", "net.mask", "net.weight"]


def test_state_too_large_for_the_manifest_is_saved_all_the_same(tmp_path):
    for turns in (1, 2):
        run = Start(tmp_path, *SCRIPT, f"train.steps={turns}").run
        notes = []
        run.track(notes=notes)
        for _ in run.steps():
            notes.append("x" * 2**24)
    assert list(map(len, notes)) == [2**24] * 2


def test_a_checkpoint_has_the_keys_of_the_parts_that_the_job_uses(tmp_path):
    def stored_keys(run):
        for _ in run.steps():
            run.advance(1)
        return set(Checkpoints(run.folder).read(1)) - {"files"}

    tracked = {"tracked", "found", "weights", "unbounded", "convolves", "gradients"}
    status = {"step", "total_steps", "end_reason", "inexact_reasons"}
    always = tracked | status | {"streams", "tables", "results", "recent_return"}
    assert stored_keys(Start(tmp_path / "plain", *SCRIPT, "train.steps=1").run) == always

    run = Start(tmp_path / "rl", *SCRIPT, "env=cartpole", "train.steps=1").run
    run.replay()
    run.envs().reset()
    assert stored_keys(run) == always | {"envs", "statistics", "replay", "sampler"}


def in_a_turn(action):
    def act(run):
        envs = run.envs()
        for _ in run.steps():
            action(run, envs)

    return act


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: run.envs().step([0]), r"belongs inside `for step in run.steps"),
        (lambda run: run.advance(1), r"run.advance\(\) belongs inside"),
        (lambda run: run.envs().reset(seed=5), "no options or other seed"),
        (lambda run: run.replay().sample(1), "The replay is empty"),
        (lambda run: run.settings["width"], r"agent\.settings\.width=\.\.\."),
        (lambda run: run.settings.declare({"rates": 1}), "no setting rate.*Did you mean rates"),
        (lambda run: run.settings.declare({"rate": True}), "must be true or false"),
        (lambda run: run.log(step=1), "first column's name"),
        (lambda run: run.log({"=cmd()": 1}), "formula"),
        (lambda run: run.log(loss=np.zeros(2)), "loss cannot be logged.*not one number"),
        (lambda run: run.log({f"n{n}": 0 for n in range(1001)}), "may have 1,000 names"),
        (in_a_turn(lambda run, _: run.track(late={})), r"before run\.steps"),
        (in_a_turn(lambda _, envs: envs.step([0, 0])), r"shape \(2,\), and must have \(1,\)"),
        (in_a_turn(lambda _, envs: envs.step([-1])), r"actions are \[-1\], and the env takes Discrete\(2\)"),
        (in_a_turn(lambda _, envs: envs.step([0.5])), r"actions are \[0.5\]"),
    ],
)
def test_misuse_is_refused_with_its_cause(tmp_path, misuse, message):
    with pytest.raises(Refused, match=message):
        misuse(Start(tmp_path, *SCRIPT, "env=cartpole", "agent.settings.rate=3").run)
