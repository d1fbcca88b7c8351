"""Finds the program for each call of a compiled function, and traces one where none holds."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from harness.compiler import arguments, places
from harness.compiler.arguments import Arguments
from harness.compiler.programs import Traced
from harness.compiler.sources import NotCompiled
from harness.compiler.tracing import Trace
from harness.compiler.watch import Watch
from harness.kernels.program import Memory

MOST_TRACES = 24  # for arguments of the same shapes
MOST_SIGNATURES = 64
KEPT_WATCHES = 8  # for each set of objects among the arguments
KEPT_OWNERS = 256

Description = tuple[tuple[str, Hashable], ...]
Watched = tuple[Watch, list[Traced] | None]  # None says that its tensors are on another device.


class Calls:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._memory = Memory()
        self._names: set[str] = set()  # of the attributes that the function may read
        self._followed: set[str] = set()  # the paths of the numbers that were seen to change
        self._programs: dict[tuple[Hashable, Description], list[Traced]] = defaultdict(list)
        self._watches: dict[Hashable, list[Watched]] = {}
        self._traces: Counter[Hashable] = Counter()
        self._last_traced: dict[str, Hashable] = {}

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling() or torch._C._is_tracing():
            return _eagerly(function, args, kwargs)  # Another compiled function or an export is tracing it.
        given = Arguments(args, kwargs)
        with self._lock:
            watch, programs, values = self._find(function, given)
            if programs is None:
                return _eagerly(function, args, kwargs, _device(watch, given))
            cause = None
            for program in programs:
                cause = program.failed_guard(values)
                if not cause:
                    return program.run(watch, given, values)
            name = getattr(function, "__qualname__", type(function).__name__)
            self._count_trace(name, given, watch, cause)
            try:
                trace = Trace(name, watch, given, values, follows=True)
                program = trace.build(function, args, kwargs, self._memory)
            except (TypeError, ValueError, AttributeError, RuntimeError):
                if not values:
                    raise
                # Some code takes only real numbers. If that was not the cause, the error comes again.
                trace = Trace(name, watch, given, values, follows=False)
                program = trace.build(function, args, kwargs, self._memory)
            returned = program.run(watch, given, values)
            trace.check()
            programs.append(program)
            return returned

    def _find(
        self, function: Callable[..., Any], given: Arguments
    ) -> tuple[Watch, list[Traced] | None, list[Any]]:
        """Returns a watch on the present state, the programs for that, and the followed numbers' values."""
        key = given.signature, *map(id, given.objects)
        watches = self._watches.get(key, [])
        for place, (watch, programs) in enumerate(watches):
            values = watch.numbers()
            if values is not None:
                if place:
                    watches.insert(0, watches.pop(place))
                return watch, programs, values + given.numbers
        roots = {"the function": function}
        for place, each in enumerate(given.objects):
            roots[f"argument {place + 1}" if place or not _is_method_of(function, each) else "self"] = each
        search = places.search(roots, self._names)
        self._follow_what_has_changed(search)
        watch = Watch(search, self._followed)
        programs = None
        if _device(watch, given).type == "cpu":
            programs = self._programs[given.signature, search.describe(self._followed)]
        self._watches.pop(key, None)
        self._watches[key] = [(watch, programs), *watches[: KEPT_WATCHES - 1]]
        if len(self._watches) > KEPT_OWNERS:
            del self._watches[next(iter(self._watches))]
        return watch, programs, [place.value for place in watch.followed] + given.numbers

    def _follow_what_has_changed(self, search: places.Search) -> None:
        for place in search.places:
            if places.number_kind(place.value):
                described = places.describe_constant(place.value)
                if self._last_traced.get(place.path, described) != described:
                    self._followed.add(place.path)

    def _count_trace(self, name: str, given: Arguments, watch: Watch, cause: str | None) -> None:
        """Refuses a function that keeps needing new programs, and names what has changed this time."""
        description = dict(watch.search.describe(self._followed))
        if self._traces[given.signature] >= MOST_TRACES:
            changed = (path for path, each in description.items() if self._last_traced.get(path) != each)
            raise NotCompiled(
                f"{name} cannot be compiled: it was traced {MOST_TRACES} times, and "
                f"{cause or next(changed, 'its state')} has changed again. Work out what depends on that "
                "outside the function, and pass it in as a tensor."
            )
        if given.signature not in self._traces and len(self._traces) >= MOST_SIGNATURES:
            raise NotCompiled(
                f"{name} cannot be compiled: its arguments have had {MOST_SIGNATURES} different shapes, types "
                "or texts, and each needs a program. Pad them to one shape."
            )
        self._traces[given.signature] += 1
        self._last_traced = description


def _device(watch: Watch, given: Arguments) -> torch.device:
    """Returns the device of a tensor that is not on the CPU, or else the CPU."""
    for each in (*given.data, *(place.value for place in watch.search.tensors)):
        if isinstance(each, torch.Tensor) and not each.is_cpu:
            return each.device
    return torch.device("cpu")


def _eagerly(function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device | None = None) -> Any:
    def converted(leaf: Any) -> Any:
        return arguments.as_tensor(leaf).to(device) if type(leaf) is np.ndarray else leaf

    if any(type(each) is np.ndarray for each in Arguments(args, kwargs).data):
        args, kwargs = arguments.rebuilt((args, kwargs), converted, [])
    return function(*args, **kwargs)


def _is_method_of(function: Callable[..., Any], value: Any) -> bool:
    return hasattr(type(value), getattr(function, "__name__", ""))
