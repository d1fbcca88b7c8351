"""Reads a Minari dataset in pieces.

Minari's own reader holds whole episodes in memory, and may make the env that a dataset names, which runs
code. So this reads the files themselves.
"""

import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from harness.data.changes import Changes
from harness.data.pieces import Column, Data, Episode, Piece
from harness.data.sources import METADATA, OURS
from harness.data.units import NO_BOUND, TOLERANCE, Units
from harness.envs.spec import MASK
from harness.envs.wrapping.conversions import Path as Keys
from harness.errors import Refused
from harness.util.units import MIB, show_bytes

NOT_FROM_RESET = "lacks_first_steps"  # an episode's attribute
MAX_METADATA_BYTES = 64 * MIB


class StoredEpisode(Protocol):
    name: str
    is_reset: bool

    def column(self, keys: Keys) -> Column | None:
        """Returns the array that these keys lead to, if there is one."""


def read(folder: Path, units: Units) -> Data:
    """Returns the dataset in the folder `data`. Raises Refused if its actions are not the env's."""
    if (folder / METADATA).stat().st_size > MAX_METADATA_BYTES:
        raise Refused(f"Its {METADATA} is larger than {show_bytes(MAX_METADATA_BYTES)}.")
    metadata = json.loads((folder / METADATA).read_text("utf-8-sig"))
    if "action_space" in metadata:
        _require_same_actions(json.loads(metadata["action_space"]), units)
    kind = metadata["data_format"]
    count = metadata["total_episodes"]
    episodes: Iterator[StoredEpisode]
    if kind == "hdf5":
        from harness.data import hdf5

        episodes = hdf5.episodes(folder, count, NOT_FROM_RESET)
    elif kind in ("arrow", "parquet"):
        from harness.data import arrow

        episodes = arrow.episodes(folder, count, kind)
    else:
        raise Refused(f"Its format is {kind!r:.40}, and not hdf5, arrow or parquet.")
    changes = Changes.model_validate(metadata.get(OURS, {}).get("changes", {}))
    bounds = _bounds(json.loads(metadata.get("observation_space", "{}")), units)
    return Data(_pieces(episodes, units), changes, bounds)


def _pieces(episodes: Iterator[StoredEpisode], units: Units) -> Iterator[Piece]:
    action_shapes = [part.action_shape for part in units.action_parts]
    for stored in episodes:
        observations = {}
        for name, part in units.spec.inputs.items():
            column = _column(stored, ["observations", *units.interface.paths[name]])
            observations[name] = _decoded(column, part.shape)
        if MASK in units.spec.observation:
            observations[MASK] = _mask(stored)
        episode = Episode(
            name=stored.name,
            observations=observations,
            actions=[_column(stored, ["actions", *path]) for path in units.action_paths],
            rewards=_column(stored, ["rewards"]),
            terminated=_column(stored, ["terminations"]),
            truncated=_column(stored, ["truncations"]),
            is_reset=stored.is_reset,
        )
        yield from episode.pieces(units.spec, action_shapes)


def _column(stored: StoredEpisode, keys: Keys) -> Column:
    column = stored.column(keys)
    if not column:
        raise Refused(f"Its {stored.name} has no array {'/'.join(map(str, keys))}, which this env needs.")
    return column


def _mask(stored: StoredEpisode) -> Column:
    column = stored.column(["observations", MASK]) or stored.column(["infos", MASK])
    if not column:
        raise Refused(
            f"The env gives an action mask, and {stored.name} has no {MASK} in its observations or infos. "
            "To train without masks, set env.action_mask=false."
        )
    return column


def _decoded(column: Column, shape: tuple[int, ...]) -> Column:
    """Returns a column of pictures as arrays, if Minari has stored them as JPEG files."""
    is_flat = len(column.shape) == 1 or (len(column.shape) == 2 and column.shape[1] != math.prod(shape))
    if not (column.holds_bytes and is_flat and len(shape) >= 2):
        return column

    def take(count: int) -> np.ndarray:
        return np.stack([_picture(bytes(each), column.name, shape) for each in column.take(count)])

    return Column(column.name, (column.shape[0], *shape), take)


def _picture(content: bytes, name: str, shape: tuple[int, ...]) -> np.ndarray:
    from PIL import Image

    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        found = (image.height, image.width, len(image.getbands()))
        if found != (*shape, 1)[:3]:
            raise Refused(f"Each row of {name} has the shape {found}, and the env has {shape}.")
        return np.asarray(image)


def _space_at(described: dict[str, Any], path: Keys) -> dict[str, Any]:
    """Returns Minari's description of one array of a space, which is empty if the space has none there."""
    for key in path:
        inner = described.get("subspaces", {})
        if isinstance(inner, list):
            inner = {str(place): each for place, each in enumerate(inner)}
        described = inner.get(str(key), {})
    return described


def _bounds(described: dict[str, Any], units: Units) -> dict[str, tuple[Any, Any]]:
    bounds = {}
    for name in units.spec.inputs:
        space = _space_at(described, units.interface.paths[name])
        if "low" in space:
            bounds[name] = (space["low"], space["high"])
        elif "start" in space:
            counts = space["nvec"] if "nvec" in space else space["n"]
            bounds[name] = (space["start"], np.add(space["start"], counts) - 1)
    return bounds


def _require_same_actions(described: dict[str, Any], units: Units) -> None:
    """Refuses another action space, since the same numbers would mean other actions there."""
    for path, space in zip(units.action_paths, units.action_spaces, strict=True):
        if not _is_same(_space_at(described, path), space):
            raise Refused(
                f"Its action space is {_shown(described):.300}, and the env takes {units.spec.actions.space}."
            )


def _shown(described: dict[str, Any]) -> str:
    """Returns a space as Gymnasium shows it, or as it is stored if it describes none."""
    from minari.serialization import deserialize_space

    try:
        return str(deserialize_space(described))
    except (AssertionError, LookupError, NotImplementedError, TypeError, ValueError):
        return json.dumps(described)


def _is_same(theirs: dict[str, Any], space: spaces.Space[Any]) -> bool:
    if theirs.get("type") != type(space).__name__:
        return False
    for name in theirs.keys() & {"low", "high", "n", "nvec", "start"}:
        own = np.ravel(getattr(space, name)).astype(float).clip(-NO_BOUND, NO_BOUND)
        other = np.ravel(theirs[name]).astype(float).clip(-NO_BOUND, NO_BOUND)
        if own.shape != other.shape or not np.allclose(own, other, TOLERANCE, 0):
            return False
    return True
