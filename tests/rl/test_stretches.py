"""Stretches, acting in kernels, kept batches and held rollouts give what single steps of a batch give."""

import math

import numpy as np
import pytest

from harness.agents import ppo
from harness.agents.base import BuiltIn
from harness.agents.off_policy import OffPolicy
from harness.envs import stretches
from harness.errors import EnvFault
from harness.job import core
from harness.job.collector import Collector
from harness.job.trail import Trail
from harness.kernels import draws
from harness.util import trees
from tests.inprocess import Trainer

RUN = ["train.steps=330", "train.log_every_steps=70", "checkpoint.every_steps=110", "agent.hidden=[8]"]
PPO = ["agent=ppo", "agent.rollout_steps=100", "agent.batch_size=32", "agent.epochs=2"]
DQN = ["agent=dqn", "agent.learning_starts=41", "agent.update_every_steps=7", "agent.target_every_steps=30"]
SAC = ["agent=sac", "agent.learning_starts=250", "agent.update_every_steps=3", "agent.batch_size=8"]
PLAIN_DRAWS = ["agent.n_step=1", "agent.prioritized=false", "agent.normalize_observations=false"]
CARTPOLE = ["env=cartpole"]
BUGGY = ["env=gym", "env.id=awkward:Buggy"]


def own(name, *more):
    return ["env=gym", f"env.id={name}", *more]


def take_the_plain_way(monkeypatch):
    monkeypatch.setattr(Collector, "for_lone_steps", lambda _: None)
    monkeypatch.setattr(BuiltIn, "_make_acting_program", lambda *_: None)
    monkeypatch.setattr(OffPolicy, "_takes_values_as_stored", lambda *_: False)
    monkeypatch.setattr(ppo, "MOST_HELD_BYTES", 0)
    monkeypatch.setattr(core, "QUIET_S", 0)


def all_that_it_left(trainer):
    """The run's result, its envs' state, and every byte of its replay and its snapshots."""
    files = [*trainer.folder.replay.iterdir(), *trainer.folder.path.glob("snapshots/*")]
    checkpoints = [message["step"] for message in trainer.sent("checkpoint")]
    pool = trees.copy(trainer.pool.save())
    return trainer.result, pool, checkpoints, {path.name: path.read_bytes() for path in files}


@pytest.fixture
def lengths(monkeypatch):
    """The length of each stretch. No clock cuts one short."""
    found = []
    play = stretches.play

    def counted(env, streams, stretch):
        try:
            return play(env, streams, stretch)
        finally:
            found.append(len(stretch.seen))

    monkeypatch.setattr(stretches, "play", counted)
    monkeypatch.setattr(core, "QUIET_S", 1000)
    monkeypatch.setattr(Trail, "next_mark_s", math.inf)
    return found


@pytest.mark.parametrize(
    ("overrides", "has_stretches"),
    [
        (
            [*PPO, *CARTPOLE, "eval.every_steps=90", "eval.episodes=1", "checkpoint.snapshot_every_steps=45"],
            True,
        ),
        ([*PPO, "env=pendulum", "env.clip_reward=true", "agent.normalize_advantages=minibatch"], True),
        ([*PPO, *own("shapes:GlobalRandom")], True),
        ([*PPO, *own("FrozenLake-v1")], True),
        ([*PPO, *own("shapes:Spaced", "+env.kwargs.does=multi_discrete")], True),
        ([*PPO, *BUGGY, "env.skip_failing_episodes=true", "+env.kwargs.how=bad_value"], True),
        ([*PPO, *own("awkward:Growing", "env.save_state_every_steps=4")], True),
        ([*PPO, *own("awkward:Growing", "env.isolate=true")], True),
        ([*PPO, *own("games:Strict", "env.action_mask=true")], False),
        ([*PPO, *CARTPOLE, "train.envs=3", "env.frame_stack=2"], False),
        ([*DQN, *CARTPOLE, "agent.normalize_observations=true", "agent.normalize_rewards=true"], True),
        (
            [
                *DQN,
                *CARTPOLE,
                "env.max_rebuild_steps=5",
                "callbacks=[{_target_:harness.rl.StopAtReturn,target:1,on:training,episodes:9}]",
            ],
            True,
        ),
        ([*DQN, *CARTPOLE, "env.frame_stack=3", "env.wrappers=[awkward.Tally]"], False),
        ([*DQN, *own("shapes:Spaced", "env.info_keys=[left]")], False),
        ([*DQN, *CARTPOLE, *PLAIN_DRAWS], True),
        ([*SAC, *own("shapes:Steer"), *PLAIN_DRAWS], True),
    ],
    ids=lambda each: " ".join(each[:1] + each[4:])[:60] if isinstance(each, list) else "",
)
def test_a_run_leaves_what_single_steps_would(tmp_path, monkeypatch, lengths, overrides, has_stretches):
    quick = Trainer(tmp_path / "quick", *overrides, *RUN).train()
    assert (max(lengths, default=0) > 2) == has_stretches
    take_the_plain_way(monkeypatch)
    plain = Trainer(tmp_path / "plain", *overrides, *RUN).train()
    np.testing.assert_equal(all_that_it_left(quick), all_that_it_left(plain))


def test_a_bad_value_inside_a_stretch_is_named_and_saved_at_its_step(tmp_path, monkeypatch, lengths):
    def fail(name):
        trainer = Trainer(tmp_path / name, *PPO, *BUGGY, "+env.kwargs.how=bad_value", *RUN)
        with pytest.raises(EnvFault, match=r"observation\[0\] is nan"):
            trainer.train()
        return all_that_it_left(trainer), trainer.parts._chosen

    quick = fail("quick")
    assert lengths[-1] > 0
    take_the_plain_way(monkeypatch)
    np.testing.assert_equal(quick, fail("plain"))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (own("shapes:FourValues"), "Return five"),
        (own("shapes:Returning", "+env.kwargs.reward=null"), "the reward is None"),
        (own("shapes:Returning", "+env.kwargs.reward=1e39"), "the reward is 1e"),
        (own("shapes:Returning", "+env.kwargs.observation=[1,2]"), "has the shape"),
    ],
)
def test_a_stretch_checks_each_step(tmp_path, lengths, env, message):
    with pytest.raises(EnvFault, match=message):
        Trainer(tmp_path, *PPO, *env, *RUN).train()
    assert lengths == [0]


def test_an_agent_that_observes_is_given_every_step(tmp_path, monkeypatch):
    observed = []
    monkeypatch.setattr(
        ppo.Ppo, "after_transition", lambda _, transition: observed.append(transition), raising=False
    )
    Trainer(tmp_path, *PPO, *CARTPOLE, *RUN).train()
    assert len(observed) == 330


@pytest.mark.parametrize("high", [8, 50_000, 2**32, 2**40])
def test_integers_are_drawn_as_numpy_draws_them(high):
    ours = np.random.default_rng(0)
    theirs = np.random.default_rng(0)
    for size in (0, 1, 33, 256):
        np.testing.assert_array_equal(draws.integers(ours, 7, high, size), theirs.integers(7, high, size))
    assert ours.bit_generator.state == theirs.bit_generator.state
