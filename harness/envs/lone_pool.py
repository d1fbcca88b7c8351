"""The pool for the one env of our own loop in the trainer's process, whose ordinary steps need no batch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from harness.config.schema import Config
from harness.envs.outcomes import Outcome, Outcomes, Stretch
from harness.envs.saving_pool import SavingPool
from harness.envs.transport.clients import LocalClient
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import PoolTask


class LonePool(SavingPool):
    """A `SavingPool` with quicker ways to take the steps in which nothing happens to the episode."""

    def __init__(self, config: Config, clients: Sequence[LocalClient], link: Link[PoolTask]) -> None:
        super().__init__(config, clients, link)
        self._host = clients[0].host.holder_of_only_env()
        self._received: Outcome | None = None

    def step_alone(self, actions: np.ndarray) -> Outcome | None:
        """Takes a step in a prepared pool, and leaves the global random streams as the env's.

        It returns None if the step needs more, as at an episode's end. `step` must then be given the same
        actions, and finishes it.
        """
        episodes = self._episodes
        heartbeat = self._link.heartbeat
        heartbeat.beat(Phase.ENV)
        outcome = self._host.step_alone(actions[0])
        heartbeat.beat(Phase.WORKING)
        if outcome.terminated or outcome.truncated or episodes.steps + 1 >= self._saving.due_step:
            self._hold(outcome)
            return None
        self._stacks.push_alone(outcome.observation)
        episodes.advance_alone(actions, outcome)
        return outcome

    def most_steps(self) -> float:
        """Returns how many steps `play` may take from here. It is 0 for an env that takes no stretches."""
        if not self._takes_stretches:
            return 0
        return max(0, self._saving.due_step - self._episodes.steps - 1)

    def play(self, stretch: Stretch) -> None:
        """Takes a stretch of steps as `step_alone` would. `step` must finish any actions that it keeps."""
        try:
            outcome = self._host.play(stretch)
        finally:
            if stretch.seen:
                self._stacks.put_alone(stretch.seen[-1])
                self._episodes.advance_by(stretch)
        self._link.heartbeat.beat(Phase.WORKING)
        if outcome:
            self._hold(outcome)

    @cached_property
    def _takes_stretches(self) -> bool:
        return self._config.env.frame_stack == 1 and self._host.can_play()

    def _hold(self, outcome: Outcome) -> None:
        """Keeps the outcome of a step that has been taken, for `step` to receive."""
        self._received = outcome
        self._is_sent = True

    def _result(self, host: int) -> Outcomes:
        outcome = self._received
        if outcome is None:
            return super()._result(host)
        self._received = None
        return Outcomes.of_one(outcome)
