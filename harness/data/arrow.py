"""Reads the episodes of a Minari dataset in Arrow or Parquet.

Each episode is a table with a row for each observation. Its other columns have a last row of padding.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from harness.data.pieces import Column
from harness.envs.wrapping.conversions import Path as Keys
from harness.errors import Refused
from harness.util.units import MIB

PARQUET_ROWS_AT_ONCE = 64
UNPADDED = ("observations", "infos")


class ArrowEpisode:
    is_reset = True

    def __init__(self, name: str, path: Path, kind: str) -> None:
        self.name = name
        self._path = path
        self._kind = kind
        if kind == "parquet":
            with pyarrow.parquet.ParquetFile(path) as file:
                self._schema = file.schema_arrow
                self._rows = file.metadata.num_rows
        else:
            self._schema = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).schema
            self._rows = sum(batch.num_rows for batch in self._batches(""))

    def column(self, keys: Keys) -> Column | None:
        names = list(map(str, keys))
        kind = pyarrow.struct(list(self._schema))
        for name in names:
            if not pyarrow.types.is_struct(kind) or kind.get_field_index(name) < 0:
                return None
            kind = kind.field(name).type
        if pyarrow.types.is_struct(kind):
            return None
        rows = self._rows if names[0] in UNPADDED else self._rows - 1
        width = (kind.list_size,) if pyarrow.types.is_fixed_size_list(kind) else ()
        cursor = _Cursor(self._arrays(names))
        return Column(
            name=f"{self.name}/{'/'.join(names)}",
            shape=(rows, *width),
            take=cursor.take,
            holds_bytes=pyarrow.types.is_binary(kind),
            is_flattened=True,
        )

    def _batches(self, column: str) -> Iterator[Any]:
        if self._kind == "parquet":
            with pyarrow.parquet.ParquetFile(self._path, buffer_size=MIB, pre_buffer=False) as file:
                yield from file.iter_batches(PARQUET_ROWS_AT_ONCE, columns=[column], use_threads=False)
            return
        file = pyarrow.ipc.open_file(pyarrow.memory_map(str(self._path)))
        yield from map(file.get_batch, range(file.num_record_batches))

    def _arrays(self, names: list[str]) -> Iterator[Any]:
        for batch in self._batches(names[0]):
            array = batch.column(names[0])
            for name in names[1:]:
                array = array.field(name)
            yield array


class _Cursor:
    """Hands out the rows of successive arrays, any number at a time."""

    def __init__(self, arrays: Iterator[Any]) -> None:
        self._arrays = arrays
        self._rest: Any = ()

    def take(self, count: int) -> np.ndarray:
        parts = []
        while count:
            if not len(self._rest):
                self._rest = next(self._arrays)
            part = self._rest[:count]
            self._rest = self._rest[len(part) :]
            count -= len(part)
            if pyarrow.types.is_fixed_size_list(part.type):
                part = part.flatten()
            parts.append(part.to_numpy(zero_copy_only=False))
        return np.concatenate(parts)


def episodes(folder: Path, count: int, kind: str) -> Iterator[ArrowEpisode]:
    for number in range(count):
        path = folder / str(number) / f"part-0.{kind}"
        if not path.is_file():
            raise Refused(f"Its metadata counts {count:,} episodes, and it has no {number}/{path.name}.")
        yield ArrowEpisode(f"episode_{number}", path, kind)
