"""Many envs are stepped as one batch, which gives what each would alone."""

import sys
from contextlib import closing

import awkward
import numpy as np
import pytest

from harness.config.compose import compose
from harness.envs.episode_pool import EpisodePool
from harness.envs.host import EnvHost
from harness.envs.outcomes import Outcomes
from harness.envs.transport.clients import RunnerClient, RunnerDied, call
from harness.errors import EnvFault, Refused
from harness.util import trees
from tests.inprocess import RecordingLink, Start

SCRIPT = ["agent=script", "agent.path=mine.py", "train.steps=1000000"]
FRUGAL = ["env=gym", "env.id=awkward:Frugal", "env.info_keys=[left,odd]", "env.frame_stack=2"]
MASKED = ["env=gym", "env.id=games:Strict", "env.action_mask=true"]


def lines_outside_the_env(work):
    """Counts the lines of all Python code that `work` runs outside the env, whoever wrote it."""
    count = 0
    depth = 0  # of calls into the env

    def trace(frame, event, _):
        nonlocal count, depth
        if frame.f_code.co_filename != awkward.__file__:
            if depth == 0:
                count += 1
        elif event == "call":
            depth += 1
        elif event == "return":
            depth -= 1
        return trace
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("is_script", [False, True])
def test_no_python_runs_for_each_env_but_the_env(tmp_path, is_script):
    def lines(envs):
        overrides = [*(SCRIPT if is_script else ["agent=ppo"]), *FRUGAL, "+env.kwargs.length=99"]
        run = Start(tmp_path / str(envs), *overrides, f"train.envs={envs}").run
        collector = run.collector()
        actions = np.zeros((envs, 2))
        step = run.envs().step if is_script else lambda given: collector.step(collector.checked(given), {})
        run.replay()
        next(run.steps())
        collector.pool.prepare()
        return [lines_outside_the_env(lambda: step(actions)) for _ in range(48)][16:]

    few = lines(8)
    many = lines(64)
    assert min(few) == min(lines(2))
    assert min(many) == min(few)
    assert max(many) - max(few) < 8 * 8 * 20  # A step that writes pictures goes to at most eight lanes.


@pytest.mark.parametrize(
    "env",
    [
        FRUGAL,
        ["env=pendulum"],
        ["env=gym", "env.id=awkward:Growing"],
        ["env=gym", "env.id=awkward:Reporting", "env.info_keys=[array,tensor,pair,won]"],
        ["env=gym", "env.id=FrozenLake-v1"],
        [*MASKED, "env.kwargs={source:info,does:one}"],
        [*MASKED, "env.kwargs={source:observation,does:mixed}"],
        [*MASKED, "env.kwargs={source:method,does:mixed,grouped:true}"],
    ],
    ids=lambda env: env[:2][-1],
)
def test_a_batch_gives_what_each_env_would_alone(env):
    together, alone = (EnvHost(compose([*env, "train.envs=3"])) for _ in range(2))
    slots = np.arange(3)
    rng = np.random.default_rng(0)
    ended = np.ones(3, bool)
    for step in range(30):
        for host in (together, alone):
            for slot in np.flatnonzero(ended).tolist():
                host.describe(slot)
                host.reset(slot, 3 * step + slot, None)
        actions = together._envs[0].spec.actions.draw(3, rng)
        batch = together.step_many(slots, actions)
        each = list(map(alone.step, slots, actions))
        np.testing.assert_equal(batch._replace(numbers={}), Outcomes.of(each)._replace(numbers={}))
        assert batch.infos() == [outcome.info or {} for outcome in each]
        assert batch.digests([1, 2, 3]) == [outcome.digest(1 + row) for row, outcome in enumerate(each)]
        ended = batch.terminated | batch.truncated


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("shapes:FourValues", "Return five"),
        ("shapes:FourValues env.kwargs.max_episode_steps=5", "Return five"),
        ("shapes:Returning env.kwargs.reward=null", "the reward is None"),
        ("awkward:Buggy env.kwargs={share:1,at:1,how:bad_value}", r"observation\[0\] is nan"),
    ],
)
def test_a_fault_in_a_batch_is_named_as_in_one_env(env, message):
    host = EnvHost(compose(["env=gym", *f"env.id={env}".split(), "train.envs=2"]))
    for slot in range(2):
        host.describe(slot)
        host.reset(slot, 200 * slot, None)
    with pytest.raises(EnvFault, match=message):
        host.step_many(np.arange(2), np.zeros(2, int))


@pytest.mark.parametrize(("flaw", "message"), [("short", "must have"), ("empty", "nothing to choose")])
def test_a_bad_mask_in_a_batch_is_named_as_in_one_env(flaw, message):
    host = EnvHost(compose([*MASKED, "train.envs=2"]))
    for slot in range(2):
        host.describe(slot)
        host.reset(slot, slot, None)
    host._envs[1].env.flaw = flaw
    with pytest.raises(EnvFault, match=message):
        host.step_many(np.arange(2), np.zeros(2, int))


def test_an_env_whose_data_runs_out_fails_and_is_not_stepped_again():
    host = EnvHost(compose(["env=cartpole", "train.envs=2"]))
    rest = iter(())
    for slot in range(2):
        host.describe(slot)
        host.reset(slot, slot, None)
    host._envs[1].env.step = lambda _: next(rest)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        host.step_many(np.arange(2), np.zeros(2, int))


def test_runners_that_are_sent_their_actions_ahead_give_the_steps_of_one_process(tmp_path):
    # Whether a global is seen to change depends on which envs share a process.
    overrides = ["agent=ppo", *FRUGAL, "env.ignore_state=[WORLD]"]
    here = Start(tmp_path / "a", *overrides, "train.envs=4")
    there = Start(tmp_path / "b", *overrides)
    config = compose([*overrides, "train.envs=2", "train.runners=2"])
    runners = [RunnerClient(config, there.link) for _ in range(2)]
    alone = here.run.collector().pool
    rng = np.random.default_rng(0)
    with closing(EpisodePool(config, runners, there.link)) as pool:
        pool.listener = alone.listener
        for _ in range(30):
            alone.prepare()
            pool.prepare()
            before = trees.copy(pool.save())
            actions = pool.spec.actions.draw(4, rng)
            pool.send(actions)
            assert pool.save() == before
            np.testing.assert_equal(pool.step(actions), alone.step(actions))
        assert pool.save() == alone.save()


def test_a_runner_passes_on_an_error_by_its_kind_and_its_death_is_no_error_of_the_env(tmp_path):
    config = compose(["env=cartpole", "env.wrappers=[no.Such]"])
    with closing(RunnerClient(config, RecordingLink(tmp_path))) as runner:
        with pytest.raises(Refused, match=r"cannot find no\.Such"):
            call(runner, "describe", 0)
        with pytest.raises(RuntimeError) as raised:
            call(runner, "step", 5, 0)
        assert type(raised.value).__name__ == "KeyError"
        runner._child._process.kill()
        with pytest.raises(RunnerDied, match="SIGKILL"):
            call(runner, "describe", 0)


def test_4096_envs_resume_where_they_stood_and_no_more_are_taken(tmp_path):
    many = ["env=cartpole", "train.envs=4096", "checkpoint.every_steps=99999"]

    def collect():
        start = Start(tmp_path, *SCRIPT, *many, f"train.steps={4096 * 9}")
        envs = start.run.envs()
        start.run.replay(capacity=10_000)
        seen, _ = envs.reset()
        for _ in start.run.steps():
            seen, *_ = envs.step(seen[:, 0] > 0)
        return seen, start.run.collector().pool.fingerprint(), start.run.step, start.sent("inexact")

    np.testing.assert_equal(collect(), collect())
    with pytest.raises(Refused, match="at most 4,096"):
        compose(["train.envs=2049", "train.runners=2"])
