"""The same transitions in the harness's replay store and in its peers' buffers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from harness.config.compose import compose
from harness.envs.making import make
from harness.replay import opening
from harness.replay.layout import Field, Layout
from harness.replay.samplers import Prioritized
from harness.replay.store import Store
from harness.storage.checkpoints import Checkpoints
from harness.storage.folder import RunFolder


@dataclass(frozen=True)
class Play:
    """Episodes to store. Each is its observations and its actions, which are one fewer."""

    episodes: list[tuple[np.ndarray, np.ndarray]]
    frame_stack: int

    def repeated(self, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while steps:
            for observations, actions in self.episodes:
                taken = min(steps, len(actions))
                if taken:
                    yield observations[: taken + 1], actions[:taken]
                    steps -= taken


def pong(steps: int) -> Play:
    env = make(compose(["env=atari"]).env)
    rng = np.random.default_rng(0)
    episodes: list[tuple[np.ndarray, np.ndarray]] = []
    while sum(len(actions) for _, actions in episodes) < steps:
        seen = [env.reset(seed=len(episodes))[0]]
        actions = []
        done = False
        while not done:
            actions.append(rng.integers(6))
            frame, _, terminated, truncated, _ = env.step(actions[-1])
            seen.append(frame)
            done = terminated or truncated
        episodes.append((np.array(seen), np.array(actions)))
    return Play(episodes, 4)


def vectors() -> Play:
    rng = np.random.default_rng(0)
    return Play([(rng.random((1001, 17), "f4"), rng.random((1000, 6), "f4")) for _ in range(20)], 1)


class Ours:
    def __init__(self, path: Path, play: Play, capacity: int) -> None:
        observations, actions = play.episodes[0]
        self.folder = RunFolder(path)
        self.folder.replay.mkdir(parents=True, exist_ok=True)
        self.folder.make_subfolders()
        layout = Layout(
            observation={"o": Field(shape=observations.shape[1:], dtype=observations.dtype.name)},
            action=Field(shape=actions.shape[1:], dtype=actions.dtype.name),
            capacity=capacity,
            frame_stack=play.frame_stack,
        )
        self._store = Store(self.folder.replay, layout)
        self._play = play
        self._sampler = Prioritized(np.random.default_rng(0), capacity, 0.6, 0.4)

    def add(self, steps: int) -> None:
        for observations, actions in self._play.repeated(steps):
            self._store.begin(0, {"o": observations[0]})
            for action, observation in zip(actions, observations[1:], strict=True):
                self._store.add(action, 0.0, False, {"o": observation})
        self.sample(1)

    def sample(self, size: int) -> object:
        numbers, weights = self._sampler.draw(self._store.window, size)
        return self._store.read(numbers, 1, 0.99), weights

    def save(self) -> None:
        step = self._store.window[1]
        checkpoints = Checkpoints(self.folder)
        state = {"step": step, "weights": {}, "agent": self._sampler.save(), "replay": self._store.save()}
        checkpoints.write(step, state)
        checkpoints.keep_only(1)

    def restore(self) -> None:
        state = Checkpoints(self.folder).restore(lambda *_: None, expected=True)
        assert state
        self._store, _ = opening.reopen(self.folder.replay, state["replay"], lambda: None)
        self._sampler.load(state["agent"])


def cpprb(play: Play, steps: int) -> Any:
    """Fills cpprb's prioritized buffer, with each observation stored once, as its documentation advises."""
    from cpprb import PrioritizedReplayBuffer

    stacked = play.frame_stack > 1
    observations, actions = play.episodes[0]
    shape = observations.shape[1:]
    if stacked:
        shape += (play.frame_stack,)
    fields = {"obs": {"shape": shape, "dtype": observations.dtype}, "rew": {}, "done": {}}
    fields["act"] = {"shape": actions.shape[1:] or 1}
    buffer = PrioritizedReplayBuffer(steps, fields, next_of="obs", stack_compress="obs" if stacked else None)
    for observations, actions in play.repeated(steps):
        if stacked:
            padded = np.concatenate([observations[:1]] * (play.frame_stack - 1) + [observations])
            observations = np.lib.stride_tricks.sliding_window_view(padded, play.frame_stack, axis=0)
        zeros = np.zeros(len(actions))
        buffer.add(obs=observations[:-1], next_obs=observations[1:], act=actions, rew=zeros, done=zeros)
        buffer.on_episode_end()
    return buffer


def rllib(play: Play, steps: int) -> Any:
    """Fills RLlib's prioritized buffer with single frames. A sample looks back for the rest of its stack."""
    import harness.agents  # noqa: F401  # It keeps Ray quiet.

    # isort: split
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

    buffer = PrioritizedEpisodeReplayBuffer(steps, alpha=0.6)
    for observations, actions in play.repeated(steps):
        episode = SingleAgentEpisode(
            observations=list(observations.copy()),
            actions=list(actions),
            rewards=[0.0] * len(actions),
            len_lookback_buffer=0,
        )
        buffer.add(episode.to_numpy())
    return buffer


def sb3(play: Play, steps: int) -> Any:
    """Fills Stable-Baselines3's uniform buffer, with vectors."""
    from stable_baselines3.common.buffers import ReplayBuffer

    observations, actions = play.episodes[0]
    observation_space = gymnasium.spaces.Box(0, 1, observations.shape[1:])
    action_space = gymnasium.spaces.Box(0, 1, actions.shape[1:])
    buffer = ReplayBuffer(steps, observation_space, action_space, "cpu")
    for observations, actions in play.repeated(steps):  # Its own `add` would take minutes.
        rows = slice(buffer.pos, buffer.pos + len(actions))
        buffer.observations[rows, 0] = observations[:-1]
        buffer.next_observations[rows, 0] = observations[1:]
        buffer.actions[rows, 0] = actions
        buffer.pos = rows.stop
    return buffer
