"""What to do after a failure. Pure: the same history and failure always give the same decision."""

from dataclasses import dataclass, replace

from harness.supervise.caps import Caps
from harness.supervise.failure import Failure
from harness.units import MIB, exact_bytes

# A process that died after N steps is likely to again, so its successor checkpoints at this share of N.
LIFETIME_SHARE = 0.8
# A process that first had to play this many steps again may have been worn out by them.
LONG_REBUILD_STEPS = 500


@dataclass(frozen=True)
class History:
    checkpoint_step: int = -1
    highest_step: int = -1
    tries_without_progress: int = 0


@dataclass(frozen=True)
class Situation:
    caps: Caps
    trainer_floor_bytes: int  # what the trainer must keep if a sidecar's share grows
    checkpoint_step: int
    start_step: int  # where the present trainer began
    retries: int


@dataclass(frozen=True)
class Decision:
    history: History
    caps: Caps
    checkpoints_at: tuple[int, ...] = ()
    cut_episodes: bool = False
    give_up: str | None = None


def decide(history: History, failure: Failure, now: Situation) -> Decision:
    progressed = now.checkpoint_step > history.checkpoint_step or failure.step > history.highest_step
    if progressed:
        history = History(now.checkpoint_step, failure.step)
    else:
        history = replace(history, tries_without_progress=history.tries_without_progress + 1)
    again = retry(history, failure, now)
    fresh = replace(history, tries_without_progress=0)

    if not progressed and (failure.role, failure.cause) == ("sim", "oom") and (grown := _grow_sims(now)):
        return replace(again, history=fresh, caps=grown)
    if history.tries_without_progress < now.retries:
        return again
    blames_rebuild = failure.rebuilding or failure.rebuilt_steps >= LONG_REBUILD_STEPS
    if blames_rebuild and history.tries_without_progress == now.retries:
        return replace(again, cut_episodes=True)
    return replace(again, give_up=_diagnose(failure, now, history.tries_without_progress + 1))


def retry(history: History, failure: Failure, now: Situation) -> Decision:
    return Decision(history, now.caps, _checkpoints_at(failure, now))


def _checkpoints_at(failure: Failure, now: Situation) -> tuple[int, ...]:
    if failure.role != "trainer":
        return ()
    before_wearing_out = now.checkpoint_step + int(LIFETIME_SHARE * (failure.step - now.start_step))
    return tuple(
        sorted(step for step in {failure.step - 1, before_wearing_out} if step > now.checkpoint_step)
    )


def _grow_sims(now: Situation) -> Caps | None:
    """Doubles each sidecar's cap, as far as the trainer can spare. The total stays the same."""
    caps = now.caps
    spare = (caps.trainer_bytes - now.trainer_floor_bytes) // caps.sims // MIB * MIB
    if (extra := min(caps.sim_bytes, spare)) <= 0:
        return None
    return replace(
        caps, trainer_bytes=caps.trainer_bytes - extra * caps.sims, sim_bytes=caps.sim_bytes + extra
    )


def _diagnose(failure: Failure, now: Situation, tries: int) -> str:
    budget = now.caps.total_bytes
    remedies = {
        "oom": f"It needs more than budget.memory={exact_bytes(budget)} leaves it. Make the env use less, "
        f"or raise that, say to budget.memory={exact_bytes(2 * budget)}.",
        "cuda_oom": "More budget.memory would not help. Free the GPU of other programs, or start a run with "
        "a smaller agent.batch_size or network.",
        "hang": "If it is only slow, raise env.timeout_s (a step), env.start_timeout_s (the env's start) "
        "or train.timeout_s (an update).",
        "crash": "Its output is in run.log.",
        "corrupt": "New data keeps going bad, so check the disk.",
    }
    if failure.role == "server":
        remedies["oom"] = "Raise env.server.memory, and budget.memory with it."
    where = f"Gave up at step {failure.step:,} after {tries} tries with no progress"
    return f"{where}: {failure}. {remedies[failure.cause]}"
