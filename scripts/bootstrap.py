"""Installs the locked packages into .venv, with nothing but Python to start from.

As a program it installs torch too: `bootstrap.py [BUILD ...]` takes the first of those that can be had, and
by default the build that suits this machine.
"""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PRODUCT_LOCK = ROOT / "docker" / "requirements.lock"
INSTALLER_LOCK = ROOT / "docker" / "installer.lock"
DEV_LOCK = ROOT / "scripts" / "dev.lock"
PEERS_LOCK = ROOT / "scripts" / "peers.lock"
BAR_WIDTH = 24

if not (3, 11) <= sys.version_info[:2] <= (3, 13):
    sys.exit(f"The harness needs Python 3.11 to 3.13, and this is {sys.version.split()[0]}.")
sys.path.append(str(ROOT))

from harness.host.claims import gpus  # noqa: E402
from harness.host.runtimes import installs, torch_builds  # noqa: E402
from harness.host.runtimes.torch_builds import CPU, CUDA, LOCKED  # noqa: E402


def install(*, dev: bool = False, peers: bool = False, torch: bool = True) -> Path:
    """Brings .venv up to the locks, and returns its Python. Does nothing when it is up to date.

    A run in a container needs no `torch` here. The tests' recorded weights are those of the locked build.
    """
    if not (stamp := _stamp(INSTALLER_LOCK.read_text())).exists():
        _step("Making .venv", sys.executable, "-m", "venv", VENV)
        _step("Installing uv", PYTHON, "-m", "pip", "install", "--require-hashes", "-r", INSTALLER_LOCK)
        stamp.touch()
    without_torch = torch_builds.split(PRODUCT_LOCK.read_text())[0]
    _install_lock("the harness", without_torch, "--no-build-isolation", "--editable", ROOT)
    if torch:
        install_torch(*[LOCKED] * dev)
    for lock in [*[DEV_LOCK] * dev, *[PEERS_LOCK] * peers]:
        _install_lock(lock.name, lock.read_text())
    return PYTHON


def install_torch(*builds: str) -> None:
    lock, stamp = PRODUCT_LOCK.read_text(), VENV / "torch-build"
    stamps = {build: f"{build} {_stamp(lock).name}" for build in builds or (CPU, *CUDA)}
    if stamp.exists() and stamp.read_text() in stamps.values():
        return
    if not builds:
        cards = gpus.find()
        suited = cards and torch_builds.suited(cards[0].driver, [card.capability for card in cards])
        builds = (suited,) if suited else (CPU, LOCKED)
    index = torch_builds.mirror()
    # Elsewhere than on Linux, the lock's own torch has no CUDA.
    has_cpu = (
        sys.platform == "linux"
        and builds[0] == CPU
        and (not builds[1:] or torch_builds.has_torch(index, str(PYTHON)))
    )
    build = CPU if has_cpu else next((each for each in builds if each != CPU), LOCKED)
    what = f"torch's {build} build"
    stamp.unlink(missing_ok=True)
    if build == CPU:
        _uv(what, "--reinstall-package=torch", *torch_builds.cpu_arguments(lock, index))
    else:
        own = torch_builds.split((PRODUCT_LOCK.parent / CUDA[build].lock).read_text())[1]
        _uv_hashed(what, own, "--reinstall")  # The packages of two CUDA versions have files in common.
    stamp.write_text(f"{build} {_stamp(lock).name}")


def become(python: Path, *arguments: str) -> NoReturn:
    """Hands the terminal, its signals and the exit code over to another Python."""
    if os.name != "nt":
        os.execv(python, [str(python), *arguments])
    signal.signal(signal.SIGINT, lambda *_: None)  # Windows has no exec: Ctrl-C is the child's to handle.
    sys.exit(subprocess.call([python, *arguments]))


def _stamp(lock: str) -> Path:
    return VENV / f"installed-{hashlib.sha256(lock.encode()).hexdigest()[:16]}"


def _install_lock(what: str, lock: str, *then: str | Path) -> None:
    if not _stamp(lock).exists():
        _uv_hashed(what, lock)
        if then:
            _uv(None, *then)
        _stamp(lock).touch()


def _uv_hashed(what: str, lock: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "requirements.txt")).write_text(lock)
        _uv(what, *options, "--require-hashes", "-r", path)


def _uv(what: str | None, *arguments: str | Path) -> None:
    command = [PYTHON, "-m", "uv", "pip", "install", f"--python={PYTHON}", "--compile-bytecode", "--no-deps"]
    variables = installs.for_uv(installs.network_settings(str(PYTHON)))
    own = {name: value for name, value in os.environ.items() if name.startswith("UV_")}
    _step(what and f"Installing {what} into .venv", *map(str, command), *arguments, variables=variables | own)


def _step(title: str | None, *command: str | Path, variables: dict[str, str] | None = None) -> None:
    """Shows one bar in place of the command's output, and the end of that if it fails."""
    downloads, recent = installs.Downloads(), deque[str](maxlen=20)
    has_bar = title and sys.stderr.isatty()
    print(title or "", end="" if has_bar or not title else "\n", file=sys.stderr, flush=True)
    with subprocess.Popen(
        command,
        env=os.environ | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            recent.append(line)
            downloads.read(line)
            if has_bar and downloads.total_bytes:
                bar = "#" * (BAR_WIDTH * downloads.done_bytes // downloads.total_bytes)
                sizes = f"{downloads.done_bytes / 1e6:,.0f} of {downloads.total_bytes / 1e6:,.0f} MB"
                print(f"\r{title} [{bar:<{BAR_WIDTH}}] {sizes}", end="", file=sys.stderr, flush=True)
    if has_bar:
        print(file=sys.stderr)
    if process.returncode:
        sys.exit(f"{''.join(recent)}Set-up failed at: {' '.join(map(str, command))}")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {CPU, *CUDA}:
        sys.exit(f"There is no build {min(unknown)}. Choose from: {', '.join([CPU, *CUDA])}.")
    install(torch=False)
    install_torch(*sys.argv[1:])
