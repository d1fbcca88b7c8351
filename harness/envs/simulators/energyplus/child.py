"""The program in which EnergyPlus runs, one simulation after another. It imports nothing of the harness.

It talks to `engine.py` over its standard streams. A simulation goes like this:

    engine   JSON: the command's options, and the variables, meters and actuators
    child    JSON, at the first timestep after the sizing and the warm-up: the handles
    engine   JSON: the handles to use, and the timesteps of a step
    child    NUMBERS, at the end of each step: the `Day`, then each timestep's variables and meters
    engine   NUMBERS: a value for each actuator's handle
    child    END, with the exit code

The engine may answer with END at any time, which stops the simulation.
"""

import faulthandler
import json
import os
import shutil
import signal
import struct
import sys
import traceback
from array import array
from typing import IO, Any, NamedTuple

JSON, NUMBERS, END = range(3)
HEAD = struct.Struct("<BI")  # a message's kind, and the length of what follows
NO_HANDLE = -1
WEATHER_FILE_RUN = 3  # the kind of simulation that is not for sizing


class Day(NamedTuple):
    """What EnergyPlus says of the present day, under the names of its own functions."""

    month: float
    day_of_month: float
    day_of_year: float
    day_of_week: float
    holiday_index: float
    daylight_savings_time_indicator: float


class Line:
    """One end of the two pipes."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    def send(self, kind: int, content: Any = None) -> None:
        body = array("d", content).tobytes() if kind == NUMBERS else json.dumps(content).encode()
        self._outgoing.write(HEAD.pack(kind, len(body)) + body)
        self._outgoing.flush()

    def receive(self) -> tuple[int, Any]:
        """Returns a message's kind and content. Raises BrokenPipeError if the other end has gone."""
        kind, length = HEAD.unpack(self._read(HEAD.size))
        body = self._read(length)
        return kind, array("d", body).tolist() if kind == NUMBERS else json.loads(body)

    def _read(self, length: int) -> bytes:
        content = self._incoming.read(length)
        if len(content) < length:
            raise BrokenPipeError
        return content


class Simulation:
    def __init__(self, api: Any, line: Line, request: dict[str, Any]) -> None:
        self._api = api
        self._line = line
        self._request = request
        self._state = api.state_manager.new_state()
        self._plan: dict[str, Any] = {}  # the engine's answer at the first timestep
        self._timesteps = 0
        self._day: list[float] = []
        self._values: list[float] = []
        self._is_stopped = False

    def run(self) -> int:
        """Returns EnergyPlus's exit code."""
        runtime = self._api.runtime
        runtime.set_console_output_status(self._state, False)
        for name, key in self._request["variables"]:
            self._api.exchange.request_variable(self._state, name, key)
        runtime.callback_end_zone_timestep_after_zone_reporting(self._state, self._on_any_timestep)
        exit_code: int = runtime.run_energyplus(self._state, self._request["options"])
        runtime.clear_callbacks()
        self._api.state_manager.delete_state(self._state)
        return exit_code

    def _on_any_timestep(self, _: object) -> None:
        exchange = self._api.exchange
        if self._is_stopped or exchange.warmup_flag(self._state):
            return
        try:
            if not self._plan and exchange.kind_of_sim(self._state) == WEATHER_FILE_RUN:
                self._plan = self._ask(JSON, self._handles())
            if self._plan:
                self._on_timestep()
        except BaseException as error:  # None can pass through EnergyPlus.
            if not isinstance(error, BrokenPipeError):
                traceback.print_exc()
            shutil.rmtree(self._request["folder"], ignore_errors=True)
            os._exit(1)

    def _on_timestep(self) -> None:
        exchange = self._api.exchange
        state = self._state
        plan = self._plan
        if self._timesteps % plan["timesteps_a_day"] == 0:
            self._day = [getattr(exchange, name)(state) for name in Day._fields]
        self._timesteps += 1
        for handle in plan["variables"]:
            self._values.append(exchange.get_variable_value(state, handle))
        for handle in plan["meters"]:
            self._values.append(exchange.get_meter_value(state, handle))
        if self._timesteps % plan["timesteps_a_step"] == 0:
            actions = self._ask(NUMBERS, self._day + self._values)
            self._values.clear()
            if not self._is_stopped:
                for handle, value in zip(plan["actuators"], actions, strict=True):
                    exchange.set_actuator_value(state, handle, value)

    def _ask(self, kind: int, content: Any) -> Any:
        self._line.send(kind, content)
        kind, answer = self._line.receive()
        if kind == END:
            self._is_stopped = True
            self._api.runtime.stop_simulation(self._state)
        return answer

    def _handles(self) -> dict[str, Any]:
        """Returns the handles of what was asked for. If any is missing, it lists all that there is."""
        exchange = self._api.exchange
        state = self._state
        request = self._request
        variables = [exchange.get_variable_handle(state, *each) for each in request["variables"]]
        meters = [exchange.get_meter_handle(state, each) for each in request["meters"]]
        actuators = [exchange.get_actuator_handle(state, *each) for each in request["actuators"]]
        listed = exchange.get_api_data(state) if NO_HANDLE in variables + meters + actuators else []
        return {
            "pid": os.getpid(),  # On Windows, a virtual environment's python.exe only starts this process.
            "variables": variables,
            "meters": meters,
            "actuators": actuators,
            "points": [(each.what, each.name, each.type, each.key) for each in listed],
            "timesteps_an_hour": exchange.num_time_steps_in_hour(state),
        }


def main(packages: str) -> None:
    """Simulates until the engine goes. `packages` is the folder that holds pyenergyplus."""
    faulthandler.enable()
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):  # A terminal or a scheduler sends them to all.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    line = Line(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    sys.path.append(packages)
    from pyenergyplus.api import EnergyPlusAPI

    api = EnergyPlusAPI()
    try:
        while True:
            _, request = line.receive()
            line.send(END, Simulation(api, line, request).run())
    except BrokenPipeError:
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
