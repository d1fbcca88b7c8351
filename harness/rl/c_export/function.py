"""The C function while it is written: its statements, its constants and its scratch memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import xxhash

from harness.errors import Refused
from harness.rl.c_export.arrays import Array, Block, c_type, converted, literal, row_major
from harness.storage.c_exports import MOST_WEIGHTS

MOST_SCRATCH_ENTRIES = 64_000_000
INDENT = "    "
NOT_A_NUMBER = 1
OUT_OF_RANGE = 2
NO_CHOICE = 3
FAILURES = {  # by the status that the function then returns
    NOT_A_NUMBER: "the observation or the action has a NaN",
    OUT_OF_RANGE: "an index or a divisor inside the policy is out of range",
    NO_CHOICE: "an action mask leaves nothing to choose",
}

Value = Any  # an Array, or a tensor or a number that does not depend on the inputs


class Function:
    """All scratch memory is static, and all variables are declared once, so the stack stays small."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, torch.Tensor] = {}  # flat, by name
        self.scratch: dict[str, tuple[str, int]] = {}  # each array's C type and size, by name
        self.variables: dict[str, str] = {}  # each one's C type, by name
        self._constant_names: dict[tuple[torch.dtype, bytes], str] = {}
        self._taken: set[Block] = set()
        self._depth = 1
        self._loops = 0

    def line(self, text: str) -> None:
        self.lines.append(INDENT * self._depth + text)

    def label(self, first_line: int, name: str) -> None:
        """Puts a comment before the lines from this one on, if there are any."""
        if first_line < len(self.lines):
            self.lines.insert(first_line, f"{INDENT * self._depth}/* {name} */")

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loops(self, shape: Sequence[int]) -> Iterator[list[str]]:
        """Writes a loop for each axis, and gives their indices. An axis of size 1 needs none."""
        outer = self._loops
        indices = []
        heads = []
        for size in shape:
            if size == 1:
                indices.append("0")
                continue
            index = f"i{self._loops}"
            self._loops += 1
            self.variables[index] = "long"
            indices.append(index)
            heads.append(f"for ({index} = 0; {index} < {size}; {index}++)")
        if heads:
            with self.braces(" ".join(heads)):
                yield indices
        else:
            yield indices
        self._loops = outer

    def assign(self, name: str, dtype: torch.dtype, expression: str) -> str:
        """Sets the variable with this name and type, and returns its name in C. All integers have 64 bits."""
        kind = c_type(dtype) if dtype.is_floating_point else "int64_t"
        variable = f"{name}_{kind[0]}"
        self.variables[variable] = kind
        self.line(f"{variable} = {expression};")
        return variable

    def fail_if(self, condition: str, status: int | str) -> None:
        self.line(f"if ({condition}) return {status};")

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        """Returns a contiguous array in the first free stretch of the scratch memory."""
        kind = c_type(dtype)
        name = f"scratch_{kind.removesuffix('_t')}"
        size = math.prod(shape)
        start = 0
        for block in sorted(self._taken, key=lambda block: block.start):
            if block.array == name and block.start < start + size:
                start = max(start, block.start + block.size)
        _, before = self.scratch.get(name, (kind, 1))
        self.scratch[name] = (kind, max(before, start + size))
        _require_at_most(
            sum(size for _, size in self.scratch.values()), MOST_SCRATCH_ENTRIES, "scratch space"
        )
        block = Block(name, start, size)
        self._taken.add(block)
        return Array(block, dtype, tuple(shape), row_major(shape))

    def free_all_but(self, arrays: Iterable[Array]) -> None:
        self._taken &= {array.block for array in arrays}

    def array(self, value: Value) -> Array:
        """Returns a value as an array. A constant is stored once, however often it is used or broadcast."""
        if isinstance(value, Array):
            return value
        c_type(value.dtype)
        stored = _without_repeats(value)
        flat = stored.contiguous().flatten()
        key = (flat.dtype, xxhash.xxh3_128_digest(flat.numpy().tobytes()))
        name = self._constant_names.setdefault(key, f"weights{len(self.constants)}")
        self.constants[name] = flat
        _require_at_most(sum(map(len, self.constants.values())), MOST_WEIGHTS, "weights")
        array = Array(Block(name, 0, len(flat)), flat.dtype, tuple(stored.shape), row_major(stored.shape))
        return array.expand(value.shape)

    def read(self, value: Value, shape: Sequence[int], indices: Sequence[str], dtype: torch.dtype) -> str:
        """Returns the expression for an entry of a value, broadcast to this shape and as this type."""
        if isinstance(value, torch.Tensor) and _without_repeats(value).numel() == 1:
            value = _without_repeats(value).item()
        if isinstance(value, int | float):
            exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
            return literal(exact.to(torch.float32 if dtype == torch.float16 else dtype).item(), dtype)
        return converted(self.array(value).expand(shape).at(indices), value.dtype, dtype)

    def copy(self, target: Array, source: Value) -> Array:
        """Fills `target` from a value, which is broadcast and converted, and returns `target`."""
        with self.loops(target.shape) as indices:
            self.line(f"{target.at(indices)} = {self.read(source, target.shape, indices, target.dtype)};")
        return target

    def clone(self, source: Value, dtype: torch.dtype | None = None) -> Array:
        """Returns a contiguous copy, which nothing else refers to."""
        return self.copy(self.new(source.shape, dtype or source.dtype), source)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Cuts each axis along which a tensor does not vary down to one entry."""
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            first = tensor.narrow(axis, 0, 1)
            if torch.equal(tensor, first.expand(tensor.shape)) and _signs_agree(tensor, first):
                tensor = first
    return tensor


def _signs_agree(tensor: torch.Tensor, first: torch.Tensor) -> bool:
    """Tells the two zeros apart, which compare as equal."""
    return not tensor.is_floating_point() or bool((tensor.signbit() == first.signbit()).all())


def _require_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise Refused(
            f"The policy is too large for C. It needs at least {count:,} numbers of {what}, and the limit is "
            f"{most:,}. Use --format onnx, or train a smaller network."
        )
