"""From a sweep's budget and its jobs' needs to a reserve, a number of slots and what Ray is told. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.config.schema import Config
from harness.errors import Refused
from harness.storage.sweeps import Resources
from harness.util.units import GIB, MIB, exact_bytes, round_up, show_bytes

# On what was measured before any job had run. Tune and the live view grow a little.
MARGIN = 0.3
LEAST_AUTO_JOB_BYTES = 2 * GIB
UNIT_BYTES = 64 * MIB
MAX_SLOTS = 1000
# How often a job may lose its worker or its node, before it counts as failed.
MAX_LOSSES = 20


@dataclass(frozen=True)
class Need:
    """What one job needs, or what one node offers."""

    memory_bytes: int
    cpus: float
    gpus: int

    @staticmethod
    def of(config: Config) -> "Need":
        least_bytes = LEAST_AUTO_JOB_BYTES + config.servers_bytes
        return Need(config.budget.memory or least_bytes, config.cpus, config.gpus)


@dataclass(frozen=True)
class Pool:
    """What a sweep may use, and what its own processes were measured to hold."""

    memory_bytes: int | None  # None on a cluster, if the user set no limit
    nodes: list[Need]
    own_bytes: int
    worker_bytes: int
    is_cluster: bool

    @property
    def cpus(self) -> float:
        return sum(node.cpus for node in self.nodes)


def share_out(pool: Pool, needs: Sequence[Need]) -> Resources:
    """Returns how many jobs can run at once, and the reserve. Raises Refused if the largest cannot run."""
    own = round_up(pool.own_bytes * (1 + MARGIN), MIB)
    worker = round_up(pool.worker_bytes * (1 + MARGIN), MIB)
    largest = max(need.memory_bytes for need in needs)
    smallest = min(need.memory_bytes for need in needs)
    for need in set(needs):
        _check_nodes(pool, need, worker)
    slots = min(len(needs), MAX_SLOTS)
    if pool.is_cluster:  # Ray keeps to each node's memory, and only the count of jobs to the sweep's.
        reserve = own
        if pool.memory_bytes:
            slots = min(slots, (pool.memory_bytes - own) // (largest + worker))
    else:
        assert pool.memory_bytes
        by_cpus = max(1, int(pool.cpus / min(need.cpus for need in needs) + 1e-6))
        # Every slot has a worker, busy or idle, and one more may be starting.
        by_memory = (pool.memory_bytes - own - worker) // (smallest + worker)
        beside_largest = (pool.memory_bytes - own - largest) // worker - 1
        slots = min(slots, by_cpus, by_memory, beside_largest)
        reserve = own + (slots + 1) * worker
    if slots < 1:
        needed = own + 2 * worker + largest
        enough = round_up(needed + UNIT_BYTES, 4 * UNIT_BYTES)
        raise Refused(
            f"sweep.memory={exact_bytes(pool.memory_bytes or 0)} is too small: the largest job's "
            f"budget.memory is {show_bytes(largest)}, and the sweep's own processes need "
            f"{show_bytes(needed - largest)}. Set sweep.memory={exact_bytes(enough)} "
            "or more, or lower budget.memory."
        )
    cpus = None if pool.is_cluster else pool.cpus
    return Resources(
        memory_bytes=pool.memory_bytes, cpus=cpus, reserve_bytes=reserve, worker_bytes=worker, slots=slots
    )


def room_bytes(pool: Pool, shares: Resources) -> int:
    """Returns the most memory that the jobs on one machine can have together."""
    if not pool.is_cluster:
        return (pool.memory_bytes or 0) - shares.reserve_bytes
    on_largest_node = max(node.memory_bytes for node in pool.nodes) - shares.worker_bytes
    if pool.memory_bytes:
        return min(on_largest_node, pool.memory_bytes)
    return on_largest_node


def auto_job_bytes(pool: Pool, shares: Resources) -> int:
    """Returns a job's memory under `budget=auto`: an equal share for each job that can run at once."""
    at_once = shares.slots
    if pool.is_cluster:
        most_cpus = int(max(node.cpus for node in pool.nodes))
        at_once = min(at_once, max(1, most_cpus))
    share_bytes = room_bytes(pool, shares) // at_once
    return max(LEAST_AUTO_JOB_BYTES, share_bytes // UNIT_BYTES * UNIT_BYTES)


def _check_nodes(pool: Pool, need: Need, worker_bytes: int) -> None:
    """Refuses a job that fits no node. One that wants more CPUs than this machine has takes them all."""
    fitting = [node for node in pool.nodes if node.gpus >= need.gpus]
    if pool.is_cluster:
        needed_bytes = need.memory_bytes + worker_bytes
        fitting = [node for node in fitting if node.cpus >= need.cpus and node.memory_bytes >= needed_bytes]
    if not fitting:
        offers = sorted({_describe(node) for node in pool.nodes})
        raise Refused(
            f"A job needs {_describe(need)}, and no machine has that: there is {'; '.join(offers[:4])}. "
            "Lower budget.memory, budget.cpus or budget.gpus."
        )


def _describe(need: Need) -> str:
    return f"{show_bytes(need.memory_bytes)}, {need.cpus:g} CPUs and {need.gpus} GPUs"


@dataclass(frozen=True)
class Placement:
    """How the dispatcher hands a sweep's jobs to Ray."""

    shares: Resources
    order: dict[str, str]  # the sweep's folder, and the digest of the source that every node must have

    @property
    def is_cluster(self) -> bool:
        return self.shares.cpus is None

    @property
    def most_handed(self) -> int:
        """Returns how many jobs Ray has at once. Our own knows the whole budget, so it gets a choice."""
        return self.shares.slots * (1 if self.is_cluster else 4)

    def options(self, need: Need) -> dict[str, Any]:
        """Returns the resources that a job asks of Ray."""
        memory_bytes = need.memory_bytes
        if self.is_cluster:  # On this machine the workers are in the reserve.
            memory_bytes += self.shares.worker_bytes
        return {
            "memory": memory_bytes,
            "num_cpus": min(need.cpus, self.shares.cpus or need.cpus),
            "num_gpus": need.gpus,
        }
