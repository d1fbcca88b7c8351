"""The user's own code, inside a job."""

import os
import pkgutil
import sys
import zipfile
from pathlib import Path
from typing import Any

from harness.config.schema import EnvConfig
from harness.errors import Refused


def unpack_code(archive: Path, scratch: Path, config: EnvConfig) -> None:
    """Every process starts from a fresh copy of the snapshot, which is its working folder."""
    folder = scratch / "code"
    folder.mkdir()
    with zipfile.ZipFile(archive) as snapshot:
        for member in snapshot.infolist():
            Path(snapshot.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777)
    for data in map(Path, config.data):  # A data folder inside the code keeps its relative path.
        if (
            Path(str(config.code)) in data.parents
            and not (link := folder / data.relative_to(str(config.code))).exists()
        ):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(data, target_is_directory=True)
    os.chdir(folder)
    sys.path.insert(0, str(folder))


def find(key: str, name: str) -> Any:
    """The class or function that a setting names, as `module:Name` or `module.Name`."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise Refused(f"{key}: cannot find {name} ({error}). Your own modules come from env.code.") from error
