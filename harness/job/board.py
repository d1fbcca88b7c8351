"""Writes metrics.csv again, for TensorBoard. Each start writes it anew, so no stretch shows twice."""

import shutil
import time

from harness.storage import tables
from harness.storage.folder import RunFolder
from harness.util import durable
from harness.util.event_protos import Event, as_record


class Board:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.tensorboard
        with durable.writing(self._folder):
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir(exist_ok=True)
            self._file = (self._folder / f"events.out.tfevents.{int(time.time())}").open("wb")
            self._file.write(as_record(Event(wall_time=time.time(), file_version="brain.Event:2")))
        for row in tables.numbers(folder, folder.metrics):
            step = int(row.pop("step"))
            self.add(step, row)
        self.flush()

    def add(self, step: int, metrics: dict[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            event.summary.value.add(tag=name, simple_value=value)
        with durable.writing(self._folder):
            self._file.write(as_record(event))

    def flush(self) -> None:
        with durable.writing(self._folder):
            self._file.flush()
