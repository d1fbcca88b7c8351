"""The plan is not under the real peak, and a cached probe is not taken where it could be."""

import pytest

from benchmarks.accuracy import brief_run, with_restart
from harness.config.compose import compose
from harness.host.plan import arithmetic, footprint
from harness.host.runtimes.local import LocalRuntime
from harness.util.units import GIB, MIB
from tests.host.plan.test_arithmetic import footprint as measured


def test_a_large_network_stays_under_its_plan_through_evaluations_and_a_restart(new_run):
    run = new_run(*brief_run("dqn", "cartpole", 2500), "runtime=local", "budget.memory=2GiB").start()
    record = with_restart(run).record
    assert (run.path / "best.safetensors").stat().st_size > 40 * MIB
    assert 0.85 < record["peak_bytes"] / record["plan"]["predicted_peak_bytes"] <= 1


def test_the_actions_of_long_episodes_are_counted():
    config = compose(["env=cartpole", "train.envs=1000", "train.steps=1e9"])

    def predicted(time_limit):
        return arithmetic.compute(config, measured(16, time_limit=time_limit), 8 * GIB).predicted_peak_bytes

    assert predicted(500) - predicted(0) == 1000 * 500 * 8 * arithmetic.COPIES_OF_ACTIONS
    assert predicted(None) == predicted(config.env.max_rebuild_steps)


def test_other_data_and_another_capacity_for_own_code_are_probed_again(tmp_path):
    def key(*overrides):
        config = compose(["agent=custom", "agent.target=mine:Mine", f"env.data={tmp_path}", *overrides])
        return footprint._key(config, LocalRuntime(), {})

    first = key()
    assert key("seed=3") == first
    assert key("agent.max_capacity=2000") != first
    (tmp_path / "prices.csv").write_text("1,2\n")
    assert key() != first


@pytest.mark.slow
@pytest.mark.docker
def test_rllibs_buffer_of_a_million_slots_stays_under_its_plan_through_several_saves(new_run):
    dqn = ["agent=rllib", "agent.algorithm=DQN", "env=cartpole", "runtime=docker", "replay.capacity=1000000"]
    run = new_run(*dqn, "train.steps=1200", "checkpoint.every_steps=300").start()
    assert run.wait() == 0, run.output
    assert 0.85 < run.record["peak_bytes"] / run.record["plan"]["predicted_peak_bytes"] <= 1
