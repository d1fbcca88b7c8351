"""Makes a list of steps shorter and faster. No pass may change a bit of any result."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from harness.compiler.activations import fuse_activations
from harness.compiler.adam_steps import fuse_adam
from harness.compiler.assembly import Assembled, own_memory
from harness.compiler.steps import MOST_NODES, Buffer, Elementwise, Node, Step, View, load


def optimize(steps: Sequence[Step], results: Collection[Buffer]) -> list[Step]:
    """Returns steps that leave the same in `results` and in the user's state."""
    steps = fuse_activations(without_unused(steps, results), results)
    steps = without_unused(Fusion(steps, results).steps, results)
    return fuse_adam(_without_constant_steps(steps), results)


def without_unused(steps: Sequence[Step], results: Collection[Buffer]) -> list[Step]:
    needed = set(results)
    kept = []
    for step in reversed(steps):
        if not step.out or step.out.buffer.is_state or step.out.buffer in needed:
            kept.append(step)
            needed.update(view.buffer for view in step.reads)
    return kept[::-1]


def renamed(steps: Sequence[Step], names: dict[Buffer, Buffer]) -> list[Step]:
    """Returns the steps with some buffers in the place of others."""

    def change(view: View) -> View:
        return View(names[view.buffer], view.offset, view.axes) if view.buffer in names else view

    changed = []
    for step in steps:
        is_touched = (step.out and step.out.buffer in names) or any(v.buffer in names for v in step.reads)
        changed.append(step.with_views(change) if is_touched else step)
    return changed


class Fusion:
    """Puts the expression that makes a buffer in the place of the load that reads it."""

    def __init__(self, steps: Sequence[Step], results: Collection[Buffer]) -> None:
        self.steps = list(steps)
        self._results = results
        self._writers = _writers(steps)
        self._readers: dict[Buffer, set[int]] = defaultdict(set)
        for place, step in enumerate(steps):
            for view in step.reads:
                self._readers[view.buffer].add(place)
        self._tables = _tables(steps, self._writers)
        for place, step in enumerate(steps):
            if isinstance(step, Elementwise):
                for view in dict.fromkeys(step.reads):
                    self._fuse(place, view)
            else:
                self.steps[place] = replace(
                    step, reads=tuple(self._original(each, place) for each in step.reads)
                )

    def _original(self, view: View, place: int) -> View:
        """Returns the view of what a buffer is a plain copy of, or else the view itself."""
        made = self._expression_for(view, place)
        if not (made and made.name == "load" and made.view and made.view.axes == view.axes):
            return view
        return made.view if made.view.buffer.dtype == view.buffer.dtype else view

    def _fuse(self, place: int, view: View) -> None:
        step = self.steps[place]
        assert isinstance(step, Elementwise)
        made = self._expression_for(view, place)
        if not made or len(step.nodes) + len(made.nodes) > MOST_NODES:
            return
        for node in (*made.nodes, made):
            reads_out = node.view and step.out and node.view.buffer is step.out.buffer
            if reads_out and (node.view != step.out or node.name == "take"):
                return

        def change(node: Node) -> Node:
            return made if node.name == "load" and node.view == view else node

        self.steps[place] = Elementwise(step.out, step.count, step.expression.with_loads(change))

    def _expression_for(self, view: View, place: int) -> Node | None:
        """Returns what gives the view's values at this place, if that is no more work than to load them."""
        buffer = view.buffer
        writers = self._writers[buffer]
        if buffer.is_state or len(writers) != 1 or writers[0] >= place:
            return None
        maker = self.steps[writers[0]]
        if not (isinstance(maker, Elementwise) and maker.out and maker.out.is_whole):
            return None
        if any(self._is_written(each.buffer, writers[0], place) for each in maker.reads):
            return None
        made = maker.expression
        if made.name == "constant":
            return made
        if made.name == "load" and made.view:
            if made.view.is_uniform:
                return load(View(made.view.buffer, made.view.offset, ((view.count, 0),)).flat())
            if made.view.is_dense:
                return load(View(made.view.buffer, made.view.offset + view.offset, view.axes))
        is_only_use = self._readers[buffer] == {place} and buffer not in self._results
        return made if is_only_use and view.is_whole and buffer not in self._tables else None

    def _is_written(self, buffer: Buffer, after: int, before: int) -> bool:
        writers = self._writers[buffer]
        following = bisect_right(writers, after)
        return following < len(writers) and writers[following] < before


def _writers(steps: Sequence[Step]) -> dict[Buffer, list[int]]:
    writers = defaultdict(list)
    for place, step in enumerate(steps):
        if step.out:
            writers[step.out.buffer].append(place)
    return writers


def _tables(steps: Sequence[Step], writers: dict[Buffer, list[int]]) -> set[Buffer]:
    """Returns the buffers that follow from positions and constants alone, and are best worked out once."""
    fixed: set[Buffer] = set()
    tables: set[Buffer] = set()
    for step in steps:
        if not (isinstance(step, Elementwise) and step.out and len(writers[step.out.buffer]) == 1):
            continue
        reads = {view.buffer for view in step.reads}
        if reads <= fixed and not step.out.buffer.is_state:
            fixed.add(step.out.buffer)
            if reads & tables or any(node.name == "position" for node in step.nodes):
                tables.add(step.out.buffer)
    return tables


def _without_constant_steps(steps: Sequence[Step]) -> list[Step]:
    """Runs now the steps that give the same at every call, and returns the others."""
    writers = _writers(steps)
    constant: set[Buffer] = set()
    once = []
    always = []
    for step in steps:
        reads = {view.buffer for view in step.reads} - constant
        is_fixed = all(buffer.is_constant and not writers[buffer] for buffer in reads)
        out = step.out.buffer if step.out else None
        if is_fixed and not out:
            continue
        if is_fixed and out and out.memory is None and len(writers[out]) == 1:
            constant.add(out)
            once.append(step)
        else:
            always.append(step)
    for buffer in constant & {view.buffer for step in always for view in step.reads}:
        own_memory(buffer)
    Assembled(once).run()
    return always
