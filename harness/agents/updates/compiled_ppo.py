"""PPO's update, and its pass over a full rollout before that, laid out by hand."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from harness.agents.rollouts import Columns
from harness.agents.updates.base import AgentParts
from harness.agents.updates.compiled import CompiledUpdates
from harness.agents.updates.graph import Graph, Node, ObservationNodes
from harness.agents.updates.ppo import PpoUpdates
from harness.job import Batch, Replay
from harness.rl.agent import Metrics


class CompiledPpo(CompiledUpdates, PpoUpdates):
    def __init__(self, agent: AgentParts) -> None:
        encoder = agent.module.encoder
        if encoder.config.shared:
            self._actor_encoder = encoder.encoder
            self._critic_encoder = encoder.encoder
        else:
            self._actor_encoder = encoder.actor_encoder
            self._critic_encoder = encoder.critic_encoder
        super().__init__(agent)
        self._agent = agent
        self._log_std_limit = float(self.module.pi.log_std_clip_param_const)
        self._scheduled = np.zeros(2)  # the entropy's coefficient, and the clip range
        self._evaluation_programs = self.learning_programs(self._build_evaluation)
        self._value_programs = self.learning_programs(self._build_values)

    def actor(self) -> list[torch.nn.Module]:
        return [self._actor_encoder, self.module.pi]

    def build_outputs(self, graph: Graph, observation: ObservationNodes) -> np.ndarray:
        """Adds the logits without the mask, which the agent applies as it draws."""
        _, logits = self._logits(graph, observation, with_mask=False)
        return logits

    def fit(self, batch: dict[str, Any], lr: float, entropy_coeff: float, clip: float) -> Metrics:
        self.wait()
        self._scheduled[:] = entropy_coeff, clip
        metrics, _ = self.update(batch, lr, ["all"])
        return metrics

    def evaluate(self, stored: Batch, columns: Columns) -> Columns:
        inputs = self._agent.inputs(stored.observations)
        return self.run(self._evaluation_programs, {"obs": inputs, "actions": stored.actions, **columns})

    def add_next_values(self, replay: Replay, numbers: np.ndarray, old: Columns) -> Iterator[Metrics]:
        """Takes the next step's own value within an episode, since a kernel gives the same in any batch."""
        envs = self._agent.envs
        batch_size = self.settings.batch_size
        old["next_values"] = np.roll(old["values"], -envs)
        is_last = np.concatenate([old["begins"][envs:], np.ones(envs, bool)])
        waiting = np.flatnonzero(is_last & ~old["terminated"] & ~old["stands_in"])
        for start in range(0, len(waiting), batch_size):
            places = waiting[start : start + batch_size]
            # It is filled up to a power of two, since each size has a program of its own.
            rows = min(batch_size, 1 << (len(places) - 1).bit_length())
            stored = replay.read(np.resize(numbers[places], rows))
            found = self.run(self._value_programs, {"obs": self._agent.inputs(stored.next_observations)})
            old["next_values"][places] = found["values"][: len(places)]
            yield {}

    def build_update(self, graph: Graph, *_: Any) -> None:
        step = self.optimizer_steps["all"]
        observation = self.observation(graph, "obs")
        head, logits = self._logits(graph, observation, with_mask=self.has_masks)
        value = self._value(graph, observation)
        gradients = graph.empty_gradients(value)
        logit_gradient = graph.empty(*logits.shape)
        graph.add(
            "ppo_loss",
            logits,
            *self._policy_fields(graph, logits),
            value.values,
            graph.input("action_logp"),
            graph.input("advantages"),
            graph.input("value_targets"),
            graph.input("values") if self.settings.value_clip else None,
            self._scheduled,
            float(self.settings.value_coeff),
            float(self.settings.value_clip or 0),
            logit_gradient,
            gradients[value],
            *graph.metrics(
                "policy_loss", "value_loss", "explained_variance", "entropy", "kl", "clip_fraction"
            ),
        )
        width = head.values.shape[1]
        if self.actions.numbers:
            graph.column_sums(logit_gradient[:, width:], step.gradient(self.module.pi.log_std))
        gradients[head] = logit_gradient[:, :width]
        graph.backward(gradients, step.gradient)
        step.add_to(graph)
        graph.outputs["grad_norm"] = step.norm

    def _build_evaluation(self, graph: Graph) -> None:
        observation = self.observation(graph, "obs")
        _, logits = self._logits(graph, observation, with_mask=self.has_masks)
        graph.outputs["action_dist_inputs"] = logits
        graph.outputs["values"] = self._value(graph, observation).values[:, 0]
        policy_fields = self._policy_fields(graph, logits)
        logits_by_output = {"action_logp": logits}
        if self.lags:
            logits_by_output["played_logp"] = graph.input("logits", logits.shape[1])
        for name, each in logits_by_output.items():
            graph.outputs[name] = graph.empty(graph.rows)
            graph.add("log_probs", each, *policy_fields, graph.outputs[name])

    def _build_values(self, graph: Graph) -> None:
        graph.outputs["values"] = self._value(graph, self.observation(graph, "obs")).values[:, 0]

    def _logits(
        self, graph: Graph, observation: ObservationNodes, *, with_mask: bool
    ) -> tuple[Node, np.ndarray]:
        """Returns the head's output, and the logits: that under the mask, and then any log deviations."""
        head = graph.chain(self.module.pi, graph.encode(self._actor_encoder, observation))
        width = head.values.shape[1]
        numbers = self.actions.numbers
        if not (numbers or with_mask):
            return head, head.values
        logits = graph.empty(graph.rows, width + numbers)
        graph.copy(head.values, logits[:, :width])
        if numbers:
            log_deviations = np.broadcast_to(graph.weights(self.module.pi.log_std), (graph.rows, numbers))
            graph.copy(log_deviations, logits[:, width:], self._log_std_limit)
        if with_mask:
            graph.forbid(logits[:, : width - numbers], "action_mask")
        return head, logits

    def _value(self, graph: Graph, observation: ObservationNodes) -> Node:
        return graph.chain(self.module.vf, graph.encode(self._critic_encoder, observation))

    def _policy_fields(self, graph: Graph, logits: np.ndarray) -> tuple[Any, ...]:
        """Returns the fields of a `struct policy` that come after its logits."""
        spec = self.actions
        actions = graph.input("actions", *spec.shape, dtype=spec.dtype)
        choices = np.array(spec.choices, np.int64)
        return actions, choices, *logits.shape, len(choices), spec.numbers, self._log_std_limit
