"""Installs the locked packages into .venv, with nothing but Python to start from."""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PRODUCT_LOCK = ROOT / "docker" / "requirements.lock"
INSTALLER_LOCK = ROOT / "docker" / "installer.lock"
DEV_LOCK = ROOT / "scripts" / "dev.lock"
PEERS_LOCK = ROOT / "scripts" / "peers.lock"


def install(*, dev: bool = False, peers: bool = False) -> Path:
    """Brings .venv up to the locks, and returns its Python. Does nothing when it is up to date."""
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit(f"The harness needs Python 3.11 to 3.13, and this is {sys.version.split()[0]}.")
    python = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    uv_install = [str(python), "-m", "uv", "pip", "install", f"--python={python}", "--compile-bytecode"]
    if _stale(INSTALLER_LOCK):
        _step(sys.executable, "-m", "venv", VENV)
        _step(python, "-m", "pip", "install", "--quiet", "--require-hashes", "-r", INSTALLER_LOCK)
        _stamp(INSTALLER_LOCK).touch()
    for lock in [PRODUCT_LOCK, *[DEV_LOCK] * dev, *[PEERS_LOCK] * peers]:
        if _stale(lock):
            print(f"Installing {lock.relative_to(ROOT)} into .venv", file=sys.stderr)
            _step(*uv_install, "--quiet", "--no-deps", "--require-hashes", "-r", lock)
            if lock == PRODUCT_LOCK:
                _step(*uv_install, "--quiet", "--no-deps", "--no-build-isolation", "--editable", ROOT)
            _stamp(lock).touch()
    return python


def become(python: Path, *arguments: str) -> NoReturn:
    """Hands the terminal, its signals and the exit code over to another Python."""
    if os.name != "nt":
        os.execv(python, [str(python), *arguments])
    signal.signal(signal.SIGINT, lambda *_: None)  # Windows has no exec: Ctrl-C is the child's to handle.
    sys.exit(subprocess.call([python, *arguments]))


def _stamp(lock: Path) -> Path:
    return VENV / f"installed-{hashlib.sha256(lock.read_bytes()).hexdigest()[:16]}"


def _stale(lock: Path) -> bool:
    return not _stamp(lock).exists()


def _step(*command: str | Path) -> None:
    if subprocess.call(command, stdout=sys.stderr):
        sys.exit(f"Set-up failed at: {' '.join(map(str, command))}")
