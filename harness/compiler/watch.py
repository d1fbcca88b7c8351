"""Checks at each call, in a few microseconds, that the state which a search has found is still the same."""

from collections import Counter
from itertools import chain, compress
from operator import getitem, is_, is_not

import torch

from harness.compiler import places, words
from harness.compiler.places import Place, Search
from harness.compiler.words import Words

CALLS_BETWEEN_COPIES = 4096  # An object that has changed only once gets back among the words.


class Reader:
    """Reads many places with no Python code between two. `places` has them in the order of its values."""

    def __init__(self, chosen: list[Place]) -> None:
        items = [place for place in chosen if not place.is_attribute]
        attributes = [place for place in chosen if place.is_attribute]
        self.places = items + attributes
        self._items = [place.owner for place in items], [place.key for place in items]
        self._attributes = [place.owner for place in attributes], [place.key for place in attributes]

    def read(self) -> list[object]:
        return [*map(getitem, *self._items), *map(getattr, *self._attributes)]


class Watch:
    """Another tensor of the same layout may take a tensor's place, and a followed number may change.

    The search's places then have the new tensors, and `addresses` becomes a new list.
    What `Words` vouches for is not read.
    """

    def __init__(self, search: Search, followed: set[str]) -> None:
        self.search = search
        self.followed = search.followed_places(followed)
        self.addresses = self._all_addresses()
        self._kinds = [places.number_kind(place.value) for place in self.followed]
        self._sized = [(each, len(each)) for each in search.sized]
        self._contents = [
            (value, places.contents(value))
            for _, value in search.objects
            if isinstance(value, places.CONTENTS)
        ]
        changing = [place for place in search.places if not isinstance(place.owner, tuple)]
        self._unset = [place for place in changing if place.value is places.MISSING]
        apart = {*self.followed, *self._unset}
        self._fixed = [place for place in changing if place not in apart]
        counts = Counter(id(place.owner) for place in changing)
        read_whole = [
            each for each in search.sized if isinstance(each, dict) and 1 < len(each) == counts[id(each)]
        ]
        self._orders = [(each, list(each)) for each in read_whole]
        self._layouts = {place: places.layout(place.value) for place in search.tensors}
        self._marks = {place: _marks(place.value) for place in search.tensors}
        self._sharing = places.sharing([place.value for place in search.tensors])
        self._words = Words([])
        self._calls_to_copy = 1
        self._choose_what_is_read()

    def numbers(self) -> list[object] | None:
        """Returns the values of the followed numbers, or None if anything else has changed."""
        if not self._words.are_same():
            self._words.drop_changed()
            self._choose_what_is_read()
        if self._containers and list(map(len, self._containers)) != self._sizes:
            return None
        if self._dicts and not all(map(is_, chain.from_iterable(self._dicts), self._keys)):
            return None
        try:
            values = self._reader.read()
        except (LookupError, AttributeError, ValueError):
            return None
        if self._tensors and list(map(_marks, self._tensors)) != self._tensor_marks:
            return None
        if not all(map(is_, values, self._values)) and not self._take_over(values):
            return None
        for value, before in self._contents:
            if places.contents(value) != before:
                return None
        for place in self._unset:
            if place.get() is not places.MISSING:
                return None
        self._calls_to_copy -= 1
        if not self._calls_to_copy:
            self._copy_words()
        return self._followed_numbers() if self.followed else []

    def _followed_numbers(self) -> list[object] | None:
        try:
            numbers = [place.get() for place in self.followed]
        except LookupError:
            return None
        return numbers if list(map(places.number_kind, numbers)) == self._kinds else None

    def _copy_words(self) -> None:
        """Copies the words of a state that has just been found the same."""
        owners = [place.owner for place in self._fixed if not place.is_attribute]
        tensors = [place.value for place in self.search.tensors]
        self._words = Words([*owners, *self.search.sized, *tensors])
        self._calls_to_copy = CALLS_BETWEEN_COPIES
        self._choose_what_is_read()

    def _choose_what_is_read(self) -> None:
        covered = self._words.covered
        self._containers = [each for each, _ in self._sized if id(each) not in covered]
        self._sizes = [size for each, size in self._sized if id(each) not in covered]
        self._dicts = [each for each, _ in self._orders if id(each) not in covered]
        self._keys = [key for each, keys in self._orders if id(each) not in covered for key in keys]
        self._reader = Reader([place for place in self._fixed if not _is_covered(place, covered)])
        self._values = [place.value for place in self._reader.places]
        # A tensor in a place that is read may be replaced by one that the words know nothing of.
        read = {place for place in self._reader.places if _can_be_replaced(place.value)}
        self._tensor_places = [
            place for place in self.search.tensors if place in read or id(place.value) not in covered
        ]
        self._note_tensors()

    def _take_over(self, values: list[object]) -> bool:
        """Accepts these values, if they differ only by equal constants and by tensors of the same layout."""
        changed = list(
            compress(zip(self._reader.places, values, strict=True), map(is_not, values, self._values))
        )
        tensors = {}
        for place, value in changed:
            if type(value) is not type(place.value):
                return False
            if isinstance(value, torch.Tensor):
                if not _can_be_replaced(value) or places.layout(value) != self._layouts[place]:
                    return False
                tensors[place] = value
            elif not (isinstance(value, places.CONSTANTS) and repr(value) == repr(place.value)):
                return False
        if tensors:
            if (
                places.sharing([tensors.get(place, place.value) for place in self.search.tensors])
                != self._sharing
            ):
                return False
            for place, tensor in tensors.items():
                place.value = tensor
                self._marks[place] = _marks(tensor)
            self.addresses = self._all_addresses()
            self._note_tensors()
        self._values = values
        return True

    def _all_addresses(self) -> list[int]:
        tensors = [place.value for place in self.search.tensors]
        return [each.untyped_storage().data_ptr() if places.has_memory(each) else 0 for each in tensors]

    def _note_tensors(self) -> None:
        distinct = {id(place.value): place for place in self._tensor_places}
        self._tensors = [place.value for place in distinct.values()]
        self._tensor_marks = [self._marks[place] for place in distinct.values()]


def _marks(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns what can change in a tensor while it stays the same object."""
    try:
        return tensor.data_ptr(), tensor.requires_grad, tensor.shape, tensor.stride(), tensor.dtype
    except (RuntimeError, ValueError):  # It is lazy or sparse.
        return ()


def _can_be_replaced(value: object) -> bool:
    """Says whether this is a tensor with no places of its own."""
    return isinstance(value, torch.Tensor) and not (
        value.requires_grad or isinstance(value, torch.nn.Parameter)
    )


def _is_covered(place: Place, covered: set[int]) -> bool:
    if place.is_attribute and not (
        isinstance(place.owner, torch.Tensor) and place.key in words.TENSOR_ATTRIBUTES
    ):
        return False
    return id(place.owner) in covered
