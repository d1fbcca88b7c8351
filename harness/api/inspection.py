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
    """The state of a run or a sweep, or a list with that of each one in a root."""
    paths.refuse_url(path)
    place = Path(path).expanduser()
    if RunFolder(place).exists() or SweepFolder(place).exists():
        return states.status(folders.find(place))
    if not (found := states.status_of_all(place)) and str(path) != DEFAULT_ROOT:
        raise Refused(f"{path} is not a run folder or a sweep, and holds none.")
    return found


def verify(path: str | Path, *, repair: bool = False) -> "Verdict":
    """Reads every stored byte of a run, or of each job of a sweep, against its checksum.

    With `repair`, it mends what a second copy or the replay's parity can.
    """
    from harness.host.runs.verify import Verdict, verify  # With the replay store, which `status` is spared.

    if isinstance(folder := folders.find(path), RunFolder):
        with locks.reading(folder):
            return verify(folder, repair=repair)
    together = Verdict()
    with locks.reading(folder):
        for job in states.folders_in(folder.path):
            with locks.reading(job):
                own = verify(RunFolder(job.path), repair=repair)
            for name in ("problems", "repairable", "repaired"):
                getattr(together, name).extend(f"{job.name}: {each}" for each in getattr(own, name))
    return together
