"""The entry point of all work, which a keeper starts as `python -m harness.worker.main ROLE SCRATCH`."""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from harness.util import imports, temporary
from harness.worker import bytecode
from harness.worker.protocol.link import Link, run_worker
from harness.worker.protocol.tasks import (
    DatasetTask,
    DispatcherTask,
    EvaluateTask,
    ExportTask,
    ServerTask,
    SidecarTask,
    Task,
    TrainerTask,
)


@dataclass(frozen=True)
class Role:
    module: str  # by its name, so that a process imports only what its own role needs
    task: type[Task]
    imports_agent: bool = False  # before all else, so that a spare can be forked with those imports

    def load(self) -> Callable[[Link[Any]], None]:
        """Imports the role's module, and returns the function that does its work."""
        return importlib.import_module(self.module).main


ROLES = {
    "trainer": Role("harness.worker.roles.training", TrainerTask, imports_agent=True),
    "probe": Role("harness.worker.roles.probe", TrainerTask, imports_agent=True),
    "evaluate": Role("harness.worker.roles.evaluate", EvaluateTask, imports_agent=True),
    "export": Role("harness.worker.roles.export", ExportTask, imports_agent=True),
    "script": Role("harness.worker.roles.script", TrainerTask),
    "rllib": Role("harness.worker.roles.rllib", TrainerTask),
    "rllib_evaluate": Role("harness.worker.roles.rllib_evaluate", EvaluateTask),
    "rllib_export": Role("harness.worker.roles.rllib_export", ExportTask),
    "dataset": Role("harness.worker.roles.dataset", DatasetTask),
    "sidecar": Role("harness.worker.roles.sidecar", SidecarTask),
    "server": Role("harness.worker.roles.server", ServerTask),
    "dispatcher": Role("harness.host.sweep.dispatcher", DispatcherTask),
}


def main(role: Role, scratch: Path) -> NoReturn:
    os.environ[temporary.VARIABLE] = str(scratch)
    with imports.without_collection(), bytecode.used():
        work = role.load()
    prepare: Callable[[Any], bool] | None = None
    if role.imports_agent:
        from harness.worker.roles.ahead import import_agent

        prepare = import_agent
    run_worker(work, role.task, scratch, prepare)


if __name__ == "__main__":
    main(ROLES[sys.argv[1]], Path(sys.argv[2]))
