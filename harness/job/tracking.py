"""The part of a checkpoint that holds what `run.track` was given, with its weights and gradients."""

from collections.abc import Callable, Mapping
from types import FrameType, MappingProxyType
from typing import Any

import numpy as np

from harness.config.schema import Config
from harness.errors import Refused
from harness.job import seeding
from harness.job.parts import Part
from harness.job.state import Tracked, gradients
from harness.job.status import Status
from harness.job.trail import digest
from harness.storage.checkpoints import without_plain_state
from harness.util import trees
from harness.util.trees import State

LOST_REMEDY = (
    "Keep it as plain data, or give its owner state_dict() and load_state_dict(). If training does not "
    "depend on it, name it to job.leave_out()."
)

Weights = dict[str, np.ndarray]


class TrackedPart(Part):
    def __init__(self, config: Config, status: Status, *, has_new_code: bool) -> None:
        self.own_weights: Callable[[], Weights] | None = None  # in place of all tracked modules
        self.convolves = False  # whether any weight is a convolution's
        self._config = config
        self._status = status
        self._has_new_code = has_new_code
        self._tracked = Tracked()
        self._callers: dict[str, FrameType] = {}  # for each tracked name, where it is a variable too
        self._early_parameters: seeding.EarlyParameters | None = None
        self._unbounded: list[str] = []  # the weights that held an infinity from the start, as a mask does
        # These three are the checkpoint's, until the first turn.
        self._saved_values: State = {}
        self._saved_slots: State = {}
        self._saved_gradients: State = {}

    @property
    def values(self) -> Mapping[str, Any]:
        """The tracked objects, by name."""
        return MappingProxyType(self._tracked.values)

    def start(self, state: State) -> None:
        config = self._config
        if not state:
            if seeding.mixes_seeds(config) and config.agent.uses_env_spaces:
                self._early_parameters = seeding.EarlyParameters()
            return
        self._unbounded = state["unbounded"]
        self.convolves = state["convolves"]
        self._saved_gradients = state["gradients"]
        self._saved_values = state["tracked"]
        self._saved_slots = state["found"]
        if self._has_new_code or state["total_steps"] != config.train.steps:
            # The setup may now work out other numbers, and those that training never changed must stand.
            self._saved_slots = self._saved_slots | {"numbers": {}}

    def add(self, values: dict[str, Any], caller: FrameType | None = None) -> None:
        """Tracks objects, and restores them. `caller` is the frame in which they may be variables too."""
        self._status.require_setup("track")
        self._tracked.add(values, self._saved_values, self._saved_slots)
        if caller:
            self._callers |= dict.fromkeys(values, caller)

    def replace(self, **values: Any) -> None:
        """Tracks objects at any time, in place of any that have the same names.

        Before the loop, they are restored as by `add`.
        """
        self._tracked.replace(values)
        for name in values:
            self._callers.pop(name, None)
        self._tracked.restore_some(values, self._saved_values, self._saved_slots)

    def restore_reached(self) -> None:
        """Restores the closures and globals that the tracked objects reach, for code in the setup."""
        if self._saved_slots:
            self._tracked.restore_found(self._saved_slots)

    def end_setup(self) -> Weights:
        """Restores all that the tracked objects reach, which the setup may have set again since `add`.

        Returns the weights.
        """
        untracked = sorted(self._saved_values.keys() - self._tracked.values.keys())
        if untracked:
            raise Refused(
                f"The checkpoint has {untracked[0]}, which this start has not tracked. Track it always."
            )
        self._callers = {name: frame for name, frame in self._callers.items() if self._is_bound(name)}
        if self._early_parameters:
            self._early_parameters.refuse_any_of(self._tracked.capture().parameters())
        seeding.catch_up()
        if not self._status.is_resumed:
            seeding.mix_generators(value for _, value in self._tracked.capture().seen.values())
        self._tracked.begin(self._saved_slots)
        for reason in self._tracked.lost:
            self._status.inexact(f"{reason} {LOST_REMEDY}")

        weights = self.weights()
        # Later starts keep these answers, though a lazy layer then has weights.
        if not self._status.is_resumed:
            self._unbounded = list(trees.non_finite(weights))
            self.convolves = any(array.ndim > 2 for array in without_plain_state(weights).values())
        return weights

    def begin(self) -> None:
        if self._saved_gradients:
            gradients.load(self._tracked.capture().parameters(), self._saved_gradients)
        self._saved_values = {}
        self._saved_slots = {}
        self._saved_gradients = {}

    def reload(self, state: State) -> None:
        """Puts a checkpoint back into what is tracked so far, as a restart would."""
        saved = {name: tree for name, tree in state["tracked"].items() if name in self._tracked.values}
        self._tracked.restore(saved)
        self._tracked.restore_found(state["found"])

    def weights(self) -> Weights:
        """Returns the present weights. Refuses if a tracked variable has been given another object."""
        for name, frame in self._callers.items():
            if name in frame.f_locals and not self._is_bound(name):
                raise Refused(
                    f"The variable {name} is no longer the object that was tracked, so a restart would "
                    "lose it. Change it in place, as with += or load_state_dict(), or keep it in a dict."
                )
        if self.own_weights:
            return self.own_weights()
        return self._tracked.capture().weights()

    def fingerprints(self) -> dict[str, int]:
        if self.own_weights:
            return {"weights": digest(without_plain_state(self.own_weights()))}
        digests = {}
        captured = self._tracked.capture()
        if captured.networks:
            digests["weights"] = digest(captured.weights())
        # Tracked numbers may be a clock's readings, so they count only where no array is tracked.
        _, arrays = trees.split(captured.tree)
        digests["tracked"] = digest(arrays or captured.tree)
        return digests

    def save(self) -> State:
        weights = self.weights()
        search = self._tracked.search()
        return {
            "tracked": search.tree,
            "found": self._tracked.found(search),
            "weights": weights,
            "unbounded": self._unbounded,
            "convolves": self.convolves,
            "gradients": gradients.save(search.parameters()),
        }

    def untrained_state(self, weights: Weights) -> State:
        """Returns a checkpoint of step 0 with every slot in it, changed or not, for a fork to compare."""
        search = self._tracked.search()
        slots = {path: slot.stored() for path, slot in search.slots.items()}
        return {
            "step": 0,
            "tracked": search.tree,
            "found": {"changed": slots},
            "weights": weights,
            "unbounded": self._unbounded,
        }

    def _is_bound(self, name: str) -> bool:
        """Says whether the caller's variable of this name is the tracked object."""
        return self._callers[name].f_locals.get(name) is self._tracked.values[name]
