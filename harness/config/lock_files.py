"""A project's locks and other files of pins. Nothing is installed from them, so a script is held to them."""

import importlib.metadata
import json
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from harness.errors import Refused
from harness.util.units import MIB, show_bytes

MAX_BYTES = 16 * MIB
UV_EXPORT = "uv export --no-emit-project -o pins.txt"
EXPORT_COMMANDS = {
    "uv.lock": UV_EXPORT,
    "poetry.lock": "poetry export -o pins.txt",
    "pdm.lock": "pdm export -o pins.txt",
    "pylock.toml": "pip freeze > pins.txt",
    "Pipfile.lock": "pipenv requirements > pins.txt",
}
WITHOUT_PINS = "To run it without those pins, set env.requirements=false."
POETRYS_TABLE = (
    "The script's packages are in Poetry's own table, which the harness does not read. Run `poetry lock` and "
    f"`{EXPORT_COMMANDS['poetry.lock']}`, and add env.pip=pins.txt. {WITHOUT_PINS}"
)
OTHER_FILES = ("setup.py", "setup.cfg", "environment.yml", "environment.yaml")
# A requirement in quotes or on a line of its own. conda writes a single `=`.
PIN = re.compile(
    r"""(?:["']|^[ \t-]{0,20})([\w.-]{1,80})(?:\[[\w,-]{0,80}\])? ?((?:[<>=~!]=? ?\d[\w.*]*,? ?){1,4})""",
    re.M,
)
CONDA_NAMES = {"pytorch": "torch"}


@dataclass(frozen=True)
class Lock:
    name: str
    export_command: str
    versions: dict[str, list[str]]  # of each package. It has several where they differ between systems.


def find(code: Path, inline_script: str | None) -> list[Lock]:
    """Returns the locks of a project, or that of a script which lists its packages itself."""
    commands = EXPORT_COMMANDS
    if inline_script:
        commands = {f"{inline_script}.lock": f"uv export --script {inline_script} -o pins.txt"}
    locks = []
    for name, command in commands.items():
        if (code / name).is_file():
            locks.append(Lock(name, command, _versions(code / name)))
    return [lock for lock in locks if lock.versions]


def has_poetrys_table(code: Path) -> bool:
    with suppress(LookupError, OSError, TypeError, ValueError):
        tables = tomllib.loads((code / "pyproject.toml").read_text("utf-8-sig"))
        return bool(tables["tool"]["poetry"]["dependencies"])
    return False


def require_installed(lock: Lock) -> None:
    """Raises Refused if this Python has one of the lock's packages in another version."""
    others = []
    for name, versions in lock.versions.items():
        for version in installed(name):
            if not {version, version.partition("+")[0]} & set(versions):
                others.append(f"{name} {version} in place of {' or '.join(versions)}")
    if others:
        raise Refused(
            f"The script has a {lock.name}, and this Python has {', '.join(others):.600}. Name an "
            f"environment with those versions in agent.venv. For an image with them, {_export_words(lock)} "
            f"{WITHOUT_PINS}"
        )


def require_exported(lock: Lock, pins: list[Requirement]) -> None:
    """Raises Refused unless the lines that are read hold their packages to the lock's versions."""
    locked = [pin for pin in pins if canonicalize_name(pin.name) in lock.versions]
    if locked and all(_is_exact(pin, lock) for pin in locked):
        return
    raise Refused(
        f"The script's versions are in {lock.name}, from which the harness installs nothing. To get them, "
        f"{_export_words(lock)} If this Python has them, runtime=local will do. {WITHOUT_PINS}"
    )


def require_no_other_pins(code: Path, given: set[str], versions_of: Callable[[str], list[str]]) -> None:
    """Raises Refused if one of the OTHER_FILES excludes the version that the script would get of a package.

    The packages in `given` have a line that is read, and that overrules these files.
    """
    for path in filter(Path.is_file, map(code.joinpath, OTHER_FILES)):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            found = PIN.findall(file.read(MIB))
        unmet = []
        for written, wanted in found:
            name = canonicalize_name(CONDA_NAMES.get(written, written))
            if name not in given and _excludes(wanted.strip(", "), versions_of(name)):
                unmet.append(written + wanted.strip(", "))
        if unmet:
            raise Refused(
                f"The script's {path.name} asks for {', '.join(unmet):.600}, and nothing is installed "
                f"from that file. Put those pins into requirements.txt or env.pip. {WITHOUT_PINS}"
            )


def _excludes(wanted: str, versions: list[str]) -> bool:
    conda = re.match(r"=(\d+(\.\d+)*)", wanted)
    try:
        allowed = SpecifierSet(f"=={conda[1]}.*" if conda else wanted)
    except InvalidSpecifier:
        return False
    return bool(versions) and not any(allowed.contains(each, prereleases=True) for each in versions)


def installed(name: str) -> list[str]:
    """Returns this Python's version of a package, or none."""
    return [each.version for each in importlib.metadata.distributions(name=name)][:1]


def _export_words(lock: Lock) -> str:
    return f"run `{lock.export_command}`, and add env.pip=pins.txt."


def _is_exact(pin: Requirement, lock: Lock) -> bool:
    versions = lock.versions[canonicalize_name(pin.name)]
    return bool(pin.url) or any(pin.specifier == SpecifierSet(f"=={version}") for version in versions)


def _versions(path: Path) -> dict[str, list[str]]:
    """Returns the versions in a lock, but for those of the project itself and of the harness."""
    if path.stat().st_size > MAX_BYTES:
        raise Refused(f"The script's {path.name} is larger than {show_bytes(MAX_BYTES)}. {WITHOUT_PINS}")
    found: dict[str, list[str]] = {}
    try:
        text = path.read_text("utf-8-sig")
        if path.name == "Pipfile.lock":
            packages = [{"name": name, **each} for name, each in json.loads(text)["default"].items()]
        else:
            tables = tomllib.loads(text)
            packages = tables.get("package", tables.get("packages", []))
        for package in packages:
            name = canonicalize_name(package["name"])
            is_project = {"editable", "virtual"} & set(package.get("source", ()))
            if "version" in package and not is_project and name != "harness":
                version = package["version"].removeprefix("==")
                SpecifierSet(f"=={version}")  # It raises ValueError for what is no version.
                found.setdefault(name, []).append(version)
    except (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise Refused(f"The script's {path.name} cannot be read: {error!r:.200}. {WITHOUT_PINS}") from error
    return found
