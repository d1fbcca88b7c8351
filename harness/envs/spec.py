"""An env's spaces as plain data: flat, named parts that need no Gymnasium to be understood."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from harness.config.schema import Config
from harness.replay.layout import Field, Layout

DEFAULT_FPS = 20  # for the videos of an env that names no rate


class Part(Field):
    """One array of an observation. It is a vector unless it is an image or has categories."""

    image: tuple[int, int, int, int] | None = None  # its shape as planes, height, width, channels
    categories: tuple[int, ...] | None = None  # how many values each entry can take, from 0 up
    scale: float = 1.0  # the factor that brings it into the range a network expects


class Actions(Field):
    """As the agent sees them: choices count from 0, and bounded numbers run from -1 to 1."""

    kind: Literal["discrete", "multi_discrete", "continuous"]
    choices: tuple[int, ...] = ()
    bounded: bool = True
    space: str

    def draw(self, envs: int, rng: np.random.Generator) -> np.ndarray:
        shape = (envs, *self.shape)
        choices = self.choices[0] if self.kind == "discrete" else self.choices
        return (rng.integers(choices, size=shape) if choices else rng.uniform(-1, 1, shape)).astype(
            self.dtype
        )


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True)

    observation: dict[str, Part]
    actions: Actions

    def layout(self, config: Config, capacity: int, columns: dict[str, Field] | None = None) -> Layout:
        return Layout(
            observation={name: Field(shape=p.shape, dtype=p.dtype) for name, p in self.observation.items()},
            action=Field(shape=self.actions.shape, dtype=self.actions.dtype),
            columns=columns or {},
            capacity=capacity,
            frame_stack=config.env.frame_stack,
            envs=config.train.total_envs,
        )


class Interface(BaseModel):
    """What lies between an env's own spaces and its `Spec`, so that a policy can do without the env."""

    paths: dict[str, list[str | int]]  # the keys that lead to each part of an observation
    starts: dict[str, list[int]]  # the first value of each entry that has categories
    action_shape: tuple[int, ...]
    action_dtype: str
    # An env's action is offset + scale * the agent's, within low and high.
    offset: list[float]
    scale: list[float]
    low: list[float]
    high: list[float]
