"""PPO's default networks: RLlib's, with memory if that is asked for, and with a head for mixed actions."""

from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchCategorical,
    TorchDiagGaussian,
)

from harness.agents.encoders import AnyObservation
from harness.agents.recurrent import Recurrent


class Catalog(AnyObservation, PPOCatalog):
    usual_distribution: Any = None

    @property
    def latent_dims(self) -> tuple[int]:
        return (self._latent_dims[0] + self._model_config_dict.get("recurrent_size", 0),)

    @latent_dims.setter
    def latent_dims(self, dims: tuple[int]) -> None:
        self._latent_dims = dims

    def get_action_dist_cls(self, framework: str) -> type:
        """Returns the same class at each call. RLlib makes a new one for multi-discrete actions."""
        if not self.usual_distribution:
            if self._is_mixed:
                choices = self.action_space[0].nvec.tolist()
                self.usual_distribution = type("Mixed", (Mixed,), {"choices": choices})
            else:
                self.usual_distribution = super().get_action_dist_cls(framework)
        return self.usual_distribution

    def build_actor_critic_encoder(self, framework: str) -> Any:
        size = self._model_config_dict.get("recurrent_size")
        has_own_layers = "critic_hiddens" in self._model_config_dict
        shared = self.actor_critic_encoder_config.shared
        if size:
            configs = [self._encoder_config]
            if not shared:
                configs.append(self.critic_encoder_config())
            return Recurrent(configs, self._model_config_dict["recurrent"], size)
        encoder = super().build_actor_critic_encoder(framework)
        if has_own_layers and not shared:
            encoder.critic_encoder = self.critic_encoder_config().build(framework=framework)
        return encoder

    def build_vf_head(self, framework: str) -> Any:
        width = self.critic_encoder_config().output_dims[0] + self._model_config_dict.get("recurrent_size", 0)
        return replace(self.vf_head_config, input_dims=(width,)).build(framework=framework)

    def build_pi_head(self, framework: str) -> Any:
        if not self._is_mixed:
            return super().build_pi_head(framework)
        logits = int(self.action_space[0].nvec.sum())
        (numbers,) = self.action_space[1].shape
        network = replace(self.vf_head_config, output_layer_dim=logits + numbers).build(framework=framework)
        return MixedHead(network, numbers, self._model_config_dict["log_std_clip_param"])

    @property
    def _is_mixed(self) -> bool:
        return isinstance(self.action_space, spaces.Tuple)


class MixedHead(torch.nn.Module):
    """Gives each choice's logit, each number's mean, and then the numbers' log deviations."""

    def __init__(self, network: torch.nn.Module, numbers: int, limit: float) -> None:
        super().__init__()
        self.net = network
        self.log_std = torch.nn.Parameter(torch.zeros(numbers))
        self.log_std_clip_param_const = limit

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        log_std = self.log_std.clamp(-self.log_std_clip_param_const, self.log_std_clip_param_const)
        return torch.cat([self.net(inputs), log_std.expand(inputs.shape[0], -1)], dim=1)


class Mixed:
    """Independent choices and Gaussian numbers, with what a loss uses of RLlib's distributions."""

    choices: list[int]

    def __init__(self, logits: torch.Tensor) -> None:
        *groups, numbers = logits.split([*self.choices, logits.shape[1] - sum(self.choices)], dim=1)
        self._parts = [*map(TorchCategorical.from_logits, groups), TorchDiagGaussian.from_logits(numbers)]

    @classmethod
    def from_logits(cls, logits: torch.Tensor) -> "Mixed":
        return cls(logits)

    def logp(self, actions: torch.Tensor) -> Any:
        groups = len(self.choices)
        values = [*actions[:, :groups].long().unbind(1), actions[:, groups:]]
        return sum(part.logp(value) for part, value in zip(self._parts, values, strict=True))

    def entropy(self) -> Any:
        return sum(part.entropy() for part in self._parts)

    def kl(self, other: "Mixed") -> Any:
        return sum(ours.kl(theirs) for ours, theirs in zip(self._parts, other._parts, strict=True))
