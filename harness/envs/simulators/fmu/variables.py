"""An FMU's variables: their names, types, shapes and limits."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.envs.simulators import arguments
from harness.errors import CannotMakeEnv

# For each type, as the FMI's getters and setters name it, the dtype of its values.
DTYPES: dict[str, np.dtype] = {
    "Real": np.dtype(np.float64),
    "Integer": np.dtype(np.int32),
    "Boolean": np.dtype(bool),
    "String": np.dtype(object),
    **{f"Float{bits}": np.dtype(f"float{bits}") for bits in (32, 64)},
    **{
        f"{sign}Int{bits}": np.dtype(f"{sign.lower()}int{bits}")
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
}
ELEMENT = re.compile(r"(?P<array>.+)\[(?P<index>\d+(, ?\d+)*)\]")


@dataclass(frozen=True)
class Variable:
    """One scalar or array. FMI 2 has only scalars, so there an array has a reference for each element."""

    name: str
    type: str
    references: tuple[int, ...]
    shape: tuple[int, ...]
    causality: str
    is_tunable: bool
    has_start: bool  # whether it may be set before the simulation
    low: float  # infinite if the FMU gives none
    high: float
    items: frozenset[int]  # the values of an enumeration

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.type]

    @property
    def is_real(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_number(self) -> bool:
        return self.type != "String"

    def shaped(self, entries: Any) -> Any:
        """Returns a flat sequence of this variable's entries as a Python scalar, or as an array."""
        array = np.array(entries, self.dtype)
        return array.reshape(self.shape) if self.shape else array.item()

    def checked(self, key: str, given: Any) -> Any:
        """Returns a value from the argument `key` as the FMU takes it. One entry stands for a whole array."""
        entries = np.array(given, object)
        if entries.shape not in ((), self.shape):
            wanted = f"has the shape {self.shape}" if self.shape else "takes one value"
            raise CannotMakeEnv(f"env.kwargs.{key} gives {self.name} {given!r:.200}, and it {wanted}.")
        for entry in entries.flat:
            problem = self._problem_with(entry)
            if problem:
                raise CannotMakeEnv(f"env.kwargs.{key} gives {self.name} {entry!r:.200}, and it {problem}.")
        return self.shaped(np.broadcast_to(entries, self.shape).ravel().tolist())

    def checked_range(self, key: str, given: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lowest and the highest value of each entry. None stands for the FMU's own limits."""
        if given is None:
            if math.isinf(self.low) or math.isinf(self.high):
                raise CannotMakeEnv(
                    f"The FMU gives {self.name} no min and max. Give it a range in env.kwargs.{key}, as in "
                    f"{{{self.name}: [0, 1]}}."
                )
            given = (self.low, self.high)
        if not isinstance(given, list | tuple | np.ndarray) or len(given) != 2:
            raise CannotMakeEnv(
                f"env.kwargs.{key} gives {self.name} {given!r:.200}, and a range is [low, high]."
            )
        low = np.array(self.checked(key, given[0]), float).ravel()
        high = np.array(self.checked(key, given[1]), float).ravel()
        if (low > high).any():
            raise CannotMakeEnv(
                f"env.kwargs.{key} gives {self.name} {given!r:.200}, whose low is above its high."
            )
        if self.items:
            between = [item for item in self.items if low.min() <= item <= high.max()]
            if len(between) <= high.max() - low.min():
                raise CannotMakeEnv(
                    f"The enumeration {self.name} has the values {sorted(self.items)}. Give it a range with "
                    f"no gap in env.kwargs.{key}."
                )
        return low, high

    def _problem_with(self, entry: Any) -> str | None:
        if not self.is_number:
            return None if isinstance(entry, str) else "takes text"
        if isinstance(entry, np.generic):
            entry = entry.item()
        if not isinstance(entry, int | float) or not abs(entry) < math.inf:
            return "takes a finite number"
        if not self.is_real and entry != int(entry):
            return "takes a whole number"
        low, high = _limits_of(self.dtype)
        low = max(low, self.low)
        high = min(high, self.high)
        if not low <= entry <= high:
            return f"takes values from {low:.10g} to {high:.10g}"
        if self.items and entry not in self.items:
            return f"takes one of {sorted(self.items)}"
        return None


class Variables:
    """Finds an FMU's variables by name. `sizes` may give values to FMI 3's structural parameters."""

    def __init__(self, description: Any, sizes: Mapping[str, Any]) -> None:
        enumeration = "Integer" if description.fmiVersion == "2.0" else "Int64"
        usable = [each for each in description.modelVariables if each.type in (*DTYPES, "Enumeration")]
        self.declared = [_variable(each, enumeration, sizes) for each in usable if each.alias is None]
        aliases = [_variable(each, enumeration, sizes) for each in usable if each.alias is not None]
        everything = [*_arrays_of_elements(self.declared), *aliases, *self.declared]
        self._by_name = {variable.name: variable for variable in everything}

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def find(self, key: str, name: object, what: str, fits: Callable[[Variable], bool]) -> Variable:
        """Returns the variable that the argument `key` names, which must be one that `fits`.

        `what` says in words which those are.
        """
        known = [each.name for each in self._by_name.values() if fits(each)]
        return self._by_name[arguments.known_name(key, str(name), known, what)]

    def number(self, key: str, name: object) -> Variable:
        return self.find(key, name, "numeric variable of the FMU", lambda each: each.is_number)

    def with_causality(self, causality: str) -> list[str]:
        return [each.name for each in self.declared if each.causality == causality and each.is_number]


def by_name(key: str, given: Any) -> dict[str, Any]:
    """Returns an argument that maps names to values. It joins what an override split at a dot."""
    if not isinstance(given, Mapping):
        raise CannotMakeEnv(f"env.kwargs.{key} must map names to values, and is {given!r:.200}.")
    flat: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": each for inner, each in by_name(key, value).items()}
        else:
            flat[str(name)] = value
    return flat


def require_distinct(keys: str, variables: list[Variable]) -> None:
    """Refuses two names that set the same value, as an alias or an array and its element do."""
    names: dict[tuple[str, int], str] = {}
    for variable in variables:
        for reference in variable.references:
            place = (variable.type, reference)
            if place in names:
                raise CannotMakeEnv(
                    f"{keys} set one variable twice, as {names[place]} and as {variable.name}."
                )
            names[place] = variable.name


def _variable(declared: Any, enumeration: str, sizes: Mapping[str, Any]) -> Variable:
    own_type = declared.declaredType
    items = frozenset(int(item.value) for item in own_type.items) if own_type else frozenset()
    low = float(declared.min or (own_type and own_type.min) or min(items, default=-math.inf))
    high = float(declared.max or (own_type and own_type.max) or max(items, default=math.inf))
    if declared.type == "Boolean":
        low, high = _limits_of(DTYPES["Boolean"])
    # Many tools write a type's largest number for "no limit".
    widest = float(np.finfo(np.float32).max)
    has_start = declared.variability != "constant" and declared.initial in ("exact", "approx")
    return Variable(
        name=declared.name,
        type=enumeration if declared.type == "Enumeration" else declared.type,
        references=(declared.valueReference,),
        shape=tuple(_size_of(dimension, sizes) for dimension in declared.dimensions),
        causality=declared.causality,
        is_tunable=declared.causality == "parameter" and declared.variability == "tunable",
        has_start=has_start or declared.causality == "input",
        low=low if low > -widest else -math.inf,
        high=high if high < widest else math.inf,
        items=items,
    )


def _size_of(dimension: Any, sizes: Mapping[str, Any]) -> int:
    if dimension.start is not None:
        return int(dimension.start)
    return int(sizes.get(dimension.variable.name, dimension.variable.start))


def _arrays_of_elements(declared: list[Variable]) -> list[Variable]:
    """Returns an array `x` for the scalars `x[1]`, `x[2]` and so on, where they are alike in all else."""
    found: dict[str, dict[tuple[int, ...], Variable]] = {}
    for variable in declared:
        element = ELEMENT.fullmatch(variable.name)
        if element and not variable.shape:
            index = tuple(map(int, element["index"].split(",")))
            found.setdefault(element["array"], {})[index] = variable
    arrays = []
    for name, by_index in found.items():
        elements = [by_index[index] for index in sorted(by_index)]
        shape = tuple(len(set(axis)) for axis in zip(*by_index, strict=False))
        kinds = {replace(each, name=name, references=()) for each in elements}
        if len(kinds) > 1 or math.prod(shape) != len(elements):
            continue
        references = tuple(each.references[0] for each in elements)
        arrays.append(replace(kinds.pop(), references=references, shape=shape))
    return arrays


def _limits_of(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        return -largest, largest
    return np.iinfo(dtype).min, np.iinfo(dtype).max
