"""Agents that are given steps which they have not chosen."""

import numpy as np

from harness import rl


class Plain(rl.Agent):
    """Acts in the middle, and notes how much it could learn from."""

    def explore(self, observations, step):
        return np.zeros((self.envs, 1))

    def greedy(self, inputs):
        return inputs[:, :1] * 0

    def learn(self, replay, steps):
        yield {"held": len(replay), "given": replay.given}


class WithColumns(Plain):
    columns = {"logp": rl.Column()}


class WithRewards(Plain):
    def rewards(self, transition):
        return transition.rewards + 1
