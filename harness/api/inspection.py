"""Looking at stored runs, which changes nothing unless a repair is asked for."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import Refused
from harness.host.runs import status as states
from harness.storage import folder as folders
from harness.storage import locks
from harness.storage.folder import RunFolder, SweepFolder
from harness.util import paths

if TYPE_CHECKING:
    from harness.host.runs.verify import Verdict

DEFAULT_ROOT = "runs"


def status(path: str | Path = DEFAULT_ROOT) -> dict[str, Any] | list[dict[str, Any]]:
    """Returns the state of a run or a sweep, or of each one in a root.

    Args:
        path: The folder of a run or a sweep, or a root that holds them.

    Returns:
        What `status --json` prints: a dict for a run or a sweep, and a list of those for a root.
    """
    paths.refuse_url(path)
    place = Path(path).expanduser()
    if RunFolder(place).exists() or SweepFolder(place).exists():
        return states.status(folders.find(place))
    found = states.status_of_all(place)
    if not found and str(path) != DEFAULT_ROOT:
        raise Refused(f"{path} is not a run folder or a sweep, and holds none.")
    return found


def verify(path: str | Path, *, repair: bool = False) -> "Verdict":
    """Reads every stored byte of a run, or of each job of a sweep, against its checksum.

    Args:
        path: The folder of a run or a sweep.
        repair: Also repair what a second copy or the replay's parity can.

    Returns:
        A verdict, with `ok`, the `problems`, and which of those are `repairable` or were `repaired`.
    """
    from harness.host.runs.verify import Verdict, verify  # Only now: `status` needs no replay store.

    folder = folders.find(path)
    if isinstance(folder, RunFolder):
        with locks.reading(folder):
            return verify(folder, repair=repair)
    together = Verdict()
    with locks.reading(folder):
        for job in states.folders_in(folder.path):
            with locks.reading(job):
                own = verify(RunFolder(job.path), repair=repair)
            together.problems.extend(f"{job.name}: {each}" for each in own.problems)
            together.repairable.extend(f"{job.name}: {each}" for each in own.repairable)
            together.repaired.extend(f"{job.name}: {each}" for each in own.repaired)
    return together
