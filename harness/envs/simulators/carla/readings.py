"""Turns each sensor's data into the value that an experiment gets. No array shares the client's memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

DVS_EVENT = np.dtype([("x", "<u2"), ("y", "<u2"), ("time", "<i8"), ("is_brighter", "?")])
SEMANTIC_POINT = np.dtype([("place", "<f4", 3), ("cosine", "<f4"), ("actor", "<u4"), ("tag", "<u4")])


class Format(NamedTuple):
    read: Callable[[Any], Any]
    is_event: bool = False  # It sends only when something has happened.
    is_scan: bool = False  # What it sends depends on the time since it last did.


def _rgb(image: Any) -> np.ndarray:
    bgra = np.frombuffer(image.raw_data, np.uint8).reshape(image.height, image.width, 4)
    return bgra[:, :, 2::-1].copy()


def _flow(image: Any) -> np.ndarray:
    return np.frombuffer(image.raw_data, np.float32).reshape(image.height, image.width, 2).copy()


def _dvs(data: Any) -> np.ndarray:
    """Draws a pixel blue where it got brighter, and red where it got darker."""
    events = np.frombuffer(data.raw_data, DVS_EVENT)
    picture = np.zeros((data.height, data.width, 3), np.uint8)
    picture[events["y"], events["x"], np.where(events["is_brighter"], 2, 0)] = 255
    return picture


def _lidar(data: Any) -> np.ndarray:
    return np.frombuffer(data.raw_data, np.float32).reshape(-1, 4).copy()


def _semantic_lidar(data: Any) -> np.ndarray:
    points = np.frombuffer(data.raw_data, SEMANTIC_POINT)
    return structured_to_unstructured(points, np.dtype(np.float32), copy=True)


def _radar(data: Any) -> np.ndarray:
    """Returns rows of depth, altitude, azimuth and velocity, which CARLA sends in the opposite order."""
    return np.frombuffer(data.raw_data, np.float32).reshape(-1, 4)[:, ::-1].copy()


def _gnss(data: Any) -> np.ndarray:
    return np.array([data.latitude, data.longitude, data.altitude])


def _imu(data: Any) -> np.ndarray:
    acceleration = data.accelerometer
    turn = data.gyroscope
    return np.array([acceleration.x, acceleration.y, acceleration.z, turn.x, turn.y, turn.z, data.compass])


def _lane_invasion(event: Any) -> list[Any]:
    return [event.transform, event.crossed_lane_markings]


def _collision(event: Any) -> list[Any]:
    return [event.other_actor, event.normal_impulse.length()]


def _obstacle(event: Any) -> list[Any]:
    return [event.other_actor, event.distance]


FORMATS = {
    "sensor.camera.rgb": Format(_rgb),
    "sensor.camera.depth": Format(_rgb),
    "sensor.camera.semantic_segmentation": Format(_rgb),
    "sensor.camera.instance_segmentation": Format(_rgb),
    "sensor.camera.normals": Format(_rgb),
    "sensor.camera.optical_flow": Format(_flow),
    "sensor.camera.dvs": Format(_dvs, is_event=True),
    "sensor.lidar.ray_cast": Format(_lidar, is_scan=True),
    "sensor.lidar.ray_cast_semantic": Format(_semantic_lidar, is_scan=True),
    "sensor.other.radar": Format(_radar, is_scan=True),
    "sensor.other.gnss": Format(_gnss),
    "sensor.other.imu": Format(_imu),
    "sensor.other.lane_invasion": Format(_lane_invasion, is_event=True),
    "sensor.other.collision": Format(_collision, is_event=True),
    "sensor.other.obstacle": Format(_obstacle, is_event=True),
}
