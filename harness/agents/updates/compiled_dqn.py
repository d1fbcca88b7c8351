"""DQN's update, laid out by hand."""

from typing import Any

import numpy as np
import torch

from harness.agents.updates.base import Result
from harness.agents.updates.compiled import CompiledUpdates
from harness.agents.updates.graph import Graph, Node, ObservationNodes


class CompiledDqn(CompiledUpdates):
    def actor(self) -> list[torch.nn.Module]:
        return [self.module.encoder, self.module.af]

    def build_outputs(self, graph: Graph, observation: ObservationNodes) -> np.ndarray:
        """Adds only the advantages, which differ from the Q-values by one number in each row."""
        return graph.chain(self.module.af, graph.encode(self.module.encoder, observation)).values

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        return self.update(batch, lr, ["q"])

    def build_update(self, graph: Graph, *_: Any) -> None:
        step = self.optimizer_steps["q"]
        next_observation = self.observation(graph, "new_obs")
        targets = self._heads(graph, next_observation, "_target_")
        # The values that choose the next action.
        ranking = self.build_outputs(graph, next_observation) if self.settings.double else targets[0].values
        if self.has_masks:
            unmasked = ranking
            ranking = graph.empty(*unmasked.shape)
            graph.copy(unmasked, ranking)
            graph.forbid(ranking, "new_action_mask")
        heads = self._heads(graph, self.observation(graph, "obs"))
        gradients = graph.empty_gradients(*heads)
        graph.add(
            "dqn_loss",
            *self.transitions(graph),
            *_struct_heads([each.values for each in heads]),
            *_struct_heads([each.values for each in targets]),
            *_struct_heads([gradients[each] for each in heads]),
            ranking,
            graph.input("actions", dtype=np.int64),
            ranking.shape[1],
            *graph.metrics("loss", "q_mean", "q_max", "td_error"),
        )
        graph.backward(gradients, step.gradient)
        step.add_to(graph)
        graph.outputs["grad_norm"] = step.norm

    def _heads(self, graph: Graph, observation: ObservationNodes, prefix: str = "") -> list[Node]:
        """Returns the advantages, and then the value if the network is dueling."""
        encoded = graph.encode(getattr(self.module, f"{prefix}encoder"), observation)
        names = ("af", "vf") if self.settings.dueling else ("af",)
        return [graph.chain(getattr(self.module, prefix + name), encoded) for name in names]


def _struct_heads(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the two fields of a `struct heads`. Without dueling, its value is a null pointer."""
    return arrays[0], arrays[1] if len(arrays) > 1 else None
