"""Gathers all that is wrong with a config, so that one refusal can list it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from harness.errors import Refused

MOST_LISTED = 50


class BadConfig(Refused):
    """A config has problems. `parts` has a refusal for each, if there are several."""

    parts: Sequence[Refused] = ()


class NotThisAgents(BadConfig):
    """The chosen agent has no such setting. Another agent may have it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class Problems:
    def __init__(self) -> None:
        self._found: dict[str, Refused] = {}
        self._doubted: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, problems: Iterable[str | Refused]) -> None:
        """Notes each problem once, unless it names a key that is in doubt."""
        for problem in problems:
            refusal = Refused(problem) if isinstance(problem, str) else problem
            for part in parts_of(refusal):
                if not any(_names(str(part), key) for key in self._doubted):
                    self._found.setdefault(str(part), part)

    def doubt(self, keys: Iterable[str]) -> None:
        """Says that these keys were refused. Later checks see stand-ins, so their word on them is void."""
        self._doubted.update(keys)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Notes a refusal that ends the block, and goes on after it."""
        try:
            yield
        except Refused as refusal:
            self.add([refusal])

    def refuse(self) -> None:
        """Raises Refused if there is any problem."""
        if self:
            raise self.refusal()

    def refusal(self) -> Refused:
        """Returns the one problem as it is, or else a list of them all."""
        parts = list(self._found.values())
        if len(parts) == 1:
            return parts[0]
        lines = [f"This config has {len(parts):,} problems:", *(f"- {each}" for each in parts[:MOST_LISTED])]
        if len(parts) > MOST_LISTED:
            lines.append(f"These are the first {MOST_LISTED}.")
        whole = BadConfig("\n".join(lines))
        whole.parts = parts
        return whole


def refuse(problems: Iterable[str | Refused]) -> None:
    """Raises one refusal for all of these, if there are any."""
    found = Problems()
    found.add(problems)
    found.refuse()


def parts_of(refusal: Refused) -> Sequence[Refused]:
    """Returns a refusal for each of the problems that this one lists."""
    if isinstance(refusal, BadConfig) and refusal.parts:
        return refusal.parts
    return [refusal]


def _names(message: str, key: str) -> bool:
    """Says whether a message is about the key, or about one within it. A guess at a key does not count."""
    message = message.partition(" Did you mean ")[0]
    ending = r"(?!\w)" if "." in key else r"\.\w"
    return bool(re.search(rf"(?<![\w.]){re.escape(key)}{ending}", message))
