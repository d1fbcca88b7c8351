"""TD3's update, in torch. The actor and the targets move only in some updates."""

from typing import Any

import torch

from harness.agents.updates import imitation
from harness.agents.updates.base import Result, TorchUpdates


class TorchTd3(TorchUpdates):
    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        agent = self.agent
        critic_loss = agent.loss(batch, agent.module._forward_train(batch))
        grad_norm = agent.optimizers["critics"].minimize(critic_loss, lr)
        metrics = {"grad_norm": grad_norm, "critic_loss": critic_loss.item()}
        metrics |= agent.loss.numbers(q_mean="qf_mean", td_error="td_error_mean")
        td_errors = self.td_errors()
        if agent.optimizers["critics"].updates % agent.settings.policy_delay == 0:
            actor_loss = agent.loss.learner.compute_actor_loss(agent.module, batch)
            metrics["actor_loss"] = actor_loss.item()
            if imitation.COLUMN in batch:
                with torch.no_grad():
                    values = agent.module.value_of_policy(batch)
                term = imitation.loss(batch, agent.module._forward(batch)["actions"], values)
                metrics[imitation.METRIC] = term.item()
                actor_loss = actor_loss + term
            agent.optimizers["actor"].minimize(actor_loss, lr)
            agent.loss.move_targets(agent.settings.tau)
        return metrics, td_errors
