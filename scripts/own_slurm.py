"""A real Slurm of one node, from Debian's slurmctld, slurmd, slurm-client and munge. It needs root.

It has a network of its own with only a loopback, and its files are all in one folder.
"""

import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from driver import until

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
# Jobs of `urgent` push those of the two others out. Slurm requeues those of `main`, and cancels the rest.
CONFIG = """\
ClusterName=harness
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
MessageTimeout=60
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=2,bf_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
DefMemPerCPU=3072
GresTypes=gpu
{tracking}
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory={memory_mib} Gres=gpu:1 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=1-0 PriorityTier=1
PartitionName=spare Nodes=ALL MaxTime=1-0 PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL MaxTime=1-0 PriorityTier=2 PreemptMode=OFF
"""
WITHOUT_CGROUPS = "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none"
WITH_CGROUPS = "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup"


@dataclass(frozen=True)
class Slurm:
    folder: Path
    prefix: list[str]  # runs a command where it can reach this Slurm

    def ask(self, *command: object) -> str:
        words = [*self.prefix, *map(str, command)]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def jobs(self, *filters: str) -> dict[str, str]:
        """Returns the state of each job that has not ended."""
        lines = self.ask("squeue", "--noheader", "--array", "--format=%i %T", *filters).splitlines()
        return dict(line.split() for line in lines)

    def cancel_all(self) -> None:
        while True:
            jobs = self.jobs()
            if not jobs:
                return
            subprocess.run([*self.prefix, "scancel", "--quiet", *jobs], check=False)
            until(lambda: "COMPLETING" not in self.jobs().values(), every_s=0.5)


@contextmanager
def started(folder: Path, *, cpus: int, memory_mib: int, has_cgroups: bool = False) -> Iterator[Slurm]:
    """Runs a Slurm until the end.

    With `has_cgroups`, it enforces memory, and so changes the machine's cgroups. That is for a guest.
    """
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    values = {"host": socket.gethostname().partition(".")[0], "cpus": cpus, "memory_mib": memory_mib}
    tracking = WITH_CGROUPS if has_cgroups else WITHOUT_CGROUPS
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, tracking=tracking, **values))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/full\n")  # A device to hand out, and no GPU.
    if has_cgroups:
        (folder / "cgroup.conf").write_text("ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n")
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))

    with ExitStack() as ending:

        def start(*command: object) -> "subprocess.Popen[bytes]":
            output = ending.enter_context((folder / "daemons.log").open("ab"))
            process = ending.enter_context(
                subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
            )
            ending.callback(process.terminate)
            return process

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        # Where 127.0.0.1 is the only address, Slurm's getaddrinfo finds none.
        up = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        loopback = ["unshare", "--net", "sh", "-c", up, "sh"]
        munge = start(
            *loopback, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files
        )
        until((folder / "munge.socket").exists, 60)
        prefix = ["nsenter", f"--target={munge.pid}", "--net", "env", f"SLURM_CONF={folder}/slurm.conf"]
        slurm = Slurm(folder, prefix)
        start(*prefix, "slurmctld", "-D", "-i")
        node = [*prefix, "slurmd", "-D"]
        if has_cgroups:  # Slurm's cgroup plugin wants a part of the tree to itself.
            node = ["systemd-run", "--scope", "--property=Delegate=yes", *node]
        start(*node)
        until(lambda: slurm.ask("sinfo", "--noheader", "--format=%T") == "idle", 120, 0.5)
        ending.callback(slurm.cancel_all)
        yield slurm
