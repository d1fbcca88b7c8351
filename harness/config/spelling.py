"""Letter case, which does not matter in a choice that only one option matches."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel


def as_listed(given: str, options: Collection[str]) -> str:
    """Returns the one option that differs from `given` only in letter case, or else `given`."""
    if given in options:
        return given
    alike = {option for option in options if option.casefold() == given.casefold()}
    return alike.pop() if len(alike) == 1 else given


def with_listed_choices(kind: type[BaseModel], values: Any) -> Any:
    """Returns a section's values with each choice spelled as its field lists it."""
    if not isinstance(values, dict):
        return values
    spelled = dict(values)
    for name, options in _choices(kind).items():
        if isinstance(values.get(name), str):
            spelled[name] = as_listed(values[name], options)
    return spelled


@cache
def _choices(kind: type[BaseModel]) -> dict[str, set[str]]:
    found = {name: set(_literals(field.annotation)) for name, field in kind.model_fields.items()}
    return {name: options for name, options in found.items() if options}


def _literals(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        if get_origin(annotation) is not Literal:
            yield from _literals(argument)
        elif isinstance(argument, str):
            yield argument
