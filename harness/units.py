"""Sizes in bytes, as people type and read them."""

import re
from decimal import Decimal

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)
_UNITS = (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB))


def parse_bytes(size: object) -> int:
    """Reads `4GiB`, `4 Gi` and `4g` as powers of 1024, and `4GB` as a power of 1000."""
    text = str(size).strip()
    if not (match := _SIZE.fullmatch(text)):
        advice = "write decimals with a point, and no separators" if "," in text else "write 4GiB or 512MiB"
        raise ValueError(f"{text!r} is not a size: {advice}")
    number, prefix, suffix = match.groups()
    if not prefix and Decimal(number) < MIB:
        raise ValueError(f"{text} could mean MiB or GiB: add a unit, as in {number}GiB or {number}MiB")
    base = 1000 if suffix in ("b", "B") else 1024
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def exact_bytes(count: int) -> str:
    """The shortest text that reads back as exactly this size."""
    for name, unit in _UNITS:
        if count % unit == 0:
            return f"{count // unit}{name}"
    return f"{Decimal(count) / KIB:f}KiB"


def show_bytes(count: float) -> str:
    for name, unit in _UNITS:
        if abs(count) >= unit:
            return f"{count / unit:.{0 if abs(count) >= 100 * unit else 2 if unit >= GIB else 1}f} {name}"
    return f"{count:.0f} B"


def round_up(count: float, unit: int) -> int:
    return int(-(-count // unit)) * unit
