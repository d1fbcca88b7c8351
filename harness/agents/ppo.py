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
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian
from ray.rllib.utils.schedules.scheduler import Scheduler

from harness.agents.adam import Adam
from harness.agents.base import BuiltIn
from harness.agents.distributions import FORBIDDEN, OwnDistribution, masked
from harness.agents.learners import with_networks
from harness.agents.ppo_networks import Catalog
from harness.agents.recurrent import Recurrent
from harness.agents.rollouts import Columns, Rollout, discounted, sequences, standardized
from harness.agents.updates.ppo import CompiledPpo
from harness.config.agents import PpoConfig
from harness.config.values import due, value_at
from harness.envs.spec import mask_of
from harness.errors import Refused
from harness.job import Batch, Column, Replay
from harness.replay.observations import Observation
from harness.rl.agent import Metrics, Setup
from harness.rl.features import Inputs
from harness.util.trees import State
from harness.util.units import round_up

# Besides the logits: values, advantages, flags and the shuffled order, with their temporaries.
COLUMN_BYTES = 64
REHEARSED_BATCHES = 4
MOST_LOG_WEIGHT = 1.0  # for an action that older weights chose
KL_MARGIN = 1.5  # on the target, as in Stable-Baselines3


class Ppo(BuiltIn):
    class Settings(PpoConfig):
        """Their defaults are in conf/agent/ppo.yaml."""

    DEFAULTS = "ppo"
    settings: PpoConfig
    METRICS = (
        "policy_loss",
        "value_loss",
        "explained_variance",
        "entropy",
        "grad_norm",
        "kl",
        "clip_fraction",
    )
    ACTION_KINDS = ("discrete", "multi_discrete", "continuous", "mixed")

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        spec = setup.spec
        rllib = PPOConfig().training(
            clip_param=value_at(settings.clip, 0),
            vf_loss_coeff=settings.value_coeff,
            vf_clip_param=1e30,
            use_kl_loss=False,
        )
        model: dict[str, Any] = {
            "free_log_std": spec.actions.kind == "continuous",
            "vf_share_layers": any(part.image for part in spec.observation.values()),
        }
        if settings.recurrent:
            model |= {"recurrent": settings.recurrent, "recurrent_size": settings.recurrent_size}
        super().__init__(setup, with_networks(rllib, Catalog, settings, **model))
        self._steps = round_up(settings.rollout_steps, self.envs)
        self.capacity = self._steps * (1 + self.lags)
        self._rollout: Rollout | None = None
        self.optimizers = {"all": Adam(self.module.parameters(), settings.grad_clip, settings.adam_eps)}
        logits = sum(spec.actions.choices) + 2 * spec.actions.numbers
        self.heap_bytes_per_transition = COLUMN_BYTES + 2 * 4 * logits
        if self.lags:
            self.columns = {"logits": Column((logits,))}
        usual = getattr(self.module.catalog, "usual_distribution", TorchCategorical)
        self._own_distribution = OwnDistribution.of(
            self.module, (usual, TorchCategorical, TorchDiagGaussian), settings
        )
        if settings.initial_log_std:
            self._set_log_std()
        critic_size = self._add_memory() if settings.recurrent else 0
        self.made()
        if settings.recurrent:
            self.critic_state = torch.zeros(self.envs, critic_size, device=self.device)

    def compile(self) -> CompiledPpo:
        return CompiledPpo(self)

    def steps_between_long_updates(self) -> int:
        return self._steps

    def explore(self, observations: Observation, step: int) -> Any:
        columns: dict[str, Any]
        if self.compiled:
            logits, columns = self.compiled.outputs(self.inputs(observations), exploring=True), {}
        else:
            found, columns = self._step_module(observations)
            if self._own_distribution:
                drawn = self._own_distribution.draw(masked(found, self.features.mask(observations)))
                return (drawn, columns) if columns else drawn.numpy(force=True)
            logits = found.numpy(force=True).copy()
        first, size = sum(self.actions.choices), self.actions.numbers
        if (mask := mask_of(observations)) is not None:
            logits[:, :first][~mask] = FORBIDDEN
        if self.lags:
            columns = {"logits": logits.copy()}
        actions = logits[:, first : first + size]
        if size:
            actions = actions + np.exp(logits[:, first + size :]) * self.noise.normal(actions.shape)
        if first:
            noise = self.noise.held(self.exploration.gumbel(size=(len(logits), first)))
            actions = self.actions.joined(self.actions.best(logits[:, :first] + noise), actions)
        return (actions, columns) if columns else actions

    def begin_episodes(self, envs: np.ndarray) -> None:
        super().begin_episodes(envs)
        self.critic_state = self.critic_state.index_fill(0, torch.tensor(envs, device=self.device), 0)

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        first = sum(self.actions.choices)
        means = outputs[:, first : first + self.actions.numbers]
        return (
            self.actions.joined(self.actions.best(outputs[:, :first], mask), means) if first else means.copy()
        )

    def greedy(self, inputs: Inputs, mask: torch.Tensor | None = None, state: Any = None) -> Any:
        outputs = self.module._forward_inference(
            {"obs": inputs} | ({} if state is None else {"state_in": state})
        )
        logits, spec = masked(outputs["action_dist_inputs"], mask), self.actions
        if self._own_distribution:
            actions = self._own_distribution.greedy(logits)
        else:
            pieces = logits.split([*spec.choices, *[spec.numbers] * 2 * bool(spec.numbers)], dim=1)
            best = [group.argmax(dim=1, keepdim=True) for group in pieces[: len(spec.choices)]]
            best = [*(each.float() for each in best), pieces[-2]] if spec.numbers else best
            actions = best[0][:, 0] if spec.kind == "discrete" else torch.cat(best, dim=1)
        return actions if state is None else (actions, outputs["state_out"])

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
        clip = value_at(self.settings.clip, step)
        if self.compiled:
            return self.compiled.fit(batch, lr, entropy_coeff, clip)
        entropy = Scheduler(fixed_value_or_schedule=entropy_coeff)
        self.loss.learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = entropy
        self.loss.config.clip_param = clip
        outputs = self.module._forward_train(batch)
        outputs["action_dist_inputs"] = masked(outputs["action_dist_inputs"], batch.get("action_mask"))
        own = self._distances(batch, outputs, clip)
        if self.settings.value_clip:
            batch, errors = self._with_clipped_values(batch, outputs, self.settings.value_clip)
            own |= errors
        return {
            "grad_norm": self.optimizers["all"].minimize(self.loss(batch, outputs), lr),
            **self.loss.numbers(policy_loss="policy_loss", value_loss="vf_loss", entropy="entropy"),
            **self.loss.numbers(explained_variance="vf_explained_var"),
            **own,
            **self.loss.users_numbers(self.METRICS),
        }

    def state_dict(self) -> State:
        return super().state_dict() | {"rollout": dict(vars(self._rollout)) if self._rollout else None}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._rollout = Rollout(**state["rollout"]) if state.get("rollout") else None

    def _set_log_std(self) -> None:
        log_std = getattr(getattr(self.module, "pi", None), "log_std", None)
        if not isinstance(log_std, torch.nn.Parameter):
            why = (
                "the module has no parameter pi.log_std"
                if self.actions.numbers
                else "no action is continuous"
            )
            raise Refused(f"agent.initial_log_std would do nothing, since {why}.")
        log_std.data.fill_(self.settings.initial_log_std)

    def _add_memory(self) -> int:
        """Returns the size of the critic's own state."""
        if not isinstance(encoder := getattr(self.module, "encoder", None), Recurrent):
            raise Refused("agent.module builds its own encoder, so agent.recurrent would do nothing.")
        self.recurrent_size, size = encoder.actor_size, encoder.actor_size + encoder.critic_size
        self.columns = {"state_in": Column((size,))}
        return encoder.critic_size

    def _step_module(self, observations: Observation) -> tuple[torch.Tensor, dict[str, Any]]:
        """The logits, and the columns to store."""
        forward = (
            self.module._forward_exploration if self._own_distribution else self.module._forward_inference
        )
        columns = (
            {"state_in": torch.cat([self.recurrent_state, self.critic_state], dim=1)}
            if self.recurrent_size
            else {}
        )
        with self.acting():
            outputs = forward({"obs": self.features(observations), **columns})
        if self.recurrent_size:
            state, size = outputs["state_out"], self.recurrent_size
            self.recurrent_state, self.critic_state = state[:, :size].clone(), state[:, size:].clone()
        return outputs["action_dist_inputs"], columns

    @torch.no_grad()
    def _distances(self, batch: dict[str, Any], outputs: dict[str, Any], clip: float) -> Metrics:
        """How far the policy has moved from the one that played."""
        chances = self.module.get_train_action_dist_cls().from_logits(outputs["action_dist_inputs"])
        gain = (log_ratio := chances.logp(batch["actions"]) - batch["action_logp"]).expm1()
        return {
            "kl": (gain - log_ratio).mean().item(),
            "clip_fraction": (gain.abs() > clip).float().mean().item(),
        }

    @torch.no_grad()
    def _with_clipped_values(
        self, batch: dict[str, Any], outputs: dict[str, Any], limit: float
    ) -> tuple[dict[str, Any], Metrics]:
        """A value that has moved too far becomes its own target, and so gets no gradient from any loss."""
        values, targets = self.module.compute_values(batch, outputs.get("embeddings")), batch["value_targets"]
        nearest, errors = values.clamp(batch["values"] - limit, batch["values"] + limit), values - targets
        explained = (1 - errors.var() / (targets.var() + 1e-6)).clamp(-1, 1)
        metrics = {"value_loss": errors.square().mean().item(), "explained_variance": explained.item()}
        return batch | {
            "value_targets": values.where((nearest - targets).abs() > errors.abs(), targets)
        }, metrics

    def _stored_columns(self, stored: Batch) -> Columns:
        """What the networks need beside the observations."""
        mask = mask_of(stored.observations)
        return stored.columns if mask is None else stored.columns | {"action_mask": mask.copy()}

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
            if self.recurrent_size:
                columns["sequences"] = sequences(old["begins"], self.envs, self.settings.sequence_steps)
            self._rollout = Rollout(numbers, columns, kept, self.settings.batch_size, epochs)

    def _go_on(self, replay: Replay, share: float, step: int) -> Iterator[Metrics]:
        """Until this share of the rollout's updates is done."""
        while (rollout := self._rollout) and rollout.done < share * rollout.updates:
            numbers, columns = rollout.next_batch(self.sampling)
            self._rollout = rollout if rollout.done < rollout.updates else None
            stored = replay.read(numbers)
            if self.settings.normalize_advantages == "minibatch":
                columns["advantages"] = standardized(columns["advantages"]) * columns.pop("lag_weights", 1)
            batch = self.tensors(self._stored_columns(stored) | columns | {"actions": stored.actions})
            self.seed_torch()
            metrics = self.fit({**batch, "obs": self.inputs(stored.observations)}, step)
            # If the agent lags, a rollout's first metrics are those of the last one's last update.
            if (
                (target := self.settings.target_kl)
                and rollout.done > self.lags
                and metrics.get("kl", 0) > KL_MARGIN * target
            ):
                self._rollout = None
            yield metrics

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
                self.inputs(stored.observations), stored.actions, self._stored_columns(stored)
            )
        return columns | self._judge_through_rllib(stored)

    def _judge_through_rllib(self, stored: Batch) -> Columns:
        with self.acting():
            now = {"obs": self.features(stored.observations), **self.tensors(self._stored_columns(stored))}
            outputs = self.module._forward_exploration(now)
            logits = masked(outputs["action_dist_inputs"], now.get("action_mask"))
            later = {"state_in": outputs["state_out"]} if self.recurrent_size else {}
            chances = self.module.get_exploration_action_dist_cls().from_logits(logits)
            found = {
                "action_dist_inputs": logits,
                "action_logp": chances.logp(torch.from_numpy(stored.actions).to(self.device)),
                "values": self.module.compute_values(now),
                "next_values": self.module.compute_values(
                    {"obs": self.features(stored.next_observations), **later}
                ),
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
        columns = {
            name: old[name]
            for name in ("action_dist_inputs", "action_logp", *["values"] * bool(settings.value_clip))
        }
        columns |= {"value_targets": advantages + old["values"], "advantages": advantages}
        if settings.normalize_advantages == "rollout":
            columns["advantages"] = standardized(advantages, kept)
        if self.lags:
            columns["lag_weights"] = np.exp(
                np.minimum(old["action_logp"] - old["played_logp"], MOST_LOG_WEIGHT)
            )
            if settings.normalize_advantages != "minibatch":
                columns["advantages"] *= columns.pop("lag_weights")
        return columns
