"""Workers in Apptainer, which needs neither a daemon nor root.

Each has a read-only image, a /tmp and processes of its own, and no network where the system allows that.
A cap is enforced by Slurm inside a job, and elsewhere by Apptainer, if systemd gives the user cgroups.
"""

import csv
import io
import subprocess
from pathlib import Path

from harness.errors import Refused
from harness.host.runtimes import base, image_file
from harness.host.runtimes.base import INSIDE, KEEPER_ARGUMENTS, PYTHON, Kind, WorkerSpec
from harness.host.runtimes.local import LocalProcess, LocalRuntime, temp_folder
from harness.host.runtimes.steps import Steps
from harness.host.slurm import allocation
from harness.storage.folder import RunFolder
from harness.util.units import MIB
from harness.worker.keeper.memory import Cgroup
from harness.worker.protocol.rendezvous import SOCKETS_VARIABLE

CLOSED = ["--containall", "--no-home", "--no-eval", "--no-mount=bind-paths,cwd,hostfs", "--pwd=/tmp"]
NO_NETWORK = ["--net", "--network=none"]
SOCKETS = "/mnt/sockets"
# Tells docker/server.sh to add up its processes' memory, since it sees the machine's cgroup and not its own.
WATCHED_CAP_VARIABLE = "HARNESS_WATCHED_CAP_BYTES"
TRIAL_CAP_BYTES = 256 * MIB
_READ_CAP = "from harness.worker.keeper.memory import Cgroup; print(Cgroup.own().limit_bytes())"


class ApptainerRuntime(LocalRuntime):
    kind: Kind = "apptainer"

    def __init__(self, path: Path, image_id: str) -> None:
        """Tries what the image can do here, and raises Refused unless it runs."""
        super().__init__(Steps.find())
        self.path = path
        self.image_id = image_id
        self._program = image_file.program()
        self.closes_network = not self.attempt(NO_NETWORK, "true").returncode
        if not self.closes_network:
            plain = self.attempt([], "true")
            if plain.returncode:
                raise Refused(
                    f"Apptainer cannot run {path}: {plain.stderr.strip()[-400:]}. Show that to whoever runs "
                    "this machine, or go on with runtime=local and no runtime.image."
                )
        # Inside a job, a cgroup of Apptainer's would take the worker out of Slurm's.
        if Cgroup.at().is_v2 and not allocation.current():
            read = self.attempt(_cap(TRIAL_CAP_BYTES), "env", "PYTHONPATH=/opt/app", PYTHON, "-c", _READ_CAP)
            self.enforcer = "Apptainer" if read.stdout.strip() == str(TRIAL_CAP_BYTES) else None

    def attempt(self, options: list[str], *command: str) -> subprocess.CompletedProcess[str]:
        """Runs a command in the image to its end, with those options of Apptainer's."""
        words = [*self._exec(options, str(self.path)), *command]
        return subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )

    def inside(self, folder: RunFolder) -> RunFolder:
        return INSIDE

    def _start(self, spec: WorkerSpec, step: list[str]) -> LocalProcess:
        # With no network in common, a sidecar meets its trainer in a folder of the trainer's.
        temp = temp_folder()
        trainers_temp = spec.beside.temp if isinstance(spec.beside, LocalProcess) else temp
        sockets = Path(trainers_temp, "sockets")
        sockets.mkdir(exist_ok=True)
        mounts = [base.Bind(str(sockets), SOCKETS, is_writable=True), *base.binds(spec)]
        if spec.network:
            for name in ("/etc/hosts", "/etc/resolv.conf"):
                if Path(name).exists():
                    mounts.append(base.Bind(name, name))
        options = [f"--workdir={temp}", *map(_mount, mounts)]
        if spec.gpus:
            options.append("--nv")
        if self.closes_network and not spec.network:
            options += NO_NETWORK
        if self.enforcer == "Apptainer":
            options += _cap(spec.cap_bytes)
        if spec.server and spec.server.image:
            image = spec.server.image
            variables = spec.server.variables | {"HOME": "/tmp", WATCHED_CAP_VARIABLE: str(spec.cap_bytes)}
            if spec.gpus:
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus)
            keeper = spec.server.under_keeper()
        else:
            image = str(self.path)
            variables = spec.environment | base.IMAGE_VARIABLES | {SOCKETS_VARIABLE: SOCKETS}
            keeper = [PYTHON, *KEEPER_ARGUMENTS, spec.role, spec.folder.name]
        command = [
            *self._exec(options, image),
            "env",
            *(f"{name}={value}" for name, value in variables.items()),
            *keeper,
        ]
        return LocalProcess(command, {}, temp, "/tmp/job", step)

    def _exec(self, options: list[str], image: str) -> list[str]:
        return [self._program, "--silent", "--nocolor", "exec", *CLOSED, *options, image]


def _cap(cap_bytes: int) -> list[str]:
    return [f"--memory={cap_bytes}", f"--memory-swap={cap_bytes}"]


def _mount(bind: base.Bind) -> str:
    """Returns the option for a bind. Apptainer reads it as a row of CSV, so a path may have any character."""
    cells = ["type=bind", f"source={bind.source}", f"destination={bind.target}"]
    if not bind.is_writable:
        cells.append("ro")
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(cells)
    return f"--mount={row.getvalue()}"
