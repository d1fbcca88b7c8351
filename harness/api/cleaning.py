"""Removing leftovers."""

from collections.abc import Iterable

from harness.api.arguments import PathLike
from harness.host import cleaning
from harness.util.paths import absolute


def clean(roots: Iterable[PathLike] = ("runs",), *, dry_run: bool = False) -> list[str]:
    """Removes leftover containers and scratch folders, and images that nothing needs. It touches no run.

    Args:
        roots: Folders of runs whose images are kept, beside those of any user's unfinished runs.
        dry_run: Remove nothing, and only say what would go.

    Returns:
        A line of text for each thing.
    """
    return list(cleaning.clean([absolute(root) for root in roots], dry_run=dry_run))
