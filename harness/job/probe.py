"""Observes a job that is the planner's probe: a short, real run in a throwaway folder.

Its keepers measure it meanwhile. It then rehearses a restart.
"""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from harness.config import scripts
from harness.config.agents import ScriptConfig
from harness.config.schema import Config
from harness.envs.pool import EnvPool
from harness.errors import Refused
from harness.job.metrics import Metrics
from harness.job.saving import Saver
from harness.job.settings import Settings
from harness.job.status import Status
from harness.job.tracking import TrackedPart, Weights
from harness.job.trail import Trail
from harness.storage.folder import RunFolder
from harness.worker.protocol import messages
from harness.worker.protocol.link import Link, leave

LEAST_STEPS = 176
HEADER_BYTES_EACH = 256  # for each array of a policy file
# A round is a turn with an update. The heap takes some rounds to reach its size, and slow ones get fewer.
LEAST_ROUNDS = 2
MOST_ROUNDS = 24
ROUNDS_S = 3.0
LIMIT_S = 20.0
LIMIT_WITHOUT_TORCH_S = 3.0

REHEARSED_TURNS = 1200
REHEARSAL_ENOUGH_S = 1.0
REHEARSAL_LIMIT_S = 15.0

OWN_ENVS = (
    "The script steps envs of its own, which a restart begins anew. Take them from run.envs(), or track "
    "their state."
)
DRIFTING = (
    "The script's variable {} starts again after a restart, and training may come to depend on it. Keep it "
    "in a dict that run.track() is given."
)


class Rehearsal:
    """A rehearsed restart.

    One process goes on past its checkpoint and leaves a dense trail. A second one starts from that
    checkpoint, and is compared with the trail.
    """

    def __init__(self, status: Status, trail: Trail, *, is_second_process: bool) -> None:
        self.has_begun = is_second_process
        self.most_turns = REHEARSED_TURNS
        self._status = status
        self._trail = trail
        self._began = 0.0
        self._turns = 0
        self._least_rounds = 0

    def begin(self, rounds: int, *, wants_update: bool) -> None:
        """Begins the dense trail, after so many `rounds`. With `wants_update`, it must hold one more."""
        self._trail.erase()
        self._trail.is_dense = True
        self.has_begun = True
        self._began = time.monotonic()
        self._least_rounds = rounds + 1 if wants_update else 0

    def is_done(self, rounds: int) -> bool:
        """Says, before each turn, whether this process has gone far enough."""
        if self._status.is_resumed:
            return bool(self._status.inexact_reasons) or not self._trail.is_behind
        self._turns += 1
        taken_s = time.monotonic() - self._began
        is_long_enough = self._turns >= self.most_turns or taken_s >= REHEARSAL_ENOUGH_S
        if taken_s >= REHEARSAL_LIMIT_S or (is_long_enough and rounds >= self._least_rounds):
            self._trail.mark(self._status.step)
            return True
        return False


class Probe:
    """Gathers `found`, which becomes the plan's Footprint. Whoever knows more than the job adds to it."""

    def __init__(
        self,
        config: Config,
        link: Link,
        status: Status,
        saver: Saver,
        tracked: TrackedPart,
        trail: Trail,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self.found: dict[str, Any] = {"spec": None, "repeatable": True, "heap_bytes_each": 0}
        self.last_check: Callable[[], None] = lambda: None
        self.limit_s: float | None = None
        self.pool: EnvPool | None = None
        self.rehearsal: Rehearsal | None = None
        if link.task.rehearsal:
            self.rehearsal = Rehearsal(status, trail, is_second_process=link.task.rehearsal == "after")
        self._config = config
        self._link = link
        self._status = status
        self._saver = saver
        self._tracked = tracked
        self._trail = trail
        self._metrics = metrics
        self._settings = settings
        self._rounds = 0
        self._has_updated = False  # in this turn
        self._began: float | None = None

    @property
    def is_rehearsing(self) -> bool:
        return bool(self.rehearsal and self.rehearsal.has_begun)

    def note(self, text: str) -> None:
        """Adds a note to the plan."""
        notes = self.found.setdefault("notes", [])
        if text not in notes:
            notes.append(text)

    def will_grow(self, size_bytes: int) -> None:
        self.found["growth_bytes"] = self.found.get("growth_bytes", 0) + int(size_bytes)

    def begin(self, weights: Weights) -> None:
        self.found["policy_bytes"] = sum(array.nbytes + HEADER_BYTES_EACH for array in weights.values())
        if self._config.checkpoint.snapshot_every_steps and not weights:
            raise Refused(
                "The script tracks no torch module, so checkpoint.snapshot_every_steps would keep nothing."
            )

    def updated(self) -> None:
        self._has_updated = True

    def has_seen_enough(self, is_over: bool) -> bool:
        """Says, before each turn, whether the probe may end. Once it has measured, it rehearses."""
        if self._has_updated:
            self._rounds += 1
            self._has_updated = False
        if self.rehearsal and self.is_rehearsing:
            return self.rehearsal.is_done(self._rounds) or is_over
        has_measured = self._has_measured(is_over)
        # A short run must leave some steps for the rehearsal.
        is_late = self.rehearsal and 2 * self._status.step >= self._status.total_steps
        if not (has_measured or is_late):
            return False
        self.save_and_reload()
        if is_over:
            return True
        return not self.begin_rehearsal(may_update=not has_measured and "torch" in sys.modules)

    def save_and_reload(self) -> None:
        """Writes a checkpoint and reads it back as a restart would, since both take memory."""
        if self.is_rehearsing:
            return
        size = self._saver.save("probe")
        if size:
            self.found["checkpoint_bytes"] = size
            self._tracked.reload(self._saver.read_newest())

    def begin_rehearsal(self, *, may_update: bool = False) -> bool:
        """Begins the rehearsal, right after a checkpoint, and says whether there is one."""
        if not self.rehearsal or not self._status.step:
            return False
        if not self.found["repeatable"] or self._status.inexact_reasons:
            return False
        # The measurements so far hold, whatever the code does next.
        self._link.send(messages.Measured(answer=self._findings()))
        self.rehearsal.begin(self._rounds, wants_update=may_update or self._rounds > 0)
        return True

    def abandon_rehearsal(self) -> None:
        """Ends the comparison with the first process, once this one has taken another course."""
        self._trail.erase()

    def conclude(self) -> NoReturn:
        """Answers and ends the process, since whatever follows the loop is meant for a trained model."""
        if self._status.is_resumed:
            drifting = [DRIFTING.format(name) for name in self._trail.restarted_counters[:1]]
            self.answer({"inexact_reasons": self._status.inexact_reasons or drifting, "notes": []})
        self.last_check()
        self.answer(self._findings() | {"is_rehearsed": self.is_rehearsing})

    def answer(self, answer: dict[str, Any]) -> NoReturn:
        """Sends the planner its answer, and ends the process."""
        self._link.send(messages.Finished(answer=answer))
        if self.pool:
            self.pool.close()
        leave(0)

    def _has_measured(self, is_over: bool) -> bool:
        if self._began is None:
            self._began = time.monotonic()
            return is_over
        if is_over:
            return True
        step = self._status.step
        if self._rounds >= MOST_ROUNDS and step >= LEAST_STEPS:
            return True
        if time.monotonic() - self._began < self._time_allowed_s():
            return False
        if not self._rounds and "torch" in sys.modules:
            self.note(f"The probe saw no update in {step:,} steps, so its memory is not counted.")
        return True

    def _time_allowed_s(self) -> float:
        if self._rounds >= LEAST_ROUNDS:
            return ROUNDS_S
        if self.limit_s:
            return self.limit_s
        return LIMIT_S if "torch" in sys.modules else LIMIT_WITHOUT_TORCH_S

    def _findings(self) -> dict[str, Any]:
        self._note_unread_settings()
        self._check_use_of_envs()
        steps = max(1, self._status.step)
        # Many envs take many steps before any ends an episode.
        longest = max(LEAST_STEPS, steps / self._config.train.total_envs)
        replay = RunFolder(Path(self._link.task.folder)).replay
        stored_bytes = sum(path.stat().st_size for path in replay.glob("*-[0-7].bin"))
        found = {
            "episode_steps": min(steps / max(1, self._metrics.episodes), longest),
            "checkpoint_bytes": 0,
            "stores_steps": "columns" in self.found,
            "stored_bytes_each": stored_bytes / steps,
            "metrics": self._metrics.names,
            "inexact_reasons": self._status.inexact_reasons if self.found["repeatable"] else [],
        }
        if self._config.budget.gpus:
            from harness.job import devices

            found |= devices.gpu_use()
        return found | self.found

    def _note_unread_settings(self) -> None:
        agent = self._config.agent
        if isinstance(agent, ScriptConfig):
            for name in sorted(self._settings.unread - scripts.placeholders(agent)):
                self.note(f"The script did not read agent.settings.{name} in the probe. Is it mistyped?")

    def _check_use_of_envs(self) -> None:
        config = self._config
        if self.pool and (config.env.info_keys or not config.env.is_preset):
            for doubt in self.pool.call_first("describe")["doubts"]:
                self.note(doubt)
        if self.found["spec"]:
            return
        if config.record.is_on:
            raise Refused("record.* records the episodes of run.envs(), and the script does not call that.")
        is_script = bool(self._link.task.command)
        if is_script and not self._status.inexact_reasons and _has_untracked_env():
            self._status.inexact(OWN_ENVS)


def _has_untracked_env() -> bool:
    """Says whether the process has envs, and none has a `state_dict` by which it could be tracked."""
    kinds = tuple(sys.modules[name].Env for name in ("gymnasium", "gym") if name in sys.modules)
    envs = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return bool(envs) and not any(hasattr(type(each), "state_dict") for each in envs)
