"""The user's env code, inside a job."""

import os
import sys
import zipfile
from pathlib import Path


def unpack_code(archive: Path, scratch: Path) -> None:
    """Every process starts from a fresh copy of the snapshot, which is its working folder."""
    folder = scratch / "code"
    with zipfile.ZipFile(archive) as snapshot:
        for member in snapshot.infolist():
            Path(snapshot.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
