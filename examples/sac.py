"""SAC in plain torch, with its acting and its update compiled. See docs/compiled.md.

python -m harness agent=custom agent.target=sac:Sac env.code=examples env=pendulum
"""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from harness import rl


def network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Takes one step. No gradient is worked out for the weights that this optimizer does not have."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


class Sac(rl.Agent):
    class Settings(rl.Settings):
        width: int = 256
        batch_size: int = 256
        lr: float = 0.001
        gamma: float = 0.99
        tau: float = 0.005
        random_steps: int = 1000

    ACTION_KINDS = ("continuous",)
    NEEDS_BOUNDS = True

    def __init__(self, setup: rl.Setup) -> None:
        super().__init__(setup)
        inputs = self.features.shape[0]
        width = self.settings.width
        self.size = self.actions.shape[0]
        self.actor = network(inputs, width, 2 * self.size).to(self.device)
        self.critics = nn.ModuleList(network(inputs + self.size, width, 1) for _ in range(2)).to(self.device)
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros((), device=self.device))
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], self.settings.lr)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), self.settings.lr)

    def draw(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns actions from the policy, and their log probabilities."""
        mean, log_std = self.actor(inputs).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
        drawn = normal.rsample()
        actions = drawn.tanh()
        return actions, (normal.log_prob(drawn) - torch.log(1 - actions**2 + 1e-6)).sum(1)

    def values(self, critics: nn.ModuleList, inputs: Tensor, actions: Tensor) -> Tensor:
        joined = torch.cat([inputs, actions], dim=1)
        return torch.cat([critic(joined) for critic in critics], dim=1)

    @rl.compiled
    def act(self, inputs: Tensor) -> Tensor:
        return self.draw(inputs)[0]

    @rl.compiled
    def update(
        self, inputs: Tensor, next_inputs: Tensor, actions: Tensor, rewards: Tensor, ends: Tensor
    ) -> rl.Metrics:
        alpha = self.log_alpha.exp().detach()
        with torch.no_grad():
            next_actions, log_probs = self.draw(next_inputs)
            later = self.values(self.targets, next_inputs, next_actions).amin(1) - alpha * log_probs
            goal = rewards + self.settings.gamma * ~ends * later
        critic_loss = (self.values(self.critics, inputs, actions) - goal[:, None]).square().mean()
        descend(self.critic_optimizer, critic_loss)

        actions, log_probs = self.draw(inputs)
        actor_loss = (alpha * log_probs - self.values(self.critics, inputs, actions).amin(1)).mean()
        alpha_loss = -(self.log_alpha * (log_probs.detach() - self.size)).mean()
        descend(self.actor_optimizer, actor_loss + alpha_loss)

        with torch.no_grad():
            for target, online in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(online, self.settings.tau)
        return {"critic_loss": critic_loss.item(), "actor_loss": actor_loss.item(), "alpha": alpha.item()}

    def greedy(self, inputs: Tensor, *_: object, **__: object) -> Tensor:
        return self.actor(inputs)[:, : self.size].tanh()

    def explore(self, observations: rl.Observation, step: int) -> Tensor:
        if step < self.settings.random_steps:
            return torch.rand(self.envs, self.size) * 2 - 1
        return self.act(self.features(observations))

    def learn(self, replay: rl.Replay, steps: range) -> Iterator[rl.Metrics]:
        for step in steps:
            if step >= self.settings.random_steps:
                yield from self.rehearse(replay)

    def rehearse(self, replay: rl.Replay) -> Iterator[rl.Metrics]:
        batch = replay.sample(self.settings.batch_size)
        inputs = self.features(batch.observations)
        next_inputs = self.features(batch.next_observations)
        yield self.update(inputs, next_inputs, batch.actions, batch.rewards, batch.terminated)
