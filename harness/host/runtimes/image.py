"""Builds the image in Docker or Podman on first use. Finding one that is up to date takes no network."""

import base64
import io
import tarfile
import tempfile
from pathlib import Path

from docker.errors import APIError, ImageNotFound
from filelock import FileLock

from docker import DockerClient
from harness.config.schema import Config
from harness.host.runtimes import stages, torch_choice
from harness.host.runtimes.stages import REPOSITORY as REPOSITORY
from harness.host.runtimes.stages import BuildLog, Say, Stage
from harness.util import assets

MADE_BASE = f"{REPOSITORY}:base-bookworm"
# Docker and Podman write each build argument into the image's history, but for the names of proxies.
UNRECORDED_ARGUMENT = "ftp_proxy"


def find(client: DockerClient, name: str) -> str | None:
    """The id of a local image, if it is there."""
    try:
        return client.images.get(name).id
    except ImageNotFound:
        return None


def ensure(client: DockerClient, config: Config, say: Say) -> str:
    """Returns the id of the image for today's lock and source, building what is missing."""
    build = torch_choice.pick(config, lambda each: bool(find(client, stages.stages(config, each)[0].tag)))
    wanted = stages.stages(config, build)
    if image_id := find(client, wanted[-1].tag):
        return image_id
    assets.cache_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(assets.cache_dir() / "build.lock"):
        for below, stage in zip([None, *wanted], wanted, strict=False):
            if not find(client, stage.tag):
                say(stage.announcement)
                base = below.tag if below else _get_base(client, config.runtime.base_image, say)
                _build(client, base, stage, (lambda _: None) if stage is wanted[-1] else say)
    return str(client.images.get(wanted[-1].tag).id)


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
        say(f"{base} cannot be pulled. Making a Debian base with mmdebstrap.")
        with tempfile.TemporaryDirectory(dir=assets.cache_dir()) as folder:
            stages.make_debian(archive := Path(folder, "base.tar"), problem)
            repository, tag = MADE_BASE.split(":")
            client.api.import_image_from_file(str(archive), repository=repository, tag=tag)
    say(f"Using {MADE_BASE} in place of {base}.")
    return MADE_BASE


def _build(client: DockerClient, base: str, stage: Stage, say: Say) -> None:
    files = stage.files | {"Dockerfile": f"FROM {base}\n".encode() + stage.files["Dockerfile"]}
    variables, files["certificates.pem"] = stages.network([stage])
    log = BuildLog(say, variables)
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    context.seek(0)
    for update in client.api.build(
        fileobj=context,
        custom_context=True,
        tag=stage.tag,
        buildargs=_unrecorded(variables),
        network_mode="host",
        forcerm=True,
        decode=True,
    ):
        if "error" in update:
            raise log.failure(update["error"], stage.remedy)
        log.read(update.get("stream", ""))


def _unrecorded(variables: dict[str, str]) -> dict[str, str]:
    """Returns build arguments that carry these variables and leave no trace. network.sh unpacks them."""
    pairs = [f"{name}={base64.b64encode(value.encode()).decode()}" for name, value in variables.items()]
    return {UNRECORDED_ARGUMENT: " ".join(["harness", *pairs])}
