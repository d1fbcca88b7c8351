"""A traced function: what goes into its kernels, and what comes out of them."""

from collections.abc import Sequence
from ctypes import memmove
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from harness.compiler import aliases, optimizers
from harness.compiler.arguments import Arguments
from harness.compiler.assembly import Assembled, Bytes
from harness.compiler.effects import Target
from harness.compiler.formulas import Formula, Maker, Run
from harness.compiler.places import Search
from harness.compiler.recorder import Fault, bytes_of
from harness.compiler.sources import NotCompiled
from harness.compiler.steps import Buffer, Step, View
from harness.compiler.watch import Watch
from harness.kernels.program import ALIGNMENT, Memory, aligned


@dataclass
class Blueprint:
    """All that a trace has found, as plain data. Only its constants have memory.

    Arguments, tensors and other objects go by their numbers, so it holds for any like set of them.
    """

    name: str  # of the function
    steps: list[Step]
    faults: list[Fault]
    guards: list[tuple[str, Formula, Any]]
    inputs: list[tuple[int, View]]  # an argument's number, and where it is copied to
    numbers: list[tuple[Formula, View]]
    keys: list[tuple[int | None, View]]  # None is torch's default generator.
    states: list[tuple[int, Buffer]]
    written_states: list[int]
    results: list[View]
    items: list[View]
    written_inputs: list[tuple[int, View]]
    assignments: list[tuple[Target, Maker]]
    returned: Maker
    stepped: list[int]

    def failed_guard(self, numbers: Sequence[Any]) -> str | None:
        """Returns the name of a number that would send the function another way than it took, or None."""
        for path, formula, expected in self.guards:
            if formula(numbers) != expected:
                return path
        return None

    def fits(self, search: Search) -> bool:
        """Says whether each tensor of the state lies in as much memory as it did for the trace."""
        return all(
            search.tensors[number].value.untyped_storage().nbytes() == buffer.size_bytes
            for number, buffer in self.states
        )


class Traced:
    """A blueprint with its memory and its kernels, which is ready to run."""

    def __init__(self, blueprint: Blueprint, search: Search, memory: Memory) -> None:
        self.blueprint = blueprint
        self._bytes: Bytes = {
            buffer: bytes_of(search.tensors[number].value) for number, buffer in blueprint.states
        }
        for place, (_, view) in enumerate(blueprint.inputs, 1):  # Each call copies them anew.
            self._bytes[view.buffer] = memory.take(place, view.buffer.size_bytes)
        inputs = [(number, self.array(view)) for number, view in blueprint.inputs]
        self._inputs = [(number, array, array.ctypes.data, array.nbytes) for number, array in inputs]
        self._numbers = [(formula, self.array(view)) for formula, view in blueprint.numbers]
        self._keys = [(number, self._tensor(view)) for number, view in blueprint.keys]
        self._results = list(map(self._tensor, blueprint.results))
        self._items = list(map(self.array, blueprint.items))
        self._written_inputs = [(number, self._tensor(view)) for number, view in blueprint.written_inputs]
        self._kernels = Assembled(blueprint.steps, memory, self._bytes)
        self._addresses: list[int] = []
        self._written = aliases.Written([])

    def array(self, view: View) -> np.ndarray:
        """Returns the memory through which Python hands the kernels a value, or takes one from them."""
        buffer = view.buffer
        if buffer not in self._bytes:
            block = aligned(np.zeros(buffer.size_bytes + ALIGNMENT, np.uint8))
            self._bytes[buffer] = block[: buffer.size_bytes]
        size = buffer.dtype.itemsize
        strides = [stride * size for _, stride in view.axes]
        return np.ndarray(view.shape, buffer.dtype, self._bytes[buffer], view.offset * size, strides)

    def run(self, watch: Watch, arguments: Arguments, numbers: Sequence[Any]) -> Any:
        blueprint = self.blueprint
        search = watch.search
        if watch.addresses is not self._addresses:
            self._move_to(watch)
        data = arguments.data
        written = self._written.tensors
        starts = list(map(aliases.start_if_dense, data))
        if (written and self._written.overlaps(data, starts)) or (
            self._written_inputs and self._shares(search, data)
        ):
            raise NotCompiled(
                f"{blueprint.name} cannot be compiled: it writes to memory that an argument shares with "
                "another tensor. Pass a clone."
            )
        for number, array, address, size_bytes in self._inputs:
            if starts[number]:  # Between two runs the caches are cold, and torch's own copy is then slow.
                memmove(address, starts[number], size_bytes)
            else:
                array[...] = aliases.as_array(data[number])
        for formula, array in self._numbers:
            array[...] = formula(numbers)
        for generator, key in self._keys:
            if generator is None:
                key.random_()
            else:
                key.random_(generator=search.objects[generator][1])

        fault = self._kernels.run_checked(torch.get_num_threads())
        if written:
            increment_version(written)  # A backward pass that needs their old values must fail.
        if fault:
            error, message = blueprint.faults[fault]
            raise error(message)

        for number, values in self._written_inputs:
            torch.as_tensor(data[number]).detach().copy_(values)
        run = Run(numbers, search, list(map(torch.Tensor.clone, self._results)), self._items)
        for target, make in blueprint.assignments:
            target.set(search, make(run))
        if blueprint.stepped:
            optimizers.announce([search.objects[number][1] for number in blueprint.stepped])
        return blueprint.returned(run)

    def _tensor(self, view: View) -> torch.Tensor:
        return torch.from_numpy(self.array(view))

    def _move_to(self, watch: Watch) -> None:
        """Makes the kernels work on the tensors that this watch has."""
        for number, buffer in self.blueprint.states:
            self._kernels.move(buffer, watch.addresses[number])
        self._addresses = watch.addresses
        tensors = watch.search.tensors
        self._written = aliases.Written([tensors[number].value for number in self.blueprint.written_states])

    def _shares(self, search: Search, data: Sequence[Any]) -> bool:
        """Says whether an argument that the function writes may share memory with another tensor."""
        states = [place.value for place in search.tensors]
        return any(aliases.has_second_name(number, data, states) for number, _ in self._written_inputs)
