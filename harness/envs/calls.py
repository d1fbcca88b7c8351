"""Carries out a script's calls of an env's methods, and its reading and setting of attributes."""

from typing import Any, Literal, NamedTuple

from harness.envs.transport import wire
from harness.envs.wrapping.layers import layers_of
from harness.errors import Refused
from harness.util import trees

# "ask" calls a method that is known to change nothing, so that a restart need not repeat it.
Kind = Literal["call", "ask", "get", "has", "set"]
READ_ONLY = ("ask", "get", "has")
Answer = tuple[Literal["value", "missing", "failed"], Any]

OURS_TO_CALL = ("reset", "step", "close", "seed")


class Call(NamedTuple):
    """One call, read or write of an env's attribute, in a form that can be sent and stored."""

    kind: Kind
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def subject(self) -> str:
        """Returns what the call sets, so that set_param("mass", 1) and set_param("g", 9) are told apart."""
        names = [each for each in self.arguments[:-1] if isinstance(each, str)]
        return " ".join([self.kind, self.name, *names, *sorted(self.keywords)])

    def packed(self) -> bytes:
        if self.kind == "call" and self.name in OURS_TO_CALL:
            raise Refused(
                f"The harness calls the envs' {self.name}() itself, so that a restart can repeat it."
            )
        try:
            return wire.encode(tuple(self))
        except TypeError as error:
            raise Refused(
                f"The envs' {self.name} can be given numbers, text, arrays, lists, tuples and dicts: {error}."
            ) from None

    @staticmethod
    def unpacked(content: bytes) -> "Call":
        return Call(*trees.copy(wire.decode_bytes(content)))  # The copy's arrays can be written to.


def answer(env: Any, call: Call) -> Answer:
    """Does the call on the outermost layer that has the name. A new attribute goes to the env itself."""
    layers = layers_of(env)
    owner = next((layer for layer in layers if hasattr(layer, call.name)), None)
    try:
        if call.kind == "set":
            setattr(owner or env.unwrapped, call.name, call.arguments[0])
            return "value", None
        if call.kind == "has":
            return "value", owner is not None
        if owner is None:
            return "missing", f"The env has no attribute {call.name}."
        value = getattr(owner, call.name)
        if call.kind in ("call", "ask") and callable(value):
            value = value(*call.arguments, **call.keywords)
    except Exception as error:
        return "failed", f"The env's {call.name} raised {error!r:.300}."
    try:
        return "value", trees.copy(value)
    except TypeError as error:
        return "failed", f"The env's {call.name} gives what cannot leave its process: {error}."


def value_of(answer: Answer) -> Any:
    """Returns the value of an answer, or raises the error that it stands for."""
    outcome, value = answer
    if outcome == "missing":
        raise AttributeError(value)
    if outcome == "failed":
        raise Refused(value)
    return value


def plain_values(info: dict[Any, Any]) -> dict[str, Any]:
    """Returns a copy of an env's `info`, without the values that cannot leave its process."""
    values = {}
    for key, value in info.items():
        try:
            values[key] = trees.copy(value)
        except TypeError:
            if isinstance(value, dict):
                values[key] = plain_values(value)
    return values
