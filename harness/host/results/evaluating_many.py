"""Evaluates the runs of a sweep or a root, as many at once as the memory budget and the CPUs allow."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache

from harness.config import compose
from harness.errors import HarnessError, Refused
from harness.host.claims import claims
from harness.host.plan.planner import auto_bytes
from harness.host.results import evaluating
from harness.host.results.evaluating import Evaluation
from harness.host.results.trained import Choice, Trained
from harness.host.runs import status
from harness.host.runtimes.local import LocalRuntime
from harness.storage import evaluations, record, scoring, sweeps
from harness.storage.folder import RunFolder, SweepFolder
from harness.util.units import exact_bytes, show_bytes


@dataclass(frozen=True)
class Outcome:
    name: str
    path: str
    evaluation: Evaluation | None = None
    problem: str | None = None  # why there is no score
    is_unfinished: bool = False  # and so was left out, which is no failure


@dataclass(frozen=True)
class Evaluations:
    runs: list[Outcome]

    @property
    def exit_code(self) -> int:
        has_failed = any(each.problem and not each.is_unfinished for each in self.runs)
        return int(has_failed or not any(each.evaluation for each in self.runs))


class _Halted(Exception):
    pass


class _Budget:
    """Runs evaluations in threads. Each also claims its caps on the machine, beside any training."""

    def __init__(self, memory_bytes: int, cpus: float, threads: ThreadPoolExecutor) -> None:
        self.halt = threading.Event()
        self._memory_bytes = memory_bytes
        self._cpus = cpus
        self._threads = threads
        self._live: dict[Future[Outcome], tuple[int, float]] = {}

    def start(self, trained: Trained, work: Callable[[], Outcome]) -> Future[Outcome]:
        """Waits until an evaluation fits beside the live ones, and starts it."""
        memory_bytes = evaluating.caps(trained).total_bytes
        cpus = trained.config.budget.cpus or trained.config.train.threads
        if memory_bytes > self._memory_bytes:
            raise Refused(
                f"Its caps come to {show_bytes(memory_bytes)}, and sweep.memory is "
                f"{show_bytes(self._memory_bytes)}. Set sweep.memory={exact_bytes(memory_bytes)}, or lower "
                "budget.memory."
            )
        while self._live and not self._fits(memory_bytes, cpus):
            for ended in wait(self._live, return_when=FIRST_COMPLETED).done:
                del self._live[ended]
        future = self._threads.submit(work)
        self._live[future] = (memory_bytes, cpus)
        return future

    def check(self) -> None:
        if self.halt.is_set():
            raise _Halted

    def _fits(self, memory_bytes: int, cpus: float) -> bool:
        for their_bytes, their_cpus in self._live.values():
            memory_bytes += their_bytes
            cpus += their_cpus
        return memory_bytes <= self._memory_bytes and cpus <= self._cpus


def evaluate(
    targets: Sequence[RunFolder | SweepFolder],
    overrides: Sequence[str],
    choice: Choice,
    say: Callable[[str], None],
    *,
    video: bool,
) -> Evaluations:
    """Evaluates each run. A score that a run has kept for the same policy and conditions is reused."""
    own = [each for each in overrides if each.lstrip("+").startswith("sweep.")]
    for_runs = [each for each in overrides if each not in own]
    say = cache(say)  # so that each thing is said once
    memory_bytes, cpus = _limits(targets, own)
    found: list[Outcome | Future[Outcome]] = []

    def play(name: str, trained: Trained) -> Outcome:
        def wait_for_room(_: str) -> None:
            say("Waiting for memory that other runs hold.")
            budget.check()

        try:
            done = evaluating.evaluate(
                trained, trained.folder.videos if video else None, wait_for_room, budget.check
            )
        except HarnessError as error:
            return Outcome(name, str(trained.folder.path), problem=str(error))
        if done.mean_return is None:
            return Outcome(name, str(trained.folder.path), done, problem=done.describe())
        cut = f", {scoring.cut_words(done.cut_at)}" if done.cut_at else ""
        say(f"{name}: mean return {done.mean_return:z,.6g}{cut}.")
        return Outcome(name, str(trained.folder.path), done)

    def begin(name: str, folder: RunFolder) -> Outcome | Future[Outcome]:
        if choice.step is None:
            state = record.read(folder).state
            if state != "done":
                words = f"It is {state}, so it has no final policy. "
                words += "`eval` of its own folder plays its latest."
                return Outcome(name, str(folder.path), problem=words, is_unfinished=True)
        trained = Trained.open(folder, for_runs, say, choice, takes_rllib=not video, may_vary=True)
        kept = next(evaluations.read(folder, evaluating.conditions(trained).file_name), None)
        if kept and not (video or kept.failed_episodes):
            return Outcome(name, str(folder.path), Evaluation.of(kept, []))
        return budget.start(trained, lambda: play(name, trained))

    with ThreadPoolExecutor(max(1, int(4 * cpus))) as threads:
        budget = _Budget(memory_bytes, cpus, threads)
        try:
            for folder, name in status.runs_of(targets).items():
                try:
                    found.append(begin(name, folder))
                except HarnessError as error:
                    found.append(Outcome(name, str(folder.path), problem=str(error)))
            outcomes = [each.result() if isinstance(each, Future) else each for each in found]
        finally:
            budget.halt.set()
    problems = {each.problem for each in outcomes}
    if len(outcomes) > 1 and len(problems) == 1 and not any(each.evaluation for each in outcomes):
        raise Refused(f"None of the {len(outcomes):,} runs was evaluated. {outcomes[0].problem}")
    return Evaluations(outcomes)


def _limits(targets: Sequence[RunFolder | SweepFolder], overrides: list[str]) -> tuple[int, float]:
    """Returns the memory and CPUs to stay within: one sweep's own, and for anything else the defaults."""
    if len(targets) == 1 and isinstance(targets[0], SweepFolder):
        settings = sweeps.read(targets[0]).checked_settings
    else:
        _, settings = compose.compose_for_sweep([])
    asked = compose.amend_sweep(settings, overrides).sweep
    if asked.address != settings.sweep.address:
        raise Refused("`eval` plays on this machine, so it takes no sweep.address.")
    here = LocalRuntime()
    memory_bytes = asked.memory or auto_bytes(claims.room(here).unheld_bytes)
    cpus = min(asked.cpus or here.cpus(), here.cpus())
    return memory_bytes, cpus
