"""Stores as text the values that never change in place, such as an enum's member or a dtype."""

import datetime
import decimal
import enum
import fractions
import re
import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from harness.job.state import kinds

PARSERS: dict[str, Callable[[str], Any]] = {
    "builtins:complex": complex,
    "datetime:date": datetime.date.fromisoformat,
    "datetime:datetime": datetime.datetime.fromisoformat,
    "decimal:Decimal": decimal.Decimal,
    "fractions:Fraction": fractions.Fraction,
    "numpy:dtype": np.dtype,
    "numpy:str_": np.str_,
    "pathlib:Path": Path,
    "torch:device": lambda text: sys.modules["torch"].device(text),
    "torch:dtype": lambda text: getattr(sys.modules["torch"], text.removeprefix("torch.")),
}
# A new process may have its files and its tensors elsewhere, so its own value holds.
OF_THE_PROCESS = ("pathlib:Path", "torch:device")


def describe(value: Any) -> dict[str, str] | None:
    """Returns a constant's type and text, or None for any other value."""
    name = kinds.name_of(type(value))
    if isinstance(value, enum.Enum):
        return {"type": name, "text": value.name}
    if isinstance(value, PurePath):
        name = "pathlib:Path"
    elif isinstance(value, np.dtype):
        name = "numpy:dtype"
    if name in PARSERS or isinstance(value, range | slice | re.Pattern):
        return {"type": name, "text": str(value)}
    return None


def restore(live: Any, type_name: str, text: str) -> Any:
    """Returns the constant that was stored, or None if it cannot be made."""
    own = describe(live)
    is_same_type = own is not None and own["type"] == type_name
    if own and is_same_type and (own["text"] == text or type_name in OF_THE_PROCESS):
        return live
    if type_name in PARSERS:
        return PARSERS[type_name](text)
    kind = type(live) if is_same_type else kinds.find(type_name)
    return kind.__members__.get(text) if isinstance(kind, enum.EnumType) else None
