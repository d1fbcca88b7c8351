"""DQN in one file, on the harness's replay, for vector observations and discrete actions."""

import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from harness import job

run = job.current(lr=5e-4, gamma=0.99, n_step=3, width=128, learning_starts=1000, explore_steps=8000)
settings = run.settings
envs = run.envs()
replay = run.replay()
assert isinstance(envs.single_action_space, gym.spaces.Discrete), "DQN takes discrete actions."
size = gym.spaces.flatdim(envs.single_observation_space)
choices = int(envs.single_action_space.n)
width = settings["width"]
net = nn.Sequential(
    nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, choices)
)
target = copy.deepcopy(net)
optimizer = torch.optim.Adam(net.parameters(), settings["lr"])
counts = {"turns": 0}  # A number cannot be restored in place, and a dict can.
run.track(net=net, target=target, optimizer=optimizer, counts=counts)


def update() -> None:
    batch = replay.sample(64, settings["n_step"], settings["gamma"])
    with torch.no_grad():
        later = target(torch.tensor(batch.next_observations).float()).max(dim=1).values.numpy()
        goal = batch.rewards + settings["gamma"] ** batch.n_steps * ~batch.terminated * later
    values = net(torch.tensor(batch.observations).float())[np.arange(len(goal)), batch.actions]
    loss = nn.functional.smooth_l1_loss(values, torch.tensor(goal).float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss, q=values.mean())


observations, info = envs.reset()
for step in run.steps():
    epsilon = max(0.02, 1 - step / settings["explore_steps"])
    with torch.no_grad():
        best = net(torch.tensor(observations).float()).argmax(dim=1).numpy()
    actions = np.where(np.random.random(envs.num_envs) < epsilon, envs.action_space.sample(), best)
    observations, *_ = envs.step(actions)  # Each step goes into the replay by itself.
    counts["turns"] += 1
    if step >= settings["learning_starts"] and counts["turns"] % 2 == 0:
        update()
    if counts["turns"] % 250 == 0:
        target.load_state_dict(net.state_dict())
