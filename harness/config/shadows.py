"""A user's config file that has the name of one of ours. Hydra takes ours, and says nothing of theirs."""

from collections.abc import Collection
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from harness.config import files, schema, sweeps
from harness.config.folders import Folders
from harness.errors import Refused

MAIN = "config.yaml"


def refuse(folders: Folders, lines: list[str], groups: Collection[str] | None) -> None:
    """Raises Refused if these overrides take a file of ours in place of the user's. Hydra must be set up.

    With `groups`, only their files count.
    """
    shadowed = [name for name in folders.shadowed() if groups is None or name.partition("/")[0] in groups]
    if not shadowed:
        return
    defaults = GlobalHydra.instance().config_loader().compute_defaults_list("config", lines, RunMode.RUN)
    used = {f"{each.config_path}.yaml" for each in defaults.defaults}
    for name in shadowed:
        users = Path(str(folders.users), name)
        if name not in used or (name == MAIN and not _has_only_our_keys(users)):
            continue
        remedy = "Move it into experiment/" if name == MAIN else "Rename it"
        raise Refused(
            f"{users} would not be used, since the harness has a {name} of its own. {remedy}, and "
            "choose it by its new name. If it is another program's, give --config-dir another folder."
        )


def _has_only_our_keys(path: Path) -> bool:
    """Says whether a config.yaml is meant for us. Any other belongs to another program that uses Hydra."""
    try:
        values = files.load(files.read_bytes(path))
    except (OSError, Refused):
        return False
    keys = set(values) - {"defaults", "hydra"} if isinstance(values, dict) else set()
    return bool(keys) and keys <= {*schema.Config.model_fields, *sweeps.SweepSettings.model_fields}
