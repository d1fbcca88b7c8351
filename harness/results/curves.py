"""Learning curves: runs that differ only in their seed are one group, with a confidence band."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from harness.config import frozen, schema
from harness.results.run_summary import RunSummary
from harness.runs import tables

BINS = 60
CONFIDENCE = 0.95
# None of these changes what is learned.
NOT_A_DIFFERENCE = ("seed", "run.", "env.data", *frozen.FREE_TO_CHANGE)

Points = Iterable[tuple[float, float]]


@dataclass(frozen=True)
class Curve:
    label: str
    seeds: int
    steps: np.ndarray
    mean: np.ndarray
    margin: np.ndarray  # half the band's width, or NaN where fewer than two seeds have come this far
    extent: tuple[float, float]  # the lowest and highest value of any one seed

    @property
    def agent(self) -> str:
        """The label without its env."""
        return re.sub(r" on [^,]*", "", self.label, count=1)


def groups(runs: list[RunSummary]) -> dict[str, list[RunSummary]]:
    """By a label of what sets each apart. A seed counts once, with its longest run."""
    found: dict[str, dict[int, RunSummary]] = defaultdict(dict)
    for run in sorted(runs, key=lambda each: each.record.steps):
        config = schema.validate(run.record.config)  # With the keys that later releases added.
        values = frozen.flatten(config.plain()).items()
        settings = {key: value for key, value in values if not key.startswith(NOT_A_DIFFERENCE)}
        settings["env.code"] = run.record.provenance.inputs_sha256.get(run.folder.code.name, "none")[:8]
        settings["env.id"] = config.subject
        settings["env.definitions"] = hashlib.sha256(str(config.env.definitions).encode()).hexdigest()[:8]
        found[json.dumps(settings, sort_keys=True)][run.record.config["seed"]] = run
    keys = sorted(found)
    return {
        label: list(found[key].values())
        for key, label in zip(keys, _labels(list(map(json.loads, keys))), strict=True)
    }


def training_returns(run: RunSummary) -> Points:
    return ((row["step"], row["return"]) for row in tables.numbers(run.folder, run.folder.episodes))


def evaluation_returns(run: RunSummary) -> Points:
    rows = tables.numbers(run.folder, run.folder.metrics)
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


def _labels(everyones: list[dict[str, Any]]) -> Iterator[str]:
    """A setting is named unless all of its peers have it too.

    Each env has its own figure, and another agent's settings are no news beside its name.
    """

    def peers(own: dict[str, Any], key: str) -> tuple[str, str]:
        return own["env.id"], own["agent.name"] * key.startswith(("agent.", "replay."))

    sizes = Counter(peers(own, key) for own in everyones for key in ("", "agent."))
    having = Counter((peers(own, key), key, repr(value)) for own in everyones for key, value in own.items())
    for own in everyones:
        named = [
            f"{key}={value}"
            for key, value in own.items()
            if having[peers(own, key), key, repr(value)] < sizes[peers(own, key)]
        ]
        yield ", ".join(
            [f"{own['agent.name']} on {own['env.id'].removeprefix('harness.envs.driving:')}", *named]
        )
