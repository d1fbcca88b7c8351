"""Whole updates: optimizers, schedules, random draws, and going on from a saved state."""

import copy
import ctypes

import pytest
import torch
from torch import distributions, nn, optim
from torch.nn import functional

from benchmarks import updates
from harness.job import compiled
from harness.kernels import library


class Regression:
    def __init__(self, make_optimizer, dtype=torch.float32):
        torch.manual_seed(0)
        self.net = nn.Linear(3, 2)
        self.scale = nn.Parameter(torch.ones((), dtype=dtype))
        self.unused = nn.Parameter(torch.ones(2))
        self.optimizer = make_optimizer([*self.net.parameters(), self.scale, self.unused])

    def update(self, x):
        loss = (self.net(x) * self.scale.exp() - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        self.optimizer.step()
        return {"loss": loss.item(), "norm": norm}


def test_programs_of_many_sizes_share_their_memory_and_still_give_their_own_results():
    def function(x):
        wide = torch.cat([x, x * 2], dim=1)
        return (wide - wide.amax(0)).cumsum(0)[:, :200].cumsum(1).amax(1) + x[:, 0]

    fast = compiled(function)
    for rows in (1000, 999, 1100, 1000, 2000, 1100):
        x = torch.randint(9, (rows, 300)).float()
        assert torch.equal(fast(x), function(x))


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    mean = self.state[each].setdefault("mean", torch.zeros_like(each))
                    each.add_(mean.lerp(each.grad, 0.1).sign(), alpha=-group["lr"])
                    mean.lerp_(each.grad, 0.01)


OPTIMIZERS = {
    "adam": lambda each: optim.Adam(each, 0.01),
    "fused adam": lambda each: optim.Adam(each, 0.01, fused=True, weight_decay=0.1, amsgrad=True),
    "adamw": lambda each: optim.AdamW([{"params": each[:1], "lr": 0.1}, {"params": each[1:]}], maximize=True),
    "radam": lambda each: optim.RAdam(each, 0.05, weight_decay=0.1, decoupled_weight_decay=True),
    "nadam": lambda each: optim.NAdam(each, 0.01, weight_decay=0.1, momentum_decay=0.1),
    "nadamw": lambda each: optim.NAdam(each, 0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "adamax": lambda each: optim.Adamax(each, 0.01, weight_decay=0.1),
    "adagrad": lambda each: optim.Adagrad(each, 0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    "adadelta": lambda each: optim.Adadelta(each, 0.5, eps=1e-3, weight_decay=0.1),
    "rmsprop": lambda each: optim.RMSprop(each, momentum=0.5, centered=True, weight_decay=0.1),
    "sgd": lambda each: optim.SGD(each, 0.1),
    "nesterov": lambda each: optim.SGD(each, 0.1, momentum=0.9, nesterov=True),
    "damped": lambda each: optim.SGD(each, 0.1, momentum=0.9, dampening=0.5),
    "the user's own": Lion,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_under_a_schedule_learns_as_in_torch_and_keeps_its_own_state(any_device, name):
    ours = Regression(OPTIMIZERS[name], torch.float64)
    theirs = Regression(OPTIMIZERS[name], torch.float64)
    schedules = [optim.lr_scheduler.ExponentialLR(each.optimizer, 0.95) for each in (ours, theirs)]
    update = compiled(ours.update)
    for x in torch.randn(40, 8, 3):  # These are more learning rates than there may be traces.
        torch.testing.assert_close(update(x), theirs.update(x), rtol=1e-3, atol=1e-4)
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(ours.net.state_dict(), theirs.net.state_dict(), rtol=1e-3, atol=1e-4)
    states = [each.optimizer.state_dict()["state"] for each in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


def test_a_schedule_of_the_momentum_is_followed():
    ours = Regression(OPTIMIZERS["adam"])
    theirs = Regression(OPTIMIZERS["adam"])
    schedules = [optim.lr_scheduler.OneCycleLR(each.optimizer, 0.1, 40) for each in (ours, theirs)]
    update = compiled(ours.update)
    for x in torch.randn(39, 8, 3):
        update(x)
        theirs.update(x)
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(ours.net.state_dict(), theirs.net.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["c51", "pqn", "recurrent_a2c"])
def test_an_update_without_draws_learns_as_in_torch(any_device, name):
    torch.manual_seed(0)
    ours = updates.LEARNERS[name](16)
    theirs = copy.deepcopy(ours)
    update = compiled(ours.update)
    for _ in range(5):
        batch = ours.batch(20)
        assert update(*batch) == pytest.approx(theirs.update(*batch), rel=1e-4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-5)


def test_a_copy_that_is_traced_anew_in_mid_run_goes_on_with_the_very_same_bits(any_device):
    def train(learner, steps):
        update = compiled(learner.update)
        for step in steps:
            learner.critic_optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
            update(*learner.batch(8))

    torch.manual_seed(0)
    whole = updates.CrossQ(8)
    halves = copy.deepcopy(whole)
    torch.manual_seed(1)
    train(whole, range(6))
    torch.manual_seed(1)
    train(halves, range(4))
    halves = copy.deepcopy(halves)
    train(halves, range(4, 6))
    torch.testing.assert_close(halves.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_loading_a_state_between_two_calls_takes_effect(any_device):
    learner = Regression(OPTIMIZERS["adam"])
    update = compiled(learner.update)
    batches = torch.randn(6, 8, 3)
    for x in batches[:3]:
        update(x)
    saved = copy.deepcopy((learner.net.state_dict(), learner.optimizer.state_dict(), learner.scale.data))
    first = [update(x)["loss"] for x in batches[3:]]
    learner.net.load_state_dict(saved[0])
    learner.optimizer.load_state_dict(saved[1])
    learner.scale.data = saved[2]
    assert [update(x)["loss"] for x in batches[3:]] == first


def test_gradients_add_up_over_calls_for_a_step_outside(any_device):
    def backward(net, x):
        net(x).square().sum().backward()

    ours = nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    fast = compiled(backward)
    for step, x in enumerate(torch.randn(8, 4, 3)):
        fast(ours, x)
        backward(theirs, x)
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
        if step % 3 == 2:
            ours.zero_grad()
            theirs.zero_grad()


def test_the_bits_are_the_same_with_other_vectors_and_threads(monkeypatch):
    def train():
        torch.manual_seed(0)
        learner = updates.Sac(130, nn.LayerNorm)
        compiled(learner.update)(*learner.batch(70))
        return [each.grad for each in learner.actor.parameters()], learner.state_dict()

    if library.levels()[:2] != ["x86_64_v4", "x86_64_v3"]:
        pytest.skip("This CPU has only one level with fused multiply-adds.")
    widest = train()
    narrower = ctypes.CDLL(str(library.build("x86_64_v3")))
    monkeypatch.setattr(library, "load", lambda: narrower)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(train(), widest, rtol=0, atol=0)


COUNT = 20_000
WEIGHTS = torch.tensor([0.1, 0.0, 0.6, 0.3])
DRAWS = {
    "rand": lambda: torch.rand(COUNT),
    "randn": lambda: torch.randn(COUNT),
    "uniform": lambda: torch.empty(COUNT).uniform_(-2, 3),
    "randint": lambda: torch.randint(2, 7, (COUNT,)),
    "randperm": lambda: torch.randperm(COUNT) / COUNT,
    "normal": lambda: distributions.Normal(torch.ones(COUNT), 3).sample(),
    "reparameterized": lambda: distributions.Normal(torch.ones(COUNT), 3).rsample(),
    "exponential": lambda: distributions.Exponential(torch.full((COUNT,), 2.0)).sample(),
    "gamma": lambda: distributions.Gamma(torch.ones(COUNT), 2).sample(),
    "beta": lambda: distributions.Beta(torch.full((COUNT,), 3.0), 1.5).sample(),
    "beta below one": lambda: distributions.Beta(torch.full((COUNT,), 0.3), 0.6).sample(),
    "multivariate normal": lambda: (
        distributions.MultivariateNormal(torch.ones(2), torch.tensor([[2.0, 1], [1, 3]]))
        .sample((COUNT,))
        .prod(1)
    ),
    "bernoulli": lambda: distributions.Bernoulli(torch.full((COUNT,), 0.3)).sample(),
    "categorical": lambda: distributions.Categorical(WEIGHTS.expand(COUNT, 4)).sample(),
    "with replacement": lambda: WEIGHTS.multinomial(COUNT, True),
    "without replacement": lambda: WEIGHTS.expand(COUNT, 4).multinomial(2)[:, 1],
    "dropout": lambda: functional.dropout(torch.ones(COUNT), 0.3),
    "gumbel": lambda: functional.gumbel_softmax(WEIGHTS.expand(COUNT, 4))[:, 0],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_torchs_distribution_and_is_new_at_each_call(any_program, name):
    torch.manual_seed(0)
    draw = compiled(DRAWS[name])
    first = draw()
    second = draw()
    expected = DRAWS[name]()
    assert first.dtype == expected.dtype
    assert abs(torch.stack([first, second]).double().corrcoef()[0, 1]) < 0.03
    for edge in expected.double().quantile(torch.tensor([0.02, 0.2, 0.5, 0.8, 0.98]).double()):
        assert abs((second <= edge).sum() - (expected <= edge).sum()) < 0.02 * COUNT


def test_a_generator_of_the_users_decides_its_draws_and_leaves_torchs_own_alone(any_program):
    generator = torch.Generator().manual_seed(1)
    draw = compiled(lambda: torch.randn(2, 3, generator=generator) - torch.randn(2, 3, generator=generator))
    before = torch.get_rng_state()
    first = [draw(), draw()]
    generator.manual_seed(1)
    torch.testing.assert_close([draw(), draw()], first, rtol=0, atol=0)
    assert first[0].all()
    assert torch.equal(torch.get_rng_state(), before)
