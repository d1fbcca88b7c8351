"""ExternalEnv: a simulator that owns the loop."""

import math
import random
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import gymnasium
import psutil
import pytest
from looping import Failing, Hut, Sorter, Tank

from harness.envs import EpisodeCutShort, ExternalEnv
from harness.errors import EnvFault
from tests import restarts
from tests.inprocess import Trainer
from tests.support import ENVS, QUICK

TANK = [*QUICK, "env=gym", "env.id=looping:Tank", "env.kwargs.max_episode_steps=7"]


class Scripted(ExternalEnv):
    observation_space = gymnasium.spaces.Discrete(10)
    action_space = gymnasium.spaces.Discrete(10)

    def __init__(self, script):
        self.script = script

    def simulate(self, seed):
        return self.script(self, seed)


def loops():
    return {thread for thread in threading.enumerate() if thread.name == "simulate"}


@pytest.fixture
def no_thread_left():
    before = loops()
    yield
    assert loops() == before


def test_importing_the_package_does_not_import_gymnasium():
    program = "import sys, harness.envs; sys.exit('gymnasium' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_each_exchange_is_a_step_and_the_first_reward_is_dropped(no_thread_left):
    def script(env, seed):
        first = env.exchange(seed, None, env.reset_options)
        second = env.exchange(first, 1.0, {"n": 1})
        return second, 2.0

    env = Scripted(script)
    assert env.reset(seed=3, options={"level": 2}) == (3, {"level": 2})
    assert env.step(4) == (4, 1.0, False, False, {"n": 1})
    assert env.step(5) == (5, 2.0, True, False, {})
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_five_values_tell_truncated_from_terminated():
    env = Scripted(lambda env, _: (env.exchange(0, 0), 1.0, False, True, {"n": 1}))
    env.reset()
    assert env.step(7) == (7, 1.0, False, True, {"n": 1})


def test_a_reset_without_a_seed_follows_from_the_last_seed():
    def seeds():
        env = Scripted(lambda env, seed: env.exchange(seed, 0))
        given = [env.reset(seed=1)[0], env.reset()[0], env.reset()[0]]
        env.close()
        return given

    assert seeds() == seeds()
    assert len(set(seeds())) == 3


@pytest.mark.parametrize("returned", [None, (1,), (1, 0.0, False, False, {})])
def test_a_wrong_return_value_is_named(returned):
    env = Scripted(lambda env, _: [env.exchange(0, 0), returned][1])
    env.reset()
    with pytest.raises(EnvFault, match=r"Return the last \(observation, reward\)"):
        env.step(0)


def test_an_episode_without_an_exchange_is_refused():
    with pytest.raises(EnvFault, match="before it called exchange"):
        Scripted(lambda env, _: (0, 0.0)).reset()


def test_a_reset_and_a_close_unwind_the_loop_past_its_own_handlers(no_thread_left):
    ends = []

    def script(env, seed):
        try:
            while True:
                try:
                    env.exchange(0, 0)
                except Exception:
                    ends.append("caught")
        except EpisodeCutShort:
            ends.append(seed)
            raise

    env = Scripted(script)
    env.reset(seed=1)
    env.reset(seed=2)
    env.step(0)
    env.close()
    env.close()
    assert ends == [1, 2]


def test_a_loop_that_ends_does_not_move_the_next_episodes_streams():
    env = Tank()
    env.reset(seed=0)
    before = random.getstate()
    env.close()
    assert env.drift != 0
    assert random.getstate() == before


@pytest.mark.parametrize("steps", [0, 2])
def test_a_c_loop_that_swallows_the_exception_runs_out_quietly(steps, capfd, no_thread_left):
    env = Sorter()
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        observation, *_ = env.step(1)
    env.close()
    assert env.has_returned
    assert observation == [steps + 1]
    assert capfd.readouterr().err == ""


def test_an_endless_c_loop_is_ended_by_stop_simulation(no_thread_left):
    class Stoppable(Sorter):
        def stop_simulation(self):
            self.rounds = 0

    env = Stoppable(rounds=math.inf)
    env.reset(seed=0)
    env.close()
    assert env.has_returned


def test_an_endless_c_loop_that_cannot_be_stopped_fails_with_the_remedy():
    env = Sorter(rounds=math.inf)
    env.stop_timeout_s = 0.05
    env.reset(seed=0)
    with pytest.raises(EnvFault, match="override stop_simulation"):
        env.close()


def test_an_error_that_a_c_loop_swallows_still_fails_the_step(no_thread_left):
    env = Sorter(bug_at=2)
    env.reset(seed=0)
    with pytest.raises(KeyError, match="a bug in the callback") as caught:
        env.step(0)
    assert traceback.extract_tb(caught.tb)[-1].name == "compare"


@pytest.mark.parametrize(("way", "words"), [("raise", "diverged"), ("sys_exit", r"called sys\.exit\(0\)")])
def test_a_failure_has_the_users_traceback_and_the_env_can_be_reset(way, words, no_thread_left):
    env = Tank()
    env.advance = lambda: getattr(Failing, f"fail_by_{way}")(env)
    env.reset(seed=0)
    with pytest.raises(Exception, match=words) as caught:
        env.step(0)
    assert traceback.extract_tb(caught.tb)[-1].name == f"fail_by_{way}"
    env.reset(seed=0)
    env.close()


def test_an_error_in_the_loops_cleanup_is_not_lost(no_thread_left):
    def script(env, seed):
        try:
            env.exchange(0, 0)
        finally:
            raise OSError("no licence to give back")

    env = Scripted(script)
    env.reset()
    with pytest.raises(OSError, match="no licence"):
        env.close()


def test_a_temporary_folder_lasts_as_long_as_its_episode():
    env = Scripted(lambda env, _: env.exchange(0, 0, {"folder": env.temporary_folder()}))
    _, info = env.reset()
    (info["folder"] / "output").touch()
    env.close()
    assert not info["folder"].exists()


def test_the_real_energyplus_is_stopped_from_its_own_callback(no_thread_left):
    env = Hut()
    first, _ = env.reset(seed=0)
    env.step(1)
    again, _ = env.reset(seed=0)
    env.close()
    assert again == first
    assert env.timesteps == 1
    assert env.exit_code == 0


@pytest.mark.parametrize("envs", [1, 3])
def test_a_restart_is_exact_though_the_loop_changes_the_env_as_it_ends(tmp_path, envs):
    overrides = [*TANK, f"train.envs={envs}", "eval.every_steps=90", "eval.episodes=2", "eval.max_steps=3"]
    overrides += ["checkpoint.every_steps=60", "env.info_keys=[step]"]
    whole = restarts.unbroken(tmp_path / "whole", overrides)
    broken = restarts.restarted(tmp_path / "broken", overrides, 150, "kill")
    assert broken.result == whole.result
    assert broken.sent("inexact") == []


def test_evaluation_changes_no_weight_and_a_closed_pool_has_no_thread(tmp_path, no_thread_left):
    plain = restarts.unbroken(tmp_path / "plain", [*TANK, "eval.every_steps=0"])
    evaluated = restarts.unbroken(tmp_path / "evaluated", [*TANK, "eval.every_steps=50", "eval.episodes=2"])
    plain.pool.close()
    evaluated.pool.close()
    assert evaluated.result[:2] == plain.result[:2]


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("place", ["env.sidecar=true", "env.sidecar=false", "train.runners=2"])
def test_every_kind_of_failure_is_survived_exactly_and_leaves_nothing(new_run, tmp_path, place):
    notes = tmp_path / "notes"
    notes.mkdir()
    overrides = [*TANK, "env.id=looping:Failing", f"env.code={ENVS}", f"env.kwargs.notes={notes}", place]
    overrides += ["runtime=local", "budget.memory=2GiB", "train.steps=900", "checkpoint.every_steps=50"]
    overrides += ["env.timeout_s=5", "eval.every_steps=0", "train.retries=6"]
    run = new_run(*overrides, "env.kwargs.fails=true").start()
    run.until(lambda: run.record)
    (notes / "armed").touch()
    assert run.wait() == 0, run.output

    assert all((notes / way).exists() for way in Failing.WAYS)
    assert run.record["exact"], run.record["inexact_reasons"]
    log = (run.path / "run.log").read_text()
    for way in ("raise", "sys_exit", "segfault", "hang"):
        assert f"in fail_by_{way}" in log
    listening = {each.laddr.port for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}
    for line in (notes / "held").read_text().splitlines():
        pid, port, file = line.split()
        assert int(port) not in listening
        assert not psutil.pid_exists(int(pid))
        assert not Path(file).exists()
    assert run.workers() == []

    whole = Trainer(tmp_path / "whole", *overrides, "env.kwargs.fails=false", "env.sidecar=false")
    assert whole.train().result[:2] == run.result[:2]
    whole.pool.close()
