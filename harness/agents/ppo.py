"""PPO on RLlib's module and loss.

A rollout is the store's window. The weights stand still while it is collected, so its old probabilities and
values are worked out when it is full, and a checkpoint may fall anywhere inside it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian
from ray.rllib.utils.schedules.scheduler import Scheduler

from harness.agents.adam import Adam
from harness.agents.base import BuiltIn
from harness.agents.distributions import OwnDistribution
from harness.agents.encoders import AnyObservation
from harness.agents.learners import with_networks
from harness.config.agents import PpoConfig
from harness.config.values import due, value_at
from harness.job import Replay
from harness.replay.observations import Observation
from harness.rl.agent import Metrics, Setup
from harness.rl.features import Inputs
from harness.units import round_up

Columns = dict[str, np.ndarray]

# Besides the logits: values, advantages, flags and the shuffled order, with their temporaries.
COLUMN_BYTES = 64
REHEARSED_BATCHES = 4


class Catalog(AnyObservation, PPOCatalog):
    usual_distribution: Any = None

    def get_action_dist_cls(self, framework: str) -> type:
        """Kept, since RLlib makes a new class for multi-discrete actions at each call."""
        self.usual_distribution = self.usual_distribution or super().get_action_dist_cls(framework)
        return self.usual_distribution


class Ppo(BuiltIn):
    class Settings(PpoConfig):
        """Their defaults are in conf/agent/ppo.yaml."""

    DEFAULTS = "ppo"
    settings: PpoConfig
    METRICS = ("policy_loss", "value_loss", "explained_variance", "entropy", "grad_norm")
    ACTION_KINDS = ("discrete", "multi_discrete", "continuous")

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        spec = setup.spec
        rllib = PPOConfig().training(
            clip_param=settings.clip,
            vf_loss_coeff=settings.value_coeff,
            vf_clip_param=1e30,
            use_kl_loss=False,
        )
        model = {
            "free_log_std": spec.actions.kind == "continuous",
            "vf_share_layers": any(part.image for part in spec.observation.values()),
        }
        super().__init__(setup, with_networks(rllib, Catalog, settings, **model))
        self.capacity = self._rollout = round_up(settings.rollout_steps, self.envs)
        self.optimizers = {"all": Adam(self.module.parameters(), settings.grad_clip)}
        logits = sum(spec.actions.choices) or 2 * spec.actions.shape[0]
        self.heap_bytes_per_transition = COLUMN_BYTES + 2 * 4 * logits
        usual = getattr(self.module.catalog, "usual_distribution", TorchCategorical)
        self._own_distribution = OwnDistribution.of(self.module, (usual, TorchCategorical, TorchDiagGaussian))
        self.leave_out(*vars(self))

    def explore(self, observations: Observation, step: int) -> np.ndarray:
        if self._own_distribution:
            with self.acting():
                return self._own_distribution.draw(self.features(observations)).numpy(force=True)
        logits = self._logits(observations)
        if self.actions.choices:
            return self._best(logits + self.exploration.gumbel(size=logits.shape))
        mean, log_deviation = np.split(logits, 2, axis=1)
        return mean + np.exp(log_deviation) * self.exploration.standard_normal(mean.shape, np.float32)

    def greedy(self, inputs: Inputs) -> torch.Tensor:
        if self._own_distribution:
            return self._own_distribution.greedy(inputs)
        logits = self.module._forward_inference({"obs": inputs})["action_dist_inputs"]
        if not self.actions.choices:
            return logits.chunk(2, dim=1)[0]
        best = [group.argmax(dim=1) for group in logits.split(list(self.actions.choices), dim=1)]
        return best[0] if self.actions.kind == "discrete" else torch.stack(best, dim=1)

    def learn(self, replay: Replay, steps: range) -> Iterator[Metrics]:
        if due(steps, self._rollout):
            yield from self._learn_rollout(replay, np.arange(*replay.window), steps[-1], self.settings.epochs)

    def rehearse(self, replay: Replay) -> Iterator[Metrics]:
        size = min(self._rollout, round_up(REHEARSED_BATCHES * self.settings.batch_size, self.envs))
        return self._learn_rollout(replay, np.resize(np.arange(*replay.window), size), 0, 1)

    def _learn_rollout(
        self, replay: Replay, numbers: np.ndarray, step: int, epochs: int
    ) -> Iterator[Metrics]:
        old: Columns = {}
        for places in self._minibatches(np.arange(len(numbers))):
            # Copied at once, since small arrays left between the large ones keep the heap from being reused.
            for name, piece in self._old_columns(replay, numbers[places]).items():
                if name not in old:
                    old[name] = np.empty((len(numbers), *piece.shape[1:]), piece.dtype)
                old[name][places] = piece
            yield {}  # A sign of life, since a long rollout takes a while.
        # Only now, since the old probabilities must come from the inputs that the agent really acted on.
        self.normalizers.catch_up(replay)
        columns, kept = self._with_advantages(old), np.flatnonzero(~old["stands_in"])
        for _ in range(epochs):
            for places in self._minibatches(kept[self.sampling.permutation(len(kept))]):
                yield self._update(replay, numbers[places], {k: v[places] for k, v in columns.items()}, step)

    def fit(self, batch: dict[str, Any], step: int) -> Metrics:
        """One gradient step on a batch in RLlib's form."""
        entropy = Scheduler(fixed_value_or_schedule=value_at(self.settings.entropy_coeff, step))
        self.loss.learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = entropy
        loss = self.loss(batch, self.module._forward_train(batch))
        return {
            "grad_norm": self.optimizers["all"].minimize(loss, value_at(self.settings.lr, step)),
            **self.loss.numbers(policy_loss="policy_loss", value_loss="vf_loss", entropy="entropy"),
            **self.loss.numbers(explained_variance="vf_explained_var"),
            **self.loss.users_numbers(self.METRICS),
        }

    def _update(self, replay: Replay, numbers: np.ndarray, columns: Columns, step: int) -> Metrics:
        stored = replay.read(numbers)
        batch = self.tensors(columns | {"actions": stored.actions})
        self.seed_torch()
        return self.fit({**batch, "obs": self.features(stored.observations)}, step)

    def _old_columns(self, replay: Replay, numbers: np.ndarray) -> Columns:
        stored = replay.read(numbers)
        with self.acting():
            now = {"obs": self.features(stored.observations)}
            logits = self.module._forward_exploration(now)["action_dist_inputs"]
            chances = self.module.get_exploration_action_dist_cls().from_logits(logits)
            found = {
                "action_dist_inputs": logits,
                "action_logp": chances.logp(torch.from_numpy(stored.actions).to(self.device)),
                "values": self.module.compute_values(now),
                "next_values": self.module.compute_values({"obs": self.features(stored.next_observations)}),
            }
        columns = {
            "rewards": stored.rewards,
            "terminated": stored.terminated,
            "stands_in": (stands_in := stored.numbers != numbers),  # for a step that damage has taken
            "begins": stored.begins_episode | stands_in,
        }
        return columns | {name: tensor.numpy(force=True) for name, tensor in found.items()}

    def _with_advantages(self, old: Columns) -> Columns:
        settings = self.settings
        future = settings.gamma * old["next_values"] * ~old["terminated"]
        surprises = self.normalizers.rewards(old["rewards"]) + future - old["values"]
        decay = settings.gamma * settings.gae_lambda
        advantages = discounted(
            surprises.reshape(-1, self.envs), old["begins"].reshape(-1, self.envs), decay
        ).ravel()
        return {
            "action_dist_inputs": old["action_dist_inputs"],
            "action_logp": old["action_logp"],
            "value_targets": advantages + old["values"],
            "advantages": (advantages - advantages.mean()) / (advantages.std() + 1e-8),
        }

    def _minibatches(self, places: np.ndarray) -> list[np.ndarray]:
        return np.array_split(places, -(-len(places) // self.settings.batch_size))

    def _logits(self, observations: Observation) -> np.ndarray:
        with self.acting():
            outputs = self.module._forward_inference({"obs": self.features(observations)})
        return outputs["action_dist_inputs"].numpy(force=True)

    def _best(self, logits: np.ndarray) -> np.ndarray:
        if self.actions.kind == "discrete":
            return logits.argmax(axis=1)
        groups = np.split(logits, np.cumsum(self.actions.choices[:-1], dtype=int), axis=1)
        return np.stack([group.argmax(axis=1) for group in groups], axis=1)


def discounted(values: np.ndarray, begins: np.ndarray, decay: float) -> np.ndarray:
    """Each step's value plus its episode's later ones, decayed. Rows are steps, and columns are envs."""
    sums = values.copy()
    for row in reversed(range(len(sums) - 1)):
        sums[row] += decay * sums[row + 1] * ~begins[row + 1]
    return sums
