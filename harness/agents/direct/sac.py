"""SAC's update. Its networks are worked out directly, and its distribution and loss are RLlib's."""

from typing import Any

import torch

from harness.agents.adam import Adam
from harness.agents.direct.chain import Chain
from harness.agents.learners import Loss


class DirectSac:
    def __init__(self, loss: Loss, log_alpha: torch.Tensor, optimizer: Adam) -> None:
        module, names = loss.module, ("qf", "qf_twin")
        self.actor = Chain(module.pi_encoder, module.pi, optimizer=optimizer)
        self._critics = [Chain(*_critic(module, name), optimizer=optimizer) for name in names]
        self._targets = [Chain(*_critic(module, f"target_{name}")) for name in names]
        self._distribution = module.get_train_action_dist_cls().from_logits
        self._loss, self._log_alpha, self._optimizer = loss, log_alpha, optimizer

    def fit(self, batch: dict[str, Any], lr: float) -> float:
        """Returns the gradient's norm."""
        chosen = self.actor.trace(batch["obs"])
        logits = chosen[-1].detach().requires_grad_()
        actions, chances = self._distribution(logits).rsample_and_logp()
        next_actions, next_chances = self._distribution(self.actor(batch["new_obs"])).sample_and_logp()
        later = torch.cat([batch["new_obs"], next_actions], dim=1)
        outputs = {
            "logp_resampled": chances,
            "logp_next_resampled": next_chances,
            "q_target_next": torch.minimum(*(target(later) for target in self._targets))[:, 0],
            "q_curr": self._lower_value(batch["obs"], actions),
        }
        taken = torch.cat([batch["obs"], batch["actions"]], dim=1)
        traces = [critic.trace(taken) for critic in self._critics]
        values = [trace[-1].detach().requires_grad_() for trace in traces]
        loss = self._loss(batch, outputs | {"qf_preds": values[0][:, 0], "qf_twin_preds": values[1][:, 0]})
        *slopes, alpha_slope = torch.autograd.grad(loss, [*values, logits, self._log_alpha])
        for chain, trace, slope in zip([*self._critics, self.actor], [*traces, chosen], slopes, strict=True):
            chain.learn(trace, slope)
        self._optimizer.gradient_of(self._log_alpha).copy_(alpha_slope)
        return self._optimizer.descend(lr)

    def _lower_value(self, observations: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """The lower critic's values, which pass their gradient on to the actions and to no weight."""
        inputs = torch.cat([observations, actions.detach()], dim=1)
        traces = [critic.trace(inputs) for critic in self._critics]
        first_is_lower = traces[0][-1] <= traces[1][-1]
        first, second = (
            critic.through(trace, is_lower.float())
            for critic, trace, is_lower in zip(
                self._critics, traces, (first_is_lower, ~first_is_lower), strict=True
            )
        )
        change = (actions - actions.detach()) * (first + second)[:, observations.shape[1] :]
        return torch.minimum(traces[0][-1], traces[1][-1])[:, 0] + change.sum(dim=1)


def _critic(module: Any, name: str) -> tuple[Any, Any]:
    return getattr(module, f"{name}_encoder"), getattr(module, name)
