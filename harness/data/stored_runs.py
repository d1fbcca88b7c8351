"""Reads the replay or the recordings of a stored run, in the env's own units. It changes no file."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.config import schema
from harness.config.agents import CustomConfig
from harness.data.changes import AGENTS_REWARDS, CLIPPED_REWARDS, Changes
from harness.data.pieces import Column, Episode, Piece, Start, Steps, steps_each
from harness.data.units import TOLERANCE, Units
from harness.envs.spec import Interface, Spec
from harness.errors import Refused
from harness.replay import format1
from harness.replay.damage import Unreadable
from harness.replay.store import IDLE, Store
from harness.storage import policies
from harness.storage.folder import RunFolder
from harness.storage.record import Record


@dataclass(frozen=True)
class Origin:
    """How a run's stored values are to be read."""

    units: Units
    in_replay: Changes
    in_recordings: Changes  # These have the rewards as the wrappers gave them.

    @staticmethod
    def of(run: Record, footprint: dict[str, Any]) -> "Origin":
        if not footprint.get("interface"):
            raise Refused(
                "The run has not noted its env's spaces. If it has a replay, make a dataset of that with "
                "`export RUN --format minari`."
            )
        config = schema.validate(run.config)
        interface = Interface.model_validate(footprint["interface"])
        spec = Spec.model_validate(footprint["spec"])
        changes = Changes.of(config.env, interface)
        settings = list(changes.settings)
        for parent in run.provenance.parents:  # A fork's replay may still hold its parents' steps.
            settings += Changes.of(schema.validate(parent.config).env, interface).settings
        unclipped = [each for each in changes.settings if each != CLIPPED_REWARDS]
        # An older run has not noted whether its agent has rewards of its own.
        if footprint.get("has_own_rewards") is not False and isinstance(config.agent, CustomConfig):
            settings.append(AGENTS_REWARDS)
        return Origin(
            units=Units(spec, interface, scales_actions=not config.agent.uses_env_spaces),
            in_replay=changes.but(settings=list(dict.fromkeys(settings))),
            in_recordings=changes.but(settings=unclipped),
        )


def replay_pieces(folder: RunFolder, units: Units, step: int | None = None) -> Iterator[Piece]:
    """Yields the replay of the checkpoint at `step`, or of the newest: env by env, the oldest steps first."""
    state = policies.checkpoint_state(folder, step).get("replay")
    if not state:
        raise Refused("The run keeps no replay.")
    if format1.is_old(state):
        raise Refused("The run's replay is in an older format. Resume the run for one more step first.")
    with closing(Store.load(folder.replay, state)) as store:
        try:
            for env in range(store.layout.envs):
                yield from _pieces_of_env(store, env, units)
        except Unreadable as damage:
            raise Refused(
                f"The run cannot be read: {damage}, or missing. If it is training, stop it. Or else, try "
                "`python -m harness verify RUN --repair`."
            ) from damage


def _pieces_of_env(store: Store, env: int, units: Units) -> Iterator[Piece]:
    envs = store.layout.envs
    first, end = store.window
    own = range(first + (env - first) % envs, end, envs)
    size = steps_each(units.spec)
    expected = None  # the number and the episode of a step that would follow on from the last
    for start in range(0, len(own), size):
        numbers = np.array(own[start : start + size])
        numbers = numbers[~store.lost.has(numbers)]
        records = store.records(numbers)
        is_active = records["episode"] != IDLE
        numbers = numbers[is_active]
        records = records[is_active]
        if not len(numbers):
            continue
        breaks = np.flatnonzero((np.diff(numbers) != envs) | (np.diff(records["episode"]) != 0)) + 1
        for unbroken, steps in zip(np.split(numbers, breaks), np.split(records, breaks), strict=True):
            episode = int(steps["episode"][0])
            if expected != (unbroken[0], episode):
                seen = units.write_observations(store.seen_before(int(unbroken[0])))
                yield Start(f"episode {episode:,}", seen, is_reset=bool(steps["age"][0] == 0))
            yield Steps(
                observations=units.write_observations(store.seen_after(unbroken)),
                actions=units.write_actions(steps["action"]),
                rewards=steps["reward"],
                terminated=steps["terminated"],
                truncated=np.zeros(len(steps), bool),
            )
            expected = (unbroken[-1] + envs, episode)


def recorded_pieces(paths: list[Path], units: Units, *, is_guess: bool) -> Iterator[Piece]:
    """Yields recorded episodes. `is_guess` says that `units` are not known to be those of their run."""
    spec = units.spec
    for path in paths:
        with ExitStack() as files:
            archive = files.enter_context(zipfile.ZipFile(path))
            names = [*spec.observation, "action", "reward", "terminated", "truncated"]
            columns = {name: _column(files.enter_context(_member(archive, name)), path) for name in names}
            episode = Episode(
                name=path.name,
                observations=columns,
                actions=[columns["action"]],
                rewards=columns["reward"],
                terminated=columns["terminated"],
                truncated=columns["truncated"],
            )
            for piece in episode.pieces(spec, [spec.actions.shape]):
                piece = replace(piece, observations=units.write_observations(piece.observations))
                if isinstance(piece, Steps):
                    if is_guess:
                        _require_agents_form(piece.actions[0], units, path)
                    piece = replace(piece, actions=units.write_actions(piece.actions[0]))
                yield piece


def _require_agents_form(actions: np.ndarray, units: Units, path: Path) -> None:
    """Refuses actions that writing them for the env would clip or round."""
    if not np.isfinite(actions).all():
        raise Refused(f"An action in {path.name} is not finite.")
    written = units.read_actions(units.write_actions(actions))
    are_whole_numbers = any(np.dtype(part.action_dtype).kind != "f" for part in units.action_parts)
    if units.spec.actions.numbers and are_whole_numbers:
        written = actions.clip(-1, 1)
    if not np.allclose(written, actions, 0, TOLERANCE**0.5):
        raise Refused(
            f"An action in {path.name} is outside the range in which this agent acts. Name the recordings "
            "where they lie in their run, which knows their units."
        )


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    if f"{name}.npy" not in archive.namelist():
        file_name = Path(str(archive.filename)).name
        raise Refused(f"{file_name} has no array {name}. It has: {', '.join(archive.namelist()):.300}.")
    return archive.open(f"{name}.npy")


def _column(file: IO[bytes], path: Path) -> Column:
    name = f"{file.name.removesuffix('.npy')} in {path.name}"
    np.lib.format.read_magic(file)
    shape, is_by_columns, dtype = np.lib.format.read_array_header_1_0(file)
    if is_by_columns or dtype.kind not in "biuf":
        raise Refused(f"{name} is no array of numbers in C's order.")
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    return Column(name, shape, lambda count: np.frombuffer(file.read(count * row_bytes), dtype))
