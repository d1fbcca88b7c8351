"""Builds the image on first use. This is the product's only use of the network.

Tags are digests of what went in, so finding an image that is up to date takes no network and no build.
"""

import io
import os
import re
import shutil
import ssl
import subprocess
import tarfile
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path

from docker.errors import APIError, ImageNotFound
from filelock import FileLock

from docker import DockerClient
from harness import assets
from harness.config.schema import Config
from harness.errors import Refused

REPOSITORY = "rl-harness"
MADE_BASE = f"{REPOSITORY}:base-bookworm"
RECIPE_FILES = ("Dockerfile", "installer.lock", "requirements.lock")

_COLOUR = re.compile(r"\x1b\[\d+m")

Say = Callable[[str], None]


def current_tags(config: Config) -> tuple[str, str]:
    """The tags of the image with the packages alone, and of the one with today's source on top."""
    packages = assets.digest({**_recipe(), "base": config.runtime.base_image.encode()})[:10]
    return f"{REPOSITORY}:packages-{packages}", f"{REPOSITORY}:run-{packages}-{assets.source_digest()[:10]}"


def find(client: DockerClient, name: str) -> str | None:
    """The id of a local image, if it is there."""
    try:
        return client.images.get(name).id
    except ImageNotFound:
        return None


def ensure(client: DockerClient, config: Config, say: Say) -> str:
    """Returns the id of the image for today's lock and source, building what is missing."""
    packages_tag, run_tag = current_tags(config)
    if image_id := find(client, run_tag):
        return image_id
    assets.cache_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(assets.cache_dir() / "build.lock"):
        if not find(client, packages_tag):
            say("Building the image, once: about 7 GB and some minutes. Only this step uses the network.")
            arguments = {"BASE": _get_base(client, config.runtime.base_image, say)}
            if index := os.environ.get("PIP_INDEX_URL"):
                arguments["PIP_INDEX_URL"] = index
            files = {**_recipe(), "certificates.pem": _host_certificates()}
            _build(client, files, packages_tag, say, target="packages", arguments=arguments)
        if not find(client, run_tag):
            say("Adding the harness's source to the image.")
            # Starting from the tag, not from the build cache, keeps this step off the network for certain.
            last_stage = _recipe()["Dockerfile"].rpartition(b"FROM packages")[2]
            files = {**assets.source_files(), "Dockerfile": f"FROM {packages_tag}".encode() + last_stage}
            _build(client, files, run_tag, lambda _: None)
    return str(client.images.get(run_tag).id)


def _recipe() -> dict[str, bytes]:
    return {name: (assets.DOCKER_DIR / name).read_bytes() for name in RECIPE_FILES}


def _host_certificates() -> bytes:
    bundle = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    return Path(bundle).read_bytes() if bundle else b""


def _get_base(client: DockerClient, base: str, say: Say) -> str:
    if find(client, base):
        return base
    say(f"Pulling the base image {base}.")
    try:
        client.images.pull(base)
    except APIError as error:
        problem = f"The base image {base} cannot be pulled ({error.explanation})."
    else:
        return base
    if not find(client, MADE_BASE):
        if not shutil.which("mmdebstrap"):
            raise Refused(f"{problem} Set runtime.base_image to a local image, or install mmdebstrap.")
        say(f"{base} cannot be pulled. Making a Debian base with mmdebstrap.")
        _make_base(client)
    say(f"Using {MADE_BASE} in place of {base}.")
    return MADE_BASE


def _make_base(client: DockerClient) -> None:
    with tempfile.TemporaryDirectory(dir=assets.cache_dir()) as folder:
        archive = str(Path(folder, "base.tar"))
        include = "--include=python3,python3-venv,ca-certificates"
        made = subprocess.run(
            ["mmdebstrap", "--variant=apt", include, "bookworm", archive],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if made.returncode:
            raise Refused(f"mmdebstrap could not make a base image:\n{made.stderr[-1000:]}")
        repository, tag = MADE_BASE.split(":")
        client.api.import_image_from_file(archive, repository=repository, tag=tag)


def _build(
    client: DockerClient,
    files: dict[str, bytes],
    tag: str,
    say: Say,
    target: str | None = None,
    arguments: dict[str, str] | None = None,
) -> None:
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    context.seek(0)
    recent: deque[str] = deque(maxlen=10)
    unfinished = ""
    for update in client.api.build(
        fileobj=context,
        custom_context=True,
        tag=tag,
        target=target,
        buildargs=arguments,
        network_mode="host",
        forcerm=True,
        decode=True,
    ):
        if "error" in update:
            raise Refused("\n".join(["The image could not be built:", *recent, update["error"][-200:]]))
        *lines, unfinished = (unfinished + _COLOUR.sub("", update.get("stream", ""))).split("\n")
        for line in lines:
            if line.strip() and not line.startswith((" + ", " - ", " --->", "Removing intermediate")):
                recent.append(f"  {line.strip()[:110]}")
                say(recent[-1])
