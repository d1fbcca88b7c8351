"""SAC's actor and update."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harness.agents.updates.base import Compiled, Result
from harness.agents.updates.descent import move_targets
from harness.agents.updates.graph import Graph, Node, Seen, own_numbers

if TYPE_CHECKING:
    from harness.agents.base import BuiltIn


class CompiledSac(Compiled):
    def __init__(self, agent: "BuiltIn", log_alpha: torch.Tensor, target_entropy: float) -> None:
        super().__init__(agent)
        self._log_alpha, self._target_entropy = log_alpha, target_entropy

    def actor(self) -> list[torch.nn.Module]:
        return [self.module.pi_encoder, self.module.pi]

    def build_outputs(self, graph: Graph, seen: Seen) -> np.ndarray:
        return self._logits(graph, seen).values

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        noises = {name: torch.randn(batch["actions"].shape) for name in ("noise", "next_noise")}
        return self.update(batch | noises, lr, ["all"])

    def build_update(self, graph: Graph, *_: Any) -> None:
        descent, now, later = self.descents["all"], self.seen(graph, "obs"), self.seen(graph, "new_obs")
        next_draw = self._draw(graph, self._logits(graph, later), "next_noise")
        next_values = self._critics(graph, later, Node(next_draw[-2]), "target_")
        draw = self._draw(graph, logits := self._logits(graph, now), "noise")
        chosen = graph.slopes_like(*self._critics(graph, now, actions := Node(draw[-2])))
        taken = graph.slopes_like(
            *self._critics(graph, now, Node(graph.given("actions", *self.actions.shape)))
        )
        graph.add(
            "sac_loss",
            *self.transitions(graph),
            *(each.values for each in (*taken, *chosen, *next_values)),
            *taken.values(),
            *chosen.values(),
            draw[-1],
            next_draw[-1],
            own_numbers(self._log_alpha),
            float(self._target_entropy),
            descent.gradient(self._log_alpha),
            *graph.reported("critic_loss", "actor_loss", "q_mean", "td_error", "entropy", "alpha"),
        )
        graph.learn(taken, descent.gradient)
        action_slopes, slopes = graph.slope_at(actions, chosen), graph.slopes_like(logits)
        graph.add("sac_draw_back", *draw, action_slopes, graph.outputs["alpha"], slopes[logits])
        graph.learn(slopes, descent.gradient)
        descent.step(graph)
        move_targets(graph, self.module, self.settings.tau)
        graph.outputs["grad_norm"] = descent.norm

    def _logits(self, graph: Graph, seen: Seen) -> Node:
        return graph.chain(self.module.pi, graph.encode(self.module.pi_encoder, seen))

    def _draw(self, graph: Graph, logits: Node, noise: str) -> tuple[Any, ...]:
        """Returns its `struct squashed`, which ends with the actions and their log chances."""
        rows, (size,) = graph.rows, self.actions.shape
        draw = logits.values, graph.given(noise, size), rows, size, graph.empty(rows, size), graph.empty(rows)
        graph.add("sac_draw", *draw)
        return draw

    def _critics(self, graph: Graph, seen: Seen, actions: Node, prefix: str = "") -> list[Node]:
        names = f"{prefix}qf", f"{prefix}qf_twin"
        encoded = (graph.encode(getattr(self.module, f"{name}_encoder"), seen, actions) for name in names)
        return [
            graph.chain(getattr(self.module, name), each) for name, each in zip(names, encoded, strict=True)
        ]
