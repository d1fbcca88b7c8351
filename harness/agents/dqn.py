"""DQN: double, dueling, n-step and prioritized, on RLlib's module and loss."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog

from harness.agents.adam import Adam
from harness.agents.distributions import masked
from harness.agents.encoders import AnyObservation
from harness.agents.learners import with_networks
from harness.agents.off_policy import OffPolicy
from harness.agents.updates.dqn import CompiledDqn
from harness.config.agents import DqnConfig
from harness.config.values import due, value_at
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
    class Settings(DqnConfig):
        """Their defaults are in conf/agent/dqn.yaml."""

    DEFAULTS = "dqn"
    settings: DqnConfig
    METRICS = ("loss", "q_mean", "q_max", "td_error", "grad_norm", "epsilon")
    ACTION_KINDS = ("discrete", "multi_discrete")

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        rllib = DQNConfig().training(double_q=settings.double, dueling=settings.dueling)
        super().__init__(setup, with_networks(rllib, Catalog, settings))
        self.optimizers = {"q": Adam(self.module.parameters(), settings.grad_clip, settings.adam_eps)}
        # For multi-discrete actions: each output's choices, and their columns in a mask.
        self._combinations = np.array(list(np.ndindex(self.actions.choices)))
        self._mask_columns = self._combinations + self.actions.firsts
        self._draws_plainly = not (self.has_masks or settings.noise_correlation or self.actions.shape)
        self.made()

    def action_space(self) -> spaces.Space[Any]:
        """There is a Q-value for each combination of choices."""
        if (count := math.prod(self.actions.choices)) > MOST_COMBINATIONS and self.actions.shape:
            raise Refused(
                "agent=dqn needs a Q-value for each combination of choices, and takes "
                f"{MOST_COMBINATIONS:,}. {self.actions.space} has more. Use agent=ppo."
            )
        return spaces.Discrete(count)

    def compile(self) -> CompiledDqn:
        return CompiledDqn(self)

    def random_actions(self, observations: Observation) -> np.ndarray:
        return (
            self.actions.draw(self.envs, self.exploration)
            if self._draws_plainly
            else self._choose(observations, 1)
        )

    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray:
        epsilon, rng = value_at(self.settings.epsilon, step), self.exploration
        if not self._draws_plainly:
            return self._choose(observations, epsilon)
        if self.envs == 1:  # The same draws, with no arrays.
            return self.actions.draw(1, rng) if rng.random() < epsilon else self.exploit_in_play(observations)
        if not (drawing := np.count_nonzero(at_random := rng.random(self.envs) < epsilon)):
            return self.exploit_in_play(observations)
        drawn = self.actions.draw(self.envs, rng)
        return (
            drawn if drawing == self.envs else np.where(at_random, drawn, self.exploit_in_play(observations))
        )

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        best = (outputs if mask is None else np.where(self._of_outputs(mask), outputs, -np.inf)).argmax(1)
        return self._combinations[best] if self.actions.shape else best

    def greedy(self, inputs: Inputs, mask: torch.Tensor | None = None) -> torch.Tensor:
        best = masked(self._q_values(inputs), self._of_outputs(mask)).argmax(dim=1)
        return torch.tensor(self._combinations, device=best.device)[best] if self.actions.shape else best

    def action_columns(self, batch: Batch) -> dict[str, np.ndarray]:
        actions: Any = batch.actions
        columns = {
            "actions": np.ravel_multi_index(actions.T, self.actions.choices)
            if self.actions.shape
            else actions
        }
        if self.has_masks:
            columns["new_action_mask"] = self._of_outputs(mask_of(batch.next_observations)).copy()
        return columns

    def learn(self, replay: Replay, steps: range) -> Iterator[Metrics]:
        yield from super().learn(replay, steps)
        if due(steps, self.settings.target_every_steps):
            self.wait_for_update()
            self.loss.move_targets()

    def fit(self, batch: dict[str, Any], step: int) -> tuple[Metrics, np.ndarray]:
        fit = self.compiled.fit if self.compiled else self._fit_through_rllib
        metrics, errors = fit(batch, value_at(self.settings.lr, step))
        return metrics | {"epsilon": value_at(self.settings.epsilon, step)}, errors

    def _fit_through_rllib(self, batch: dict[str, Any], lr: float) -> tuple[Metrics, np.ndarray]:
        with torch.no_grad():
            outputs = {
                "qf_target_next_preds": self.module.forward_target({"obs": batch["new_obs"]})["qf_preds"]
            }
            if self.settings.double:
                outputs["qf_next_preds"] = self._q_values(batch["new_obs"])
            ranks = "qf_next_preds" if self.settings.double else "qf_target_next_preds"
            outputs[ranks] = masked(outputs[ranks], batch.get("new_action_mask"))
        loss = self.loss(batch, outputs | {"qf_preds": self._q_values(batch["obs"])})
        return {
            "grad_norm": self.optimizers["q"].minimize(loss, lr),
            "loss": loss.item(),
            **self.loss.numbers(q_mean="qf_mean", q_max="qf_max", td_error="td_error_mean"),
        }, self.logged_errors()

    def _choose(self, observations: Observation, epsilon: float) -> np.ndarray:
        draws = self.noise.held(self.exploration.random((self.envs, 1 + sum(self.actions.choices))))
        actions, is_greedy = self.actions.best(draws[:, 1:], mask_of(observations)), draws[:, 0] >= epsilon
        if is_greedy.any():
            actions[is_greedy] = self.exploit_in_play(observations)[is_greedy]
        return actions

    def _of_outputs(self, mask: Any) -> Any:
        """From a mask of choices, as an array or a tensor, to one of Q-values."""
        if mask is None or not self.actions.shape:
            return mask
        return reduce(and_, (mask[:, columns.tolist()] for columns in self._mask_columns.T))

    def _q_values(self, inputs: Any) -> torch.Tensor:
        return self.module.compute_q_values({"obs": inputs})["qf_preds"]
