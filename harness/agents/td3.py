"""TD3, which RLlib dropped, as a module and a learner in its manner."""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.core.models.catalog import Catalog as BaseCatalog
from ray.rllib.core.models.configs import MLPHeadConfig
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from harness.agents.adam import Adam
from harness.agents.encoders import AnyObservation, WithAction
from harness.agents.learners import with_networks
from harness.agents.off_policy import OffPolicy
from harness.agents.updates.compiled_td3 import CompiledTd3
from harness.agents.updates.td3 import TorchTd3
from harness.config.agents import Td3Config
from harness.config.values import value_at
from harness.replay.observations import Observation
from harness.rl.agent import Setup
from harness.rl.features import Inputs


class Network(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module, head: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, observations: Any, actions: torch.Tensor | None = None) -> torch.Tensor:
        return self.head(self.encoder({"obs": observations, "actions": actions})[ENCODER_OUT])


class Catalog(AnyObservation, BaseCatalog):
    def build_actor(self) -> Network:
        return Network(self.build_encoder("torch"), self._head(self.latent_dims, self.action_space.shape[0]))

    def build_critic(self) -> Network:
        config = self.critic_encoder_config()
        return Network(WithAction(config, self.action_space.shape[0]), self._head(config.output_dims, 1))

    def _head(self, input_dims: tuple[int], outputs: int) -> torch.nn.Module:
        model = self._model_config_dict
        if not model["head_fcnet_hiddens"]:
            return torch.nn.Linear(input_dims[0], outputs)
        config = MLPHeadConfig(
            input_dims=input_dims,
            hidden_layer_dims=model["head_fcnet_hiddens"],
            hidden_layer_activation=model["head_fcnet_activation"],
            output_layer_dim=outputs,
        )
        return config.build(framework="torch")


class Td3Module(TorchRLModule, TargetNetworkAPI):
    def setup(self) -> None:
        self.actor = self.catalog.build_actor()
        self.critics = torch.nn.ModuleList(self.catalog.build_critic() for _ in range(2))

    def make_target_networks(self) -> None:
        self.target_actor = make_target_network(self.actor)
        self.target_critics = make_target_network(self.critics)

    def get_target_network_pairs(self) -> list[tuple[Any, Any]]:
        return [(self.actor, self.target_actor), (self.critics, self.target_critics)]

    def forward_target(self, batch: dict[str, Any]) -> torch.Tensor:
        """Returns the lower of the two targets' values, for the target actor's action with clipped noise."""
        actions = self.smooth(torch.tanh(self.target_actor(batch["obs"])))
        return torch.minimum(*(critic(batch["obs"], actions) for critic in self.target_critics)).squeeze(-1)

    def smooth(self, actions: torch.Tensor) -> torch.Tensor:
        clip = self.model_config["target_noise_clip"]
        noise = (torch.randn_like(actions) * self.model_config["target_noise"]).clamp(-clip, clip)
        return (actions + noise).clamp(-1, 1)

    def value_of_policy(self, batch: dict[str, Any]) -> torch.Tensor:
        return self.critics[0](batch["obs"], self._forward(batch)["actions"]).squeeze(-1)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {"actions": torch.tanh(self.actor(batch["obs"]))}

    def _forward_train(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        with torch.no_grad():
            next_values = self.forward_target({"obs": batch["new_obs"]})
        values = torch.stack([critic(batch["obs"], batch["actions"]).squeeze(-1) for critic in self.critics])
        return {"qf_preds": values, "q_target_next": next_values}


class Td3Learner(TorchLearner):
    """Gives the critics' loss. The actor has no gradient in it, and takes its own step when that is due."""

    def build(self) -> None:
        super().build()
        self.module.foreach_module(lambda _, module: module.make_target_networks())

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> torch.Tensor:
        future = config.gamma ** batch["n_step"] * ~batch["terminateds"] * fwd_out["q_target_next"]
        errors = fwd_out["qf_preds"] - (batch["rewards"] + future)
        td_error = errors.detach().abs().mean(dim=0)
        self.metrics.log_value((module_id, "td_error"), td_error, reduce="item_series")
        summary = {"qf_mean": fwd_out["qf_preds"].detach().mean(), "td_error_mean": td_error.mean()}
        self.metrics.log_dict(summary, key=module_id, window=1)
        return (batch["weights"] * errors**2).mean(dim=1).sum()

    def compute_actor_loss(self, module: Td3Module, batch: dict[str, Any]) -> torch.Tensor:
        return -module.value_of_policy(batch).mean()


class Td3AlgorithmConfig(AlgorithmConfig):
    def get_default_rl_module_spec(self) -> Any:
        return RLModuleSpec(Td3Module, catalog_class=Catalog)

    def get_default_learner_class(self) -> type:
        return Td3Learner


class Td3(OffPolicy):
    """Twin delayed DDPG: twin critics, a delayed actor and a smoothed target."""

    class Settings(Td3Config):
        """Their defaults are in conf/agent/td3.yaml."""

    DEFAULTS = "td3"
    TORCH_UPDATES = TorchTd3
    COMPILED_UPDATES = CompiledTd3
    METRICS = ("critic_loss", "actor_loss", "q_mean", "td_error", "grad_norm")
    ACTION_KINDS = ("continuous",)
    NEEDS_BOUNDS = True

    settings: Td3Config

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        smoothing = {"target_noise": settings.target_noise, "target_noise_clip": settings.target_noise_clip}
        super().__init__(setup, with_networks(Td3AlgorithmConfig(), Catalog, settings, **smoothing))
        networks = {"critics": self.module.critics, "actor": self.module.actor}
        self.optimizers = {
            name: Adam(net.parameters(), settings.grad_clip, settings.adam_eps)
            for name, net in networks.items()
        }
        self.made()

    def noisy_actions(self, observations: Observation, step: int) -> np.ndarray:
        actions = self.exploit_in_play(observations)
        noise = self.noise.normal(actions.shape)
        return np.clip(actions + value_at(self.settings.exploration_noise, step) * noise, -1, 1)

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        return outputs.copy()

    def greedy(self, inputs: Inputs) -> torch.Tensor:
        return self.module._forward_inference({"obs": inputs})["actions"]
