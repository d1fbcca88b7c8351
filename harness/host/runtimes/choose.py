"""Picks the runtime that a config asks for, and says which it took."""

from collections.abc import Callable
from pathlib import Path

import psutil

from harness.config import variables
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import podman, torch_choice
from harness.host.runtimes.base import Kind, Runtime
from harness.host.runtimes.local import LocalRuntime
from harness.host.runtimes.steps import Steps

LOOPBACK = ("127.", "localhost:", "[::1]")
PACK_REMEDY = (
    "A pack runs only in a container. Use runtime=apptainer if you have that. With runtime=local, its "
    "author's code can do all that you can."
)

Say = Callable[[str], None]


class _NoEngine(Refused):
    """An engine is absent or cannot serve this run. Only then may `auto` go on without a container."""


def choose(
    config: Config, say: Say, recorded_image: str | None = None, *, needs_container: bool = False
) -> Runtime:
    """Returns the runtime, with its image built. With `needs_container`, `auto` never takes local."""
    variables.read_secrets(config.env.secrets)  # A missing one is refused before any build.
    kind = config.runtime.kind
    if kind == "auto" and config.runtime.image:
        kind = "apptainer"
    elif kind == "auto" and config.launcher.is_slurm:  # An engine's containers would be outside the job.
        kind = "local"
    own_server = "To use a server that you run yourself, set env.server.address."
    if config.env.own_server and kind in ("local", "apptainer"):
        raise Refused(f"Starting the simulator's server needs Docker. {own_server}")
    if kind == "local":
        return _local(config, say, "")
    if kind == "apptainer":
        return _apptainer(config, say, recorded_image)
    engines = podman.engines() if kind == "auto" else [kind]
    remedy = f"To go on without {engines[0].title()}, add runtime=local."
    if config.env.own_server:
        remedy = own_server
    elif needs_container:
        remedy = PACK_REMEDY
    reasons = []
    for engine in engines:
        try:
            return _engine(engine, config, say, recorded_image)
        except _NoEngine as reason:
            reasons.append(str(reason))
        except Refused as failure:
            raise Refused(f"{failure}\n{remedy}") from failure
    if kind != "auto" or config.env.own_server or needs_container:
        raise Refused(" ".join([*reasons, remedy]))
    say("\n".join(reasons))
    return _local(config, say, "falling back to ")


def _local(config: Config, say: Say, how: str) -> Runtime:
    torch_choice.require_here(config, say)
    runtime = LocalRuntime(Steps.find())
    say(f"Runtime: {how}local processes.{_caps(runtime, config)} Their network is open.")
    return runtime


def _apptainer(config: Config, say: Say, recorded_image: str | None) -> Runtime:
    from harness.host.runtimes import apptainer, image_file

    image_file.program()
    if config.runtime.image:
        path = Path(config.runtime.image).expanduser().resolve()
    elif not (recorded_image and (path := image_file.cached(recorded_image)).exists()):
        _mention_loss(recorded_image, say)
        path = image_file.ensure(config, say)
    if (labels := image_file.labels(path))["harness.id"] != recorded_image:
        image_file.check(path, labels, config)
    runtime = apptainer.ApptainerRuntime(path, labels["harness.id"])
    network = "" if runtime.closes_network else " This system lets it close no network."
    say(f"Runtime: apptainer.{_caps(runtime, config)}{network}")
    return runtime


def _engine(kind: Kind, config: Config, say: Say, recorded_image: str | None) -> Runtime:
    from docker.credentials import StoreError  # These are slow to import, and only needed here.

    from harness.host.runtimes import containers, image

    try:
        runtime = containers.DockerRuntime(kind)
    except Refused as reason:
        raise _NoEngine(str(reason)) from reason
    server = config.env.server
    if runtime.is_apart and server and (server.address or "").startswith(LOOPBACK):
        raise _NoEngine(
            f"This engine has a machine of its own, where {server.address} is not yours. Set "
            f"env.server.address=host.docker.internal:{str(server.address).rpartition(':')[2]}."
        )
    failures: tuple[type[Exception], ...] = (StoreError, *containers.ENGINE_ERRORS)
    try:
        if (server := config.env.own_server) and not image.find(runtime.client, str(server.image)):
            raise Refused(f"The simulator's image is not here. Fetch it with: {kind} pull {server.image}")
        is_ours = recorded_image and recorded_image.startswith("sha256:")
        if not (found := image.find(runtime.client, str(recorded_image)) if is_ours else None):
            _mention_loss(recorded_image, say)
        runtime.image_id = found or image.ensure(runtime.client, config, say)
    except failures as error:
        cause = error.__cause__ if isinstance(error.__cause__, StoreError) else error  # A pull wraps it.
        if isinstance(cause, StoreError):
            raise Refused(
                f"Docker's credential helper fails ({cause}). Mend credsStore in ~/.docker/config.json, or "
                "set DOCKER_CONFIG to an empty folder."
            ) from error
        raise Refused(f"No image can be had: {error}.") from error
    say(f"Runtime: {str(runtime.enforcer).lower()}. The kernel enforces the memory caps.")
    if not runtime.limits_swap and psutil.swap_memory().total:
        say("Warning: this Docker engine cannot limit swap, so a container at its cap may swap.")
    return runtime


def _caps(runtime: Runtime, config: Config) -> str:
    if config.launcher.is_slurm:  # How things are here says nothing of a job.
        return ""
    if runtime.enforcer:
        return f" {runtime.enforcer} enforces the memory caps."
    return " The memory caps are watched, not enforced."


def _mention_loss(recorded_image: str | None, say: Say) -> None:
    if recorded_image:
        say(f"The run's image, {recorded_image[:19]}, is gone. Taking one built from today's source.")
