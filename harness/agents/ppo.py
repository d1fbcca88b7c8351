"""PPO on RLlib's module and loss.

A rollout is the newest part of the store. The weights stand still while it is collected, so its old
probabilities and values are worked out when it is full, and a checkpoint may fall anywhere inside it.

If the agent lags, a rollout's updates are spread over the steps of the next, which a copy of the weights
plays. Clipping then keeps near the weights that learning began with, and each advantage is weighted by how
much likelier those make its action than the copy did.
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
from harness.agents.compiled.ppo import CompiledPpo
from harness.agents.distributions import OwnDistribution
from harness.agents.encoders import AnyObservation
from harness.agents.learners import with_networks
from harness.agents.rollouts import Columns, Rollout, discounted
from harness.config.agents import PpoConfig
from harness.config.values import due, value_at
from harness.job import Batch, Column, Replay
from harness.replay.observations import Observation
from harness.rl.agent import Metrics, Setup
from harness.rl.features import Inputs
from harness.trees import State
from harness.units import round_up

# Besides the logits: values, advantages, flags and the shuffled order, with their temporaries.
COLUMN_BYTES = 64
REHEARSED_BATCHES = 4
MOST_LOG_WEIGHT = 1.0  # for an action that older weights chose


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
        self._steps = round_up(settings.rollout_steps, self.envs)
        self.capacity = self._steps * (1 + self.lags)
        self._rollout: Rollout | None = None
        self.optimizers = {"all": Adam(self.module.parameters(), settings.grad_clip)}
        logits = sum(spec.actions.choices) or 2 * spec.actions.shape[0]
        self.heap_bytes_per_transition = COLUMN_BYTES + 2 * 4 * logits
        if self.lags:
            self.columns = {"logits": Column((logits,))}
        usual = getattr(self.module.catalog, "usual_distribution", TorchCategorical)
        self._own_distribution = OwnDistribution.of(self.module, (usual, TorchCategorical, TorchDiagGaussian))
        self.made()

    def compile(self) -> CompiledPpo:
        return CompiledPpo(self)

    def steps_between_long_updates(self) -> int:
        return self._steps

    def explore(self, observations: Observation, step: int) -> Any:
        if self._own_distribution:
            with self.acting():
                return self._own_distribution.draw(self.features(observations)).numpy(force=True)
        logits = self._action_logits(observations)
        if self.actions.choices:
            actions = self.best_actions(logits + self.exploration.gumbel(size=logits.shape))
        else:
            mean, log_deviation = logits[:, : self.actions.shape[0]], logits[:, self.actions.shape[0] :]
            actions = mean + np.exp(log_deviation) * self.exploration.standard_normal(mean.shape, np.float32)
        return (actions, {"logits": logits.copy()}) if self.lags else actions

    def best_actions(self, outputs: np.ndarray) -> np.ndarray:
        if self.actions.kind == "discrete":
            return outputs.argmax(axis=1)
        if not self.actions.choices:
            return outputs[:, : self.actions.shape[0]].copy()
        groups = np.split(outputs, np.cumsum(self.actions.choices[:-1], dtype=int), axis=1)
        return np.stack([group.argmax(axis=1) for group in groups], axis=1)

    def greedy(self, inputs: Inputs) -> torch.Tensor:
        if self._own_distribution:
            return self._own_distribution.greedy(inputs)
        logits = self.module._forward_inference({"obs": inputs})["action_dist_inputs"]
        if not self.actions.choices:
            return logits.chunk(2, dim=1)[0]
        best = [group.argmax(dim=1) for group in logits.split(list(self.actions.choices), dim=1)]
        return best[0] if self.actions.kind == "discrete" else torch.stack(best, dim=1)

    def learn(self, replay: Replay, steps: range) -> Iterator[Metrics]:
        if due(steps, self._steps):
            numbers = np.arange(replay.window[1] - self._steps, replay.window[1])
            yield from self._begin(replay, numbers, self.settings.epochs)
        if self._rollout:
            played = steps[-1] % self._steps + self.envs if self.lags else self._steps
            yield from self._go_on(replay, played / self._steps, steps[-1])

    def rehearse(self, replay: Replay) -> Iterator[Metrics]:
        size = min(self._steps, round_up(REHEARSED_BATCHES * self.settings.batch_size, self.envs))
        yield from self._begin(replay, np.resize(np.arange(*replay.window), size), 1)
        yield from self._go_on(replay, 1, 0)

    def fit(self, batch: dict[str, Any], step: int) -> Metrics:
        """One gradient step on a batch in RLlib's form."""
        lr, entropy_coeff = value_at(self.settings.lr, step), value_at(self.settings.entropy_coeff, step)
        if self.compiled:
            return self.compiled.fit(batch, lr, entropy_coeff)
        entropy = Scheduler(fixed_value_or_schedule=entropy_coeff)
        self.loss.learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = entropy
        loss = self.loss(batch, self.module._forward_train(batch))
        return {
            "grad_norm": self.optimizers["all"].minimize(loss, lr),
            **self.loss.numbers(policy_loss="policy_loss", value_loss="vf_loss", entropy="entropy"),
            **self.loss.numbers(explained_variance="vf_explained_var"),
            **self.loss.users_numbers(self.METRICS),
        }

    def state_dict(self) -> State:
        return super().state_dict() | {"rollout": dict(vars(self._rollout)) if self._rollout else None}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._rollout = Rollout(**state["rollout"]) if state.get("rollout") else None

    def _begin(self, replay: Replay, numbers: np.ndarray, epochs: int) -> Iterator[Metrics]:
        old: Columns = {}
        for places in np.array_split(np.arange(len(numbers)), -(-len(numbers) // self.settings.batch_size)):
            # Copied at once, since small arrays left between the large ones keep the heap from being reused.
            for name, piece in self._old_columns(replay, numbers[places]).items():
                if name not in old:
                    old[name] = np.empty((len(numbers), *piece.shape[1:]), piece.dtype)
                old[name][places] = piece
            yield {}  # A sign of life, since a long rollout takes a while.
        if self.compiled:
            yield from self._add_next_values(replay, numbers, old)
            self.compiled.publish()
        # Only now, since the old probabilities must come from the inputs that the agent really acted on.
        self.normalizers.catch_up(replay)
        if len(kept := np.flatnonzero(~old["stands_in"])):
            columns = self._with_advantages(old, kept)
            self._rollout = Rollout(numbers, columns, kept, self.settings.batch_size, epochs)

    def _go_on(self, replay: Replay, share: float, step: int) -> Iterator[Metrics]:
        """Until this share of the rollout's updates is done."""
        while (rollout := self._rollout) and rollout.done < share * rollout.updates:
            numbers, columns = rollout.next_batch(self.sampling)
            self._rollout = rollout if rollout.done < rollout.updates else None
            stored = replay.read(numbers)
            batch = self.tensors(columns | {"actions": stored.actions})
            self.seed_torch()
            yield self.fit({**batch, "obs": self.inputs(stored.observations)}, step)

    def _old_columns(self, replay: Replay, numbers: np.ndarray) -> Columns:
        stored = replay.read(numbers)
        columns = {
            "rewards": stored.rewards,
            "terminated": stored.terminated,
            "stands_in": (stands_in := stored.numbers != numbers),  # for a step that damage has taken
            "begins": stored.begins_episode | stands_in,
        }
        if self.compiled:
            return columns | self.compiled.judge(
                self.inputs(stored.observations), stored.actions, stored.columns
            )
        return columns | self._judge_through_rllib(stored)

    def _judge_through_rllib(self, stored: Batch) -> Columns:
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
        return {name: tensor.numpy(force=True) for name, tensor in found.items()}

    def _add_next_values(self, replay: Replay, numbers: np.ndarray, old: Columns) -> Iterator[Metrics]:
        """Within an episode, that is the next step's own value. A kernel gives the same in any batch."""
        old["next_values"], size = np.roll(old["values"], -self.envs), self.settings.batch_size
        is_last = np.concatenate([old["begins"][self.envs :], np.ones(self.envs, bool)])
        waiting = np.flatnonzero(is_last & ~old["terminated"] & ~old["stands_in"])
        for places in (waiting[start : start + size] for start in range(0, len(waiting), size)):
            # Filled up to one of a few sizes, since each has a program of its own.
            filled = np.resize(numbers[places], min(size, 1 << (len(places) - 1).bit_length()))
            values = self.compiled.values(self.inputs(replay.read(filled).next_observations))
            old["next_values"][places] = values[: len(places)]
            yield {}

    def _with_advantages(self, old: Columns, kept: np.ndarray) -> Columns:
        settings = self.settings
        future = settings.gamma * old["next_values"] * ~old["terminated"]
        surprises = self.normalizers.rewards(old["rewards"]) + future - old["values"]
        decay = settings.gamma * settings.gae_lambda
        advantages = discounted(
            surprises.reshape(-1, self.envs), old["begins"].reshape(-1, self.envs), decay
        ).ravel()
        scaled = (advantages - advantages[kept].mean()) / (advantages[kept].std() + 1e-8)
        if self.lags:
            scaled *= np.exp(np.minimum(old["action_logp"] - old["played_logp"], MOST_LOG_WEIGHT))
        return {
            "action_dist_inputs": old["action_dist_inputs"],
            "action_logp": old["action_logp"],
            "value_targets": advantages + old["values"],
            "advantages": scaled,
        }
