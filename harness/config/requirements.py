"""What an env needs installed: env.pip with its files and folders, and what its project lists."""

import importlib.metadata
import re
import tomllib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from harness.config import files, secret_settings
from harness.config.schema import PIP_OPTIONS, REQUIREMENT, Config
from harness.errors import Refused
from harness.util import assets
from harness.util.secret_values import Hider

PROJECT_FILES = ("pyproject.toml", "requirements.txt")
MOST_FILES_DEEP = 8
LOCKED_EXTRAS = {"classic-control", "classic_control", "rllib", "tune"}
SHORT_OPTIONS = {"-i": "--index-url", "-f": "--find-links"}

_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_LOCAL = re.compile(r"((?:[./~]|[A-Za-z]:\\)[^\[]*|[^\[@:]*(?:/[^\[@:]*|\.whl|\.tar\.gz|\.zip))(\[.*\])?")
_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(.+)|([^@]+\.(?:txt|in)|(?:.*/)?pyproject\.toml)")

Say = Callable[[str], None]


def resolved(config: Config, say: Say) -> Config:
    """Returns the config with each file's lines in its place, paths absolute, and env.requirements filled."""
    kept: list[str] = []  # the lines in whose place the harness keeps its own versions
    pip = [line for entry in config.env.pip for line in _expanded(entry, Path.cwd(), kept)]
    own = config.env.requirements or []
    if config.env.requirements is None and config.env.code:
        own = _of_project(Path(config.env.code).expanduser().resolve(), kept)
    if kept:
        say(f"The harness keeps its own versions, in place of {', '.join(dict.fromkeys(kept))}.")
    given = set(map(_name, pip))
    own = [line for line in own if _is_option(line) or _name(line) not in given]
    if all(map(_is_option, own)):
        own = []  # There is nothing to install.
    filled = config.but(env={"pip": pip, "requirements": own})
    secret_settings.refuse(filled.plain(), stored=config.plain())
    return filled


def local_part(line: str) -> tuple[Path, str] | None:
    """Returns the path and the extras, if the line names a folder or a file."""
    found = _LOCAL.fullmatch(line)
    if not found or ";" in line or _is_option(line):
        return None
    return Path(found[1]), found[2] or ""


def unmet_here(lines: list[str]) -> list[str]:
    """Returns the requirements that this Python lacks, or has in another version."""
    unmet = []
    for wanted in filter(None, map(_parsed, lines)):
        if wanted.marker and not wanted.marker.evaluate():
            continue
        try:
            is_met = wanted.specifier.contains(importlib.metadata.version(wanted.name), prereleases=True)
        except importlib.metadata.PackageNotFoundError:
            is_met = False
        if not is_met:
            unmet.append(f"{wanted.name}{wanted.specifier}")
    return unmet


def variables_in(lines: list[str]) -> list[str]:
    """Returns the names that these lines take from the environment, as pip's ${NAME}."""
    return sorted({name for line in lines for name in _VARIABLE.findall(line)})


def _of_project(code: Path, kept: list[str]) -> list[str]:
    lines: list[str] = []
    for path in filter(Path.is_file, (code / name for name in PROJECT_FILES)):
        try:
            lines += _read(path, kept, 0)
        except Refused as problem:
            raise Refused(
                f"The project's {path.name} cannot be obeyed. {problem} Fix the file, or name what the env "
                "needs in env.pip and set env.requirements=false."
            ) from problem
    return [line for line in dict.fromkeys(lines) if not _names_folder(line, code)]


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


def _expanded(entry: str, home: Path, kept: list[str], depth: int = 0) -> Iterator[str]:
    """Yields the lines that one entry stands for. `depth` counts the files that it lies within."""
    entry = re.sub(r"^(-e|--editable)[ =]+", "", entry)
    included = _INCLUDE.fullmatch(entry)
    local = local_part(entry)
    if _is_option(entry) and not entry.startswith(("-r", "--requirement")):
        yield _option(entry)
    elif included:
        yield from _read(home / Path(included[1] or included[2]).expanduser(), kept, depth)
    elif local:
        given, extras = local
        path = (home / given.expanduser()).resolve()
        if not path.exists():
            raise Refused(f"env.pip names {path}, which does not exist.")
        yield f"{path}{extras}"
    elif not re.fullmatch(REQUIREMENT, entry):
        raise Refused(f"{entry!r:.80} is no requirement.")
    elif depth:
        yield from _beside_the_lock(entry, kept)
    else:
        yield entry


def _beside_the_lock(line: str, kept: list[str]) -> Iterator[str]:
    """Yields what a file's line adds to the locked packages, and notes it if it wants another version."""
    wanted = _parsed(line)
    name = _name(line)
    if not wanted or name not in _locked():
        yield line
        return
    version = _locked()[name]
    if not version:
        return
    if wanted.url or version not in wanted.specifier:
        kept.append(Hider(secret_settings.in_urls(line)).hide(line))
    extras = wanted.extras - LOCKED_EXTRAS
    if extras:
        yield f"{name}[{','.join(sorted(extras))}]"


def _read(path: Path, kept: list[str], depth: int) -> Iterator[str]:
    """Yields the expanded lines of a requirements file or a pyproject.toml."""
    if depth > MOST_FILES_DEEP:
        raise Refused(f"{path} is more than {MOST_FILES_DEEP} files deep. Does a file include itself?")
    try:
        content = files.read_bytes(path)
        if len(content) > files.MAX_BYTES:
            raise Refused(f"{path} is larger than 1 MiB.")
        text = content.decode("utf-8-sig")
        if path.suffix == ".toml":
            lines = tomllib.loads(text).get("project", {}).get("dependencies", [])
        else:
            lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    except (OSError, ValueError) as error:
        raise Refused(f"{path} cannot be read, as UTF-8: {error}.") from error
    for line in lines:
        entry = re.sub(r"(^|\s)(#.*|--hash[= ]\S+)", "", str(line)).strip()
        if entry:
            yield from _expanded(entry, path.parent, kept, depth + 1)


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


@cache
def _locked() -> dict[str, str]:
    """Returns the version of each package that the image has already. The harness itself has none."""
    lock = (assets.DOCKER_DIR / "requirements.lock").read_text()
    return dict(re.findall(r"^([\w.-]+)==([^\s;]+)", lock, re.M)) | {"harness": ""}
