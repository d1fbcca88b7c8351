"""Takes the ordinary steps of a run's only env to the store and the metrics, with no batch."""

import numpy as np

from harness.envs.lone_pool import LonePool
from harness.envs.outcomes import Stretch
from harness.job.metrics import Metrics
from harness.job.status import Status
from harness.replay.store import Store


class LoneCollector:
    """Does what `Collector.step` does for steps that end no episode, and makes no `Transition`.

    After each of its methods, the global random streams may be the env's.
    """

    def __init__(self, pool: LonePool, store: Store, status: Status, metrics: Metrics, clips: bool) -> None:
        self._pool = pool
        self._store = store
        self._status = status
        self._metrics = metrics
        self._clips = clips

    def step(self, actions: np.ndarray) -> bool:
        """Takes one step, and says whether it could. If not, `Collector.step` must get the same actions."""
        outcome = None if self._store.wants_beginnings else self._pool.step_alone(actions)
        if outcome is None:
            return False
        seen = b"".join([outcome.observation[name].tobytes() for name in self._store.layout.observation])
        self._keep([actions.tobytes()], [outcome.reward], [seen])
        if outcome.info:
            self._metrics.add({f"info/{key}": number for key, number in outcome.info.items()})
        return True

    def longest_stretch(self) -> float:
        """Returns how many steps `play` may take from here."""
        return 0 if self._store.wants_beginnings else self._pool.most_steps()

    def play(self, stretch: Stretch) -> None:
        """Takes a stretch of steps. `Collector.step` must get any actions that it still has afterwards."""
        try:
            self._pool.play(stretch)
        finally:
            self._keep(stretch.taken, stretch.rewards, stretch.seen)

    def _keep(self, actions: list[bytes], rewards: list[float], seen: list[bytes]) -> None:
        if self._clips:
            rewards = [min(max(reward, -1.0), 1.0) for reward in rewards]
        self._status.advance(len(rewards))
        self._store.add_alone(actions, rewards, seen)
