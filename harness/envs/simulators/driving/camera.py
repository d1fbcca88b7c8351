"""A bird's-eye view that turns with the car, which faces up."""

import math

import numpy as np

from harness.envs.simulators.driving.car import LENGTH_M, WIDTH_M, Car
from harness.envs.simulators.driving.road import LANE_HALF_WIDTH_M, ROAD_HALF_WIDTH_M, Road

VIEW_M = 32.0
BEHIND_M = 6.0
STRIPE_M = 5.0  # The verge is striped, so that speed can be seen from one frame to the next.
LINE_M = 0.5
TABLE_STEP_M = 0.1

# From the lane outwards, in a plain stripe and a dark one. The last is the car.
LANE = (70, 70, 76)
LINE = (240, 240, 240)
SHOULDER = (140, 130, 115)
COLOURS = np.array(
    [LANE, LINE, SHOULDER, (50, 130, 60), LANE, LINE, SHOULDER, (30, 95, 45), (220, 40, 40)], np.uint8
)
EDGES_M = (LANE_HALF_WIDTH_M, LANE_HALF_WIDTH_M + LINE_M, ROAD_HALF_WIDTH_M)


class Camera:
    def __init__(self, size: int) -> None:
        centres = (np.arange(size, dtype=np.float32) + 0.5) * np.float32(VIEW_M / size)
        self._ahead = (VIEW_M - BEHIND_M - centres)[:, None]
        self._right = (centres - VIEW_M / 2)[None, :]
        is_along_car = np.abs(self._ahead) <= LENGTH_M / 2
        is_across_car = np.abs(self._right) <= max(WIDTH_M / 2, centres[0])
        self._car = is_along_car & is_across_car
        self._table_x = np.arange(-VIEW_M, VIEW_M, TABLE_STEP_M)

    def shoot(self, road: Road, car: Car) -> np.ndarray:
        """Returns the picture, as (size, size, 3) bytes."""
        centre, slope = road.at(car.x + self._table_x)
        stripes = ((car.x + self._table_x) // STRIPE_M % 2 * 4).astype(np.uint8)
        cos = math.cos(car.heading)
        sin = math.sin(car.heading)
        rows = ((self._ahead * cos + VIEW_M - self._right * sin) / TABLE_STEP_M).astype(np.intp)
        across = self._ahead * sin + self._right * cos - (centre - car.y).astype(np.float32).take(rows)
        distance = np.abs(across) / np.hypot(1, slope).astype(np.float32).take(rows)
        colours = stripes.take(rows)
        for edge in EDGES_M:
            colours += distance > edge
        colours[self._car] = len(COLOURS) - 1
        return COLOURS.take(colours, axis=0)
