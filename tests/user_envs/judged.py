"""Envs and an agent for the tests of evaluation."""

import numpy as np
import torch
from score_envs import Fragile, Sign

from harness import rl


class Endless(Sign):
    """It pays 1 for each step, and never ends."""

    length = np.inf
    steps_taken = 0

    def pay(self, action):
        Endless.steps_taken += 1
        return 1.0


class Lasting(Sign):
    """It pays -1 for each of `length` steps, and declares no time limit."""

    def __init__(self, length):
        self.length = length

    def pay(self, action):
        return -1.0


class FragileInEvaluation(Fragile):
    def __init__(self, config):
        super().__init__(fragile=config.vector_index > 0)


class Pays(Sign):
    """One step, which pays the action's number."""

    length = 1

    def pay(self, action):
        return float(action)


class PaysFirstOthers(Pays):
    """Action 1 pays 1 in the episodes with these seeds, and -1 in all others. Action 0 pays nothing."""

    def __init__(self, lucky):
        self.lucky = lucky

    def reset(self, *, seed=None, options=None):
        self.is_lucky = seed in self.lucky
        return super().reset(seed=seed)

    def pay(self, action):
        return float(action) * (1 if self.is_lucky else -1)


class Harder(Pays):
    """Until it has played `easy` episodes, it pays 100 more. Then the action `good` is the better by 1."""

    def __init__(self, easy=150, good=1, level=0):
        self.easy = easy
        self.good = good
        self.level = level

    def step(self, action):
        result = super().step(action)
        self.level += 1
        return result

    def pay(self, action):
        return 100.0 * (self.level < self.easy) + float(action == self.good)

    def get_state(self):
        return {"level": self.level}

    def set_state(self, state):
        self.level = state["level"]


class Switches(rl.Agent):
    """It plays action 0, and action 1 from step 150 on."""

    def __init__(self, setup):
        super().__init__(setup)
        self.action = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def greedy(self, inputs):
        return self.action.long().expand(len(inputs))

    def explore(self, observations, step):
        return self.greedy(self.features(observations))

    def learn(self, replay, steps):
        self.action.fill_(steps[-1] >= 150)
        yield {}
