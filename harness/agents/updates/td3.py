"""TD3's actor and its update, with and without the actor's step."""

from typing import Any

import numpy as np
import torch

from harness.agents.updates.base import Compiled, Result
from harness.agents.updates.descent import move_targets
from harness.agents.updates.graph import Graph, Node, Seen


class CompiledTd3(Compiled):
    def actor(self) -> list[torch.nn.Module]:
        return [self.module.actor]

    def build_outputs(self, graph: Graph, seen: Seen) -> np.ndarray:
        return _actions(graph, self.module.actor, seen).values

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        moves_actor = (self.descents["critics"].optimizer.updates + 1) % self.settings.policy_delay == 0
        stepping = ["critics", "actor"] if moves_actor else ["critics"]
        return self.update(batch | {"noise": torch.randn(batch["actions"].shape)}, lr, stepping, moves_actor)

    def build_update(self, graph: Graph, *variant: Any) -> None:
        module, settings, descent = self.module, self.settings, self.descents["critics"]
        now, later = self.seen(graph, "obs"), self.seen(graph, "new_obs")
        smoothed, noise = (
            _actions(graph, module.target_actor, later),
            graph.given("noise", *self.actions.shape),
        )
        smoothing = float(settings.target_noise), float(settings.target_noise_clip)
        graph.add("td3_smooth", smoothed.values, noise, noise.size, *smoothing)
        next_values = [_value(graph, critic, later, smoothed) for critic in module.target_critics]
        taken = Node(graph.given("actions", *self.actions.shape))
        slopes = graph.slopes_like(*(_value(graph, critic, now, taken) for critic in module.critics))
        graph.add(
            "td3_loss",
            *self.transitions(graph),
            *(each.values for each in (*slopes, *next_values)),
            *slopes.values(),
            *graph.reported("critic_loss", "q_mean", "td_error"),
        )
        graph.learn(slopes, descent.gradient)
        descent.step(graph)
        graph.outputs["grad_norm"] = descent.norm
        if variant[0]:
            self._build_actors_step(graph, now)

    def _build_actors_step(self, graph: Graph, now: Seen) -> None:
        actions, descent = _actions(graph, self.module.actor, now), self.descents["actor"]
        slopes = graph.slopes_like(value := _value(graph, self.module.critics[0], now, actions))
        graph.add("td3_actor_loss", value.values, graph.rows, slopes[value], *graph.reported("actor_loss"))
        graph.learn({actions: graph.slope_at(actions, slopes)}, descent.gradient)
        descent.step(graph)
        move_targets(graph, self.module, self.settings.tau)


def _actions(graph: Graph, actor: Any, seen: Seen) -> Node:
    return graph.chain(actor.head, graph.encode(actor.encoder, seen), then="squash")


def _value(graph: Graph, critic: Any, seen: Seen, actions: Node) -> Node:
    return graph.chain(critic.head, graph.encode(critic.encoder, seen, actions))
