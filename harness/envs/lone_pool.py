"""The pool for one env in the trainer's own process, whose ordinary steps need no batch."""

from collections.abc import Sequence

import numpy as np

from harness.config.schema import Config
from harness.envs.outcomes import Outcome, Outcomes
from harness.envs.saving_pool import SavingPool
from harness.envs.transport.clients import LocalClient
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import PoolTask


class LonePool(SavingPool):
    """A `SavingPool` with a quicker way to take a step in which nothing happens to the episode."""

    def __init__(self, config: Config, clients: Sequence[LocalClient], link: Link[PoolTask]) -> None:
        super().__init__(config, clients, link)
        (self._client,) = clients
        self._received: Outcome | None = None

    def step_alone(self, actions: np.ndarray) -> Outcome | None:
        """Takes a step in a prepared pool, and leaves the global random streams as the env's.

        It returns None if the step needs more, as at an episode's end. `step` must then be given the same
        actions, and finishes it.
        """
        episodes = self._episodes
        outcome = self._client.step_alone(actions[0])
        if outcome.terminated or outcome.truncated or episodes.steps + 1 >= self._saving.due_step:
            self._received = outcome
            self._is_sent = True
            return None
        self._stacks.push_alone(outcome.observation)
        episodes.advance_alone(actions, outcome)
        return outcome

    def _result(self, host: int) -> Outcomes:
        outcome = self._received
        if outcome is None:
            return super()._result(host)
        self._received = None
        return Outcomes.of_one(outcome)
