"""Adam's one kernel, beside the same programs without it."""

import pytest
import torch

from harness.agents.adam import Adam
from harness.compiler import adam_steps, passes
from harness.job import compiled


def by_torch(weights):
    optimizer = torch.optim.AdamW(weights, 0.1)

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def by_ours(weights):
    optimizer = Adam(weights, clip=0.5)
    return lambda loss: optimizer.minimize(loss, 0.1)


def trained(make_step):
    torch.manual_seed(0)
    weights = [torch.randn(size, requires_grad=True) for size in (37, 5)]
    step = make_step(weights)
    update = compiled(lambda x: step((weights[0].sin() * x).sum() + weights[1].exp().sum()))
    for _ in range(4):
        update(torch.randn(37) * torch.logspace(-30, 0, 37))  # Some moments are tiny.
    return torch.cat(weights)


@pytest.mark.parametrize("make_step", [by_torch, by_ours])
def test_the_kernel_takes_the_place_of_the_steps_and_gives_their_bits(monkeypatch, make_step):
    saved = []

    def fuse(steps, results):
        fused = adam_steps.fuse_adam(steps, results)
        saved.append(len(steps) - len(fused))
        return fused

    monkeypatch.setattr(passes, "fuse_adam", fuse)
    fused = trained(make_step)
    assert saved[-1] == (4 if make_step is by_torch else 6)
    monkeypatch.setattr(passes, "fuse_adam", lambda steps, _: steps)
    assert torch.equal(trained(make_step), fused)
