"""A script that keeps its network on the run's device, and draws from that device's random stream."""

import torch
from torch import nn

from harness import job

run = job.current(hoard_bytes=0, is_default=False)
envs = run.envs()
device = run.device
if run.settings["is_default"]:
    torch.set_default_device(device)
net = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.2), nn.Linear(32, 2)).to(device)
optimizer = torch.optim.Adam(net.parameters(), 1e-2)
trace = torch.zeros(2, device=device)
run.track(net=net, optimizer=optimizer, trace=trace)
hoard = torch.empty(run.settings["hoard_bytes"], dtype=torch.uint8, device=device)

observations, info = envs.reset()
for _ in run.steps():
    policy = torch.distributions.Categorical(logits=net(torch.tensor(observations, device=device)) + trace)
    actions = policy.sample()
    observations, rewards, *_ = envs.step(actions.numpy(force=True))
    trace.lerp_(torch.randn_like(trace), 0.1)
    loss = -(policy.log_prob(actions) * torch.tensor(rewards, device=device)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
