"""What both the host and the worker know of a policy that is exported as C."""

from pathlib import Path

FIRST_LINE = "/* A policy from `harness export --format c`."
MOST_WEIGHTS = 8_000_000  # and other constants
COMPILER_BYTES_PER_WEIGHT = 256  # A compiler holds each literal as a node of its syntax tree.


def is_export(path: Path) -> bool:
    """Says whether this file is such an export, and not somebody's own C."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(FIRST_LINE)) == FIRST_LINE.encode()
