"""Python's numbers in a trace: those that change from call to call, and those that `.item()` gives.

Each stands in for a float or an int, and notes what is done with it. A followed number must give the same
bits as a constant would, because a restarted process has not yet seen it change.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from harness.compiler import selections
from harness.compiler.formulas import Applied, Fixed, Formula, Read
from harness.compiler.places import NUMBERS
from harness.compiler.recorder import BRANCH, REWRITE, Recorder
from harness.compiler.selections import Selection

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# With a tensor of one entry in a number's place, these give the same bits forwards and backwards.
TAKE_TENSORS = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "truediv",
    "rdiv",
    "rtruediv",
    "radd",
    "rmul",
    *COMPARISONS,
}
TAKE_TENSORS |= {"iadd", "isub", "imul", "idiv", "itruediv"}
CLAMPS = {"clamp": ("min", "max"), "clip": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}
LEAVE_TORCH = ("numpy", "tolist", "__array__", "__dlpack__", "__float__", "__int__", "__index__", "__bool__")
CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
READ_VALUES = ("apply_", "map_", "map2_", "_pad_packed_sequence")
ITEM_USES = (
    "The result of .item() may be returned, stored, and used in sums and products. Keep it as a tensor."
)
INVALID = "A distribution got a value outside its range, such as a NaN"


class Number:
    """What a followed number and an item share."""

    __array_priority__ = 1  # so that NumPy's scalars leave their operators to ours

    def __init__(self, numbers: "Numbers", kind: type) -> None:
        self.numbers = numbers
        self.kind = kind

    def plain(self) -> Any:
        """Returns its value, on which the program then depends."""
        raise NotImplementedError

    def tensor(self, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def apply(self, operation: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(each, (Number, bool, *NUMBERS)) for each in operands):
            if any(isinstance(each, Tensor | Selection) for each in operands):
                return NotImplemented
            return operation(*map(plain, operands))
        if any(type(each) is Item for each in operands):
            return Item.combine(self.numbers, operation, operands)
        return Followed.combine(self.numbers, operation, operands)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Lets torch's functions take it as an argument, which `Numbers` then replaces."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.kind, name):
            raise AttributeError(name)
        return getattr(self.plain(), name)

    def __copy__(self) -> "Number":
        return self

    def __deepcopy__(self, _: Any) -> "Number":
        """Returns this very number, as a float does. A copy would take the whole trace with it."""
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return self.kind, (self.plain(),)

    def __bool__(self) -> bool:
        return bool(plain(self.apply(operator.ne, self, 0)))

    def __neg__(self) -> Any:
        return self.apply(operator.neg, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.apply(operator.abs, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.plain(), dtype)


def _define_operators() -> None:
    def forwards(operation: Callable[..., Any]) -> Any:
        return lambda self, other: self.apply(operation, self, other)

    def backwards(operation: Callable[..., Any]) -> Any:
        return lambda self, other: self.apply(operation, other, self)

    def on_the_value(function: Callable[..., Any]) -> Any:
        return lambda self, *more: function(self.plain(), *more)

    for name in (*ARITHMETIC, *COMPARISONS):
        setattr(Number, f"__{name}__", forwards(getattr(operator, name)))
    for name in ARITHMETIC:
        setattr(Number, f"__r{name}__", backwards(getattr(operator, name)))
    for function in (float, int, operator.index, round, hash, repr, str, format):
        setattr(Number, f"__{function.__name__}__", on_the_value(function))


_define_operators()


class Followed(Number):
    """A number that Python works out before each run, from the present values of the followed numbers."""

    def __init__(self, numbers: "Numbers", path: str, formula: Formula) -> None:
        self.value = formula(numbers.values)
        super().__init__(numbers, type(self.value))
        self.path = path
        self.formula = formula
        self._tensors: dict[torch.dtype, Tensor] = {}

    @staticmethod
    def combine(numbers: "Numbers", operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        formulas = [each.formula if type(each) is Followed else Fixed(each) for each in operands]
        paths = dict.fromkeys(each.path for each in operands if type(each) is Followed)
        made = Followed(numbers, " or ".join(paths), Applied(operation, tuple(formulas)))
        return made.plain() if made.kind in (bool, np.bool_) else made

    def plain(self) -> Any:
        self.numbers.guards.append((self.path, self.formula, self.value))
        return self.value

    def tensor(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._tensors:
            if not dtype.is_floating_point:
                self.numbers.guards.append((self.path, Applied(type, (self.formula,)), self.kind))
            with self.numbers.recorder.paused():
                self._tensors[dtype] = torch.tensor(self.value, dtype=dtype)
                self.numbers.recorder.adopt(self._tensors[dtype])
                self.numbers.inputs.append((self.formula, self._tensors[dtype]))
        return self._tensors[dtype]


class Item(Number):
    """A number that the program itself works out, as a float64 or an int64."""

    def __init__(self, numbers: "Numbers", tensor: Tensor) -> None:
        kind = float if tensor.is_floating_point() else int
        super().__init__(numbers, bool if tensor.dtype == torch.bool else kind)
        self.held = tensor

    @staticmethod
    def combine(numbers: "Numbers", operation: Callable[..., Any], operands: Sequence[Any]) -> "Item":
        is_whole = operation is not operator.truediv and all(isinstance(each, int) for each in operands)
        dtype = torch.int64 if is_whole else torch.float64
        return Item(numbers, operation(*[_as_tensor(each, dtype) for each in operands]))

    def plain(self) -> Any:
        raise self.numbers.recorder.refuse("This use of .item(), as in a branch or in `math`,", ITEM_USES)

    def tensor(self, dtype: torch.dtype) -> Tensor:
        return self.held.to(dtype)


def plain(value: Any) -> Any:
    return value.plain() if issubclass(type(value), Number) else value


class Numbers(TorchFunctionMode):
    """Stands between the function and torch, wherever a number goes in or comes out."""

    def __init__(self, recorder: Recorder, values: Sequence[Any]) -> None:
        super().__init__()
        self.recorder = recorder
        self.values = values
        self.guards: list[tuple[str, Formula, Any]] = []  # what each formula gave, and must give again
        self.inputs: list[tuple[Formula, Tensor]] = []  # where the program reads each formula's value
        self.has_gone_backward = False
        self._batches_seen: Tensor | None = None  # by a batch normalization with no momentum, which is next

    def follow(self, path: str, place: int) -> Any:
        """Returns what stands for one of the values, which is a number or a tuple of them."""
        if type(self.values[place]) is not tuple:
            return Followed(self, path, Read(place))
        return tuple(Followed(self, path, Read(place, at)) for at in range(len(self.values[place])))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "item":
            tensor = args[0].detach().reshape(())
            wide = torch.float64 if tensor.is_floating_point() else torch.int64
            return Item(self, tensor.to(torch.bool if tensor.dtype == torch.bool else wide, copy=True))
        if name == "__bool__" and _is_validation():
            self.recorder.require(args[0], ValueError, INVALID)
            return True
        if name == "__float__" and _caller() == "torch.nn.modules.batchnorm":
            self._batches_seen = args[0]
            return 1.0
        if name == "batch_norm" and self._batches_seen is not None:
            return self._averaging_batch_norm(func, *args, **kwargs)
        if name in LEAVE_TORCH:
            raise self.recorder.refuse(f"Reading a tensor's value in Python ({name.strip('_')})", BRANCH)
        if name == "__set__" and func.__self__.__name__ == "data":
            raise self.recorder.refuse("Assigning to .data", "Write .data.copy_(...) in its place.")
        if name in ("backward", "grad"):
            self.has_gone_backward = True
        leaves = _pytree.tree_leaves((args, kwargs))
        selection = next((each for each in leaves if type(each) is Selection), None)
        if selection is not None:
            with self:
                return selection.apply(name, func, args, kwargs)
        if name == "__getitem__" and selections.is_mask(args[1], args[0]):
            return selections.select(self.recorder, *args)
        self._refuse_unseen_reads(name, args, kwargs)
        if any(issubclass(type(each), Number) for each in leaves):
            found = _with_numbers(func, name, args, kwargs)
            if found is not NotImplemented:
                return found
            args, kwargs = _pytree.tree_map(plain, (args, kwargs))
        if name == "one_hot":
            return self._one_hot(*args, **kwargs)
        return func(*args, **kwargs)

    def _refuse_unseen_reads(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Refuses the calls in which torch reads a tensor's values out of the recorder's sight."""
        given = [*args, *kwargs.values()]
        if name in CONSTRUCTORS and any(map(_holds_tensors, given)):
            raise self.recorder.refuse(f"torch.{name} of a list of tensors", "Use torch.stack.")
        is_indexed = name in ("__getitem__", "__setitem__") and isinstance(args[1], list | tuple)
        if is_indexed and any(map(_holds_tensors, [*args[1], *args[2:]])):
            raise self.recorder.refuse("An index that is a list of tensors", "Use torch.stack.")
        splits_by_tensor = name == "tensor_split" and sum(isinstance(each, Tensor) for each in given) > 1
        if splits_by_tensor or name in READ_VALUES:
            raise self.recorder.refuse(f"{name}, which reads a tensor's values,", REWRITE)

    def _averaging_batch_norm(
        self, func: Any, x: Tensor, mean: Tensor, variance: Tensor, **rest: Any
    ) -> Tensor:
        """Takes this batch's own statistics, by a momentum of one, and weighs them by the batches seen."""
        assert self._batches_seen is not None
        share = self._batches_seen.to(mean.dtype).reciprocal()
        self._batches_seen = None
        own = torch.zeros_like(mean), torch.zeros_like(variance)
        found = func(x, *own, **rest)
        mean.lerp_(own[0], share)
        variance.lerp_(own[1], share)
        return found

    def _one_hot(self, index: Tensor, num_classes: int = -1) -> Tensor:
        """Stands in for torch's, which reads the indices in order to check them."""
        if num_classes < 0:
            raise self.recorder.refuse("one_hot without num_classes", "Give it num_classes.")
        self.recorder.require((index >= 0) & (index < num_classes), RuntimeError, "A class is out of range")
        return (index.unsqueeze(-1) == torch.arange(num_classes)).long()


def _with_numbers(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function of torch's with tensors in the place of numbers, or returns NotImplemented."""
    base = name.strip("_")
    if (
        base in ("tensor", "as_tensor")
        and issubclass(type(args[0]), Number)
        and not kwargs.get("requires_grad")
    ):
        return args[0].tensor(kwargs.get("dtype") or torch.tensor(args[0].kind(0)).dtype).clone()
    if base == "broadcast_tensors":  # A distribution does this with its parameters.
        tensors = [each for each in args if isinstance(each, Tensor)]
        dtype = tensors[0].dtype if tensors else torch.get_default_dtype()
        return func(*[each if isinstance(each, Tensor) else _as_tensor(each, dtype) for each in args])
    if not (args and isinstance(args[0], Tensor)):
        return NotImplemented
    first, *rest = args
    if base in CLAMPS and first.is_floating_point() and kwargs.keys() <= {"min", "max"}:
        found = _clamp(first, **dict(zip(CLAMPS[base], rest, strict=False)), **kwargs)
        return first.copy_(found) if name.endswith("_") and found is not NotImplemented else found
    if base in TAKE_TENSORS and len(rest) == 1 and not kwargs:
        return func(first, _beside(first, rest[0], is_division="div" in base))
    if not (rest and isinstance(rest[0], Tensor) and rest[0].dtype == first.dtype):
        return NotImplemented
    second = rest[0]
    if base in ("add", "sub") and kwargs.keys() == {"alpha"} and second.shape == first.shape:
        return func(first, second * _beside(first, kwargs["alpha"]))
    learns = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    if base == "lerp" and len(rest) == 2 and not kwargs and not learns:
        return func(first, second, _beside(first, rest[1]))
    return NotImplemented


def _beside(tensor: Tensor, number: Any, *, is_division: bool = False) -> Tensor:
    """Returns a number as a tensor of the type that torch would give it beside this one."""
    dtype = torch.result_type(tensor, 0.0 if is_division else number.__class__(0))
    return _as_tensor(number, dtype if dtype.is_floating_point else torch.int64).to(dtype)


def _as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    return number.tensor(dtype) if issubclass(type(number), Number) else torch.tensor(number, dtype=dtype)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """Clamps with the gradient that torch has for numbers, which at a bound is not the one for tensors."""
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        return NotImplemented
    passes = _has_gradient_at_a_bound()
    if min is not None:
        low = _beside(x, min)
        x = torch.where(x < low if passes else x <= low, low, x)
    if max is not None:
        high = _beside(x, max)
        x = torch.where(x > high if passes else x >= high, high, x)
    return x


@cache
def _has_gradient_at_a_bound() -> bool:
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(0, 1), x)[0])


def _holds_tensors(value: Any) -> bool:
    """Says whether this is a list, or any other sequence, with a tensor somewhere in it."""
    if not issubclass(type(value), Sequence) or isinstance(value, str | bytes | range):
        return False
    return any(issubclass(type(each), Tensor) or _holds_tensors(each) for each in value)


def _caller() -> str:
    """Returns the module whose code has called the function of torch's that is at hand."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _is_validation() -> bool:
    """Says whether the code that asks for a tensor's truth is a distribution's check of its values."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "torch.distributions.constraints":
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.distributions.distribution"
