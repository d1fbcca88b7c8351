"""Workers as plain processes. Their keepers watch the caps, which only Slurm can enforce."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from harness.errors import HarnessError
from harness.host.runtimes import machine
from harness.host.runtimes.base import KEEPER_ARGUMENTS, Kind, WorkerSpec
from harness.host.runtimes.steps import DROPPED_VARIABLES, Steps
from harness.storage.folder import RunFolder
from harness.util import closed_ray
from harness.util.assets import PACKAGE_DIR
from harness.worker.keeper import shm_files

# Ray makes sockets under the scratch folder, and a socket's path holds about a hundred bytes.
MAX_TEMP_CHARACTERS = 16
STEP_END_S = 30.0


def short_temp_folder() -> str:
    usual = tempfile.gettempdir()
    if len(usual) <= MAX_TEMP_CHARACTERS or sys.platform == "win32":
        return usual
    return "/tmp"


def temp_folder() -> str:
    return tempfile.mkdtemp(prefix="harness-", dir=short_temp_folder())


class LocalProcess:
    def __init__(
        self, command: list[str], variables: dict[str, str], temp: str, scratch: str, step: list[str]
    ) -> None:
        """Starts a keeper. `temp` is removed at the end, and `step` is any srun command to run under."""
        self.temp = temp
        self.scratch = scratch
        self._is_step = bool(step)
        dropped = DROPPED_VARIABLES if step else ()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        self._keeper = subprocess.Popen(
            [*step, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=inherited | variables,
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
        """Does nothing, since only the keeper holds the cap, and it is told."""

    def end(self) -> None:
        assert self._keeper.stdin
        if self._is_step:  # Its processes are Slurm's children. At this signal, srun has them killed.
            self._keeper.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(STEP_END_S)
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
        shm_files.remove(Path(self.temp))  # A keeper that was killed has left them.
        shutil.rmtree(self.temp, ignore_errors=True)


class LocalRuntime:
    kind: Kind = "local"
    image_id: str | None = None
    enforcer: str | None = None
    _steps: Steps | None = None

    def __init__(self, steps: Steps | None = None) -> None:
        self._steps = steps
        self.enforcer = "Slurm" if steps else None

    def start(self, spec: WorkerSpec) -> LocalProcess:
        try:
            step = self._steps.prefix(spec.role, spec.cap_bytes) if self._steps else []
            return self._start(spec, step)
        except OSError as error:
            raise HarnessError(f"A process could not be started: {error}") from error

    def _start(self, spec: WorkerSpec, step: list[str]) -> LocalProcess:
        paths = [str(PACKAGE_DIR.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        python_path = os.pathsep.join(str(Path(path).absolute()) for path in paths if path)
        variables = closed_ray.users_home() | spec.environment | {"PYTHONPATH": python_path}
        # The role and the name are only for `ps`.
        command = [sys.executable, *KEEPER_ARGUMENTS, spec.role, spec.folder.name]
        if step:  # Slurm sets a step's GPUs itself, so ours must come after.
            command = ["env", f"CUDA_VISIBLE_DEVICES={variables['CUDA_VISIBLE_DEVICES']}", *command]
        temp = temp_folder()
        return LocalProcess(command, variables, temp, temp, step)

    def inside(self, folder: RunFolder) -> RunFolder:
        return folder

    def free_bytes(self) -> int:
        return machine.free_bytes()

    def total_bytes(self) -> int:
        return psutil.virtual_memory().total

    def cpus(self) -> int:
        return machine.cpus()

    def remove_leftovers(self, folder: RunFolder) -> None:
        """Does nothing, since a keeper ends by itself when its lifeline breaks."""
