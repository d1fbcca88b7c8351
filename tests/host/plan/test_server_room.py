import re

import pytest

from harness.config.compose import compose
from harness.data.survey import Survey
from harness.envs.spec import Actions, Part, Spec
from harness.errors import Refused
from harness.host.plan import arithmetic, location, planner, server_room
from harness.host.plan.footprint import Footprint
from harness.host.runtimes.local import LocalRuntime
from harness.host.sweep import shared_servers
from harness.host.sweep.resources import Need
from harness.util.units import GIB, MIB

SERVED = ["env=cartpole", "env.server.command=[sim,{port}]", "train.runners=2", "train.steps=1000000"]
FOUND = Footprint(
    spec=Spec(
        observation={"o": Part(shape=(84, 84, 3), dtype="uint8")},
        actions=Actions(shape=(), dtype="int64", kind="discrete", choices=(2,), space=""),
    ),
    trainer_bytes=500 * MIB,
    sim_bytes=50 * MIB,
    server_bytes=300 * MIB,
    heap_bytes_each=13,
    checkpoint_bytes=MIB,
    input_bytes=0,
    episode_steps=100,
    repeatable=True,
)


def planned(*overrides):
    config = compose([*SERVED, *overrides])
    config = server_room.settled(config, FOUND, config.budget.memory)
    return config, arithmetic.compute(config, FOUND, config.budget.memory)


@pytest.mark.parametrize("mebibytes", range(3584, 16384, 1280))
def test_evaluations_server_fits_the_budget_and_leaves_the_capacity_alone(mebibytes):
    budget = f"budget.memory={mebibytes}MiB"
    config, plan = planned(budget)
    _, without = planned(budget, "env.server.evaluation=false")
    assert plan.replay_capacity == without.replay_capacity
    assert plan.caps.total_bytes == mebibytes * MIB
    assert plan.caps.sims == 2 + config.evaluates_apart
    assert plan.capacity_in_ram >= plan.replay_capacity


def test_a_plan_with_no_room_names_settings_that_give_it():
    config, plan = planned("budget.memory=4GiB")
    (warning,) = server_room.warnings(config, plan, "local")
    assert "One takes 1.25 GiB with its client" in warning
    config, roomy = planned(*re.findall(r"[\w.]+=\w+", warning))
    assert config.evaluates_apart
    assert roomy.replay_capacity == plan.replay_capacity
    assert roomy.capacity_in_ram >= roomy.replay_capacity
    assert server_room.warnings(config, roomy, "local") == []


def test_given_data_keeps_its_room_before_evaluation_gets_a_server(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_check_machine", lambda *_: None)
    monkeypatch.setattr(arithmetic, "check_disk", lambda *_: None)
    short = ["train.steps=1000", "budget.memory=5GiB"]
    assert planned(*short)[0].evaluates_apart
    config = compose([*SERVED, *short, "replay.start_from=logs", f"run.root={tmp_path}"])
    checksum = f"xxh3:{0:032}"
    data = Survey(kind="run", steps=50_000, idle_steps=0, episodes=9, mean_return=0, checksum=checksum)
    where = location.choose(config)
    found = planner.plan_with(config, where, LocalRuntime(), {}, print, known=FOUND, loaded=data)
    assert found.plan.capacity_in_ram >= found.plan.transitions_held
    assert not found.config.evaluates_apart


def test_an_evaluation_that_is_required_is_refused_with_no_room():
    with pytest.raises(Refused, match=r"env\.server\.evaluation=false it needs 1\.25 GiB less"):
        planned("budget.memory=4GiB", "env.server.evaluation=true")
    with pytest.raises(Refused, match="needs evaluations during training"):
        planned("budget.memory=4GiB", "callbacks=[{_target_:harness.rl.StopWithoutImprovement}]")


def test_a_budget_that_the_servers_use_up_is_refused_before_the_probe():
    with pytest.raises(Refused, match=r"for each of 2 runners\. Set budget\.memory=6GiB"):
        server_room.check(compose(SERVED), 2 * GIB)


def test_a_sweeps_automatic_budget_has_room_for_the_servers():
    assert Need.of(compose([*SERVED, "budget=auto"])).memory_bytes == 4 * GIB


def test_jobs_may_have_an_address_in_common_only_if_they_take_turns():
    jobs = [compose(["env=cartpole", "env.server.address=a:1"])] * 2
    shared_servers.require_turns(jobs, 1)
    with pytest.raises(Refused, match=r"at a:1.*sweep\.cpus=1"):
        shared_servers.require_turns(jobs, 2)
