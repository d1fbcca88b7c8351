"""A QEMU guest with Debian 13, cgroup v2 and no network. It sees this checkout and its Python, read-only.

The host leaves a shell script in a shared folder, and a service in the guest runs it.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bootstrap import ROOT
from driver import until

USER = "tester"
UID = 1000
MEMORY = "6G"
DISK = "60G"
BOOT_S = 900
BASE = "base.raw"
ACCELERATOR = os.environ.get("GUEST_ACCELERATOR", "tcg")  # kvm is far quicker, where it works
# An emulated clock counts instructions. By the real one, so slow a machine would do little else than poll.
PACE = ["-smp", "1", "-icount", "shift=0"] if ACCELERATOR == "tcg" else ["-smp", "2"]
CPU = "max,la57=off,erms=off,fsrm=off"  # These three are slow to emulate.
KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 quiet mitigations=off norandmaps nokaslr init_on_alloc=0"
KERNEL_OPTIONS += f" systemd.default_device_timeout_sec={BOOT_S} systemd.default_timeout_start_sec={BOOT_S}"
PACKAGES = """
linux-image-amd64 systemd-sysv udev dbus dbus-user-session libpam-systemd kmod procps iproute2 netbase
docker.io docker-cli podman crun uidmap passt fuse3 nfs-kernel-server slurmctld slurmd slurm-client munge
libsqlite3-0 libffi8 libreadline8t64 libbz2-1.0 liblzma5 libstdc++6
""".split()  # noqa: SIM905
# It waits on the second serial port for the name of each script. Polling would cost half an emulated CPU.
AGENT = """\
#!/bin/sh
if [ $$ = 1 ]; then
    export PATH=/usr/sbin:/usr/bin
    mkdir -p /dev/shm; mount -t tmpfs none /dev/shm; mount -t cgroup2 none /sys/fs/cgroup; mount -a
    ip link set lo up
fi
exec </dev/ttyS1
stty -echo
touch /exchange/ready
while read -r name; do
    { sh "/exchange/$name.sh" >"/exchange/$name.out" 2>&1; echo $? >"/exchange/$name.code"; } &
done
"""
SERVICE = """\
[Unit]
RequiresMountsFor=/exchange
[Service]
ExecStart=/bin/sh /usr/local/bin/agent
OOMPolicy=continue
[Install]
WantedBy=multi-user.target
"""
# Each check starts the services that it needs.
STARTED_BY_CHECKS = "docker.service docker.socket containerd slurmctld slurmd munge nfs-server rpcbind"


@dataclass(frozen=True)
class Guest:
    folder: Path
    qemu: "subprocess.Popen[bytes]"

    def start(self, script: str) -> Path:
        """Starts a script as root. Returns the path of its output and its exit code, less their suffixes."""
        job = self.folder / "exchange" / secrets.token_hex(4)
        job.with_suffix(".sh").write_text(script)
        assert self.qemu.stdin
        self.qemu.stdin.write(f"{job.name}\n".encode())
        return job

    def run(self, script: str, timeout_s: float = 7200) -> str:
        job = self.start(f"set -e\n{script}")
        code = job.with_suffix(".code")
        until(lambda: self.qemu.poll() is not None or (code.exists() and code.read_text()), timeout_s, 1)
        output = job.with_suffix(".out").read_text(errors="replace") if code.exists() else "The guest ended."
        if not code.exists() or int(code.read_text()):
            raise RuntimeError(f"In the guest:\n{script}\n{output[-6000:]}")
        return output

    def cut_power(self) -> None:
        """Kills the guest, which loses all that its kernel has not handed to its disk."""
        self.qemu.kill()
        self.qemu.wait()


def as_user(*command: object, user: str = USER) -> str:
    """Returns a line for a script that runs a command as that user, whose systemd runs as after a login."""
    uid = UID if user == USER else 0
    variables = [
        f"XDG_RUNTIME_DIR=/run/user/{uid}",
        f"DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/{uid}/bus",
    ]
    variables += [f"PATH={Path(sys.executable).parent}:/opt/apptainer/bin:/usr/sbin:/usr/bin", "LANG=C.UTF-8"]
    words = ["runuser", "-u", user, "--", "env", f"--chdir=/home/{USER}", *variables, *map(str, command)]
    return shlex.join(words)


def shares(folder: Path) -> dict[str, Path]:
    """Returns the folders that the guest mounts, each at the same path there, but for the exchange."""
    found = {"checkout": ROOT, "exchange": folder / "exchange"}
    apptainer = shutil.which("apptainer")
    if apptainer:
        home = Path(apptainer).resolve().parents[1]
        if home != Path("/usr"):
            found["apptainer"] = home
    return found


def copies() -> dict[str, Path]:
    """Returns the folders that the guest has on disks, since an import over 9p takes it minutes."""
    if sys.base_prefix == "/usr":
        sys.exit(
            "The guest runs this machine's Python, so that must have a folder of its own, as pyenv's has."
        )
    return {"python": Path(sys.base_prefix), "packages": Path(sys.prefix).resolve()}


def copy_python(folder: Path) -> None:
    """Copies this Python and its packages onto disks, and again whenever the packages have changed."""
    changed_s = Path(sysconfig.get_path("purelib")).stat().st_mtime
    for name, path in copies().items():
        disk = folder / f"{name}.raw"
        if not disk.exists() or disk.stat().st_mtime < changed_s:
            _call(
                "mkfs.ext4",
                "-q",
                "-F",
                "-O",
                "^has_journal",
                "-L",
                name,
                "-d",
                path,
                folder / "new.raw",
                DISK,
            )
            (folder / "new.raw").rename(disk)


def make(folder: Path) -> None:
    """Makes the disk, kernel and initrd that all guests start from. Only this step uses the network."""
    root = folder / "root"
    shutil.rmtree(root, ignore_errors=True)
    _call("mmdebstrap", "--quiet", "--variant=apt", f"--include={','.join(PACKAGES)}", "trixie", root)
    mounts = ["/dev/vda / ext4 defaults 0 1"]
    for name, path in shares(folder).items():
        if name == "exchange":
            inside = Path("/exchange")
            options = "cache=none"
        else:
            inside = path
            options = "ro,cache=loose"
        (root / inside.relative_to("/")).mkdir(parents=True, exist_ok=True)
        mounts.append(f"{name} {inside} 9p trans=virtio,msize=1048576,{options} 0 0")
        if name == "apptainer" and path != Path("/opt/apptainer"):
            (root / "opt/apptainer").symlink_to(path)
    for name, path in copies().items():
        (root / path.relative_to("/")).mkdir(parents=True, exist_ok=True)
        mounts.append(f"LABEL={name} {path} ext4 ro 0 0")
    files = {
        "etc/fstab": "\n".join([*mounts, ""]),
        "etc/hostname": "guest\n",
        "etc/hosts": "127.0.0.1 localhost guest\n",
        "etc/resolv.conf": "",
        "etc/systemd/system/agent.service": SERVICE,
        "usr/local/bin/agent": AGENT,
        f"var/lib/systemd/linger/{USER}": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for name in ("root", "usr/local/bin/agent"):  # A Python may lie under the first.
        (root / name).chmod(0o755)
    _call("chroot", root, "useradd", "--create-home", f"--uid={UID}", "--groups=docker", USER)
    _call("chroot", root, "systemctl", "--quiet", "enable", "agent")
    _call("chroot", root, "systemctl", "--quiet", "disable", *STARTED_BY_CHECKS.split())
    _call("chroot", root, "systemctl", "--quiet", "mask", "getty.target", "timers.target")
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(next(root.glob(f"boot/{name}-*")), folder / name)
    _call("mkfs.ext4", "-q", "-F", "-d", root, folder / "new.raw", DISK)
    (folder / "new.raw").rename(folder / BASE)
    shutil.rmtree(root)


@contextmanager
def booted(folder: Path, disks: Sequence[Path] = (), *, is_bare: bool = False) -> Iterator[Guest]:
    """Boots a guest. `folder` lies in the one that `make` filled, and keeps what it changes on the disk.

    `disks` are files that it can read as /dev/vdb and so on. A bare guest has no systemd, and boots fast.
    """
    shutil.rmtree(folder / "exchange", ignore_errors=True)
    (folder / "exchange").mkdir(parents=True)
    own = folder / "disk.qcow2"
    if not own.exists():
        _call("qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", folder.parent / BASE, own)
    (folder / "exchange").chmod(0o777)
    command = ["qemu-system-x86_64", "-accel", ACCELERATOR, "-cpu", CPU, "-m", MEMORY]
    if not disks:  # Counting makes a large copy several times slower.
        command += PACE
    command += ["-nic", "none", "-display", "none", "-no-reboot"]
    command += ["-serial", f"file:{folder}/console.log", "-serial", "stdio", "-monitor", "none"]
    command += ["-kernel", f"{folder.parent}/vmlinuz", "-initrd", f"{folder.parent}/initrd.img"]
    kernel_options = KERNEL_OPTIONS
    if is_bare:
        kernel_options += " init=/usr/local/bin/agent"
    command += ["-append", kernel_options]
    command += ["-drive", f"file={own},format=qcow2,if=virtio,discard=unmap"]
    for disk in (*disks, *(folder.parent / f"{name}.raw" for name in copies())):
        command += ["-drive", f"file={disk},format=raw,if=virtio,readonly=on"]
    for name, path in shares(folder).items():
        access = "" if name == "exchange" else ",readonly=on"
        command += [
            "-virtfs",
            f"local,path={path},mount_tag={name},security_model=none,multidevs=remap{access}",
        ]
    with (
        (folder / "qemu.log").open("wb") as log,
        subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log) as qemu,
    ):
        guest = Guest(folder, qemu)
        try:
            until(lambda: (folder / "exchange/ready").exists() or qemu.poll() is not None, BOOT_S)
            if qemu.poll() is not None:
                raise RuntimeError(f"The guest did not boot. See the logs in {folder}.")
            yield guest
        finally:
            if qemu.poll() is None:
                guest.start("sync; echo o >/proc/sysrq-trigger")
                give_up = time.monotonic() + 120
                until(lambda: qemu.poll() is not None or time.monotonic() > give_up)
                guest.cut_power()


def _call(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)
