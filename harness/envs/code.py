"""The user's own code, inside a worker."""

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
    """`env` is that section of the config. A data folder inside the code keeps its relative path."""
    folder.mkdir()
    with zipfile.ZipFile(archive) as snapshot:
        for member in snapshot.infolist():
            Path(snapshot.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777)
    for data in map(Path, env["data"]):
        if (
            Path(env["code"]) in data.parents
            and not (link := folder / data.relative_to(env["code"])).exists()
        ):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(data, target_is_directory=True)


def enter(code: str | None, scratch: Path, env: dict[str, Any]) -> None:
    """Every process starts from a fresh copy of the snapshot, which is its working folder.

    `code` may also be a folder, which is used as it is.
    """
    shm_files.note_own_files()
    if code:
        if not (folder := Path(code)).is_dir():
            unpack(Path(code), folder := scratch / "code", env)
        os.chdir(folder)
        sys.path[:0] = import_roots(folder)
    define(env.get("definitions"), scratch)


def import_roots(project: Path | zipfile.Path) -> list[str]:
    """The project's folder, and those in it that its packages are installed from."""
    names = ["src"] * (not (project / "src" / "__init__.py").exists())
    with suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
        tool = tomllib.loads((project / "pyproject.toml").read_text("utf-8-sig"))["tool"]["setuptools"]
        names.append(tool.get("package-dir", {}).get("", "."))
        names += tool["packages"]["find"]["where"]
    inner = [project / name for name in dict.fromkeys(names) if name not in (".", "")]
    return [str(each) for each in (project, *inner) if each is project or each.is_dir()]


def define(source: str | None, scratch: Path) -> None:
    if source:
        (folder := scratch / "defined").mkdir()
        (folder / f"{DEFINITIONS_MODULE}.py").write_text(source, "utf-8")
        sys.modules.pop(DEFINITIONS_MODULE, None)
        sys.path.insert(0, str(folder))


def find(key: str, name: str) -> Any:
    """The class or function that a setting names, as `module:Name` or `module.Name`."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise Refused(f"{key}: cannot find {name} ({error}). Your own modules come from env.code.") from error
