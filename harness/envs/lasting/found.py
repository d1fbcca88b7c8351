"""Records the state that was found in one env, in a form that a checkpoint or the wire can hold."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

from harness.config.schema import EnvConfig
from harness.envs.lasting.attributes import Attributes, Changes, is_gymnasiums
from harness.envs.lasting.shared import SharedState
from harness.envs.wrapping.layers import layers_of
from harness.util import secret_values

AS_MADE = b""  # the record of an env that has not been reset


@dataclass
class Record:
    """All that a new copy needs to be like the env that was recorded."""

    first_seed: int | None = None  # of the env's first reset
    changes: Changes = field(default_factory=Changes)
    shared: list[str] = field(default_factory=list)  # what has changed of the state that copies share
    # A script's calls of the env's methods: all before its first reset, and since then the latest of each.
    early_calls: list[bytes] = field(default_factory=list)
    latest_calls: dict[str, bytes] = field(default_factory=dict)

    def packed(self) -> bytes:
        changes = secret_values.sealed_tree(vars(self.changes))
        return _ENCODER.encode(vars(self) | {"changes": changes}).encode()

    @staticmethod
    def unpacked(content: bytes) -> "Record":
        if content == AS_MADE:
            return Record()
        values = json.loads(content, object_hook=_from_json)
        changes = Changes(**secret_values.unsealed_tree(values["changes"]))
        return Record(**values | {"changes": changes})


@dataclass
class Process:
    """What the envs of one process have in common."""

    steps: int = 0  # that each has taken
    shared: SharedState | None = None
    has_restored: bool = False  # whether an env was reset with the state that it was given
    renewed: dict[str, bool] = field(default_factory=dict)  # for an attribute, whether each reset renews it


class FoundState:
    """Follows one env's resets and calls, so that it can make a `Record` at any time."""

    def __init__(self, env: Any, config: EnvConfig, process: Process) -> None:
        self._layers = [_holder_of_state(layer) for layer in layers_of(env)]
        self._ignored = config.ignore_state
        self.process = process
        self._places = [] if config.is_preset else _places_to_search(self._layers, config)
        self._function_modules = _function_modules(self._layers[-1], config)
        self.searches = bool(self._places or self._function_modules)
        self.attributes: Attributes | None = None
        self.first_seed: int | None = None
        self.early_calls: list[bytes] = []
        self.latest_calls: dict[str, bytes] = {}
        self.current: bytes | None = AS_MADE  # the record that the env is known to match
        self._seed: int | None = None

    def note_reset(self, seed: int) -> None:
        self._seed = seed
        self.current = None
        if self.attributes is None:
            self.first_seed = seed
            self.attributes = Attributes(self._layers, self._places, self._ignored)
            if self.searches and not self.process.shared:
                self.process.shared = SharedState(self._layers, self._function_modules, self._ignored)

    def note_call(self, subject: str, call: bytes) -> None:
        self.current = None
        if self.attributes is None:
            self.early_calls.append(call)
        else:
            self.latest_calls.pop(subject, None)  # So they stay in the order of their latest use.
            self.latest_calls[subject] = call

    def changes(self) -> Changes:
        return self.attributes.changes(self.process.steps, self._seed) if self.attributes else Changes()

    def record(self) -> bytes | None:
        """Returns the packed record, or None for an env that has nothing to record."""
        if not (self.searches or self.early_calls or self.latest_calls):
            return None
        if self.attributes is None and not self.early_calls:
            return AS_MADE
        shared = self.process.shared.changed(self.process.steps) if self.process.shared else []
        return Record(self.first_seed, self.changes(), shared, self.early_calls, self.latest_calls).packed()


def _holder_of_state(layer: Any) -> Any:
    """Returns a layer, or the user's object if the layer is one of ours that only plays that."""
    return layer.holder_of_state if hasattr(type(layer), "holder_of_state") else layer


def _function_modules(env: Any, config: EnvConfig) -> list[str]:
    """Returns the modules of the user's functions that one of our envs calls, such as a reward's."""
    names = [config.kwargs.get(key) for key in getattr(type(env), "FUNCTION_ARGUMENTS", ())]
    modules = [name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name]
    return [module for module in modules if module.partition(".")[0] != "harness"]


def _places_to_search(layers: list[Any], config: EnvConfig) -> list[int]:
    """Returns the layers whose attributes are searched.

    A layer with get_state says itself what its state is. Gymnasium's may hold a function of the user's.
    """
    places = []
    for place, layer in enumerate(layers):
        gives_state = config.carry_state and hasattr(layer, "get_state") and hasattr(layer, "set_state")
        if not gives_state and ("func" in vars(layer) or not is_gymnasiums(type(layer))):
            places.append(place)
    return places


def _from_json(values: dict[str, Any]) -> Any:
    return base64.b64decode(values["$bytes"]) if "$bytes" in values else values


_ENCODER = json.JSONEncoder(
    check_circular=False,
    separators=(",", ":"),
    default=lambda content: {"$bytes": base64.b64encode(content).decode()},
)
