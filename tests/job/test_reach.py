"""All plain state that can be reached from what is tracked comes back after a restart, or is named."""

import enum
import functools
import itertools
import logging
import sys
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from harness import job
from harness.errors import Refused
from harness.job.state import Tracked
from harness.util import trees
from tests.inprocess import Start

SCRIPT = ["agent=script", "agent.path=x.py"]


def started(values, saved=None):
    tracked = Tracked()
    tracked.add(values, saved["tracked"] if saved else {}, saved and saved["found"])
    tracked.begin(saved["found"] if saved else {})
    return tracked


def checkpoint(tracked):
    search = tracked.search()
    return trees.copy({"tracked": search.tree, "found": tracked.found(search)})


def restart(make, change):
    """Returns the changed object, a new process's after two restarts, and what the first restart lost."""
    before = make()
    first = started({"it": before})
    change(before)
    second = started({"it": make()}, checkpoint(first))
    after = make()
    started({"it": after}, checkpoint(second))
    return before, after, second.lost


def network(**attributes):
    made = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Dropout(0.5)))
    vars(made).update(attributes)
    return made


class Helper:
    def __init__(self, count=0):
        self.count = count

    def up(self):
        return self.count + 1

    def down(self):
        return self.count - 1


class Slotted:
    __slots__ = ("count", "late")


@dataclass(slots=True)
class SlottedRecord:
    count: int = 0


class Phase(enum.Enum):
    WARM = 1
    TRAIN = 2


def test_a_modules_attributes_mode_and_frozen_parameters_come_back():
    def change(net):
        net.calls += 3
        net[1][0].p = 0.1
        net[1].eval()
        net[0].bias.requires_grad_(False)
        net[0].late = {"seen": np.arange(3)}
        del net.warming

    _, after, lost = restart(lambda: network(calls=0, warming=True), change)
    assert after.calls == 3
    assert after[1][0].p == 0.1
    assert [each.training for each in after.modules()] == [True, True, False, False]
    assert [each.requires_grad for each in after.parameters()] == [True, False]
    assert after[0].late["seen"].tolist() == [0, 1, 2]
    assert not hasattr(after, "warming")
    assert lost == []


@pytest.mark.parametrize("where", ["tracked", "in a dict", "on a module"])
def test_helper_objects_come_back_with_slots_cycles_and_late_parts(where):
    def make():
        helper = Helper()
        helper.slotted = Slotted()
        helper.record = SlottedRecord()
        helper.phase = Phase.WARM
        helper.step = helper.up
        if where == "in a dict":
            return {"helper": helper}
        if where == "on a module":
            return network(helper=helper)
        return helper

    def find(it):
        return it["helper"] if isinstance(it, dict) else getattr(it, "helper", it)

    def change(it):
        helper = find(it)
        helper.count = 5
        helper.slotted.late = [helper, np.random.default_rng(3)]
        helper.record.count = 2
        helper.phase = Phase.TRAIN
        helper.step = helper.down
        helper.child = Helper(7)
        helper.child.parent = helper

    _, after, lost = restart(make, change)
    helper = find(after)
    assert helper.slotted.late[0] is helper
    assert helper.slotted.late[1].random() == np.random.default_rng(3).random()
    assert helper.record.count == 2
    assert helper.phase is Phase.TRAIN
    assert helper.step() == 4
    assert helper.child.count == 7
    assert helper.child.parent is helper
    assert lost == []


def test_two_helpers_that_change_places_keep_their_own_values():
    def swap(net):
        net.first, net.second = net.second, net.first

    _, after, _ = restart(lambda: network(first=Helper("a"), second=Helper("b")), swap)
    assert [after.first.count, after.second.count] == ["b", "a"]


def test_what_an_optimizer_and_a_scheduler_hold_beside_their_state_dicts_comes_back():
    def make():
        calls = [0]

        def factor(_):
            calls[0] += 1
            return 1 / calls[0]

        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
        optimizer.skipped = 0
        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def change(schedule):
        schedule.optimizer.skipped += 1
        schedule.optimizer.step()
        schedule.step()
        return schedule.optimizer.param_groups[0]["lr"], schedule.optimizer.skipped

    before, after, _ = restart(make, change)
    assert change(before) == (1 / 3, 2)
    assert change(after) == (1 / 3, 2)


class Forgetful:
    """Its `state_dict` gives the rows in use, answers for an iterator, and forgets a counter."""

    def __init__(self):
        self.rows = np.zeros(10_000)
        self.used = 0
        self.forgotten = 0
        self.ids = (number for number in range(9))

    def state_dict(self):
        return {"rows": self.rows[: self.used]}

    def load_state_dict(self, state):
        self.used = len(state["rows"])
        self.rows[: self.used] = state["rows"]


def test_what_an_own_state_dict_forgets_is_saved_and_what_it_covers_is_not_saved_twice():
    def change(it):
        it.rows[:2] = 1
        it.used = 2
        it.forgotten = 4

    _, after, lost = restart(Forgetful, change)
    assert after.forgotten == 4
    assert lost == []
    assert sum(array.size for array in trees.split(checkpoint(started({"it": after})))[1]) == 2


SOURCE = """
import functools
import numpy as np
from torch import nn

COUNT = 0
DATA = np.zeros(100_000)
UNUSED = []

def remember(seen=[]):
    seen.append(1)
    return len(seen)

class Net(nn.Module):
    calls = 0

    def forward(self):
        global COUNT
        COUNT += 1 + len(DATA[:0])
        type(self).calls += 2
        return COUNT, self.calls, remember()
"""


def imported_anew(monkeypatch):
    module = types.ModuleType("users_file")
    module.__file__ = "users_file.py"
    monkeypatch.setitem(sys.modules, "users_file", module)
    exec(SOURCE, vars(module))  # noqa: S102
    return module


def test_globals_class_attributes_and_default_arguments_come_back(monkeypatch):
    _, after, lost = restart(lambda: imported_anew(monkeypatch).Net(), lambda net: net())
    assert after() == (2, 4, 2)
    assert lost == []


def test_a_global_that_training_leaves_alone_or_that_nothing_tracked_uses_is_not_stored(monkeypatch):
    module = imported_anew(monkeypatch)
    tracked = started({"net": module.Net()})
    module.UNUSED.append(1)
    assert checkpoint(tracked)["found"]["changed"] == {}


def test_locks_loggers_and_constants_that_cannot_be_stored_are_harmless():
    def make():
        handles = {"lock": threading.Lock(), "log": logging.getLogger("x"), "out": sys.stderr}
        constants = {
            "names": np.array(["a"]),
            "turns": torch.ones(2, dtype=torch.cfloat),
            "ids": itertools.count(),
        }
        return network(act=functools.partial(torch.clamp, min=0), **handles, **constants)

    assert restart(make, lambda net: None)[2] == []


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda net: next(net.ids), "it.ids"),
        (lambda net: setattr(net, "batches", (each for each in ())), "it.batches"),
        (lambda net: setattr(net, "act", torch.relu), "it.act"),
        (lambda net: net[0].register_forward_hook(lambda *_: None), "it.0.$hooks"),
    ],
)
def test_what_cannot_be_brought_back_is_named(change, name):
    (lost,) = restart(lambda: network(ids=itertools.count(), act=torch.tanh), change)[2]
    assert lost.startswith(name)


def test_an_attribute_that_is_left_out_is_neither_saved_nor_named():
    def make():
        net = network(batches=(each for each in ()), calls=0)
        job.leave_out(net, "batches", "calls")
        return net

    _, after, lost = restart(make, lambda net: setattr(net, "calls", 1))
    assert after.calls == 0
    assert lost == []


def test_a_layer_that_is_added_during_training_is_refused_by_name():
    net = network()
    tracked = started({"net": net})
    net.append(nn.Linear(2, 2))
    with pytest.raises(Refused, match=r"net\.2\.bias cannot be saved: it was made during training"):
        tracked.search()


def run_script(path, script, *totals):
    for steps in totals:
        start = Start(path, *SCRIPT, f"train.steps={steps}")
        script(start.run)
        start.run.close()
    assert start.sent("inexact") == []
    return start.sent("checkpoint")[-1]["weights_sha256"]


def learn(net, optimizer, inputs=None):
    optimizer.zero_grad()
    net(torch.rand(4, 2) if inputs is None else inputs).square().mean().backward()
    optimizer.step()


def switches_to_eval(run):
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    run.track(net=net, optimizer=optimizer)
    net.train()
    for step in run.steps():
        if step == 3:
            net.eval()
        learn(net, optimizer)


def switches_back_to_training(run):
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    run.track(net=net, optimizer=optimizer)
    net.eval()
    for step in run.steps():
        if step == 3:
            net.train()
        learn(net, optimizer)


def has_lazy_layers(run):
    net = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    late = nn.LazyLinear(1)
    optimizer = torch.optim.Adam([*net.parameters(), *late.parameters()], 0.1)
    run.track(net=net, late=late, optimizer=optimizer)
    for step in run.steps():
        learn(nn.Sequential(net, late) if step > 6 else net, optimizer)


class Centring(nn.Linear):
    """It makes two buffers at its first input, and one of them grows."""

    def forward(self, inputs):
        if not hasattr(self, "seen"):
            self.register_buffer("seen", inputs[:0].clone())
            self.register_buffer("last", torch.zeros(2), persistent=False)
        self.seen = torch.cat([self.seen, inputs])
        self.last = self.last + inputs[0]
        return super().forward(inputs - self.seen.mean(0) + self.last / len(self.seen))


def has_late_buffers(run):
    net = Centring(2, 2)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    run.track(net=net, optimizer=optimizer)
    for _ in run.steps():
        learn(net, optimizer)


def adds_up_sparse_gradients(run):
    net = nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    run.track(net=net, optimizer=optimizer)
    for step in run.steps():
        net(torch.randint(4, (2,))).sum().backward()
        if step == 7:
            optimizer.step()


def has_recurrent_and_normed_layers(run):
    net = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), nn.LSTM(2, 2))
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    run.track(net=net, optimizer=optimizer)
    for _ in run.steps():
        learn(lambda inputs: net(inputs)[0], optimizer)


@pytest.mark.parametrize(
    "script",
    [
        switches_to_eval,
        switches_back_to_training,
        has_lazy_layers,
        has_late_buffers,
        adds_up_sparse_gradients,
        has_recurrent_and_normed_layers,
    ],
)
def test_a_done_script_that_is_given_more_steps_ends_as_an_unbroken_one(tmp_path, script):
    assert run_script(tmp_path / "a", script, 5, 8, 10) == run_script(tmp_path / "b", script, 10)


def test_a_number_from_the_first_start_is_kept_and_one_from_the_steps_follows_them(tmp_path):
    def start(steps):
        run = Start(tmp_path, *SCRIPT, f"train.steps={steps}").run
        net = network(total=run.total_steps, scale=1.0 if run.is_resumed else 2.0)
        run.track(net=net)
        list(run.steps())
        return net

    start(2)
    assert start(2).scale == 2
    assert start(4).total == 4


def test_a_restart_that_loses_a_value_says_so_with_its_name(tmp_path):
    for steps in (2, 4):
        start = Start(tmp_path, *SCRIPT, f"train.steps={steps}")
        net = network(batches=(each for each in range(9)))
        start.run.track(net=net)
        list(start.run.steps())
    (said,) = start.sent("inexact")
    assert said["reason"].startswith("net.batches cannot be saved: it is a generator.")
