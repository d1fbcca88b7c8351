"""Describes what an env's wrappers do to observations and actions, as data that needs no Gymnasium.

`wrappers.py` finds it beside the env, and `harness.rl.conversions` carries it out in torch.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from harness.errors import Refused

ASK_FOR_WRAPPED = (
    "For a policy that takes the wrapped env's observations and gives its actions, add --wrapped, or in "
    "Python wrapped=True."
)

Path = list[str | int]  # the keys that lead to one array of a nested observation or action
Numbers = dict[str, list[float]]  # Each is a flat array, or one number that stands for all of its entries.

ObservationKind = Literal[
    "raw",
    "time",
    "cast",
    "reshape",
    "affine",
    "normalize",
    "one_hot",
    "join",
    "grayscale",
    "resize",
    "discretize",
    "stack",
    "delay",
]


class Node(BaseModel):
    """One array on the way from the raw env's observation to the agent's, and how its inputs give it."""

    kind: ObservationKind
    shape: tuple[int, ...]
    dtype: str
    inputs: list["Node"] = []
    numbers: Numbers = {}
    path: Path = []  # of a raw array
    statistics: str = ""  # of a normalizer: the name under which a policy holds them

    def walk(self) -> Iterator["Node"]:
        """Yields all that this array is made from, and then the array itself."""
        for each in self.inputs:
            yield from each.walk()
        yield self


class ActionStep(BaseModel):
    """What one wrapper does to an action. The shape and the dtype are those that it passes on."""

    kind: Literal["clip", "affine", "bin_centres"]
    shape: tuple[int, ...]
    dtype: str
    numbers: Numbers


class Wrappers(BaseModel):
    """All that lies between the raw env and the agent. With its defaults, nothing does."""

    observation: dict[str, Node] = {}  # by the names of the spec's parts
    actions: list[ActionStep] = []  # in the order in which they act
    carried: list[str] = []  # the wrappers that those two stand for
    unknown: list[str] = []  # Only playing the env shows whether these change observations or actions.
    rewards: list[str] = []  # Gymnasium's wrappers that change rewards, and their subclasses
    obstacle: str | None = None  # why no policy can be made for the raw env
    part_of_env: str | None = None  # a wrapper that the raw env is taken to include

    @property
    def change_nothing(self) -> bool:
        return not (self.carried or self.unknown or self.obstacle)

    def require_no_obstacle(self) -> None:
        if self.obstacle:
            raise Refused(f"There can be no policy for the raw env: {self.obstacle}. {ASK_FOR_WRAPPED}")


def part_at(tree: Any, path: Sequence[Any]) -> Any:
    """Follows a path into a nested observation or action. A path holds any key but a number as text."""
    for key in path:
        if isinstance(tree, Mapping) and key not in tree:
            tree = {str(each): inner for each, inner in tree.items()}
        tree = tree[key]
    return tree
