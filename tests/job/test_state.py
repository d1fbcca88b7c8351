import copy
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import Refused
from harness.job import Stateful
from harness.job.state import Tracked
from harness.util import trees

Step = namedtuple("Step", "seen action done")
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary()
)
KEYS = st.sampled_from(["a", "$kind", "$array", 1, (1, 2), None])
DATA = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.lists(inner).map(deque) | st.dictionaries(KEYS, inner)
    ),
    max_leaves=12,
)


@dataclass
class Stats:
    count: int
    mean: np.ndarray


def restart(make, change):
    """Returns the objects after `change`, and a new process's after a restore."""
    before = make()
    first = Tracked()
    first.add(before, {})
    change(**before)
    after = make()
    Tracked().add(after, trees.copy(first.capture().tree))
    return before, after


@given(DATA, DATA)
def test_plain_data_comes_back_whatever_was_there_at_the_start(start, later):
    before, after = restart(lambda: {"box": {"it": copy.deepcopy(start)}}, lambda box: box.update(it=later))
    assert repr(after) == repr(before)


def test_a_network_goes_on_learning_as_if_nothing_had_happened():
    def make():
        net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        scale = torch.ones((), requires_grad=True)
        optimizer = torch.optim.Adam([*net.parameters(), scale], 0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
        rngs = [np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()]
        return {"net": net, "scale": scale, "optimizer": optimizer, "schedule": schedule, "rngs": rngs}

    def learn(net, scale, optimizer, schedule, rngs):
        for _ in range(3):
            inputs = torch.rand(4, 2, generator=rngs[3]) * sum(each.random() for each in rngs[:3])
            optimizer.zero_grad()
            (scale * net(inputs) ** 3).sum().backward()
            optimizer.step()
            schedule.step()
        return [each.tolist() for each in (scale, *net.state_dict().values())]

    before, after = restart(make, learn)
    assert learn(**after) == learn(**before)


def test_containers_keep_their_type_their_identity_and_what_they_share():
    def make():
        zeros = np.zeros(2)
        state = {
            "last": zeros,
            "now": zeros,
            "stats": Stats(0, np.zeros(2)),
            "half": torch.zeros(2).bfloat16(),
        }
        return {
            "state": state,
            "table": defaultdict(lambda: np.zeros(2)),
            "recent": deque(maxlen=2),
            "own": zeros,
        }

    def change(state, table, recent, own):
        state["last"] = own + 5
        own += 1
        state["stats"].mean += 2
        state["half"] += 0.3
        state["late"] = [
            Counter("aab"),
            OrderedDict(x={1, 2}),
            SimpleNamespace(n=np.float32(1)),
            Stats(1, own),
        ]
        table[1, 2][0] = 3
        recent.extend([Step(1, 2, False)] * 3)

    before, after = restart(make, change)
    assert repr(after["state"]) == repr(before["state"])
    assert after["state"]["now"] is after["own"]
    assert after["state"]["late"][3].mean is after["own"]
    assert after["table"][1, 2].tolist() == [3, 0]
    assert after["table"][0].tolist() == [0, 0]
    assert after["recent"].maxlen == 2
    assert after["recent"][0].action == 2


def test_a_table_of_default_dicts_comes_back_with_its_defaults():
    _, after = restart(lambda: {"q": defaultdict(lambda: defaultdict(lambda: 7))}, lambda q: q[0].update(a=1))
    assert after["q"][0]["a"] == 1
    assert after["q"][0]["b"] == 7


def test_a_large_buffer_of_tuples_is_a_few_arrays():
    def fill(buffer):
        buffer.extend(Step(np.full(2, n, np.float32), torch.tensor([n]), n % 2 == 0) for n in range(5000))

    before, after = restart(lambda: {"buffer": deque(maxlen=4000)}, fill)
    assert repr(after["buffer"][-1]) == repr(before["buffer"][-1])
    tracked = Tracked()
    tracked.add(after, {})
    assert len(trees.split(tracked.capture().tree)[1]) == 3


class Holder(Stateful):
    def __init__(self):
        self.lock = threading.Lock()
        self.schedule = lambda step: step


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "it cannot be tracked: a int cannot be restored in place"),
        ({"deep": [0, {"f": lambda: 0}]}, r"it\.deep\.1\.f cannot be saved: it is a function"),
        ({"names": np.array(["a"])}, r"it\.names cannot be saved: it is an array of <U1"),
        ({"t": torch.eye(2).to_sparse()}, r"it\.t cannot be saved"),
        ({object(): 1}, r"it \(a key\)"),
        (object(), "it cannot be saved: it is a object. Give it state_dict"),
        (Holder(), r"it\.lock cannot be saved.*leave_out"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_once_by_name(value, message):
    with pytest.raises(Refused, match=message):
        Tracked().add({"it": value}, {})


def test_a_network_that_is_made_during_training_is_refused_by_name():
    league = []
    tracked = Tracked()
    tracked.add({"league": league}, {})
    league.append(torch.nn.Linear(1, 1))
    with pytest.raises(Refused, match=r"league\.0 cannot be saved: it was made during training"):
        tracked.capture()


def test_what_a_later_call_tracks_is_restored_even_if_an_earlier_value_came_to_hold_it():
    first = Tracked()
    second = Tracked()
    state = {}
    buffer = []
    first.add({"state": state}, {})
    first.add({"buffer": buffer}, {})
    buffer.append(np.ones(1))
    state["best"] = buffer
    saved = trees.copy(first.capture().tree)
    fresh = {"state": {}, "buffer": []}
    for name, value in fresh.items():
        second.add({name: value}, saved)
    assert repr(fresh) == repr({"state": state, "buffer": buffer})
