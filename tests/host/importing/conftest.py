import textwrap
from functools import cached_property

import pytest

from harness import api
from harness.config import compose
from harness.config.folders import Folders


class Import:
    """A file that has been imported, with the config that its experiment gives."""

    def __init__(self, folder, name, text, overrides, options):
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8", newline="")
        self.done = api.import_config(folder / name, overrides, **options)
        self.sources = compose.Sources(Folders(folder / "conf"))
        self.choice = f"+experiment={self.done.path.stem}"

    @cached_property
    def config(self):
        return compose.compose([self.choice], self.sources)

    @property
    def agent(self):
        return self.config.agent

    def keys(self, verdict):
        return {key for finding in getattr(self.done, verdict) for key in finding.keys}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HARNESS_CONFIG_DIR", raising=False)
    return lambda name, text, *overrides, **options: Import(tmp_path, name, text, overrides, options)
