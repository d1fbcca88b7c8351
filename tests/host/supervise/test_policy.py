from dataclasses import replace

from harness.host.supervise.failure import Failure, cause_of
from harness.host.supervise.policy import Caps, History, Situation, decide
from harness.util.units import MIB
from harness.worker.protocol.messages import Crashed

NOW = Situation(Caps(1792 * MIB, 256 * MIB, 1), 700 * MIB, checkpoint_step=0, start_step=0, retries=3)
OOM = Failure("trainer", "oom", 1000, 1792 * MIB)


def decisions(failures, now=NOW):
    history = History()
    made = []
    for failure in failures:
        decision = decide(history, failure, now)
        made.append(decision)
        history = decision.history
        now = replace(now, caps=decision.caps)
    return made


def test_failures_at_ever_higher_steps_never_end_a_run():
    assert not any(each.give_up for each in decisions(replace(OOM, step=step) for step in range(50)))


def test_a_newer_checkpoint_is_progress_even_at_a_lower_step():
    stuck = History(checkpoint_step=0, highest_step=5000, tries_without_progress=2)
    assert decide(stuck, OOM, replace(NOW, checkpoint_step=500)).history == History(500, 1000, 0)


def test_the_next_trainer_checkpoints_before_the_step_that_died():
    assert decisions([OOM])[0].checkpoints_at == (800, 999)


def test_no_progress_ends_with_the_process_the_cap_and_the_remedy():
    *tries, last = decisions([OOM] * 4)
    assert not any(each.give_up for each in tries)
    assert "the trainer ran out of memory at its cap of 1.75 GiB" in last.give_up
    assert "budget.memory=4GiB" in last.give_up


def test_a_starved_sidecar_grows_within_the_budget_until_the_trainer_has_no_more():
    made = decisions([replace(OOM, role="sim")] * 7)
    assert [each.caps.sim_bytes // MIB for each in made] == [256, 512, 1024, 1348, 1348, 1348, 1348]
    assert {each.caps.total_bytes for each in made} == {2048 * MIB}
    assert [bool(each.give_up) for each in made] == [False] * 6 + [True]


def test_a_rebuild_that_keeps_dying_is_cut_once_before_giving_up():
    made = decisions([replace(OOM, rebuilding=True)] * 5)
    assert [each.cut_episodes for each in made[2:]] == [False, True, False]
    assert [bool(each.give_up) for each in made[2:]] == [False, False, True]


def test_a_cuda_oom_is_told_from_a_crash_and_from_the_memory_cap():
    word = {
        "error": "OutOfMemoryError",
        "message": "OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB",
    }
    failure = Failure("trainer", cause_of(Crashed(**word)), 100, 2**30)
    now = Situation(Caps(2**30, 0, 0), 0, checkpoint_step=0, start_step=0, retries=1)
    diagnosis = decide(History(0, 100), failure, now).give_up
    assert "ran out of GPU memory" in diagnosis
    assert "agent.batch_size" in diagnosis
    assert cause_of(Crashed(error="RuntimeError", message="RuntimeError: no")) == "crash"
