"""Each worker as a step of the Slurm job, so that Slurm holds it to a cap of its own."""

import math
from dataclasses import dataclass

from harness.host.runtimes import machine
from harness.host.slurm import allocation
from harness.util.units import MIB
from harness.worker.keeper.memory import Cgroup

# With --mem, srun refuses the job's other ways of asking. Its binding would be the outer step's.
DROPPED_VARIABLES = ("SLURM_MEM_PER_", "SLURM_CPU_BIND", "SLURM_LABELIO", "SLURM_STD", "SLURM_UNBUFFEREDIO")


@dataclass(frozen=True)
class Steps:
    node: str

    @staticmethod
    def find() -> "Steps | None":
        """Returns the steps of the Slurm job around us, if Slurm has the kernel limit its memory."""
        slurm_job = allocation.current()
        if slurm_job and any("slurm" in str(cgroup.folder) for cgroup in Cgroup.limited()):
            return Steps(slurm_job.node)
        return None

    def prefix(self, role: str, cap_bytes: int) -> list[str]:
        """Returns the srun command that a worker's own command goes after."""
        place = ["--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={self.node}", "--cpu-bind=none"]
        share = [f"--mem={math.ceil(cap_bytes / MIB)}M", f"--cpus-per-task={machine.cpus()}"]
        return ["srun", "--quiet", "--mpi=none", "--export=ALL", f"--job-name={role}", *place, *share]
