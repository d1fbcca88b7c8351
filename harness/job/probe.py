"""A job as the planner's probe: a short, real run in a throwaway folder, while its keepers measure it."""

import gc
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from harness.envs.pool import EnvPool
from harness.errors import Refused
from harness.worker import messages
from harness.worker.link import leave

if TYPE_CHECKING:
    from harness.job.core import Job

LEAST_STEPS = 176
# The heap takes some rounds of updates to reach its size. Slow ones get fewer.
LEAST_ROUNDS, MOST_ROUNDS, ROUNDS_S = 2, 24, 3.0
LIMIT_S, LIMIT_WITHOUT_TORCH_S = 20.0, 3.0
OWN_ENVS = (
    "The script steps envs of its own, which a restart begins anew. Take them from run.envs(), or track "
    "their state."
)


class Probe:
    """`found` becomes the plan's Footprint. Whoever knows more than the job does adds to it."""

    def __init__(self, run: "Job") -> None:
        self.found: dict[str, Any] = {"spec": None, "repeatable": True, "heap_bytes_each": 0}
        self.last_check: Callable[[], None] = lambda: None
        self.limit_s: float | None = None
        self._run, self._rounds, self._has_updated = run, 0, False
        self._began: float | None = None

    def try_envs(self, pool: EnvPool) -> None:
        self.found |= {"spec": pool.spec.model_dump(), "interface": pool.description["interface"]}
        self.found["repeatable"] = pool.repeats_itself()

    def updated(self) -> None:
        self._has_updated = True

    def has_seen_enough(self, is_over: bool) -> bool:
        """Asked before each turn."""
        if self._began is None:
            self._began = time.monotonic()
            return is_over
        self._rounds, self._has_updated = self._rounds + self._has_updated, False
        taken_s = time.monotonic() - self._began
        limit_s = self.limit_s or (LIMIT_S if "torch" in sys.modules else LIMIT_WITHOUT_TORCH_S)
        has_settled = self._rounds >= MOST_ROUNDS and self._run.step >= LEAST_STEPS
        if is_over or has_settled or taken_s >= (ROUNDS_S if self._rounds >= LEAST_ROUNDS else limit_s):
            if not (self._rounds or is_over) and "torch" in sys.modules:
                self._note(
                    f"The probe saw no update in {self._run.step:,} steps, so its memory is not counted."
                )
            self.rehearse_restart()
            return True
        return False

    def rehearse_restart(self) -> None:
        if size := self._run.save("probe"):
            self.found["checkpoint_bytes"] = size
            self._run.reload()

    def conclude(self) -> NoReturn:
        """Ends the process, since whatever follows the loop is meant for a trained model."""
        self.last_check()
        run, steps = self._run, max(1, self._run.step)
        is_script = bool(run.link.task.command)
        if unread := sorted(run.settings.unread) if is_script else None:
            self._note(f"The script did not read agent.settings.{unread[0]} in the probe. Is it mistyped?")
        if run.config.record.is_on and not self.found["spec"]:
            raise Refused("record.* records the episodes of run.envs(), and the script does not call that.")
        own_envs = is_script and not (self.found["spec"] or run.inexact_reasons)
        if own_envs and _has_untracked_env():
            run.inexact(OWN_ENVS)
        found = {
            "episode_steps": steps / max(1, run.metrics.episodes),
            "checkpoint_bytes": 0,
            "stores_steps": "columns" in self.found,
            "stored_bytes_each": sum(path.stat().st_size for path in run.folder.replay.iterdir()) / steps,
            "metrics": run.metrics.names,
            "inexact_reasons": run.inexact_reasons if self.found["repeatable"] else [],
        }
        if run.config.budget.gpus:
            from harness.job import devices

            found |= devices.gpu_use()
        run.link.send(messages.Finished(answer=found | self.found))
        run.close_envs()
        leave(0)

    def _note(self, text: str) -> None:
        self.found.setdefault("notes", []).append(text)


def _has_untracked_env() -> bool:
    """An env that has a state_dict is taken to be tracked."""
    kinds = tuple(sys.modules[name].Env for name in ("gymnasium", "gym") if name in sys.modules)
    envs = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return bool(envs) and not any(hasattr(type(each), "state_dict") for each in envs)
