"""Runs a test of compiled functions on each way that they can be run."""

from contextlib import nullcontext

import pytest
import torch

from harness.compiler import calls, cuda

ON_GPU = [pytest.mark.gpu, pytest.mark.slow]


def _without_a_gpu(monkeypatch):
    """Has the GPU's recorder and programs work on the CPU, where each run replays the steps."""

    def capture(device, generators, rehearse, work):
        rehearse()
        return work

    monkeypatch.setattr(calls, "_gpu_of", lambda tensors: torch.device("cpu"))
    monkeypatch.setattr(cuda, "capture", capture)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # as it is in a trace
    monkeypatch.setattr(cuda, "refusing_waits", nullcontext)
    monkeypatch.setattr(cuda, "pinned_bytes", lambda size: torch.zeros(size, dtype=torch.uint8))


def _set_up(way, monkeypatch):
    if way == "replayed":
        _without_a_gpu(monkeypatch)
    if "gpu" in way:
        if not torch.cuda.is_available():
            pytest.skip("Torch finds no GPU.")
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        monkeypatch.setattr(calls, "_gpu_of", lambda tensors: torch.device("cuda", 0))
    return torch.device("cuda", 0) if way == "gpu" else nullcontext()


GRAPHS = ["replayed", pytest.param("twins on a gpu", marks=ON_GPU)]


@pytest.fixture(params=["kernels", *GRAPHS])
def any_program(request, monkeypatch):
    """For a test whose tensors are on the CPU. On a GPU, the steps then work on their twins."""
    _set_up(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=["kernels", *GRAPHS, pytest.param("gpu", marks=ON_GPU)])
def any_device(request, monkeypatch):
    """For a test that makes all its tensors itself, and so can also have them on a GPU."""
    with _set_up(request.param, monkeypatch):
        yield request.param
