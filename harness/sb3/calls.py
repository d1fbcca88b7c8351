"""A script's calls of `sb3.learn`, as turns of one job.

A restart runs the script from its top. Each call that had ended then trains nothing, and leaves the model as
it left it the first time. So the script's own code between two calls sees, and does, what it did then.
"""

import atexit
import weakref
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from harness import job
from harness.errors import Refused
from harness.sb3 import call_ends
from harness.sb3.buffers import buffer_of, growth_bytes
from harness.sb3.model_state import SavedModel
from harness.sb3.turns import Interrupted, Turns
from harness.sb3.vec_env import RunEnvs
from harness.util import seeds
from harness.worker.protocol.heartbeat import Phase

OWN_ENVS = "Its envs are the script's own, so a restart begins new episodes. harness.sb3.envs() resumes them."
EARLIER_BUFFER = (
    "sb3.learn() goes back to an earlier model, whose replay buffer a restart loses while another one trains."
)
FEWER_CALLS = (
    "After a restart the script ended before it came to the call of sb3.learn() that was under way. Its loop "
    "goes by something that differs from one start to the next."
)
BY_A_CALLBACK = "A callback ended it."
MOST_CALLS_AFTER_THE_END = 10_000


@dataclass
class Progress:
    """The call in which the checkpoint was written, or just after which."""

    number: int = 0
    has_ended: bool = False
    first_timestep: int = 0  # the model's `num_timesteps` when the call began
    first_step: int = 0  # and the run's step then
    rollouts: int = 0
    ends: list[str] = field(default_factory=list)  # the checksum of each ended call's file


class Calls:
    def __init__(self, run: job.Job) -> None:
        self._run = run
        self._turns = run.steps()
        self._progress = Progress()
        self._count = 0  # of this process's calls
        self._calls_after_the_end = 0
        self._is_over = False
        self._is_catching_up = run.is_resumed
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()  # all that have been trained
        self._saved: SavedModel | None = None
        self._envs: RunEnvs | None = None
        self._muted: list[Any] = []
        run.track(**{"sb3.progress": self._progress})

    def learn(self, model: Any, steps: int | None, callbacks: list[Any], options: dict[str, Any]) -> None:
        if self._is_over:
            self._count_call_after_the_end()
            return
        self._check(model)
        saved = SavedModel(model, callbacks, self._run.status, self._run.seed, self._run.link.heartbeat)
        self._saved = saved
        self._run.beat()
        if not self._is_catching_up:
            self._begin_call(saved, steps, options)
        elif self._count < self._progress.number:
            self._pass(saved, partial(self._restore_end, saved, steps), options)
        elif self._progress.has_ended:
            self._pass(saved, partial(self._restore_checkpoint, saved), options)
            self._end_turn()
        else:
            self._resume_call(saved, steps, options)
        self._count += 1
        if self._envs:
            self._envs.leave_training(self._count)
        # The script's own code follows, which may take any time.
        self._run.link.heartbeat.beat(Phase.CLOSING)

    def _check(self, model: Any) -> None:
        innermost = model.get_env().unwrapped
        if isinstance(innermost, RunEnvs):
            self._envs = innermost
            innermost.enter_training()
        else:
            self._run.inexact(OWN_ENVS)
        is_another = self._saved is not None and self._saved.model is not model
        if is_another and model in self._models and buffer_of(model) is not None:
            self._run.inexact(EARLIER_BUFFER)
        if model not in self._models:
            self._run.will_grow(growth_bytes(model, self._run.total_steps))
            self._models.add(model)

    def _begin_call(self, saved: SavedModel, steps: int | None, options: dict[str, Any]) -> None:
        run = self._run
        progress = self._progress
        if run.end_reason == BY_A_CALLBACK:  # It ended only the call before.
            run.status.end_reason = None
        progress.number = self._count
        progress.has_ended = False
        progress.rollouts = 0
        progress.first_step = run.step
        progress.first_timestep = 0 if options.get("reset_num_timesteps", True) else saved.model.num_timesteps
        if steps and steps > run.total_steps and run.probe:
            run.probe.note(
                f"The script asks sb3.learn() for {steps:,} steps, and the run ends at "
                f"train.steps={run.total_steps}."
            )
        total = self._last_timestep(steps) - progress.first_timestep
        self._train(saved, steps, total, partial(self._track, saved), options)

    def _resume_call(self, saved: SavedModel, steps: int | None, options: dict[str, Any]) -> None:
        # `learn` adds the model's count to this, before that is restored.
        total = self._last_timestep(steps) - saved.model.num_timesteps
        options = options | {"reset_num_timesteps": False}
        self._train(saved, steps, total, partial(self._restore_checkpoint, saved), options)

    def _last_timestep(self, steps: int | None) -> int:
        if steps is None:
            steps = max(0, self._run.total_steps - self._progress.first_step)
        return self._progress.first_timestep + steps

    def _train(
        self, saved: SavedModel, steps: int | None, total: int, on_start: Any, options: dict[str, Any]
    ) -> None:
        run = self._run
        progress = self._progress
        turns = Turns(run, saved, progress, on_start, self._end_turn, ends_with_the_run=steps is None)
        turns.learn(total, options)
        if self._is_over:
            self._tell_of_cut(saved.model, steps)
            return
        progress.has_ended = True
        progress.ends.append(call_ends.write(run, self._count, steps, saved))
        if turns.was_stopped:
            run.status.save_soon("a callback ended sb3.learn()")
        self._end_turn()
        if turns.was_stopped and not self._is_over:
            run.finish(BY_A_CALLBACK)

    def _pass(self, saved: SavedModel, restore: Any, options: dict[str, Any]) -> None:
        """Sets the model and the callbacks up as `learn` does, restores them, and trains nothing."""

        def on_start() -> None:
            restore()
            raise Interrupted

        turns = Turns(self._run, saved, self._progress, on_start, self._end_turn, ends_with_the_run=False)
        turns.learn(0, options | {"reset_num_timesteps": False})

    def _track(self, saved: SavedModel) -> None:
        self._run.tracked.replace(policy=saved.model.policy, sb3=saved)

    def _restore_end(self, saved: SavedModel, steps: int | None) -> None:
        if not self._count:
            atexit.register(self._tell_of_fewer_calls)
        call_ends.restore(self._run, self._count, steps, saved, self._progress.ends[self._count])
        if buffer_of(saved.model) is not None:
            # The buffer is empty for now, and its file was written the first time.
            saved.model.save_replay_buffer = lambda *_, **__: None
            self._muted.append(saved.model)

    def _restore_checkpoint(self, saved: SavedModel) -> None:
        run = self._run
        model = saved.model
        atexit.unregister(self._tell_of_fewer_calls)
        for each in self._muted:
            vars(each).pop("save_replay_buffer", None)
        self._muted.clear()
        self._is_catching_up = False
        self._track(saved)
        if self._count or saved.callbacks:  # They may have changed what the script tracks since its restore.
            run.reload()
        model._num_timesteps_at_start = model.num_timesteps
        if not isinstance(model.get_env().unwrapped, RunEnvs):
            _begin_new_episodes(model, seeds.derive(run.seed, seeds.Stream.EPISODES, run.step))

    def _end_turn(self) -> bool:
        """Lets the job write what is due, and says whether it has another turn."""
        if not self._is_over:
            self._is_over = next(self._turns, None) is None
        if not self._is_over:
            self._run.advance(0)  # Or else a turn with no step would count as one.
        return not self._is_over

    def _tell_of_cut(self, model: Any, steps: int | None) -> None:
        if steps is not None and model.num_timesteps < self._last_timestep(steps):
            print(
                f"The run has ended at step {self._run.step:,}, before sb3.learn() had its {steps:,} steps."
            )

    def _tell_of_fewer_calls(self) -> None:
        self._run.inexact(FEWER_CALLS)

    def _count_call_after_the_end(self) -> None:
        if not self._calls_after_the_end:
            print(f"The run has ended at step {self._run.step:,}, so sb3.learn() trains no more.")
        self._calls_after_the_end += 1
        if self._calls_after_the_end > MOST_CALLS_AFTER_THE_END:
            raise Refused(
                f"The run has ended at step {self._run.step:,}, and the script goes on calling sb3.learn(). "
                "Raise train.steps, or leave the loop once run.step reaches run.total_steps."
            )


@lru_cache(1)
def calls_of(run: job.Job) -> Calls:
    return Calls(run)


def _begin_new_episodes(model: Any, seed: int) -> None:
    env = model.get_env()
    env.seed(seed)
    model._last_obs = env.reset()
    model._last_episode_starts = np.ones(env.num_envs, bool)
    if model.get_vec_normalize_env() is not None:
        model._last_original_obs = model.get_vec_normalize_env().get_original_obs()
    if hasattr(buffer_of(model), "truncate_last_trajectory"):
        model.replay_buffer.truncate_last_trajectory()
