"""Paths as people give them, in a setting or as a command's argument."""

import re
from pathlib import Path, PurePath

from harness.errors import Refused

# A scheme has at least two characters, since one is a drive on Windows.
SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:"


def absolute(given: str | Path) -> Path:
    """Returns the whole path, with `~` and links resolved. A URL is refused."""
    refuse_url(given)
    return Path(given).expanduser().resolve()


def refuse_url(given: str | Path, key: str = "") -> None:
    """Raises Refused for a URL, which would be taken for a folder such as `./s3:/`. `key` is its setting."""
    if _is_url(given):
        named = f"{key}={given}" if key else str(given)
        raise Refused(
            f"{named} is a URL, and the harness needs a path on a disk. Give a local or a mounted path, and "
            "copy the files from or to that address yourself."
        )


def _is_url(given: str | Path) -> bool:
    if not isinstance(given, PurePath):
        return bool(re.match(f"{SCHEME}//", given))
    # A Path has already made one slash of the two.
    return bool(re.match(f"{SCHEME}/", given.as_posix())) and not Path(given.parts[0]).exists()
