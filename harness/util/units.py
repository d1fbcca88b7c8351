"""Sizes, durations and returns, as people type and read them."""

import re
from decimal import Decimal

KIB = 2**10
MIB = 2**20
GIB = 2**30
TIB = 2**40

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)
_UNITS = (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB))
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = re.compile(
    r"(\d{1,9}(?:\.\d{1,9})?) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) *"
)
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,6}):(\d\d):(\d\d)")


def parse_bytes(size: object) -> int:
    """Reads `4GiB`, `4 Gi` and `4g` as powers of 1024, and `4GB` as a power of 1000."""
    text = str(size).strip()
    match = _SIZE.fullmatch(text)
    if not match:
        advice = "write decimals with a point, and no separators" if "," in text else "write 4GiB or 512MiB"
        raise ValueError(f"{text!r} is not a size: {advice}")
    number, prefix, suffix = match.groups()
    if not prefix and Decimal(number) < MIB:
        raise ValueError(f"{text} could mean MiB or GiB: add a unit, as in {number}GiB or {number}MiB")
    base = 1000 if suffix in ("b", "B") else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * base**power)


def exact_bytes(count: int) -> str:
    """Returns the shortest text that reads back as exactly this size."""
    for name, unit in _UNITS:
        if count % unit == 0:
            return f"{count // unit}{name}"
    return f"{Decimal(count) / KIB:f}KiB"


def show_bytes(count: float) -> str:
    for name, unit in _UNITS:
        if abs(count) >= 100 * unit:
            return f"{count / unit:.0f} {name}"
        if abs(count) >= unit:
            decimals = 2 if unit >= GIB else 1
            return f"{count / unit:.{decimals}f} {name}"
    return f"{count:.0f} B"


def show_return(value: float) -> str:
    """Returns a return with one decimal, or with three significant digits if it is smaller than 1."""
    return f"{value:,.1f}" if abs(value) >= 1 else f"{value:z.3g}"


def show_episodes(count: int) -> str:
    return "1 episode" if count == 1 else f"{count:,} episodes"


def round_up(count: float, unit: int) -> int:
    return int(-(-count // unit)) * unit


def parse_duration(duration: object) -> float:
    """Reads `11h`, `1h30m` and `90 min` as seconds, and also Slurm's `1-12:00:00`."""
    text = str(duration).strip().lower()
    if _CLOCK.fullmatch(text):
        return parse_clock(text)
    if not text or _SPAN.sub("", text):
        raise ValueError(f"{text!r:.40} needs its units, as in 45s, 90m, 11h, 2d12h or 4:00:00")
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in _SPAN.findall(text))


def parse_clock(text: str) -> int:
    match = _CLOCK.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not DAYS-HH:MM:SS")
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), _SECONDS.values(), strict=True))


def show_duration(seconds: float) -> str:
    """Returns a duration as text that reads back as the same."""
    name = next((name for name, unit in _SECONDS.items() if seconds % unit == 0), "s")
    return f"{seconds / _SECONDS[name]:.15g}{name}"
