import collections
import re

import pytest

from harness.errors import CannotMakeEnv, EnvFault
from tests.envs.carla.support import AHEAD, RIGHT, STAND, Watcher, carla, fake_client, fake_noting, hero

BUSY = {"n_vehicles": 6, "n_walkers": 4}
WEATHERS = ["ClearNoon", "hardrainsunset", {"fog_density": 80}]
GNSS = {"type": "sensor.other.gnss"}


def episode(env, seed):
    """Returns the weather, and what each body is and where it has come to, the hero first."""
    env.reset(seed=seed)
    for _ in range(5):
        env.step(AHEAD)
    world = env.core.world
    bodies = [
        (body.type_id, body._values.get("color"), str(body.get_transform())) for body in world._bodies()
    ]
    return str(world._weather), world._light._ticks, bodies


def test_the_seed_alone_decides_the_start_the_traffic_the_walkers_and_the_weather(make):
    env = make(background_activity=BUSY, weather=WEATHERS)
    episodes = [episode(env, seed) for seed in range(12)]
    assert episode(make(background_activity=BUSY, weather=WEATHERS), 7) == episodes[7]
    assert len({weather for weather, _, _ in episodes}) == 3
    assert len({bodies[0] for _, _, bodies in episodes}) > 6
    assert len({tuple(bodies[1:7]) for _, _, bodies in episodes}) == 12
    assert len({tuple(bodies[7:]) for _, _, bodies in episodes}) == 12
    for _, _, bodies in episodes:
        assert collections.Counter(name.split(".")[0] for name, _, _ in bodies) == {"vehicle": 7, "walker": 4}


def test_the_backgrounds_own_seed_changes_the_traffic_and_not_the_hero(make):
    _, _, one = episode(make(background_activity=BUSY | {"seed": 1}), 0)
    _, _, other = episode(make(background_activity=BUSY | {"seed": 2}), 0)
    assert one[0] == other[0]
    assert one[1:] != other[1:]


def test_vehicles_drive_and_walkers_walk(make):
    env = make(background_activity=BUSY)
    env.reset(seed=0)
    others = env.core.world._bodies()[1:]
    before = [other.get_location() for other in others]
    env.step(STAND)
    assert all(
        other.get_location().distance(place) > 0.01 for other, place in zip(others, before, strict=True)
    )


def test_the_server_gets_each_setting(make, address):
    env = make(
        hero={"blueprint": "vehicle.audi.tt"},
        background_activity={"n_vehicles": 1, "tm_hybrid_mode": False},
        weather={"fog_density": 80},
        town="town05_opt",
        timestep=0.1,
        enable_map_assets=False,
    )
    env.reset(seed=0)
    world = env.core.world
    assert world._town == "Town05_Opt"
    assert world._layers == carla.MapLayer.NONE
    assert world._settings.fixed_delta_seconds == 0.1
    assert world._weather.fog_density == 80
    assert world._weather.sun_altitude_angle == carla.WeatherParameters.ClearNoon.sun_altitude_angle
    assert env.core.hero.type_id == "vehicle.audi.tt"
    assert env.core.hero._values["role_name"] == "hero"
    assert env.core.traffic_manager._is_hybrid is False
    assert env.core.traffic_manager.get_port() == int(address.split(":")[1]) + 3


def test_the_address_is_that_of_the_harnesss_server(make, address, monkeypatch):
    monkeypatch.setenv("HARNESS_SERVER", address)
    assert "{}:{}".format(*make(address=None).core.client._address) == address


def test_a_spawn_point_without_angles_faces_along_its_lane_and_one_without_room_is_left_out(make):
    with pytest.warns(UserWarning, match=r"\[9.0, 0.0, -5.0\] is left out"):
        env = make(hero={"spawn_points": ["20, -1.75, 0", [40, 1.75, 0, 0, 0, 30], "9,0,-5"]})
    starts = set()
    for seed in range(10):
        env.reset(seed=seed)
        transform = env.core.hero.get_transform()
        starts.add((transform.location.x, transform.rotation.yaw))
    assert starts == {(20, 180), (40, 30)}


def test_many_episodes_respawn_neither_the_hero_nor_a_sensor_and_leave_no_actor_behind(make):
    env = make(hero={"sensors": {"place": GNSS}}, background_activity=BUSY)
    first_hero = env.core.hero
    for seed in range(10):
        env.reset(seed=seed)
    world = env.core.world
    assert env.core.hero is first_hero
    assert world._spawned.count("sensor.other.gnss") == 1
    assert len(world._actors) == 2 + 2 + 6 + 2 * 4  # with the spectator, the light, and walkers' controllers


def test_closing_leaves_the_server_empty_and_running_freely(make):
    env = make(hero=hero(hit={"type": "sensor.other.collision"}), background_activity=BUSY)
    env.reset(seed=0)
    world = env.core.world
    env.close()
    assert [actor.type_id for actor in world._actors.values()] == ["spectator", "traffic.traffic_light"]
    assert world._listeners == {}
    assert world._manager._is_running is False
    assert world._settings.synchronous_mode is False


def test_a_refusal_also_leaves_the_server_running_freely(make, monkeypatch):
    worlds = []
    load = fake_client.World._load
    monkeypatch.setattr(fake_client.World, "_load", lambda *given: worlds.append(given[0]) or load(*given))
    with pytest.raises(CannotMakeEnv):
        make(hero={"blueprint": "tank"})
    assert worlds[0]._settings.synchronous_mode is False


def test_a_hero_that_falls_off_the_map_ends_its_episode_and_is_back_in_the_next(make):
    env = make(hero=hero(place=GNSS, above={"type": "sensor.birdview", "size": 16}), ticks_per_step=100)
    env.reset(seed=0)
    _, _, terminated, _, info = env.step(RIGHT)
    assert terminated
    assert info == {"hero_lost": True}
    assert env.reset(seed=0)[1].keys() == {"place", "above"}
    assert len(env.core.world._actors) == 4


def test_a_town_too_full_for_its_traffic_says_so(make):
    env = make(background_activity={"n_vehicles": 31})
    with pytest.warns(UserWarning, match="has 30 of the 31 vehicles"):
        env.reset(seed=0)


def sensor(kind, **attributes):
    return {"hero": {"sensors": {"eye": {"type": f"sensor.{kind}", **attributes}}}}


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"town": "Town5_Opt"}, "no town of this CARLA. The nearest are: 'Town05_Opt'"),
        ({"weather": "ClearNon"}, "The nearest are: 'ClearNoon'"),
        ({"weather": {"fog": 1}}, "no parameter of the weather. The nearest are: 'fog_"),
        ({"hero": {"blueprint": "vehicle.lincoln.mkz2017"}}, "The nearest are: 'vehicle.lincoln.mkz_2017'"),
        ({"hero": {"sensor": {}}}, "env.kwargs.config.hero). The nearest are: 'sensors'"),
        ({"hero": {"spawn_points": ["1,2"]}}, "spawn_points must be x,y,z or x,y,z,roll,pitch,yaw"),
        ({"hero": {"spawn_points": "1,2,3"}}, "spawn_points must be a list"),
        ({"hero": {"sensors": ["sensor.birdview"]}}, "hero.sensors must be a mapping"),
        ({"background_activity": {"n_vehicle": 1}}, "The nearest are: 'n_vehicles'"),
        ({"background_activity": {"n_vehicles": 32}}, "the town has room for 31"),
        ({"background_activity": {"n_walkers": -1}}, "n_walkers must be a whole number from 0"),
        (sensor("camera.rbg"), "no type of sensor. The nearest are: 'sensor.camera.rgb'"),
        (sensor("camera.rgb", image_sizex=3), "of sensor.camera.rgb. The nearest are: 'image_size_x'"),
        (sensor("camera.rgb", fov="wide"), "eye.fov must be a number, and has 'wide'"),
        (sensor("camera.rgb", image_size_x=3.5), "image_size_x must be a whole number"),
        (sensor("camera.rgb", transform="0,0,up"), "eye.transform must be a number, and has 'up'"),
        (sensor("other.obstacle", only_dynamics="maybe"), "must be true or false"),
        (sensor("other.radar", sensor_tick=1), "sensor_tick may be at most env.kwargs.timestep"),
        (sensor("birdview", raduis=3), "The nearest are: 'radius'"),
        (sensor("birdview", radius=0), "radius must be above 0 and at most 200"),
        ({"timestep": 0.5}, "timestep must be above 0 and at most 0.1"),
        ({"ticks_per_step": 0}, "ticks_per_step must be a whole number from 1"),
        ({"size": 84}, "env.kwargs.size is for lane keeping"),
        ({"continuous": False}, "env.kwargs.continuous is for lane keeping"),
        ({"experiment": None, "config": {"a": 1}}, "env.kwargs.config is for an experiment class"),
        ({"experiment": None, **sensor("birdview")}, "Lane keeping has its own camera"),
        ({"experiment": "nowhere:Task"}, "cannot find nowhere:Task"),
        ({"experiment": "collections:Counter"}, "which has no reset, get_action_space"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_right_one(make, kwargs, message):
    with pytest.raises(CannotMakeEnv, match=re.escape(message)):
        make(**kwargs)


@pytest.mark.parametrize(
    ("method", "message"),
    [("compute_action", r"must return a carla\.VehicleControl"), ("get_observation", "must return the pair")],
)
def test_a_method_that_returns_the_wrong_thing_is_named(make, method, message):
    env = make(experiment=type("Wrong", (Watcher,), {method: lambda self, given: [1.0, 0.0]}))
    with pytest.raises(EnvFault, match=message):
        env.reset(seed=0)
        env.step(AHEAD)


def test_every_call_fits_a_signature_of_the_real_client(make):
    from harness.envs.simulators.carla.readings import FORMATS

    make(experiment=None).reset(seed=0)
    sensors = {kind: {"type": kind} for kind in [*FORMATS, "sensor.birdview"]}
    for kind in filter(lambda kind: "camera" in kind, sensors):
        sensors[kind] |= {"image_size_x": 4, "image_size_y": 4}
    env = make(hero=hero(**sensors), background_activity=BUSY, weather="ClearNoon")
    env.reset(seed=0)
    walker = env.core.world._bodies()[-1]
    walker.set_transform(env.core.hero.get_transform())
    seen = {name for _ in range(5) for name in env.step(RIGHT)[-1]}
    env.close()
    assert seen == sensors.keys()

    used = fake_noting.USED
    real = vars(carla.libcarla)
    assert len(used["calls"]) > 50
    assert [(owner, name) for owner, name in used["attributes"] if not hasattr(real[owner], name)] == []
    for owner, method, positional, keywords in used["calls"]:
        overloads = re.findall(rf"^{method}\((.*)\) -> ", getattr(real[owner], method).__doc__, re.MULTILINE)
        assert any(fits(overload, positional, keywords) for overload in overloads), (owner, method, overloads)


def fits(overload, positional, keywords):
    _self, *parameters = re.findall(r"\(\w+\)(\w+)(=?)", overload)
    rest = dict(parameters[positional:])
    required = {name for name, has_default in rest.items() if not has_default}
    return positional <= len(parameters) and required <= set(keywords) <= set(rest)
