"""A job as the planner's probe: a short, real run in a throwaway folder, while its keepers measure it."""

import gc
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from harness.config import scripts
from harness.config.agents import ScriptConfig
from harness.envs.checks import trials
from harness.envs.pool import EnvPool
from harness.envs.spec import Spec
from harness.envs.vector.pool import MAX_TAPE_BYTES, NO_STATE
from harness.errors import Refused
from harness.job.rehearsal import Rehearsal
from harness.worker.protocol import messages
from harness.worker.protocol.link import leave

if TYPE_CHECKING:
    from harness.job.core import Job

LEAST_STEPS = 176
HEADER_BYTES_EACH = 256  # for each array of a policy file
# The heap takes some rounds of updates to reach its size. Slow ones get fewer.
LEAST_ROUNDS, MOST_ROUNDS, ROUNDS_S = 2, 24, 3.0
LIMIT_S, LIMIT_WITHOUT_TORCH_S = 20.0, 3.0
OWN_ENVS = (
    "The script steps envs of its own, which a restart begins anew. Take them from run.envs(), or track "
    "their state."
)
SHARED_PROCESS = (
    "Two copies of the env in one process disturb each other, and env.isolate=false keeps them there. Leave "
    "that setting out."
)
ONE_VECTOR = "two copies of the vector env in one process disturb each other"
NO_SECOND = "a second copy of the env fails ({})"
MOST_ONE_HOT_COLUMNS = 2**19
DRIFTING = (
    "The script's variable {} starts again after a restart, and training may come to depend on it. Keep it "
    "in a dict that run.track() is given."
)


class Probe:
    """`found` becomes the plan's Footprint. Whoever knows more than the job does adds to it."""

    def __init__(self, run: "Job") -> None:
        self.found: dict[str, Any] = {"spec": None, "repeatable": True, "heap_bytes_each": 0}
        self.last_check: Callable[[], None] = lambda: None
        self.limit_s: float | None = None
        self._run, self._rounds, self._has_updated = run, 0, False
        self._began: float | None = None
        self._pool: EnvPool | None = None
        self.rehearsal = Rehearsal(run) if run.link.task.rehearsal else None

    @property
    def is_rehearsing(self) -> bool:
        return bool(self.rehearsal and self.rehearsal.has_begun)

    def try_envs(self, pool: EnvPool) -> None:
        self._pool, config = pool, self._run.config
        if self._run.is_resumed:  # The envs must be as a restart makes them.
            return
        self.found |= {"spec": pool.spec.model_dump(), "interface": pool.description["interface"]}
        self.found["time_limit"] = pool.description.get("time_limit")
        if config.env.one_hot is None and not config.agent.uses_env_spaces:
            _require_few_columns(pool.spec, config.env.frame_stack)
        self.found["repeatable"] = (alone := trials.repeats_itself(pool)) is not None
        if pool.description.get("has_state") is False:
            self.note(NO_STATE)
            self._run.will_grow(MAX_TAPE_BYTES)
        is_evaluated = config.eval_every_steps and not config.agent.own_loop
        has_company = is_evaluated or (config.train.envs > 1 and not config.env.vector)
        may_share = has_company and not (config.env.is_preset or config.env.isolate)
        if alone is not None and may_share and trials.is_disturbed(pool, alone):
            if config.env.vector:
                self._answer({"why_no_evaluation": ONE_VECTOR})
            if config.env.isolate is None:
                self._answer({"isolate": True})
            self._run.inexact(SHARED_PROCESS)
        if has_company and not config.env.is_preset and (problem := trials.problem_with_second(pool)):
            if config.env.isolate is None and not config.env.vector:
                self._answer({"isolate": True})
            if is_evaluated:
                self._answer({"why_no_evaluation": NO_SECOND.format(problem)})

    def begin(self, weights: dict[str, Any]) -> None:
        self.found["policy_bytes"] = sum(array.nbytes + HEADER_BYTES_EACH for array in weights.values())
        if self._run.config.checkpoint.snapshot_every_steps and not weights:
            raise Refused(
                "The script tracks no torch module, so checkpoint.snapshot_every_steps would keep nothing."
            )

    def updated(self) -> None:
        self._has_updated = True

    def has_seen_enough(self, is_over: bool) -> bool:
        """Asked before each turn."""
        self._rounds, self._has_updated = self._rounds + self._has_updated, False
        if self.rehearsal and self.is_rehearsing:
            return self.rehearsal.is_done(self._rounds) or is_over
        if not ((has_measured := self._has_measured(is_over)) or self._is_late):
            return False
        self.reload()
        return is_over or not self.begin_rehearsal(may_update=not has_measured and "torch" in sys.modules)

    def reload(self) -> None:
        """As a restart would, since that takes memory too."""
        if not self.is_rehearsing and (size := self._run.save("probe")):
            self.found["checkpoint_bytes"] = size
            self._run.reload()

    def begin_rehearsal(self, *, may_update: bool = False) -> bool:
        """Right after a checkpoint. The measurements so far hold, whatever the code does next."""
        if not (self.rehearsal and self._run.step and self.found["repeatable"]) or self._run.inexact_reasons:
            return False
        self._run.link.send(messages.Measured(answer=self._findings()))
        self.rehearsal.begin(self._rounds, wants_update=may_update or self._rounds > 0)
        return True

    def conclude(self) -> NoReturn:
        """Ends the process, since whatever follows the loop is meant for a trained model."""
        run = self._run
        if run.is_resumed:
            drifting = [DRIFTING.format(name) for name in run.trail.restarted_counters[:1]]
            self._answer({"inexact_reasons": run.inexact_reasons or drifting, "notes": []})
        self.last_check()
        self._answer(self._findings() | {"is_rehearsed": self.is_rehearsing})

    @property
    def _is_late(self) -> bool:
        """A short run must leave some steps for the rehearsal."""
        return bool(self.rehearsal) and 2 * self._run.step >= self._run.total_steps

    def _has_measured(self, is_over: bool) -> bool:
        if self._began is None:
            self._began = time.monotonic()
            return is_over
        taken_s = time.monotonic() - self._began
        limit_s = self.limit_s or (LIMIT_S if "torch" in sys.modules else LIMIT_WITHOUT_TORCH_S)
        has_settled = self._rounds >= MOST_ROUNDS and self._run.step >= LEAST_STEPS
        if not (is_over or has_settled or taken_s >= (ROUNDS_S if self._rounds >= LEAST_ROUNDS else limit_s)):
            return False
        if not (self._rounds or is_over) and "torch" in sys.modules:
            self.note(f"The probe saw no update in {self._run.step:,} steps, so its memory is not counted.")
        return True

    def _findings(self) -> dict[str, Any]:
        run, steps = self._run, max(1, self._run.step)
        is_script = bool(run.link.task.command)
        if isinstance(run.config.agent, ScriptConfig):
            for name in sorted(run.settings.unread - scripts.placeholders(run.config.agent)):
                self.note(f"The script did not read agent.settings.{name} in the probe. Is it mistyped?")
        if self._pool and (run.config.env.info_keys or not run.config.env.is_preset):
            for doubt in self._pool.call_first("describe")["doubts"]:
                self.note(doubt)
        if run.config.record.is_on and not self.found["spec"]:
            raise Refused("record.* records the episodes of run.envs(), and the script does not call that.")
        own_envs = is_script and not (self.found["spec"] or run.inexact_reasons)
        if own_envs and _has_untracked_env():
            run.inexact(OWN_ENVS)
        # Many envs take many steps before any ends an episode.
        longest = max(LEAST_STEPS, steps / run.config.train.total_envs)
        found = {
            "episode_steps": min(steps / max(1, run.metrics.episodes), longest),
            "checkpoint_bytes": 0,
            "stores_steps": "columns" in self.found,
            "stored_bytes_each": sum(path.stat().st_size for path in run.folder.replay.glob("*-[0-7].bin"))
            / steps,
            "metrics": run.metrics.names,
            "inexact_reasons": run.inexact_reasons if self.found["repeatable"] else [],
        }
        if run.config.budget.gpus:
            from harness.job import devices

            found |= devices.gpu_use()
        return found | self.found

    def _answer(self, answer: dict[str, Any]) -> NoReturn:
        self._run.link.send(messages.Finished(answer=answer))
        if self._pool:
            self._pool.close()
        leave(0)

    def note(self, text: str) -> None:
        if text not in self.found.setdefault("notes", []):
            self.found["notes"].append(text)


def _require_few_columns(spec: Spec, frame_stack: int) -> None:
    widths = {name: frame_stack * sum(part.categories or ()) for name, part in spec.observation.items()}
    if sum(widths.values()) > MOST_ONE_HOT_COLUMNS:
        raise Refused(
            f"One-hot codes would turn {max(widths, key=widths.__getitem__)} into {max(widths.values()):,} "
            f"columns, and the limit for all parts is {MOST_ONE_HOT_COLUMNS:,}. Set env.one_hot=false to "
            "give its values as numbers, or env.one_hot=true to lift the limit."
        )


def _has_untracked_env() -> bool:
    """An env that has a state_dict is taken to be tracked."""
    kinds = tuple(sys.modules[name].Env for name in ("gymnasium", "gym") if name in sys.modules)
    envs = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return bool(envs) and not any(hasattr(type(each), "state_dict") for each in envs)
