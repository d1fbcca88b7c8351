"""A run's config with nothing of its author's machine in it, and back into one for this machine."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from harness.config import frozen, requirements, schema
from harness.config.facts import Fact
from harness.config.schema import Config
from harness.errors import Refused
from harness.storage.folder import START_WEIGHTS

HERE = "<here>"  # the folder in which whoever reproduces the run has its data
ON_EVERY_MACHINE = ("/usr/", "/bin/", "/dev/", "/etc/", "/proc/")


class Places:
    """The files and folders that these configs name, each with its name in a pack."""

    def __init__(self, configs: list[Config]) -> None:
        codes = [Path(each.env.code) for each in configs if each.env.code]
        self._names: dict[Path, str] = {}
        paths = {path for each in configs for path in _paths_in(_neutral(each))}
        for path in sorted(paths - set(codes)):
            if not any(path.is_relative_to(known) for known in self._names):
                inside = [path.relative_to(code).as_posix() for code in codes if path.is_relative_to(code)]
                name = inside[0] if inside else path.name
                if name in self._names.values():
                    raise Refused(
                        f"The run uses two things that are named {name}, and a pack knows each by its name."
                    )
                self._names[path] = name
        self.needs = sorted(self._names.values())
        self._stand_ins = {str(path): f"{HERE}/{name}" for path, name in self._names.items()}
        self._stand_ins |= dict.fromkeys(map(str, codes), HERE)
        self._private = [path for path in (*self._stand_ins, str(Path.home())) if Path(path).name]

    def concealed(self, config: Config) -> dict[str, Any]:
        """Returns a config's values as a pack holds them, with a stand-in for each path."""
        values = _each_text(_neutral(config).plain(), self._with_stand_ins)
        for key, value in frozen.flatten(values).items():
            if self.is_named_in(str(value).encode(errors="replace")):
                raise Refused(
                    f"{key} has a path in your home folder that is no longer there, or is part of its code."
                )
        return values

    def scrubbed(self, text: str) -> str:
        return self._with_stand_ins(text).replace(f"{Path.home()}{os.sep}", "~/")

    def is_named_in(self, content: bytes) -> bool:
        return any(
            re.search(rb"(?<![\w>.])%s\b" % re.escape(os.fsencode(each)), content) for each in self._private
        )

    def _with_stand_ins(self, text: str) -> str:
        for path in sorted(self._stand_ins, key=len, reverse=True):
            text = re.sub(
                rf"(?<![\w>.]){re.escape(path)}(?![\w.-])", self._stand_ins[path].replace("\\", r"\\"), text
            )
        return text


def pinned(config: Config, setting: dict[str, str]) -> Config:
    """Returns the config with the env's own packages held to the versions that the run had."""
    versions = {canonicalize_name(key.removeprefix("package ")): value for key, value in setting.items()}

    def pin(line: str) -> str:
        try:
            wanted = Requirement(line)
        except InvalidRequirement:
            return line
        version = versions.get(canonicalize_name(wanted.name))
        if wanted.url or not version:
            return line
        if canonicalize_name(wanted.name) in requirements.locked():
            if not requirements.conflicts([line], requirements.locked()):
                return line  # The pack has the lock itself.
            version = version.partition("+")[0]  # The build of torch depends on the machine.
        wanted.specifier = SpecifierSet(f"=={version}")
        return str(wanted)

    own = config.env.requirements or []
    return config.but(env={"pip": list(map(pin, config.env.pip)), "requirements": list(map(pin, own))})


def revealed(values: dict[str, Any], here: Path) -> dict[str, Any]:
    """Returns a pack's config with its paths in the folder `here`. It refuses any path outside that."""
    values = _each_text(values, lambda text: text.replace(HERE, str(here)))
    config = _neutral(schema.validate(values))
    packages = map(requirements.local_part, [*config.env.pip, *(config.env.requirements or ())])
    paths = [*map(Path, config.env.data), *(package[0] for package in packages if package)]
    if config.replay.start_from:
        paths.append(Path(config.replay.start_from))
    for path in paths:
        if not path.is_relative_to(here) or ".." in path.parts:
            raise Refused(f"The pack asks to read {str(path)!r:.200}, which is outside the folder of data.")
    return config.plain()


def _neutral(config: Config) -> Config:
    """Returns the config without the settings that say where and how it ran, which change no weight."""
    neutral = config.with_defaults(Fact.NOT_PACKED)
    base_image = config.runtime.base_image
    if not (Path(base_image).is_absolute() or Path(base_image).exists()):  # It is a name, and no file.
        neutral = neutral.but(runtime={"base_image": base_image})
    if config.train.init_from:
        neutral = neutral.but(train={"init_from": START_WEIGHTS})
    return neutral


def _paths_in(config: Config) -> Iterator[Path]:
    yield from map(Path, config.env.data)
    if config.replay.start_from:
        yield Path(config.replay.start_from)
    for line in (*config.env.pip, *(config.env.requirements or ())):
        local = requirements.local_part(line)
        if local and local[0].is_absolute():
            yield local[0]
    texts: list[str] = []
    _each_text(config.but(env={"definitions": None}).plain(), texts.append)
    words = [word for text in texts for word in (text, text.partition("=")[2])]
    for word in words:
        is_own = Path(word).is_absolute() and Path(word).parent.name and not word.startswith(ON_EVERY_MACHINE)
        if is_own and os.path.exists(word):  # noqa: PTH110
            yield Path(word)


def _each_text(node: Any, change: Callable[[str], object]) -> Any:
    if isinstance(node, dict):
        return {key: _each_text(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_each_text(item, change) for item in node]
    return change(node) if isinstance(node, str) else node
