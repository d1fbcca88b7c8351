"""Compiled functions on a real GPU, with their tensors on both devices, as users have them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import updates
from harness.errors import Refused
from harness.job import compiled

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("Torch finds no GPU.")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


class Regression:
    def __init__(self, make_optimizer):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 1)).cuda()
        self.optimizer = make_optimizer(self.net.parameters())
        self.seen = torch.zeros(())

    def update(self, x, weight):
        x = x.cuda()
        self.seen += len(x)
        errors = self.net(x).squeeze(1) - x.sum(1)
        loss = errors.square().mean() * weight
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        self.optimizer.step()
        return loss.item(), errors.detach(), errors.detach().cpu()


OPTIMIZERS = {
    "adam": lambda each: torch.optim.Adam(each, 0.01),
    "capturable": lambda each: torch.optim.Adam(each, 0.01, capturable=True),
    "fused": lambda each: torch.optim.AdamW(each, 0.01, fused=True),
    "rmsprop": lambda each: torch.optim.RMSprop(each, 0.001),
}
ARGUMENTS = {"array": torch.Tensor.numpy, "cpu": torch.Tensor.cpu, "gpu": torch.Tensor.cuda}


@pytest.mark.parametrize("given", ARGUMENTS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_result_and_state_has_the_device_and_the_values_that_torch_gives_it(name, given):
    ours = Regression(OPTIMIZERS[name])
    theirs = Regression(OPTIMIZERS[name])
    update = compiled(ours.update)
    for step, x in enumerate(torch.randn(30, 8, 3)):
        found = update(ARGUMENTS[given](x), 1 + step / 7)
        torch.testing.assert_close(found, theirs.update(x, 1 + step / 7), rtol=1e-3, atol=1e-4)
    states = [each.optimizer.state_dict()["state"] for each in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert ours.seen == 240


def test_a_steady_call_starts_one_graph_and_no_product_of_its_own():
    learner = Regression(OPTIMIZERS["adam"])
    update = compiled(learner.update)
    x = np.ones((8, 3), np.float32)
    for _ in range(3):
        update(x, 1.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        update(x, 1.0)
    names = {each.name for each in profile.events()}
    assert "aten::copy_" in names
    assert "aten::addmm" not in names


@pytest.mark.parametrize("name", updates.LEARNERS)
def test_a_learner_that_is_traced_anew_goes_on_with_the_very_same_bits(name):
    def train(learner, steps):
        update = compiled(learner.update)
        for step in steps:
            torch.manual_seed(step)
            update(*[each.cuda() for each in learner.batch(32)])

    with torch.device("cuda"):
        whole = updates.LEARNERS[name](32)
    halves = copy.deepcopy(whole)
    train(whole, range(8))
    train(halves, range(5))
    halves = copy.deepcopy(halves)
    train(halves, range(5, 8))
    torch.testing.assert_close(halves.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_tensor_that_keeps_moving_is_read_and_written_where_it_is():
    state = {}
    add = compiled(lambda x: state["sum"].add_(x) * 1)
    kept = []
    for step in range(6):
        state["sum"] = torch.full((3,), float(step), device="cuda")
        kept.append(state["sum"])
        assert add(torch.ones(3, device="cuda")).tolist() == [step + 1] * 3
    assert [each[0].item() for each in kept] == [1, 2, 3, 4, 5, 6]


def test_a_generator_on_the_gpu_decides_its_draws():
    generator = torch.Generator("cuda").manual_seed(1)
    draw = compiled(lambda x: x + torch.randn(1000, device="cuda", generator=generator))
    zero = torch.zeros((), device="cuda")
    first = [draw(zero), draw(zero)]
    generator.manual_seed(1)
    assert torch.equal(draw(zero), first[0])
    assert not torch.equal(*first)
    assert 0.9 < first[1].std() < 1.1


def test_a_change_of_the_products_precision_takes_effect(monkeypatch):
    x = torch.randn(256, 256, device="cuda")
    square = compiled(lambda x: x @ x)
    exact = square(x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert not torch.equal(x @ x, exact)
    assert torch.equal(square(x), x @ x)


def test_a_graph_outlasts_the_freeing_of_workspaces_that_torch_compile_does():
    ours = Regression(OPTIMIZERS["adam"])
    theirs = Regression(OPTIMIZERS["adam"])
    update = compiled(ours.update)
    for x in torch.randn(6, 100, 3):
        torch.testing.assert_close(update(x, 1.0), theirs.update(x, 1.0), rtol=1e-3, atol=1e-4)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def with_autocast(x):
    with torch.autocast("cuda"):
        return x @ x


REFUSED = {
    "a value read back": (
        lambda x: x.repeat_interleave(x[0].long(), 0),
        r"reads a value back.*graphs.py:\d+",
    ),
    "a branch": (lambda x: x if x.sum() > 0 else -x, r"value in Python.*graphs.py:\d+"),
    "a mask": (lambda x: x[:, x[0] > 0], "mask"),
    "half precision": (with_autocast, "float16"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_graph_cannot_do_is_refused_by_name_and_leaves_the_gpu_usable(name):
    function, message = REFUSED[name]
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(Refused, match=message):
        compiled(function)(x)
    assert compiled(lambda x: x + 1)(x).sum() == 8


def test_a_momentum_that_keeps_changing_is_refused_by_name():
    learner = Regression(OPTIMIZERS["adam"])
    schedule = torch.optim.lr_scheduler.OneCycleLR(learner.optimizer, 0.1, 40)
    update = compiled(learner.update)
    with pytest.raises(Refused, match="betas"):
        for x in torch.randn(39, 8, 3):
            update(x, 1.0)
            schedule.step()


def test_an_argument_that_shares_written_memory_is_refused():
    kept = torch.zeros(2, 2, device="cuda")
    with pytest.raises(Refused, match="Pass a clone"):
        compiled(lambda other: kept.add_(1) + other)(kept.T)
    assert not kept.any()
