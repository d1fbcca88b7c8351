"""Packing a run for others, and training a run or a pack again."""

from collections.abc import Callable, Sequence

from harness.api.arguments import PathLike
from harness.config.mappings import Overrides, typed
from harness.errors import Refused
from harness.host.results import packs, reproducing
from harness.host.supervise.progress import SILENT, Watcher
from harness.storage.folder import RunFolder
from harness.util.paths import absolute


def pack(path: PathLike, *, output: PathLike | None = None, include: Sequence[str] = ()) -> packs.Pack:
    """Writes one file with a run's config, code, lock and checksums, from which `reproduce` trains it.

    Args:
        path: The run's folder.
        output: The file to write, or a folder for it. The default is NAME.pack.zip in the current folder.
        include: Files of the run's code to pack even though they may be secret. Other such are left out.

    Returns:
        The pack's `path`, the `files` that it holds, what is `left_out`, and `warnings`.
    """
    return reproducing.pack(RunFolder.open(path), absolute(output or "."), include)


def _nobody_was_asked() -> None:
    raise Refused("A pack runs its author's code, so nothing was run. If you trust them, pass yes=True.")


def reproduce(
    path: PathLike,
    overrides: Overrides = (),
    *,
    data: PathLike | None = None,
    watcher: Watcher = SILENT,
    confirm: Callable[[], None] = _nobody_was_asked,
    yes: bool = False,
) -> reproducing.Reproduction:
    """Trains a run or a pack again, and compares the two as it goes.

    A pack runs its author's code, and only in a container, unless the overrides have runtime=local.

    Args:
        path: A run's folder, or a file from `pack`.
        overrides: Settings that do not change the result, such as budget.* and runtime.
        data: The folder with what a pack needs besides itself. The default is the current folder.
        watcher: Is told what a pack will do before it runs, and follows the training.
        confirm: Is called after that, before a pack's code runs, and raises to say no.
        yes: Run a pack's code without calling `confirm`.

    Returns:
        The second run's `folder` and `ending`, the first `difference` or None, and the `changes` in
        software, hardware and data.
    """
    place = absolute(path)
    if place.is_file():
        return reproducing.reproduce_pack(
            place, absolute(data or "."), typed(overrides), watcher, None if yes else confirm
        )
    if not place.exists():
        raise Refused(f"There is no pack or run at {place}.")
    if data:
        raise Refused("--data is for a pack. A run's folder knows where its data is.")
    return reproducing.reproduce_run(RunFolder.open(path), typed(overrides), watcher)
