"""Stands in for `x[mask]`, whose length depends on the values, until a sum or a mean gives it a fixed shape.

It keeps all rows. After each operation the unchosen ones are set to one, so that no NaN of theirs can reach
a result or a gradient.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from harness.compiler import sources
from harness.compiler.recorder import Recorder
from harness.compiler.sources import NotCompiled

ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
EACH_BY_ITSELF = {*ARITHMETIC, *COMPARISONS, "div", "neg", "abs", "square", "sqrt", "exp", "log", "tanh"}
EACH_BY_ITSELF |= {"sigmoid", "relu", "clamp", "clip", "minimum", "maximum", "float", "double", "detach"}
LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
REDUCTIONS = ("sum", "mean", "var", "std")
USES = (
    "Its length depends on the values, so it may only go through arithmetic into a sum, a mean, a deviation "
    "or a loss. torch.where has a fixed shape."
)


def is_mask(index: Any, tensor: Any) -> bool:
    """Says whether an index is one tensor of booleans for this tensor's first axes."""
    if not (isinstance(index, Tensor) and index.dtype == torch.bool and isinstance(tensor, Tensor)):
        return False
    return index.ndim > 0 and index.shape == tensor.shape[: index.ndim]


def select(recorder: Recorder, tensor: Tensor, mask: Tensor) -> "Selection":
    refusal = sources.refusal("This index with a mask", USES)
    return Selection(recorder, tensor.flatten(0, mask.ndim - 1), mask.flatten().clone(), refusal)


class Selection:
    def __init__(self, recorder: Recorder, rows: Tensor, mask: Tensor, refusal: NotCompiled) -> None:
        self.refusal = refusal
        self._recorder = recorder
        self._mask = mask
        self._rows = self._chosen(rows, rows.new_ones(()))

    def apply(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns what a function of torch's gives for these arguments, among which this is."""
        if name == "__setitem__":
            return self._assign(*args)
        name = name.strip("_")
        if name in REDUCTIONS and len(args) == 1 and not kwargs:
            return self._reduced(name)
        reduction = "none"
        if name in LOSSES:
            reduction = kwargs.get("reduction", "mean")
            kwargs = kwargs | {"reduction": "none"}
            if any(kwargs.get(each) is not None for each in ("size_average", "reduce", "weight")):
                self.refuse()
        elif name not in EACH_BY_ITSELF or "out" in kwargs or kwargs.get("inplace"):
            self.refuse()
        rows = function(
            *map(self._operand, args), **{key: self._operand(each) for key, each in kwargs.items()}
        )
        if len(rows) != len(self._rows) or rows.ndim != self._rows.ndim:
            self.refuse()
        found = Selection(self._recorder, rows, self._mask, self.refusal)
        return found if reduction == "none" else found._reduced(reduction)

    def refuse(self, *_: Any) -> NoReturn:
        self._recorder.refusal = self._recorder.refusal or self.refusal
        raise self.refusal

    __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __float__ = __int__ = __str__ = refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Refuses `isinstance`, which would send the function another way than a tensor does."""
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "torch" or not sources.is_library(caller):  # The first is `torch.is_tensor`.
            self.refuse()
        return Selection

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Lets torch's functions take it as an argument. `Numbers` then calls `apply`."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in (*EACH_BY_ITSELF, *REDUCTIONS):
            self.refuse()
        return lambda *args, **kwargs: self.apply(name, getattr(Tensor, name), (self, *args), kwargs)

    def __neg__(self) -> Any:
        return self.neg()

    def __abs__(self) -> Any:
        return self.abs()

    def _chosen(self, rows: Tensor, others: Tensor) -> Tensor:
        return torch.where(self._mask.view(-1, *[1] * (rows.ndim - 1)), rows, others)

    def _operand(self, value: Any) -> Any:
        if type(value) is Selection:
            if value._rows.ndim != self._rows.ndim:
                self.refuse()
            self._require_mask(value._mask)
            return value._rows
        if isinstance(value, Tensor) and value.ndim >= self._rows.ndim:  # It would meet the chosen rows.
            self.refuse()
        return value

    def _require_mask(self, mask: Tensor) -> None:
        if mask.shape != self._mask.shape:
            self.refuse()
        if mask is not self._mask:
            message = "A compiled function can combine two selections only if their masks are equal"
            self._recorder.require(mask == self._mask, NotCompiled, message)

    def _reduced(self, name: str) -> Tensor:
        zero = self._rows.new_zeros(())
        total = self._chosen(self._rows, zero).sum()
        if name == "sum":
            return total
        if not total.is_floating_point():
            self.refuse()
        count = self._mask.sum() * self._rows.shape[1:].numel()
        if name == "mean":
            return total / count
        squares = self._chosen(self._rows - total / count.clamp(min=1), zero).square().sum()
        variance = squares / (count - 1).clamp(min=0)
        if name == "var":
            return variance
        is_zero = variance == 0  # There torch gives a deviation no gradient.
        return torch.where(is_zero, zero, torch.where(is_zero, 1, variance).sqrt())

    def _assign(self, target: Any, index: Any, _: Any) -> None:
        if not is_mask(index, target) or target.shape[index.ndim :] != self._rows.shape[1:]:
            self.refuse()
        self._require_mask(index.flatten())
        target.copy_(self._chosen(self._rows, target.flatten(0, index.ndim - 1)).view(target.shape))


def _define_operators() -> None:
    def forwards(name: str) -> Any:
        return lambda self, other: self.apply(name, getattr(operator, name), (self, other), {})

    def backwards(name: str) -> Any:
        return lambda self, other: self.apply(name, getattr(operator, name), (other, self), {})

    def in_place(name: str) -> Any:
        def change(self: Selection, other: Any) -> Selection:
            self._rows = forwards(name)(self, other)._rows.to(self._rows.dtype)
            return self

        return change

    for name in (*ARITHMETIC, *COMPARISONS):
        setattr(Selection, f"__{name}__", forwards(name))
    for name in ARITHMETIC:
        setattr(Selection, f"__r{name}__", backwards(name))
        setattr(Selection, f"__i{name}__", in_place(name))


_define_operators()
