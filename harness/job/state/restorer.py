"""Puts stored trees back into a process's objects.

Whatever is mutable is restored in place, so every other reference to it stays good.
"""

import functools
from collections import defaultdict, deque
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from harness.errors import Refused
from harness.job.state import constants, kinds, modules, places
from harness.job.state.kinds import KIND
from harness.util.trees import State


class NotRestored(Refused):
    """This process has no such object, and cannot make one."""

    def __init__(self, path: str, cause: str = "it was made during training") -> None:
        super().__init__(f"{path} cannot be restored: {cause}.")


class Restorer:
    def __init__(self, by_path: dict[str, Any], digests: dict[str, int] | None = None) -> None:
        """Takes the objects that a tree may refer to, by path.

        Each of those is changed only under its own path.
        """
        self.by_path = by_path
        self.lost: list[str] = []  # a sentence for each piece of code or constant that stays as it was
        self._digests = digests or {}
        self._used = {id(value): value for value in by_path.values()}
        self._restored_paths: set[str] = set()

    def restore_named(self, name: str, tree: Any) -> None:
        live = self.by_path[name]
        if self.restore(live, tree, name) is not live and not isinstance(live, tuple):
            raise Refused(
                f"{name} cannot be restored in place: its shape or type has changed. Keep it in a dict."
            )

    def restore(self, live: Any, tree: Any, path: str) -> Any:
        """Returns `live` if that could be changed to match, and else a new object."""
        if type(tree) not in (dict, list, tuple, np.ndarray):
            return tree
        kind = tree.get(KIND) if isinstance(tree, dict) else None
        if kind == "same":
            if tree["as"] not in self.by_path:
                raise NotRestored(path, f"it is {tree['as']}, which this process has not made")
            return self.by_path[tree["as"]]
        if kind in ("skipped", "constant", "code", "method", "compared"):
            return self._unchangeable(live, tree, path)
        live = self._free(live, path)
        restored = self._changeable(live, tree, kind, path)
        self._note(path, restored)
        return restored

    def _free(self, live: Any, path: str) -> Any:
        """Returns `live`, or None if another path has restored that object already.

        Two names for one object at the start may have been two objects by the time of the checkpoint.
        """
        is_at_home = self.by_path.get(path) is live and path not in self._restored_paths
        if id(live) in self._used and not is_at_home and not isinstance(live, tuple):
            return None
        self._used[id(live)] = live
        return live

    def _note(self, path: str, value: Any) -> None:
        """Notes the first value of a path.

        An object's `state_dict` has the object's own path, and must not take its place.
        """
        if path not in self._restored_paths:
            self._restored_paths.add(path)
            self.by_path[path] = value

    def _changeable(self, live: Any, tree: Any, kind: str | None, path: str) -> Any:
        if isinstance(tree, np.ndarray):
            return _array(live, tree)
        if kind == "tensor":
            return _tensor(live, tree)
        if kind == "object":
            return self._object(live, tree, path)
        if kind == "network":
            if live is None:
                raise NotRestored(path)
            return live
        if kind == "instance":
            return self._instance(live, tree, path)
        if kind == "partial":
            return self._partial(live, tree, path)
        if kind is None and isinstance(tree, dict):
            return self._mapping(live, dict, list(tree), list(tree.values()), path)
        if kind == "mapping":
            keys = self._items(tree["keys"], [], f"{path} (a key)")
            return self._mapping(live, _type_of(tree, live, path), keys, tree["items"], path)
        return self._sequence(live, tree, path)

    def _unchangeable(self, live: Any, tree: State, path: str) -> Any:
        kind = tree[KIND]
        if kind == "skipped":
            return live
        if kind == "compared":
            found = live if self._digests.get(path) == tree["digest"] else None
        elif kind == "constant":
            found = constants.restore(live, tree["type"], tree["text"])
        elif kind == "code":
            found = _code(live, tree["name"])
        else:
            found = self._method(live, tree, path)
        if found is None:
            what = tree.get("what") or tree.get("name") or tree["type"]
            self.lost.append(f"{path} cannot be restored: training changed it, and it is a {what}.")
            return live
        self._note(path, found)
        return found

    def _method(self, live: Any, tree: State, path: str) -> Any:
        own = getattr(live, "__self__", None)
        owner = self.restore(own, tree["of"], f"{path}.__self__")
        if owner is own and getattr(live, "__name__", None) == tree["name"]:
            return live
        if tree["name"].startswith("__") or isinstance(owner, ModuleType):
            return None
        return getattr(owner, tree["name"], None)

    def _object(self, live: Any, tree: State, path: str) -> Any:
        if "type" in tree and kinds.name_of(type(live)) != tree["type"]:
            live = kinds.new_generator(tree["type"], tree["state"])
        access = kinds.own_access(live) or kinds.generator_access(live)
        if not access:
            raise NotRestored(path, "this process has not made it")
        self._note(path, live)
        if modules.is_module(live):
            modules.load(live, self.restore(modules.state_of(live), tree["state"], path))
        else:
            access.set(self.restore(access.get(), tree["state"], path))
        return live

    def _instance(self, live: Any, tree: State, path: str) -> Any:
        if kinds.name_of(type(live)) != tree["type"]:
            kind = kinds.find_plain_class(tree["type"])
            if not kind:
                raise NotRestored(path)
            live = object.__new__(kind)
        self._note(path, live)
        if "state" not in tree:  # Its attributes are slots of their own.
            return live
        place = places.Attributes(live)
        before = place.items()
        for name in before.keys() - tree["state"].keys():
            place.delete(name)
        for name, stored in tree["state"].items():
            place.set(name, self.restore(before.get(name), stored, f"{path}.{name}"))
        return live

    def _partial(self, live: Any, tree: State, path: str) -> Any:
        before = [live.func, live.args, live.keywords] if isinstance(live, functools.partial) else []
        function, arguments, keywords = self._items(tree["items"], before, path)
        if function is None:
            raise NotRestored(path)
        return functools.partial(function, *arguments, **keywords)

    def _mapping(self, live: Any, kind: type, keys: list[Any], trees: Any, path: str) -> Any:
        if type(live) is not kind:
            live = kind() if issubclass(kind, dict | SimpleNamespace) else object.__new__(kind)
        self._note(path, live)
        own = live if isinstance(live, dict) else vars(live)
        can_make = isinstance(own, defaultdict) and own.default_factory
        if can_make and not isinstance(trees, dict):
            before = [own[key] for key in keys]
        else:
            before = [own.get(key) for key in keys]
        items = self._items(trees, before, path, keys)
        own.clear()
        for key, item in zip(keys, items, strict=True):
            own[key] = item
        return live

    def _sequence(self, live: Any, tree: Any, path: str) -> Any:
        is_node = isinstance(tree, dict)
        kind = _type_of(tree, live, path) if is_node else type(tree)
        stored = tree["items"] if is_node else tree
        before = list(live) if isinstance(live, list | tuple | deque) else []
        if issubclass(kind, tuple | frozenset):
            return getattr(kind, "_make", kind)(self._items(stored, before, path))
        if type(live) is not kind or (kind is deque and live.maxlen != tree["maxlen"]):
            live = deque(maxlen=tree["maxlen"]) if kind is deque else kind()
        self._note(path, live)
        items = self._items(stored, before, path)
        live.clear()
        if isinstance(live, set):
            live.update(items)
        else:
            live.extend(items)
        return live

    def _items(self, trees: Any, before: list[Any], path: str, keys: list[Any] | None = None) -> list[Any]:
        if not isinstance(trees, dict):
            items = []
            for at, tree in enumerate(trees):
                live = before[at] if at < len(before) else None
                items.append(self.restore(live, tree, f"{path}.{keys[at] if keys else at}"))
            return items
        packed = trees["packed"]
        if trees[KIND] == "numbers":
            return packed.tolist()
        if trees[KIND] == "rows":
            rows = zip(*(self._items(column, [], f"{path}.*") for column in packed), strict=True)
            kind = _type_of(trees, None, path)
            return list(map(getattr(kind, "_make", kind), rows))
        if isinstance(packed, dict):
            return [row.clone() for row in _tensor(None, packed)]
        return [row.copy() for row in packed]


def _code(live: Any, name: str) -> Any:
    """Returns the code of this name, or None.

    Only the user's own code is found by its name, so that a stored file can call nothing else.
    """
    if kinds.is_code(live) and kinds.name_of(live) == name:
        return live
    found = kinds.find(name)
    return found if isinstance(found, type | FunctionType) and kinds.is_users(found) else None


def _array(live: Any, saved: np.ndarray) -> np.ndarray:
    if type(live) is not np.ndarray or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return saved
    if not live.flags.writeable:
        return saved
    live[...] = saved
    return live


def _tensor(live: Any, node: State) -> Any:
    torch: Any = __import__("torch")
    saved = torch.from_numpy(node["array"]).to(getattr(torch, node["dtype"]))
    fits = torch.is_tensor(live) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if fits and not _is_expanded(live):
        live.detach().copy_(saved)
    else:
        live = saved.to(node["device"] if torch.cuda.is_available() else "cpu", copy=True)
    if "requires_grad" in node and live.is_leaf:
        live.requires_grad_(node["requires_grad"])
    return live


def _is_expanded(tensor: Any) -> bool:
    """Says whether several entries share their memory, so that it cannot be written."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _type_of(node: State, live: Any, path: str) -> Any:
    kind = kinds.find_container(node["type"]) if node["type"] else type(live)
    if kind in (None, type(None)):
        raise NotRestored(path)
    return kind
