"""SAC's update, in torch."""

from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID

from harness.agents.distributions import OwnDistribution
from harness.agents.updates import imitation
from harness.agents.updates.base import AgentParts, Learning, Result, TorchUpdates
from harness.rl.features import Inputs


class TorchSac(TorchUpdates):
    def __init__(self, agent: AgentParts) -> None:
        super().__init__(agent)
        # RLlib makes this when it is first read, and the update would then be traced once more.
        agent.loss.learner.target_entropy[DEFAULT_MODULE_ID]

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        return self.learn(update, batch, lr)


def draw(module: Any, inputs: Inputs, own: OwnDistribution) -> torch.Tensor:
    """Returns actions from the module's own distribution."""
    return own.draw(module._forward_exploration({"obs": inputs})["action_dist_inputs"])


def update(parts: Learning, batch: dict[str, Any], lr: float) -> Any:
    loss = parts.loss
    optimizer = parts.optimizers["all"]
    frozen = [each for each in optimizer.parameters if not each.requires_grad]
    outputs = parts.module._forward_train(batch)
    for parameter in frozen:  # RLlib's pass ends by thawing the critics.
        parameter.requires_grad_(False)
    total = loss(batch, outputs)
    metrics = {}
    if imitation.COLUMN in batch:  # It pulls the mean alone, so the temperature still sets the deviation.
        means, _ = outputs["action_dist_inputs"].chunk(2, dim=1)
        term = imitation.loss(batch, means.tanh(), outputs["q_curr"])
        metrics[imitation.METRIC] = term.item()
        total = total + term
    grad_norm = optimizer.minimize(total, lr)
    loss.move_targets(parts.settings.tau)
    metrics |= loss.numbers(critic_loss="qf_loss", actor_loss="policy_loss", alpha="alpha_value")
    metrics |= loss.numbers(q_mean="qf_mean", td_error="td_error_mean", entropy="logps")
    metrics["grad_norm"] = grad_norm
    metrics["entropy"] = -metrics.get("entropy", 0.0)  # RLlib logs the mean log probability.
    return parts.conclude(metrics)
