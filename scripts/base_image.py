"""Makes a Debian base image with mmdebstrap, for a machine that can reach no image registry.

It prints what `runtime.base_image` takes: the image's name, or the folder for Apptainer. Under the other
scripts here, the harness runs this one by itself when its base can be neither found nor pulled.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from docker import DockerClient
from harness.errors import Refused
from harness.host.runtimes import containers, image, podman
from harness.host.runtimes.base import Kind
from harness.util import assets

TAG = f"{image.BASE_TAG_PREFIX}bookworm"
PACKAGES = "python3,python3-venv,ca-certificates"
FAILURES: tuple[type[Exception], ...] = (Refused, *containers.ENGINE_ERRORS)


def in_engine(client: DockerClient) -> str:
    """Returns the name of the base image, which is made unless the engine has it."""
    name = f"{image.REPOSITORY}:{TAG}"
    if not image.find(client, name):
        assets.cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=assets.cache_dir()) as scratch:
            archive = Path(scratch, "base.tar")
            _make_debian(archive)
            client.api.import_image_from_file(str(archive), repository=image.REPOSITORY, tag=TAG)
    return name


def in_folder(folder: Path) -> Path:
    """Unpacks the base into a new folder, and returns that."""
    if folder.exists():
        raise Refused(f"{folder} exists. Name a new folder.")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive = Path(scratch, "base.tar")
        _make_debian(archive)
        folder.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", folder, "--exclude=./dev/*"], check=True)
    return folder


def _make_debian(archive: Path) -> None:
    if not shutil.which("mmdebstrap"):
        raise Refused("Set runtime.base_image to a local image, or install mmdebstrap.")
    command = ["mmdebstrap", "--variant=apt", f"--include={PACKAGES}", "bookworm", str(archive)]
    made = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if made.returncode:
        raise Refused(f"mmdebstrap could not make a base image:\n{made.stderr[-1000:]}")


def _first_that_answers(engines: list[Kind]) -> DockerClient:
    reasons = []
    for engine in engines:
        try:
            return containers.DockerRuntime(engine).client
        except Refused as reason:
            reasons.append(str(reason))
    raise Refused(" ".join(reasons))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["auto", "docker", "podman"], default="auto")
    parser.add_argument("--folder", type=Path, help="unpack it there for Apptainer, and use no engine")
    options = parser.parse_args()
    try:
        if options.folder:
            print(in_folder(options.folder.absolute()))
        else:
            engines = podman.engines() if options.engine == "auto" else [options.engine]
            print(in_engine(_first_that_answers(engines)))
    except FAILURES as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
