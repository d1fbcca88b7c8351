"""Every path inside a run."""

from dataclasses import dataclass
from pathlib import Path

from harness.errors import Refused

FORMAT = 1
# At the highest step that a config allows.
LONGEST_INNER_PATH = f"spare/bad-{10**15}/state.safetensors"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def open(path: str | Path) -> "RunFolder":
        folder = RunFolder(Path(path).expanduser().resolve())
        if not folder.exists():
            raise Refused(f"{path} is not a run folder: it has no run.json.")
        return folder

    def exists(self) -> bool:
        return self.record.is_file() or self.spare_of(self.record).is_file()

    def make_subfolders(self) -> None:
        for folder in (self.checkpoints, self.replay, self.spare):
            folder.mkdir(exist_ok=True)

    def disk_bytes(self) -> int:
        total = 0
        for path in self.path.rglob("*"):
            try:
                total += path.stat().st_size
            except FileNotFoundError:
                continue  # A live run deletes old files.
        return total

    def spare_of(self, path: Path) -> Path:
        """Where the second copy of a file is, to mend it from."""
        return self.spare / f"{path.stem}.copy"

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def episodes(self) -> Path:
        return self.path / "episodes.csv"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def log(self) -> Path:
        return self.path / "run.log"

    @property
    def memory(self) -> Path:
        return self.path / "memory.csv"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def recordings(self) -> Path:
        return self.path / "recordings"

    @property
    def videos(self) -> Path:
        return self.path / "videos"

    @property
    def exports(self) -> Path:
        return self.path / "export"

    @property
    def code(self) -> Path:
        return self.path / "code.zip"

    @property
    def start_weights(self) -> Path:
        return self.path / "init.safetensors"

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def checkpoints(self) -> Path:
        return self.path / "ckpt"

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    @property
    def spare(self) -> Path:
        return self.path / "spare"

    @property
    def reserve(self) -> Path:
        return self.spare / "reserve"

    @property
    def stop_request(self) -> Path:
        return self.spare / "stop"

    @property
    def owner_lock(self) -> Path:
        return self.spare / "owner.lock"

    @property
    def writer_lock(self) -> Path:
        return self.spare / "writer.lock"


def require_format(found: object, where: Path) -> None:
    if type(found) is not int or found < 1:
        raise ValueError("its format is no version")
    if found > FORMAT:
        raise Refused(
            f"{where} has format {found}, and this release reads up to {FORMAT}. Upgrade the harness."
        )
