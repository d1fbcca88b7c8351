"""A traced function that runs in the CPU's kernels."""

from collections.abc import Sequence
from ctypes import memmove
from typing import Any

import numpy as np
import torch

from harness.compiler import aliases
from harness.compiler.assembly import Assembled, Bytes
from harness.compiler.kernel_recorder import bytes_of
from harness.compiler.places import Search
from harness.compiler.programs import Blueprint, Program
from harness.compiler.steps import View
from harness.compiler.watch import Watch
from harness.kernels.program import ALIGNMENT, Memory, aligned


class KernelProgram(Program):
    def __init__(self, blueprint: Blueprint, search: Search, memory: Memory) -> None:
        self._bytes: Bytes = {
            buffer: bytes_of(search.tensors[number].value) for number, buffer in blueprint.states
        }
        for place, (_, view) in enumerate(blueprint.inputs, 1):  # Each call copies them anew.
            self._bytes[view.buffer] = memory.take(place, view.buffer.size_bytes)
        inputs = [(number, self._array(view)) for number, view in blueprint.inputs]
        self._inputs = [(number, array, array.ctypes.data, array.nbytes) for number, array in inputs]
        self._numbers = [(formula, self._array(view)) for formula, view in blueprint.numbers]
        self._keys = [(number, self.tensor(view)) for number, view in blueprint.keys]
        super().__init__(blueprint)
        self._kernels = Assembled(blueprint.steps, memory, self._bytes)

    def tensor(self, view: View) -> torch.Tensor:
        return torch.from_numpy(self._array(view))

    def _array(self, view: View) -> np.ndarray:
        buffer = view.buffer
        if buffer not in self._bytes:
            block = aligned(np.zeros(buffer.size_bytes + ALIGNMENT, np.uint8))
            self._bytes[buffer] = block[: buffer.size_bytes]
        size = buffer.dtype.itemsize
        strides = [stride * size for _, stride in view.axes]
        return np.ndarray(view.shape, buffer.dtype, self._bytes[buffer], view.offset * size, strides)

    def _run_steps(
        self, search: Search, data: Sequence[Any], starts: Sequence[int], numbers: Sequence[Any]
    ) -> int:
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
        return self._kernels.run_checked(torch.get_num_threads())

    def _use_states_of(self, watch: Watch) -> None:
        for number, buffer in self.blueprint.states:
            self._kernels.move(buffer, watch.addresses[number])
