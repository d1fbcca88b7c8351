"""Envs with state that a checkpoint could miss, or with a bug in a few episodes."""

import os
import random
import time
from types import MappingProxyType

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

WORLD = {}


class Growing(CartPoleEnv):
    """Its pole is longer from the twelfth episode on."""

    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        self.length = 0.5 if self.episodes < 12 else 1.0
        return super().reset(**arguments)

    def get_state(self):
        return {"episodes": self.episodes}

    def set_state(self, state):
        self.episodes = state["episodes"]


class Tally(gymnasium.Wrapper):
    """Pays more in each episode."""

    resets = 0

    def reset(self, **arguments):
        self.resets += 1
        return self.env.reset(**arguments)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.resets / 100, *rest

    def get_state(self):
        return {"resets": self.resets}

    def set_state(self, state):
        self.resets = state["resets"]


class OneWorld(CartPoleEnv):
    """All copies in a process move the same pole, as with a physics engine's default client."""

    state = property(lambda _: WORLD.get("pole"), lambda _, value: WORLD.update(pole=value))
    steps_beyond_terminated = property(lambda _: None, lambda *_: None)


class ByProcess(CartPoleEnv):
    """Repeats itself in one process, and is another env in the next."""

    def __init__(self):
        super().__init__()
        self.gravity += os.getpid() / 10**6 + time.time() % 1


class OwnNoise(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.noise = np.random.default_rng()

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + self.noise.normal(0, 0.01, 4).astype(np.float32), *rest


class Buggy(CartPoleEnv):
    """A share of its episodes, chosen by their seeds, go wrong at step `at`. Step 0 is the reset."""

    def __init__(self, share=0.2, at=5, how="raise"):
        super().__init__()
        self.share = share
        self.at = at
        self.how = how

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.is_bad = seed > 100 and seed % 1000 < 1000 * self.share
        self.age = 0
        self.strike(first[0])
        return first

    def step(self, action):
        self.age += 1
        outcome = super().step(action)
        self.strike(outcome[0])
        return outcome

    def strike(self, observation):
        if self.is_bad and self.age == self.at:
            if self.how == "bad_value":
                observation[0] = np.nan
            elif self.how == "raise" or (self.how == "once" and not WORLD.get(self.np_random_seed)):
                WORLD[self.np_random_seed] = True
                raise RuntimeError("no solution was found")


class Reporting(CartPoleEnv):
    def step(self, action):
        import torch

        *rest, _ = super().step(action)
        return *rest, {
            "array": np.array([2.0]),
            "tensor": torch.tensor([3.0]),
            "pair": np.zeros(2),
            "won": True,
        }


class Frugal(gymnasium.Env):
    """All copies return the same arrays and the same info, and each draws on the global streams."""

    observation_space = gymnasium.spaces.Dict(
        place=gymnasium.spaces.Box(-np.inf, np.inf, (2,)),
        picture=gymnasium.spaces.Box(0, 255, (64, 64), np.uint8),
        side=gymnasium.spaces.Discrete(2, start=1),
    )
    action_space = gymnasium.spaces.Box(0, 4, (2,))
    seen = MappingProxyType({"place": np.zeros(2), "picture": np.zeros((64, 64), np.uint8)})

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.left = self.length or 3 + seed % 9
        return self.step(np.zeros(2))[0], {}

    def step(self, action):
        self.left -= 1
        self.seen["place"][:] = action[1] + np.random.normal(), random.gauss()
        self.seen["picture"][:] = random.randrange(256)
        info = WORLD.setdefault("info", {})
        info.update(left=self.left, odd=self.left % 2 or None)
        return {**self.seen, "side": 1 + self.left % 2}, action[0], self.left < 0, False, info
