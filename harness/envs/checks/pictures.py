"""Decides whether an array of an observation is a picture, where its channels are, and how it is scaled."""

import math
from typing import Literal

import numpy as np
from gymnasium import spaces

from harness.config.schema import EnvConfig
from harness.envs.spec import Part
from harness.errors import CannotMakeEnv

MIN_IMAGE_SIDE = 16
LARGEST_USEFUL_BOUND = 2**16

Image = tuple[int, int, int, int]  # planes, height, width and channels


def part_of(space: spaces.Box | spaces.MultiBinary, config: EnvConfig) -> Part:
    """Describes one array of an observation, be it a picture or a vector."""
    is_bytes = space.dtype == np.uint8
    readings = _readings(space.shape, is_bytes)
    end = _end_of_channels(space.shape, readings, config.channels)
    image = readings.get(end or "last")
    scale = 1.0
    scaling: Literal["observed", "bounds"] | None = None
    if isinstance(space, spaces.Box) and (image or is_bytes):
        largest = max(abs(float(space.low.min())), abs(float(space.high.max())))
        if 0 < largest <= LARGEST_USEFUL_BOUND:
            scale = 1 / largest
        if config.picture_scale:
            scaling = "observed" if config.picture_scale == "auto" else "bounds"
    return Part(
        shape=space.shape,
        dtype=np.dtype(space.dtype).name,
        image=image,
        scale=scale,
        scaling=scaling,
        needs_channels=bool(readings) and not end,
    )


def require_settings_obeyed(parts: dict[str, Part], config: EnvConfig) -> None:
    """Refuses an env.channels or an env.picture_scale that no part of the observation would follow."""
    if config.channels in ("first", "last"):
        readings = [_readings(part.shape, part.dtype == "uint8") for part in parts.values() if part.image]
        if not any(config.channels in each for each in readings):
            shapes = ", ".join(str(part.shape) for part in parts.values())
            raise CannotMakeEnv(
                f"env.channels={config.channels} fits no part of the observation: {shapes:.200}. A picture "
                f"needs a height and a width of at least {MIN_IMAGE_SIDE}. Set env.channels=auto."
            )
    if config.picture_scale == "bounds" and not any(part.scaling for part in parts.values()):
        raise CannotMakeEnv(
            "env.picture_scale=bounds would do nothing, since no part of the observation is a picture or is "
            "of bytes. Set env.picture_scale=auto."
        )


def _readings(shape: tuple[int, ...], is_bytes: bool) -> dict[str, Image]:
    """Gives each way to read a shape as an image, by the end that then has the channels.

    A plain matrix is an image only if it is of bytes. Channels that come first count as planes.
    """
    readings: dict[str, Image] = {}
    if len(shape) >= 3 or (len(shape) == 2 and is_bytes):
        readings["first"] = (math.prod(shape[:-2]), shape[-2], shape[-1], 1)
    if len(shape) >= 3:
        readings["last"] = (math.prod(shape[:-3]), shape[-3], shape[-2], shape[-1])
    return {end: image for end, image in readings.items() if min(image[1:3]) >= MIN_IMAGE_SIDE}


def _end_of_channels(shape: tuple[int, ...], readings: dict[str, Image], setting: str | None) -> str | None:
    """Chooses among the readings. None says that nothing decides."""
    if len(readings) < 2:
        return next(iter(readings), None)
    if setting is None:  # A run that has no env.channels takes the shorter end.
        return "first" if shape[-1] > shape[-3] else "last"
    if setting != "auto":
        return setting
    square = [end for end, (_, height, width, _) in readings.items() if height == width]
    return square[0] if len(square) == 1 else None
