"""TD3's update, laid out by hand. The actor and the targets move only in some updates."""

from typing import Any

import numpy as np
import torch

from harness.agents.updates import imitation
from harness.agents.updates.base import Result
from harness.agents.updates.compiled import CompiledUpdates
from harness.agents.updates.graph import Graph, Node, ObservationNodes
from harness.agents.updates.optimizer_step import move_targets


class CompiledTd3(CompiledUpdates):
    def actor(self) -> list[torch.nn.Module]:
        return [self.module.actor]

    def build_outputs(self, graph: Graph, observation: ObservationNodes) -> np.ndarray:
        return _actions(graph, self.module.actor, observation).values

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        number = self.optimizer_steps["critics"].optimizer.updates + 1
        moves_actor = number % self.settings.policy_delay == 0
        optimizers = ["critics", "actor"] if moves_actor else ["critics"]
        noise = self.noise("noise", batch["actions"].shape)
        return self.update(batch | {"noise": noise}, lr, optimizers, moves_actor, imitation.COLUMN in batch)

    def build_update(self, graph: Graph, *variant: Any) -> None:
        moves_actor, imitates = variant
        observation = self.observation(graph, "obs")
        self._build_critics_step(graph, observation, self.observation(graph, "new_obs"))
        if moves_actor:
            self._build_actors_step(graph, observation, imitates)
            move_targets(graph, self.module, self.settings.tau)

    def _build_critics_step(
        self, graph: Graph, observation: ObservationNodes, next_observation: ObservationNodes
    ) -> None:
        module = self.module
        step = self.optimizer_steps["critics"]
        next_actions = _actions(graph, module.target_actor, next_observation)
        noise = graph.input("noise", *self.actions.shape)
        deviation = float(self.settings.target_noise)
        clip = float(self.settings.target_noise_clip)
        graph.add("td3_smooth", next_actions.values, noise, noise.size, deviation, clip)
        next_values = [_value(graph, each, next_observation, next_actions) for each in module.target_critics]

        actions = Node(graph.input("actions", *self.actions.shape))
        values = [_value(graph, each, observation, actions) for each in module.critics]
        gradients = graph.empty_gradients(*values)
        graph.add(
            "td3_loss",
            *self.transitions(graph),
            *(each.values for each in (*values, *next_values)),
            *gradients.values(),
            *graph.metrics("critic_loss", "q_mean", "td_error"),
        )
        graph.backward(gradients, step.gradient)
        step.add_to(graph)
        graph.outputs["grad_norm"] = step.norm

    def _build_actors_step(self, graph: Graph, observation: ObservationNodes, imitates: bool) -> None:
        step = self.optimizer_steps["actor"]
        actions = _actions(graph, self.module.actor, observation)
        value = _value(graph, self.module.critics[0], observation, actions)
        gradients = graph.empty_gradients(value)
        graph.add("td3_actor_loss", value.values, graph.rows, gradients[value], *graph.metrics("actor_loss"))
        action_gradient = graph.gradient_at(actions, gradients)
        if imitates:
            taken = Node(graph.input("actions", *self.actions.shape))
            imitation.add_gradient(graph, actions, taken, [value], action_gradient, needs_tanh=False)
        graph.backward({actions: action_gradient}, step.gradient)
        step.add_to(graph)


def _actions(graph: Graph, actor: Any, observation: ObservationNodes) -> Node:
    return graph.chain(actor.head, graph.encode(actor.encoder, observation), then="tanh")


def _value(graph: Graph, critic: Any, observation: ObservationNodes, actions: Node) -> Node:
    return graph.chain(critic.head, graph.encode(critic.encoder, observation, actions))
