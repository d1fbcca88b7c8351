"""The fake's vehicles, walkers and lights. A car goes ahead with its throttle, and aside with its wheel."""

import carla
from fake_noting import Noted

TOP_SPEED_M_S = 10
LIGHT_STATES = (carla.TrafficLightState.Red, carla.TrafficLightState.Green, carla.TrafficLightState.Yellow)
LIGHT_TICKS = 40


def copied(transform):
    return carla.Transform(transform.location, transform.rotation)


class Actor(Noted):
    def get_transform(self):
        return copied(self._transform)

    def get_location(self):
        return copied(self._transform).location

    def get_velocity(self):
        return self._velocity

    def set_transform(self, transform):
        self._transform = copied(transform)

    def set_target_velocity(self, velocity):
        assert isinstance(velocity, carla.Vector3D)
        self._velocity = velocity

    def set_target_angular_velocity(self, velocity):
        assert isinstance(velocity, carla.Vector3D)

    def _advance(self, seconds):
        self._transform.location += self._velocity * seconds


class Vehicle(Actor):
    _control = carla.VehicleControl()
    _autopilot_m_s = None
    _neutral_s = 2.0  # for which a new car's automatic gearbox ignores the throttle

    def apply_control(self, control):
        assert isinstance(control, carla.VehicleControl)
        if control.manual_gear_shift and control.gear:
            self._neutral_s = 0.0
        self._control = control

    def set_autopilot(self, enabled, tm_port):
        manager = self._world._manager
        assert tm_port == manager._port
        assert manager._is_synchronous
        self._autopilot_m_s = manager._random.uniform(2, 8)

    def _advance(self, seconds):
        if self._autopilot_m_s:
            lane = self._world._map.get_waypoint(self._transform.location)
            self._transform = lane.next(self._autopilot_m_s * seconds)[0].transform
            return
        throttle = self._control.throttle if self._neutral_s <= 0 else 0.0
        if self._control.throttle:
            self._neutral_s -= seconds
        ahead = self._transform.get_forward_vector() * throttle
        aside = self._transform.get_right_vector() * self._control.steer
        self._velocity = (ahead + aside) * TOP_SPEED_M_S
        super()._advance(seconds)


class Walker(Actor):
    pass


class WalkerAIController(Actor):
    _is_started = False

    def start(self):
        assert self._world._frame > self._born_frame, "the client learns a walker's place only at a tick"
        self._is_started = True

    def go_to_location(self, destination):
        assert self._is_started
        way = destination - self._parent._transform.location
        self._parent._velocity = carla.Vector3D(way.x, way.y, 0) / max(way.length(), 1)

    def stop(self):
        self._is_started = False


class TrafficLight(Actor):
    _ticks = 0

    def get_state(self):
        return LIGHT_STATES[self._ticks // LIGHT_TICKS % len(LIGHT_STATES)]

    def get_stop_waypoints(self):
        return self._stops

    def _advance(self, seconds):
        self._ticks += 1
