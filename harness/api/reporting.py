"""Reports."""

from collections.abc import Sequence
from pathlib import Path

from harness.api.arguments import PathLike
from harness.errors import Refused
from harness.host.runs import status
from harness.util.paths import absolute


def report(
    paths: PathLike | Sequence[PathLike], *, output: PathLike | None = None, scale: PathLike | None = None
) -> Path:
    """On runs, sweeps, or roots that hold them. Returns the page, which has figures and tables beside it.

    `scale` is a YAML file that gives, for each env, the returns that count as 0 and as 1.
    """
    if not (targets := status.named([paths] if isinstance(paths, str | Path) else paths)):
        raise Refused("Name a run or a sweep to report on.")
    from harness.host.results import report, scores  # Only now, since matplotlib takes a second.

    default = (Path.cwd() if targets[1:] else targets[0].path) / "report"
    folder = absolute(output) if output else default
    return report.write(targets, folder, scores.read_scale(absolute(scale)) if scale else None)
