"""Every path inside a run or a sweep."""

from dataclasses import dataclass
from pathlib import Path

from harness.errors import Refused
from harness.util.paths import absolute

FORMAT = 2  # of run.json and sweep.json. Checkpoints and packs have numbers of their own.
CODE = "code.zip"
START_WEIGHTS = "init.safetensors"
# At the highest step that a config allows.
LONGEST_INNER_PATH = f"spare/bad-{10**15}/state.safetensors"


@dataclass(frozen=True)
class Folder:
    """What a run's folder and a sweep's have in common."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def code(self) -> Path:
        return self.path / CODE

    @property
    def start_weights(self) -> Path:
        return self.path / START_WEIGHTS

    @property
    def spare(self) -> Path:
        return self.path / "spare"

    @property
    def stop_request(self) -> Path:
        return self.spare / "stop"

    @property
    def owner_lock(self) -> Path:
        return self.spare / "owner.lock"

    @property
    def writer_lock(self) -> Path:
        return self.spare / "writer.lock"

    @property
    def slurm_log(self) -> Path:
        return self.path / "slurm.log"

    @property
    def slurm_notes(self) -> Path:
        return self.spare / "slurm"

    @property
    def idle_jobs(self) -> Path:
        """The file that has a byte for each Slurm job in a row that ran out of time with no progress."""
        return self.spare / "idle"


class RunFolder(Folder):
    @staticmethod
    def open(path: str | Path) -> "RunFolder":
        folder = RunFolder(absolute(path))
        sweep = SweepFolder(folder.path)
        if sweep.exists():
            raise Refused(f"{path} is a sweep. Name one of its jobs, such as {sweep.job(0).path}.")
        if not folder.exists():
            raise Refused(f"{path} is not a run folder: it has no run.json.")
        return folder

    def exists(self) -> bool:
        return self.record.is_file() or self.spare_of(self.record).is_file()

    @property
    def root(self) -> Path:
        """The folder that holds it, or its sweep."""
        if SweepFolder(self.path.parent).exists():
            return self.path.parent.parent
        return self.path.parent

    def make_subfolders(self, *, is_new: bool = True) -> None:
        self.checkpoints.mkdir(exist_ok=True)
        self.spare.mkdir(exist_ok=True)
        if is_new:  # An older run's replay/ may only be out of reach, and an empty one would be in its way.
            self.replay.mkdir(exist_ok=True)

    def disk_bytes(self) -> int:
        total = 0
        for path in self.path.rglob("*"):
            try:
                total += path.stat().st_size
            except FileNotFoundError:
                continue  # A live run deletes old files.
        return total

    def spare_of(self, path: Path) -> Path:
        """Returns where the second copy of a file is, from which it can be repaired."""
        return self.spare / f"{path.stem}.copy"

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
    def scalars(self) -> Path:
        return self.spare / "scalars.db"

    @property
    def script_starts(self) -> Path:
        return self.spare / "starts.json"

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
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    def tracker_lock(self, kind: str) -> Path:
        return self.spare / f"{kind}.lock"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    @property
    def evaluations(self) -> Path:
        return self.path / "evals"

    @property
    def checkpoints(self) -> Path:
        return self.path / "ckpt"

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    @property
    def work(self) -> Path:
        return self.path / "work"

    @property
    def trail(self) -> Path:
        return self.spare / "trail"

    @property
    def programs(self) -> Path:
        return self.spare / "programs"

    def code_version(self, sha256: str) -> Path:
        """Returns where one version of the archive is kept, once the run has had a code update."""
        return self.spare / f"code-{sha256[:12]}.zip"

    @property
    def reserve(self) -> Path:
        return self.spare / "reserve"

    @property
    def waiting(self) -> Path:
        return self.spare / "waiting"


class SweepFolder(Folder):
    def exists(self) -> bool:
        return self.record.is_file()

    def job(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"{number:03d}")

    @property
    def record(self) -> Path:
        return self.path / "sweep.json"

    @property
    def index(self) -> Path:
        return self.path / "jobs.jsonl"

    @property
    def table(self) -> Path:
        return self.path / "jobs.csv"

    @property
    def best(self) -> Path:
        return self.path / "best.yaml"

    @property
    def log(self) -> Path:
        return self.path / "sweep.log"

    @property
    def tune(self) -> Path:
        """Tune's own folder during a search on a cluster, where every node must see it."""
        return self.spare / "t"


def find(path: str | Path) -> RunFolder | SweepFolder:
    sweep = SweepFolder(absolute(path))
    return sweep if sweep.exists() else RunFolder.open(path)


def require_format(found: object, where: Path, newest: int = FORMAT) -> None:
    """Raises Refused for a format that is newer than this release reads."""
    if type(found) is not int or found < 1:
        raise ValueError("its format is no version")
    if found > newest:
        raise Refused(
            f"{where} has format {found}, and this release reads up to {newest}. Upgrade the harness."
        )
