import random
import subprocess
import sys

import numpy as np
import torch

from harness import streams


def draws():
    return random.random(), random.gauss(), np.random.random(), torch.rand(()).item()


def test_sets_that_take_turns_draw_what_each_would_alone():
    sets, alone = [streams.Streams(), streams.Streams(), streams.OWN], []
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


def test_the_job_imports_no_torch():
    program = "import sys, harness.job; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_torch_that_is_imported_later_is_seeded_too():
    program = "from harness import streams; streams.OWN.seed(7); import torch; print(torch.initial_seed())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "7\n"
