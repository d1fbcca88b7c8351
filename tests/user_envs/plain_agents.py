"""Agents whose acting depends on plain state."""

import hidden
import numpy as np
import torch
from torch import nn

from harness import rl


class Table:
    def __init__(self):
        self.values = np.zeros((10_000, 2))
        self.visits = np.zeros(100_000)


class Tabular(rl.Agent):
    """It acts from a large table, and has an optimizer, a counter and large values that it does not."""

    def __init__(self, setup):
        super().__init__(setup)
        self.net = nn.Linear(2, 2)
        self.net.sign = 1.0
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.table = Table()
        self.buffer = []
        self.updates = 0

    def greedy(self, inputs):
        if inputs.abs().sum() > 100:
            return torch.tensor([len(self.buffer) % 2])
        return (self.net.sign * (0 * self.net(inputs) + torch.tensor(self.table.values[0]))).argmax(1)

    def explore(self, observations, step):
        return torch.randint(2, (self.envs,))

    def learn(self, replay, steps):
        self.updates += 1
        self.net.sign = -1.0
        self.table.values[0, 1] -= 1
        self.table.visits += 1
        self.buffer.append(np.ones(10_000))
        self.net(torch.ones(2)).sum().backward()
        self.optimizer.step()
        return ()


class Counted(nn.LazyLinear):
    """It counts its calls in either mode, and makes a buffer in its first update."""

    cls_to_become = None
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        if self.training and torch.is_grad_enabled() and not hasattr(self, "centre"):
            self.register_buffer("centre", inputs.mean(0))
        return super().forward(inputs - getattr(self, "centre", 0)) * (1 + self.calls / 100)


class Lazy(rl.Agent):
    def __init__(self, setup):
        super().__init__(setup)
        self.net = Counted(2)
        self.critic = nn.LazyLinear(1)
        self.optimizer = torch.optim.Adam([*self.net.parameters(), *self.critic.parameters()], 0.01)

    def greedy(self, inputs):
        return self.net(inputs).argmax(1)

    def explore(self, observations, step):
        return torch.randint(2, (self.envs,))

    def learn(self, replay, steps):
        if steps[-1] > 30:
            inputs = self.features(replay.sample(8).observations)
            loss = (self.net(inputs) - 1).square().mean() + self.critic(inputs).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            yield {"loss": loss.item()}


class SeedsItself(Tabular):
    def __init__(self, setup):
        super().__init__(setup)
        torch.manual_seed(1)
        self.net = nn.Linear(2, 2)


class Hider(rl.Agent, hidden.Hiding):
    """It counts its updates in a secret place of itself, of a layer or of its optimizer."""

    class Settings(rl.Settings):
        owner: str = "agent"
        counter: str = "number"
        holders: tuple[str, ...] = ()

    def __init__(self, setup):
        super().__init__(setup)
        self.net = nn.Sequential(nn.Linear(2, 2), nn.Sequential(HidingLayer(2, 2)))
        self.optimizer = HidingSgd(self.net.parameters(), 0.01)
        self.owner().hide(self.settings.counter, list(self.settings.holders))

    def owner(self):
        return {"agent": self, "module": self.net[1][0], "optimizer": self.optimizer}[self.settings.owner]

    def greedy(self, inputs):
        return self.net(inputs).argmax(1)

    def explore(self, observations, step):
        return torch.randint(2, (self.envs,))

    def learn(self, replay, steps):
        if steps[-1] % 10:
            return
        self.owner().count()
        loss = (self.net(self.features(replay.sample(4).observations)) - self.owner().factor()).square()
        self.optimizer.zero_grad()
        loss.mean().backward()
        self.optimizer.step()
        yield {"loss": loss.mean().item()}


class HidingLayer(nn.Linear, hidden.Hiding):
    pass


class HidingSgd(torch.optim.SGD, hidden.Hiding):
    pass


class HidingCallback(rl.Callback, hidden.Hiding):
    """Late in the run, it moves the agent's weights."""

    def __init__(self, counter, holders):
        self.hide(counter, holders)

    def on_episode(self, episode):
        self.count()
        with torch.no_grad():
            next(self.agent.module.parameters()).mul_(1 / self.factor())


turns = 0


class CountsInAGlobal(rl.Callback):
    def on_start(self):
        self.leave_out("seen")
        self.seen = turns

    def on_step(self, transition):
        global turns
        turns += 1
