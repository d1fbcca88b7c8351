"""The stages that add a keeper to agent.image, the user's own image for a script."""

import re
from pathlib import Path

from harness.config.agents import ScriptConfig
from harness.config.schema import Config
from harness.errors import Refused
from harness.host.runtimes import base, stages
from harness.host.runtimes.stages import Stage
from harness.util import assets

PYTHON = "/opt/harness/bin/python"
# The image keeps its own PYTHONPATH, which the keeper's Python does not read.
VARIABLES = {name: value for name, value in base.IMAGE_VARIABLES.items() if name != "PYTHONPATH"}
# All that a keeper and the worker of a script without harness.job import.
KEEPER_PACKAGES = (
    "filelock",
    "numpy",
    "packaging",
    "platformdirs",
    "protobuf",
    "psutil",
    "tenacity",
    "tensorboardx",
    "typing-extensions",
)
_THEIR_LINES = re.compile(rf"^(?:{'|'.join(KEEPER_PACKAGES)})==.*\n(?: .*\n)*".encode(), re.M)
REMEDY = "agent.image must be a Linux image for this CPU, with /bin/sh."
WITHOUT_IT = (
    "Without agent.image, a script gets the packages that it pins in an image of ours, or those of "
    "agent.venv with runtime=local."
)


def refuse_in(config: Config, runtime: str) -> None:
    """Raises Refused if the config names an image, which this runtime cannot run."""
    if image_of(config):
        raise Refused(f"agent.image needs Docker or Podman, and cannot run {runtime}. {WITHOUT_IT}")


def image_of(config: Config) -> str | None:
    return config.agent.image if isinstance(config.agent, ScriptConfig) else None


def wanted(config: Config, image_id: str) -> list[Stage]:
    """Returns the stage of the keeper's Python, and the one that copies it onto the image with this id."""
    bodies = stages.bodies("Dockerfile.own", labelled="own")
    files = {
        "keeper.lock": b"".join(_THEIR_LINES.findall(stages.read("requirements.lock"))),
        "keeper_bundle.py": Path(__file__).with_name("keeper_bundle.py").read_bytes(),
        "network.sh": stages.read("network.sh"),
    }
    announcement = f"Building a keeper for images of your own, once: about 0.4 GB. {stages.NETWORK_NOTE}"
    keeper = stages.tagged(Stage("keeper", files, announcement), bodies["keeper"], config.runtime.base_image)

    body = bodies["own"].replace(b"--from=keeper", f"--from={keeper.tag}".encode())
    own = Stage(
        "own", assets.source_files(), "Adding the keeper to your image.", remedy=REMEDY, base=image_id
    )
    return [keeper, stages.tagged(own, body, image_id)]
