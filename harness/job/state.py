"""A user's objects as plain data for a checkpoint, and back into the same objects. Nothing is pickled.

Whatever is mutable is restored in place, so every other reference to it stays good. What cannot be saved is
refused by its name.
"""

import dataclasses
import inspect
import random
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from harness import trees
from harness.config.values import Section
from harness.errors import Refused
from harness.trees import State

KIND = "$kind"
# Each level here may take three in the stored tree.
MAX_DEPTH = trees.MAX_DEPTH // 3 - 2
# From this many on, like items are stored as one array, and come back as new objects.
PACK_FROM = 1024
PLAIN = (type(None), bool, int, float, str, bytes)
CONTAINERS = {each.__name__: each for each in (dict, OrderedDict, Counter, set, frozenset, SimpleNamespace)}
REMEDY = (
    "Give it state_dict() and load_state_dict(), or keep it as numbers, text, arrays and tensors in dicts, "
    "lists and deques."
)

Access = tuple[Callable[[], Any], Callable[[Any], object]]


class Stateful:
    """Every attribute is saved in each checkpoint, but for functions, classes and the like."""

    def leave_out(self, *names: str) -> None:
        """These attributes are not saved. Use it for what never changes, or has no effect on training."""
        vars(self)["_left_out"] = frozenset({*vars(self).get("_left_out", ()), *names, "_left_out"})

    def state_dict(self) -> State:
        left_out = vars(self).get("_left_out", ())
        return {
            name: each for name, each in vars(self).items() if name not in left_out and not _is_code(each)
        }

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)


class Tracked:
    """The named objects of one job."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        # Each call is restored by itself, so may refer only to earlier ones.
        self._calls: list[dict[str, Any]] = []
        self._made: set[str] = set()

    def add(self, values: dict[str, Any], saved: State) -> None:
        """Checks them all, and then restores those that `saved` has."""
        for name, value in values.items():
            if name in self.values:
                raise Refused(f"{name} is already tracked. Track each name once, and change it in place.")
            if not _can_change(value):
                raise Refused(
                    f"{name} cannot be tracked: a {type(value).__name__} cannot be restored in place. "
                    f"Keep it in a dict, as in `state = {{{name!r}: ...}}`, and track that."
                )
        self._made = Capture(*self._calls, values).made
        self.values |= values
        self._calls.append(values)
        self.restore({name: saved[name] for name in values if name in saved})

    def capture(self) -> "Capture":
        found = Capture(*self._calls)
        if late := sorted(found.made - self._made):
            raise Refused(
                f"{late[0]} cannot be saved: it was made during training, so a restarted process would have "
                "nothing to restore it into. Make it at the start, or keep its contents as a plain dict."
            )
        return found

    def restore(self, saved: State) -> None:
        restorer = _Restorer(
            {name: value for name, value in self.values.items() if name not in saved}, self.values
        )
        for name, tree in saved.items():
            restorer.restore_named(name, tree)


class Capture:
    """`tree` is plain data. Its arrays are views where they can be, so it must be written out at once."""

    def __init__(self, *groups: dict[str, Any]) -> None:
        self.networks: dict[str, Any] = {}  # each torch module, and each parameter outside one, by its path
        self.made: set[str] = set()  # the paths of what only the user's code can make
        self.seen: dict[int, tuple[str, Any]] = {}
        self._torch: Any = sys.modules.get("torch")
        self._hint = ""
        self.tree: State = {}
        for values in groups:  # A named value is always stored under its own name, and referred to elsewhere.
            self.seen |= {id(value): (name, value) for name, value in values.items()}
            for name, value in values.items():
                self.seen.pop(id(value), None)
                self.tree[name] = self._visit(value, name, 0)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: to_array(tensor) for name, tensor in self.tensors().items()}

    def tensors(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, network in self.networks.items():
            own = {"": network} if isinstance(network, self._torch.Tensor) else network.state_dict()
            found |= {f"{path}.{key}".rstrip("."): t for key, t in own.items() if self._torch.is_tensor(t)}
        return found

    def gradients(self) -> dict[str, np.ndarray]:
        """Code may add them up over several turns."""
        held = ((name, each.grad) for name, each in self._parameters().items() if each.grad is not None)
        return {name: to_array(gradient) for name, gradient in held if not gradient.is_sparse}

    def load_gradients(self, gradients: dict[str, np.ndarray]) -> None:
        for name, each in self._parameters().items():
            each.grad = self._torch.tensor(gradients[name]).to(each) if name in gradients else None

    def _parameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, network in self.networks.items():
            own = [("", network)] if isinstance(network, self._torch.Tensor) else network.named_parameters()
            found |= {f"{path}.{key}": each for key, each in own}
        return found

    def _visit(self, value: Any, path: str, depth: int) -> Any:
        if type(value) in PLAIN or (isinstance(value, np.generic) and _is_storable(value)):
            return value
        if depth > MAX_DEPTH:
            raise Refused(f"{path} cannot be saved: it is nested more than {MAX_DEPTH} levels deep.")
        if not isinstance(value, tuple | frozenset):
            if id(value) in self.seen:
                return {KIND: "same", "as": self.seen[id(value)][0]}
            self.seen[id(value)] = path, value
        if type(value) is np.ndarray and _is_storable(value):
            return value
        if self._torch and isinstance(value, self._torch.Tensor):
            if value.requires_grad and value.is_leaf:
                self.networks[path] = value
                self.made.add(path)
            return self._tensor(value, path)
        if access := _access(value):
            return self._object(value, access, path, depth)
        return self._container(value, path, depth + 1)

    def _object(self, value: Any, access: Access, path: str, depth: int) -> State:
        self.made.add(path)
        if self._torch and isinstance(value, self._torch.nn.Module):
            self.networks[path] = value
        hint = self._hint
        if isinstance(value, Stateful):
            self._hint = " If training does not depend on it, call self.leave_out() with its name."
        tree, self._hint = self._visit(access[0](), path, depth), hint
        return {KIND: "object", "state": tree}

    def _container(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind is dict and len(value) < PACK_FROM and all(type(key) is str and key != KIND for key in value):
            return {key: self._visit(item, f"{path}.{key}", depth) for key, item in value.items()}
        if kind in (list, tuple) and len(value) < PACK_FROM:
            return kind(self._items(value, path, depth))
        node: State = {KIND: "sequence", "type": _type_name(kind)}
        if not node["type"]:
            self.made.add(path)
        if isinstance(value, dict) or _is_record(value):
            own = value if isinstance(value, dict) else vars(value)
            keys, items = list(own), list(own.values())
            node |= {KIND: "mapping", "keys": self._items(keys, f"{path} (a key)", depth)}
            node["items"] = self._items(items, path, depth, keys)
            if getattr(value, "default_factory", None):  # It can make its own items again.
                self.made -= {f"{path}.{key}" for key in keys}
            return node
        if isinstance(value, list | deque | set) or (isinstance(value, tuple | frozenset) and node["type"]):
            return node | {
                "items": self._items(list(value), path, depth),
                "maxlen": getattr(value, "maxlen", None),
            }
        what = f"an array of {value.dtype}" if kind is np.ndarray else f"a {kind.__name__}"
        raise Refused(f"{path} cannot be saved: it is {what}. {REMEDY}{self._hint}")

    def _items(self, items: Sequence[Any], path: str, depth: int, keys: Iterable[Any] | None = None) -> Any:
        if len(items) >= PACK_FROM and (packed := self._packed(items, path, depth)):
            return packed
        named = zip(range(len(items)) if keys is None else keys, items, strict=True)
        return [self._visit(item, f"{path}.{key}", depth) for key, item in named]

    def _packed(self, items: Sequence[Any], path: str, depth: int) -> State | None:
        first, kinds = items[0], set(map(type, items))
        if kinds in ({bool}, {float}) or (kinds == {int} and max(map(abs, items)) < 2**63):
            return {KIND: "numbers", "packed": np.array(items)}
        if len(kinds) > 1:
            return None
        if isinstance(first, tuple) and first and len(set(map(len, items))) == 1 and _type_name(type(first)):
            columns = [self._items(column, f"{path}.*", depth + 1) for column in zip(*items, strict=True)]
            return {KIND: "rows", "type": _type_name(type(first)), "packed": columns}
        is_array = isinstance(first, np.generic) or (type(first) is np.ndarray and first.ndim)
        is_tensor = self._torch and type(first) is self._torch.Tensor
        if not (is_tensor or (is_array and _is_storable(first))):
            return None
        if len({(item.shape, item.dtype, item.device) for item in items}) > 1:
            return None
        packed = self._tensor(self._torch.stack(items), path) if is_tensor else np.array(items)
        return {KIND: "stack", "packed": packed}

    def _tensor(self, tensor: Any, path: str) -> State:
        try:
            array = to_array(tensor)
        except (RuntimeError, TypeError) as error:
            raise Refused(f"{path} cannot be saved: {error}") from error
        if not _is_storable(array):
            raise Refused(f"{path} cannot be saved: it is a tensor of {tensor.dtype}.")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {KIND: "tensor", "array": array, "dtype": dtype, "device": tensor.device.type}


class _Restorer:
    def __init__(self, earlier: dict[str, Any], named: dict[str, Any]) -> None:
        """A tree may refer to a part of what was restored `earlier`."""
        self._by_path = dict(Capture(earlier).seen.values()) | named
        self._used = {id(value): value for value in self._by_path.values()}

    def restore_named(self, name: str, tree: Any) -> None:
        self._used.pop(id(live := self._by_path[name]), None)
        if self.restore(live, tree, name) is not live and not isinstance(live, tuple):
            raise Refused(
                f"{name} cannot be restored in place: its shape or type has changed. Keep it in a dict."
            )

    def restore(self, live: Any, tree: Any, path: str) -> Any:
        """Returns `live` if that could be changed to match, and else a new object."""
        kind = tree.get(KIND) if isinstance(tree, dict) else None
        if kind == "same":
            return self._by_path[tree["as"]]
        if type(tree) not in (dict, list, tuple, np.ndarray):
            return tree
        # Two names for one object at the start may have been two objects by the time of the checkpoint.
        live = None if id(live) in self._used and not isinstance(live, tuple) else live
        self._used[id(live)] = live
        if isinstance(tree, np.ndarray):
            restored = _array(live, tree)
        elif kind == "tensor":
            restored = _tensor(live, tree)
        elif kind == "object":
            if not (access := _access(live)):
                raise Refused(f"{path} cannot be restored: this process has not made it.")
            self._by_path[path] = restored = live
            access[1](self.restore(access[0](), tree["state"], path))
        elif kind is None and isinstance(tree, dict):
            restored = self._mapping(live, dict, list(tree), list(tree.values()), path)
        elif kind == "mapping":
            keys = self._items(tree["keys"], [], f"{path} (a key)")
            restored = self._mapping(live, _type_of(tree, live), keys, tree["items"], path)
        else:
            restored = self._sequence(live, tree, path)
        self._by_path.setdefault(path, restored)
        return restored

    def _mapping(self, live: Any, kind: type, keys: list[Any], trees: Any, path: str) -> Any:
        if type(live) is not kind:
            live = kind() if issubclass(kind, dict | SimpleNamespace) else object.__new__(kind)
        self._by_path.setdefault(path, live)
        own = live if isinstance(live, dict) else vars(live)
        can_make = getattr(own, "default_factory", None) and not isinstance(trees, dict)
        items = self._items(trees, [own[key] if can_make else own.get(key) for key in keys], path, keys)
        own.clear()
        for key, item in zip(keys, items, strict=True):
            own[key] = item
        return live

    def _sequence(self, live: Any, tree: Any, path: str) -> Any:
        is_node = isinstance(tree, dict)
        kind = _type_of(tree, live) if is_node else type(tree)
        before = list(live) if isinstance(live, list | tuple | deque) else []
        if issubclass(kind, tuple | frozenset):
            return getattr(kind, "_make", kind)(self._items(tree["items"] if is_node else tree, before, path))
        if type(live) is not kind or (kind is deque and live.maxlen != tree["maxlen"]):
            live = deque(maxlen=tree["maxlen"]) if kind is deque else kind()
        self._by_path.setdefault(path, live)
        items = self._items(tree["items"] if is_node else tree, before, path)
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(items)
        return live

    def _items(self, trees: Any, before: list[Any], path: str, keys: list[Any] | None = None) -> list[Any]:
        if not isinstance(trees, dict):
            return [
                self.restore(
                    before[at] if at < len(before) else None, tree, f"{path}.{keys[at] if keys else at}"
                )
                for at, tree in enumerate(trees)
            ]
        packed = trees["packed"]
        if trees[KIND] == "numbers":
            return packed.tolist()
        if trees[KIND] == "rows":
            rows = zip(*(self._items(column, [], f"{path}.*") for column in packed), strict=True)
            return list(map(getattr(_type_of(trees, None), "_make", tuple), rows))
        if isinstance(packed, dict):
            return [row.clone() for row in _tensor(None, packed)]
        return [row.copy() for row in packed]


def to_array(tensor: Any) -> np.ndarray:
    """NumPy has no bfloat16, and a float32 holds each one exactly."""
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy(force=True)


def _array(live: Any, saved: np.ndarray) -> np.ndarray:
    if type(live) is not np.ndarray or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return saved
    if live.flags.writeable:
        live[...] = saved
    return live if live.flags.writeable else saved


def _tensor(live: Any, node: State) -> Any:
    torch: Any = __import__("torch")
    saved = torch.from_numpy(node["array"]).to(getattr(torch, node["dtype"]))
    if torch.is_tensor(live) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
        live.detach().copy_(saved)
        return live
    return saved.to(node["device"] if torch.cuda.is_available() else "cpu", copy=True)


def _access(value: Any) -> Access | None:
    """How to get and to set the state of an object that has a way of its own."""
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type):
        return value.state_dict, value.load_state_dict
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState) or _type_path(type(value)) == "torch._C:Generator":
        return value.get_state, value.set_state
    return None


def _type_path(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _type_name(kind: type) -> str | None:
    """None if a restarted process could not make one from the name."""
    if kind in (list, tuple, deque, *CONTAINERS.values()):
        return kind.__name__
    return _type_path(kind) if _find_record_type(_type_path(kind)) is kind else None


def _type_of(node: State, live: Any) -> Any:
    known = CONTAINERS | {"list": list, "tuple": tuple, "deque": deque}
    return (known.get(node["type"]) or _find_record_type(node["type"])) if node["type"] else type(live)


def _find_record_type(name: str) -> type | None:
    """Only a named tuple or a dataclass, and only in a module that is already imported."""
    module, _, inner = name.partition(":")
    found: Any = reduce(lambda at, part: getattr(at, part, None), inner.split("."), sys.modules.get(module))
    is_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or hasattr(found, "_fields"))
    return found if is_record else None


def _is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return (is_dataclass and hasattr(value, "__dict__")) or isinstance(value, SimpleNamespace)


def _is_storable(array: Any) -> bool:
    return array.dtype.str in trees.DTYPES


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_change, value))
    return not isinstance(value, (*PLAIN, np.generic, frozenset))


def _is_code(value: Any) -> bool:
    """Or anything else that a new process makes just as it was."""
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return True
    is_torch_name = _type_path(type(value)) in ("torch:device", "torch:dtype")
    return is_torch_name or isinstance(value, Section | PurePath | np.dtype)
