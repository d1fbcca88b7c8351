"""Small tasks, each of which shows one thing about learning."""

import gymnasium
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class Saving(gymnasium.Env):
    """Two steps. Spending at the first pays 1 at once, and saving pays 3 at the second."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.saved = None
        return [0, 0], {}

    def share(self, action):
        return float(action)

    def step(self, action):
        if self.saved is not None:
            return [0, 0], 3 * self.saved, True, False, {}
        self.saved = self.share(action)
        return [1, self.saved], 1 - self.saved, False, False, {}


class SavingSome(Saving):
    action_space = spaces.Box(0, 1, (1,))

    def share(self, action):
        return float(action[0])


class Clock(gymnasium.Env):
    """Shows the time, pays 1 a step, and ends at 3."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, ending):
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [0], {}

    def step(self, action):
        self.time += 1
        ended = self.ending if self.time == 3 else None
        return [self.time], 1.0, ended == "terminated", ended == "truncated", {}


class Lamp(gymnasium.Env):
    """Pays 1 for naming the bright half of a float picture, so 10 at best."""

    action_space = spaces.Discrete(2)

    def __init__(self, brightest=1.0, high="inf"):
        self.brightest = brightest
        self.observation_space = spaces.Box(0, float(high), (16, 16, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 10
        return self.show(), {}

    def show(self):
        self.side = self.np_random.integers(2)
        picture = self.np_random.uniform(0, 0.3, (16, 16, 1))
        picture[8 * self.side :][:8] += 0.7
        return picture * self.brightest

    def step(self, action):
        reward = float(action == self.side)
        self.left -= 1
        return self.show(), reward, self.left == 0, False, {}


class Shaky(CartPoleEnv):
    """Its sensors' noise comes from torch's global stream."""

    def reset(self, *, seed=None, options=None):
        import torch

        torch.manual_seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        import torch

        seen, *rest = super().step(action)
        return seen + torch.randn(4).numpy() / 50, *rest
