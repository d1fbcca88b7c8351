"""Brings an env to the state of a record, and says what of that state could not be brought.

A new env is first reset as the recorded one was at first, so that it has started its simulator and made what
it makes only once. Only then are its attributes set, and so a flag such as `is_connected` is never touched.
"""

import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.envs.checks.checked import CheckedEnv
from harness.envs.lasting.attributes import Attributes
from harness.envs.lasting.found import Record

TRIAL_STEPS = 8
NOT_CARRIED = "{} is too large to carry, or holds more than plain data"
UNSEEDED = "{} is a random generator that no seed decides"
FAILED = "the env failed when it was given {} back"


class Restorer:
    """Gives one env a record's state.

    `make_anew` replaces the env, and `seed_streams` seeds the global random streams as for a reset.
    """

    def __init__(
        self, env: CheckedEnv, make_anew: Callable[[], CheckedEnv], seed_streams: Callable[[int], None]
    ) -> None:
        self._env = env
        self._make_anew = make_anew
        self._seed_streams = seed_streams

    def restore(self, content: bytes) -> None:
        record = Record.unpacked(content)
        if record.first_seed is None and self._env.evaluates:  # Each episode must begin from the same state.
            record.first_seed = 0
        found = self._env.found
        if found.attributes and found.first_seed != record.first_seed:
            self._env = self._make_anew()
            found = self._env.found
        if not found.attributes:
            for call in record.early_calls[len(found.early_calls) :]:
                self._env.call(call)
            if record.first_seed is not None:
                self._reset(record.first_seed)
        self._env.cut_short()
        for call in record.latest_calls.values():
            self._env.call(call)
        if found.attributes:
            found.attributes.restore(record.changes)
        found.current = content

    def restore_and_check(self, content: bytes) -> list[str]:
        """Restores a training env that was just made.

        Returns a phrase for each piece of state that is lost.
        """
        self.restore(content)
        record = Record.unpacked(content)
        attributes = self._env.found.attributes
        if not attributes:
            return []
        losses = [UNSEEDED.format(attributes.name(key)) for key in attributes.unseeded(record.changes)]
        try:
            self._try_resets(attributes, record)
        except Exception as error:
            traceback.print_exception(error)
            self._env = self._make_anew()
            self._env.found.current = content
            return [FAILED.format(", ".join(map(attributes.name, record.changes.values))[:200])]
        self.restore(content)
        lasting = [key for key in record.changes.uncarried if not self._env.found.process.renewed[key]]
        return losses + [NOT_CARRIED.format(attributes.name(key)) for key in lasting]

    def _try_resets(self, attributes: Attributes, record: Record) -> None:
        """Finds out which attributes that were not carried are renewed by each reset, and so are no loss.

        Such a one is the same after two resets with one seed, though it was changed or replaced between them.
        The first env of a process also shows here whether it can be reset with the state that it was given.
        """
        assert record.first_seed is not None
        process = self._env.found.process
        unknown = [key for key in record.changes.uncarried if key not in process.renewed]
        if not (unknown or (record.changes.values and not process.has_restored)):
            return
        self._reset(record.first_seed)
        process.has_restored = True
        if not unknown:
            return
        first = {key: attributes.form(key) for key in unknown}
        objects = {key: _reference(attributes.value(key)) for key in unknown}
        self._reset(record.first_seed + 1)
        replaced = {key for key in unknown if objects[key]() is not attributes.value(key)}
        del objects
        for action in self._env.spec.actions.draw(TRIAL_STEPS, np.random.default_rng(0)):
            if self._env.step(action).done:
                break
        moved = {key for key in unknown if attributes.form(key) != first[key]}
        self._env.cut_short()
        attributes.restore(record.changes)
        self._reset(record.first_seed)
        for key in unknown:
            is_new_handle = key in replaced and attributes.holds_opaque(attributes.value(key))
            is_back = key in replaced | moved and attributes.form(key) == first[key]
            process.renewed[key] = is_new_handle or is_back

    def _reset(self, seed: int) -> None:
        self._seed_streams(seed)
        self._env.reset(seed, None)


def _reference(value: Any) -> Callable[[], Any]:
    """Returns a weak reference where it can, since an env may count on an old simulator's being freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
