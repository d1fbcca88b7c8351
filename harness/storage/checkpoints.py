"""Checkpoints: whole or absent, checked at every read, and never a pickle of ours.

One is written in a side folder, synced, and only then renamed into ckpt/. It is deleted the same way.
Others lie in spare/, and a restore looks at those too.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import xxhash

from harness.errors import Corrupt, Diverged, NoGoodCheckpoint
from harness.replay.damage import Span
from harness.storage import arrays, migrations
from harness.storage.folder import RunFolder, require_format
from harness.util import durable, trees
from harness.util.trees import State
from harness.util.units import KIB, MIB
from harness.worker.protocol.messages import Corrupted

MANIFEST = "manifest.json"
ARRAYS = "state.safetensors"
SUMS = "SHA256SUMS"
ARCHIVE = "rllib.zip"  # only from agent=rllib, and full of RLlib's own pickles
# A policy's entries of this name are its plain state. That may hold a time, so it is no weight.
PLAIN_STATE = "$state"
MAX_MANIFEST_BYTES = 16 * MIB
# How the name of a checkpoint in spare/ begins.
SET_ASIDE = "bad"  # It was damaged, or its replay was.
COPY = "dup"  # It is a copy of the only one.
BEFORE_TURN = "pre"  # It is from just before a long update.
SPARE = re.compile(rf"({SET_ASIDE}|{COPY}|{BEFORE_TURN})-(\d+)\+*")


@dataclass(frozen=True)
class Stored:
    """One checkpoint's folder. `is_spare` says that it lies in spare/."""

    step: int
    path: Path
    is_spare: bool = False

    def read(self) -> State:
        """Returns its checked state in today's form, or raises Corrupt."""
        try:
            state = _read_state(self.path)
        except OSError as error:
            raise Corrupt(f"it cannot be read ({error.strerror})") from error
        if state.get("step") != self.step:
            raise Corrupt(f"it holds step {state.get('step')}")
        name = _diverged(state)
        if name:
            raise Corrupt(f"its {name} is not finite")
        return state


class Checkpoints:
    """A run's checkpoints. `tell` is given a report of each one that is found damaged."""

    def __init__(self, folder: RunFolder, tell: Callable[[Corrupted], None] = lambda _: None) -> None:
        self._folder = folder
        self._tell = tell
        self._side = folder.spare / "moving"

    def steps(self) -> list[int]:
        names = (path.name for path in self._folder.checkpoints.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def all(self) -> list[Stored]:
        """Returns them with the newest first, and with those in spare/."""
        found = []
        for path in self._folder.spare.glob("*"):
            name = SPARE.fullmatch(path.name)
            if name:
                found.append(Stored(int(name[2]), path, is_spare=True))
        found += [Stored(step, self.path(step)) for step in self.steps()]
        return sorted(found, key=lambda each: (-each.step, each.is_spare, each.path))

    def write(self, step: int, state: State, files: dict[str, bytes] | None = None) -> int:
        """Writes one, and returns its size. Raises Diverged for weights that hold a NaN or an infinity."""
        size = self.draft(state, files)
        self.publish(step)
        return size

    def draft(self, state: State, files: dict[str, bytes] | None = None) -> int:
        """Writes a checkpoint that counts for nothing until it is published."""
        name = _diverged(state)
        if name:
            raise Diverged(
                f"At step {state['step']:,} the weight {name} is not finite. Try a lower learning rate."
            )
        shutil.rmtree(self._side, ignore_errors=True)
        try:
            return _write_state(self._side, state, files or {})
        except BaseException:
            shutil.rmtree(self._side, ignore_errors=True)
            raise

    def publish(self, step: int, source: Path | None = None) -> None:
        """Renames the draft, or the folder `source`, into ckpt/."""
        if self.path(step).exists():  # A job may end with no step taken since its last checkpoint.
            older = self._folder.spare / "older"
            shutil.rmtree(older, ignore_errors=True)
            durable.rename(self.path(step), older)
            self.publish(step, source)
            shutil.rmtree(older)
        else:
            durable.rename(source or self._side, self.path(step))

    def hold(self, step: int) -> None:
        """Keeps the draft beside the others, for the length of a turn."""
        durable.rename(self._side, self._spare(BEFORE_TURN, step))

    def publish_held(self, step: int) -> None:
        self.publish(step, self._spare(BEFORE_TURN, step))

    def drop_held(self) -> None:
        self._delete(self._folder.spare.glob(f"{BEFORE_TURN}-*"))

    def read(self, step: int) -> State:
        return Stored(step, self.path(step)).read()

    def restore(self, load: Callable[[State, bool], None], *, expected: bool) -> State | None:
        """Returns the newest state that `load` takes without raising Corrupt, or None if there never was one.

        If `load` takes none, it is asked again, and told to forgive what other files have lost.
        """
        stored = self.all()
        problems: dict[Stored, Corrupt] = {}
        tries = [(each, False) for each in stored]
        tries += [(each, True) for each in sorted(stored, key=lambda each: each.is_spare)]
        for each, forgiving in tries:
            try:
                state = each.read()
                load(state, forgiving)
            except Corrupt as problem:
                problems.setdefault(each, problem)
                continue
            self._go_on_from(each, problems)
            return state
        for each, why in problems.items():
            if not each.is_spare:
                self._tell(Corrupted(step=each.step, reason=str(why)))
        if expected or stored:
            raise NoGoodCheckpoint("No good checkpoint is left.")
        return None

    def _go_on_from(self, chosen: Stored, problems: dict[Stored, Corrupt]) -> None:
        """Makes it the newest checkpoint in ckpt/."""
        for other, why in problems.items():
            if other != chosen and other.step >= chosen.step and not other.is_spare:
                self.set_aside(other.step, why)
        if chosen.is_spare:
            self.publish(chosen.step, chosen.path)
        self.drop_held()

    def spans(self, step: int) -> dict[str, Span]:
        """Returns the records of each replay log that a checkpoint needs."""
        return _read_manifest(self.path(step))[0]["spans"]

    def set_aside(self, step: int, problem: Corrupt) -> None:
        """Moves a damaged checkpoint into spare/, and reports it."""
        target = self._spare(SET_ASIDE, step)
        while target.exists():
            target = target.with_name(f"{target.name}+")
        durable.rename(self.path(step), target)
        durable.sync_folder(self._folder.checkpoints)
        self._tell(Corrupted(step=step, reason=str(problem)))

    def keep_only(self, newest: int) -> None:
        """Deletes all but the newest few. Where several are wanted and there is only one, it gets a copy."""
        steps = self.steps()
        copy = None
        if len(steps) == 1 and newest > 1:
            copy = self._spare(COPY, steps[0])
            shutil.rmtree(self._side, ignore_errors=True)
            with durable.writing(copy):
                shutil.copytree(self.path(steps[0]), self._side)
            durable.sync_files(list(self._side.iterdir()))
            shutil.rmtree(copy, ignore_errors=True)
            durable.rename(self._side, copy)
        older = steps[: max(0, len(steps) - newest)]
        older_copies = set(self._folder.spare.glob(f"{COPY}-*")) - {copy}
        self._delete([*map(self.path, older), *older_copies])
        durable.sync_folder(self._folder.checkpoints)

    def _delete(self, paths: Iterable[Path]) -> None:
        for path in list(paths):
            shutil.rmtree(self._side, ignore_errors=True)
            durable.rename(path, self._side)
            shutil.rmtree(self._side)

    def _spare(self, kind: str, step: int) -> Path:
        return self._folder.spare / f"{kind}-{step}"

    def path(self, step: int) -> Path:
        return self._folder.checkpoints / str(step)


def without_plain_state(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: array for name, array in weights.items() if not name.startswith(PLAIN_STATE)}


def weights_sha256(weights: dict[str, np.ndarray]) -> str:
    return arrays_sha256(without_plain_state(weights))


def arrays_sha256(weights: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + b"\0")
        digest.update(np.ascontiguousarray(weights[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def summarize(state: State | None) -> State:
    """Returns what run.json says of a checkpoint, or of a run that has none."""
    if not state:
        return {}
    digest = weights_sha256(state["weights"]) if without_plain_state(state["weights"]) else None
    return {
        "step": state["step"],
        "recent_return": state["recent_return"],
        "end_reason": state["end_reason"],
        "weights_sha256": digest,
    }


def _diverged(state: State) -> str | None:
    """Names a weight that is not finite, unless it is `unbounded` from the start, as a mask is."""
    names = trees.non_finite(without_plain_state(state["weights"]))
    return next((name for name in names if name not in state.get("unbounded", ())), None)


def _places(weights: dict[str, np.ndarray], parts: list[np.ndarray]) -> dict[str, int]:
    """Returns each weight's number among the parts. Most are there already, and the others are added."""

    def key(array: np.ndarray) -> object:
        return array.shape, array.dtype, xxhash.xxh3_128_digest(array.data)

    shapes = {array.shape for array in weights.values()}
    known = {key(part): place for place, part in enumerate(parts) if part.shape in shapes}
    places = {}
    for name, weight in weights.items():
        array = np.asarray(weight, order="C")
        place = known.get(key(array))
        if place is None:
            place = len(parts)
            parts.append(array)
        places[name] = place
    return places


def _write_state(path: Path, state: State, others: dict[str, bytes]) -> int:
    skeleton, parts = trees.split({name: part for name, part in state.items() if name != "weights"})
    contents = {"weights": _places(state["weights"], parts), "state": skeleton}
    text = json.dumps(skeleton).encode()
    if len(text) > MAX_MANIFEST_BYTES // 2:  # It then goes among the arrays, and the manifest has its place.
        contents["state"] = len(parts)
        parts.append(np.frombuffer(text, np.uint8))
    with durable.writing(path):
        path.mkdir()
    digests = {ARRAYS: arrays.write(path / ARRAYS, parts)}
    for name, content in others.items():
        durable.write(path / name, content)
    sizes = {name: (path / name).stat().st_size for name in (ARRAYS, *others)}
    spans = state["replay"]["spans"] if "replay" in state else None
    manifest = json.dumps(
        {"format": migrations.CHECKPOINT_FORMAT, "sizes": sizes, "spans": spans, **contents}
    ).encode()
    durable.write(path / MANIFEST, manifest)
    sums = b"".join(_sum_line(path / name, digests.get(name)) for name in (MANIFEST, *sizes))
    durable.write(path / SUMS, sums)
    durable.sync_folder(path)
    return sum(sizes.values()) + len(manifest) + len(sums)


def _read_state(path: Path) -> State:
    manifest, sums = _read_manifest(path)
    for name, size in manifest["sizes"].items():
        line = _sum_line(_sized(path / name, size))
        if not sums.startswith(line):
            raise Corrupt(f"{name} fails its checksum")
        sums = sums.removeprefix(line)
    try:
        files = {name: path / name for name in manifest["sizes"]}
        parts = arrays.read(files.pop(ARRAYS))
        skeleton = manifest["state"]
        if type(skeleton) is int:
            skeleton = json.loads(parts[skeleton].tobytes())
        state = trees.join(skeleton, parts)
        places = manifest["weights"] if manifest["format"] > 1 else {}  # Format 1 has them in its agent.
        weights = {name: parts[place] for name, place in places.items()}
        state = migrations.checkpoint(state | {"weights": weights}, manifest["format"])
    except (
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise Corrupt(f"{ARRAYS} is malformed ({error!r:.200})") from error
    if sums:
        raise Corrupt(f"{SUMS} is malformed")
    return state | {"files": {name: file.read_bytes() for name, file in files.items()}}


def _read_manifest(path: Path) -> tuple[State, bytes]:
    """Returns the checked manifest, and the lines with the checksums of the other files."""
    content = _sized(path / MANIFEST, MAX_MANIFEST_BYTES).read_bytes()
    sums = _sized(path / SUMS, KIB).read_bytes()
    own_sum = _sum_line(path / MANIFEST)
    if not sums.startswith(own_sum):
        raise Corrupt(f"{MANIFEST} fails its checksum")
    try:
        manifest = json.loads(content)
        require_format(manifest["format"], path, migrations.CHECKPOINT_FORMAT)
        for name, size in manifest["sizes"].items():
            if name not in (ARRAYS, ARCHIVE) or type(size) is not int:
                raise ValueError("it names a file that no checkpoint has")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise Corrupt(f"{MANIFEST} is malformed ({error!r:.200})") from error
    return manifest, sums.removeprefix(own_sum)


def _sized(path: Path, max_bytes: int) -> Path:
    """Returns the path, or raises Corrupt if the file is missing or too long."""
    if not path.is_file():
        raise Corrupt(f"{path.name} is missing")
    if path.stat().st_size > max_bytes:
        raise Corrupt(f"{path.name} is longer than the {max_bytes:,} bytes that it may have")
    return path


def _sum_line(path: Path, digest: str | None = None) -> bytes:
    if not digest:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{digest}  {path.name}\n".encode()
