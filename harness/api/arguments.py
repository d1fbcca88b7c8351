"""What the functions that start something new have in common."""

from collections.abc import Sequence
from pathlib import Path

from harness.config.compose import Sources
from harness.config.folders import Folders
from harness.host.supervise.progress import Watcher
from harness.util import paths

PathLike = str | Path


def sources(config_dir: PathLike | None, config_file: PathLike | None, watcher: Watcher) -> Sources:
    folders = Folders.find(config_dir)
    for warning in folders.shadow_warnings():
        watcher.say(warning)
    return Sources(folders, paths.absolute(config_file) if config_file else None)


def command(words: Sequence[str], given: Sources) -> list[str]:
    """The command line that does the same, for the record."""
    flags = {"--config-dir": given.folders.users, "--config": given.file}
    return ["python", "-m", "harness", *words, *(f"{flag}={path}" for flag, path in flags.items() if path)]
