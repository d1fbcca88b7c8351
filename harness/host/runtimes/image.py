"""Builds the image in Docker or Podman on first use. Finding one that is up to date takes no network."""

import base64
import io
import tarfile

from docker.errors import APIError, ImageNotFound
from filelock import FileLock

from docker import DockerClient
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import building, own_image, stages, torch_choice
from harness.host.runtimes.building import BuildLog, Say
from harness.host.runtimes.stages import REPOSITORY as REPOSITORY
from harness.host.runtimes.stages import Stage
from harness.util import assets

BASE_TAG_PREFIX = "base-"  # An image of our repository with such a tag is a base, which `clean` keeps.
# Docker and Podman write each build argument into the image's history, but for the names of proxies.
UNRECORDED_ARGUMENT = "ftp_proxy"


def find(client: DockerClient, name: str) -> str | None:
    """Returns the id of a local image, or None if it is not there."""
    try:
        return client.images.get(name).id
    except ImageNotFound:
        return None


def ensure(client: DockerClient, config: Config, say: Say) -> str:
    """Returns the id of the image for today's lock and source, building what is missing."""
    wanted = _wanted(client, config)
    image_id = find(client, wanted[-1].tag)
    if image_id:
        return image_id
    assets.cache_dir().mkdir(parents=True, exist_ok=True)
    with building.signs_of_life(say), FileLock(assets.cache_dir() / "build.lock"):
        below = None
        for stage in wanted:
            if not find(client, stage.tag):
                say(stage.announcement)
                _build(client, stage.base or below or _get_base(client, config, say), stage)
            below = stage.tag
    return str(client.images.get(wanted[-1].tag).id)


def _wanted(client: DockerClient, config: Config) -> list[Stage]:
    users_image = own_image.image_of(config)
    if users_image:
        image_id = find(client, users_image)
        if not image_id:
            raise Refused(f"agent.image={users_image} is not here. Build it, or pull it, and try again.")
        return own_image.wanted(config, image_id)

    def has_packages(build: str) -> bool:
        return bool(find(client, stages.packages_tag(config, build)))

    return stages.stages(config, torch_choice.pick(config, has_packages))


def _get_base(client: DockerClient, config: Config, say: Say) -> str:
    """Returns the name of the local image to build on, which is pulled if need be."""
    base = config.runtime.base_image
    if find(client, base):
        return base
    say(f"Pulling the base image {base}.")
    try:
        client.images.pull(base)
    except APIError as error:
        why = str(error.explanation)
    else:
        return base
    stand_in = building.stand_in_for_base(base, why, f"--engine={config.runtime.kind}", say)
    say(f"Using {stand_in} in place of {base}.")
    return stand_in


def _build(client: DockerClient, base: str, stage: Stage) -> None:
    variables, certificates = stages.network([stage])
    dockerfile = f"FROM {base}\n".encode() + stage.files["Dockerfile"]
    files = stage.files | {"Dockerfile": dockerfile, "certificates.pem": certificates}
    log = BuildLog(variables)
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
