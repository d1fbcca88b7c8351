"""One call of a model's `learn`, in which a turn of the job is one rollout and the updates after it."""

from collections.abc import Callable
from typing import Any, Protocol

from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from harness import job
from harness.sb3 import logs
from harness.sb3.model_state import SavedModel
from harness.sb3.vec_env import RunEnvs


class RolloutCount(Protocol):
    """The rollouts of this call so far, in something that checkpoints hold."""

    rollouts: int


class Interrupted(Exception):
    """Leaves `learn` at once, with no word to the callbacks."""


class _Over(Exception):
    """The job has no further turn."""


class Turns(CallbackList):
    """Holds the user's callbacks. `on_start` follows theirs, and `end_turn` says whether a turn follows."""

    def __init__(
        self,
        run: job.Job,
        saved: SavedModel,
        progress: RolloutCount,
        on_start: Callable[[], None],
        end_turn: Callable[[], bool],
        *,
        ends_with_the_run: bool,
    ) -> None:
        super().__init__(saved.callbacks)
        self.was_stopped = False  # by one of the callbacks
        self._run = run
        self._status = run.status
        self._saved = saved
        self._progress = progress
        self._on_start = on_start
        self._end_turn = end_turn
        self._ends_with_the_run = ends_with_the_run
        self._envs = saved.model.get_env().unwrapped
        self._log_interval: int | None = None

    def learn(self, total_timesteps: int, options: dict[str, Any]) -> None:
        model = self._saved.model
        if isinstance(model, OnPolicyAlgorithm) and self._progress.rollouts:
            # `learn` counts its rollouts in a local variable, which a restart cannot restore.
            self._log_interval = options.get("log_interval", 1)
            options = options | {"log_interval": None}
        try:
            model.learn(total_timesteps, self, **options)
        except Interrupted:
            pass
        except _Over:
            super()._on_training_end()

    def _on_training_start(self) -> None:
        logs.copy_to_metrics(self.logger, self._run.log)
        super()._on_training_start()
        self._saved.find_parts()
        self._on_start()
        if isinstance(self._envs, RunEnvs):
            self._envs.stop_keeping_answers()

    def _on_rollout_start(self) -> None:
        if not self._end_turn():
            raise _Over
        self._reset_noise()  # It was drawn just before the turn ended, and no checkpoint has it.
        self._saved.before_turn()
        super()._on_rollout_start()

    def _on_step(self) -> bool:
        if not isinstance(self._envs, RunEnvs):
            self._status.advance(self.training_env.num_envs)
            for info in self.locals["infos"]:
                if "episode" in info:
                    self._run.log_episode(info["episode"]["r"], info["episode"]["l"])
        self._status.beat()
        self.was_stopped = not super()._on_step()
        return not self.was_stopped

    def _on_rollout_end(self) -> None:
        super()._on_rollout_end()
        self._progress.rollouts += 1
        if self._log_interval and self._progress.rollouts % self._log_interval == 0:
            self.model.dump_logs(self._progress.rollouts)

    def _on_training_end(self) -> None:
        if self._ends_with_the_run and not self.was_stopped:
            # With more train.steps this call goes on, so the checkpoint is as between two rollouts.
            self._reset_noise()
            self._end_turn()
        super()._on_training_end()

    def _reset_noise(self) -> None:
        if self.model.use_sde:
            getattr(self.model, "actor", self.model.policy).reset_noise(self.model.n_envs)
