"""The plain attributes of a user's own Learner and RLModule, which no `state_dict` of theirs holds."""

import dis
import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from harness.errors import Refused
from harness.job.state import Capture
from harness.trees import State

LIBRARIES = ("ray", "torch", "harness")


class OwnAttributes:
    """Leaves out what a checkpoint cannot hold, and objects that a restarted process would not have made."""

    def __init__(self, learner: Any, module: torch.nn.Module) -> None:
        self._learner, self._module = learner, module
        self._made = Capture({"": self._storable()}).made

    def save(self) -> State:
        kept = self._storable()
        while late := Capture({"": kept}).made - self._made:
            del kept[max((name for name in kept if min(late).startswith(f".{name}")), key=len)]
        return kept

    def load(self, state: State) -> None:
        owners = self._owners()
        for path, value in state.items():
            owner, _, name = path.rpartition(".")
            if owner in owners:
                vars(owners[owner])[name] = value

    def _owners(self) -> dict[str, Any]:
        owners = {"learner": self._learner, **dict(self._module.named_modules(prefix="module"))}
        for name, value in _own(self._learner).items():
            if isinstance(value, torch.nn.Module):
                owners |= dict(value.named_modules(prefix=f"learner.{name}"))
        return owners

    def _storable(self) -> State:
        found = {}
        for path, owner in self._owners().items():
            for name, value in _own(owner).items():
                with suppress(Refused):
                    if not any(_is_expanded(part) for _, part in Capture({name: value}).seen.values()):
                        found[f"{path}.{name}"] = value
        return found


def _own(owner: Any) -> State:
    """With the libraries' floats too, since a user's code may anneal one, such as a dropout's `p`."""
    theirs = set(vars(torch.nn.Module())).union(*map(_set_by_library, type(owner).__mro__))
    return {name: each for name, each in vars(owner).items() if name not in theirs or type(each) is float}


@cache
def _set_by_library(kind: type) -> set[str]:
    """The attributes that this class's methods assign, unless it is a user's class."""
    if kind.__module__.partition(".")[0] not in LIBRARIES:
        return set()
    methods = list(filter(inspect.isfunction, vars(kind).values()))
    # A decorator's wrapper holds the real method in its closure.
    held = [cell.cell_contents for method in methods for cell in method.__closure__ or ()]
    methods += filter(inspect.isfunction, held)
    steps = (step for method in methods for step in dis.get_instructions(method))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _is_expanded(value: Any) -> bool:
    """Such a tensor cannot be restored in place."""
    return isinstance(value, torch.Tensor) and 0 in value.stride()
