"""DQN's update, in torch."""

from typing import Any

import torch

from harness.agents.distributions import masked
from harness.agents.updates.base import Learning, Result, TorchUpdates
from harness.rl.features import Inputs


class TorchDqn(TorchUpdates):
    @staticmethod
    def actor_outputs(module: Any, inputs: Inputs) -> torch.Tensor:
        """Returns the Q-values."""
        return module.compute_q_values({"obs": inputs})["qf_preds"]

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        return self.learn(update, batch, lr)


def update(parts: Learning, batch: dict[str, Any], lr: float) -> Any:
    module = parts.module
    next_inputs = {"obs": batch["new_obs"]}
    with torch.no_grad():
        target = module.forward_target(next_inputs)
        outputs = {"qf_target_next_preds": target["qf_preds"]}
        ranking = "qf_target_next_preds"  # the Q-values that choose the next action
        if parts.settings.double:
            ranking = "qf_next_preds"
            outputs[ranking] = module.compute_q_values(next_inputs)["qf_preds"]
        outputs[ranking] = masked(outputs[ranking], batch.get("new_action_mask"))
    online = module.compute_q_values({"obs": batch["obs"]})
    outputs["qf_preds"] = online["qf_preds"]
    if parts.settings.quantiles:
        outputs |= {"quantiles": online["quantiles"], "next_quantiles": target["quantiles"]}
    loss = parts.loss(batch, outputs)
    grad_norm = parts.optimizers["q"].minimize(loss, lr)
    metrics = {"grad_norm": grad_norm, "loss": loss.item()}
    metrics |= parts.loss.numbers(q_mean="qf_mean", q_max="qf_max", td_error="td_error_mean")
    return parts.conclude(metrics)
