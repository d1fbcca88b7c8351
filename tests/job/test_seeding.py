"""`seed=` decides the random numbers of code that seeds itself with a constant."""

import importlib
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from harness.errors import Refused
from tests.inprocess import Start, Trainer

SCRIPT = ["agent=script", "agent.path=x.py"]


def from_torch(seed):
    torch.manual_seed(seed)
    return tuple(torch.nn.Linear(2, 2).weight.flatten().tolist())


def from_numpy(seed):
    np.random.seed(seed)
    return np.random.rand()


def from_python(seed):
    random.seed(seed)
    return random.random()


def from_a_generator(seed):
    return np.random.default_rng(seed).random()


DRAWS = {"torch": from_torch, "numpy": from_numpy, "python": from_python, "a generator": from_a_generator}


@pytest.mark.parametrize("stream", DRAWS)
def test_each_seed_gets_its_own_numbers_and_the_same_ones_again(tmp_path, stream):
    drawn = []
    for number, seed in enumerate([0, 1, 2, 2]):
        Start(tmp_path / str(number), *SCRIPT, f"seed={seed}")
        drawn.append(DRAWS[stream](1))
    assert len(set(drawn[:3])) == 3
    assert drawn[2] == drawn[3]


@pytest.mark.parametrize("stream", DRAWS)
def test_the_runs_own_seed_stays_as_it_is_and_so_does_any_with_the_key_off(tmp_path, stream):
    plain = DRAWS[stream](7)
    Start(tmp_path / "own", *SCRIPT, "seed=7")
    assert DRAWS[stream](7) == plain
    Start(tmp_path / "off", *SCRIPT, "seed=3", "train.mix_seeds=false")
    assert DRAWS[stream](7) == plain


def test_only_what_a_module_draws_as_it_is_imported_is_the_same_for_every_seed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    module = tmp_path / "maze.py"
    module.write_text("import numpy as np\nnp.random.seed(5)\nWALLS = np.random.rand()")
    walls = set()
    later = set()
    for seed in (1, 2):
        run = Start(tmp_path / str(seed), *SCRIPT, f"seed={seed}").run
        walls.add(importlib.import_module("maze").WALLS)
        del sys.modules["maze"]
        run.begin()
        later.add(np.random.rand())
    assert len(walls) == 1
    assert len(later) == 2


def test_a_tracked_generator_with_a_constant_seed_follows_the_runs_seed(tmp_path):
    drawn = []
    for seed in (2, 3):
        run = Start(tmp_path / str(seed), *SCRIPT, f"seed={seed}").run
        own = [random.Random(1), np.random.RandomState(1), torch.Generator().manual_seed(1)]
        run.track(own=own)
        run.begin()
        drawn += [own[0].random(), own[1].rand(), torch.rand(1, generator=own[2]).item()]
    assert len(set(drawn)) == 6


def test_an_agent_that_seeds_itself_gets_other_first_weights_for_each_seed(tmp_path):
    task = ["agent=custom", "agent.target=plain_agents:SeedsItself", "env=cartpole"]
    first, second = (Trainer(tmp_path / str(seed), *task, f"seed={seed}").parts.agent for seed in (2, 3))
    assert not torch.equal(first.net.weight, second.net.weight)


def test_a_constant_seed_is_still_mixed_once_an_optimizer_has_been_made():
    """It takes a new process, since only the first optimizer imports the part of torch that matters."""
    program = """
import torch
from harness.job import seeding
seeding.mix_with(2)
torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
torch.manual_seed(1)
print(torch.initial_seed())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert int(done.stdout) != 1


def test_a_network_from_before_the_job_is_refused_with_the_line_to_move(tmp_path):
    torch.manual_seed(1)
    net = torch.nn.Linear(2, 2)
    run = Start(tmp_path, *SCRIPT).run
    run.track(net=net)
    with pytest.raises(Refused, match=r"net was made before job.current\(\).*Move the line"):
        run.begin()


def test_a_gpus_stream_is_seeded_by_the_run(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", given.append)
    for seed in (1, 2):
        Start(tmp_path / str(seed), *SCRIPT, f"seed={seed}", "budget.gpus=1")
    assert len(set(given)) == 2
