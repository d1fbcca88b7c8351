"""What Ray is told that a job needs."""

from dataclasses import dataclass
from typing import Any

from harness.runs.sweeps import Allotment
from harness.sweep.allotment import Need

# How often a job may lose its worker or its node, before it counts as failed.
MAX_LOSSES = 20


@dataclass(frozen=True)
class Placement:
    allotment: Allotment
    order: dict[str, str]  # the sweep's folder, and the digest of the source that every node must have

    @property
    def is_cluster(self) -> bool:
        return self.allotment.cpus is None

    @property
    def most_handed(self) -> int:
        """Jobs that Ray has at once. Our own Ray knows the whole budget, and can choose among several."""
        return self.allotment.slots * (1 if self.is_cluster else 4)

    def options(self, need: Need) -> dict[str, Any]:
        """On this machine the workers are in the reserve. On a cluster each job brings its own."""
        return {
            "memory": need.memory_bytes + self.is_cluster * self.allotment.worker_bytes,
            "num_cpus": min(need.cpus, self.allotment.cpus or need.cpus),
            "num_gpus": need.gpus,
        }
