"""The table of names that users' stored files may hold, and where each of those things is now.

A run's config names its env's module, a checkpoint names the classes of its values, and a queued Slurm job
names the module that it will run. Add a line here whenever such a module moves, or one of the form
`module:Class` if a class that a checkpoint may name moves by itself.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

RENAMES = {
    "harness.batch": "harness.host.batch",
    "harness.envs.driving": "harness.envs.simulators.driving",
    "harness.plan.probe_job": "harness.host.plan.probe_job",
}


def today(name: str) -> str:
    """Returns the present form of a stored `module` or `module:name`."""
    if name in RENAMES:
        return RENAMES[name]
    module, colon, inner = name.partition(":")
    for former, present in RENAMES.items():
        if module == former or module.startswith(f"{former}."):
            return present + module.removeprefix(former) + colon + inner
    return name


class Finder(MetaPathFinder, Loader):
    """Lets `import` and `python -m` take a former name."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in RENAMES:
            return ModuleSpec(fullname, self)
        modules = [former for former in RENAMES if ":" not in former]
        if any(former.startswith(f"{fullname}.") for former in modules):  # Its package may be gone too.
            return ModuleSpec(fullname, None, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(RENAMES[module.__name__])

    def get_code(self, fullname: str) -> CodeType:
        """Returns what `python -m` runs."""
        source = f"import runpy; runpy.run_module({RENAMES[fullname]!r}, run_name='__main__', alter_sys=True)"
        return compile(source, fullname, "exec")


def install() -> None:
    sys.meta_path.append(Finder())  # As the last, it is asked only for a module that does not exist.
