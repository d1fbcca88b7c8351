"""SAC with twin critics and a learned temperature, on RLlib's module and loss."""

from dataclasses import replace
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
from harness.agents.updates.base import act
from harness.agents.updates.compiled_sac import CompiledSac
from harness.agents.updates.sac import TorchSac, draw
from harness.config.agents import SacConfig
from harness.errors import Refused
from harness.replay.observations import Observation
from harness.rl.agent import Setup
from harness.rl.features import Inputs
from harness.util.trees import State
from harness.worker import provenance

# RLlib clamps to these, and so does kernels/values.c.
LOWEST_LOG_DEVIATION = -5
HIGHEST_LOG_DEVIATION = 2


class Catalog(AnyObservation, SACCatalog):
    def build_qf_encoder(self, framework: str) -> WithAction:
        return WithAction(self.critic_encoder_config(), self.action_space.shape[0])

    def build_qf_head(self, framework: str) -> Any:
        head = replace(self.qf_head_config, input_dims=self.critic_encoder_config().output_dims)
        return head.build(framework=framework)


class Sac(OffPolicy):
    """Soft actor-critic, whose actions are the tanh of a Gaussian."""

    class Settings(SacConfig):
        """Their defaults are in conf/agent/sac.yaml."""

    DEFAULTS = "sac"
    TORCH_UPDATES = TorchSac
    COMPILED_UPDATES = CompiledSac
    METRICS = ("critic_loss", "actor_loss", "q_mean", "td_error", "entropy", "alpha", "grad_norm")
    ACTION_KINDS = ("continuous",)
    NEEDS_BOUNDS = True

    settings: SacConfig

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
        }
        groups[self._log_alpha] = "the temperature"
        self.optimizers = {"all": Adam(list(groups), settings.grad_clip, settings.adam_eps, groups)}
        self._log_alpha.requires_grad_(settings.learn_alpha)
        provenance.ARITHMETIC_CHANGES.add("clipping by network")
        self._own_distribution = OwnDistribution.of(self.module, (TorchSquashedGaussian,), settings)
        if self._own_distribution and self._imitation:
            raise Refused("agent.module draws its own actions, so it needs agent.imitation=0.")
        self.made()

    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray:
        if self._own_distribution:
            return act(self, draw, self.features(observations), self._own_distribution).numpy(force=True)
        logits = self.outputs_in_play(observations)
        (size,) = self.actions.shape
        mean = logits[:, :size]
        # This is `np.clip`, which takes longer on so few numbers.
        log_deviation = np.minimum(np.maximum(logits[:, size:], LOWEST_LOG_DEVIATION), HIGHEST_LOG_DEVIATION)
        noise = self.noise.normal(mean.shape)
        return np.tanh(mean + np.exp(log_deviation) * noise)

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        return np.tanh(outputs[:, : self.actions.shape[0]])

    def greedy(self, inputs: Inputs) -> torch.Tensor:
        logits = self.module._forward_inference({"obs": inputs})["action_dist_inputs"]
        if self._own_distribution:
            return self._own_distribution.greedy(logits)
        means = logits.chunk(2, dim=1)[0]
        return means.tanh()

    def state_dict(self) -> State:
        return super().state_dict() | {"log_alpha": self._log_alpha.numpy(force=True)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._log_alpha.data.copy_(torch.tensor(state["log_alpha"]))
