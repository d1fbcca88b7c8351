"""What is left for a demand, beside the claims and those who came first. Pure.

All that an earlier waiter needs is set aside for it, so a later demand goes first only if it delays nobody.
There are two exceptions, without which the line could stand still for ever:

- Nothing is set aside for a waiter that would not fit even if the other runs were gone.
- A reserve, such as a sweep's own, ends only after its dependents: the sweep's probes and jobs. So they
  pass a waiter that needs a reserve to end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from harness.util.units import show_bytes

MAX_NAMED = 4
MAX_NAME_CHARACTERS = 300


def _printable(name: object) -> str:
    """Returns a name that any user may have written, in a form that is safe to show."""
    return "".join(character for character in str(name)[:MAX_NAME_CHARACTERS] if character.isprintable())


Count = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, BeforeValidator(_printable)]


class Held(BaseModel):
    """A claim, as its file has it.

    An installed harness counts a newer one's claim by `name`, `memory_bytes` and `gpus`, so keep those.
    """

    model_config = ConfigDict(strict=True, frozen=True)

    version: int
    name: Name
    memory_bytes: Count
    used_bytes: Count
    gpus: list[str]
    is_reserve: bool = False
    slurm_job: str = ""


class Waiter(BaseModel):
    """A demand that waits in line, as its file has it."""

    model_config = ConfigDict(strict=True, frozen=True)

    version: int
    name: Name
    place: Count
    needed_bytes: Count
    unheld_bytes: Count  # as it sees the machine, with its own runtime and limits
    gpu_count: Count
    usable_gpus: list[str]
    is_dependent: bool
    slurm_job: str = ""


@dataclass(frozen=True)
class Room:
    unheld_bytes: int  # what would be free if the other runs were gone
    claims: Sequence[Held]
    ahead: Sequence[Waiter]
    unreadable: Sequence[str]  # live claims of unknown size, each of which may hold everything

    @property
    def free_bytes(self) -> int:
        if self.unreadable:
            return 0
        return max(0, self.unheld_bytes - self._held_bytes - self._awaited_bytes)

    def free_gpus(self, usable: Sequence[str]) -> list[str]:
        taken = {gpu for claim in self.claims for gpu in claim.gpus}
        for waiter in self.ahead:
            untaken = [gpu for gpu in waiter.usable_gpus if gpu not in taken]
            taken.update(untaken[: waiter.gpu_count])
        return [gpu for gpu in usable if gpu not in taken]

    @property
    def others(self) -> str:
        """Returns sentences on who has the rest, each with a space before it."""
        text = ""
        if self.claims:
            names = sorted(claim.name for claim in self.claims)
            text += f" Other runs hold {show_bytes(self._held_bytes)}: {_some(names)}."
        if self.ahead:
            names = [waiter.name for waiter in self.ahead]
            text += (
                f" Runs that came first wait in line for {show_bytes(self._awaited_bytes)}: {_some(names)}."
            )
        if self.unreadable:
            text += (
                f" This harness cannot read the claim {_some(self.unreadable)}, so all memory counts as held "
                "until that run ends. A newer harness may be able to."
            )
        return text

    @property
    def _held_bytes(self) -> int:
        return sum(claim.memory_bytes for claim in self.claims)

    @property
    def _awaited_bytes(self) -> int:
        return sum(waiter.needed_bytes for waiter in self.ahead)


def served_first(
    earlier: Sequence[Waiter], claims: Sequence[Held], *, is_dependent: bool
) -> Iterator[Waiter]:
    """Yields those of the earlier waiters that a demand must leave room for."""
    sizes = [claim.memory_bytes for claim in claims if claim.is_reserve]
    reserved_gpus = {gpu for claim in claims if claim.is_reserve for gpu in claim.gpus}
    is_held_up = False
    for waiter in sorted(earlier, key=lambda each: each.place):
        least_bytes = waiter.needed_bytes
        if waiter.is_dependent:  # Its own reserve outlasts it, and may be the largest.
            least_bytes += max(sizes, default=0)
        if least_bytes > waiter.unheld_bytes:
            continue
        needs_a_reserve_to_end = (
            waiter.needed_bytes + sum(sizes) > waiter.unheld_bytes
            or len(set(waiter.usable_gpus) - reserved_gpus) < waiter.gpu_count
            or (is_held_up and not waiter.is_dependent)  # It stands behind one that does.
        )
        is_held_up |= needs_a_reserve_to_end
        if not (is_dependent and needs_a_reserve_to_end):
            yield waiter


def _some(names: Sequence[str]) -> str:
    text = ", ".join(names[:MAX_NAMED])
    if len(names) > MAX_NAMED:
        text += f" and {len(names) - MAX_NAMED} more"
    return text
