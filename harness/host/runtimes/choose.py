"""Picks the runtime that a config asks for, and says which it took."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from harness.config import variables
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import extras, own_image, podman, torch_choice
from harness.host.runtimes.base import Kind, Runtime
from harness.host.runtimes.local import LocalRuntime
from harness.host.runtimes.steps import Steps
from harness.worker.protocol import version

if TYPE_CHECKING:
    from docker import DockerClient

LOOPBACK = ("127.", "localhost:", "[::1]")
PACK_REMEDY = (
    "A pack runs only in a container. Use runtime=apptainer if you have that. With runtime=local, its "
    "author's code can do all that you can."
)
SERVER_REMEDY = "To use a server that you run yourself, set env.server.address."
IS_GONE = "is gone"
IS_OF_ANOTHER_RELEASE = "is of a release whose workers speak another protocol"

Say = Callable[[str], None]


class _NoEngine(Refused):
    """An engine is absent or cannot serve this run. Only then may `auto` go on without a container."""


def choose(
    config: Config, say: Say, recorded_image: str | None = None, *, needs_container: bool = False
) -> Runtime:
    """Returns the runtime, with its image built.

    That is a stored run's `recorded_image` while it is there and speaks today's protocol, and otherwise the
    image of today's source. With `needs_container`, `auto` never takes local.
    """
    variables.read_secrets(config.env.secrets)  # A missing one is refused before any build.
    kind = config.runtime.kind
    if kind == "auto" and config.runtime.image:
        kind = "apptainer"
    elif kind == "auto" and config.launcher.is_slurm:  # An engine's containers would be outside the job.
        kind = "local"
    server_image = config.env.own_server.image if config.env.own_server else None
    if server_image:
        _require_server_image_fits(server_image, kind)
    if kind == "local":
        return _local(config, say, "")
    if kind == "apptainer":
        return _apptainer(config, say, recorded_image)

    engines = podman.engines() if kind == "auto" else [kind]
    if server_image:
        remedy = SERVER_REMEDY
    elif own_image.image_of(config):
        remedy = own_image.WITHOUT_IT
    elif needs_container:
        remedy = PACK_REMEDY
    else:
        remedy = f"To go on without {engines[0].title()}, add runtime=local."
    reasons = []
    for engine in engines:
        try:
            return _engine(engine, config, say, recorded_image)
        except _NoEngine as reason:
            reasons.append(str(reason))
        except extras.Conflict:  # Another runtime would not mend it.
            raise
        except Refused as failure:
            raise Refused(f"{failure}\n{remedy}") from failure
    if kind != "auto" or server_image or needs_container or own_image.image_of(config):
        raise Refused(" ".join([*reasons, remedy]))
    say("\n".join(reasons))
    return _local(config, say, "falling back to ")


def _require_server_image_fits(image: str, kind: str) -> None:
    if kind == "local":
        raise Refused(
            f"Starting the simulator's server from {image} needs Docker, Podman or Apptainer. To start a "
            f"program of this machine, set env.server.image=null and env.server.command. {SERVER_REMEDY}"
        )
    if kind == "apptainer" and not (Path(image).is_absolute() and Path(image).exists()):
        raise Refused(
            f"Under Apptainer, env.server.image is the absolute path of an image file, and {image} is none. "
            "Make one with: apptainer pull server.sif docker://IMAGE"
        )


def _local(config: Config, say: Say, how: str) -> Runtime:
    torch_choice.require_here(config, say)
    runtime = LocalRuntime(Steps.find())
    say(f"Runtime: {how}local processes.{_words_on_caps(runtime, config)} Their network is open.")
    return runtime


def _apptainer(config: Config, say: Say, recorded_image: str | None) -> Runtime:
    from harness.host.runtimes import apptainer, image_file

    own_image.refuse_in(config, "in Apptainer")
    image_file.program()
    path, labels = _image_file(config, say, recorded_image)
    if labels["harness.id"] != recorded_image:
        image_file.check(path, labels, config)
    runtime = apptainer.ApptainerRuntime(path, labels["harness.id"])
    network = "" if runtime.closes_network else " This system lets it close no network."
    say(f"Runtime: apptainer.{_words_on_caps(runtime, config)}{network}")
    return runtime


def _image_file(config: Config, say: Say, recorded_image: str | None) -> tuple[Path, dict[str, str]]:
    """Returns the path and the labels of the file that the config names, or the run's own, or today's."""
    from harness.host.runtimes import image_file

    problem = IS_GONE
    if config.runtime.image:
        path = Path(config.runtime.image).expanduser().resolve()
        labels = image_file.labels(path)
        # A stored run's config still names the file that it began in. For a new run, `check` refuses that.
        if not recorded_image or version.is_spoken_by(labels):
            return path, labels
        problem = IS_OF_ANOTHER_RELEASE
    if recorded_image:
        path = image_file.cached(recorded_image)
        if path.exists():
            labels = image_file.labels(path)
            if version.is_spoken_by(labels):
                return path, labels
            problem = IS_OF_ANOTHER_RELEASE
        _mention_other_image(recorded_image, problem, say)
    path = image_file.ensure(config, say)
    return path, image_file.labels(path)


def _engine(kind: Kind, config: Config, say: Say, recorded_image: str | None) -> Runtime:
    from docker.credentials import StoreError  # These are slow to import, and only needed here.

    from harness.host.runtimes import containers

    try:
        runtime = containers.DockerRuntime(kind)
    except Refused as reason:
        raise _NoEngine(str(reason)) from reason
    for address in config.env.server.addresses if config.env.server else ():
        if runtime.is_apart and address.startswith(LOOPBACK):
            port = address.rpartition(":")[2]
            raise _NoEngine(
                f"This engine has a machine of its own, where {address} is not yours. Set "
                f"env.server.address=host.docker.internal:{port}."
            )
    runtime.is_users_image = bool(own_image.image_of(config))
    failures: tuple[type[Exception], ...] = (StoreError, *containers.ENGINE_ERRORS)
    try:
        runtime.image_id = _engine_image(kind, runtime.client, config, say, recorded_image)
    except failures as error:
        cause = error.__cause__ if isinstance(error.__cause__, StoreError) else error  # A pull wraps it.
        if isinstance(cause, StoreError):
            raise Refused(
                f"Docker's credential helper fails ({cause}). Fix credsStore in ~/.docker/config.json, or "
                "set DOCKER_CONFIG to an empty folder."
            ) from error
        raise Refused(f"No image can be had: {error}.") from error
    say(f"Runtime: {str(runtime.enforcer).lower()}. The kernel enforces the memory caps.")
    if not runtime.limits_swap and psutil.swap_memory().total:
        say("Warning: this Docker engine cannot limit swap, so a container at its cap may swap.")
    return runtime


def _engine_image(
    kind: Kind, client: "DockerClient", config: Config, say: Say, recorded_image: str | None
) -> str:
    """Returns the id of the run's own image, or of today's. A simulator's own image must be there too."""
    from harness.host.runtimes import image

    server = config.env.own_server
    if server and server.image and not image.find(client, server.image):
        raise Refused(f"The simulator's image is not here. Fetch it with: {kind} pull {server.image}")
    if recorded_image:
        own = image.find(client, recorded_image) if recorded_image.startswith("sha256:") else None
        if own and version.is_spoken_by(client.images.get(own).labels):
            return own
        _mention_other_image(recorded_image, IS_OF_ANOTHER_RELEASE if own else IS_GONE, say)
    return image.ensure(client, config, say)


def _mention_other_image(recorded_image: str, problem: str, say: Say) -> None:
    say(f"The run's image, {recorded_image[:19]}, {problem}. Taking one built from today's source.")


def _words_on_caps(runtime: Runtime, config: Config) -> str:
    if config.launcher.is_slurm:  # How things are here says nothing of a job.
        return ""
    if runtime.enforcer:
        return f" {runtime.enforcer} enforces the memory caps."
    return " The memory caps are watched, not enforced."
