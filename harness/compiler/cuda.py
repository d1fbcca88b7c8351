"""All that a trace for a GPU and its program ask of CUDA itself."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from harness.compiler.steps import Unsupported
from harness.util.imports import without_collection

# All graphs share the memory of the first, in which nothing lasts from one run to the next.
_first_graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


@contextmanager
def repeatable() -> Iterator[None]:
    """Has torch choose kernels that give the same bits each time, and not spend any on filling new memory."""
    deterministic: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = deterministic.fill_uninitialized_memory
    was_timing = torch.backends.cudnn.benchmark
    torch._C._set_deterministic_algorithms(True)  # The public function imports torch's compiler.
    deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)
        deterministic.fill_uninitialized_memory = was_filling
        torch.backends.cudnn.benchmark = was_timing


@contextmanager
def with_cudnn(is_enabled: bool) -> Iterator[None]:
    was_enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(is_enabled)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def precisions() -> tuple[object, ...]:
    """Returns the settings that decide whether products round to TF32, which a graph would freeze."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):  # since torch 2.9
        return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Refuses an operation that waits for the GPU in order to read a value, which no graph can do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise Unsupported("(which on a GPU reads a value back)") from None
    finally:
        torch.cuda.set_sync_debug_mode(before)


def pinned_bytes(size_bytes: int) -> Tensor:
    return torch.zeros(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def capture(
    device: torch.device,
    generators: Iterable[torch.Generator],
    rehearse: Callable[[], None],
    work: Callable[[], None],
) -> Callable[[], None]:
    """Returns a function that starts all the kernels of `work` at once. None of them has run yet.

    `rehearse` runs first, and must call the same kernels. Libraries set themselves up at their first call,
    which they cannot do in a graph.
    """
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    first = _first_graphs.get(device)
    rehearse()
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()  # A graph cannot use the memory that the trace and the rehearsal have left.
    # A garbage collection might free another graph, which would end the capture.
    with torch.cuda.stream(_capturing_stream(device)), without_collection():
        graph.capture_begin(first.pool() if first else None, capture_error_mode="thread_local")
        try:
            work()
        finally:
            with warnings.catch_warnings(action="ignore"):  # Torch warns of a graph with no kernel.
                graph.capture_end()
    _first_graphs.setdefault(device, graph)
    return graph.replay


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the stream of all captures, on which nothing else may run.

    So cuBLAS takes this stream's workspace from the graphs' own memory. There it stays valid even once
    torch.compile has had every workspace freed.
    """
    return torch.cuda.Stream(device)
