"""A last pass, which puts one kernel in the place of the three steps that Adam takes for a parameter.

That kernel writes the two moments among its `reads`, so no other pass may follow.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np

from harness.compiler.assembly import own_memory
from harness.compiler.steps import Buffer, Call, Elementwise, Node, Step, View

# As `_Match` writes them. Each letter is an array, in the order in which they come, and # is one number.
SCALING = "a = mul(b, #)"
ADAM = (
    "a = shrink(add(mul(a, #), mul(b, #)), #)",
    "c = shrink(add(mul(c, #), mul(mul(b, b), #)), #)",
    "d = sub(d, div(mul(a, #), add(mul(sqrt(c), #), #)))",
)
MOST_NODES = 12  # of those


def fuse_adam(steps: Sequence[Step], results: Collection[Buffer]) -> list[Step]:
    """Returns steps that leave the same in `results` and in the user's state."""
    readers = Counter(buffer for step in steps for buffer in {view.buffer for view in step.reads})
    fused: list[Step] = []
    for step in steps:
        fused.append(step)
        adam = _Match(fused[-3:])
        if adam.lines != list(ADAM):
            continue
        del fused[-3:]
        mean, gradient, square, parameter = adam.arrays
        factor = _constant(1.0)
        scaling = _Match(fused[-1:])  # It clips the gradient.
        scaled = gradient.buffer
        is_passing = readers[scaled] == 2 and not (scaled.is_state or scaled in results)
        is_scaled = is_passing and scaling.lines == [SCALING] and scaling.arrays[0] == gradient
        if is_scaled and adam.buffers.isdisjoint(view.buffer for view in fused[-1].reads):
            fused.pop()
            gradient = scaling.arrays[1]
            (factor,) = scaling.numbers
        fused.append(Call("adam", parameter, (mean, square, gradient, factor, *adam.numbers)))
    return fused


class _Match:
    """Writes steps out in `lines`, if they work on dense floats and no two of their arrays share a buffer."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.arrays: list[View] = []
        self.numbers: list[View] = []
        self.lines: list[str] = []
        for step in steps:
            if not (isinstance(step, Elementwise) and step.out and step.count > 1):
                return
            if len(step.nodes) > MOST_NODES or any(node.is_double for node in step.nodes):
                return
            self.lines.append(f"{self._name(step.out)} = {self._written_out(step.expression)}")
        if len(self.buffers) < len(self.arrays) or any(view.buffer in self.buffers for view in self.numbers):
            self.lines = []

    @property
    def buffers(self) -> set[Buffer]:
        return {view.buffer for view in self.arrays}

    def _written_out(self, node: Node) -> str:
        if node.name == "constant":
            self.numbers.append(_constant(node.value))
            return "#"
        if node.name != "load" or not node.view:
            return f"{node.name}({', '.join(map(self._written_out, node.operands))})"
        if node.view.is_uniform and node.view.buffer.dtype == np.float32:
            self.numbers.append(View(node.view.buffer, node.view.offset, ()))
            return "#"
        return self._name(node.view)

    def _name(self, view: View) -> str:
        if not view.is_dense or view.buffer.dtype != np.float32:
            return "?"
        if view not in self.arrays:
            self.arrays.append(view)
        return chr(ord("a") + self.arrays.index(view))


def _constant(value: float) -> View:
    with np.errstate(over="ignore"):
        return _constant_of(np.float32(value).tobytes())


@cache
def _constant_of(content: bytes) -> View:
    buffer = Buffer(1, np.dtype(np.float32), is_constant=True)
    own_memory(buffer)[:] = np.frombuffer(content, np.uint8)
    return View(buffer, 0, ())
