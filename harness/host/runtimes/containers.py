"""Workers as Docker or Podman containers: a hard memory cap, no swap, no network, no capabilities.

A container's input is the lifeline. The engine closes it when the supervisor's connection drops, and
removes the container when its keeper ends.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil
from docker.errors import DockerException, NotFound
from docker.models.containers import Container
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils.socket import SocketError, frames_iter

import docker
from harness.errors import HarnessError, Refused
from harness.host.runtimes import base, own_image, podman
from harness.host.runtimes.base import INSIDE, KEEPER_ARGUMENTS, PYTHON, Kind, WorkerSpec
from harness.storage import locks
from harness.storage.folder import RunFolder
from harness.util.units import MIB

SCRATCH_BYTES = 512 * MIB  # in memory, and counted against the cap as it fills
FOLDER_LABEL = "harness.folder"
PIPE_ERRORS: tuple[type[Exception], ...] = (OSError,)
if sys.platform == "win32":
    PIPE_ERRORS += (importlib.import_module("pywintypes").error,)  # as from a named pipe
ENGINE_ERRORS: tuple[type[Exception], ...] = (DockerException, *PIPE_ERRORS)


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
        with suppress(*PIPE_ERRORS, SocketError, ValueError):
            for _, piece in frames_iter(self._stream, tty=False):
                yield piece

    def write(self, content: bytes) -> None:
        with suppress(*PIPE_ERRORS):  # Its end shows in `read`.
            self._socket.sendall(content)

    def resize(self, cap_bytes: int) -> None:
        try:
            self.container.update(mem_limit=cap_bytes, memswap_limit=cap_bytes)
        except ENGINE_ERRORS as error:
            raise HarnessError(f"The engine could not change a cap: {error}") from error

    def end(self) -> None:
        remove(self.container)

    def __del__(self) -> None:
        with suppress(AttributeError, *PIPE_ERRORS):
            self._stream._response.close()
            self._socket.close()


class DockerRuntime:
    def __init__(self, kind: Kind = "docker") -> None:
        """Connects to an engine. Raises Refused, with the reason, unless it answers and can enforce a cap."""
        self.kind = kind
        self.image_id: str | None = None
        self.is_users_image = False  # with only a keeper of ours in it
        try:
            environment = {"DOCKER_HOST": podman.address()} if kind == "podman" else None
            self.client = docker.from_env(timeout=120 if environment else 10, environment=environment)
            self._info = self.client.info()
            self.client.api.timeout = 900
        except ENGINE_ERRORS as error:
            raise Refused(f"No {kind.title()} engine answers ({_root_cause(error)}).") from error
        self.is_podman = "BuildahVersion" in self._info  # It may also stand in for Docker, at DOCKER_HOST.
        self.enforcer: str | None = "Podman" if self.is_podman else "Docker"
        if self._info.get("OSType") != "linux" or not self._can_limit_memory():
            raise Refused(f"The {self.enforcer} engine cannot run Linux containers under a memory limit.")

    @property
    def limits_swap(self) -> bool:
        return self.is_podman or bool(self._info.get("SwapLimit"))

    @property
    def is_apart(self) -> bool:
        """Says whether it has a virtual machine of its own, whose locks and loopback are not the host's."""
        return sys.platform != "linux" or self._info.get("OperatingSystem") == "Docker Desktop"

    def start(self, spec: WorkerSpec) -> ContainerProcess:
        options: dict[str, Any] = self.confined(spec.cap_bytes, base.binds(spec), spec.gpus) | {
            "image": self.image_id,
            "entrypoint": [PYTHON, *KEEPER_ARGUMENTS],
            "environment": spec.environment | base.IMAGE_VARIABLES,
            "labels": {
                "harness.run": spec.folder.name,
                "harness.role": spec.role,
                FOLDER_LABEL: str(spec.folder.path),
            },
            "nano_cpus": int(spec.cpus * 1e9) if spec.cpus else None,
            "network_mode": self._network_mode(spec),
            "stdin_open": True,
            "auto_remove": True,
            "log_config": LogConfig(type=LogConfig.types.NONE),
        }
        if self.is_users_image:
            options["entrypoint"] = [own_image.PYTHON, *KEEPER_ARGUMENTS]
            options["environment"] = spec.environment | own_image.VARIABLES
        if spec.server:
            if spec.server.image:
                options |= _own_image_options(spec.server)
            options["environment"] |= {"NVIDIA_DRIVER_CAPABILITIES": "all"}
            if spec.gpus and "nvidia" in self._info.get("Runtimes", ()):
                # Before Docker 29.2, only this runtime brings the Vulkan driver along.
                options["environment"] |= {"NVIDIA_VISIBLE_DEVICES": ",".join(spec.gpus)}
                options |= {"runtime": "nvidia", "device_requests": None}
        try:
            if self.kind == "podman":
                podman.address()
            return ContainerProcess(self.client, options)
        except ENGINE_ERRORS as error:
            raise HarnessError(f"{self.enforcer} could not start it: {explanation(error)}") from error

    def confined(self, cap_bytes: int, binds: list[base.Bind], gpus: tuple[str, ...]) -> dict[str, Any]:
        """Returns the options that hold a container in."""
        security_options = ["no-new-privileges"]
        if self.is_podman:
            security_options.append("label=disable")  # Under SELinux, it would relabel the user's files.
            own_gpus = DeviceRequest(driver="cdi", device_ids=[f"nvidia.com/gpu={each}" for each in gpus])
        else:
            own_gpus = DeviceRequest(device_ids=list(gpus), capabilities=[["gpu"]])
        groups = None
        if sys.platform != "win32" and self._user():
            groups = [str(group) for group in os.getgroups()]
        return {
            "mem_limit": cap_bytes,
            "memswap_limit": cap_bytes,
            # cgroup v2 has no such setting, and crun refuses it there.
            "mem_swappiness": None if self._info.get("CgroupVersion") == "2" else 0,
            "device_requests": [own_gpus] if gpus else None,
            "cap_drop": ["ALL"],
            "security_opt": security_options,
            "user": self._user(),
            "group_add": groups,
            "read_only": True,
            "mounts": [
                Mount(each.target, each.source, "bind", read_only=not each.is_writable) for each in binds
            ],
            "tmpfs": {"/tmp": f"size={SCRATCH_BYTES},mode=1777,exec"},
            "working_dir": "/tmp",
        }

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

    def total_bytes(self) -> int:
        return min(self._info["MemTotal"], psutil.virtual_memory().total)

    def cpus(self) -> int:
        return self._info["NCPU"]

    def remove_leftovers(self, folder: RunFolder) -> None:
        for container in self.containers(f"{FOLDER_LABEL}={folder.path}"):
            if self.is_apart:  # The writer's lock could not show that a trainer is in its last save.
                with suppress(*ENGINE_ERRORS):
                    container.wait(timeout=locks.LAST_CHECKPOINT_WAIT_S)
            remove(container)

    def containers(self, label: str) -> list[Container]:
        return self.client.containers.list(all=True, filters={"label": label}, ignore_removed=True)

    def _network_mode(self, spec: WorkerSpec) -> str:
        if isinstance(spec.beside, ContainerProcess):
            return f"container:{spec.beside.container.id}"
        if not spec.network:
            return "none"
        return "bridge" if self.is_apart else "host"

    def _can_limit_memory(self) -> bool:
        if self.is_podman and self._info.get("Rootless"):  # It answers for the machine, not for this user.
            return self._info.get("CgroupVersion") == "2" and self._info.get("CgroupDriver") == "systemd"
        return bool(self._info.get("MemoryLimit"))

    def _user(self) -> str | None:
        """Returns the ids that a container runs under. It is None if rootless, where root is the user."""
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


def explanation(error: Exception) -> str:
    """Returns what the engine said of an error, without the HTTP request around it."""
    return str(getattr(error, "explanation", error))


def _root_cause(error: BaseException) -> BaseException:
    deeper = error.__cause__ or error.__context__
    return _root_cause(deeper) if deeper else error


def _own_image_options(server: base.ServerProgram) -> dict[str, Any]:
    """Returns the options for someone else's image, which keeps its own user, files and environment.

    The caps and the lifeline are ours.
    """
    return {
        "image": server.image,
        "entrypoint": server.under_keeper(),
        "environment": dict(server.variables),
        "read_only": False,
        "user": None,
        "group_add": None,
        "working_dir": None,
    }
