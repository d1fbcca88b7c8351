"""PPO's logits, values and update."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harness.agents.updates.base import Compiled
from harness.agents.updates.graph import Graph, Node, Seen
from harness.rl.agent import Metrics
from harness.rl.features import Inputs

if TYPE_CHECKING:
    from harness.agents.base import BuiltIn


class CompiledPpo(Compiled):
    def __init__(self, agent: "BuiltIn") -> None:
        encoder = agent.module.encoder
        self._actor_encoder, self._critic_encoder = (
            (encoder.encoder,) * 2
            if encoder.config.shared
            else (encoder.actor_encoder, encoder.critic_encoder)
        )
        super().__init__(agent)
        self._limit = float(self.module.pi.log_std_clip_param_const)
        self._scheduled = np.zeros(2)
        self._judging = self.learning_programs(self._build_judging)
        self._valuing = self.learning_programs(self._build_valuing)

    def actor(self) -> list[torch.nn.Module]:
        return [self._actor_encoder, self.module.pi]

    def build_outputs(self, graph: Graph, seen: Seen) -> np.ndarray:
        """Without the mask."""
        return self._logits(graph, seen, masked=False)[1]

    def judge(
        self, inputs: Inputs, actions: np.ndarray, columns: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The logits, the actions' log chances and the values. The columns have any mask, and any
        logits that played, which add `played_logp`."""
        return self.run(self._judging, {"obs": inputs, "actions": actions, **columns})

    def values(self, inputs: Inputs) -> np.ndarray:
        return self.run(self._valuing, {"obs": inputs})["values"]

    def fit(self, batch: dict[str, Any], lr: float, entropy_coeff: float, clip: float) -> Metrics:
        self.wait()
        self._scheduled[:] = entropy_coeff, clip
        return self.update(batch, lr, ["all"])[0]

    def build_update(self, graph: Graph, *_: Any) -> None:
        descent, seen = self.descents["all"], self.seen(graph, "obs")
        (head, logits), value = self._logits(graph, seen), self._value(graph, seen)
        slopes, logit_slopes = graph.slopes_like(value), graph.empty(*logits.shape)
        graph.add(
            "ppo_loss",
            logits,
            *self._policy(graph, logits),
            value.values,
            *map(graph.given, ("action_logp", "advantages", "value_targets")),
            graph.given("values") if self.settings.value_clip else None,
            self._scheduled,
            float(self.settings.value_coeff),
            float(self.settings.value_clip or 0),
            logit_slopes,
            slopes[value],
            *graph.reported(
                "policy_loss", "value_loss", "explained_variance", "entropy", "kl", "clip_fraction"
            ),
        )
        width = head.values.shape[1]
        if self.actions.numbers:
            graph.column_sums(logit_slopes[:, width:], descent.gradient(self.module.pi.log_std))
        graph.learn(slopes | {head: logit_slopes[:, :width]}, descent.gradient)
        descent.step(graph)
        graph.outputs["grad_norm"] = descent.norm

    def _build_judging(self, graph: Graph) -> None:
        logits = self._logits(graph, seen := self.seen(graph, "obs"))[1]
        graph.outputs |= {"action_dist_inputs": logits, "values": self._value(graph, seen).values[:, 0]}
        policy, named = self._policy(graph, logits), {"action_logp": logits}
        if self.lags:
            named["played_logp"] = graph.given("logits", logits.shape[1])
        for name, each in named.items():
            graph.outputs[name] = graph.empty(graph.rows)
            graph.add("log_chances", each, *policy, graph.outputs[name])

    def _build_valuing(self, graph: Graph) -> None:
        graph.outputs["values"] = self._value(graph, self.seen(graph, "obs")).values[:, 0]

    def _logits(self, graph: Graph, seen: Seen, *, masked: bool = True) -> tuple[Node, np.ndarray]:
        """The head's output, and that under the mask and with a Gaussian's log deviations after it."""
        head = graph.chain(self.module.pi, graph.encode(self._actor_encoder, seen))
        masked, width, size = masked and self.has_masks, head.values.shape[1], self.actions.numbers
        if not (size or masked):
            return head, head.values
        logits = graph.empty(graph.rows, width + size)
        graph.copy(head.values, logits[:, :width])
        if size:
            log_deviations = np.broadcast_to(graph.weights(self.module.pi.log_std), (graph.rows, size))
            graph.copy(log_deviations, logits[:, width:], self._limit)
        if masked:
            graph.forbid(logits[:, : width - size], "action_mask")
        return head, logits

    def _value(self, graph: Graph, seen: Seen) -> Node:
        return graph.chain(self.module.vf, graph.encode(self._critic_encoder, seen))

    def _policy(self, graph: Graph, logits: np.ndarray) -> tuple[Any, ...]:
        """The rest of a `struct policy`, after its logits."""
        spec = self.actions
        actions = graph.given("actions", *spec.shape, dtype=spec.dtype)
        choices = np.array(spec.choices, np.int64)
        return actions, choices, *logits.shape, len(choices), spec.numbers, self._limit
