"""Updates in plain torch, as a user would write them: SAC, CrossQ, C51 and PQN."""

import copy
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
        rows = torch.arange(len(obs))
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


LEARNERS: dict[str, Any] = {"sac": Sac, "crossq": CrossQ, "c51": C51, "pqn": Pqn}
