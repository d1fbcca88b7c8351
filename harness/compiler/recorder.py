"""Gets each operation that torch dispatches, in the forward and the backward pass alike.

This is what a trace for the CPU's kernels and one for a GPU have in common.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from harness.compiler import draws, sources
from harness.compiler.primitives import Primitives
from harness.compiler.sources import NotCompiled
from harness.compiler.steps import Buffer, Unsupported, View
from harness.errors import Refused

TYPE_NAMES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
TYPES = {getattr(torch, name): np.dtype(name) for name in TYPE_NAMES}
UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size")
SHAPED_BY_VALUES = ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount")
TOO_LARGE = "An integer in a compiled function has reached 2**53, or comes from a NaN or a division by zero."
REWRITE = "Write it with other operations, or do it outside the compiled function."
BRANCH = "Python would go on with this call's value for good. Use torch.where, or return the tensor."

Fault = tuple[type[Exception], str]


@dataclass(eq=False)
class Storage:
    """A storage of torch's, and the buffer that has its present values."""

    buffer: Buffer
    reference: StorageWeakRef  # It keeps another storage from getting the same number.
    is_written: bool = False


class Recorder(TorchDispatchMode, Primitives):
    """A subclass runs each operation that computes something, and adds its steps."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device  # on which the program will run
        self.steps: list[Any] = []
        self.faults: list[Fault] = [(Refused, ""), (Refused, TOO_LARGE)]
        self.keys: dict[torch.Generator, Any] = {}  # for each generator that is drawn on, where its key goes
        self.refusal: NotCompiled | None = None  # in case the function catches it
        self.is_paused = False
        self._generator_states: dict[torch.Generator, Tensor] = {}
        self._storages: dict[int, Storage] = {}
        self._open: list[Any] = []  # the operation at hand, after those that were decomposed into it

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps torch from importing its own compiler for this mode, which takes seconds."""
        return False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused = self.is_paused
        profile = sys.getprofile()
        self.is_paused = True
        sys.setprofile(None)
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        finally:
            self.is_paused = was_paused
            sys.setprofile(profile)

    def refuse(self, what: str, remedy: str) -> NotCompiled:
        self.refusal = self.refusal or sources.refusal(what, remedy)
        return self.refusal

    def adopt(self, tensor: Tensor, *, is_state: bool = False) -> Buffer:
        """Returns the buffer of a tensor that no step makes: state, or what Python and a program exchange."""
        known = self.storage(tensor)
        if known:
            return known.buffer
        buffer = self._new_buffer(tensor)
        buffer.is_state = is_state
        self._note_adopted(tensor, buffer)
        return buffer

    def is_within_reach(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and (tensor.is_cpu or tensor.device == self.device)

    def storage(self, tensor: Tensor) -> Storage | None:
        return self._storages.get(tensor.untyped_storage()._cdata)

    def view(self, tensor: Tensor) -> View:
        if not self.is_within_reach(tensor):
            raise Unsupported("on a sparse tensor or on another device")
        if tensor.dtype not in TYPES:
            raise Unsupported(f"in {tensor.dtype}")
        storage = self.storage(tensor)
        if not storage:
            raise Unsupported("on a tensor that no argument, attribute, closure or global leads to")
        if storage.buffer.dtype != TYPES[tensor.dtype]:
            raise Unsupported("on memory that is read as another type")
        axes = tuple(zip(tensor.shape, tensor.stride(), strict=True))
        return View(storage.buffer, int(tensor.storage_offset()), axes)

    def undo(self) -> None:
        """Puts back what the trace has changed in the state's tensors and generators."""
        for generator, state in self._generator_states.items():
            generator.set_state(state)

    @contextmanager
    def torch_settings(self) -> Iterator[None]:
        """Has torch write a recurrent layer with products, and not call a library for the whole of it."""
        was_enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            yield
        finally:
            torch._C._set_mkldnn_enabled(was_enabled)

    def add_copy(self, out: View, source: View) -> None:
        """Adds a step that copies, and does not run it."""
        raise NotImplementedError

    def finished_steps(self, renames: Mapping[Buffer, Buffer], kept: Collection[Buffer]) -> list[Any]:
        """Returns steps that leave the same in the state and in `kept`. A renamed buffer ends in another."""
        raise NotImplementedError

    def buffers_in(self, steps: Iterable[Any]) -> set[Buffer]:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)
        self._open.append(func)
        try:
            with torch._C.DisableTorchFunction():
                return self._dispatch(func, args, kwargs or {})
        except Unsupported as error:
            if len(self._open) > 1:
                raise
            raise self.refuse(f"{func.overloadpacket.__name__} {error}".strip(), REWRITE) from None
        finally:
            self._open.pop()
            sys.setprofile(profile)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func.namespace == "prims":
            if func in self._open[:-1]:  # Torch has no smaller operations for it.
                raise Unsupported
            with self:
                return func.prim_impl(*args, **kwargs)
        if func.namespace != "aten":
            raise Unsupported
        if name in ("_local_scalar_dense", "equal", "allclose"):
            raise self.refuse("Reading a tensor's value in Python", BRANCH)
        if name in SHAPED_BY_VALUES:
            raise Unsupported("(whose shape depends on the values)")
        if name == "lift_fresh":
            return args[0] if self.storage(args[0]) else self._constant(args[0])
        if name in draws.RULES:
            return self._draw(func, args, kwargs)
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in UNMARKED_VIEWS:
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            if name in ("resize_", "resize_as_", "set_") or self.view(args[0]).buffer.is_state:
                raise Unsupported
            return func(*args, **kwargs)
        return self._operate(func, name, args, kwargs)

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            return draws.draw(self, func, args, kwargs)

    def _operate(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _constant(self, tensor: Tensor) -> Tensor:
        """Records a tensor that was made from Python's numbers or from an array."""
        raise NotImplementedError

    def _note_adopted(self, tensor: Tensor, buffer: Buffer) -> None:
        raise NotImplementedError

    def _add_fault(self, error: type[Exception], message: str) -> int:
        """Returns the number by which a program names this error, with the user's present line."""
        self.faults.append((error, f"{message}, at {sources.users_line()}."))
        return len(self.faults) - 1

    def _known_generator(self, generator: torch.Generator | None) -> torch.Generator:
        """Returns the one object that stands for a generator in this trace, whose state `undo` puts back."""
        given = generator or torch.default_generator
        known = next((each for each in self._generator_states if is_same_generator(each, given)), given)
        if known not in self._generator_states:
            with self.paused():
                self._generator_states[known] = known.get_state()
        return known

    def _new_buffer(self, tensor: Tensor, kind: type[Buffer] = Buffer) -> Buffer:
        if tensor.dtype not in TYPES:
            raise Unsupported(f"in {tensor.dtype}")
        if not self.is_within_reach(tensor):
            raise Unsupported("with a sparse result, or one on another device")
        storage = tensor.untyped_storage()
        buffer = kind(storage.nbytes() // tensor.itemsize, TYPES[tensor.dtype])
        self._storages[storage._cdata] = Storage(buffer, StorageWeakRef(storage))
        return buffer


def is_same_generator(a: Any, b: Any) -> bool:
    """Says whether two are one generator, which some versions of torch pass on as another Python object."""
    return isinstance(a, torch.Generator) and a._cdata == b._cdata  # type: ignore[attr-defined]


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += tensors_in(each)
    return found


@cache
def _is_composite(func: Any) -> bool:
    """Says whether torch itself writes this operation with others, and has no kernel for it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(func.name(), "CompositeImplicitAutograd") and not has_kernel(func.name(), "CPU")
