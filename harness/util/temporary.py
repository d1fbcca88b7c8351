"""Temporary folders that no kill can leave behind, since a worker's keeper removes them with its scratch."""

import os
import tempfile
from pathlib import Path

VARIABLE = "HARNESS_SCRATCH"  # A worker sets it, for itself and its children.


def folder(prefix: str) -> Path:
    """Makes a new folder: in a worker's scratch, or outside a worker in the system's temporary folder."""
    return Path(tempfile.mkdtemp(prefix=prefix, dir=os.environ.get(VARIABLE)))
