"""Tells what kind of data a path holds. It opens none of it, so the host can use it too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash

from harness.errors import Refused
from harness.storage.folder import RunFolder, SweepFolder

HDF5_FILE = "main_data.hdf5"
METADATA = "metadata.json"
OURS = "harness"  # the key of our notes in that
RECORDING = ".npz"


@dataclass(frozen=True)
class Source:
    kind: Literal["minari", "recordings", "run"]
    path: Path  # a dataset's folder `data`, a folder of recordings or one of them, or a run
    run: RunFolder | None = None  # that made the data, if it still lies there

    @property
    def root(self) -> Path:
        """The folder or file that a worker must see in order to read the data."""
        return self.run.path if self.run else self.path

    def recordings(self) -> list[Path]:
        """Returns the recordings in the order in which they ended."""
        if self.path.is_file():
            return [self.path]
        return sorted(self.path.glob(f"*{RECORDING}"), key=_by_numbers)

    def stamp(self) -> str:
        """Returns a digest that changes whenever one of the data's files is touched."""
        if self.kind == "recordings":
            files = self.recordings()
        elif self.run:
            files = sorted([*self.run.checkpoints.rglob("*"), *self.run.replay.glob("*")])
        else:
            files = sorted(self.path.rglob("*"))
        digest = xxhash.xxh3_128()
        for file in filter(Path.is_file, files):
            stat = file.stat()
            facts = (str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
            digest.update(ascii(facts).encode())
        return digest.hexdigest()


def find(path: Path) -> Source:
    """Returns the data at a path. Raises Refused if there is none."""
    if not path.exists():
        raise Refused(
            f"{path} does not exist. Nothing is downloaded: for a Minari dataset, run `minari download ID` "
            "and name its folder, which is ~/.minari/datasets/ID."
        )
    if path.is_dir() and RunFolder(path).exists():
        return Source("run", path, RunFolder(path))
    if path.is_dir() and SweepFolder(path).exists():
        raise Refused(f"{path} is a sweep. Name one of its jobs, such as {SweepFolder(path).job(0).path}.")
    for folder in (path / "data", path):
        if (folder / METADATA).is_file():
            return Source("minari", folder)
    is_one_recording = path.is_file() and path.suffix == RECORDING
    if not (is_one_recording or any(path.glob(f"*{RECORDING}"))):
        raise Refused(
            f"{path} is no Minari dataset, which has data/{METADATA}, no run, which has run.json, and no "
            f"folder of recordings, which end in {RECORDING}."
        )
    folder = path.parent if is_one_recording else path
    run = RunFolder(folder.parent)
    is_in_run = run.recordings == folder and run.exists()
    return Source("recordings", path, run if is_in_run else None)


def _by_numbers(path: Path) -> tuple[list[int], str]:
    return [int(word) for word in path.stem.split("-") if word.isdecimal()], path.name
