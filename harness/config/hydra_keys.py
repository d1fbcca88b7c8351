"""Hydra's own settings. The harness obeys only `hydra.sweeper.params`, and refuses the others."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import Refused

OBEYED = "hydra.sweeper.params"
# The first entry that a key begins with gives its remedy.
REMEDIES = {
    "hydra.run": "Use run.root for the folder that holds runs, and run.name for the run's own.",
    "hydra.sweep.": "Use run.root for the folder that holds sweeps, and run.name for the sweep's own.",
    "hydra.job.name": "Use run.name.",
    "hydra.job.env_set": "Use env.variables.",
    "hydra.job.env_copy": "Use env.secrets.",
    "hydra.launcher": "Use launcher=slurm or sweep.address.",
    "hydra.mode": "Add -m to the command for a sweep.",
    "hydra.searchpath": "Use --config-dir.",
    OBEYED: "On the command line, write the values after -m, as in -m seed=1,2.",
    "hydra.sweeper": "For Optuna, use `python -m harness search`.",
}


def is_hydras(key: str) -> bool:
    """Says whether a key, or a group such as `hydra/launcher`, is one of Hydra's own."""
    return key.replace("/", ".").partition(".")[0] == "hydra"


def problem(key: str) -> str:
    """Says that the key would do nothing, and what does its job."""
    dotted = key.replace("/", ".")
    remedy = next((text for start, text in REMEDIES.items() if dotted.startswith(start)), "Leave it out.")
    return f"{key} is a setting of Hydra's that the harness does not use. {remedy}"


def check_file(path: Path, values: dict[str, Any], package: str | None) -> None:
    """Raises Refused if a user's config file sets one. `package` is that of its `# @package` line."""
    prefix = (package or "").removeprefix("_global_").lstrip(".")
    settings = {key: value for key, value in values.items() if key != "defaults"}
    keys = [*_leaves(settings, prefix), *_groups(values.get("defaults"))]
    for key in keys:
        if is_hydras(key) and not f"{key}.".startswith(f"{OBEYED}."):
            raise Refused(f"{path}: {problem(key)}")


def _leaves(values: Any, key: str) -> Iterator[str]:
    if not isinstance(values, dict):
        yield key
        return
    for name, value in values.items():
        yield from _leaves(value, f"{key}.{name}" if key else str(name))


def _groups(defaults: Any) -> Iterator[str]:
    """Yields each group that a defaults list chooses from."""
    if not isinstance(defaults, list):
        return
    for entry in defaults:
        names = entry if isinstance(entry, dict) else [entry]
        for name in names:
            yield str(name).rpartition(" ")[2].lstrip("/")
