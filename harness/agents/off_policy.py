"""What DQN, SAC and TD3 share: random play at first, then updates on batches drawn from replay."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.agents.base import Agent, Metrics
from harness.config.agents import OffPolicyConfig
from harness.config.schema import Config
from harness.config.values import due
from harness.envs.spec import Spec
from harness.replay.lane import Observation
from harness.replay.samplers import Prioritized, Uniform
from harness.replay.store import Store
from harness.trees import State

NORMALIZE_EVERY_STEPS = 100


class OffPolicy(Agent):
    def __init__(self, config: Config, spec: Spec, rllib_config: Any) -> None:
        super().__init__(config, spec, rllib_config)
        assert isinstance(config.agent, OffPolicyConfig)
        self._replay = settings = config.agent
        self._sampler = Uniform(self.sampling)
        if settings.prioritized:
            self._sampler = Prioritized(
                self.sampling, config.capacity, settings.priority_alpha, settings.priority_beta
            )
        self.heap_bytes_per_transition = self._sampler.HEAP_BYTES_EACH

    @abstractmethod
    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray: ...

    @abstractmethod
    def fit(self, batch: dict[str, Any], step: int) -> tuple[Metrics, np.ndarray]:
        """One gradient step on a batch in RLlib's form. Also returns each transition's TD error."""

    def logged_errors(self) -> np.ndarray:
        return self.loss.logged["td_error"].numpy(force=True) if self._replay.prioritized else np.empty(0)

    def explore(self, observations: Observation, step: int) -> np.ndarray:
        if step < self._replay.learning_starts:
            return self.actions.draw(self.envs, self.exploration)
        return self.noisy_actions(observations, step)

    def learn(self, store: Store, steps: range) -> Iterator[Metrics]:
        self.normalizers.catch_up(store, NORMALIZE_EVERY_STEPS)
        if steps[-1] >= self._replay.learning_starts:
            for _ in range(due(steps, self._replay.update_every_steps)):
                yield self._update(store, steps[-1])

    def rehearse(self, store: Store) -> Iterator[Metrics]:
        yield self._update(store, 0)

    def save(self) -> State:
        return super().save() | {"sampler": self._sampler.save()}

    def load(self, state: State) -> None:
        super().load(state)
        self._sampler.load(state["sampler"])

    def _update(self, store: Store, step: int) -> Metrics:
        numbers, weights = self._sampler.draw(store.window, self._replay.batch_size)
        batch = store.read(numbers, self._replay.n_step, self._replay.gamma)
        columns = {
            "actions": batch.actions,
            "rewards": self.normalizers.rewards(batch.returns),
            "terminateds": batch.terminated,
            "n_step": batch.n_steps,
            "weights": weights,
        }
        inputs = {"obs": self.features(batch.observations), "new_obs": self.features(batch.next_observations)}
        self.seed_torch()
        metrics, errors = self.fit(inputs | self.tensors(columns), step)
        self._sampler.update(numbers, errors)
        return metrics
