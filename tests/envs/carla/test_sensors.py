import numpy as np
import pytest

from tests.envs.carla.support import AHEAD, RIGHT, STAND, hero, put, sensed

SMALL = {"image_size_x": 4, "image_size_y": 3}
FIRST_FRAME = 10
# Each type's value at a frame, as the fake's data must be read.
VALUES = {
    "sensor.camera.rgb": lambda frame: np.full((3, 4, 3), [3, 2, frame], np.uint8),
    "sensor.camera.depth": lambda frame: np.full((3, 4, 3), [3, 2, frame], np.uint8),
    "sensor.camera.semantic_segmentation": lambda frame: np.full((3, 4, 3), [3, 2, frame], np.uint8),
    "sensor.camera.instance_segmentation": lambda frame: np.full((3, 4, 3), [3, 2, frame], np.uint8),
    "sensor.camera.normals": lambda frame: np.full((3, 4, 3), [3, 2, frame], np.uint8),
    "sensor.camera.optical_flow": lambda frame: np.full((3, 4, 2), [frame, -1], np.float32),
    "sensor.lidar.ray_cast": lambda frame: np.float32([[frame, 2, 3, 0.5]] * 3),
    "sensor.lidar.ray_cast_semantic": lambda frame: np.float32([[frame, 2, 3, 0.5, 77, 14]] * 3),
    "sensor.other.radar": lambda frame: np.float32([[frame, 0.5, 0.25, -4]] * 3),
    "sensor.other.gnss": lambda frame: np.float64([frame, 2, 3]),
    "sensor.other.imu": lambda frame: np.float64([frame, 2, 3, 4, 5, 6, 7]),
}
GNSS = {"type": "sensor.other.gnss"}


def attached(env, kind):
    return next(actor for actor in env.core.world._actors.values() if actor.type_id == kind)


@pytest.mark.parametrize("ticks", [1, 3])
def test_all_sensors_at_once_give_the_value_of_the_steps_last_tick_though_it_comes_late(make, ticks):
    sensors = {kind: {"type": kind} | (SMALL if "camera" in kind else {}) for kind in VALUES}
    env = make(hero=hero(**sensors), ticks_per_step=ticks)
    env.core.world._delay_s = 0.002
    steps = [env.reset(seed=0)[1], sensed(env, AHEAD), sensed(env, AHEAD)]
    for step, data in enumerate(steps):
        assert data.keys() == VALUES.keys()
        for kind, (frame, value) in data.items():
            assert frame == FIRST_FRAME + step * ticks
            np.testing.assert_array_equal(value, VALUES[kind](frame), strict=True)
            assert value.flags.writeable


def test_a_sensor_gets_its_transform_and_its_attributes_in_their_own_types(make):
    obstacle = {"type": "sensor.other.obstacle", "transform": "1, 2,3,4,5,6", "only_dynamics": True}
    camera = {"type": "Sensor.Camera.RGB", "transform": [0, 0, 2], "image_size_x": "8", "image_size_y": 6.0}
    env = make(hero=hero(obstacle=obstacle, camera=camera))
    transform = attached(env, "sensor.other.obstacle").get_transform()
    assert [transform.location.x, transform.location.y, transform.location.z] == [1, 2, 3]
    assert [transform.rotation.roll, transform.rotation.pitch, transform.rotation.yaw] == [4, 5, 6]
    assert attached(env, "sensor.other.obstacle")._values["only_dynamics"] is True
    assert env.reset(seed=0)[1]["camera"][1].shape == (6, 8, 3)


@pytest.mark.parametrize("timestep", [0.05, "0.05"])
def test_a_slow_sensor_holds_its_value_and_begins_anew_with_each_episode(make, timestep):
    env = make(hero=hero(slow=GNSS | {"sensor_tick": 0.15}), timestep=timestep)
    for _ in range(2):
        first, _ = env.reset(seed=0)[1]["slow"]
        assert [sensed(env, STAND)["slow"][0] - first for _ in range(7)] == [0, 0, 3, 3, 3, 6, 6]


def test_an_event_is_in_the_step_of_its_frame_and_in_no_other(make):
    env = make(hero=hero(lane={"type": "sensor.other.lane_invasion"}))
    env.core.world._delay_s = 0.002
    env.reset(seed=0)
    steps = [sensed(env, RIGHT) for _ in range(6)]
    assert ["lane" in data for data in steps] == [False, False, False, True, False, False]
    frame, (transform, markings) = steps[3]["lane"]
    assert frame == FIRST_FRAME + 4
    assert transform.location.x == 50
    assert [marking.type.name for marking in markings] == ["Broken"]


def test_an_event_of_a_steps_earlier_tick_is_kept(make):
    env = make(hero=hero(lane={"type": "sensor.other.lane_invasion"}), ticks_per_step=6)
    env.reset(seed=0)
    assert sensed(env, RIGHT)["lane"][0] == FIRST_FRAME + 4


def test_the_jump_back_to_the_start_is_no_event_of_the_next_episode(make):
    env = make(hero=hero(lane={"type": "sensor.other.lane_invasion"}), ticks_per_step=6)
    env.reset(seed=0)
    env.step(RIGHT)
    env.core.world._delay_s = 0.002
    assert env.reset(seed=0)[1] == {}
    assert sensed(env, STAND) == {}


def test_a_collision_and_an_obstacle_name_the_other_actor_and_leave_no_backlog(make):
    env = make(hero=hero(hit={"type": "sensor.other.collision"}, near={"type": "sensor.other.obstacle"}))
    env.reset(seed=0)
    other = put(env, "vehicle.audi.tt", 51.5, 1.75)
    data = sensed(env, STAND)
    assert data["hit"] == (FIRST_FRAME + 1, [other, 5.0])
    assert data["near"] == (FIRST_FRAME + 1, [other, 1.5])
    del env.core.world._actors[other.id]
    assert sensed(env, STAND) == {}


def test_a_dvs_camera_draws_brighter_pixels_blue_and_darker_ones_red(make):
    env = make(hero=hero(dvs={"type": "sensor.camera.dvs"} | SMALL))
    assert env.reset(seed=0)[1] == {}
    _, picture = sensed(env, AHEAD)["dvs"]
    assert np.argwhere(picture).tolist() == [[0, 1, 2], [2, 0, 0]]


def test_a_silent_sensor_is_named(make):
    env = make(hero=hero(place=GNSS), timeout_s=0.5)
    env.reset(seed=0)
    attached(env, "sensor.other.gnss").stop()
    with pytest.raises(TimeoutError, match=r"The sensor place sent nothing for frame 11 in 0\.5 s"):
        env.step(STAND)


@pytest.mark.parametrize(
    ("kind", "is_rendered"),
    [("sensor.birdview", False), ("sensor.lidar.ray_cast", False), ("sensor.camera.dvs", True)],
)
def test_the_server_renders_only_for_a_camera(make, kind, is_rendered):
    env = make(hero=hero(only={"type": kind}))
    assert env.core.world._settings.no_rendering_mode is not is_rendered
