"""What to do after a failure. It reads no clock and no file: the same failures give the same decisions."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from harness.host.supervise.failure import Failure
from harness.util.units import MIB, exact_bytes
from harness.worker.protocol.messages import EpisodeEvaluated, Report


@dataclass(frozen=True)
class Caps:
    trainer_bytes: int
    sim_bytes: int  # for each sidecar
    sims: int
    server_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.trainer_bytes + self.sims * self.sim_bytes + self.server_bytes


# A process that died after N steps is likely to again, so its successor checkpoints at this share of N.
LIFETIME_SHARE = 0.8
# A process that first had to play this many steps again may have been worn out by them.
LONG_REBUILD_STEPS = 500
# A script that writes a new file at each start would seem to make progress for ever.
SHORT_LIFE_S, MOST_SHORT_LIVES = 60.0, 20


@dataclass(frozen=True)
class History:
    checkpoint_step: int = -1
    highest_step: int = -1
    tries_without_progress: int = 0
    short_lives: int = 0  # in a row, of a script whose only progress was to change its folder


@dataclass(frozen=True)
class Situation:
    caps: Caps
    trainer_floor_bytes: int  # what the trainer must keep if a sidecar's share grows
    checkpoint_step: int
    start_step: int  # where the present trainer began
    retries: int
    work_changed: bool | None = None  # None but for a script that has no checkpoints of ours
    lived_s: float = 0.0
    may_skip: bool = False  # an episode that always fails


@dataclass(frozen=True)
class Decision:
    history: History
    caps: Caps
    checkpoints_at: tuple[int, ...] = ()
    cut_episodes: bool = False
    give_up: str | None = None


def decide(history: History, failure: Failure, now: Situation) -> Decision:
    if now.work_changed:
        short_lives = history.short_lives + 1 if now.lived_s < SHORT_LIFE_S else 0
        again = Decision(History(now.checkpoint_step, failure.step, 0, short_lives), now.caps)
        if short_lives <= max(MOST_SHORT_LIVES, now.retries):
            return again
        why = f"{short_lives} tries that each changed work/ and ended within {SHORT_LIFE_S:g} s"
        return replace(again, give_up=_diagnose(failure, now, why))
    progressed = now.checkpoint_step > history.checkpoint_step or failure.step > history.highest_step
    if progressed:
        history = History(now.checkpoint_step, failure.step, 0, history.short_lives)
    else:
        history = replace(history, tries_without_progress=history.tries_without_progress + 1)
    again = retry(history, failure, now)
    fresh = replace(history, tries_without_progress=0)

    if not progressed and (failure.role, failure.cause) == ("sim", "oom") and (grown := _grow_sims(now)):
        return replace(again, history=fresh, caps=grown)
    if history.tries_without_progress < now.retries:
        return again
    blames_rebuild = failure.rebuilding or failure.rebuilt_steps >= LONG_REBUILD_STEPS
    if (
        blames_rebuild or (now.may_skip and failure.in_env)
    ) and history.tries_without_progress == now.retries:
        return replace(again, cut_episodes=True)
    return replace(
        again, give_up=_diagnose(failure, now, f"{history.tries_without_progress + 1} tries with no progress")
    )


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


def _diagnose(failure: Failure, now: Situation, tries: str) -> str:
    budget = now.caps.total_bytes
    remedies = {
        "oom": f"It needs more than budget.memory={exact_bytes(budget)} leaves it. Make it use less, "
        f"or raise that, say to budget.memory={exact_bytes(2 * budget)}.",
        "cuda_oom": "More budget.memory would not help. Free the GPU of other programs, or start a run with "
        "a smaller agent.batch_size or network.",
        "hang": "If it is only slow, raise env.timeout_s (a step), env.start_timeout_s (the env's start) "
        "or train.timeout_s (an update).",
        "crash": "",
        "corrupt": "New data keeps going bad, so check the disk.",
    }
    if failure.role == "server":
        remedies["oom"] = "Raise env.server.memory, and budget.memory with it."
    where = f" at step {failure.step:,}"
    if now.work_changed is not None:
        where, remedies["hang"] = "", "If it only waits for long, raise train.timeout_s."
        remedies["oom"] += (
            " It gets past a leak only if it saves into its working folder, and loads that at its start."
        )
    return f"Gave up{where} after {tries}: {failure}. {remedies[failure.cause]}".rstrip()


MAX_DEATHS = 2


class EvalRetries:
    """Remembers an evaluation under way, so that it outlives the processes that a faulty env takes down."""

    def __init__(self) -> None:
        self.notes: dict[str, Any] = {}  # each episode's result, or None for one to leave out
        self._deaths: Counter[str] = Counter()
        self._step = -1

    def report(self, report: Report) -> None:
        if isinstance(report, EpisodeEvaluated):
            key = self._key(report.step, report.episode)
            self.notes[key] = report.played

    def excuse(self, failure: Failure) -> bool:
        """Whether evaluation is to blame, so that the failure does not count against the run."""
        if failure.eval_episode is None:
            return False
        key = self._key(failure.step, failure.eval_episode)
        self._deaths[key] += 1
        if failure.role == "trainer" and self._deaths[key] >= MAX_DEATHS:
            self.notes[key] = None
        return True

    def _key(self, step: int, episode: int) -> str:
        if step > self._step:
            self._step, self.notes, self._deaths = step, {}, Counter()
        return f"{step}:{episode}"
