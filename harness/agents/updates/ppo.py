"""PPO's update, and its pass over a full rollout before that, in torch."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.schedules.scheduler import Scheduler

from harness.agents.distributions import OwnDistribution, masked
from harness.agents.recurrent import pack
from harness.agents.rollouts import Columns
from harness.agents.updates.base import AgentParts, Learning, TorchUpdates, Updates, act
from harness.agents.updates.traces import LEARNING
from harness.job import Batch, Replay
from harness.rl.agent import Metrics
from harness.rl.features import Inputs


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
    def __init__(self, agent: AgentParts) -> None:
        super().__init__(agent)
        self._entropy_coeff = Scheduler(fixed_value_or_schedule=0.0)

    def fit(self, batch: dict[str, Any], lr: float, entropy_coeff: float, clip: float) -> Metrics:
        agent = self.agent
        self._entropy_coeff._curr_value = entropy_coeff
        agent.loss.learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = self._entropy_coeff
        agent.loss.config.clip_param = clip
        if "sequences" in batch and agent.update_traces.is_compiled(LEARNING):
            batch = batch | {"lanes": pack(batch["sequences"], agent.settings.sequence_steps)}
        metrics, _ = self.learn(update, batch, lr, clip)
        return metrics

    def evaluate(self, stored: Batch, columns: Columns) -> Columns:
        """Also returns `next_values`, since a recurrent critic needs each step's next state for them."""
        agent = self.agent
        batch = {"obs": agent.features(stored.observations), **agent.tensors(columns)}
        actions = torch.from_numpy(stored.actions).to(agent.device)
        next_inputs = agent.features(stored.next_observations)
        is_recurrent = bool(agent.recurrent_size)
        found = act(agent, evaluate, batch, actions, next_inputs, is_recurrent, purpose=LEARNING)
        return {name: tensor.numpy(force=True) for name, tensor in found.items()}

    def add_next_values(self, replay: Replay, numbers: np.ndarray, old: Columns) -> Iterator[Metrics]:
        """Does nothing, since `evaluate` has given them."""
        return iter(())


def update(parts: Learning, batch: dict[str, Any], lr: float, clip: float) -> Any:
    module = parts.module
    loss = parts.loss
    outputs = module._forward_train(batch)
    outputs["action_dist_inputs"] = masked(outputs["action_dist_inputs"], batch.get("action_mask"))
    own_metrics = _distances(module, batch, outputs, clip)
    if parts.settings.value_clip:
        batch, value_metrics = _with_clipped_values(module, batch, outputs, parts.settings.value_clip)
        own_metrics |= value_metrics
    metrics = {"grad_norm": parts.optimizers["all"].minimize(loss(batch, outputs), lr)}
    metrics |= loss.numbers(policy_loss="policy_loss", value_loss="vf_loss", entropy="entropy")
    metrics |= loss.numbers(explained_variance="vf_explained_var")
    return parts.conclude(metrics | own_metrics)


def evaluate(
    module: Any, batch: dict[str, Any], actions: torch.Tensor, next_inputs: Inputs, is_recurrent: bool
) -> dict[str, torch.Tensor]:
    outputs = module._forward_exploration(batch)
    logits = masked(outputs["action_dist_inputs"], batch.get("action_mask"))
    distribution = module.get_exploration_action_dist_cls().from_logits(logits)
    found = {
        "action_dist_inputs": logits,
        "action_logp": distribution.logp(actions),
        "values": module.compute_values(batch),
    }
    next_batch = {"obs": next_inputs}
    if is_recurrent:
        next_batch["state_in"] = outputs["state_out"]
    return found | {"next_values": module.compute_values(next_batch)}


def run_module(
    module: Any,
    inputs: Inputs,
    states: list[torch.Tensor],
    mask: torch.Tensor | None,
    own: OwnDistribution | None,
) -> tuple[torch.Tensor, torch.Tensor | None, list[torch.Tensor]]:
    """Acts once. Returns the logits or a draw from the module's own distribution, and then any memory.

    That is the `states` as one column, and each one's next value.
    """
    batch = {"obs": inputs}
    if states:
        batch["state_in"] = torch.cat(states, dim=1)
    outputs = module._forward_exploration(batch) if own else module._forward_inference(batch)
    logits = outputs["action_dist_inputs"]
    found = own.draw(masked(logits, mask)) if own else logits.clone()
    if not states:
        return found, None, []
    next_states = outputs["state_out"].split([each.shape[1] for each in states], dim=1)
    return found, batch["state_in"], [each.clone() for each in next_states]


@torch.no_grad()
def _distances(module: Any, batch: dict[str, Any], outputs: dict[str, Any], clip: float) -> Metrics:
    """Returns how far the policy has moved from the one that played."""
    distribution = module.get_train_action_dist_cls().from_logits(outputs["action_dist_inputs"])
    log_ratio = distribution.logp(batch["actions"]) - batch["action_logp"]
    ratio_less_one = log_ratio.expm1()
    return {
        "kl": (ratio_less_one - log_ratio).mean().item(),
        "clip_fraction": (ratio_less_one.abs() > clip).float().mean().item(),
    }


@torch.no_grad()
def _with_clipped_values(
    module: Any, batch: dict[str, Any], outputs: dict[str, Any], limit: float
) -> tuple[dict[str, Any], Metrics]:
    """Returns the batch with new value targets, and the metrics of the real ones.

    A value that has moved too far becomes its own target, and so gets no gradient from any loss.
    """
    values = module.compute_values(batch, outputs.get("embeddings"))
    targets = batch["value_targets"]
    errors = values - targets
    explained = (1 - errors.var() / (targets.var() + 1e-6)).clamp(-1, 1)
    metrics = {"value_loss": errors.square().mean().item(), "explained_variance": explained.item()}
    clipped = values.clamp(batch["values"] - limit, batch["values"] + limit)
    is_too_far = (clipped - targets).abs() > errors.abs()
    return batch | {"value_targets": values.where(is_too_far, targets)}, metrics
