"""Envs with masks, goals and nested actions, in the many ways that people write those."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from examples.puzzles import BitFlip

ACTIONS = {
    "one": spaces.Discrete(5, start=2),
    "several": spaces.MultiDiscrete([3, 4]),
    "mixed": spaces.Dict(push=spaces.Box(0, 50, (2,)), tool=spaces.Discrete(3), use=spaces.MultiBinary(2)),
}
GROUPS = {"one": [5], "several": [3, 4], "mixed": [3, 2, 2]}


class Strict(gymnasium.Env):
    """It raises on a forbidden choice, and pays most for the highest, which is seldom allowed."""

    def __init__(self, source="info", does="one", picture=False, grouped=False, flaw=None):
        self.source = source
        self.does = does
        self.grouped = grouped
        self.flaw = flaw
        self.groups = GROUPS[does]
        self.action_space = ACTIONS[does]
        self.seen = spaces.Box(0, 255, (16, 16, 1), np.uint8) if picture else spaces.Box(0, 1, (2,))
        self.observation_space = self.seen
        if source == "observation":
            self.observation_space = spaces.Dict(
                board=self.seen, action_mask=spaces.MultiBinary(sum(self.groups))
            )
        elif source == "method":
            self.action_masks = self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(2, 9))
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.does == "mixed":
            chosen = [action["tool"], *action["use"]]
        else:
            chosen = np.ravel(action - self.action_space.start)
        assert all(allowed[each] for allowed, each in zip(self.allowed, chosen, strict=True)), "illegal move"
        self.left -= 1
        seen, info = self.show()
        is_cut = self.np_random.random() < 0.5
        return seen, float(sum(chosen)), not (self.left or is_cut), bool(is_cut and not self.left), info

    def show(self):
        self.allowed = [
            self.np_random.permutation(size) <= self.np_random.integers(2) for size in self.groups
        ]
        if not self.left:
            self.allowed = [np.zeros(size, bool) for size in self.groups]
        seen = (self.np_random.random(self.seen.shape) * self.seen.high).astype(self.seen.dtype)
        if self.source == "observation":
            return {"board": seen, "action_mask": self.mask()}, {}
        if self.source == "info" and self.left:
            return seen, {"action_mask": self.mask()}
        return seen, {}

    def mask(self):
        if self.grouped:
            return tuple(each.astype(np.int8) for each in self.allowed)
        flags = np.concatenate(self.allowed).astype(np.int8)
        return {None: flags, "short": flags[1:], "empty": 0 * flags, "logits": flags - 1.0}[self.flaw]


def strict_vector(num_envs, mode, **kwargs):
    return SyncVectorEnv([lambda: Strict(**kwargs)] * num_envs, autoreset_mode=AutoresetMode(mode))


class Lure(gymnasium.Env):
    """Action 1 pays in the second room, and is allowed only in an episode that begins there."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_open = bool(self.np_random.integers(2))
        self.is_second = self.is_open
        return np.float32([self.is_second]), {}

    def action_masks(self):
        return [True, self.is_open]

    def step(self, action):
        was_second = self.is_second
        self.is_second = True
        self.is_open = False
        return np.float32([1]), float(action), was_second, False, {}


class OneByOne(BitFlip):
    """Its reward takes no batch, and it names no termination."""

    compute_terminated = None

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, desired_goal))


class Walk(gymnasium.Env):
    """Each step leaves a mark that no other has, so a relabelled goal shows where it came from."""

    observation_space = spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], spaces.Box(-1, 1e6, (2,)))
    )
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, longest=9, bonus=0):
        self.longest = longest
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32([self.np_random.integers(1e6), self.np_random.integers(1, self.longest + 1)])
        return {"achieved_goal": self.place, "desired_goal": [-1, -1]}, {}

    def step(self, action):
        self.place = self.place - [0, 1]
        reward = self.compute_reward(self.place, np.array([-1, -1]), {}) + self.bonus
        return {"achieved_goal": self.place, "desired_goal": [-1, -1]}, reward, False, self.place[1] == 0, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return desired_goal[..., 1] - achieved_goal[..., 1]
