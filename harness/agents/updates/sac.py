"""SAC's update, in torch."""

from typing import Any

from harness.agents.updates import imitation
from harness.agents.updates.base import Result, TorchUpdates


class TorchSac(TorchUpdates):
    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        loss = self.agent.loss
        optimizer = self.agent.optimizers["all"]
        frozen = [each for each in optimizer.parameters if not each.requires_grad]
        outputs = self.agent.module._forward_train(batch)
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
        loss.move_targets(self.agent.settings.tau)
        metrics |= loss.numbers(critic_loss="qf_loss", actor_loss="policy_loss", alpha="alpha_value")
        metrics |= loss.numbers(q_mean="qf_mean", td_error="td_error_mean", entropy="logps")
        metrics["grad_norm"] = grad_norm
        metrics["entropy"] = -metrics.get("entropy", 0.0)  # RLlib logs the mean log probability.
        return metrics, self.td_errors()
