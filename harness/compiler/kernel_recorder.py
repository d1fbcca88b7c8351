"""Records each operation as steps of the CPU's kernels.

Each operation is run twice, by torch and by its steps, and the two results must agree. The function then goes
on with ours. So a whole program must give the very bits that its trace gave, and no rounding builds up
between the two, to be taken for a fault.
"""

import ctypes
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.compiler import (
    agreement,
    convolutions,
    decompositions,
    gammas,
    indexing,
    lowering,
    passes,
    triangles,
)
from harness.compiler.assembly import Assembled, Bytes, own_memory
from harness.compiler.recorder import TYPES, Recorder, tensors_in
from harness.compiler.steps import Buffer, Step, Unsupported, View, temporary, views_of

DECOMPOSITIONS = decompositions.RULES | indexing.RULES | convolutions.RULES | gammas.RULES | triangles.RULES


class KernelRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._adopted: list[Buffer] = []
        self._key_tensors: list[Tensor] = []  # They keep the keys' memory alive.
        self._overwritten: list[tuple[np.ndarray, np.ndarray]] = []  # the bytes of each state, and a copy
        self._bytes: Bytes = {}  # of the buffers of the operation at hand
        self._draws = 0

    def view(self, tensor: Tensor) -> View:
        view = super().view(tensor)
        self._bytes[view.buffer] = bytes_of(tensor)
        return view

    def undo(self) -> None:
        super().undo()
        for memory, copy in self._overwritten:
            memory[:] = copy

    def add_copy(self, out: View, source: View) -> None:
        self.steps += lowering.copy(out, source)

    def finished_steps(self, renames: Mapping[Buffer, Buffer], kept: Collection[Buffer]) -> list[Step]:
        steps = passes.optimize(passes.renamed(self.steps, dict(renames)), kept)
        for buffer in self._adopted:
            buffer.memory = None  # That was torch's, and may soon be gone.
        return steps

    def buffers_in(self, steps: Iterable[Step]) -> set[Buffer]:
        return {view.buffer for step in steps for view in views_of(step)}

    # These are the primitives that torch has no operation for.

    def require(self, holds: Tensor, error: type[Exception], message: str) -> None:
        self._run(lowering.require(self.view(holds), self._add_fault(error, message)))

    def uniform(self, shape: Any, dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
        generator = self._known_generator(generator)
        with self.paused():
            if generator not in self.keys:
                key = torch.empty((), dtype=torch.int64).random_(generator=generator)
                self._key_tensors.append(key)
                self.adopt(key)
                self.keys[generator] = self.view(key)
            drawn = torch.empty(shape, dtype=dtype)
        self._draws += 1
        self._new_buffer(drawn)
        self._run(lowering.draw(self.view(drawn), self.keys[generator], self._draws))
        return drawn

    def lowered(self, name: str, in_torch: Callable[[], Tensor], *arguments: Any) -> Tensor:
        with self.paused():
            result = in_torch()
        return self._replace(
            name, result, tensors_in(arguments), lambda out: self._lower(name, out, arguments, {})
        )

    def _note_adopted(self, tensor: Tensor, buffer: Buffer) -> None:
        buffer.memory = bytes_of(tensor)
        self._adopted.append(buffer)

    def _operate(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "_linalg_check_errors":  # Our factorization has stopped at any already.
            return None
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
            self._overwritten.append((bytes_of(target), bytes_of(target).copy()))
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
        buffer = self._new_buffer(tensor)
        constant = Buffer(buffer.count, buffer.dtype, is_constant=True)
        own_memory(constant)[:] = bytes_of(tensor)[: buffer.size_bytes]
        axes = ((buffer.count, 1),)
        if buffer.count:
            self.steps += lowering.copy(View(buffer, 0, axes), View(constant, 0, axes))
        return tensor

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


def _strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
