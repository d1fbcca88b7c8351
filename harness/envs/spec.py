"""Describes an env's spaces as plain data: flat, named parts that need no Gymnasium."""

import math
from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from harness.config.schema import Config
from harness.envs.wrapping.conversions import Wrappers
from harness.errors import Refused
from harness.replay.layout import Field, Layout
from harness.replay.observations import Observation

DEFAULT_FPS = 20  # for the videos of an env that names no rate
MASK = "action_mask"  # the last part of an observation, under env.action_mask


class Part(Field):
    """One array of an observation. It is a vector unless it is an image or has categories."""

    image: tuple[int, int, int, int] | None = None  # its shape as planes, height, width, channels
    categories: tuple[int, ...] | None = None  # how many values each entry can take, from 0 up
    scale: float = 1.0  # the factor that brings its bounds into the range a network expects
    # Whether a picture or a part of bytes is scaled by its values. None is for a run with no such setting.
    scaling: Literal["observed", "bounds"] | None = None
    needs_channels: bool = False  # It is an image either way round, and env.channels does not say which.


class Actions(Field):
    """The actions as the agent sees them: choices count from 0, and bounded numbers run from -1 to 1.

    A mixed action is one float vector, with its choices first.
    """

    kind: Literal["discrete", "multi_discrete", "continuous", "mixed"]
    choices: tuple[int, ...] = ()
    bounded: bool = True
    space: str

    @cached_property
    def numbers(self) -> int:
        """Returns how many entries of an action are continuous."""
        return math.prod(self.shape) - len(self.choices)

    def draw(self, envs: int, rng: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """Returns a random action for each of `envs` envs, drawn with `rng` from what `mask` allows."""
        if mask is not None or self.kind == "mixed":
            chosen = self.best(rng.random((envs, sum(self.choices))), mask)
            return self.joined(chosen, rng.uniform(-1, 1, (envs, self.numbers)))
        shape = (envs, *self.shape)
        if not self.choices:
            return rng.uniform(-1, 1, shape).astype(self.dtype)
        counts = self.choices[0] if self.kind == "discrete" else self.choices
        return rng.integers(counts, size=shape).astype(self.dtype)

    def best(self, scores: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Returns the allowed choice with the highest score, for each row and each group of choices.

        `scores` and `mask` have a column for each choice of each group.
        """
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if self.kind == "discrete":
            return scores.argmax(axis=1)
        groups = np.split(scores, self.firsts[1:], axis=1)
        return np.stack([group.argmax(axis=1) for group in groups], axis=1)

    def joined(self, chosen: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Returns whole actions, from their `chosen` choices and their continuous `numbers`."""
        return np.concatenate([chosen, numbers], axis=1, dtype=self.dtype) if self.numbers else chosen

    def chosen(self, actions: np.ndarray) -> np.ndarray:
        """Returns the choices in `actions`, with a column for each group."""
        return actions.reshape(len(actions), -1)[:, : len(self.choices)].astype(np.int64)

    def are_allowed(self, actions: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Says, for each row of `actions` and each group of choices, whether `mask` allows the choice."""
        return mask[np.arange(len(mask))[:, None], self.chosen(actions) + self.firsts]

    def are_all_allowed(self, actions: np.ndarray, mask: np.ndarray) -> bool:
        """Says whether `mask` allows every choice in `actions`."""
        if len(actions) == 1 and self.kind == "discrete":
            return mask.item(int(actions.item()))
        return bool(self.are_allowed(actions, mask).all())

    def require_allowed(self, actions: np.ndarray, stacks: Observation) -> None:
        """Refuses `actions` if the mask in the observations `stacks` forbids any of them."""
        mask = mask_of(stacks)
        if mask is not None and not self.are_all_allowed(actions, mask):
            row = self.are_allowed(actions, mask).all(1).argmin()
            raise Refused(
                f"The action {actions[row].tolist()} was chosen under the mask "
                f"{mask[row].astype(int).tolist()!s:.200}, which forbids it. An agent gets its masks from "
                "self.features.mask(observations), and a script from envs.action_masks()."
            )

    @cached_property
    def firsts(self) -> list[int]:
        """Returns the column at which each group of choices begins."""
        return list(accumulate(self.choices[:-1], initial=0))


class Spec(BaseModel):
    """An env's observations, by the name of each part, and its actions."""

    model_config = ConfigDict(frozen=True)

    observation: dict[str, Part]
    actions: Actions

    @property
    def inputs(self) -> dict[str, Part]:
        """Returns the parts that a network sees, which are all but the mask."""
        return {name: part for name, part in self.observation.items() if name != MASK}

    def misfit(self, other: "Spec") -> str | None:
        """Returns why a network for these spaces could not take `other`, or None. Bounds may differ."""
        for name in self.observation | other.observation:
            before = self.observation.get(name)
            now = other.observation.get(name)
            if _form(before) != _form(now):
                return f"{name} was {_describe(before)}, and is now {_describe(now)}"
        if self.actions.model_dump(exclude={"space"}) != other.actions.model_dump(exclude={"space"}):
            return f"the actions were {self.actions.space}, and are now {other.actions.space}"
        return None

    def layout(self, config: Config, capacity: int, columns: dict[str, Field] | None = None) -> Layout:
        """Returns the layout of a replay of `capacity` transitions, with these further `columns`."""
        return Layout(
            observation={name: Field(shape=p.shape, dtype=p.dtype) for name, p in self.observation.items()},
            action=Field(shape=self.actions.shape, dtype=self.actions.dtype),
            columns=columns or {},
            capacity=capacity,
            frame_stack=config.env.frame_stack,
            envs=config.train.total_envs,
        )


def _form(part: Part | None) -> tuple[object, ...] | None:
    return (part.shape, part.dtype, part.categories) if part else None


def _describe(part: Part | None) -> str:
    if not part:
        return "absent"
    if part.categories:
        return f"one of {part.categories!s:.60}"
    return f"{part.dtype} of shape {part.shape}"


def mask_of(stacks: Observation) -> np.ndarray | None:
    """Returns which choices each row of `stacks` allows now, or None for an env without a mask."""
    return stacks[MASK][:, -1] if MASK in stacks else None


class ActionPart(BaseModel):
    """One array of an env's action. It is offset + scale * the agent's, within low and high."""

    action_shape: tuple[int, ...] = ()
    action_dtype: str = ""
    offset: list[float] = []
    scale: list[float] = []
    low: list[float] = []
    high: list[float] = []


class NestedPart(ActionPart):
    """One array of a Tuple or Dict action."""

    path: list[str | int]
    first: int  # its first column in the agent's action
    is_continuous: bool


class Bounds(BaseModel):
    """The bounds of one array of an observation, flat or as one number for all. None is an infinity."""

    low: list[int | float | None] = []
    high: list[int | float | None] = []
    are_flags: bool = False  # as in a MultiBinary space


class Interface(ActionPart):
    """What lies between an env's own spaces and its `Spec`, so that a policy can do without the env."""

    paths: dict[str, list[str | int]]  # the keys that lead to each part of an observation
    starts: dict[str, list[int]]  # the first value of each entry that has categories
    limits: dict[str, tuple[float, float]] = {}  # of the parts that are clipped
    zeroed: dict[str, list[int]] = {}  # the entries of a vector that are left out
    bounds: dict[str, Bounds] = {}  # of the parts that have no categories. An older run has not noted them.
    nested: list[NestedPart] = []  # of a Tuple or Dict action, in place of the one array
    wrappers: Wrappers | None = None  # An older run has not noted them.
