"""A search's space, rungs and scores, and the config of each of its trials. Nothing here needs Ray."""

import json
import math
import shlex
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness import durable, paths
from harness.config import checking, files, frozen, overrides, schema
from harness.config.schema import Config
from harness.config.sweeps import Dimension, SearchConfig, Space
from harness.errors import Refused
from harness.runs import record, sweeps, tables
from harness.runs.folder import RunFolder, SweepFolder
from harness.runs.sweeps import SweepRecord

DEFAULT_SPACE = {"agent.lr": {"low": 1e-5, "high": 1e-2, "log": True}}
# Trials share their caps, image, code and length.
SEARCHABLE = ["agent.*", "env.kwargs.*", "env.frame_stack", "env.clip_reward", "env.wrappers"]
SEARCHABLE += ["replay.capacity", "seed", "train.envs"]
DIGITS = 4

Values = dict[str, Any]


def read_space(given: Any) -> dict[str, Dimension]:
    """From a YAML file's path, or from what such a file holds."""
    source = "search.space"
    if isinstance(given, str):
        paths.refuse_url(given, "search.space")
        source, text = given, files.read_text(Path(given).expanduser())
        is_mapping = isinstance(files.load(text.encode()), dict)
        # Unlike plain YAML, OmegaConf reads 1e-5 as a number.
        given = OmegaConf.to_container(OmegaConf.create(text)) if is_mapping else []
    try:
        space = checking.validate_as(Space, {"space": DEFAULT_SPACE if given is None else given}).space
        for key in space:
            overrides.check_key(key)
            if key == "agent.name" or not any(fnmatch(key, pattern) for pattern in SEARCHABLE):
                raise Refused(
                    f"{key} is the same for all trials. A search can vary: {', '.join(SEARCHABLE)}."
                )
    except Refused as error:
        raise Refused(f"{source}: {str(error).removeprefix('space.')}") from error
    return space


def values_of(space: dict[str, Dimension], point: Values) -> Values:
    return {key: _value(dimension, point[key]) for key, dimension in space.items()}


def _value(dimension: Dimension, drawn: Any) -> Any:
    """A drawn number is cut to the digits that a person would type."""
    if dimension.choices:
        return dimension.choices[drawn]
    assert dimension.low is not None and dimension.high is not None
    digits = DIGITS + max(0, round(math.log10(abs(drawn) / (dimension.high - dimension.low) or 1)))
    return (
        drawn
        if isinstance(drawn, int)
        else min(max(float(f"{drawn:.{digits}g}"), dimension.low), dimension.high)
    )


def as_overrides(values: Values) -> list[str]:
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in values.items()
    ]


def config_with(base: Config, values: Values) -> Config:
    return schema.validate(plain_with(base, values))


def plain_with(base: Config, values: Values) -> Values:
    """Returns the base's settings with these values in their places, unchecked."""
    plain = base.plain()
    for key, value in values.items():
        *sections, leaf = key.split(".")
        place = plain
        for section in sections:
            place = place.setdefault(section, {})
        place[leaf] = value
    return plain


def rungs(search: SearchConfig, total_steps: int) -> list[float]:
    """The steps at which trials are compared."""
    assert search.grace_steps
    found: list[float] = []
    while (step := search.grace_steps * search.reduction ** len(found)) < total_steps:
        found.append(step)
    return found


def scores(folder: RunFolder, metric: str, at_steps: list[float]) -> list[float]:
    """The metric's first value at or after each of these steps, as far as the run has come."""
    found: list[float] = []
    for row in tables.numbers(folder, folder.metrics):
        while metric in row and len(found) < len(at_steps) and row["step"] >= at_steps[len(found)]:
            found.append(row[metric])
    return found


def last_score(folder: RunFolder, metric: str) -> float | None:
    score = None
    for row in tables.numbers(folder, folder.metrics):
        score = row.get(metric, score)
    return score


def write_best(folder: SweepFolder, sweep: SweepRecord) -> str | None:
    """Of the trials that ran to their end. Returns a sentence on it."""
    search = sweep.checked_settings.search
    scored = [entry for entry in sweeps.entries(folder) if not entry.verdict and entry.score is not None]
    if not scored:
        return None
    best = (max if search.mode == "max" else min)(scored, key=lambda entry: entry.score or 0.0)
    job = folder.job(best.number)
    config = record.read_config(job, record.read(job)).here()
    config = config.but(run=dict.fromkeys(("root", "name", "path_limit")) | {"if_exists": "refuse"})
    durable.replace(folder.best, frozen.dump(config))
    return (
        f"The best trial is {job.name}, with {search.metric} {best.score:g}. "
        f"To train it: python -m harness --config {shlex.quote(str(folder.best))}"
    )
