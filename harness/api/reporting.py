"""Reports."""

from collections.abc import Sequence
from pathlib import Path

from harness.errors import Refused
from harness.runs import status
from harness.runs.folder import RunFolder, SweepFolder, find


def report(paths: str | Path | Sequence[str | Path], *, output: str | Path | None = None) -> Path:
    """On runs, sweeps, or roots that hold them. Returns the page, which has its figures beside it."""
    targets: list[RunFolder | SweepFolder] = []
    for path in [paths] if isinstance(paths, str | Path) else paths:
        try:
            targets.append(find(path))
        except Refused:
            if not (inside := status.folders_in(Path(path).expanduser())):
                raise
            targets += inside
    if not (targets := list(dict.fromkeys(targets))):
        raise Refused("Name a run or a sweep to report on.")
    from harness.results import report  # Only now, since matplotlib takes a second.

    default = Path.cwd() if targets[1:] else targets[0].path
    return report.write(targets, Path(output).expanduser().resolve() if output else default / "report")
