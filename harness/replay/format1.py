"""Reads replay as format 1 stored it: logs for each env, one file a segment, and no parity."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
import zstandard

from harness.errors import Corrupt
from harness.replay.damage import Span
from harness.replay.layout import CHUNK_INDEX, Layout
from harness.replay.observations import Observation
from harness.replay.rows import RowFormat
from harness.replay.store import Store
from harness.util.trees import State
from harness.util.units import MIB

FILE = re.compile(r"[a-z]+\d*-\d+\.bin")
PIECE_BYTES = 8 * MIB
PIECE_STEPS = 1024


class OldStore:
    """A store of format 1.

    A step's `episode` field numbers the observation that was acted on, among its own env's.
    """

    def __init__(self, folder: Path, state: State) -> None:
        self._folder = folder
        self._state = state
        layout = Layout.model_validate(state["layout"])
        self._layout = layout
        self._per_chunk = max(1, layout.chunk_bytes // max(1, layout.frame_dtype.itemsize))
        self._first, self._end = state["spans"]["steps"]

    def problems(self) -> Iterator[str]:
        """Reads all that this state needs, and yields a sentence for each damaged piece."""
        for rows in self._pieces(self._first // self._layout.envs):
            try:
                self._read(rows)
            except Corrupt as damage:
                yield str(damage)

    def convert(self, beat: Callable[[], None]) -> tuple[Store, list[str]]:
        """Copies the window into a new store beside it. Also returns the damage that cost transitions."""
        layout = self._layout
        problems = []
        lost = []
        start = self._first // layout.envs - layout.frame_stack
        store = Store(self._folder, layout, start * layout.envs)
        store.cut()
        for rows in self._pieces(start):
            beat()
            try:
                steps, before, after = self._read(rows)
            except Corrupt as damage:
                problems.append(str(damage))
                lost.append((rows.start * layout.envs, (rows.stop + layout.frame_stack) * layout.envs))
                steps = np.zeros((len(rows), layout.envs), layout.step_dtype)
                before = after = self._blank(steps.shape)
            for at, row in enumerate(steps):
                begins = (row["age"] == 0) | (rows[at] == start)
                for env in np.flatnonzero(begins).tolist():
                    store.begin(env, {name: part[at, env] for name, part in before.items()})
                seen = {name: part[at] for name, part in after.items()}
                store.add(row["action"], row["reward"], row["terminated"], seen)
        for env, state in enumerate(self._state["envs"]):
            try:
                if not state["age"]:
                    store.begin(env, self._observations(env, np.array([state["count"] - 1])))
            except Corrupt:
                store.wants_beginnings = True
        for span in lost:
            store.lose(span)
        return store, problems

    def _pieces(self, start: int) -> list[range]:
        layout = self._layout
        steps = min(PIECE_STEPS, PIECE_BYTES // layout.bytes_per_transition(1))
        stride = max(1, steps // layout.envs)
        end = self._end // layout.envs
        return [range(row, min(end, row + stride)) for row in range(start, end, stride)]

    def _read(self, rows: range) -> tuple[np.ndarray, Observation, Observation]:
        """Returns each env's steps, with the observations before and after.

        Steps before the window are made up, so that they lead to the frames that its first stacks hold.
        """
        layout = self._layout
        numbers = np.arange(rows.start * layout.envs, rows.stop * layout.envs).reshape(-1, layout.envs)
        steps = np.zeros(numbers.shape, layout.step_dtype)
        steps[numbers >= self._first] = self._steps(max(self._first, numbers[0, 0]), numbers[-1, -1] + 1)
        before = self._blank(numbers.shape)
        after = self._blank(numbers.shape)
        for env in range(layout.envs):
            acted_on = steps["episode"][:, env].copy()
            led_to = acted_on + 1
            is_made_up = numbers[:, env] < self._first
            if is_made_up.any():
                made_up = self._observations_before_window(env, numbers[is_made_up, env])
                acted_on[is_made_up] = made_up
                led_to[is_made_up] = made_up
                steps["age"][is_made_up, env] = 1
            for name, part in self._observations(env, np.array([acted_on, led_to])).items():
                before[name][:, env], after[name][:, env] = part
        return steps, before, after

    def _observations_before_window(self, env: int, numbers: np.ndarray) -> np.ndarray:
        """Returns the number of the observation that each of an env's made-up steps leads to."""
        envs = self._layout.envs
        first = self._first + (env - self._first) % envs  # the env's first step in the window
        if first < self._end:
            newest, age = self._steps(first, first + 1)[["episode", "age"]][0].tolist()
        else:
            newest = self._state["envs"][env]["count"] - 1
            age = self._state["envs"][env]["age"]
        back = (first - numbers) // envs - 1
        return newest - back.clip(0, min(age, self._layout.frame_stack - 1))

    def _blank(self, shape: tuple[int, ...]) -> Observation:
        return {
            name: np.zeros(shape + part.shape, part.dtype) for name, part in self._layout.observation.items()
        }

    def _steps(self, start: int, stop: int) -> np.ndarray:
        dtype = self._layout.step_dtype
        return self._rows("steps", dtype, self._per_segment(RowFormat(dtype).bytes, 1), (start, stop))

    def _observations(self, env: int, numbers: np.ndarray) -> Observation:
        layout = self._layout
        found = Observation()
        start = int(numbers.min())
        stop = int(numbers.max()) + 1
        names = layout.vector_dtype.names
        if names:
            per = self._per_segment(RowFormat(layout.vector_dtype).bytes, layout.envs)
            vectors = self._rows(f"vectors{env}", layout.vector_dtype, per, (start, stop))[numbers - start]
            found |= {name: vectors[name] for name in names}
        names = layout.frame_dtype.names
        if names:
            chunks = range(start // self._per_chunk, (stop - 1) // self._per_chunk + 1)
            frames = np.frombuffer(b"".join(self._chunk(env, chunk) for chunk in chunks), layout.frame_dtype)
            found |= {name: frames[name][numbers - chunks[0] * self._per_chunk] for name in names}
        return found

    def _chunk(self, env: int, chunk: int) -> bytes:
        if chunk == self._state["spans"][f"chunks{env}"][1]:
            return self._state["envs"][env]["open_chunk"].tobytes()
        layout = self._layout
        per = self._per_segment(self._per_chunk * layout.frame_dtype.itemsize, self._per_chunk * layout.envs)
        offset, length, digest = self._rows(f"chunks{env}", CHUNK_INDEX, per, (chunk, chunk + 1))[0].tolist()
        name, content = self._bytes(f"frames{env}", chunk // per, offset, length)
        if xxhash.xxh3_64_intdigest(content) != digest:
            raise Corrupt(f"{name} fails its checksum")
        return zstandard.decompress(content)

    def _rows(self, log: str, dtype: np.dtype, per: int, span: Span) -> np.ndarray:
        form = RowFormat(dtype)
        pieces = [np.zeros(0, dtype)]
        start, stop = span
        while start < stop:
            segment, row = divmod(start, per)
            numbers = np.arange(start, min(stop, (segment + 1) * per))
            name, content = self._bytes(log, segment, row * form.bytes, len(numbers) * form.bytes)
            words = form.words(np.frombuffer(content, np.uint8))
            if form.are_bad(words, numbers).any():
                raise Corrupt(f"{name} fails its checksum")
            pieces.append(form.records(words))
            start += len(numbers)
        return np.concatenate(pieces)

    def _bytes(self, log: str, segment: int, offset: int, length: int) -> tuple[str, bytes]:
        path = self._folder / f"{log}-{segment:06d}.bin"
        name = f"{self._folder.name}/{path.name}"
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            content = file.read(length)
            if len(content) < length:
                raise Corrupt(f"{name} is cut short")
            return name, content
        raise Corrupt(f"{name} is missing")

    def _per_segment(self, record_bytes: int, steps_per_record: int) -> int:
        share = self._layout.capacity // (8 * steps_per_record)
        return max(1, share, self._layout.min_segment_bytes // record_bytes)


def is_old(state: State) -> bool:
    return "logs" not in state


def release(folder: Path) -> None:
    """Deletes the files of format 1."""
    for path in folder.iterdir():
        if FILE.fullmatch(path.name):
            path.unlink()
