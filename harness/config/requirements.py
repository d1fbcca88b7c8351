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
    """With each file's lines in its place, every path absolute, and env.requirements filled in."""
    kept: list[str] = []
    pip = [line for entry in config.env.pip for line in _expanded(entry, Path.cwd(), kept)]
    if (own := config.env.requirements) is None:
        own = _of_project(Path(config.env.code).expanduser().resolve(), kept) if config.env.code else []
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
    """The path and the extras, if the line names a folder or a file."""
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
                f"The project's {path.name} cannot be obeyed. {problem} Mend the file, or name what the env "
                "needs in env.pip and set env.requirements=false."
            ) from problem
    is_the_project = {line: (local_part(line) or [None])[0] == code for line in lines}
    return [line for line, is_it in is_the_project.items() if not is_it]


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
    entry = re.sub(r"^(-e|--editable)[ =]+", "", entry)
    if _is_option(entry) and not entry.startswith(("-r", "--requirement")):
        yield _option(entry)
    elif found := _INCLUDE.fullmatch(entry):
        yield from _read(home / Path(found[1] or found[2]).expanduser(), kept, depth)
    elif local := local_part(entry):
        if not (path := (home / local[0].expanduser()).resolve()).exists():
            raise Refused(f"env.pip names {path}, which does not exist.")
        yield f"{path}{local[1]}"
    elif not re.fullmatch(REQUIREMENT, entry):
        raise Refused(f"{entry!r:.80} is no requirement.")
    elif not (depth and (wanted := _parsed(entry)) and (name := canonicalize_name(wanted.name)) in _locked()):
        yield entry
    else:
        if (version := _locked()[name]) and (wanted.url or version not in wanted.specifier):
            kept.append(Hider(secret_settings.in_urls(entry)).hide(entry))
        if version and (extras := wanted.extras - LOCKED_EXTRAS):
            yield f"{name}[{','.join(sorted(extras))}]"


def _read(path: Path, kept: list[str], depth: int) -> Iterator[str]:
    if depth > MOST_FILES_DEEP:
        raise Refused(f"{path} is more than {MOST_FILES_DEEP} files deep. Does a file include itself?")
    try:
        if len(content := files.read_bytes(path)) > files.MAX_BYTES:
            raise Refused(f"{path} is larger than 1 MiB.")
        text = content.decode("utf-8-sig")
        lines = (
            tomllib.loads(text).get("project", {}).get("dependencies", [])
            if path.suffix == ".toml"
            else re.sub(r"\\\r?\n", " ", text).splitlines()
        )
    except (OSError, ValueError) as error:
        raise Refused(f"{path} cannot be read, as UTF-8: {error}.") from error
    for line in filter(None, (re.sub(r"(^|\s)(#.*|--hash[= ]\S+)", "", str(each)).strip() for each in lines)):
        yield from _expanded(line, path.parent, kept, depth + 1)


def _is_option(line: str) -> bool:
    return line.startswith("-")


def _parsed(line: str) -> Requirement | None:
    try:
        return Requirement(line)
    except InvalidRequirement:
        return None


def _name(line: str) -> str:
    return canonicalize_name(wanted.name) if (wanted := _parsed(line)) else line


@cache
def _locked() -> dict[str, str]:
    """The image has these already, and the harness itself."""
    lock = (assets.DOCKER_DIR / "requirements.lock").read_text()
    return dict(re.findall(r"^([\w.-]+)==([^\s;]+)", lock, re.M)) | {"harness": ""}
