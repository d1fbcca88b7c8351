"""A run in Weights & Biases. Online, W&B says where the run stands. Offline, each start writes it anew."""

import json
import shutil
import tempfile
from collections.abc import Iterable

import wandb

from harness.config.schema import TrackConfig
from harness.host.trackers.source import Row, Source

CONNECT_S = 30
SCRIPT_STEP = "step"  # No other column has this name.
LAST_STEPS = "harness/last_steps"
# All of these would describe the sending process, and not the run.
LEFT_OUT = ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git", "disable_code")


class Tracker:
    def __init__(self, source: Source, settings: TrackConfig) -> None:
        is_online = settings.wandb == "online"
        self._source = source
        self._scratch = tempfile.TemporaryDirectory(prefix="harness-wandb-", ignore_cleanup_errors=True)
        if not is_online:
            for older in source.folder.wandb.glob(f"offline-run-*-{source.id}"):
                shutil.rmtree(older)
        quiet = {"console": "off", "silent": True, "x_save_requirements": False, "symlink": False}
        self._run = wandb.init(
            project=settings.project,
            id=source.id,
            name=source.name,
            group=source.sweep,
            config=source.settings,
            mode=settings.wandb,
            resume="allow" if is_online else None,
            reinit="finish_previous",
            dir=self._scratch.name if is_online else source.folder.wandb.parent,
            settings=wandb.Settings(init_timeout=CONNECT_S, **quiet, **dict.fromkeys(LEFT_OUT, True)),
        )
        self._next_step = self._run.step
        self._last_steps: dict[str, int] = {}
        if not source.record.counts_steps:
            self._run.define_metric("*", step_metric=SCRIPT_STEP)
            self._last_steps = json.loads(self._run.summary.get(LAST_STEPS, "{}"))

    def send(self, rows: Iterable[Row]) -> None:
        if not self._source.record.counts_steps:
            self._send_scalars(rows)
            return
        for row in rows:
            if row.step >= self._next_step and row.values:
                self._run.log(row.values | {"_timestamp": row.time}, step=row.step, commit=True)

    def close(self, state: str) -> None:
        self._run.summary.update({f"harness/{name}": value for name, value in self._source.facts.items()})
        self._run.finish(exit_code=int(state == "failed"))
        self._scratch.cleanup()

    def _send_scalars(self, rows: Iterable[Row]) -> None:
        """Sends a script's own steps as an axis, since a writer may lag and W&B's step only rises."""
        before = dict(self._last_steps)
        for row in rows:
            new = {name: value for name, value in row.values.items() if row.step > before.get(name, -1)}
            if new:
                self._run.log(new | {SCRIPT_STEP: row.step})
                self._last_steps |= dict.fromkeys(new, row.step)
        if self._last_steps != before:
            self._run.summary[LAST_STEPS] = json.dumps(self._last_steps)
