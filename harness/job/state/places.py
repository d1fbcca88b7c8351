"""Reads and sets the named values of objects, torch modules, classes, functions and globals."""

import dis
import inspect
import sys
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from harness.job.state import kinds, modules
from harness.job.state.stateful import Stateful, left_out
from harness.util.trees import State

BUFFER = "$buffer."  # before the name of a buffer that is in no `state_dict`
EXTRA = "$extra"
FROZEN = "$frozen"
HOOKS = "$hooks"
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# What a lazy layer holds until its first input, and what an LSTM derives from its parameters.
TORCHS_OWN = ("_initialize_hook", "_load_hook", "_flat_weights", "_flat_weight_refs")


class Attributes:
    """An object's attributes, with its `__slots__`."""

    is_shared = False  # whether it belongs to the code, and not to one object

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._kind: type = type(owner)

    def items(self) -> State:
        found = dict(getattr(self.owner, "__dict__", {}))
        for name, slot in _slots_of(self._kind).items():
            with suppress(AttributeError):
                found[name] = slot.__get__(self.owner)
        skipped = left_out(self.owner)
        return {name: value for name, value in found.items() if name not in skipped}

    def set(self, name: str, value: Any) -> None:
        if name in _slots_of(self._kind):
            object.__setattr__(self.owner, name, value)
        else:
            vars(self.owner)[name] = value

    def delete(self, name: str) -> None:
        object.__delattr__(self.owner, name)

    @property
    def has_own_state(self) -> bool:
        """Says whether the owner's `state_dict` answers for the attributes that cannot be saved."""
        if not kinds.own_access(self.owner):
            return False
        # A library's `state_dict` knows nothing of what the user's subclass adds.
        return kinds.is_users(self._kind) == kinds.is_users(getattr(self._kind, "state_dict", self._kind))

    @property
    def is_saved_whole(self) -> bool:
        """Says whether numbers and arrays are saved even if training has not changed them."""
        return kinds.is_users(type(self.owner)) and not self.has_own_state


class CodeAttributes(Attributes):
    """The attributes of an agent or a callback that its `state_dict` passes over, such as functions."""

    def items(self) -> State:
        return {name: value for name, value in super().items().items() if kinds.is_made_by_code(value)}

    @property
    def has_own_state(self) -> bool:
        return False


class OptimizerAttributes(Attributes):
    """The attributes of a torch optimizer, but for those that its `state_dict` stands for."""

    def items(self) -> State:
        found = super().items()
        return {name: value for name, value in found.items() if name not in ("state", "param_groups")}


class ModuleAttributes(Attributes):
    """All of one torch module that is in no `state_dict`: attributes, mode, hooks and what is frozen."""

    def items(self) -> State:
        module = self.owner
        found = {name: value for name, value in super().items().items() if name not in _module_internals()}
        for name in module._non_persistent_buffers_set - left_out(module):
            found[BUFFER + name] = module._buffers.get(name)
        found = dict(sorted(found.items()))
        found[FROZEN] = [name for name, each in self._parameters().items() if not each.requires_grad]
        hooks = [hook for table in HOOK_TABLES for hook in getattr(module, table).values()]
        found[HOOKS] = [hook for hook in hooks if getattr(hook, "__name__", "") != "_infer_parameters"]
        if self._overrides("get_extra_state"):
            found[EXTRA] = module.get_extra_state()
        return found

    def set(self, name: str, value: Any) -> None:
        if name == FROZEN:
            for own_name, parameter in self._parameters().items():
                parameter.requires_grad = own_name not in value
        elif name == EXTRA:
            self.owner.set_extra_state(value)
        elif name.startswith(BUFFER):
            vars(self.owner).pop(name.removeprefix(BUFFER), None)
            self.owner.register_buffer(name.removeprefix(BUFFER), value, persistent=False)
        elif name != HOOKS:  # Hooks are restored in place, or not at all.
            super().set(name, value)

    def delete(self, name: str) -> None:
        delattr(self.owner, name.removeprefix(BUFFER))

    @property
    def has_own_state(self) -> bool:
        return self._overrides("get_extra_state") or self._overrides("state_dict")

    @property
    def is_saved_whole(self) -> bool:
        return True

    def _parameters(self) -> State:
        return dict(self.owner.named_parameters(recurse=False))

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.owner), method) is not getattr(sys.modules["torch"].nn.Module, method)


class Shared(Attributes):
    """A place that belongs to the user's code."""

    is_shared = True

    @property
    def has_own_state(self) -> bool:
        return False

    @property
    def is_saved_whole(self) -> bool:
        return True


class ClassAttributes(Shared):
    """What is set on a class itself."""

    def items(self) -> State:
        skipped = left_out(self.owner) | {"_abc_impl"}
        return {
            name: value
            for name, value in vars(self.owner).items()
            if name not in skipped and not _is_special(name) and not inspect.isdatadescriptor(value)
        }

    def set(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def delete(self, name: str) -> None:
        delattr(self.owner, name)


class FunctionVariables(Shared):
    """A function's closure, its attributes and the defaults of its arguments."""

    def items(self) -> State:
        found = {name: value for name, value in super().items().items() if not _is_special(name)}
        for name, cell in self._cells().items():
            with suppress(ValueError):  # The variable has no value yet.
                found[name] = cell.cell_contents
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(self.owner, name):
                found[name] = getattr(self.owner, name)
        return found

    def set(self, name: str, value: Any) -> None:
        if name in self._cells():
            self._cells()[name].cell_contents = value
        else:
            setattr(self.owner, name, value)

    def delete(self, name: str) -> None:
        if name in self._cells():
            del self._cells()[name].cell_contents
        else:
            delattr(self.owner, name)

    def _cells(self) -> dict[str, Any]:
        return dict(zip(self.owner.__code__.co_freevars, self.owner.__closure__ or (), strict=True))


class Globals(Shared):
    """The globals of one of the user's files. Its owner is their dict."""

    def items(self) -> State:
        skipped = self.owner.get("_left_out", ())
        return {
            name: value for name, value in self.owner.items() if name not in skipped and not _is_special(name)
        }

    def set(self, name: str, value: Any) -> None:
        self.owner[name] = value

    def delete(self, name: str) -> None:
        del self.owner[name]


def of(owner: Any) -> Attributes:
    """Returns the place that holds this object's named values."""
    if isinstance(owner, ModuleType):
        return Globals(vars(owner))
    if isinstance(owner, type):
        return ClassAttributes(owner)
    if isinstance(owner, FunctionType):
        return FunctionVariables(owner)
    if modules.is_module(owner):
        return ModuleAttributes(owner)
    if modules.is_optimizer(owner):
        return OptimizerAttributes(owner)
    if isinstance(owner, Stateful) and not kinds.is_users(type(owner).state_dict):
        return CodeAttributes(owner)
    return Attributes(owner)


def path_of(owner_path: str, name: str) -> str:
    """Returns a value's path, such as `net.calls`, or `mine:COUNT` for a global."""
    return owner_path + name if owner_path.endswith(":") else f"{owner_path}.{name}"


@cache
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the globals that a function uses, and all names in it, which may be a module's attributes."""
    used = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    every = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            used |= names_in(inner)[0]
            every |= names_in(inner)[1]
    return frozenset(used), frozenset(every)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


@cache
def _slots_of(kind: type) -> dict[str, Any]:
    return {
        name: value
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, value in vars(base).items()
        if isinstance(value, MemberDescriptorType)
    }


@cache
def _module_internals() -> frozenset[str]:
    names = set(vars(sys.modules["torch"].nn.Module())) - {"training"}
    return frozenset(names.union(TORCHS_OWN))
