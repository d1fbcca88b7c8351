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
GAP_BYTES, LEAST_GAP_STEPS = 512 * KIB, 16
MAX_BYTES, MAX_STEPS, READS, ROUNDS = 128 * MIB, 20_000, 32, 9


def predict(config: Config, plan: Plan, disk: Path) -> float | None:
    """A step's time with a full buffer, over its time with all data in RAM. None if that is unknown."""
    measured, agent = plan.footprint, config.agent
    stored_bytes = plan.transitions_held * measured.stored_bytes_each
    if (
        not (layout := measured.layout(config, plan.replay_capacity))
        or plan.transitions_held <= plan.capacity_in_ram
        or 0 < stored_bytes <= plan.replay_room_bytes
    ):
        return 1.0
    if not (stored_bytes and isinstance(agent, OffPolicyConfig) and hasattr(os, "posix_fadvise")):
        return None
    layout = layout.model_copy(update={"envs": 1, "columns": {}})
    share = min(1.0, measured.stored_bytes_each / plan.bytes_per_transition)
    described = f"{layout.model_dump_json()} {share:.1f} {agent.n_step} {disk.stat().st_dev}".encode()
    cached = assets.cache_dir() / "probes" / f"disk-{assets.digest({'reads': described})}"
    try:
        wait_s = float(cached.read_text())
    except (OSError, ValueError):
        with tempfile.TemporaryDirectory(dir=disk) as folder:
            wait_s = _cold_read_s(Path(folder), layout, share, agent.n_step)
        with suppress(OSError):
            cached.write_text(str(wait_s))
    # The plan's margins are page cache too, as long as nothing needs them.
    cache_bytes = plan.replay_room_bytes + plan.predicted_trainer_bytes - measured.trainer_bytes
    waiting_s = max(0.0, 1 - cache_bytes / stored_bytes) * agent.batch_size * wait_s
    return 1 + waiting_s / (
        measured.update_s + measured.step_s * agent.update_every_steps / agent.updates_at_once
    )


def _cold_read_s(folder: Path, layout: Layout, noisy_share: float, n_step: int) -> float:
    """What one transition takes longer from the disk than from the page cache."""
    store, rng = Store(folder, layout), np.random.default_rng(0)
    each = layout.bytes_per_transition(MAX_STEPS)
    steps = max(2, min(MAX_STEPS, MAX_BYTES // each, READS * max(LEAST_GAP_STEPS, GAP_BYTES // each)))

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
    numbers, waits = rng.permutation(np.unique(np.linspace(0, steps - 1, READS, dtype=np.int64))), []
    for _ in range(ROUNDS):
        store.close()
        evict(folder)
        cold_s, warm_s = (_time_read(store, numbers, n_step) for _ in range(2))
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
