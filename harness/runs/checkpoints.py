"""Checkpoints: whole or absent, checked at every read, and never a pickle of ours.

One is written in a side folder, synced, and only then renamed into ckpt/. It is deleted the same way.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors

from harness import durable, trees
from harness.errors import Corrupt, Diverged, NoGoodCheckpoint
from harness.replay.segments import Span
from harness.runs import arrays
from harness.runs.folder import FORMAT, RunFolder, require_format
from harness.trees import State
from harness.units import KIB, MIB

MANIFEST, ARRAYS, SUMS = "manifest.json", "state.safetensors", "SHA256SUMS"
ARCHIVE = "rllib.zip"  # only from agent=rllib, and full of RLlib's own pickles
MAX_MANIFEST_BYTES = 16 * MIB


class Checkpoints:
    def __init__(self, folder: RunFolder, tell: Callable[..., None] = lambda *_, **__: None) -> None:
        self._folder, self._tell = folder, tell
        self._side = folder.spare / "moving"

    def steps(self) -> list[int]:
        names = (path.name for path in self._folder.checkpoints.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def write(self, step: int, state: State, files: dict[str, bytes] | None = None) -> int:
        """Returns the checkpoint's size. Raises Diverged for an agent that holds a NaN or an infinity."""
        if name := next(trees.non_finite(state["agent"]), None):
            raise Diverged(f"At step {step:,} the agent's {name} is not finite. Try a lower agent.lr.")
        shutil.rmtree(self._side, ignore_errors=True)
        try:
            size = _write_state(self._side, state, files or {})
            durable.rename(self._side, self.path(step))
        finally:
            shutil.rmtree(self._side, ignore_errors=True)
        return size

    def read(self, step: int) -> State:
        state = _read_state(self.path(step))
        if state.get("step") != step:
            raise Corrupt(f"it holds step {state.get('step')}")
        if name := next(trees.non_finite(state.get("agent")), None):
            raise Corrupt(f"its {name} is not finite")
        return state

    def restore(self, load: Callable[[State], None], *, expected: bool) -> State | None:
        """The newest state that `load` takes without raising Corrupt. None only if there never was one."""
        for step in reversed(self.steps()):
            try:
                load(state := self.read(step))
            except Corrupt as problem:
                self.reject(step, problem)
            else:
                return state
        if expected or self._rejected():
            raise NoGoodCheckpoint("No good checkpoint is left.")
        return None

    def spans(self, step: int) -> dict[str, Span]:
        """The records of each replay log that a checkpoint needs."""
        return _read_manifest(self.path(step))[0]["spans"]

    def reject(self, step: int, problem: Corrupt) -> None:
        """Sets a checkpoint aside, until a good one has been written."""
        target = self._folder.spare / f"bad-{step}"
        shutil.rmtree(target, ignore_errors=True)
        durable.rename(self.path(step), target)
        durable.sync_folder(self._folder.checkpoints)
        self._tell("corrupt", step=step, reason=str(problem))

    def _rejected(self) -> list[Path]:
        return sorted(self._folder.spare.glob("bad-*"))

    def keep_only(self, newest: int) -> None:
        steps = self.steps()
        for path in [*map(self.path, steps[: max(0, len(steps) - newest)]), *self._rejected()]:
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


def summarize(state: State | None) -> State:
    """What run.json says of a checkpoint, or of a run that has none."""
    if not state:
        return {"step": 0, "weights_sha256": None, "recent_return": None}
    digest = weights_sha256(state["agent"]["weights"])
    return {"step": state["step"], "weights_sha256": digest, "recent_return": state["recent_return"]}


def _write_state(path: Path, state: State, others: dict[str, bytes]) -> int:
    skeleton, parts = trees.split(state)
    with durable.writing(path):
        path.mkdir()
    arrays.write(path / ARRAYS, parts)
    for name, content in others.items():
        durable.write(path / name, content)
    sizes = {name: (path / name).stat().st_size for name in (ARRAYS, *others)}
    spans = state.get("replay", {}).get("spans")
    manifest = json.dumps({"format": FORMAT, "sizes": sizes, "spans": spans, "state": skeleton}).encode()
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise Corrupt("The state has over 16 MiB outside arrays. Return arrays from the env's get_state().")
    durable.write(path / MANIFEST, manifest)
    with ThreadPoolExecutor(1) as beside:  # The disk and the checksum each take a while.
        syncing = beside.submit(durable.sync_file, path / ARRAYS)
        sums = b"".join(_sum_line(path / name) for name in (MANIFEST, *sizes))
    syncing.result()
    durable.write(path / SUMS, sums)
    durable.sync_folder(path)
    return sum(sizes.values()) + len(manifest) + len(sums)


def _read_state(path: Path) -> State:
    manifest, sums = _read_manifest(path)
    for name, size in manifest["sizes"].items():
        if not sums.startswith(line := _sum_line(_sized(path / name, size))):
            raise Corrupt(f"{name} fails its checksum")
        sums = sums.removeprefix(line)
    try:
        files = {name: path / name for name in manifest["sizes"]}
        state = trees.join(manifest["state"], arrays.read(files.pop(ARRAYS)))
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise Corrupt(f"{ARRAYS} is malformed ({error!r:.200})") from error
    if sums or not isinstance(state, dict):
        raise Corrupt(f"{SUMS if sums else MANIFEST} is malformed")
    return state | {"files": {name: file.read_bytes() for name, file in files.items()}}


def _read_manifest(path: Path) -> tuple[State, bytes]:
    """Also returns the checksums of the other files."""
    content, sums = (
        _sized(path / MANIFEST, MAX_MANIFEST_BYTES).read_bytes(),
        _sized(path / SUMS, KIB).read_bytes(),
    )
    if not sums.startswith(own_sum := _sum_line(path / MANIFEST)):
        raise Corrupt(f"{MANIFEST} fails its checksum")
    try:
        manifest = json.loads(content)
        require_format(manifest["format"], path)
        if not all(
            name in (ARRAYS, ARCHIVE) and type(size) is int for name, size in manifest["sizes"].items()
        ):
            raise ValueError("it names a file that no checkpoint has")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise Corrupt(f"{MANIFEST} is malformed ({error!r:.200})") from error
    return manifest, sums.removeprefix(own_sum)


def _sized(path: Path, max_bytes: int) -> Path:
    if not path.is_file():
        raise Corrupt(f"{path.name} is missing")
    if path.stat().st_size > max_bytes:
        raise Corrupt(f"{path.name} is longer than the {max_bytes:,} bytes that it may have")
    return path


def _sum_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n".encode()
