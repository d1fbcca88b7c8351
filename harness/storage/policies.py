"""A policy as one checksummed safetensors file: a snapshot, the best so far, or a run's first weights."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from harness.errors import Corrupt, HarnessError, Refused
from harness.storage.arrays import read_named, replace_named
from harness.storage.checkpoints import Checkpoints, arrays_sha256
from harness.storage.folder import RunFolder
from harness.storage.scoring import Score
from harness.util import durable, trees
from harness.util.trees import State

WRAPPERS = "$wrappers."
EXTRAS = "$extras"  # a tree as JSON, whose arrays follow as $extras.0, $extras.1 and so on
SUFFIX = ".safetensors"
MOST_STEPS_NAMED = 12


@dataclass(frozen=True)
class Judgement:
    """How the best policy last held its place."""

    score: Score
    step: int  # that training had reached then
    settings_sha256: str
    env_state_sha256: str
    has_displaced: bool  # the file at `displaced_path`, at the end of the run

    def as_tree(self) -> State:
        played = [list(episode) if episode else None for episode in self.score.played]
        return vars(self) | {"score": {"max_steps": self.score.max_steps, "played": played}}

    @staticmethod
    def of_tree(tree: State) -> "Judgement":
        fields: State = tree | {"score": Score.of(**tree["score"])}
        return Judgement(**fields)


@dataclass(frozen=True)
class Policy:
    weights: dict[str, np.ndarray]
    step: int
    mean_return: float = np.nan
    statistics: State = field(default_factory=dict)  # of the env's normalizing wrappers
    env_state: Any = None  # what outlives an episode, such as a curriculum's level
    holds_env_state: bool = False  # An older file does not, so its None says nothing.
    judgement: Judgement | None = None

    def pack(self) -> bytes:
        return safetensors.numpy.save(self.as_arrays())

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Returns all that its file holds, without copying a weight."""
        arrays = {name: np.asarray(array, order="C") for name, array in self.weights.items()}
        arrays |= {"$step": np.array(self.step), "$mean_return": np.array(self.mean_return)}
        arrays |= {WRAPPERS + name: np.asarray(value, order="C") for name, value in self.statistics.items()}
        extras: State = {}
        if self.holds_env_state:
            extras["env_state"] = self.env_state
        if self.judgement:
            extras["judgement"] = self.judgement.as_tree()
        if extras:
            arrays |= _extras_as_arrays(extras)
        return arrays | {"$sha256": _checksum(arrays)}

    @staticmethod
    def unpack(content: bytes, source: str | os.PathLike[str]) -> "Policy":
        return _checked(lambda: safetensors.numpy.load(content), source)


def read(path: Path) -> Policy:
    """Large weights are views of the file, and so take no memory."""
    return _checked(lambda: read_named(path), path)


def write(path: Path, policy: Policy) -> None:
    replace_named(path, policy.as_arrays())


def latest(folder: RunFolder) -> Policy:
    return _of_state(checkpoint_state(folder))


def at(folder: RunFolder, step: int | None, envs: int = 1) -> Policy:
    """Returns the policy of a snapshot or a checkpoint, or with None the latest. See `nearest` for `envs`."""
    if step is None:
        return latest(folder)
    snapshots = snapshot_paths(folder)
    checkpoints = [each.step for each in Checkpoints(folder).all()]
    step = nearest(folder, step, [*snapshots, *checkpoints], envs, "snapshot or checkpoint")
    if step in snapshots:
        try:
            return read(snapshots[step])
        except Corrupt:
            if step not in checkpoints:
                raise
    return _of_state(checkpoint_state(folder, step))


def nearest(folder: RunFolder, step: int, kept: list[int], envs: int, what: str) -> int:
    """Returns the kept step that stands for this one, or raises Refused.

    Envs step together, so with three of them, what is due at step 1,000 is kept at 1,002.
    """
    found = [each for each in kept if step <= each < step + envs]
    if found:
        return min(found)
    by_distance = sorted(set(kept), key=lambda each: abs(each - step))
    near = sorted(by_distance[:MOST_STEPS_NAMED])
    unnamed = len(by_distance) - len(near)
    more = f", and {unnamed:,} more" if unnamed else ""
    has = f"It has: {', '.join(map(str, near))}{more}." if near else "It has none."
    raise Refused(f"{folder.path} has no {what} at step {step}. {has}")


def checkpoint_state(folder: RunFolder, step: int | None = None) -> State:
    """Returns the state at that step, or the latest. It needs no replay, so a set-aside one will do."""
    for stored in Checkpoints(folder).all():
        with suppress(Corrupt):  # A live run may be deleting it.
            if step in (None, stored.step):
                return stored.read()
    where = "" if step is None else f" at step {step}"
    raise HarnessError(f"{folder.path} has no good checkpoint{where}.")


def snapshot_paths(folder: RunFolder) -> dict[int, Path]:
    return {int(path.stem): path for path in folder.snapshots.glob(f"*{SUFFIX}") if path.stem.isdecimal()}


def keep_snapshot(folder: RunFolder, policy: Policy) -> None:
    if not folder.snapshots.is_dir():
        with durable.writing(folder.snapshots):
            folder.snapshots.mkdir()
        durable.sync_folder(folder.path)
    write(folder.snapshots / f"{policy.step}{SUFFIX}", policy)


def best(folder: RunFolder) -> Policy | None:
    return read(folder.best) if folder.best.exists() else None


def displaced_path(folder: RunFolder) -> Path:
    """Names where the evaluations' best policy waits, once the run's end has changed the choice."""
    return folder.spare / f"best-before-end{SUFFIX}"


def _checked(load: Callable[[], dict[str, np.ndarray]], source: str | os.PathLike[str]) -> Policy:
    with suppress(KeyError, TypeError, ValueError, safetensors.SafetensorError):
        arrays = load()
        if np.array_equal(arrays.pop("$sha256"), _checksum(arrays)):
            return _of_arrays(arrays)
    raise Corrupt(f"{source} fails its checksum.")


def _extras_as_arrays(extras: State) -> dict[str, np.ndarray]:
    skeleton, arrays = trees.split(extras)
    named = {f"{EXTRAS}.{place}": array for place, array in enumerate(arrays)}
    return named | {EXTRAS: np.frombuffer(json.dumps(skeleton).encode(), np.uint8)}


def _pop_extras(arrays: dict[str, np.ndarray]) -> State:
    if EXTRAS not in arrays:
        return {}
    skeleton = json.loads(arrays.pop(EXTRAS).tobytes())
    count = sum(name.startswith(f"{EXTRAS}.") for name in arrays)
    return trees.join(skeleton, [arrays.pop(f"{EXTRAS}.{place}") for place in range(count)])


def _of_arrays(arrays: dict[str, np.ndarray]) -> Policy:
    """Takes out all else that a file holds, which leaves the weights."""
    step = int(arrays.pop("$step"))
    mean_return = float(arrays.pop("$mean_return"))
    names = [name for name in arrays if name.startswith(WRAPPERS)]
    statistics = {name.removeprefix(WRAPPERS): arrays.pop(name) for name in names}
    extras = _pop_extras(arrays)
    judgement = Judgement.of_tree(extras["judgement"]) if "judgement" in extras else None
    return Policy(
        weights=arrays,
        step=step,
        mean_return=mean_return,
        statistics=statistics,
        env_state=extras.get("env_state"),
        holds_env_state="env_state" in extras,
        judgement=judgement,
    )


def _of_state(state: State) -> Policy:
    statistics = state.get("statistics", {})  # A job with no envs has none.
    return Policy(state["weights"], state["step"], statistics=statistics)


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(arrays_sha256(arrays)), np.uint8)
