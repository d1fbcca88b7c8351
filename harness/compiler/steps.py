"""What a traced function becomes: a list of steps that read and write buffers. It knows nothing of torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

Axes = tuple[tuple[int, int], ...]  # each one's size and stride, outermost first

MOST_AXES = 12  # as in elementwise.c
MOST_NODES = 30  # of one expression. The kernel has two registers more.
# Integers of 32 bits and more are computed as doubles, and all smaller types as floats.
DOUBLES = frozenset(map(np.dtype, ("float64", "int64", "int32")))


class Unsupported(Exception):
    """An operation has no kernels for these arguments. The message, if any, says which."""


@dataclass(eq=False)
class Buffer:
    """The memory of one tensor and of its views."""

    count: int
    dtype: np.dtype
    is_state: bool = False  # It is the user's own, and may be elsewhere at the next call.
    is_constant: bool = False
    memory: np.ndarray | None = None  # A buffer with none gets some from the plan, for as long as it is used.

    @property
    def size_bytes(self) -> int:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class View:
    """Entries of a buffer, in the order in which a step goes through them."""

    buffer: Buffer
    offset: int
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.axes)

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_dense(self) -> bool:
        """Says whether its entries follow one another in memory."""
        return all(stride == 1 for _, stride in merged(self.axes))

    @property
    def is_whole(self) -> bool:
        """Says whether it goes through all of its buffer, in order."""
        return self.is_dense and self.count == self.buffer.count

    @property
    def is_uniform(self) -> bool:
        """Says whether all its entries are one and the same."""
        return all(stride == 0 for _, stride in merged(self.axes))

    def flat(self) -> "View":
        """Returns the same entries in the same order, with as few axes as can be."""
        return View(self.buffer, self.offset, merged(self.axes))

    def permuted(self, order: Sequence[int]) -> "View":
        return View(self.buffer, self.offset, tuple(self.axes[axis] for axis in order))

    def expanded(self, shape: Sequence[int]) -> "View":
        """Returns the view as torch would broadcast it to this shape."""
        own = ((1, 0),) * (len(shape) - len(self.axes)) + self.axes
        axes = [(wanted, stride * (size != 1)) for wanted, (size, stride) in zip(shape, own, strict=True)]
        return View(self.buffer, self.offset, tuple(axes))

    def memory_order(self) -> list[int]:
        """Returns the numbers of its axes, from the longest stride to the shortest."""
        return sorted(range(len(self.axes)), key=lambda axis: -self.axes[axis][1])


def merged(axes: Axes) -> Axes:
    """Drops the axes of one entry, and joins each axis that goes on where the next ends."""
    found: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if found and found[-1][1] == size * stride:
            found[-1] = found[-1][0] * size, stride
        else:
            found.append((size, stride))
    return tuple(found)


def dense(buffer: Buffer, shape: Sequence[int]) -> View:
    return View(buffer, 0, tuple((size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)))


def temporary(shape: Sequence[int], dtype: Any) -> View:
    return dense(Buffer(math.prod(shape), np.dtype(dtype)), shape)


@dataclass(frozen=True, eq=False)
class Node:
    """One operation of an elementwise expression. `name` is that of an instruction in elementwise.c."""

    name: str
    is_double: bool
    operands: tuple["Node", ...] = ()
    view: View | None = None  # of a load or a take
    value: float = 0.0  # of a constant, or the fault's number of a requirement

    @cached_property
    def nodes(self) -> tuple["Node", ...]:
        """Returns each node below this one once, after its operands."""
        return tuple(dict.fromkeys(node for each in self.operands for node in (*each.nodes, each)))

    def with_loads(self, change: Callable[["Node"], "Node"]) -> "Node":
        """Returns the expression with each node that has a view as `change` makes it."""
        made: dict[Node, Node] = {}
        for node in (*self.nodes, self):
            operands = tuple(made[each] for each in node.operands)
            made[node] = node
            if operands != node.operands:
                made[node] = Node(node.name, node.is_double, operands, node.view, node.value)
            if node.view:
                made[node] = change(made[node])
        return made[self]


def load(view: View) -> Node:
    return Node("load", view.buffer.dtype in DOUBLES, view=view)


@dataclass(frozen=True, eq=False)
class Elementwise:
    """Works out an expression for each of `count` entries. One with no `out` only requires something."""

    out: View | None
    count: int
    expression: Node

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return *self.expression.nodes, self.expression

    @cached_property
    def reads(self) -> tuple[View, ...]:
        return tuple(node.view for node in self.nodes if node.view)

    def with_views(self, change: Callable[[View], View]) -> "Elementwise":
        def changed(node: Node) -> Node:
            assert node.view
            return replace(node, view=change(node.view))

        return Elementwise(self.out and change(self.out), self.count, self.expression.with_loads(changed))


@dataclass(frozen=True, eq=False)
class Call:
    """A call of any other kernel: a product, a reduction, a scatter or a draw."""

    kind: str
    out: View
    reads: tuple[View, ...]
    numbers: tuple[int, ...] = ()

    def with_views(self, change: Callable[[View], View]) -> "Call":
        return Call(self.kind, change(self.out), tuple(map(change, self.reads)), self.numbers)


Step = Elementwise | Call


def views_of(step: Step) -> Iterator[View]:
    yield from step.reads
    if step.out:
        yield step.out


def elementwise(out: View, expression: Node) -> Elementwise:
    """Returns the step that stores an expression, whose loads are broadcast to the shape of `out`."""
    order = out.memory_order()

    def laid_out(node: Node) -> Node:
        assert node.view
        if node.name == "take":
            return node
        return load(node.view.expanded(out.shape).permuted(order).flat())

    step = Elementwise(out.permuted(order).flat(), out.count, expression.with_loads(laid_out))
    if any(len(view.axes) > MOST_AXES for view in views_of(step)):
        raise Unsupported(f"with more than {MOST_AXES} axes")
    if len(step.nodes) > MOST_NODES:
        raise Unsupported("on these types")
    return step
