"""A traced function: what goes into its steps, and what comes out of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from harness.compiler import aliases, optimizers
from harness.compiler.arguments import Arguments
from harness.compiler.effects import Target
from harness.compiler.formulas import Formula, Maker, Run
from harness.compiler.places import Search
from harness.compiler.recorder import Fault
from harness.compiler.sources import NotCompiled
from harness.compiler.steps import Buffer, View
from harness.compiler.watch import Watch


@dataclass
class Blueprint:
    """All that a trace has found, as plain data. Only its constants have memory.

    Arguments, tensors and other objects go by their numbers, so it holds for any like set of them.
    """

    name: str  # of the function
    steps: list[Any]  # in the form of the recorder that made them, as are the keys
    faults: list[Fault]
    guards: list[tuple[str, Formula, Any]]
    inputs: list[tuple[int, View]]  # an argument's number, and where it is copied to
    numbers: list[tuple[Formula, View]]
    keys: list[tuple[int | None, Any]]  # None is torch's default generator.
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


class Program:
    """A blueprint with its memory, which is ready to run. A subclass runs the steps."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self._results = list(map(self.tensor, blueprint.results))
        self._items: list[np.ndarray] = [self.tensor(view).numpy() for view in blueprint.items]
        self._written_inputs = [(number, self.tensor(view)) for number, view in blueprint.written_inputs]
        self._addresses: list[int] = []
        self._written = aliases.Written([])

    def tensor(self, view: View) -> Tensor:
        """Returns the memory through which Python hands the steps a value, or takes one from them."""
        raise NotImplementedError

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
        fault = self._run_steps(search, data, starts, numbers)
        if written:
            increment_version(written)  # A backward pass that needs their old values must fail.
        if fault:
            error, message = blueprint.faults[fault]
            raise error(message)

        for number, values in self._written_inputs:
            given = data[number]
            (given.detach() if isinstance(given, Tensor) else torch.from_numpy(given)).copy_(values)
        run = Run(numbers, search, list(map(torch.Tensor.clone, self._results)), self._items)
        for target, make in blueprint.assignments:
            target.set(search, make(run))
        if blueprint.stepped:
            optimizers.announce([search.objects[number][1] for number in blueprint.stepped])
        return blueprint.returned(run)

    def _run_steps(
        self, search: Search, data: Sequence[Any], starts: Sequence[int], numbers: Sequence[Any]
    ) -> int:
        """Returns the number of the first fault, or 0. `starts` has the address of each dense argument."""
        raise NotImplementedError

    def _use_states_of(self, watch: Watch) -> None:
        """Makes the steps work on the tensors that this watch has."""
        raise NotImplementedError

    def _move_to(self, watch: Watch) -> None:
        self._use_states_of(watch)
        self._addresses = watch.addresses
        tensors = watch.search.tensors
        self._written = aliases.Written([tensors[number].value for number in self.blueprint.written_states])

    def _shares(self, search: Search, data: Sequence[Any]) -> bool:
        """Says whether an argument that the function writes may share memory with another tensor."""
        states = [place.value for place in search.tensors]
        return any(aliases.has_second_name(number, data, states) for number, _ in self._written_inputs)
