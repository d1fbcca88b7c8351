"""What the harness must know of a key, beside its type. Each fact stands on the key's field in the schema.

    timeout_s: Annotated[Amount, Fact.RESUMABLE, Fact.SAME_FOOTPRINT]

A key with no facts gets the safe treatment: it decides the result, reaches the workers, and is probed. A fact
on a section holds for all of its keys. The module `keys` answers questions about them.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, get_args

from pydantic.fields import FieldInfo


class Fact(Enum):
    # A resume may change it. It moves the time that a run takes, or where it ends, and never a weight.
    RESUMABLE = auto()
    # Only the host reads it, so a worker sees its default.
    HOST_ONLY = auto()
    # It cannot move what the probe measures, so a sweep over it probes once.
    SAME_FOOTPRINT = auto()
    # DQN, PPO, SAC and TD3 copy it into nothing that they save, so a fork leaves their state as it is.
    NOT_IN_STATE = auto()
    # The replay or the saved episodes are laid out by it, so a fork cannot change it.
    FIXED_IN_FORK = auto()
    # A search may vary it. Trials share their caps, image, code and length.
    SEARCHABLE = auto()
    # It says where or how a run ran, so a pack has its default.
    NOT_PACKED = auto()
    # It names files or folders, so a URL is refused.
    PATH = auto()
    # It holds names, paths or source code, in which a word such as `token` is no secret.
    NO_SECRET = auto()

    # The rest say how an override is read.

    # Its value is taken as typed, so that `run.name=007` or a path with brackets needs no quotes.
    VERBATIM = auto()
    # The same, except that in a sweep a comma separates its values.
    TEXT = auto()
    # It takes any key below it, with no `+`.
    OPEN = auto()
    # It is given to the user's env or to RLlib, which may need a tuple or an array.
    ARGUMENTS = auto()
    # One value of it is a list. So from Python, only a list of lists is swept.
    LIST = auto()


def fields(kind: Any, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields each key of a section, or of a union of sections, with its field. Inner sections follow."""
    for choice in get_args(kind):
        yield from fields(choice, prefix)
    for name, field in getattr(kind, "model_fields", {}).items():
        yield prefix + name, field
        yield from fields(field.annotation, f"{prefix}{name}.")
