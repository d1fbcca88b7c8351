"""DQN: double, dueling, n-step and prioritized, on RLlib's module and loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog

from harness.agents.adam import Adam
from harness.agents.compiled.dqn import CompiledDqn
from harness.agents.encoders import AnyObservation
from harness.agents.learners import with_networks
from harness.agents.off_policy import OffPolicy
from harness.config.agents import DqnConfig
from harness.config.values import due, value_at
from harness.job import Replay
from harness.replay.observations import Observation
from harness.rl.agent import Metrics, Setup
from harness.rl.features import Inputs


class Catalog(AnyObservation, DQNCatalog):
    pass


class Dqn(OffPolicy):
    class Settings(DqnConfig):
        """Their defaults are in conf/agent/dqn.yaml."""

    DEFAULTS = "dqn"
    settings: DqnConfig
    METRICS = ("loss", "q_mean", "q_max", "td_error", "grad_norm", "epsilon")
    ACTION_KINDS = ("discrete",)

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        rllib = DQNConfig().training(double_q=settings.double, dueling=settings.dueling)
        super().__init__(setup, with_networks(rllib, Catalog, settings))
        self.optimizers = {"q": Adam(self.module.parameters(), settings.grad_clip)}
        self.made()

    def compile(self) -> CompiledDqn:
        return CompiledDqn(self)

    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray:
        epsilon, rng = value_at(self.settings.epsilon, step), self.exploration
        if self.envs == 1:  # The same draws, with no arrays.
            return self.actions.draw(1, rng) if rng.random() < epsilon else self.exploit_in_play(observations)
        if not (drawing := np.count_nonzero(at_random := rng.random(self.envs) < epsilon)):
            return self.exploit_in_play(observations)
        drawn = self.actions.draw(self.envs, rng)
        return (
            drawn if drawing == self.envs else np.where(at_random, drawn, self.exploit_in_play(observations))
        )

    def best_actions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def greedy(self, inputs: Inputs) -> torch.Tensor:
        return self._q_values(inputs).argmax(dim=1)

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
        loss = self.loss(batch, outputs | {"qf_preds": self._q_values(batch["obs"])})
        return {
            "grad_norm": self.optimizers["q"].minimize(loss, lr),
            "loss": loss.item(),
            **self.loss.numbers(q_mean="qf_mean", q_max="qf_max", td_error="td_error_mean"),
        }, self.logged_errors()

    def _q_values(self, inputs: Any) -> torch.Tensor:
        return self.module.compute_q_values({"obs": inputs})["qf_preds"]
