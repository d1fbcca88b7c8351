"""Podman has no daemon, and speaks Docker's API through a service that ends when it is idle."""

import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from harness.errors import Refused
from harness.host.runtimes.base import Kind

IDLE_S = 120
START_S = 120.0


def is_installed() -> bool:
    return bool(shutil.which("podman"))


def engines() -> list[Kind]:
    """Returns the engines that are worth trying here, in order."""
    return ["docker", "podman"] if is_installed() else ["docker"]


def address() -> str:
    """Returns the address of this user's service, which is started if need be."""
    if not is_installed():
        raise Refused("Podman is not on the PATH.")
    folder = platformdirs.user_runtime_path("harness")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path = folder / "podman.sock"
    with FileLock(folder / "podman.lock"):
        if not _answers(str(path)):
            _start_service(path, folder / "podman.log")
    return f"unix://{path}"


def _start_service(path: Path, log: Path) -> None:
    """Starts the service, and waits until it answers at that socket."""
    command = ["podman", "system", "service", f"--time={IDLE_S}", f"unix://{path}"]
    with log.open("wb") as output:
        service = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/", start_new_session=True
        )
    give_up = time.monotonic() + START_S
    while not _answers(str(path)):
        if service.poll() is not None or time.monotonic() > give_up:
            last_words = log.read_text(errors="replace")[-400:].strip()
            raise Refused(f"Podman's service does not start: {last_words}.")
        time.sleep(0.1)


def _answers(path: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        return True
    return False
