"""The comparison of words notices all that the plain reading of the state notices."""

import sys
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from harness.compiler import places, watch, words
from harness.compiler.watch import Watch


def make_state():
    net = nn.Sequential(nn.Linear(2, 2))
    net[0].weight.grad = torch.zeros(2, 2)
    return SimpleNamespace(
        net=net,
        square=torch.zeros(2, 2),
        row=torch.zeros(2, 2)[0],
        table={"a": 1, "z": 1},
        queue=OrderedDict(a=1, z=1),
    )


def reads(state):
    return state.net, state.square, state.row, state.table, state.queue


def watching(state):
    found = Watch(places.search({"state": state}, {reads.__code__: {}}), set())
    assert found.numbers() == []
    return found


def set_data(make):
    return lambda state: setattr(state.square, "data", make(state.square))


CHANGES = {
    "an item": lambda state: state.table.update(a=2),
    "a new key": lambda state: state.table.update(b=2),
    "a lost key": lambda state: state.table.clear(),
    "another order": lambda state: state.table.update(a=state.table.pop("a")),
    "a moved key": lambda state: state.queue.move_to_end("a"),
    "a mode": lambda state: state.net.eval(),
    "a layer": lambda state: state.net.append(nn.ReLU()),
    "a module's hook": lambda state: state.net.register_forward_hook(print),
    "a tensor's hook": lambda state: state.net[0].bias.register_hook(print),
    "a gradient's hook": lambda state: state.net[0].bias.register_post_accumulate_grad_hook(print),
    "a new gradient": lambda state: state.net[0].bias.sum().backward(),
    "a lost gradient": lambda state: state.net.zero_grad(),
    "a frozen weight": lambda state: state.net.requires_grad_(False),
    "a tensor that learns": lambda state: state.square.requires_grad_(),
    "a tensor with a history": lambda state: state.square.add_(state.net[0].weight),
    "a view with a history": lambda state: state.row._base.add_(state.net[0].weight),
    "other memory": set_data(torch.clone),
    "grown memory": lambda state: state.square.untyped_storage().resize_(2**20),
    "swapped insides": lambda state: torch.utils.swap_tensors(state.square, torch.zeros(2, 2)),
    "other strides": lambda state: state.square.t_(),
    "another axis": lambda state: state.square.unsqueeze_(2),
    "fewer rows": set_data(lambda tensor: tensor[:1]),
    "another type": set_data(lambda tensor: tensor.view(torch.int32)),
}


@pytest.fixture(params=["words", "plain"])
def way(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(words, "_addresses", lambda _: [])


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed_and_stays_noticed(name, way):
    state = make_state()
    watched = watching(state)
    assert watched.numbers() == []
    CHANGES[name](state)
    assert watched.numbers() is None
    assert watched.numbers() is None


def test_a_tensor_that_has_taken_anothers_place_is_watched_too(way, monkeypatch):
    monkeypatch.setattr(watch, "CALLS_BETWEEN_COPIES", 3)
    for calls in range(1, 5):
        state = make_state()
        watched = watching(state)
        state.square = torch.ones(2, 2)
        for _ in range(calls):
            assert watched.numbers() == []
        assert state.square.data_ptr() in watched.addresses
        state.square.t_()
        assert watched.numbers() is None


def test_a_change_that_is_undone_costs_no_trace(way):
    state = make_state()
    watched = watching(state)
    state.net.eval()
    state.net.train()
    state.square.add_(1)
    assert watched.numbers() == []


def test_words_vouch_for_tensors_here_and_for_dicts_where_python_numbers_their_writes():
    tensor = torch.zeros(2)
    table = {}
    covered = words.Words([tensor, table]).covered
    assert id(tensor) in covered
    assert id(table) in covered or sys.version_info >= (3, 12)
