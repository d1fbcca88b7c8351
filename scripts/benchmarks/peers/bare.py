"""Plain DQN in bare torch, with arrays for replay and no checkpoints, checks or metrics."""

import copy
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.config.schema import Config
from harness.envs.making import make


def train(config: Config) -> Iterator[int]:
    """Yields the steps taken, after each update."""
    torch.set_flush_denormal(True)
    env: Any = make(config.env)
    agent = config.plain()["agent"]
    space = env.observation_space
    rng = np.random.default_rng(0)
    device = "cuda" if config.budget.gpus else "cpu"
    online = _network(space.shape, int(env.action_space.n), agent).to(device)
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), agent["lr"], fused=True)
    seen = np.zeros((config.capacity, *space.shape), space.dtype)
    after = np.zeros((config.capacity, *space.shape), space.dtype)
    actions = np.zeros(config.capacity, np.int64)
    rewards = np.zeros(config.capacity, np.float32)
    alive = np.zeros(config.capacity, np.float32)

    def tensor(array: np.ndarray) -> torch.Tensor:
        moved = torch.from_numpy(array).to(device)
        return moved.permute(0, 3, 1, 2).float().div_(255) if array.ndim == 4 else moved

    observation, _ = env.reset(seed=0)
    for step in count(1):
        if step < agent["learning_starts"] or rng.random() < agent["epsilon"]:
            action = int(rng.integers(env.action_space.n))
        else:
            with torch.no_grad():
                action = int(online(tensor(observation[None])).argmax())
        slot = (step - 1) % config.capacity
        seen[slot] = observation
        actions[slot] = action
        observation, rewards[slot], terminated, truncated, _ = env.step(action)
        after[slot] = observation
        alive[slot] = not terminated
        if terminated or truncated:
            observation, _ = env.reset()
        if step % agent["target_every_steps"] == 0:
            target.load_state_dict(online.state_dict())
        if step >= agent["learning_starts"] and step % agent["update_every_steps"] == 0:
            rows = rng.integers(min(step, config.capacity), size=agent["batch_size"])
            with torch.no_grad():
                future = agent["gamma"] * tensor(alive[rows]) * target(tensor(after[rows])).amax(1)
            values = online(tensor(seen[rows])).gather(1, tensor(actions[rows, None]))[:, 0]
            optimizer.zero_grad()
            nn.functional.huber_loss(values, tensor(rewards[rows]) + future).backward()
            optimizer.step()
            yield step


def _network(shape: tuple[int, ...], actions: int, agent: dict[str, Any]) -> nn.Module:
    layers: list[nn.Module] = []
    widths = [shape[0], *agent["hidden"]]
    if len(shape) == 3:
        side, _, depth = shape
        for channels, kernel, stride in agent["conv"]:
            layers += [nn.Conv2d(depth, channels, kernel, stride), nn.ReLU()]
            side = (side - kernel) // stride + 1
            depth = channels
        layers.append(nn.Flatten())
        widths = [side * side * depth, agent["conv_hidden"]]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    network: Any = nn.Sequential(*layers, nn.Linear(widths[-1], actions))
    return network.to(memory_format=torch.channels_last)
