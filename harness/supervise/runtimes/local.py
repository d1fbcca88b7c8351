"""Workers as plain processes. Their keepers watch the caps, and nothing enforces them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from harness import closed_ray
from harness.assets import PACKAGE_DIR
from harness.errors import HarnessError
from harness.runs.folder import RunFolder
from harness.supervise.runtimes.base import KEEPER_ARGUMENTS, WorkerSpec
from harness.worker.memory import CGROUP_ROOT, Cgroup

# Ray makes sockets under the scratch folder, and a socket's path holds about a hundred bytes.
MAX_TEMP_CHARACTERS = 16


def short_temp_folder() -> str:
    usual = tempfile.gettempdir()
    return usual if len(usual) <= MAX_TEMP_CHARACTERS or sys.platform == "win32" else "/tmp"


class LocalProcess:
    def __init__(self, spec: WorkerSpec) -> None:
        self.scratch = tempfile.mkdtemp(prefix="harness-", dir=short_temp_folder())
        paths = [str(PACKAGE_DIR.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        python_path = os.pathsep.join(str(Path(path).absolute()) for path in paths if path)
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(spec.gpus)} if spec.gpus else {}
        environment = os.environ | closed_ray.users_home() | spec.environment | gpus
        self._keeper = subprocess.Popen(
            [sys.executable, *KEEPER_ARGUMENTS, spec.role, spec.folder.name],  # The last two are for `ps`.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=environment | {"PYTHONPATH": python_path},
            # Ctrl-C is the supervisor's alone to handle.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def read(self) -> Iterator[bytes]:
        assert self._keeper.stdout
        with self._keeper.stdout as output:
            while piece := output.read(2**16):
                yield piece

    def write(self, content: bytes) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.write(content)

    def resize(self, cap_bytes: int) -> None:
        """The keeper is told, and it is all there is."""

    def end(self) -> None:
        assert self._keeper.stdin
        if self._keeper.returncode is None:  # Until it is reaped, no other process can have its id.
            with suppress(psutil.Error):
                for process in psutil.Process(self._keeper.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
            if sys.platform != "win32":
                with suppress(OSError):
                    os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.kill()
            self._keeper.wait()
        self._keeper.stdin.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


class LocalRuntime:
    kind: Literal["docker", "local"] = "local"
    image_id: str | None = None

    def start(self, spec: WorkerSpec) -> LocalProcess:
        try:
            return LocalProcess(spec)
        except OSError as error:
            raise HarnessError(f"A process could not be started: {error}") from error

    def inside(self, folder: RunFolder) -> RunFolder:
        return folder

    def free_bytes(self) -> int:
        return min([psutil.virtual_memory().available, *cgroup_headrooms()])

    def cpus(self) -> int:
        return psutil.cpu_count() or 1

    def remove_leftovers(self, folder: RunFolder) -> None:
        """A keeper ends by itself when its lifeline breaks."""


def cgroup_headrooms(membership: Path = Path("/proc/self/cgroup"), root: Path = CGROUP_ROOT) -> Iterator[int]:
    """What is left under each memory limit above this process, as in a container or a cluster's job."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(",") or not controllers:
            for level in (Path(path), *Path(path).parents):
                with suppress(OSError, KeyError):
                    cgroup = Cgroup.at(str(level), root)
                    if limit := cgroup.limit_bytes():
                        yield max(0, limit - cgroup.read().used_bytes)
