"""Tells how the attributes of an env and its wrappers differ from what they were after the first reset.

Every copy of an env that is made alike and reset with the same seed starts from the same attributes. So the
differences are all that a new copy needs.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from xxhash import xxh3_64_intdigest

from harness.envs.lasting.decoding import Decoder
from harness.envs.lasting.encoding import SCALARS, Encoder, Node, TooLarge, slots_of
from harness.envs.lasting.watch import Watch, compared_form

# Links between layers, our own stand-ins for methods, an ExternalEnv's thread, and what each reset seeds.
NOT_STATE = re.compile(
    r"env|gym_env|step|reset|spec|_cached_spec|_saved_kwargs|_?(single_)?(action|observation)_space"
    r"|_ExternalEnv__handoff"
)
# Numbers that name something of the operating system's, and mean nothing in another process.
HANDLE = re.compile(r"(.*_)?(pid|port|fd)")
OWN_GENERATOR = ("_np_random", "_np_random_seed")
ABSENT = ["absent"]


@dataclass
class Changes:
    """The attributes that differ from their first values.

    An attribute's key is the place of its layer, a dot, and its name.
    """

    values: dict[str, Node] = field(default_factory=dict)
    # What a changed number or text, or the digest of a changed generator, was at first.
    firsts: dict[str, Any] = field(default_factory=dict)
    uncarried: list[str] = field(default_factory=list)  # They are too large, or have an opaque part.


class Attributes:
    """Reads and sets the attributes of an env's layers. Make it right after the env's first reset."""

    def __init__(
        self,
        layers: Sequence[Any],
        places: Sequence[int],
        ignored: Sequence[str],
        *,
        of_gymnasium: bool = False,
    ) -> None:
        """Notes the first value of each attribute. `places` are the layers to look at.

        Gymnasium's own wrappers are passed over without `of_gymnasium`, since a reset renews what they hold.
        """
        self._of_gymnasium = of_gymnasium
        self._layers = layers
        self._places = places
        self._ignored = ignored
        self._keys: list[dict[str, str | None]] = [{} for _ in layers]
        self._firsts: dict[str, Node] = {}  # of all that can be carried
        self._first_draws: dict[str, int] = {}
        self._watches: dict[str, Watch] = {}  # of what is no scalar, until it changes
        self._originals: dict[str, Any] = {}
        self._labels: dict[int, str] = {}
        self._with_opaque: set[str] = set()
        self._handles: set[str] = set()
        for key, value in self._items():
            self._note_first(key, value)
        self._first_keys = {key for key, _ in self._items()}

    def changes(self, step: int, seed: int | None) -> Changes:
        """Returns what has changed. `step` counts the env's steps, and `seed` is that of its latest reset."""
        changes = Changes()
        present = dict(self._items())
        new_labels: dict[int, tuple[int, Any]] = {}
        is_reseeded = vars(self._layers[-1]).get("_np_random_seed") == seed
        for key, value in present.items():
            if is_reseeded and key.endswith(OWN_GENERATOR):
                continue
            first = self._firsts.get(key, ABSENT)
            if type(value) in SCALARS and key not in self._with_opaque:
                if value != first or type(value) is not type(first):
                    changes.values[key] = value
                    if type(first) in SCALARS:
                        changes.firsts[key] = first
            elif key not in self._watches or self._watches[key].may_have_changed(value, step):
                self._note_change(changes, key, value, new_labels)
        for key in sorted(self._first_keys - present.keys() - self._with_opaque):
            changes.values[key] = ABSENT
        return changes

    def restore(self, changes: Changes) -> None:
        """Sets all that can be carried, to its changed value or else to its first one."""
        decoder = Decoder(self._layers, self._originals)
        present = dict(self._items())
        later = [key for key in present.keys() - self._first_keys if not self.holds_opaque(present[key])]
        for key, node in (dict.fromkeys(later, ABSENT) | self._firsts | changes.values).items():
            if type(node) in SCALARS and self._began_otherwise(key, changes):
                continue  # What differs between two new copies, as a clock's reading does, is each one's own.
            is_passed_over = not self._key(*_split(key))
            if key in changes.uncarried or is_passed_over or self.holds_opaque(present.get(key)):
                continue
            self.set(key, ABSENT if node == ABSENT else decoder.decode(node))

    def unseeded(self, changes: Changes) -> list[str]:
        """Returns the generators in use that began otherwise in this copy than in the one that changed."""
        return [key for key, draws in self._first_draws.items() if changes.firsts.get(key, draws) != draws]

    def value(self, key: str) -> Any:
        place, name = _split(key)
        return getattr(self._layers[place], name, None)

    def form(self, key: str) -> str:
        """Returns a text that is the same for equal values."""
        return repr(compared_form(self.value(key), self._layers)[0])

    def name(self, key: str) -> str:
        place, name = _split(key)
        return f"{type(self._layers[place]).__name__}.{name}"

    def _began_otherwise(self, key: str, changes: Changes) -> bool:
        return key in changes.firsts and repr(changes.firsts[key]) != repr(self._firsts.get(key))

    def _note_first(self, key: str, value: Any) -> None:
        if type(value) in SCALARS:
            self._firsts[key] = value
            return
        watch = Watch(value, self._layers)
        self._watches[key] = watch
        if watch.has_opaque and self.holds_opaque(value):
            self._with_opaque.add(key)
            return
        met: dict[int, tuple[str, Any]] = {}

        def label(each: Any) -> str:
            if id(each) in self._labels:
                return self._labels[id(each)]
            name, _ = met.setdefault(id(each), (f"{key}/{len(met)}", each))
            return name

        with suppress(TooLarge):
            encoder = Encoder(self._layers, label, only_compares=False)
            self._firsts[key] = encoder.encode(value)
            self._originals.update(met.values())
            self._labels.update({identity: name for identity, (name, _) in met.items()})
            if encoder.generators:
                self._first_draws[key] = xxh3_64_intdigest(repr(encoder.generators).encode())

    def _note_change(self, changes: Changes, key: str, value: Any, new_labels: dict[int, Any]) -> None:
        def label(each: Any) -> str | int:
            if id(each) in self._labels:
                return self._labels[id(each)]
            number, _ = new_labels.setdefault(id(each), (len(new_labels), each))
            return number

        self._watches.pop(key, None)
        encoder = Encoder(self._layers, label, only_compares=False)
        try:
            node = encoder.encode(value)
        except TooLarge:
            changes.uncarried.append(key)
            return
        if encoder.has_opaque or key in self._with_opaque:
            is_bare_handle = value is None or (type(node) is list and node[0] == "opaque" and not node[2])
            if not is_bare_handle:
                changes.uncarried.append(key)
        elif node != self._firsts.get(key):
            changes.values[key] = node
            if key in self._first_draws:
                changes.firsts[key] = self._first_draws[key]

    def holds_opaque(self, value: Any) -> bool:
        """Says whether a value has a part that cannot be made again.

        Its objects must be there in every copy, so that their classes need not be found.
        """
        if type(value) in SCALARS:
            return False
        numbers = itertools.count()
        alive = []

        def label(each: Any) -> str:
            alive.append(each)
            return str(next(numbers))

        encoder = Encoder(self._layers, label, only_compares=True)
        encoder.encode(value)
        return encoder.has_opaque

    def _items(self) -> Iterator[tuple[str, Any]]:
        for place in self._places:
            layer = self._layers[place]
            keys = self._keys[place]
            for name, value in vars(layer).items():
                key = keys[name] if name in keys else self._key(place, name)
                if key:
                    yield key, value
            for name in slots_of(layer):
                if hasattr(layer, name) and self._key(place, name):
                    yield f"{place}.{name}", getattr(layer, name)

    def _key(self, place: int, name: str) -> str | None:
        """Returns an attribute's key, or None for one that is passed over."""
        kind = type(self._layers[place])
        is_passed_over = (
            NOT_STATE.fullmatch(name)
            or HANDLE.fullmatch(name)
            or is_ignored(f"{kind.__name__}.{name}", self._ignored)
            or (is_gymnasiums(kind) and name != "func" and not self._of_gymnasium)
        )
        self._keys[place][name] = None if is_passed_over else f"{place}.{name}"
        return self._keys[place][name]

    def set(self, key: str, value: Any) -> None:
        place, name = _split(key)
        layer = self._layers[place]
        if value is ABSENT:
            with suppress(AttributeError):
                object.__delattr__(layer, name)
        elif name in slots_of(layer):
            object.__setattr__(layer, name, value)
        else:
            vars(layer)[name] = value


def is_gymnasiums(kind: type) -> bool:
    """Says whether a class is Gymnasium's own.

    Of what those keep between episodes, `carrier.KEPT` has all that matters.
    """
    return kind.__module__.startswith(("gymnasium.", "gym.", "shimmy.openai_gym"))


def is_ignored(name: str, patterns: Sequence[str]) -> bool:
    """Says whether a name fits a pattern, which may leave out the class or module in front."""
    return any(fnmatchcase(name, each) or fnmatchcase(name, f"*.{each}") for each in patterns)


def _split(key: str) -> tuple[int, str]:
    place, _, name = key.partition(".")
    return int(place), name
