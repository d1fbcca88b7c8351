"""One episode: a simulation of its own, and sumo-rl's `TrafficSignal` for the light under control."""

from collections.abc import Callable
from typing import Any, NamedTuple

from harness.envs.simulators import arguments
from harness.envs.simulators.sumo import packages
from harness.envs.simulators.sumo.settings import Settings
from harness.envs.simulators.sumo.simulation import Simulation
from harness.errors import CannotMakeEnv

STOPPED_M_PER_S = 0.1  # Below this, SUMO counts a vehicle as waiting.
MOST_LISTED_LIGHTS = 20


class Task(NamedTuple):
    """The settings, with their files and functions found."""

    settings: Settings
    options: list[str]
    reward: Callable[[Any], float]
    observer: Callable[[Any], Any]


class Episode:
    """Runs the simulation from one action to the next.

    It is the `env` of its `signal`, so its public attributes have the names that they have in sumo-rl's env.
    """

    def __init__(self, task: Task, seed: int) -> None:
        settings = task.settings
        self._settings = settings
        self._green_from_s = settings.start_seconds
        self.sim_step = float(settings.start_seconds)
        self.begin_time = settings.start_seconds
        self.sim_max_time = settings.start_seconds + settings.episode_seconds
        self.delta_time = settings.step_seconds
        self.fixed_ts = settings.own_program
        self.observation_class = task.observer
        self.vehicles: dict[str, Any] = {}  # sumo-rl's notes of their waiting
        self.simulation = Simulation([*task.options, "--seed", str(seed)])
        self.sumo = self.simulation.connection
        with self.simulation.watched():
            self._require_fitting_options()
            self.signal = self._make_signal(task)
            self.ts_ids = [self.signal.id]
            self.traffic_signals = {self.signal.id: self.signal}

    @property
    def is_over(self) -> bool:
        return self.sim_step >= self.sim_max_time

    def advance(self, phase: int) -> None:
        """Asks for a green phase, and runs the simulation for one step of the env."""
        left_s = self._settings.step_seconds
        if not self.fixed_ts:
            self.signal.set_next_phase(self._within_max_green(phase))
        if self.signal.is_yellow:
            self._run(self._settings.yellow_seconds)
            self._green_from_s = int(self.sim_step)
            left_s -= self._settings.yellow_seconds
        self._run(left_s)

    def info(self) -> dict[str, float]:
        """Returns sumo-rl's figures for the whole net, and the number of vehicles that find no room in it."""
        vehicles = self.sumo.vehicle.getIDList()
        speeds = list(map(self.sumo.vehicle.getSpeed, vehicles))
        waiting_s = sum(map(self.sumo.vehicle.getWaitingTime, vehicles))
        count = max(1, len(speeds))
        return {
            "step": self.sim_step,
            "system_total_stopped": sum(speed < STOPPED_M_PER_S for speed in speeds),
            "system_total_waiting_time": waiting_s,
            "system_mean_waiting_time": waiting_s / count,
            "system_mean_speed": sum(speeds) / count,
            "system_backlog": int(self.sumo.simulation.getParameter("", "stats.vehicles.waiting")),
        }

    def _run(self, seconds: int) -> None:
        self.sim_step += seconds
        self.sumo.simulationStep(self.sim_step)
        for _ in range(seconds):
            self.signal.update()

    def _within_max_green(self, phase: int) -> int:
        """Returns the next phase in place of one that would stay green for too long."""
        most_s = self._settings.max_green_seconds
        green_s = self.sim_step + self._settings.step_seconds - self._green_from_s
        if most_s and phase == self.signal.green_phase and green_s > most_s:
            return (phase + 1) % self.signal.num_green_phases
        return phase

    def _require_fitting_options(self) -> None:
        """Asks SUMO itself, since an option has several spellings and may stand in a file."""
        if self.sumo.simulation.getOption("random").lower() == "true":
            raise CannotMakeEnv(
                "SUMO's --random would take the traffic out of the seed's hands. Leave it out."
            )
        step_ms = round(1000 * self.sumo.simulation.getDeltaT())
        if 1000 % step_ms:
            raise CannotMakeEnv(f"SUMO's --step-length must divide a second, and is {step_ms / 1000:g}.")

    def _make_signal(self, task: Task) -> Any:
        settings = self._settings
        signal = packages.sumo_rl().TrafficSignal(
            self,
            self._light(),
            settings.step_seconds,
            settings.yellow_seconds,
            settings.min_green_seconds,
            settings.max_green_seconds,
            settings.start_seconds,
            task.reward,
            self.sumo,
        )
        signal.out_lanes.sort()  # They come from a set, whose order differs from process to process.
        return signal

    def _light(self) -> str:
        lights = self.sumo.trafficlight.getIDList()
        if not lights:
            raise CannotMakeEnv(f"The net {self._settings.net} has no traffic light.")
        if self._settings.light is not None:
            return arguments.known_name("light", self._settings.light, lights, "traffic light of the net")
        if len(lights) > 1:
            listed = ", ".join(lights[:MOST_LISTED_LIGHTS])
            raise CannotMakeEnv(
                f"The net has {len(lights)} traffic lights. Name the one to control in env.kwargs.light, "
                f"such as: {listed}."
            )
        return lights[0]
