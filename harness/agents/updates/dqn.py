"""DQN's Q-values and update."""

from typing import Any

import numpy as np
import torch

from harness.agents.updates.base import Compiled, Result
from harness.agents.updates.graph import Graph, Node, Seen


class CompiledDqn(Compiled):
    def actor(self) -> list[torch.nn.Module]:
        return [self.module.encoder, self.module.af]

    def build_outputs(self, graph: Graph, seen: Seen) -> np.ndarray:
        """The advantages, which are in the same order as the Q-values."""
        return graph.chain(self.module.af, graph.encode(self.module.encoder, seen)).values

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        return self.update(batch, lr, ["q"])

    def build_update(self, graph: Graph, *_: Any) -> None:
        descent, later = self.descents["q"], self.seen(graph, "new_obs")
        targets = self._heads(graph, later, "_target_")
        ranks = self.build_outputs(graph, later) if self.settings.double else targets[0].values
        if self.has_masks:
            graph.copy(ranks, ranks := graph.empty(*ranks.shape))
            graph.forbid(ranks, "new_action_mask")
        slopes = graph.slopes_like(*self._heads(graph, self.seen(graph, "obs")))
        heads = [[each.values for each in slopes], [each.values for each in targets], slopes.values()]
        graph.add(
            "dqn_loss",
            *self.transitions(graph),
            *(array for arrays in heads for array in [*arrays, None][:2]),
            ranks,
            graph.given("actions", dtype=np.int64),
            ranks.shape[1],
            *graph.reported("loss", "q_mean", "q_max", "td_error"),
        )
        graph.learn(slopes, descent.gradient)
        descent.step(graph)
        graph.outputs["grad_norm"] = descent.norm

    def _heads(self, graph: Graph, seen: Seen, prefix: str = "") -> list[Node]:
        encoded = graph.encode(getattr(self.module, f"{prefix}encoder"), seen)
        names = ("af", "vf") if self.settings.dueling else ("af",)
        return [graph.chain(getattr(self.module, prefix + name), encoded) for name in names]
