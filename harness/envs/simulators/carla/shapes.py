"""The polygons of a bird's-eye view, in the world's metres, and their colours."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np


class Paint(Enum):
    """The colours, in the order in which they are laid on."""

    GROUND = (0, 0, 0)
    SIDEWALK = (150, 150, 150)
    SHOULDER = (105, 95, 80)
    ROAD = (60, 60, 66)
    WHITE_MARK = (255, 255, 255)
    YELLOW_MARK = (230, 190, 90)
    LIGHT_OFF = (110, 110, 130)
    GREEN_LIGHT = (0, 255, 0)
    YELLOW_LIGHT = (255, 255, 0)
    RED_LIGHT = (255, 0, 0)
    VEHICLE = (40, 110, 255)
    WALKER = (255, 0, 255)
    HERO = (0, 255, 255)


LAYERS = {paint: layer for layer, paint in enumerate(Paint)}
Shape = tuple[Paint, np.ndarray]  # with a row of x and y for each corner


class Shapes(NamedTuple):
    """Many polygons in three arrays, so that all can be moved at once."""

    corners: np.ndarray
    counts: np.ndarray  # of each polygon's corners
    layers: np.ndarray


def packed(shapes: Sequence[Shape]) -> Shapes:
    return Shapes(
        corners=np.concatenate([np.empty((0, 2)), *(corners for _, corners in shapes)]),
        counts=np.array([len(corners) for _, corners in shapes], np.int32),
        layers=np.array([LAYERS[paint] for paint, _ in shapes], np.uint8),
    )


def joined(parts: Sequence[Shapes]) -> Shapes:
    return Shapes(*map(np.concatenate, zip(*parts, strict=True)))


def axes(transform: Any) -> np.ndarray:
    """Returns two rows: the directions ahead and to the right. In CARLA, y is to the right of x."""
    yaw = math.radians(transform.rotation.yaw)
    return np.array([[math.cos(yaw), math.sin(yaw)], [-math.sin(yaw), math.cos(yaw)]])


def position(transform: Any) -> np.ndarray:
    location = transform.location
    return np.array([location.x, location.y])


def placed(outline: np.ndarray, transform: Any) -> np.ndarray:
    """Returns the world's corners of an outline whose own are metres ahead and to the right."""
    return outline @ axes(transform) + position(transform)
