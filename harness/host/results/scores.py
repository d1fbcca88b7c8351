"""Each group's final scores, and how the agents compare over several tasks."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, FiniteFloat, TypeAdapter, ValidationError

from harness.config import files
from harness.errors import Refused
from harness.host.results import estimates, seed_scores
from harness.host.results.estimates import Estimate, Span
from harness.host.results.groups import Group
from harness.host.results.seed_scores import FINAL, TRAINING, Row
from harness.storage.scoring import cut_words

MOST_COMPARED = 10  # agents whose probabilities of beating each other are given

Scale = dict[str, tuple[float, float]]  # by env, the returns that count as 0 and as 1


@dataclass(frozen=True)
class Score:
    group: Group
    returns: dict[int, float]  # by seed, of those that have a score
    episodes: int | None  # of each seed
    mean: Estimate | None  # None if the env failed for any seed, since the others need not be typical
    failed: int  # seeds in whose evaluation the env failed
    cut_at: int | None
    span: Span | None  # of all returns that were seen in its task

    @property
    def left_out(self) -> int:
        return self.group.size - len(self.returns)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.returns.values()) if self.mean and len(self.returns) > 1 else None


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

    kind: str  # such as FINAL
    scores: list[Score]
    tasks: list[str]
    overall: list[Overall]  # the best first. Empty with one task.
    chances: list[Chance]
    incomplete: list[str]  # agents that lack a task, and so are in neither

    @property
    def cut_at(self) -> int | None:
        return max((score.cut_at for score in self.scores if score.cut_at), default=None)

    @property
    def name(self) -> str:
        return f"{self.kind}, {cut_words(self.cut_at)}" if self.cut_at else self.kind

    @property
    def heading(self) -> str:
        """Returns what its means are of."""
        if self.kind == TRAINING:
            return "mean training return"
        return "mean cut return" if self.cut_at else "mean return"


def measures(groups: list[Group], scale: Scale | None) -> list[Measure]:
    found = seed_scores.by_measure(groups)
    kinds = sorted(found, key=lambda kind: (kind != FINAL, kind == TRAINING, len(kind), kind))
    every = [_measure(kind, _scores(found[kind]), scale) for kind in kinds]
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


def _scores(rows: list[Row]) -> list[Score]:
    seen: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        seen[row.group.task] += row.episode_returns
        seen[row.group.task] += [each for run in row.group.runs for each in run.extreme_returns]
    scores = []
    for row in rows:
        returns = seen[row.group.task]
        span = (min(returns), max(returns)) if returns else None
        mean = None if row.failed else estimates.mean(list(row.returns.values()), span)
        scores.append(Score(row.group, row.returns, row.episodes, mean, row.failed, row.cut_at, span))
    return scores


def _measure(kind: str, scores: list[Score], scale: Scale | None) -> Measure:
    by_task: dict[str, dict[str, Score]] = {score.group.task: {} for score in scores}
    for score in scores:
        if score.mean:
            by_task[score.group.task][score.group.method] = score
    methods = list(dict.fromkeys(score.group.method for score in scores))
    complete = [method for method in methods if all(method in each for each in by_task.values())]
    overall = [_overall(method, list(by_task.values()), scale) for method in complete]
    ranked = sorted(overall, key=lambda each: -each.interquartile_mean.value)
    chances = [
        Chance(first.method, second.method, estimates.probability_of_beating(first.scaled, second.scaled))
        for first, second in combinations(ranked[:MOST_COMPARED], 2)
    ]
    incomplete = [method for method in methods if method not in complete]
    return Measure(kind, scores, list(by_task), ranked if len(by_task) > 1 else [], chances, incomplete)


def _overall(method: str, tasks: list[dict[str, Score]], scale: Scale | None) -> Overall:
    """Returns one agent's scaled scores over all tasks. Each task has its scores by method."""
    scaled: list[list[float]] = []
    spans: list[Span | None] = []
    for scores in tasks:
        ends = _ends_of_scale(scores, scale)
        own = scores[method]
        scaled.append([_scaled(each, ends) for each in own.returns.values()])
        spans.append((_scaled(own.span[0], ends), _scaled(own.span[1], ends)) if own.span else None)
    return Overall(method, scaled, estimates.interquartile_mean(scaled, spans))


def _ends_of_scale(scores: dict[str, Score], scale: Scale | None) -> tuple[float, float]:
    """Returns what counts as 0 and as 1 in one task. With no scale, those are its worst run and its best."""
    if scale is None:
        every = [each for score in scores.values() for each in score.returns.values()]
        return min(every), max(every)
    group = next(iter(scores.values())).group
    known = scale.get(group.task) or scale.get(group.env)
    if not known:
        raise Refused(f"The file of --scale has no line for {group.env}.")
    return known


def _scaled(value: float, ends: tuple[float, float]) -> float:
    low, high = ends
    return (value - low) / (high - low) if high > low else 0.5
