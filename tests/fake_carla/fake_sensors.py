"""The fake's sensors. Their data has the real layout, and tells the frame that it is of."""

import struct

import carla
from fake_actors import Actor
from fake_noting import Noted, made

TOUCHING_M = 2.0


class Image(Noted):
    pass


class OpticalFlowImage(Noted):
    pass


class DVSEventArray(Noted):
    pass


class LidarMeasurement(Noted):
    pass


class SemanticLidarMeasurement(Noted):
    pass


class RadarMeasurement(Noted):
    pass


class GnssMeasurement(Noted):
    pass


class IMUMeasurement(Noted):
    pass


class LaneInvasionEvent(Noted):
    pass


class CollisionEvent(Noted):
    pass


class ObstacleDetectionEvent(Noted):
    pass


class ServerSideSensor(Actor):
    _callback = None
    _lane = None

    def listen(self, callback):
        self._callback = callback

    def stop(self):
        self._callback = None

    def _measurements(self, frame):
        """Returns what a sensor sends at every tick."""
        kind = self._["type_id"].removeprefix("sensor.")
        if kind.startswith("camera.") and self._world._settings.no_rendering_mode:
            return []
        if kind == "camera.optical_flow":
            return [self._image(OpticalFlowImage, frame, struct.pack("2f", frame, -1))]
        if kind.startswith("camera.") and kind != "camera.dvs":
            return [self._image(Image, frame, bytes([frame % 256, 2, 3, 255]))]
        if kind == "lidar.ray_cast":
            return [made(LidarMeasurement, frame=frame, raw_data=struct.pack("4f", frame, 2, 3, 0.5) * 3)]
        if kind == "lidar.ray_cast_semantic":
            point = struct.pack("4f2I", frame, 2, 3, 0.5, 77, 14)
            return [made(SemanticLidarMeasurement, frame=frame, raw_data=point * 3)]
        if kind == "other.radar":  # velocity, azimuth, altitude, depth
            return [made(RadarMeasurement, frame=frame, raw_data=struct.pack("4f", -4, 0.25, 0.5, frame) * 3)]
        if kind == "other.gnss":
            return [made(GnssMeasurement, frame=frame, latitude=frame, longitude=2.0, altitude=3.0)]
        if kind == "other.imu":
            vectors = {"accelerometer": carla.Vector3D(frame, 2, 3), "gyroscope": carla.Vector3D(4, 5, 6)}
            return [made(IMUMeasurement, frame=frame, compass=7.0, **vectors)]
        return []

    def _events(self, frame):
        kind = self._["type_id"].removeprefix("sensor.")
        hero = self._parent
        if kind == "camera.dvs" and hero._velocity.length():
            events = struct.pack("<2Hq?", 1, 0, frame, True) + struct.pack("<2Hq?", 0, 2, frame, False)
            return [made(DVSEventArray, frame=frame, raw_data=events, **self._size())]
        if kind == "other.lane_invasion":
            before = self._lane
            self._lane = self._world._map.get_waypoint(hero._transform.location)
            if before and before.lane_id != self._lane.lane_id:
                crossed = {"transform": hero._transform, "crossed_lane_markings": [before.right_lane_marking]}
                return [made(LaneInvasionEvent, frame=frame, **crossed)]
        if kind == "other.collision":  # A real one also reports one touch several times.
            hit = {"frame": frame, "normal_impulse": carla.Vector3D(3, 4, 0)}
            return [
                made(CollisionEvent, other_actor=other, **hit) for other, _ in self._within(TOUCHING_M)
            ] * 2
        if kind == "other.obstacle":
            near = self._within(self._values["distance"])
            return [
                made(ObstacleDetectionEvent, frame=frame, other_actor=other, distance=distance)
                for other, distance in near
            ]
        return []

    def _within(self, metres):
        here = self._parent._transform.location
        others = [body for body in self._world._bodies() if body is not self._parent]
        distances = [(other, other._transform.location.distance(here)) for other in others]
        return [(other, distance) for other, distance in distances if distance < metres]

    def _size(self):
        return {"width": self._values["image_size_x"], "height": self._values["image_size_y"]}

    def _image(self, kind, frame, pixel):
        size = self._size()
        return made(kind, frame=frame, raw_data=pixel * size["width"] * size["height"], **size)
