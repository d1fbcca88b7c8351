"""TD3's actions and its two updates."""

from typing import Any

import numpy as np
import torch

from harness.agents.adam import Adam
from harness.agents.direct.chain import Chain
from harness.agents.direct.losses import bootstrap
from harness.config.agents import Td3Config


class DirectTd3:
    def __init__(self, module: Any, optimizers: dict[str, Adam], settings: Td3Config) -> None:
        self._actor, self._target_actor = (
            Chain(module.actor, optimizer=optimizers["actor"]),
            Chain(module.target_actor),
        )
        self._critics = [Chain(critic, optimizer=optimizers["critics"]) for critic in module.critics]
        self._target_critics = [Chain(critic) for critic in module.target_critics]
        self._module, self._optimizers, self._settings = module, optimizers, settings

    def actions(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._actor(inputs).tanh_()

    def fit_critics(self, batch: dict[str, Any], lr: float) -> tuple[dict[str, float], np.ndarray]:
        """Also returns the TD errors."""
        next_actions = self._module.smooth(self._target_actor(batch["new_obs"]).tanh_())
        later = torch.cat([batch["new_obs"], next_actions], dim=1)
        next_values = torch.minimum(*(critic(later) for critic in self._target_critics)).numpy()[:, 0]
        targets, weights = bootstrap(batch, self._settings.gamma, next_values), batch["weights"].numpy()
        now, found = torch.cat([batch["obs"], batch["actions"]], dim=1), []
        for critic in self._critics:
            trace = critic.trace(now)
            found.append(trace[-1].numpy()[:, 0])
            slopes = 2 * weights * (found[-1] - targets) / len(targets)
            critic.learn(trace, torch.from_numpy(slopes[:, None]).clone())
        values = np.stack(found)
        errors = np.abs(values - targets)
        return {
            "grad_norm": self._optimizers["critics"].descend(lr),
            "critic_loss": float((weights * errors**2).sum()) / len(targets),
            "q_mean": float(values.mean()),
            "td_error": float(errors.mean()),
        }, errors.mean(axis=0)

    def fit_actor(self, batch: dict[str, Any], lr: float) -> float:
        """Returns the loss."""
        chosen = self._actor.trace(batch["obs"])
        actions = chosen[-1].tanh()
        valued = self._critics[0].trace(torch.cat([batch["obs"], actions], dim=1))
        slopes = self._critics[0].through(valued, torch.full_like(valued[-1], -1 / len(actions)))
        self._actor.learn(chosen, slopes[:, -actions.shape[1] :] * (1 - actions * actions))
        self._optimizers["actor"].descend(lr)
        return -valued[-1].mean().item()
