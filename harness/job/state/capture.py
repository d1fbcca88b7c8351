"""Turns tracked values into a tree of plain data. What cannot be saved is refused by its name."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from harness.errors import Refused
from harness.job.state import constants, kinds, modules, places
from harness.job.state.guard import Guard
from harness.job.state.kinds import KIND, PLAIN
from harness.job.state.stateful import Stateful
from harness.util import trees
from harness.util.trees import State

# Each level here may take three in the stored tree.
MAX_DEPTH = trees.MAX_DEPTH // 3 - 2
# From this many on, like items are stored as one array, and come back as new objects.
PACK_FROM = 1024
REMEDY = (
    "Give it state_dict() and load_state_dict(), or keep it as numbers, text, arrays and tensors in dicts, "
    "lists and deques."
)
STATEFUL_HINT = " If training does not depend on it, call self.leave_out() with its name."
OBJECT_HINT = " If training does not depend on it, call job.leave_out() with its owner and its name."
SKIPPED = {KIND: "skipped"}


class Capture:
    """The tracked values as plain data, in `tree`.

    Its arrays are views where they can be, so it must be written out at once.
    """

    def __init__(self, *groups: dict[str, Any]) -> None:
        self.networks: dict[str, Any] = {}  # each torch module, and each parameter outside one, by its path
        self.made: set[str] = set()  # the paths of what only the user's code can make
        self.seen: dict[int, tuple[str, Any]] = {}
        self._hint = ""
        self._is_in_attribute = False
        self.tree: State = {}
        for values in groups:  # A named value is always stored under its own name, and referred to elsewhere.
            self.seen |= {id(value): (name, value) for name, value in values.items()}
            for name, value in values.items():
                self.seen.pop(id(value), None)
                self.tree[name] = self._visit(value, name, 0)

    def by_path(self) -> dict[str, Any]:
        """Returns each object that was met. An object comes before its `state_dict`, which has its path."""
        return dict(reversed(self.seen.values()))

    def weights(self) -> dict[str, np.ndarray]:
        return {name: modules.to_array(tensor) for name, tensor in self.tensors().items()}

    def tensors(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, network in self.networks.items():
            own = {"": network} if modules.is_tensor(network) else modules.state_of(network)
            found |= {f"{path}.{key}".rstrip("."): t for key, t in own.items() if modules.is_tensor(t)}
        return found

    def parameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, network in self.networks.items():
            own = [("", network)] if modules.is_tensor(network) else network.named_parameters()
            found |= {f"{path}.{key}": each for key, each in own}
        return found

    def _reach(self, value: Any, path: str) -> None:
        """Is told of each object and each piece of code that may have more state than the tree holds."""

    def _visit(self, value: Any, path: str, depth: int) -> Any:
        if type(value) in PLAIN or (isinstance(value, np.generic) and kinds.is_storable(value)):
            return value
        if depth > MAX_DEPTH:
            raise Refused(f"{path} cannot be saved: it is nested more than {MAX_DEPTH} levels deep.")
        if type(value) is Guard or (self._is_in_attribute and kinds.is_handle(value)):
            return SKIPPED
        if id(value) in self.seen:
            return self._same(value)
        if self._is_in_attribute and kinds.is_code(value):
            return self._code(value, path, depth)
        if type(value) not in (dict, list, tuple, np.ndarray):
            constant = constants.describe(value)
            if constant:
                return {KIND: "constant", **constant}
        if not isinstance(value, tuple | frozenset):
            self.seen[id(value)] = path, value
        return self._contents(value, path, depth)

    def _contents(self, value: Any, path: str, depth: int) -> Any:
        if type(value) is np.ndarray and kinds.is_storable(value):
            return value
        if modules.is_tensor(value):
            return self._own_tensor(value, path)
        access = kinds.own_access(value)
        if access:
            return self._object(value, access, path, depth)
        access = kinds.generator_access(value)
        if access:
            return self._generator(value, access, path, depth)
        if isinstance(value, dict | list | tuple | deque | set | frozenset) or kinds.is_record(value):
            return self._container(value, path, depth + 1)
        if isinstance(value, functools.partial) and self._is_in_attribute:
            parts = [value.func, value.args, value.keywords]
            return {KIND: "partial", "items": self._items(parts, path, depth + 1)}
        kind: type = type(value)
        if kinds.is_plain_class(kind) and not kinds.is_handle(value):
            return self._instance(value, path, depth + 1)
        return self._unknown(value, path, depth + 1)

    def _same(self, value: Any) -> State:
        return {KIND: "same", "as": self.seen[id(value)][0]}

    def _code(self, code: Any, path: str, depth: int) -> State:
        owner = getattr(code, "__self__", None)
        if owner is not None and not isinstance(owner, ModuleType) and not isinstance(code, type):
            self._reach(getattr(code, "__func__", None), f"{path}.__func__")
            stored_owner = self._visit(owner, f"{path}.__self__", depth + 1)
            return {KIND: "method", "name": code.__name__, "of": stored_owner}
        if getattr(code, "__closure__", None) and "<locals>" in code.__qualname__:
            self.seen[id(code)] = path, code
        self._reach(code, path)
        return {KIND: "code", "name": kinds.name_of(code)}

    def _object(self, value: Any, access: kinds.Access, path: str, depth: int) -> State:
        self.made.add(path)
        self._reach(value, path)
        if modules.is_module(value):
            self.networks[path] = value
            self.made.update(f"{path}.{name}" for name, _ in value.named_parameters(remove_duplicate=False))
            state = modules.state_of(value)
        else:
            state = access.get()
        hint = STATEFUL_HINT if isinstance(value, Stateful) else self._hint
        with self._inside(hint, self._is_in_attribute):
            return {KIND: "object", "state": self._visit(state, path, depth)}

    def _generator(self, value: Any, access: kinds.Access, path: str, depth: int) -> State:
        node = {KIND: "object", "state": self._visit(access.get(), path, depth)}
        if self._is_in_attribute:
            node["type"] = kinds.name_of(type(value))
        else:
            self.made.add(path)
        return node

    def _instance(self, value: Any, path: str, depth: int) -> State:
        name = kinds.name_of(type(value))
        if kinds.find_plain_class(name) is not type(value):
            self.made.add(path)
        self._reach(type(value), path)
        attributes = places.Attributes(value).items()
        with self._inside(OBJECT_HINT, is_in_attribute=True):
            stored = {key: self._visit(item, f"{path}.{key}", depth) for key, item in attributes.items()}
        return {KIND: "instance", "type": name, "state": stored}

    def _container(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind is dict and len(value) < PACK_FROM and all(type(key) is str and key != KIND for key in value):
            return {key: self._visit(item, f"{path}.{key}", depth) for key, item in value.items()}
        if kind in (list, tuple) and len(value) < PACK_FROM:
            return kind(self._items(value, path, depth))
        type_name = kinds.container_name(kind)
        if not type_name:
            self.made.add(path)
        if kinds.is_record(value):
            self._reach(kind, path)
            with self._inside(self._hint, is_in_attribute=True):
                return self._mapping(vars(value), type_name, path, depth)
        if kinds.is_users(kind):
            self._reach(kind if isinstance(value, tuple | frozenset) else value, path)
        if isinstance(value, dict):
            return self._mapping(value, type_name, path, depth)
        if isinstance(value, tuple | frozenset) and not type_name:
            return self._unknown(value, path, depth)
        items = self._items(list(value), path, depth)
        return {KIND: "sequence", "type": type_name, "items": items, "maxlen": getattr(value, "maxlen", None)}

    def _mapping(self, value: dict[Any, Any], type_name: str | None, path: str, depth: int) -> State:
        keys = list(value)
        node = {KIND: "mapping", "type": type_name, "keys": self._items(keys, f"{path} (a key)", depth)}
        node["items"] = self._items(list(value.values()), path, depth, keys)
        if isinstance(value, defaultdict) and value.default_factory:  # It can make its own items again.
            self.made -= {f"{path}.{key}" for key in keys}
            self._reach(value.default_factory, f"{path}.default_factory")
        return node

    def _unknown(self, value: Any, path: str, depth: int) -> State:
        what = f"an array of {value.dtype}" if type(value) is np.ndarray else f"a {type(value).__name__}"
        raise Refused(f"{path} cannot be saved: it is {what}. {REMEDY}{self._hint}")

    def _items(self, items: Sequence[Any], path: str, depth: int, keys: Iterable[Any] | None = None) -> Any:
        if len(items) >= PACK_FROM:
            packed = self._packed(items, path, depth)
            if packed:
                return packed
        named = zip(range(len(items)) if keys is None else keys, items, strict=True)
        return [self._visit(item, f"{path}.{key}", depth) for key, item in named]

    def _packed(self, items: Sequence[Any], path: str, depth: int) -> State | None:
        """Returns like items as one array, or as one for each column. Returns None if they are not alike."""
        first = items[0]
        types = set(map(type, items))
        if types in ({bool}, {float}) or (types == {int} and max(map(abs, items)) < 2**63):
            return {KIND: "numbers", "packed": np.array(items)}
        if len(types) > 1:
            return None
        if isinstance(first, tuple):
            type_name = kinds.container_name(type(first))
            if not (first and type_name and len(set(map(len, items))) == 1):
                return None
            columns = [self._items(column, f"{path}.*", depth + 1) for column in zip(*items, strict=True)]
            return {KIND: "rows", "type": type_name, "packed": columns}
        is_array = isinstance(first, np.generic) or (type(first) is np.ndarray and first.ndim)
        is_tensor = kinds.name_of(type(first)) == "torch:Tensor"
        if not (is_tensor or (is_array and kinds.is_storable(first))):
            return None
        if len({(item.shape, item.dtype, item.device) for item in items}) > 1:
            return None
        packed = self._tensor(kinds.find("torch:stack")(items), path) if is_tensor else np.array(items)
        return {KIND: "stack", "packed": packed}

    def _own_tensor(self, tensor: Any, path: str) -> State:
        node = self._tensor(tensor, path)
        if tensor.requires_grad and tensor.is_leaf:
            self.networks[path] = tensor
            self.made.add(path)
        if tensor.is_leaf:
            node["requires_grad"] = tensor.requires_grad
        return node

    def _tensor(self, tensor: Any, path: str) -> State:
        try:
            array = modules.to_array(tensor)
        except (RuntimeError, TypeError, ValueError) as error:
            raise Refused(f"{path} cannot be saved: {error}") from error
        if not kinds.is_storable(array):
            raise Refused(f"{path} cannot be saved: it is a tensor of {tensor.dtype}.")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {KIND: "tensor", "array": array, "dtype": dtype, "device": tensor.device.type}

    @contextmanager
    def _inside(self, hint: str, is_in_attribute: bool) -> Iterator[None]:
        before = self._hint, self._is_in_attribute
        self._hint = hint
        self._is_in_attribute = is_in_attribute
        try:
            yield
        finally:
            self._hint, self._is_in_attribute = before
