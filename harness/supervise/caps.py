"""How a run's memory budget is split."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caps:
    trainer_bytes: int
    sim_bytes: int  # for each sidecar
    sims: int
    server_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.trainer_bytes + self.sims * self.sim_bytes + self.server_bytes
