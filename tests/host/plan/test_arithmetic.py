import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.config.compose import compose
from harness.envs.spec import Actions, Part, Spec
from harness.errors import Refused
from harness.host.plan import arithmetic, slowdown
from harness.host.plan.footprint import Footprint, _caps, totals_to_try
from harness.util.units import GIB, MIB, parse_bytes

CONFIG = compose(["train.steps=1e6"])


def footprint(side=300, **sizes):
    actions = Actions(shape=(), dtype="int64", kind="discrete", choices=(29,), space="")
    spec = Spec(observation={"o": Part(shape=(side, side, 3), dtype="uint8")}, actions=actions)
    usual = {"trainer_bytes": 700 * MIB, "sim_bytes": 50 * MIB, "server_bytes": 0, "heap_bytes_each": 13}
    usual |= {"checkpoint_bytes": MIB, "input_bytes": 0, "episode_steps": 100, "repeatable": True}
    return Footprint(spec=spec, **usual | sizes)


def test_the_laptops_load_gets_the_capacity_that_stays_in_ram():
    plan = arithmetic.compute(CONFIG, footprint(), 3 * GIB)
    assert plan.trainer_bytes == 2816 * MIB
    assert plan.sim_bytes == 256 * MIB
    assert plan.replay_room_bytes == (2816 - 735 - 160) * MIB
    assert plan.bytes_per_transition // 1000 == 273
    assert plan.capacity_in_ram // 100 == 73
    assert plan.replay_capacity == 5000


def test_a_larger_capacity_is_allowed_and_counted_on_disk():
    plan = arithmetic.compute(CONFIG.but(replay={"capacity": 50_000}), footprint(), 3 * GIB)
    assert plan.replay_capacity == 50_000
    assert plan.disk_bytes > (50_000 + 3 * 5000) * 270_000


def test_a_short_run_bounds_the_disk_and_not_the_capacity():
    plan = arithmetic.compute(CONFIG.but(train={"steps": 100}), footprint(), 3 * GIB)
    assert plan.replay_capacity == 5000
    assert plan.disk_bytes < 50 * MIB


def test_a_rollout_is_ppos_capacity_and_its_heap_is_counted():
    config = compose(["agent=ppo", "agent.rollout_steps=999999", "train.envs=4", "train.steps=1e7"])
    plan = arithmetic.compute(config, footprint(heap_bytes_each=300, fixed_capacity=10**6), 3 * GIB)
    assert plan.replay_capacity == 10**6
    assert plan.predicted_trainer_bytes == 735 * MIB + 300 * 10**6


@given(st.integers(64, 40_000), st.integers(16, 300), st.integers(1, 4000), st.integers(0, 3))
def test_a_plan_fits_its_budget_or_names_one_that_does(budget_mib, side, sim_mib, runners):
    config = CONFIG.but(train={"runners": runners})
    measured = footprint(side, sim_bytes=sim_mib * MIB)
    budget = budget_mib * MIB
    try:
        plan = arithmetic.compute(config, measured, budget)
    except Refused as refusal:
        budget = parse_bytes(re.search(r"Set budget.memory=(\w+)", str(refusal))[1])
        plan = arithmetic.compute(config, measured, budget)
    assert plan.caps.total_bytes == budget
    assert budget > plan.predicted_peak_bytes
    assert plan.replay_capacity * plan.bytes_per_transition <= plan.replay_room_bytes
    assert re.fullmatch("[125]0+", str(plan.replay_capacity))
    assert plan.replay_capacity <= config.agent.max_capacity


def test_too_small_a_share_for_the_simulator_is_refused():
    with pytest.raises(Refused, match=r"Set budget\.sim_memory=128MiB"):
        arithmetic.compute(CONFIG.but(budget={"sim_memory": 60 * MIB}), footprint(), 3 * GIB)


def test_gpu_memory_is_counted_with_the_margin():
    fitting = footprint(gpu_bytes=5 * GIB, gpu_total_bytes=8 * GIB)
    assert arithmetic.compute(CONFIG, fitting, 3 * GIB).predicted_gpu_bytes == 5.5 * GIB
    with pytest.raises(Refused, match=r"needs 8\.25 GiB of GPU memory"):
        arithmetic.compute(CONFIG, footprint(gpu_bytes=int(7.5 * GIB), gpu_total_bytes=8 * GIB), 3 * GIB)


def test_recordings_get_what_the_disk_budget_leaves():
    config = CONFIG.but(train={"steps": 100}, record={"every_episodes": 5})
    assert arithmetic.compute(config, footprint(), 3 * GIB).record_bytes == GIB
    tight = arithmetic.compute(config.but(budget={"disk": 100 * MIB}), footprint(), 3 * GIB)
    assert 99 * MIB < tight.disk_bytes <= 100 * MIB


def test_only_a_buffer_that_outgrows_ram_after_compression_is_predicted_to_be_slower(tmp_path):
    config = CONFIG.but(replay={"capacity": 400_000})

    def predicted(stored_bytes_each):
        measured = footprint(64, stored_bytes_each=stored_bytes_each, step_s=1e-4, update_s=1e-3)
        return slowdown.predict(config, arithmetic.compute(config, measured, 2 * GIB), tmp_path)

    assert predicted(200) == 1
    assert predicted(64 * 64 * 3) > 1
    assert not list(tmp_path.iterdir())


def test_the_probes_caps_leave_room_beside_a_server():
    config = compose(["env=carla", "budget=auto"])
    caps = [_caps(config, total) for total in totals_to_try(config, 20 * 2**30)]
    assert len(caps) == 2
    for each in caps:
        assert each.trainer_bytes > 2**29
        assert each.sim_bytes > 2**29
