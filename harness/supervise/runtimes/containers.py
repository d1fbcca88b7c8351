"""Workers as Docker containers: a hard memory cap, no swap, no network, no capabilities.

A container's input is the lifeline. The engine closes it when the supervisor's connection drops, and
removes the container when its keeper ends.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil
from docker.errors import DockerException, NotFound
from docker.models.containers import Container
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils.socket import SocketError, frames_iter

import docker
from harness.assets import DOCKER_DIR
from harness.config.schema import ServerConfig
from harness.errors import HarnessError, Refused
from harness.runs.folder import RunFolder
from harness.supervise.runtimes.base import KEEPER_ARGUMENTS, WorkerSpec
from harness.units import MIB

INSIDE = RunFolder(Path("/mnt/run"))
SCRATCH_BYTES = 512 * MIB  # in memory, and counted against the cap as it fills
FOLDER_LABEL = "harness.folder"
ENGINE_ERRORS = (DockerException, OSError)


class ContainerProcess:
    scratch = "/tmp/job"

    def __init__(self, client: docker.DockerClient, options: dict[str, Any]) -> None:
        self.container = client.containers.create(**options)
        try:
            streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
            self._stream: Any = self.container.attach_socket(params=streams)
            self._socket: Any = getattr(self._stream, "_sock", self._stream)
            self.container.start()
        except BaseException:
            remove(self.container)
            raise

    def read(self) -> Iterator[bytes]:
        with suppress(OSError, SocketError, ValueError):
            for _, piece in frames_iter(self._stream, tty=False):
                yield piece

    def write(self, content: bytes) -> None:
        self._socket.sendall(content)

    def resize(self, cap_bytes: int) -> None:
        try:
            self.container.update(mem_limit=cap_bytes, memswap_limit=cap_bytes)
        except ENGINE_ERRORS as error:
            raise HarnessError(f"Docker could not change a cap: {error}") from error

    def end(self) -> None:
        remove(self.container)

    def __del__(self) -> None:
        with suppress(AttributeError, OSError):
            self._stream._response.close()
            self._socket.close()


class DockerRuntime:
    kind: Literal["docker", "local"] = "docker"

    def __init__(self) -> None:
        """Raises Refused, with the reason, unless an engine answers and can enforce a cap."""
        self.image_id: str | None = None
        try:
            self.client = docker.from_env(timeout=10)
            self._info = self.client.info()
            self.client.api.timeout = 900
        except ENGINE_ERRORS as error:
            cause: BaseException = error
            while deeper := cause.__cause__ or cause.__context__:
                cause = deeper
            raise Refused(f"No Docker engine answers ({cause}).") from error
        if self._info.get("OSType") != "linux" or not self._info.get("MemoryLimit"):
            raise Refused("The Docker engine cannot run Linux containers under a memory limit.")

    @property
    def limits_swap(self) -> bool:
        return bool(self._info.get("SwapLimit"))

    def start(self, spec: WorkerSpec) -> ContainerProcess:
        network = "host" if spec.network else "none"
        if isinstance(spec.beside, ContainerProcess):
            network = f"container:{spec.beside.container.id}"
        options = {
            "image": self.image_id,
            "entrypoint": ["/opt/venv/bin/python", *KEEPER_ARGUMENTS],
            "environment": spec.environment | {"PYTHONPATH": "/opt/app", "HOME": "/tmp", "USER": "harness"},
            "labels": {
                "harness.run": spec.folder.name,
                "harness.role": spec.role,
                FOLDER_LABEL: str(spec.folder.path),
            },
            "mem_limit": spec.cap_bytes,
            "memswap_limit": spec.cap_bytes,
            "mem_swappiness": 0,
            "nano_cpus": int(spec.cpus * 1e9) if spec.cpus else None,
            "device_requests": [DeviceRequest(device_ids=list(spec.gpus), capabilities=[["gpu"]])]
            if spec.gpus
            else None,
            "network_mode": network,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "user": self._user(),
            "group_add": [str(group) for group in getattr(os, "getgroups", list)()] if self._user() else None,
            "read_only": True,
            "mounts": [
                *_run_mounts(spec),
                *(Mount(path, path, type="bind", read_only=True) for path in spec.data),
            ],
            "tmpfs": {"/tmp": f"size={SCRATCH_BYTES},mode=1777,exec"},
            "working_dir": "/tmp",
            "stdin_open": True,
            "auto_remove": True,
            "log_config": LogConfig(type=LogConfig.types.NONE),
        }
        if spec.server:
            options |= _server_options(spec.server)
        try:
            return ContainerProcess(self.client, options)
        except ENGINE_ERRORS as error:
            raise HarnessError(
                f"Docker could not start it: {getattr(error, 'explanation', error)}"
            ) from error

    def inside(self, folder: RunFolder) -> RunFolder:
        return INSIDE

    def free_bytes(self) -> int:
        host = psutil.virtual_memory()
        if self._info["MemTotal"] >= 0.99 * host.total:
            return host.available
        used = 0  # The engine has a smaller machine of its own, as in Docker Desktop.
        for container in self.client.containers.list(ignore_removed=True):
            with suppress(*ENGINE_ERRORS, KeyError):
                stats: Any = container.stats(stream=False, one_shot=True)
                counts = stats["memory_stats"]["stats"]
                used += counts.get("anon", counts.get("total_rss", 0))
        return min(host.available, self._info["MemTotal"] - used)

    def cpus(self) -> int:
        return self._info["NCPU"]

    def remove_leftovers(self, folder: RunFolder) -> None:
        for container in self.containers(f"{FOLDER_LABEL}={folder.path}"):
            remove(container)

    def containers(self, label: str) -> list[Container]:
        return self.client.containers.list(all=True, filters={"label": label}, ignore_removed=True)

    def _user(self) -> str | None:
        """In a rootless engine, root is the user."""
        if sys.platform == "win32" or "name=rootless" in self._info.get("SecurityOptions", ()):
            return None
        return f"{os.getuid()}:{os.getgid()}"


def remove(container: Container) -> None:
    try:
        container.remove(force=True)
    except NotFound:
        return
    except ENGINE_ERRORS:  # Most often, the engine is already removing it.
        with suppress(*ENGINE_ERRORS):
            container.wait(condition="removed", timeout=60)


def _server_options(server: ServerConfig) -> dict[str, Any]:
    """Someone else's image keeps its own user, files and environment. The caps and the lifeline are ours."""
    keeper = (DOCKER_DIR / "server.sh").read_text()
    return {
        "image": server.image,
        "entrypoint": ["/bin/sh", "-c", keeper, "keeper", *server.command],
        "environment": {"NVIDIA_DRIVER_CAPABILITIES": "all"},
        "read_only": False,
        **dict.fromkeys(("user", "group_add", "working_dir")),
    }


def _run_mounts(spec: WorkerSpec) -> list[Mount]:
    if spec.access == "none":
        return []
    source, target = (
        (spec.folder.code, INSIDE.code) if spec.access == "code" else (spec.folder.path, INSIDE.path)
    )
    return [Mount(target.as_posix(), str(source), type="bind", read_only=spec.access != "write")]
