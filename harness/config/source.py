"""How Hydra reads the user's config folder."""

from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from harness.config import files, hydra_keys, keys, overrides, spelling
from harness.config.facts import Fact
from harness.config.folders import GROUPS, Folders
from harness.errors import Refused


class UsersFolder(FileConfigSource):
    """Reads the user's files. Hydra's reader misses `# @package` after a BOM, and names no file in errors."""

    @staticmethod
    def scheme() -> str:
        return "users"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = files.read_text(path)
        if not isinstance(files.load(text.encode()), dict):
            raise Refused(f"{path}, line 1: a config holds `key: value` lines, and this file has none.")
        header = self._get_header_dict(text)
        if config_path.startswith("experiment/"):
            header["package"] = header["package"] or "_global_"
        group = f"{config_path.partition('/')[0]}."
        paths = [key.removeprefix(group).split(".") for key in keys.having(Fact.VERBATIM)]
        values = files.with_numbers_as_typed(OmegaConf.to_container(OmegaConf.create(text)), text, paths)
        hydra_keys.check_file(path, values, header["package"])
        _respell_choices(values.get("defaults"), Folders(Path(self.path)))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)


def _respell_choices(defaults: Any, folders: Folders) -> None:
    """Spells each choice in a defaults list, such as `override /agent: PPO`, as its file is named."""
    if not isinstance(defaults, list):
        return
    for entry in defaults:
        if not isinstance(entry, dict):
            continue
        for key, choice in entry.items():
            group = str(key).rpartition("/")[2]
            if group in GROUPS and isinstance(choice, str):
                entry[key] = spelling.as_listed(choice, folders.choices(group))


def search_path(folder: Path) -> str:
    """Returns the override that puts the folder behind the harness's own."""
    SourcesRegistry.instance().register(UsersFolder)
    return f"hydra.searchpath=[{overrides.quoted(f'users://{folder}')}]"
