"""The imports of a worker with an agent, done before all else so that its spare has them too."""

import gc
import importlib
import random

from harness.config import schema
from harness.config.agents import BuiltInConfig
from harness.worker.messages import Task


def import_agent(task: Task) -> bool:
    """Says whether the process may fork now."""
    config = schema.validate(task.config)
    if config.budget.gpus:  # An import may start the GPU's driver, which a fork does not survive.
        return False
    gc.disable()  # Imports make little garbage, and the search for it takes a fifth of their time.
    try:
        for name in ("gymnasium", "harness.rl.loop"):
            importlib.import_module(name)
        if isinstance(config.agent, BuiltInConfig):
            getattr(importlib.import_module("harness.agents"), config.agent.name.capitalize())
    finally:
        gc.freeze()  # Later searches would write to every object, and so copy the pages of the spare.
        gc.enable()
    return True


def draw_as_import_would(config: schema.Config) -> None:
    """RLlib imports Rich, which takes one number from `random`. The weights of a user's module that draws
    from there too must not depend on whether that import came before the stream was seeded, or after."""
    if isinstance(config.agent, BuiltInConfig) and not config.budget.gpus:
        random.getrandbits(24)
