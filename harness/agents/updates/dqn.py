"""DQN's update, in torch."""

from typing import Any

import numpy as np
import torch

from harness.agents.distributions import masked
from harness.agents.updates.base import Result, TorchUpdates
from harness.rl.features import Inputs


class TorchDqn(TorchUpdates):
    def outputs(self, inputs: Inputs, *, exploring: bool) -> np.ndarray:
        """Returns the Q-values."""
        with self.agent.acting():
            return self.agent.module.compute_q_values({"obs": inputs})["qf_preds"].numpy(force=True)

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        module = self.agent.module
        next_inputs = {"obs": batch["new_obs"]}
        with torch.no_grad():
            outputs = {"qf_target_next_preds": module.forward_target(next_inputs)["qf_preds"]}
            ranking = "qf_target_next_preds"  # the Q-values that choose the next action
            if self.agent.settings.double:
                ranking = "qf_next_preds"
                outputs[ranking] = module.compute_q_values(next_inputs)["qf_preds"]
            outputs[ranking] = masked(outputs[ranking], batch.get("new_action_mask"))
        outputs["qf_preds"] = module.compute_q_values({"obs": batch["obs"]})["qf_preds"]
        loss = self.agent.loss(batch, outputs)
        grad_norm = self.agent.optimizers["q"].minimize(loss, lr)
        metrics = {"grad_norm": grad_norm, "loss": loss.item()}
        metrics |= self.agent.loss.numbers(q_mean="qf_mean", q_max="qf_max", td_error="td_error_mean")
        return metrics, self.td_errors()
