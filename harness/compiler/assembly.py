"""Gives a list of steps its memory, and writes it as a program of the kernels."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from threading import current_thread, main_thread

import numpy as np

from harness.compiler.steps import Buffer, Call, Elementwise, Node, Step, View, views_of
from harness.kernels import library, threads
from harness.kernels.library import CHUNK
from harness.kernels.program import ALIGNMENT, Activation, Argument, Memory, Program, aligned
from harness.util.units import round_up

Bytes = dict[Buffer, np.ndarray]


class Assembled(Program):
    """Steps that are ready to run.

    `given` has the bytes of some buffers. Those others that have none of their own share what `memory` gives.
    """

    def __init__(
        self, steps: Sequence[Step], memory: Memory | None = None, given: Bytes | None = None
    ) -> None:
        super().__init__()
        self.fault = np.zeros(1, np.int64)  # the number of the requirement that failed
        self._arrays = _plan_memory(steps, memory or Memory(), given or {})
        self._states: dict[int, Buffer] = {}  # by the id of each array that is a view of one
        self._pointers: dict[Buffer, list[int]] = defaultdict(list)  # the words that point into each state
        self._addresses: dict[Buffer, int] = {}
        for step in steps:
            if isinstance(step, Elementwise):
                self._add_elementwise(step)
            else:
                self._add_call(step)

    def add(self, kernel: str, *arguments: Argument, tasks: int = 1) -> None:
        for place, each in enumerate(arguments, len(self._words)):
            if id(each) in self._states:
                self._pointers[self._states[id(each)]].append(place)
        super().add(kernel, *arguments, tasks=tasks)

    def move(self, state: Buffer, address: int) -> None:
        """Makes the kernels find a buffer of the user's at this address."""
        if state in self._pointers and address != self._addresses[state]:
            self._arguments[self._pointers[state]] += address - self._addresses[state]
            self._addresses[state] = address

    def run_checked(self, thread_count: int = 1) -> int:
        """Runs the program, and returns the number of the requirement that failed, or 0."""
        if thread_count > 1 and current_thread() is main_thread():
            threads.pool(thread_count - 1).run(self)
        else:
            self.run()
        fault = self.fault.item()
        if fault:
            self.fault[0] = 0
        return fault

    def _array(self, view: View) -> np.ndarray:
        buffer = view.buffer
        memory = self._arrays[buffer]
        size = buffer.dtype.itemsize
        strides = [stride * size for _, stride in view.axes]
        array = np.ndarray(view.shape, buffer.dtype, memory, view.offset * size, strides)
        if buffer.is_state:
            self._kept[id(array)] = array
            self._states[id(array)] = buffer
            self._addresses[buffer] = memory.ctypes.data
        return array

    def _add_call(self, step: Call) -> None:
        out = self._array(step.out)
        reads = [self._array(view) for view in step.reads]
        if step.kind == "product":
            activation = Activation(*step.numbers or [0])
            outputs = reads.pop() if activation.is_backward else None
            self.product(reads[0], reads[1], out, *reads[2:])
            if activation:
                self.activate(activation, out, outputs)
            return
        if step.kind == "adam":
            self.add_each("adam_steps", out.size, self.fault, out.size, out, *reads)
            return
        kind = "double" if (reads[0] if step.kind.endswith("along") else out).itemsize == 8 else "float"
        kernel = f"{step.kind}_{kind}"
        if step.kind == "draw":
            self.add_each(kernel, out.size, reads[0], out, out.size, *step.numbers)
        elif step.kind in ("scatter", "gather"):
            self.add(kernel, self.fault, reads[0], reads[1], out, reads[0].size, *step.numbers)
        else:
            outer, length, inner = step.numbers
            task_outer = max(1, CHUNK // max(1, length * inner))
            self.add(kernel, reads[0], out, *step.numbers, task_outer, tasks=-(-outer // task_outer))

    def _add_elementwise(self, step: Elementwise) -> None:
        out = step.out
        last = step.expression
        uniform = [node for node in step.nodes if _is_uniform(node)]
        nodes = uniform + [node for node in step.nodes if not _is_uniform(node)]
        result = None
        if out and out.is_dense and out.buffer.dtype.kind == "f":
            result = self._array(out)
            if not last.operands:
                nodes.append(Node("same", last.is_double, (last,)))
        elif out:
            nodes.append(Node("store", last.is_double, (last,), out))
        places = {node: place for place, node in enumerate(nodes)}
        fields: list[Argument] = []
        for node, register in zip(nodes, _registers(nodes, len(uniform)), strict=True):
            operands = [places[each] for each in node.operands] or [0]
            operands += operands[:1] * (3 - len(operands))
            fields += [_instruction(node), register, *operands, *self._access(node), float(node.value)]
        size = 0 if result is None else result.itemsize
        header = self.fault, step.count, len(uniform), len(nodes), result, size
        self.add_each("elementwise", step.count, *header, *fields)

    def _access(self, node: Node) -> tuple[Argument, Argument, int]:
        """Returns an instruction's array, its axes and their number."""
        view = node.view
        if not view:
            return None, None, 0
        if view.is_dense or node.name == "take":
            return self._array(view), None, 0
        return self._array(view), np.array(view.axes[::-1], np.int64), len(view.axes)


def own_memory(buffer: Buffer) -> np.ndarray:
    """Gives a buffer memory that nothing else uses, and returns it."""
    block = aligned(np.zeros(buffer.size_bytes + ALIGNMENT, np.uint8))
    buffer.memory = block[: buffer.size_bytes]
    return buffer.memory


def _is_uniform(node: Node) -> bool:
    return node.name == "constant" or (node.name == "load" and bool(node.view and node.view.is_uniform))


def _instruction(node: Node) -> int:
    if not node.view:
        return _address_of(library.load(), node.name, "double" if node.is_double else "float")
    return _address_of(library.load(), node.name, node.view.buffer.dtype)


@cache
def _address_of(kernels: ctypes.CDLL, name: str, kind: str | np.dtype) -> int:
    symbol = f"{name}_{kind}".replace("bool", "uint8")
    return ctypes.cast(getattr(kernels, symbol), ctypes.c_void_p).value or 0


def _registers(nodes: list[Node], uniform: int) -> list[int]:
    """Returns a register for each node. The first `uniform` nodes keep theirs from block to block."""
    last_use = {operand: node for node in nodes for operand in node.operands}
    kept = set(nodes[:uniform])
    free = list(reversed(range(len(nodes))))
    given: dict[Node, int] = {}
    for node in nodes:
        given[node] = free.pop()
        for operand in dict.fromkeys(node.operands):
            if last_use[operand] is node and operand not in kept:
                free.append(given[operand])
    return list(given.values())


def _plan_memory(steps: Sequence[Step], memory: Memory, given: Bytes) -> Bytes:
    """Returns each buffer's bytes. A buffer takes the place of the last one of its size that is done with."""
    last_use = {view.buffer: step for step in steps for view in views_of(step)}
    arrays = {buffer: buffer.memory for buffer in last_use if buffer.memory is not None} | given
    if last_use.keys() <= arrays.keys():
        return arrays
    starts: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for step in steps:
        used = dict.fromkeys(view.buffer for view in views_of(step) if view.buffer not in arrays)
        done = [buffer for buffer in used if last_use[buffer] is step]
        for buffer in used:
            if buffer in starts:
                continue
            overwritten = next(filter(_may_overwrite(step, buffer), done), None)
            size = round_up(buffer.size_bytes, ALIGNMENT)
            if overwritten:
                starts[buffer] = starts[overwritten]
                done.remove(overwritten)
            elif free[size]:
                starts[buffer] = free[size].pop()
            else:
                starts[buffer] = end
                end += size
        for buffer in done:
            free[round_up(buffer.size_bytes, ALIGNMENT)].append(starts[buffer])
    block = memory.take(0, end)
    return arrays | {buffer: block[start : start + buffer.size_bytes] for buffer, start in starts.items()}


def _may_overwrite(step: Step, new: Buffer) -> Callable[[Buffer], bool]:
    """Returns a test of whether a step can write its new buffer over one that it reads."""

    def test(old: Buffer) -> bool:
        if not (isinstance(step, Elementwise) and step.out and step.out.buffer is new and step.out.is_whole):
            return False
        if old is new or (old.count, old.dtype) != (new.count, new.dtype):
            return False
        readers = [node for node in step.nodes if node.view and node.view.buffer is old]
        return all(node.name == "load" and node.view and node.view.is_whole for node in readers)

    return test
