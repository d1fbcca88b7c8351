"""What the supervisor needs of a runtime."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Literal, Protocol

from harness.storage.folder import Folder, RunFolder
from harness.util.assets import DOCKER_DIR
from harness.util.units import MIB
from harness.worker import portable

KEEPER_ARGUMENTS = ["-P", "-m", "harness.worker.keeper.main"]
# How things are inside an image.
INSIDE = RunFolder(Path("/mnt/run"))
PYTHON = "/opt/venv/bin/python"
IMAGE_VARIABLES = {"PYTHONPATH": "/opt/app", "HOME": "/tmp", "USER": "harness"}


class Process(Protocol):
    """A keeper, with all that it has started."""

    scratch: str

    def read(self) -> Iterator[bytes]:
        """Yields its output, in pieces of any size, until it is gone."""

    def write(self, content: bytes) -> None: ...

    def resize(self, cap_bytes: int) -> None: ...

    def end(self) -> None:
        """Kills whatever is left, and returns once it is gone."""


@dataclass(frozen=True)
class ServerProgram:
    """One server of env.server, with its port filled in."""

    image: str | None  # its own, in place of ours
    command: tuple[str, ...]
    port: int
    variables: dict[str, str]

    def under_keeper(self) -> list[str]:
        """Returns the command for an image of its own, which has a shell and need not have Python."""
        return ["/bin/sh", "-c", (DOCKER_DIR / "server.sh").read_text(), "keeper", *self.command]


@dataclass(frozen=True)
class WorkerSpec:
    """What one worker may use."""

    role: str
    folder: Folder
    access: Literal["write", "code", "none"]
    cap_bytes: int
    cpus: float | None
    threads: int
    network: bool
    data: tuple[str, ...] = ()  # folders that it may read
    server: ServerProgram | None = None
    beside: Process | None = None  # whose loopback it shares
    gpus: tuple[str, ...] = ()  # by their UUIDs
    trainers_gpus: tuple[str, ...] = ()  # which a sidecar may use too, if no container keeps it from them
    is_portable: bool = False

    @property
    def environment(self) -> dict[str, str]:
        variables = worker_environment(self.threads) | portable.variables(self.is_portable)
        # A local process sees every GPU, whichever the run has claimed, and so does a container under WSL2.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus or self.trainers_gpus)
        if self.gpus:  # Torch would compile some kernels with Triton, which needs a C compiler.
            variables["TORCH_DISABLE_NATIVE_JIT"] = "1"
        return variables


@dataclass(frozen=True)
class Bind:
    source: str
    target: str
    is_writable: bool = False


def binds(spec: WorkerSpec) -> list[Bind]:
    """Returns what a container sees of the host's files."""
    found = []
    if spec.access == "write":
        found.append(Bind(str(spec.folder.path), INSIDE.path.as_posix(), is_writable=True))
    elif spec.access == "code":
        found.append(Bind(str(spec.folder.code), INSIDE.code.as_posix()))
    for path in spec.data:
        found.append(Bind(path, in_container(path)))
    return found


def in_container(path: str) -> str:
    """Returns a host's path inside a container: the same, but that Windows' D:\\data is /mnt/d/data."""
    windows = PureWindowsPath(path)
    if path.startswith("/") or not windows.drive:
        return path
    drive = windows.drive.strip(":\\").replace("\\", "/").lower()
    return "/".join(["/mnt", drive, *windows.parts[1:]])


def worker_environment(threads: int) -> dict[str, str]:
    """Returns the variables of every runtime and role. Thread counts and hash order can change a result."""
    return {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        # By default glibc hands each batch's memory back, and faults it in again at the next update.
        "MALLOC_MMAP_THRESHOLD_": str(32 * MIB),
        "MALLOC_TRIM_THRESHOLD_": str(128 * MIB),
        "MALLOC_ARENA_MAX": "2",
        # Its caches of small chunks pin the edges of aligned tensors, so that the heap creeps up by chance.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }


Kind = Literal["docker", "podman", "apptainer", "local"]


class Runtime(Protocol):
    kind: Kind
    image_id: str | None
    enforcer: str | None  # who has the kernel hold each worker to its cap

    def start(self, spec: WorkerSpec) -> Process:
        """Starts a keeper within these limits, or raises HarnessError."""

    def inside(self, folder: RunFolder) -> RunFolder:
        """Returns the folder as a worker sees it."""

    def free_bytes(self) -> int:
        """Returns the memory that workers could take now, without pushing anything else out."""

    def total_bytes(self) -> int: ...

    def cpus(self) -> int: ...

    def remove_leftovers(self, folder: RunFolder) -> None:
        """Ends the workers of a dead supervisor. Only the folder's owner may call it."""
