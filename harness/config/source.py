"""How Hydra reads the user's config folder."""

from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from harness.config import files, overrides
from harness.errors import Refused


class UsersFolder(FileConfigSource):
    """Hydra's own reader misses the `# @package` line after a BOM, and names no file for a bad byte."""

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
        paths = [key.removeprefix(group).split(".") for key in overrides.PATH_KEYS]
        values = files.with_numbers_as_typed(OmegaConf.to_container(OmegaConf.create(text)), text, paths)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)


def search_path(folder: Path) -> str:
    """The override that puts the folder behind the harness's own."""
    SourcesRegistry.instance().register(UsersFolder)
    return f"hydra.searchpath=[{QuotedString(f'users://{folder}', Quote.single).with_quotes()}]"
