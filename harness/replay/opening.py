"""Opens a saved store, and checks and repairs it so that a run can go on with it."""

from collections.abc import Callable
from pathlib import Path

from harness.errors import ReplayOutOfReach
from harness.replay import format1
from harness.replay.damage import Span
from harness.replay.store import Findings, Segment, Store
from harness.util import durable
from harness.util.trees import State
from harness.util.units import MIB

# A restart reads this much of the newest data, besides any segment with a file cut short or missing. Other
# damage is repaired when a sample meets it.
CHECKED_AT_START_BYTES = 256 * MIB
GIVEN_UP = "given-up"


def reopen(
    folder: Path, state: State, beat: Callable[[], None], *, thorough: bool = False
) -> tuple[Store, Findings]:
    """Returns the store of a saved state, and the damage that was found in it.

    It cuts nothing, so a newer checkpoint stays good. `beat` is called as a sign of life, and `thorough`
    reads every segment.
    """
    if is_out_of_reach(folder):
        raise ReplayOutOfReach(f"{folder.name}/ is empty or missing.")
    if format1.is_old(state):
        store, texts = format1.OldStore(folder, state).convert(beat)
        store.beat = beat
        return store, Findings(list(dict.fromkeys(texts)), store.lost.count(store.window))
    store = Store.load(folder, state)
    store.beat = beat
    segments = store.segments() if thorough else _checked_at_start(store)
    return store, store.check(segments, repair=True)


def _checked_at_start(store: Store) -> list[Segment]:
    """Returns the newest segments of each log, and any with a file that is cut short or missing."""

    def age(each: Segment) -> int:
        log, segment = each
        return max(log.files.sizes) - segment

    segments = store.segments()
    chosen = set()
    room = CHECKED_AT_START_BYTES
    for log, segment in sorted(segments, key=age):
        size = sum(log.files.sizes[segment])
        if size <= room or not log.files.is_whole(segment):
            chosen.add((log, segment))
            room -= size
    return [each for each in segments if each in chosen]


def is_out_of_reach(folder: Path) -> bool:
    """Says whether the folder has no file at all. Then it is more likely moved or unmounted than lost."""
    return not any(folder.glob("*"))


def is_given_up(folder: Path) -> bool:
    return [path.name for path in folder.glob("*")] == [GIVEN_UP]


def give_up(folder: Path) -> None:
    """Lets a run go on without a replay that is out of reach."""
    with durable.writing(folder):
        folder.mkdir(exist_ok=True)
        (folder / GIVEN_UP).touch()


def release(folder: Path, store: Store, spans: dict[str, Span]) -> None:
    """Deletes what is older than the oldest checkpoint, whose spans these are."""
    if any(name.startswith("first-") for name in spans):  # Format 1 had no such log.
        store.release(spans)
        format1.release(folder)
