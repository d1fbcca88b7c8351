"""A traced function that is ready to run: what goes into its kernels, and what comes out of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from harness.compiler import aliases, optimizers
from harness.compiler.arguments import Arguments
from harness.compiler.assembly import Assembled
from harness.compiler.effects import Target
from harness.compiler.numbers import Formula
from harness.compiler.places import Search
from harness.compiler.recorder import Fault
from harness.compiler.sources import NotCompiled
from harness.compiler.steps import Buffer
from harness.compiler.watch import Watch


@dataclass
class Run:
    """What one call's values are made from."""

    numbers: Sequence[Any]
    search: Search
    tensors: list[Tensor]  # a new copy of each result


Maker = Callable[[Run], Any]


@dataclass
class Traced:
    """Arguments, tensors and other objects go by their numbers, so it holds for any like set of them."""

    name: str  # of the function
    kernels: Assembled
    faults: list[Fault]
    guards: list[tuple[str, Formula, Any]]
    inputs: list[tuple[int, Tensor, np.ndarray]]  # an argument's number, and where it is copied to
    numbers: list[tuple[Formula, np.ndarray]]
    keys: list[tuple[int | None, Tensor]]  # None is torch's default generator.
    states: list[tuple[int, Buffer]]
    written_states: list[int]
    results: list[Tensor]
    written_inputs: list[tuple[int, Tensor]]
    assignments: list[tuple[Target, Maker]]
    returned: Maker
    stepped: list[int]
    _addresses: list[int] = field(default_factory=list)
    _written: aliases.Written = field(default_factory=lambda: aliases.Written([]))

    def failed_guard(self, numbers: Sequence[Any]) -> str | None:
        """Returns the name of a number that would send the function another way than it took, or None."""
        for path, formula, expected in self.guards:
            if formula(numbers) != expected:
                return path
        return None

    def run(self, watch: Watch, arguments: Arguments, numbers: Sequence[Any]) -> Any:
        search = watch.search
        if watch.addresses is not self._addresses:
            for number, buffer in self.states:
                self.kernels.move(buffer, watch.addresses[number])
            self._addresses = watch.addresses
            self._written = aliases.Written([search.tensors[number].value for number in self.written_states])
        self._require_own_arguments(search, arguments)
        for number, _, array in self.inputs:
            given = arguments.data[number]
            array[...] = given if type(given) is np.ndarray else given.numpy(force=True)  # type: ignore[union-attr]
        for formula, array in self.numbers:
            array[...] = formula(numbers)
        for generator, key in self.keys:
            key.random_(generator=None if generator is None else search.objects[generator][1])

        fault = self.kernels.run_checked(torch.get_num_threads())
        increment_version(self._written.tensors)  # A backward pass that needs their old values must fail.
        if fault:
            error, message = self.faults[fault]
            raise error(message)

        for number, values in self.written_inputs:
            torch.as_tensor(arguments.data[number]).detach().copy_(values)
        run = Run(numbers, search, [each.clone() for each in self.results])
        for target, make in self.assignments:
            target.set(search, make(run))
        if self.stepped:
            optimizers.announce([search.objects[number][1] for number in self.stepped])
        return self.returned(run)

    def _require_own_arguments(self, search: Search, arguments: Arguments) -> None:
        is_shared = self._written.overlaps(arguments.data)
        for number, _ in self.written_inputs:
            states = [place.value for place in search.tensors]
            is_shared = is_shared or aliases.has_second_name(number, arguments.data, states)
        if is_shared:
            raise NotCompiled(
                f"{self.name} cannot be compiled: it writes to memory that an argument shares with another "
                "tensor. Pass a clone."
            )
