"""Tells whether a value is still what it was, at a cost that stays small beside the env's steps."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.envs.lasting.encoding import Encoder, Node, digest_of
from harness.util.units import KIB, MIB

# The time to look at one entry, as the bytes of an array that are hashed in that time.
QUICK_ENTRY_BYTES = 64
SLOW_ENTRY_BYTES = 4 * KIB
# A value that costs more than FREE_BYTES is looked at once in as many steps as its cost asks for.
FREE_BYTES = MIB
BYTES_PER_STEP = 32 * KIB
FIRST_LOOKS = 3  # These are never put off.


def compared_form(value: Any, layers: Sequence[Any]) -> tuple[Node, Encoder]:
    """Encodes a value of any size, with digests in place of its arrays."""
    labels: dict[int, int] = defaultdict(itertools.count().__next__)
    alive = []  # An id may be used again once its object is gone.

    def label(each: Any) -> int:
        alive.append(each)
        return labels[id(each)]

    encoder = Encoder(layers, label, only_compares=True)
    return encoder.encode(value), encoder


class Watch:
    """Holds the first form of one value.

    Plain containers are compared with shallow copies, which takes no Python code for each entry. A value with
    an opaque part is encoded again, since a copy would keep that part alive when the env drops it.
    """

    def __init__(self, value: Any, layers: Sequence[Any]) -> None:
        self._layers = layers
        form, encoder = compared_form(value, layers)
        self.has_opaque = encoder.has_opaque
        self._is_quick = not (encoder.has_opaque or encoder.mutables is None or isinstance(value, np.ndarray))
        entry_bytes = QUICK_ENTRY_BYTES if self._is_quick else SLOW_ENTRY_BYTES
        self._cost_bytes = encoder.array_bytes + encoder.entries * entry_bytes
        self._looks = 0
        self._last_step = 0
        if self._is_quick:
            mutables = encoder.mutables or []
            self._value = value
            self._containers = [each for each in mutables if not isinstance(each, np.ndarray)]
            self._copies = [
                dict(each) if isinstance(each, dict) else copy.copy(each) for each in self._containers
            ]
            self._arrays = [each for each in mutables if isinstance(each, np.ndarray)]
            self._digests = list(map(digest_of, self._arrays))
        else:
            self._text = repr(form)  # As text, a NaN equals itself.

    def may_have_changed(self, value: Any, step: int) -> bool:
        """Says whether the value differs from its first form, as far as this call can afford to look.

        `step` counts the env's steps. Another object with the same contents may count as a change.
        """
        if self._is_quick and value is not self._value:
            return True
        is_costly = self._cost_bytes > max(FREE_BYTES, (step - self._last_step) * BYTES_PER_STEP)
        if is_costly and self._looks >= FIRST_LOOKS:
            return False
        self._looks += 1
        self._last_step = step
        if not self._is_quick:
            return repr(compared_form(value, self._layers)[0]) != self._text
        try:
            is_same = self._containers == self._copies
        except (RuntimeError, ValueError):  # An entry was replaced by an array.
            return True
        return not is_same or list(map(digest_of, self._arrays)) != self._digests
