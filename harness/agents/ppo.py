"""PPO on RLlib's module and loss.

A rollout is the newest part of the store. The weights stand still while it is collected, so its old
probabilities and values are worked out when it is full, and a checkpoint may fall anywhere inside it.

If the agent lags, a rollout's updates are spread over the steps of the next, which a copy of the weights
plays. Clipping then keeps near the weights that learning began with, and each advantage is weighted by how
much likelier those make its action than the copy did.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian

from harness.agents.adam import Adam
from harness.agents.base import BuiltIn
from harness.agents.distributions import FORBIDDEN, OwnDistribution, masked
from harness.agents.learners import with_networks
from harness.agents.ppo_networks import Catalog
from harness.agents.recurrent import Recurrent
from harness.agents.rollouts import Columns, Rollout, discounted, sequences, standardized
from harness.agents.updates.actor import Actor
from harness.agents.updates.base import act
from harness.agents.updates.compiled_ppo import CompiledPpo
from harness.agents.updates.ppo import PpoUpdates, TorchPpo, run_module
from harness.config.agents import PpoConfig
from harness.config.values import due, next_due, value_at
from harness.envs.spec import mask_of
from harness.errors import Refused
from harness.job import Batch, Column, Replay
from harness.replay.observations import Observation
from harness.rl.agent import Metrics, Setup
from harness.rl.features import Inputs
from harness.util.trees import State
from harness.util.units import MIB, round_up

# Besides the logits: values, advantages, flags and the shuffled order, with their temporaries.
COLUMN_BYTES = 64
LOGIT_BYTES = 2 * 4  # two copies of a float
INPUT_COPIES = 4  # of floats, while a whole rollout's observations are normalized
MOST_HELD_BYTES = 32 * MIB
REHEARSED_BATCHES = 4
MOST_LOG_WEIGHT = 1.0  # for an action that older weights chose
KL_MARGIN = 1.5  # on the target, as in Stable-Baselines3


class Ppo(BuiltIn):
    """Proximal policy optimization, with a clipped objective and generalized advantage estimation."""

    class Settings(PpoConfig):
        """Their defaults are in conf/agent/ppo.yaml."""

    DEFAULTS = "ppo"
    TORCH_UPDATES = TorchPpo
    COMPILED_UPDATES = CompiledPpo
    UPDATES_DRAW = False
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

    settings: PpoConfig
    updater: PpoUpdates

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        super().__init__(setup, _rllib_config(setup))
        self._steps = round_up(settings.rollout_steps, self.envs)  # of one rollout
        self.capacity = 2 * self._steps if self.lags else self._steps
        self._rollout: Rollout | None = None
        self.optimizers = {"all": Adam(self.module.parameters(), settings.grad_clip, settings.adam_eps)}
        logits = sum(self.actions.choices) + 2 * self.actions.numbers
        self.heap_bytes_per_transition = COLUMN_BYTES + LOGIT_BYTES * logits
        self._held_bytes_each = self._bytes_to_hold(setup)
        self.heap_bytes_per_transition += self._held_bytes_each
        if self.lags:
            self.columns = {"logits": Column((logits,))}
        catalogs_distribution = getattr(self.module.catalog, "usual_distribution", TorchCategorical)
        usual = catalogs_distribution, TorchCategorical, TorchDiagGaussian
        self._own_distribution = OwnDistribution.of(self.module, usual, settings)
        if settings.initial_log_std:
            self._set_log_std()
        if settings.recurrent:
            self._add_memory()
        self.made()
        if settings.recurrent:  # It comes after `made`, so that it is saved as an attribute.
            self.critic_state = torch.zeros(self.envs, self.module.encoder.critic_size, device=self.device)

    def steps_between_long_updates(self) -> int:
        return self._steps

    def next_learning_step(self, replay: Replay, step: int) -> int:
        return step + 1 if self._meets_users_code else next_due(step, self._steps)

    def explore(self, observations: Observation, step: int) -> Any:
        if self._choosing_program:
            return self._choosing_program(observations).copy()
        columns: dict[str, Any] = {}
        if self._own_distribution:
            drawn, columns = self._step_module(observations)
            return (drawn, columns) if columns else drawn.numpy(force=True)
        if self.recurrent_size:
            outputs, columns = self._step_module(observations)
            logits = outputs.numpy(force=True)
        else:
            logits = self.outputs_in_play(observations)

        # A row has each choice's logit, then each number's mean, and then each number's log deviation.
        choices = sum(self.actions.choices)
        numbers = self.actions.numbers
        mask = mask_of(observations)
        if mask is not None:
            logits[:, :choices][~mask] = FORBIDDEN
        if self.lags:
            columns = {"logits": logits.copy()}
        actions = logits[:, choices : choices + numbers]
        if numbers:
            actions = actions + np.exp(logits[:, choices + numbers :]) * self.noise.normal(actions.shape)
        if choices:
            noise = self.noise.held(self.exploration.gumbel(size=(len(logits), choices)))
            actions = self.actions.joined(self.actions.best(logits[:, :choices] + noise), actions)
        return (actions, columns) if columns else actions

    def begin_episodes(self, envs: np.ndarray) -> None:
        super().begin_episodes(envs)
        self.critic_state = self.critic_state.index_fill(0, torch.tensor(envs, device=self.device), 0)

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        choices = sum(self.actions.choices)
        means = outputs[:, choices : choices + self.actions.numbers]
        if not choices:
            return means.copy()
        return self.actions.joined(self.actions.best(outputs[:, :choices], mask), means)

    def greedy(self, inputs: Inputs, mask: torch.Tensor | None = None, state: Any = None) -> Any:
        batch = {"obs": inputs}
        if state is not None:
            batch["state_in"] = state
        outputs = self.module._forward_inference(batch)
        logits = masked(outputs["action_dist_inputs"], mask)
        actions = self._own_distribution.greedy(logits) if self._own_distribution else self._modes(logits)
        return actions if state is None else (actions, outputs["state_out"])

    def learn(self, replay: Replay, steps: range) -> Iterator[Metrics]:
        if due(steps, self._steps):
            end = replay.window[1]
            yield from self._begin_rollout(replay, np.arange(end - self._steps, end), self.settings.epochs)
        if self._rollout:
            played = steps[-1] % self._steps + self.envs if self.lags else self._steps
            yield from self._fit_rollout(replay, played / self._steps, steps[-1])

    def rehearse(self, replay: Replay) -> Iterator[Metrics]:
        size = min(self._steps, round_up(REHEARSED_BATCHES * self.settings.batch_size, self.envs))
        yield from self._begin_rollout(replay, np.resize(np.arange(*replay.window), size), epochs=1)
        yield from self._fit_rollout(replay, share=1, step=0)

    def fit(self, batch: dict[str, Any], step: int) -> Metrics:
        """Takes one gradient step on `batch`, which is in RLlib's form, with the schedules at `step`."""
        lr = value_at(self.settings.lr, step)
        entropy_coeff = value_at(self.settings.entropy_coeff, step)
        clip = value_at(self.settings.clip, step)
        return self.updater.fit(batch, lr, entropy_coeff, clip)

    def state_dict(self) -> State:
        return super().state_dict() | {"rollout": dict(vars(self._rollout)) if self._rollout else None}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._rollout = Rollout(**state["rollout"]) if state["rollout"] else None

    def _bytes_to_hold(self, setup: Setup) -> int:
        """Returns the memory that `_held_columns` takes for a transition, or 0 if the rollout is not held."""
        features = self.features
        if self.lags or self._may_change or not self._needs_no_tensors or features.scales:
            return 0
        layout = setup.spec.layout(setup.config, self._steps)
        read_bytes = layout.step_dtype.itemsize + 2 * layout.frame_stack * layout.vector_dtype.itemsize
        held_bytes = read_bytes + INPUT_COPIES * 4 * sum(map(math.prod, features.shapes.values()))
        is_small = not layout.frame_dtype.itemsize and held_bytes * self._steps <= MOST_HELD_BYTES
        return held_bytes if is_small else 0

    @cached_property
    def _choosing_program(self) -> Actor | None:
        """A program that does all of `explore`, for choices that are drawn afresh at each step."""
        actor = (
            None
            if self.actions.numbers or self.settings.noise_correlation
            else self._make_acting_program(self.envs)
        )
        if actor:
            actor.choose(self.actions, self.exploration, has_masks=self.has_masks)
        return actor

    def _set_log_std(self) -> None:
        head = getattr(self.module, "pi", None)
        log_std = getattr(head, "log_std", None)
        if not isinstance(log_std, torch.nn.Parameter):
            why = "no action is continuous"
            if self.actions.numbers:
                why = "the module has no parameter pi.log_std"
            raise Refused(f"agent.initial_log_std would do nothing, since {why}.")
        log_std.data.fill_(self.settings.initial_log_std)

    def _add_memory(self) -> None:
        encoder = getattr(self.module, "encoder", None)
        if not isinstance(encoder, Recurrent):
            raise Refused("agent.module builds its own encoder, so agent.recurrent would do nothing.")
        self.recurrent_size = encoder.actor_size
        self.columns = {"state_in": Column((encoder.actor_size + encoder.critic_size,))}

    def _step_module(self, observations: Observation) -> tuple[torch.Tensor, dict[str, Any]]:
        """Runs the module, and carries its state on. Returns its logits or own draw, and the columns."""
        states = [self.recurrent_state, self.critic_state] if self.recurrent_size else []
        own = self._own_distribution
        mask = self.features.mask(observations) if own else None
        found, state_in, states = act(self, run_module, self.features(observations), states, mask, own)
        if not self.recurrent_size:
            return found, {}
        self.recurrent_state, self.critic_state = states
        return found, {"state_in": state_in}

    def _modes(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the likeliest choice of each group, and then the numbers' means."""
        spec = self.actions
        sizes = list(spec.choices)
        if spec.numbers:
            sizes += [spec.numbers, spec.numbers]
        pieces = logits.split(sizes, dim=1)
        best = [group.argmax(dim=1, keepdim=True) for group in pieces[: len(spec.choices)]]
        if spec.kind == "discrete":
            return best[0][:, 0]
        if spec.numbers:
            means = pieces[-2]
            best = [*(each.float() for each in best), means]
        return torch.cat(best, dim=1)

    def _stored_columns(self, stored: Batch) -> Columns:
        """Returns what the networks need beside the observations."""
        mask = mask_of(stored.observations)
        if mask is None:
            return stored.columns
        return stored.columns | {"action_mask": mask.copy()}

    def _begin_rollout(self, replay: Replay, numbers: np.ndarray, epochs: int) -> Iterator[Metrics]:
        """Works out the advantages of these transitions, and makes them the rollout to learn from."""
        old: Columns = {}
        batches = math.ceil(len(numbers) / self.settings.batch_size)
        for places in np.array_split(np.arange(len(numbers)), batches):
            # Copied at once, since small arrays left between the large ones keep the heap from being reused.
            for name, piece in self._old_columns(replay, numbers[places]).items():
                if name not in old:
                    old[name] = np.empty((len(numbers), *piece.shape[1:]), piece.dtype)
                old[name][places] = piece
            yield {}  # A sign of life, since a long rollout takes a while.
        yield from self.updater.add_next_values(replay, numbers, old)
        if self.lags:
            self.updater.publish()
        # Only now, since the old probabilities must come from the inputs that the agent really acted on.
        self.normalizers.catch_up(replay)
        kept = np.flatnonzero(~old["stands_in"])
        if not len(kept):
            return
        columns = self._with_advantages(old, kept)
        if self.recurrent_size:
            columns["sequences"] = sequences(old["begins"], self.envs, self.settings.sequence_steps)
        self._rollout = Rollout(numbers, columns, kept, self.settings.batch_size, epochs)

    def _fit_rollout(self, replay: Replay, share: float, step: int) -> Iterator[Metrics]:
        """Fits minibatches until this share of the rollout's updates is done."""
        held = self._held_columns(replay, self._rollout) if self._rollout and self._held_bytes_each else None
        while self._rollout and self._rollout.done < share * self._rollout.updates:
            rollout = self._rollout
            rows = rollout.next_rows(self.sampling)
            if rollout.done >= rollout.updates:
                self._rollout = None
            batch = {name: column.take(rows, 0) for name, column in (held or rollout.columns).items()}
            if self.settings.normalize_advantages == "minibatch":
                batch["advantages"] = standardized(batch["advantages"]) * batch.pop("lag_weights", 1)
            self.seed_torch()
            if not held:
                stored = replay.read(rollout.numbers[rows])
                batch = self.tensors(self._stored_columns(stored) | batch | {"actions": stored.actions})
                batch["obs"] = self.inputs(stored.observations)
            metrics = self.fit(batch, step)
            # If the agent lags, a rollout's first metrics are those of the last one's last update.
            is_of_this_rollout = rollout.done > 1 or not self.lags
            target_kl = self.settings.target_kl
            if target_kl and is_of_this_rollout and metrics.get("kl", 0) > KL_MARGIN * target_kl:
                self._rollout = None
            yield metrics

    def _held_columns(self, replay: Replay, rollout: Rollout) -> Columns:
        """Returns all that an update takes, for the whole rollout, so that no minibatch reads the replay."""
        stored = replay.read(rollout.numbers)
        given = {"actions": stored.actions, "obs": self.inputs(stored.observations)}
        return self._stored_columns(stored) | rollout.columns | given

    def _old_columns(self, replay: Replay, numbers: np.ndarray) -> Columns:
        """Returns these transitions' rewards and flags, and what the weights make of them before learning."""
        stored = replay.read(numbers)
        stands_in = stored.numbers != numbers  # for a step that damage has taken
        columns = {
            "rewards": stored.rewards,
            "terminated": stored.terminated,
            "stands_in": stands_in,
            "begins": stored.begins_episode | stands_in,
        }
        return columns | self.updater.evaluate(stored, self._stored_columns(stored))

    def _with_advantages(self, old: Columns, kept: np.ndarray) -> Columns:
        """Returns the columns that the loss needs."""
        settings = self.settings
        future = settings.gamma * old["next_values"] * ~old["terminated"]
        td_errors = self.normalizers.rewards(old["rewards"]) + future - old["values"]
        decay = settings.gamma * settings.gae_lambda
        begins = old["begins"].reshape(-1, self.envs)
        advantages = discounted(td_errors.reshape(-1, self.envs), begins, decay).ravel()

        columns = {"action_dist_inputs": old["action_dist_inputs"], "action_logp": old["action_logp"]}
        if settings.value_clip:
            columns["values"] = old["values"]
        columns["value_targets"] = advantages + old["values"]
        columns["advantages"] = advantages
        if settings.normalize_advantages == "rollout":
            columns["advantages"] = standardized(advantages, kept)
        if self.lags:
            lag_weights = np.exp(np.minimum(old["action_logp"] - old["played_logp"], MOST_LOG_WEIGHT))
            if settings.normalize_advantages == "minibatch":
                columns["lag_weights"] = lag_weights  # They are applied after the normalization.
            else:
                columns["advantages"] *= lag_weights
        return columns


def _rllib_config(setup: Setup) -> Any:
    settings = setup.settings
    rllib = PPOConfig().training(
        clip_param=value_at(settings.clip, 0),
        vf_loss_coeff=settings.value_coeff,
        vf_clip_param=1e30,
        use_kl_loss=False,
    )
    are_images = [part.image for part in setup.spec.observation.values()]
    has_own_critic = bool(settings.critic_hidden) and not all(are_images)
    model: dict[str, Any] = {
        "free_log_std": setup.spec.actions.kind == "continuous",
        "vf_share_layers": any(are_images) and not has_own_critic,
    }
    if settings.recurrent:
        model |= {"recurrent": settings.recurrent, "recurrent_size": settings.recurrent_size}
    return with_networks(rllib, Catalog, settings, **model)
