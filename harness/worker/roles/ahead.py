"""The imports of a worker with an agent, done before all else so that its spare has them too."""

import gc
import importlib
import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager

from harness.config import schema
from harness.config.agents import ShippedConfig
from harness.config.schema import Config
from harness.util import imports
from harness.worker import bytecode
from harness.worker.protocol.tasks import EvaluateTask, RunTask, TrainerTask

# A third of torch's import goes on these. They serve tracing and the meta device, and nothing else.
TRACING_MODULES = ("torch._meta_registrations", "torch.distributed._meta_registrations", "torch.export")
# Torch's modules import each other in cycles, so only a version that was tried may lack them.
TRIED_TORCH = "2.16."


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector from what is imported, now and for good."""
    with imports.without_collection():
        try:
            yield
        finally:
            gc.freeze()  # Later searches would write to every object, and so copy the pages of a spare.


def import_agent(task: RunTask) -> bool:
    """Imports what the task's agent needs, and says whether the process may fork now."""
    config = schema.validate(task.config)
    if config.budget.gpus:  # An import may start the GPU's driver, which a fork does not survive.
        return False
    with importing(), bytecode.used():
        if not _may_trace(task, config):
            _import_torch_without_tracing()
        for name in ("gymnasium", "harness.rl.loop"):
            importlib.import_module(name)
        if isinstance(config.agent, ShippedConfig):
            getattr(importlib.import_module("harness.agents"), config.agent.name.capitalize())
    return True


def _import_torch_without_tracing() -> None:
    with imports.deferring(*TRACING_MODULES):
        torch = importlib.import_module("torch")
    # No generator can be made until this is done, which torch leaves to one of those modules' imports.
    metaclass = importlib.import_module("torch._custom_class_base").CustomClassBaseMeta
    torch._C._set_generator_metaclass(metaclass)


def _may_trace(task: RunTask, config: Config) -> bool:
    """Says whether this process or its spare may need all of torch, as any code of the user's may."""
    keeps_its_config = isinstance(task, TrainerTask) and not task.only_begins
    if not (keeps_its_config or isinstance(task, EvaluateTask)):
        return True
    if not config.is_compiled or config.has_foreign_code_in_trainer:
        return True
    return not importlib.metadata.version("torch").startswith(TRIED_TORCH)
