"""Finds the program for each call of a compiled function, and traces one where none holds."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.compiler import arguments, places, sources, stored
from harness.compiler.arguments import Arguments
from harness.compiler.gpu_programs import GpuProgram
from harness.compiler.gpu_recorder import GpuRecorder
from harness.compiler.history import History
from harness.compiler.kernel_programs import KernelProgram
from harness.compiler.kernel_recorder import KernelRecorder
from harness.compiler.programs import Blueprint, Program
from harness.compiler.recorder import Recorder, tensors_in
from harness.compiler.scratch import Scratch
from harness.compiler.sources import Code, NotCompiled
from harness.compiler.tracing import Trace
from harness.compiler.watch import Watch

MOST_TRACES = 24  # for arguments of the same shapes
MOST_TRACES_WITH_HISTORY = 256  # for what a history does not see
MOST_SIGNATURES = 64
KEPT_WATCHES = 8  # for each set of objects among the arguments
KEPT_OWNERS = 256

Description = tuple[tuple[str, Hashable], ...]
Watched = tuple[Watch, list[Program]]


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: Arguments
    gpu: torch.device | None = None  # where its program runs, if not in the CPU's kernels

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    def roots(self) -> dict[str, Any]:
        """Returns the objects from which its state is reached, by the names that messages give them."""
        roots = {"the function": self.function}
        for place, each in enumerate(self.given.objects):
            is_self = not place and hasattr(type(each), getattr(self.function, "__name__", ""))
            roots["self" if is_self else f"argument {place + 1}"] = each
        for place, each in enumerate(dict.fromkeys(self.given.classes)):
            if not sources.is_library(each.__module__):
                roots[f"class {place + 1} of its arguments"] = each
        return roots

    def values(self, watch: Watch) -> list[Any]:
        """Returns the followed numbers, for a watch that was just made."""
        return [place.value for place in watch.followed] + self.given.numbers

    def new_recorder(self) -> Recorder:
        return GpuRecorder(self.gpu) if self.gpu else KernelRecorder()


class Calls:
    """An owner who can also call the function eagerly gives a `history`, and sees there when to do so.

    Any error of a trace then becomes a refusal. A refused call has changed nothing.
    """

    def __init__(self, history: History | None = None) -> None:
        self._history = history
        self._lock = threading.RLock()
        self._memory = Scratch()
        self._run: Code = {}  # the user's code that the traces have run
        self._followed: set[str] = set()  # the paths of the numbers that were seen to change
        self._programs: dict[tuple[Hashable, Description], list[Program]] = defaultdict(list)
        self._stored = stored.Programs()
        self._watches: dict[Hashable, list[Watched]] = {}
        self._traces: Counter[Hashable] = Counter()
        self._last_traced: dict[str, Hashable] = {}
        self._elsewhere: dict[Hashable, torch.Tensor] = {}  # for some calls, a tensor on an unknown device

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Another compiled function or an export may be tracing this one.
        if torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling() or torch._C._is_tracing():
            return _eagerly(function, args, kwargs, None)
        given = Arguments(args, kwargs)
        elsewhere = self._elsewhere.get(given.key) if self._elsewhere else None
        if elsewhere is not None and _is_elsewhere(elsewhere):
            return _eagerly(function, args, kwargs, elsewhere.device)
        with self._lock:
            watches = self._watches.get(given.key, [])
            for place, (watch, programs) in enumerate(watches):
                values = watch.numbers()
                if values is None:
                    continue
                values += given.numbers
                for program in programs:
                    if not program.blueprint.failed_guard(values):
                        if place:
                            watches.insert(0, watches.pop(place))
                        return program.run(watch, given, values)
            return self._call_in_new_state(Call(function, args, kwargs, given))

    def _call_in_new_state(self, call: Call) -> Any:
        watch, programs = self._watch(call)
        values = call.values(watch)
        cause = None
        for program in programs:
            cause = program.blueprint.failed_guard(values)
            if not cause:
                self._keep(call, watch, programs)
                return program.run(watch, call.given, values)

        wide = self._wide_watch(call)
        tensors = tensors_in([*call.given.data, *(place.value for place in wide.search.tensors)])
        for each in filter(_is_elsewhere, tensors):
            _remember(self._elsewhere, call.given.key, each)
            return _eagerly(call.function, call.args, call.kwargs, each.device)
        call.gpu = _gpu_of(tensors)
        loaded = None if call.gpu else self._load(call, wide.search)
        if loaded:
            watch, program = loaded
            return program.run(watch, call.given, call.values(watch))
        self._count_trace(call, watch, cause)
        return self._trace_and_run(call, wide)

    def _load(self, call: Call, wide: places.Search) -> tuple[Watch, Program] | None:
        """Returns a program that an earlier process has stored for this very state, or None."""
        for found in self._stored.matching(call.function, call.given.signature, call.roots(), wide):
            if self._history and found.search.followed_places(self._history.changed - found.followed):
                continue  # It takes a number for a constant that has since changed.
            watch = Watch(found.search, found.followed)
            values = call.values(watch)
            programs = self._programs[call.given.signature, found.description]
            program = next((each for each in programs if not each.blueprint.failed_guard(values)), None)
            if not program:
                blueprint = found.blueprint()
                if not blueprint or blueprint.failed_guard(values):
                    continue
                program = KernelProgram(blueprint, found.search, self._memory)
                programs.append(program)
            self._run.update(found.run)
            self._followed.update(found.followed)
            self._last_traced = dict(found.description)
            self._keep(call, watch, programs)
            self._note(call, watch, program.blueprint)
            return watch, program
        return None

    def _trace_and_run(self, call: Call, wide: Watch) -> Any:
        self._memory.release()
        was_open = places.is_open(self._run)
        try:
            trace, blueprint = self._trace(call, wide)
        except NotCompiled:
            if places.is_open(self._run) == was_open:
                raise
            wide = self._wide_watch(call)  # It may have lacked an attribute whose name the code works out.
            trace, blueprint = self._trace(call, wide)
        watch, programs = self._watch(call)
        description = watch.search.describe(self._followed)
        if description != wide.search.describe(self._followed):
            trace, blueprint = self._trace(call, watch)
        self._last_traced = dict(description)
        self._note(call, watch, blueprint)
        program: Program
        if call.gpu:
            draft = None
            program = GpuProgram(blueprint, call.gpu, call.given)
        else:
            draft = self._stored.draft(
                call.function, call.given.signature, call.roots(), self._run, self._followed, blueprint
            )
            program = KernelProgram(blueprint, watch.search, self._memory)
        with trace.checking(program):
            returned = program.run(watch, call.given, call.values(watch))
        programs.append(program)
        self._keep(call, watch, programs)
        if draft:
            draft.write()
        return returned

    def _note(self, call: Call, watch: Watch, blueprint: Blueprint) -> None:
        if self._history:
            self._history.note_program(call.given.signature, watch.search, blueprint)

    def _trace(self, call: Call, watch: Watch) -> tuple[Trace, Blueprint]:
        try:
            return self._trace_with_numbers(call, watch)
        except Exception as error:
            if not self._history or isinstance(error, NotCompiled | MemoryError):
                raise
            raise NotCompiled(f"{call.name} cannot be compiled: its trace has raised {error!r}.") from error

    def _trace_with_numbers(self, call: Call, watch: Watch) -> tuple[Trace, Blueprint]:
        values = call.values(watch)
        building = call.function, call.args, call.kwargs, self._run
        try:
            trace = Trace(call.name, call.new_recorder(), watch, call.given, values, follows=True)
            return trace, trace.build(*building)
        except (TypeError, ValueError, AttributeError, RuntimeError):
            if not values:
                raise
        # Some code takes only real numbers. If that was not the cause, the error comes again.
        trace = Trace(call.name, call.new_recorder(), watch, call.given, values, follows=False)
        return trace, trace.build(*building)

    def _watch(self, call: Call) -> Watched:
        """Returns a new watch on the present state, and the programs that were traced in such a state."""
        search = places.search(call.roots(), self._run)
        self._follow_what_has_changed(search)
        description = search.describe(self._followed)
        return Watch(search, self._followed), self._programs[call.given.signature, description]

    def _wide_watch(self, call: Call) -> Watch:
        search = places.search(call.roots(), self._run, is_wide=True)
        if self._history:
            self._history.note_numbers(search)
            self._followed |= self._history.changed
        return Watch(search, self._followed)

    def _keep(self, call: Call, watch: Watch, programs: list[Program]) -> None:
        older = self._watches.get(call.given.key, [])[: KEPT_WATCHES - 1]
        _remember(self._watches, call.given.key, [(watch, programs), *older])

    def _follow_what_has_changed(self, search: places.Search) -> None:
        for place in search.places:
            if places.number_kind(place.value):
                described = places.describe_constant(place.value)
                if self._last_traced.get(place.path, described) != described:
                    self._followed.add(place.path)

    def _count_trace(self, call: Call, watch: Watch, cause: str | None) -> None:
        """Refuses a function that keeps needing new programs, and names what has changed this time."""
        name = call.name
        given = call.given
        description = dict(watch.search.describe(self._followed))
        most = MOST_TRACES_WITH_HISTORY if self._history else MOST_TRACES
        if self._traces[given.signature] >= most:
            changed = (path for path, each in description.items() if self._last_traced.get(path) != each)
            raise NotCompiled(
                f"{name} cannot be compiled: it was traced {most} times, and "
                f"{cause or next(changed, 'its state')} has changed again. Work out what depends on that "
                "outside the function, and pass it in as a tensor."
            )
        if given.signature not in self._traces and len(self._traces) >= MOST_SIGNATURES:
            raise NotCompiled(
                f"{name} cannot be compiled: its arguments have had {MOST_SIGNATURES} different shapes, "
                "types or texts, and each needs a program. Pad them to one shape."
            )
        self._traces[given.signature] += 1


def _is_elsewhere(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is on a device for which there are no programs."""
    return not (tensor.is_cpu or tensor.is_cuda)


def _gpu_of(tensors: list[torch.Tensor]) -> torch.device | None:
    return next((each.device for each in tensors if each.is_cuda), None)


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    """Stores a value, and drops the oldest one if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > KEPT_OWNERS:
        del table[next(iter(table))]


def _eagerly(function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device | None) -> Any:
    def converted(leaf: Any) -> Any:
        return arguments.as_tensor(leaf).to(device) if type(leaf) is np.ndarray else leaf

    if any(type(each) is np.ndarray for each in Arguments(args, kwargs).data):
        args, kwargs = arguments.rebuilt((args, kwargs), converted, [])
    return function(*args, **kwargs)
