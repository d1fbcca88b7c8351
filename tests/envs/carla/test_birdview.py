import importlib
import math
import tracemalloc

import numpy as np
import pytest

from tests.envs.carla.support import STAND, carla, fake_client, fake_town, hero, put, sensed

birdview, roads, scene, shapes = (
    importlib.import_module(f"harness.envs.simulators.carla.{name}")
    for name in ("birdview", "roads", "scene", "shapes")
)
Paint = shapes.Paint
VIEW = {"type": "sensor.birdview", "size": 300, "radius": 15}
# What lies at each y across the straight.
ACROSS = {
    -8: Paint.GROUND,
    -5.5: Paint.SIDEWALK,
    -4: Paint.SHOULDER,
    -3.5: Paint.WHITE_MARK,
    -2: Paint.ROAD,
    -0.2: Paint.YELLOW_MARK,
    5: Paint.ROAD,
    7: Paint.WHITE_MARK,
    8: Paint.SIDEWALK,
    10: Paint.GROUND,
}


def paint_at(picture, ahead_m, right_m, radius_m=15):
    """Returns the paint at a place, which is given from the hero."""
    size = len(picture)
    scale = size / (2 * radius_m)
    return Paint(tuple(picture[int(size * 3 / 4 - ahead_m * scale), int(size / 2 + right_m * scale)]))


def roads_from(town, transform):
    """Returns the picture of a map's roads alone."""
    axes = shapes.axes(transform)
    centre = shapes.position(transform) + axes[0] * 7.5
    return birdview._picture(shapes.joined(town.near(centre, 22)), centre, axes, scene.View(300, 15))


@pytest.mark.parametrize("rule", ["RHT", "LHT"])
def test_each_lane_and_mark_is_where_the_map_has_it_whichever_side_traffic_keeps(rule):
    town = roads.Roads(carla.Map("oval", fake_town.opendrive(rule=rule)))
    picture = roads_from(town, scene.transform([24, 0, 0]))
    assert {y: paint_at(picture, 1, y) for y in ACROSS} == ACROSS
    for y, mark in {3.5: Paint.WHITE_MARK, 0.2: Paint.YELLOW_MARK}.items():  # These two are broken.
        assert [paint_at(picture, ahead_m, y) for ahead_m in (1.5, 4.5, 7.5, 10.5)] == [mark, Paint.ROAD] * 2
    assert {paint_at(picture, ahead_m, -0.2) for ahead_m in range(20)} == {Paint.YELLOW_MARK}


def test_from_any_place_and_heading_the_road_is_drawn_where_the_real_client_finds_a_lane():
    real = carla.Map("oval", fake_town.opendrive())
    town = roads.Roads(real)
    rng = np.random.default_rng(0)
    counts = {True: 0, False: 0}
    for _ in range(30):
        pose = real.get_waypoint_xodr(int(rng.integers(1, 3)), -1, rng.uniform(0, 245)).transform
        pose.rotation.yaw = rng.uniform(-180, 180)
        picture = roads_from(town, pose)
        for ahead_m, right_m in rng.uniform([-7.4, -14.9], [22.4, 14.9], (50, 2)):
            place = carla.Location(pose.transform(carla.Location(ahead_m, right_m, 0)))
            off_centre_m = real.get_waypoint(place).transform.location.distance(place)
            if abs(off_centre_m - 1.75) > 0.5:  # away from a lane's edge
                assert (paint_at(picture, ahead_m, right_m) is Paint.ROAD) == (off_centre_m < 1.75)
                counts[off_centre_m < 1.75] += 1
    assert min(counts.values()) > 200


@pytest.mark.parametrize(("size", "radius_m"), [(300, 15), (128, 25)])
def test_it_shows_the_hero_and_each_actor_at_its_place_of_this_tick(make, size, radius_m):
    env = make(hero=hero(above=VIEW | {"size": size, "radius": radius_m}))
    env.reset(seed=0)
    car = put(env, "vehicle.audi.tt", 65, -1.75)
    put(env, "walker.pedestrian.0001", 47, 8)
    frame, picture = sensed(env, STAND)["above"]
    assert frame == 11
    assert picture.shape == (size, size, 3)
    assert picture.dtype == np.uint8
    assert paint_at(picture, 0, 0, radius_m) is Paint.HERO
    assert paint_at(picture, 15, -3.5, radius_m) is Paint.VEHICLE
    assert paint_at(picture, -3, 6.25, radius_m) is Paint.WALKER
    del env.core.world._actors[car.id]
    assert paint_at(sensed(env, STAND)["above"][1], 15, -3.5, radius_m) is Paint.ROAD


def test_a_light_and_its_stop_line_have_its_colour(make):
    env = make(hero=hero(above=VIEW), ticks_per_step=40)
    pictures = [env.reset(seed=0)[1]["above"][1], *(sensed(env, STAND)["above"][1] for _ in range(2))]
    colours = [Paint.RED_LIGHT, Paint.GREEN_LIGHT, Paint.YELLOW_LIGHT]
    assert [paint_at(picture, 10, 6.25) for picture in pictures] == colours
    assert [paint_at(picture, 7, 0) for picture in pictures] == colours


def test_two_views_are_drawn_and_one_far_from_any_road_has_only_the_hero(make, monkeypatch):
    monkeypatch.setattr(fake_client, "EDGE_M", math.inf)
    views = {"near": VIEW, "far": VIEW | {"size": 64, "radius": 200}}
    data = make(hero={"sensors": views, "spawn_points": ["50,100,0"]}).reset(seed=0)[1]
    paints = {name: set(map(Paint, map(tuple, data[name][1].reshape(-1, 3).tolist()))) for name in views}
    assert paints["near"] == {Paint.GROUND, Paint.HERO}
    assert Paint.WHITE_MARK in paints["far"]


def test_a_large_town_takes_little_memory_however_much_of_it_has_been_seen(monkeypatch):
    monkeypatch.setattr(roads, "KEPT_PIECES", 16)
    real = carla.Map("ovals", fake_town.opendrive(tracks_a_side=10))  # 2.5 km a side, with 49 km of road
    tracemalloc.start()
    try:
        town = roads.Roads(real)
        seen = [len(town.near(np.array([50.0 + 250 * step, -250.0 * step]), 60)) for step in range(10)]
        held_bytes, most_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert min(seen) > 10
    assert held_bytes < 700_000
    assert most_bytes < 2**21
