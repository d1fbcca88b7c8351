"""Where the package's own files are, and where it keeps its cache."""

import hashlib
import os
from functools import cache
from pathlib import Path

import platformdirs

PACKAGE_DIR = Path(__file__).resolve().parent.parent
# A wheel has these folders inside the package, and a checkout has them beside it.
_SHIPPED_IN = PACKAGE_DIR if (PACKAGE_DIR / "conf").is_dir() else PACKAGE_DIR.parent
CONF_DIR = _SHIPPED_IN / "conf"
# The files in that which hold each key's default. A user's own files beside them stay out of images.
DEFAULTS = (
    "config.yaml",
    "agent/**/*.yaml",
    "budget/laptop.yaml",
    "env/gym.yaml",
    "env/shared/server.yaml",
    "launcher/here.yaml",
    "runtime/auto.yaml",
)
DOCKER_DIR = _SHIPPED_IN / "docker"
DIGEST_FILE = "source.digest"
SCRIPT_VENV = "/opt/script"  # in an image that was built for a script's own packages


def cache_dir() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("harness")).absolute()


def source_files() -> dict[str, bytes]:
    """Returns the package's source and defaults, by their paths in the image.

    A worker needs the defaults for a subclass of our agents, and to read an older run whose replay it loads.
    """
    files = {}
    for path in sorted([*PACKAGE_DIR.rglob("*.py"), *PACKAGE_DIR.glob("kernels/*.[ch]")]):
        files[f"harness/{path.relative_to(PACKAGE_DIR).as_posix()}"] = path.read_bytes()
    for path in sorted(path for pattern in DEFAULTS for path in CONF_DIR.glob(pattern)):
        files[f"harness/conf/{path.relative_to(CONF_DIR).as_posix()}"] = path.read_bytes()
    return files


def image_files() -> dict[str, bytes]:
    """Returns the source files and their digest, which a worker then need not read them all for."""
    files = source_files()
    return files | {f"harness/{DIGEST_FILE}": digest(files).encode()}


def digest(files: dict[str, bytes]) -> str:
    total = hashlib.sha256()
    for name in sorted(files):
        total.update(name.encode() + b"\0" + hashlib.sha256(files[name]).digest())
    return total.hexdigest()[:16]


@cache
def source_digest() -> str:
    in_image = PACKAGE_DIR / DIGEST_FILE
    if in_image.exists():
        return in_image.read_text()
    return digest(source_files())
