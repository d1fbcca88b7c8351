"""How much slower a run becomes once its replay has outgrown RAM. Reads are timed on the run's own disk."""

import os
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.config.agents import OffPolicyConfig
from harness.config.schema import Config
from harness.host.plan.arithmetic import Plan
from harness.replay.layout import Layout
from harness.replay.store import Store
from harness.util import assets
from harness.util.units import KIB, MIB

# Transitions are drawn this far apart, so that no read profits from another.
GAP_BYTES = 512 * KIB
LEAST_GAP_STEPS = 16
# The size of the replay that is timed, the reads in one round, and the rounds.
MAX_BYTES = 128 * MIB
MAX_STEPS = 20_000
READS = 32
ROUNDS = 9


def predict(config: Config, plan: Plan, disk: Path) -> float | None:
    """Returns a step's time with a full buffer, over its time with all data in RAM, or None if unknown."""
    measured = plan.footprint
    agent = config.agent
    layout = measured.layout(config, plan.replay_capacity)
    stored_bytes = plan.transitions_held * measured.stored_bytes_each
    fits_in_ram = plan.transitions_held <= plan.capacity_in_ram or 0 < stored_bytes <= plan.replay_room_bytes
    if not layout or fits_in_ram:
        return 1.0
    if not (stored_bytes and isinstance(agent, OffPolicyConfig) and hasattr(os, "posix_fadvise")):
        return None
    layout = layout.model_copy(update={"envs": 1, "columns": {}})
    noisy_share = min(1.0, measured.stored_bytes_each / plan.bytes_per_transition)
    wait_s = _cached_cold_read_s(disk, layout, noisy_share, agent.n_step)

    # The plan's margins are page cache too, as long as nothing needs them.
    cache_bytes = plan.replay_room_bytes + plan.predicted_trainer_bytes - measured.trainer_bytes
    share_on_disk = max(0.0, 1 - cache_bytes / stored_bytes)
    waiting_s = share_on_disk * agent.batch_size * wait_s
    working_s = measured.update_s + measured.step_s * agent.update_every_steps / agent.updates_at_once
    return 1 + waiting_s / working_s


def _cached_cold_read_s(disk: Path, layout: Layout, noisy_share: float, n_step: int) -> float:
    described = f"{layout.model_dump_json()} {noisy_share:.1f} {n_step} {disk.stat().st_dev}".encode()
    cached = assets.cache_dir() / "probes" / f"disk-{assets.digest({'reads': described})}"
    with suppress(OSError, ValueError):
        return float(cached.read_text())
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        wait_s = _cold_read_s(Path(folder), layout, noisy_share, n_step)
    with suppress(OSError):
        cached.write_text(str(wait_s))
    return wait_s


def _cold_read_s(folder: Path, layout: Layout, noisy_share: float, n_step: int) -> float:
    """Returns how much longer one transition takes from the disk than from the page cache.

    `noisy_share` of each observation is random, so that it compresses as the env's own do.
    """
    store = Store(folder, layout)
    rng = np.random.default_rng(0)
    transition_bytes = layout.bytes_per_transition(MAX_STEPS)
    gap_steps = max(LEAST_GAP_STEPS, GAP_BYTES // transition_bytes)
    steps = max(2, min(MAX_STEPS, MAX_BYTES // transition_bytes, READS * gap_steps))

    def observation() -> dict[str, np.ndarray]:
        parts = {name: np.zeros(field.shape, field.dtype) for name, field in layout.observation.items()}
        for part in parts.values():
            content = part.reshape(-1).view(np.uint8)[: int(part.nbytes * noisy_share)]
            content[:] = np.frombuffer(rng.bytes(len(content)), np.uint8)
        return parts

    store.begin(0, observation())
    for _ in range(steps):
        store.add(0, 0.0, False, observation())
    store.save()
    numbers = rng.permutation(np.unique(np.linspace(0, steps - 1, READS, dtype=np.int64)))
    waits = []
    for _ in range(ROUNDS):
        store.close()
        evict(folder)
        cold_s = _time_read(store, numbers, n_step)
        warm_s = _time_read(store, numbers, n_step)
        waits.append(max(0.0, cold_s - warm_s) / len(numbers))
    store.close()
    return statistics.median(waits)


def evict(folder: Path) -> None:
    """Drops a folder's files from the page cache."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _time_read(store: Store, numbers: np.ndarray, n_step: int) -> float:
    start = time.perf_counter()
    store.read(numbers, n_step, 1.0)
    return time.perf_counter() - start
