"""The imports of a worker with an agent, done before all else so that its spare has them too."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from harness.config import schema
from harness.config.agents import ShippedConfig
from harness.worker.protocol.tasks import RunTask


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, whose searches take a quarter of the time of imports and find little."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Later searches would write to every object, and so copy the pages of a spare.
        gc.enable()


def import_agent(task: RunTask) -> bool:
    """Imports what the task's agent needs, and says whether the process may fork now."""
    config = schema.validate(task.config)
    if config.budget.gpus:  # An import may start the GPU's driver, which a fork does not survive.
        return False
    with importing():
        for name in ("gymnasium", "harness.rl.loop"):
            importlib.import_module(name)
        if isinstance(config.agent, ShippedConfig):
            getattr(importlib.import_module("harness.agents"), config.agent.name.capitalize())
    return True
