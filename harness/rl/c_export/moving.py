"""C for the operations that only choose, join or rearrange entries. Most are views, and need no code."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.rl.c_export import elementwise
from harness.rl.c_export.arrays import Array, NoC
from harness.rl.c_export.function import OUT_OF_RANGE, Function, Value

VIEWS = ("diagonal", "expand", "permute", "slice", "squeeze", "unfold", "unsqueeze")
SCATTER_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def reshaped(function: Function, values: Value, shape: Sequence[int]) -> Array:
    array = function.array(values)
    if not array.is_contiguous():
        array = function.clone(array)
    return array.view(shape)


def padded(function: Function, values: Value, sides: Sequence[tuple[int, int]], fill: float) -> Array:
    """Adds entries before and after each of the last axes. A negative number of them cuts entries off."""
    inner = function.array(values)
    by_axis = dict(enumerate(sides, start=inner.ndim - len(sides)))
    shape = list(inner.shape)
    for axis, (before, after) in by_axis.items():
        shape[axis] += before + after
        inner = inner.narrow(axis, max(0, -before), inner.shape[axis] + min(0, before) + min(0, after))
    if tuple(shape) == inner.shape:
        return inner
    result = function.copy(function.new(shape, inner.dtype), fill)
    middle = result
    for axis, (before, _) in by_axis.items():
        middle = middle.narrow(axis, max(0, before), inner.shape[axis])
    function.copy(middle, inner)
    return result


def _view(name: str, function: Function, like: Tensor, values: Array, *arguments: Any, **more: Any) -> Array:
    if any(isinstance(each, Array) for each in arguments):
        raise NoC("at a place that depends on the observation")
    return values.viewed(lambda tensor: getattr(torch.ops.aten, name)(tensor, *arguments, **more))


def _same(function: Function, like: Tensor, values: Array, **_: Any) -> Array:
    return values


def _reshape(function: Function, like: Tensor, values: Array, *_: Any) -> Array:
    if like.dtype != values.dtype:
        raise NoC("to read bits as another type")
    return reshaped(function, values, like.shape)


def _item(function: Function, like: Tensor, values: Array) -> Array:
    return function.clone(values.view([]), like.dtype)


def _broadcast(function: Function, like: Tensor, values: Array, shape: list[int], axes: list[int]) -> Array:
    sizes = dict(zip(axes, values.shape, strict=True))
    return values.view([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _split(function: Function, like: Any, values: Array, sizes: list[int], dim: int = 0) -> list[Array]:
    return [values.narrow(dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


def _join(function: Function, like: Tensor, parts: list[Value], dim: int = 0) -> Array:
    result = function.new(like.shape, like.dtype)
    start = 0
    for part in parts:
        if 0 not in part.shape:
            function.copy(result.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]
    return result


def _repeat(function: Function, like: Tensor, values: Array, times: list[int]) -> Array:
    sizes = [1] * (len(times) - values.ndim) + list(values.shape)
    source = values.view([each for size in sizes for each in (1, size)])
    tiles = source.expand([each for pair in zip(times, sizes, strict=True) for each in pair])
    return reshaped(function, tiles, like.shape)


def _flip(function: Function, like: Tensor, values: Array, axes: list[int]) -> Array:
    flipped = {axis % max(1, values.ndim) for axis in axes}
    result = function.new(like.shape, like.dtype)
    with function.loops(like.shape) as indices:
        sources = []
        for axis, index in enumerate(indices):
            sources.append(f"({like.shape[axis] - 1} - {index})" if axis in flipped else index)
        function.line(f"{result.at(indices)} = {values.at(sources)};")
    return result


def _pad(function: Function, like: Tensor, values: Array, pad: list[int], value: float = 0) -> Array:
    sides = list(zip(pad[::2], pad[1::2], strict=True))
    return padded(function, values, sides[::-1], value)


def _overwrite(function: Function, like: Tensor, _: Value, source: Value, *__: Any, **___: Any) -> Array:
    return function.copy(function.new(like.shape, like.dtype), source)


def _filled(function: Function, like: Tensor, _: Value, value: Value = 0, **__: Any) -> Value:
    if isinstance(value, Array):
        return function.copy(function.new(like.shape, like.dtype), value)
    return torch.full(like.shape, value, dtype=like.dtype)


def _overwrite_view(
    name: str, function: Function, like: Tensor, values: Value, source: Value, *arguments: Any, **more: Any
) -> Array:
    result = function.clone(values)
    if 0 not in source.shape:
        function.copy(_view(name, function, like, result, *arguments, **more), source)
    return result


def _checked_index(function: Function, name: str, expression: str, size: int, *, wraps: bool = False) -> str:
    """Returns a variable with an index, once it is known to be in range. With `wraps`, -1 is the last."""
    index = function.assign(name, torch.int64, expression)
    if wraps:
        function.line(f"if ({index} < 0) {index} += {size};")
    function.fail_if(f"{index} < 0 || {index} >= {size}", OUT_OF_RANGE)
    return index


def _along(function: Function, values: Array, axis: int, chosen: Value, indices: list[str]) -> str:
    """Returns the entry of `values` at these indices, but for one axis, where `chosen` has the index."""
    expression = function.read(chosen, chosen.shape, indices, torch.int64)
    places = list(indices)
    places[axis] = _checked_index(function, "place", expression, values.shape[axis])
    return values.at(places)


def _gather(function: Function, like: Tensor, values: Value, axis: int, chosen: Value, *_: Any) -> Array:
    result = function.new(like.shape, like.dtype)
    with function.loops(like.shape) as indices:
        entry = _along(function, function.array(values), axis, chosen, indices)
        function.line(f"{result.at(indices)} = {entry};")
    return result


def _put(function: Function, entry: str, expression: str, dtype: torch.dtype, combine: str | None) -> None:
    """Sets an entry, or combines it with a value by the elementwise operation of this name."""
    if combine:
        operands = [function.assign("a", dtype, entry), function.assign("b", dtype, expression)]
        expression = function.assign("a", dtype, elementwise.formula(combine, dtype, *operands))
    function.line(f"{entry} = {expression};")


def _scatter(
    function: Function,
    like: Tensor,
    values: Value,
    axis: int,
    chosen: Value,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    if not include_self or (reduce and reduce not in SCATTER_REDUCTIONS):
        raise NoC(f"with reduce={reduce!r} and include_self={include_self}")
    result = function.clone(values)
    with function.loops(chosen.shape) as indices:
        entry = _along(function, result, axis, chosen, indices)
        given = function.read(source, getattr(source, "shape", chosen.shape), indices, like.dtype)
        _put(function, entry, given, like.dtype, SCATTER_REDUCTIONS.get(reduce or ""))
    return result


class _Indexing:
    """Indexing by tensors, as in `values[:, rows, columns]`. None in `chosen` stands for a whole axis."""

    def __init__(self, function: Function, values: Array, chosen: list[Value]) -> None:
        self._function = function
        self._values = values
        self._chosen = {axis: each for axis, each in enumerate(chosen) if each is not None}
        self._common = torch.broadcast_shapes(*(each.shape for each in self._chosen.values()))
        # The indices' axes take the place of the indexed ones if those are neighbours, or else come first.
        are_neighbours = max(self._chosen) - min(self._chosen) < len(self._chosen)
        self._first = min(self._chosen) if are_neighbours else 0
        self.shape = [size for axis, size in enumerate(values.shape) if axis not in self._chosen]
        self.shape[self._first : self._first] = self._common

    def entry(self, indices: list[str]) -> str:
        """Returns the entry of the values that stands at these indices of the result."""
        end = self._first + len(self._common)
        whole = iter(indices[: self._first] + indices[end:])
        places = []
        for axis, size in enumerate(self._values.shape):
            if axis not in self._chosen:
                places.append(next(whole))
                continue
            index = self._function.read(
                self._chosen[axis], self._common, indices[self._first : end], torch.int64
            )
            places.append(_checked_index(self._function, f"place{axis}", index, size, wraps=True))
        return self._values.at(places)


def _is_mask(index: Value) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def without_masks(chosen: list[Value]) -> list[Value]:
    """Replaces each constant mask with the indices of its true entries."""
    found: list[Value] = []
    for index in chosen:
        if not _is_mask(index):
            found.append(index)
        elif isinstance(index, Tensor):
            found += index.nonzero(as_tuple=True)
        else:
            raise NoC("with a mask that depends on the observation")
    return found


def _index(function: Function, like: Tensor, values: Value, chosen: list[Value]) -> Array:
    indexing = _Indexing(function, function.array(values), chosen)
    result = function.new(like.shape, like.dtype)
    with function.loops(like.shape) as indices:
        function.line(f"{result.at(indices)} = {indexing.entry(indices)};")
    return result


def _index_select(function: Function, like: Tensor, values: Value, axis: int, chosen: Value) -> Array:
    rows = function.array(chosen).viewed(lambda tensor: tensor.flatten())
    return _index(function, like, values, [*[None] * (axis % values.ndim), rows])


def _select(function: Function, like: Tensor, values: Value, axis: int, index: Value) -> Array:
    if isinstance(index, Array):
        return _index(function, like, values, [*[None] * (axis % values.ndim), index])
    return _view("select", function, like, values, axis, index)


def _embedding(function: Function, like: Tensor, table: Value, chosen: Value, *_: Any) -> Array:
    return _index(function, like, table, [chosen])


def _index_put(
    function: Function,
    like: Tensor,
    values: Value,
    chosen: list[Value],
    source: Value,
    accumulate: bool = False,
) -> Array:
    *before, last = chosen
    is_one_mask = _is_mask(last) and all(each is None for each in before)
    if is_one_mask and not accumulate and set(source.shape) <= {1}:
        mask = function.array(last).view([*last.shape, *[1] * (like.ndim - len(before) - last.ndim)])
        return elementwise.apply("where", function, like, mask, source, values)
    result = function.clone(values)
    indexing = _Indexing(function, result, without_masks(chosen))
    with function.loops(indexing.shape) as indices:
        entry = indexing.entry(indices)
        given = function.read(source, indexing.shape, indices, like.dtype)
        _put(function, entry, given, like.dtype, "add" if accumulate else None)
    return result


def restrided(function: Function, like: Tensor, values: Array, traced: Tensor) -> Array:
    """Writes `as_strided`, whose strides count in the layout that the values had when they were traced."""
    memory = function.new([traced.untyped_storage().size() // traced.element_size()], values.dtype)

    def laid_out_as(tensor: Tensor) -> Array:
        offset = int(tensor.storage_offset())
        return replace(memory, shape=tuple(tensor.shape), strides=tensor.stride(), offset=offset)

    function.copy(laid_out_as(traced), values)
    return laid_out_as(like)


OPERATIONS = {
    **{name: partial(_view, name) for name in VIEWS},
    **dict.fromkeys(["alias", "clone", "detach", "view_of"], _same),
    **dict.fromkeys(["view", "_unsafe_view", "collapse_view", "split_dim"], _reshape),
    "_local_scalar_dense": _item,
    "broadcast_in_dim": _broadcast,
    "split_with_sizes": _split,
    "cat": _join,
    "repeat": _repeat,
    "flip": _flip,
    "constant_pad_nd": _pad,
    "copy": _overwrite,
    **dict.fromkeys(["fill", "full_like", "empty_like"], _filled),
    "slice_scatter": partial(_overwrite_view, "slice"),
    "select_scatter": partial(_overwrite_view, "select"),
    "diagonal_scatter": partial(_overwrite_view, "diagonal"),
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="sum"),
    "scatter_reduce": _scatter,
    "index": _index,
    "_unsafe_index": _index,
    "select": _select,
    "index_select": _index_select,
    "embedding": _embedding,
    "index_put": _index_put,
}
