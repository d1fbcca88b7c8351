"""What DQN, SAC and TD3 share: random play at first, then updates on batches drawn from replay."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.agents.base import BuiltIn
from harness.agents.kept_batch import KeptBatch
from harness.config.agents import OffPolicyConfig
from harness.config.values import due, next_due, value_at
from harness.job import Batch, Hindsight, Replay
from harness.replay.observations import Observation
from harness.replay.samplers import Prioritized, Uniform
from harness.rl.agent import Metrics, Setup
from harness.util.trees import State

NORMALIZE_EVERY_STEPS = 100
OFFLINE_IMITATION = 0.4  # TD3+BC's balance, which its authors write as alpha = 2.5


class OffPolicy(BuiltIn):
    settings: OffPolicyConfig

    def __init__(self, setup: Setup, rllib_config: Any) -> None:
        super().__init__(setup, rllib_config)
        settings = self.settings
        self._sampler = Uniform(self.sampling)
        if settings.prioritized:
            self._sampler = Prioritized(
                self.sampling, setup.config.capacity, settings.priority_alpha, settings.priority_beta
            )
        self._hindsight: Hindsight | None = None
        if settings.hindsight:
            self._hindsight = Hindsight(settings.hindsight, settings.hindsight_share)
        self._is_offline = setup.config.train.offline
        self._imitation = getattr(settings, "imitation", 0.0)
        if self._imitation is None:
            self._imitation = OFFLINE_IMITATION if self._is_offline else 0.0
        self.heap_bytes_per_transition = self._sampler.HEAP_BYTES_EACH
        self._drawn = np.empty(0, np.int64)  # for an update that lags, and whose TD errors are still to come
        self._kept_batch: KeptBatch | None = None
        self._keeps_batch = self._takes_values_as_stored(setup)

    @abstractmethod
    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray:
        """Returns the actions to explore with, once learning has started."""

    def fit(self, batch: dict[str, Any], step: int) -> tuple[Metrics, np.ndarray]:
        """Takes one gradient step on `batch`, which is in RLlib's form, with the schedules at `step`.

        Returns the metrics, and each transition's TD error.
        """
        return self.updater.fit(batch, value_at(self.settings.lr, step))

    def explore(self, observations: Observation, step: int) -> np.ndarray:
        if step < self.settings.learning_starts:
            return self.random_actions(observations)
        return self.noisy_actions(observations, step)

    def random_actions(self, observations: Observation) -> np.ndarray:
        if self.settings.noise_correlation:
            return np.tanh(self.noise.normal((self.envs, *self.actions.shape)))
        return self.actions.draw(self.envs, self.exploration)

    def action_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        """Returns what a batch in RLlib's form has of its actions."""
        return {"actions": batch.actions}

    def next_learning_step(self, replay: Replay, step: int) -> int:
        if self._meets_users_code:
            return step + 1
        update_step = next_due(max(step, self.settings.learning_starts - 1), self.settings.update_every_steps)
        return min(update_step, step + self.normalizers.steps_until_due(replay, NORMALIZE_EVERY_STEPS))

    def learn(self, replay: Replay, steps: range) -> Iterator[Metrics]:
        step = steps[-1]
        if self._is_offline:
            self.normalizers.catch_up(replay)
            yield self._update(replay, step, is_last=True)
            return
        self.normalizers.catch_up(replay, NORMALIZE_EVERY_STEPS)
        if step < self.settings.learning_starts:
            return
        count = due(steps, self.settings.update_every_steps) * self.settings.updates_at_once
        for number in range(count):
            yield self._update(replay, step, is_last=number == count - 1)

    def rehearse(self, replay: Replay) -> Iterator[Metrics]:
        yield self._update(replay, 0, is_last=True)

    def state_dict(self) -> State:
        return super().state_dict() | {"sampler": self._sampler.save(), "drawn": self._drawn}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._sampler.load(state["sampler"])
        self._drawn = state["drawn"]

    def _takes_values_as_stored(self, setup: Setup) -> bool:
        """Says whether an update takes uniform draws from the replay with nothing done to them."""
        settings = self.settings
        part = self.features.unscaled_part
        if not (part and self._needs_no_tensors) or self.lags or self._may_change:
            return False
        field = setup.spec.observation[part]
        has_plain_arrays = field.dtype == "float32" and not field.is_frame and not self.has_masks
        has_plain_draws = settings.n_step == 1 and not (settings.prioritized or settings.hindsight)
        is_normalized = settings.normalize_observations or settings.normalize_rewards
        is_combined = self.actions.kind == "multi_discrete"
        return has_plain_arrays and has_plain_draws and not (is_normalized or is_combined or self._imitation)

    def _keep_batch(self, replay: Replay) -> KeptBatch:
        assert self.features.unscaled_part
        return KeptBatch(replay, self.sampling, self.settings.batch_size, self.features.unscaled_part)

    def _update(self, replay: Replay, step: int, *, is_last: bool) -> Metrics:
        """Draws a batch and fits it. `is_last` says that the envs are played next."""
        if self._keeps_batch:
            self._kept_batch = self._kept_batch or self._keep_batch(replay)
            if self._kept_batch.draw():
                self.seed_torch()
                metrics, _ = self.fit(self._kept_batch.columns, step)
                return metrics
            numbers = self._kept_batch.numbers
            weights = self._kept_batch.columns["weights"]
        else:
            numbers, weights = self._sampler.draw(replay.window, self.settings.batch_size)
        batch = replay.read(numbers, self.settings.n_step, self.settings.gamma, self._hindsight)
        columns = {
            **self.action_columns(batch),
            "rewards": self.normalizers.rewards(batch.rewards),
            "terminateds": batch.terminated,
            "n_step": batch.n_steps,
            "weights": weights,
        }
        if self._imitation:  # Only given actions are imitated, and not the agent's own earlier ones.
            is_given = batch.numbers < replay.given
            columns["imitation"] = is_given * np.float32(value_at(self._imitation, step))
        inputs = {"obs": self.inputs(batch.observations), "new_obs": self.inputs(batch.next_observations)}
        self.seed_torch()
        if self.lags:
            if is_last:
                self.updater.publish()
            else:
                self.updater.wait()
            # `fit` returns the TD errors of the batch before.
            numbers, self._drawn = self._drawn, numbers
        metrics, td_errors = self.fit(inputs | self.tensors(columns), step)
        if len(numbers):
            self._sampler.update(numbers, td_errors)
        return metrics | self.loss.users_numbers(self.METRICS)
