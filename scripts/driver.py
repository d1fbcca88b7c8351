"""Runs the harness as a user would, and finds that run's own processes. For the campaign and the tests."""

import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from docker.models.containers import Container

import docker
from bootstrap import ROOT

T = TypeVar("T")
WORKER_MODULE = "harness.worker.main"  # On a command line, the role and the scratch folder follow it.


class Run:
    def __init__(
        self,
        path: Path,
        *overrides: str,
        environment: dict[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        """`prefix` is a command that becomes the harness, as `nsenter` does."""
        self.path = path
        self.overrides = overrides
        self._prefix = prefix
        self.output_file = path.parent / f"{path.name}.out"
        self._environment = os.environ | {"PYTHONPATH": str(ROOT)} | (environment or {})

    def start(self, *flags: str) -> Self:
        return self._launch(
            *self.overrides, f"run.root={self.path.parent}", f"run.name={self.path.name}", *flags
        )

    def resume(self, *arguments: str) -> Self:
        return self._launch("resume", str(self.path), *arguments)

    def wait(self, timeout_s: float = 600) -> int:
        return self.supervisor.wait(timeout_s)

    def end(self) -> None:
        if hasattr(self, "supervisor") and self.alive:
            self.supervisor.kill()
            self.wait()

    @property
    def alive(self) -> bool:
        return self.supervisor.poll() is None

    @property
    def output(self) -> str:
        return self.output_file.read_text()

    @property
    def record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return json.loads((self.path / "run.json").read_bytes())
        return {}

    @property
    def result(self) -> tuple[str, bytes, bytes]:
        tables = [(self.path / name).read_bytes() for name in ("episodes.csv", "metrics.csv")]
        return self.record["weights_sha256"], tables[0], tables[1]

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        path = self.path / "events.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] in kinds]

    def until(self, condition: Callable[[], T], timeout_s: float = 300, every_s: float = 0.1) -> T | None:
        """Waits until the condition gives a true value, and returns that, or None if the supervisor ends."""
        value = None

        def is_over() -> bool:
            nonlocal value
            value = condition()
            return bool(value) or not self.alive

        until(is_over, timeout_s, every_s)
        return value or None

    def containers(self, role: str | None = None) -> list[Container]:
        labels = [f"harness.folder={self.path}"]
        if role:
            labels.append(f"harness.role={role}")
        return _containers(labels)

    def keepers(self, role: str | None = None) -> list[psutil.Process]:
        found = []
        if self.record.get("plan", {}).get("runtime") == "docker":
            for container in self.containers(role):
                pid = container.attrs["State"]["Pid"]
                if pid:
                    with suppress(psutil.Error):
                        found.append(psutil.Process(pid))
            return found
        with suppress(psutil.Error):
            for child in psutil.Process(self.supervisor.pid).children():
                with suppress(psutil.Error):
                    if role is None or role in child.cmdline()[4:5]:  # after python -P -m MODULE
                        found.append(child)
        return found

    def job(self, role: str) -> psutil.Process | None:
        """Returns the process that does the work, under its keeper."""
        for keeper in self.keepers(role):
            with suppress(psutil.Error):
                for child in keeper.children():
                    if WORKER_MODULE in child.cmdline():
                        return child
        return None

    def workers(self) -> list[psutil.Process]:
        found = self.keepers()
        for keeper in list(found):
            with suppress(psutil.Error):
                found += keeper.children(recursive=True)
        return found

    def _launch(self, *arguments: str) -> Self:
        self.output_file.parent.mkdir(parents=True, exist_ok=True)
        with self.output_file.open("ab") as output:
            command = [*self._prefix, sys.executable, "-m", "harness", *arguments]
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.supervisor = subprocess.Popen(command, env=self._environment, **streams)
        return self


class Sweep(Run):
    """Its `record` is sweep.json."""

    @property
    def record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return json.loads((self.path / "sweep.json").read_bytes())
        return {}

    @property
    def table(self) -> list[dict[str, str]]:
        with (self.path / "jobs.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def job_run(self, number: int) -> Run:
        return Run(self.path / f"{number:03d}")

    def containers(self, role: str | None = None) -> list[Container]:
        """Returns the containers of all its jobs."""
        return [
            each
            for each in _containers(["harness.folder"])
            if Path(each.labels["harness.folder"]).parent == self.path
        ]

    def processes(self) -> list[psutil.Process]:
        """Returns the launcher, and all that it has started."""
        with suppress(psutil.Error):
            launcher = psutil.Process(self.supervisor.pid)
            return [launcher, *launcher.children(recursive=True)]
        return []


def caps_bytes(containers: list[Container]) -> int:
    return sum(container.attrs["HostConfig"]["Memory"] for container in containers)


def _containers(labels: list[str]) -> list[Container]:
    client = docker.from_env()
    try:
        return client.containers.list(filters={"label": labels}, ignore_removed=True)
    finally:
        client.close()


def until(condition: Callable[[], T], timeout_s: float = 300, every_s: float = 0.1) -> T:
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value:
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_s} s in vain.")
        time.sleep(every_s)


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def small_disk(folder: Path, size_bytes: int) -> Iterator[Path]:
    """Mounts a real ext4 file system of its own at `folder`. It needs root."""
    image = folder.with_suffix(".img")
    folder.mkdir(parents=True)
    with image.open("wb") as file:
        file.truncate(size_bytes)
    try:
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", image], check=True, capture_output=True)
        subprocess.run(["mount", "-o", "loop", image, folder], check=True, capture_output=True)
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
    finally:
        image.unlink()


def fill(ballast: Path) -> None:
    """Grows a file until its disk has no block left."""
    with ballast.open("ab") as file:
        for size in (2**24, 2**20, 2**16, 2**10):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
