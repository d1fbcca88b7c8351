"""scripts/portable.py moves whole runs to an emulated CPU. These are its parts."""

import subprocess
import sys

import pytest

from driver import Run
from harness.config.compose import compose
from harness.errors import Refused
from harness.worker import portable
from tests.inprocess import Start
from tests.support import CARTPOLE, harness

pytestmark = pytest.mark.skipif(not portable.is_possible(), reason="It needs an x86-64 CPU with AVX2.")

PRODUCTS = """
import torch
from harness.job import portable_torch
from harness.kernels.program import Program

def results():
    torch.manual_seed(0)
    found = []
    for dtype, rows in [(torch.float32, 300), (torch.float32, 2), (torch.float64, 300)]:
        layer = torch.nn.Linear(70, 90, dtype=dtype)
        x = torch.randn(rows, 140, dtype=dtype)[:, ::2].requires_grad_()
        y = layer(x) + torch.addmm(layer.bias, x, layer.weight.T, beta=2, alpha=0.5)
        y = y + x[:, :1].abs().sqrt() + y.detach().abs().T.sqrt_().T + torch.arange(90).sqrt()
        found += [y, *torch.autograd.grad(y.square().mean(), [x, layer.weight, layer.bias])]
    return found

usual, runs, run = results(), [], Program.run
portable_torch.install(0)
Program.run = lambda program: runs.append(run(program))
torch.testing.assert_close(results(), usual)
print(len(runs))
"""


@pytest.fixture
def plain_environment(monkeypatch):
    for name in portable.VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], True),
        (["train.portable=false"], False),
        (["agent.activation=elu"], False),
        (["agent.activation=elu", "train.portable=true"], True),
        (["agent=script", "agent.path=a.py"], False),
        (["budget.gpus=1"], False),
    ],
)
def test_a_run_is_portable_by_default_only_where_that_is_cheap(overrides, expected):
    assert compose(overrides).is_portable == expected


def test_what_cannot_be_portable_is_refused(tmp_path, plain_environment):
    with pytest.raises(Refused, match=r"needs budget\.gpus=0"):
        compose(["train.portable=true", "budget.gpus=1"])
    with pytest.raises(Refused, match="Put this before the command: MKL_CBWR=COMPATIBLE "):
        Start(tmp_path, "train.portable=true")


def test_the_variables_reach_a_worker_and_a_debugged_run(tmp_path, plain_environment):
    job = [
        *CARTPOLE,
        "train.portable=true",
        "runtime=local",
        "agent.activation=elu",
        "agent.hidden=[200,200]",
    ]
    run = Run(tmp_path / "supervised", *job).start()
    debugged = harness(*job, f"run.root={tmp_path}", "run.name=debugged", "--debug")
    assert run.wait() == 0, run.output + debugged.stderr
    assert debugged.returncode == 0, run.output + debugged.stderr
    assert "Portable: it gives the same weights" in run.output
    assert "Updates: traced from RLlib's module and loss" in run.output
    assert Run(tmp_path / "debugged").result == run.result


def test_torch_gets_our_product_for_large_floats_and_keeps_its_own_for_the_rest():
    done = subprocess.run([sys.executable, "-c", PRODUCTS], capture_output=True, text=True)
    assert done.stdout == "5\n"
    assert done.stderr == ""
