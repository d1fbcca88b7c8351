"""SAC's update, laid out by hand."""

from typing import Any, NamedTuple

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID

from harness.agents.updates import imitation
from harness.agents.updates.base import AgentParts, Result
from harness.agents.updates.compiled import CompiledUpdates
from harness.agents.updates.graph import Graph, Node, ObservationNodes, own_numbers
from harness.agents.updates.optimizer_step import move_targets


class Draw(NamedTuple):
    """The fields of a `struct tanh_gaussian`."""

    logits: np.ndarray
    noise: np.ndarray
    rows: int
    size: int
    actions: np.ndarray
    log_probs: np.ndarray


class CompiledSac(CompiledUpdates):
    def __init__(self, agent: AgentParts) -> None:
        super().__init__(agent)
        learner = agent.loss.learner
        self._log_alpha = learner.curr_log_alpha[DEFAULT_MODULE_ID]
        self._target_entropy = learner.target_entropy[DEFAULT_MODULE_ID].item()

    def actor(self) -> list[torch.nn.Module]:
        return [self.module.pi_encoder, self.module.pi]

    def build_outputs(self, graph: Graph, observation: ObservationNodes) -> np.ndarray:
        return self._logits(graph, observation).values

    def fit(self, batch: dict[str, Any], lr: float) -> Result:
        noises = {name: self.noise(name, batch["actions"].shape) for name in ("noise", "next_noise")}
        return self.update(batch | noises, lr, ["all"], imitation.COLUMN in batch)

    def build_update(self, graph: Graph, *variant: Any) -> None:
        (imitates,) = variant
        step = self.optimizer_steps["all"]
        observation = self.observation(graph, "obs")
        next_observation = self.observation(graph, "new_obs")

        next_draw = self._draw(graph, self._logits(graph, next_observation), "next_noise")
        next_values = self._critics(graph, next_observation, Node(next_draw.actions), "target_")

        # The actor learns from the values of the actions that it draws now.
        logits = self._logits(graph, observation)
        draw = self._draw(graph, logits, "noise")
        drawn_actions = Node(draw.actions)
        drawn_values = self._critics(graph, observation, drawn_actions)
        drawn_gradients = graph.empty_gradients(*drawn_values)

        # The critics learn from those of the actions that were taken.
        taken_actions = Node(graph.input("actions", *self.actions.shape))
        taken_values = self._critics(graph, observation, taken_actions)
        taken_gradients = graph.empty_gradients(*taken_values)

        graph.add(
            "sac_loss",
            *self.transitions(graph),
            *(each.values for each in (*taken_values, *drawn_values, *next_values)),
            *taken_gradients.values(),
            *drawn_gradients.values(),
            draw.log_probs,
            next_draw.log_probs,
            own_numbers(self._log_alpha),
            float(self._target_entropy),
            step.gradient(self._log_alpha),
            *graph.metrics("critic_loss", "actor_loss", "q_mean", "td_error", "entropy", "alpha"),
        )
        graph.backward(taken_gradients, step.gradient)
        action_gradient = graph.gradient_at(drawn_actions, drawn_gradients)
        logit_gradients = graph.empty_gradients(logits)
        graph.add(
            "sac_draw_backward", *draw, action_gradient, graph.outputs["alpha"], logit_gradients[logits]
        )
        if imitates:
            gradient = logit_gradients[logits]
            imitation.add_gradient(graph, logits, taken_actions, drawn_values, gradient, needs_tanh=True)
        graph.backward(logit_gradients, step.gradient)
        step.add_to(graph)
        move_targets(graph, self.module, self.settings.tau)
        graph.outputs["grad_norm"] = step.norm

    def _logits(self, graph: Graph, observation: ObservationNodes) -> Node:
        return graph.chain(self.module.pi, graph.encode(self.module.pi_encoder, observation))

    def _draw(self, graph: Graph, logits: Node, noise_name: str) -> Draw:
        (size,) = self.actions.shape
        noise = graph.input(noise_name, size)
        actions = graph.empty(graph.rows, size)
        log_probs = graph.empty(graph.rows)
        draw = Draw(logits.values, noise, graph.rows, size, actions, log_probs)
        graph.add("sac_draw", *draw)
        return draw

    def _critics(
        self, graph: Graph, observation: ObservationNodes, actions: Node, prefix: str = ""
    ) -> list[Node]:
        values = []
        for name in (f"{prefix}qf", f"{prefix}qf_twin"):
            encoded = graph.encode(getattr(self.module, f"{name}_encoder"), observation, actions)
            values.append(graph.chain(getattr(self.module, name), encoded))
        return values
