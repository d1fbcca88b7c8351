"""The hero's sensors, whose data arrives in the client's threads and is matched here to frames."""

import queue
from collections.abc import Mapping
from typing import Any

from harness.envs.simulators.carla import blueprints, readings, scene

Reading = tuple[int, Any]  # a frame, and a sensor's value at it


class Inbox:
    """What one source has sent, each piece with a `frame`."""

    def __init__(self, source: str, timeout_s: float) -> None:
        self._source = source
        self._timeout_s = timeout_s
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.put = self._queue.put

    def wait_for(self, frame: int) -> Any:
        """Returns the data of a frame, and drops that of earlier ones."""
        while True:
            try:
                data = self._queue.get(timeout=self._timeout_s)
            except queue.Empty:
                raise TimeoutError(
                    f"{self._source} sent nothing for frame {frame} in {self._timeout_s:g} s. If the server "
                    "is only slow, raise env.kwargs.timeout_s."
                ) from None
            if data.frame >= frame:
                return data

    def take_all(self) -> list[Any]:
        return [self._queue.get() for _ in range(self._queue.qsize())]


class Sensors:
    """All of the server's sensors on the hero."""

    def __init__(self, world: Any, wanted: Mapping[str, scene.Sensor], timeout_s: float) -> None:
        self._world = world
        self._wanted = wanted
        library = world.get_blueprint_library()
        self._blueprints = {name: blueprints.sensor(library, name, each) for name, each in wanted.items()}
        self._inboxes = {name: Inbox(f"The sensor {name}", timeout_s) for name in wanted}
        self._event_names = [name for name, each in wanted.items() if readings.FORMATS[each.type].is_event]
        self._ticks = Inbox("The world", timeout_s)
        self._tick_listener: int | None = None
        self._actors: list[Any] = []
        self._held: dict[str, Any] = {}
        self._first_frame = 0

    def attach(self, hero: Any) -> None:
        for name, blueprint in self._blueprints.items():
            actor = self._world.spawn_actor(blueprint, self._wanted[name].transform, attach_to=hero)
            self._actors.append(actor)
            actor.listen(self._inboxes[name].put)
        if self._event_names:
            # The client finds lane invasions in a listener of its own. This one is called after it.
            self._tick_listener = self._world.on_tick(self._ticks.put)

    def detach(self) -> list[Any]:
        """Stops the sensors, and returns them to be destroyed."""
        if self._tick_listener is not None:
            self._world.remove_on_tick(self._tick_listener)
            self._tick_listener = None
        actors = self._actors
        self._actors = []
        for actor in actors:
            actor.stop()
        return actors

    def forget(self, up_to_frame: int) -> None:
        """Drops all that was sent, and any event up to that frame which is still on its way."""
        self._first_frame = up_to_frame + 1
        self._held = {}
        for inbox in self._inboxes.values():
            inbox.take_all()

    def read(self, frame: int) -> dict[str, Reading]:
        """Returns each sensor's value at the frame. An event sensor has its first new event, if any."""
        found = {}
        for name, wanted in self._wanted.items():
            if name in self._event_names:
                continue
            data = self._inboxes[name].wait_for(frame)
            if name not in self._held or frame - self._held[name].frame >= wanted.period_ticks:
                self._held[name] = data
            found[name] = self._held[name]
        if self._event_names:
            self._ticks.wait_for(frame)
        for name in self._event_names:
            events = [event for event in self._inboxes[name].take_all() if event.frame >= self._first_frame]
            if events:
                found[name] = events[0]
        return {
            name: (data.frame, readings.FORMATS[self._wanted[name].type].read(data))
            for name, data in found.items()
        }
