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
    server_bytes: int = 0  # for each sidecar's server

    @property
    def total_bytes(self) -> int:
        return self.trainer_bytes + self.sims * (self.sim_bytes + self.server_bytes)


# A process that died after N steps is likely to again, so its successor checkpoints at this share of N.
LIFETIME_SHARE = 0.8
# A process that first had to play this many steps again may have been worn out by them.
LONG_REBUILD_STEPS = 500
# A script that writes a new file at each start would seem to make progress for ever.
SHORT_LIFE_S = 60.0
MOST_SHORT_LIVES = 20
# An episode of an evaluation is left out once it has taken this many trainers down.
MAX_DEATHS = 2


@dataclass(frozen=True)
class History:
    checkpoint_step: int = -1
    highest_step: int = -1
    tries_without_progress: int = 0
    short_lives: int = 0  # in a row, of a script whose only progress was to change its folder
    places: frozenset[str] = frozenset()  # whose servers have failed since the last progress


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
    """Returns how to go on after a failure that counts against the run, or why to give up."""
    if now.work_changed:
        return _decide_for_changed_work(history, failure, now)
    if now.work_changed is not None:  # The steps that a script only logs are no progress.
        failure = replace(failure, step=0)
    progressed = now.checkpoint_step > history.checkpoint_step or failure.step > history.highest_step
    if progressed:
        history = History(now.checkpoint_step, failure.step, 0, history.short_lives)
    if failure.place and failure.place not in history.places:
        # Servers that leak alike all fail at one step, and each deserves its first try.
        history = replace(history, places=history.places | {failure.place})
        return retry(history, failure, now)
    if not progressed:
        history = replace(history, tries_without_progress=history.tries_without_progress + 1)
    tries = history.tries_without_progress
    again = retry(history, failure, now)

    if not progressed and failure.role == "sim" and failure.cause == "oom":
        grown = _grow_sims(now)
        if grown:
            return replace(again, history=replace(history, tries_without_progress=0), caps=grown)
    if tries < now.retries:
        return again
    blames_rebuild = failure.rebuilding or failure.rebuilt_steps >= LONG_REBUILD_STEPS
    blames_episode = now.may_skip and failure.in_env
    if tries == now.retries and (blames_rebuild or blames_episode):
        return replace(again, cut_episodes=True)
    return replace(again, give_up=_diagnose(failure, now, f"{tries + 1} tries with no progress"))


def retry(history: History, failure: Failure, now: Situation) -> Decision:
    return Decision(history, now.caps, _checkpoints_at(failure, now))


def _decide_for_changed_work(history: History, failure: Failure, now: Situation) -> Decision:
    """Decides for a script whose only sign of progress is a change in its working folder."""
    short_lives = history.short_lives + 1 if now.lived_s < SHORT_LIFE_S else 0
    again = Decision(History(now.checkpoint_step, failure.step, 0, short_lives), now.caps)
    if short_lives <= max(MOST_SHORT_LIVES, now.retries):
        return again
    tries = f"{short_lives} tries that each changed work/ and ended within {SHORT_LIFE_S:g} s"
    return replace(again, give_up=_diagnose(failure, now, tries))


def _checkpoints_at(failure: Failure, now: Situation) -> tuple[int, ...]:
    """Returns the steps at which the next trainer should save, in case it dies as this one did."""
    if failure.role != "trainer":
        return ()
    before_wearing_out = now.checkpoint_step + int(LIFETIME_SHARE * (failure.step - now.start_step))
    steps = sorted({failure.step - 1, before_wearing_out})
    return tuple(step for step in steps if step > now.checkpoint_step)


def _grow_sims(now: Situation) -> Caps | None:
    """Doubles each sidecar's cap, as far as the trainer has memory to give. The total stays the same."""
    caps = now.caps
    available = (caps.trainer_bytes - now.trainer_floor_bytes) // caps.sims // MIB * MIB
    extra = min(caps.sim_bytes, available)
    if extra <= 0:
        return None
    trainer_bytes = caps.trainer_bytes - extra * caps.sims
    return replace(caps, trainer_bytes=trainer_bytes, sim_bytes=caps.sim_bytes + extra)


def _diagnose(failure: Failure, now: Situation, tries: str) -> str:
    where = f" at step {failure.step:,}" if now.work_changed is None else ""
    return f"Gave up{where} after {tries}: {failure}. {_remedy(failure, now)}".rstrip()


def _remedy(failure: Failure, now: Situation) -> str:
    is_plain_script = now.work_changed is not None
    match failure.cause:
        case "oom":
            budget = now.caps.total_bytes
            if failure.role == "server":
                remedy = "Raise env.server.memory, and budget.memory with it."
            else:
                remedy = (
                    f"It needs more than budget.memory={exact_bytes(budget)} leaves it. Make it use less, "
                    f"or raise that, say to budget.memory={exact_bytes(2 * budget)}."
                )
            if is_plain_script:
                remedy += (
                    " It gets past a leak only if it saves into its working folder, and loads that at its "
                    "start."
                )
            return remedy
        case "cuda_oom":
            return (
                "More budget.memory would not help. Free the GPU of other programs, or start a run with "
                "a smaller agent.batch_size or network."
            )
        case "hang" if is_plain_script:
            return "If it only waits for long, raise train.timeout_s."
        case "hang":
            return (
                "If it is only slow, raise env.timeout_s (a step), env.start_timeout_s (the env's start) "
                "or train.timeout_s (an update)."
            )
        case "corrupt":
            return "New data keeps going bad, so check the disk."
        case _:
            return ""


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
        """Says whether evaluation is to blame, so that the failure does not count against the run."""
        if failure.eval_episode is None:
            return False
        key = self._key(failure.step, failure.eval_episode)
        self._deaths[key] += 1
        if failure.role == "trainer" and self._deaths[key] >= MAX_DEATHS:
            self.notes[key] = None
        return True

    def _key(self, step: int, episode: int) -> str:
        """Returns an episode's key in the notes. A later evaluation first clears those of the one before."""
        if step > self._step:
            self._step = step
            self.notes = {}
            self._deaths = Counter()
        return f"{step}:{episode}"
