"""Python's state is followed, traced again or refused by name, and never frozen."""

import collections
import copy
import ctypes
import dataclasses
import itertools
import math
import operator
import os
import queue
import random
import signal
import sys
import time
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.compiler import calls, lowering, passes
from harness.compiler.recorder import Recorder
from harness.errors import Refused
from harness.job import compiled

X = torch.tensor([[0.5, -1.0], [2.0, 0.25], [-3.0, 1.5]])
MANY = calls.MOST_TRACES + 5
FACTOR = 1.0


@dataclasses.dataclass(slots=True)
class Options:
    scale: float = 1.0


class Learner:
    shared = 1.0

    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.rate = 0.1
        self.count = 0
        self.mean = torch.zeros(2)
        self.last = None
        self.table = {"scale": [1.0]}
        self.options = Options()
        self.weak = weakref.proxy(self)
        self.wrapped = collections.UserDict(scale=1.0)
        self.net[0].bias.scale = 1.0
        self.array = np.ones(2, np.float32)

    @property
    def doubled(self):
        return 2 * self.rate

    def scaled(self, x):
        return x * self.rate


def counts(self, x):
    self.count += 1
    if self.count % 3 == 0:
        self.mean.add_(x[0])
    return x * min(1.0, self.count / 10), self.count


def averages(self, x):
    self.mean = 0.9 * self.mean + x.mean(0)
    return self.mean * 2


def remembers(self, x):
    change = x if self.last is None else x - self.last
    self.last = x
    return change


def keeps_an_item(self, x):
    found = x * self.rate
    self.rate = 0.5 * self.rate + x.sum().item()
    return found, self.rate


def switches_modes(self, x):
    with torch.no_grad():
        found = self.net(x)
    self.net.train(not self.net.training)
    return found


def freezes(self, x):
    self.net[0].bias.requires_grad_(not self.net[0].bias.requires_grad)
    return gradient(self, x)


def gradient(self, x):
    self.net.zero_grad()
    self.net[0](x).square().sum().backward()
    return [each.grad is not None and each.grad * 1 for each in self.net[0].parameters()]


def forward(self, x):
    return self.net(x).detach()


def setting(name, make):
    return lambda self, step: setattr(self, name, make(step))


def set_rate(self, step):
    self.rate = 1 / (3 + step)


def set_rate_rarely(self, step):
    set_rate(self, step // 10)


def hook(self, step):
    if step == 5:
        self.net[1].register_forward_hook(lambda *arguments: arguments[2] * 2)


def nothing(self, step):
    pass


# Each has a function, and what is done between two of its calls.
CASES = {
    "an attribute": (lambda self, x: (1 - self.rate) * x + self.rate / x - x / self.rate, set_rate),
    "bounds": (lambda self, x: x.clamp(-self.rate, 1 + self.rate) + (x < self.rate), set_rate),
    "a weight": (lambda self, x: x.lerp(x * x, self.rate).add(x, alpha=self.rate), set_rate),
    "a deviation": (lambda self, x: torch.distributions.Normal(x, self.rate).entropy(), set_rate),
    "a property": (lambda self, x: x * self.doubled, set_rate),
    "a weak reference": (lambda self, x: x * self.weak.rate, set_rate),
    "a UserDict": (
        lambda self, x: x * self.wrapped["scale"],
        lambda self, step: self.wrapped.update(scale=step),
    ),
    "a tensor's attribute": (
        lambda self, x: x * self.net[0].bias.scale,
        lambda self, step: setattr(self.net[0].bias, "scale", step),
    ),
    "a method": (lambda self, x: self.scaled(x), set_rate),
    "a name that is worked out": (lambda self, x: x * getattr(self, "etar"[::-1]), set_rate),
    "a tensor by such a name": (lambda self, x: x + getattr(self, "naem"[::-1]).add_(1), nothing),
    "a number in math": (lambda self, x: x * math.exp(self.rate) * np.sqrt(self.rate), set_rate_rarely),
    "a number in a loss": (lambda self, x: functional.huber_loss(x, -x, delta=self.rate), set_rate_rarely),
    "a number's type": (lambda self, x: x * self.rate * isinstance(self.rate, float), set_rate),
    "a size": (lambda self, x: x[: self.count].sum(0), setting("count", lambda step: step % 3)),
    "a nested value": (
        lambda self, x: x * self.table["scale"][0],
        lambda self, step: self.table["scale"].__setitem__(0, step / 2),
    ),
    "a new dict": (
        lambda self, x: x * self.table["scale"][0],
        setting("table", lambda step: {"scale": [step]}),
    ),
    "a slot": (
        lambda self, x: x * self.options.scale,
        lambda self, step: setattr(self.options, "scale", step),
    ),
    "a class attribute": (
        lambda self, x: x * self.shared,
        lambda self, step: setattr(Learner, "shared", step),
    ),
    "a global": (lambda self, x: x * FACTOR, lambda self, step: globals().update(FACTOR=step / 2)),
    "a new attribute": (lambda self, x: x * getattr(self, "late", 2), setting("late", float)),
    "an array": (
        lambda self, x: x * torch.as_tensor(self.array),
        lambda self, step: self.array.fill(step // 9),
    ),
    "a replaced tensor": (lambda self, x: x + self.mean, setting("mean", lambda step: torch.ones(2) * step)),
    "another shape": (lambda self, x: x + self.mean, setting("mean", lambda step: torch.ones(1 + step % 2))),
    "replaced data": (forward, lambda self, step: setattr(self.net[1].bias, "data", torch.ones(2) * step)),
    "a replaced layer": (forward, lambda self, step: self.net.__setitem__(1, [nn.Tanh, nn.ReLU][step % 2]())),
    "a mode": (forward, lambda self, step: self.net.train(step % 3 == 0)),
    "a hook": (forward, hook),
    "a frozen weight": (gradient, lambda self, step: self.net[0].bias.requires_grad_(step % 4 < 2)),
    "a counter inside": (counts, nothing),
    "a tensor replaced inside": (averages, nothing),
    "an argument kept inside": (remembers, nothing),
    "an item kept inside": (keeps_an_item, nothing),
    "a mode switched inside": (switches_modes, nothing),
    "a weight frozen inside": (freezes, nothing),
}


@pytest.mark.parametrize("name", CASES)
def test_state_that_changes_is_followed(any_program, name):
    function, change = CASES[name]
    ours = Learner()
    theirs = Learner()
    fast = compiled(function)
    for step in range(MANY):
        x = X + step / 10
        torch.testing.assert_close(fast(ours, x), function(theirs, x), rtol=1e-4, atol=1e-5)
        change(ours, step)
        change(theirs, step)
    assert type(ours.rate) is float
    assert ours.count == theirs.count


def test_a_variable_of_a_closure_and_a_number_among_the_arguments_are_followed(any_program):
    total = 0

    @compiled
    def add(x, step):
        nonlocal total
        total += step
        return x * total + scale

    for step in range(MANY):
        scale = step / 2
        assert torch.equal(add(X, step), X * total + scale)
    assert total == sum(range(MANY))


def test_a_followed_number_gives_the_bits_of_a_constant_forwards_and_backwards(any_device):
    def function(options, x):
        x = x.clone().requires_grad_()
        a = options.scale
        y = (1 - a) * x + a / x - x / (3 * a) + (a - x).clamp(-a, a) + x.add(x, alpha=a) + x.clamp(min=a)
        y.square().sum().backward()
        return y, x.grad, y.detach().lerp(x.detach(), a)

    x = torch.cat([torch.randn(100), torch.tensor([0.3, 0.7, 0.9])])
    following = compiled(function)
    for scale in (0.1, 0.3, 0.7, 0.9):
        torch.testing.assert_close(
            following(Options(scale), x), compiled(function)(Options(scale), x), rtol=0, atol=0
        )


def test_steady_calls_trace_nothing_whatever_else_changes(monkeypatch):
    learner = Learner()
    fast = compiled(counts)
    for _ in range(12):
        fast(learner, X)
    monkeypatch.delattr(Recorder, "__init__")
    for step in range(6):
        learner.table = [step] * step
        fast(learner, X)
    assert learner.count == 18


def test_state_that_only_code_which_never_runs_would_read_may_change_freely():
    class Agent:
        def __init__(self):
            self.history = []

        def sum(self):
            return self.history, vars(self)

        @compiled
        def update(self, x):
            return x.sum()

    agent = Agent()
    for step in range(MANY):
        agent.history.append(step)
        assert agent.update(X + step) == (X + step).sum()


def test_a_call_in_inference_mode_leaves_the_others_whole(any_program):
    fast = compiled(lambda x, scale: x * scale + 0 * torch.rand(2))
    with torch.inference_mode():
        assert torch.equal(fast(X, 2), X * 2)
    with torch.no_grad():
        assert torch.equal(fast(X, 3), X * 3)


def test_a_signals_handler_that_runs_during_a_trace_is_no_part_of_the_function():
    times = []
    before = signal.signal(signal.SIGINT, lambda *_: times.append(time.time()))
    try:
        assert torch.equal(compiled(lambda x: signal.raise_signal(signal.SIGINT) or x + 1)(X), X + 1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert times


def test_a_value_that_the_function_imports_is_followed(monkeypatch):
    def scaled(x):
        from own_settings import SCALE

        return x * SCALE

    module = ModuleType("own_settings")
    monkeypatch.setitem(sys.modules, "own_settings", module)
    fast = compiled(scaled)
    for step in range(4):
        module.SCALE = step
        assert torch.equal(fast(X), X * step)


def test_a_backward_pass_outside_fails_once_a_program_has_changed_its_weights(any_program):
    weight = nn.Parameter(torch.ones(2))

    @compiled
    @torch.no_grad()
    def halve():
        weight.mul_(0.5)

    halve()
    loss = weight.square().sum()
    halve()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_each_instance_has_its_own_state(any_program):
    class Scaler:
        def __init__(self, scale):
            self.scale = torch.tensor(scale)

        @compiled
        def apply(self, x):
            return x * self.scale.add_(1)

    scalers = [Scaler(0.0), Scaler(10.0)]
    found = [each.apply(torch.ones(())).item() for each in scalers * 2]
    assert found == [1, 11, 2, 12]


def test_results_are_the_callers_own_and_keep_their_containers():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        rewards: np.ndarray
        more: dict

    fast = compiled(lambda batch, *, name: {name: [batch.rewards + batch.more["x"][0], None], "n": 3})
    first = fast(Batch(np.ones(2, np.float32), {"x": (X[0],)}), name="sum")
    fast(Batch(np.zeros(4, np.float32)[::-2], {"x": (X[1],)}), name="sum")
    torch.testing.assert_close(first, {"sum": [X[0] + 1, None], "n": 3})


def test_one_compiled_function_may_call_another(any_program):
    inner = compiled(counts)
    outer = compiled(lambda learner, x: inner(learner, x)[0] + 1)
    learner = Learner()
    found = [outer(learner, X) for _ in range(3)]
    torch.testing.assert_close(found[-1], X * 0.3 + 1)


def test_tensors_on_another_device_are_left_to_torch():
    net = nn.Linear(2, 4, device="meta")
    found = compiled(lambda x: net(x))(X.numpy())
    assert found.is_meta
    assert found.requires_grad


def assign_data(self, x):
    self.net[0].bias.data = x[0]


def catches(self, x):
    try:
        return x * float(x.sum())
    except Exception:
        return x


def keeps_a_distribution(self, x):
    self.last = torch.distributions.Normal(x, 1)


GENERATOR = np.random.default_rng(0)
COUNTER = itertools.count()
QUEUE = queue.Queue()
SHARED = ctypes.c_double(2)
REFUSED = {
    "branch": (lambda self, x: x if x.sum() > 0 else -x, r"value in Python.*test_python_state.py:\d+"),
    "branch on an item": (
        lambda self, x: x if x.sum().item() > 0 else -x,
        r"\.item\(\).*test_python_state.py:\d+",
    ),
    "caught refusal": (catches, "value in Python"),
    "numpy": (lambda self, x: x.numpy(), r"numpy.*test_python_state.py:\d+"),
    "equal": (lambda self, x: torch.equal(x, x), "value in Python"),
    "list of tensors": (lambda self, x: torch.tensor([x[0, 0], x[0, 1]]), "torch.stack"),
    "deque of tensors": (lambda self, x: torch.tensor(collections.deque([x[0, 0]])), "torch.stack"),
    "new from tensors": (lambda self, x: x.new([x[0, 0]]), "torch.stack"),
    "new by keyword": (lambda self, x: x.new_tensor(data=[x[0, 0]]), "torch.stack"),
    "index of tensors": (lambda self, x: x[:, [x[0].argmax(), x[1].argmax()]], "torch.stack"),
    "split by a tensor": (lambda self, x: x.tensor_split(x.argmax(0)), "tensor_split"),
    "apply": (lambda self, x: x.clone().apply_(abs), "apply_"),
    "mask": (lambda self, x: x[x > 0], r"index with a mask.*test_python_state.py:\d+"),
    "a mask's length": (lambda self, x: x * len(x[x > 0]), r"index with a mask.*test_python_state.py:\d+"),
    "a mask's rows": (lambda self, x: (x[x > 0] * x[0]).sum(), "index with a mask"),
    "two masks": (lambda self, x: (x[x > 1] * x[x < 0]).sum(), "masks are equal"),
    "no kernel": (lambda self, x: x.erfinv(), r"erfinv cannot be compiled, at .*test_python_state.py:\d+"),
    "no draw": (lambda self, x: torch.poisson(x.abs()), "poisson"),
    "half": (lambda self, x: x.half(), "float16"),
    "random": (lambda self, x: x * random.random(), r"random\(\).*test_python_state.py:\d+"),
    "numpy's stream": (lambda self, x: x * np.random.rand(), "draw from numpy.random"),
    "a generator": (lambda self, x: x * GENERATOR.normal(), "draw from .*GENERATOR"),
    "a new generator": (lambda self, x: x * np.random.default_rng().normal(), "urandom"),
    "a seed": (lambda self, x: torch.manual_seed(0) and x, "manual_seed"),
    "clock": (lambda self, x: x * time.time(), r"time.time\(\)"),
    "environment": (lambda self, x: x * len(os.getenv("HOME", "")), r"os\.environ.*test_python_state.py:\d+"),
    "file": (lambda self, x: x * os.access(".", os.R_OK), r"access\(\)"),
    "queue": (lambda self, x: x * QUEUE.qsize(), "QUEUE is a Queue"),
    "shared value": (lambda self, x: x * SHARED.value, "SHARED is a c_double"),
    "print": (lambda self, x: print("once"), r"print\(\)"),
    "iterator": (lambda self, x: x * next(COUNTER), "COUNTER is an iterator"),
    "append": (lambda self, x: self.table["scale"].append(x), r"changes .*table\['scale'\] in place"),
    "array": (lambda self, x: self.array.fill(2), "changes .*array in place"),
    "data": (assign_data, r"\.data\.copy_"),
    "object": (keeps_a_distribution, "last to a Normal"),
    "gradient": (lambda self, x: self.net(x), "returns a tensor that needs a gradient"),
    "optimizer": (
        lambda self, x: gradient(self, x) and torch.optim.ASGD(self.net.parameters()).step(),
        "item",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_program_would_not_repeat_is_refused_by_name_and_changes_nothing(name):
    function, message = REFUSED[name]
    learner = Learner()
    before = copy.deepcopy(learner.net.state_dict())
    with pytest.raises(Refused, match=message):
        compiled(function)(learner, X)
    torch.testing.assert_close(learner.net.state_dict(), before, rtol=0, atol=0)
    assert learner.table == {"scale": [1.0]}


@pytest.mark.parametrize(
    ("function", "name"),
    [(lambda x, self: x * math.exp(self.rate), "rate"), (lambda x, self: x * len(self.text), "text")],
)
def test_state_that_keeps_needing_traces_is_refused_by_name(function, name):
    fast = compiled(function)
    state = SimpleNamespace()
    with pytest.raises(Refused, match=f"traced {calls.MOST_TRACES} times, and .*{name} has changed"):
        for step in range(MANY):
            state.rate = step / 10
            state.text = "a" * step
            fast(X, state)


def test_too_many_shapes_are_refused():
    fast = compiled(lambda x: x + 1)
    with pytest.raises(Refused, match="different shapes"):
        for size in range(calls.MOST_SIGNATURES + 1):
            fast(torch.ones(size))


def test_an_argument_that_is_changed_or_needs_a_gradient_is_refused(any_program):
    with pytest.raises(Refused, match="a dict or a list among its arguments"):
        compiled(lambda batch: batch.update(x=1))({"x": X})
    with pytest.raises(Refused, match="needs a gradient"):
        compiled(lambda x: x + 1)(X.clone().requires_grad_() * 2)
    x = X.clone()
    with pytest.raises(Refused, match="shares"):
        compiled(lambda a, b: a.add_(1) + b)(x, x)


@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_an_index_out_of_range_stops_a_later_call_before_it_writes(bad):
    state = torch.zeros(3)
    fast = compiled(lambda index: state.index_put_((index,), X[index, 0], accumulate=True).sum())
    fast(torch.tensor([0]))
    with pytest.raises(IndexError, match=r"axis of 3 entries, at .*test_python_state.py:\d+"):
        fast(torch.tensor([bad]))
    assert state.tolist() == [0.5, 0, 0]
    assert fast(torch.tensor([-1])) == -2.5


def test_a_distribution_checks_its_values_at_every_call(any_program):
    fast = compiled(lambda x: torch.distributions.Normal(x, 1).sample())
    fast(X)
    with pytest.raises(ValueError, match="NaN"):
        fast(X * math.nan)


def test_an_integer_that_a_double_cannot_hold_is_refused():
    fast = compiled(lambda x: x * 3 % 1000)
    assert fast(torch.tensor(2**50 + 1)) == 3 * (2**50 + 1) % 1000
    with pytest.raises(Refused, match=r"2\*\*53"):
        fast(torch.tensor(2**52 + 1))


def test_a_kernel_that_disagrees_with_torch_is_refused(monkeypatch):
    monkeypatch.setitem(lowering.FORMULAS, "tanh", lambda x: x)
    with pytest.raises(Refused, match=r"tanh, for which the kernels give 0\.5 where torch gives 0\.46"):
        compiled(lambda x: x.tanh())(X)


def test_a_program_that_disagrees_with_its_trace_is_refused(monkeypatch):
    monkeypatch.setattr(passes, "optimize", lambda steps, results: steps[1:])
    with pytest.raises(Refused, match="does not give what its trace gave"):
        compiled(lambda x: x.tanh() + 1)(X)


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x.t(), lambda x: x.numpy()])
def test_an_argument_that_shares_written_memory_is_refused_at_any_call(second):
    kept = torch.zeros(2, 2)
    writes_an_argument = compiled(lambda first, other: first.mul_(2) + other)
    writes_state = compiled(lambda other: kept.add_(1) + other)
    writes_an_argument(torch.ones(2, 2), second(torch.ones(2, 2)))
    writes_state(second(torch.ones(2, 2)))
    given = torch.ones(2, 2)
    with pytest.raises(Refused, match="Pass a clone"):
        writes_an_argument(given, second(given))
    with pytest.raises(Refused, match="Pass a clone"):
        writes_state(second(kept))
    assert given.tolist() == [[1, 1], [1, 1]]
    assert kept.tolist() == [[1, 1], [1, 1]]


def turn_gradient(weight):
    weight.grad.neg_()


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda net: net.weight.register_hook(lambda gradient: -gradient),
        lambda net: net.weight.register_post_accumulate_grad_hook(turn_gradient),
        lambda net: torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: -out),
    ],
)
def test_a_hook_that_is_added_later_takes_effect(add_hook):
    net = torch.nn.Linear(1, 1)

    @compiled
    def slope(x):
        net.zero_grad()
        net(x).sum().backward()
        return net.weight.grad.clone()

    assert [slope(torch.ones(1)).item() for _ in range(3)] == [1, 1, 1]
    with add_hook(net):
        assert slope(torch.ones(1)).item() == -1
    assert slope(torch.ones(1)).item() == 1


GET_RATE = operator.attrgetter("rate")
GET_ANY = getattr


@pytest.mark.parametrize(
    "read",
    [
        lambda self: GET_RATE(self),
        lambda self: GET_ANY(self, "RATE".lower()),
        lambda self: copy.deepcopy(self.rate),
    ],
)
def test_a_number_is_followed_however_it_is_read(read):
    learner = Learner()
    function = compiled(lambda self, x: x * read(self))
    for rate in (1.0, 2.0, 3.0):
        learner.rate = rate
        assert function(learner, torch.ones(1)).item() == rate
