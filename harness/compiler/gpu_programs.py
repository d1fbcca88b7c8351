"""A traced function that runs on a GPU, as one CUDA graph of torch's own kernels.

A graph knows each tensor by its address. So the arguments are copied to memory of its own, and the results
from there. All that comes from the CPU goes over in one copy, and all that goes back in another.
"""

from collections.abc import Callable, Iterable, Sequence
from ctypes import memmove
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.compiler import aliases, cuda, gpu_steps
from harness.compiler.arguments import Arguments
from harness.compiler.gpu_steps import Check, Constant, HostBuffer, Operation, seen_as, whole, with_leaves
from harness.compiler.places import Search
from harness.compiler.programs import Blueprint, Program
from harness.compiler.recorder import tensors_in
from harness.compiler.steps import Buffer, View
from harness.compiler.watch import Watch

ALIGNMENT = 512  # as of torch's own memory on a GPU. Sums can differ with alignment.

Memory = dict[Buffer, Tensor]  # each buffer as a vector


class Crossing:
    """One block of memory on each side, for the buffers that go to the GPU, that come back, or both."""

    def __init__(self, sent: Iterable[Buffer], fetched: Iterable[Buffer], device: torch.device) -> None:
        sent = dict.fromkeys(sent)
        fetched = dict.fromkeys(fetched)
        spans: dict[Buffer, slice] = {}
        size_bytes = 0
        for buffer in sorted(sent | fetched, key=lambda each: (each in fetched, each not in sent)):
            spans[buffer] = slice(size_bytes, size_bytes + buffer.size_bytes)
            size_bytes += -(-buffer.size_bytes // ALIGNMENT) * ALIGNMENT
        here = cuda.pinned_bytes(size_bytes)
        there = torch.zeros(size_bytes, dtype=torch.uint8, device=device)
        self.on_cpu: Memory = {buffer: here[span].view(_dtype(buffer)) for buffer, span in spans.items()}
        self.on_gpu: Memory = {buffer: there[span].view(_dtype(buffer)) for buffer, span in spans.items()}
        sent_span = slice(max((spans[each].stop for each in sent), default=0))
        fetched_span = slice(min((spans[each].start for each in fetched), default=size_bytes), size_bytes)
        self._sending = (there[sent_span], here[sent_span]) if there[sent_span].numel() else None
        self._fetching = (here[fetched_span], there[fetched_span]) if there[fetched_span].numel() else None

    def send(self) -> None:
        """Waits for the copy only if `fetch` will not, since the next call writes the same memory."""
        if self._sending:
            there, here = self._sending
            there.copy_(here, non_blocking=bool(self._fetching))

    def fetch(self) -> None:
        if self._fetching:
            here, there = self._fetching
            here.copy_(there)


class GpuProgram(Program):
    @torch.inference_mode(False)
    def __init__(self, blueprint: Blueprint, device: torch.device, given: Arguments) -> None:
        self._device = device
        self._writes = {each for step in blueprint.steps if type(step) is Operation for each in step.writes}
        self._faults = [step.fault for step in blueprint.steps if type(step) is Check]
        self._flags = Buffer(len(self._faults), np.dtype(bool))  # whether each check has held

        from_cpu = {
            number: view for number, view in blueprint.inputs if aliases.is_on_cpu(given.data[number])
        }
        from_gpu = {number: view for number, view in blueprint.inputs if number not in from_cpu}
        host_states = [buffer for _, buffer in blueprint.states if type(buffer) is HostBuffer]
        outputs = [view.buffer for view in chain(blueprint.results, dict(blueprint.written_inputs).values())]
        sent = [view.buffer for view in chain(from_cpu.values(), (view for _, view in blueprint.numbers))]
        fetched = [self._flags, *(view.buffer for view in blueprint.items)]
        fetched += [each for each in outputs if type(each) is HostBuffer]
        fetched += [each for each in host_states if each in self._writes]
        self._crossing = Crossing(sent + host_states, fetched, device)

        self._memory = dict(self._crossing.on_gpu)  # of all that outlasts a run
        for buffer in chain((view.buffer for view in from_gpu.values()), outputs):
            if buffer not in self._memory:
                self._memory[buffer] = self._new_memory(buffer)
        self._from_cpu = [(number, self.tensor(view).numpy()) for number, view in from_cpu.items()]
        self._from_gpu = [(number, self.tensor(view)) for number, view in from_gpu.items()]
        self._numbers = [(formula, self.tensor(view).numpy()) for formula, view in blueprint.numbers]
        self._held = self._crossing.on_cpu[self._flags].numpy()

        self._states: Memory = {}  # as they are now. Holding them keeps the graph's addresses valid.
        self._moves: dict[Buffer, int] = {}
        self._copies_in: list[tuple[Tensor, Tensor]] = []  # for each state that has kept moving
        self._copies_out: list[tuple[Tensor, Tensor]] = []
        self._moves_in: list[tuple[int, int, int]] = []  # for each state on the CPU, as memmove takes it
        self._moves_out: list[tuple[int, int, int]] = []
        self._graph: Callable[[], None] | None = None
        self._precisions: object = None
        super().__init__(blueprint)

    def tensor(self, view: View) -> Tensor:
        on_cpu = self._crossing.on_cpu
        return seen_as(on_cpu[view.buffer] if view.buffer in on_cpu else self._memory[view.buffer], view)

    def _run_steps(
        self, search: Search, data: Sequence[Any], starts: Sequence[int], numbers: Sequence[Any]
    ) -> int:
        for number, array in self._from_cpu:
            array[...] = aliases.as_array(data[number])
        for formula, array in self._numbers:
            array[...] = formula(numbers)
        for move in self._moves_in:
            memmove(*move)
        self._crossing.send()
        _copy([*((own, data[number].detach()) for number, own in self._from_gpu), *self._copies_in])

        precisions = cuda.precisions()
        if not self._graph or precisions != self._precisions:
            self._graph = self._capture()
            self._precisions = precisions
        for place, own in self.blueprint.keys:
            generator = torch.default_generator if place is None else search.objects[place][1]
            own.manual_seed(gpu_steps.draw_key(generator))
        self._graph()

        _copy(self._copies_out)
        self._crossing.fetch()
        for move in self._moves_out:
            memmove(*move)
        if self._faults and not self._held.all():
            return self._faults[self._held.argmin()]
        return 0

    @torch.inference_mode(False)
    def _use_states_of(self, watch: Watch) -> None:
        """Captures anew for a tensor that has moved. If it moves again, each run copies it in and out."""
        has_changed = False
        for number, buffer in self.blueprint.states:
            if buffer in self._states and self._states[buffer].data_ptr() == watch.addresses[number]:
                continue
            has_changed = True
            self._states[buffer] = whole(watch.search.tensors[number].value)[: buffer.count]
            if type(buffer) is HostBuffer:
                continue
            self._moves[buffer] = self._moves.get(buffer, -1) + 1
            if self._moves[buffer] <= 2:
                self._graph = None
                is_restless = self._moves[buffer] == 2
                self._memory[buffer] = self._new_memory(buffer) if is_restless else self._states[buffer]
        if has_changed:
            self._list_copies()

    def _list_copies(self) -> None:
        for each in (self._copies_in, self._copies_out, self._moves_in, self._moves_out):
            each.clear()
        for buffer, state in self._states.items():
            if type(buffer) is HostBuffer:
                address = self._crossing.on_cpu[buffer].data_ptr()
                self._moves_in.append((address, state.data_ptr(), state.nbytes))
                if buffer in self._writes:
                    self._moves_out.append((state.data_ptr(), address, state.nbytes))
            elif self._memory[buffer] is not state:
                own = self._memory[buffer][: len(state)]
                self._copies_in.append((own, state))
                if buffer in self._writes:
                    self._copies_out.append((state.data, own))

    def _new_memory(self, buffer: Buffer) -> Tensor:
        return torch.zeros(buffer.count, dtype=_dtype(buffer), device=self._device)

    def _capture(self) -> Callable[[], None]:
        def rehearse() -> None:
            written = {each: self._memory[each].clone() for each in self._writes & self._memory.keys()}
            self._replay(self._memory | written)

        generators = [own for _, own in self.blueprint.keys]
        return cuda.capture(self._device, generators, rehearse, lambda: self._replay(self._memory))

    def _replay(self, lasting: Memory) -> None:
        """Starts each step's kernels. A buffer that does not last is freed after its last step."""
        memory = dict(lasting)
        steps = self.blueprint.steps
        last_steps = {buffer: step for step in steps for buffer in gpu_steps.buffers_of(step)}
        flags = iter(memory[self._flags])
        with torch.inference_mode(), cuda.repeatable(), torch._C.DisableTorchFunction():
            for step in steps:
                if type(step) is Check:
                    torch.all(seen_as(memory[step.holds.buffer], step.holds), out=next(flags))
                elif type(step) is Constant:
                    memory[step.buffer] = step.values.clone() if step.buffer in self._writes else step.values
                else:
                    _operate(step, memory)
                for buffer in gpu_steps.buffers_of(step):
                    if last_steps[buffer] is step:
                        memory.pop(buffer, None)


def _operate(step: Operation, memory: Memory) -> None:
    args, kwargs = with_leaves(
        (step.args, step.kwargs), View, lambda view: seen_as(memory[view.buffer], view)
    )
    results = tensors_in([step.function(*args, **kwargs)])
    for buffer, result in zip(step.makes, results, strict=True):
        if buffer:
            memory[buffer] = whole(result)


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies the second tensor of each pair to the first."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)


def _dtype(buffer: Buffer) -> torch.dtype:
    return getattr(torch, buffer.dtype.name)
