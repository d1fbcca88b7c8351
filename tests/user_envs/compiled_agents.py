"""An agent whose every function is compiled, with a counter, a schedule, draws and a delayed target."""

import copy

import torch
from torch import nn

from harness import rl


class Counting(rl.Agent):
    class Settings(rl.Settings):
        lr: float = 0.01

    def __init__(self, setup):
        super().__init__(setup)
        self.net = nn.Sequential(nn.Linear(self.features.shape[0], 8), nn.Tanh(), nn.Linear(8, 2))
        self.target = copy.deepcopy(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), self.settings.lr)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.updates = 0
        self.scale = 1.0

    @rl.compiled
    def greedy(self, inputs):
        return self.net(inputs * self.scale).argmax(dim=1)

    @rl.compiled
    def act(self, inputs, step):
        is_random = torch.rand(len(inputs)) < max(0.1, 1 - step / 200)
        return torch.where(is_random, torch.randint(2, (len(inputs),)), self.greedy(inputs))

    def explore(self, observations, step):
        return self.act(self.features(observations), step)

    @rl.compiled
    def update(self, inputs, later, batch):
        goal = batch.rewards + 0.5 * ~batch.terminated * self.target(later).detach().amax(1)
        loss = (self.net(inputs * self.scale).gather(1, batch.actions[:, None])[:, 0] - goal).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.updates += 1
        self.scale *= 1.001
        if self.updates % 7 == 0:
            self.target.load_state_dict(self.net.state_dict())
        return {"loss": loss.item()}

    def learn(self, replay, steps):
        batch = replay.sample(16)
        yield self.update(self.features(batch.observations), self.features(batch.next_observations), batch)
        self.schedule.step()
