"""Updates in plain torch, as a user would write them: SAC, CrossQ, C51, PQN, IQN and a recurrent A2C.

The last three show what the compiler does for code that it was not tuned on. So do not tune it on them.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

OBSERVATIONS = 3
ACTIONS = 1
CHOICES = 4
ATOMS = 51
GAMMA = 0.99
TAU = 0.005
QUANTILES = 8
COSINES = 64
SEQUENCE_STEPS = 4


def mlp(inputs: int, width: int, outputs: int, norm: Any = None) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in (inputs, width):
        layers.append(nn.Linear(size, width))
        if norm:
            layers.append(norm(width))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Learner(nn.Module):
    is_discrete = False

    def batch(self, rows: int) -> tuple[Tensor, ...]:
        """Returns observations, actions, rewards, next observations and ends, all made up."""
        actions = torch.randint(CHOICES, (rows,)) if self.is_discrete else torch.rand(rows, ACTIONS) * 2 - 1
        ends = (torch.rand(rows) < 0.1).float()
        return (
            torch.randn(rows, OBSERVATIONS),
            actions,
            torch.randn(rows),
            torch.randn(rows, OBSERVATIONS),
            ends,
        )

    def update(self, obs: Tensor, actions: Tensor, rewards: Tensor, next_obs: Tensor, ends: Tensor) -> Any:
        raise NotImplementedError


class Sac(Learner):
    def __init__(self, width: int, norm: Any = None) -> None:
        super().__init__()
        self.actor = mlp(OBSERVATIONS, width, 2 * ACTIONS)
        self.critics = nn.ModuleList(mlp(OBSERVATIONS + ACTIONS, width, 1, norm) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 3e-4)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), 3e-4)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], 3e-4)

    def act(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(obs).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
        drawn = normal.rsample()
        actions = drawn.tanh()
        return actions, (normal.log_prob(drawn) - torch.log(1 - actions**2 + 1e-6)).sum(1)

    def values(self, critics: nn.ModuleList, obs: Tensor, actions: Tensor) -> list[Tensor]:
        inputs = torch.cat([obs, actions], dim=1)
        return [critic(inputs).squeeze(1) for critic in critics]

    def update(self, obs: Tensor, actions: Tensor, rewards: Tensor, next_obs: Tensor, ends: Tensor) -> Any:
        with torch.no_grad():
            next_actions, log_probs = self.act(next_obs)
            later = torch.min(*self.values(self.targets, next_obs, next_actions))
            goal = rewards + GAMMA * (1 - ends) * (later - self.log_alpha.exp() * log_probs)
        first, second = self.values(self.critics, obs, actions)
        loss = functional.mse_loss(first, goal) + functional.mse_loss(second, goal)
        descend(self.critic_optimizer, loss)
        actor_loss = self.update_actor(obs)
        with torch.no_grad():
            for target, online in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(online, TAU)
        return {"critic_loss": loss.item(), "actor_loss": actor_loss.item()}

    def update_actor(self, obs: Tensor) -> Tensor:
        actions, log_probs = self.act(obs)
        value = torch.min(*self.values(self.critics, obs, actions))
        loss = (self.log_alpha.exp().detach() * log_probs - value).mean()
        descend(self.actor_optimizer, loss)
        descend(self.alpha_optimizer, -(self.log_alpha * (log_probs.detach() - ACTIONS)).mean())
        return loss


class CrossQ(Sac):
    def __init__(self, width: int) -> None:
        super().__init__(width, nn.BatchNorm1d)
        del self.targets

    def update(self, obs: Tensor, actions: Tensor, rewards: Tensor, next_obs: Tensor, ends: Tensor) -> Any:
        with torch.no_grad():
            next_actions, log_probs = self.act(next_obs)
        self.critics.train()
        both = self.values(self.critics, torch.cat([obs, next_obs]), torch.cat([actions, next_actions]))
        now, later = torch.stack(both).chunk(2, dim=1)
        soft = later.min(dim=0).values - self.log_alpha.exp() * log_probs
        loss = (now - (rewards + GAMMA * (1 - ends) * soft).detach()).square().mean()
        descend(self.critic_optimizer, loss)
        self.critics.eval()
        return {"critic_loss": loss.item(), "actor_loss": self.update_actor(obs).item()}


class C51(Learner):
    is_discrete = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = mlp(OBSERVATIONS, width, CHOICES * ATOMS)
        self.target = copy.deepcopy(self.net)
        self.atoms = torch.linspace(-10, 10, ATOMS)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 3e-4)

    def update(self, obs: Tensor, actions: Tensor, rewards: Tensor, next_obs: Tensor, ends: Tensor) -> Any:
        rows = torch.arange(len(obs), device=obs.device)
        with torch.no_grad():
            later = self.target(next_obs).view(-1, CHOICES, ATOMS).softmax(2)
            best = later[rows, (later * self.atoms).sum(2).argmax(1)]
            moved = (rewards[:, None] + GAMMA * (1 - ends[:, None]) * self.atoms).clamp(-10, 10)
            place = (moved + 10) / 20 * (ATOMS - 1)
            lower = place.floor().clamp(max=ATOMS - 2)
            goal = torch.zeros_like(best)
            goal.scatter_add_(1, lower.long(), best * (lower + 1 - place))
            goal.scatter_add_(1, lower.long() + 1, best * (place - lower))
        log_probs = self.net(obs).view(-1, CHOICES, ATOMS)[rows, actions].log_softmax(1)
        loss = -(goal * log_probs).sum(1).mean()
        descend(self.optimizer, loss)
        return {"loss": loss.item()}


class Pqn(Learner):
    is_discrete = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = mlp(OBSERVATIONS, width, CHOICES, nn.LayerNorm)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 3e-4)

    def update(self, obs: Tensor, actions: Tensor, rewards: Tensor, next_obs: Tensor, ends: Tensor) -> Any:
        with torch.no_grad():
            goal = rewards + GAMMA * (1 - ends) * self.net(next_obs).max(dim=1).values
        loss = functional.mse_loss(self.net(obs).gather(1, actions[:, None]).squeeze(1), goal)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 10)
        self.optimizer.step()
        return {"loss": loss.item()}


class QuantileNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.torso = nn.Sequential(nn.Linear(OBSERVATIONS, width), nn.ReLU())
        self.embedding = nn.Sequential(nn.Linear(COSINES, width), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CHOICES))
        self.frequencies = math.pi * torch.arange(1, COSINES + 1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each action's return at random quantiles, and those quantiles."""
        quantiles = torch.rand(len(obs), QUANTILES, 1, device=obs.device)
        embedded = self.embedding(torch.cos(quantiles * self.frequencies))
        return self.head(self.torso(obs)[:, None] * embedded), quantiles


class Iqn(Learner):
    is_discrete = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = QuantileNetwork(width)
        self.target = copy.deepcopy(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 3e-4)

    def update(self, obs: Tensor, actions: Tensor, rewards: Tensor, next_obs: Tensor, ends: Tensor) -> Any:
        rows = torch.arange(len(obs), device=obs.device)
        with torch.no_grad():
            later, _ = self.target(next_obs)
            best = later[rows, :, later.mean(1).argmax(1)]
            goal = rewards[:, None] + GAMMA * (1 - ends[:, None]) * best
        returns, quantiles = self.net(obs)
        errors = goal[:, None, :] - returns[rows, :, actions][:, :, None]
        huber = functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        loss = ((quantiles - (errors.detach() < 0).float()).abs() * huber).sum(1).mean()
        descend(self.optimizer, loss)
        return {"loss": loss.item()}


class RecurrentA2c(Learner):
    """It reads the batch's rows as sequences, side by side."""

    is_discrete = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.torso = nn.Sequential(nn.Linear(OBSERVATIONS, width), nn.Tanh())
        self.cell = nn.GRUCell(width, width)
        self.actor = nn.Linear(width, CHOICES)
        self.critic = nn.Linear(width, 1)
        self.optimizer = torch.optim.Adam(self.parameters(), 3e-4)

    def update(self, obs: Tensor, actions: Tensor, rewards: Tensor, next_obs: Tensor, ends: Tensor) -> Any:
        inputs = self.torso(obs).unflatten(0, (SEQUENCE_STEPS, -1))
        goes_on = 1 - ends.view(SEQUENCE_STEPS, -1, 1)
        state = torch.zeros_like(inputs[0])
        states = []
        for step in range(SEQUENCE_STEPS):
            states.append(self.cell(inputs[step], state))
            state = states[-1] * goes_on[step]
        with torch.no_grad():
            later = self.critic(self.cell(self.torso(next_obs[-len(state) :]), state))
            returns: list[Tensor] = []
            for step in reversed(range(SEQUENCE_STEPS)):
                later = rewards.view(SEQUENCE_STEPS, -1, 1)[step] + GAMMA * goes_on[step] * later
                returns.insert(0, later)
        outputs = torch.cat(states)
        advantages = (torch.cat(returns) - self.critic(outputs)).squeeze(1)
        policy = torch.distributions.Categorical(logits=self.actor(outputs))
        actor_loss = -(policy.log_prob(actions) * advantages.detach() + 0.01 * policy.entropy()).mean()
        loss = actor_loss + 0.5 * advantages.square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizer.step()
        return {"loss": loss.item()}


LEARNERS: dict[str, Any] = {
    "sac": Sac,
    "crossq": CrossQ,
    "c51": C51,
    "pqn": Pqn,
    "iqn": Iqn,
    "recurrent_a2c": RecurrentA2c,
}
