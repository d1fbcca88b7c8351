"""Reports."""

from collections.abc import Sequence
from pathlib import Path

from harness.api.arguments import PathLike, listed
from harness.errors import Refused
from harness.host.runs import status
from harness.util.paths import absolute


def report(
    paths: PathLike | Sequence[PathLike], *, output: PathLike | None = None, scale: PathLike | None = None
) -> Path:
    """Writes an HTML page on runs and sweeps, with its figures and tables beside it.

    Args:
        paths: The folders of runs or sweeps, or roots that hold them.
        output: The folder to write. The default is report/ in the one run or sweep, or else ./report.
        scale: A YAML file that gives, for each env, the returns that count as 0 and as 1.

    Returns:
        The page's path.
    """
    targets = status.named(listed(paths))
    if not targets:
        raise Refused("Name a run or a sweep to report on.")
    from harness.host.results import report, scores  # Only now, since matplotlib takes a second.

    if output:
        folder = absolute(output)
    elif len(targets) == 1:
        folder = targets[0].path / "report"
    else:
        folder = Path.cwd() / "report"
    return report.write(targets, folder, scores.read_scale(absolute(scale)) if scale else None)
