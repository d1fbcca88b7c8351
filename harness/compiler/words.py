"""Tells that dicts and tensors are untouched, by comparing a few words of their own memory with a copy.

Asking each of them through Python takes longer than a small network's acting. This only ever spares that
asking: an object whose words differ is handed back to `watch`, which then reads it in the plain way.

No offset is written down. Each is found by trial in this process, and where a trial fails, nothing is spared.
"""

import ctypes
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

WORD_BYTES = 8
DICTS = (dict, OrderedDict, defaultdict)
TENSORS = (Tensor, torch.nn.Parameter)
TENSOR_ATTRIBUTES = ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")  # that the words cover
MOST_WORDS = 24  # of a struct, in which a field is looked for
TRIAL_SHAPE = (2, 3, 4, 6, 7)  # A tensor with more axes keeps its sizes elsewhere.
TRIAL_STRIDES = (11, 13, 17, 19, 23)
TRIAL_OFFSET = 29
HOT_TURNS = 100  # after which Python takes its shortcuts

Level = list[tuple[int, int]]  # the address of each word, with the id of the object that it tells of


class Words:
    """Holds these objects, and a copy of their words. `covered` has the id of each that it vouches for.

    The words lie in three levels: the Python objects, what those point to, and what that points to. A level
    is read only while those before it are the same, so no word is read from memory that was freed.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = {id(each): each for each in objects}
        levels: list[Level] = [[], [], []]
        for key, each in self._objects.items():
            for level, addresses in zip(levels, _addresses(each), strict=False):
                level += [(address, key) for address in addresses]
        self.covered = {key for _, key in levels[0]}
        self._owners = [np.array([key for _, key in level], np.int64) for level in levels if level]
        self._levels = []
        for level in filter(None, levels):
            indices = np.array([address // WORD_BYTES - 1 for address, _ in level], np.intp)
            self._levels.append((indices, _memory().take(indices).tobytes()))

    def are_same(self) -> bool:
        for indices, copy in self._levels:  # noqa: SIM110  A generator would take longer.
            if _memory().take(indices).tobytes() != copy:
                return False
        return True

    def drop_changed(self) -> None:
        """Stops covering each object whose words have changed."""
        for place in range(len(self._levels)):
            indices, copy = self._levels[place]
            differs = _memory().take(indices) != np.frombuffer(copy, np.int64)
            self._drop(self._owners[place][differs].tolist())

    def _drop(self, keys: Collection[int]) -> None:
        self.covered.difference_update(keys)
        for place, (indices, copy) in enumerate(self._levels):
            stays = ~np.isin(self._owners[place], list(keys))
            self._owners[place] = self._owners[place][stays]
            self._levels[place] = indices[stays], np.frombuffer(copy, np.int64)[stays].tobytes()


@dataclass(frozen=True)
class TensorOffsets:
    """Where a tensor keeps what a trace depends on, in bytes."""

    # In the Python object:
    inner: int
    hooks: list[int]
    # In the inner tensor, which is torch's TensorImpl:
    storage: int
    autograd: int
    axes: int
    start: int
    dtype: int
    sizes: list[int]
    strides: list[int]
    # In its storage:
    data: int
    # In its autograd's notes:
    gradients: list[int]


def _addresses(value: Any) -> list[list[int]]:
    """Returns an object's words in each level, or no level if they would not tell all."""
    version = _dict_version_offset()
    if type(value) is OrderedDict and len(value) > 1:  # A new order leaves its number as it is.
        return []
    if type(value) in DICTS and version:
        return [[id(value) + version]]
    if type(value) not in TENSORS or value.layout != torch.strided or not (value.is_cpu or value.is_cuda):
        return []
    at = _tensor_offsets()
    # A view needs a gradient whenever its base does, which its own words do not show.
    if not at or value._is_view() or not value.is_leaf or value.ndim > len(TRIAL_SHAPE):
        return []
    inner = value._cdata
    fields = [at.storage, at.autograd, at.axes, at.start, at.dtype]
    fields += at.sizes[: value.ndim] + at.strides[: value.ndim]
    last = [_word(inner + at.storage) + at.data]
    autograd = _word(inner + at.autograd)
    if autograd:
        last += [autograd + each for each in at.gradients]
    return [[id(value) + each for each in (at.inner, *at.hooks)], [inner + each for each in fields], last]


@cache
def _memory() -> np.ndarray:
    """Returns all addresses as an array of words. It begins at the second, since no array may lie at 0."""
    return np.frombuffer(memoryview((ctypes.c_char * 2**60).from_address(WORD_BYTES)), np.int64)


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _can_be_read() -> bool:
    has_lock = getattr(sys, "_is_gil_enabled", lambda: True)()
    return sys.implementation.name == "cpython" and sys.maxsize == 2**63 - 1 and has_lock


def _offset_of(value: int, address: int) -> int:
    """Returns the offset of the first word with this value. It reads no further than that."""
    for offset in range(0, MOST_WORDS * WORD_BYTES, WORD_BYTES):
        if _word(address + offset) == value:
            return offset
    raise LookupError


def _offset_changed_by(change: Callable[[Tensor], Any], make: Callable[[], tuple[Tensor, int]]) -> int:
    """Returns the offset of the first word that a change alters, from the address that `make` gives."""
    for offset in range(0, MOST_WORDS * WORD_BYTES, WORD_BYTES):
        tensor, address = make()
        before = _word(address + offset)
        change(tensor)
        if _word(address + offset) != before:
            return offset
    raise LookupError


@cache
def _dict_version_offset() -> int | None:
    """Returns where a dict has the number that each write changes, if this Python still keeps one."""
    if not _can_be_read():
        return None

    class Holder:
        value: Any

    holder = Holder()
    attributes = vars(holder)
    offset = object.__basicsize__ + WORD_BYTES  # after its length
    seen = set()
    for turn in range(HOT_TURNS):
        holder.value = turn
        seen.add(_word(id(attributes) + offset))
        attributes["value"] = None
        seen.add(_word(id(attributes) + offset))
    return offset if len(seen) == 2 * HOT_TURNS else None


@cache
def _tensor_offsets() -> TensorOffsets | None:
    if not _can_be_read():
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            return _try_tensors()
    except LookupError:
        return None


def _try_tensors() -> TensorOffsets:
    laid_out = torch.zeros(1000).as_strided_(TRIAL_SHAPE, TRIAL_STRIDES, TRIAL_OFFSET)
    inner = laid_out._cdata
    storage = laid_out.untyped_storage()
    sizes = [_offset_of(size, inner + 2 * WORD_BYTES) + 2 * WORD_BYTES for size in TRIAL_SHAPE]  # no counts
    axes = sizes[0] - WORD_BYTES
    if _word(inner + axes) != len(TRIAL_SHAPE):
        raise LookupError

    hooked = torch.zeros(1, requires_grad=True)
    hooked.register_hook(torch.neg)
    hooked.register_post_accumulate_grad_hook(lambda _: None)
    hooks = [_offset_of(id(getattr(hooked, name)), id(hooked)) for name in TENSOR_ATTRIBUTES[1:]]

    def plain() -> tuple[Tensor, int]:
        tensor = torch.zeros(1, dtype=torch.float32)
        return tensor, tensor._cdata

    autograd = _offset_changed_by(Tensor.requires_grad_, plain)
    if _word(inner + autograd) or _word(hooked._cdata + autograd) < 2**16:
        raise LookupError  # It is no pointer.

    def with_autograd() -> tuple[Tensor, int]:
        tensor = torch.zeros(1, requires_grad=True).requires_grad_(False)
        address = _word(tensor._cdata + autograd)
        if not address:
            raise LookupError
        return tensor, address

    changes = (
        lambda tensor: setattr(tensor, "grad", torch.zeros(1)),
        lambda tensor: tensor.add_(hooked),
        Tensor.requires_grad_,
    )
    return TensorOffsets(
        inner=_offset_of(inner, id(laid_out)),
        hooks=hooks,
        storage=_offset_of(storage._cdata, inner),
        autograd=autograd,
        axes=axes,
        start=_offset_of(TRIAL_OFFSET, inner),
        dtype=_offset_changed_by(lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)), plain),
        sizes=sizes,
        strides=[_offset_of(stride, inner) for stride in TRIAL_STRIDES],
        data=_offset_of(storage.data_ptr(), storage._cdata),
        gradients=[_offset_changed_by(change, with_autograd) for change in changes],
    )
