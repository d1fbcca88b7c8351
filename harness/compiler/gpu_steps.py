"""What a function becomes on a GPU: a list of torch's own operations, with views in place of tensors."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.compiler.steps import Buffer, View


class HostBuffer(Buffer):
    """The function sees this memory on the CPU. The steps work on a copy that is on the GPU."""


@dataclass(eq=False)
class Operation:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: list[Buffer]  # of all its arguments
    writes: list[Buffer]  # of those that it changes in place
    makes: list[Buffer | None]  # for each tensor that it returns, unless that is in known memory

    @property
    def changes(self) -> list[Buffer]:
        return [*self.writes, *filter(None, self.makes)]


@dataclass(eq=False)
class Constant:
    """Gives a buffer its first values."""

    buffer: Buffer
    values: Tensor


@dataclass(eq=False)
class Check:
    """Notes whether every entry is true. The run raises the first fault once all steps are done."""

    holds: View
    fault: int


GpuStep = Operation | Constant | Check


def buffers_of(step: GpuStep) -> list[Buffer]:
    if isinstance(step, Operation):
        return [*step.reads, *filter(None, step.makes)]
    return [step.buffer if isinstance(step, Constant) else step.holds.buffer]


def without_unused(steps: Sequence[GpuStep], kept: Collection[Buffer]) -> list[GpuStep]:
    """Drops the steps that change neither the state, nor what is kept, nor what a later step reads."""
    needed = set(kept)
    found = []
    for step in reversed(steps):
        if isinstance(step, Constant) and step.buffer not in needed:
            continue
        if isinstance(step, Operation) and not _is_needed(step, needed):
            continue
        needed.update(buffers_of(step))
        found.append(step)
    return found[::-1]


def _is_needed(operation: Operation, needed: Collection[Buffer]) -> bool:
    is_draw = "generator" in operation.kwargs  # The later draws depend on it.
    is_assertion = not operation.changes
    return is_draw or is_assertion or any(each.is_state or each in needed for each in operation.changes)


def with_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Returns an operation's arguments or results, with each leaf of this class as `change` makes it."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: with_leaves(each, kind, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([with_leaves(each, kind, change) for each in value])
    return value


def whole(tensor: Tensor) -> Tensor:
    """Returns all of a tensor's storage as a vector."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((count,), (1,), 0)


def seen_as(memory: Tensor, view: View) -> Tensor:
    """Returns a view of the buffer that begins where this vector does."""
    strides = [stride for _, stride in view.axes]
    return memory.as_strided(view.shape, strides, int(memory.storage_offset()) + view.offset)


def draw_key(generator: torch.Generator) -> int:
    """Draws the number that seeds all that one run draws in this generator's name."""
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))
