"""A checkpoint is the sum of a job's parts. Each part has keys of its own in it, and restores itself."""

from harness.storage.checkpoints import Checkpoints
from harness.util.trees import State


class Part:
    """Something that a checkpoint holds. The methods stand in the order in which a job calls them."""

    def check(self, state: State, forgiving: bool) -> None:
        """Raises Corrupt if the part's files cannot go back to this checkpoint. An older one is then tried.

        If none will do, each is tried again with `forgiving`, and the part goes on without what is lost.
        """

    def rewind(self, state: State) -> None:
        """Cuts the part's files back to a checkpoint that every part has accepted."""

    def start(self, state: State) -> None:
        """Takes the checkpoint that the job goes on from. At a run's first start, `state` is empty."""

    def begin(self) -> None:
        """Restores what must wait for the first turn, and lets go of the checkpoint, which is mapped."""

    def fingerprints(self) -> dict[str, int]:
        """Returns digests that must be the same whenever a run comes to this step."""
        return {}

    def save(self) -> State:
        """Returns the part's keys of a new checkpoint."""
        return {}

    def release(self, checkpoints: Checkpoints) -> None:
        """Deletes those of the part's files that no remaining checkpoint needs."""


class Parts:
    """Calls a job's parts, always in the order in which they were registered."""

    def __init__(self) -> None:
        self._parts: list[Part] = []

    def register(self, *parts: Part) -> None:
        self._parts.extend(parts)

    def restore(self, checkpoints: Checkpoints, *, expected: bool) -> State:
        """Starts each part from the newest checkpoint that all accept, and returns that, or an empty state.

        Raises NoGoodCheckpoint if all are damaged, or if there is none though one is `expected`.
        """
        state = checkpoints.restore(self._try_checkpoint, expected=expected) or {}
        for part in self._parts:
            part.start(state)
        return state

    def _try_checkpoint(self, state: State, forgiving: bool) -> None:
        for part in self._parts:
            part.check(state, forgiving)
        for part in self._parts:
            part.rewind(state)

    def begin(self) -> None:
        for part in self._parts:
            part.begin()

    def fingerprints(self) -> dict[str, int]:
        digests: dict[str, int] = {}
        for part in self._parts:
            digests |= part.fingerprints()
        return digests

    def save(self) -> State:
        state: State = {}
        for part in self._parts:
            state |= part.save()
        return state

    def release(self, checkpoints: Checkpoints) -> None:
        for part in self._parts:
            part.release(checkpoints)
