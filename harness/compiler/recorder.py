"""Records the steps of each operation that torch dispatches, in the forward and the backward pass alike.

Each operation is run twice, by torch and by its steps, and the two results must agree. The function then goes
on with ours. So a whole program must give the very bits that its trace gave, and no rounding builds up
between the two, to be taken for a fault.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from harness.compiler import (
    agreement,
    convolutions,
    decompositions,
    draws,
    gammas,
    indexing,
    lowering,
    sources,
    triangles,
)
from harness.compiler.assembly import Assembled, Bytes, own_memory
from harness.compiler.primitives import Primitives
from harness.compiler.sources import NotCompiled
from harness.compiler.steps import Buffer, Step, Unsupported, View, temporary
from harness.errors import Refused

TYPE_NAMES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
TYPES = {getattr(torch, name): np.dtype(name) for name in TYPE_NAMES}
DECOMPOSITIONS = decompositions.RULES | indexing.RULES | convolutions.RULES | gammas.RULES | triangles.RULES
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
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.faults: list[Fault] = [(Refused, ""), (Refused, TOO_LARGE)]
        self.adopted: list[Buffer] = []
        self.keys: dict[torch.Generator, Tensor] = {}  # for each generator that is drawn on
        self.generator_states: dict[torch.Generator, Tensor] = {}
        self.overwritten: list[tuple[np.ndarray, np.ndarray]] = []  # the bytes of each state, and a copy
        self.refusal: NotCompiled | None = None  # in case the function catches it
        self.is_paused = False
        self._storages: dict[int, Storage] = {}
        self._bytes: Bytes = {}  # of the buffers of the operation at hand
        self._open: list[Any] = []  # the operation at hand, after those that were decomposed into it
        self._draws = 0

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
        """Returns the buffer of a tensor that outlasts the trace, whose memory the program then uses."""
        known = self.storage(tensor)
        if known:
            return known.buffer
        buffer = self._new_buffer(tensor)
        buffer.is_state = is_state
        buffer.memory = bytes_of(tensor)
        self.adopted.append(buffer)
        return buffer

    def storage(self, tensor: Tensor) -> Storage | None:
        return self._storages.get(tensor.untyped_storage()._cdata)

    def view(self, tensor: Tensor) -> View:
        if tensor.layout != torch.strided or not tensor.is_cpu:
            raise Unsupported("on a sparse tensor or on another device")
        if tensor.dtype not in TYPES:
            raise Unsupported(f"in {tensor.dtype}")
        storage = self.storage(tensor)
        if not storage:
            raise Unsupported("on a tensor that no argument, attribute, closure or global leads to")
        if storage.buffer.dtype != TYPES[tensor.dtype]:
            raise Unsupported("on memory that is read as another type")
        self._bytes[storage.buffer] = bytes_of(tensor)
        axes = tuple(zip(tensor.shape, tensor.stride(), strict=True))
        return View(storage.buffer, int(tensor.storage_offset()), axes)

    # These are the primitives that torch has no operation for.

    def require(self, holds: Tensor, error: type[Exception], message: str) -> None:
        self.faults.append((error, f"{message}, at {sources.users_line()}."))
        self._run(lowering.require(self.view(holds), len(self.faults) - 1))

    def uniform(self, shape: Any, dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
        generator = generator or torch.default_generator
        generator = next((each for each in self.keys if is_same_generator(each, generator)), generator)
        with self.paused():
            if generator not in self.keys:
                self.generator_states[generator] = generator.get_state()
                self.keys[generator] = torch.empty((), dtype=torch.int64).random_(generator=generator)
                self.adopt(self.keys[generator])
            drawn = torch.empty(shape, dtype=dtype)
        self._draws += 1
        self._new_buffer(drawn)
        self._run(lowering.draw(self.view(drawn), self.view(self.keys[generator]), self._draws))
        return drawn

    def lowered(self, name: str, in_torch: Callable[[], Tensor], *arguments: Any) -> Tensor:
        with self.paused():
            result = in_torch()
        return self._replace(
            name, result, tensors_in(arguments), lambda out: self._lower(name, out, arguments, {})
        )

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
        if name == "_linalg_check_errors":  # Our factorization has stopped at any already.
            return None
        if name == "lift_fresh":
            return self._constant(args[0])
        if name in draws.RULES:
            with self:
                return draws.draw(self, func, args, kwargs)
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in UNMARKED_VIEWS:
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            if name in ("resize_", "resize_as_", "set_") or self.view(args[0]).buffer.is_state:
                raise Unsupported
            return func(*args, **kwargs)
        if name == "copy_":
            return self._copy(args[0], args[1])
        if (func._schema.is_mutable and name not in DECOMPOSITIONS) or name.startswith("_foreach_"):
            with self:
                return decompositions.without_mutation(func, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and name not in DECOMPOSITIONS:
            raise Unsupported
        return self._compute(func, name, args, kwargs)

    def _compute(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        for each in inputs:
            self.view(each)
        if name in decompositions.WRITE_THEIR_ARGUMENTS:
            expected = func(*[each.clone() if isinstance(each, Tensor) else each for each in args], **kwargs)
        else:
            expected = func(*args, **kwargs)
        found = NotImplemented
        with self:
            if name in DECOMPOSITIONS:
                found = DECOMPOSITIONS[name](self, *args, **kwargs)
            elif name not in lowering.FORMULAS and name not in lowering.RULES:
                found = decompositions.torchs_own(func)(*args, **kwargs)
                if found is NotImplemented:
                    raise Unsupported
        if found is NotImplemented:
            return self._replace(name, expected, inputs, lambda out: self._lower(name, out, args, kwargs))
        if isinstance(expected, Tensor):
            return self._like(name, found, expected, inputs)
        return type(expected)(self._like(name, *pair, inputs) for pair in zip(found, expected, strict=True))

    def _lower(self, name: str, out: View, args: Any, kwargs: dict[str, Any]) -> list[Step]:
        if name in lowering.RULES:
            return lowering.RULES[name](out, *map(self._viewed, args), **kwargs)
        dtype = TYPES[torch.result_type(*args)] if name in lowering.COMPARISONS else out.buffer.dtype
        operands = list(map(self._viewed, args))
        return lowering.formula(name, out, dtype, operands, kwargs)

    def _viewed(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self._viewed, argument))
        return self.view(argument) if isinstance(argument, Tensor) else argument

    def _replace(
        self, name: str, result: Tensor, inputs: list[Tensor], lower: Callable[[View], list[Step]]
    ) -> Tensor:
        """Puts what the steps give in the place of torch's result, once the two are seen to agree."""
        self._new_buffer(result)
        out = self.view(result)
        if not out.count:
            return result
        with self.paused():
            expected = result.numpy(force=True).copy()
            self._run(lower(out))
            if "empty" not in name:
                self._hold(name, result, expected, inputs)
        return result

    def _like(self, name: str, found: Tensor | None, expected: Tensor | None, inputs: list[Tensor]) -> Any:
        """Returns a decomposition's result as a tensor of its own, laid out as torch's."""
        if found is None or expected is None:
            return (
                None
                if expected is None
                else self._replace("empty", expected, [], lambda out: lowering.copy(out, 0))
            )
        if found.shape != expected.shape:
            raise Unsupported("with these arguments")
        is_alias = any(self.storage(each) is self.storage(found) for each in inputs)
        is_same_type = found.dtype == expected.dtype
        if is_alias or not is_same_type or _strides(found) != _strides(expected):
            source = self.view(found)
            found = torch.empty_strided(expected.shape, expected.stride(), dtype=expected.dtype)
            self._replace("empty", found, [], lambda out: lowering.copy(out, source))
        if found.is_floating_point() or name not in indexing.BREAK_TIES_FREELY:
            self._hold(name, found, expected.numpy(force=True), inputs)
        return found

    def _hold(self, name: str, found: Tensor, expected: np.ndarray, inputs: list[Tensor]) -> None:
        difference = agreement.difference(found.numpy(force=True), expected, inputs)
        if difference:
            raise self.refuse(f"{name}, for which the kernels give {difference},", agreement.BUG)

    def _copy(self, target: Tensor, source: Tensor | float) -> Tensor:
        values = self._viewed(source)
        out = self.view(target)
        storage = self.storage(target)
        assert storage
        if storage.buffer.is_state and not storage.is_written:
            self.overwritten.append((bytes_of(target), bytes_of(target).copy()))
        storage.is_written = True
        expected = torch.empty_like(target).copy_(source) if isinstance(source, Tensor) else None
        if any(size > 1 and not stride for size, stride in out.axes):
            raise Unsupported("into a tensor whose entries share memory")
        if isinstance(values, View) and values.buffer is out.buffer and out.count:
            if values == out:
                return target
            apart = temporary(values.shape, values.buffer.dtype)
            steps = lowering.copy(apart, values)
            values = apart
        else:
            steps = []
        # A buffer that is written only once can be fused away, so new values get a new one.
        if out.permuted(out.memory_order()).is_whole and not storage.buffer.is_state:
            storage.buffer = Buffer(out.buffer.count, out.buffer.dtype)
            out = self.view(target)
        if out.count:
            self._run(steps + lowering.copy(out, values))
        if expected is not None:
            self._hold("copy_", target, expected.numpy(force=True), [])
        return target

    def _constant(self, tensor: Tensor) -> Tensor:
        """Records a tensor that was made from Python's numbers or from an array."""
        if self.storage(tensor):
            return tensor
        buffer = self._new_buffer(tensor)
        constant = Buffer(buffer.count, buffer.dtype, is_constant=True)
        own_memory(constant)[:] = bytes_of(tensor)[: buffer.size_bytes]
        axes = ((buffer.count, 1),)
        if buffer.count:
            self.steps += lowering.copy(View(buffer, 0, axes), View(constant, 0, axes))
        return tensor

    def _new_buffer(self, tensor: Tensor) -> Buffer:
        if tensor.dtype not in TYPES:
            raise Unsupported(f"in {tensor.dtype}")
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise Unsupported("with a sparse result, or one on another device")
        storage = tensor.untyped_storage()
        buffer = Buffer(storage.nbytes() // tensor.itemsize, TYPES[tensor.dtype])
        self._storages[storage._cdata] = Storage(buffer, StorageWeakRef(storage))
        return buffer

    def _run(self, steps: list[Step]) -> None:
        steps = [step for step in steps if (step.out.count if step.out else step.reads[0].count)]
        self.steps += steps
        fault = Assembled(steps, given=self._bytes).run_checked()
        self._bytes = {}
        if fault:
            error, message = self.faults[fault]
            raise error(message)


def bytes_of(tensor: Tensor) -> np.ndarray:
    """Returns all the memory of a tensor's storage. It does not keep the storage alive."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return np.empty(0, np.uint8)
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(memoryview(memory), np.uint8)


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


def _strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
