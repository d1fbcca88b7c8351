"""DQN: double, dueling, n-step and prioritized, on RLlib's module and loss."""

import math
from collections.abc import Iterator
from functools import cached_property, reduce
from operator import and_
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog

from harness.agents import shifts
from harness.agents.adam import Adam
from harness.agents.distributions import masked
from harness.agents.encoders import AnyObservation
from harness.agents.learners import with_networks
from harness.agents.off_policy import OffPolicy
from harness.agents.quantiles import QuantileCatalog, QuantileConfig
from harness.agents.updates.actor import Actor
from harness.agents.updates.compiled_dqn import CompiledDqn
from harness.agents.updates.dqn import TorchDqn
from harness.config.agents import DqnConfig
from harness.config.values import due, next_due, value_at
from harness.envs.spec import mask_of
from harness.errors import Refused
from harness.job import Batch, Replay
from harness.replay.observations import Observation
from harness.rl.agent import Metrics, Setup
from harness.rl.features import Inputs

MOST_COMBINATIONS = 4096


class Catalog(AnyObservation, DQNCatalog):
    pass


class Dqn(OffPolicy):
    """Deep Q-learning, with epsilon-greedy or softmax exploration."""

    class Settings(DqnConfig):
        """Their defaults are in conf/agent/dqn.yaml."""

    DEFAULTS = "dqn"
    TORCH_UPDATES = TorchDqn
    COMPILED_UPDATES = CompiledDqn
    UPDATES_DRAW = False
    METRICS = ("loss", "q_mean", "q_max", "td_error", "grad_norm", "epsilon")
    ACTION_KINDS = ("discrete", "multi_discrete")

    settings: DqnConfig

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        if settings.quantiles:
            rllib = with_networks(QuantileConfig(), QuantileCatalog, settings, quantiles=settings.quantiles)
        else:
            rllib = with_networks(DQNConfig(), Catalog, settings)
        super().__init__(setup, rllib.training(double_q=settings.double, dueling=settings.dueling))
        if settings.random_shifts:
            prefix = "agent.settings." if self._is_subclass else "agent."
            shifts.require_pictures(self.features, settings.random_shifts, f"{prefix}random_shifts")
        self.optimizers = {"q": Adam(self.module.parameters(), settings.grad_clip, settings.adam_eps)}
        # For multi-discrete actions: each output's choices, and their columns in a mask.
        self._combinations = np.array(list(np.ndindex(self.actions.choices)))
        self._mask_columns = self._combinations + self.actions.firsts
        self._draws_plainly = not (self.has_masks or settings.noise_correlation or self.actions.shape)
        self.made()

    def action_space(self) -> spaces.Space[Any]:
        """Returns a space with one action for each combination of choices."""
        count = math.prod(self.actions.choices)
        if count > MOST_COMBINATIONS and self.actions.shape:
            raise Refused(
                "agent=dqn needs a Q-value for each combination of choices, and takes "
                f"{MOST_COMBINATIONS:,}. {self.actions.space} has more. Use agent=ppo."
            )
        return spaces.Discrete(count)

    def random_actions(self, observations: Observation) -> np.ndarray:
        if self._draws_plainly:
            return self.actions.draw(self.envs, self.exploration)
        return self._epsilon_greedy(observations, 1)

    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray:
        if self.settings.temperature is not None:
            return self._softmax(observations, value_at(self.settings.temperature, step))
        epsilon = value_at(self.settings.epsilon, step)
        if not self._draws_plainly:
            return self._epsilon_greedy(observations, epsilon)
        rng = self.exploration
        if self.envs == 1:  # These are the same draws as below, with no arrays.
            if rng.random() < epsilon:
                return self.actions.draw(1, rng)
            return self.exploit_in_play(observations)
        is_random = rng.random(self.envs) < epsilon
        random_count = np.count_nonzero(is_random)
        if not random_count:
            return self.exploit_in_play(observations)
        drawn = self.actions.draw(self.envs, rng)
        if random_count == self.envs:
            return drawn
        return np.where(is_random, drawn, self.exploit_in_play(observations))

    def exploit_in_play(self, observations: Observation) -> np.ndarray:
        if self._choosing_program:
            return self._choosing_program(observations).copy()
        return super().exploit_in_play(observations)

    @cached_property
    def _choosing_program(self) -> Actor | None:
        """A program that ends with the best actions, if each is one output that no mask forbids."""
        actor = self._make_acting_program(self.envs) if self._draws_plainly else None
        if actor:
            actor.choose(self.actions, None, has_masks=False)
        return actor

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        if mask is not None:
            outputs = np.where(self._output_mask(mask), outputs, -np.inf)
        best = outputs.argmax(1)
        return self._combinations[best] if self.actions.shape else best

    def greedy(self, inputs: Inputs, mask: torch.Tensor | None = None) -> torch.Tensor:
        q_values = self.module.compute_q_values({"obs": inputs})["qf_preds"]
        best = masked(q_values, self._output_mask(mask)).argmax(dim=1)
        if not self.actions.shape:
            return best
        return torch.tensor(self._combinations, device=best.device)[best]

    def action_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        actions: Any = batch.actions
        if self.actions.shape:
            actions = np.ravel_multi_index(actions.T, self.actions.choices)
        columns = {"actions": actions}
        if self.has_masks:
            columns["new_action_mask"] = self._output_mask(mask_of(batch.next_observations)).copy()
        return columns

    def next_learning_step(self, replay: Replay, step: int) -> int:
        return min(super().next_learning_step(replay, step), next_due(step, self.settings.target_every_steps))

    def learn(self, replay: Replay, steps: range) -> Iterator[Metrics]:
        yield from super().learn(replay, steps)
        if due(steps, self.settings.target_every_steps):
            self.wait_for_update()
            self.loss.move_targets()

    def fit(self, batch: dict[str, Any], step: int) -> tuple[Metrics, np.ndarray]:
        if self.settings.random_shifts:
            batch = batch | {
                name: shifts.shifted(batch[name], self.settings.random_shifts, self.sampling)
                for name in ("obs", "new_obs")
            }
        metrics, td_errors = self.updater.fit(batch, value_at(self.settings.lr, step))
        if self.settings.temperature is not None:
            return metrics | {"temperature": value_at(self.settings.temperature, step)}, td_errors
        return metrics | {"epsilon": value_at(self.settings.epsilon, step)}, td_errors

    def _softmax(self, observations: Observation, temperature: float) -> np.ndarray:
        """Draws from the softmax of the allowed Q-values: the highest, once Gumbel noise is added."""
        q_values = self.outputs_in_play(observations)
        noise = self.noise.held(self.exploration.gumbel(size=q_values.shape), "gumbel")
        return self.best_actions(q_values + temperature * noise, mask_of(observations))

    def _epsilon_greedy(self, observations: Observation, epsilon: float) -> np.ndarray:
        """Returns actions under a mask, with correlated noise, or with several groups of choices."""
        # An env's first draw says whether it explores, and the highest of the others then chooses.
        draws = self.noise.held(self.exploration.random((self.envs, 1 + sum(self.actions.choices))))
        actions = self.actions.best(draws[:, 1:], mask_of(observations))
        is_greedy = draws[:, 0] >= epsilon
        if is_greedy.any():
            actions[is_greedy] = self.exploit_in_play(observations)[is_greedy]
        return actions

    def _output_mask(self, mask: Any) -> Any:
        """Turns a mask of choices, as an array or a tensor, into one of Q-values."""
        if mask is None or not self.actions.shape:
            return mask
        return reduce(and_, (mask[:, columns.tolist()] for columns in self._mask_columns.T))
