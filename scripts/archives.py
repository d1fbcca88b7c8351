"""Unpacks the archives of stored releases."""

import tarfile
from pathlib import Path


def unpack(archive: Path, folder: Path | str) -> None:
    with tarfile.open(archive) as opened:
        opened.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none.
        opened.extractall(folder)
