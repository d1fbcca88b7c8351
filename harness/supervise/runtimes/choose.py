"""Picks the runtime that a config asks for, and says which it took."""

from collections.abc import Callable

import psutil

from harness.config.schema import Config
from harness.errors import Refused
from harness.supervise.runtimes.base import Runtime
from harness.supervise.runtimes.local import LocalRuntime

LOCAL = "local processes. Their memory caps are watched, not enforced, and their network is open."


def choose(config: Config, say: Callable[[str], None], recorded_image: str | None = None) -> Runtime:
    needs_docker = (
        "To use a server that you run yourself, set env.server.address." if config.env.own_server else ""
    )
    if config.runtime.kind == "local":
        if needs_docker:
            raise Refused(f"Starting the simulator's server needs Docker. {needs_docker}")
        say(f"Runtime: {LOCAL}")
        return LocalRuntime()
    try:
        return _docker(config, say, recorded_image)
    except Refused as reason:
        if config.runtime.kind == "docker" or needs_docker:
            raise Refused(
                f"{reason} {needs_docker or 'To go on without Docker, add runtime=local.'}"
            ) from reason
        say(f"{reason}\nRuntime: falling back to {LOCAL}")
        return LocalRuntime()


def _docker(config: Config, say: Callable[[str], None], recorded_image: str | None) -> Runtime:
    from harness.supervise.runtimes import containers, image  # Slow to import, and only needed here.

    runtime = containers.DockerRuntime()
    try:
        if (server := config.env.own_server) and not image.find(runtime.client, str(server.image)):
            raise Refused(f"The simulator's image is not here. Fetch it with: docker pull {server.image}")
        found = image.find(runtime.client, recorded_image) if recorded_image else None
        if recorded_image and not found:
            say(f"The run's image, {recorded_image[:19]}, is gone. Taking one built from today's source.")
        runtime.image_id = found or image.ensure(runtime.client, config, say)
    except containers.ENGINE_ERRORS as error:
        raise Refused(f"No image can be had: {error}.") from error
    say("Runtime: docker. The kernel enforces the memory caps.")
    if not runtime.limits_swap and psutil.swap_memory().total:
        say("Warning: this Docker engine cannot limit swap, so a container at its cap may swap.")
    return runtime
