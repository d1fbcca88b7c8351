"""PPO's update, and its pass over a full rollout before that, in torch."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.schedules.scheduler import Scheduler

from harness.agents.distributions import masked
from harness.agents.rollouts import Columns
from harness.agents.updates.base import TorchUpdates, Updates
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
