"""Checkpoints: whole or absent, checked at every read, and never a pickle.

One is written in a side folder, synced, and only then renamed into ckpt/. It is deleted the same way.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from harness import durable, trees
from harness.errors import Corrupt, Diverged
from harness.replay.segments import Span
from harness.runs.folder import FORMAT, RunFolder, require_format
from harness.trees import State
from harness.units import KIB, MIB

MANIFEST, ARRAYS, SUMS = "manifest.json", "state.safetensors", "SHA256SUMS"
MAX_MANIFEST_BYTES = 16 * MIB


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._side = folder.spare / "moving"

    def steps(self) -> list[int]:
        names = (path.name for path in self._folder.checkpoints.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def write(self, step: int, state: State) -> int:
        """Returns the checkpoint's size. Raises Diverged for an agent that holds a NaN or an infinity."""
        if name := next(trees.non_finite(state["agent"]), None):
            raise Diverged(f"At step {step:,} the agent's {name} is not finite. Try a lower agent.lr.")
        shutil.rmtree(self._side, ignore_errors=True)
        try:
            size = write_state(self._side, state, step=step, spans=state["replay"]["spans"])
            durable.rename(self._side, self.path(step))
        finally:
            shutil.rmtree(self._side, ignore_errors=True)
        return size

    def read(self, step: int) -> State:
        state = read_state(self.path(step))
        if state.get("step") != step:
            raise Corrupt(f"it holds step {state.get('step')}")
        if name := next(trees.non_finite(state.get("agent")), None):
            raise Corrupt(f"its {name} is not finite")
        return state

    def spans(self, step: int) -> dict[str, Span]:
        """The records of each replay log that a checkpoint needs."""
        return _read_manifest(self.path(step))[0]["spans"]

    def reject(self, step: int) -> None:
        """Sets a checkpoint aside, until a good one has been written."""
        target = self._folder.spare / f"bad-{step}"
        shutil.rmtree(target, ignore_errors=True)
        durable.rename(self.path(step), target)
        durable.sync_folder(self._folder.checkpoints)

    def rejected(self) -> list[Path]:
        return sorted(self._folder.spare.glob("bad-*"))

    def keep_only(self, newest: int) -> None:
        steps = self.steps()
        for path in [*map(self.path, steps[: max(0, len(steps) - newest)]), *self.rejected()]:
            shutil.rmtree(self._side, ignore_errors=True)
            durable.rename(path, self._side)
            shutil.rmtree(self._side)
        durable.sync_folder(self._folder.checkpoints)

    def path(self, step: int) -> Path:
        return self._folder.checkpoints / str(step)


def weights_sha256(weights: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + b"\0" + weights[name].tobytes())
    return digest.hexdigest()


def write_state(path: Path, state: State, **summary: object) -> int:
    skeleton, arrays = trees.split(state)
    packed = safetensors.numpy.save({str(index): array for index, array in enumerate(arrays)})
    manifest = json.dumps({"format": FORMAT, **summary, "arrays_bytes": len(packed), "state": skeleton})
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise Corrupt("The state has over 16 MiB outside arrays. Return arrays from the env's get_state().")
    files = {MANIFEST: manifest.encode(), ARRAYS: packed}
    files[SUMS] = b"".join(_sum_line(name, content) for name, content in files.items())
    with durable.writing(path):
        path.mkdir()
    for name, content in files.items():
        durable.write(path / name, content)
    durable.sync_folder(path)
    return sum(map(len, files.values()))


def read_state(path: Path) -> State:
    manifest, other_sums = _read_manifest(path)
    packed = _read_file(path / ARRAYS, manifest["arrays_bytes"])
    if _sum_line(ARRAYS, packed) != other_sums:
        raise Corrupt(f"{ARRAYS} fails its checksum")
    try:
        arrays = safetensors.numpy.load(packed)
        state = trees.join(manifest["state"], [arrays[str(index)] for index in range(len(arrays))])
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise Corrupt(f"{ARRAYS} is malformed ({error!r:.200})") from error
    if not isinstance(state, dict):
        raise Corrupt(f"{MANIFEST} holds no state")
    return state


def _read_manifest(path: Path) -> tuple[State, bytes]:
    content, sums = _read_file(path / MANIFEST, MAX_MANIFEST_BYTES), _read_file(path / SUMS, KIB)
    if not sums.startswith(own_sum := _sum_line(MANIFEST, content)):
        raise Corrupt(f"{MANIFEST} fails its checksum")
    try:
        manifest = json.loads(content)
        if not all(type(manifest[key]) is int for key in ("format", "arrays_bytes")):
            raise TypeError("a count is no number")
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise Corrupt(f"{MANIFEST} is malformed ({error!r:.200})") from error
    require_format(manifest["format"], path)
    return manifest, sums.removeprefix(own_sum)


def _read_file(path: Path, max_bytes: int) -> bytes:
    if not path.is_file():
        raise Corrupt(f"{path.name} is missing")
    if path.stat().st_size > max_bytes:
        raise Corrupt(f"{path.name} is longer than the {max_bytes:,} bytes that it may have")
    return path.read_bytes()


def _sum_line(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n".encode()
