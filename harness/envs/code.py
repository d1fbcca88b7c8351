"""Unpacks the archive of the user's code inside a worker, and makes it importable."""

import os
import pkgutil
import sys
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.config import DEFINITIONS_MODULE
from harness.errors import Refused
from harness.worker.keeper import shm_files


def unpack(archive: Path, folder: Path, env: dict[str, Any]) -> None:
    """Unpacks the archive into a new folder, and links the data folders that lay inside the code.

    `env` is that section of the config.
    """
    folder.mkdir()
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            mode = member.external_attr >> 16 & 0o777
            Path(opened.extract(member, folder)).chmod(mode)
    for data in map(Path, env["data"]):
        if Path(env["code"]) not in data.parents:
            continue
        link = folder / data.relative_to(env["code"])
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(data, target_is_directory=True)


def enter(code: str | None, scratch: Path, env: dict[str, Any]) -> None:
    """Makes a fresh copy of the code archive this process's working folder, and puts it on the path.

    `code` may also be a folder, which is used as it is.
    """
    shm_files.note_own_files()
    if code:
        folder = Path(code)
        if not folder.is_dir():
            folder = scratch / "code"
            unpack(Path(code), folder, env)
        os.chdir(folder)
        sys.path[:0] = import_roots(folder)
    define(env.get("definitions"), scratch)


def import_roots(project: Path | zipfile.Path) -> list[str]:
    """Returns the project's folder, and those in it that its packages are installed from."""
    names = []
    if not (project / "src" / "__init__.py").exists():
        names.append("src")
    with suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
        tool = tomllib.loads((project / "pyproject.toml").read_text("utf-8-sig"))["tool"]["setuptools"]
        names.append(tool.get("package-dir", {}).get("", "."))
        names += tool["packages"]["find"]["where"]
    inner = [project / name for name in dict.fromkeys(names) if name not in (".", "")]
    return [str(each) for each in (project, *inner) if each is project or each.is_dir()]


def define(source: str | None, scratch: Path) -> None:
    """Writes the source of the classes that were given from Python as a module that can be imported."""
    if source:
        folder = scratch / "defined"
        folder.mkdir()
        (folder / f"{DEFINITIONS_MODULE}.py").write_text(source, "utf-8")
        sys.modules.pop(DEFINITIONS_MODULE, None)
        sys.path.insert(0, str(folder))


def find(key: str, name: str) -> Any:
    """Returns the class or function that the setting `key` names, as `module:Name` or `module.Name`."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise Refused(f"{key}: cannot find {name} ({error}). Your own modules come from env.code.") from error
