"""PPO's update, and its pass over a full rollout before that, in torch and compiled."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.schedules.scheduler import Scheduler

from harness.agents.distributions import masked
from harness.agents.rollouts import Columns
from harness.agents.updates.base import AgentParts, TorchUpdates, Updates
from harness.agents.updates.compiled import CompiledUpdates
from harness.agents.updates.graph import Graph, Node, ObservationNodes
from harness.job import Batch, Replay
from harness.rl.agent import Metrics


class PpoUpdates(Updates):
    @abstractmethod
    def fit(self, batch: dict[str, Any], lr: float, entropy_coeff: float, clip: float) -> Metrics: ...

    @abstractmethod
    def evaluate(self, stored: Batch, columns: Columns) -> Columns:
        """Returns `action_dist_inputs`, `action_logp` and `values` for stored steps, by the present weights.

        `columns` has what the networks need beside the observations. If it has the logits that played, the
        result has `played_logp` too.
        """

    @abstractmethod
    def add_next_values(self, replay: Replay, numbers: np.ndarray, old: Columns) -> Iterator[Metrics]:
        """Gives a whole evaluated rollout its `next_values`. It yields signs of life."""


class TorchPpo(TorchUpdates, PpoUpdates):
    def fit(self, batch: dict[str, Any], lr: float, entropy_coeff: float, clip: float) -> Metrics:
        agent = self.agent
        loss = agent.loss
        scheduler = Scheduler(fixed_value_or_schedule=entropy_coeff)
        loss.learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = scheduler
        loss.config.clip_param = clip
        outputs = agent.module._forward_train(batch)
        outputs["action_dist_inputs"] = masked(outputs["action_dist_inputs"], batch.get("action_mask"))
        own_metrics = self._distances(batch, outputs, clip)
        if agent.settings.value_clip:
            batch, value_metrics = self._with_clipped_values(batch, outputs, agent.settings.value_clip)
            own_metrics |= value_metrics
        metrics = {"grad_norm": agent.optimizers["all"].minimize(loss(batch, outputs), lr)}
        metrics |= loss.numbers(policy_loss="policy_loss", value_loss="vf_loss", entropy="entropy")
        metrics |= loss.numbers(explained_variance="vf_explained_var")
        return metrics | own_metrics | loss.users_numbers(agent.METRICS)

    def evaluate(self, stored: Batch, columns: Columns) -> Columns:
        """Also returns `next_values`, since a recurrent critic needs each step's next state for them."""
        agent = self.agent
        module = agent.module
        with agent.acting():
            inputs = {"obs": agent.features(stored.observations), **agent.tensors(columns)}
            outputs = module._forward_exploration(inputs)
            logits = masked(outputs["action_dist_inputs"], inputs.get("action_mask"))
            distribution = module.get_exploration_action_dist_cls().from_logits(logits)
            found = {
                "action_dist_inputs": logits,
                "action_logp": distribution.logp(torch.from_numpy(stored.actions).to(agent.device)),
                "values": module.compute_values(inputs),
            }
            next_inputs = {"obs": agent.features(stored.next_observations)}
            if agent.recurrent_size:
                next_inputs["state_in"] = outputs["state_out"]
            found["next_values"] = module.compute_values(next_inputs)
        return {name: tensor.numpy(force=True) for name, tensor in found.items()}

    def add_next_values(self, replay: Replay, numbers: np.ndarray, old: Columns) -> Iterator[Metrics]:
        """Does nothing, since `evaluate` has given them."""
        return iter(())

    @torch.no_grad()
    def _distances(self, batch: dict[str, Any], outputs: dict[str, Any], clip: float) -> Metrics:
        """Returns how far the policy has moved from the one that played."""
        distribution = self.agent.module.get_train_action_dist_cls().from_logits(
            outputs["action_dist_inputs"]
        )
        log_ratio = distribution.logp(batch["actions"]) - batch["action_logp"]
        ratio_less_one = log_ratio.expm1()
        return {
            "kl": (ratio_less_one - log_ratio).mean().item(),
            "clip_fraction": (ratio_less_one.abs() > clip).float().mean().item(),
        }

    @torch.no_grad()
    def _with_clipped_values(
        self, batch: dict[str, Any], outputs: dict[str, Any], limit: float
    ) -> tuple[dict[str, Any], Metrics]:
        """Returns the batch with new value targets, and the metrics of the real ones.

        A value that has moved too far becomes its own target, and so gets no gradient from any loss.
        """
        values = self.agent.module.compute_values(batch, outputs.get("embeddings"))
        targets = batch["value_targets"]
        errors = values - targets
        explained = (1 - errors.var() / (targets.var() + 1e-6)).clamp(-1, 1)
        metrics = {"value_loss": errors.square().mean().item(), "explained_variance": explained.item()}
        clipped = values.clamp(batch["values"] - limit, batch["values"] + limit)
        is_too_far = (clipped - targets).abs() > errors.abs()
        return batch | {"value_targets": values.where(is_too_far, targets)}, metrics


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
