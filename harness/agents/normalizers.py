"""Keeps the statistics of observations and returns up with the store, which holds both as they came."""

import sys

import numpy as np

from harness.config.agents import BuiltInConfig
from harness.job import Batch, Replay
from harness.rl.features import Features, Moments
from harness.util.trees import State


class Normalizers:
    def __init__(self, settings: BuiltInConfig, features: Features, envs: int) -> None:
        self._settings = settings
        self._features = features
        self._moments = Moments(())  # of the returns
        self._returns = [0.0] * envs  # each env's discounted return so far
        self._seen = 0
        self._is_on = bool(features.moments or settings.normalize_rewards)

    def steps_until_due(self, replay: Replay, at_least: int) -> int:
        """Returns how many more transitions it takes until `catch_up` may do anything."""
        if not self._is_on:
            return sys.maxsize
        _, end = replay.window
        return max(1, self._seen + at_least - end)

    def catch_up(self, replay: Replay, at_least: int = 1) -> None:
        """Takes in the transitions that it has not seen, once there are that many."""
        if not self._is_on:
            return
        first, end = replay.window
        if end - self._seen < at_least:
            return
        for start in range(max(first, self._seen), end, self._settings.batch_size):
            numbers = np.arange(start, min(end, start + self._settings.batch_size))
            batch = replay.read(numbers)
            replay.beat()  # Given data comes all at once.
            if self._features.moments:
                self._features.moments.add(self._features.vector(batch.observations))
            self._moments.add(self._running_returns(numbers, batch))
        self._seen = end

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return self._moments.rescale(rewards) if self._settings.normalize_rewards else rewards

    def save(self) -> State:
        return {"moments": self._moments.save(), "returns": self._returns, "seen": self._seen}

    def load(self, state: State) -> None:
        self._moments.load(state["moments"])
        self._returns = state["returns"]
        self._seen = state["seen"]

    def _running_returns(self, numbers: np.ndarray, batch: Batch) -> np.ndarray:
        """Carries each env's discounted return on through these transitions, and returns it after each."""
        returns = []
        envs = (numbers % len(self._returns)).tolist()
        for env, begins, reward in zip(envs, batch.begins_episode, batch.rewards.tolist(), strict=True):
            carried = 0.0 if begins else self._settings.gamma * self._returns[env]
            self._returns[env] = reward + carried
            returns.append(self._returns[env])
        return np.array(returns)
