"""Writes a translation as an experiment file, and checks it by composing it as a run would."""

import re
import shutil
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Override

from harness.config import compose, defaults, frozen, mappings
from harness.config.folders import GROUPS, Folders
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.importing.translation import NO_CLASS, Translation
from harness.host.importing.values import printable

WIDTH = 110
SECTIONS = ("defaults", "env", "agent", "train", "replay")  # in this order, before any other
PLAIN_TEXT = re.compile(r"[A-Za-z_][\w./:=-]*")


class Experiment:
    def __init__(self, translation: Translation, overrides: Sequence[Override]) -> None:
        """The overrides are the user's own words to us, so an interpolation in one stays one."""
        self._without_equal = translation.without_equal
        self._groups = dict(translation.groups)
        self.values: dict[str, Any] = {}
        chosen = {each.key_or_group: str(each.value()) for each in overrides if each.key_or_group in GROUPS}
        for key, value in translation.settings.items():
            if key != "env.id" or "env" not in chosen:
                _set(self.values, key, _as_text(value))
        self._groups |= chosen
        for override in overrides:
            if override.is_delete() or override.key_or_group in ("agent", "experiment"):
                raise Refused(
                    f"{override.input_line} does not go with an import. For the agent, use --algorithm."
                )
            if override.key_or_group not in GROUPS:
                _set(self.values, override.key_or_group, override.value())

    @property
    def missing(self) -> list[str]:
        """The keys that the file cannot give, and that a command must."""
        values = frozen.flatten(self.values)
        return [key for key, value in values.items() if value in (defaults.NO_DEFAULT, NO_CLASS)]

    def text(self, origin: str) -> str:
        """Returns the file. Its comments name keys and no values, which might be secrets."""
        notes = [f"Imported from {origin}."]
        for finding in self._without_equal:
            notes.append(f"No equal for {', '.join(finding.keys) or finding.given}: {finding.outcome}.")
        lines = ["# @package _global_"]
        for note in notes:
            # Hydra would read a line that begins with @ as one of its headers.
            plain = printable(note).replace("@", "(at)")
            lines += textwrap.wrap(plain, WIDTH, initial_indent="# ", subsequent_indent="#   ")
        choices = [{f"override /{group}": choice} for group, choice in sorted(self._groups.items())]
        values = {"defaults": choices} | self.values
        for section in dict.fromkeys([*SECTIONS, *values]):
            if section in values:
                lines.append(_dump({section: values[section]}))
        return "\n".join(lines)

    def check(self, folders: Folders) -> Config:
        """Returns the config that the file gives, or raises Refused with all of its problems."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for group in self._groups:
                if folders.users and (folders.users / group).is_dir():
                    shutil.copytree(folders.users / group, folder / group)
            (folder / "experiment").mkdir()
            (folder / "experiment/imported.yaml").write_text(self.text("a file"), encoding="utf-8")
            stand_ins = [f"{key}={NO_CLASS}" for key in self.missing]
            return compose.compose(["+experiment=imported", *stand_ins], compose.Sources(Folders(folder)))


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    if isinstance(value, dict) and isinstance(values.get(name), dict):
        value = values[name] | value
    values[name] = value


def _as_text(value: Any) -> Any:
    """Returns the value with no text in it that OmegaConf would take for a reference."""
    if isinstance(value, dict):
        return {name: _as_text(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return mappings.without_references(value) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quotes all but plain words, since OmegaConf reads more as numbers than PyYAML does."""
        is_plain = PLAIN_TEXT.fullmatch(data.removeprefix("override /"))
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_plain else '"')

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_short = len(str(data)) < WIDTH - 20 and not any(isinstance(each, dict) for each in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_short)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def _dump(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, width=WIDTH)
