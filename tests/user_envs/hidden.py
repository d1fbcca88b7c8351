"""Envs with no get_state, whose rewards depend on state that outlives an episode."""

import collections
import dataclasses
import datetime
import enum
import itertools
import os
import random
import socket
import types

import gymnasium
import numpy as np
import torch
from score_envs import Sign

LATE = 22  # episodes before the count first matters
counts = {"global": 0}


class Stage(enum.Enum):
    EASY = 0
    HARD = 1


@dataclasses.dataclass
class Box:
    item: object


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


Pair = collections.namedtuple("Pair", "item other")
# A holder says how to put an item into it, how to get that back, and whether it can be carried.
Holder = collections.namedtuple("Holder", "put get is_carried")
# A counter says how to make it, how to count one more, how to read it, and whether it can be carried.
Counter = collections.namedtuple("Counter", "make add_one read is_carried")


def _closure(item):
    return lambda: item


HOLDERS = {
    "list": Holder(lambda item: [0, item], lambda held: held[1], True),
    "dict": Holder(lambda item: {(1, "a"): item}, lambda held: held[1, "a"], True),
    "tuple": Holder(lambda item: Pair(item, 1), lambda held: held.item, True),
    "deque": Holder(lambda item: collections.deque([item], 3), lambda held: held[0], True),
    "default": Holder(lambda item: collections.defaultdict(lambda: 0, a=item), lambda held: held["a"], True),
    "dataclass": Holder(Box, lambda held: held.item, True),
    "slots": Holder(Slotted, lambda held: held.item, True),
    "namespace": Holder(lambda item: types.SimpleNamespace(item=item), lambda held: held.item, True),
    "closure": Holder(_closure, lambda held: held(), False),
    "beside a socket": Holder(
        lambda item: [socket.socket(socket.AF_UNIX), item], lambda held: held[1], False
    ),
    "beside a large array": Holder(lambda item: [np.zeros(2**18), item], lambda held: held[1], False),
}


def _add(cell, amount=1):
    cell[0] += amount


def _draws(generator, fresh):
    """Returns how many numbers a generator has given."""
    return next(
        count for count in itertools.count() if fresh.getstate() == generator.getstate() or not fresh.random()
    )


COUNTERS = {
    "number": Counter(lambda: [0], _add, lambda cell: cell[0], True),
    "numpy number": Counter(lambda: [np.float32(0)], _add, lambda cell: cell[0], True),
    "array": Counter(lambda: np.zeros(3), _add, lambda cell: cell[0], True),
    "tensor": Counter(lambda: torch.zeros(3), _add, lambda cell: cell[0], True),
    "text": Counter(lambda: [""], lambda cell: _add(cell, "x"), lambda cell: len(cell[0]), True),
    "set": Counter(set, lambda cell: cell.add(len(cell)), len, True),
    "objects": Counter(list, lambda cell: cell.append(Box(Stage.HARD)), len, True),
    "date": Counter(
        lambda: [datetime.date.min],
        lambda cell: _add(cell, datetime.timedelta(1)),
        lambda cell: cell[0].toordinal(),
        True,
    ),
    "generator": Counter(
        lambda: random.Random(1),
        random.Random.random,
        lambda cell: _draws(cell, random.Random(1)),
        True,
    ),
    "iterator": Counter(itertools.count, next, lambda cell: int(repr(cell)[6:-1]), False),
}


class Hiding:
    """Counts episodes in a counter, inside each of the holders."""

    def hide(self, counter, holders):
        self.counter = counter
        self.holders = holders
        self.secret = COUNTERS[counter].make()
        for holder in holders:
            self.secret = HOLDERS[holder].put(self.secret)

    def cell(self):
        held = self.secret
        for holder in reversed(self.holders):
            held = HOLDERS[holder].get(held)
        return held

    def count(self):
        COUNTERS[self.counter].add_one(self.cell())

    def factor(self):
        return 1 if COUNTERS[self.counter].read(self.cell()) < LATE else 3


class Hidden(Sign, Hiding):
    def __init__(self, counter, holders, counts_in_reset=True):
        self.counts_in_reset = counts_in_reset
        self.hide(counter, holders)

    def reset(self, *, seed=None, options=None):
        if self.counts_in_reset:
            self.count()
        return super().reset(seed=seed)

    def pay(self, action):
        if self.t == self.length and not self.counts_in_reset:
            self.count()
        return super().pay(action) * self.factor()


class HiddenInWrapper(gymnasium.Wrapper, Hiding):
    def __init__(self, env, counter, holders):
        super().__init__(env)
        self.hide(counter, holders)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated:
            self.count()
        return observation, reward * self.factor(), terminated, truncated, info


class OnClass(Sign):
    episodes = 0

    def pay(self, action):
        OnClass.episodes += self.t == self.length
        return super().pay(action) * (1 if OnClass.episodes < 10**6 else 3)


class InGlobal(Sign):
    def pay(self, action):
        counts["global"] += 1
        return super().pay(action) * (1 if counts["global"] < 10**7 else 3)


class Promoted(Sign):
    """Its reset reads a flag and clears it. The level counts at once, and is shown in the reward."""

    def __init__(self):
        self.level = 0
        self.has_won = False

    def reset(self, *, seed=None, options=None):
        self.level += self.has_won
        self.has_won = False
        return super().reset(seed=seed)

    def pay(self, action):
        self.has_won = self.t == self.length
        return super().pay(action) + self.level


class Connected(Sign):
    """As a simulator's client: it connects at its first reset, and draws a large picture in each episode."""

    def __init__(self):
        self.is_connected = False
        self.episodes = 0
        self.canvas = np.zeros(2**18)

    def reset(self, *, seed=None, options=None):
        if not self.is_connected:
            self.connection = socket.socket(socket.AF_UNIX)
            self.is_connected = True
        assert self.connection.fileno() > 0
        self.session = Box(socket.socket(socket.AF_UNIX))
        self.token = os.urandom(8).hex()
        self.episodes += 1
        result = super().reset(seed=seed)
        self.canvas[:] = self.np_random.random()
        return result

    def pay(self, action):
        self.canvas[self.t] = self.session.steps = self.t
        return super().pay(action) * (1 if self.episodes < LATE else 3)


class Aliased(Sign):
    """Its position is at times the very array that it starts from, and two names share one dict."""

    def __init__(self):
        self.start = np.zeros(1)
        self.totals = {"steps": 0}
        self.also_totals = self.totals

    def reset(self, *, seed=None, options=None):
        self.position = self.start
        return super().reset(seed=seed)

    def pay(self, action):
        self.position = self.position + 1
        self.totals["steps"] += 1
        return float(self.position[0]) + self.also_totals["steps"] // 100


class LateNoise(Sign):
    """It draws from a generator with no seed, which first matters late."""

    def __init__(self):
        self.noise = random.Random()

    def pay(self, action):
        return super().pay(action) + (self.noise.random() > 2)


class Tunable(Sign):
    """Its gain lives where no search finds it, as a setting inside a simulator does."""

    def __init__(self):
        self._read, self._write = os.pipe()
        os.write(self._write, bytes([1]))

    def get_state(self):
        return {}

    def set_state(self, state):
        pass

    def gain(self):
        value = os.read(self._read, 1)
        os.write(self._write, value)
        return value[0]

    def set_gain(self, gain):
        os.read(self._read, 1)
        os.write(self._write, bytes([gain]))

    def pay(self, action):
        return float(self.gain())


class FixedPort(Sign):
    """Only one can exist on a machine."""

    def __init__(self, name):
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(f"\0{name}")

    def close(self):
        self.server.close()


def at_least_two(num_envs):
    assert num_envs > 1, "a batch has two envs or more"
    return gymnasium.vector.SyncVectorEnv([Sign] * num_envs)


class LevelsInVector(gymnasium.vector.SyncVectorEnv):
    """All of its envs move to a level that pays -1, after 50 steps."""

    def __init__(self, num_envs):
        super().__init__([Sign] * num_envs)
        self.steps = 0
        self.pays = np.ones(num_envs)

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        self.steps += 1
        if self.steps == 50:
            self.pays[:] = -1
        return observations, self.pays.copy(), *rest


class CountingVectorWrapper(gymnasium.vector.VectorWrapper):
    steps = 0

    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        self.steps += 1
        return observations, rewards * (1 if self.steps < 200 else 3), *rest


class Policed(gymnasium.Wrapper):
    """It raises at an action that the env's mask forbids."""

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.allowed = info.get("action_mask", [True, True, False, False])
        return observation, info

    def step(self, action):
        assert self.allowed[action], "a forbidden action"
        *outcome, info = self.env.step(action)
        self.allowed = info.get("action_mask", self.allowed)
        return *outcome, info
