"""The key that seals a run's compiled programs. Its secret is the user's, and is in no run's folder."""

import hmac
import os
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

from harness.storage.folder import RunFolder
from harness.util import assets
from harness.util.units import MIB

PROGRAMS_BYTES = 2 * MIB  # the most that a run's programs take
SECRET_BYTES = 32


def key_for(folder: RunFolder) -> str:
    """Returns the key for the run at this path. A worker that is given it can seal no other run's files."""
    secret = _secret(assets.cache_dir() / "programs.key")
    return hmac.new(secret, os.fsencode(folder.path), "sha256").hexdigest()


@cache
def _secret(path: Path) -> bytes:
    """Reads the secret, or makes one. If it cannot be kept, it serves as long as this process lives."""
    with suppress(OSError):
        kept = path.read_bytes()
        if len(kept) == SECRET_BYTES and any(kept):  # A power cut may leave zeros.
            return kept
    secret = secrets.token_bytes(SECRET_BYTES)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secret)
    return secret
