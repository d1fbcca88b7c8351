"""TD7 (Fujimoto et al. 2023, "For SALE"), in plain torch on the public interface."""

import copy
import math
import zlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness import rl
from harness.agents.td7_assessment import Assessment, Verdict
from harness.agents.td7_networks import Actor, Critics, Encoder, Policy
from harness.config.agents import Td7Config

OFFLINE_IMITATION = 0.1  # the paper's lambda

Network = TypeVar("Network", bound=nn.Module)


class ValueRange(nn.Module):
    """The range of all value targets so far. It is a module so that a policy takes it along to a new run."""

    seen: Tensor
    limits: Tensor  # `seen`, as it was when the target networks were last copied

    def __init__(self) -> None:
        super().__init__()
        largest = torch.finfo().max
        self.register_buffer("seen", torch.tensor([largest, -largest]))
        self.register_buffer("limits", torch.zeros(2))

    def clip(self, values: Tensor) -> Tensor:
        return values.clamp(self.limits[0], self.limits[1])

    def widen(self, values: Tensor) -> None:
        lowest = torch.minimum(self.seen[0], values.min())
        highest = torch.maximum(self.seen[1], values.max())
        self.seen.copy_(torch.stack([lowest, highest]))


class Td7(rl.Agent):
    """TD3 with learned embeddings, loss-adjusted priorities, clipped targets and policy checkpoints."""

    class Settings(Td7Config):
        """Their defaults are in conf/agent/td7.yaml."""

    METRICS = ("encoder_loss", "critic_loss", "actor_loss", "q_mean", "td_error", "checkpoint_return")
    ACTION_KINDS = ("continuous",)
    NEEDS_BOUNDS = True

    settings: Td7Config

    def __init__(self, setup: rl.Setup) -> None:
        super().__init__(setup)
        settings = self.settings
        config = setup.config
        if list(self.features.shapes) != ["vector"]:
            raise rl.Refused(
                f"agent=td7 learns from vectors, and {config.env.id} gives pictures. Drop them with "
                "env.leave_out, or use agent=sac or td3."
            )
        sizes = self.features.shape[0], self.actions.shape[0], settings.width, settings.embedding_size
        self.encoder = Encoder(*sizes).to(self.device)
        self.actor = Actor(*sizes).to(self.device)
        self.critics = Critics(*sizes).to(self.device)
        # The actor and the critics read an older encoder than the one that learns, and their targets one
        # that is older still.
        self.fixed_encoder = _frozen_copy(self.encoder)
        self.target_encoder = _frozen_copy(self.encoder)
        self.target_actor = _frozen_copy(self.actor)
        self.target_critics = _frozen_copy(self.critics)
        self.checkpoint = _frozen_copy(Policy(self.encoder.state, self.actor))
        self.value_range = ValueRange().to(self.device)

        # Each update sets the learning rate.
        self.encoder_optimizer = torch.optim.Adam(self.encoder.parameters())
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters())
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters())
        self.priorities = (settings.priority_alpha, 0.0)  # The Huber loss stands in for importance weights.

        self.updates = 0
        self.owed_updates = 0
        self.ended: list[
            tuple[int, float]
        ] = []  # the env and the return of episodes that `learn` has not seen
        self.assessment = Assessment()
        # A fork that changes the env replaces this, and the checkpoint's return then counts no longer.
        self.task = zlib.crc32(repr((config.env.kwargs, config.env.reset_options)).encode())

        self.is_offline = config.train.offline
        self.demonstrated_steps = config.train.demonstrator_steps if config.train.demonstrator else 0
        self.imitation = settings.imitation
        if self.imitation is None:
            self.imitation = OFFLINE_IMITATION if self.is_offline else 0.0
        self.leave_out("is_offline", "demonstrated_steps", "imitation")

    def describe_updates(self) -> str:
        return "compiled" if self.device.type == "cpu" else "traced, and run as CUDA graphs"

    def greedy(self, inputs: Tensor, *_: object, **__: object) -> Tensor:
        actions: Tensor = self.checkpoint(inputs)
        return actions

    def explore(self, observations: rl.Observation, step: int) -> Tensor:
        if step < self.settings.learning_starts:
            return torch.rand(self.envs, *self.actions.shape) * 2 - 1
        noise = rl.value_at(self.settings.exploration_noise, step)
        return self.noisy_actions(self.features(observations), noise)

    def after_transition(self, transition: rl.Transition) -> None:
        self.ended += [(episode.env, episode.total_reward) for episode in transition.ended]

    def learn(self, replay: rl.Replay, steps: range) -> Iterator[rl.Metrics]:
        settings = self.settings
        step = steps[-1]
        ended = self.ended
        self.ended = []
        if self.is_offline:
            self.owed_updates += 1
        elif step >= settings.learning_starts:
            self.owed_updates += rl.due(steps, settings.update_every_steps) * settings.updates_at_once
        else:
            return

        verdict = self.assess(ended, step)
        if verdict is Verdict.UNDER_WAY:
            return
        if verdict is Verdict.BETTER:
            self.keep_policy()
        while self.owed_updates:
            self.owed_updates -= 1
            yield self.update(replay, step)
        if verdict is Verdict.UNKNOWN:
            self.keep_policy()

    def rehearse(self, replay: rl.Replay) -> Iterator[rl.Metrics]:
        yield self.update(replay, 0)

    def assess(self, ended: list[tuple[int, float]], step: int) -> Verdict:
        """Says how the policy that explores compares with the checkpoint, now that these have ended."""
        settings = self.settings
        if self.is_offline or not settings.policy_checkpoints or step < self.demonstrated_steps:
            return self.assessment.give_up()
        is_late = self.updates > settings.assess_more_after_updates
        self.assessment.set_terms(settings.assessed_episodes if is_late else 1, self.task)
        return self.assessment.follow(ended, settings.max_assessed_steps)

    def update(self, replay: rl.Replay, step: int) -> rl.Metrics:
        """Draws a batch and fits it, with the schedules at `step`."""
        settings = self.settings
        self.updates += 1
        for optimizer in (self.encoder_optimizer, self.actor_optimizer, self.critic_optimizer):
            optimizer.param_groups[0]["lr"] = rl.value_at(settings.lr, step)

        batch = replay.sample(settings.batch_size)
        imitation = None
        if self.imitation:  # Only given actions are imitated, and not the agent's own earlier ones.
            is_given = torch.as_tensor(batch.numbers < replay.given, device=self.device)
            imitation = is_given * float(rl.value_at(self.imitation, step))
        metrics, priorities = self.fit(
            self.features(batch.observations),
            batch.actions,
            batch.rewards,
            batch.terminated,
            self.features(batch.next_observations),
            imitation,
            moves_actor=self.updates % settings.policy_delay == 0,
        )
        if not math.isfinite(metrics["critic_loss"]):
            raise rl.Diverged(
                f"Learning diverged: the critics' loss is {metrics['critic_loss']}. "
                "Try a lower agent.lr, or smaller rewards and observations."
            )
        replay.prioritize(batch, priorities)

        if self.updates % settings.target_every_updates == 0:
            self.copy_targets()
            replay.refresh_highest_priority()
        if self.assessment.best_return is not None:
            metrics["checkpoint_return"] = self.assessment.best_return
        return metrics

    @rl.compiled
    def noisy_actions(self, states: Tensor, noise: float) -> Tensor:
        actions: Tensor = self.actor(states, self.fixed_encoder.state(states))
        return (actions + noise * torch.randn_like(actions)).clamp(-1, 1)

    @rl.compiled
    def fit(
        self,
        states: Tensor,
        actions: Tensor,
        rewards: Tensor,
        terminated: Tensor,
        next_states: Tensor,
        imitation: Tensor | None,
        *,
        moves_actor: bool,
    ) -> tuple[rl.Metrics, Tensor]:
        """Takes one step with the encoder, the critics and perhaps the actor.

        `imitation` has the weight of each row's behaviour cloning. Returns the metrics, and each row's
        priority before it is raised to alpha.
        """
        with torch.no_grad():
            next_embeddings = self.encoder.state(next_states)
        predicted = self.encoder.state_action(self.encoder.state(states), actions)
        encoder_loss = functional.mse_loss(predicted, next_embeddings)
        _descend(self.encoder_optimizer, encoder_loss)

        with torch.no_grad():
            goals = rewards + self.settings.gamma * ~terminated * self.next_values(next_states)
            self.value_range.widen(goals)
        embeddings = self.fixed_encoder.state(states)
        values = self.critics(
            states, actions, embeddings, self.fixed_encoder.state_action(embeddings, actions)
        )
        goals = goals[:, None].expand_as(values)
        threshold = self.settings.huber_threshold
        critic_loss = (
            functional.huber_loss(values, goals, reduction="none", delta=threshold).sum(dim=1).mean()
        )
        _descend(self.critic_optimizer, critic_loss)

        errors = (values.detach() - goals).abs().amax(dim=1)
        metrics = {
            "encoder_loss": encoder_loss.item(),
            "critic_loss": critic_loss.item(),
            "q_mean": values.mean().item(),
            "td_error": errors.mean().item(),
        }
        if moves_actor:
            actor_loss = self.actor_loss(states, embeddings, actions, imitation)
            _descend(self.actor_optimizer, actor_loss)
            metrics["actor_loss"] = actor_loss.item()
        return metrics, (errors / threshold).clamp(min=1)

    def next_values(self, states: Tensor) -> Tensor:
        """Returns the lower target's values of the target actor's noisy actions, within the known range."""
        settings = self.settings
        embeddings = self.target_encoder.state(states)
        actions = self.target_actor(states, embeddings)
        noise = settings.target_noise * torch.randn_like(actions)
        actions = (actions + noise.clamp(-settings.target_noise_clip, settings.target_noise_clip)).clamp(
            -1, 1
        )
        predicted = self.target_encoder.state_action(embeddings, actions)
        return self.value_range.clip(self.target_critics(states, actions, embeddings, predicted).amin(dim=1))

    def actor_loss(
        self, states: Tensor, embeddings: Tensor, stored: Tensor, imitation: Tensor | None
    ) -> Tensor:
        """Returns minus the mean of both critics' values, and the cost of leaving the `stored` actions."""
        actions = self.actor(states, embeddings)
        predicted = self.fixed_encoder.state_action(embeddings, actions)
        values: Tensor = self.critics(states, actions, embeddings, predicted)
        if imitation is None:
            return -values.mean()
        distance = (imitation[:, None] * (actions - stored).square()).mean()
        loss: Tensor = values.detach().abs().mean() * distance - values.mean()
        return loss

    @rl.compiled
    def copy_targets(self) -> None:
        _copy(self.actor, self.target_actor)
        _copy(self.critics, self.target_critics)
        _copy(self.fixed_encoder, self.target_encoder)
        _copy(self.encoder, self.fixed_encoder)
        self.value_range.limits.copy_(self.value_range.seen)

    @rl.compiled
    def keep_policy(self) -> None:
        """Makes the policy that explores the checkpoint, which is what evaluation and exports play."""
        _copy(self.fixed_encoder.state, self.checkpoint.encoder)
        _copy(self.actor, self.checkpoint.actor)


def _frozen_copy(module: Network) -> Network:
    return copy.deepcopy(module).requires_grad_(False)


def _copy(source: nn.Module, target: nn.Module) -> None:
    for weight, copied in zip(source.parameters(), target.parameters(), strict=True):
        copied.copy_(weight.detach())


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Takes one step. No gradient is worked out for the weights that this optimizer does not have."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
