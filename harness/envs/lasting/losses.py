"""Names what a restart loses of the envs' found state, beyond what each new env reports itself."""

from collections.abc import Callable, Sequence

from harness.envs.lasting.found import Record
from harness.envs.lasting.shared import shown

SHARED = "{} is shared by all copies of the env in a process"
GIVEN_UP = "the env kept dying, so it starts anew without {}"


class Losses:
    def __init__(self) -> None:
        self.harmless: list[str] = []  # the shared state that a trial has shown to change no episode

    def of_shared_state(
        self, records: Sequence[bytes | None], find_harmless: Callable[[list[str]], list[str]]
    ) -> list[str]:
        changed = {name for each in records if each for name in Record.unpacked(each).shared}
        untried = sorted(changed.difference(self.harmless))
        if untried:
            self.harmless = [*self.harmless, *find_harmless(untried)]
        return [SHARED.format(shown(name)) for name in untried if name not in self.harmless]

    def of_giving_up(self, records: Sequence[bytes | None]) -> list[str]:
        keys = {key for each in records if each for key in Record.unpacked(each).changes.values}
        names = sorted(key.partition(".")[2] for key in keys)
        return [GIVEN_UP.format(", ".join(names)[:200])] if names else []
