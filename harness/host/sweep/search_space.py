"""A search's space, and the config of each of its trials. Nothing here needs Ray."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.config import checking, files, keys, overrides, schema
from harness.config.facts import Fact
from harness.config.schema import Config
from harness.config.sweeps import MAX_JOBS, Dimension, SearchConfig, Space
from harness.errors import Refused
from harness.util import paths

DEFAULT_SPACE = {"agent.lr": {"low": 1e-5, "high": 1e-2, "log": True}}
DIGITS = 4

Values = dict[str, Any]


def read_space(given: Any) -> dict[str, Dimension]:
    """Returns the checked space, from a YAML file's path or from what such a file holds."""
    source = "search.space"
    if isinstance(given, str):
        paths.refuse_url(given, "search.space")
        source = given
        text = files.read_text(Path(given).expanduser())
        is_mapping = isinstance(files.load(text.encode()), dict)
        # Unlike plain YAML, OmegaConf reads 1e-5 as a number.
        given = OmegaConf.to_container(OmegaConf.create(text)) if is_mapping else []
    if given is None:
        given = DEFAULT_SPACE
    try:
        space = checking.validate_as(Space, {"space": given}).space
        for key in space:
            overrides.check_key(key)
            if not keys.search_may_vary(key):
                searchable = ", ".join(keys.patterns(Fact.SEARCHABLE))
                raise Refused(f"{key} is the same for all trials. A search can vary: {searchable}.")
    except Refused as error:
        raise Refused(f"{source}: {str(error).removeprefix('space.')}") from error
    return space


def dimensions(search: SearchConfig) -> dict[str, Dimension]:
    """Returns the space of a search that has been started."""
    return checking.validate_as(Space, {"space": search.space}).space


def distinct_trials(asked: int, space: dict[str, Dimension], say: Callable[[str], None]) -> int:
    """Returns the number of trials, which is less than was asked for if the space has fewer points."""
    points = _count_points(space)
    if points < asked:
        say(f"search.space holds {points:,} different trials, and each is trained once.")
    return min(asked, points)


def _count_points(space: dict[str, Dimension]) -> int:
    """Returns how many different trials the space holds, counted no further than a search's most."""
    count = 1
    for dimension in space.values():
        if dimension.choices:
            count *= len({json.dumps(choice, sort_keys=True) for choice in dimension.choices})
        elif dimension.is_whole:
            count *= int(dimension.high or 0) - int(dimension.low or 0) + 1
        else:
            return MAX_JOBS
    return min(count, MAX_JOBS)


def values_of(space: dict[str, Dimension], point: Values) -> Values:
    """Returns the settings that a point stands for. A point has each choice as its place in the list."""
    return {key: _value(dimension, point[key]) for key, dimension in space.items()}


def _value(dimension: Dimension, drawn: Any) -> Any:
    """Returns the choice at that place, or the drawn number cut to the digits that a person would type."""
    if dimension.choices:
        return dimension.choices[drawn]
    assert dimension.low is not None and dimension.high is not None
    if isinstance(drawn, int):
        return drawn
    # A range that is narrow beside its values, such as 0.9999 to 1, needs more digits.
    times_the_range = abs(drawn) / (dimension.high - dimension.low)
    digits = DIGITS + max(0, round(math.log10(times_the_range or 1)))
    rounded = float(f"{drawn:.{digits}g}")
    return min(max(rounded, dimension.low), dimension.high)


def as_overrides(values: Values) -> list[str]:
    lines = []
    for key, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        lines.append(f"{key}={text}")
    return lines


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
