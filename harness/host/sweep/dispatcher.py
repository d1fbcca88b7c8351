"""Ray's driver, as a worker under a keeper. So it stops when the launcher dies, and leaves nothing behind."""

import importlib
import math
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from harness.errors import Refused
from harness.host.sweep.resources import Placement
from harness.storage import locks, sweeps
from harness.storage.folder import SweepFolder
from harness.util import assets, closed_ray
from harness.worker.keeper import memory, process_tree
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import DispatcherTask

CONNECT_S = 10
FIRST_WORKER_S = 300
SCHEDULERS = {"multirun": "harness.host.sweep.grid", "search": "harness.host.sweep.search"}
# What a worker imports to run one job.
WORKERS = {"multirun": "harness.host.sweep.job", "search": "harness.host.sweep.trainable"}


def main(link: Link[DispatcherTask]) -> None:
    task = link.task
    folder = SweepFolder(Path(task.folder))
    if task.address:
        _join(task.address)
    else:
        # Slurm and systemd signal every process. Ray would die of it, before its jobs had saved.
        with process_tree.stop_signals_held():
            closed_ray.start(link.scratch, math.ceil(task.cpus), gpus=task.gpus, _memory=task.memory_bytes)
    scheduler = importlib.import_module(SCHEDULERS[task.sweep_kind])
    link.send(_measure(WORKERS[task.sweep_kind]))
    while not link.take(messages.Go()):
        link.check_stop()
        time.sleep(0.05)

    with locks.write(folder):
        link.heartbeat.beat(Phase.WORKING)
        threading.Thread(target=_pass_stop_on, args=(link, folder), daemon=True).start()
        placement = Placement(
            sweeps.read(folder).allotment, {"sweep": str(folder.path), "source": assets.source_digest()}
        )
        if not placement.is_cluster:
            _set_aside(placement.shares.reserve_bytes, math.ceil(task.cpus) - task.cpus)
        scheduler.run(folder, placement, folder.stop_request.exists)
    link.send(messages.Finished())
    if placement.is_cluster:
        importlib.import_module("ray").shutdown()


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    os.environ.update(closed_ray.QUIET)
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_S).close()
        ray.init(address=address)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise Refused(
            f"sweep.address={address} cannot be joined: {error!s:.400}. Give the head's HOST:PORT or "
            "`auto`, start on one of the cluster's nodes, and set RAY_AUTH_MODE and the token as it has them."
        ) from error


def _measure(module: str) -> messages.RayReady:
    """Measures Ray's own processes, its nodes, and one worker that has loaded what a job needs."""
    import ray

    def weigh() -> int:
        for name in (module, "harness.host.runtimes.containers", "harness.host.runtimes.image"):
            importlib.import_module(name)
        # By its name, so that a node without the harness fails in here, and not as Ray unpacks this function.
        own_memory = importlib.import_module("harness.worker.keeper.memory")
        return own_memory.read_processes([psutil.Process()]).used_bytes

    try:
        worker_bytes = ray.get(ray.remote(weigh).options(num_cpus=0).remote(), timeout=FIRST_WORKER_S)
    except ray.exceptions.RayError as error:
        problem = str(error).strip().splitlines()[-1]
        raise Refused(
            f"Ray's workers cannot load the harness ({problem:.400}). Install it on every node."
        ) from error
    nodes = []
    for node in ray.nodes():
        if node["Alive"]:
            offer = node["Resources"]
            nodes.append((int(offer.get("memory", 0)), offer.get("CPU", 0), int(offer.get("GPU", 0))))
    keeper = psutil.Process(os.getppid())
    rays_own = [process for process in process_tree.living() if not _is_worker(process)]
    own_bytes = memory.read_processes([keeper, psutil.Process(), *rays_own]).used_bytes
    return messages.RayReady(own_bytes=own_bytes, worker_bytes=worker_bytes, nodes=nodes)


def _is_worker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).startswith(("ray::IDLE", "ray::weigh"))
    return False


def _set_aside(memory_bytes: int, cpus: float) -> None:
    from ray.util import placement_group

    placement_group([{"memory": memory_bytes, "CPU": cpus}]).wait(FIRST_WORKER_S)


def _pass_stop_on(link: Link[DispatcherTask], folder: SweepFolder) -> None:
    """Waits for a stop, and passes it to the jobs through the folder, which every node sees."""
    while not link.stop_asked:
        time.sleep(0.1)
    with suppress(OSError):
        folder.stop_request.touch()
