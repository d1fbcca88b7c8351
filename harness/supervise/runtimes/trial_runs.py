"""Small real containers that show what an engine enforces, whatever it says of itself."""

from typing import Any

from docker.types import DeviceRequest

from harness.supervise.runtimes import containers
from harness.supervise.runtimes.containers import DockerRuntime
from harness.units import MIB

CAP_BYTES, TAKEN_BYTES = 64 * MIB, 256 * MIB
KILLED = 137
_READ_SWAP = (
    "cat /sys/fs/cgroup/memory.swap.max /sys/fs/cgroup/memory/memory.memsw.limit_in_bytes 2>/dev/null"
)
_TRY_GPU = "import torch; print(torch.ones(1).cuda().device, torch.cuda.get_device_name())"


def kills_past_the_cap(runtime: DockerRuntime, image: str) -> bool:
    """The container takes four times its cap. With swap to go to, it would live."""
    return _run(runtime, image, ["python3", "-c", f"b'x' * {TAKEN_BYTES}"])[0] == KILLED


def limits_swap(runtime: DockerRuntime, image: str) -> bool:
    """cgroup v2 limits swap alone, and v1 memory and swap together."""
    return _run(runtime, image, ["/bin/sh", "-c", _READ_SWAP])[1] in ("0", str(CAP_BYTES))


def gpu_problem(runtime: DockerRuntime, image: str, uuid: str) -> str | None:
    request = DeviceRequest(device_ids=[uuid], capabilities=[["gpu"]])
    try:
        code, output = _run(
            runtime, image, ["/opt/venv/bin/python", "-c", _TRY_GPU], 4096 * MIB, device_requests=[request]
        )
    except containers.ENGINE_ERRORS as error:
        return str(getattr(error, "explanation", error))
    return output.rpartition("\n")[2] if code else None


def _run(
    runtime: DockerRuntime, image: str, command: list[str], cap_bytes: int = CAP_BYTES, **more: Any
) -> tuple[int, str]:
    caps: dict[str, Any] = {"mem_limit": cap_bytes, "memswap_limit": cap_bytes, "mem_swappiness": 0}
    labels = {"harness.run": "doctor", "harness.role": "probe"}
    container = runtime.client.containers.create(
        image, entrypoint=command, network_mode="none", labels=labels, **caps, **more
    )
    try:
        container.start()
        return container.wait(timeout=120)["StatusCode"], container.logs().decode(errors="replace").strip()
    finally:
        containers.remove(container)
