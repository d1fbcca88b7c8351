"""A saved store, checked and mended so that a run can go on with it."""

from collections.abc import Callable
from pathlib import Path

from harness.errors import ReplayOutOfReach
from harness.replay import format1
from harness.replay.damage import Span
from harness.replay.store import Findings, Store
from harness.util import durable
from harness.util.trees import State
from harness.util.units import MIB

# A restart reads this much of the newest data, besides any segment with a file cut short or missing. Other
# damage is mended when a sample meets it.
CHECKED_AT_START_BYTES = 256 * MIB
GIVEN_UP = "given-up"


def reopen(
    folder: Path, state: State, beat: Callable[[], None], *, thorough: bool = False
) -> tuple[Store, Findings]:
    """Cuts nothing, so a newer checkpoint stays good."""
    if is_out_of_reach(folder):
        raise ReplayOutOfReach(f"{folder.name}/ is empty or missing.")
    if format1.is_old(state):
        store, texts = format1.OldStore(folder, state).convert(beat)
        found = Findings(list(dict.fromkeys(texts)), store.lost.count(store.window))
    else:
        (store := Store.load(folder, state)).beat = beat
        segments, chosen, room = store.segments(), set(), CHECKED_AT_START_BYTES
        for log, segment in sorted(segments, key=lambda each: max(each[0].files.sizes) - each[1]):
            size = sum(log.files.sizes[segment])
            if thorough or size <= room or not log.files.is_whole(segment):
                chosen.add((log, segment))
                room -= size
        found = store.check([each for each in segments if each in chosen], repair=True)
    store.beat = beat
    return store, found


def is_out_of_reach(folder: Path) -> bool:
    """With no file at all, it is more likely moved or unmounted than lost."""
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
