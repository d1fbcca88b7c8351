"""Small real containers that show what an engine can do, whatever it says of itself."""

import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path

from harness.host.runtimes import containers
from harness.host.runtimes.apptainer import ApptainerRuntime
from harness.host.runtimes.base import PYTHON, Bind
from harness.host.runtimes.containers import DockerRuntime
from harness.util.units import MIB

CAP_BYTES = 64 * MIB
TAKEN_BYTES = 256 * MIB
KILLED = 137
_READ_SWAP = (
    "cat /sys/fs/cgroup/memory.swap.max /sys/fs/cgroup/memory/memory.memsw.limit_in_bytes 2>/dev/null"
)
# A convolution, a product and a fused step: cuDNN, cuBLAS and torch's own kernels can each lack a card.
UPDATE = """
import sys, torch
from torch import nn
net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 2)).to(sys.argv[1])
before, adam = net[0].weight.clone(), torch.optim.Adam(net.parameters(), fused=True)
net(torch.rand(4, 3, 16, 16, device=sys.argv[1])).square().mean().backward()
adam.step()
assert net[0].weight.isfinite().all() and not net[0].weight.equal(before), "The update changed nothing."
"""
DEVICE = "cuda"


def kills_past_the_cap(runtime: DockerRuntime, image: str) -> bool:
    """Says whether a container that takes four times its cap is killed. With swap to go to, it would live."""
    code, _ = _run(runtime, image, ["python3", "-c", f"b'x' * {TAKEN_BYTES}"])
    return code == KILLED


def limits_swap(runtime: DockerRuntime, image: str) -> bool:
    """Says whether a container gets no swap. cgroup v2 limits swap alone, and v1 memory and swap together."""
    _, limit = _run(runtime, image, ["/bin/sh", "-c", _READ_SWAP])
    return limit in ("0", str(CAP_BYTES))


def mount_problem(runtime: DockerRuntime, image: str, parent: Path) -> str | None:
    """Returns why a container cannot write a new folder in `parent`, or None if it can."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=".doctor-") as name:
        try:
            binds = [Bind(name, "/mnt/run", is_writable=True)]
            code, output = _run(runtime, image, ["touch", "/mnt/run/seen"], binds=binds)
        except containers.ENGINE_ERRORS as error:
            return containers.explanation(error)
        if code:
            return output
        if not Path(name, "seen").exists():
            return "it has other files at that path"
        return None


def update_problem(runtime: DockerRuntime | ApptainerRuntime | None, image: str, uuid: str) -> str | None:
    """Returns why an update of a small network fails on that GPU. With no runtime, it runs in this Python."""
    arguments = ["-c", UPDATE, DEVICE]
    own = f"CUDA_VISIBLE_DEVICES={uuid}"
    if isinstance(runtime, DockerRuntime):
        try:
            command = ["env", own, "HOME=/tmp", "USER=harness", PYTHON, *arguments]
            code, output = _run(runtime, image, command, 4096 * MIB, gpus=(uuid,))
        except containers.ENGINE_ERRORS as error:
            return containers.explanation(error)
    else:
        if runtime:
            done = runtime.attempt(["--nv"], "env", own, PYTHON, *arguments)
        else:
            variables = environ | {"CUDA_VISIBLE_DEVICES": uuid}
            done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
        code = done.returncode
        output = done.stderr
    if not code:
        return None
    errors = [line for line in output.splitlines() if "Error" in line and not line.startswith(" ")]
    if errors:
        return errors[-1]
    return output.strip()[-300:] or f"exit code {code}"


def _run(
    runtime: DockerRuntime,
    image: str,
    command: list[str],
    cap_bytes: int = CAP_BYTES,
    binds: list[Bind] | None = None,
    gpus: tuple[str, ...] = (),
) -> tuple[int, str]:
    """Runs a command in a confined container, and returns its exit code and its output."""
    labels = {"harness.run": "doctor", "harness.role": "probe"}
    container = runtime.client.containers.create(
        image,
        entrypoint=command,
        network_mode="none",
        labels=labels,
        **runtime.confined(cap_bytes, binds or [], gpus),
    )
    try:
        container.start()
        code = container.wait(timeout=300)["StatusCode"]
        return code, container.logs().decode(errors="replace").strip()
    finally:
        containers.remove(container)
