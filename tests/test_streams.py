import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import Refused
from harness.util import seeds, streams


def draws():
    return random.random(), random.gauss(), np.random.random(), torch.rand(()).item()


def test_sets_that_take_turns_draw_what_each_would_alone():
    sets = [streams.Streams(), streams.Streams(), streams.OWN]
    alone = []
    for seed, each in enumerate(sets):
        each.seed(seed)
        alone.append([draws() for _ in range(700)])  # Past the 624 words of one block.
    for seed, each in enumerate(sets):
        each.seed(seed)
    in_turns = [[(each.enter(), draws())[1] for each in sets] for _ in range(700)]
    assert [list(column) for column in zip(*in_turns, strict=True)] == alone
    assert alone[0][0][0] == random.Random(0).random()


def test_what_is_drawn_while_they_are_borrowed_leaves_no_trace():
    streams.OWN.seed(1)
    expected = np.random.normal(), np.random.normal(), draws()
    streams.OWN.seed(1)
    first = np.random.normal()
    with streams.borrowed():
        draws()
    assert (first, np.random.normal(), draws()) == expected


@pytest.mark.parametrize("shift", [-4, 4, 4096], ids=["earlier", "later", "outside the object"])
def test_a_generator_whose_state_lies_elsewhere_is_refused_and_left_as_it_was(shift):
    generator = random.Random(0)
    with pytest.raises(Refused, match=r"does not keep the state of random\.Random where"):
        streams._memory_of(generator, object.__basicsize__ + shift)
    assert generator.getstate() == random.Random(0).getstate()


def test_the_job_imports_no_torch():
    program = "import sys, harness.job; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


LATE_TORCH = """
from harness.util import streams
streams.OWN.seed(7)
sets, found = [streams.Streams() for _ in range(3)], []
for seed, each in enumerate(sets):
    each.seed(seed)
while len(found) < 3:
    found += streams.in_turns(sets[len(found) :], iter(lambda: __import__("torch").initial_seed(), None))
streams.OWN.enter()
print(*found, __import__("torch").initial_seed())
"""


def test_a_torch_that_is_imported_later_is_seeded_too():
    assert subprocess.check_output([sys.executable, "-c", LATE_TORCH], text=True) == "0 1 2 7\n"


def test_turns_that_are_taken_in_c_draw_the_same():
    found = []
    for in_c in (False, True):
        sets = [streams.Streams() for _ in range(3)]
        for seed, each in enumerate(sets):
            each.seed(seed)
        for _ in range(3):
            by_hand = ((each.enter(), draws())[1] for each in sets)
            found.append(list(streams.in_turns(sets, iter(draws, None)) if in_c else by_hand))
        streams.OWN.enter()
    assert found[:3] == found[3:]


@given(st.integers(0, 2**200) | st.integers(0, 9), st.sampled_from(seeds.Stream), st.integers(0, 2**33))
def test_a_derived_seed_is_numpys(seed, stream, index):
    expected = np.random.SeedSequence(seed, spawn_key=(stream, index)).generate_state(1)[0] >> 1
    assert seeds.derive(seed, stream, index) == expected
