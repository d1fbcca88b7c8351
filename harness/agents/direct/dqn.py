"""DQN's Q-values and update."""

from typing import Any

import numpy as np
import torch

from harness.agents.adam import Adam
from harness.agents.direct.chain import Chain
from harness.agents.direct.losses import bootstrap, huber
from harness.config.agents import DqnConfig


class QNetwork:
    def __init__(self, encoder: Any, advantages: Any, value: Any, optimizer: Adam | None = None) -> None:
        """A dueling network has a `value` head."""
        self._trunk = Chain(encoder, *([] if value else [advantages]), optimizer=optimizer)
        self._heads = [Chain(head, optimizer=optimizer) for head in (advantages, value)] if value else []

    def ranks(self, inputs: torch.Tensor) -> np.ndarray:
        """Numbers in the same order as the Q-values."""
        return (self._heads[0](self._trunk(inputs)) if self._heads else self._trunk(inputs)).numpy()

    def values(self, inputs: torch.Tensor) -> np.ndarray:
        self._trace = self._trunk.trace(inputs)
        if not self._heads:
            return self._trace[-1].numpy()
        self._head_traces = [head.trace(self._trace[-1]) for head in self._heads]
        advantages, value = (trace[-1].numpy() for trace in self._head_traces)
        return advantages - advantages.mean(axis=1, keepdims=True) + value

    def learn(self, slopes: np.ndarray) -> None:
        """From the gradient of the last `values`."""
        if not self._heads:
            self._trunk.learn(self._trace, torch.from_numpy(slopes).clone())
            return
        total = slopes.sum(axis=1, keepdims=True)
        each = zip(self._heads, self._head_traces, (slopes - total / slopes.shape[1], total), strict=True)
        first, second = (head.to_input(head.learn(t, torch.from_numpy(s).clone())) for head, t, s in each)
        self._trunk.learn(self._trace, first.add_(second))


class DirectDqn:
    def __init__(self, module: Any, optimizer: Adam, settings: DqnConfig) -> None:
        value, target_value = (module.vf, module._target_vf) if settings.dueling else (None, None)
        self.online = QNetwork(module.encoder, module.af, value, optimizer)
        self._target = QNetwork(module._target_encoder, module._target_af, target_value)
        self._optimizer, self._settings = optimizer, settings

    def fit(self, batch: dict[str, Any], lr: float) -> tuple[dict[str, float], np.ndarray]:
        """Also returns the TD errors."""
        actions, next_values = batch["actions"].numpy(), self._target.values(batch["new_obs"])
        rows = np.arange(len(actions))
        best = (self.online.ranks(batch["new_obs"]) if self._settings.double else next_values).argmax(axis=1)
        values = self.online.values(batch["obs"])
        taken = values[rows, actions]
        errors = taken - bootstrap(batch, self._settings.gamma, next_values[rows, best])
        slopes = np.zeros(values.shape, np.float32)
        loss, slopes[rows, actions] = huber(errors, batch["weights"].numpy())
        self.online.learn(slopes)
        errors = np.abs(errors)
        return {
            "grad_norm": self._optimizer.descend(lr),
            "loss": loss,
            "q_mean": float(taken.sum()) / len(rows),
            "q_max": float(taken.max()),
            "td_error": float(errors.sum()) / len(rows),
        }, errors
