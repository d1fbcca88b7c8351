"""Plans every job of a sweep before any starts, so that a bad config is reported at once."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from harness.config import requirements
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.claims import claims
from harness.host.plan import env_files, gathering, planner
from harness.host.plan.footprint import EnvFailed
from harness.host.plan.location import Location
from harness.host.plan.planner import Planned
from harness.host.runtimes import choose
from harness.host.runtimes.base import Runtime
from harness.storage.folder import SweepFolder
from harness.storage.inputs import Inputs
from harness.util.units import show_bytes

MAX_PROBLEMS = 8


@dataclass(frozen=True)
class SweepJob:
    """One job of a sweep: the overrides that are its own, and its whole config."""

    overrides: list[str]
    config: Config


class Planner:
    """Plans a sweep's jobs. They share one archive of their code, a runtime for each image, and probes."""

    def __init__(
        self, folder: SweepFolder, where: Location, turn: claims.Turn, say: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._where = where
        self._turn = turn
        self._say = say
        self._gathered: dict[str, tuple[Config, Inputs]] = {}
        self._runtimes: dict[str, Runtime] = {}
        self._failures: dict[str, Refused] = {}

    def plan_all(self, jobs: Sequence[SweepJob]) -> list[Planned | EnvFailed]:
        """Returns each job's plan, or the failure of its env. Any other problem refuses the whole sweep."""
        plans: list[Planned | EnvFailed] = []
        problems: dict[str, list[int]] = defaultdict(list)
        for number, job in enumerate(jobs):
            try:
                plans.append(self.plan(number, job.config))
            except EnvFailed as failure:
                plans.append(failure)
            except Refused as refusal:
                problems[str(refusal)].append(number)
        if not problems and all(isinstance(plan, EnvFailed) for plan in plans):
            for number, failed in enumerate(plans):
                problems[str(failed)].append(number)
        if problems:
            raise refusal_of(problems, [job.overrides for job in jobs])
        return self._with_one_capacity(jobs, plans)

    def plan(self, number: int, config: Config) -> Planned:
        # A failed probe is not cached, and seeds alone should not each wait for the same failure.
        alike = config.model_dump_json(
            include={"agent", "env", "budget", "runtime", "train", "replay", "callbacks"}
        )
        if alike in self._failures:
            raise self._failures[alike]
        where = replace(self._where, folder=self._folder.job(number))
        try:
            config, given = self._gather(config)
            return planner.plan_with(config, where, self._runtime(config), given, self._say, turn=self._turn)
        except Refused as refusal:
            self._failures[alike] = refusal
            raise

    def check_disk(self, needed_bytes: int, jobs: int) -> None:
        free_bytes = self._where.free_bytes()
        if needed_bytes > free_bytes:
            raise Refused(
                f"Too little disk: the {jobs} jobs may need {show_bytes(needed_bytes)} together, and only "
                f"{show_bytes(free_bytes)} is free at {self._folder.path.parent}. Use a larger disk with "
                "run.root, or lower replay.capacity, train.steps or the number of jobs."
            )

    def _with_one_capacity(
        self, jobs: Sequence[SweepJob], plans: list[Planned | EnvFailed]
    ) -> list[Planned | EnvFailed]:
        """Returns the plans with one automatic capacity for each agent and env, the smallest.

        Otherwise a comparison of two jobs would also compare their buffers.
        """
        groups: dict[tuple[str | None, ...], dict[int, int]] = defaultdict(dict)
        for number, (job, plan) in enumerate(zip(jobs, plans, strict=True)):
            if not isinstance(plan, Planned):
                continue
            is_automatic = not (job.config.replay.capacity or plan.plan.footprint.fixed_capacity)
            if is_automatic:
                group = (job.config.agent.name, job.config.env.id, job.config.replay.start_from)
                groups[group][number] = plan.config.capacity
        for capacities in groups.values():
            smallest = min(capacities.values())
            for number, capacity in capacities.items():
                if capacity > smallest:
                    plans[number] = self.plan(number, jobs[number].config.but(replay={"capacity": smallest}))
        return plans

    def _gather(self, config: Config) -> tuple[Config, Inputs]:
        key = config.model_dump_json(
            include={
                "agent": {"path", "args", *requirements.SCRIPT_KEYS},
                "env": {"code", "data", "include", "pip", "requirements"},
                "train": {"init_from"},
                "replay": {"start_from"},
            }
        )
        if key not in self._gathered:
            resolved = requirements.resolved(config.but(env={"files": []}), self._say)
            self._gathered[key] = gathering.gather(resolved, self._folder, self._say)
        found, given = self._gathered[key]
        config = config.but(**requirements.settled(found))
        env = {"code": found.env.code, "data": found.env.data}
        config = config.but(env=env, train={"init_from": found.train.init_from})
        config = gathering.with_full_data_path(config)
        return env_files.located(config, given), given

    def _runtime(self, config: Config) -> Runtime:
        key = repr((config.runtime, requirements.settled(config), config.env.apt, config.env.own_server))
        if key not in self._runtimes:
            self._runtimes[key] = choose.choose(config, self._say)
        return self._runtimes[key]


def refusal_of(problems: dict[str, list[int]], overrides: Sequence[list[str]]) -> Refused:
    """Returns one refusal for a whole sweep. `problems` maps each problem to the numbers of its jobs."""
    shared = set(overrides[0]).intersection(*overrides)
    count = sum(len(numbers) for numbers in problems.values())
    lines = [f"{count} of {len(overrides)} jobs cannot run, so none was started."]
    for problem, numbers in list(problems.items())[:MAX_PROBLEMS]:
        own = shlex.join(each for each in overrides[numbers[0]] if each not in shared)
        which = f"Job {numbers[0]}"
        if own:
            which += f" ({own:.200})"
        if len(numbers) > 1:
            which += f" and {len(numbers) - 1} more"
        lines.append(f"{which}: {problem}")
    return Refused("\n".join(lines))
