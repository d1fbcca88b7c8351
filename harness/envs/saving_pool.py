"""The pool that saves the state of each long episode, checks it, and lets the episode go on from it.

`saved_states.py` says when and why. `episode_pool.py` rebuilds an episode from such a state.
"""

import itertools
import math

from harness.envs.episode_pool import EpisodePool
from harness.envs.pool import NOT_THE_SAME
from harness.envs.saved_states import MAX_CALLS, MOST_LOSSES, SavedState
from harness.envs.transport.clients import Lost


class SavingPool(EpisodePool):
    """Does nothing more than an `EpisodePool` for an env that cannot save an episode."""

    def _save_long_episodes(self) -> None:
        episodes = self._episodes
        saving = self._saving
        if episodes.steps < saving.due_step:
            return
        if not (self._can_save and saving.every_steps):
            saving.due_step = math.inf
            return
        envs = range(self._config.train.total_envs)
        for host in range(len(self._clients)):
            self._check_candidates(host)
        for env in envs:
            if saving.is_due(episodes.length(env)) and env not in episodes.candidates:
                self._save_state(env)
        waits = [saving.steps_until_due(episodes.length(env), episodes.candidates.get(env)) for env in envs]
        saving.due_step = episodes.steps + min(waits)

    def _save_state(self, env: int) -> None:
        """Gives an episode a candidate, or gives up saving."""
        episodes = self._episodes
        host, slot = divmod(env, self._per_host)
        length = episodes.length(env)
        check_length = self._saving.check_length(length, self._time_limit)
        if check_length is None:
            return
        while True:
            calls_made = len(episodes.calls.get(env, ()))
            if not episodes.length(env) or episodes.actions(env) is None or calls_made > MAX_CALLS:
                return
            try:
                content = self._call(host, "save_episode", slot, self._saving.max_bytes_each)
                break
            except Lost as loss:
                self.recover(host, loss)
                self._prepare(host)
        if isinstance(content, str):
            self._saving.give_up(content)
            return
        episodes.candidates[env] = SavedState(
            length=length,
            digest=episodes.digests[env],
            calls=calls_made,
            frames=self._stacks.of(env),
            content=content,
            check_length=check_length,
        )

    def _check_candidates(self, host: int) -> None:
        """Lets a host's episodes go on from their candidates, where those are due and pass their check."""
        for losses in itertools.count(1):
            due = self._due_candidates(host)
            if not due:
                return
            try:
                self._try_candidates(host, due)
            except Lost as loss:
                if losses == MOST_LOSSES:
                    self._reject(list(due), "the env kept dying when it was given its saved state")
                self.recover(host, loss)
            self._prepare(host)

    def _due_candidates(self, host: int) -> dict[int, SavedState]:
        due = {}
        for env, state in sorted(self._episodes.candidates.items()):
            if env // self._per_host != host or self._episodes.length(env) < state.check_length:
                continue
            if self._episodes.actions(env) is None:  # A resume has lowered env.max_rebuild_steps.
                del self._episodes.candidates[env]
            else:
                due[env] = state
        return due

    def _try_candidates(self, host: int, due: dict[int, SavedState]) -> None:
        """Rebuilds episodes from their candidates, and from where they began for each that fails."""
        try:
            problems = self._replay(host, list(due), due)
        except (Lost, MemoryError):
            raise
        except Exception as error:
            problems = dict.fromkeys(due, f"a step failed with {error!s:.300}")
        for env in due.keys() - problems.keys():
            self._episodes.rebase(env)
            self._saving.has_passed = True
        if not problems:
            return
        failed = sorted(problems)
        problem = problems[failed[0]]
        if problem == NOT_THE_SAME:
            problem = "the episode went another way, so that state is incomplete"
        self._reject(failed, f"the env's saved state failed its check ({problem})")
        for env in failed:  # It may be in any state.
            self._call(host, "drop", env % self._per_host)
            self._make(host, env % self._per_host)
        self._is_new = True
        self._restore_found(host, failed)
        for env, problem in sorted(self._rebuild(host, failed).items()):
            self._cut(env, problem)

    def _reject(self, envs: list[int], problem: str) -> None:
        self._saving.give_up(problem)
        for env in envs:
            self._episodes.candidates.pop(env, None)
