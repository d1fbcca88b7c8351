"""TD3's update, in torch. The actor and the targets move only in some updates."""

from typing import Any

import torch

from harness.agents.updates import imitation
from harness.agents.updates.base import Learning, Result, TorchUpdates
from harness.rl.features import Inputs


class TorchTd3(TorchUpdates):
    @staticmethod
    def actor_outputs(module: Any, inputs: Inputs) -> torch.Tensor:
        """Returns the actions."""
        return module._forward_inference({"obs": inputs})["actions"]

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        number = self.agent.optimizers["critics"].updates + 1
        return self.learn(update, batch, lr, number % self.agent.settings.policy_delay == 0)


def update(parts: Learning, batch: dict[str, Any], lr: float, moves_actor: bool) -> Any:
    module = parts.module
    critic_loss = parts.loss(batch, module._forward_train(batch))
    grad_norm = parts.optimizers["critics"].minimize(critic_loss, lr)
    metrics = {"grad_norm": grad_norm, "critic_loss": critic_loss.item()}
    metrics |= parts.loss.numbers(q_mean="qf_mean", td_error="td_error_mean")
    if moves_actor:
        actor_loss = parts.loss.learner.compute_actor_loss(module, batch)
        metrics["actor_loss"] = actor_loss.item()
        if imitation.COLUMN in batch:
            with torch.no_grad():
                values = module.value_of_policy(batch)
            term = imitation.loss(batch, module._forward(batch)["actions"], values)
            metrics[imitation.METRIC] = term.item()
            actor_loss = actor_loss + term
        parts.optimizers["actor"].minimize(actor_loss, lr)
        parts.loss.move_targets(parts.settings.tau)
    return parts.conclude(metrics)
