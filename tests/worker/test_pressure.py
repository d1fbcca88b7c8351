from harness.worker.keeper.memory import Reading
from harness.worker.keeper.pressure import Pressure


def verdicts(readings, enforced=True):
    pressure = Pressure(100, enforced)
    return [pressure.judge(reading, second * 3.0) for second, reading in enumerate(readings)]


def test_nearing_the_cap_asks_for_two_checkpoints_and_no_more():
    readings = [Reading(used_bytes) for used_bytes in (50, 86, 87, 96, 50, 97)]
    assert verdicts(readings) == [None, "checkpoint", None, "checkpoint", None, None]


def test_a_kernel_kill_of_any_process_is_an_oom():
    assert verdicts([Reading(10, oom_kills=1)]) == ["oom"]


def test_the_watchdog_ends_a_job_past_its_cap():
    assert verdicts([Reading(101)], enforced=False) == ["oom"]


def test_thrashing_is_an_oom_only_near_the_cap():
    assert verdicts(Reading(92, major_faults=1000 * n) for n in range(3))[-1] == "oom"
    assert "oom" not in verdicts(Reading(60, major_faults=1000 * n) for n in range(9))
    assert "oom" not in verdicts(Reading(92) for _ in range(9))


def test_memory_is_read_less_often_only_while_it_is_low_and_still_under_an_enforced_cap():
    def calm_after_each(mebibytes, enforced=True):
        pressure = Pressure(1000 * 2**20, enforced)
        for place, level in enumerate(mebibytes):
            pressure.judge(Reading(level * 2**20), 0.6 * place)
            yield pressure.is_calm

    assert list(calm_after_each([400, 403, 398, 420, 420, 420])) == [False, False, True, False, False, True]
    assert not any(calm_after_each([800] * 5))
    assert not any(calm_after_each([400] * 5, enforced=False))
