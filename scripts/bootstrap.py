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
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PRODUCT_LOCK = ROOT / "docker" / "requirements.lock"
INSTALLER_LOCK = ROOT / "docker" / "installer.lock"
DEV_LOCK = ROOT / "scripts" / "dev.lock"
PEERS_LOCK = ROOT / "scripts" / "peers.lock"
DOT_EVERY_S = 5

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
    stamp = _stamp(INSTALLER_LOCK.read_text())
    if not stamp.exists():
        _step("Making .venv", sys.executable, "-m", "venv", VENV)
        _step("Installing uv", PYTHON, "-m", "pip", "install", "--require-hashes", "-r", INSTALLER_LOCK)
        stamp.touch()
    without_torch, _ = torch_builds.split(PRODUCT_LOCK.read_text())
    _install_lock("the harness", without_torch, "--no-build-isolation", "--editable", ROOT)
    if torch and dev:
        install_torch(LOCKED)
    elif torch:
        install_torch()
    if dev:
        _install_lock(DEV_LOCK.name, DEV_LOCK.read_text())
    if peers:
        _install_lock(PEERS_LOCK.name, PEERS_LOCK.read_text())
    return PYTHON


def offer_base_image() -> None:
    """Lets the harness run base_image.py if its base image turns out to be neither here nor to be pulled."""
    os.environ["HARNESS_BASE_MAKER"] = str(ROOT / "scripts" / "base_image.py")


def install_torch(*builds: str) -> None:
    """Installs the first of these builds that can be had, or with none the one that suits this machine."""
    lock = PRODUCT_LOCK.read_text()
    stamp = VENV / "torch-build"
    will_do = [f"{build} {_stamp(lock).name}" for build in builds or (CPU, *CUDA)]
    if stamp.exists() and stamp.read_text() in will_do:
        return
    build = _first_to_be_had(builds or _suited_builds())
    what = f"torch's {build} build"
    stamp.unlink(missing_ok=True)
    if build == CPU:
        _uv(what, "--reinstall-package=torch", *torch_builds.cpu_arguments(lock, torch_builds.mirror()))
    else:
        _, own = torch_builds.split((PRODUCT_LOCK.parent / CUDA[build].lock).read_text())
        _uv_hashed(what, own, "--reinstall")  # The packages of two CUDA versions have files in common.
    stamp.write_text(f"{build} {_stamp(lock).name}")


def _suited_builds() -> tuple[str, ...]:
    cards = gpus.find()
    if cards:
        suited = torch_builds.suited(cards[0].driver, [card.capability for card in cards])
        if suited:
            return (suited,)
    return (CPU, LOCKED)


def _first_to_be_had(builds: tuple[str, ...]) -> str:
    # Elsewhere than on Linux, the lock's own torch has no CUDA.
    wants_cpu = sys.platform == "linux" and builds[0] == CPU
    if wants_cpu and (len(builds) == 1 or torch_builds.has_torch(torch_builds.mirror(), str(PYTHON))):
        return CPU
    return next((build for build in builds if build != CPU), LOCKED)


def become(python: Path, *arguments: str) -> NoReturn:
    """Hands the terminal, its signals and the exit code over to another Python."""
    if os.name != "nt":
        os.execv(python, [str(python), *arguments])
    signal.signal(signal.SIGINT, lambda *_: None)  # Windows has no exec: Ctrl-C is the child's to handle.
    sys.exit(subprocess.call([python, *arguments]))


def _stamp(lock: str) -> Path:
    return VENV / f"installed-{hashlib.sha256(lock.encode()).hexdigest()[:16]}"


def _install_lock(what: str, lock: str, *then: str | Path) -> None:
    """Installs a lock once, and then whatever the arguments in `then` name."""
    if not _stamp(lock).exists():
        _uv_hashed(what, lock)
        if then:
            _uv(None, *then)
        _stamp(lock).touch()


def _uv_hashed(what: str, lock: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "requirements.txt")
        path.write_text(lock)
        _uv(what, *options, "--require-hashes", "-r", path)


def _uv(what: str | None, *arguments: str | Path) -> None:
    command = [PYTHON, "-m", "uv", "pip", "install", f"--python={PYTHON}", "--compile-bytecode", "--no-deps"]
    variables = installs.for_uv(installs.network_settings(str(PYTHON)))
    own = {name: value for name, value in os.environ.items() if name.startswith("UV_")}
    title = f"Installing {what} into .venv" if what else None
    _step(title, *map(str, command), *arguments, variables=variables | own)


def _step(title: str | None, *command: str | Path, variables: dict[str, str] | None = None) -> None:
    """Runs a command, and shows its title and a growing row of dots. Its output is shown only if it fails."""
    if title:
        print(title, end="", file=sys.stderr, flush=True)
    environment = os.environ | (variables or {})
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        output = None
        while output is None:
            try:
                output, _ = process.communicate(timeout=DOT_EVERY_S)
            except subprocess.TimeoutExpired:
                if title:
                    print(".", end="", file=sys.stderr, flush=True)
    if title:
        print(file=sys.stderr)
    if process.returncode:
        last_lines = "".join(output.splitlines(keepends=True)[-20:])
        sys.exit(f"{last_lines}Set-up failed at: {' '.join(map(str, command))}")


if __name__ == "__main__":
    unknown = set(sys.argv[1:]) - {CPU, *CUDA}
    if unknown:
        sys.exit(f"There is no build {min(unknown)}. Choose from: {', '.join([CPU, *CUDA])}.")
    install(torch=False)
    install_torch(*sys.argv[1:])
