"""Each group's final scores, and how the agents compare over several tasks."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, FiniteFloat, TypeAdapter, ValidationError

from harness.config import files
from harness.errors import Corrupt, Refused
from harness.results import estimates
from harness.results.estimates import Estimate
from harness.results.groups import Group
from harness.results.run_summary import RunSummary
from harness.runs import evaluations, policies
from harness.runs.evaluations import Kept

FINAL, TRAINING = "final policy", "end of training"
MOST_COMPARED = 10  # agents whose chances against each other are given

Scale = dict[str, tuple[float, float]]  # by env, the returns that count as 0 and as 1


@dataclass(frozen=True)
class Score:
    group: Group
    returns: dict[int, float]  # by seed
    episodes: int | None  # of each seed
    mean: Estimate

    @property
    def left_out(self) -> int:
        return len(self.group.runs) - len(self.returns)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.returns.values()) if len(self.returns) > 1 else None


@dataclass(frozen=True)
class Overall:
    method: str
    scaled: list[list[float]]  # for each task, of each seed
    interquartile_mean: Estimate

    @property
    def runs(self) -> int:
        return sum(map(len, self.scaled))


@dataclass(frozen=True)
class Chance:
    method: str
    over: str
    chance: Estimate


@dataclass(frozen=True)
class Measure:
    """One way to score runs, such as their final policies' returns, with all that it shows."""

    name: str
    scores: list[Score]
    tasks: list[str]
    overall: list[Overall]  # the best first. Empty with one task.
    chances: list[Chance]
    incomplete: list[str]  # agents that lack a task, and so are in neither


def measures(groups: list[Group], scale: Scale | None) -> list[Measure]:
    found: dict[str, list[Score]] = defaultdict(list)
    lacks_evaluations = False
    for group in groups:
        kept: dict[str, dict[int, Kept]] = defaultdict(dict)
        for run in group.runs:
            for name, each in _evaluations(run):
                kept[name][run.record.config["seed"]] = each
        for name, by_seed in kept.items():
            episodes = min(len(each.returns) for each in by_seed.values())
            returns = {seed: statistics.fmean(each.returns[:episodes]) for seed, each in by_seed.items()}
            found[name].append(_score(group, returns, episodes))
        lacks_evaluations |= len(kept[FINAL]) < sum(run.state == "done" for run in group.runs)
    for group in groups if lacks_evaluations else ():
        done = (run.record for run in group.runs if run.state == "done")
        if returns := {
            run.config["seed"]: run.recent_return for run in done if run.recent_return is not None
        }:
            found[TRAINING].append(_score(group, returns, None))
    names = sorted(found, key=lambda name: (name != FINAL, name == TRAINING, len(name), name))
    every = [_measure(name, found[name], scale) for name in names]
    if scale is not None and not any(each.overall for each in every):
        raise Refused("--scale would do nothing: it is for agents that have scores in each of several envs.")
    return every


def read_scale(path: Path) -> Scale:
    def rising(pair: tuple[float, float]) -> tuple[float, float]:
        if pair[0] >= pair[1]:
            raise ValueError("the second return must be the higher")
        return pair

    form = TypeAdapter(dict[str, Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(rising)]])
    try:
        return form.validate_python(files.load(files.read_text(path).encode()))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ": ".join(map(str, [path, *fault["loc"][:1]]))
        raise Refused(
            f"{place}: {fault['msg'].removeprefix('Value error, ')}. "
            "Each line is an env with the returns that count as 0 and as 1, as in `CartPole-v1: [22, 500]`."
        ) from error


def _evaluations(run: RunSummary) -> Iterator[tuple[str, Kept]]:
    """Those that still hold, each with its measure's name. Of two alike, the longer comes last."""
    every = sorted(evaluations.read(run.folder), key=lambda each: each.episodes)
    # A snapshot answers to the step at which it was due, and to that at which it was taken.
    due = {
        each.step: int(each.policy) for each in every if each.policy not in ("latest", "best", str(each.step))
    }
    for kept in every:
        changes = "".join(f", {key}={value}" for key, value in kept.changes.items())
        if kept.policy.isdecimal():
            yield f"policy of step {due.get(kept.step, kept.step):,}{changes}", kept
        elif run.state == "done" and kept.policy == "latest" and kept.step == run.record.checkpoint_step:
            yield f"{FINAL}{changes}", kept
        elif run.state == "done" and kept.policy == "best":
            with suppress(Corrupt):
                if (best := policies.best(run.folder)) and best.step == kept.step:
                    yield f"best policy{changes}", kept


def _score(group: Group, returns: dict[int, float], episodes: int | None) -> Score:
    return Score(group, returns, episodes, estimates.mean(list(returns.values())))


def _measure(name: str, scores: list[Score], scale: Scale | None) -> Measure:
    by_task: dict[str, dict[str, Score]] = defaultdict(dict)
    for score in scores:
        by_task[score.group.task][score.group.method] = score
    methods = list(dict.fromkeys(score.group.method for score in scores))
    complete = [method for method in methods if all(method in each for each in by_task.values())]
    scaled = [_scaled(each, scale) for each in by_task.values()] if complete else []
    ranked = sorted(
        (_overall(method, [task[method] for task in scaled]) for method in complete),
        key=lambda each: -each.interquartile_mean.value,
    )
    chances = [
        Chance(first.method, second.method, estimates.chance(first.scaled, second.scaled))
        for first, second in combinations(ranked[:MOST_COMPARED], 2)
    ]
    incomplete = [method for method in methods if method not in complete]
    return Measure(name, scores, list(by_task), ranked if len(by_task) > 1 else [], chances, incomplete)


def _overall(method: str, scaled: list[list[float]]) -> Overall:
    return Overall(method, scaled, estimates.interquartile_mean(scaled))


def _scaled(scores: dict[str, Score], scale: Scale | None) -> dict[str, list[float]]:
    """One task's returns, by method. With no scale, its worst run is 0 and its best is 1."""
    group = next(iter(scores.values())).group
    if scale is None:
        every = [each for score in scores.values() for each in score.returns.values()]
        low, high = min(every), max(every)
    elif known := scale.get(group.task) or scale.get(group.env):
        low, high = known
    else:
        raise Refused(f"The file of --scale has no line for {group.env}.")
    return {
        method: [(each - low) / (high - low) if high > low else 0.5 for each in score.returns.values()]
        for method, score in scores.items()
    }
