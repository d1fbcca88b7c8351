from harness.worker.memory import Pressure, Reading


def verdicts(readings, enforced=True):
    pressure = Pressure(100, enforced)
    return [pressure.judge(reading, second * 3.0) for second, reading in enumerate(readings)]


def test_nearing_the_cap_asks_for_two_checkpoints_and_no_more():
    assert verdicts(map(Reading, [50, 86, 87, 96, 50, 97])) == [
        None,
        "checkpoint",
        None,
        "checkpoint",
        None,
        None,
    ]


def test_a_kernel_kill_of_any_process_is_an_oom():
    assert verdicts([Reading(10, oom_kills=1)]) == ["oom"]


def test_the_watchdog_ends_a_job_past_its_cap():
    assert verdicts([Reading(101)], enforced=False) == ["oom"]


def test_thrashing_is_an_oom_only_near_the_cap():
    assert verdicts(Reading(92, major_faults=1000 * n) for n in range(3))[-1] == "oom"
    assert "oom" not in verdicts(Reading(60, major_faults=1000 * n) for n in range(9))
    assert "oom" not in verdicts(Reading(92) for _ in range(9))
