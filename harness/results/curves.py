"""Learning curves: runs that differ only in their seed are one group, with a confidence band."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from harness.config import frozen
from harness.results.subject import Subject
from harness.runs import tables

BINS = 60
CONFIDENCE = 0.95
# None of these changes what is learned.
NOT_A_DIFFERENCE = ("seed", "run.", "env.code", "env.data", *frozen.FREE_TO_CHANGE)

Points = Iterable[tuple[float, float]]


@dataclass(frozen=True)
class Curve:
    label: str
    seeds: int
    steps: np.ndarray
    mean: np.ndarray
    margin: np.ndarray  # half the band's width, or NaN where fewer than two seeds have come this far
    extent: tuple[float, float]  # the lowest and highest value of any one seed


def groups(subjects: list[Subject]) -> dict[str, list[Subject]]:
    """By a label of what sets each apart. A seed counts once, with its longest run."""
    found: dict[str, dict[int, Subject]] = defaultdict(dict)
    for subject in sorted(subjects, key=lambda each: each.record.steps):
        values = frozen.flatten(subject.record.config).items()
        settings = {key: value for key, value in values if not key.startswith(NOT_A_DIFFERENCE)}
        found[json.dumps(settings, sort_keys=True)][subject.record.config["seed"]] = subject
    settings_of = {key: json.loads(key) for key in sorted(found)}
    return {
        _label(settings, list(settings_of.values())): list(found[key].values())
        for key, settings in settings_of.items()
    }


def training_returns(subject: Subject) -> Points:
    return ((row["step"], row["return"]) for row in tables.numbers(subject.folder, subject.folder.episodes))


def evaluation_returns(subject: Subject) -> Points:
    rows = tables.numbers(subject.folder, subject.folder.metrics)
    return ((row["step"], row["eval_return"]) for row in rows if "eval_return" in row)


def curve(label: str, runs: list[Points], last_step: int) -> Curve | None:
    """Each run's mean in each stretch of steps, and then their mean with Student's interval."""
    width = max(1, -(-last_step // BINS))
    binned = [each for each in (_binned(points, width) for points in runs) if each]
    if not binned:
        return None
    places = sorted({place for run in binned for place in run})
    steps = np.array([np.mean([run[place][0] for run in binned if place in run]) for place in places])
    # A stretch in which none of a run's episodes ended lies on the line between its neighbours.
    values = np.ma.masked_invalid(
        [np.interp(places, list(run), [value for _, value in run.values()], np.nan, np.nan) for run in binned]
    )
    counts = values.count(axis=0)
    deviations = np.sqrt(((values - values.mean(axis=0)) ** 2).sum(axis=0) / np.maximum(1, counts - 1))
    margin = stdtrit(counts - 1, (1 + CONFIDENCE) / 2) * deviations.filled(np.nan) / np.sqrt(counts)
    return Curve(
        label, len(binned), steps, values.mean(axis=0).filled(np.nan), margin, (values.min(), values.max())
    )


def _binned(points: Points, width: int) -> dict[int, tuple[float, float]]:
    """The mean step and value in each stretch."""
    sums: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0, 0])
    for step, value in points:
        total = sums[int(step - 1) // width]
        total[:] = total[0] + step, total[1] + value, total[2] + 1
    return {place: (steps / count, values / count) for place, (steps, values, count) in sorted(sums.items())}


def _label(own: dict[str, Any], everyones: list[dict[str, Any]]) -> str:
    """Another agent's or env's settings are no news beside its name."""

    def differs(key: str) -> bool:
        family = {"agent": "agent.name", "replay": "agent.name", "env": "env.id"}.get(key.partition(".")[0])
        peers = [other for other in everyones if not family or other[family] == own[family]]
        return any(other.get(key) != own[key] for other in peers)

    names = f"{own['agent.name']} on {own['env.id'].removeprefix('harness.envs.driving:')}"
    return ", ".join([names, *(f"{key}={value}" for key, value in own.items() if differs(key))])
