"""SAC with twin critics and a learned temperature, on RLlib's module and loss."""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian

from harness.agents.adam import Adam
from harness.agents.distributions import OwnDistribution
from harness.agents.encoders import AnyObservation, WithAction
from harness.agents.learners import with_networks
from harness.agents.off_policy import OffPolicy
from harness.agents.updates.sac import CompiledSac
from harness.config.agents import SacConfig
from harness.config.values import value_at
from harness.replay.observations import Observation
from harness.rl.agent import Metrics, Setup
from harness.rl.features import Inputs
from harness.util.trees import State
from harness.worker import provenance


class Catalog(AnyObservation, SACCatalog):
    def build_qf_encoder(self, framework: str) -> WithAction:
        return WithAction(self._encoder_config, self.action_space.shape[0])


class Sac(OffPolicy):
    class Settings(SacConfig):
        """Their defaults are in conf/agent/sac.yaml."""

    DEFAULTS = "sac"
    settings: SacConfig
    METRICS = ("critic_loss", "actor_loss", "q_mean", "td_error", "entropy", "alpha", "grad_norm")
    ACTION_KINDS = ("continuous",)
    NEEDS_BOUNDS = True

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        entropy = "auto" if settings.target_entropy is None else settings.target_entropy
        rllib = SACConfig().training(initial_alpha=settings.initial_alpha, target_entropy=entropy)
        super().__init__(setup, with_networks(rllib, Catalog, settings))
        # RLlib keeps the temperature outside the module, and leaves it out of its own checkpoints.
        self._log_alpha = self.loss.learner.curr_log_alpha[DEFAULT_MODULE_ID]
        # The three losses reach disjoint parameters, so one step on their sum is a step on each.
        # RLlib has an optimizer for each network, with its encoder, and clips each by its own norm.
        groups = {
            parameter: name.partition(".")[0].removesuffix("_encoder")
            for name, parameter in self.module.named_parameters()
        } | {self._log_alpha: "the temperature"}
        self.optimizers = {"all": Adam(list(groups), settings.grad_clip, settings.adam_eps, groups)}
        self._log_alpha.requires_grad_(settings.learn_alpha)
        provenance.ARITHMETIC_CHANGES.add("clipping by network")
        self._own_distribution = OwnDistribution.of(self.module, (TorchSquashedGaussian,), settings)
        self.made()

    def compile(self) -> CompiledSac:
        return CompiledSac(self, self._log_alpha, self.loss.learner.target_entropy[DEFAULT_MODULE_ID].item())

    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray:
        if self._own_distribution:
            with self.acting():
                outputs = self.module._forward_exploration({"obs": self.features(observations)})
                return self._own_distribution.draw(outputs["action_dist_inputs"]).numpy(force=True)
        logits, (size,) = self._action_logits(observations), self.actions.shape
        mean, log_deviation = logits[:, :size], np.minimum(np.maximum(logits[:, size:], -5), 2)
        noise = self.noise.normal(mean.shape)
        return np.tanh(mean + np.exp(log_deviation) * noise)

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        return np.tanh(outputs[:, : self.actions.shape[0]])

    def greedy(self, inputs: Inputs) -> torch.Tensor:
        logits = self.module._forward_inference({"obs": inputs})["action_dist_inputs"]
        return (
            self._own_distribution.greedy(logits)
            if self._own_distribution
            else logits.chunk(2, dim=1)[0].tanh()
        )

    def fit(self, batch: dict[str, Any], step: int) -> tuple[Metrics, np.ndarray]:
        lr = value_at(self.settings.lr, step)
        if self.compiled:
            return self.compiled.fit(batch, lr)
        frozen = [each for each in self.optimizers["all"].parameters if not each.requires_grad]
        outputs = self.module._forward_train(batch)
        for parameter in frozen:  # RLlib's pass ends by thawing the critics.
            parameter.requires_grad_(False)
        grad_norm = self.optimizers["all"].minimize(self.loss(batch, outputs), lr)
        self.loss.move_targets(self.settings.tau)
        metrics = self.loss.numbers(critic_loss="qf_loss", actor_loss="policy_loss", alpha="alpha_value")
        metrics |= self.loss.numbers(q_mean="qf_mean", td_error="td_error_mean", entropy="logps")
        return metrics | {
            "grad_norm": grad_norm,
            "entropy": -metrics.get("entropy", 0.0),
        }, self.logged_errors()

    def _action_logits(self, observations: Observation) -> np.ndarray:
        if self.compiled:
            return self.compiled.outputs(self.inputs(observations), exploring=True)
        with self.acting():
            outputs = self.module._forward_inference({"obs": self.features(observations)})
        return outputs["action_dist_inputs"].numpy(force=True)

    def state_dict(self) -> State:
        return super().state_dict() | {"log_alpha": self._log_alpha.numpy(force=True)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._log_alpha.data.copy_(torch.tensor(state["log_alpha"]))
