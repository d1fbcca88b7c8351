"""Wrappers with state in the middle of an episode."""

import random
import threading

import gymnasium
import numpy as np


class Drifting(gymnasium.ObservationWrapper):
    """Adds a drift, which it draws from every generator that a reset seeds."""

    def reset(self, **arguments):
        self.drift = [0.0]
        return super().reset(**arguments)

    def observation(self, observation):
        draws = random.random() + np.random.random() + self.np_random.random() + self.action_space.sample()[0]
        self.drift[0] += 0.001 * draws
        return (observation + self.drift[0]).astype(np.float32)


class Locked(gymnasium.Wrapper):
    """Keeps a count beside something that cannot be saved."""

    def reset(self, **arguments):
        self.held = [threading.Lock(), 0]
        return super().reset(**arguments)

    def step(self, action):
        self.held[1] += 1
        return super().step(action)
