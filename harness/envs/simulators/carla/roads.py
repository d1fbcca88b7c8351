"""The lanes and lane marks of a map, as polygons.

A town is cut into short pieces of road, of which only the places are kept. A piece gets its polygons when it
first comes into view, and loses them when it has long been out of it. So no memory grows with a town's area.
"""

import itertools
import math
from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from harness.envs.simulators.carla import shapes
from harness.envs.simulators.carla.shapes import Paint, Shape, Shapes

STEP_M = 1.5  # between two corners along a lane
PIECE_M = 12.0
DASH_STEPS = 2
MARGIN_M = 0.005  # At a section's very ends, the map may answer for its neighbour.
KEPT_PIECES = 4096
MARK_WIDTH_M = 0.15
DOUBLE_MARK_SHIFT_M = 0.2
XML_CHUNK = 2**16

LANE_PAINTS = {
    **dict.fromkeys(("Driving", "Bidirectional", "Entry", "Exit", "OnRamp", "OffRamp"), Paint.ROAD),
    **dict.fromkeys(("Shoulder", "Parking", "Biking", "Stop"), Paint.SHOULDER),
    "Sidewalk": Paint.SIDEWALK,
}
# Whether each line of a mark is broken. OpenDRIVE lists them from the road's middle outwards, and those of
# the middle itself from left to right.
MARK_LINES = {
    "Solid": (False,),
    "Broken": (True,),
    "BottsDots": (True,),
    "SolidSolid": (False, False),
    "SolidBroken": (False, True),
    "BrokenSolid": (True, False),
    "BrokenBroken": (True, True),
}


class Piece(NamedTuple):
    """A stretch of a road within one lane section. Lanes below 0 are on the right."""

    road: int
    start_s: float
    end_s: float
    rightmost_lane: int
    leftmost_lane: int


class Roads:
    def __init__(self, town: Any) -> None:
        self._town = town
        numbers = array("d")
        for piece in _pieces(town.to_opendrive()):
            numbers.extend((*self._circle_round(piece), *piece))
        table = np.frombuffer(numbers).reshape(-1, 3 + len(Piece._fields))
        self._table = table[np.argsort(table[:, 0], kind="stable")]
        self._xs = self._table[:, 0].copy()
        self._widest_m = float(self._table[:, 2].max(initial=0))
        self._shapes_of = lru_cache(KEPT_PIECES)(self._make_shapes)

    def near(self, centre: np.ndarray, distance_m: float) -> list[Shapes]:
        """Returns the polygons of each piece that may come within a distance of a point."""
        span_m = distance_m + self._widest_m
        first, last = np.searchsorted(self._xs, [centre[0] - span_m, centre[0] + span_m])
        rows = self._table[first:last]
        is_near = np.hypot(rows[:, 0] - centre[0], rows[:, 1] - centre[1]) <= distance_m + rows[:, 2]
        return [self._shapes_of(row) for row in (first + np.flatnonzero(is_near)).tolist()]

    def _circle_round(self, piece: Piece) -> tuple[float, float, float]:
        """Returns x, y and a radius that is ample for the piece."""
        middle_s = (piece.start_s + piece.end_s) / 2
        right = self._town.get_waypoint_xodr(piece.road, piece.rightmost_lane, middle_s)
        left = self._town.get_waypoint_xodr(piece.road, piece.leftmost_lane, middle_s)
        if right is None or left is None:
            return math.inf, math.inf, 0.0
        one = right.transform.location
        other = left.transform.location
        width_m = one.distance(other) + (right.lane_width + left.lane_width) / 2
        return (one.x + other.x) / 2, (one.y + other.y) / 2, width_m + PIECE_M

    def _make_shapes(self, row: int) -> Shapes:
        road, start_s, end_s, rightmost, leftmost = self._table[row, 3:].tolist()
        steps = math.ceil(round((end_s - start_s) / STEP_M, 6))
        distances = [min(start_s + step * STEP_M, end_s) for step in range(steps + 1)]
        lanes = [lane for lane in range(int(rightmost), int(leftmost) + 1) if lane != 0]
        innermost = min(lanes, key=abs)
        found: list[Shape] = []
        for lane in lanes:
            waypoints = [self._town.get_waypoint_xodr(int(road), lane, s) for s in distances]
            if all(waypoint is not None for waypoint in waypoints):
                found += _lane_shapes(waypoints, lane, has_middle_mark=lane == innermost)
        return shapes.packed(found)


def _pieces(opendrive: str) -> Iterator[Piece]:
    for road in _roads(opendrive):
        sections = road.findall("lanes/laneSection")
        bounds = [*(float(section.attrib["s"]) for section in sections), float(road.attrib["length"])]
        for section, (start_s, end_s) in zip(sections, itertools.pairwise(bounds), strict=True):
            lanes = {int(lane.attrib["id"]) for lane in section.iter("lane")} - {0}
            last_s = end_s - MARGIN_M
            s = start_s + MARGIN_M
            while lanes and s < last_s - MARGIN_M:
                yield Piece(int(road.attrib["id"]), s, min(s + PIECE_M, last_s), min(lanes), max(lanes))
                s += PIECE_M


def _roads(opendrive: str) -> Iterator[ElementTree.Element]:
    """Yields each road of an OpenDRIVE text, and never holds the tree of all."""
    parser: Any = ElementTree.XMLPullParser(["end"])
    for start in range(0, len(opendrive), XML_CHUNK):
        parser.feed(opendrive[start : start + XML_CHUNK])
        for _, element in parser.read_events():
            if element.tag == "road":
                yield element
            if element.tag in ("road", "junction"):
                element.clear()


def _lane_shapes(waypoints: list[Any], lane: int, *, has_middle_mark: bool) -> list[Shape]:
    """Returns a lane's surface and its outer mark. The waypoints are in the road's own direction."""
    transforms = [waypoint.transform for waypoint in waypoints]
    centres = np.array([shapes.position(transform) for transform in transforms])
    axes = np.array([shapes.axes(transform) for transform in transforms])
    # A waypoint faces the way that its lane's traffic goes, and has its left and right marks accordingly.
    is_with_road = axes[0, 0] @ (centres[1] - centres[0]) >= 0
    road_right = axes[:, 1] if is_with_road else -axes[:, 1]
    outwards = road_right if lane < 0 else -road_right
    half_widths = np.array([[waypoint.lane_width / 2] for waypoint in waypoints])
    outer = centres + outwards * half_widths
    inner = centres - outwards * half_widths

    found = []
    paint = LANE_PAINTS.get(waypoints[0].lane_type.name)
    if paint:
        found.append((paint, _strip(inner, outer)))
    if waypoints[0].is_junction:
        return found
    right_marks = [waypoint.right_lane_marking for waypoint in waypoints[:-1]]
    left_marks = [waypoint.left_lane_marking for waypoint in waypoints[:-1]]
    is_right_outer = is_with_road == (lane < 0)
    found += _marks(right_marks if is_right_outer else left_marks, outer, outwards)
    if has_middle_mark:
        found += _marks(left_marks if is_right_outer else right_marks, inner, road_right)
    return found


def _marks(marks: list[Any], edge: np.ndarray, across: np.ndarray) -> Iterator[Shape]:
    """Yields the lines along an edge, which has one mark for each step. `across` is their order."""
    looks = [(mark.type.name, mark.color.name) if mark is not None else ("", "") for mark in marks]
    for (kind, colour), group in itertools.groupby(range(len(looks)), looks.__getitem__):
        steps = list(group)
        paint = Paint.YELLOW_MARK if colour == "Yellow" else Paint.WHITE_MARK
        lines = MARK_LINES.get(kind, ())
        for place, is_broken in enumerate(lines):
            line = edge + across * DOUBLE_MARK_SHIFT_M * (2 * place + 1 - len(lines))
            one_side = line - across * MARK_WIDTH_M / 2
            other_side = line + across * MARK_WIDTH_M / 2
            for dash in _dashes(steps) if is_broken else [steps]:
                corners = slice(dash[0], dash[-1] + 2)
                yield paint, _strip(one_side[corners], other_side[corners])


def _dashes(steps: list[int]) -> list[list[int]]:
    runs = itertools.groupby(steps, lambda step: step // DASH_STEPS)
    return [list(run) for number, run in runs if number % 2 == 0]


def _strip(one_side: np.ndarray, other_side: np.ndarray) -> np.ndarray:
    return np.concatenate([one_side, other_side[::-1]])
