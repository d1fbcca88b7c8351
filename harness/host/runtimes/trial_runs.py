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

CAP_BYTES, TAKEN_BYTES = 64 * MIB, 256 * MIB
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
    """The container takes four times its cap. With swap to go to, it would live."""
    return _run(runtime, image, ["python3", "-c", f"b'x' * {TAKEN_BYTES}"])[0] == KILLED


def limits_swap(runtime: DockerRuntime, image: str) -> bool:
    """cgroup v2 limits swap alone, and v1 memory and swap together."""
    return _run(runtime, image, ["/bin/sh", "-c", _READ_SWAP])[1] in ("0", str(CAP_BYTES))


def mount_problem(runtime: DockerRuntime, image: str, parent: Path) -> str | None:
    """Why a container cannot write a new folder in `parent`."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=".doctor-") as name:
        try:
            binds = [Bind(name, "/mnt/run", is_writable=True)]
            code, output = _run(runtime, image, ["touch", "/mnt/run/seen"], binds=binds)
        except containers.ENGINE_ERRORS as error:
            return str(getattr(error, "explanation", error))
        return output if code else None if Path(name, "seen").exists() else "it has other files at that path"


def update_problem(runtime: DockerRuntime | ApptainerRuntime | None, image: str, uuid: str) -> str | None:
    """Why one update of a small network fails on that GPU. With no runtime, it runs in this Python."""
    arguments, own = ["-c", UPDATE, DEVICE], f"CUDA_VISIBLE_DEVICES={uuid}"
    if isinstance(runtime, DockerRuntime):
        try:
            command = ["env", own, "HOME=/tmp", "USER=harness", PYTHON, *arguments]
            code, output = _run(runtime, image, command, 4096 * MIB, gpus=(uuid,))
        except containers.ENGINE_ERRORS as error:
            return str(getattr(error, "explanation", error))
    else:
        if runtime:
            done = runtime.attempt(["--nv"], "env", own, PYTHON, *arguments)
        else:
            variables = environ | {"CUDA_VISIBLE_DEVICES": uuid}
            done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
        code, output = done.returncode, done.stderr
    errors = [line for line in output.splitlines() if "Error" in line and not line.startswith(" ")]
    return (errors[-1] if errors else output.strip()[-300:] or f"exit code {code}") if code else None


def _run(
    runtime: DockerRuntime,
    image: str,
    command: list[str],
    cap_bytes: int = CAP_BYTES,
    binds: list[Bind] | None = None,
    gpus: tuple[str, ...] = (),
) -> tuple[int, str]:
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
        return container.wait(timeout=300)["StatusCode"], container.logs().decode(errors="replace").strip()
    finally:
        containers.remove(container)
