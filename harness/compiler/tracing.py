"""Traces one call of a function, undoes all that it did, and builds the program that does it again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.compiler import (
    agreement,
    arguments,
    effects,
    formulas,
    optimizers,
    places,
    purity,
)
from harness.compiler.arguments import Arguments
from harness.compiler.effects import Snapshot, Target
from harness.compiler.formulas import Maker
from harness.compiler.numbers import Followed, Item, Numbers, plain
from harness.compiler.programs import Blueprint, Program
from harness.compiler.recorder import TYPES, Recorder, is_same_generator
from harness.compiler.selections import Selection
from harness.compiler.sources import Code, NotCompiled
from harness.compiler.steps import Buffer, Unsupported, View
from harness.compiler.watch import Watch
from harness.util import streams


class Trace:
    """With `follows` false, the function gets its plain numbers, and the program holds only for those."""

    def __init__(
        self,
        name: str,
        recorder: Recorder,
        watch: Watch,
        given: Arguments,
        values: Sequence[Any],
        *,
        follows: bool,
    ) -> None:
        self._name = name
        self._watch = watch
        self._search = watch.search
        self._given = given
        self._follows = follows
        self._recorder = recorder
        self._numbers = Numbers(self._recorder, values)
        self._optimizers = optimizers.Steps(self._recorder)
        self._states: dict[Buffer, int] = {}  # with the number of a tensor that has it
        self._inputs: list[tuple[Tensor, View]] = []
        self._numbers_met = len(watch.followed)
        self._results: list[View] = []
        self._items: list[View] = []
        self._result_numbers: dict[int, int] = {}  # by the id of the traced tensor
        self._outputs: list[tuple[View, Tensor]] = []  # where the program writes, and what the trace gave
        self._gradients: list[tuple[Tensor, Tensor]] = []  # the same for each that is written over the last
        self._renames: dict[Buffer, Buffer] = {}
        self._written_states: list[int] = []
        self._expected_states: list[tuple[Tensor, Tensor]] = []  # each written one, with a copy

    def build(self, function: Callable[..., Any], args: Any, kwargs: Any, run: Code) -> Blueprint:
        """Returns the program for this call. `run` gets the user's code that the trace runs."""
        recorder = self._recorder
        for number, place in enumerate(self._search.tensors):
            tensor = place.value
            if torch.nn.parameter.is_lazy(tensor):
                raise self._refusal(f"{place.path} is lazy", "Give its layer an input before the first call.")
            if recorder.is_within_reach(tensor) and tensor.dtype in TYPES:
                self._states.setdefault(recorder.adopt(tensor, is_state=True), number)
        containers: list[Any] = []
        args, kwargs = arguments.rebuilt((args, kwargs), self._stand_in, containers)
        contents = [list((arguments.items_of(each) or {}).values()) for each in containers]
        with self._undoing() as snapshot:
            with ExitStack() as stack:
                stack.enter_context(recorder.torch_settings())
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(purity.refusing_effects(recorder, self._search, run))
                stack.enter_context(self._optimizers.replacing())
                stack.enter_context(recorder)
                stack.enter_context(self._numbers)
                returned = function(*args, **kwargs)
            if recorder.refusal:
                raise recorder.refusal
            for container, before in zip(containers, contents, strict=True):
                if list(map(id, (arguments.items_of(container) or {}).values())) != list(map(id, before)):
                    raise self._refusal("it changes a dict or a list among its arguments", effects.OUTSIDE)
            try:
                return self._blueprint(returned, snapshot)
            except Unsupported as error:
                raise self._refusal(
                    f"it gives a tensor {error}", "Give one of torch's usual types."
                ) from None

    @contextmanager
    def checking(self, program: Program) -> Iterator[None]:
        """Refuses the program, and undoes its first run, unless that gives the very bits of the trace."""
        before = Snapshot(self._search)
        yield
        outputs = [(program.tensor(view), expected) for view, expected in self._outputs]
        for found, expected in [*outputs, *self._gradients, *self._expected_states]:
            if not np.array_equal(found.numpy(force=True), expected.numpy(force=True), equal_nan=True):
                self._undo(before)
                raise self._refusal("its program does not give what its trace gave", agreement.BUG)

    def _stand_in(self, leaf: Any) -> Any:
        """Returns what the function is given for one leaf of its arguments."""
        if type(leaf) in places.NUMBERS:
            self._numbers_met += 1
            return self._number(places.ARGUMENT, self._numbers_met - 1)
        if not arguments.is_data(leaf):
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype not in TYPES.values():
            raise self._refusal(f"it is given an array of {leaf.dtype}", "Convert that, or leave it out.")
        tensor = arguments.as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
        if tensor.dtype not in TYPES or tensor.layout != torch.strided:
            raise self._refusal(
                f"it is given a tensor of {tensor.dtype}, {tensor.layout}", "Convert that first."
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise self._refusal(
                "an argument needs a gradient", "Detach it, or compute it inside the function."
            )
        device = self._recorder.device if isinstance(leaf, np.ndarray) else tensor.device
        with torch.inference_mode(False):
            own = tensor.detach().to(device).clone(memory_format=torch.contiguous_format)
        self._recorder.adopt(own)
        self._inputs.append((own, self._recorder.view(own)))
        return own.detach()  # The function may change this one's shape in place.

    def _number(self, path: str, place: int) -> Any:
        followed = self._numbers.follow(path, place)
        if self._follows:
            return followed
        return tuple(map(plain, followed)) if type(followed) is tuple else plain(followed)

    @contextmanager
    def _undoing(self) -> Iterator[Snapshot]:
        """Puts the followed numbers in their places, and afterwards all state back as it was."""
        before = Snapshot(self._search)
        try:
            for number, place in enumerate(self._watch.followed):
                place.set(self._number(place.path, number))
            with streams.borrowed():
                yield Snapshot(self._search)
        finally:
            self._undo(before)

    def _undo(self, before: Snapshot) -> None:
        before.restore()
        self._recorder.undo()

    def _blueprint(self, returned: Any, snapshot: Snapshot) -> Blueprint:
        recorder = self._recorder
        assigned, others = snapshot.changes()
        if others:
            raise self._refusal(f"it changes {others[0]} in place", effects.OUTSIDE)
        make_returned = self._maker(returned, "it returns")
        assignments = []
        for target, value in assigned:
            if not self._is_over_old_gradient(target, value):
                assignments.append((target, self._maker(value, f"it sets {target.path} to", is_stored=True)))
        written_inputs = []
        for number, (tensor, _) in enumerate(self._inputs):
            if self._is_written(tensor):
                written_inputs.append((number, self._copy_out(tensor)))
        self._note_states()

        outputs = [view for view, _ in self._outputs]
        kept = {view.buffer for view in outputs} | {recorder.adopt(old) for old, _ in self._gradients}
        steps = recorder.finished_steps(self._renames, kept)
        used = recorder.buffers_in(steps)
        inputs = [(number, view) for number, (_, view) in enumerate(self._inputs) if view.buffer in used]
        numbers = [(formula, recorder.view(tensor)) for formula, tensor in self._numbers.inputs]
        keys = [(self._generator_number(each), key) for each, key in recorder.keys.items()]
        return Blueprint(
            name=self._name,
            steps=steps,
            faults=recorder.faults,
            guards=self._numbers.guards,
            inputs=inputs,
            numbers=numbers,
            keys=keys,
            states=[(number, buffer) for buffer, number in self._states.items() if buffer in used],
            written_states=self._written_states,
            results=self._results,
            items=self._items,
            written_inputs=written_inputs,
            assignments=assignments,
            returned=make_returned,
            stepped=[
                self._search.numbers[id(each)]
                for each in self._optimizers.stepped
                if id(each) in self._search.numbers
            ],
        )

    def _maker(self, value: Any, what: str, *, is_stored: bool = False) -> Maker:
        """Returns what makes this value anew after each run."""
        kind = type(value)
        if kind is Followed:
            return formulas.NumberMaker(value.formula)
        if kind is Selection:
            raise value.refusal
        if kind is Item:
            self._items.append(self._copy_out(value.held))
            return formulas.ItemMaker(len(self._items) - 1)
        if issubclass(kind, Tensor):
            return self._tensor_maker(value, what, is_stored=is_stored)
        if issubclass(kind, places.CONSTANTS):
            return formulas.Fixed(value)
        if id(value) in self._search.numbers:
            return formulas.ObjectMaker(self._search.numbers[id(value)])
        items = arguments.items_of(value)
        if items is None:
            raise self._refusal(
                f"{what} a {kind.__name__}", "Use tensors and numbers, in tuples, lists or dicts."
            )
        makers = [self._maker(each, what, is_stored=is_stored) for each in items.values()]
        return formulas.ContainerMaker(kind, tuple(items), tuple(makers))

    def _tensor_maker(self, tensor: Tensor, what: str, *, is_stored: bool) -> Maker:
        if is_stored and self._recorder.view(tensor).buffer.is_state:
            raise self._refusal(f"{what} a tensor that is kept elsewhere too", "Use .clone(), or .copy_().")
        if tensor.requires_grad and not self._numbers.has_gone_backward:
            remedy = "Call backward() inside the function, or use .detach() or torch.no_grad()."
            raise self._refusal(f"{what} a tensor that needs a gradient", remedy)
        if id(tensor) not in self._result_numbers:
            self._result_numbers[id(tensor)] = len(self._results)
            self._results.append(self._copy_out(tensor))
        return formulas.TensorMaker(self._result_numbers[id(tensor)])

    def _copy_out(self, tensor: Tensor) -> View:
        """Adds the step that copies a tensor to where Python finds it after a run, and returns that."""
        recorder = self._recorder
        source = recorder.view(tensor)
        holder = torch.empty_like(tensor, requires_grad=False)
        recorder.adopt(holder)
        out = recorder.view(holder)
        if source.count:
            recorder.add_copy(out, source)
        self._outputs.append((out, tensor.detach().clone()))
        return out

    def _is_over_old_gradient(self, target: Target, new: Any) -> bool:
        """Has a new gradient written where the last one was, if that can be, and says whether it can."""
        if target.key is not places.MISSING or not isinstance(new, Tensor):
            return False
        place = self._search.places[target.number]
        old = place.value
        if (
            place.key != "grad"
            or old is None
            or places.layout(old) != places.layout(new)
            or new.requires_grad
        ):
            return False
        recorder = self._recorder
        source = recorder.view(new)
        out = recorder.view(old)
        holders = [
            each for each in self._search.tensors if recorder.storage(each.value) is recorder.storage(old)
        ]
        if source.buffer.is_state or len(holders) > 1 or not out.count:
            return False
        is_free = out.buffer not in recorder.buffers_in(recorder.steps)
        fits = source.buffer.count == out.count == out.buffer.count and source.buffer.memory is None
        if is_free and fits and source.buffer not in self._renames:
            self._renames[source.buffer] = out.buffer
        elif is_free:
            recorder.add_copy(out, source)
        else:
            return False
        self._gradients.append((old, new.detach().clone()))
        return True

    def _is_written(self, tensor: Tensor) -> bool:
        storage = self._recorder.storage(tensor)
        return bool(storage and storage.is_written)

    def _note_states(self) -> None:
        for number, place in enumerate(self._search.tensors):
            if places.has_memory(place.value) and self._is_written(place.value):
                self._written_states.append(number)
                self._expected_states.append((place.value, place.value.detach().clone()))

    def _generator_number(self, generator: torch.Generator) -> int | None:
        if is_same_generator(generator, torch.default_generator):
            return None
        for number, (_, each) in enumerate(self._search.objects):
            if is_same_generator(each, generator):
                return number
        raise self._refusal(
            "it draws from a generator that it makes itself", "Make that outside the function."
        )

    def _refusal(self, cause: str, remedy: str) -> NotCompiled:
        return NotCompiled(f"{self._name} cannot be compiled: {cause}. {remedy}")
