"""The arguments that several functions of the API have in common."""

from collections.abc import Sequence
from pathlib import Path

from harness.config.compose import Sources
from harness.config.folders import Folders
from harness.host.supervise.progress import Watcher
from harness.storage import configs
from harness.util import paths

PathLike = str | Path


def sources(config_dir: PathLike | None, config_file: PathLike | None, watcher: Watcher) -> Sources:
    """Returns where a config is composed from, and warns of the user's files that shadow ours."""
    folders = Folders.find(config_dir)
    for warning in folders.shadow_warnings():
        watcher.say(warning)
    whole = configs.read_whole(paths.absolute(config_file)) if config_file else None
    return Sources(folders, whole)


def command(words: Sequence[str], given: Sources) -> list[str]:
    """Returns the command line that does the same, for the record."""
    line = ["python", "-m", "harness", *words]
    if given.folders.users:
        line.append(f"--config-dir={given.folders.users}")
    if given.file:
        line.append(f"--config={given.file}")
    return line


def listed(given: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    """Returns one path or several as a sequence."""
    return [given] if isinstance(given, str | Path) else given
