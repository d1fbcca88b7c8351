"""DQN's distributional head: quantiles of the return, after QR-DQN (Dabney et al. 2018)."""

from typing import Any

import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from torch import Tensor

from harness.agents.encoders import AnyObservation


class QuantileCatalog(AnyObservation, DQNCatalog):
    """Builds heads with `quantiles` outputs in place of each one."""

    def _get_head_config(self, output_layer_dim: int) -> Any:
        return super()._get_head_config(output_layer_dim * self._model_config_dict["quantiles"])


class QuantileModule(DefaultDQNTorchRLModule):
    """Gives `quantiles`, of the shape (rows, actions, quantiles). An action's Q-value is their mean."""

    def _qf_forward_helper(self, batch: dict[str, Any], encoder: Any, head: Any) -> dict[str, Tensor]:
        encoded = encoder(batch)[ENCODER_OUT]
        count = self.model_config["quantiles"]
        if self.uses_dueling:
            advantages = head["af"](encoded).unflatten(1, (-1, count))
            quantiles = advantages + (head["vf"](encoded) - advantages.mean(dim=1))[:, None]
        else:
            quantiles = head(encoded).unflatten(1, (-1, count))
        return {"quantiles": quantiles, "qf_preds": quantiles.mean(dim=2)}


class QuantileLearner(DQNTorchLearner):
    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> Tensor:
        ranking = fwd_out["qf_next_preds" if config.double_q else "qf_target_next_preds"]
        later = _of_actions(fwd_out["next_quantiles"], ranking.argmax(dim=1))
        discounts = config.gamma ** batch["n_step"] * ~batch["terminateds"]
        goals = batch["rewards"][:, None] + discounts[:, None] * later
        quantiles = _of_actions(fwd_out["quantiles"], batch["actions"])

        q_values = quantiles.detach().mean(dim=1)
        td_error = (goals.mean(dim=1) - q_values).abs()
        self.metrics.log_value((module_id, "td_error"), td_error, reduce="item_series")
        summary = {"qf_mean": q_values.mean(), "qf_max": q_values.max(), "td_error_mean": td_error.mean()}
        self.metrics.log_dict(summary, key=module_id, window=1)
        return (batch["weights"] * quantile_losses(quantiles, goals)).mean()


class QuantileConfig(DQNConfig):
    def get_default_rl_module_spec(self) -> Any:
        return RLModuleSpec(QuantileModule, catalog_class=QuantileCatalog)

    def get_default_learner_class(self) -> type:
        return QuantileLearner


def quantile_losses(quantiles: Tensor, goals: Tensor) -> Tensor:
    """Returns each row's loss: a squared error for the quantiles' mean, and a pinball loss for their spread.

    QR-DQN's one loss gives a wrong mean, by which the agent would act. It misses rare rewards, and its Huber
    term weighs errors below 1 otherwise than larger ones.
    """
    means = quantiles.mean(dim=1, keepdim=True)
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    around_a_fixed_mean = quantiles - means + means.detach()
    errors = goals[:, None, :] - around_a_fixed_mean[:, :, None]
    pinball = errors * torch.where(errors < 0, levels - 1, levels)
    size = errors.detach().abs().mean()  # With this factor, both terms grow alike with the rewards.
    return (goals.mean(dim=1) - means[:, 0]).square() / 2 + size * pinball.mean(dim=(1, 2))


def _of_actions(quantiles: Tensor, actions: Tensor) -> Tensor:
    places = actions.long()[:, None, None].expand(-1, 1, quantiles.shape[2])
    return quantiles.gather(1, places)[:, 0]
