"""Draws the hero's surroundings from above, from the map and the actors' places. It needs no rendering."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from harness.envs.simulators.carla import scene, shapes
from harness.envs.simulators.carla.roads import Roads
from harness.envs.simulators.carla.shapes import Paint, Shape, Shapes

COLOURS = [paint.value for paint in Paint]
LIGHT_PAINTS = {"Red": Paint.RED_LIGHT, "Yellow": Paint.YELLOW_LIGHT, "Green": Paint.GREEN_LIGHT}
# Outlines are metres ahead and to the right, for a half length and a half width of 1.
SQUARE = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
POINTED = np.array([[1, 0], [0.7, 1], [-1, 1], [-1, -1], [0.7, -1]])
DISC = np.array([[math.cos(eighth * math.pi / 4), math.sin(eighth * math.pi / 4)] for eighth in range(8)])
LEAST_HALF_SIZE_M = 0.4  # Walkers would be specks, and some bicycles have a box of no width.
LIGHT_RADIUS_M = 0.8
STOP_LINE_HALF_DEPTH_M = 0.3
LONGEST_VEHICLE_M = 20.0


class Body(NamedTuple):
    """A vehicle or a walker."""

    paint: Paint
    outline: np.ndarray


class Light(NamedTuple):
    """A traffic light, with the world's corners of its post and of the lines at which it stops traffic."""

    actor: Any
    marks: list[np.ndarray]
    centre: tuple[float, float]
    radius_m: float


class Birdviews:
    """All bird's-eye views of one world."""

    def __init__(self, world: Any, town: Any, views: Mapping[str, scene.View]) -> None:
        self._world = world
        self._views = views
        self._roads = Roads(town) if views else None
        self._known: dict[int, Body | Light | None] = {}  # by the actor's id

    def draw(self, snapshot: Any, hero_id: int) -> dict[str, np.ndarray]:
        """Returns each view's RGB picture. The hero faces up, and is a quarter of the way up."""
        if self._roads is None:
            return {}
        actors = {actor.id: actor for actor in snapshot}
        self._learn(actors, hero_id)
        hero = actors[hero_id].get_transform()
        axes = shapes.axes(hero)
        pictures = {}
        for name, view in self._views.items():
            centre = shapes.position(hero) + axes[0] * view.radius_m / 2
            reach_m = view.radius_m * math.sqrt(2)
            near = [*self._roads.near(centre, reach_m), self._actor_shapes(actors, centre.tolist(), reach_m)]
            pictures[name] = _picture(shapes.joined(near), centre, axes, view)
        return pictures

    def _learn(self, actors: dict[int, Any], hero_id: int) -> None:
        """Asks for the looks of each new actor, and forgets those that are gone."""
        if actors.keys() == self._known.keys():
            return
        new_ids = [each for each in actors if each not in self._known]
        self._known = {each: self._known.get(each) for each in sorted(actors)}
        for actor in self._world.get_actors(new_ids):
            if actor.type_id.startswith("vehicle."):
                paint = Paint.HERO if actor.id == hero_id else Paint.VEHICLE
                self._known[actor.id] = Body(paint, _fitted(POINTED, actor.bounding_box))
            elif actor.type_id.startswith("walker."):
                self._known[actor.id] = Body(Paint.WALKER, _fitted(SQUARE, actor.bounding_box))
            elif actor.type_id == "traffic.traffic_light":
                self._known[actor.id] = _light(actor)

    def _actor_shapes(self, actors: dict[int, Any], centre: list[float], reach_m: float) -> Shapes:
        found: list[Shape] = []
        for actor_id, looks in self._known.items():
            if isinstance(looks, Body):
                transform = actors[actor_id].get_transform()
                place = transform.location
                if math.dist((place.x, place.y), centre) <= reach_m + LONGEST_VEHICLE_M:
                    found.append((looks.paint, shapes.placed(looks.outline, transform)))
            elif isinstance(looks, Light) and math.dist(looks.centre, centre) <= reach_m + looks.radius_m:
                paint = LIGHT_PAINTS.get(looks.actor.get_state().name, Paint.LIGHT_OFF)
                found += [(paint, corners) for corners in looks.marks]
        return shapes.packed(found)


def _fitted(outline: np.ndarray, box: Any) -> np.ndarray:
    half_sizes = np.maximum([box.extent.x, box.extent.y], LEAST_HALF_SIZE_M)
    return outline * half_sizes + [box.location.x, box.location.y]


def _light(actor: Any) -> Light:
    post = actor.get_transform()
    marks = [shapes.placed(DISC * LIGHT_RADIUS_M, post)]
    for stop in actor.get_stop_waypoints():
        marks.append(shapes.placed(SQUARE * [STOP_LINE_HALF_DEPTH_M, stop.lane_width / 2], stop.transform))
    radius_m = np.linalg.norm(np.concatenate(marks) - shapes.position(post), axis=1).max()
    return Light(actor, marks, (post.location.x, post.location.y), float(radius_m))


def _picture(polygons: Shapes, centre: np.ndarray, axes: np.ndarray, view: scene.View) -> np.ndarray:
    ahead, right = axes
    to_pixels = np.array([right, -ahead]).T * view.size / (2 * view.radius_m)
    pixels = np.floor((polygons.corners - centre) @ to_pixels + view.size / 2).astype(np.int64)
    ends = np.cumsum(polygons.counts)
    starts = ends - polygons.counts
    is_seen = (np.maximum.reduceat(pixels, starts) >= 0) & (np.minimum.reduceat(pixels, starts) < view.size)
    seen = np.flatnonzero(is_seen.all(axis=1))
    seen = seen[np.argsort(polygons.layers[seen], kind="stable")]
    image = Image.new("RGB", (view.size, view.size), Paint.GROUND.value)
    pen = ImageDraw.Draw(image)
    for index in seen.tolist():
        pen.polygon(pixels[starts[index] : ends[index]].ravel().tolist(), COLOURS[polygons.layers[index]])
    return np.array(image)
