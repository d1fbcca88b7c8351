"""Checks at each call, in a few microseconds, that the state which a search has found is still the same."""

from itertools import compress
from operator import attrgetter, getitem, is_, is_not

import torch

from harness.compiler import places
from harness.compiler.places import Place, Search

_address = torch.Tensor.data_ptr
_needs_gradient = attrgetter("requires_grad")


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
    """

    def __init__(self, search: Search, followed: set[str]) -> None:
        self.search = search
        self.followed = search.followed_places(followed)
        self.addresses = self._all_addresses()
        self._kinds = [places.number_kind(place.value) for place in self.followed]
        self._empty = [each for each in search.sized if not each]
        self._filled = [each for each in search.sized if each]
        self._sizes = list(map(len, self._filled))
        self._contents = [
            (value, places.contents(value))
            for _, value in search.objects
            if isinstance(value, places.CONTENTS)
        ]
        changing = [place for place in search.places if not isinstance(place.owner, tuple)]
        self._unset = [place for place in changing if place.value is places.MISSING]
        apart = {*self.followed, *self._unset}
        self._reader = Reader([place for place in changing if place not in apart])
        self._values = [place.value for place in self._reader.places]
        self._layouts = {place: places.layout(place.value) for place in search.tensors}
        self._sharing = places.sharing([place.value for place in search.tensors])
        self._note_tensors()

    def numbers(self) -> list[object] | None:
        """Returns the values of the followed numbers, or None if anything else has changed."""
        if any(self._empty) or list(map(len, self._filled)) != self._sizes:
            return None
        try:
            values = self._reader.read()
            numbers = [place.get() for place in self.followed]
        except (LookupError, AttributeError, ValueError):
            return None
        if list(map(places.number_kind, numbers)) != self._kinds:
            return None
        if list(map(_needs_gradient, self._tensors)) != self._needs_gradients:
            return None
        if list(map(_address, self._tensors)) != self._addresses:
            return None
        if not all(map(is_, values, self._values)) and not self._take_over(values):
            return None
        for value, before in self._contents:
            if places.contents(value) != before:
                return None
        for place in self._unset:
            if place.get() is not places.MISSING:
                return None
        return numbers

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
                if value.requires_grad or isinstance(value, torch.nn.Parameter):  # It has places of its own.
                    return False
                if places.layout(value) != self._layouts[place]:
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
            self.addresses = self._all_addresses()
            self._note_tensors()
        self._values = values
        return True

    def _all_addresses(self) -> list[int]:
        tensors = [place.value for place in self.search.tensors]
        return [each.untyped_storage().data_ptr() if places.has_memory(each) else 0 for each in tensors]

    def _note_tensors(self) -> None:
        distinct = {id(place.value): place.value for place in self.search.tensors}
        self._tensors = list(filter(places.has_memory, distinct.values()))
        self._addresses = list(map(_address, self._tensors))
        self._needs_gradients = list(map(_needs_gradient, self._tensors))
