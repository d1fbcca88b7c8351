"""What an env needs installed: env.pip with its files and folders, and what its project lists."""

import importlib.metadata
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from harness.config import files, lock_files, script_pins, scripts, secret_settings
from harness.config.agents import ScriptConfig
from harness.config.schema import PIP_OPTIONS, REQUIREMENT, Config
from harness.errors import Refused
from harness.util import assets
from harness.util.secret_values import Hider

PROJECT_FILES = ("pyproject.toml", "requirements.txt")
SCRIPT_KEYS = {"uses_job", "packages", "python", "image", "venv"}  # of `agent`, which decide its packages
MOST_FILES_DEEP = 8
OURSELVES = "harness"  # An image has it from its source.
LOCKED_EXTRAS = {"classic-control", "classic_control", "rllib", "tune"}
SHORT_OPTIONS = {"-i": "--index-url", "-f": "--find-links"}

_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_LOCAL = re.compile(r"((?:[./~]|[A-Za-z]:\\)[^\[]*|[^\[@:]*(?:/[^\[@:]*|\.whl|\.tar\.gz|\.zip))(\[.*\])?")
_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(.+)|([^@]+\.(?:txt|in)|(?:.*/)?pyproject\.toml)")

Say = Callable[[str], None]
Versions = dict[str, list[str]]


def resolved(config: Config, say: Say, *, runs_here: bool = False) -> Config:
    """Returns the config with each file's lines in its place, paths absolute, and env.requirements filled.

    A script keeps all that it pins. In any other run, our own versions overrule the lines of files.
    `runs_here` says that the run has this Python's packages, whatever its runtime.
    """
    config = _with_script_settings(config)
    agent = config.agent
    keeps_pins = isinstance(agent, ScriptConfig) and agent.packages == "own"
    overruled: list[str] = []

    def taken(lines: Iterable[str]) -> list[str]:
        lines = [line for line in lines if _name(line) != OURSELVES]
        if keeps_pins:
            return lines
        overruled.extend(line for line in lines if _name(line) in locked() and not _allowed(line, locked()))
        return [rest for line in lines for rest in _beside_the_lock(line, locked())]

    pip: list[str] = []
    for entry in config.env.pip:
        lines = _expanded(entry, Path.cwd())
        pip += taken(lines) if _INCLUDE.fullmatch(entry) else lines
    own = config.env.requirements or []
    if config.env.requirements is None and config.env.code:
        own, python = _of_project(config)
        if keeps_pins and not any(map(_INCLUDE.fullmatch, config.env.pip)):
            _refuse_unread_pins(config, own, runs_here=runs_here or config.runtime.kind == "local")
        elif not keeps_pins and lock_files.has_poetrys_table(_code_folder(config)):
            say("Poetry's own table of dependencies is not read. `poetry export` gives a file for env.pip.")
        own = taken(own)
        if isinstance(agent, ScriptConfig) and keeps_pins and not agent.python:
            config = config.but(agent={"python": script_pins.python_pin(python)})
    if overruled:
        names = ", ".join(map(shown, dict.fromkeys(overruled)))
        say(f"The harness keeps its own versions, in place of {names}.")

    given = set(map(_name, pip))
    own = [line for line in own if _is_option(line) or _name(line) not in given]
    if all(map(_is_option, own)):
        own = []  # There is nothing to install.
    filled = config.but(env={"pip": pip, "requirements": own})
    secret_settings.refuse(filled.plain(), stored=config.plain())
    return filled


def settled(config: Config) -> dict[str, dict[str, Any]]:
    """Returns the values that `resolved` has filled in, by section, for another config with the same code."""
    values = {"env": {"pip": config.env.pip, "requirements": config.env.requirements}}
    if isinstance(config.agent, ScriptConfig):
        return values | {"agent": config.agent.model_dump(include=SCRIPT_KEYS)}
    return values


def versions_in(lock: str) -> Versions:
    """Returns the versions of each package in a lock. It has several where they differ between Pythons."""
    found: Versions = {}
    for name, version in re.findall(r"^([\w.-]+)==([^\s;]+)", lock, re.M):
        found.setdefault(name, []).append(version)
    return found


@cache
def locked() -> Versions:
    """Returns the versions of each package that the usual image has already."""
    return versions_in((assets.DOCKER_DIR / "requirements.lock").read_text())


def beyond(lines: list[str], versions: Versions) -> list[str]:
    """Returns the lines that ask for more than these versions give, or nothing if only options are left."""
    found = []
    for line in filter(_may_apply, lines):
        is_met = _name(line) in versions and _allowed(line, versions) == versions[_name(line)]
        found += _beside_the_lock(line, versions) if is_met else [line]
    return [] if all(map(_is_option, found)) else found


def conflicts(lines: list[str], versions: Versions) -> list[str]:
    """Returns words on each line that allows none of a package's versions."""
    return [
        f"{shown(line)}, and the harness has {' or '.join(versions[_name(line)])}"
        for line in lines
        if _name(line) in versions and _may_apply(line) and not _allowed(line, versions)
    ]


def local_part(line: str) -> tuple[Path, str] | None:
    """Returns the path and the extras, if the line names a folder or a file."""
    found = _LOCAL.fullmatch(line)
    if not found or ";" in line or _is_option(line):
        return None
    return Path(found[1]), found[2] or ""


def unmet_here(lines: list[str], *, if_missing: bool = True) -> list[str]:
    """Returns the requirements that this Python has in another version and, with `if_missing`, lacks."""
    unmet = []
    for wanted in filter(None, map(_parsed, lines)):
        if wanted.marker and not wanted.marker.evaluate():
            continue
        try:
            is_met = wanted.specifier.contains(importlib.metadata.version(wanted.name), prereleases=True)
        except importlib.metadata.PackageNotFoundError:
            is_met = not if_missing
        if not is_met:
            unmet.append(f"{wanted.name}{wanted.specifier}")
    return unmet


def installed(line: str) -> str:
    """Returns the name and the version of the package that this Python has for a requirement."""
    name = Requirement(line).name
    return f"{name} {importlib.metadata.version(name)}"


def shown(line: str) -> str:
    """Returns a line without the password in its URL."""
    return Hider(secret_settings.in_urls(line)).hide(line)


def variables_in(lines: list[str]) -> list[str]:
    """Returns the names that these lines take from the environment, as pip's ${NAME}."""
    return sorted({name for line in lines for name in _VARIABLE.findall(line)})


def _with_script_settings(config: Config) -> Config:
    """Resolves and checks the settings of a script that say where its packages come from."""
    config = scripts.with_uses_job(config)
    agent = config.agent
    if not isinstance(agent, ScriptConfig):
        return config
    script_pins.check(config)
    config = config.but(agent={"packages": agent.packages or "own"})
    if agent.venv:
        config = config.but(agent={"venv": str(Path(agent.venv).expanduser().resolve())})
    if agent.image or agent.venv:
        config = config.but(env={"requirements": []})
    return config


def _of_project(config: Config) -> tuple[list[str], object]:
    """Returns the lines and the `requires-python` of a script's inline metadata, or else of its project."""
    code = _code_folder(config)
    inline = script_pins.inline_metadata(config) if isinstance(config.agent, ScriptConfig) else None
    lines: list[str] = []
    python = None
    name = ""
    try:
        if inline:
            name, metadata = inline
            lines += _each_expanded(_dependencies(metadata), (code / name).parent, 0)
            python = metadata.get("requires-python")
        else:
            for name in filter(lambda name: (code / name).is_file(), PROJECT_FILES):
                lines += _read(code / name, 0)
            python = _python_of_project(code / PROJECT_FILES[0])
    except Refused as problem:
        raise Refused(
            f"The project's {name} cannot be obeyed. {problem} Fix the file, or name what the env "
            "needs in env.pip and set env.requirements=false."
        ) from problem
    return [line for line in dict.fromkeys(lines) if not _names_folder(line, code)], python


def _python_of_project(path: Path) -> object:
    """Returns the `requires-python` of a pyproject.toml that has been read without fault, if there is one."""
    if not path.is_file():
        return None
    return tomllib.loads(_text(path)).get("project", {}).get("requires-python")


def _code_folder(config: Config) -> Path:
    return Path(str(config.env.code)).expanduser().resolve()


def _refuse_unread_pins(config: Config, lines: list[str], *, runs_here: bool) -> None:
    """Refuses a script whose lock file, or other file that is not read, may ask for other versions."""
    code = _code_folder(config)
    inline = script_pins.inline_metadata(config)
    locks = lock_files.find(code, inline[0] if inline else None)
    pins = [wanted for wanted in map(_parsed, lines) if wanted]
    for lock in locks:
        if runs_here:
            lock_files.require_installed(lock)
        else:
            lock_files.require_exported(lock, pins)
    has_own_file = inline or (code / PROJECT_FILES[1]).is_file()
    if not (locks or has_own_file) and lock_files.has_poetrys_table(code):
        raise Refused(lock_files.POETRYS_TABLE)
    if not inline:
        given = set(map(_name, [*lines, *config.env.pip]))
        versions_of = lock_files.installed if runs_here else lambda name: locked().get(name, [])
        lock_files.require_no_other_pins(code, given, versions_of)


def _names_folder(line: str, folder: Path) -> bool:
    local = local_part(line)
    return local is not None and local[0] == folder


def _option(entry: str) -> str:
    """Returns an option of pip's in its long form. Raises Refused for one that would not be obeyed."""
    name, _, value = re.sub(r"[ =]+", " ", entry, count=1).partition(" ")
    name = SHORT_OPTIONS.get(name, name)
    if name not in PIP_OPTIONS:
        taken = ", ".join(PIP_OPTIONS)
        raise Refused(f"{name:.80} is an option of pip that the harness does not take. It takes {taken}.")
    if name.endswith("-binary") and re.fullmatch(r"[\w.,:-]+", value):
        return f"{name} {value}"
    if not re.fullmatch(r"(https?://|\$\{)\S+", value):
        raise Refused(
            f"{name} needs an http or https URL. Name a wheel on this machine by its path, and your usual "
            "index in PIP_INDEX_URL."
        )
    return f"{name} {value}"


def _expanded(entry: str, home: Path, depth: int = 0) -> Iterator[str]:
    """Yields the lines that one entry stands for. `depth` counts the files that it lies within."""
    entry = re.sub(r"^(-e|--editable)[ =]+", "", entry)
    included = _INCLUDE.fullmatch(entry)
    local = local_part(entry)
    if _is_option(entry) and not entry.startswith(("-r", "--requirement")):
        yield _option(entry)
    elif included:
        yield from _read(home / Path(included[1] or included[2]).expanduser(), depth)
    elif local:
        given, extras = local
        path = (home / given.expanduser()).resolve()
        if not path.exists():
            raise Refused(f"env.pip names {path}, which does not exist.")
        yield f"{path}{extras}"
    elif not re.fullmatch(REQUIREMENT, entry):
        raise Refused(f"{entry!r:.80} is no requirement.")
    else:
        yield entry


def _beside_the_lock(line: str, versions: Versions) -> list[str]:
    """Returns what a line adds to these packages, whichever version of one it asks for."""
    wanted = _parsed(line)
    name = _name(line)
    if not wanted or name not in versions:
        return [line]
    extras = wanted.extras - LOCKED_EXTRAS
    return [f"{name}[{','.join(sorted(extras))}]"] if extras else []


def _allowed(line: str, versions: Versions) -> list[str]:
    """Returns those versions of the line's package that it allows."""
    wanted = _parsed(line)
    if not wanted or wanted.url:
        return []
    return [version for version in versions[_name(line)] if version in wanted.specifier]


def _may_apply(line: str) -> bool:
    """Says whether a line's marker, if it has one, holds in some image of ours."""
    wanted = _parsed(line)
    if not (wanted and wanted.marker):
        return True
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    return any(
        wanted.marker.evaluate(linux | {"python_version": python, "python_full_version": f"{python}.9"})
        for python in script_pins.OUR_PYTHONS
    )


def _read(path: Path, depth: int) -> Iterator[str]:
    """Yields the expanded lines of a requirements file or a pyproject.toml."""
    if depth > MOST_FILES_DEEP:
        raise Refused(f"{path} is more than {MOST_FILES_DEEP} files deep. Does a file include itself?")
    try:
        text = _text(path)
        if path.suffix == ".toml":
            lines = _dependencies(tomllib.loads(text).get("project", {}))
        else:
            lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    except (OSError, ValueError) as error:
        raise Refused(f"{path} cannot be read, as UTF-8: {error}.") from error
    return _each_expanded(lines, path.parent, depth)


def _text(path: Path) -> str:
    content = files.read_bytes(path)
    if len(content) > files.MAX_BYTES:
        raise Refused(f"{path} is larger than 1 MiB.")
    return content.decode("utf-8-sig")


def _dependencies(table: dict[str, Any]) -> list[str]:
    lines = table.get("dependencies", [])
    if not isinstance(lines, list):
        raise Refused("Its `dependencies` must be a list.")
    return lines


def _each_expanded(lines: list[str], home: Path, depth: int) -> Iterator[str]:
    for line in lines:
        entry = re.sub(r"(^|\s)(#.*|--hash[= ]\S+)", "", str(line)).strip()
        if entry:
            yield from _expanded(entry, home, depth + 1)


def _is_option(line: str) -> bool:
    return line.startswith("-")


def _parsed(line: str) -> Requirement | None:
    try:
        return Requirement(line)
    except InvalidRequirement:
        return None


def _name(line: str) -> str:
    wanted = _parsed(line)
    return canonicalize_name(wanted.name) if wanted else line
